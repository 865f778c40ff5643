"""Index notation's entry points: `compute`, the reductions, `scatter_add` and `reindex`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, Concatenate, TypeAlias, cast

from ..dsl import capture
from ..dsl.capture import ShapeHint
from ..dsl.define import Definition, define, define_scatter, define_subscripts
from ..dsl.ir.lengths import witness
from ..dsl.ir.operations import Reducer
from ..dsl.ir.values import Shape
from ..dsl.scalar import Scalar
from ..dsl.views import IndexMap
from .function import needs_trace
from .routes import MOST_MAPS
from .tensor import Tensor, as_tensor, detaching, extents_of, tensor_of, value_of, viewed
from .trace import current_trace

# A function of any number of indices. The first form tells editors what a lambda's first one is.
Lambda: TypeAlias = Callable[Concatenate[Scalar, ...], Any] | Callable[..., Any]
# A tensor parameter of an operator. Callers may also pass another library's array, which the `Any`
# lets through, while the operator's body is still checked against `Tensor`.
TensorLike: TypeAlias = Tensor | Any


def _recorded(definition: Definition) -> Any:
    """Add the definition to the trace, and return its tensor, or its tuple of them."""
    trace = current_trace()
    assert trace is not None
    trace.checks += definition.checks
    tensors = tuple(map(tensor_of, definition.values))
    return tensors if definition.is_tuple else tensors[0]


@needs_trace
def compute(f: Lambda, shape: ShapeHint = None) -> Tensor:
    """Make the tensor whose element at each point of `f`'s indices is `f(...)`.

    Args:
        f: A function with one parameter for each axis; `*b` stands for any number of axes. It runs on
            symbolic indices, perhaps more than once. If it returns a tuple, the result is a tuple
            of tensors, which type checkers take for one tensor to unpack.
        shape: The indices' extents. One that is None or not given is inferred from the reads.

    >>> a, b = eg.tensor([1.0, 2.0]), eg.tensor([10.0, 20.0, 30.0])
    >>> eg.compute(lambda i, j: a[i] * b[j]).tolist()
    [[10.0, 20.0, 30.0], [20.0, 40.0, 60.0]]
    >>> eg.compute(lambda i: i * i, shape=4).tolist()
    [0, 1, 4, 9]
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
    """Copy `base`, and add a value at a position for each point of `f`'s indices: `f` returns both."""
    result: Tensor = _recorded(
        define_scatter(value_of(as_tensor(base)), f, shape, where, Reducer.SUM)
    )
    return result


@needs_trace
def scatter_max(
    base: TensorLike, f: Lambda, shape: ShapeHint = None, where: Lambda | None = None
) -> Tensor:
    """Copy `base`, and raise its elements to the largest value that `f` sends to each.

    Values that tie, the base's own among them, share the gradient. A NaN gives NaN.

    Args:
        f: A function from indices to a pair: the subscripts in `base`, and the value.
        shape: The indices' extents. One that is None or not given is inferred from the reads.
        where: A function from the same indices to a condition. Points that fail it send nothing.

    >>> ids = eg.tensor([0, 2, 0])
    >>> eg.scatter_max(eg.full((3,), -1), lambda t: (ids[t], t)).tolist()  # where each id last occurs
    [2, -1, 1]
    """
    result: Tensor = _recorded(
        define_scatter(value_of(as_tensor(base)), f, shape, where, Reducer.MAX)
    )
    return result


def reindex(x: TensorLike, f: Lambda, shape: ShapeHint = None) -> Tensor:
    """Make the view whose element at `f`'s indices is `x[f(...)]`.

    It and `x` see each other's writes. It can be written if its elements are distinct.

    Args:
        f: A function from the view's indices to subscripts of `x`.
        shape: The indices' extents. One that is None or not given is inferred from the shape of `x`.

    >>> x = eg.zeros(2, 2)
    >>> diagonal = eg.reindex(x, lambda i: (i, i))
    >>> diagonal += 1
    >>> x.tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    x = as_tensor(x)
    view_shape, subscripts, checks = define_subscripts(extents_of(x), f, shape)
    if trace := current_trace():
        trace.checks += checks
    return viewed(x, IndexMap(view_shape, subscripts, extents_of(x)))


def reindex_by(
    x: TensorLike, rule: Callable[..., Any], shape: Sequence[Any], *settings: Hashable
) -> Tensor:
    """Make the view whose element at indices `i` is `x[rule(i, *settings)]`.

    `rule` must depend on nothing else. The map is then worked out only once, which takes far longer than
    the rest of a view.
    """
    if witness.get() or capture.current() or not _is_plain((*shape, settings)):
        return reindex(x, lambda *i: rule(i, *settings), shape)
    x = as_tensor(x)
    return viewed(x, _map_by(extents_of(x), rule, tuple(shape), settings))


def _is_plain(x: object) -> bool:
    return all(map(_is_plain, x)) if type(x) is tuple else x is None or type(x) is int


@lru_cache(MOST_MAPS)
def _map_by(
    source: Shape, rule: Callable[..., Any], shape: Shape, settings: tuple[Any, ...]
) -> IndexMap:
    view_shape, subscripts, checks = define_subscripts(source, lambda *i: rule(i, *settings), shape)
    assert not checks
    return IndexMap(view_shape, subscripts, source)


def detached(x: Tensor) -> Tensor:
    """Make the view of all of `x` through which no gradient passes."""
    return Tensor(x.backing, detaching(x))
