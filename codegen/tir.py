"""Small pieces of TVM's TIR, which every back end builds its functions from."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import tirx

Tir = Any  # TVM ships no type information


def vector_of(name: str, lanes: int) -> str:
    return name if lanes == 1 else f"{name}x{lanes}"


def lanes_of(x: Tir) -> int:
    return int(x.ty.dtype.lanes)


def index(number: int) -> Tir:
    return tirx.IntImm("int64", number)


def widened(x: Tir, lanes: int) -> Tir:
    return x if lanes_of(x) == lanes else tirx.Broadcast(x, lanes)


def alike(*operands: Tir) -> list[Tir]:
    lanes = max(map(lanes_of, operands))
    return [widened(x, lanes) for x in operands]


def converted(x: Tir, name: str) -> Tir:
    """`x` with elements of the type `name`, and as many lanes as before."""
    name = vector_of(name, lanes_of(x))
    return x if str(x.ty.dtype) == name else tirx.Cast(name, x)


def element_type(x: Tir) -> str:
    return str(x.ty.dtype).partition("x")[0]


def pointer_type(dtype: str) -> Tir:
    return tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global")


def sequence(statements: list[Tir]) -> Tir:
    if len(statements) < 2:
        return statements[0] if statements else tirx.Evaluate(0)
    return tirx.SeqStmt(statements)
