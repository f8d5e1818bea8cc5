"""A synthetic language pair with known links."""

import numpy as np


def make_aligned_corpus(pair_count, seed=0):
    """Returns sources, targets and links, with some local swaps and fertilities of 0, 1 and 2."""
    rng, vocabulary_rng = np.random.default_rng(seed), np.random.default_rng(0)
    source_words, target_words = (
        ["".join(vocabulary_rng.choice(list(letters), 7)) for _ in range(80)]
        for letters in ("abcdefgh", "прстуфхш")
    )
    weights = 1 / np.arange(8, 88)
    sources, targets, links = [], [], []
    for _ in range(pair_count):
        word_ids = rng.choice(
            80, rng.integers(3, 14), replace=False, p=weights / weights.sum()
        ).tolist()
        order = sorted(range(len(word_ids)), key=lambda i: i + 1.5 * (word_ids[i] % 7 == 0))
        emitted = [
            (i, prefix + target_words[word_ids[i]])
            for i in order
            for prefix in {3: (), 5: ("да", "")}.get(word_ids[i] % 20, ("",))
        ]
        sources.append(" ".join(source_words[word] for word in word_ids))
        targets.append(" ".join(word for _, word in emitted))
        links.append({(i, j) for j, (i, _) in enumerate(emitted)})
    return sources, targets, links
