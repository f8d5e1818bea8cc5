"""Compiles the kernels that real updates and decodes launch, for a GPU that need not be present.

Run in a process without TRITON_INTERPRET: python -m tests.kernels.compile_for_gpu 90
It prints each kernel's resource usage and instruction kinds as JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from srcmtm.common.trees import flatten_tree
from srcmtm.model.transformer import Rows
from srcmtm.training.weights import FlatWeights
from srcmtm_kernels import backend
from srcmtm_kernels.attention.kv_cache import update_kv_cache
from srcmtm_kernels.attention.layout import Layout
from srcmtm_kernels.backend import force_backend
from srcmtm_kernels.topk_tokens import topk_tokens
from tests.kernels.test_ctc import pack_sentences, run_every_op
from tests.support.models import (
    RandomCorpusSide,
    compute_gradients,
    make_objective,
    make_random_batcher,
    make_random_model,
)
from tests.support.search_state import run_every_search_op

SMALL = {"width": 256, "feed_forward": 1024, "heads": 4}
BASE = {"width": 512, "feed_forward": 2048, "heads": 8}
PRETRAINED = {"rms_norm": True, "query_bias": True, "relative_distance": 128}
CASES = [
    (torch.bfloat16, 32064, "argmax", BASE),
    (torch.float16, 8064, "sample", {**SMALL, "activation": "gelu", "norm": "post"}),
    (torch.float32, 8064, "argmax", SMALL),
    (torch.bfloat16, 1024, "argmax", {"width": 128, "feed_forward": 512, "heads": 4}),
    (torch.bfloat16, 32128, "argmax", {**BASE, "activation": "swish", **PRETRAINED}),
    (torch.bfloat16, 32064, "argmax", {"width": 1024, "feed_forward": 2048, "heads": 8}),
]


def compile_instead_of_launching(capability, compiled):
    """Triton's own launcher picks each specialisation, so these are the binaries that would run."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    backend.simulated_capability = capability // 10
    run = triton.JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        first = flatten_tree(arguments)[0]
        compiled[kernel.hash] = (
            kernel.name,
            str(getattr(getattr(first, "base", first), "dtype", "")),
            kernel,
        )
        if kernel.name == "cross_entropy_kernel":
            arguments[-1].zero_()  # The draft, which later indexes the embeddings.

    triton.JITFunction.run = compile_only


def run_decoding_ops(model, sentence_count, max_length):
    """The launch settings depend on the count of rows, and on whether each sentence has one."""
    vocab_size, width = model.token_embedding.shape
    batches = [1] * 8, [1] * 600, [2], [30], [30] * 8, [30] * 20, [max_length + 1] * sentence_count
    for lengths in batches:
        layout = Layout.from_lengths(lengths, lengths)
        layout = layout._replace(tiles=layout.sentences[:, :4].contiguous())
        zeros = torch.zeros(sum(lengths), dtype=torch.int32)
        key_value = model.token_embedding.new_zeros(len(zeros), 2 * width)
        is_beam = lengths[0] == 1
        cache = partial(update_kv_cache, key_value, zeros, zeros if is_beam else None)
        hidden = model.decode(Rows(zeros, zeros), layout, [key_value], layout, caches=[cache])
        head = model.token_embedding, torch.zeros(vocab_size)
        topk_tokens(hidden, *head, *((6, None) if is_beam else (1, zeros)))


def run_all_ops(dtype, vocab_size, draft, sizes, sentence_count, max_length):
    model = make_random_model(
        0.1, torch.float32, encoder_layers=1, decoder_layers=1, max_length=90, **sizes
    )
    model.token_embedding = torch.nn.Parameter(torch.zeros(vocab_size, sizes["width"]))
    FlatWeights(model, torch.device("cpu"), dtype, metric_count=0)
    objective = make_objective(draft=draft)
    sides = {
        "source": RandomCorpusSide(1, max_length=max_length),
        "target": RandomCorpusSide(2, max_length=max_length),
    }
    batcher = make_random_batcher(objective, micro_batches=2)._replace(**sides)
    compute_gradients(model, objective, batcher.build_batch(0, np.arange(sentence_count))[0])
    with torch.inference_mode():
        run_decoding_ops(model, sentence_count, max_length)
    run_every_search_op(sentence_count, max_length)
    ctc_inputs = pack_sentences([(max_length + 2, [3] * max_length)] * sentence_count)
    run_every_op(
        model.token_embedding.new_zeros(ctc_inputs[0][-1], sizes["width"]),
        model.token_embedding,
        *ctc_inputs,
    )


def describe_kernel(name, dtype, kernel):
    def run_cuobjdump(flag):
        command = [triton.knobs.nvidia.cuobjdump.path, flag, cubin.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = dict(re.findall(r"(\w+):(\d+)", run_cuobjdump("-res-usage")))
    ptx = kernel.asm["ptx"]
    return {
        "name": name,
        "dtype": dtype,
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared_bytes": kernel.metadata.shared,
        "wide_loads": bool(
            re.search(r"ld\.global\S*\.v4\.b32|ld\.global\S*\.v2\.b64|cp\.async", ptx)
        ),
        "wide_stores": bool(re.search(r"st\.global\S*\.(v4\.b32|v2\.b64)", ptx)),
        "rounds_to_tf32": ".tf32" in ptx,
        # Reductions add implicit barriers later, which would hide a missing one.
        "explicit_barriers": len(
            re.findall(r"^\s*\w+\.\w*barrier\b", kernel.asm["ttir"], re.MULTILINE)
        ),
        "matrix": "wgmma" if "wgmma.mma_async" in ptx else "mma" if "mma.sync" in ptx else None,
    }


def main():
    compiled = {}
    compile_instead_of_launching(int(sys.argv[1]), compiled)
    with force_backend("gpu"):
        for case in CASES:
            run_all_ops(*case, sentence_count=3, max_length=9)
        before = len(compiled)
        for sentence_count, max_length in ((1, 1), (16, 4), (2, 90)):
            run_all_ops(*CASES[0], sentence_count, max_length)
    kernels = [describe_kernel(*entry) for entry in compiled.values()]
    print(json.dumps({"recompiled": len(compiled) - before, "kernels": kernels}, indent=1))


if __name__ == "__main__":
    main()
