import pytest
import torch

from srcmtm_kernels.column_sums import reduce_vector_gradients, sum_columns
from tests.support.backends import randn


@pytest.mark.parametrize("rows", [0, 3, 700])
def test_sums_are_split_into_vectors_of_unequal_sizes(target, rows):
    partials = randn(rows, 48).to(target.device)
    expected = partials[:, :35].double().sum(0).float().split([33, 1, 1])
    torch.testing.assert_close(sum_columns(partials, [33, 1, 1]), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("allows_accumulation", [False, True])
def test_each_vector_gets_its_gradient_once(target, allows_accumulation):
    partials = randn(5, 3 * 24).to(target.device)
    vectors = [torch.zeros(24, device=target.device, requires_grad=True) for _ in range(2)]
    for vector in vectors:
        vector.grad = torch.ones_like(vector)
        if allows_accumulation:
            vector.grad_dtype = None
    absent, *returned = reduce_vector_gradients(partials, [None, *vectors])
    assert absent is None
    for vector, gradient, sums in zip(vectors, returned, partials.sum(0).chunk(3)[1:], strict=True):
        assert (gradient is None) == (allows_accumulation and target.backend == "gpu")
        torch.testing.assert_close(vector.grad + (0 if gradient is None else gradient), 1 + sums)
