"""Fake translators with predictable output."""

import re
from types import SimpleNamespace

_PROTECTED = re.compile(r"(<code>.*?</code>|<[^<>]*>|&\w+;|\{\d+\})", re.S)


class FakeTranslator:
    """Applies `transform` to the text between tags and placeholders, and records its batches."""

    def __init__(self, transform=str, language="de"):
        self._transform, self.metadata = (
            transform,
            SimpleNamespace(source_language="en", target_language=language),
        )
        self.batches = []

    def try_translate(self, segments, markup):
        self.batches.append(list(segments))
        return list(map(self.translate_segment, segments))

    def translate_segment(self, segment):
        chunks = _PROTECTED.split(segment)
        chunks[::2] = map(self._transform, chunks[::2])
        return "".join(chunks)


class LookupTranslator(FakeTranslator):
    """`translations` maps a segment to its translation or its error. Other segments are copied."""

    def __init__(self, translations, language="de"):
        super().__init__(language=language)
        self.translate_segment = lambda segment: translations.get(segment, segment)


def replace_dog(text):
    return text.replace("dog", "Hündin")
