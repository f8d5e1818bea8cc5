"""Measures one model for the tables and figures of Xie et al. 2020."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from srcmtm.evaluation.error_detection import evaluate_injected_errors
from srcmtm.evaluation.flops import Flops, count_draft_review_flops, count_training_flops
from srcmtm.evaluation.real_errors import evaluate_real_errors
from srcmtm.evaluation.scores import Lines, compute_bleu, compute_chrf, compute_repetition_rate
from srcmtm.markup.verification import get_output_text
from srcmtm.model.slots import EXTRA_SLOTS
from srcmtm.runtime.forced_decoding import force_decode
from srcmtm.search.draft_review import DraftReviewSearch
from srcmtm.search.interface import OutputDetails, Search
from srcmtm.search.mask_predict import MaskPredictSearch
from srcmtm.search.options import SearchOptions
from srcmtm.translation.translator import Translator

type Options = dict[str, Any]

_LATENCY_SENTENCES = 40
_LENGTH_BUCKETS = 5
_HISTORY = OutputDetails(history=True)


@dataclass
class ModelStudy:
    """For an autoregressive model. Subclasses add the measurements of iterative models."""

    translator: Translator
    sources: Lines
    references: Lines
    length_beam: int
    iterations: Sequence[int]
    """Mask-Predict's iteration counts, in ascending order."""
    _cache: dict[str, tuple[list[str], float]] = field(default_factory=dict)
    """By options as JSON: the translations of `sources`, and the seconds that they took."""

    @property
    def language(self) -> str:
        return self.translator.metadata.target_language

    def get_decodings(self) -> dict[str, Options]:
        """Returns the options of each row of Table 1."""
        return {"greedy": {"beam": 1}, "beam 5": {"beam": 5}}

    def get_best_options(self) -> Options:
        return {"beam": 5}

    def translate_sources(self, options: Options) -> list[str]:
        if (key := json.dumps(options)) not in self._cache:
            start_time = time.perf_counter()
            output = [*map(get_output_text, self.translator.try_translate(self.sources, **options))]
            self._cache[key] = output, time.perf_counter() - start_time
        return self._cache[key][0]

    def measure_quality(self, name: str, options: Options) -> dict[str, Any]:
        """Returns a row of Table 1. As in the paper, latency is for one sentence at a time."""
        output, timed_lines = self.translate_sources(options), self.sources[:_LATENCY_SENTENCES]
        start_time = time.perf_counter()
        for line in timed_lines:
            self.translator.try_translate([line], **options)
        milliseconds = 1000 * (time.perf_counter() - start_time) / len(timed_lines)
        bleu = compute_bleu(output, self.references, self.language)
        return {
            "decoding": name,
            "bleu": bleu.value,
            "signature": bleu.signature,
            "chrf": compute_chrf(output, self.references).value,
            "repeats": compute_repetition_rate(output, self.language).value,
            "milliseconds": milliseconds,
            "sentences_per_second": len(output) / self._cache[json.dumps(options)][1],
            "translations": output,
        }

    def measure_training(self, run_directory: Path) -> dict[str, Any] | None:
        """Tables 2 and 3, from the run's log. Assumes the sentence lengths of the test set."""
        log_path = run_directory / "log.jsonl"
        lines = log_path.read_text().split("\n")[:-1] if log_path.exists() else []
        if not (rows := list(map(json.loads, lines))):
            return None
        sides = map(self.translator.tokenizer.encode, (self.sources, self.references))
        source_count, target_count = (sum(map(len, side)) for side in sides)
        source_rows = (source_count + len(self.sources)) / target_count
        flops = self._count_flops(source_rows, len(self.sources) / target_count)
        batch_tokens = rows[-1]["tokens"] / rows[-1]["update"]
        per_update = {name: value * batch_tokens for name, value in flops._asdict().items()}
        rows = [row for row in rows if "dev_bleu" in row]
        curve = [{"flops": row["tokens"] * sum(flops), "bleu": row["dev_bleu"]} for row in rows]
        return {"flops_per_update": per_update, "dev_curve": curve}

    def measure_by_length(self) -> list[dict[str, Any]]:
        """Figure 3. The buckets are quantiles of the reference length."""
        lengths = np.array([len(line.split()) for line in self.references])
        edges = np.quantile(lengths, np.arange(1, _LENGTH_BUCKETS) / _LENGTH_BUCKETS)
        buckets, rows = np.searchsorted(edges, lengths), []
        output = self.translate_sources(self.get_best_options())
        for bucket in np.unique(buckets):
            indices = np.flatnonzero(buckets == bucket).tolist()
            references = [self.references[index] for index in indices]
            bleu = compute_bleu([output[index] for index in indices], references, self.language)
            label = "–".join(map(str, sorted({lengths[indices].min(), lengths[indices].max()})))
            rows.append({"words": label, "sentences": len(indices), "bleu": bleu.value})
        return rows

    def measure_refinement(self, example: str) -> dict[str, Any]:
        """Table 4, Figure 4 and error detection, which apply only to iterative models."""
        return {}

    def _count_flops(self, source_rows: float, sentence_count: float) -> Flops:
        """The arguments and the result are per target token."""
        saved, rows = self.translator.saved, 1 + sentence_count
        flops = count_training_flops(saved.config, saved.tokenizer.size, source_rows, rows, rows)
        return flops._replace(reviewer=0)


class _IterativeStudy(ModelStudy, ABC):
    is_causal: ClassVar[bool]

    def measure_refinement(self, example: str) -> dict[str, Any]:
        translator, sources, references = self.translator, self.sources, self.references
        outputs = {n: self.translate_sources(self._get_pass_options(n)) for n in range(1, 6)}
        rates = {n: compute_repetition_rate(outputs[n], self.language).value for n in outputs}
        real_errors = None
        if translator.has_reviewer:
            real_errors = evaluate_real_errors(translator, sources, outputs[1], references)
        return {
            "repeats_by_iteration": rates,
            "error_detection": evaluate_injected_errors(translator, sources, references),
            "real_errors": real_errors,
            "example": self._trace_example(example),
        }

    @abstractmethod
    def _get_pass_options(self, pass_count: int) -> Options: ...

    @abstractmethod
    def _create_history_search(self) -> Search: ...

    def _trace_example(self, line: str) -> dict[str, Any]:
        runtime, tokenizer = self.translator.runtime, self.translator.tokenizer
        source = tokenizer.encode_line(line)[: self.translator.metadata.trained_length]
        best = next(iter(self._create_history_search().search(runtime, [source])[0]))
        prefix = [tokenizer.boundary_id] * self.is_causal
        encoded, targets = runtime.encode([source]), [prefix + best.tokens]
        hidden = force_decode(runtime, encoded, targets, causal=self.is_causal, hidden=True).hidden
        hidden = hidden[len(prefix) :]
        hidden = hidden.astype(float) / np.linalg.norm(hidden, axis=1, keepdims=True)
        steps = [
            {"pieces": list(map(tokenizer.get_piece, step.tokens)), "predicted": step.predicted}
            for step in best.history
        ]
        return {"iterations": steps, "cosine_similarity": (hidden @ hidden.T).round(3).tolist()}


class MaskPredictStudy(_IterativeStudy):
    is_causal = False

    def get_decodings(self) -> dict[str, Options]:
        rows = {f"T = {count}": self._get_pass_options(count) for count in self.iterations}
        counts = [count for count in self.iterations if count > 1]
        if self.translator.has_reviewer:
            review = {"review_weight": MaskPredictSearch.review_weight}
            rows |= {f"T = {count}, reviewed": rows[f"T = {count}"] | review for count in counts}
        thorough = {"search": "thorough", "length_beam": self.length_beam}
        rows |= {f"T = {count}, thorough": thorough | {"iterations": count} for count in counts}
        return rows | {"fast, the default": {"search": "fast"}}

    def get_best_options(self) -> Options:
        return self._get_pass_options(self.iterations[-1])

    def _get_pass_options(self, pass_count: int) -> Options:
        return {"iterations": pass_count, "length_beam": self.length_beam, "review_weight": 0.0}

    def _create_history_search(self) -> Search:
        return MaskPredictSearch(4, self.length_beam, review_weight=0, details=_HISTORY)

    def _count_flops(self, source_rows: float, sentence_count: float) -> Flops:
        saved, head_rows = self.translator.saved, (1 + sentence_count) / 2
        flops = count_training_flops(saved.config, saved.tokenizer.size, source_rows, 1, head_rows)
        return flops if saved.metadata.reviews else flops._replace(reviewer=0)


class DraftReviewStudy(_IterativeStudy):
    is_causal = True

    def get_decodings(self) -> dict[str, Options]:
        rows = {"the draft": self._get_pass_options(1), "one review": self._get_pass_options(2)}
        return rows | {"the default": {}, "greedy": {"search": "greedy"}}

    def get_best_options(self) -> Options:
        return {}

    def _get_pass_options(self, pass_count: int) -> Options:
        return {"reviews": pass_count - 1}

    def _create_history_search(self) -> Search:
        return DraftReviewSearch.from_options(SearchOptions(), self.translator.saved, _HISTORY)

    def _count_flops(self, source_rows: float, sentence_count: float) -> Flops:
        saved = self.translator.saved
        slot_rows = saved.metadata.slot_ratio * (source_rows - sentence_count)
        rows = source_rows, slot_rows + EXTRA_SLOTS * sentence_count, 1 + sentence_count
        return count_draft_review_flops(saved.config, saved.tokenizer.size, *rows)


STUDY_CLASSES = {"mask-predict": MaskPredictStudy, "draft-review": DraftReviewStudy}
