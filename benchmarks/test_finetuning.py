"""Fine-tuning a pretrained model, against transformers with PyTorch's fused AdamW."""

import time
from itertools import count

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.test_training import make_update_workload
from benchmarks.workload import DEVICE, ON_GPU, build_train_state

transformers = pytest.importorskip("transformers")
UPDATES_PER_ROUND = 20 if ON_GPU else 1


def make_transformers_workload(directory, state):
    """Trains on the sentences of our updates, padded as `DataCollatorForSeq2Seq` pads them."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory, dtype=torch.float32)
    tokenizer, updates = state.live_model.tokenizer, count()
    model.resize_token_embeddings(tokenizer.piece_count, mean_resizing=False)
    model.to(DEVICE).eval()  # Without dropout, as in our updates.
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def pad_sentences(side, indices, prefix, suffix):
        rows = (side.gather_sentences(indices[[n]]).tokens for n in range(len(indices)))
        tensors = [torch.tensor([*prefix, *row, *suffix]) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=-100).to(DEVICE)

    def run_update():
        indices, store = state.order.get_indices(next(updates)), state.store
        prompt = tokenizer.source_prefix, tokenizer.source_suffix
        source = pad_sentences(store.source, indices, *prompt)
        labels = pad_sentences(
            store.target, indices, tokenizer.target_prefix, [tokenizer.boundary_id]
        )
        model(source.clamp(min=0), source >= 0, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return int(store.target.get_lengths(indices).sum())

    return lambda: sum(run_update() for _ in range(UPDATES_PER_ROUND))


def test_fine_tuning(corpus, runs_directory, require_option, compare_rates):
    """--model is a transformers directory. One CPU thread is timed by its own clock."""
    directory = require_option("model")
    overrides = {"training.init_model": directory, "training.precision": "fp32"}
    _, state = build_train_state(corpus, runs_directory, "small", overrides)
    is_serial = not ON_GPU and torch.get_num_threads() == 1
    compare_rates(
        "tokens",
        make_update_workload(state, UPDATES_PER_ROUND),
        {"transformers": make_transformers_workload(directory, state)},
        rounds=7,
        warmup=1,
        read_clock=time.process_time if is_serial else time.perf_counter,
    )
