"""The expression node, and walks over it.

Nodes are interned, so equal expressions are one object. Besides the primitives, there are:

    const   value: the number
    var     value: (slot, extent); a loop variable that runs from 0 to its extent
    linear  value: (coefficients, constant); an int64 sum of multiples of its arguments
    read    value: the tensor; its arguments are the subscripts
    reduce  value: (reducer, variables); arguments: (body, where). Gone once normalised.
    extent  value: a variable, whose extent it is. Gone once extents are inferred.

Build nodes with `algebra`, which keeps them in normal form.
"""

from __future__ import annotations

import gc
import itertools
import os
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ...base.forks import fork_safe_lock
from .dtypes import BOOL, INT64, DType

UNKNOWN_EXTENT = 1 << 36
_NO_VARIABLES: frozenset[Expr] = frozenset()


class Expr:
    """An immutable node. `lo` and `hi` bound an integer; `free` holds the variables it uses."""

    __slots__ = ("__weakref__", "_free", "args", "dtype", "hi", "lo", "op", "order", "value")
    op: str
    args: tuple[Expr, ...]
    dtype: DType
    value: Any
    lo: int
    hi: int
    order: tuple[int, int, int]
    _free: frozenset[Expr]

    @property
    def free(self) -> frozenset[Expr]:
        # A variable does not store itself: that cycle would keep it alive.
        return frozenset((self,)) if self.op == "var" else self._free

    @property
    def extent(self) -> int:
        """How many values a loop variable takes. The constant 0 stands for a loop of one."""
        return int(self.value[1]) if self.op == "var" else 1

    def __reduce__(self) -> tuple[Any, ...]:
        return make, (self.op, self.args, self.dtype, self.value)

    def __repr__(self) -> str:
        from .printing import format_expr

        return format_expr(self)


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_interning = fork_safe_lock()
_serials = itertools.count()


def make(op: str, args: tuple[Expr, ...], dtype: DType, value: Any = None) -> Expr:
    """The node exactly as given, with no simplification."""
    # Hex tells 0.0 from -0.0, and lets NaN equal itself. The key holds ids, not objects, so that
    # the table keeps nothing alive and a long chain is freed without recursion.
    identity = value.hex() if isinstance(value, float) else id(value) if op == "read" else value
    key = (op, dtype, identity, *map(id, args))
    with _interning:
        node = _interned.get(key)
        if node is None:
            node = _interned[key] = _new(op, args, dtype, value)
    return node


def _new(op: str, args: tuple[Expr, ...], dtype: DType, value: Any) -> Expr:
    node = Expr()
    node.op, node.args, node.dtype, node.value = op, args, dtype, value
    free = _NO_VARIABLES
    for arg in args:
        used = arg.free
        free = used if free <= used else free | used
    node._free = free.difference(value[1]) if op == "reduce" else free
    node.lo, node.hi = _bounds(node) if dtype.is_integer else (0, 1)
    # Terms are sorted by structure rather than by age, so that every process builds the same sum.
    if op == "var":
        node.order = (0, value[0], next(_serials))
    else:
        detail = value if op in ("const", "linear") else None
        text = f"{op}{detail}{[arg.order[:2] for arg in args]}"
        node.order = (1, zlib.crc32(text.encode()), next(_serials))
    return node


def _bounds(node: Expr) -> tuple[int, int]:
    least, greatest = node.dtype.limits
    lo, hi = _unwrapped_bounds(node) or (least, greatest)
    return (lo, hi) if least <= lo and hi <= greatest else (least, greatest)


def _unwrapped_bounds(node: Expr) -> tuple[int, int] | None:
    args = node.args
    match node.op:
        case "const":
            return node.value, node.value
        case "var":
            return 0, max(node.value[1] - 1, 0)
        case "linear":
            coefficients, constant = node.value
            ends = [(c * a.lo, c * a.hi) for c, a in zip(coefficients, args, strict=True)]
            return constant + sum(map(min, ends)), constant + sum(map(max, ends))
        case "mul":
            corners = [a * b for a in (args[0].lo, args[0].hi) for b in (args[1].lo, args[1].hi)]
            return min(corners), max(corners)
        case "floordiv" if args[1].lo > 0:
            corners = [a // b for a in (args[0].lo, args[0].hi) for b in (args[1].lo, args[1].hi)]
            return min(corners), max(corners)
        case "mod" if args[1].lo > 0:
            return 0, args[1].hi - 1
        case "min":
            return min(args[0].lo, args[1].lo), min(args[0].hi, args[1].hi)
        case "max":
            return max(args[0].lo, args[1].lo), max(args[0].hi, args[1].hi)
        case "abs" if args[0].lo > node.dtype.limits[0]:
            return 0, max(-args[0].lo, args[0].hi)
        case "select":
            return min(args[1].lo, args[2].lo), max(args[1].hi, args[2].hi)
        case "cast" | "detach" if not args[0].dtype.is_floating_point:
            return args[0].lo, args[0].hi
    return None


TRUE = make("const", (), BOOL, True)
FALSE = make("const", (), BOOL, False)
ZERO = make("const", (), INT64, 0)


def walk(*roots: Expr, stop: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Every node once, arguments first. Nodes for which `stop` holds are not entered."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, finished = stack.pop()
        if finished:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if node.args and not (stop and stop(node)):
                stack.extend((arg, False) for arg in reversed(node.args))


def reads(*roots: Expr) -> list[Expr]:
    return [node for node in walk(*roots) if node.op == "read"]


def in_order(nodes: Iterable[Expr]) -> list[Expr]:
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
