"""Makes a graph for one call out of a graph whose sizes change."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ....dsl.ir import affine, algebra
from ....dsl.ir.expr import Expr
from ....dsl.ir.lengths import evaluated
from ....dsl.ir.operations import Op
from ....dsl.ir.values import Computed, Scan, Scatter, Shape, Value, topological


def with_exact_sizes(roots: Iterable[Value], sizes: Sequence[int]) -> dict[Value, Value]:
    """Give each value that the roots need a counterpart, in which the symbols have these values."""
    new: dict[Value, Value] = {}

    def exact(shape: Shape) -> Shape:
        return tuple(evaluated(extent, sizes) for extent in shape)

    def rule(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        match node.op:
            case Op.VAR:
                return affine.variable(node.value.slot, *exact((node.extent,)), node.value.role)
            case Op.SIZE:
                return affine.integer(*exact((node.value,)))
            case Op.READ:
                return algebra.read(new[node.value], args)
        return None

    for value in topological(roots):
        own: Value
        if isinstance(value, Computed):
            own = replace(value.rewritten(rule), extents=exact(value.extents))
            if isinstance(own, Scatter):
                own = replace(own, base=new[own.base])
        else:
            own = value.with_operands(new.__getitem__)
        if isinstance(own, Scan):
            step = with_exact_sizes([*own.params, *own.results], sizes).__getitem__
            params, results = tuple(map(step, own.params)), tuple(map(step, own.results))
            own = replace(own, params=params, results=results, length=evaluated(own.length, sizes))  # type: ignore[arg-type]
        shape = exact(value.shape)
        new[value] = own if shape == own.shape else replace(own, shape=shape)
    return new
