"""Each op, forward and backward, against its plain PyTorch equivalent."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

from benchmarks.ops import (
    LENGTHS,
    ROWS,
    VOCABULARY_SIZE,
    WIDTH,
    make_forward_backward,
    make_leaf,
    make_tokens,
    make_workload,
)
from benchmarks.workload import DEVICE, DTYPE
from srcmtm.model.packing import to_int32_tensor
from srcmtm_kernels.add_norm import add_norm
from srcmtm_kernels.candidates import Candidates, Predictions
from srcmtm_kernels.feed_forward import feed_forward
from srcmtm_kernels.gather_rows import gather_rows
from srcmtm_kernels.linear import linear
from srcmtm_kernels.offsets import compute_offsets
from srcmtm_kernels.remask import RemaskParams, RemaskState, remask
from srcmtm_kernels.review_loss import review_loss
from srcmtm_kernels.rng import Dropout
from srcmtm_kernels.topk_tokens import topk_tokens
from srcmtm_kernels.vocabulary_head import token_loss


def iter_variants(function, use_compile):
    yield "PyTorch", function
    if use_compile:
        yield "PyTorch, compiled", torch.compile(function)


@pytest.fixture
def compare_gradients(compare_rates):
    """Times the forward and backward passes of two functions of the same `inputs`."""

    def compare(function, reference, inputs, row_count=ROWS, use_compile=False):
        make = partial(make_forward_backward, row_count=row_count)
        peers = {name: make(peer, *inputs) for name, peer in iter_variants(reference, use_compile)}
        compare_rates("rows", make(function, *inputs), peers)

    return compare


def test_add_norm(compare_gradients):
    dropout = Dropout(0.15, make_tokens(2**31), 0)
    vectors = [make_leaf(WIDTH, dtype=torch.float32) for _ in range(3)]

    def run_srcmtm(branch, residual, bias, norm_weight, norm_bias):
        return add_norm(branch, bias, residual, norm_weight, norm_bias, dropout)

    def run_pytorch(branch, residual, bias, norm_weight, norm_bias):
        total = residual + functional.dropout(branch + bias.to(DTYPE), 0.15)
        return total, functional.layer_norm(
            total, [WIDTH], norm_weight.to(DTYPE), norm_bias.to(DTYPE)
        )

    inputs = make_leaf(ROWS, WIDTH), make_leaf(ROWS, WIDTH), *vectors
    compare_gradients(run_srcmtm, run_pytorch, inputs)


def test_feed_forward(compare_gradients):
    def run_pytorch(x, up_projection, bias, down_projection):
        return [functional.linear(x, up_projection, bias.to(DTYPE)).relu() @ down_projection.T]

    inner = 4 * WIDTH
    inputs = (
        make_leaf(ROWS, WIDTH),
        make_leaf(inner, WIDTH),
        make_leaf(inner, dtype=torch.float32),
        make_leaf(WIDTH, inner),
    )
    compare_gradients(lambda *tensors: [feed_forward(*tensors, "relu")], run_pytorch, inputs)


def test_gather_rows(compare_rates):
    embedding, index = make_leaf(VOCABULARY_SIZE, WIDTH), make_tokens(VOCABULARY_SIZE)
    embedding.grad_dtype = None
    embedding.grad = torch.zeros(VOCABULARY_SIZE, WIDTH, device=DEVICE)
    upstream = make_leaf(ROWS, WIDTH).detach()
    workload = make_workload(lambda: gather_rows(embedding, index).backward(upstream))
    reference = make_workload(lambda: functional.embedding(index, embedding).backward(upstream))
    compare_rates("rows", workload, {"PyTorch": reference})


def test_review_loss(compare_gradients, use_compile):
    draft, gold = make_tokens(2), make_tokens(2)

    def run_srcmtm(hidden, weight, bias):
        return review_loss(hidden, weight, bias, draft, gold)[:1]

    def run_pytorch(hidden, weight, bias):
        logits = (hidden @ weight.to(DTYPE)).float() + bias
        keep = (draft == gold).float()
        return [functional.binary_cross_entropy_with_logits(logits, keep, reduction="sum")]

    inputs = (
        make_leaf(ROWS, WIDTH),
        make_leaf(WIDTH, dtype=torch.float32, scale=0.05),
        make_leaf(1, dtype=torch.float32),
    )
    compare_gradients(run_srcmtm, run_pytorch, inputs, use_compile=use_compile)


@pytest.mark.parametrize("phase", ["training", "decoding"])
def test_vocabulary_head(compare_rates, compare_gradients, phase):
    row_count = ROWS // 2
    inputs = make_leaf(row_count, WIDTH), make_leaf(VOCABULARY_SIZE, WIDTH, scale=0.1)
    gold = make_tokens(VOCABULARY_SIZE, row_count)
    bias = torch.zeros(VOCABULARY_SIZE, device=DEVICE)

    def run_srcmtm_loss(hidden, weight):
        return token_loss(hidden, weight, gold, 0.1)[:1]

    def run_pytorch_loss(hidden, weight):
        logits = hidden @ weight.T
        logits.argmax(1)
        return [
            functional.cross_entropy(
                logits.float(), gold.long(), reduction="sum", label_smoothing=0.1
            )
        ]

    @torch.no_grad()
    def run_pytorch_argmax():
        functional.linear(*inputs, bias.to(DTYPE)).log_softmax(1, torch.float32).max(1)

    if phase == "training":
        compare_gradients(run_srcmtm_loss, run_pytorch_loss, inputs, row_count)
    else:
        run_srcmtm = make_workload(lambda: topk_tokens(*inputs, bias), row_count)
        compare_rates("rows", run_srcmtm, {"PyTorch": make_workload(run_pytorch_argmax, row_count)})


def test_remask(compare_rates, use_compile):
    tokens, log_probs = make_tokens(VOCABULARY_SIZE), -torch.rand(ROWS, device=DEVICE)
    bounds, indices, counts = compute_offsets(LENGTHS), np.arange(len(LENGTHS)), (LENGTHS + 1) // 2

    def to_device(values):
        return to_int32_tensor(values, DEVICE)

    def make_zeros(size):
        return torch.zeros(size, device=DEVICE)

    per_candidate = bounds[:-1], 0 * LENGTHS, LENGTHS, indices, bounds
    candidates = Candidates(
        tokens.clone(), *map(to_device, per_candidate), None, to_device(LENGTHS)
    )
    state = RemaskState(
        *(tokens.clone(), make_zeros(ROWS), to_device(np.zeros(ROWS)), make_zeros(ROWS)),
        *map(to_device, (LENGTHS, LENGTHS, indices[:, None] + [0, 1])),
        *(make_zeros(len(LENGTHS)), make_zeros(len(LENGTHS)), to_device(LENGTHS)),
    )
    layout = np.pad(np.column_stack([bounds[:-1], bounds[1:]]), ((0, 0), (0, 3)))
    predicted = Predictions(
        to_device(layout), to_device(np.arange(ROWS)), tokens[:, None], log_probs[:, None]
    )
    run_srcmtm = make_workload(lambda: remask(candidates, state, predicted, RemaskParams(0, 1, 2)))

    is_token = torch.from_numpy(np.arange(LENGTHS.max()) < LENGTHS[:, None]).to(DEVICE)
    is_remasked = torch.from_numpy(np.arange(LENGTHS.max()) < counts[:, None]).to(DEVICE)
    padded_tokens = torch.zeros_like(is_token, dtype=torch.int32)
    scores = torch.ones_like(is_token, dtype=torch.float32)

    def run_pytorch():
        padded_tokens.masked_scatter_(is_token, tokens)
        order = scores.masked_scatter_(is_token, log_probs).argsort(stable=True)
        mask = torch.zeros_like(is_token).scatter_(1, order, is_remasked)
        padded_tokens.masked_fill_(mask, 0)
        return mask.flatten().nonzero_static(size=int(counts.sum()))

    variants = iter_variants(run_pytorch, use_compile)
    peers = {f"padded {name}": make_workload(function) for name, function in variants}
    compare_rates("rows", run_srcmtm, peers)


def test_linear(compare_rates):
    x, weight = make_leaf(ROWS, WIDTH), make_leaf(3 * WIDTH, WIDTH)
    upstream = make_leaf(ROWS, 3 * WIDTH).detach()
    weight.grad_dtype = None
    weight.grad = torch.zeros(weight.shape, device=DEVICE)
    workload = make_workload(lambda: linear(x, weight).backward(upstream))
    reference = make_workload(lambda: (x @ weight.T).backward(upstream))
    compare_rates("rows", workload, {"PyTorch": reference})
