"""Builds scans, and turns what one step computes into a value for all steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ...base.origin import Origin
from ...dsl.ir import affine, algebra
from ...dsl.ir.expr import Expr, Role
from ...dsl.ir.operations import Op
from ...dsl.ir.values import (
    Computed,
    Input,
    Scan,
    Scope,
    Stage,
    Value,
    stage_over,
    topological,
)

# From a scan's inputs for a stretch of its steps to its parts for that stretch.
RunChunk = Callable[[Sequence[Value]], list[Value]]


def placeholder(like: Value, sliced: bool = False) -> Input:
    """What one step sees of a carry, or, sliced, of a sequence."""
    return Input(shape=like.shape[sliced:], dtype=like.dtype, origin=like.origin, name=like.name)


def make_scan(
    carries: Mapping[Input, Value],
    sequences: Mapping[Input, Value],
    results: Sequence[Value],
    length: int,
    reverse: bool,
    origin: Origin,
    remark: str = "",
    only_if: Value | None = None,
) -> list[Value]:
    """Build a scan, and return its last carries and then its stacked outputs.

    Each mapping goes from a placeholder to the value that it stands for. The placeholders and the
    step must have been made in a scope of their own. What the results use that depends on no
    placeholder is computed once, outside the loop.
    """
    varying: dict[Value, Value] = {param: param for param in (*carries, *sequences)}
    shared: dict[Value, Input] = {}
    step = next(iter(varying)).scope

    def inside(value: Value) -> Value:
        if value in varying:
            return varying[value]
        return shared.get(value) or shared.setdefault(value, placeholder(value))

    for value in topological(results, stop=lambda v: not v.is_inside(step)):
        if value not in varying and (
            any(operand in varying for operand in value.operands) or _is_own_constant(value, step)
        ):
            varying[value] = value.with_operands(inside)
    own_results = tuple(map(inside, results))
    condition = only_if and inside(only_if)
    return Scan(
        only_if=condition,
        origin=origin,
        remark=remark,
        inputs=(*carries.values(), *sequences.values(), *shared),
        params=(*carries, *sequences, *shared.values()),
        results=own_results,
        carries=len(carries),
        sequences=len(sequences),
        length=length,
        reverse=reverse,
    ).parts()


def some_steps(
    scan: Scan, inputs: Sequence[Value], length: int, only_if: Value | None = None
) -> list[Value]:
    """Run the scan's step on other inputs, as a chunk of it, and return the parts."""
    chunk = replace(scan.renewed(), inputs=tuple(inputs), length=length, is_chunk=True, remark="")
    if only_if:
        param = placeholder(only_if)
        chunk = replace(
            chunk, inputs=(*inputs, only_if), params=(*scan.params, param), only_if=param
        )
    return chunk.parts()


def _is_own_constant(value: Value, step: Scope) -> bool:
    """Floats from outside the step stay there, as a gradient may be taken for them."""
    is_constant = isinstance(value, Computed) and not value.operands
    return is_constant and (value.is_inside(step) or not value.dtype.is_floating_point)


def over_steps(
    stage: Stage, length: int, element: Callable[[Value, Expr, Sequence[Expr]], Expr]
) -> Stage:
    """Give a stage of one step a first axis, over `length` steps.

    `element(operand, step, subscripts)` is what a read of that operand is in that step.
    """
    step = affine.variable(0, length, Role.SPARE)

    def redirect(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        return element(node.value, step, args) if node.op is Op.READ else None

    body, where = algebra.rewrite_all((stage.body, stage.where), redirect)
    names = {step: "t"} | dict(zip(stage.variables, stage.index_names, strict=False))
    whole = stage_over((step, *stage.axes), body, stage.reducer, stage.reduce_axes, where, names)
    return replace(whole, origin=stage.origin, name=stage.name, may_recompute=stage.may_recompute)


def view(source: Value, shape: Sequence[int], subscripts: Callable[..., Sequence[Expr]]) -> Stage:
    """The stage of that shape whose element at some axes is the source's at `subscripts(*axes)`."""
    body = algebra.read(source, subscripts(*affine.variables(shape)))
    return Stage(
        shape=tuple(shape), dtype=source.dtype, body=body, origin=source.origin, name=source.name
    )
