"""Arithmetic that TVM's passes may move and vectorise, but cannot look into.

They would turn `x * 0` into 0, fuse multiplications into additions, and bring an `exp` of their own.
But an expression must have the same bits in every kernel. So each is a call while those passes
run, and only then is lowered, as in our own kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ...dsl.ir import algebra
from ...dsl.ir.expr import ZERO, Expr, walk
from ...dsl.ir.operations import Op
from ...schedules.loops import Buffer, load
from ..legalize import legalize
from ..tir import Tir, converted, lanes_of, sequence, widened
from .expressions import LlvmExpressions, type_name
from .statements import LocalsWriter

_OPERATOR = "eingrad.opaque"  # takes an expression's number, and then its operands
tvm.ir.register_op_attr(_OPERATOR, "TCallEffectKind", tirx.CallEffectKind.Pure.value)
tvm.ir.register_op_attr(_OPERATOR, "TVectorizable", True)
tvm.ir.register_op_attr(_OPERATOR, "TScriptPrinterName", "opaque")


def _is_operand(e: Expr) -> bool:
    return e.op in (Op.READ, Op.VAR)


class Opaque:
    """The expressions of one kernel."""

    def __init__(self) -> None:
        self._expressions: list[tuple[Expr, list[Expr]]] = []

    def call(self, e: Expr, lower: Callable[[Expr], Tir]) -> Tir:
        """What stands for `e`. `lower` gives the TIR for a read or a variable."""
        operands = list(filter(_is_operand, walk(e, stop=_is_operand)))
        number = tirx.IntImm("int32", len(self._expressions))
        self._expressions.append((e, operands))
        return tirx.call_intrin(type_name(e.dtype), _OPERATOR, number, *map(lower, operands))

    def revealed(self, module: Any) -> Any:
        """The module, with the arithmetic in place of each call."""

        def rewritten(store: Tir) -> Tir:
            return _Store(self._expressions).rewritten(store)

        functions = {
            name: f.with_body(tvm_ffi.structural_map(f.body, (tirx.BufferStore, rewritten)))
            for name, f in module.functions.items()
        }
        return tvm.IRModule(functions, attrs=module.attrs)


class _Store(LocalsWriter):
    def __init__(self, expressions: Sequence[tuple[Expr, list[Expr]]]) -> None:
        super().__init__()
        self._expressions = expressions

    def rewritten(self, store: Tir) -> Tir:
        store = tvm_ffi.structural_map(store, (tvm.ir.Call, self._value))
        return sequence([*self._locals, *self.written, store])

    def _value(self, call: Tir) -> Tir:
        if not call.op.same_as(tvm.ir.Op.get(_OPERATOR)):
            return call
        number, *args = call.args
        number = number.value if isinstance(number, tirx.Broadcast) else number
        e, operands = self._expressions[int(number)]
        # Without their subscripts, which TVM has lowered.
        loads = {
            x: load(Buffer(x.dtype, 1, "argument", k), ZERO)
            for k, x in enumerate(operands)
            if x.op is Op.READ
        }
        leaves = {
            loads.get(x, x): self._keep(converted(arg, type_name(x.dtype)))  # it narrows indices
            for x, arg in zip(operands, args, strict=True)
        }
        (legal,) = legalize([algebra.replace(e, loads)])
        value = LlvmExpressions([legal], lambda leaf, _: leaves[leaf], self._keep)(legal)
        return widened(value, lanes_of(call))
