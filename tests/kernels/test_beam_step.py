import numpy as np
import pytest
import torch

from srcmtm.common.trees import flatten_tree
from srcmtm_kernels.backend import force_backend
from srcmtm_kernels.beam_step import BeamParams, BeamState, beam_step
from srcmtm_kernels.candidates import Predictions
from tests.support.search_state import END, build_bounds, build_candidates, to_float32, to_int32


def run_random_search(backend, device, beam_size):
    """Returns the state after each step. Scores tie often, and some are -inf or NaN."""
    rng, top_k, count = np.random.default_rng(beam_size), beam_size + 1, 4 * beam_size
    is_first = np.arange(count) % beam_size == 0
    candidates = build_candidates(
        [[END] * 6] * (count - 1) + [[END] * 7], 0 * is_first, is_first, device
    )
    candidates = candidates._replace(parent_rows=torch.zeros_like(candidates.tokens))
    scores = (to_float32([value] * len(candidates.tokens), device) for value in (0, -np.inf))
    max_lengths = to_int32([*np.repeat([1, 5, 3, 5], beam_size), 0], device)
    state, history = BeamState(*scores, 0 * max_lengths, max_lengths), []
    for _ in range(6):
        tokens = [rng.permutation([END, *range(top_k + 1)])[:top_k] for _ in range(count)]
        log_probs = rng.choice(
            [-0.5, -1, -2, -np.inf, np.nan], (count, top_k), p=[0.3] * 3 + [0.05] * 2
        )
        bounds = build_bounds((candidates.ends - candidates.starts)[:-1].tolist(), device)
        predictions = Predictions(
            bounds, None, to_int32(tokens, device), to_float32(log_probs, device)
        )
        with force_backend(backend):
            beam_step(candidates, state, predictions, BeamParams(beam_size, top_k, END))
        # The last element is scratch memory.
        history.append([array[:-1].tolist() for array in flatten_tree((candidates[:-1], state))])
    assert not candidates.ends.any()
    assert state.final_scores[:-1].isfinite().any()
    return history


@pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.kernels)])
@pytest.mark.parametrize("beam_size", [1, 2, 7])
def test_every_step_matches_reference(gpu_device, no_fallback, backend, beam_size):
    actual = run_random_search(backend, gpu_device if backend == "gpu" else "cpu", beam_size)
    assert actual == run_random_search("reference", "cpu", beam_size)
