"""The vocabulary head W1 in decoding, which allocates no full logit matrix."""

lazy import torch
lazy from torch import Tensor

from srcmtm_kernels.arguments import check_tensor, get_accumulation_dtype, make_contiguous
from srcmtm_kernels.backend import CPU_VECTOR_WIDTH, select_backend
from srcmtm_kernels.candidates import Shortlists
from srcmtm_kernels.tracer import make_traceable
lazy from srcmtm_kernels.topk_tokens import reference

CHUNK_ROWS = {"cpu": 512, "gpu": 4096}


@make_traceable
def topk_tokens(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    k: int = 1,
    scored_tokens: Tensor | None = None,
    shortlists: Shortlists | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each row's `k` most probable tokens, their log-probabilities, and that of its scored token.

    A `bias` of -inf excludes a token. Only a traced program applies `shortlists`: elsewhere, one
    large matmul is faster.
    """
    check_tensor("bias", bias, weight.shape[:1], get_accumulation_dtype(hidden), hidden)
    check_tensor("scored_tokens", scored_tokens, hidden.shape[:1], torch.int32, hidden)
    fits_cpu = len(weight) % CPU_VECTOR_WIDTH == 0
    backend, kernels = select_backend("topk_tokens", hidden, fits_cpu=fits_cpu)
    with torch.no_grad():
        if kernels is None:
            return reference.topk_tokens(hidden, weight, bias, k, scored_tokens)
        tokens = hidden.new_empty((len(hidden), k), dtype=torch.int32)
        log_probs = torch.empty_like(tokens, dtype=torch.float32)
        scored_log_probs = None if scored_tokens is None else log_probs.new_empty(len(hidden))
        per_row = make_contiguous(scored_tokens), tokens, log_probs, scored_log_probs
        chunk_rows = -(-CHUNK_ROWS[backend] // max(1, k // 8))  # Partial results grow with k.
        for start in range(0, len(hidden), chunk_rows):
            rows = slice(start, start + chunk_rows)
            chunks = (None if tensor is None else tensor[rows] for tensor in per_row)
            operands = [hidden[rows].contiguous(), weight.contiguous()]
            if backend == "cpu":  # The GPU's kernel includes the matmul.
                operands = [reference.compute_logits(*operands)]
            kernels.topk_tokens(*operands, bias.contiguous(), *chunks)
    return tokens, log_probs, scored_log_probs
