"""The subscripts of a matrix's triangles, each found from its place in the list alone."""

from __future__ import annotations

import operator

from ..base.errors import ShapeError
from ..dsl.ir.dtypes import FLOAT64, INT64, as_dtype
from ..dsl.scalar import Scalar
from ..tracing.function import op
from ..tracing.notation import compute
from ..tracing.tensor import Tensor
from ..tracing.trace import use_device
from .pointwise import minimum, sqrt, where


def _listed(
    row: int, col: int, offset: int, dtype: object, device: object, is_upper: bool
) -> Tensor:
    """A lower triangle has empty rows, rows that each grow by one, and then full rows.

    An upper one is a lower one that is turned by half a circle.
    """
    use_device(device)
    row, col, offset = map(operator.index, (row, col, offset))
    if row < 0 or col < 0:
        raise ShapeError(f"a matrix cannot have the shape {(row, col)}")
    offset = col - row - offset if is_upper else offset
    empty = min(max(-offset, 0), row) if col else row
    shortest = max(min(empty + offset + 1, col), 1)
    growing = min(row - empty, max(col - shortest, 0))

    def start_of(k: Scalar | int) -> Scalar | int:
        return k * shortest + k * (k - 1) // 2

    full = operator.index(start_of(growing))
    count = full + (row - empty - growing) * col

    def element(axis: Scalar, place: Scalar) -> Scalar:
        p = count - 1 - place if is_upper else place
        # This solves `start_of(k) == p`. It is rounded to the nearest row, which may be the next.
        middle = shortest - 0.5
        k = (sqrt(middle**2 + 2 * minimum(p, full).to(FLOAT64)) - middle + 0.5).to(INT64)
        k = where(start_of(k) > p, k - 1, k)
        i = empty + where(p < full, k, growing + (p - full) // max(col, 1))
        j = where(p < full, p - start_of(k), (p - full) % max(col, 1))
        i, j = (row - 1 - i, col - 1 - j) if is_upper else (i, j)
        return where(axis == 0, i, j).to(as_dtype(dtype))

    return compute(element, (2, count))


@op
def tril_indices(
    row: int, col: int, offset: int = 0, *, dtype: object = INT64, device: object = None
) -> Tensor:
    """List the rows, and then the columns, of the elements that `tril` keeps."""
    return _listed(row, col, offset, dtype, device, is_upper=False)


@op
def triu_indices(
    row: int, col: int, offset: int = 0, *, dtype: object = INT64, device: object = None
) -> Tensor:
    """List the rows, and then the columns, of the elements that `triu` keeps."""
    return _listed(row, col, offset, dtype, device, is_upper=True)
