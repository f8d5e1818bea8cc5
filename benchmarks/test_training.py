"""Whole updates: batching, passes and optimizer."""

from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.benchmark import Timer

from benchmarks.profiling import print_profile
from benchmarks.torch_baseline_loops import BaselineTrainer
from benchmarks.workload import DEVICE, DTYPE, ON_GPU, build_train_state
from srcmtm.evaluation.flops import count_draft_review_flops, count_training_flops
from srcmtm.runtime.cuda.capture import free_unused_memory
from srcmtm.training.objectives import METHODS
from srcmtm.training.objectives.self_review import SelfReviewMethod

BATCH_TOKENS = {"small": 4096, "base": 98_304} if ON_GPU else {"small": 1800, "base": 8192}
UPDATES_PER_ROUND = {"small": 40, "base": 3} if ON_GPU else {"small": 5, "base": 1}


@pytest.fixture(autouse=True)
def empty_gpu():
    if ON_GPU:
        free_unused_memory()
        torch.cuda.reset_peak_memory_stats()


def get_round_counts(preset):
    """Returns (timed rounds, warm-up rounds)."""
    return (5, 3) if ON_GPU else (9, 3) if preset == "small" else (3, 1)


def make_update_workload(state, count):
    batches = state.iter_batches()

    def run():
        token_count = 0
        for _ in range(count):
            batch, counts = next(batches)
            state.updater.update(batch, 1e-4)
            token_count += counts.tokens
        return token_count

    return run


def measure_matmul_flops():
    rows, depth, columns = (8192, 8192, 8192) if ON_GPU else (4096, 512, 2048)
    left, right = (torch.randn(n, depth, device=DEVICE, dtype=DTYPE) for n in (rows, columns))
    threads, factors = torch.get_num_threads(), {"left": left, "right": right}
    timer = Timer("left @ right.T", globals=factors, num_threads=threads)
    return 2 * rows * depth * columns / timer.timeit(20).mean


def count_flops_per_token(settings, state):
    """For each target token. Padding and a draft's unused rows do not count."""
    source, target = state.store.source, state.store.target
    vocabulary_size = state.live_model.tokenizer.size
    source_rows, causal_rows = (
        (side.token_count + side.sentence_count) / target.token_count for side in (source, target)
    )
    if settings.objective.name == "self-review":  # Half of the words are masked.
        return sum(count_training_flops(settings.model, vocabulary_size, source_rows, 1, 0.5))
    rows = source_rows, state.method.slots_per_token, causal_rows
    return sum(count_draft_review_flops(settings.model, vocabulary_size, *rows))


@pytest.mark.parametrize("objective", ["self-review", "draft-review"])
@pytest.mark.parametrize("preset", ["base", "small"])
def test_throughput(compare_rates, record_metric, corpus, runs_directory, preset, objective):
    """Without peers, during whose rounds batches would be prefetched and the GPU would cool."""
    overrides = {"objective.name": objective, "training.batch_tokens": BATCH_TOKENS[preset]}
    settings, state = build_train_state(corpus, runs_directory, preset, overrides)
    updates = make_update_workload(state, UPDATES_PER_ROUND[preset])
    rounds = (11, 4) if ON_GPU else get_round_counts(preset)
    rate = compare_rates("tokens", updates, {}, *rounds)["srcmtm"]
    flops, matrix_rate = count_flops_per_token(settings, state), measure_matmul_flops()
    record_metric("MFLOP a token", flops / 1e6)
    record_metric("matrix rate, GFLOP/s", matrix_rate / 1e9)
    record_metric("percent of the matrix rate", 100 * rate * flops / matrix_rate)
    if ON_GPU:
        record_metric("peak GB", torch.cuda.max_memory_reserved() / 1e9)
        record_metric(
            "kernels' time in an update, ms", print_profile(updates, UPDATES_PER_ROUND[preset])
        )


@pytest.mark.parametrize("preset", ["base", "small"])
def test_speed_against_torch_nn(compare_rates, corpus, runs_directory, use_compile, preset):
    _, state = build_train_state(
        corpus, runs_directory, preset, {"training.batch_tokens": BATCH_TOKENS[preset]}
    )
    baseline, count = BaselineTrainer(state), UPDATES_PER_ROUND[preset]

    def run_baseline(baseline=baseline):
        return sum(baseline.update() for _ in range(count))

    peers = {"torch.nn": run_baseline}
    if not ON_GPU:  # On short sentences a CPU's flash attention can lose to plain products.
        peers["torch.nn, math attention"] = sdpa_kernel(SDPBackend.MATH)(run_baseline)
    if use_compile:
        peers["torch.nn, compiled"] = partial(run_baseline, BaselineTrainer(state, use_compile))
    compare_rates("tokens", make_update_workload(state, count), peers, *get_round_counts(preset))


class SeparatePassesMethod(SelfReviewMethod):
    """2n passes: each micro-batch is predicted and then reviewed, as in an update with n = 1."""

    def build_passes(self, masked_batches, shapes):
        build = super().build_passes
        return [*build([masked_batch], shapes) for masked_batch in masked_batches]

    def accumulate_gradients(self, model, batch, scale, metrics):
        for index, inputs in enumerate(batch.micro_batches):
            passes = batch.passes[2 * index : 2 * index + 2]
            single_batch = batch._replace(micro_batches=(inputs,), passes=passes)
            super().accumulate_gradients(model, single_batch, scale, metrics)


@pytest.mark.parametrize(("preset", "micro_batches"), [("small", 2), ("small", 8), ("base", 4)])
def test_one_pass_schedule(
    compare_rates, record_metric, corpus, runs_directory, monkeypatch, preset, micro_batches
):
    overrides = {
        "training.batch_tokens": BATCH_TOKENS[preset],
        "training.micro_batches": micro_batches,
    }
    _, mixed = build_train_state(corpus, runs_directory, preset, overrides)
    monkeypatch.setitem(METHODS, "self-review", SeparatePassesMethod)
    _, separate = build_train_state(corpus, runs_directory, preset, overrides)
    rounds = (9, 3) if preset == "small" or ON_GPU else (2, 1)
    if ON_GPU:
        allocated = torch.cuda.memory_allocated()
        make_update_workload(mixed, 2)()
        peak = torch.cuda.max_memory_allocated() - allocated
        record_metric("peak MB beyond the weights and the optimizer", peak / 1e6)
    count = UPDATES_PER_ROUND[preset]
    peers = {"2n passes": make_update_workload(separate, count)}
    compare_rates("tokens", make_update_workload(mixed, count), peers, *rounds)
    torch.testing.assert_close(
        *(state.updater.weights.metrics[:3] for state in (mixed, separate)), rtol=0.05, atol=0
    )
