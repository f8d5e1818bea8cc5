"""Translator fixtures that tests/markup and tests/translation share."""

import os

import pytest

from srcmtm import Translator
from tests.support.copying import replace_metadata

EXTRA_MODELS = os.environ.get("SRCMTM_OTHER_MODELS", "").split()
"""Directories of English-German models, for which the same tests must pass."""


@pytest.fixture(scope="session", params=["trained", "teacher", "drafter", *EXTRA_MODELS])
def any_translator(request):
    model = request.param
    return Translator.load(model if model in EXTRA_MODELS else request.getfixturevalue(model))


@pytest.fixture(scope="session")
def student(drafter):
    """Has the metadata of a student of `srcmtm build`, so it reads numbers and term marks."""
    return replace_metadata(Translator.load(drafter), term_marks=True, trained_length=48)
