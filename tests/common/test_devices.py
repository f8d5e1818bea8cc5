"""Selection of the device, the precision and the thread count."""

import re
from pathlib import Path

import pytest
import torch

from srcmtm import SrcmtmError, train
from srcmtm.common.devices import MIN_COMPUTE_CAPABILITY, choose_device, choose_dtype
from tests.support.runs import make_settings


@pytest.fixture
def set_capability(simulated_gpu, monkeypatch):
    return lambda *capability: monkeypatch.setattr(
        torch.cuda, "get_device_capability", lambda _: capability
    )


def test_capability_7_5_uses_fp16(set_capability):
    set_capability(7, 5)
    device = choose_device("auto")
    assert (device.type, choose_dtype("auto", device)) == ("cuda", torch.float16)
    with pytest.raises(SrcmtmError, match="use fp16"):
        choose_dtype("bf16", device)


def test_unsupported_gpu_falls_back_to_cpu(set_capability, caplog):
    set_capability(7, 0)
    assert choose_device("auto").type == "cpu"
    assert "using the CPU" in caplog.text
    with pytest.raises(SrcmtmError, match=r"capability 7\.0, and the kernels need 7\.5"):
        choose_device("cuda")


def test_cmake_builds_for_the_minimum_compute_capability():
    script = (Path(__file__).parents[2] / "CMakeLists.txt").read_text()
    (architecture,) = re.findall(r"set\(CMAKE_CUDA_ARCHITECTURES (\d)(\d)", script)
    assert tuple(map(int, architecture)) == MIN_COMPUTE_CAPABILITY


def test_too_many_threads_are_rejected_before_any_output(corpus, tmp_path):
    with pytest.raises(SrcmtmError, match=r"threads.* 102[45]"):
        train(make_settings(corpus, {"training.threads": 1025}), tmp_path / "run")
    assert not (tmp_path / "run").exists()
