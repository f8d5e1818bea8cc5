import os
import tempfile
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined, so it is set first.

# Converted models go here. It is set before any module copies the environment for a subprocess.
_cache_directory = tempfile.TemporaryDirectory(prefix="srcmtm-tests-")
os.environ["SRCMTM_CACHE"] = _cache_directory.name

# The models are tiny: a second thread would only spin.
torch.set_num_threads(1)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
pytest_plugins = [
    "tests.support.backends",
    "tests.support.pretrained",
    "tests.support.runs",
    "tests.support.simulated_gpu.plugin",
]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Some tests need all of a GPU's memory."""
    return 0 if torch.cuda.is_available() else min(len(os.sched_getaffinity(0)), 4)


def pytest_collection_modifyitems(items):
    """The longest files start first, so that no worker is idle at the end."""
    test_counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name != "test_compilation.py", -test_counts[item.path]))
