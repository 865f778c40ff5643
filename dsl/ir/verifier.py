"""Says what is well formed in each dialect. With `EINGRAD_VERIFY=1` it runs after every pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import Flag, auto
from typing import NamedTuple

from . import affine
from .algebra import conjuncts
from .dtypes import BOOL, FLOAT32, INT32, INT64, DType
from .expr import TRUE, Expr, Role, reads, walk
from .kernel import Kernel
from .lengths import capacities, capacity
from .operations import Op, Reducer
from .values import (
    Bundle,
    Computed,
    Custom,
    Input,
    Part,
    Scan,
    Scatter,
    Stage,
    Value,
    identity_of,
    is_filled,
    topological,
)


class Dialect(Flag):
    """The forms that a program takes, in order."""

    CAPTURED = auto()  # what a lambda gave: reductions nest, and extents are not known yet
    STAGED = auto()  # a graph of stages, with one reduction each. It can be differentiated.
    SIMPLIFIED = auto()  # the same, without what only differentiation needed
    SCHEDULED = auto()  # loops that load from flat memory
    LEGAL = auto()  # loops with only the operations that TVM gives our meaning


class IllFormedError(AssertionError):
    """A fault of the compiler's, and never of the user's."""


def require(holds: object, rule: str, culprit: object) -> None:
    if not holds:
        raise IllFormedError(f"{rule}: {culprit!r}")


@contextmanager
def blaming(pass_name: str) -> Iterator[None]:
    try:
        yield
    except IllFormedError as error:
        error.add_note(f"This was found after the pass {pass_name!r}.")
        raise


def _is_number(dtype: DType) -> bool:
    """Half types exist only in memory: arithmetic on them is done in float32."""
    return dtype is not BOOL and dtype.working is dtype


def _all_are(dtype: DType, args: Iterable[Expr]) -> bool:
    return all(arg.dtype is dtype for arg in args)


def _on_numbers(e: Expr) -> bool:
    return _is_number(e.dtype) and _all_are(e.dtype, e.args)


def _on_floats(e: Expr) -> bool:
    return e.dtype.is_floating_point and _on_numbers(e)


def _on_integers(e: Expr) -> bool:
    return e.dtype.is_integer and _on_numbers(e)


def _on_bools(e: Expr) -> bool:
    return _all_are(BOOL, (e, *e.args))


def _keeps_type(e: Expr) -> bool:
    return _all_are(e.dtype, e.args)


def _on_indices(e: Expr) -> bool:
    return _all_are(INT64, (e, *e.args))


def _compares(e: Expr) -> bool:
    dtype = e.args[0].dtype
    return e.dtype is BOOL and dtype.working is dtype and _all_are(dtype, e.args)


def _tests_index(e: Expr) -> bool:
    return e.dtype is BOOL and _all_are(INT64, e.args)


def _chooses(e: Expr) -> bool:
    return e.args[0].dtype is BOOL and _all_are(e.dtype, e.args[1:])


def _reads(e: Expr) -> bool:
    has_rank = len(e.args) == len(e.value.shape)
    return has_rank and e.dtype is e.value.dtype and _all_are(INT64, e.args)


def _loads(e: Expr) -> bool:
    return (e.dtype, e.args[0].dtype, e.args[1].dtype) == (e.value.dtype, INT64, BOOL)


class _Form(NamedTuple):
    arguments: int | None  # None for any number
    is_well_typed: Callable[[Expr], bool]
    dialects: Dialect


_EVERYWHERE = ~Dialect(0)
_GRAPHS = Dialect.CAPTURED | Dialect.STAGED | Dialect.SIMPLIFIED
_LOOPS = Dialect.SCHEDULED | Dialect.LEGAL
_UNTIL_LEGAL = ~Dialect.LEGAL


def _forms(ops: Iterable[Op], *form: object) -> dict[Op, _Form]:
    return dict.fromkeys(ops, _Form._make(form))


# `RESULT` is in no dialect: a schedule must have replaced it.
FORMS = {
    Op.CONST: _Form(
        0, lambda e: isinstance(e.value, float) == e.dtype.is_floating_point, _EVERYWHERE
    ),
    Op.VAR: _Form(0, _on_indices, _EVERYWHERE),
    Op.LINEAR: _Form(
        None, lambda e: _on_indices(e) and len(e.args) == len(e.value[0]), _EVERYWHERE
    ),
    Op.READ: _Form(None, _reads, _GRAPHS),
    Op.SIZE: _Form(0, _on_indices, _GRAPHS),
    **_forms((Op.NEG, Op.ABS), 1, _on_numbers, _EVERYWHERE),
    **_forms(
        (Op.ADD, Op.SUB, Op.MUL, Op.FLOORDIV, Op.MOD, Op.MAX, Op.MIN), 2, _on_numbers, _EVERYWHERE
    ),
    **_forms((Op.SQRT, Op.FLOOR, Op.CEIL, Op.ROUND, Op.TRUNC), 1, _on_floats, _EVERYWHERE),
    Op.DIV: _Form(2, _on_floats, _EVERYWHERE),
    **_forms((Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.RSQRT), 1, _on_floats, _UNTIL_LEGAL),
    **_forms((Op.TANH, Op.SIGMOID, Op.ERF, Op.SIN, Op.COS), 1, _on_floats, _UNTIL_LEGAL),
    **_forms((Op.POW, Op.ATAN2), 2, _on_floats, _UNTIL_LEGAL),
    **_forms((Op.LT, Op.LE, Op.EQ), 2, _compares, _EVERYWHERE),
    **_forms((Op.NONNEGATIVE, Op.ZERO), 1, _tests_index, _EVERYWHERE),
    **_forms((Op.AND, Op.OR), None, _on_bools, _EVERYWHERE),
    Op.NOT: _Form(1, _on_bools, _EVERYWHERE),
    **_forms(
        (Op.BITAND, Op.BITOR, Op.BITXOR, Op.SHL, Op.SHR, Op.LSHR), 2, _on_integers, _EVERYWHERE
    ),
    Op.SELECT: _Form(3, _chooses, _EVERYWHERE),
    Op.CAST: _Form(1, lambda e: e.dtype is not e.args[0].dtype, _EVERYWHERE),
    Op.BITCAST: _Form(1, lambda e: e.dtype.itemsize == e.args[0].dtype.itemsize, _EVERYWHERE),
    Op.DETACH: _Form(1, _keeps_type, Dialect.CAPTURED | Dialect.STAGED),
    Op.REDUCE: _Form(
        2, lambda e: (e.args[0].dtype, e.args[1].dtype) == (e.dtype, BOOL), Dialect.CAPTURED
    ),
    Op.EXTENT: _Form(0, _on_indices, Dialect.CAPTURED),
    Op.LOAD: _Form(2, _loads, _LOOPS),
    Op.FMA: _Form(3, _on_floats, _LOOPS),
    Op.PAIRED_FMA: _Form(
        3, lambda e: _all_are(INT32, e.args[:2]) and _all_are(FLOAT32, (e, e.args[2])), _LOOPS
    ),
    Op.SHUFFLE: _Form(2, _keeps_type, _LOOPS),
    Op.ANY: _Form(1, _on_bools, _LOOPS),
    Op.CALL: _Form(None, lambda e: isinstance(e.value, str), _LOOPS),
    **_forms((Op.TRUNCDIV, Op.TRUNCMOD), 2, _on_integers, Dialect.LEGAL),
    Op.SATURATE: _Form(
        1, lambda e: e.dtype is INT64 and e.args[0].dtype.is_floating_point, Dialect.LEGAL
    ),
    Op.LIBM: _Form(None, _on_floats, Dialect.LEGAL),
    Op.BRANCH: _Form(3, _chooses, Dialect.LEGAL),
}


def verify_expressions(roots: Sequence[Expr], dialect: Dialect) -> None:
    for e in walk(*roots):
        form = FORMS.get(e.op)
        require(
            form and dialect in form.dialects,
            f"the {dialect.name} dialect has no such operation",
            e,
        )
        assert form
        require(form.arguments in (None, len(e.args)), "wrong number of arguments", e)
        require(form.is_well_typed(e), "wrong types", e)
        if dialect is Dialect.LEGAL and e.op in (Op.FLOORDIV, Op.MOD, Op.MAX, Op.MIN):
            is_plain = e.dtype.is_integer if e.op in (Op.MAX, Op.MIN) else affine.is_division(e)
            require(is_plain, "TVM would give this another meaning", e)


def verify_variables(e: Expr, bound: Collection[Expr]) -> None:
    is_closed = all(var in bound or var.value.role is Role.LANE for var in e.free)
    require(is_closed, "a variable is used outside its loop", e)


def verify_graph(
    roots: Sequence[Value], inputs: Collection[Value], dialect: Dialect, verified: set[Value]
) -> None:
    """Check all that `roots` need. Values never change, so those in `verified` are passed over."""
    given = set(inputs)
    for value in topological(roots, stop=verified.__contains__):
        if value in verified:
            continue
        if isinstance(value, Input):
            require(value in given, "an input is not one of the program's", value)
        elif isinstance(value, Computed):
            _verify_computed(value, dialect)
        elif isinstance(value, Part):
            assert isinstance(value.bundle, Bundle)
            shape, dtype = value.bundle.layouts[value.position]
            is_alike = (capacities(value.shape), value.dtype) == (capacities(shape), dtype)
            require(is_alike, "a part differs from its result", value)
        elif isinstance(value, Scan):
            _verify_scan(value)
        else:
            require(isinstance(value, Custom) and dialect is Dialect.STAGED, "no such value", value)
        verified.add(value)


def _verify_computed(value: Computed, dialect: Dialect) -> None:
    verify_expressions(value.expressions, dialect)
    for e in value.expressions:
        verify_variables(e, value.variables)
    require(value.body.dtype is value.dtype, "the body has another type than its value", value)
    require(value.where.dtype is BOOL, "a condition is no bool", value)
    require(not any(isinstance(v, Bundle) for v in value.operands), "a bundle is read whole", value)
    if value.reducer is Reducer.LOGSUMEXP:
        require(dialect is Dialect.STAGED, "logsumexp has not been written out", value)
    if isinstance(value, Scatter):
        is_alike = (value.base.shape, value.base.dtype) == (value.shape, value.dtype)
        require(is_alike and value.reducer, "a scatter must reduce into its like", value)
        require(value.reducer is not Reducer.PROD, "a scatter cannot multiply", value)
        if value.reducer is Reducer.LOGSUMEXP:
            is_empty = is_filled(value.base, identity_of(value.reducer, value.dtype))
            require(is_empty, "a scattered logsumexp must start from no terms", value)
        has_rank = len(value.indices) == len(value.shape)
        require(has_rank and _all_are(INT64, value.indices), "wrong subscripts", value)
    elif isinstance(value, Stage):
        is_plain = not value.extents and value.where is TRUE
        require(value.reducer or is_plain, "only a reduction has terms", value)
        is_part = set(conjuncts(value.zeroed)).issubset(conjuncts(value.where))
        require(is_part, "what is zeroed must be a part of `where`", value)
        is_on_axes = value.domain.dtype is BOOL and value.domain.free.issubset(value.axes)
        require(is_on_axes, "a domain must be a condition on the axes", value)


def _verify_scan(scan: Scan) -> None:
    require(len(scan.params) == len(scan.inputs), "a scan needs an input for each parameter", scan)
    for k, (param, given) in enumerate(zip(scan.params, scan.inputs, strict=True)):
        steps = (
            (capacity(scan.length),) if scan.carries <= k < scan.carries + scan.sequences else ()
        )
        fits = (given.size, given.dtype) == (math.prod(steps) * param.size, param.dtype)
        require(fits, "an input does not fit its parameter", given)
    for param, result in zip(scan.params[: scan.carries], scan.results, strict=False):
        require(
            (param.shape, param.dtype) == (result.shape, result.dtype), "a carry changes", result
        )
    # A body is simplified only when it gets a plan of its own.
    verify_graph(scan.results, scan.params, Dialect.STAGED, set())


def verify_kernel(kernel: Kernel) -> None:
    """Check what `Step` and `Kernel` promise to the schedules."""
    for axis in kernel.shared_axes:
        for step, var in zip(kernel.steps, axis, strict=True):
            require(
                var.free and var in step.leader.variables, "a step lacks a shared axis", step.leader
            )
    step_of: dict[Value, int] = {}
    own = set(kernel.stages)
    for number, step in enumerate(kernel.steps):
        for stage in step.stages:
            is_follower = isinstance(stage, Stage) and not stage.reducer
            is_in_nest = stage is step.leader or (is_follower and stage.shape == step.leader.shape)
            require(is_in_nest, "a stage does not fit the loops of its step", stage)
            for access in (access for access in stage.reads if access.value in own):
                require(access.value in step_of, "a stage is read before it is computed", stage)
                source = step_of[access.value]
                if source == number:
                    require(access.args == stage.axes, "a step reads itself elsewhere", stage)
                    continue
                for axis in kernel.shared_axes:
                    if kernel.is_streamed and _is_shift(kernel, access.value, axis):
                        continue
                    position = access.args[axis[source].value.slot :][:1]
                    require(position == (axis[number],), "a read leaves its tile", stage)
            step_of[stage] = number
    if kernel.is_streamed:
        _verify_shifts(kernel)


def _is_shift(kernel: Kernel, value: Value, axis: Sequence[Expr]) -> bool:
    return axis == kernel.shared_axes[-1] and kernel.shifts.get(value) is value


def _verify_shifts(kernel: Kernel) -> None:
    """Whatever depends on a moving shift must be a multiple of `exp(-shift)`, and end in a sum."""
    shifts = kernel.shifts

    def moves(e: Expr) -> bool:
        return any(access.value in shifts for access in reads(e))

    def is_multiple(e: Expr, shift: Value) -> bool:
        moving = [arg for arg in e.args if moves(arg)]
        match e.op:
            case Op.READ:
                return shifts[e.value] is shift and e.value is not shift
            case Op.EXP if e.args[0].op is Op.SUB:
                score, subtracted = e.args[0].args
                return subtracted.op is Op.READ and subtracted.value is shift and not moves(score)
            case Op.CAST:
                return is_multiple(e.args[0], shift)
            case Op.SELECT if moving == [e.args[1]] and e.args[2].value == 0:
                return is_multiple(e.args[1], shift)
        return e.op is Op.MUL and len(moving) == 1 and is_multiple(moving[0], shift)

    for step, var in zip(kernel.steps, kernel.shared_axes[-1], strict=True):
        for stage in (stage for stage in step.stages if stage in shifts):
            if shifts[stage] is stage:
                require(step.leader.reducer is Reducer.MAX, "a shift follows no maximum", stage)
                continue
            is_scaled = is_multiple(stage.body, shifts[stage]) and not moves(stage.where)
            require(is_scaled, "a stage cannot be scaled when its shift moves", stage)
            is_sum = stage.reducer is Reducer.SUM and var not in stage.axes
            is_inside = not stage.reducer and stage not in kernel.outputs
            require(is_sum or is_inside, "a moving shift is seen from outside", stage)
