import pytest
import torch

from srcmtm_kernels.gather_rows import embed_tokens, gather_rows
from tests.support.backends import assert_accurate, randint, randn


def test_gather_rows_matches_float64(target):
    index = randint(40, 23).to(target.device)
    assert_accurate(lambda matrix: gather_rows(matrix * 1, index), [randn(40, 32)], target)


def test_embed_tokens_matches_float64(target):
    tokens, positions = (randint(high, 23).to(target.device) for high in (40, 9))

    def run_op(token_embedding, position_embedding):
        return embed_tokens(token_embedding, tokens, position_embedding, positions, 5.5)

    assert_accurate(run_op, [randn(40, 272), randn(9, 272)], target)


def test_frequent_row_is_summed_in_the_gradient_dtype(target):
    matrix = torch.zeros(3, 16, device=target.device, dtype=target.dtype, requires_grad=True)
    matrix.grad_dtype = None
    matrix.grad = torch.ones(3, 16, device=target.device)
    gather_rows(matrix, torch.ones(3000, dtype=torch.int32, device=target.device)).sum().backward()
    assert matrix.grad[:, 0].tolist() == [1, 3001, 1]


def test_out_of_range_index_is_rejected():
    with pytest.raises(IndexError):
        gather_rows(randn(3, 16), torch.tensor([3], dtype=torch.int32))
