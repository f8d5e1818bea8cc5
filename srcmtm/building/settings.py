"""The settings of a build: the `build.` section, and training settings for each model."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.schema import Section, make_unknown_name_error, setting
from srcmtm.model.config import ModelConfig
from srcmtm.training.presets import load_settings, merge_overrides, parse_assignment, read_config
from srcmtm.training.settings import Paths, Settings, convert_to_paths

type Overrides = Mapping[str, Any]

ROLES = TEACHER, STUDENT = "teacher", "student"
_OBJECTIVES = {TEACHER: "autoregressive", STUDENT: "draft-review"}
_SHARED_PREFIXES = "data.", "training.device", "training.threads", "training.max_minutes"


@dataclass(frozen=True)
class BuildSettings(Section):
    """docs/building.md describes each field."""

    prefix = "build."

    mono: Paths = setting(Paths(), mutable=True)
    teacher: str = setting("", mutable=True)
    student: bool = setting(True, mutable=True)
    clean: bool = setting(True)
    variants: bool = setting(True)
    recombine: str = setting("auto", choices=("auto", "always", "never"))
    beam: int = setting(4, minimum=1, less_than=101)

    def __post_init__(self) -> None:
        convert_to_paths(self, "mono")
        super().__post_init__()
        if not self.student and (self.teacher or self.mono):
            raise SrcmtmError("--teacher and --mono serve only a student: omit --no-student")

    def get_identity(self) -> dict[str, Any]:
        """Returns the settings that may not change when a build resumes."""
        names = (field.name for field in fields(self) if not field.metadata["mutable"])
        return {self.prefix + name: getattr(self, name) for name in names}


_FIELD_TYPES = {BuildSettings.prefix + field.name: field.type for field in fields(BuildSettings)}


class BuildRequest:
    """A training setting applies to both models, unless it starts with `teacher.` or `student.`."""

    def __init__(
        self, preset: str | None, config: str | os.PathLike[str] | None, overrides: Overrides
    ) -> None:
        file_overrides = read_config(Path(config)) if config else {}
        file_preset = file_overrides.pop("preset", None)
        self.preset, layers = preset or file_preset, (file_overrides, overrides)
        values = merge_overrides(*(_select_prefixed("build.", layer) for layer in layers))
        for name in values:
            if f"build.{name}" not in _FIELD_TYPES:
                known_names = [*Settings.get_field_types(), *_FIELD_TYPES]
                raise make_unknown_name_error("setting", f"build.{name}", known_names)
        self.build = BuildSettings(**values)
        self.final_role = STUDENT if self.build.student else TEACHER
        self.overrides = {role: self._merge_role_overrides(role, layers) for role in ROLES}
        shared_overrides = merge_overrides(*map(_select_unprefixed, layers))
        self.shared = load_settings(self.preset, None, shared_overrides)
        for role in ROLES:
            self.get_settings(role)  # Rejects an invalid value before any work.

    def get_settings(
        self, role: str, plan: Overrides | None = None, fixed: Overrides | None = None
    ) -> Settings:
        """The user's values override `plan`, and `fixed` overrides both."""
        objective = {"objective.name": _OBJECTIVES[role]}
        values = merge_overrides(objective, plan or {}, self.overrides[role], fixed or {})
        return load_settings(self.preset, None, values)

    def get_teacher_identity(self) -> dict[str, Any]:
        """The build checks these, since it does not reopen the run of a finished teacher."""
        identity = self.get_settings(TEACHER).get_identity()
        return {f"teacher.{name}": value for name, value in identity.items()}

    def get_student_config(self, teacher_config: ModelConfig) -> ModelConfig:
        """An external teacher supplies the sizes that the user does not specify."""
        config = teacher_config
        if self.preset or not (self.build.teacher or self.shared.training.init_model):
            config = self.get_settings(STUDENT).model
        # The decoder dominates the cost of translation, and a student needs fewer layers.
        config = replace(config, decoder_layers=math.ceil(config.decoder_layers * 2 / 3))
        return replace(config, **_select_prefixed("model.", self.overrides[STUDENT]))

    def _merge_role_overrides(self, role: str, layers: tuple[Overrides, ...]) -> dict[str, Any]:
        # Without a prefix, the objective is the student's, and init_model is the first model's.
        excluded = {"objective.name"} if role == TEACHER else set()
        if role == STUDENT and not self.build.teacher:
            excluded.add("training.init_model")
        role_layers: list[Overrides] = []
        for layer in layers:
            prefixed, shared = _select_prefixed(f"{role}.", layer), _select_unprefixed(layer)
            for name in prefixed:
                if name.startswith(_SHARED_PREFIXES) and name != "data.max_ratio":
                    raise SrcmtmError(f"{name} applies to the whole build: omit `{role}.`")
            role_layers += {key: shared[key] for key in shared if key not in excluded}, prefixed
        return merge_overrides(*role_layers)


def parse_build_assignment(text: str) -> tuple[str, Any]:
    """As `parse_assignment`, but also accepts `build.`, `teacher.` and `student.` names."""
    types = Settings.get_field_types()
    role_types = {f"{role}.{name}": types[name] for role in ROLES for name in types}
    return parse_assignment(text, types | role_types | _FIELD_TYPES)


def _select_prefixed(prefix: str, values: Overrides) -> dict[str, Any]:
    return {name.removeprefix(prefix): values[name] for name in values if name.startswith(prefix)}


def _select_unprefixed(values: Overrides) -> dict[str, Any]:
    return {name: values[name] for name in values if name.split(".")[0] not in ("build", *ROLES)}
