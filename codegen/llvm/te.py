"""A kernel's stages as TVM tensor expressions, for the schedules of TVM's stock search space.

TVM gets to see the loops, the subscripts and the reductions. All other arithmetic is `Opaque`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tvm import te, tirx

from ...dsl.ir import affine, algebra
from ...dsl.ir.dtypes import INT64
from ...dsl.ir.expr import Expr
from ...dsl.ir.kernel import Kernel
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.scan_kernel import ScanKernel
from ...dsl.ir.values import Stage, Value, identity_of
from ...schedules.nest import accumulator_type_for
from ..expressions import Expressions
from ..tir import Tir, index
from .expressions import constant
from .opaque import Opaque

_MOST_STEPS = 4  # the stock space grows exponentially with them


def _extreme(is_better: Callable[[Tir, Tir], Tir]) -> Callable[[Tir, Tir], Tir]:
    def pick(a: Tir, b: Tir) -> Tir:
        wins = is_better(a, b)
        return tirx.Select(
            tirx.Or(wins, tirx.isnan(a)) if "float" in str(a.ty.dtype) else wins, a, b
        )

    return pick


_COMBINERS = {
    Reducer.SUM: tirx.Add,
    Reducer.PROD: tirx.Mul,
    Reducer.MAX: _extreme(tirx.GT),
    Reducer.MIN: _extreme(tirx.LT),
}
_INDEX_OPERATIONS = {
    Op.FLOORDIV: tirx.floordiv,
    Op.MOD: tirx.floormod,
    Op.MIN: tirx.Min,
    Op.MAX: tirx.Max,
}


def has_te_form(kernel: Kernel) -> bool:
    """TE has no scatter, and TVM's passes would change the results of half types."""
    return (
        not isinstance(kernel, ScanKernel)
        and not kernel.is_streamed  # TE would store what it is there to avoid
        and len(kernel.steps) <= _MOST_STEPS
        and all(isinstance(s, Stage) and s.work and s.dtype.itemsize > 1 for s in kernel.stages)
        and all(s.reads for s in kernel.stages if s.reducer)  # TVM takes another for a constant
        and all(value.dtype.working is value.dtype for value in (*kernel.inputs, *kernel.stages))
    )


def te_function(kernel: Kernel, opaque: Opaque | None = None) -> Tir:
    """An unscheduled PrimFunc that takes the kernel's arguments. To build it, keep `opaque`."""
    opaque = opaque or Opaque()
    tensors: dict[Value, Any] = {
        value: te.placeholder(list(map(index, value.shape)), str(value.dtype), f"input{k}")
        for k, value in enumerate(kernel.inputs)
    }
    for k, stage in enumerate(kernel.stages):
        assert isinstance(stage, Stage)
        tensors[stage] = _computed(stage, tensors, opaque, f"stage{k}")
    return te.create_prim_func([tensors[value] for value in kernel.arguments])


def _computed(stage: Stage, tensors: Mapping[Value, Any], opaque: Opaque, name: str) -> Any:
    term = stage.body
    if stage.reducer:
        term = algebra.select(stage.where, term, identity_of(stage.reducer, stage.dtype))
        # Tiling keeps a contraction's totals short, and nothing does so for another sum.
        if not (stage.reducer is Reducer.SUM and stage.body.op is Op.MUL):
            terms = stage.work // stage.size
            term = algebra.cast(term, accumulator_type_for(stage.reducer, stage.body, terms))
    term = algebra.rewrite(term, _kept_inside)

    def element(*indices: Tir) -> Tir:
        axes = [te.reduce_axis((index(0), index(n)), f"k{k}") for k, n in enumerate(stage.extents)]
        variables = dict(zip(stage.variables, (*indices, *(a.var for a in axes)), strict=True))
        lower = _Subscripts(variables, tensors, opaque)
        if not stage.reducer:
            return lower(term)
        identity = constant(identity_of(stage.reducer, term.dtype).value, term.dtype)
        reducer = te.comm_reducer(lambda a, b: _COMBINERS[stage.reducer](a, b), lambda _: identity)
        fuses = stage.reducer is Reducer.SUM and term.op is Op.MUL and term.dtype.is_floating_point
        return reducer(tirx.Mul(*map(lower, term.args)) if fuses else lower(term), axis=axes)

    shape = list(map(index, stage.shape))
    result = te.compute(shape, element, name)
    if term.dtype is stage.dtype:
        return result
    return te.compute(shape, lambda *i: tirx.Cast(str(stage.dtype), result(*i)), f"{name}_rounded")


def _kept_inside(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
    """Zero outside the tensor, with no branch: LLVM would make its own masked loads of those."""
    if node.op is not Op.READ:
        return None
    shape = node.value.shape
    nearest = [
        affine.smaller(affine.larger(subscript, affine.integer(0)), affine.integer(size - 1))
        for subscript, size in zip(args, shape, strict=True)
    ]
    return algebra.masked(algebra.inside(args, shape), algebra.read(node.value, nearest))


class _Subscripts(Expressions):
    """Lowers only what TVM's analysis must understand, and leaves all else to `Opaque`."""

    lazy = frozenset(Op)

    def __init__(
        self, variables: Mapping[Expr, Tir], tensors: Mapping[Value, Any], opaque: Opaque
    ) -> None:
        def read(node: Expr, lower: Expressions) -> Tir:
            return tensors[node.value](*map(lower, node.args))

        super().__init__((), read, lambda value: value)
        self._variables, self._opaque = variables, opaque

    def lower(self, node: Expr) -> Tir:
        op, is_index = node.op, node.dtype is INT64
        if node in self._variables:
            return self._variables[node]
        if affine.is_division(node) or (op in (Op.MIN, Op.MAX) and is_index):
            return _INDEX_OPERATIONS[op](*map(self, node.args))
        is_affine = (op is Op.CONST and is_index) or (op is Op.LINEAR and affine.is_safe(node))
        if is_affine or op is Op.READ:
            return super().lower(node)
        return self._opaque.call(node, self)
