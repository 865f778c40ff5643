"""Keeps TVM's own passes from rewriting our arithmetic, in IR that others will compile.

Its simplifier turns `x * 0` into 0, `x == x` into true and `not (a < b)` into `b <= a`. It does
not look through a `reinterpret`, and one to the same type is no instruction at all. Unlike the
calls of `llvm/opaque.py`, that needs nothing of ours to build.
"""

from __future__ import annotations

from collections.abc import Callable

import tvm_ffi
from tvm import tirx
from tvm.ir import prim

from .tir import Tir, element_type

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Mod, tirx.Min, tirx.Max)
_BITWISE = (prim.LShift, prim.RShift, prim.BitwiseAnd, prim.BitwiseOr, prim.BitwiseXor)
_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)


def _hidden(x: Tir) -> Tir:
    return tirx.call_intrin(x.ty, "tirx.reinterpret", x)


def _apart(a: Tir, b: Tir) -> tuple[Tir, Tir]:
    """To different depths, so that they never look equal."""
    return _hidden(a), _hidden(_hidden(b))


def _shielded(code: Tir, is_open: Callable[[Tir], bool]) -> Tir:
    def binary(node: Tir) -> Tir:
        if is_open(node.a):
            return node
        rebuilt = type(node)(*_apart(node.a, node.b))
        return _hidden(rebuilt) if isinstance(node, _COMPARISONS) else rebuilt

    def select(node: Tir) -> Tir:
        if is_open(node):
            return node
        return tirx.Select(node.condition, *_apart(node.true_value, node.false_value))

    def cast(node: Tir) -> Tir:
        return node if is_open(node.value) else tirx.Cast(node.ty, _hidden(node.value))

    rules = [(kind, binary) for kind in (*_ARITHMETIC, *_BITWISE, *_COMPARISONS)]
    return tvm_ffi.structural_map(code, [*rules, (tirx.Select, select), (tirx.Cast, cast)])


def shielded_values(code: Tir) -> Tir:
    """For code that is yet to be scheduled, whose subscripts TVM must see."""
    return _shielded(code, lambda x: element_type(x) == "int64")


def shielded(code: Tir) -> Tir:
    """Indices too: TVM's search for common subexpressions may use one before it defines it."""
    return _shielded(code, lambda _: False)
