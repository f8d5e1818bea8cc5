"""Records the ops that a function calls, by passing it proxies instead of tensors."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

from srcmtm_kernels import LAYER_NORM_EPSILON
from srcmtm_kernels.candidates import Array, Shortlists

type Weight = Any
"""A float32 tensor on the CPU, a numpy array or an `Int8Matrix`."""
_UNSUPPORTED_OPERATORS = """radd rmatmul sub rsub mul rmul truediv rtruediv floordiv rfloordiv
mod rmod pow rpow and rand or ror xor rxor lshift rshift neg pos abs invert eq ne lt le gt ge bool
int float index len iter contains array"""


class UnsupportedOpError(Exception):
    """The traced function uses an operation that a program has no step for."""


@dataclass(eq=False)
class TracedBuffer:
    row_kind: str
    """`candidates` for one row per candidate, `buffer_rows` for one per `Candidates.tokens` row."""
    column_count: int
    is_integer: bool = False
    is_contiguous: bool = False
    """Whether its rows are unpadded, as a search op requires."""
    is_persistent: bool = False
    """Whether it stays alive across the iterations of a loop."""

    @property
    def is_reusable(self) -> bool:
        return not (self.is_contiguous or self.is_persistent)


class TracedStep(NamedTuple):
    op: str
    args: tuple[Any, ...]


class LinearWeights(NamedTuple):
    """The constant operands of a matmul, to be packed."""

    weight: Weight
    bias: Weight | None = None
    is_fp32: bool = False
    is_head: bool = False
    follows_relu: bool = False


@dataclass(frozen=True, eq=False)
class Proxy:
    """A column range of a buffer, with the few tensor methods that the model and searches use.

    Any other use raises UnsupportedOpError.
    """

    tracer: Tracer
    buffer: TracedBuffer
    start: int
    column_count: int
    layout: Proxy | None = None
    """The attention layout whose queries (or keys, with `is_keys`) are the rows in use."""
    is_keys: bool = False

    def __getitem__(self, index: Proxy | tuple[slice, slice]) -> Proxy:
        match index:
            case Proxy():
                return self.tracer.gather_rows(self, index)
            case (slice(start=None, stop=None, step=None), slice(step=None) as columns):
                start, stop, _ = columns.indices(self.column_count)
                return replace(self, start=self.start + start, column_count=stop - start)
        raise UnsupportedOpError("an index other than a traced tensor or [:, start:stop]")

    def __setitem__(self, index: Proxy, rows: Proxy) -> None:
        if not (isinstance(index, Proxy) and isinstance(rows, Proxy)):
            raise UnsupportedOpError("an assignment whose index or value is not a traced tensor")
        self.tracer.record("scatter_rows", self, index, rows)

    def __matmul__(self, transposed: Weight) -> Proxy:
        """The small heads use this operator, and stay in float32."""
        if isinstance(transposed, Proxy) or len(transposed.shape) != 2:
            raise UnsupportedOpError("a matmul whose right operand is not a weight matrix")
        return self.tracer.record_matmul(self, LinearWeights(transposed.T, is_fp32=True))

    def add(self, other: Proxy | Weight, alpha: float = 1.0) -> Proxy:
        shape = (other.column_count,) if isinstance(other, Proxy) else getattr(other, "shape", ())
        if shape != (self.column_count,):
            raise UnsupportedOpError(f"adding shape {tuple(shape)} to {self.column_count} columns")
        out = self.create_like(self.column_count, is_contiguous=self.column_count == 1)
        return self.tracer.record("add", self, other, alpha, out)

    __add__ = add

    def create_like(self, column_count: int, **flags: bool) -> Proxy:
        """A proxy for a new buffer with the same rows."""
        buffer = TracedBuffer(self.buffer.row_kind, column_count, **flags)
        return Proxy(self.tracer, buffer, 0, column_count, self.layout, self.is_keys)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # Libraries probe for optional protocols.
            raise AttributeError(name)
        raise UnsupportedOpError(f"Tensor.{name}")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedOpError(f"the torch function {getattr(function, '__name__', function)}")


def _reject_operator(name: str, *_: Any, **__: Any) -> NoReturn:
    raise UnsupportedOpError(f"Tensor.__{name}__")


# Python looks operators up on the type, without `__getattr__`.
for _name in _UNSUPPORTED_OPERATORS.split():
    setattr(Proxy, f"__{_name}__", staticmethod(functools.partial(_reject_operator, _name)))


class TracedLayout(NamedTuple):
    """Has the fields of an attention `Layout`. The CPU kernels read only `sentences`."""

    sentences: Proxy
    tiles: None = None
    spans: None = None
    key_count: int = 0


def flatten_tree(tree: tuple[Any, ...]) -> list[Any]:
    """The leaves of nested tuples. This runs for every batch, and a generator is 3 times slower."""
    leaves = []
    for node in tree:
        if isinstance(node, tuple):
            leaves += flatten_tree(node)
        else:
            leaves.append(node)
    return leaves


def make_traceable[**P, R](op: Callable[P, R]) -> Callable[P, R]:
    """Decorates an op's wrapper. Called with a Proxy, it runs the Tracer method of its name."""

    @functools.wraps(op)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        for arg in args[:2]:
            if isinstance(arg, Proxy):
                if not hasattr(Tracer, op.__name__):
                    raise UnsupportedOpError(f"the op {op.__name__}")
                return getattr(arg.tracer, op.__name__)(*args, **kwargs)
        return op(*args, **kwargs)

    return dispatch


class Tracer:
    """An op's method takes its wrapper's arguments, and records a step of csrc/cpu/program.h."""

    def __init__(self) -> None:
        self.steps: list[TracedStep] = []

    def record(self, op: str, *args: Any) -> Any:
        """Returns the last argument, which is the op's output."""
        self.steps.append(TracedStep(op, args))
        return args[-1] if args else None

    def record_search_op(self, name: str, tree: tuple[Any, ...]) -> None:
        leaves = flatten_tree(tree)
        scalars = [float(leaf) for leaf in leaves if isinstance(leaf, int | float)]
        arrays = [leaf for leaf in leaves if not isinstance(leaf, int | float)]
        self.record("search_op", name, arrays, scalars)

    def record_matmul(self, x: Proxy, weights: LinearWeights, activation: str = "none") -> Proxy:
        return self.record("linear", x, weights, activation, x.create_like(len(weights.weight)))

    def create_proxy(self, row_kind: str, column_count: int, **flags: bool) -> Proxy:
        return Proxy(self, TracedBuffer(row_kind, column_count, **flags), 0, column_count)

    def create_input(self, array: Array) -> Proxy:
        """The proxy for a numpy input. If it is used as an index, it has one row per candidate."""
        column_count = array.shape[1] if array.ndim == 2 else 1
        return self.create_proxy("candidates", column_count, is_integer=array.dtype.kind == "i")

    def create_layout(self) -> Proxy:
        return self.create_proxy("candidates", 5, is_integer=True, is_contiguous=True)

    def create_index(self, row_kind: str, layout: Proxy, is_keys: bool = False) -> Proxy:
        column = self.create_proxy(row_kind, 1, is_integer=True, is_contiguous=True)
        return replace(column, layout=layout, is_keys=is_keys)

    def gather_rows(self, matrix: Proxy | Weight, index: Proxy) -> Proxy:
        if not isinstance(index, Proxy):
            raise UnsupportedOpError("gather_rows with a constant index")
        if not isinstance(matrix, Proxy):
            out = index.create_like(matrix.shape[1])
        elif matrix.buffer.is_integer:
            out = index.create_like(1, is_integer=True, is_contiguous=True)
        else:
            out = index.create_like(matrix.column_count)
        return self.record("gather_rows", matrix, index, out)

    def embed_tokens(
        self,
        token_embedding: Weight,
        tokens: Proxy,
        position_embedding: Weight,
        positions: Proxy,
        token_scale: float,
    ) -> Proxy:
        embedded = self.gather_rows(position_embedding, positions)
        return embedded.add(self.gather_rows(token_embedding, tokens), token_scale)

    def upcast_tensor(self, tensor: Proxy) -> Proxy:
        return tensor

    def linear(self, x: Proxy, weight: Weight, bias: Weight | None = None) -> Proxy:
        return self.record_matmul(x, LinearWeights(weight, bias))

    def apply_linears(self, x: Proxy, weights: Sequence[Weight]) -> list[Proxy]:
        return [self.linear(x, weight) for weight in weights]

    def feed_forward(
        self,
        x: Proxy,
        up_projection: Weight,
        bias: Weight,
        down_projection: Weight,
        activation: str,
    ) -> Proxy:
        inner = self.record_matmul(x, LinearWeights(up_projection, bias), activation)
        down_weights = LinearWeights(down_projection, follows_relu=activation == "relu")
        return self.record_matmul(inner, down_weights)

    def attention(
        self,
        query: Proxy,
        key_value: Proxy | None,
        layout: Any,
        head_count: int,
        position_bias: Weight | None = None,
    ) -> Proxy:
        if not isinstance(layout, TracedLayout):
            raise UnsupportedOpError("attention with a layout that select_rows did not return")
        width = query.column_count // 3 if key_value is None else query.column_count
        key_value = query[:, width:] if key_value is None else key_value
        qkv = query[:, :width], key_value[:, :width], key_value[:, width:]
        out = query.create_like(width)
        return self.record("attention", *qkv, layout.sentences, head_count, position_bias, out)

    def add_norm(
        self,
        branch: Proxy,
        bias: Weight | None,
        residual: Proxy | None,
        norm_weight: Weight,
        norm_bias: Weight | None,
        dropout: object = None,
        epsilon: float = LAYER_NORM_EPSILON,
    ) -> tuple[Proxy, Proxy]:
        if dropout is not None:
            raise UnsupportedOpError("add_norm with dropout")
        inputs = branch, bias, residual, norm_weight, norm_bias, epsilon
        total, normed = (branch.create_like(branch.column_count) for _ in range(2))
        self.record("add_norm", *inputs, total, normed)
        return total, normed

    def topk_tokens(
        self,
        hidden: Proxy,
        weight: Weight,
        bias: Weight,
        k: int = 1,
        scored_tokens: Proxy | None = None,
        shortlists: Shortlists | None = None,
    ) -> tuple[Proxy, Proxy, Proxy | None]:
        outputs = (
            hidden.create_like(k, is_integer=True, is_contiguous=True),
            hidden.create_like(k, is_contiguous=True),
            None if scored_tokens is None else hidden.create_like(1, is_contiguous=True),
        )
        inputs = hidden, LinearWeights(weight, bias, is_head=True), *(shortlists or (None, None))
        self.record("topk_tokens", *inputs, scored_tokens, *outputs)
        return outputs
