"""Training and Mask-Predict with the torch.nn baseline."""

from itertools import cycle

import numpy as np
import torch
from torch.nn import functional

from benchmarks.torch_baseline import BaselineModel, pad_sentences
from srcmtm.common.devices import DTYPES
from srcmtm.data.order import split_evenly
from srcmtm.model.packing import Packed


class BaselineTrainer:
    """Updates of as many real tokens as srcmtm's, in as many micro-batches."""

    def __init__(self, state, use_compile=False):
        self.model, self.state = BaselineModel.from_model(state.model), state
        if use_compile:  # Layer by layer, so that one compilation serves all layers and lengths.
            for layer in (*self.model.encoder.layers, *self.model.decoder.layers):
                layer.compile(dynamic=True)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        self.scaler = torch.amp.GradScaler(
            state.group.device.type, enabled=state.dtype == torch.float16
        )
        sources, targets = state.store.source.get_lengths(), state.store.target.get_lengths()
        order = np.lexsort((sources, targets))
        count = state.order.updates_per_epoch * state.batcher.micro_batch_count
        buckets = np.split(order, split_evenly(targets[order], count)[1:-1])
        self.buckets = cycle([buckets[n] for n in np.random.default_rng(0).permutation(count)])

    def update(self):
        state, token_count = self.state, 0
        device, tokenizer = state.group.device, state.live_model.tokenizer
        for _ in range(state.batcher.micro_batch_count):
            indices = next(self.buckets)
            source = state.store.source.gather_sentences(indices).prepend_token(tokenizer.length_id)
            target = state.store.target.gather_sentences(indices)
            with torch.autocast(device.type, state.dtype, enabled=state.dtype != torch.float32):
                batch_loss = self.model.compute_loss(
                    *pad_sentences(source, device),
                    *pad_sentences(target, device),
                    tokenizer.mask_id,
                )
            self.scaler.scale(batch_loss).backward()
            token_count += len(target.tokens)
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return token_count


class BaselineTranslator:
    def __init__(self, translator):
        self.tokenizer, self.device = translator.tokenizer, translator.device
        model = translator.saved.build_transformer(self.device, torch.float32)
        self.model = BaselineModel.from_model(model).to(DTYPES[translator.precision]).eval()
        self.bias = torch.zeros(
            self.tokenizer.size, device=self.device, dtype=self.model.position_embedding.dtype
        )
        self.bias[self.tokenizer.get_banned_ids()] = -torch.inf

    def translate(self, lines, iterations, length_beam, review_weight, split):
        assert not (review_weight or split)
        sources, translations = self.tokenizer.encode(lines), {}
        order = sorted(range(len(lines)), key=lambda index: len(sources[index]))
        size = 512 if self.device.type == "cuda" else 32
        for start in range(0, len(order), size):
            indices = order[start : start + size]
            best = self.run_mask_predict([sources[n] for n in indices], iterations, length_beam)
            translations |= dict(zip(indices, map(self.tokenizer.decode, best), strict=True))
        return [translations[index] for index in range(len(lines))]

    @torch.inference_mode()
    def run_mask_predict(self, sources, iterations, beam):
        model, mask_id = self.model, self.tokenizer.mask_id
        source, source_padding = pad_sentences(
            Packed.from_sequences(sources).prepend_token(self.tokenizer.length_id), self.device
        )
        encoded = model.encode(source, source_padding)
        logits = model.length_head(encoded[:, 0])
        lengths = logits.topk(beam).indices.flatten() + 1
        memory = encoded.repeat_interleave(beam, 0), source_padding.repeat_interleave(beam, 0)
        padding = torch.arange(lengths.max(), device=self.device) >= lengths[:, None]
        tokens, masked = torch.zeros_like(padding, dtype=torch.long), ~padding
        scores = torch.zeros_like(padding, dtype=torch.float32)
        for iteration in range(1, iterations + 1):
            hidden = model.decode(tokens.masked_fill(masked, mask_id), padding, *memory)[masked]
            logits = functional.linear(hidden, model.token_embedding.weight, self.bias)
            scores[masked], tokens[masked] = logits.log_softmax(1, torch.float32).max(1)
            counts = (lengths * (iterations - iteration) // iterations).clamp(min=1)
            masked = scores.masked_fill(padding, 1).argsort(stable=True).argsort() < counts[:, None]
        best = (scores.sum(1) / lengths).view(-1, beam).argmax(1)
        best += beam * torch.arange(len(best), device=self.device)
        return [
            row[:n] for row, n in zip(tokens[best].tolist(), lengths[best].tolist(), strict=True)
        ]
