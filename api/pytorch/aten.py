"""ATen's operators in terms of ours, by name. PyTorch decomposes the others into these."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .. import ops
from ..base.errors import ArgumentError
from ..dsl.ir.dtypes import FLOAT64, DType
from ..ops import allocation
from ..ops.axes import axis_of
from ..ops.views import along
from ..tracing.notation import reindex
from ..tracing.tensor import Tensor
from . import aten_layers, aten_linalg, aten_random, aten_special, masks
from .table import Table

_SAME = """
    abs acos acosh addcdiv addcmul addmm addmv all any arange argmax argmin argsort asin asinh atan
    atan2 atanh baddbmm bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift
    bitwise_xor bmm broadcast_to bucketize cat ceil chunk clamp clone copysign cos
    cosh cosine_similarity cummax cummin cumprod cumsum detach diagonal diagonal_scatter diff digamma
    dist div dot empty empty_like eq erf erfc erfinv exp exp2 expand expand_as expm1 eye flip floor
    floor_divide fmax fmin fmod full full_like ge gelu glu gt hardsigmoid hardswish hardtanh hypot
    index_add index_copy index_fill index_reduce index_select isfinite isin isinf isnan le leaky_relu
    lerp lgamma linear log log10 log1p log2 log_softmax logcumsumexp logical_and logical_not logical_or
    logical_xor logsumexp lt masked_fill masked_scatter matmul max maximum median meshgrid min minimum
    mish mm movedim mul mv nanmedian narrow ne neg nonzero_static one_hot ones ones_like pad pdist
    permute pixel_shuffle pixel_unshuffle pow prelu prod put reciprocal relu relu6 remainder repeat roll
    round rsqrt scalar_tensor scaled_dot_product_attention scatter_add scatter_reduce searchsorted
    select select_scatter selu sigmoid sign signbit silu sin sinh slice_scatter softmax softplus split
    sqrt square squeeze stack t take tan tanh tile topk transpose tril tril_indices triu triu_indices
    true_divide trunc unbind unflatten unsqueeze view view_as where zeros zeros_like
"""
OPERATORS = Table({name: getattr(ops, name) for name in _SAME.split()})
for _part in (aten_layers, aten_linalg, aten_random, aten_special, masks):
    OPERATORS |= _part.OPERATORS
_implements = OPERATORS.implements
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
        "randint_like.Tensor",
        "randint_like.Tensor_generator",
        "repeat_interleave.Tensor",
    )
}
# Their decompositions hide no branch and have no kink, so a derived gradient is exact.
_DERIVED = """
    _chunk_cat _unsafe_index _unsafe_index_put addr affine_grid_generator alias_copy block_diag
    channel_shuffle col2im diag_embed diagonal_copy expand_copy im2col reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d rot90 split_with_sizes_copy
    squeeze_copy t_copy trace transpose_copy unfold_copy unsafe_split unsafe_split_with_sizes
    unsqueeze_copy
"""
DERIVED = set(_DERIVED.split())
# We compute only the values of these. Their gradients are PyTorch's formulas.
UNDERIVED = aten_linalg.UNDERIVED | aten_special.UNDERIVED


def _over(reduction: Callable[..., Any]) -> Callable[..., Any]:
    """In ATen, no axes means all of them."""
    return lambda x, dim=None, *args, **kwargs: reduction(
        x, None if dim in ([], ()) else dim, *args, **kwargs
    )


OPERATORS |= {
    name: _over(getattr(ops, name)) for name in ("sum", "mean", "amax", "amin", "var", "std")
}
OPERATORS |= {
    "add": lambda a, b, alpha=None: ops.add(a, b, alpha=alpha),
    "sub": lambda a, b, alpha=None: ops.sub(a, b, alpha=alpha),
    "rsub": lambda a, b, alpha=None: ops.rsub(a, b, alpha=alpha),
    "outer": lambda a, b: a[:, None] * b,  # unlike ours, it keeps its precision under autocast
    "var_mean": _over(ops.var_mean),
    "unfold": ops.sliding_windows,
    "_convolution": lambda *args: OPERATORS["convolution"](*args[:9]),
    "lift_fresh_copy": ops.clone,
    "_to_copy": lambda x, dtype=None: ops.to(x, dtype=dtype),
    "copy": lambda x, source, non_blocking=False: ops.zeros_like(x).assign(source),
    "zero": ops.zeros_like,
    "type_as": ops.type_as,
    "fill": lambda x, value: ops.zeros_like(x).assign(value),
    "empty_strided": lambda size, stride, dtype=None: ops.zeros(size, dtype=dtype),
    "new_empty_strided": lambda x, size, stride, dtype=None: x.new_zeros(size, dtype=dtype),
    "empty_permuted": lambda size, layout, dtype=None: ops.zeros(size, dtype=dtype),
    "einsum": lambda equation, operands, path=None: ops.einsum(equation, *operands),
    "split_with_sizes": ops.split,
    "slice": lambda x, dim=0, start=None, end=None, step=1: x[
        along(dim, x, slice(start, end, step))
    ],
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
    "cdist": lambda a, b, p=2.0, compute_mode=None: ops.cdist(a, b, p),
    "_cdist_forward": lambda a, b, p, compute_mode: ops.cdist(a, b, p),
    "hardshrink_backward": lambda dy, x, limit: ops.where(abs(x) <= limit, 0, dy),
    "softshrink_backward": lambda dy, x, limit: ops.where(abs(x) <= limit, 0, dy),
    "sym_size": lambda x, dim: x.shape[dim],
    "sym_numel": lambda x: x.numel(),
    "broadcast_tensors": lambda tensors: ops.broadcast_tensors(*tensors),
    "mT": lambda x: x.mT if x.ndim else x,
    "numpy_T": lambda x: x.permute(range(x.ndim)[::-1]),
    "log_sigmoid": ops.logsigmoid,
}
OPERATORS |= {
    name: getattr(allocation, name) for name in ("new_empty", "new_full", "new_ones", "new_zeros")
}
_OTHER_SPELLINGS = {
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    "__xor__": "bitwise_xor",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "_unsafe_view": "view",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
    "moveaxis": "movedim",
    "swapaxes": "transpose",
    "swapdims": "transpose",
    # PyTorch's layout decides whether these two copy, so that is left to `aliasing`.
    "reshape": "view",
    "reshape_as": "view_as",
}
OPERATORS |= {name: OPERATORS[usual] for name, usual in _OTHER_SPELLINGS.items()}


@_implements("alias", "conj", "contiguous", "lift_fresh", "real", "resolve_conj", "resolve_neg")
def _itself(x: Tensor) -> Tensor:
    return x


@_implements("flatten", "ravel")
def _flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    first, stop = axis_of(start_dim, x.ndim), axis_of(end_dim, x.ndim) + 1
    return ops.view(x, [*x.shape[:first], math.prod(x.shape[first:stop]), *x.shape[stop:]])


@_implements("to")
def _to(x: Tensor, *args: Any, dtype: DType | None = None, copy: bool = False) -> Tensor:
    """By position come perhaps a device, then a dtype or a tensor, `non_blocking` and `copy`."""
    if args:
        like, *flags = args if isinstance(args[0], DType | Tensor) else args[1:]
        dtype, copy = getattr(like, "dtype", like), any(flags[1:2]) or copy
    converted = ops.to(x, dtype=dtype)
    return converted.clone() if copy else converted


def _clamped(clamp: Callable[..., Tensor], x: Tensor, limit: Any) -> Tensor:
    """PyTorch passes no gradient where the result is NaN."""
    y = clamp(x, limit)
    return ops.where(y.isnan(), y.detach(), y) if y.is_floating_point() else y


OPERATORS |= {name: partial(_clamped, getattr(ops, name)) for name in ("clamp_min", "clamp_max")}


@_implements("histc")
def _histc(x: Tensor, *settings: Any) -> Tensor:
    """On a GPU, it counts integers too."""
    return ops.histc(x if x.is_floating_point() else x.to(FLOAT64), *settings).to(x.dtype)


@_implements("scatter.reduce", "scatter.value_reduce")
def _scatter_reducing(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str) -> Any:
    if not isinstance(source, Tensor):
        source = ops.full(index.shape, source, dtype=x.dtype)
    return ops.scatter_reduce(x, dim, index, source, {"add": "sum", "multiply": "prod"}[reduce])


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
