import operator
import subprocess
import sys

import numpy as np
import pytest
import torch

from srcmtm_kernels.add_norm import add_norm
from srcmtm_kernels.linear import linear
from srcmtm_kernels.native import load_cpu_module
from srcmtm_kernels.program import Program, WeightPacker
from srcmtm_kernels.review_loss import review_loss
from srcmtm_kernels.rng import Dropout
from srcmtm_kernels.tracer import Tracer, UnsupportedOpError, make_traceable

VECTOR = np.ones(16, np.float32)
TRACE_WITHOUT_TORCH = """
import sys
import numpy as np

sys.modules["torch"] = sys.modules["triton"] = None
from srcmtm_kernels import beam_step, edit, program, remask
from srcmtm_kernels.add_norm import add_norm
from srcmtm_kernels.arguments import upcast_tensor
from srcmtm_kernels.attention import attention
from srcmtm_kernels.candidates import Candidates
from srcmtm_kernels.feed_forward import feed_forward
from srcmtm_kernels.gather_rows import embed_tokens
from srcmtm_kernels.linear import apply_linears
from srcmtm_kernels.select_rows import SelectParams, select_rows
from srcmtm_kernels.topk_tokens import topk_tokens
from srcmtm_kernels.tracer import Tracer

tracer, matrix, vector = Tracer(), np.ones((16, 16)), np.ones(16)
candidates = Candidates(*(tracer.create_input(np.zeros(1, np.int32)) for _ in range(6)))
rows = select_rows(candidates, SelectParams(), 0)
x = embed_tokens(matrix, rows.tokens, matrix, rows.positions, 1.0)
x = attention(apply_linears(x, [np.ones((48, 16))])[0], None, rows.layout, 1)
x = add_norm(feed_forward(x, matrix, vector, matrix, "relu"), None, x, vector, vector)[1]
topk_tokens(upcast_tensor(x), matrix, vector)
print(*(step.op for step in tracer.steps))
"""


@make_traceable
def scale_rows(x):
    return 2 * x


UNSUPPORTED_USES = {
    "attribute": lambda x: x.shape,
    "method": lambda x: x.sigmoid(),
    "operator": lambda x: x * 2,
    "reflected operator": lambda x: 1 - x,
    "unary operator": operator.neg,
    "comparison": lambda x: x == 0,
    "branch": bool,
    "length": len,
    "iteration": list,
    "index": lambda x: x[0],
    "assignment": lambda x: operator.setitem(x, 0, 1.0),
    "scalar addition": lambda x: x + 1,
    "activation matmul": lambda x: x @ x,
    "torch function": torch.tanh,
    "torch function on a list": lambda x: torch.cat([x, x]),
    "tensor operator": lambda x: torch.ones(16) * x,
    "numpy function": np.tanh,
    "op without a step": scale_rows,
    "training op": lambda x: review_loss(x, VECTOR, VECTOR, x, x),
    "dropout": lambda x: add_norm(x, None, None, VECTOR, VECTOR, Dropout(0.1, x, 0)),
}


@pytest.mark.parametrize("use", UNSUPPORTED_USES)
def test_unsupported_use_of_a_proxy_raises_the_dedicated_error(use):
    with pytest.raises(UnsupportedOpError):
        UNSUPPORTED_USES[use](Tracer().create_proxy("candidates", 16))


def test_step_that_the_native_builder_rejects_raises_the_dedicated_error():
    tracer = Tracer()
    x = tracer.create_input(np.ones((1, 16), np.float32))
    out = linear(x, np.ones((5, 16), np.float32))  # An output needs whole SIMD vectors.
    with pytest.raises(UnsupportedOpError, match="linear: "):
        Program(tracer, [x], [out], WeightPacker(load_cpu_module().program, "fp32", 16, False))


def test_decoding_ops_import_and_trace_without_torch():
    command = [sys.executable, "-c", TRACE_WITHOUT_TORCH]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stderr == ""
    assert result.stdout == (
        "search_op gather_rows gather_rows add linear attention linear linear add_norm "
        "topk_tokens\n"
    )
