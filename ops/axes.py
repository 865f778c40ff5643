"""Checks and arithmetic on the axes and shapes that operators are given."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, TypeVar

from ..base.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from ..dsl.ir.values import Shape
from ..dsl.views import broadcast_indices, repeats
from ..tracing.autocast import Precision
from ..tracing.function import Operator, Params, Result, op
from ..tracing.sizes import is_open
from ..tracing.tensor import Tensor

Sizes = int | Sequence[int]
Dims = Sizes | None
Item = TypeVar("Item")


def axis_of(dim: int, rank: int) -> int:
    """Count `dim` from the front. As in PyTorch, a 0-d tensor accepts 0 and -1."""
    limit = max(rank, 1)
    if not -limit <= as_integer(dim, "a dimension") < limit:
        raise BoundsError(f"dimension {dim} is out of range for a tensor of rank {rank}")
    return int(dim) % limit


def axes_of(dims: Dims, rank: int) -> tuple[int, ...]:
    """List the axes that `dims` names, in order. None or an empty sequence names all of them."""
    given = [dims] if dims is not None and not isinstance(dims, Sequence) else dims
    axes = sorted(axis_of(dim, rank) for dim in given or range(rank))
    if len(set(axes)) != len(axes):
        raise ArgumentError(f"the dimensions {dims} name an axis twice")
    return tuple(axes) if rank else ()


def as_integer(number: Any, what: str) -> int:
    """Return `number` as an int, or raise an error that calls it `what`."""
    if not hasattr(number, "__index__"):
        raise DTypeError(f"{what} must be an integer, not {number!r}")
    size: int = number if is_open(number) else operator.index(number)
    return size


def sizes_of(sizes: Sequence[Any]) -> Shape:
    """Collect sizes that were given either one by one or as one sequence."""
    given = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes
    return tuple(as_integer(size, "a size") for size in given)


def per_axis(value: int | Sequence[int], count: int, what: str) -> Shape:
    """Give each of `count` axes an integer, from one for all or from one for each."""
    values = sizes_of([value])
    if len(values) not in (1, count):
        raise ArgumentError(f"{what} must be one integer or {count} of them, not {value!r}")
    return values * (count // len(values))


def are_alike(items: Sequence[Any]) -> bool:
    """Whether all are equal. A set would need the values of sizes that change."""
    return all(item == items[0] for item in items[1:])


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Find the shape that all of these broadcast to."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        distinct = [size for size in sizes if not repeats(size)]
        if not are_alike(distinct):
            raise ShapeError(
                f"shapes {' and '.join(map(str, shapes))} cannot be broadcast together"
            )
        result.append(distinct.pop() if distinct else 1)
    return tuple(reversed(result))


def at(x: Any, indices: Sequence[Any]) -> Any:
    """Read `x` at the indices, with broadcasting. Anything but a tensor is the same everywhere."""
    return x[broadcast_indices(indices, x.shape)] if isinstance(x, Tensor) else x


def with_index(indices: Sequence[Item], axis: int, index: Item) -> tuple[Item, ...]:
    """Replace the entry for `axis`. A 0-d tensor has none, so its indices stay empty."""
    return (*indices[:axis], index, *indices[axis + 1 :]) if indices else ()


def without(items: Sequence[Item], axis: int) -> tuple[Item, ...]:
    """Drop the entry for `axis`."""
    return (*items[:axis], *items[axis + 1 :])


def for_each_rank(
    f: Callable[Concatenate[int, Params], Result], autocast: Precision | None = None
) -> list[Operator[Result, Params]]:
    """Make the 1-D, 2-D and 3-D operators from a function whose first parameter is the rank."""

    def of_rank(rank: int) -> Operator[Result, Params]:
        function: Any = functools.partial(f, rank)
        function.__name__, function.__doc__ = f"{f.__name__.lstrip('_')}{rank}d", f.__doc__
        function.__module__ = f.__module__
        return op(function, autocast=autocast)

    return [of_rank(rank) for rank in (1, 2, 3)]
