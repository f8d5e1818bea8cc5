"""Revises the translation of a similar source, with any model that decodes left to right.

A model gives low probabilities to many words of a human translation. So each word is compared with
itself: it stays unless the new source makes it less probable than the draft's own source did.

1. Score the rest of the draft, and keep it up to its first rejected word.
2. Continue greedily from there.
3. Resume the draft at the first word that is probable again, and repeat.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from srcmtm.markup.drafts import ConvertedDraft
from srcmtm.runtime.runtime import EncoderOutput, Runtime, to_numpy
from srcmtm.search.beam_search import continue_greedily
from srcmtm.search.interface import TokenHypothesis
from srcmtm.search.left_to_right import compute_max_lengths, decode_causally
from srcmtm.text.languages import get_word_separator

MAX_DROP = 0.6
"""A word is rejected if its log-probability falls by more than this."""
MAX_RESUME_DROP, MIN_RESUME_LOG_PROB = 0.3, -7.0
"""The limits for the first token of the word at which the draft resumes."""
MAX_SKIPPED_TOKENS, TOKENS_PER_ROUND = 12, 10
MIN_LENGTH_RATIO = 0.7
"""Of the draft's length, scaled as the source's. A shorter revision is discarded."""
MARGIN = 0.5
"""Without the draft's source, a token is compared with the best token's score minus this."""


class _Revision:
    """`output` is final. The draft's `tokens` from `position` on are still to be reviewed."""

    def __init__(self, index: int, draft: ConvertedDraft, words: list[list[int]]) -> None:
        """`words` are the draft's, and the end token."""
        self.index, self.draft, self.tokens = index, draft, [*word for word in words]
        self._word_ends = dict(pairwise(accumulate(map(len, words), initial=0)))
        self.old_log_probs: np.ndarray | None = None
        self.output, self.position, self.result = list[int](), 0, TokenHypothesis([])
        self.is_writing, self._is_complete = False, False
        self._edit_position, self._may_delete = -1, True

    def keep_words(self, log_probs: np.ndarray, best_log_probs: np.ndarray) -> None:
        """The arguments are for `output`, followed by the rest of `tokens`."""
        start, offset = self.position, len(self.output)
        actual, best = log_probs[offset:], best_log_probs[offset:]
        drops = (
            best - MARGIN if self.old_log_probs is None else self.old_log_probs[start:]
        ) - actual
        drops = np.where(np.isclose(actual, best, atol=1e-3), np.minimum(drops, 0), drops)
        drops[[index - start for index in self.draft.stale_indices if index >= start]] = np.inf
        words = ((a - start, b - start) for a, b in self._word_ends.items() if a >= start)
        kept_count = next((a for a, b in words if not drops[a:b].sum() <= MAX_DROP), None)
        if kept_count is None or self._is_complete:
            tokens = self.output + self.tokens[start:-1]
            self.result = TokenHypothesis(tokens, log_probs[:-1].tolist(), float(log_probs.mean()))
            return
        self.output += self.tokens[start : start + kept_count]
        self.is_writing, self._may_delete = True, kept_count > 0 or self._edit_position < 0
        if self._may_delete:  # Otherwise the draft resumed at a wrong word, and the edit goes on.
            self._edit_position = start + kept_count
        self.position = self._edit_position

    def list_resumptions(self) -> list[int]:
        """The indices of the tokens at which the draft may resume."""
        starts = (a for a in self._word_ends if 0 <= a - self.position <= MAX_SKIPPED_TOKENS)
        return [start for start in starts if start not in self.draft.stale_indices]

    def write_words(self, words: list[list[int]], log_probs: np.ndarray) -> None:
        """Appends `words` up to the first resumption. `log_probs` is [tokens, resumptions]."""
        starts, row = self.list_resumptions(), 0
        old = -MARGIN if self.old_log_probs is None else self.old_log_probs[starts]
        is_probable = log_probs > np.maximum(old - MAX_RESUME_DROP, MIN_RESUME_LOG_PROB)
        for word in words:
            for start, can_resume in zip(starts, is_probable[row], strict=True):
                # A first token that the model's word shares is no evidence for the draft's word.
                if self.tokens[start] == word[0]:
                    can_resume = self.tokens[start : self._word_ends[start]] == word
                if can_resume and (row or (self._may_delete and start > self.position)):
                    self.position, self.is_writing = start, False
                    return
            if word == self.tokens[-1:]:
                self.position, self.is_writing = len(self.tokens) - 1, False
                self._is_complete = True
                return
            self.output += word
            row += len(word)
        self._may_delete = True


def revise_drafts(runtime: Runtime, drafts: Sequence[ConvertedDraft]) -> list[TokenHypothesis]:
    """A revision that exceeds the maximum length has no tokens."""
    end_id, limit = runtime.tokenizer.boundary_id, runtime.saved.config.max_length
    source = runtime.encode([draft.segment.tokens[:limit] for draft in drafts])
    max_lengths = compute_max_lengths(source, limit - 2).tolist()
    active = revisions = [
        _Revision(index, draft, _split_words(runtime, [*draft.tokens, end_id]))
        for index, draft in enumerate(drafts)
    ]
    if known := [revision for revision in revisions if revision.draft.source_tokens]:
        old_source = runtime.encode([revision.draft.source_tokens or [] for revision in known])
        targets = [revision.draft.tokens for revision in known]
        outputs = decode_causally(runtime, old_source, targets, range(len(known)))
        for revision, output in zip(known, outputs, strict=True):
            revision.old_log_probs = output.next_log_probs
    while active:
        active = [r for r in active if len(r.output) + len(r.tokens) - r.position < limit]
        if reading := [revision for revision in active if not revision.is_writing]:
            targets = [r.output + r.tokens[r.position : -1] for r in reading]
            outputs = decode_causally(runtime, source, targets, [r.index for r in reading])
            for revision, output in zip(reading, outputs, strict=True):
                revision.keep_words(output.next_log_probs, output.best_log_probs)
        if active := [r for r in active if r.is_writing and len(r.output) < max_lengths[r.index]]:
            _write_words(runtime, source, active)
    return [TokenHypothesis([]) if _has_omission(r) else r.result for r in revisions]


def _has_omission(revision: _Revision) -> bool:
    """Whether the result is too short, or has no new token although the source has one."""
    draft, tokens = revision.draft, revision.result.tokens
    old, new = draft.source_tokens or draft.segment.tokens, draft.segment.tokens
    expected_length = len(draft.tokens) * len(new) / len(old)
    has_new_words = bool(set(new) - set(old))
    is_unchanged = has_new_words and set(tokens) <= set(draft.tokens)
    return is_unchanged or len(tokens) < MIN_LENGTH_RATIO * expected_length


def _write_words(runtime: Runtime, source: EncoderOutput, revisions: list[_Revision]) -> None:
    end_id, embed = runtime.tokenizer.boundary_id, runtime.get_token_embeddings
    indices, prefixes = [r.index for r in revisions], [r.output for r in revisions]
    written = continue_greedily(runtime, source, prefixes, indices, TOKENS_PER_ROUND)
    all_words = [_split_words(runtime, tokens) for tokens in written]
    # The last word may be incomplete.
    all_words = [words if words[-1] == [end_id] else words[:-1] or words for words in all_words]
    targets = [sum(words[:-1], prefix) for prefix, words in zip(prefixes, all_words, strict=True)]
    outputs = decode_causally(runtime, source, targets, indices, hidden=True)
    bias = to_numpy(runtime.model.get_logit_bias(((end_id, 0.0),)))
    for revision, words, output in zip(revisions, all_words, outputs, strict=True):
        hidden, best, best_log_probs = (array[len(revision.output) :] for array in output[:3])
        tokens = [revision.tokens[start] for start in revision.list_resumptions()]
        log_sums = (hidden * embed(best)).sum(1) + bias[best] - best_log_probs
        logits = np.einsum("rw,tw->rt", hidden, embed(tokens)) + bias[tokens]
        revision.write_words(words, logits - log_sums[:, None])


def _split_words(runtime: Runtime, tokens: list[int]) -> list[list[int]]:
    """Punctuation and the end token are words, as is each token in a language without spaces."""
    tokenizer, words, previous = runtime.tokenizer, list[list[int]](), "."
    has_spaces = bool(get_word_separator(runtime.saved.metadata.target_language))
    for index, token in enumerate(tokens):
        text, can_continue = tokenizer.decode([token]), token != tokenizer.boundary_id and words
        is_inner = has_spaces and (previous[-1:] + text[:1]).isalnum()
        is_inner |= not (previous and tokenizer.starts_character(token))  # After a ▁ or a byte.
        if can_continue and is_inner and not tokenizer.starts_word_at(tokens, index):
            words[-1].append(token)
        else:
            words.append([token])
        previous = text
    return words
