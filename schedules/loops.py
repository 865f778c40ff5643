"""The loop program that a schedule produces, and that code generation hands to TVM.

An expression that uses `lane(n)` is a vector of `n` values.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from ..base.integers import ceil_div, rounded_up
from ..dsl.ir import affine, algebra
from ..dsl.ir.dtypes import DType
from ..dsl.ir.expr import FALSE, TRUE, ZERO, Expr, Role, make
from ..dsl.ir.operations import Op
from .choices import Choices

CACHE_LINE = 64
PAGE = 4096  # bytes, which is also one way of a first cache


@dataclass(frozen=True, eq=False)
class Buffer:
    """Flat memory. `position` is an argument's number, or a byte offset into its kind of memory."""

    dtype: DType
    size: int
    kind: Literal["argument", "workspace", "shared", "local"]
    position: int = 0
    end: Expr | None = None  # how many elements it has in this call, if that may be under `size`

    @property
    def least_size(self) -> int:
        return self.end.lo if self.end else self.size


def lane(width: int) -> Expr:
    return affine.variable(0, width, Role.LANE)


def lane_of(e: Expr) -> Expr | None:
    return next((var for var in e.free if var.value.role is Role.LANE), None)


def load(buffer: Buffer, address: Expr, valid: Expr = TRUE) -> Expr:
    return make(Op.LOAD, (address, valid), buffer.dtype, buffer)


def stride(address: Expr, var: Expr) -> int | None:
    """How far the address moves with each step of `var`; None if that varies."""
    address = affine.without_mod(address)
    step = affine.coefficient(address, var)
    return None if var in affine.combine((1, address), (-step, var)).free else step


@dataclass(frozen=True)
class Store:
    """Where it is not `valid`, memory is left alone. Only a CPU's kernels have that."""

    buffer: Buffer
    address: Expr
    value: Expr
    valid: Expr = TRUE

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.address, self.value, self.valid

    def made_of(self, expressions: Iterator[Expr]) -> Store:
        """With the next of these in place of its own."""
        return Store(self.buffer, *itertools.islice(expressions, 3))


@dataclass(frozen=True)
class Assign:
    """Evaluates every value, and then stores them all."""

    stores: Sequence[Store]


@dataclass(frozen=True)
class For:
    var: Expr
    start: Expr
    stop: Expr
    body: Sequence[Statement]
    parallel: bool = False
    unrolled: bool = False


@dataclass(frozen=True)
class If:
    condition: Expr
    body: Sequence[Statement]
    otherwise: Sequence[Statement] = ()
    is_rare: bool = False  # an estimate of its time leaves the body out


@dataclass(frozen=True)
class Let:
    """Gives variables, for `body`, values that lie in their ranges."""

    values: Mapping[Expr, Expr]
    body: Sequence[Statement]


@dataclass(frozen=True)
class Prefetch:
    """Asks for a cache line ahead of its use. The address need not be valid."""

    buffer: Buffer
    address: Expr
    level: int = 1  # the nearest cache that is to get it


@dataclass(frozen=True)
class Call:
    """A GPU instruction, by its function in the CUDA prelude. A pointer stands for its address."""

    name: str
    arguments: Sequence[Expr | Pointer] = ()


Statement = Assign | For | If | Let | Prefetch | Call
Block = list[Statement]


def let(values: Mapping[Expr, Expr], body: Block) -> Block:
    values = {var: value for var, value in values.items() if var is not ZERO}
    return [Let(values, body)] if values and body else body


def when(
    condition: Expr, body: Block, otherwise: Block | None = None, is_rare: bool = False
) -> Block:
    if condition is TRUE or condition is FALSE:
        return body if condition is TRUE else otherwise or []
    return [If(condition, body, otherwise or [], is_rare)] if body or otherwise else []


def unrolled(var: Expr, body: Block) -> Block:
    """A loop that the compiler must write out, so that what it indexes can stay in registers."""
    return (
        body if var is ZERO else [For(var, ZERO, affine.integer(var.extent), body, unrolled=True)]
    )


def loop(var: Expr, body: Block, start: Expr = ZERO, stop: Expr | None = None) -> Block:
    """`body` for each value of `var` from `start` to `stop`, as far as those lie in its range."""
    start = affine.larger(start, ZERO)
    end = affine.integer(var.extent)
    stop = end if stop is None else affine.smaller(stop, end)
    nonempty = affine.less(start, stop)
    if var is ZERO or nonempty is FALSE or not body:
        return when(nonempty, body)
    return [For(var, start, stop, body)]


@dataclass(frozen=True)
class Pointer:
    """A position in a buffer, from which loads and stores count their addresses."""

    buffer: Buffer
    start: Expr = ZERO

    def load(self, address: Expr, valid: Expr = TRUE) -> Expr:
        return load(self.buffer, affine.plus(self.start, address), valid)

    def store(self, address: Expr, value: Expr) -> Store:
        value = algebra.cast(value, self.buffer.dtype)
        return Store(self.buffer, affine.plus(self.start, address), value)


@dataclass
class Builder:
    """Hands out variables and memory while one kernel is scheduled."""

    choices: Choices
    label: str = field(default="", init=False)  # tells apart the choices of a kernel's steps
    workspace_bytes: int = field(default=0, init=False)
    _slots: Iterator[int] = field(default_factory=itertools.count, init=False)

    def var(self, extent: int) -> Expr:
        return affine.variable(next(self._slots), extent, Role.LOOP)

    def pick(self, name: str, default: int, others: Iterable[int]) -> int:
        return self.choices.pick(self.label + name, default, others)

    @contextmanager
    def untuned(self) -> Iterator[None]:
        """For a part of the kernel that takes too little of its time to be worth a trial."""
        choices, self.choices = self.choices, Choices()
        yield
        self.choices = choices

    def local(self, dtype: DType, size: int) -> Pointer:
        """Registers, or a little of the stack."""
        return Pointer(Buffer(dtype, size, "local"))

    def workspace(self, dtype: DType, size: int, alignment: int = CACHE_LINE) -> Buffer:
        """Memory that lasts as long as the kernel runs."""
        self.workspace_bytes = rounded_up(self.workspace_bytes, alignment)
        buffer = Buffer(dtype, size, "workspace", self.workspace_bytes)
        self.workspace_bytes += rounded_up(size * dtype.itemsize, CACHE_LINE)
        return buffer


def flattened(builder: Builder, variables: Sequence[Expr]) -> tuple[Expr, dict[Expr, Expr]]:
    """One variable that counts through all of them, and each as a digit of it."""
    extents = [var.extent for var in variables]
    flat = builder.var(math.prod(extents))
    return flat, dict(zip(variables, affine.unflatten(flat, extents), strict=True))


def live_points(
    builder: Builder, stops: Mapping[Expr, Expr]
) -> tuple[Expr, dict[Expr, Expr], Expr]:
    """As `flattened`, for variables that each end at their stop; and how many points there then are."""
    flat, digits = flattened(builder, list(stops))
    count = algebra.multiplied([affine.integer(1), *stops.values()])
    if count.op is not Op.CONST:
        rest, (first, *others) = flat, stops
        for var in reversed(others):
            radix = affine.larger(stops[var], affine.integer(1))
            digits[var], rest = (algebra.apply(op, rest, radix) for op in (Op.MOD, Op.FLOORDIV))
        digits[first] = rest
    return flat, digits, count


def share(count: int | Expr, part: Expr, parts: int) -> tuple[Expr, Expr]:
    """The range that one of several equal parts of `count` items covers."""
    start, stop = (
        affine.floordiv(algebra.apply(Op.MUL, affine.plus(part, k), count), parts) for k in (0, 1)
    )
    return start, stop


def turns(
    builder: Builder, item: Expr, part: Expr, body: Block, count: Expr | None = None
) -> Block:
    """`body` for the first `count` values of `item` that fall to `part`, when they are dealt in turn."""
    turn = builder.var(ceil_div(item.extent, part.extent))
    body = let({item: affine.combine((part.extent, turn), (1, part))}, body)
    left = affine.minus(count or affine.integer(item.extent), part)
    return loop(turn, body, stop=affine.ceildiv(left, part.extent))
