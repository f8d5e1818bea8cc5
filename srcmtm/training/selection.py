"""Selecting the weights to save as RUN/model, by dev BLEU."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.serialization import NewerFormatError
from srcmtm.model.folder import SavedModel
from srcmtm.search.searches import SEARCHES
from srcmtm.training.checkpoint import load_snapshot, save_snapshot
from srcmtm.training.dev_scoring import DevScorer
from srcmtm.training.state import TrainState
from srcmtm.training.writer import CheckpointWriter, copy_to_host

_log = logging.getLogger("srcmtm")


class ScoredWeights(NamedTuple):
    bleu: float
    weights: Mapping[str, Tensor]
    """A copy on the host, never the live weights."""


class ModelSelector:
    """Every rank calls each method, and rank 0 writes the files.

    During training, only a model with a higher BLEU replaces RUN/model. The final model depends
    only on the snapshots, and not on where the run was interrupted.
    """

    def __init__(
        self, state: TrainState, scorer: DevScorer, max_snapshots: int, writer: CheckpointWriter
    ) -> None:
        self._state, self._progress, self._group = state, state.progress, state.group
        self._live, self._run = state.live_model, state.run
        self._scorer, self._max_snapshots, self._writer = scorer, max_snapshots, writer
        self._saved = ScoredWeights(-math.inf, {})
        self._tuned_options: dict[str, Any] = {}
        """Those of RUN/model. A better model inherits them until it is tuned."""

    def resume(self) -> None:
        """Scores RUN/model as the baseline for new weights, or rebuilds it if it is missing."""
        if not self._progress.update and self._live.tokenizer.is_pretrained:
            self._score(self._live.weights, "before fine-tuning")
        if not self._progress.best:
            return
        for update in self._progress.snapshot_updates:
            self._load_snapshot(update)  # Rejects a damaged snapshot before any training.
        if saved := self.load_saved_model():
            bleu = self._score(saved.weights, "the model so far")
            self._saved = ScoredWeights(bleu, saved.weights)
            names = SEARCHES[saved.metadata.decoding].tuning_grid
            self._tuned_options = {name: getattr(saved.metadata, name) for name in names}
        else:
            self._tune_and_save(self._select_best()[1])

    def load_saved_model(self) -> SavedModel | None:
        """Returns None if RUN/model is missing or damaged."""
        try:
            saved = SavedModel.load(self._run.model)
        except NewerFormatError:
            raise
        except SrcmtmError as error:
            _log.warning(f"{error}; rebuilding the model from the run's snapshots")
            saved = None
        if not all(self._group.all_gather(saved is not None)) or saved is None:
            return None
        get_signature = attrgetter("config", "tokenizer.fingerprint", "metadata.decoding")
        if get_signature(saved) != get_signature(self._live):
            raise SrcmtmError(f"{self._run.model} holds another run's model: move it elsewhere")
        return saved

    def evaluate(self) -> float:
        """Scores the live weights. Saves them as a snapshot and as RUN/model, if they qualify."""
        progress = self._progress
        bleu = self._score(self._live.weights, f"update {progress.update}")
        entry = bleu, progress.update  # In a tie, the later update ranks higher.
        progress.best = sorted([*progress.best, entry], reverse=True)[: self._max_snapshots]
        is_best = progress.best[0] == entry
        progress.evaluations_since_best = 0 if is_best else progress.evaluations_since_best + 1
        progress.evaluated = progress.update
        if entry in progress.best:
            weights = copy_to_host(self._live.weights)
            if self._group.is_rank_zero:
                path = self._run.get_snapshot_path(progress.update)
                self._writer.submit(partial(save_snapshot, path, weights))
            if self._is_improvement(bleu):
                self._save_model(ScoredWeights(bleu, weights))
        return bleu

    def save_final_model(self) -> float:
        """Marks the run as finished, and returns the dev BLEU of its final model."""
        self._writer.wait()
        self._group.all_gather(None)  # A barrier: rank 0 has now written the last snapshot.
        updates, best = self._select_best()
        self._tune_and_save(best)
        self._progress.final, self._progress.finished_at = updates, self._progress.update
        self._progress.finished_limit = self._state.max_updates
        return best.bleu

    def save_interim_model(self) -> None:
        """Saves the best model of an unfinished run. The live weights are a candidate too."""
        progress, best = self._progress, self._saved
        if not progress.best:
            self._save_model(ScoredWeights(-math.inf, copy_to_host(self._live.weights)))
            return
        if progress.evaluated < progress.update:
            bleu = self._score(self._live.weights, f"update {progress.update}")
            if self._is_improvement(bleu):
                best = ScoredWeights(bleu, copy_to_host(self._live.weights))
        is_previous_final_model = best is self._saved and progress.final
        if best.weights and not is_previous_final_model:
            self._tune_and_save(best)

    def _is_improvement(self, bleu: float) -> bool:
        # A BLEU of 0 is uninformative, so the later weights win.
        return bleu > self._saved.bleu or self._saved.bleu == 0

    def _select_best(self) -> tuple[list[int], ScoredWeights]:
        """Compares the best snapshot, the average of the best, and the previous final model."""
        bleu, update = self._progress.best[0]
        best_updates, best = [update], ScoredWeights(bleu, self._load_snapshot(update))
        seen = [[], [update]]
        for updates in ([update for _, update in self._progress.best], self._progress.final):
            if updates not in seen:
                seen.append(updates)
                weights = self._average_snapshots(updates)
                bleu = self._score(weights, f"average of updates {', '.join(map(str, updates))}")
                if bleu > best.bleu:
                    best_updates, best = updates, ScoredWeights(bleu, weights)
        return best_updates, best

    def _load_snapshot(self, update: int) -> dict[str, Tensor]:
        try:
            return load_snapshot(self._run.get_snapshot_path(update), self._live.weights)
        except NewerFormatError:
            raise
        except SrcmtmError as error:
            advice = "The run needs this snapshot: restore it, or train into another --out"
            raise SrcmtmError(f"{error}. {advice}") from None

    def _average_snapshots(self, updates: list[int]) -> dict[str, Tensor]:
        total = self._load_snapshot(updates[0])
        for update in updates[1:]:
            for name, weight in self._load_snapshot(update).items():
                total[name] += weight
        return {name: weight / len(updates) for name, weight in total.items()}

    def _score(self, weights: Mapping[str, Tensor], label: str) -> float:
        score = self._scorer.score(replace(self._live, weights=weights))
        _log.info(f"{label}: dev {score}")
        return score.value

    def _tune_and_save(self, best: ScoredWeights) -> None:
        self._tuned_options = self._scorer.tune(replace(self._live, weights=best.weights))
        for name, value in self._tuned_options.items():
            _log.info(f"tuned on the dev set: {name} = {value}")
        self._save_model(best)

    def _save_model(self, best: ScoredWeights) -> None:
        self._saved = best
        if self._group.is_rank_zero:
            metadata = replace(self._live.metadata, **self._tuned_options)
            model = replace(self._live, weights=best.weights, metadata=metadata)
            self._writer.submit(partial(model.save, self._run.model))
