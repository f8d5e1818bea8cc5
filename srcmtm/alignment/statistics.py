"""The translation diversity of a corpus (Xie et al. 2020, section 4.4)."""

import numpy as np

from srcmtm.alignment.aligner import Aligner
from srcmtm.alignment.bitext import Bitext
from srcmtm.alignment.options import LinkOptions


def measure_diversity(bitext: Bitext) -> dict[str, float]:
    """Returns H(target word | linked source word) in bits, and the percentage of crossing links."""
    batches = list(Aligner.train_on_bitext(bitext, "joint", 0).iter_links(bitext, LinkOptions()))
    links = np.concatenate([batch.links for batch in batches])
    link_counts = np.concatenate([batch.link_counts for batch in batches])
    pair_indices = np.repeat(np.arange(bitext.pair_count), link_counts)
    sources, targets = (
        text.word_ids[text.offsets[pair_indices] + links[side]].astype(np.int64)
        for text, side in zip(bitext, ("source", "target"), strict=True)
    )
    entropy = _compute_entropy(sources << 32 | targets) - _compute_entropy(sources)
    crossing_count = total_count = 0
    for distance in range(1, int(link_counts.max())):
        same_pair = pair_indices[distance:] == pair_indices[:-distance]
        later, earlier = links[distance:], links[:-distance]
        crosses = (later["source"] > earlier["source"]) & (later["target"] < earlier["target"])
        crossing_count += int((crosses & same_pair).sum())
        total_count += int(same_pair.sum())
    return {"entropy": entropy, "crossing": 100 * crossing_count / max(total_count, 1)}


def _compute_entropy(values: np.ndarray) -> float:
    probabilities = np.unique(values, return_counts=True)[1] / max(len(values), 1)
    return float(-(probabilities * np.log2(probabilities)).sum())
