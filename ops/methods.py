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
    creation,
    cumulative,
    indexing,
    linalg,
    padding,
    pointwise,
    reductions,
    selection,
    shapes,
    sorting,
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
    lt, le, gt, ge = pointwise.lt, pointwise.le, pointwise.gt, pointwise.ge
    eq, ne = pointwise.eq, pointwise.ne
    maximum, minimum = pointwise.maximum, pointwise.minimum
    isnan, isinf, isfinite = pointwise.isnan, pointwise.isinf, pointwise.isfinite
    logical_and, logical_or = pointwise.logical_and, pointwise.logical_or
    logical_not = pointwise.logical_not
    detach, clone, contiguous = pointwise.detach, pointwise.clone, pointwise.contiguous
    copy_, fill_, zero_ = creation.copy_, creation.fill_, creation.zero_
    normal_, uniform_ = creation.normal_, creation.uniform_

    sum, mean = reductions.sum, reductions.mean
    prod, logsumexp = reductions.prod, reductions.logsumexp
    max, min, amax, amin = reductions.max, reductions.min, reductions.amax, reductions.amin
    argmax, argmin, all, any = reductions.argmax, reductions.argmin, reductions.all, reductions.any
    var, std, norm = reductions.var, reductions.std, reductions.norm
    softmax, log_softmax = reductions.softmax, reductions.log_softmax
    cumsum, cumprod = cumulative.cumsum, cumulative.cumprod
    sort, argsort, topk = sorting.sort, sorting.argsort, sorting.topk
    matmul, mm, bmm, dot, addmm = linalg.matmul, linalg.mm, linalg.bmm, linalg.dot, linalg.addmm
    gather, index_select = selection.gather, selection.index_select
    roll, flip = padding.roll, shapes.flip
    repeat, tile, repeat_interleave = padding.repeat, padding.tile, padding.repeat_interleave

    size, view, reshape = shapes.size, shapes.view, shapes.reshape
    flatten, unflatten = shapes.flatten, shapes.unflatten
    transpose, permute, t = shapes.transpose, shapes.permute, shapes.t
    squeeze, unsqueeze, expand = shapes.squeeze, shapes.unsqueeze, shapes.expand
    narrow, split, chunk, unbind = shapes.narrow, shapes.split, shapes.chunk, shapes.unbind
    view_as, expand_as = shapes.view_as, shapes.expand_as

    to, type_as = pointwise.to, pointwise.type_as
    half, bfloat16 = _conversion(DType.float16), _conversion(DType.bfloat16)
    float, double = _conversion(DType.float32), _conversion(DType.float64)
    bool, int, long = _conversion(DType.bool), _conversion(DType.int32), _conversion(DType.int64)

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


for _name, _method in (vars(Differentiable) | vars(Methods)).items():
    if callable(_method) or isinstance(_method, property):
        setattr(Tensor, _name, _method)
