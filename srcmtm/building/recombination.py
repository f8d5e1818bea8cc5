"""Generates more source text for a teacher to translate, by splicing existing sentences."""

import random
from collections import defaultdict
from collections.abc import Sequence

from srcmtm.building.words import WORD

_ATTEMPTS_PER_LINE = 5


def recombine_lines(
    lines: Sequence[str], count: int, seed: int, excluded: Sequence[str] = ()
) -> list[str]:
    """Returns up to `count` new lines. Each joins a prefix and a suffix at a shared word."""
    splits: list[tuple[str, int, str]] = []
    splits_by_word = defaultdict(list)
    for line in lines:
        for word in list(WORD.finditer(line))[1:-1]:
            splits.append((line, word.start(), word[0]))
            splits_by_word[word[0]].append(splits[-1])
    rng, seen = random.Random(seed), dict.fromkeys([*lines, *excluded])
    initial_count, max_length = len(seen), max(map(len, lines), default=0)
    for _ in range(_ATTEMPTS_PER_LINE * count if splits else 0):
        first, first_offset, shared_word = rng.choice(splits)
        second, second_offset, _ = rng.choice(splits_by_word[shared_word])
        if len(line := first[:first_offset] + second[second_offset:]) <= max_length:
            seen[line] = None
        if len(seen) == initial_count + count:
            break
    return list(seen)[initial_count:]


recombined = recombine_lines  # The documented name.
