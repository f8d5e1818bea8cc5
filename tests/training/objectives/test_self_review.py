import numpy as np
import pytest
import torch

from srcmtm import train
from srcmtm.model import transformer
from srcmtm.model.transformer import Rows
from srcmtm.training.loop import TrainingLoop
from srcmtm.training.objectives.objective import Prediction, ReviewOutput
from tests.support.models import (
    compute_gradients,
    compute_paper_gradients,
    get_gradients,
    make_objective,
    make_random_batcher,
    make_random_model,
)
from tests.support.runs import make_settings

SENTENCES = np.arange(17)
VARIANTS = {
    "self-review": {},
    "sampled drafts": {"draft": "sample", "review_weight": 5.0},
    "detached encoder": {"detach_encoder": True},
    "injected errors": {"planted_errors": 0.3},
}


def compute_two_pass_gradients(model, objective):
    """Computes the update without micro-batches: predict, review, and one backward pass."""
    batch, counts = make_random_batcher(objective).build_batch(3, SENTENCES)
    (inputs,), (predict_pass, review_pass) = batch.micro_batches, batch.passes
    masked_inputs = inputs.masked
    model.zero_grad()
    encoded = model.encode(*masked_inputs.source)
    hidden = model.decode(
        masked_inputs.target,
        predict_pass.layout,
        model.project_memory(encoded),
        predict_pass.source_layout,
    )
    word_loss, tokens = objective.word_loss(
        Prediction(
            hidden[masked_inputs.masked_rows],
            model.token_embedding,
            masked_inputs.masked_gold,
            masked_inputs.draft_seeds,
        )
    )
    length_logits = model.compute_length_logits(encoded, masked_inputs.length_rows)
    draft = masked_inputs.target.tokens.index_put((masked_inputs.masked_rows,), tokens)
    draft = draft.where(inputs.injected_errors < 0, inputs.injected_errors)
    memory = model.project_memory(
        encoded.detach() if objective.settings.detach_encoder else encoded
    )
    rows = Rows(draft, masked_inputs.target.positions, inputs.review_seeds)
    hidden = model.decode(rows, review_pass.layout, memory, review_pass.source_layout)
    review = ReviewOutput(hidden, model.review_head, model.review_bias, draft, inputs.gold)
    loss = word_loss + objective.length_loss(length_logits, masked_inputs.lengths)
    ((loss + objective.review_loss(review)[0]) / counts.masked).backward()
    return get_gradients(model)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("micro_batches", [1, 2, 5])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.float32, 3e-5)])
def test_mixed_passes_match_two_pass_gradient(variant, micro_batches, dtype, tolerance):
    model, objective = make_random_model(0.3, dtype), make_objective(**VARIANTS[variant])
    batch, _ = make_random_batcher(objective, micro_batches).build_batch(3, SENTENCES)
    assert len(batch.passes) == micro_batches + 1
    gradient, _ = compute_gradients(model, objective, batch)
    torch.testing.assert_close(
        gradient, compute_two_pass_gradients(model, objective), atol=tolerance, rtol=0
    )
    assert gradient["review_head"].any()


def test_dropout_mask_depends_on_update():
    objective = make_objective()
    first, second = (
        make_random_batcher(objective).build_batch(update, SENTENCES)[0] for update in (0, 1)
    )
    losses = [
        compute_gradients(make_random_model(rate), objective, batch)[1][
            1
        ].item()  # length_loss: encoder only.
        for rate, batch in ((0.0, first), (0.0, second), (0.3, first), (0.3, second))
    ]
    assert losses[0] == losses[1]
    assert len(set(losses)) == 3


@pytest.mark.parametrize("shift_review", [False, True])
def test_mixed_passes_match_paper_losses_and_gradient(shift_review):
    model, objective = make_random_model(shift_review=shift_review), make_objective()
    batcher = make_random_batcher(objective, micro_batches=3)
    batch, counts = batcher.build_batch(0, SENTENCES)
    gradient, metrics = compute_gradients(model, objective, batch)
    expected = compute_paper_gradients(model, batcher, batch, counts)
    torch.testing.assert_close((gradient, metrics[:3]), expected, atol=1e-11, rtol=1e-11)


def test_training_launches_attention_with_both_masks(corpus, tmp_path, monkeypatch):
    launches, attention = [], transformer.attention

    def record_attention(query, key_value, layout, *arguments):
        if key_value is None:
            non_empty = layout.sentences[layout.sentences[:, 1] > layout.sentences[:, 0]]
            launches.append(set(non_empty[:, 4].tolist()))
        return attention(query, key_value, layout, *arguments)

    monkeypatch.setattr(transformer, "attention", record_attention)
    monkeypatch.setattr(TrainingLoop, "_evaluate", lambda _: None)
    changes = {"training.max_updates": 2, "training.micro_batches": 3}
    train(make_settings(corpus, changes), tmp_path / "run")
    # For each update of the one decoder layer: two mixed passes, and the last review.
    assert (launches.count({0, 1}), launches.count({1})) == (4, 2)
