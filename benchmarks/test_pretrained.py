"""Pretrained translators against the same weights in CTranslate2: 2 threads, int8, text to text.

`--text` is English. The model of OPUS-MT's shape has random weights, and
all its translations are forced to one length.
"""

import json
import shutil
import sys
import timeit
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from sentencepiece import SentencePieceProcessor

from benchmarks.processes import COMMAND
from benchmarks.test_cold_start import compare_startups  # noqa: F401
from benchmarks.test_ctranslate import make_workload
from srcmtm import Translator
from srcmtm.pretrained.importing import download_weights
from srcmtm.pretrained.loading import load_model
from srcmtm.text.lines import read_lines

ctranslate2 = pytest.importorskip("ctranslate2")
transformers = pytest.importorskip("transformers")
ctranslate = pytest.importorskip("benchmarks.ctranslate")

RANDOM_OPUS_MT, OPUS_MT_VOCABULARY_SIZE, FORCED_LENGTH = "opus-mt-shape", 59514, 30
PEER_SCRIPT = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None  # As in a separate install.
import ctranslate2, sentencepiece
_, directory, prompt = sys.argv
pieces = sentencepiece.SentencePieceProcessor(directory + "/source.spm")
source = [*pieces.encode(prompt + input(), out_type=str), "</s>"]
translator = ctranslate2.Translator(directory, compute_type="int8")
(result,) = translator.translate_batch([source], beam_size=1, max_decoding_length=len(source) * 2)
print(pieces.decode(result.hypotheses[0]))
"""


class Model(NamedTuple):
    exported: Path
    peer: Path
    prompt: str
    is_random: bool


def write_random_opus_mt(directory):
    """It splits text with T5's SentencePiece model."""
    directory.mkdir()
    splitters = [str(directory / name) for name in ("source.spm", "target.spm")]
    for path in splitters:
        shutil.copy(download_weights("google-t5/t5-small") / "spiece.model", path)
    processor = SentencePieceProcessor(splitters[0])
    pieces = ["</s>", *processor.id_to_piece(list(range(2, len(processor))))]
    pad_id = OPUS_MT_VOCABULARY_SIZE - 1
    pieces += [*(f"▁word{index}" for index in range(len(pieces), pad_id)), "<pad>"]
    (vocabulary := directory / "vocab.json").write_text(
        json.dumps({piece: index for index, piece in enumerate(pieces)})
    )
    sizes = {"layers": 6, "attention_heads": 8, "ffn_dim": 2048}
    config = transformers.MarianConfig(
        vocab_size=len(pieces),
        d_model=512,
        activation_function="swish",
        scale_embedding=True,
        max_position_embeddings=512,
        eos_token_id=0,
        pad_token_id=pad_id,
        decoder_start_token_id=pad_id,
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
    )
    torch.manual_seed(0)
    model = transformers.MarianMTModel(config)
    model.final_logits_bias[0, 0] = -50  # It never predicts the end token.
    model.save_pretrained(directory)
    transformers.MarianTokenizer(*splitters, str(vocabulary), None, "en", "de").save_pretrained(
        directory
    )


@pytest.fixture(scope="module", params=["t5-small", "t5-base", RANDOM_OPUS_MT])
def model(request, runs_directory):
    """`--runs` keeps the converted models."""
    is_random, root = request.param == RANDOM_OPUS_MT, runs_directory / request.param
    original = root / "original" if is_random else download_weights(f"google-t5/{request.param}")
    prompt = "" if is_random else "translate English to German: "
    model = Model(root / "exported", root / "peer", prompt, is_random)
    if not model.exported.exists():
        root.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings(action="ignore"):
            if is_random:
                write_random_opus_mt(original)
            converter = ctranslate2.converters.TransformersConverter(str(original))
            converter.convert(str(model.peer), quantization="int8", force=True)
        splitter = original / ("source.spm" if is_random else "spiece.model")
        shutil.copy(splitter, model.peer / "source.spm")
        load_model(original, "en", "de").save(model.exported, int8=True)
    return model


@pytest.fixture
def read_subset(request, require_option):
    def read(count):
        """Lines that are evenly spaced in the text. `--lines` overrides `count`."""
        count = request.config.getoption("lines") or count
        lines = read_lines(require_option("text"))
        return lines[:: max(len(lines) // count, 1)][:count]

    return read


def load_peer(model, inter_threads, intra_threads):
    pieces = SentencePieceProcessor(str(model.peer / "source.spm"))
    translator = ctranslate2.Translator(
        str(model.peer),
        compute_type="int8",
        inter_threads=inter_threads,
        intra_threads=intra_threads,
    )

    def translate(lines, beam, batch_size):
        sources = pieces.encode([model.prompt + line for line in lines], out_type=str)
        max_length = FORCED_LENGTH + 1 if model.is_random else 2 * max(map(len, sources)) + 10
        results = translator.translate_batch(
            [[*source, "</s>"] for source in sources],
            beam_size=beam,
            max_batch_size=batch_size,
            max_decoding_length=max_length,
        )
        return [pieces.decode(result.hypotheses[0]) for result in results]

    return translate


def select_fastest_peer(model, lines, mode, beam, record_metric):
    """Doubles the batch size while that is faster, and then tries the other thread setting."""
    seconds, peers = {}, {}
    for name, threads in reversed(ctranslate.THREAD_SETTINGS.items()):
        peers[name] = load_peer(model, *threads)
        peers[name](lines[:2], 1, 1)
        batch_size = min(seconds, key=seconds.get)[1] if seconds else 16 if mode == "a file" else 1
        while batch_size * threads[0] <= len(lines):
            translate = partial(peers[name], beam=beam, batch_size=batch_size)
            seconds[name, batch_size] = timeit.timeit(
                make_workload(translate, lines, mode), number=1
            )
            if mode != "a file" or min(seconds, key=seconds.get) != (name, batch_size):
                break
            batch_size *= 2
    name, batch_size = min(seconds, key=seconds.get)
    record_metric(f"CTranslate2: {name}, batches of", batch_size)
    return partial(peers[name], beam=beam, batch_size=batch_size)


@pytest.mark.parametrize(
    ("mode", "beam", "line_count"),
    [("one at a time", 1, 50), ("a file", 1, 500), ("a file", 4, 200)],
)
def test_speed(
    compare_rates, record_metric, read_subset, monkeypatch, model, mode, beam, line_count
):
    lines = read_subset(line_count)
    if model.is_random:
        monkeypatch.setattr(
            "srcmtm.search.beam_search.compute_max_lengths",
            lambda source, _: np.full_like(source.lengths, FORCED_LENGTH),
        )
    peer = select_fastest_peer(model, lines, mode, beam, record_metric)
    torch.set_num_threads(2)  # After CTranslate2, which sets the same OpenMP thread count.
    # The peer does not split lines into sentences either.
    translate = partial(Translator.load(model.exported).translate, beam=beam, split=False)
    translate(lines[:2])
    peers = {"CTranslate2": make_workload(peer, lines, mode)}
    compare_rates("sentences", make_workload(translate, lines, mode), peers, 3, 0)


def test_startup(compare_startups, model):  # noqa: F811
    peer = [sys.executable, "-c", PEER_SCRIPT, model.peer, model.prompt]
    compare_startups(
        [*COMMAND, "translate", "--model", model.exported, "--beam=1"], {"CTranslate2": peer}
    )
