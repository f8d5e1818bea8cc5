import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor

from srcmtm.common.trees import map_tree
from srcmtm.data.order import EpochOrder
from srcmtm.data.prefetch import prefetch_map
from srcmtm.data.shapes import FixedShapes
from tests.support.models import IDS, RandomCorpusSide, make_objective, make_random_batcher


@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=80), st.integers(1, 400), st.integers(0, 3)
)
def test_an_epoch_has_each_sentence_once_in_updates_of_equal_size(lengths, batch_tokens, epoch):
    lengths = np.array(lengths)
    order = EpochOrder(lengths, batch_tokens, seed=1)
    first = epoch * order.updates_per_epoch
    updates = [order.get_indices(first + index) for index in range(order.updates_per_epoch)]
    assert sorted(np.concatenate(updates)) == list(range(len(lengths)))
    assert all(0 < lengths[update].sum() <= batch_tokens + lengths.max() for update in updates)


def test_sorted_corpus_is_shuffled_globally_in_each_epoch():
    order = EpochOrder(np.repeat(np.arange(1, 41), 100), 4000, seed=1)
    first, second = order.get_indices(0), order.get_indices(order.updates_per_epoch)
    assert np.mean(first) == pytest.approx(2000, rel=0.15)
    assert len(set(first) & set(second)) < len(first) / 4


def test_mask_count_and_mask_positions_are_uniform():
    side = RandomCorpusSide(0)
    side.sentences = [[1, 2, 3, 4]] * 4000
    batcher = make_random_batcher(make_objective())._replace(source=side, target=side)
    batch, counts = batcher.build_batch(0, np.arange(4000))
    masked = (
        (batch.micro_batches[0].masked.target.tokens[:16000] == IDS.mask_id).view(-1, 4).numpy()
    )
    assert np.bincount(masked.sum(1)) / 4000 == pytest.approx(
        [0, 0.25, 0.25, 0.25, 0.25], abs=0.025
    )
    assert masked.mean(0) == pytest.approx([0.625] * 4, abs=0.025)
    assert counts == (16000, masked.sum()) == (16000, batch.predicted_total.item())


def test_fixed_shapes_converge_after_few_updates():
    sides = {"source": RandomCorpusSide(1, 20_000, 40), "target": RandomCorpusSide(2, 20_000, 40)}
    batcher = make_random_batcher(make_objective(), 2, FixedShapes())._replace(**sides)
    order = EpochOrder(batcher.target.get_lengths(range(20_000)), 4096, seed=1)
    batches = [batcher.build_batch(update, order.get_indices(update))[0] for update in range(100)]
    shapes = [map_tree(lambda tensor: tensor.shape, batch, Tensor) for batch in batches]
    assert len(set(shapes)) <= 6
    assert len(batches[-1].micro_batches[0].gold) < 1.1 * 2048


def test_batches_are_prefetched_on_another_thread():
    third_is_ready = threading.Event()

    def build_batch(index):
        if index == 2:
            third_is_ready.set()
        return index

    batches = prefetch_map(build_batch, range(9))
    assert next(batches) == 0
    assert third_is_ready.wait(30)
    assert list(batches) == list(range(1, 9))


def test_injected_errors_are_replacements_repeats_and_swaps():
    side = RandomCorpusSide(0)
    side.sentences = [list(range(20, 40))] * 2000
    batcher = make_random_batcher(make_objective(planted_errors=0.04))._replace(
        source=side, target=side
    )
    (inputs,) = batcher.build_batch(0, np.arange(2000))[0].micro_batches
    errors, gold = inputs.injected_errors[:40_000].numpy(), inputs.gold[:40_000].numpy()
    masked = inputs.masked.target.tokens[:40_000].numpy() == IDS.mask_id
    assert (errors[masked] < 0).all()
    errors, gold = errors[~masked], gold[~masked]
    masks = [(errors >= 0) & (errors < 12), errors == gold - 1, errors == gold + 1]
    assert np.mean(masks, axis=1) == pytest.approx([0.02, 0.019, 0.0095], abs=0.003)
    assert np.array_equal(np.any(masks, axis=0), errors >= 0)
