"""PyTorch's symbolic sizes and ours. What its trace assumed of them must hold for each call of ours."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from ..dsl.capture import as_extent
from ..dsl.ir.lengths import witness
from ..tracing.sizes import is_open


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
            environment.create_symbol(value, ConstantSource(f"size{k}"), DimDynamic.DYNAMIC),
            hint=value,
        )
        for k, value in enumerate(values)
    ]
    return environment, symbols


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


def _as_python(expression: Any) -> str:
    return str(PythonPrinter().doprint(sympy.sympify(expression)))


def _compiled(text: str) -> Any:
    return compile(text, "<a condition on sizes>", "eval")


def _evaluated(code: Any, names: Mapping[str, int]) -> Any:
    return eval(code, {"math": math, "torch": torch, "__name__": __name__}, names)
