"""The search options. Each is a keyword in Python and a flag on the command line."""

from dataclasses import dataclass
from typing import Any

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.schema import Section, option

_SEARCH_NAMES = ("auto", "fast", "thorough", "plain", "greedy")


@dataclass(frozen=True)
class SearchOptions(Section):
    """None leaves the choice to the search."""

    search: str = option(
        "Mask-Predict: fast (the default), thorough, or plain, which a given T or ℓ implies. "
        "Other models: greedy. Or a subclass of Search, as package.module:Class.",
        "auto",
    )
    reviews: int | None = option(
        "Draft and review: the maximum number of review passes.", minimum=0, less_than=10_002
    )
    blank_penalty: float | None = option(
        "Draft and review: favours longer drafts (default: the model's).", minimum=-20, less_than=20
    )
    iterations: int | None = option("Mask-Predict: decoder passes, T.", minimum=1, less_than=1001)
    length_beam: int | None = option("Mask-Predict: lengths to try, ℓ.", minimum=1, less_than=101)
    threshold: float | None = option(
        "Mask-Predict: mask all tokens below this probability.", minimum=0, less_than=1
    )
    review_weight: float | None = option(
        "Mask-Predict: the reviewer's weight in choosing a length. With plain, 0 is the paper's.",
        minimum=0,
        less_than=100,
    )
    length_bonus: float | None = option(
        "Mask-Predict: favours longer output (default: the model's).", minimum=-10, less_than=10
    )
    beam: int | None = option(
        "Left-to-right beam size (5 for an autoregressive model).", minimum=1, less_than=101
    )
    shortlist: bool | None = option("On a CPU, choose only among each sentence's likely tokens.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.search not in _SEARCH_NAMES and ":" not in self.search:
            rule = f"must be one of {', '.join(_SEARCH_NAMES)}, or package.module:Class"
            raise self.make_error("search", rule)

    def get_overrides(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def reject_options(self, model: str, *names: str, searches: tuple[str, ...] = ()) -> None:
        """Raises if one of `names` is set, or one of `searches` is chosen: `model` ignores them."""
        for name in self.get_overrides(*names):
            raise SrcmtmError(f"{name} does not apply to {model}")
        if self.search in searches:
            raise SrcmtmError(f"search {self.search} does not apply to {model}")
