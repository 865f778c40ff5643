"""PyTorch's symbolic sizes and ours. What its trace assumed of them must hold for each call of ours."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from ..dsl.capture import as_extent
from ..dsl.ir.lengths import witness
from ..tracing.sizes import is_open
from .private import as_python, source_of_size

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_THEIR_OWN = ("torch", "eingrad", "logging", "sympy")
_COPIES = (torch.ops.aten.clone.default,)


def current_value(size: int) -> int:
    """As an example to trace with. Nothing that is kept may depend on it."""
    judge = witness.get()
    return judge.value_of(as_extent(size)) if judge and is_open(size) else size


def example_of(size: Any) -> int:
    """Likewise for one of PyTorch's."""
    return int(size.node.hint if isinstance(size, torch.SymInt) and size.node.hint else size)


def new_symbols(values: Iterable[int]) -> tuple[Any, list[Any]]:
    """An environment, and a size in it for each of these examples."""
    environment = ShapeEnv()
    symbols = [
        environment.create_symintnode(
            environment.create_symbol(value, source_of_size(f"size{k}"), DimDynamic.DYNAMIC),
            hint=value,
        )
        for k, value in enumerate(values)
    ]
    return environment, symbols


@contextmanager
def pinned_by_text() -> Iterator[None]:
    """Inside, a module's text for a size has its digits. PyTorch would name a symbol, and assume nothing."""
    symbolic = torch.SymInt.__repr__

    def text(size: Any) -> str:
        library = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
        return str(symbolic(size) if library in _THEIR_OWN else int(size))

    torch.SymInt.__repr__ = text
    try:
        yield
    finally:
        torch.SymInt.__repr__ = symbolic


def does_the_same(open_graph: Any, exact_graph: Any) -> bool:
    """Whether two exports have the same arithmetic, apart from the arguments that are sizes in one."""

    def calls(graph: Any) -> list[Any]:
        nodes = (node for node in graph.nodes if isinstance(node.meta.get("val"), torch.Tensor))
        return [
            n
            for n in nodes
            if torch.Tag.pointwise in getattr(n.target, "tags", ()) and n.target not in _COPIES
        ]

    def are_alike(own: Any, other: Any) -> bool:
        pairs = zip(own.args, other.args, strict=False)
        numbers = ((a, b) for a, b in pairs if isinstance(a, int | float))
        return own.target is other.target and all(repr(a) == repr(b) for a, b in numbers)

    own, other = calls(open_graph), calls(exact_graph)
    return len(own) == len(other) and all(map(are_alike, own, other))


@dataclass(frozen=True)
class Assumptions:
    """`sizes` has a symbol or a number for each size that a trace was given."""

    sizes: Sequence[Any]
    conditions: Sequence[Any]  # compiled

    @classmethod
    def about(cls, sizes: Sequence[Any]) -> Assumptions:
        """Call this once the trace is over."""
        nodes = [size.node for size in sizes if isinstance(size, torch.SymInt)]
        own = [size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes]
        symbols = {size for size in own if isinstance(size, sympy.Symbol)}
        conditions = []
        for environment in {node.shape_env for node in nodes}:
            for symbol in sorted(symbols, key=str):
                bounds = environment.var_to_range[symbol]
                conditions.append(f"{symbol} >= {max(bounds.lower, 2)}")
                conditions += [f"{symbol} <= {bounds.upper}"] * isinstance(
                    bounds.upper, sympy.Integer
                )
            deferred = (a for own in environment.deferred_runtime_asserts.values() for a in own)
            found = (environment.replace(guard.expr) for guard in (*environment.guards, *deferred))
            conditions += [_as_python(e) for e in found if e.free_symbols <= symbols]
        return cls(
            [size if size in symbols else _compiled(_as_python(size)) for size in own],
            list(map(_compiled, dict.fromkeys(conditions))),
        )

    def hold(self, sizes: Sequence[int]) -> bool:
        """If those are sizes that change, our own trace then assumes the same."""
        pairs = list(zip(self.sizes, sizes, strict=True))
        names: dict[str, int] = {}
        for own, size in pairs:
            if isinstance(own, sympy.Symbol) and names.setdefault(str(own), size) != size:
                return False
        try:
            return all(_evaluated(condition, names) for condition in self.conditions) and all(
                isinstance(own, sympy.Symbol) or _evaluated(own, names) == size
                for own, size in pairs
            )
        except NameError:  # a size is a multiple of some symbol that no other size gives
            return False


class Formula:
    """Works out one of PyTorch's symbolic numbers from the values of its `symbols`, which may be ours."""

    __name__ = "formula"

    def __init__(self, expression: Any) -> None:
        self.symbols, self._code = _code_for(expression)

    def __call__(self, *values: Any) -> Any:
        return _evaluated(self._code, dict(zip(map(str, self.symbols), values, strict=True)))


@functools.lru_cache(maxsize=1024)
def _code_for(expression: Any) -> tuple[list[Any], Any]:
    return sorted(expression.free_symbols, key=str), _compiled(_as_python(expression))


def _as_python(expression: Any) -> str:
    return as_python(sympy.sympify(expression))


def _compiled(text: str) -> Any:
    return compile(text, "<a condition on sizes>", "eval")


def _evaluated(code: Any, names: Mapping[str, int]) -> Any:
    return eval(code, {"math": math, "torch": torch, "__name__": __name__}, names)
