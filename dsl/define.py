"""From a user's lambda to stages: capture it, infer extents, prove it safe, and normalise."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..base.errors import ArgumentError, DTypeError, ShapeError
from ..base.origin import here
from ..base.settings import is_verifying
from .capture import Capture, ShapeHint, capturing, element, run_lambda
from .extents import infer_extents, sized_variable, with_extents
from .ir import affine, algebra
from .ir.dtypes import INT64, DType
from .ir.expr import TRUE, Expr, walk
from .ir.hoisting import Hoister
from .ir.operations import Op, Reducer
from .ir.values import Check, Input, Scatter, Shape, Value, mapped, stage_over
from .ir.verifier import Dialect, verify_expressions
from .safety import Safety, require_terms
from .scalar import as_scalar


@dataclass(frozen=True)
class Definition:
    """The values that a lambda defines, and the checks that must pass when they are computed."""

    values: list[Value]
    checks: list[Check]
    is_tuple: bool = False


@dataclass(frozen=True)
class _Resolved:
    axes: list[Expr]
    roots: list[Expr]
    where: Expr
    hoister: Hoister
    safety: Safety


def _resolve(
    capture: Capture, axes: Sequence[Expr], roots: Sequence[Expr], where: Expr
) -> _Resolved:
    if is_verifying():
        verify_expressions([*roots, where], Dialect.CAPTURED)
    extents = infer_extents(capture, roots, axes, [where])
    sites = [node for node in walk(*roots, where) if node in capture.sites]
    where, *sized = with_extents([where, *roots, *sites], extents)
    names = {sized_variable(var, n): capture.indices[var].name for var, n in extents.items()}
    names.pop(affine.integer(0), None)
    hoister = Hoister(capture.origin, names)
    origins = dict(zip(sized[len(roots) :], map(capture.sites.__getitem__, sites), strict=True))
    roots, safety = sized[: len(roots)], Safety(hoister, origins)
    require_terms(roots, capture.origin)
    if all(extents[axis] for axis in axes):
        safety.inspect(where)
        for root in roots:
            safety.inspect(root, where)
    # Now that they have been judged, reads of empty tensors can go.
    where, *roots = algebra.rewrite_all(
        [where, *roots], lambda e, args: algebra.read(e.value, args) if e.op is Op.READ else None
    )
    return _Resolved([sized_variable(v, extents[v]) for v in axes], roots, where, hoister, safety)


def define(f: Callable[..., Any], shape: ShapeHint) -> Definition:
    """The tensor, or tuple of tensors, whose element at `f`'s indices is `f(...)`."""
    capture = Capture(here())
    with capturing(capture):
        axes, result, _ = run_lambda(f, shape)
        parts = result if isinstance(result, tuple) else (result,)
        roots = [as_scalar(part).stored() for part in parts]
    resolved = _resolve(capture, axes, roots, TRUE)
    values: list[Value] = [resolved.hoister.stage(resolved.axes, root) for root in resolved.roots]
    return Definition(values, resolved.safety.checks, isinstance(result, tuple))


def define_scatter(
    base: Value,
    f: Callable[..., Any],
    shape: ShapeHint,
    where: Callable[..., Any] | None,
    reducer: Reducer,
) -> Definition:
    """`base`, with each value that `f` gives reduced into the element that it names."""
    capture = Capture(here())
    with capturing(capture):
        axes, result, condition = run_lambda(f, shape, where)
        roots = _scatter_roots(base, result)
    resolved = _resolve(capture, axes, roots, condition)
    hoister, loops = resolved.hoister, resolved.axes
    body, *indices = resolved.roots
    indices = [affine.saturated(index) for index in indices]
    if not all(var.extent for var in loops):
        return Definition([base], [])
    resolved.safety.require_inside(base, indices, resolved.where, capture.origin)
    numbered = dict(zip(loops, affine.variables(var.extent for var in loops), strict=True))
    condition = hoister.without_reductions(resolved.where, TRUE, loops)
    body, *indices = (
        algebra.substitute(hoister.without_reductions(e, condition, loops), numbered)
        for e in (body, *indices)
    )
    scatter = Scatter(
        shape=base.shape,
        dtype=body.dtype,
        origin=capture.origin,
        index_names=tuple(hoister.names.get(var, "") for var in loops),
        base=_converted(base, body.dtype),
        extents=tuple(var.extent for var in loops),
        indices=tuple(indices),
        body=body,
        where=algebra.substitute(condition, numbered),
        reducer=reducer,
    )
    return Definition([_converted(scatter, base.dtype)], resolved.safety.checks)


def _converted(value: Value, dtype: DType) -> Value:
    return value if value.dtype is dtype else mapped(value, algebra.cast(value.element, dtype))


def _scatter_roots(base: Value, result: Any) -> list[Expr]:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise ShapeError(
            "the function must return a pair: (the subscripts, the value to add there)"
        )
    key, term = result[0] if isinstance(result[0], tuple) else (result[0],), as_scalar(result[1])
    subscripts = [as_scalar(k) for k in key]
    if len(subscripts) != len(base.shape):
        raise ShapeError(
            f"a tensor of shape {base.shape} needs {len(base.shape)} subscripts, not {len(key)}"
        )
    if not all(subscript.dtype.is_integer for subscript in subscripts):
        raise DTypeError("a subscript must be an integer; use // in place of /, or .to(eg.int64)")
    if term.dtype.is_floating_point and not base.dtype.is_floating_point:
        raise DTypeError(f"cannot add {term.dtype} values into a tensor of {base.dtype}")
    body = algebra.cast(term.expr, base.dtype.working)
    return [body, *(algebra.cast(subscript.expr, INT64) for subscript in subscripts)]


def define_subscripts(
    source: Shape, f: Callable[..., Any], shape: ShapeHint
) -> tuple[Shape, tuple[Expr, ...], list[Check]]:
    """A view's shape, the subscripts at which it reads its source, and the checks that those need."""
    stand_in = Input(shape=source, dtype=INT64)
    capture = Capture(here())
    with capturing(capture):
        axes, key, _ = run_lambda(f, shape)
        capture.open += axes
        access = element(stand_in, key if isinstance(key, tuple | list) else (key,)).expr
    resolved = _resolve(capture, axes, [access], TRUE)
    stage = stage_over(resolved.axes, resolved.roots[0])
    if any(e.op is Op.REDUCE or (e.op is Op.READ and e.free) for e in walk(*stage.body.args)):
        raise ArgumentError("a view cannot look its subscripts up; use eg.compute for that")
    subscripts = stage.body.args or (affine.integer(0),) * len(source)
    return stage.shape, subscripts, resolved.safety.checks
