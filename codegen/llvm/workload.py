"""A kernel's TE form for other users of TVM: the blocks of `te.py`, with arithmetic that TVM knows."""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from ...dsl.ir import algebra
from ...dsl.ir.expr import ZERO, Expr, walk
from ...dsl.ir.kernel import Kernel
from ...dsl.ir.operations import Op
from ...schedules.loops import Buffer, load
from ..legalize import legalize
from ..shielding import shielded_values
from ..tir import Tir
from .expressions import LlvmExpressions
from .opaque import Opaque
from .te import te_function

# A block's body is a tree, in which our own polynomials would grow exponentially as they nest.
_INTRINSICS = {
    Op.EXP: tirx.exp,
    Op.LOG: tirx.log,
    Op.LOG1P: tirx.log1p,
    Op.TANH: tirx.tanh,
    Op.SIGMOID: tirx.sigmoid,
    Op.ERF: tirx.erf,
    Op.SIN: tirx.sin,
    Op.COS: tirx.cos,
    Op.ATAN2: tirx.atan2,
    Op.POW: tirx.power,
}


def _is_leaf(e: Expr) -> bool:
    return e.op in (Op.READ, Op.VAR) or e.op in _INTRINSICS


class _Spelled(Opaque):
    def call(self, e: Expr, lower: Callable[[Expr], Tir]) -> Tir:
        if e.op in _INTRINSICS:
            return _INTRINSICS[e.op](*map(lower, e.args))
        leaves = list(filter(_is_leaf, walk(e, stop=_is_leaf)))
        loads = {
            x: load(Buffer(x.dtype, 1, "argument", k), ZERO)
            for k, x in enumerate(leaves)
            if x.op is not Op.VAR
        }
        values = {loads.get(x, x): lower(x) for x in leaves}
        (legal,) = legalize([algebra.replace(e, loads)])
        return shielded_values(LlvmExpressions([legal], lambda x, _: values[x], lambda x: x)(legal))


def workload_function(kernel: Kernel) -> Tir:
    """A trace from the stock space applies to this as it does to `te_function`."""
    return te_function(kernel, _Spelled())
