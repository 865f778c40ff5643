"""Infers the range of every index from the reads that use it. Nothing is guessed."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..base.errors import BoundsError, ShapeError
from .capture import Capture, describe
from .ir import affine, algebra
from .ir.conditions import bound_on
from .ir.dtypes import BOOL
from .ir.expr import UNKNOWN_EXTENT, Expr, in_order, make, walk
from .ir.lengths import are_equal
from .ir.operations import Op
from .ir.printing import format_expr


@dataclass(frozen=True)
class _Use:
    """One subscript of one read."""

    access: Expr
    axis: int
    subscript: Expr
    in_branch: bool

    @property
    def size(self) -> int:
        return self.access.value.shape[self.axis]  # type: ignore[no-any-return]


def with_extents(roots: Sequence[Expr], extents: Mapping[Expr, int]) -> list[Expr]:
    """The expressions in normal form, with the given extents on their variables."""
    sized = {var: sized_variable(var, extent) for var, extent in extents.items()}

    def rule(node: Expr, args: tuple[Expr, ...]) -> Expr:
        if node.op is Op.VAR:
            return sized.get(node, node)
        if node.op is Op.EXTENT and node.value in extents:
            return affine.integer(extents[node.value])
        if node.op is Op.READ:
            # Kept even if the tensor is empty, for the bounds proof to find.
            return make(Op.READ, tuple(map(affine.saturated, args)), node.dtype, node.value)
        if node.op is Op.REDUCE:
            variables = tuple(sized.get(var, var) for var in node.value[1])
            return make(Op.REDUCE, args, node.dtype, (node.value[0], variables))
        return algebra.rebuild(node, args)

    return algebra.rewrite_all(roots, rule)


def sized_variable(var: Expr, extent: int) -> Expr:
    return affine.variable(var.value.slot, extent, var.value.role)


def infer_extents(
    capture: Capture, roots: Sequence[Expr], axes: Sequence[Expr], conditions: Sequence[Expr] = ()
) -> dict[Expr, int]:
    """The extent of each index in `axes`, and of each that a reduction in `roots` binds."""
    bound = (v for node in walk(*roots, *conditions) if node.op is Op.REDUCE for v in node.value[1])
    wanted = list(dict.fromkeys((*axes, *bound)))
    given = {v: extent for v in wanted if (extent := capture.indices[v].extent) is not None}
    extents = dict(given)
    uses = list(_uses(roots))
    plain = [use for use in uses if not use.in_branch]

    for var in wanted:
        alone = [use for use in plain if use.subscript is var]
        if alone and var not in given:
            extents[var] = _agreed_size(capture, var, alone)
    while len(extents) < len(wanted):
        found = _largest_ranges(capture, plain, extents) or _sizes_in_branches(
            capture, uses, extents
        )
        if not found:
            index = capture.indices[next(var for var in wanted if var not in extents)]
            raise ShapeError(
                f"cannot infer the extent of index {index.name}: no read outside a branch of "
                "eg.where limits it; pass shape=, with None for the sizes that can be inferred",
                index.origin,
            )
        extents |= found
    return extents


def _uses(roots: Sequence[Expr]) -> Iterator[_Use]:
    seen: set[tuple[Expr, bool]] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, in_branch = item = stack.pop()
        if item in seen:
            continue
        seen.add(item)
        if node.op is Op.READ:
            for axis, subscript in enumerate(with_extents(node.args, {})):
                yield _Use(node, axis, subscript, in_branch)
        args = node.args[:1] if node.op is Op.REDUCE else node.args
        for position, arg in reversed(list(enumerate(args))):
            stack.append((arg, in_branch or (node.op is Op.SELECT and position > 0)))


def _agreed_size(capture: Capture, var: Expr, uses: Sequence[_Use]) -> int:
    first = uses[0]
    for use in uses:
        if not are_equal(use.size, first.size):
            raise ShapeError(
                f"index {capture.indices[var].name} runs over axis {first.axis} of "
                f"{describe(first.access.value)} and over axis {use.axis} of "
                f"{describe(use.access.value)}, but {first.size} is not {use.size}; make the sizes "
                "agree, write 0 for an axis of size 1, or pass shape=",
                capture.sites.get(use.access),
            )
    return first.size


def _sizes_in_branches(
    capture: Capture, uses: Sequence[_Use], extents: Mapping[Expr, int]
) -> dict[Expr, int]:
    found = {}
    guarded = [use for use in uses if use.in_branch and not _from_data(use.subscript)]
    for var in in_order({var for use in guarded for var in use.subscript.free} - extents.keys()):
        own = [use for use in guarded if var in use.subscript.free]
        if all(use.subscript is var for use in own):
            found[var] = _agreed_size(capture, var, own)
    return found


def _from_data(subscript: Expr) -> bool:
    return any(node.op in (Op.READ, Op.REDUCE, Op.EXTENT) for node in walk(subscript))


def _largest_ranges(
    capture: Capture, uses: Sequence[_Use], extents: Mapping[Expr, int]
) -> dict[Expr, int]:
    """For each subscript with one unknown index, the largest range that stays in bounds."""
    found: dict[Expr, int] = {}
    for use in uses:
        unknown = use.subscript.free - extents.keys()
        if len(unknown) != 1 or _from_data(use.subscript):
            continue
        (var,) = unknown
        if _fits(use, {**extents, var: UNKNOWN_EXTENT // 2}) or _wraps(use.subscript, var):
            continue
        fitting = _solved_range(use, var, extents)
        if fitting is None:
            fitting = _searched_range(use, var, extents)
        if not fitting and use.size:
            raise BoundsError(
                f"{format_expr(use.subscript, capture.names)} leaves axis {use.axis} of "
                f"{describe(use.access.value)} even when {capture.indices[var].name} is 0; "
                "shift the subscript, or guard the read with eg.where and pass shape=",
                capture.sites.get(use.access),
            )
        found[var] = min(fitting, found.get(var, fitting))
    return found


def _solved_range(use: _Use, var: Expr, extents: Mapping[Expr, int]) -> int | None:
    """The range in closed form, which lengths need. There is one for a stride, or a quotient of one."""
    (index,) = with_extents([use.subscript], {v: extents[v] for v in use.subscript.free - {var}})
    size = use.size
    if index.op is Op.FLOORDIV and (division := affine.as_division(index)):
        index, size = division[0], size * division[1]
    if not (bound := bound_on(var, make(Op.ZERO, (index,), BOOL))):
        return None
    stride, (first, last) = bound[0], bound[1].ends
    room = size - 1 - last if stride > 0 else first
    return room // abs(stride) + 1 if first >= 0 and last < size else 0


def _searched_range(use: _Use, var: Expr, extents: Mapping[Expr, int]) -> int:
    """By bisection, as a longer range never fits better."""
    fitting, too_long, size = 0, UNKNOWN_EXTENT // 2, operator.index(use.size)
    while too_long - fitting > 1:
        middle = min((fitting + too_long) // 2, 2 * fitting + size + 1)
        if _fits(use, {**extents, var: middle}):
            fitting = middle
        else:
            too_long = middle
    return fitting


def _wraps(subscript: Expr, var: Expr) -> bool:
    """Whether `var` appears only under `%`, which sets no extent."""
    return var not in walk(subscript, stop=lambda node: node.op is Op.MOD)


def _fits(use: _Use, extents: Mapping[Expr, int]) -> bool:
    (subscript,) = with_extents([use.subscript], {v: extents[v] for v in use.subscript.free})
    first, last = subscript.ends
    return first >= 0 and last < use.size
