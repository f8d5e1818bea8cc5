"""Translating a block of lines: one search and one detokenization serve all of its segments."""

import unicodedata
from collections.abc import Sequence
from itertools import starmap
from typing import Any, NamedTuple
lazy import html

from srcmtm.common.errors import SrcmtmError
from srcmtm.markup.plain import find_unverified_outputs, is_plain_line
from srcmtm.runtime.batching import iter_batches
from srcmtm.runtime.runtime import Runtime
from srcmtm.search.interface import Hypotheses, OutputDetails, Search, SearchResults
from srcmtm.translation.line import Line, LineContext, SegmentTask
from srcmtm.translation.requests import Request, validate_request
lazy from srcmtm.translation.constraints import ConstraintEnforcer
lazy from srcmtm.translation.drafts import apply_drafts
lazy from srcmtm.translation.memory import MemoryIndex

_MAX_PIECE_LENGTH = 16  # In characters. It bounds the length of a line before it is tokenized.

type DecodedLine = str | Line | SrcmtmError
"""A `str` is the final translation of a plain line, which needs no `Line`."""


class BlockDecoder(NamedTuple):
    runtime: Runtime
    context: LineContext
    search: Search
    details: OutputDetails
    memory: MemoryIndex | None = None

    def decode_block(self, requests: Sequence[str | Request]) -> list[DecodedLine]:
        texts = list(map(self._get_plain_text, requests))
        sources = self._encode_plain_texts(texts)
        lines = {i: self._create_line(r) for i, r in enumerate(requests) if i not in sources}
        valid_lines = [line for line in lines.values() if isinstance(line, Line)]
        if drafted := [line for line in valid_lines if self.memory or line.request.draft]:
            apply_drafts(self.runtime, self.context, self.memory, drafted)
        tasks = [task for line in valid_lines for task in line.tasks if not task.hypotheses]
        outputs, ranked = self._run_search(tasks, [*sources.values()])
        translations = dict(zip(sources, outputs, strict=False))
        indices = [*sources]
        for position in self._find_unfinished([texts[index] for index in indices], outputs):
            line = lines[indices[position]] = self._create_line(requests[indices[position]])
            for task in line.tasks if isinstance(line, Line) else ():
                self._set_hypotheses(task, ranked[position], outputs[position])
        if self.context.options.markup == "html":
            translations = {i: html.escape(text, quote=False) for i, text in translations.items()}
        self._enforce_constraints(lines)
        for index, line in lines.items():
            if isinstance(line, Line) and not line.is_translated:
                lines[index] = SrcmtmError("the model gave no text for it")
        return list(map((translations | lines).__getitem__, range(len(requests))))

    def _get_plain_text(self, request: Any) -> str:
        """Returns the text of `request` if the model reads it unchanged, and otherwise ""."""
        builder, _, options, glossary = self.context
        if isinstance(request, Request) and request.partial is None and request.terms == ():
            request = request.text if request.draft is None else request
        if self.details.confidences or options.placeholder or not isinstance(request, str):
            return ""
        if self.memory:
            return ""
        text = request.strip(" ") if options.markup == "auto" else request
        is_plain = (
            len(request) <= _MAX_PIECE_LENGTH * builder.metadata.trained_length
            and is_plain_line(text, builder)
            and unicodedata.is_normalized("NFC", text)
            and not (glossary and glossary.find_terms(text))
        )
        return text if is_plain else ""

    def _encode_plain_texts(self, texts: list[str]) -> dict[int, list[int]]:
        """Returns the tokens by index, for the texts that are not empty and fit in one segment."""
        limit, runtime = self.context.builder.metadata.trained_length, self.runtime
        with runtime.release_python_lock():
            encoded = runtime.tokenizer.encode(texts)
        sources = {index: ids for index, ids in enumerate(encoded) if 0 < len(ids) <= limit}
        if (tokenizer := runtime.tokenizer).is_pretrained:  # `Segmenter` protects unknown text.
            return {i: ids for i, ids in sources.items() if tokenizer.unknown_id not in ids}
        return sources

    def _create_line(self, request: str | Request) -> Line | SrcmtmError:
        try:
            return Line(validate_request(request, self.context.options.markup), self.context)
        except SrcmtmError as error:
            return error

    def _find_unfinished(self, texts: list[str], outputs: list[str]) -> set[int]:
        """Returns the positions of the plain `texts` whose output is empty or needs restoration."""
        outputs = outputs[: len(texts)]
        unverified = find_unverified_outputs(texts, outputs) if self.context.options.protect else ()
        return {*unverified, *(position for position, output in enumerate(outputs) if not output)}

    def _enforce_constraints(self, lines: dict[int, Line | SrcmtmError]) -> None:
        tasks = []
        for index, line in lines.items():
            if isinstance(line, Line) and line.user_texts:
                try:
                    tasks += ConstraintEnforcer(self.runtime).constrain_tasks(line, self.search)
                except SrcmtmError as error:
                    lines[index] = error
        if tasks:
            self._run_search(tasks, [])

    def _run_search(
        self, tasks: Sequence[SegmentTask], plain_sources: list[list[int]]
    ) -> tuple[list[str], SearchResults]:
        """Sets the hypotheses of `tasks`. Returns the best texts and the results, plain first."""
        runtime, search, max_length = (
            self.runtime,
            self.search,
            self.runtime.saved.config.max_length,
        )
        sources = plain_sources + [task.segment.tokens[:max_length] for task in tasks]
        constraints = [task.constraints for task in tasks if task.constraints]
        rows, batches, end = search.rows_per_token, [], 0
        for batch in iter_batches(sources, lambda source: rows * len(source), runtime):
            end += len(batch)
            if batch_constraints := constraints[end - len(batch) : end]:
                raw = search.search_constrained(runtime, batch, batch_constraints)
                postprocess = ConstraintEnforcer(runtime).postprocess
                pairs = zip(raw, batch_constraints, strict=True)
                results: Sequence[Hypotheses] = list(starmap(postprocess, pairs))
            else:
                results = search.search(runtime, batch)
            if len(results) != len(batch):
                raise ValueError(f"the search gave {len(results)} results for {len(batch)} sources")
            batches.append(SearchResults.from_hypotheses(results))
        ranked = SearchResults.concatenate(batches)
        outputs = runtime.tokenizer.decode_packed(*ranked.best)
        for position, task in enumerate(tasks, len(plain_sources)):
            self._set_hypotheses(task, ranked[position], outputs[position])
        return outputs, ranked

    def _set_hypotheses(self, task: SegmentTask, hypotheses: Hypotheses, best_text: str) -> None:
        """Keeps the `nbest` best that are distinct and not empty."""
        task.hypotheses = {}
        for rank, hypothesis in enumerate(hypotheses):
            if text := self.runtime.tokenizer.decode(hypothesis.tokens) if rank else best_text:
                first = task.hypotheses.setdefault(text, hypothesis)
                if hypothesis.history and not first.history:
                    task.hypotheses[text] = first._replace(history=hypothesis.history)
            if len(task.hypotheses) == self.details.nbest:
                break
