"""The host's CPU time for a line, text to text with default options, without the device's work."""

import time
from dataclasses import replace

import pytest
import sentencepiece
import torch

from benchmarks.workload import build_untrained_base, load_base_tokenizer, make_translation_workload
from srcmtm import Translator
from srcmtm.markup.plain import is_plain_line
from srcmtm.markup.segment import SegmentBuilder
from srcmtm.model.packing import compute_positions
from srcmtm.runtime.runtime import Runtime
from srcmtm.text.lines import read_lines

SEARCHES = {"draft and review": ("draft-review", {}), "greedy": ("beam-search", {"beam": 1})}


class EchoRuntime(Runtime):
    """Runs no pass. It writes each source into the search's state, as its translation."""

    def run(self, loop, source, state, read_back=True):
        candidates = state.candidates
        if source is None:
            return [candidates.tokens]
        lengths = source.lengths
        rows = candidates.offsets.repeat(lengths + 1) + compute_positions(lengths + 1)
        candidates.tokens[rows], candidates.ends[:] = source.states[0], lengths + 1
        if hasattr(state, "beams"):
            state.beams.final_scores[candidates.offsets + lengths] = 0
        return []


@pytest.fixture(scope="module")
def saved(corpus, runs_directory):
    tokenizer = load_base_tokenizer(corpus, runs_directory)
    sizes = {"width": 64, "heads": 2, "feed_forward": 64, "encoder_layers": 1, "decoder_layers": 1}
    saved = build_untrained_base(corpus, tokenizer, **sizes)
    return replace(saved, metadata=replace(saved.metadata, source_language="en"))


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("mode", ["plain lines", "all lines", "one plain line"])
def test_host_time(compare_rates, record_metric, request, corpus, saved, mode, search):
    decoding, options = SEARCHES[search]
    model = replace(saved, metadata=replace(saved.metadata, decoding=decoding))
    translator, builder = Translator(model, torch.device("cpu")), SegmentBuilder(model, False)
    translator.runtime = EchoRuntime(model, translator.runtime.model, translator.precision)
    translator.runtime.max_batch_rows = 65536  # As on a GPU.
    line_count = 500 if mode == "one plain line" else 4000
    lines = read_lines(request.config.getoption("text") or corpus[0])[:line_count]
    lines = [line for line in lines if mode == "all lines" or is_plain_line(line, builder)]
    assert mode == "all lines" or translator.translate(lines, **options) == lines
    processor = sentencepiece.SentencePieceProcessor(model_proto=saved.tokenizer.serialized)

    def run_sentencepiece():
        if mode == "one plain line":
            return len([processor.decode(processor.encode(line)) for line in lines])
        return len(processor.decode(processor.encode(lines, num_threads=1), num_threads=1))

    batches = [[line] for line in lines] if mode == "one plain line" else [lines]
    workload = make_translation_workload(translator.try_translate, batches, **options)
    peers = {"_SentencePiece": run_sentencepiece}
    rates = compare_rates("lines", workload, peers, 5, 1, time.process_time)
    record_metric("µs a line", 1e6 / rates["srcmtm"])
    record_metric("times SentencePiece's time", rates["_SentencePiece"] / rates["srcmtm"])
