"""The options for link selection. This module imports no numpy."""

from dataclasses import dataclass

from srcmtm.common.schema import Section, setting

_GROW_HEURISTICS = "grow-diag", "grow-diag-final", "grow-diag-final-and"
SYMMETRIZATIONS = ("posterior", "intersection", "union", *_GROW_HEURISTICS)


@dataclass(frozen=True)
class LinkOptions(Section):
    direction: str = setting("both", choices=("both", "forward", "reverse"))
    """`forward` gives each target word at most one source word, and `reverse` the opposite."""
    symmetrize: str = setting("auto", choices=("auto", *SYMMETRIZATIONS))
    """`posterior` keeps the links whose mean posterior exceeds `threshold`, by default 0.5."""
    threshold: float = setting(0.0, minimum=0, less_than=1)
    """If above 0, a direction keeps the links with a higher posterior, not its Viterbi path."""

    def resolve(self, default_symmetrization: str) -> tuple[str, float]:
        """Returns the mode and the threshold for `kernels.align`."""
        mode = default_symmetrization if self.symmetrize == "auto" else self.symmetrize
        mode = mode if self.direction == "both" else self.direction
        return mode, self.threshold or (0.5 if mode == "posterior" else -1)
