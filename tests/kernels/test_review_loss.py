import pytest
import torch

from srcmtm_kernels.review_loss import review_loss
from tests.support.backends import assert_accurate, randint, randn


@pytest.mark.parametrize(("rows", "width"), [(1, 16), (67, 48), (33, 512)])
def test_review_loss_matches_float64(target, rows, width):
    draft, gold = (randint(2, rows, seed).to(target.device) for seed in (0, 1))
    gold[5::7] = -1

    def run_op(hidden, weight, bias):
        return review_loss(hidden[:, ::2], weight, bias, draft, gold)[0]

    assert_accurate(run_op, [randn(rows, 2 * width), randn(width) / 4, randn(1)], target)


def test_extreme_logits_stay_exact_and_padding_is_ignored(target):
    hidden = torch.zeros(5, 16, device=target.device, dtype=target.dtype)
    hidden[:, 0] = torch.tensor([512, -512, 512, -512, 512])
    weight = torch.ones(16, device=target.device, requires_grad=True)
    draft, gold = torch.tensor([[1, 1, 1, 1, 1], [1, 2, 2, 1, -1]]).int().to(target.device)
    loss, correct_count = review_loss(
        hidden, weight, torch.zeros(1, device=target.device), draft, gold
    )
    loss.backward()
    assert (loss.item(), correct_count.item(), weight.grad[0].item()) == (1024, 2, 1024)
