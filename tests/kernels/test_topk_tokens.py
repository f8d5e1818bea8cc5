import pytest
import torch

from srcmtm_kernels.topk_tokens import topk_tokens
from tests.support.backends import randint, randn, to_target


@pytest.mark.parametrize(("vocab_size", "k"), [(16, 1), (2 * 4096 + 48, 3)])
def test_logits_are_never_rounded_to_16_bits(target, monkeypatch, vocab_size, k):
    monkeypatch.setattr("srcmtm_kernels.topk_tokens.CHUNK_ROWS", {"cpu": 4, "gpu": 4})
    hidden, weight = to_target(target, randn(7, 16), randn(vocab_size, 16))
    bias = torch.zeros(vocab_size, device=target.device)
    bias[: vocab_size // 2] = -torch.inf  # In the larger case, a whole block.
    scored_tokens = randint(vocab_size, 7).to(target.device)
    tokens, log_probs, scored_log_probs = topk_tokens(hidden, weight, bias, k, scored_tokens)
    exact = (hidden.double() @ weight.double().T + bias).log_softmax(1).float()
    assert tokens.tolist() == exact.topk(k).indices.tolist()
    expected = exact.topk(k).values, exact.gather(1, scored_tokens.long()[:, None])[:, 0]
    torch.testing.assert_close((log_probs, scored_log_probs), expected, atol=2e-5, rtol=1e-5)


def test_lowest_token_id_wins_a_tie(target):
    hidden, weight = to_target(target, torch.ones(1, 16), torch.zeros(8192, 16))
    weight[[37, 21, 5000]] = 1
    tokens = topk_tokens(hidden, weight, torch.zeros(8192, device=target.device), 3)[0]
    assert tokens.tolist() == [[21, 37, 5000]]


def test_many_rows_and_ranks_match_float64(target):
    """Several tiles of rows, and more ranks than some tiles have tokens."""
    hidden, weight = to_target(target, randn(150, 72), randn(144, 72))
    tokens, log_probs, _ = topk_tokens(hidden, weight, torch.zeros(144, device=target.device), 20)
    exact = (hidden.double() @ weight.double().T).log_softmax(1).float()
    for expected in (exact.topk(20).values, exact.gather(1, tokens.long())):
        torch.testing.assert_close(log_probs, expected, atol=5e-5, rtol=1e-5)
    assert (tokens.sort().values.diff() > 0).all()
