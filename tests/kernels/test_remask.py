import math
import shutil
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from srcmtm_kernels.backend import force_backend
from srcmtm_kernels.remask import RemaskParams, gpu, remask
from tests.kernels.emulation.build import (
    CSRC_DIRECTORY,
    EMULATION_DIRECTORY,
    build_emulated_module,
    compile_with_emulation,
)
from tests.support.search_state import MASK, OLD_SCORE, PRIOR, build_remask_inputs

# A token is (log-probability, new one or None, is constrained). Few values make ties common.
VALUES = [0.0, -0.5, -1.0, -7.0, -math.inf]
tokens = st.tuples(
    st.sampled_from(VALUES), st.sampled_from([None, math.nan, *VALUES]), st.just(False)
)
sentences = st.lists(tokens | st.just((0.0, None, True)), min_size=1, max_size=12)
all_params = st.builds(
    RemaskParams,
    st.just(MASK),
    st.integers(0, 4),
    st.just(4),
    st.sampled_from([1, 4]),
    st.sampled_from([math.inf, -0.7]),
    st.sampled_from([math.inf, 0.313]),
    st.sampled_from([math.inf, 0.213]),
    st.sampled_from([0, 0.9]),
)
LONG = [((-(i * 37 % 101)) / 8, -1.0 if i % 3 else None, False) for i in range(200)]


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    return build_emulated_module(tmp_path_factory.mktemp("emulation"))


@pytest.fixture(
    params=[
        "reference",
        "cpu",
        *(pytest.param(n, marks=pytest.mark.kernels) for n in ("cuda", "triton")),
    ]
)
def device(request, no_fallback, gpu_device, monkeypatch):
    if request.param == "triton":
        monkeypatch.setattr(gpu, "cuda", None)
    elif request.param == "cuda" and gpu_device == "cpu":
        monkeypatch.setattr(gpu, "cuda", request.getfixturevalue("emulated"))
    elif request.param == "cuda" and not gpu.cuda:
        pytest.skip("was installed without nvcc")
    on_gpu = request.param in ("cuda", "triton")
    with force_backend("gpu" if on_gpu else request.param):
        yield gpu_device if on_gpu else "cpu"


def compute_expected(batch, params):
    """Each candidate's log-probabilities, score and masked indices. Each pair shares a source."""
    values = [
        [old if new is None else -math.inf if math.isnan(new) else new for old, new, _ in sentence]
        for sentence in batch
    ]
    is_new = [[new is not None for _, new, _ in sentence] for sentence in batch]
    free = [[n for n, token in enumerate(sentence) if not token[2]] for sentence in batch]
    scores = [
        (sum(log_probs) + PRIOR) / len(free[index])
        + params.length_bonus * math.log(len(log_probs) / len(values[index // 2 * 2]))
        if any(is_new[index])
        else OLD_SCORE
        for index, log_probs in enumerate(values)
    ]
    masked, reviewed = [], []
    for index, log_probs in enumerate(values):
        confidences, pair = list(log_probs), scores[index // 2 * 2 :][:2]
        for n in range(1, len(log_probs)):
            if is_new[index][n - 1] and is_new[index][n]:
                lower = n if log_probs[n] < log_probs[n - 1] else n - 1
                confidences[lower] = log_probs[lower] * params.neighbor_penalty
        is_active = (
            any(is_new[index])
            and params.iterations_left
            and scores[index] >= max(pair) - params.margin
        )
        maskable = [n for n in free[index] if is_active and confidences[n] < params.keep_threshold]
        count = max(1, len(free[index]) * params.iterations_left // params.iterations)
        masked.append(sorted(maskable, key=confidences.__getitem__)[:count])
        reviewed.append(len(pair) == 2 and min(pair) >= max(pair) - params.review_margin)
    return values, scores, masked, reviewed


@settings(max_examples=25)
@given(batch=st.lists(sentences, min_size=1, max_size=4), params=all_params)
@example(batch=[LONG, LONG[:64], LONG[1:2]], params=RemaskParams(MASK, 3, 4, 4))
def test_remask_matches_plain_sorting(device, batch, params):
    candidates, state, predictions = build_remask_inputs(batch, device)
    remask(candidates, state, predictions, params)
    values, scores, masked, reviewed = compute_expected(batch, params)
    assert candidates.tokens.tolist() == [
        MASK if n in indices else 1 if new is None else 2
        for sentence, indices in zip(batch, masked, strict=True)
        for n, (_, new, _) in enumerate(sentence)
    ]
    assert state.log_probs.tolist() == [value for log_probs in values for value in log_probs]
    # The last candidate is padding.
    assert state.scores.tolist() == pytest.approx([*scores, 0], abs=1e-5)
    assert candidates.masked_counts.tolist() == [*map(len, masked), 0]
    for array, flags in ((candidates.ends, masked), (state.review_ends, reviewed)):
        lengths = [
            len(log_probs) * bool(flag) for log_probs, flag in zip(batch, flags, strict=True)
        ]
        assert array.tolist() == [*lengths, 0]


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_the_cuda_source_is_clean_under_a_sanitizer(tmp_path, sanitizer):
    program = compile_with_emulation(
        tmp_path / "sanitized",
        EMULATION_DIRECTORY / "sanitized.cpp",
        f"-fsanitize={sanitizer}",
        "-g",
    )
    # ThreadSanitizer cannot map its memory under some kernels' address randomisation.
    prefix = ["setarch", "-R"] if sanitizer == "thread" else []
    result = subprocess.run([*prefix, program], capture_output=True, text=True)
    assert (result.returncode, result.stderr, result.stdout) == (0, "", "1 32 100 7 -1\n")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
def test_the_cuda_source_compiles_without_spills(tmp_path, architecture):
    command = [
        "nvcc",
        "-std=c++17",
        f"-arch={architecture}",
        "-cubin",
        "-Xptxas=-v",
        f"-I{CSRC_DIRECTORY}",
    ]
    command += [CSRC_DIRECTORY / "cuda" / "launch.cu", "-o", tmp_path / "remask.cubin"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report
