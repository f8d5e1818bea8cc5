import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from srcmtm_kernels.backend import select_backend
from srcmtm_kernels.linear import apply_linears, linear
from srcmtm_kernels.linear.autograd import _is_faster_than_onednn
from tests.support.backends import assert_accurate, randn

sizes = st.integers(1, 19).map(lambda tiles: 32 * tiles)


def test_gradient_accumulates_in_float32_without_rounding(target):
    kernels = select_backend("linear", torch.empty(0, device=target.device, dtype=target.dtype))[1]
    has_kernel = hasattr(kernels, "add_weight_gradient") and target.dtype == torch.bfloat16
    if target.backend == "cpu" and not (has_kernel and _is_faster_than_onednn()):
        pytest.skip("this CPU leaves the gradient to oneDNN")
    x, weight, upstream = (
        randn(*shape).to(target.device, target.dtype) for shape in ((301, 64), (32, 64), (301, 32))
    )
    weight.requires_grad_().grad_dtype = None
    weight.grad = torch.ones(32, 64, device=target.device)
    linear(x.requires_grad_(), weight).backward(upstream)
    # A matmul that was rounded to 16 bits would have an error of 0.01 or more.
    exact = 1 + upstream.double().T @ x.double()
    torch.testing.assert_close(weight.grad, exact.float(), atol=2e-4, rtol=1e-5)
    torch.testing.assert_close(x.grad, upstream @ weight)


def test_apply_linears_matches_float64(target):
    inputs = [randn(37, 64), randn(32, 64), randn(48, 64), randn(32, 64, seed=1)]
    assert_accurate(lambda x, *weights: tuple(apply_linears(x, weights)), inputs, target)


@pytest.mark.skipif(
    not _is_faster_than_onednn(), reason="the kernel is for AVX-512 bf16 without AMX"
)
@given(rows=st.integers(1, 800), outputs=sizes, inputs=sizes)
@example(rows=385, outputs=544, inputs=32)
def test_accumulated_gradient_is_independent_of_thread_count(rows, outputs, inputs):
    x = randn(rows, 2 * inputs).bfloat16()[:, ::2]
    upstream = randn(rows, outputs, seed=1).bfloat16()
    weight = randn(outputs, inputs).bfloat16().requires_grad_()
    weight.grad_dtype, totals = None, []
    for threads in (3, 1):
        torch.set_num_threads(threads)
        weight.grad = torch.ones(outputs, inputs)
        linear(x, weight).backward(upstream)
        totals.append(weight.grad)
    assert torch.equal(*totals)
    exact = 1 + upstream.double().T @ x.double()
    torch.testing.assert_close(totals[0], exact.float(), atol=2e-4, rtol=1e-5)
