"""`Tensor`'s methods. Each is the function of the same name in `ops`, the one import against the grain."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from ..dsl.ir.dtypes import DType

if TYPE_CHECKING:
    from .tensor import Tensor

_Method = Callable[..., "Tensor"]


@cache
def _operator(name: str) -> Callable[..., Any]:
    from .. import ops

    function: Callable[..., Any] = getattr(ops, name)
    return function


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: _operator(name)(self, *args, **kwargs)


def _reflected(name: str) -> _Method:
    return lambda self, other: _operator(name)(other, self)


def _in_place(name: str) -> _Method:
    return lambda self, *args, **kwargs: _operator("store")(
        self, _operator(name)(self, *args, **kwargs)
    )


def _conversion(dtype: DType) -> _Method:
    return lambda self: _operator("to")(self, dtype)


def _binary(name: str) -> tuple[_Method, _Method, _Method]:
    return _method(name), _reflected(name), _in_place(name)


def _unary(name: str) -> tuple[_Method, _Method]:
    return _method(name), _in_place(name)


class Methods:
    __slots__ = ()

    __add__, __radd__, __iadd__ = add, _, add_ = _binary("add")
    __sub__, __rsub__, __isub__ = sub, _, sub_ = _binary("sub")
    __mul__, __rmul__, __imul__ = mul, _, mul_ = _binary("mul")
    __truediv__, __rtruediv__, __itruediv__ = div, _, div_ = _binary("div")
    __floordiv__, __rfloordiv__, __ifloordiv__ = floor_divide, _, floor_divide_ = _binary(
        "floor_divide"
    )
    __mod__, __rmod__, __imod__ = remainder, _, remainder_ = _binary("remainder")
    __pow__, __rpow__, __ipow__ = pow, _, pow_ = _binary("pow")
    __and__, __rand__, __iand__ = _binary("bitwise_and")
    __or__, __ror__, __ior__ = _binary("bitwise_or")
    __xor__, __rxor__, __ixor__ = _binary("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _binary("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _binary("bitwise_right_shift")
    __matmul__, __rmatmul__, _ = matmul, _, _ = _binary("matmul")
    __neg__, _ = neg, neg_ = _unary("neg")
    __abs__, _ = abs, abs_ = _unary("abs")
    __invert__ = _method("bitwise_not")
    __lt__ = lt = _method("lt")
    __le__ = le = _method("le")
    __gt__ = gt = _method("gt")
    __ge__ = ge = _method("ge")
    __eq__ = eq = _method("eq")
    __ne__ = ne = _method("ne")
    __setitem__ = _method("index_assign")
    _index: _Method = _method("index")

    exp, exp_ = _unary("exp")
    expm1, expm1_ = _unary("expm1")
    log, log_ = _unary("log")
    log1p, log1p_ = _unary("log1p")
    sqrt, sqrt_ = _unary("sqrt")
    rsqrt, rsqrt_ = _unary("rsqrt")
    square, square_ = _unary("square")
    reciprocal, reciprocal_ = _unary("reciprocal")
    tanh, tanh_ = _unary("tanh")
    sigmoid, sigmoid_ = _unary("sigmoid")
    erf, erf_ = _unary("erf")
    sin, sin_ = _unary("sin")
    cos, cos_ = _unary("cos")
    floor, floor_ = _unary("floor")
    ceil, ceil_ = _unary("ceil")
    round, round_ = _unary("round")
    trunc, trunc_ = _unary("trunc")
    sign, sign_ = _unary("sign")
    relu, relu_ = _unary("relu")
    clamp, clamp_ = _unary("clamp")
    masked_fill, masked_fill_ = _unary("masked_fill")
    tril, tril_ = _unary("tril")
    triu, triu_ = _unary("triu")
    maximum, minimum = _method("maximum"), _method("minimum")
    isnan, isinf, isfinite = _method("isnan"), _method("isinf"), _method("isfinite")
    detach, clone, contiguous = _method("detach"), _method("clone"), _method("contiguous")
    data = property(_method("detach"))
    copy_, fill_, zero_ = _method("copy_"), _method("fill_"), _method("zero_")
    normal_, uniform_ = _method("normal_"), _method("uniform_")

    sum, mean, prod = _method("sum"), _method("mean"), _method("prod")
    max, min, amax, amin = _method("max"), _method("min"), _method("amax"), _method("amin")
    argmax, argmin, logsumexp = _method("argmax"), _method("argmin"), _method("logsumexp")
    all, any, var, std = _method("all"), _method("any"), _method("var"), _method("std")
    softmax, log_softmax = _method("softmax"), _method("log_softmax")

    norm, cumsum, cumprod = _method("norm"), _method("cumsum"), _method("cumprod")
    sort, argsort, topk = _method("sort"), _method("argsort"), _method("topk")
    mm, bmm, dot, addmm = _method("mm"), _method("bmm"), _method("dot"), _method("addmm")
    gather, index_select, roll = _method("gather"), _method("index_select"), _method("roll")
    repeat, tile, repeat_interleave = (
        _method("repeat"),
        _method("tile"),
        _method("repeat_interleave"),
    )
    logical_and, logical_or, logical_not = (
        _method("logical_and"),
        _method("logical_or"),
        _method("logical_not"),
    )
    scatter, scatter_ = _unary("scatter")
    scatter_add, scatter_add_ = _unary("scatter_add")
    lerp, lerp_ = _unary("lerp")

    size, view, reshape = _method("size"), _method("view"), _method("reshape")
    flatten, unflatten = _method("flatten"), _method("unflatten")
    transpose, permute, t = _method("transpose"), _method("permute"), _method("t")
    squeeze, unsqueeze, expand = _method("squeeze"), _method("unsqueeze"), _method("expand")
    narrow, split, chunk, unbind = (
        _method("narrow"),
        _method("split"),
        _method("chunk"),
        _method("unbind"),
    )
    view_as, expand_as, flip = _method("view_as"), _method("expand_as"), _method("flip")
    T, mT = property(_method("reversed_axes")), property(_method("matrix_transpose"))

    to, type_as = _method("to"), _method("type_as")
    half, bfloat16 = _conversion(DType.float16), _conversion(DType.bfloat16)
    float, double = _conversion(DType.float32), _conversion(DType.float64)
    bool, int, long = _conversion(DType.bool), _conversion(DType.int32), _conversion(DType.int64)
