from tests.support.translators import any_translator, student  # noqa: F401
