"""Typed settings that validate themselves, with errors that name the invalid setting."""

import dataclasses
import difflib
import math
from collections.abc import Iterable
from typing import Any, ClassVar, Self, get_args

from srcmtm.common.errors import SrcmtmError

_TYPE_NAMES = {int: "an integer", float: "a number", bool: "true or false", str: "a string"}


def setting(
    default: Any,
    *,
    minimum: float = -math.inf,
    less_than: float = math.inf,
    choices: tuple[str, ...] = (),
    mutable: bool = False,
    help: str = "",
) -> Any:
    """Declares a field of a `Section`. A `mutable` setting may change when a run resumes."""
    rules = {"minimum": minimum, "less_than": less_than, "choices": choices, "mutable": mutable}
    return dataclasses.field(default=default, metadata=rules | {"help": help})


def option(help: str, default: Any = None, **rules: Any) -> Any:
    """Declares a setting that is also a command-line flag."""
    return setting(default, help=help, **rules)


@dataclasses.dataclass(frozen=True)
class Section:
    prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value, rules = field.name, getattr(self, field.name), field.metadata
            if field.default is None and value is None:
                continue
            field_type: Any = get_args(field.type)[0] if field.default is None else field.type
            if type(value) is not field_type and not (field_type is float and type(value) is int):
                raise self.make_error(name, f"must be {_TYPE_NAMES[field_type]}")
            if rules["choices"] and value not in rules["choices"]:
                raise self.make_error(name, f"must be one of {', '.join(rules['choices'])}")
            if field_type in (int, float) and not rules["minimum"] <= value < rules["less_than"]:
                upper = f" and below {rules['less_than']}" if rules["less_than"] < math.inf else ""
                raise self.make_error(name, f"must be at least {rules['minimum']}{upper}")

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        known_names = [field.name for field in dataclasses.fields(cls)]
        for name in keywords:
            if name not in known_names:
                raise make_unknown_name_error("option", name, known_names)
        return cls(**keywords)

    def make_error(self, name: str, rule: str) -> SrcmtmError:
        return SrcmtmError(f"{self.prefix}{name} {rule}, not {getattr(self, name)!r}")


def make_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> SrcmtmError:
    """Suggests the known name whose last dotted component is closest to that of `name`."""
    by_suffix = {known.rpartition(".")[2]: known for known in known_names}
    matches = difflib.get_close_matches(name.rpartition(".")[2], by_suffix, n=1)
    hint = f"; did you mean {by_suffix[matches[0]]}?" if matches else ""
    return SrcmtmError(f"there is no {kind} {name}{hint}")
