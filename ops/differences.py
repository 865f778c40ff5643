"""Differences of neighbours, and integrals by the trapezoid rule."""

from __future__ import annotations

from ..base.errors import ArgumentError, ShapeError
from ..dsl.ir.dtypes import BOOL
from ..tracing.function import op
from ..tracing.notation import TensorLike
from ..tracing.tensor import Tensor
from .axes import axis_of, with_index
from .shapes import cat
from .views import along


def _neighbours(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return x._index(along(dim, x, slice(None, -1))), x._index(along(dim, x, slice(1, None)))


@op
def diff(
    input: TensorLike,
    n: int = 1,
    dim: int = -1,
    prepend: TensorLike | None = None,
    append: TensorLike | None = None,
) -> Tensor:
    """Subtract from each element along `dim` the one before it, `n` times over."""
    if n < 0:
        raise ArgumentError(f"n cannot be {n}")
    x = cat([part for part in (prepend, input, append) if part is not None] if n else [input], dim)
    for _ in range(n):
        before, after = _neighbours(x, dim)
        x = after != before if x.dtype is BOOL else after - before
    return x


def _trapezoids(y: Tensor, x: Tensor | None, dx: float | None, dim: int) -> Tensor:
    if x is not None and dx is not None:
        raise ArgumentError("give one of x and dx, not both")
    axis = axis_of(dim, y.ndim)
    before, after = _neighbours(y, axis)
    if x is None:
        return (before + after) / 2 * (1 if dx is None else dx)
    if x.ndim == 1 and x.shape[0] != y.shape[axis]:
        raise ShapeError(f"{x.shape[0]} points do not fit axis {dim} of shape {y.shape}")
    ones = [1] * y.ndim
    shape = with_index(ones, axis, x.shape[0]) if x.ndim == 1 else (*ones[x.ndim :], *x.shape)
    return (before + after) * diff(x.view(shape), 1, axis) / 2


@op
def trapezoid(
    y: TensorLike, x: TensorLike | None = None, *, dx: float | None = None, dim: int = -1
) -> Tensor:
    """Integrate along `dim`, over the points `x`, or over points that are `dx` apart, by default 1."""
    return _trapezoids(y, x, dx, dim).sum(axis_of(dim, y.ndim))


@op
def cumulative_trapezoid(
    y: TensorLike, x: TensorLike | None = None, *, dx: float | None = None, dim: int = -1
) -> Tensor:
    """Integrate as `trapezoid` does, up to each point after the first."""
    return _trapezoids(y, x, dx, dim).cumsum(axis_of(dim, y.ndim))
