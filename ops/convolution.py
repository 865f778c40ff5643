"""Convolution in one to three dimensions."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from ..dsl.errors import ArgumentError, ShapeError
from ..dsl.values import Shape
from ..runtime.function import op
from ..runtime.notation import compute
from ..runtime.tensor import Tensor
from .axes import per_axis
from .linalg import require_one_dtype
from .pointwise import where
from .reductions import sum

Sizes = int | Sequence[int]


def _margins(padding: Sizes | str, spans: Shape, strides: Shape) -> tuple[Shape, Shape]:
    """The zeros before and after each axis, for kernels that span so many elements."""
    if not isinstance(padding, str) or padding == "valid":
        both = per_axis(0 if isinstance(padding, str) else padding, len(spans), "padding")
        return both, both
    if padding != "same" or max(strides) > 1:
        raise ArgumentError(
            f"padding must be sizes, 'valid', or 'same' with stride 1, not {padding!r}"
        )
    return tuple((span - 1) // 2 for span in spans), tuple(span // 2 for span in spans)


def _convolve(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Any:
    if x.ndim == rank + 1:
        return _convolve(
            rank, x.unsqueeze(0), weight, bias, stride, padding, dilation, groups
        ).squeeze(0)
    require_one_dtype("a convolution", x, weight, bias)
    if (
        not x.ndim == weight.ndim == rank + 2
        or groups < 1
        or x.shape[1] != weight.shape[1] * groups
        or weight.shape[0] % groups
    ):
        raise ShapeError(
            f"an input of shape {x.shape} and a weight of shape {weight.shape} do not fit a "
            f"{rank}-D convolution in {groups} group(s)"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ShapeError(
            f"the bias has shape {bias.shape}, but there are {weight.shape[0]} output channels"
        )
    strides, dilations = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    spans = tuple(d * (k - 1) + 1 for d, k in zip(dilations, weight.shape[2:], strict=True))
    before, after = _margins(padding, spans, strides)
    if min(*strides, *dilations) < 1 or min(before) < 0:
        raise ArgumentError("stride and dilation must be at least 1, and padding at least 0")
    sizes = [
        (x.shape[2 + a] + before[a] + after[a] - spans[a]) // strides[a] + 1 for a in range(rank)
    ]
    if min(sizes) < 1:
        raise ShapeError(f"a kernel that spans {spans} does not fit in an input of shape {x.shape}")
    outputs, inputs = weight.shape[0] // groups, weight.shape[1]

    def element(n: Any, g: Any, o: Any, *t: Any) -> Any:
        def term(c: Any, *k: Any) -> Any:
            at = [strides[a] * t[a] + dilations[a] * k[a] - before[a] for a in range(rank)]
            inside = reduce(
                operator.and_,
                ((p >= 0) & (p < size) for p, size in zip(at, x.shape[2:], strict=True)),
            )
            return where(inside, x[n, g * inputs + c, *at], 0) * weight[g * outputs + o, c, *k]

        total = sum(term, weight.shape[1:])
        return total if bias is None else total + bias[g * outputs + o]

    return compute(element, (x.shape[0], groups, outputs, *sizes)).flatten(1, 2)


def _convolution(rank: int) -> Any:
    def convolution(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Any:
        """Of (batch, channels, ...) with (outputs, channels per group, ...), and no flip."""
        return _convolve(rank, input, weight, bias, stride, padding, dilation, groups)

    convolution.__name__ = convolution.__qualname__ = f"conv{rank}d"
    return op(convolution)


conv1d, conv2d, conv3d = _convolution(1), _convolution(2), _convolution(3)
