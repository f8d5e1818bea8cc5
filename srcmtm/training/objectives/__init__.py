"""The objectives, one per file. docs/code.md describes how to add one."""

from dataclasses import replace

import torch

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.extensions import instantiate_subclass
from srcmtm.training.objectives.autoregressive import AutoregressiveMethod
from srcmtm.training.objectives.draft_review import DraftReviewMethod
from srcmtm.training.objectives.mask_predict import MaskPredictMethod
from srcmtm.training.objectives.method import MethodSetup, TrainingMethod
from srcmtm.training.objectives.objective import Objective
from srcmtm.training.objectives.self_review import SelfReviewMethod
from srcmtm.training.settings import Settings

METHODS: dict[str, type[TrainingMethod]] = {
    "self-review": SelfReviewMethod,
    "mask-predict": MaskPredictMethod,
    "autoregressive": AutoregressiveMethod,
    "draft-review": DraftReviewMethod,
}


def create_method(objective: Objective, setup: MethodSetup) -> TrainingMethod:
    return METHODS[objective.settings.name](objective, setup)


def create_objective(settings: Settings) -> Objective:
    """Constructs the class that `settings` names, with the attributes that they record."""
    section = settings.objective
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(settings.training.seed)
        name = section.subclass
        objective = instantiate_subclass(name, Objective, section) if name else Objective(section)
    actual = objective.get_identity(section)["objective.parameters"]
    if section.subclass_attributes not in ("", actual):
        raise SrcmtmError(
            f"objective.subclass_attributes is {section.subclass_attributes}, but "
            f"{type(objective).__name__}(settings) has {actual}: pass that run's instance to "
            "srcmtm.train, or give --objective to accept the class as it is"
        )
    return objective


def record_objective(settings: Settings, objective: Objective) -> Settings:
    """Returns settings from which `create_objective` gives an equal objective, or an error."""
    cls = type(objective)
    name = "" if cls is Objective else f"{cls.__module__}:{cls.__qualname__}"
    attributes = objective.get_identity(settings.objective)["objective.parameters"]
    attributes = attributes if name or attributes != "()" else ""
    section = replace(settings.objective, subclass=name, subclass_attributes=attributes)
    return replace(settings, objective=section)
