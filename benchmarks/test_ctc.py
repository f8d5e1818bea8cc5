"""The CTC ops, against torch's CTC loss and the matrix products that bound them."""

import numpy as np
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from benchmarks.ops import (
    LENGTHS,
    VOCABULARY_SIZE,
    WIDTH,
    make_forward_backward,
    make_leaf,
    make_tokens,
    make_workload,
)
from benchmarks.workload import DEVICE
from srcmtm.model.packing import to_int32_tensor
from srcmtm.model.slots import count_slots
from srcmtm_kernels.ctc import (
    PackedReferences,
    collapse_symbols,
    ctc_loss,
    label_drafts,
    predict_slots,
)
from srcmtm_kernels.offsets import compute_offsets

BLANK, BOUNDARY = 0, 1
BUCKET_COUNT = 8
"""torch needs padded batches, so it gets the sentences in buckets of similar lengths."""
TOKEN_COUNTS = np.sort(LENGTHS[: len(LENGTHS) // 2])
SLOT_COUNTS = count_slots(TOKEN_COUNTS, 1.5, 256)
SLOTS = int(SLOT_COUNTS.sum())


def make_inputs():
    tokens = 2 + make_tokens(VOCABULARY_SIZE - 2, int(TOKEN_COUNTS.sum()))
    slot_offsets, token_offsets = (
        to_int32_tensor(compute_offsets(counts), DEVICE) for counts in (SLOT_COUNTS, TOKEN_COUNTS)
    )
    return slot_offsets, PackedReferences(tokens, token_offsets, int(TOKEN_COUNTS.max()))


def test_ctc_loss_against_pytorch(compare_rates):
    hidden, weight = make_leaf(SLOTS, WIDTH), make_leaf(VOCABULARY_SIZE, WIDTH, scale=0.1)
    slot_offsets, references = make_inputs()
    slot_rows = torch.arange(SLOTS, device=DEVICE).split(SLOT_COUNTS.tolist())
    sentences = references.tokens.long().split(TOKEN_COUNTS.tolist())
    buckets = [
        (
            pad_sequence([slot_rows[index] for index in bucket]),
            pad_sequence([sentences[index] for index in bucket], batch_first=True),
            SLOT_COUNTS[bucket].tolist(),
            TOKEN_COUNTS[bucket].tolist(),
        )
        for bucket in np.array_split(np.arange(len(TOKEN_COUNTS)), BUCKET_COUNT)
    ]

    def run_pytorch(hidden, weight):
        loss = 0
        for rows, *targets in buckets:
            log_probs = (hidden[rows] @ weight.T).log_softmax(2, torch.float32)
            loss = loss + functional.ctc_loss(log_probs, *targets, BLANK, "sum", zero_infinity=True)
        return [loss]

    def run_srcmtm(hidden, weight):
        return [ctc_loss(hidden, weight, slot_offsets, references, BLANK)]

    @torch.no_grad()
    def run_matmuls():
        logits = hidden @ weight.T
        return logits @ weight, logits.T @ hidden

    torch.testing.assert_close(
        run_srcmtm(hidden, weight), run_pytorch(hidden, weight), rtol=1e-3, atol=0
    )
    peers = {
        # It copies its lengths from the host, which a graph cannot do.
        "torch's ctc_loss": make_forward_backward(
            run_pytorch, hidden, weight, row_count=SLOTS, use_graph=False
        ),
        "its three matrix products": make_workload(run_matmuls, SLOTS),
    }
    compare_rates(
        "slots", make_forward_backward(run_srcmtm, hidden, weight, row_count=SLOTS), peers
    )


def test_alignment_and_labels_against_matmul(compare_rates):
    """All that an update does without gradient. PyTorch has no op for the alignments."""
    hidden = make_leaf(SLOTS, WIDTH).detach()
    weight = make_leaf(VOCABULARY_SIZE, WIDTH, scale=0.1).detach()
    offsets, references = make_inputs()

    def run_srcmtm():
        symbols = predict_slots(hidden, weight, offsets, references, BLANK).argmax(1.5)
        drafts = collapse_symbols(symbols, offsets, offsets, SLOTS, BLANK, BOUNDARY)
        return label_drafts(drafts, references, BOUNDARY)

    peers = {
        "PyTorch's argmax alone": make_workload(lambda: (hidden @ weight.T).argmax(1), SLOTS),
        "its matrix product": make_workload(lambda: hidden @ weight.T, SLOTS),
    }
    compare_rates("slots", make_workload(run_srcmtm, SLOTS), peers)
