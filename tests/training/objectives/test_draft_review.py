from itertools import groupby

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from srcmtm import load_settings, train
from srcmtm.data.shapes import FixedShapes
from srcmtm.model.folder import SavedModel
from srcmtm.model.packing import to_int32_tensor
from srcmtm.model.slots import compute_slot_ratio, count_slots
from srcmtm.model.transformer import Rows
from srcmtm.training.distributed import ProcessGroup
from srcmtm.training.objectives import draft_review, paper
from srcmtm.training.updater import Updater
from srcmtm_kernels import ctc
from srcmtm_kernels.attention.layout import Layout
from tests.support.models import (
    IDS,
    RandomCorpusSide,
    compute_gradients,
    get_gradients,
    make_method,
    make_objective,
    make_random_batcher,
    make_random_model,
)
from tests.support.runs import FIXED_SCHEDULE, make_settings, read_checkpoint, read_log_rows

NAME = {"objective.name": "draft-review"}
BLANK, END = IDS.blank_id, IDS.boundary_id


def make_drafting_model(dropout=0.0, dtype=torch.float64):
    """A random model that drafts only blanks and corpus tokens, so some tokens are correct."""
    model = make_random_model(dropout, dtype)
    with torch.no_grad():
        model.token_embedding[12:BLANK] *= 0.01
        model.token_embedding[BLANK + 1 :] *= 0.01
    return model


def make_batcher(sources, targets, **changes):
    objective, sides = (
        make_objective(name="draft-review", **changes),
        (RandomCorpusSide(0), RandomCorpusSide(0)),
    )
    sides[0].sentences, sides[1].sentences = sources, targets
    return objective, make_random_batcher(objective)._replace(source=sides[0], target=sides[1])


def compute_reference_losses(model, source, target, inputs, index):
    """Returns the three losses of one sentence. Only the random draws come from `inputs`."""
    rows = slice(*inputs.slots.offsets[index : index + 2])
    count, gold = int(rows.stop - rows.start), torch.tensor(target)
    encoded = paper.encode(model, torch.tensor([IDS.length_id, *source]))
    references = ctc.PackedReferences(gold.int(), to_int32_tensor([0, len(target)]), len(target))

    def decode_slots(symbols):
        nearest = [1 + int((slot + 0.5) * len(source) / count) for slot in range(count)]
        layout, cross = (
            Layout.from_lengths([count], [count]),
            Layout.from_lengths([count], [len(encoded)]),
        )
        slot_rows = Rows(symbols.int(), to_int32_tensor(range(count)))
        return model.decode(
            slot_rows, layout, model.project_memory(encoded), cross, source_states=encoded[nearest]
        )

    draft_loss = review_loss = encoded.new_zeros(())
    tokens, next_tokens, keep_labels = target, [*target, END], None
    if count:
        empty = decode_slots(torch.full((count,), IDS.mask_id)).detach()
        offsets, logits = to_int32_tensor([0, count]), empty @ model.token_embedding.T
        aligned = ctc.predict_slots(
            empty, model.token_embedding, offsets, references, BLANK
        ).aligned
        is_revealed = (logits.argmax(1) != aligned).sum() > inputs.slots.reveal_thresholds[rows]
        hidden = decode_slots(aligned.where(is_revealed, IDS.mask_id))
        forced = aligned.where(is_revealed, -1)
        draft_loss = ctc.ctc_loss(hidden, model.token_embedding, offsets, references, BLANK, forced)

    if inputs.causal.reference.tokens[inputs.causal.offsets[index]] < 0:
        logits[:, BLANK] -= inputs.slots.blank_penalties[rows]
        symbols = [
            symbol if symbol == BLANK or error < 0 else error
            for symbol, error in zip(
                logits.argmax(1).tolist(), inputs.slots.injected_errors[rows].tolist(), strict=True
            )
        ]
        tokens = [token for token, _ in groupby(symbols) if token != BLANK]
        tokens = tokens[: len(target) + draft_review.EXTRA_DRAFT_ROWS]
        drafts = map(to_int32_tensor, ([END, *tokens], [0, len(tokens) + 1], [len(tokens)]))
        keep_labels, next_tokens = ctc.label_drafts(ctc.PackedDrafts(*drafts), references, END)

    hidden = paper.decode(model, encoded, torch.tensor([END, *tokens]), paper.M_L2R)
    word_loss = functional.cross_entropy(
        hidden @ model.token_embedding.T,
        torch.as_tensor(next_tokens).long(),
        reduction="sum",
        label_smoothing=0.1,
    )
    if keep_labels is not None:
        keep = hidden[1:] @ model.review_head + model.review_bias
        review_loss = functional.binary_cross_entropy_with_logits(
            keep, keep_labels[1:].double(), reduction="sum"
        )
    return torch.stack([draft_loss, word_loss, review_loss])


def test_dual_mask_pass_matches_separate_passes_per_sentence():
    model = make_drafting_model()
    objective = make_objective(name="draft-review", planted_errors=0.2, slot_ratio=1.5)
    batcher = make_random_batcher(objective)
    batch, counts = batcher.build_batch(0, np.arange(24))
    gradient, metrics = compute_gradients(model, objective, batch)

    model.zero_grad()
    pairs = list(zip(batcher.source.sentences, batcher.target.sentences, strict=True))[:24]
    losses = torch.stack(
        [
            compute_reference_losses(model, *pair, batch.micro_batches[0], n)
            for n, pair in enumerate(pairs)
        ]
    )
    (losses.sum() / (counts.tokens + 24)).backward()
    torch.testing.assert_close(metrics[:3], losses.sum(0).detach(), atol=0, rtol=1e-11)
    torch.testing.assert_close(gradient, get_gradients(model), atol=1e-11, rtol=1e-11)
    # Some pairs do not fit their slots, some use their reference, and some their draft.
    assert {tuple(row) for row in (losses > 0).int().tolist()} == {(0, 1, 0), (1, 1, 0), (1, 1, 1)}


@pytest.mark.parametrize(
    ("target", "fits"), [([1, 2, 3, 4], True), ([1, 2, 2, 4], False), ([1, 2, 3, 4, 5], False)]
)
def test_pair_that_exceeds_its_slots_trains_only_causal_rows(target, fits):
    changes = {"slot_ratio": 1.0, "draft_share": 0.999}
    objective, batcher = make_batcher([[7, 8]], [target], **changes)
    batch, _ = batcher.build_batch(0, np.arange(1))
    gradient, metrics = compute_gradients(make_drafting_model(), objective, batch)
    assert all(tensor.isfinite().all() for tensor in gradient.values())
    assert bool(metrics[0] > 0) == fits
    if not fits:
        (inputs,) = batch.micro_batches
        assert inputs.causal.next_tokens[: len(target) + 1].tolist() == [*target, END]
        assert inputs.slots.offsets[-1] == 0


def test_pair_of_max_length_fits_position_embedding():
    longest = [list(range(10)) * 2]
    objective, batcher = make_batcher(longest, longest, draft_share=0.999)
    _, metrics = compute_gradients(
        make_drafting_model(), objective, batcher.build_batch(0, np.arange(1))[0]
    )
    assert (metrics[:3] > 0).all()


def test_random_choices_have_configured_frequencies():
    sentences = [list(range(8))] * 3000
    _, batcher = make_batcher(sentences, sentences, slot_ratio=1.0, planted_errors=0.1)
    (inputs,) = batcher.build_batch(0, np.arange(3000))[0].micro_batches
    first_tokens = inputs.causal.reference.tokens[inputs.causal.offsets[:3000]]
    errors, thresholds = (
        inputs.slots.injected_errors[:30_000],
        inputs.slots.reveal_thresholds[:30_000],
    )
    event_masks = [first_tokens < 0, errors == BLANK, errors >= 0, thresholds < 5]
    glancing = draft_review.GLANCING_PROBABILITY * draft_review.REVEALS_PER_ERROR * 5 / 10
    expected = [batcher.method.settings.draft_share, 0.05, 0.1, glancing]
    assert [mask.float().mean().item() for mask in event_masks] == pytest.approx(expected, rel=0.08)


@given(st.floats(0.5, 3), st.integers(0, 99))
def test_slot_ratio_fits_nearly_all_pairs_and_ignores_outliers(length_ratio, seed):
    generator = np.random.default_rng(seed)
    sources = generator.integers(5, 40, 2000)
    targets = np.ceil(sources * length_ratio * generator.uniform(0.6, 1.5, 2000)).astype(np.int64)
    ratio = compute_slot_ratio(sources, targets)
    assert np.mean(count_slots(sources, ratio, 256) >= targets) >= 0.995
    assert ratio <= 1.5 * length_ratio + 0.1
    targets[:60] *= 5
    assert compute_slot_ratio(sources, targets) <= 2.6 * length_ratio + 0.15


@pytest.mark.gpu
def test_graph_replay_matches_cpu_gradient_without_synchronizing():
    objective = make_objective(name="draft-review", planted_errors=0.1)
    batcher = make_random_batcher(objective, 2, FixedShapes())
    batcher.build_batch(0, np.arange(60))  # Sets padded sizes that fit the later batches.
    batches = [batcher.build_batch(n, np.arange(9 * n, 10 * n + 20))[0] for n in range(3)]
    on_gpu, on_cpu = (
        Updater(
            make_drafting_model(0.2, torch.float32),
            make_method(objective),
            load_settings(),
            ProcessGroup(device),
            torch.float32,
        )
        for device in (torch.device("cuda", 0), torch.device("cpu"))
    )
    on_gpu.update(batches[0], 0.0).read()
    for batch in batches[1:]:
        torch.cuda.set_sync_debug_mode("error")
        try:
            pending = on_gpu.update(batch, 0.0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert pending.read().totals == pytest.approx(
            on_cpu.update(batch, 0.0).read().totals, rel=1e-4
        )
        gradients = on_gpu.weights.gradient.cpu(), on_cpu.weights.gradient
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    assert on_gpu._run_passes.capture_count == 1


def test_run_resumes_bit_for_bit(corpus, tmp_path):
    for run, updates in (("uninterrupted", 12), ("resumed", 5), ("resumed", 12)):
        changes = NAME | FIXED_SCHEDULE | {"training.max_updates": updates}
        train(make_settings(corpus, changes), tmp_path / run)
    runs = tmp_path / "uninterrupted", tmp_path / "resumed"
    torch.testing.assert_close(*map(read_checkpoint, runs), atol=0, rtol=0)
    first, last = read_log_rows(tmp_path / "uninterrupted")
    loss_names = ("draft_loss", "word_loss", "review_loss")
    assert last["loss"] == pytest.approx(sum(last[name] for name in loss_names))
    assert last["draft_loss"] < first["draft_loss"]
    assert 0.5 < last["review_accuracy"] <= 1


def test_slot_ratio_comes_from_settings_then_initial_model_then_corpus(corpus, tmp_path):
    def train_and_get_ratio(run, changes):
        settings = make_settings(corpus, NAME | {"training.max_updates": 1} | changes)
        metadata = SavedModel.load(train(settings, tmp_path / run).model).metadata
        assert (metadata.decoding, metadata.reviews) == ("draft-review", True)
        return metadata.slot_ratio

    assert 1 < train_and_get_ratio("estimated", {}) < 2.5
    assert train_and_get_ratio("configured", {"objective.slot_ratio": 2.5}) == 2.5
    assert train_and_get_ratio("tuned", {"training.init_model": tmp_path / "configured"}) == 2.5
