"""Sorting, as a bitonic network inside a scan: one kernel, run log(n)**2 / 2 times."""

from __future__ import annotations

from ..base.errors import BoundsError
from ..dsl.ir.dtypes import INT64
from ..dsl.scalar import Scalar
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute
from ..tracing.scan import scan
from ..tracing.tensor import Tensor, tensor
from .axes import axis_of, with_index
from .creation import zeros_like
from .pointwise import detach, isnan, where
from .selection import take_along
from .shapes import narrow
from .signatures import Extremes


def _bitonic_rounds(size: int) -> list[tuple[int, int]]:
    """List the rounds: the length of the runs being sorted, and the distance between partners."""
    bits = size.bit_length()
    return [(1 << run, 1 << gap) for run in range(1, bits) for gap in reversed(range(run))]


@op
def argsort(
    input: TensorLike, dim: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """Find the positions that sort along `dim`. It is always stable, and NaN counts as largest."""
    axis = axis_of(dim, input.ndim)
    count = input.shape[axis] if input.ndim else 1
    if count <= 1:
        return zeros_like(input, dtype=INT64)
    size = 1 << (count - 1).bit_length()
    shape, x = with_index(input.shape, axis, size), detach(input)

    def precedes(a: Scalar, a_position: Scalar, b: Scalar, b_position: Scalar) -> Scalar:
        low, high = (b, a) if descending else (a, b)
        ties = (a == b) | (isnan(a) & isnan(b))
        is_padding = (a_position >= count) | (b_position >= count)
        return where(ties | is_padding, a_position < b_position, (low < high) | isnan(high))

    def exchange(state: tuple[Tensor, Tensor], round_: Tensor) -> tuple[Tensor, None]:
        keys, positions = state

        def element(*i: Scalar) -> tuple[Scalar, Scalar]:
            run, gap = round_[0], round_[1]
            j = with_index(i, axis, (i[axis] ^ gap) % size)
            wants_first = (i[axis] & gap == 0) == (i[axis] & run == 0)
            stays = precedes(keys[i], positions[i], keys[j], positions[j]) == wants_first
            return where(stays, keys[i], keys[j]), where(stays, positions[i], positions[j])

        return compute(element, shape), None

    start = compute(lambda *i: (x[with_index(i, axis, i[axis] % count)], i[axis]), shape)
    (_, positions), _ = scan(exchange, start, tensor(_bitonic_rounds(size)))
    return narrow(positions, axis, 0, count)


@op
def sort(
    input: TensorLike, dim: int = -1, descending: bool = False, stable: bool = True
) -> Extremes:
    """Sort along `dim`, always stably, and return the values and where they came from."""
    positions = argsort(input, dim, descending)
    return Extremes(take_along(input, positions, axis_of(dim, input.ndim)), positions)


@op
def topk(
    input: TensorLike, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Extremes:
    """Take the `k` largest or smallest elements along `dim`, and their positions.

    They are always sorted, with ties in the order of their positions.
    """
    axis = axis_of(dim, input.ndim)
    if not 0 <= k <= (input.shape[axis] if input.ndim else 1):
        raise BoundsError(f"cannot take {k} elements along axis {dim} of shape {input.shape}")
    positions = argsort(input, axis, largest)
    positions = positions.narrow(axis, 0, k) if input.ndim else positions
    return Extremes(take_along(input, positions, axis), positions)
