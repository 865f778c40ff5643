"""A kernel's stages as TVM tensor expressions, for the schedules of TVM's stock search space."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from tvm import te, tirx

from ..dsl import affine, algebra
from ..dsl.expr import TRUE, Expr, walk
from ..dsl.kernel import Kernel
from ..dsl.values import Stage, Value, identity_of
from .tir_expressions import Tir, constant, index


def _extreme(is_better: Callable[[Tir, Tir], Tir]) -> Callable[[Tir, Tir], Tir]:
    def pick(a: Tir, b: Tir) -> Tir:
        wins = is_better(a, b)
        return tirx.Select(
            tirx.Or(wins, tirx.isnan(a)) if "float" in str(a.ty.dtype) else wins, a, b
        )

    return pick


_OPERATIONS: dict[str, Callable[..., Tir]] = {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "div": tirx.Div,
    "neg": operator.neg,
    "lt": tirx.LT,
    "le": tirx.LE,
    "eq": lambda a, b: tirx.Not(tirx.isnan(a)) if a.same_as(b) else tirx.EQ(a, b),
    "max": _extreme(tirx.GT),
    "min": _extreme(tirx.LT),
    "nonnegative": lambda e: tirx.GE(e, index(0)),
    "zero": lambda e: tirx.EQ(e, index(0)),
    "and": lambda *terms: reduce(tirx.And, terms),
    "or": lambda *terms: reduce(tirx.Or, terms),
    "not": tirx.Not,
    "select": tirx.Select,
    "pow": tirx.power,
    "round": tirx.nearbyint,
    **{
        name: getattr(tirx, name)
        for name in (
            "abs",
            "exp",
            "log",
            "log1p",
            "sqrt",
            "rsqrt",
            "tanh",
            "sigmoid",
            "erf",
            "sin",
            "cos",
            "floor",
            "ceil",
            "trunc",
        )
    },
}
_MOST_STEPS = 4  # the stock space grows exponentially with them
_STRUCTURE = frozenset({"const", "var", "linear", "read", "cast"})
_COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


def has_te_form(kernel: Kernel) -> bool:
    """TE has no scatter, and TVM's passes would change the results of half types and of wrapping integers."""

    def is_supported(e: Expr) -> bool:
        wraps = (
            e.dtype.is_integer
            and e.op in ("add", "sub", "mul", "neg", "linear")
            and not e.hi < e.dtype.limits[1]
        )
        is_known = e.op in _OPERATIONS or e.op in _STRUCTURE or affine.is_division(e)
        return is_known and not wraps and e.dtype.working is e.dtype

    return len(kernel.steps) <= _MOST_STEPS and all(
        isinstance(stage, Stage)
        and stage.work
        and stage.dtype.itemsize > 1
        and all(map(is_supported, walk(stage.body, stage.where)))
        for stage in kernel.stages
    )


def te_function(kernel: Kernel) -> Tir:
    """An unscheduled PrimFunc that takes the kernel's arguments."""
    tensors: dict[Value, Any] = {
        value: te.placeholder(list(map(index, value.shape)), str(value.dtype), f"input{k}")
        for k, value in enumerate(kernel.inputs)
    }
    for k, stage in enumerate(kernel.stages):
        assert isinstance(stage, Stage)
        tensors[stage] = _computed(stage, tensors, f"stage{k}")
    return te.create_prim_func([tensors[value] for value in kernel.arguments])


def _computed(stage: Stage, tensors: Mapping[Value, Any], name: str) -> Any:
    def element(*indices: Tir) -> Tir:
        terms = [te.reduce_axis((index(0), index(n)), f"k{k}") for k, n in enumerate(stage.extents)]
        variables = dict(
            zip(stage.variables, (*indices, *(axis.var for axis in terms)), strict=True)
        )
        if not stage.reducer:
            return _lowered(stage.body, variables, tensors)
        identity = identity_of(stage.reducer, stage.dtype)
        combine = _OPERATIONS[_COMBINERS[stage.reducer]]
        reducer = te.comm_reducer(
            lambda a, b: combine(a, b), lambda _: constant(identity.value, stage.dtype)
        )
        return reducer(
            _lowered(algebra.select(stage.where, stage.body, identity), variables, tensors),
            axis=terms,
        )

    return te.compute(list(map(index, stage.shape)), element, name)


def _lowered(root: Expr, variables: Mapping[Expr, Tir], tensors: Mapping[Value, Any]) -> Tir:
    done: dict[Expr, Tir] = {}
    for node in walk(root):
        args = [done[arg] for arg in node.args]
        if node.op == "const":
            done[node] = constant(node.value, node.dtype)
        elif node.op == "var":
            done[node] = variables[node]
        elif node.op == "linear":
            terms = (arg * index(c) for c, arg in zip(node.value[0], args, strict=True))
            done[node] = sum(terms, index(node.value[1]))
        elif node.op == "cast":
            done[node] = tirx.Cast(str(node.dtype), args[0])
        elif node.op in ("floordiv", "mod"):
            done[node] = (tirx.floordiv if node.op == "floordiv" else tirx.floormod)(*args)
        elif node.op == "read":
            done[node] = tensors[node.value](*args)
            if (valid := algebra.inside(node.args, node.value.shape)) is not TRUE:
                done[node] = tirx.if_then_else(
                    _lowered(valid, variables, tensors), done[node], constant(0, node.dtype)
                )
        else:
            done[node] = _OPERATIONS[node.op](*args)
    return done[root]
