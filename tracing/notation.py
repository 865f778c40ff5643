"""Index notation's entry points: `compute`, the reductions, `scatter_add` and `reindex`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, cast

from ..base.errors import ArgumentError
from ..dsl import capture
from ..dsl.capture import ShapeHint
from ..dsl.define import Definition, define, define_scatter, define_subscripts
from ..dsl.ir.operations import Reducer
from ..dsl.scalar import Scalar
from ..dsl.views import IndexMap
from .function import needs_trace
from .tensor import Tensor, as_tensor, detaching, tensor_of, value_of, viewed
from .trace import current_trace

Lambda = Callable[..., Any]
# A tensor parameter of an operator. Callers may also pass another library's array, which the `Any`
# lets through, while the operator's body is still checked against `Tensor`.
TensorLike: TypeAlias = Tensor | Any


def _recorded(definition: Definition) -> Any:
    trace = current_trace()
    assert trace is not None
    trace.checks += definition.checks
    tensors = tuple(map(tensor_of, definition.values))
    return tensors if definition.is_tuple else tensors[0]


@needs_trace
def compute(f: Lambda, shape: ShapeHint = None) -> Tensor:
    """The tensor whose element at `f`'s indices is `f(...)`; a tuple of them if `f` returns a tuple.

    `*b` among the parameters stands for any number of axes. Extents that `shape` does not give are
    inferred from the reads.
    """
    result: Tensor = _recorded(define(f, shape))
    return result


def reduce(kind: str, f: Lambda, shape: ShapeHint = None, where: Lambda | None = None) -> Scalar:
    """Reduce over `f`'s indices: an element inside a lambda, and a 0-d tensor anywhere else."""
    if capture.current():
        return capture.reduction(kind, f, shape, where)
    # A 0-d tensor serves wherever an element does.
    return cast(Scalar, compute(lambda: capture.reduction(kind, f, shape, where)))


@needs_trace
def scatter_add(
    base: TensorLike, f: Lambda, shape: ShapeHint = None, where: Lambda | None = None
) -> Tensor:
    """`base` plus, for each point of `f`'s indices, a value at a position: `f` returns both.

    A histogram is `scatter_add(zeros(n), lambda t: (ids[t], 1))`.
    """
    result: Tensor = _recorded(
        define_scatter(value_of(as_tensor(base)), f, shape, where, Reducer.SUM)
    )
    return result


@needs_trace
def scatter_max(
    base: TensorLike, f: Lambda, shape: ShapeHint = None, where: Lambda | None = None
) -> Tensor:
    """As `scatter_add`, but each element keeps its largest value. For integers and bools."""
    base = as_tensor(base)
    if base.dtype.is_floating_point:
        raise ArgumentError(
            "scatter_max has no gradient, so it takes no floats; scatter positions, and read at those"
        )
    result: Tensor = _recorded(define_scatter(value_of(base), f, shape, where, Reducer.MAX))
    return result


def reindex(x: TensorLike, f: Lambda, shape: ShapeHint = None) -> Tensor:
    """The view whose element at `f`'s indices is `x[f(...)]`. It and `x` see each other's writes."""
    x = as_tensor(x)
    view_shape, subscripts, checks = define_subscripts(x.shape, f, shape)
    if trace := current_trace():
        trace.checks += checks
    return viewed(x, IndexMap(view_shape, subscripts, x.shape))


def detached(x: Tensor) -> Tensor:
    """The view of all of `x` through which no gradient passes."""
    return Tensor(x.backing, detaching(x))
