"""The expression node, and walks over it.

Nodes are interned, so equal expressions are one object.
Build nodes with `algebra`, which keeps them in normal form.
"""

from __future__ import annotations

import gc
import itertools
import math
import os
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

from ...base.forks import fork_safe_lock
from .dtypes import BOOL, INT64, DType
from .lengths import Length, capacity, least, quotient
from .operations import Op

UNKNOWN_EXTENT = 1 << 36
_NO_VARIABLES: frozenset[Expr] = frozenset()


class Role(IntEnum):
    """Who made a variable. Each numbers its own slots, so the variables of two can never be confused."""

    LANE = -1  # of a vector
    AXIS = 0  # of a stage or a view, numbered by position
    SPARE = 1  # stands in for an axis while a new stage is put together
    UNKNOWN = 2  # of the solver
    LOOP = 3  # of a schedule
    PARAMETER = 4  # of a user's lambda


class Variable(NamedTuple):
    """It runs from 0 up to its extent."""

    slot: int
    extent: int
    role: Role


class Expr:
    """An immutable node. `lo` and `hi` bound an integer; `free` holds the variables it uses.

    An index that depends on a `Length` also has a `span`: its two bounds, as lengths.
    """

    __slots__ = (
        *("__weakref__", "_free", "args", "dtype", "hi", "lo", "op", "order", "span", "value"),
    )
    op: Op
    args: tuple[Expr, ...]
    dtype: DType
    value: Any
    lo: int
    hi: int
    span: tuple[int, int] | None
    order: tuple[int, int, int]
    _free: frozenset[Expr] | None

    @property
    def free(self) -> frozenset[Expr]:
        # A variable does not store itself: that cycle would keep it alive.
        return frozenset((self,)) if self._free is None else self._free

    @property
    def extent(self) -> int:
        """How many values a loop variable takes. The constant 0 stands for a loop of one."""
        return self.value.extent if self._free is None else 1

    @property
    def capacity(self) -> int:
        """The most that its `extent` can be."""
        return capacity(self.extent)

    @property
    def ends(self) -> tuple[int, int]:
        """Its least and greatest values, in the terms of lengths if it depends on any."""
        return self.span or (self.lo, self.hi)

    def __reduce__(self) -> tuple[Any, ...]:
        return make, (self.op, self.args, self.dtype, self.value)

    def __repr__(self) -> str:
        """One level only, as an expression can be huge. `printing.format_expr` writes it all."""
        detail = "" if self.value is None else f" {self.value}"
        return f"<{self.op}{detail}: {self.dtype} of {', '.join(str(a.op) for a in self.args) or 'nothing'}>"


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_interning = fork_safe_lock()
_serials = itertools.count()


def make(op: Op, args: tuple[Expr, ...], dtype: DType, value: Any = None) -> Expr:
    """The node exactly as given, with no simplification."""
    # Hex tells 0.0 from -0.0, and lets NaN equal itself. The key holds ids, not objects, so that
    # the table keeps nothing alive and a long chain is freed without recursion.
    identity = value.hex() if isinstance(value, float) else id(value) if op is Op.READ else value
    key = (op, dtype, identity, *map(id, args))
    with _interning:
        node = _interned.get(key)
        if node is None:
            node = _interned[key] = _new(op, args, dtype, value)
    return node


def _new(op: Op, args: tuple[Expr, ...], dtype: DType, value: Any) -> Expr:
    node = Expr()
    node.op, node.args, node.dtype, node.value = op, args, dtype, value
    free = _NO_VARIABLES
    for arg in args:
        used = arg.free
        free = used if free <= used else free | used
    node._free = free.difference(value[1]) if op is Op.REDUCE else free
    node.lo, node.hi = _bounds(node) if dtype.is_integer else (0, 1)
    node.span = _span(node) if dtype is INT64 else None
    if node.span:
        node.lo, node.hi = max(node.lo, least(node.span[0])), min(node.hi, capacity(node.span[1]))
    # Terms are sorted by structure rather than by age, so that every process builds the same sum.
    if op is Op.VAR:
        node._free = None
        node.order = (0, (value.role << 40) + value.slot, next(_serials))
    else:
        detail = value if op in (Op.CONST, Op.LINEAR, Op.SIZE) else None
        text = f"{op._value_}{detail}{[arg.order[:2] for arg in args]}"
        node.order = (1, zlib.crc32(text.encode()), next(_serials))
    return node


def _bounds(node: Expr) -> tuple[int, int]:
    limits = node.dtype.limits
    lo, hi = _unwrapped_bounds(node) or limits
    return (lo, hi) if limits[0] <= lo and hi <= limits[1] else limits


def _span(node: Expr) -> tuple[int, int] | None:
    op, args = node.op, node.args
    if op is Op.VAR:
        return (0, node.value.extent - 1) if type(node.value.extent) is Length else None
    if op is Op.SIZE:
        return node.value, node.value
    for arg in args:
        if arg.span:
            break
    else:
        return None
    if op is Op.MIN:
        return node.lo, arg.ends[1]
    if op is Op.MAX:
        (_, low), (_, high) = sorted((arg.ends for arg in args), key=lambda ends: capacity(ends[1]))
        return node.lo, high if least(high - low) >= 0 else node.hi
    if op is Op.MOD and args[1].lo > 0:
        return 0, args[1].ends[1] - 1
    if (node.lo, node.hi) == INT64.limits:  # it may wrap around
        return None
    if op is Op.LINEAR:
        lo = hi = node.value[1]
        for c, term in zip(node.value[0], args, strict=True):
            lo, hi = lo + c * term.ends[c < 0], hi + c * term.ends[c > 0]
        return lo, hi
    if op in (Op.MUL, Op.FLOORDIV) and args[1].ends[0] == args[1].ends[1]:
        (lo, hi), size = args[0].ends, args[1].ends[0]
        if op is Op.MUL and least(size) >= 0:
            return lo * size, hi * size
        if op is Op.FLOORDIV and least(size) > 0:
            return quotient(lo, size), quotient(hi, size)
    return None


def _unwrapped_bounds(node: Expr) -> tuple[int, int] | None:
    args = node.args
    match node.op:
        case Op.CONST:
            return node.value, node.value
        case Op.VAR:
            return 0, max(capacity(node.value.extent) - 1, 0)
        case Op.SIZE:
            return node.value.lo, node.value.hi
        case Op.LINEAR:
            coefficients, constant = node.value
            ends = [(c * a.lo, c * a.hi) for c, a in zip(coefficients, args, strict=True)]
            return constant + sum(map(min, ends)), constant + sum(map(max, ends))
        case Op.MUL:
            corners = [a * b for a in (args[0].lo, args[0].hi) for b in (args[1].lo, args[1].hi)]
            return min(corners), max(corners)
        case Op.FLOORDIV if args[1].lo > 0:
            corners = [a // b for a in (args[0].lo, args[0].hi) for b in (args[1].lo, args[1].hi)]
            return min(corners), max(corners)
        case Op.MOD if args[1].lo > 0:
            return 0, args[1].hi - 1
        case Op.MIN:
            return min(args[0].lo, args[1].lo), min(args[0].hi, args[1].hi)
        case Op.MAX:
            return max(args[0].lo, args[1].lo), max(args[0].hi, args[1].hi)
        case Op.ABS if args[0].lo > node.dtype.limits[0]:
            return 0, max(-args[0].lo, args[0].hi)
        case Op.SELECT:
            return min(args[1].lo, args[2].lo), max(args[1].hi, args[2].hi)
        case Op.CAST | Op.DETACH if not args[0].dtype.is_floating_point:
            return args[0].lo, args[0].hi
    return None


TRUE = make(Op.CONST, (), BOOL, True)
FALSE = make(Op.CONST, (), BOOL, False)
ZERO = make(Op.CONST, (), INT64, 0)


def walk(*roots: Expr, stop: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Every node once, arguments first. Nodes for which `stop` holds are not entered."""
    seen: set[Expr] = set()
    path: list[tuple[Expr, Iterator[Expr]]] = []  # each entered node, and what follows it
    waiting = iter(roots)
    while True:
        for node in waiting:
            if node not in seen:
                seen.add(node)
                if node.args and not (stop and stop(node)):
                    path.append((node, waiting))
                    waiting = iter(node.args)
                    break
                yield node
        else:
            if not path:
                return
            node, waiting = path.pop()
            yield node


def reads(*roots: Expr) -> list[Expr]:
    """Every read of a tensor in the expressions, once."""
    return [node for node in walk(*roots) if node.op is Op.READ]


def point_count(variables: Iterable[Expr]) -> int:
    """How many combinations of values the variables have, at most."""
    return math.prod(var.capacity for var in variables)


def in_order(nodes: Iterable[Expr]) -> list[Expr]:
    """Sort nodes into an order that is the same in every process."""
    return sorted(nodes, key=lambda node: node.order)


_pausing: set[int] = set()  # the threads that are to switch the collector on again


@contextmanager
def collector_paused() -> Iterator[None]:
    """Building a graph makes many objects and few cycles. Collecting meanwhile takes superlinear time."""
    if not gc.isenabled():
        yield
        return
    _pausing.add(threading.get_ident())
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _pausing.discard(threading.get_ident())


def _resume_collector_in_child() -> None:
    if _pausing - {threading.get_ident()}:
        gc.enable()
    _pausing.clear()


os.register_at_fork(after_in_child=_resume_collector_in_child)
