"""The dev set: read from the user's files, or held out from the corpus."""

import hashlib

import numpy as np

from srcmtm.common.errors import SrcmtmError
from srcmtm.data.corpus import EMPTY_HASH, Corpus, CorpusFiles, ParallelLines

MAX_DEV_PAIRS = 1000
_PAIRS_PER_DEV_PAIR = 20


def read_dev_files(files: CorpusFiles) -> ParallelLines:
    """The pairs that have text on both sides."""
    with Corpus(files, None) as corpus:
        pairs = [pair for pair in zip(*corpus.read_lines(), strict=True) if all(pair)]
    if not pairs:
        raise SrcmtmError(f"the dev set is empty: {files} have no pair with text")
    return [source for source, _ in pairs], [reference for _, reference in pairs]


def hold_out_dev_set(corpus: Corpus) -> ParallelLines:
    """Removes 5% of the distinct sources from `corpus`, up to MAX_DEV_PAIRS, and returns them.

    They are selected by hash, so the selection depends on neither a seed nor the corpus order.
    Their duplicates remain: `find_duplicates` finds those.
    """
    sources, targets = corpus.hashes
    usable = corpus.keep_mask & (sources != EMPTY_HASH) & (sources != targets)
    if corpus.has_targets:
        usable &= targets != EMPTY_HASH
    distinct, first_indices = np.unique(sources[usable], return_index=True)
    if len(distinct) < 2:
        raise SrcmtmError(
            f"no dev set can be taken from {corpus.files}: there are too few pairs that have "
            "neither an empty side nor the same text on both sides"
        )
    count = min(MAX_DEV_PAIRS, -(-len(distinct) // _PAIRS_PER_DEV_PAIR))
    dev_mask = np.zeros_like(usable)
    dev_mask[np.flatnonzero(usable)[first_indices[:count]]] = True
    corpus.keep_mask &= ~dev_mask
    return corpus.read_lines(dev_mask)


def find_duplicates(dev_set: ParallelLines, corpus: Corpus) -> np.ndarray:
    """A mask of the kept pairs that share their source or their target with a dev pair."""
    shared = np.zeros_like(corpus.keep_mask)
    for hashes, lines in zip(corpus.hashes, dev_set, strict=True):
        shared |= np.isin(hashes, corpus.hash_lines(lines)) & (hashes != EMPTY_HASH)
    return shared & corpus.keep_mask


def compute_fingerprint(dev_set: ParallelLines) -> str:
    return hashlib.sha256("\n".join(dev_set[0] + dev_set[1]).encode()).hexdigest()
