"""Scoring a model on the dev set, and tuning its search options there."""

from collections.abc import Callable
from typing import Any

import torch

from srcmtm.common.devices import get_precision_name
from srcmtm.evaluation.scores import Score, create_bleu_scorer
from srcmtm.markup.verification import get_output_text
from srcmtm.model.folder import SavedModel
from srcmtm.search.searches import SEARCHES
from srcmtm.training.distributed import ProcessGroup
from srcmtm.training.preparation import PreparedRun
from srcmtm.translation.translator import Translator

_LINES_PER_SIGNAL_CHECK = {"cpu": 256, "cuda": 4096}


class EvaluationInterrupted(Exception):
    """A signal arrived during an evaluation. The resumed run repeats the evaluation."""


class DevScorer:
    """Every rank calls each method, translates its shard of the lines, and gets the same result."""

    def __init__(
        self,
        prepared: PreparedRun,
        group: ProcessGroup,
        dtype: torch.dtype,
        is_signalled: Callable[[], bool],
    ) -> None:
        self._settings, self._sources = prepared.settings.dev, prepared.dev_sources
        self._bleu = create_bleu_scorer(prepared.dev_references, prepared.settings.data.tgt_lang)
        self._group, self._dtype, self._is_signalled = group, dtype, is_signalled

    def score(self, model: SavedModel) -> Score:
        """Uses fast search options, which suffice to compare the models of one run."""
        search = SEARCHES[model.metadata.decoding]
        options = search.get_dev_options(self._settings.iterations, self._settings.length_beam)
        return self._evaluate(self._create_translator(model), options)

    def tune(self, model: SavedModel) -> dict[str, float]:
        """Returns the best value of each tuned option. In a tie, the first value wins."""
        best: dict[str, float] = {}
        for name, values in SEARCHES[model.metadata.decoding].tuning_grid.items():
            translator = self._create_translator(model)
            scores = [self._evaluate(translator, best | {name: value}).value for value in values]
            best[name] = values[scores.index(max(scores))]
        return best

    def _create_translator(self, model: SavedModel) -> Translator:
        # No CUDA graph would be replayed.
        return Translator(model, self._group.device, get_precision_name(self._dtype), graphs=False)

    def _evaluate(self, translator: Translator, options: dict[str, Any]) -> Score:
        group, translations = self._group, []
        sources = self._sources[group.rank :: group.world_size]
        step = _LINES_PER_SIGNAL_CHECK.get(group.device.type, 256)
        for start in range(0, len(sources), step):
            if self._is_signalled():
                break
            results = translator.try_translate(
                sources[start : start + step], split=False, **options
            )
            translations += [*map(get_output_text, results)]
        shards = group.all_gather(translations)
        if sum(map(len, shards)) < len(self._sources):
            raise EvaluationInterrupted
        hypotheses = [""] * len(self._sources)
        for rank, shard in enumerate(shards):
            hypotheses[rank :: group.world_size] = shard
        return self._bleu(hypotheses)
