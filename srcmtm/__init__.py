"""Non-autoregressive translation: a conditional masked translation model with self-review."""

# Lazy, so that `--help` and an exported model do not import torch.
lazy from srcmtm.alignment.aligner import Aligner
lazy from srcmtm.building.builder import build
lazy from srcmtm.common.errors import SrcmtmError
lazy from srcmtm.documents.formats import translate_document
lazy from srcmtm.runtime.cpu.export import export
lazy from srcmtm.search.interface import Search, TokenHypothesis
lazy from srcmtm.search.paper import PaperMaskPredict
lazy from srcmtm.training.objectives.objective import Objective, Prediction
lazy from srcmtm.training.presets import load_settings
lazy from srcmtm.training.trainer import train
lazy from srcmtm.translation.glossary import Glossary
lazy from srcmtm.translation.memory import Memory
lazy from srcmtm.translation.requests import Request
lazy from srcmtm.translation.translator import Translator

__version__ = "0.2.0"
