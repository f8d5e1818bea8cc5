"""The markers `gpu` and `real_gpu`, and the fixture `simulated_gpu`."""

import pytest
import torch

from tests.support.simulated_gpu import SimulatedGpu

_HAS_GPU = torch.cuda.is_available()
_RUNNING = pytest.StashKey[SimulatedGpu]()


@pytest.fixture
def simulated_gpu(request):
    """For tests that need the simulation's counts or checks. Others take the marker `gpu`."""
    if _HAS_GPU:
        pytest.skip("the simulation needs Triton's interpreter, which is off with a real GPU")
    with SimulatedGpu() as gpu:
        request.config.stash[_RUNNING] = gpu
        yield gpu
        del request.config.stash[_RUNNING]


@pytest.fixture(autouse=True)
def _device_for_marked_tests(request):
    if request.node.get_closest_marker("gpu") and not _HAS_GPU:
        request.getfixturevalue("simulated_gpu")


def pytest_itemcollected(item):
    if item.get_closest_marker("real_gpu"):
        item.add_marker(pytest.mark.skipif(not _HAS_GPU, reason="needs a real CUDA device"))
    if item.get_closest_marker("real_gpu") or "simulated_gpu" in item.fixturenames:
        item.add_marker("gpu")


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef, request):
    """A fixture that other tests share is created outside the simulation."""
    stash = request.config.stash
    if fixturedef.scope == "function" or not (gpu := stash.get(_RUNNING, None)):
        return (yield)
    del stash[_RUNNING]
    gpu.__exit__()
    try:
        return (yield)
    finally:
        stash[_RUNNING] = gpu.__enter__()
