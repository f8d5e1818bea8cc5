"""The architecture of a model, and the metadata that training records for decoding."""

from dataclasses import MISSING, asdict, dataclass
from typing import Any

from srcmtm.common.schema import Section, setting

REQUIRED_SETTINGS = """width feed_forward heads encoder_layers decoder_layers vocabulary max_length
norm activation initialization shift_review""".split()  # noqa: SIM905
"""A stored config lists these, and the others only if they differ from their defaults."""


@dataclass(frozen=True)
class ModelConfig(Section):
    """docs/settings.md describes each setting. The defaults are the `small` preset's."""

    prefix = "model."

    width: int = setting(256, minimum=8, less_than=16385)
    feed_forward: int = setting(1024, minimum=8, less_than=65537)
    heads: int = setting(4, minimum=1)
    encoder_layers: int = setting(3, minimum=1, less_than=257)
    decoder_layers: int = setting(3, minimum=1, less_than=257)
    vocabulary: int = setting(8000, minimum=320, less_than=1_000_001)
    max_length: int = setting(256, minimum=2, less_than=10_001)
    norm: str = setting("pre", choices=("pre", "post"))
    activation: str = setting("relu", choices=("relu", "gelu", "swish"))
    initialization: str = setting("scaled", choices=("scaled", "paper"))
    shift_review: bool = setting(False)
    rms_norm: bool = setting(False)
    norm_epsilon: float = setting(1e-5, minimum=1e-12, less_than=1)
    embedding_norm: bool = setting(True)
    query_bias: bool = setting(False)
    logit_bias: bool = setting(False)
    relative_distance: int = setting(0, minimum=0, less_than=10_001)
    extra_positions: int = setting(1, minimum=1, less_than=257)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % (2 * self.heads):
            rule = f"must be an even multiple of model.heads ({self.heads})"
            raise self.make_error("width", rule)
        if self.norm == "pre" and not self.embedding_norm:
            raise self.make_error("embedding_norm", "must be true if model.norm is pre")

    def to_stored_settings(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in asdict(self).items()
            if name in REQUIRED_SETTINGS or value != getattr(ModelConfig, name)
        }


@dataclass(frozen=True)
class ModelMetadata(Section):
    """The fields of config.json other than the architecture."""

    decoding: str = setting(MISSING, choices=("mask-predict", "beam-search", "draft-review"))
    reviews: bool = setting(MISSING)
    """Whether the review head was trained."""
    source_language: str = setting(MISSING)
    target_language: str = setting(MISSING)
    trained_length: int = setting(MISSING, minimum=1)
    """The 99.9th percentile of the training sources' lengths, in tokens."""
    longest_target: int = setting(MISSING, minimum=1)
    """N of section 3.3. A barely trained length head would otherwise predict any length."""
    length_bonus: float = setting(0.0, minimum=-100, less_than=100)
    """How much the fast and the thorough search favour longer candidates; tuned on the dev set."""
    slot_ratio: float = setting(0.0, minimum=0, less_than=100)
    """Draft and review: the draft's slots for each source token, taken from the corpus."""
    blank_penalty: float = setting(0.0, minimum=-100, less_than=100)
    """Draft and review: subtracted from the blank's logit in the draft; tuned on the dev set."""
    term_marks: bool = setting(False)
    """Whether the model was trained to copy a glossary's terms from marks in the source."""
