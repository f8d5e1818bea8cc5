"""Eq. 5 to 10 of Xie et al. 2020 for one sentence, in plain PyTorch and under the paper's names.

Training runs self_review.py, which packs many sentences into each pass and fuses the losses.
The tests compare its losses and gradients with those of this file.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid

from srcmtm.model.transformer import Rows, Transformer
from srcmtm.text.tokenizer import Tokenizer
from srcmtm_kernels.attention.layout import Layout

M_BI, M_L2R = False, True
"""The decoder's two masks, as the value of attention's causal flag."""


class Losses(NamedTuple):
    L_dec: Tensor
    L_len: Tensor
    L_rev: Tensor

    @property
    def L(self) -> Tensor:
        return self.L_dec + self.L_len + self.L_rev  # Eq. 10


def compute_losses(
    model: Transformer, ids: Tokenizer, x: Tensor, y: Tensor, masked: Tensor, smoothing: float = 0.0
) -> Losses:
    """`x` and `y` are the source's and the target's ids. `masked` is True at the words y_mask."""
    W1, W2 = model.token_embedding, model.review_head
    H_enc = encode(model, torch.cat([x.new_tensor([ids.length_id]), x]))  # Eq. 3

    y_obs = torch.where(masked, ids.mask_id, y)
    H_dec = decode(model, H_enc, y_obs, M_BI)  # Eq. 4
    logits = H_dec @ W1.T  # Eq. 5, before the softmax
    L_dec = cross_entropy(logits[masked], y[masked], reduction="sum", label_smoothing=smoothing)

    y_hat = torch.where(masked, logits.argmax(1), y)
    # In Eq. 6 the reviewer sees words 1..t-1. Without model.shift_review it sees word t as well.
    shifted = torch.cat([y.new_tensor([ids.boundary_id]), y_hat[:-1]])
    H_rev = decode(model, H_enc, shifted if model.config.shift_review else y_hat, M_L2R)  # Eq. 7
    keep = H_rev @ W2 + model.review_bias  # Eq. 6, before the sigmoid
    L_rev = -torch.where(y_hat == y, logsigmoid(keep), logsigmoid(-keep)).sum()  # Eq. 8

    length_logits = H_enc[0] @ model.length_head.T + model.length_bias  # Row 0 is <LEN>.
    L_len = -length_logits.log_softmax(0)[len(y) - 1]  # Eq. 9
    return Losses(L_dec, L_len, L_rev)


def encode(model: Transformer, x: Tensor) -> Tensor:
    return model.encode(_to_rows(x), Layout.from_lengths([len(x)], [len(x)]).to(x.device))


def decode(model: Transformer, H_enc: Tensor, y: Tensor, mask: bool) -> Tensor:
    layout = Layout.from_lengths([len(y)], [len(y)], mask).to(y.device)
    source_layout = Layout.from_lengths([len(y)], [len(H_enc)]).to(y.device)
    return model.decode(_to_rows(y), layout, model.project_memory(H_enc), source_layout)


def _to_rows(sentence: Tensor) -> Rows:
    return Rows(sentence.int(), torch.arange(len(sentence), device=sentence.device).int())
