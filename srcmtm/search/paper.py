"""Mask-Predict (Ghazvininejad et al. 2019) in plain PyTorch, one candidate at a time.

This is the specification of `--search plain --review-weight 0`, and a base for custom rules.
"""

from collections.abc import Sequence
from inspect import signature

import torch
from torch import Tensor

from srcmtm.common.errors import SrcmtmError
from srcmtm.runtime.forced_decoding import force_decode
from srcmtm.runtime.runtime import EncoderOutput, Runtime
from srcmtm.search.interface import Hypotheses, Search, TokenHypothesis, has_reviewer


class PaperMaskPredict(Search):
    updates_observed = False
    """Whether an iteration also replaces the tokens that it did not mask."""

    def __init__(self, iterations: int = 10, length_beam: int = 5) -> None:
        self.iterations, self.length_beam = iterations, length_beam

    def to_mask(self, log_probs: Tensor, t: int) -> Tensor:
        """The positions to predict again after iteration t: the least probable ones.

        An override with a parameter `keep_log_probs` also gets the reviewer's scores, of Eq. 6.
        """
        count = max(1, len(log_probs) * (self.iterations - t) // self.iterations)
        return log_probs.argsort(stable=True)[:count]

    def search(self, runtime: Runtime, sources: Sequence[list[int]]) -> Sequence[Hypotheses]:
        ranked = []
        for tokens in sources:
            source = runtime.encode([tokens], lengths=True)
            order = torch.tensor(source.length_logits[0]).argsort(descending=True, stable=True)
            lengths = (order[: self.length_beam] + 1).tolist()
            candidates = [self._refine(runtime, source, length) for length in lengths]
            ranked.append(sorted(candidates, key=lambda candidate: -candidate.score))
        return ranked

    def _refine(self, runtime: Runtime, source: EncoderOutput, length: int) -> TokenHypothesis:
        tokens, log_probs = torch.zeros(length, dtype=torch.long), torch.zeros(length)
        masked, uses_reviewer = (
            torch.arange(length),
            "keep_log_probs" in signature(self.to_mask).parameters,
        )
        for t in range(1, self.iterations + 1):
            tokens[masked] = runtime.tokenizer.mask_id
            distributions = compute_log_probs(runtime, source, tokens)
            updated = slice(None) if self.updates_observed else masked
            log_probs[updated], tokens[updated] = distributions[updated].max(1)
            scores = (
                {"keep_log_probs": review_target(runtime, source, tokens)} if uses_reviewer else {}
            )
            if not len(masked := self.to_mask(log_probs, t, **scores)):
                break
        return TokenHypothesis(tokens.tolist(), log_probs.tolist(), log_probs.mean().item())


def compute_log_probs(runtime: Runtime, source: EncoderOutput, target: Tensor) -> Tensor:
    """Eq. 5 for one target of the first source: [length, vocabulary]."""
    hidden = torch.tensor(force_decode(runtime, source, [target.tolist()], hidden=True).hidden)
    logits = hidden @ torch.from_numpy(runtime.get_token_embeddings()).T
    return (logits + torch.as_tensor(runtime.model.get_logit_bias(())).cpu()).log_softmax(1)


def review_target(runtime: Runtime, source: EncoderOutput, target: Tensor) -> Tensor:
    """The logarithm of Eq. 6 for one target of the first source: [length]."""
    if not has_reviewer(runtime.saved):
        raise SrcmtmError("to_mask takes keep_log_probs, but this model cannot review")
    return torch.tensor(
        force_decode(runtime, source, [target.tolist()], causal=True).keep_log_probs
    )
