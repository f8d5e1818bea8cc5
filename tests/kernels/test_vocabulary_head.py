import pytest
import torch

from srcmtm_kernels import vocabulary_head
from srcmtm_kernels.backend import force_backend
from srcmtm_kernels.rng import derive_key
from srcmtm_kernels.vocabulary_head import token_loss
from tests.support.backends import assert_accurate, randint, randn, to_target


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(vocabulary_head, "TRAINING_CHUNK_ROWS", {"cpu": 16, "gpu": 16})


@pytest.mark.parametrize(("rows", "vocab_size"), [(1, 16), (37, 80), (5, 4096 + 48)])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_token_loss_matches_float64(target, short_chunks, rows, vocab_size, smoothing):
    gold = randint(vocab_size, rows).to(target.device)
    gold[2::5] = -1

    def run_op(hidden, weight):
        return token_loss(hidden[:, ::2], weight, gold, smoothing)[0]

    assert_accurate(run_op, [randn(rows, 48), randn(vocab_size, 24) / 2], target)


@pytest.mark.parametrize("sampled", [False, True])
def test_drafts_match_reference(target, short_chunks, sampled):
    hidden, weight = to_target(target, randn(19, 16), randn(4096 + 48, 16))
    gold = randint(99, 19).to(target.device)
    keys = derive_key(5, torch.arange(19)).int().to(target.device) if sampled else None
    draft = token_loss(hidden, weight, gold, 0.1, keys)[1]
    with force_backend("reference"):
        assert torch.equal(draft, token_loss(hidden, weight, gold, 0.1, keys)[1])


def test_samples_follow_the_softmax():
    weight, rows = randn(32, 16) / 4, 20_000
    keys = derive_key(1, torch.arange(rows)).int()
    draft = token_loss(torch.ones(rows, 16), weight, torch.zeros_like(keys), 0.0, keys)[1]
    frequencies = torch.bincount(draft, minlength=32) / rows
    torch.testing.assert_close(frequencies, weight.sum(1).softmax(0), atol=0.01, rtol=0)
