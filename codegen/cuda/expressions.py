"""What CUDA needs of expressions: scalars, 32-bit indices, and the prelude's functions."""

from __future__ import annotations

import math

from tvm import tirx

from ...dsl.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from ...dsl.ir.expr import Expr
from ...dsl.ir.operations import Op
from ..expressions import Expressions, bits_of
from ..tir import Tir, converted, element_type

C_TYPES = {
    "uint8": "uchar",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "int64_t",
    "float32": "float",
    "float64": "double",
}
_MATH = {Op.ABS: "fabs", Op.ROUND: "rint"} | {
    op: str(op) for op in (Op.FMA, Op.SQRT, Op.FLOOR, Op.CEIL, Op.TRUNC)
}


def stored_type(dtype: DType) -> str:
    """A half type is only ever seen as its bits."""
    return "uint8" if dtype is BOOL else "int16" if dtype.working is not dtype else str(dtype)


def _bitcast(x: Tir, name: str) -> Tir:
    return tirx.call_pure_extern(name, f"eg_bitcast<{C_TYPES[name]}>", x)


class CudaExpressions(Expressions):
    def type_of(self, e: Expr) -> str:
        if e.dtype is INT64:
            return self.index_type(e.lo, e.hi)
        return "bool" if e.dtype is BOOL else stored_type(e.dtype)

    @staticmethod
    def index_type(lo: int, hi: int) -> str:
        """An index takes 32 bits where those hold it: a GPU has no wider integer unit."""
        return "int32" if INT32.limits[0] < lo and hi < INT32.limits[1] else "int64"

    def is_kept(self, uses: int, depth: int) -> bool:
        return True

    def operands(self, node: Expr) -> list[Tir]:
        """If one integer takes 64 bits, or the result or a right shift needs them, all do."""
        args = super().operands(node)
        types = {self.type_of(node), *map(element_type, args)}
        is_wide = "int64" in types or (node.dtype is INT64 and node.op in (Op.SHR, Op.LSHR))
        if node.args[0].dtype.is_floating_point or not is_wide:
            return args
        return [converted(arg, "int64") for arg in args]

    def lower(self, node: Expr) -> Tir:
        dtype, name = node.dtype, self.type_of(node)
        match node.op:
            # TVM prints too few digits of a float64, and needs a header for what is not finite.
            case Op.CONST if dtype.is_floating_point and not (
                dtype is FLOAT32 and math.isfinite(node.value)
            ):
                bits = bits_of(node.value, dtype)
                return bits if name == element_type(bits) else _bitcast(bits, name)
            case Op.CAST if dtype.working is not dtype:
                return tirx.call_pure_extern(name, f"eg_to_{dtype}", self(node.args[0]))
            case Op.CAST if node.args[0].dtype is DType.float16:
                return tirx.call_pure_extern(name, "eg_from_float16", self(node.args[0]))
            case Op.BITCAST:
                source = converted(self(node.args[0]), stored_type(node.args[0].dtype))
                return _bitcast(source, stored_type(dtype))
            case Op.CALL:
                return tirx.call_extern(name, node.value, *map(self, node.args))
        return super().lower(node)

    def operation(self, node: Expr, args: list[Tir]) -> Tir:
        name, suffix = str(node.dtype), "" if node.dtype is FLOAT64 else "f"
        match node.op:
            case Op.SATURATE:
                return tirx.call_pure_extern("int64", "eg_saturate", *args)
            case Op.MUL if node.dtype.is_floating_point:
                # These are never fused into an add, so an expression has the same bits in every kernel.
                return tirx.call_pure_extern(name, "__fmul_rn" if suffix else "__dmul_rn", *args)
            case Op.LIBM:
                return tirx.call_pure_extern(name, node.value + suffix, *args)
            case op if op in _MATH:
                return tirx.call_pure_extern(name, _MATH[op] + suffix, *args)
            case Op.MIN | Op.MAX:  # of integers, as those of floats are no longer legal
                return tirx.Select((tirx.LT if node.op is Op.MIN else tirx.GT)(*args), *args)
        return super().operation(node, args)
