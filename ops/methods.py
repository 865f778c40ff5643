"""`Tensor`'s methods, each of which is the operator of the same name.

Operators are written with tensors, so `Tensor` cannot import them. Type checkers are told that it
inherits from `Methods`, and at run time this module gives it the same attributes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ..dsl.ir.dtypes import DType
from ..tracing.autograd.methods import Differentiable
from ..tracing.tensor import Tensor
from . import (
    activations,
    allocation,
    arithmetic,
    assembling,
    creation,
    cumulative,
    differences,
    distances,
    elementary,
    indexing,
    linalg,
    padding,
    pointwise,
    products,
    reductions,
    sampling,
    searching,
    selection,
    shapes,
    solving,
    sorting,
    special,
    statistics,
    updates,
    views,
)

Operator = TypeVar("Operator", bound=Callable[..., Any])
Target = TypeVar("Target", bound=Tensor)


def _and_in_place(operator: Operator) -> tuple[Operator, Operator]:
    """Pair an operator with the form that stores its result in the first argument, such as `add_`."""

    @functools.wraps(operator, updated=())
    def in_place(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return pointwise.store(self, operator(self, *args, **kwargs))

    in_place.__name__ = in_place.__qualname__ = f"{in_place.__name__}_"
    in_place.__doc__ = f"In place: {operator.__doc__}"
    return operator, cast(Operator, in_place)


def _reflected(operator: Callable[..., Any]) -> Callable[[Tensor, Any], Tensor]:
    """Make the form that Python calls when the tensor is on the right, as in `2 - x`."""
    return lambda self, other: operator(other, self)


def _binary(
    operator: Operator,
) -> tuple[Operator, Callable[[Tensor, Any], Tensor], Callable[[Target, Any], Target]]:
    """Make the three forms of one of Python's operators, as in `x - y`, `2 - x` and `x -= y`."""
    return operator, _reflected(operator), _and_in_place(operator)[1]


def _conversion(dtype: DType) -> Callable[[Tensor], Tensor]:
    def convert(self: Tensor) -> Tensor:
        return pointwise.to(self, dtype)

    convert.__doc__ = f"Convert the tensor to {dtype}."
    return convert


class Methods(Differentiable):
    """The methods and operators that `Tensor` gets from `ops`."""

    __add__, __radd__, __iadd__ = _binary(pointwise.add)
    __sub__, __rsub__, __isub__ = _binary(pointwise.sub)
    __mul__, __rmul__, __imul__ = _binary(pointwise.mul)
    __truediv__, __rtruediv__, __itruediv__ = _binary(pointwise.div)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary(pointwise.floor_divide)
    __mod__, __rmod__, __imod__ = _binary(pointwise.remainder)
    __pow__, __rpow__, __ipow__ = _binary(pointwise.pow)
    __and__, __rand__, __iand__ = _binary(pointwise.bitwise_and)
    __or__, __ror__, __ior__ = _binary(pointwise.bitwise_or)
    __xor__, __rxor__, __ixor__ = _binary(pointwise.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _binary(pointwise.bitwise_left_shift)
    __rshift__, __rrshift__, __irshift__ = _binary(pointwise.bitwise_right_shift)
    __matmul__, __rmatmul__ = linalg.matmul, _reflected(linalg.matmul)
    __neg__, __abs__, __invert__ = pointwise.neg, pointwise.abs, pointwise.bitwise_not
    __lt__, __le__, __gt__, __ge__ = pointwise.lt, pointwise.le, pointwise.gt, pointwise.ge
    __setitem__, _index = indexing.index_assign, indexing.index

    add, add_ = _and_in_place(pointwise.add)
    sub, sub_ = _and_in_place(pointwise.sub)
    mul, mul_ = _and_in_place(pointwise.mul)
    div, div_ = _and_in_place(pointwise.div)
    floor_divide, floor_divide_ = _and_in_place(pointwise.floor_divide)
    remainder, remainder_ = _and_in_place(pointwise.remainder)
    pow, pow_ = _and_in_place(pointwise.pow)
    neg, neg_ = _and_in_place(pointwise.neg)
    abs, abs_ = _and_in_place(pointwise.abs)
    exp, exp_ = _and_in_place(pointwise.exp)
    expm1, expm1_ = _and_in_place(pointwise.expm1)
    log, log_ = _and_in_place(pointwise.log)
    log1p, log1p_ = _and_in_place(pointwise.log1p)
    sqrt, sqrt_ = _and_in_place(pointwise.sqrt)
    rsqrt, rsqrt_ = _and_in_place(pointwise.rsqrt)
    square, square_ = _and_in_place(pointwise.square)
    reciprocal, reciprocal_ = _and_in_place(pointwise.reciprocal)
    tanh, tanh_ = _and_in_place(pointwise.tanh)
    sigmoid, sigmoid_ = _and_in_place(pointwise.sigmoid)
    erf, erf_ = _and_in_place(pointwise.erf)
    sin, sin_ = _and_in_place(pointwise.sin)
    cos, cos_ = _and_in_place(pointwise.cos)
    floor, floor_ = _and_in_place(pointwise.floor)
    ceil, ceil_ = _and_in_place(pointwise.ceil)
    round, round_ = _and_in_place(pointwise.round)
    trunc, trunc_ = _and_in_place(pointwise.trunc)
    sign, sign_ = _and_in_place(pointwise.sign)
    relu, relu_ = _and_in_place(activations.relu)
    clamp, clamp_ = _and_in_place(pointwise.clamp)
    lerp, lerp_ = _and_in_place(pointwise.lerp)
    masked_fill, masked_fill_ = _and_in_place(pointwise.masked_fill)
    tril, tril_ = _and_in_place(creation.tril)
    triu, triu_ = _and_in_place(creation.triu)
    scatter, scatter_ = _and_in_place(selection.scatter)
    scatter_add, scatter_add_ = _and_in_place(selection.scatter_add)
    lt, lt_ = _and_in_place(pointwise.lt)
    le, le_ = _and_in_place(pointwise.le)
    gt, gt_ = _and_in_place(pointwise.gt)
    ge, ge_ = _and_in_place(pointwise.ge)
    eq, eq_ = _and_in_place(pointwise.eq)
    ne, ne_ = _and_in_place(pointwise.ne)
    maximum, minimum = pointwise.maximum, pointwise.minimum
    isnan, isinf, isfinite = pointwise.isnan, pointwise.isinf, pointwise.isfinite
    logical_and, logical_and_ = _and_in_place(pointwise.logical_and)
    logical_or, logical_or_ = _and_in_place(pointwise.logical_or)
    logical_not, logical_not_ = _and_in_place(pointwise.logical_not)
    detach, clone, contiguous = pointwise.detach, pointwise.clone, pointwise.contiguous
    copy_, fill_, zero_ = creation.copy_, creation.fill_, creation.zero_
    normal_, uniform_ = creation.normal_, creation.uniform_

    sum, mean = reductions.sum, reductions.mean
    prod, logsumexp = reductions.prod, reductions.logsumexp
    max, min, amax, amin = reductions.max, reductions.min, reductions.amax, reductions.amin
    argmax, argmin, all, any = reductions.argmax, reductions.argmin, reductions.all, reductions.any
    var, std, norm = reductions.var, reductions.std, reductions.norm
    softmax, log_softmax = reductions.softmax, reductions.log_softmax
    cumsum, cumsum_ = _and_in_place(cumulative.cumsum)
    cumprod, cumprod_ = _and_in_place(cumulative.cumprod)
    sort, argsort, topk = sorting.sort, sorting.argsort, sorting.topk
    matmul, mm, bmm, dot = linalg.matmul, linalg.mm, linalg.bmm, linalg.dot
    addmm, addmm_ = _and_in_place(linalg.addmm)
    gather, index_select = selection.gather, selection.index_select
    roll, flip = padding.roll, shapes.flip
    repeat, tile, repeat_interleave = padding.repeat, padding.tile, padding.repeat_interleave

    size, view, reshape = shapes.size, shapes.view, shapes.reshape
    flatten, unflatten = shapes.flatten, shapes.unflatten
    transpose, permute, t = shapes.transpose, shapes.permute, shapes.t
    squeeze, unsqueeze, expand = shapes.squeeze, shapes.unsqueeze, shapes.expand
    narrow, split, chunk, unbind = shapes.narrow, shapes.split, shapes.chunk, shapes.unbind
    view_as, expand_as = shapes.view_as, shapes.expand_as

    atan2, atan2_ = _and_in_place(pointwise.atan2)
    logical_xor, logical_xor_ = _and_in_place(pointwise.logical_xor)
    bitwise_and, bitwise_and_ = _and_in_place(pointwise.bitwise_and)
    bitwise_or, bitwise_or_ = _and_in_place(pointwise.bitwise_or)
    bitwise_xor, bitwise_xor_ = _and_in_place(pointwise.bitwise_xor)
    bitwise_not, bitwise_not_ = _and_in_place(pointwise.bitwise_not)
    bitwise_left_shift, bitwise_left_shift_ = _and_in_place(pointwise.bitwise_left_shift)
    bitwise_right_shift, bitwise_right_shift_ = _and_in_place(pointwise.bitwise_right_shift)
    logaddexp = pointwise.logaddexp

    baddbmm, baddbmm_ = _and_in_place(linalg.baddbmm)
    outer = linalg.outer
    hardshrink = activations.hardshrink
    new_full, new_zeros, new_ones = allocation.new_full, allocation.new_zeros, allocation.new_ones
    new_empty, new_tensor = allocation.new_empty, allocation.new_tensor
    clamp_min, clamp_min_ = _and_in_place(arithmetic.clamp_min)
    clamp_max, clamp_max_ = _and_in_place(arithmetic.clamp_max)
    addcmul, addcmul_ = _and_in_place(arithmetic.addcmul)
    addcdiv, addcdiv_ = _and_in_place(arithmetic.addcdiv)
    true_divide, true_divide_ = _and_in_place(arithmetic.true_divide)
    float_power, float_power_ = _and_in_place(arithmetic.float_power)
    fmod, fmod_ = _and_in_place(arithmetic.fmod)
    frac, frac_ = _and_in_place(arithmetic.frac)
    copysign, copysign_ = _and_in_place(arithmetic.copysign)
    heaviside, heaviside_ = _and_in_place(arithmetic.heaviside)
    nan_to_num, nan_to_num_ = _and_in_place(arithmetic.nan_to_num)
    fmax, fmin, signbit = arithmetic.fmax, arithmetic.fmin, arithmetic.signbit
    isposinf, isneginf, isclose = arithmetic.isposinf, arithmetic.isneginf, arithmetic.isclose
    allclose, equal = arithmetic.allclose, arithmetic.equal

    diag_embed, diag, diagflat = assembling.diag_embed, assembling.diag, assembling.diagflat
    fill_diagonal_, fliplr = assembling.fill_diagonal_, assembling.fliplr
    flipud, rot90 = assembling.flipud, assembling.rot90

    logcumsumexp, cummax, cummin = cumulative.logcumsumexp, cumulative.cummax, cumulative.cummin
    diff = differences.diff
    renorm, renorm_ = _and_in_place(distances.renorm)
    dist = distances.dist
    tan, tan_ = _and_in_place(elementary.tan)
    asin, asin_ = _and_in_place(elementary.asin)
    acos, acos_ = _and_in_place(elementary.acos)
    atan, atan_ = _and_in_place(elementary.atan)
    sinh, sinh_ = _and_in_place(elementary.sinh)
    cosh, cosh_ = _and_in_place(elementary.cosh)
    asinh, asinh_ = _and_in_place(elementary.asinh)
    acosh, acosh_ = _and_in_place(elementary.acosh)
    atanh, atanh_ = _and_in_place(elementary.atanh)
    exp2, exp2_ = _and_in_place(elementary.exp2)
    log2, log2_ = _and_in_place(elementary.log2)
    log10, log10_ = _and_in_place(elementary.log10)
    hypot, hypot_ = _and_in_place(elementary.hypot)
    sinc, sinc_ = _and_in_place(elementary.sinc)
    deg2rad, deg2rad_ = _and_in_place(elementary.deg2rad)
    rad2deg, rad2deg_ = _and_in_place(elementary.rad2deg)
    logit, logit_ = _and_in_place(elementary.logit)
    xlogy, xlogy_ = _and_in_place(elementary.xlogy)
    logaddexp2 = elementary.logaddexp2

    addmv, addmv_ = _and_in_place(products.addmv)
    addr, addr_ = _and_in_place(products.addr)
    addbmm, addbmm_ = _and_in_place(products.addbmm)
    mv, vdot, inner, kron = products.mv, products.vdot, products.inner, products.kron
    cross, trace = products.cross, products.trace

    bernoulli, multinomial = sampling.bernoulli, sampling.multinomial
    exponential_, geometric_ = sampling.exponential_, sampling.geometric_
    cauchy_, log_normal_, bernoulli_ = sampling.cauchy_, sampling.log_normal_, sampling.bernoulli_

    take, take_along_dim = searching.take, searching.take_along_dim
    count_nonzero, nonzero_static = searching.count_nonzero, searching.nonzero_static
    nonzero, argwhere = searching.nonzero, searching.argwhere
    masked_select, bincount, histc = searching.masked_select, searching.bincount, searching.histc
    unique, unique_consecutive = searching.unique, searching.unique_consecutive

    cholesky, slogdet, logdet = solving.cholesky, solving.slogdet, solving.logdet
    matrix_power = solving.matrix_power
    erfc, erfc_ = _and_in_place(special.erfc)
    erfinv, erfinv_ = _and_in_place(special.erfinv)
    lgamma, lgamma_ = _and_in_place(special.lgamma)
    mvlgamma, mvlgamma_ = _and_in_place(special.mvlgamma)
    digamma, digamma_ = _and_in_place(special.digamma)

    aminmax, nansum, nanmean = statistics.aminmax, statistics.nansum, statistics.nanmean
    sum_to_size, msort, median = statistics.sum_to_size, statistics.msort, statistics.median
    nanmedian, quantile = statistics.nanmedian, statistics.quantile
    nanquantile, cov, corrcoef = statistics.nanquantile, statistics.cov, statistics.corrcoef

    masked_scatter, masked_scatter_ = _and_in_place(updates.masked_scatter)
    index_add, index_add_ = _and_in_place(updates.index_add)
    index_copy, index_copy_ = _and_in_place(updates.index_copy)
    index_fill, index_fill_ = _and_in_place(updates.index_fill)
    index_put, index_put_ = _and_in_place(updates.index_put)
    put, put_ = _and_in_place(updates.put)
    scatter_reduce, scatter_reduce_ = _and_in_place(updates.scatter_reduce)
    index_reduce, index_reduce_ = _and_in_place(updates.index_reduce)
    select_scatter, slice_scatter = updates.select_scatter, updates.slice_scatter
    diagonal_scatter = updates.diagonal_scatter

    broadcast_to, select, diagonal = views.broadcast_to, views.select, views.diagonal
    movedim, ravel, reshape_as = views.movedim, views.ravel, views.reshape_as
    split_with_sizes, tensor_split = views.split_with_sizes, views.tensor_split
    hsplit, vsplit, dsplit = views.hsplit, views.vsplit, views.dsplit

    inverse = solving.inv
    unfold, swapaxes, moveaxis = views.sliding_windows, transpose, movedim
    clip, clip_ = clamp, clamp_
    absolute, absolute_ = abs, abs_
    negative, negative_ = neg, neg_
    multiply, multiply_ = mul, mul_
    divide, divide_ = div, div_
    subtract, subtract_ = sub, sub_
    arcsin, arcsin_ = asin, asin_
    arccos, arccos_ = acos, acos_
    arctan, arctan_ = atan, atan_
    arctan2, arctan2_ = atan2, atan2_
    arcsinh, arcsinh_ = asinh, asinh_
    arccosh, arccosh_ = acosh, acosh_
    arctanh, arctanh_ = atanh, atanh_
    sgn, sgn_ = sign, sign_

    to, type_as = pointwise.to, pointwise.type_as
    half, bfloat16 = _conversion(DType.float16), _conversion(DType.bfloat16)
    float, double = _conversion(DType.float32), _conversion(DType.float64)
    bool, int, long = _conversion(DType.bool), _conversion(DType.int32), _conversion(DType.int64)
    byte, char, short = _conversion(DType.uint8), _conversion(DType.int8), _conversion(DType.int16)

    def type(self, dtype: object) -> Tensor:
        """Convert the tensor to a dtype."""
        return pointwise.to(self, dtype=dtype)

    # If these two were assigned, editors would keep the type that `object` gives them.
    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return pointwise.eq(self, other)

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return pointwise.ne(self, other)

    @property
    def T(self) -> Tensor:
        """The view with the axes in reverse order."""
        return shapes.reversed_axes(self)

    @property
    def mT(self) -> Tensor:
        """The view with the last two axes swapped."""
        return shapes.matrix_transpose(self)

    H, mH = T, mT  # every tensor is real, and so its own conjugate


for _name, _method in (vars(Differentiable) | vars(Methods)).items():
    if callable(_method) or isinstance(_method, property):
        setattr(Tensor, _name, _method)
