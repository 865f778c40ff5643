"""Max, average and adaptive pooling in one to three dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from ..base.errors import ArgumentError, ShapeError
from ..base.integers import ceil_div
from ..dsl.ir.dtypes import INT32, INT64
from ..dsl.scalar import Scalar, as_scalar
from ..tracing.function import Operator
from ..tracing.notation import TensorLike, compute, reduce
from ..tracing.sizes import capacity
from ..tracing.tensor import Tensor
from .axes import Sizes, for_each_rank, per_axis
from .padding import all_hold
from .pointwise import detach, isnan, where
from .reductions import sum
from .signatures import MaxPool, Params

_FEW_WINDOWS = 12
OutputSize = int | Sequence[int | None]  # None keeps the size of an axis


@dataclass(frozen=True)
class _AxisWindows:
    """The windows along one axis.

    The axis has `size` elements and `count` windows, each of at most `taps` taps. Tap `k` of window
    `t` lies at `place(t, k)`, and exists if `spans(t, place)`.
    """

    size: int
    count: int
    taps: int
    place: Callable[[Scalar, Scalar], Scalar]
    spans: Callable[[Scalar, Scalar], Scalar]

    def covers(self, t: Scalar, k: Scalar) -> Scalar:
        """Test whether the tap exists, be it on an element or on the padding."""
        return self.spans(t, self.place(t, k))

    def reads(self, t: Scalar, k: Scalar) -> Scalar:
        return self.covers(t, k) & (self.place(t, k) >= 0) & (self.place(t, k) < self.size)


def _pooled_sizes(x: Tensor, rank: int) -> Sequence[int]:
    """Check the input's rank, and return the sizes of the axes to pool over."""
    if x.ndim not in (rank + 1, rank + 2) or 0 in x.shape[-rank:]:
        raise ShapeError(
            f"{rank}-D pooling takes ([batch,] channels, and {rank} sizes), not shape {x.shape}"
        )
    return x.shape[-rank:]


def _sliding_windows(
    x: Tensor,
    rank: int,
    kernel: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> list[_AxisWindows]:
    """Lay windows of one size at a fixed stride along each pooled axis."""

    def windows(size: int, taps: int, step: int, margin: int, gap: int) -> _AxisWindows:
        span = gap * (taps - 1) + 1
        if min(taps, step, gap) < 1 or not 0 <= margin <= taps // 2:
            raise ArgumentError(
                "sizes and strides must be at least 1, and padding at most half the kernel"
            )
        count = (size + 2 * margin - span + (step - 1) * ceil_mode) // step + 1
        # As in PyTorch, drop a last window that would start in the padding.
        count -= (count - 1) * step >= size + margin
        if count < 1:
            raise ShapeError(
                f"a window that spans {span} does not fit in a tensor of shape {x.shape}"
            )
        return _AxisWindows(
            size,
            count,
            taps,
            lambda t, k: step * t + gap * k - margin,
            lambda t, at: at < size + margin,
        )

    settings = {
        "kernel_size": kernel,
        "stride": kernel if stride in (None, (), []) else stride,
        "padding": padding,
        "dilation": dilation,
    }
    return list(
        map(
            windows,
            _pooled_sizes(x, rank),
            *(per_axis(v, rank, name) for name, v in settings.items()),
        )
    )


def _adaptive_windows(x: Tensor, rank: int, output_size: OutputSize) -> list[_AxisWindows]:
    """Divide each pooled axis into the given number of windows, which may overlap."""

    def windows(size: int, count: int | None) -> _AxisWindows:
        n = size if count is None else count
        if count is None:
            return _AxisWindows(size, size, 1, lambda t, k: t + k, lambda t, at: at == t)
        if n == 1:
            return _AxisWindows(size, 1, size, lambda t, k: k, lambda t, at: at < size)
        # For a size that changes, only the most that a window can have is known.
        is_fixed = capacity(size) is size
        widths = (ceil_div((t + 1) * size, n) - t * size // n for t in range(n))
        taps = max(widths) if is_fixed else size // n + 2

        def spans(t: Scalar, at: Scalar) -> Scalar:
            return ((at + 1) * n > t * size) & (at * n < (t + 1) * size)

        if (not is_fixed or size % n) and n <= _FEW_WINDOWS < capacity(
            taps
        ):  # bounds on the whole axis need no division
            return _AxisWindows(size, n, size, lambda t, k: k, spans)
        return _AxisWindows(
            size,
            n,
            taps,
            lambda t, k: t * size // n + k,
            lambda t, at: at < ((t + 1) * size + n - 1) // n,
        )

    counts = output_size if isinstance(output_size, Sequence) else [output_size] * rank
    if len(counts) != rank or any(count is not None and count < 1 for count in counts):
        raise ArgumentError(f"output_size must be {rank} positive sizes or None, not {output_size}")
    return list(map(windows, _pooled_sizes(x, rank), counts))


class _Window:
    """One window, as functions of its taps."""

    def __init__(self, x: Tensor, axes: Sequence[_AxisWindows], i: Sequence[Scalar]) -> None:
        self._x, self._lead = x, i[: -len(axes)]
        self._axes = list(zip(axes, i[-len(axes) :], strict=True))
        self.taps = [axis.taps for axis in axes]

    def places(self, *k: Scalar) -> list[Scalar]:
        return [axis.place(t, tap) for (axis, t), tap in zip(self._axes, k, strict=True)]

    def element(self, *k: Scalar) -> Scalar:
        return self._x[*self._lead, *self.places(*k)]

    def covers(self, *k: Scalar) -> Scalar:
        return all_hold([axis.covers(t, tap) for (axis, t), tap in zip(self._axes, k, strict=True)])

    def reads(self, *k: Scalar) -> Scalar:
        return all_hold([axis.reads(t, tap) for (axis, t), tap in zip(self._axes, k, strict=True)])


def _row_major(indices: Sequence[Scalar], sizes: Sequence[int]) -> Scalar:
    result = as_scalar(0)
    for index, size in zip(indices, sizes, strict=True):
        result = result * size + index
    return result


def _window_maxima(x: Tensor, axes: Sequence[_AxisWindows], return_indices: bool) -> Tensor:
    """Take the maximum of each window. The first one of a tie gets the whole gradient."""
    # The winners are kept for the gradient, and int64 would take twice the room of the result.
    narrow = INT32 if math.prod(axis.taps for axis in axes) < INT32.limits[1] else INT64

    def element(*i: Scalar) -> Scalar | tuple[Scalar, Scalar]:
        window = _Window(x, axes, i)
        peak = reduce("max", lambda *k: detach(window.element(*k)), window.taps, window.reads)

        def number(*k: Scalar) -> Scalar:
            return _row_major(k, window.taps).to(narrow)

        def if_winning(*k: Scalar) -> Scalar:
            value = window.element(*k)
            return where((value == peak) | isnan(value), number(*k), narrow.limits[1])

        winner = reduce("min", if_winning, window.taps, window.reads)

        def of_winner(f: Callable[..., Any]) -> Scalar:
            return sum(lambda *k: where(number(*k) == winner, f(*k), 0), window.taps, window.reads)

        value = of_winner(window.element).to(x.dtype)
        return (
            (value, of_winner(lambda *k: _row_major(window.places(*k), x.shape[-len(axes) :])))
            if return_indices
            else value
        )

    return compute(element, (*x.shape[: -len(axes)], *(axis.count for axis in axes)))


def _window_means(
    x: Tensor, axes: Sequence[_AxisWindows], counts_padding: bool, divisor: int | None = None
) -> Tensor:
    def element(*i: Scalar) -> Scalar:
        window = _Window(x, axes, i)
        count = divisor or sum(
            lambda *k: 1.0, window.taps, window.covers if counts_padding else window.reads
        )
        return (sum(window.element, window.taps, window.reads) / count).to(x.dtype)

    return compute(element, (*x.shape[: -len(axes)], *(axis.count for axis in axes)))


def _max_pool(
    rank: int,
    input: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """Take the largest element of each window, and with `return_indices` its position too."""
    return _window_maxima(
        input,
        _sliding_windows(input, rank, kernel_size, stride, padding, dilation, ceil_mode),
        return_indices,
    )


def _avg_pool(
    rank: int,
    input: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Take the mean of each window."""
    if divisor_override == 0:
        raise ArgumentError("divisor_override cannot be 0")
    return _window_means(
        input,
        _sliding_windows(input, rank, kernel_size, stride, padding, 1, ceil_mode),
        count_include_pad,
        divisor_override,
    )


def _adaptive_max_pool(
    rank: int,
    input: TensorLike,
    output_size: OutputSize,
    return_indices: bool = False,
) -> Tensor:
    """Take the largest element of each window, with windows that give `output_size`."""
    return _window_maxima(input, _adaptive_windows(input, rank, output_size), return_indices)


def _adaptive_avg_pool(rank: int, input: TensorLike, output_size: OutputSize) -> Tensor:
    """Take the mean of each window, with windows that give `output_size`."""
    return _window_means(input, _adaptive_windows(input, rank, output_size), counts_padding=False)


def _typed_as_max_pools(operators: list[Operator[Tensor, Params]]) -> list[MaxPool[Params]]:
    """Tell type checkers that `return_indices` changes the result."""
    return cast("list[MaxPool[Params]]", operators)


max_pool1d, max_pool2d, max_pool3d = _typed_as_max_pools(for_each_rank(_max_pool))
avg_pool1d, avg_pool2d, avg_pool3d = for_each_rank(_avg_pool)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = _typed_as_max_pools(
    for_each_rank(_adaptive_max_pool)
)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = for_each_rank(_adaptive_avg_pool)
