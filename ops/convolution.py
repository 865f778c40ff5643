"""Convolution and its transpose, in one to three dimensions."""

from __future__ import annotations

from ..base.errors import ArgumentError, ShapeError
from ..dsl.ir.values import Shape
from ..dsl.scalar import Scalar
from ..tracing.differentiate import vjp
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute
from ..tracing.tensor import Tensor
from .axes import Sizes, for_each_rank, per_axis
from .creation import zeros
from .linalg import require_one_dtype
from .padding import is_inside
from .pointwise import where
from .reductions import sum

_Settings = tuple[int, Sizes, Sizes, Sizes, int]  # rank, stride, padding, dilation and groups


def margins(padding: Sizes | str, spans: Shape, strides: Shape) -> tuple[Shape, Shape]:
    """Count the zeros to pad with before and after each axis, for a kernel of these spans."""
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
) -> Tensor:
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
    before, after = margins(padding, spans, strides)
    if min(*strides, *dilations) < 1 or min(before) < 0:
        raise ArgumentError("stride and dilation must be at least 1, and padding at least 0")
    sizes = [
        (x.shape[2 + a] + before[a] + after[a] - spans[a]) // strides[a] + 1 for a in range(rank)
    ]
    if any(size < 1 for size in sizes):
        raise ShapeError(f"a kernel that spans {spans} does not fit in an input of shape {x.shape}")
    outputs, inputs = weight.shape[0] // groups, weight.shape[1]

    def element(n: Scalar, g: Scalar, o: Scalar, *t: Scalar) -> Scalar:
        def term(c: Scalar, *k: Scalar) -> Scalar:
            at = [strides[a] * t[a] + dilations[a] * k[a] - before[a] for a in range(rank)]
            inside = is_inside(at, x.shape[2:])
            return where(inside, x[n, g * inputs + c, *at], 0) * weight[g * outputs + o, c, *k]

        total = sum(term, weight.shape[1:])
        total = total if bias is None else total + bias[g * outputs + o]
        return total.to(x.dtype) if x.dtype.is_integer else total

    return compute(element, (x.shape[0], groups, outputs, *sizes)).flatten(1, 2)


def _conv(
    rank: int,
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide `weight` over `input`, without flipping it, and add `bias`.

    `input` is ([batch,] channels, ...), and `weight` is (outputs, channels per group, ...).
    """
    return _convolve(rank, input, weight, bias, stride, padding, dilation, groups)


def _conv_transpose(
    rank: int,
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Apply the transpose of a convolution, which is derived as its gradient for its input."""
    if (
        input.ndim not in (rank + 1, rank + 2)
        or weight.ndim != rank + 2
        or input.shape[-rank - 1] != weight.shape[0]
    ):
        raise ShapeError(
            f"an input of shape {input.shape} does not fit a weight of shape {weight.shape}"
        )
    settings = {
        "stride": stride,
        "padding": padding,
        "output_padding": output_padding,
        "dilation": dilation,
    }
    sizes, channels = [], weight.shape[1] * groups
    for n, k, s, p, extra, d in zip(
        input.shape[-rank:],
        weight.shape[2:],
        *(per_axis(v, rank, name) for name, v in settings.items()),
        strict=True,
    ):
        if not 0 <= extra < max(s, d):
            raise ArgumentError("output_padding must be smaller than the stride or the dilation")
        sizes.append((n - 1) * s - 2 * p + d * (k - 1) + extra + 1)
    if any(size < 1 for size in sizes) or (bias is not None and bias.shape != (channels,)):
        raise ShapeError(
            f"the result would have {channels} channels of size {sizes}, "
            "which is empty or does not fit the bias"
        )

    shape = (*input.shape[: -rank - 1], channels, *sizes)
    result = _adjoint(input, weight, shape, (rank, stride, padding, dilation, groups))
    return result if bias is None else result + bias.view(-1, *[1] * rank)


def _cropped(x: Tensor, weight: Tensor, like: Tensor, settings: _Settings) -> Tensor:
    """Convolve, and drop the windows that only `output_padding` made room for."""
    rank = settings[0]
    return _convolve(rank, x, weight, None, *settings[1:])[..., *map(slice, like.shape[-rank:])]


@op
def _adjoint(input: Tensor, weight: Tensor, shape: Shape, settings: _Settings) -> Tensor:
    _, pull_back = vjp(
        lambda x: _cropped(x, weight, input, settings), zeros(shape, dtype=input.dtype)
    )
    result: Tensor = pull_back(input)[0]
    return result


@_adjoint.gradient
def _adjoint_gradient(
    dy: Tensor, y: Tensor, input: Tensor, weight: Tensor, shape: Shape, settings: _Settings
) -> tuple[Tensor, Tensor]:
    """The convolution itself. A derived one would keep the phases of the stride, and their empty taps."""
    dx, pull_back = vjp(lambda w: _cropped(dy, w, input, settings), weight)
    return dx, pull_back(input)[0]


conv1d, conv2d, conv3d = for_each_rank(_conv, "half")
conv_transpose1d, conv_transpose2d, conv_transpose3d = for_each_rank(_conv_transpose, "half")
