"""Removes repeats: adjacent positions that are predicted in parallel may get the same token."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain, islice

import numpy as np

from srcmtm.model.packing import Packed
from srcmtm.runtime.forced_decoding import force_decode
from srcmtm.runtime.runtime import EncoderOutput, Runtime
from srcmtm.search.interface import Hypotheses, SearchResults, TokenHypothesis
from srcmtm.text.tokenizer import Tokenizer

_SUSPECT_LOG_PROB, _KEEP_LOG_PROB = math.log(0.7), math.log(0.5)


def remove_repeats(
    runtime: Runtime, source: EncoderOutput, ranked: Sequence[Hypotheses], nbest: int
) -> Sequence[Hypotheses]:
    """Masks the first token of each low-probability repeat, and keeps it if it is repredicted."""
    tokenizer, results = runtime.tokenizer, SearchResults.from_hypotheses(ranked)
    tokens, lengths = results.best
    ends = lengths.cumsum()
    indices: Iterable[int] = range(len(lengths))
    if nbest == 1:  # Only a source with equal adjacent tokens needs a hypothesis object.
        (rows,) = (tokens[1:] == tokens[:-1]).nonzero()
        indices = dict.fromkeys(ends.searchsorted(rows, "right").tolist())
    tails = {index: iter(results[index]) for index in indices}
    heads = {index: list(islice(hypotheses, nbest)) for index, hypotheses in tails.items()}
    suspects = [
        (index, rank, position)
        for index, hypotheses in heads.items()
        for rank, hypothesis in enumerate(hypotheses)
        for position in _find_suspect_repeats(hypothesis, tokenizer)
    ]
    if suspects:
        targets = [list(heads[index][rank].tokens) for index, rank, _ in suspects]
        for target, (_, _, position) in zip(targets, suspects, strict=True):
            target[position] = tokenizer.mask_id
        output, end = force_decode(runtime, source, targets, [index for index, *_ in suspects]), 0
        removed: dict[tuple[int, int], set[int]] = {}
        for target, (index, rank, position) in zip(targets, suspects, strict=True):
            row, end = end + position, end + len(target)
            is_repredicted = output.best_tokens[row] == target[position + 1]
            if not is_repredicted or output.best_log_probs[row] < _KEEP_LOG_PROB:
                removed.setdefault((index, rank), set()).add(position)
        starts, lengths, removed_rows = ends - lengths, lengths.copy(), []
        for (index, rank), positions in removed.items():
            heads[index][rank] = heads[index][rank].remove_tokens(positions)
            if rank == 0:
                lengths[index] -= len(positions)
                removed_rows += [starts[index] + position for position in positions]
        tokens = np.delete(tokens, removed_rows)
    return SearchResults(
        Packed(tokens, lengths), lambda i: chain(heads[i], tails[i]) if i in heads else results[i]
    )


def _find_suspect_repeats(hypothesis: TokenHypothesis, tokenizer: Tokenizer) -> list[int]:
    """The first position of each repeated word or punctuation mark. Inner subwords are ignored."""
    tokens, log_probs, _, constrained, _ = hypothesis
    return [
        i
        for i in range(len(tokens) - 1)
        if tokens[i] == tokens[i + 1]
        and min(log_probs[i : i + 2]) < _SUSPECT_LOG_PROB
        and not constrained[i]
        and (text := tokenizer.decode([tokens[i]]))
        and ((text.isalpha() and tokenizer.starts_word(tokens[i])) or text in ".,;:")
    ]
