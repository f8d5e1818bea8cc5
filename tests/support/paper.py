"""A padded reference implementation of the paper's model, independent of srcmtm's code."""

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence


def pad_sentences(sentences):
    tokens = pad_sequence([torch.tensor(sentence) for sentence in sentences], True, -1)
    return tokens.clamp(min=0), tokens >= 0


class PaperModel:
    def __init__(self, model):
        self.config, self.weights = model.config, dict(model.named_parameters())

    def normalize(self, name, x):
        return functional.layer_norm(
            x, x.shape[-1:], self.weights[f"{name}.norm_weight"], self.weights[f"{name}.norm_bias"]
        )

    def attend(self, query, key, value, attention_mask):
        q, k, v = (
            x.unflatten(2, (self.config.heads, -1)).transpose(1, 2) for x in (query, key, value)
        )
        scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~attention_mask[:, None], -torch.inf)
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)

    def run_sublayer(self, name, x, attention_mask, encoded, source_mask):
        weights = self.weights
        if name.endswith("self_attention"):
            q, k, v = (x @ weights[f"{name}.query_key_value"].T).chunk(3, -1)
            return self.attend(q, k, v, attention_mask) @ weights[f"{name}.output"].T
        if name.endswith("cross_attention"):
            k, v = (encoded @ weights[f"{name}.key_value"].T).chunk(2, -1)
            context = self.attend(x @ weights[f"{name}.query"].T, k, v, source_mask[:, None])
            return context @ weights[f"{name}.output"].T
        activation = getattr(functional, self.config.activation)
        return (
            activation(x @ weights[f"{name}.up_projection"].T + weights[f"{name}.bias"])
            @ weights[f"{name}.down_projection"].T
        )

    def run_stack(self, stack, tokens, attention_mask, encoded=None, source_mask=None):
        scale = self.config.width**0.5 if self.config.initialization == "scaled" else 1
        x = (
            self.weights["token_embedding"][tokens] * scale
            + self.weights[f"{stack}.position_embedding"][: tokens.shape[1]]
        )
        kinds = ["self_attention", *["cross_attention"] * (stack == "decoder"), "feed_forward"]
        layers = range(getattr(self.config, f"{stack}_layers"))
        norm = f"{stack}.add_norm"
        for name in [f"{stack}.layers.{layer}.{kind}" for layer in layers for kind in kinds]:
            normed = self.normalize(norm, x)
            norm = f"{name}.add_norm"
            branch = (
                self.run_sublayer(name, normed, attention_mask, encoded, source_mask)
                + self.weights[f"{norm}.bias"]
            )
            x = branch + (x if self.config.norm == "pre" else normed)
        return self.normalize(norm, x)

    def encode(self, sources, length_id):
        """Eq. 3, and the length logits of section 3.3."""
        tokens, token_mask = pad_sentences([[length_id, *sentence] for sentence in sources])
        encoded = self.run_stack("encoder", tokens, token_mask[:, None])
        length_logits = encoded[:, 0] @ self.weights["length_head"].T + self.weights["length_bias"]
        return (encoded, token_mask), length_logits

    def decode(self, source, tokens, token_mask, causal=False):
        """Eq. 4 under M_bi, or Eq. 7 under M_l2r."""
        attention_mask = token_mask[:, None].expand(-1, tokens.shape[1], -1)
        return self.run_stack(
            "decoder", tokens, attention_mask.tril() if causal else attention_mask, *source
        )
