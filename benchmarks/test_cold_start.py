"""From a new process to its first translated line, and the memory that this takes."""

import compileall
import statistics
import sys
from collections import defaultdict
from functools import partial

import pytest

import srcmtm
import srcmtm_kernels
from benchmarks.processes import COMMAND, measure_process
from srcmtm import export
from srcmtm.model.folder import MODEL_FILES, TOKENIZER_FILE, SavedModel
lazy from benchmarks.ctranslate import export_model

LINE = b"A man in a blue shirt is standing on a ladder.\n"
IMPORT_TORCH = [sys.executable, "-c", "import torch, os; os._exit(0)"]
CTRANSLATE = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None  # As in a separate install.
import ctranslate2, sentencepiece
_, directory, vocabulary, length_id = sys.argv
pieces = sentencepiece.SentencePieceProcessor(vocabulary)
source = [length_id, *map(str, pieces.encode(input()))]
translator = ctranslate2.Translator(directory, compute_type="int8")
(result,) = translator.translate_batch([source], beam_size=1)
print(pieces.decode(list(map(int, result.hypotheses[0]))))
"""


@pytest.fixture
def compare_startups(compare_rates, record_metric):
    for package in (srcmtm, srcmtm_kernels):  # As pip does, and has done for the peers.
        compileall.compile_dir(package.__path__[0], quiet=1)

    def run(srcmtm_command, peers):
        megabytes = defaultdict(list)

        def run_command(name, command):
            megabytes[name].append(measure_process(command, input=LINE).megabytes)
            return 1

        workloads = {name: partial(run_command, name, command) for name, command in peers.items()}
        rates = compare_rates(
            "starts", partial(run_command, "srcmtm", srcmtm_command), workloads, 5, 1
        )
        for name, rate in rates.items():
            record_metric(f"{name}, ms", 1000 / rate)
            record_metric(f"{name}, peak MB", statistics.median(megabytes[name]))
        return rates

    return run


def measure_megabytes(directory):
    paths = [directory / name for name in MODEL_FILES]
    return sum(path.stat().st_size for path in paths if path.exists()) / 1e6


def test_startup_against_torch_import(compare_startups, record_metric, require_option, tmp_path):
    SavedModel.load(require_option("model")).save(original := tmp_path / "original")
    exported, translate = export(original, tmp_path / "int8"), [*COMMAND, "translate", "--model"]
    peers = {"import torch": IMPORT_TORCH, "not exported": [*translate, original, "--device=cpu"]}
    rates = compare_startups([*translate, exported], peers)
    record_metric("fraction of the time of import torch", rates["import torch"] / rates["srcmtm"])
    record_metric("exported directory, MB", measure_megabytes(exported))
    record_metric(
        "fraction of the original's size", measure_megabytes(exported) / measure_megabytes(original)
    )


def test_startup_against_ctranslate2(compare_startups, require_option, tmp_path):
    """Both run the same autoregressive model, greedily. The peer's script does nothing else."""
    pytest.importorskip("ctranslate2")
    saved = SavedModel.load(require_option("teacher"))
    exported = export(require_option("teacher"), tmp_path / "int8")
    arguments = export_model(saved, tmp_path / "peer"), exported / TOKENIZER_FILE
    peer = [sys.executable, "-c", CTRANSLATE, *arguments, saved.tokenizer.length_id]
    compare_startups(
        [*COMMAND, "translate", "--model", exported, "--search=greedy"], {"CTranslate2": peer}
    )
