"""ATen's operators in terms of ours, by name. PyTorch decomposes the others into these."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .. import ops
from ..base.errors import ArgumentError
from ..ops.recurrent import Weights, layers
from ..ops.views import along
from ..tracing.notation import reindex
from ..tracing.tensor import Tensor

_Function = Callable[..., Any]
_REDUCTIONS = ("none", "mean", "sum")

_SAME = """
    abs acos acosh addmm addmv all any arange argmax argmin asin asinh atan atan2 atanh baddbmm bernoulli
    bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor bmm bucketize cat
    ceil clamp clone copysign cos cosh cosine_similarity cummax cummin cumprod cumsum detach diagonal
    diagonal_scatter digamma div dot empty eq erf erfc erfinv exp exp2 expand expm1 flip floor floor_divide
    fmax fmin fmod full full_like ge gelu glu gt hardsigmoid hardswish hardtanh histc hypot index_fill
    index_put index_reduce index_select isin isinf isnan le leaky_relu lerp lgamma linear log log10 log1p
    log2 log_softmax logcumsumexp logical_and logical_not logical_or logical_xor logsumexp lt masked_fill
    masked_scatter matmul max maximum median min minimum mish mm mul multinomial nanmedian ne neg
    nonzero_static pad pdist permute pixel_shuffle pixel_unshuffle pow prelu prod put rand rand_like randn
    randn_like randperm reciprocal relu remainder repeat roll round rsqrt scalar_tensor
    scaled_dot_product_attention scatter_add scatter_reduce searchsorted select select_scatter sigmoid sign
    signbit silu sin sinh slice_scatter softmax softplus split sqrt squeeze stack t take tan tanh topk
    transpose tril tril_indices triu triu_indices trunc unbind unsqueeze view where
"""
OPERATORS: dict[str, Callable[..., Any]] = {name: getattr(ops, name) for name in _SAME.split()}
# These share a name with one that we have, but not its meaning.
OTHER_OVERLOADS = {
    f"aten.{name}"
    for name in (
        "view.dtype",
        "view_copy.dtype",
        "where.default",
        "scatter.reduce",
        "scatter.value_reduce",
        "lstm.data",
        "gru.data",
        "rnn_tanh.data",
        "rnn_relu.data",
        "var_mean.default",
        "var_mean.dim",
        *(f"{name}.dtype" for name in ("mm", "bmm", "addmm", "baddbmm")),
        *(f"{name}.generator" for name in ("rand", "randn", "rand_like", "randn_like")),
    )
}
# Their decompositions hide no branch and have no kink, so a derived gradient is exact.
_DERIVED = """
    _chunk_cat _unsafe_index _unsafe_index_put _unsafe_view addcmul addr affine_grid_generator
    alias_copy block_diag channel_shuffle col2im diag_embed diagonal_copy empty_like expand_copy im2col
    index_add mv new_empty new_full new_ones new_zeros ones_like
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d rot90 rsub split_with_sizes_copy squeeze_copy t_copy trace transpose_copy
    unfold_copy unsafe_split unsafe_split_with_sizes unsqueeze_copy zeros_like
"""
DERIVED = set(_DERIVED.split())


def _implements(*names: str) -> Callable[[_Function], _Function]:
    def register(f: _Function) -> _Function:
        OPERATORS.update(dict.fromkeys(names, f))
        return f

    return register


def _over(reduction: Callable[..., Any]) -> Callable[..., Any]:
    """In ATen, no axes means all of them."""
    return lambda x, dim=None, *args, **kwargs: reduction(
        x, None if dim in ([], ()) else dim, *args, **kwargs
    )


def _keys(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


OPERATORS |= {
    name: _over(getattr(ops, name)) for name in ("sum", "mean", "amax", "amin", "var", "std")
}
OPERATORS |= {
    "add": lambda a, b, alpha=None: ops.add(a, b, alpha=alpha),
    "sub": lambda a, b, alpha=None: ops.sub(a, b, alpha=alpha),
    "var_mean": _over(ops.var_mean),
    "unfold": ops.sliding_windows,
    "_convolution": lambda *args: OPERATORS["convolution"](*args[:9]),
    "alias": lambda x: x,
    "lift_fresh_copy": ops.clone,
    "_to_copy": lambda x, dtype=None: ops.to(x, dtype=dtype),
    "copy": lambda x, source, non_blocking=False: ops.zeros_like(x).assign(source),
    "fill": lambda x, value: ops.zeros_like(x).assign(value),
    "empty_strided": lambda size, stride, dtype=None: ops.zeros(size, dtype=dtype),
    "empty_permuted": lambda size, layout, dtype=None: ops.zeros(size, dtype=dtype),
    "einsum": lambda equation, operands, path=None: ops.einsum(equation, *operands),
    "split_with_sizes": ops.split,
    "slice": lambda x, dim=0, start=None, end=None, step=1: x[
        along(dim, x, slice(start, end, step))
    ],
    "index": lambda x, indices: x[_keys(indices)],
    "gather": lambda x, dim, index, sparse_grad=False: ops.gather(x, dim, index),
    "scatter": ops.scatter,
    "sort": ops.sort,
    "constant_pad_nd": lambda x, pad, value=0: ops.pad(x, pad, "constant", value),
    "_softmax": lambda x, dim, half_to_float: ops.softmax(x.float() if half_to_float else x, dim),
    "_log_softmax": lambda x, dim, half_to_float: ops.log_softmax(
        x.float() if half_to_float else x, dim
    ),
    "linalg_vector_norm": ops.vector_norm,
    "layer_norm": lambda x, shape, weight=None, bias=None, eps=1e-5, cudnn=True: ops.layer_norm(
        x, shape, weight, bias, eps
    ),
    "group_norm": lambda x, groups, weight=None, bias=None, eps=1e-5, cudnn=True: ops.group_norm(
        x, groups, weight, bias, eps
    ),
    "rms_norm": ops.rms_norm,
    "view_copy": ops.view,
    "permute_copy": ops.permute,
    "narrow_copy": ops.narrow,
    "unbind_copy": ops.unbind,
    "_efficientzerotensor": ops.zeros,
    "linalg_solve_triangular": ops.solve_triangular,
    "linalg_cholesky": lambda x, upper=False: ops.cholesky(x, upper),
    "cdist": lambda a, b, p=2.0, compute_mode=None: ops.cdist(a, b, p),
    "_cdist_forward": lambda a, b, p, compute_mode: ops.cdist(a, b, p),
    "hardshrink_backward": lambda dy, x, limit: ops.where(abs(x) <= limit, 0, dy),
    "softshrink_backward": lambda dy, x, limit: ops.where(abs(x) <= limit, 0, dy),
    "sym_size": lambda x, dim: x.shape[dim],
    "sym_numel": lambda x: x.numel(),
}


@_implements("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
def _nothing(*_: Any, **__: Any) -> None:
    """Notes for PyTorch's own compiler."""


@_implements("_assert_scalar")
def _assert(holds: bool, message: str) -> None:
    if not holds:
        raise ArgumentError(f"these inputs do not fit the exported program: {message}")


@_implements("as_strided", "as_strided_copy")
def _as_strided(
    x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Tensor:
    return reindex(
        x.flatten(),
        lambda *i: sum(map(math.prod, zip(i, stride, strict=True))) + (offset or 0),
        size,
    )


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


@_implements("_native_batch_norm_legit", "_native_batch_norm_legit_functional")
def _batch_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    *running, training, momentum, eps = rest
    averages = [average.clone() for average in running]
    mean, variance = averages or (None, None)
    result = ops.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)
    if training:
        return result, *_statistics(x.detach(), [0, *range(2, x.ndim)], eps), *averages
    return result, *(ops.zeros(0, dtype=x.dtype) for _ in range(2)), *averages


@_implements("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(x: Tensor, *rest: Any) -> Any:
    return _batch_norm(x, *rest[:4], False, *rest[4:])[:3]


@_implements("native_dropout")
def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    factors = ops.dropout(ops.ones_like(x, dtype=x.dtype.working), p, train is not False)
    return (x * factors).to(x.dtype), factors != 0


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


@_implements("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    names = ("bilinear", "nearest", "bicubic")[mode], ("zeros", "border", "reflection")[padding]
    return ops.grid_sample(x, grid, *names, align_corners)


def _recurrent(kind: str, x: Tensor, state: Any, params: Sequence[Tensor], *settings: Any) -> Any:
    has_biases, count, dropout, training, bidirectional, batch_first = settings
    each, directions = 4 if has_biases else 2, 1 + bidirectional
    if len(params) != each * count * directions:
        raise ArgumentError("an LSTM with proj_size is not supported")
    weights = [
        Weights(*params[k : k + each], *[None] * (4 - each)) for k in range(0, len(params), each)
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
