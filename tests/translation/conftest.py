import os

import pytest

from srcmtm import Translator
from tests.support.copying import with_metadata

OTHER_MODELS = os.environ.get("SRCMTM_OTHER_MODELS", "").split()
"""Folders of English-German models, for which the same tests must pass."""


@pytest.fixture(scope="session", params=["trained", "teacher", "drafter", *OTHER_MODELS])
def any_translator(request):
    model = request.param
    return Translator.load(model if model in OTHER_MODELS else request.getfixturevalue(model))


@pytest.fixture(scope="session")
def built(drafter):
    """Is given numbers and marked terms, as a student of `srcmtm build` is."""
    return with_metadata(Translator.load(drafter), term_marks=True, trained_length=48)
