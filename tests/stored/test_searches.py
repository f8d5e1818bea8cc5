"""The default searches keep their output and scores, for models with two decoder layers.

After a deliberate change, run this file as a script to store the new output.
"""

import json
from pathlib import Path

import pytest

from srcmtm import Translator
from srcmtm.text.lines import read_lines

DIRECTORY = Path(__file__).parent / "searches"
MODELS = "self-review", "draft-review"


def translate_sources(name):
    translator = Translator.load(DIRECTORY / name, precision="fp32")
    results = translator.translate_detailed(read_lines(DIRECTORY / "sources.en"))
    return [[result.text, round(result.hypotheses[0].score, 4)] for result in results]


@pytest.mark.parametrize("name", MODELS)
def test_default_search_gives_stored_output(name):
    stored = map(json.loads, read_lines(DIRECTORY / f"{name}.jsonl"))
    assert translate_sources(name) == [
        [text, pytest.approx(score, abs=2e-4)] for text, score in stored
    ]


if __name__ == "__main__":
    for name in MODELS:
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in translate_sources(name))
        (DIRECTORY / f"{name}.jsonl").write_text("".join(lines))
