"""A search with a known output, for testing the code before and after the search."""

from dataclasses import replace

from srcmtm import Search, TokenHypothesis, Translator


class CopySearch(Search):
    """Records its sources, and returns `transform` of their text as the translation."""

    def __init__(self, transform=str):
        self.transform, self.sources, self.texts = transform, [], []

    def search(self, runtime, sources):
        texts = list(map(runtime.tokenizer.decode, sources))
        self.sources += sources
        self.texts += texts
        return [[TokenHypothesis(runtime.tokenizer.encode_line(self.transform(t)))] for t in texts]


def replace_metadata(translator, **changes):
    metadata = replace(translator.metadata, **changes)
    return Translator(replace(translator.saved, metadata=metadata), translator.device)
