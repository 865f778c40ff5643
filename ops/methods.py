"""`Tensor`'s methods, each of which is the operator of the same name.

Operators are written with tensors, so `Tensor` cannot import them. Type checkers are told that it
inherits from `Methods`, and at run time this module gives it the same attributes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .. import ops
from ..dsl.ir.dtypes import DType
from ..tracing.tensor import Tensor

Operator = TypeVar("Operator", bound=Callable[..., Any])
Target = TypeVar("Target", bound=Tensor)


def _and_in_place(operator: Operator) -> tuple[Operator, Operator]:
    """Pair an operator with the form that stores its result in the first argument, such as `add_`."""

    @functools.wraps(operator, updated=())
    def in_place(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return ops.store(self, operator(self, *args, **kwargs))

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
        return ops.to(self, dtype)

    convert.__doc__ = f"Convert the tensor to {dtype}."
    return convert


class Methods:
    """The methods and operators that `Tensor` gets from `ops`."""

    __add__, __radd__, __iadd__ = _binary(ops.add)
    __sub__, __rsub__, __isub__ = _binary(ops.sub)
    __mul__, __rmul__, __imul__ = _binary(ops.mul)
    __truediv__, __rtruediv__, __itruediv__ = _binary(ops.div)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary(ops.floor_divide)
    __mod__, __rmod__, __imod__ = _binary(ops.remainder)
    __pow__, __rpow__, __ipow__ = _binary(ops.pow)
    __and__, __rand__, __iand__ = _binary(ops.bitwise_and)
    __or__, __ror__, __ior__ = _binary(ops.bitwise_or)
    __xor__, __rxor__, __ixor__ = _binary(ops.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _binary(ops.bitwise_left_shift)
    __rshift__, __rrshift__, __irshift__ = _binary(ops.bitwise_right_shift)
    __matmul__, __rmatmul__ = ops.matmul, _reflected(ops.matmul)
    __neg__, __abs__, __invert__ = ops.neg, ops.abs, ops.bitwise_not
    __lt__, __le__, __gt__, __ge__ = ops.lt, ops.le, ops.gt, ops.ge
    __setitem__, _index = ops.index_assign, ops.index

    add, add_ = _and_in_place(ops.add)
    sub, sub_ = _and_in_place(ops.sub)
    mul, mul_ = _and_in_place(ops.mul)
    div, div_ = _and_in_place(ops.div)
    floor_divide, floor_divide_ = _and_in_place(ops.floor_divide)
    remainder, remainder_ = _and_in_place(ops.remainder)
    pow, pow_ = _and_in_place(ops.pow)
    neg, neg_ = _and_in_place(ops.neg)
    abs, abs_ = _and_in_place(ops.abs)
    exp, exp_ = _and_in_place(ops.exp)
    expm1, expm1_ = _and_in_place(ops.expm1)
    log, log_ = _and_in_place(ops.log)
    log1p, log1p_ = _and_in_place(ops.log1p)
    sqrt, sqrt_ = _and_in_place(ops.sqrt)
    rsqrt, rsqrt_ = _and_in_place(ops.rsqrt)
    square, square_ = _and_in_place(ops.square)
    reciprocal, reciprocal_ = _and_in_place(ops.reciprocal)
    tanh, tanh_ = _and_in_place(ops.tanh)
    sigmoid, sigmoid_ = _and_in_place(ops.sigmoid)
    erf, erf_ = _and_in_place(ops.erf)
    sin, sin_ = _and_in_place(ops.sin)
    cos, cos_ = _and_in_place(ops.cos)
    floor, floor_ = _and_in_place(ops.floor)
    ceil, ceil_ = _and_in_place(ops.ceil)
    round, round_ = _and_in_place(ops.round)
    trunc, trunc_ = _and_in_place(ops.trunc)
    sign, sign_ = _and_in_place(ops.sign)
    relu, relu_ = _and_in_place(ops.relu)
    clamp, clamp_ = _and_in_place(ops.clamp)
    lerp, lerp_ = _and_in_place(ops.lerp)
    masked_fill, masked_fill_ = _and_in_place(ops.masked_fill)
    tril, tril_ = _and_in_place(ops.tril)
    triu, triu_ = _and_in_place(ops.triu)
    scatter, scatter_ = _and_in_place(ops.scatter)
    scatter_add, scatter_add_ = _and_in_place(ops.scatter_add)
    lt, le, gt, ge, eq, ne = ops.lt, ops.le, ops.gt, ops.ge, ops.eq, ops.ne
    maximum, minimum = ops.maximum, ops.minimum
    isnan, isinf, isfinite = ops.isnan, ops.isinf, ops.isfinite
    logical_and, logical_or, logical_not = ops.logical_and, ops.logical_or, ops.logical_not
    detach, clone, contiguous = ops.detach, ops.clone, ops.contiguous
    copy_, fill_, zero_ = ops.copy_, ops.fill_, ops.zero_
    normal_, uniform_ = ops.normal_, ops.uniform_

    sum, mean, prod, logsumexp = ops.sum, ops.mean, ops.prod, ops.logsumexp
    max, min, amax, amin = ops.max, ops.min, ops.amax, ops.amin
    argmax, argmin, all, any = ops.argmax, ops.argmin, ops.all, ops.any
    var, std, norm = ops.var, ops.std, ops.norm
    softmax, log_softmax = ops.softmax, ops.log_softmax
    cumsum, cumprod = ops.cumsum, ops.cumprod
    sort, argsort, topk = ops.sort, ops.argsort, ops.topk
    matmul, mm, bmm, dot, addmm = ops.matmul, ops.mm, ops.bmm, ops.dot, ops.addmm
    gather, index_select = ops.gather, ops.index_select
    roll, flip = ops.roll, ops.flip
    repeat, tile, repeat_interleave = ops.repeat, ops.tile, ops.repeat_interleave

    size, view, reshape = ops.size, ops.view, ops.reshape
    flatten, unflatten = ops.flatten, ops.unflatten
    transpose, permute, t = ops.transpose, ops.permute, ops.t
    squeeze, unsqueeze, expand = ops.squeeze, ops.unsqueeze, ops.expand
    narrow, split, chunk, unbind = ops.narrow, ops.split, ops.chunk, ops.unbind
    view_as, expand_as = ops.view_as, ops.expand_as

    to, type_as = ops.to, ops.type_as
    half, bfloat16 = _conversion(DType.float16), _conversion(DType.bfloat16)
    float, double = _conversion(DType.float32), _conversion(DType.float64)
    bool, int, long = _conversion(DType.bool), _conversion(DType.int32), _conversion(DType.int64)

    # If these two were assigned, editors would keep the type that `object` gives them.
    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return ops.eq(self, other)

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return ops.ne(self, other)

    @property
    def data(self) -> Tensor:
        """The view through which no gradient passes, as from `detach()`."""
        return ops.detach(self)

    @property
    def T(self) -> Tensor:
        """The view with the axes in reverse order."""
        return ops.reversed_axes(self)

    @property
    def mT(self) -> Tensor:
        """The view with the last two axes swapped."""
        return ops.matrix_transpose(self)


for _name, _method in vars(Methods).items():
    if callable(_method) or isinstance(_method, property):
        setattr(Tensor, _name, _method)
