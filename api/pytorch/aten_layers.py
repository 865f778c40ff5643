"""ATen's losses, norms, embeddings, convolutions, pools, resamplings and recurrences."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .. import ops
from ..base.errors import ArgumentError
from ..dsl.ir.dtypes import INT64
from ..dsl.scalar import Scalar, as_scalar
from ..ops.axes import axis_of
from ..ops.recurrent import Weights, layers
from ..ops.resampling import antialiased
from ..tracing.notation import compute
from ..tracing.tensor import Tensor
from .table import Function, Table

OPERATORS = Table()
_implements = OPERATORS.implements
_REDUCTIONS = ("none", "mean", "sum")


@_implements("cross_entropy_loss")
def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Any:
    return ops.cross_entropy(
        x,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=_REDUCTIONS[reduction],
        label_smoothing=smoothing,
    )


@_implements("nll_loss", "nll_loss_nd")
def _nll_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
) -> Any:
    return ops.nll_loss(
        x, target, weight, ignore_index=ignore_index, reduction=_REDUCTIONS[reduction]
    )


def _paired(x: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    """ATen's regression losses broadcast, and need only one of the two to hold floats."""
    return ops.broadcast_tensors(x if x.is_floating_point() else x.to(target.dtype), target)


@_implements("mse_loss")
def _mse_loss(x: Tensor, target: Tensor, reduction: int = 1) -> Any:
    return ops.mse_loss(*_paired(x, target), reduction=_REDUCTIONS[reduction])


@_implements("l1_loss")
def _l1_loss(x: Tensor, target: Tensor, reduction: int = 1) -> Any:
    losses = abs(x - target)
    return (ops.mean, ops.sum)[reduction - 1](losses) if reduction else losses


@_implements("smooth_l1_loss")
def _smooth_l1_loss(x: Tensor, target: Tensor, reduction: int = 1, beta: float = 1.0) -> Any:
    return ops.smooth_l1_loss(*_paired(x, target), reduction=_REDUCTIONS[reduction], beta=beta)


@_implements("binary_cross_entropy_with_logits")
def _logistic_loss(
    x: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Any:
    return ops.binary_cross_entropy_with_logits(
        x, target, weight, reduction=_REDUCTIONS[reduction], pos_weight=pos_weight
    )


@_implements("ctc_loss")
def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    frames: Any,
    lengths: Any,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Any:
    return ops.ctc_loss(
        log_probs, targets, frames, lengths, blank, _REDUCTIONS[reduction], zero_infinity
    )


@_implements("multi_margin_loss")
def _multi_margin_loss(
    x: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = 1,
) -> Any:
    return ops.multi_margin_loss(x, target, p, margin, weight, reduction=_REDUCTIONS[reduction])


@_implements("multilabel_margin_loss")
def _multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int = 1) -> Any:
    return ops.multilabel_margin_loss(x, target, reduction=_REDUCTIONS[reduction])


@_implements("elu")
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return scale * ops.where(x > 0, x, ops.elu(x * input_scale, alpha))


def _statistics(x: Tensor, axes: Sequence[int], eps: float, keepdim: bool = False) -> list[Tensor]:
    """The mean and the inverse deviation, which ATen's norms give beside their results."""
    wide = x.to(x.dtype.working)
    variance = ops.var(wide, axes, keepdim=keepdim, correction=0)
    return [y.to(x.dtype) for y in (ops.mean(wide, axes, keepdim), ops.rsqrt(variance + eps))]


@_implements("native_layer_norm")
def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    statistics = _statistics(x.detach(), range(-len(shape), 0), eps, keepdim=True)
    return ops.layer_norm(x, shape, weight, bias, eps), *statistics


@_implements("native_group_norm")
def _group_norm(x: Tensor, weight: Any, bias: Any, *settings: Any) -> Any:
    batch, channels, size, groups, eps = settings
    statistics = _statistics(x.reshape(batch, groups, channels // groups * size), [2], eps)
    return ops.group_norm(x, groups, weight, bias, eps), *statistics


@_implements("batch_norm")
def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    training, momentum, eps, *_cudnn = rest
    return ops.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)


@_implements("instance_norm")
def _instance_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    from_input, momentum, eps, _cudnn = rest
    return ops.instance_norm(x, mean, variance, weight, bias, from_input, momentum, eps)


@_implements("native_batch_norm", "_native_batch_norm_legit")
def _native_batch_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    *running, training, momentum, eps = rest
    result = _batch_norm(x, weight, bias, *(running or (None, None)), training, momentum, eps)
    if training:
        return result, *_statistics(x.detach(), [0, *range(2, x.ndim)], eps)
    return result, *(ops.zeros(0, dtype=x.dtype) for _ in range(2))


@_implements("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(x: Tensor, *rest: Any) -> Any:
    return _native_batch_norm(x, *rest[:4], False, *rest[4:])


@_implements("_batch_norm_with_update")
def _updating_batch_norm(x: Tensor, *rest: Any) -> Any:
    """The last result is cuDNN's scratch space."""
    return *_native_batch_norm(x, *rest[:4], True, *rest[4:]), ops.zeros(0, dtype="uint8")


def _on_copies(norm: Function, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    """The form of a norm that returns the running statistics, and leaves the given ones alone."""
    averages = [average.clone() for average in rest[:2]]
    return *norm(x, weight, bias, *averages, *rest[2:]), *averages


OPERATORS |= {
    f"{name}_functional": partial(_on_copies, OPERATORS[name])
    for name in ("_native_batch_norm_legit", "_batch_norm_with_update")
}


@_implements("_weight_norm")
def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Any:
    """Here -1 is no axis: it asks for the norm of the whole."""
    wide = direction.to(direction.dtype.working)
    others = [k for k in range(wide.ndim) if dim == -1 or k != axis_of(dim, wide.ndim)]
    norms = ops.vector_norm(wide, 2, others, True) if others else abs(wide)
    return (wide * (length / norms)).to(direction.dtype)


@_implements("embedding")
def _embedding(
    weight: Tensor,
    ids: Tensor,
    padding: int = -1,
    scale_by_frequency: bool = False,
    sparse: bool = False,
) -> Any:
    if scale_by_frequency:
        raise ArgumentError("scale_grad_by_freq is not supported")
    return ops.embedding(ids, weight, None if padding < 0 else padding)


@_implements("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag_inside(*args: Any) -> Any:
    """Here a negative padding index means none, and not a row counted from the end."""
    return _embedding_bag(*args[:8], *(padding for padding in args[8:] if padding >= 0))


@_implements("embedding_bag")
def _embedding_bag(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int | None = None,
) -> Any:
    if scale_by_frequency:
        raise ArgumentError("scale_grad_by_freq is not supported")
    bags = ops.embedding_bag(
        ids,
        weight,
        offsets,
        mode=("sum", "mean", "max")[mode],
        per_sample_weights=weights,
        include_last_offset=has_last_offset,
        padding_idx=padding,
    )
    return bags, None, None, None


def _of_rank(name: str, rank: int) -> Callable[..., Any]:
    function: Callable[..., Any] = getattr(ops, f"{name}{rank}d")
    return function


def _each(sizes: Sequence[int]) -> Any:
    """ATen lets a list of one stand for every axis, and an empty one for the default."""
    return sizes[0] if len(sizes) == 1 else tuple(sizes) or None


@_implements("convolution")
def _convolution(x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Any:
    stride, padding, dilation, transposed, extra, groups = settings
    stride, padding, dilation, extra = map(_each, (stride, padding, dilation, extra))
    if transposed:
        return _of_rank("conv_transpose", weight.ndim - 2)(
            x, weight, bias, stride, padding, extra, groups, dilation
        )
    return _of_rank("conv", weight.ndim - 2)(x, weight, bias, stride, padding, dilation, groups)


def _windowed(function: Callable[..., Any], **fixed: Any) -> Callable[..., Any]:
    return lambda *args: function(
        *(_each(a) if isinstance(a, list | tuple) else a for a in args), **fixed
    )


def _upsampled(mode: str, x: Tensor, size: Any, *rest: Any) -> Any:
    align_corners, scales = (None, rest) if "nearest" in mode else (rest[0], rest[1:])
    factors = scales[0] if len(scales) == 1 and isinstance(scales[0], list | tuple) else scales
    if factors and None not in factors:
        return ops.interpolate(x, None, tuple(factors), mode, align_corners)
    return ops.interpolate(x, tuple(size), None, mode, align_corners)


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    OPERATORS |= {
        f"{name}{_rank}d": _windowed(_of_rank(name, _rank))
        for name in ("conv", "conv_transpose", "max_pool", "avg_pool", "adaptive_avg_pool")
    }
    OPERATORS |= {
        f"max_pool{_rank}d_with_indices": _windowed(
            _of_rank("max_pool", _rank), return_indices=True
        ),
        f"adaptive_max_pool{_rank}d": _windowed(
            _of_rank("adaptive_max_pool", _rank), return_indices=True
        ),
        f"_adaptive_avg_pool{_rank}d": _windowed(_of_rank("adaptive_avg_pool", _rank)),
        f"upsample_nearest{_rank}d": partial(_upsampled, "nearest"),
        f"upsample_{_linear}{_rank}d": partial(_upsampled, _linear),
    }


def _antialiased(is_cubic: bool, x: Tensor, size: Any, align_corners: bool, *scales: Any) -> Any:
    """The scales come as one list or one by one, and may be missing."""
    given = scales[0] if scales and isinstance(scales[0], list | tuple) else scales
    size = size or [math.floor(n * factor) for n, factor in zip(x.shape[2:], given, strict=True)]
    return antialiased(x, size, [*given, None, None][:2], is_cubic, align_corners)


OPERATORS |= {
    "_upsample_bilinear2d_aa": partial(_antialiased, False),
    "_upsample_bicubic2d_aa": partial(_antialiased, True),
}


@_implements("max_pool2d_with_indices_backward")
def _max_pool_backward(dy: Tensor, x: Tensor, *rest: Any) -> Any:
    """The positions of the maxima say all that the settings before them do."""
    planes = ops.zeros_like(x).flatten(-2)
    return ops.scatter_add(planes, -1, rest[-1].flatten(-2), dy.flatten(-2)).view(x.shape)


@_implements("fractional_max_pool2d", "fractional_max_pool3d")
def _fractional_max_pool(
    x: Tensor, kernel: Sequence[int], counts: Sequence[int], samples: Tensor
) -> Any:
    """Each plane has a sample for each axis, which shifts its windows (Graham, 2014)."""
    rank = len(kernel)
    planes, sizes = x.shape[:-rank], x.shape[-rank:]
    samples = (samples if len(planes) == 2 else samples[0]).detach()
    samples = samples.flip(-1) if rank == 2 else samples  # there the width comes first

    def place(*i: Scalar) -> Any:
        total: Any = 0
        for axis, (size, taps, count) in enumerate(zip(sizes, kernel, counts, strict=True)):
            window, shift = i[axis - 2 * rank], samples[*i[: len(planes)], axis]
            step = as_scalar((size - taps) / max(count - 1, 1)).to(shift.dtype)
            start = ((window + shift) * step).to(INT64) - (shift * step).to(INT64)
            start = ops.where(window == count - 1, size - taps, start)
            total = total * size + start + i[axis - rank]
        return total

    places = compute(place, (*planes, *counts, *kernel)).flatten(-rank)
    windows = ops.gather(x.flatten(-rank), -1, places.flatten(len(planes))).view(places.shape)
    maxima, taps = windows.max(-1)
    return maxima, ops.gather(places, -1, taps.unsqueeze(-1)).squeeze(-1)


@_implements("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    names = ("bilinear", "nearest", "bicubic")[mode], ("zeros", "border", "reflection")[padding]
    return ops.grid_sample(x, grid, *names, align_corners)


def _recurrent(kind: str, x: Tensor, state: Any, params: Sequence[Tensor], *settings: Any) -> Any:
    has_biases, count, dropout, training, bidirectional, batch_first = settings
    per_layer, directions = 4 if has_biases else 2, 1 + bidirectional
    if len(params) != per_layer * count * directions:
        raise ArgumentError("an LSTM with proj_size is not supported")
    weights = [
        Weights(*params[k : k + per_layer], *[None] * (4 - per_layer))
        for k in range(0, len(params), per_layer)
    ]
    first = tuple(state) if kind == "lstm" else (state,)
    x, last = layers(
        kind,
        x.transpose(0, 1) if batch_first else x,
        first,
        weights,
        directions,
        dropout * training,
    )
    return x.transpose(0, 1) if batch_first else x, *last


OPERATORS |= {
    name: partial(_recurrent, name.removeprefix("rnn_"))
    for name in ("rnn_tanh", "rnn_relu", "gru", "lstm")
}
