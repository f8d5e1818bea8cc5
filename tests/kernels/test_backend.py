import logging

import pytest
import torch

from srcmtm_kernels import backend
from srcmtm_kernels.add_norm import add_norm
from tests.support.backends import randn


def test_missing_kernel_warns_once_and_falls_back_to_reference(caplog):
    backend._warn_fallback.cache_clear()
    inputs = randn(3, 10), None, None, torch.ones(10), torch.zeros(10)
    with caplog.at_level(logging.WARNING):
        normed = [add_norm(*inputs)[1] for _ in range(2)]
    assert len(caplog.records) == 1
    assert "add_norm has no compiled kernel" in caplog.text
    torch.testing.assert_close(normed[0], torch.nn.functional.layer_norm(inputs[0], [10]))


def test_compiled_kernels_are_the_default():
    assert backend.select_backend("attention", randn(2, 16))[0] == "cpu"


def test_results_do_not_depend_on_the_thread_count():
    branch, norm_weight = randn(700, 64).requires_grad_(), randn(64).requires_grad_()
    results = []
    for threads in (3, 1):
        torch.set_num_threads(threads)
        normed = add_norm(branch, None, None, norm_weight, norm_weight)[1]
        results.append(torch.autograd.grad(normed, [branch, norm_weight], branch.detach()))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_extension_validates_its_arguments():
    scatter_add_rows = backend.load_cpu_module().gather_rows.scatter_add_rows
    index = torch.zeros(2, dtype=torch.int32)
    with pytest.raises(ValueError, match="contiguous"):
        scatter_add_rows(randn(16, 16).T, index, randn(2, 16))
    with pytest.raises(ValueError, match="int32"):
        scatter_add_rows(randn(16, 16), index.long(), randn(2, 16))
    with pytest.raises(ValueError, match="out of range"):
        scatter_add_rows(randn(16, 16), index - 1, randn(2, 16))
