"""How an update is split to fit in memory."""

import pytest
import torch

from srcmtm.training.memory import count_micro_batches, get_available_bytes

GPU = torch.device("cuda", 0)


@pytest.mark.real_gpu
def test_allocator_cache_counts_as_available():
    before = get_available_bytes(GPU)
    torch.empty(before // 2, dtype=torch.uint8, device=GPU)
    assert get_available_bytes(GPU) > 0.9 * before


def test_allocator_cache_does_not_change_micro_batch_count(simulated_gpu, monkeypatch):
    cached = [70e9]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (80e9 - sum(cached), 80e9))
    monkeypatch.setattr(torch.cuda, "empty_cache", cached.clear)
    assert count_micro_batches(100_000, 500_000, GPU) == 2
