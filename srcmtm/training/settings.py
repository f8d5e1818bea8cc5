"""The training settings of docs/settings.md. The defaults are the `small` preset's."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import Field, asdict, dataclass, fields
from operator import attrgetter
from typing import Any, Self

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.schema import Section, make_unknown_name_error, setting
from srcmtm.model.config import ModelConfig


class Paths(tuple[str, ...]):
    """File names. A setting of this type accepts one name or a list of names."""

    def __new__(cls, value: Any = ()) -> Self:
        names = [value] if isinstance(value, str | os.PathLike) else value
        return super().__new__(cls, (os.fspath(name) for name in names if name != ""))


def convert_to_paths(section: Section, *names: str) -> None:
    """Converts the fields `names` of a frozen `section` to Paths, in its `__post_init__`."""
    for name in names:
        try:
            object.__setattr__(section, name, Paths(getattr(section, name)))
        except TypeError:
            raise section.make_error(name, "must be a file name or a list of them") from None


@dataclass(frozen=True)
class DataSettings(Section):
    """A resumed run identifies its files by their content, so the file names are mutable."""

    prefix = "data."

    src: Paths = setting(Paths(), mutable=True)
    tgt: Paths = setting(Paths(), mutable=True)
    input: Paths = setting(Paths(), mutable=True)
    columns: str = setting("", mutable=True)
    dev_src: str = setting("", mutable=True)
    dev_tgt: str = setting("", mutable=True)
    dev_input: str = setting("", mutable=True)
    src_lang: str = setting("", mutable=True)
    tgt_lang: str = setting("", mutable=True)
    tokenizer: str = setting("", mutable=True)
    max_ratio: float = setting(5.0, minimum=1)
    term_marks: bool = setting(False)

    def __post_init__(self) -> None:
        convert_to_paths(self, "src", "tgt", "input")
        super().__post_init__()
        if self.columns and not re.fullmatch(r"([1-9]\d{0,5}),(?!\1$)[1-9]\d{0,5}", self.columns):
            raise self.make_error("columns", "must be two column numbers, such as 2,3")


@dataclass(frozen=True)
class ObjectiveSettings(Section):
    prefix = "objective."

    name: str = setting(
        "self-review", choices=("self-review", "mask-predict", "autoregressive", "draft-review")
    )
    label_smoothing: float = setting(0.1, minimum=0, less_than=1)
    length_weight: float = setting(1.0, minimum=0)
    review_weight: float = setting(1.0, minimum=0)
    draft: str = setting("argmax", choices=("argmax", "sample"))
    planted_errors: float = setting(0.06, minimum=0, less_than=1)
    detach_encoder: bool = setting(False)
    draft_share: float = setting(0.5, minimum=0, less_than=1)
    slot_ratio: float = setting(0.0, minimum=0, less_than=100)
    # Mutable, since run.json identifies the subclass, whose module may move.
    subclass: str = setting("", mutable=True)
    subclass_attributes: str = setting("", mutable=True)


@dataclass(frozen=True)
class OptimizerSettings(Section):
    prefix = "optimizer."

    name: str = setting("adamw", choices=("adamw", "apex"), mutable=True)
    learning_rate: float = setting(1.5e-3, minimum=0, less_than=1)
    schedule: str = setting("linear", choices=("linear", "inverse-sqrt"))
    warmup: int = setting(400, minimum=0)
    beta1: float = setting(0.9, minimum=0, less_than=1)
    beta2: float = setting(0.98, minimum=0, less_than=1)
    epsilon: float = setting(1e-8, minimum=1e-30)
    weight_decay: float = setting(0.05, minimum=0)
    clip_norm: float = setting(1.0, minimum=0)


@dataclass(frozen=True)
class TrainingSettings(Section):
    prefix = "training."

    seed: int = setting(1, minimum=0, less_than=2**32)
    dropout: float = setting(0.15, minimum=0, less_than=1)
    batch_tokens: int = setting(1800, minimum=1)
    micro_batches: int = setting(1, minimum=1, less_than=4097, mutable=True)
    max_updates: int = setting(0, minimum=0, mutable=True)
    max_epochs: int = setting(20, minimum=0, mutable=True)
    max_minutes: float = setting(0.0, minimum=0, mutable=True)
    init_model: str = setting("", mutable=True)
    init_decoder_layers: int = setting(0, minimum=0, mutable=True)
    save_every: int = setting(0, minimum=0, mutable=True)
    save_minutes: float = setting(10.0, minimum=0, mutable=True)
    device: str = setting("auto", mutable=True)
    precision: str = setting("auto", choices=("auto", "fp32", "bf16", "fp16"), mutable=True)
    threads: int = setting(0, minimum=0, mutable=True)
    cuda_graphs: bool = setting(True, mutable=True)
    tensorboard: bool = setting(False, mutable=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.max_updates) == bool(self.max_epochs):
            raise SrcmtmError("give one of training.max_updates and training.max_epochs, above 0")

    def get_max_updates(self, updates_per_epoch: int) -> int:
        return self.max_updates or self.max_epochs * updates_per_epoch


@dataclass(frozen=True)
class DevSettings(Section):
    prefix = "dev."

    every: int = setting(500, minimum=1, mutable=True)
    patience: int = setting(10, minimum=0, mutable=True)
    average: int = setting(5, minimum=1, mutable=True)
    iterations: int = setting(4, minimum=1, less_than=1001)
    length_beam: int = setting(2, minimum=1, less_than=101)


@dataclass(frozen=True)
class Settings:
    data: DataSettings
    model: ModelConfig
    objective: ObjectiveSettings
    optimizer: OptimizerSettings
    training: TrainingSettings
    dev: DevSettings

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """The keys of `values` are dotted names, such as `model.width`."""
        keywords: dict[str, dict[str, Any]] = {section: {} for section in _SECTION_TYPES}
        for dotted_name, value in values.items():
            if dotted_name not in _FIELDS:
                raise make_unknown_name_error("setting", dotted_name, _FIELDS)
            section, name = dotted_name.split(".")
            keywords[section][name] = value
        return cls(**{name: _SECTION_TYPES[name](**keywords[name]) for name in keywords})

    @staticmethod
    def get_field_types() -> dict[str, Any]:
        return {name: field.type for name, field in _FIELDS.items()}

    def get_identity(self) -> dict[str, Any]:
        """Returns the settings that must not change when a run resumes."""
        names = (name for name, field in _FIELDS.items() if not field.metadata["mutable"])
        return {name: attrgetter(name)(self) for name in names}

    def to_toml(self) -> str:
        lines = []
        for section, values in asdict(self).items():
            pairs = (f"{name} = {json.dumps(v, ensure_ascii=False)}" for name, v in values.items())
            lines += [f"[{section}]", *pairs, ""]
        # These JSON literals are valid TOML, except for an unescaped DEL character.
        return "\n".join(lines).replace("\x7f", "\\u007f")


_SECTION_TYPES: dict[str, Any] = {field.name: field.type for field in fields(Settings)}
_FIELDS: dict[str, Field[Any]] = {
    f"{section}.{field.name}": field
    for section, section_type in _SECTION_TYPES.items()
    for field in fields(section_type)
}
