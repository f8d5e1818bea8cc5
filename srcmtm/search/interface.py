"""The base class of searches, and the types of their results."""

from bisect import bisect_right
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple, Self

lazy import numpy as np

lazy from srcmtm.common.extensions import check_overrides
lazy from srcmtm.model.folder import SavedModel
lazy from srcmtm.model.packing import Packed
lazy from srcmtm.runtime.runtime import Runtime
lazy from srcmtm.search.lexical_constraints import LexicalConstraints


class Iteration(NamedTuple):
    """One hypothesis after one decoder pass."""

    tokens: list[int]
    predicted: list[bool]
    log_probs: Sequence[float] = ()


class TokenHypothesis(NamedTuple):
    tokens: list[int]
    log_probs: Sequence[float] = ()
    """Of each token, over the whole vocabulary. Users see them as confidences."""
    score: float = 0.0
    constrained: Sequence[bool] = ()
    history: Sequence[Iteration] = ()

    def trim_ends(self, constraints: LexicalConstraints) -> TokenHypothesis:
        """Removes the tokens before an anchored start, and after an anchored end."""
        fixed = [index for index, is_fixed in enumerate(self.constrained) if is_fixed]
        before = range(fixed[0]) if constraints.anchored_start else ()
        after = range(fixed[-1] + 1, len(self.tokens)) if constraints.anchored_end else ()
        return self.remove_tokens({*before, *after})

    def remove_tokens(self, indices: Container[int]) -> TokenHypothesis:
        def filter_values[T](values: Sequence[T]) -> list[T]:
            return [value for index, value in enumerate(values) if index not in indices]

        tokens, log_probs = filter_values(self.tokens), filter_values(self.log_probs)
        constrained = filter_values(self.constrained)
        return self._replace(tokens=tokens, log_probs=log_probs, constrained=constrained)


class OutputDetails(NamedTuple):
    """The outputs that the caller needs in addition to the best tokens."""

    nbest: int = 1
    confidences: bool = False
    history: bool = False


class ReviewProbabilities(NamedTuple):
    """A reviewer's probabilities for the tokens of one target."""

    keep: Sequence[float]
    missing: Sequence[float] = ()
    """That a token is missing before each token, and at the end. Empty for Mask-Predict."""


type Hypotheses = Iterable[TokenHypothesis]


class SearchResults(Sequence[Hypotheses]):
    """Each source's hypotheses. They are created on demand, since most callers need only `best`."""

    def __init__(self, best: Packed, get_hypotheses: Callable[[int], Hypotheses]) -> None:
        """`best` has the tokens of each source's first hypothesis, or length 0 if there is none."""
        self.best, self._get_hypotheses = best, get_hypotheses

    @classmethod
    def from_hypotheses(cls, ranked: Sequence[Hypotheses]) -> SearchResults:
        if isinstance(ranked, SearchResults):
            return ranked
        tails = list(map(iter, ranked))
        heads = [list(islice(hypotheses, 1)) for hypotheses in tails]
        best = Packed.from_sequences([head[0].tokens if head else () for head in heads])
        return cls(best, lambda index: chain(heads[index], tails[index]))

    @classmethod
    def concatenate(cls, batches: Sequence[SearchResults]) -> SearchResults:
        if len(batches) <= 1:
            return batches[0] if batches else cls.from_hypotheses([])
        starts = list(accumulate(map(len, batches), initial=0))

        def get_hypotheses(index: int) -> Hypotheses:
            batch_index = bisect_right(starts, index) - 1
            return batches[batch_index][index - starts[batch_index]]

        columns = zip(*(batch.best for batch in batches), strict=True)
        return cls(Packed(*map(np.concatenate, columns)), get_hypotheses)

    def __len__(self) -> int:
        return len(self.best.lengths)

    def __getitem__(self, index: Any) -> Any:
        return self._get_hypotheses(range(len(self))[index])


def has_reviewer(saved: SavedModel) -> bool:
    """With its input shifted, as in Eq. 6, a reviewer does not see the token that it scores."""
    return saved.metadata.reviews and not saved.config.shift_review


class Search:
    """Subclass this, and pass an instance to `Translator.translate` as `search`."""

    rows_per_token: float = 1
    """Decoder rows for each source token, which determines the number of sources in a batch."""
    supports_constraints = False

    def __new__(cls, *_: Any, **__: Any) -> Self:
        """Not `__init__`, which a subclass need not call."""
        if not cls.__module__.startswith("srcmtm."):
            check_overrides(cls)
        return super().__new__(cls)

    def search(self, runtime: Runtime, sources: Sequence[list[int]]) -> Sequence[Hypotheses]:
        """Each source's hypotheses, best first."""
        raise NotImplementedError

    def search_constrained(
        self,
        runtime: Runtime,
        sources: Sequence[list[int]],
        constraints: Sequence[LexicalConstraints],
    ) -> Sequence[Hypotheses]:
        """As `search`, with required phrases. Called only if `supports_constraints` is True."""
        raise NotImplementedError
