"""The training schedule and the priors of each alignment method."""

from dataclasses import dataclass, replace

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.schema import Section, setting


@dataclass(frozen=True)
class Stage(Section):
    """EM iterations of one model."""

    model: str = setting("ibm1", choices=("ibm1", "hmm", "ibm3", "ibm4"))
    iterations: int = setting(1, minimum=0)
    coupling: str = setting("none", choices=("none", "product", "agreement"))
    """`product` counts the product of the two directions' posteriors (Liang et al. 2006);
    `agreement` constrains them to be equal (Ganchev et al. 2008)."""
    agreement_steps: int = setting(5, minimum=0, less_than=1000)
    max_phrase_length: int = setting(1, minimum=1, less_than=5)
    min_bigram_count: int = setting(0, minimum=0)  # Of bigrams inside phrases. 0 uses none.
    hill_climbing: bool = setting(True)  # If false, Models 3 and 4 count around the HMM's path.
    null_probability: float = setting(0.2, minimum=1e-9, less_than=1)
    spurious_probability: float = setting(0.03, minimum=1e-9, less_than=1)  # p1 of Models 3 and 4.
    min_posterior: float = setting(1e-4, minimum=0, less_than=1)  # Smaller ones are not counted.


@dataclass(frozen=True)
class Priors:
    """Weights are pseudo-counts. With the defaults, training is plain EM."""

    stem_lengths: tuple[int, ...] = ()  # For each, words with the same prefix share a table.
    backoff_weights: tuple[float, ...] = (0.0,)  # For each table, the weight of all later terms.
    spelling_weight: float = 0.0
    min_cooccurrences: int = 1  # Word pairs that share fewer sentences get no entry.
    discount: float = 0.0  # Subtracted from each count, like a sparse prior in variational Bayes.
    prune_threshold: float = 0.0
    class_count: int = 1  # The most frequent words have a class each, and the rest share the last.
    position_smoothing: float = 0.0  # The weight of pooled jumps, fertilities etc. in each row.
    jump_smoothing: float = 0.0  # The fraction of the pooled jump distribution that is uniform.


@dataclass(frozen=True)
class Method:
    stages: tuple[Stage, ...]
    priors: Priors
    symmetrize: str = "grow-diag-final-and"

    @property
    def count_columns(self) -> int:
        """One for each direction, or 1 if the directions share their counts."""
        return 1 if self.stages[-1].coupling == "product" else 2


def _build_joint(ibm1_iterations: int, hmm_iterations: int, min_cooccurrences: int) -> Method:
    stages = (
        Stage(model, iterations, "product", null_probability=0.05, min_posterior=1e-3)
        for model, iterations in (("ibm1", ibm1_iterations), ("hmm", hmm_iterations))
    )
    priors = Priors(
        stem_lengths=(5, 3),
        backoff_weights=(50.0, 50.0, 15.0),
        spelling_weight=0.2,
        min_cooccurrences=min_cooccurrences,
        prune_threshold=1e-3,
        class_count=1000,
        position_smoothing=5,
        jump_smoothing=0.02,
    )
    return Method(tuple(stages), priors, "posterior")


_SMOOTHED = Priors(backoff_weights=(1.0,), position_smoothing=20, jump_smoothing=0.02)
_SPARSE = replace(_SMOOTHED, discount=0.1, prune_threshold=1e-4)
_BY_CLASS = replace(_SPARSE, class_count=50)
_MODEL_1, _HMM = Stage("ibm1", 4), Stage("hmm", 5)
_MODEL_3 = (_MODEL_1, _HMM, Stage("ibm3", 1, hill_climbing=False), Stage("ibm3", 2))
_PHRASES = tuple(Stage("hmm", 2, max_phrase_length=length) for length in (2, 3, 4))
_BIGRAMS = Stage("hmm", 2, max_phrase_length=4, min_bigram_count=2)

METHODS = {
    "joint": _build_joint(2, 4, min_cooccurrences=1),
    "ibm1": Method((_MODEL_1,), _SPARSE),
    "hmm": Method((_MODEL_1, _HMM), _SPARSE),
    "ibm3": Method(_MODEL_3, _SPARSE),
    "ibm4": Method((*_MODEL_3, Stage("ibm4", 3)), _BY_CLASS),
    "word-to-phrase": Method((_MODEL_1, _HMM, *_PHRASES, _BIGRAMS), _SPARSE),
    "agreement": Method((_MODEL_1, Stage("hmm", 5, "agreement")), _BY_CLASS, "posterior"),
}
_LARGE_CORPUS_PAIRS = 100_000  # From this size, a shorter schedule is as accurate.


def get_method(name: str, pair_count: int = 0) -> Method:
    if name not in METHODS:
        raise SrcmtmError(f"method must be one of {', '.join(METHODS)}, not {name!r}")
    if name == "joint" and pair_count >= _LARGE_CORPUS_PAIRS:
        return _build_joint(1, 3, min_cooccurrences=2)
    return METHODS[name]
