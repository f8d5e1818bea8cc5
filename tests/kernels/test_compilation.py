import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCALAR_LOAD_KERNELS = {
    *(f"ctc_{name}_kernel" for name in ("path_sums", "occupancy", "best_path", "collapse")),
    *("ctc_label_drafts_kernel", "collapse_slots_kernel", "edit_drafts_kernel"),
    *("remask_merge_kernel", "remask_mask_kernel", "select_rows_kernel"),
    *("beam_step_kernel", "topk_merge_kernel"),
}
"""These scan unaligned sentences or partial results. They read no activations."""
STORE_ONLY_KERNEL = "review_loss_backward_kernel"
"""It reads two vectors, and writes their outer product."""


@pytest.fixture(scope="module", params=[80, 90], ids=["sm_80", "sm_90"])
def report(request):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_for_gpu", str(request.param)]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return {"capability": request.param, **json.loads(result.stdout)}


def find_kernel_names():
    sources = [path.read_text() for path in (ROOT / "kernels").rglob("*.py")]
    return [name for text in sources for name in re.findall(r"@triton.*\ndef (\w+_kernel)\(", text)]


def test_kernel_names_are_unique():
    """A profiler aggregates kernels by name."""
    names = find_kernel_names()
    assert len(names) == len(set(names)) > 0


def test_every_triton_kernel_compiles_without_spills(report):
    assert {kernel["name"] for kernel in report["kernels"]} == set(find_kernel_names())
    assert [kernel for kernel in report["kernels"] if kernel["spilled_bytes"]] == []


def test_kernels_fit_the_smallest_shared_memory_and_load_16_bytes(report):
    assert max(kernel["shared_bytes"] for kernel in report["kernels"]) <= 99 * 1024  # sm_86
    narrow = {
        kernel["name"]
        for kernel in report["kernels"]
        if not kernel["wide_stores" if kernel["name"] == STORE_ONLY_KERNEL else "wide_loads"]
    }
    assert narrow <= SCALAR_LOAD_KERNELS


def test_16_bit_attention_uses_tensor_cores(report):
    instructions = {
        kernel["matrix"]
        for kernel in report["kernels"]
        if kernel["name"].startswith("attention") and kernel["dtype"] != "torch.float32"
    }
    assert None not in instructions
    assert ("wgmma" in instructions) == (report["capability"] == 90)


def test_float32_is_never_rounded_to_tf32(report):
    """The interpreter cannot show this, since it ignores a matmul's precision."""
    checked = [kernel for kernel in report["kernels"] if kernel["dtype"] == "torch.float32"]
    assert "attention_backward_kernel" in {kernel["name"] for kernel in checked}
    assert [kernel for kernel in checked if kernel["rounds_to_tf32"]] == []


def test_the_gold_logit_is_read_before_any_thread_overwrites_it(report):
    """The interpreter cannot show this either, since it has one thread."""
    name = "cross_entropy_kernel"
    assert {
        kernel["explicit_barriers"] for kernel in report["kernels"] if kernel["name"] == name
    } == {1}


def test_nothing_recompiles_when_sentence_lengths_change(report):
    assert report["recompiled"] == 0
