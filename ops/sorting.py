"""Sorting by merging, and taking the first few without a sort.

Both work on *keys*: int64 words that hold an element's place in the order, and then its position. No
two are equal, so every result is stable. A key is one word where both fit in it, and otherwise two.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from ..base.errors import BoundsError
from ..base.integers import ceil_div, rounded_up
from ..dsl.ir.dtypes import FLOAT32, INT32, INT64
from ..dsl.scalar import Scalar, as_scalar
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute, reduce, scatter_max
from ..tracing.scan import scan
from ..tracing.sizes import capacity
from ..tracing.tensor import Tensor, tensor
from .axes import axis_of, with_index
from .creation import full, zeros
from .pointwise import detach, isnan, maximum, minimum, where
from .selection import take_along
from .signatures import Extremes

Key = tuple[Scalar, ...]
Keys = tuple[Tensor, ...]  # a tensor for each word

_RUN = 32  # so many keys are ranked by counting, and so many are merged one after another
_MOST_PICKED = 128  # keys that are worth finding one by one
_LEAST_GROUP = 4
_LEAST, _GREATEST = INT64.limits


@dataclass(frozen=True)
class _Rows:
    """Rows of keys. `key(row, j)` may be asked beyond their `length`, for keys that come last."""

    count: int
    length: int
    key: Callable[[Scalar, Scalar], Key]


def _ordered(value: Scalar, descending: bool) -> Scalar:
    """An integer that is ordered as the value is, with NaN as the largest."""
    integer = INT64 if value.dtype.itemsize == 8 else INT32
    if value.dtype.is_floating_point:
        number = value if integer is INT64 else value.to(FLOAT32)
        bits, most = where(number == 0, 0, number).view(integer), integer.limits[1]
        value = where(isnan(number), most, where(bits < 0, bits ^ most, bits))
    return ~value.to(integer) if descending else value.to(integer)


def _rows_of(x: Tensor, descending: bool) -> _Rows:
    """The keys of a matrix."""
    count, length = x.shape

    def key(row: Scalar, j: Scalar) -> Key:
        order = _ordered(x[row, minimum(j, length - 1)], descending)
        order = where(j < length, order, order.dtype.limits[1]).to(INT64)
        return ((order << 32) | j,) if _is_packed(x) else (order, j)

    return _Rows(count, length, key)


def _is_packed(x: Tensor) -> bool:
    return x.dtype.itemsize <= 4 and x.shape[1] < 1 << 31


def _position(key: Key) -> Scalar:
    return key[1] if key[1:] else key[0] & 0xFFFFFFFF


def _at(keys: Keys, *i: Scalar | int) -> Key:
    return tuple(word[i] for word in keys)


def _below(index: Scalar, count: int) -> Scalar:
    """The nearest subscript of so many, which needs no check when the program runs."""
    return minimum(maximum(index, 0), count - 1)


def _precedes(a: Key, b: Key) -> Scalar:
    return (a[0] < b[0]) | ((a[0] == b[0]) & _precedes(a[1:], b[1:])) if a[1:] else a[0] < b[0]


def _stored(f: Callable[..., Key], *shape: int) -> Keys:
    return tuple(compute(f, shape))


def _least(key: Callable[[Scalar], Key], count: int, floor: Key = ()) -> Key:
    """The first of so many keys, among those that do not precede `floor`."""

    def word(earlier: Key) -> Scalar:
        def candidate(j: Scalar) -> Scalar:
            own = key(j)
            counts = ~_precedes(own, floor) if floor else as_scalar(True)
            for found, other in zip(earlier, own, strict=False):
                counts &= found == other
            return where(counts, own[len(earlier)], _GREATEST)

        return reduce("min", candidate, count)

    found: Key = ()
    for _ in key(as_scalar(0)):
        found += (word(found),)
    return found


def _sorted_runs(rows: _Rows) -> Keys:
    """Count the keys of its own run that precede each, and send it there."""
    size = min(capacity(rows.length), _RUN)
    shape = rows.count, ceil_div(rows.length, size), size
    keys = _stored(lambda r, run, i: rows.key(r, run * size + i), *shape)
    ranks = compute(
        lambda r, run, i: reduce(
            "sum", lambda j: _precedes(_at(keys, r, run, j), _at(keys, r, run, i)), size
        ),
        shape,
    )

    def placed(word: Tensor) -> Tensor:
        return scatter_max(
            full(shape, _LEAST),
            lambda r, run, i: ((r, run, _below(ranks[r, run, i], size)), word[r, run, i]),
            shape,
        ).flatten(1)

    return tuple(map(placed, keys))


def _merged(keys: Keys, run: Tensor) -> tuple[Keys, None]:
    """Merge each pair of sorted runs. Every stretch of the result finds its own sources."""
    count, length = keys[0].shape
    shape = count, length // _RUN

    def key(row: Scalar, j: Scalar) -> Key:
        return _at(keys, row, _below(j, length))

    def bounds(stretch: Scalar) -> list[Scalar]:
        """Where the first run starts, where the second does, and where that ends."""
        first = (stretch * _RUN) & -2 * run[()]
        return [first, *(minimum(first + k * run[()], length) for k in (1, 2))]

    def partner(stretch: Scalar, i: Scalar) -> Scalar:
        """How far the second run has come when the stretch starts, if the first has come to `i`."""
        return bounds(stretch)[1] + stretch * _RUN - i

    def bisect(found: Tensor, step: Tensor) -> tuple[Tensor, None]:
        def element(r: Scalar, s: Scalar) -> Scalar:
            i = found[r, s] + step[()]
            is_possible = i <= minimum(bounds(s)[1], s * _RUN)
            return where(
                is_possible & _precedes(key(r, i - 1), key(r, partner(s, i))), i, found[r, s]
            )

        return compute(element, shape), None

    def take(heads: Keys, _: None) -> tuple[Keys, Keys]:
        def element(r: Scalar, s: Scalar) -> Key:
            (i, j), (_, middle, end) = _at(heads, r, s), bounds(s)
            a, b = key(r, i), key(r, j)
            is_first = (j >= end) | ((i < middle) & _precedes(a, b))
            taken = (where(is_first, *words) for words in zip(a, b, strict=True))
            return where(is_first, i + 1, i), where(is_first, j, j + 1), *taken

        results = _stored(element, *shape)
        return results[:2], results[2:]

    lowest = compute(lambda r, s: maximum(bounds(s)[0], partner(s, bounds(s)[2])), shape)
    steps = tensor([1 << k for k in reversed(range((capacity(length) - 1).bit_length()))])
    found, _ = scan(bisect, lowest, steps)
    heads = _stored(lambda r, s: (found[r, s], partner(s, found[r, s])), *shape)
    _, taken = scan(take, heads, length=_RUN)
    return tuple(word.permute(1, 2, 0).flatten(1) for word in taken), None


def _sorted(rows: _Rows) -> Keys:
    keys = _sorted_runs(rows)
    runs = [_RUN << k for k in range((ceil_div(capacity(rows.length), _RUN) - 1).bit_length())]
    return scan(_merged, keys, tensor(runs))[0] if runs else keys


def _picked(rows: _Rows, k: int) -> Keys:
    """The first `k` keys of each row, each found as the least of those after the last."""
    keys = _stored(rows.key, rows.count, rows.length)

    def pick(floor: Keys, _: None) -> tuple[Keys, Keys]:
        found = _stored(
            lambda r: _least(lambda j: _at(keys, r, j), rows.length, _at(floor, r)), rows.count
        )
        return (*found[:-1], found[-1] + 1), found

    _, stacked = scan(pick, tuple(full((rows.count,), _LEAST) for _ in keys), length=k)
    return tuple(word.t() for word in stacked)


def _first(rows: _Rows, k: int) -> Keys:
    """The first `k` keys of each row, and perhaps more.

    A long row is dealt into groups. Only the `k` groups whose least keys come first can hold any.
    """
    first = (lambda rows: _picked(rows, k)) if capacity(k) <= _MOST_PICKED else _sorted
    size = math.isqrt(capacity(rows.length) // capacity(k)) // 2
    if size < _LEAST_GROUP:
        return first(rows)
    groups = rounded_up(ceil_div(capacity(rows.length), size), _RUN)  # so that a sort adds none
    size = ceil_div(rows.length, groups)

    def least(row: Scalar, group: Scalar) -> Key:
        return _least(lambda j: rows.key(row, j * groups + group), size)

    def member(row: Scalar, j: Scalar) -> Key:
        return rows.key(row, j // k * groups + chosen[row, j % k] % groups)

    leaders = first(_Rows(rows.count, groups, least))
    chosen = compute(lambda r, j: _position(_at(leaders, r, j)) % groups, (rows.count, k))
    return first(_Rows(rows.count, k * size, member))


def _positions(x: Tensor, axis: int, descending: bool, k: int) -> Tensor:
    """Where the first `k` elements of the sorted tensor come from, along `axis`."""
    if capacity(x.numel()) <= 1 or not (x.numel() and k) or capacity(x.shape[axis]) == 1:
        return zeros(with_index(x.shape, axis, k) if x.ndim else (), dtype=INT64)
    *others, length = (moved := detach(x).transpose(axis, -1)).shape
    rows = _rows_of(moved.reshape(-1, length), descending)
    keys = _sorted(rows) if 2 * capacity(k) > capacity(length) else _first(rows, k)
    found = compute(lambda r, j: _position(_at(keys, r, j)), (rows.count, k))
    return found.view(*others, k).transpose(axis, -1).clone()


@op
def argsort(
    input: TensorLike, dim: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """Find the positions that sort along `dim`. It is always stable, and NaN counts as largest."""
    axis = axis_of(dim, input.ndim)
    return _positions(input, axis, descending, input.shape[axis] if input.ndim else 1)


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
    positions = _positions(input, axis, largest, k)
    return Extremes(take_along(input, positions, axis), positions)
