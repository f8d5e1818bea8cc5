"""The baseline: the same model from standard torch.nn layers, padded and bucketed by length.

It does no more work than srcmtm. Dropout is only where srcmtm has it, the vocabulary head sees
only masked positions, and AdamW is fused.
"""

import numpy as np
import torch
from torch import nn
from torch.nn import functional


def pad_sentences(packed, device):
    """Returns tokens [sentences, max_length] and their padding mask."""
    padding = np.arange(packed.lengths.max()) >= packed.lengths[:, None]
    tokens = np.zeros(padding.shape, np.int64)
    tokens[~padding] = packed.tokens
    return torch.from_numpy(tokens).to(device), torch.from_numpy(padding).to(device)


class BaselineModel(nn.Module):
    def __init__(self, config, vocabulary_size, dropout=0.0):
        super().__init__()
        sizes = config.width, config.heads, config.feed_forward, dropout
        layout = {"batch_first": True, "norm_first": True}
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(*sizes, **layout),
            config.encoder_layers,
            nn.LayerNorm(config.width),
            enable_nested_tensor=False,
        )
        self.decoder = nn.TransformerDecoder(
            nn.TransformerDecoderLayer(*sizes, **layout),
            config.decoder_layers,
            nn.LayerNorm(config.width),
        )
        for layer in (*self.encoder.layers, *self.decoder.layers):
            layer.dropout = nn.Identity()
        for module in self.modules():
            if isinstance(module, nn.MultiheadAttention):
                module.dropout = 0.0
        self.token_embedding = nn.Embedding(vocabulary_size, config.width)
        self.position_embedding = nn.Parameter(torch.zeros(2, config.max_length + 1, config.width))
        self.length_head = nn.Linear(config.width, config.max_length)
        self.review_head = nn.Linear(config.width, 1)
        self.dropout, self.scale = nn.Dropout(dropout), config.width**0.5

    @classmethod
    def from_model(cls, model):
        """With the weights of a srcmtm model that has the presets' design."""
        baseline = cls(model.config, len(model.token_embedding), model.dropout)
        positions = [model.encoder.position_embedding, model.decoder.position_embedding]
        pairs = [
            (baseline.token_embedding.weight, model.token_embedding),
            (baseline.position_embedding, torch.stack(positions)),
            (baseline.length_head.weight, model.length_head),
            (baseline.length_head.bias, model.length_bias),
            (baseline.review_head.weight, model.review_head),
            (baseline.review_head.bias, model.review_bias),
            *_iter_weight_pairs(baseline.encoder, model.encoder),
            *_iter_weight_pairs(baseline.decoder, model.decoder),
        ]
        with torch.no_grad():
            for destination, original in pairs:
                destination.copy_(original)
        return baseline.to(model.token_embedding.device)

    def embed(self, tokens, side):
        positions = self.position_embedding[side, : tokens.shape[1]]
        return self.dropout(self.token_embedding(tokens) * self.scale + positions)

    def encode(self, tokens, padding):
        return self.encoder(self.embed(tokens, 0), src_key_padding_mask=padding)

    def decode(self, tokens, padding, encoded, source_padding, causal=False):
        length = tokens.shape[1]
        future = padding.new_ones(length, length).triu(1) if causal else None
        return self.decoder(
            self.embed(tokens, 1),
            encoded,
            tgt_mask=future,
            # Under the causal mask no real word sees the padding.
            tgt_key_padding_mask=None if causal else padding,
            memory_key_padding_mask=source_padding,
            tgt_is_causal=causal,
        )

    def compute_loss(self, source, source_padding, gold, padding, mask_id):
        """The three sums of Eq. 10, divided by the masked count."""
        lengths = (~padding).sum(1)
        counts = 1 + (torch.rand(len(gold), device=gold.device) * lengths).long()
        scores = torch.rand(gold.shape, device=gold.device).masked_fill(padding, 2)
        masked = scores.argsort().argsort() < counts[:, None]
        encoded = self.encode(source, source_padding)
        hidden = self.decode(gold.masked_fill(masked, mask_id), padding, encoded, source_padding)
        logits = functional.linear(hidden[masked], self.token_embedding.weight)
        draft = gold.masked_scatter(masked, logits.argmax(1))
        reviewed = self.decode(draft, padding, encoded, source_padding, True)
        keep_logits = self.review_head(reviewed)[..., 0]
        token_loss = functional.cross_entropy(
            logits, gold[masked], reduction="sum", label_smoothing=0.1
        )
        length_loss = functional.cross_entropy(
            self.length_head(encoded[:, 0]), lengths - 1, reduction="sum"
        )
        review_loss = functional.binary_cross_entropy_with_logits(
            keep_logits, (draft == gold).float(), (~padding).float(), reduction="sum"
        )
        return (token_loss + length_loss + review_loss) / counts.sum()


def _iter_weight_pairs(baseline, stack):
    add_norms = [stack.add_norm]
    norms = []
    for baseline_layer, layer in zip(baseline.layers, stack.layers, strict=True):
        attentions = [
            (baseline_layer.self_attn, layer.self_attention, layer.self_attention.query_key_value)
        ]
        if cross := getattr(layer, "cross_attention", None):
            attentions.append(
                (baseline_layer.multihead_attn, cross, torch.cat([cross.query, cross.key_value]))
            )
        for module, sublayer, projection in attentions:
            yield module.in_proj_weight, projection
            yield module.out_proj.weight, sublayer.output
            yield module.out_proj.bias, sublayer.add_norm.bias
            add_norms.append(sublayer.add_norm)
        yield baseline_layer.linear1.weight, layer.feed_forward.up_projection
        yield baseline_layer.linear1.bias, layer.feed_forward.bias
        yield baseline_layer.linear2.weight, layer.feed_forward.down_projection
        yield baseline_layer.linear2.bias, layer.feed_forward.add_norm.bias
        add_norms.append(layer.feed_forward.add_norm)
        norms += [
            module for module in baseline_layer.children() if isinstance(module, nn.LayerNorm)
        ]
    for norm, add_norm in zip([*norms, baseline.norm], add_norms, strict=True):
        yield norm.weight, add_norm.norm_weight
        yield norm.bias, add_norm.norm_bias
