"""Lays out the operands of plain products as tensor cores want them: as matrices, of whole vectors.

An operand whose rows and depth are mixed, as attention's heads are, is stored with its axes sorted. A large
product with a side such as a vocabulary of 50,257 is padded, and so is what comes before and after it.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from ....base.integers import rounded_up
from ....dsl.ir import affine, algebra
from ....dsl.ir.expr import TRUE, Expr, point_count
from ....dsl.ir.lengths import is_ragged, least
from ....dsl.ir.operations import Op, Reducer
from ....dsl.ir.values import Stage, Value, mapped
from .storage import proper, reordered

_VECTOR = 8  # elements of a half type
_LINE, _LEAST_IN_LINES = 64, 1024  # a side so long can afford whole lines of the cache
_LEAST_SIDE, _LEAST_WORK = 64, 1 << 27  # below these, copying an operand would not pay


def _factors(stage: Value) -> list[Expr]:
    """The two reads that it multiplies, if it is a sum of such products and no more."""
    if not (isinstance(stage, Stage) and stage.contraction) or stage.sweep:
        return []
    is_plain = stage.where is stage.domain is TRUE and stage.reducer is Reducer.SUM
    if not is_plain or stage.body.op is not Op.MUL or not stage.dtype.is_floating_point:
        return []
    factors = [e.args[0] if e.op is Op.CAST else e for e in stage.body.args]
    return factors if all(e.op is Op.READ for e in factors) else []


def _odd_variables(product: Stage, factors: Sequence[Expr]) -> set[Expr]:
    """Those along which memory runs, and that it pays to make a whole number of vectors long."""
    roles = product.contraction
    assert roles
    sides = map(point_count, (roles.rows, roles.columns, product.reduce_axes))
    are_halves = all(e.dtype.working is not e.dtype for e in factors)
    if not are_halves or product.work < _LEAST_WORK or min(sides) < _LEAST_SIDE:
        return set()
    lasts = (e.args[-1] for e in (product.element, *factors))
    return {
        var
        for var in lasts
        if var.op is Op.VAR
        and not is_ragged(var.extent)
        and var.extent % _VECTOR
        and all(
            index is var and size == var.extent
            for e in factors
            for index, size in zip(e.args, e.value.shape, strict=True)
            if var in index.free
        )
    }


def _sorted_axes(product: Stage, access: Expr) -> list[int]:
    """The operand's axes, with those of the depth together. Empty if they are so already."""
    kinds = {
        k: index.free <= set(product.reduce_axes)
        for k, index in enumerate(access.args)
        if index.free
    }
    is_mixed = any(not kinds[k] and access.args[k].free & set(product.reduce_axes) for k in kinds)
    runs = [kind for kind, _ in itertools.groupby(kinds.values())]
    if is_mixed or len(runs) <= 2 or (product.contraction and product.contraction.batch):
        return []
    return sorted(range(len(access.args)), key=lambda k: kinds.get(k) is runs[-1])


def _padded(stage: Stage, variables: Collection[Expr]) -> tuple[Stage, Expr]:
    """The stage with longer loops, and the condition that says where its old ones ran."""
    longer = {
        var: affine.variable(
            var.value.slot,
            rounded_up(var.extent, _LINE if var.extent >= _LEAST_IN_LINES else _VECTOR),
        )
        for var in variables
    }
    body, where, domain = algebra.substitute_all(stage.expressions, longer)
    shape, extents = (
        tuple(longer.get(var, var).extent for var in group)
        for group in (stage.axes, stage.reduce_axes)
    )
    is_old = (affine.less(new, affine.integer(old.extent)) for old, new in longer.items())
    padded = replace(stage, shape=shape, extents=extents, body=body, where=where, domain=domain)
    return padded, algebra.all_of(is_old)


class Matrices:
    """Gives each stage in turn, operands first, its layout. `order` has all the values as they were."""

    def __init__(self, order: Sequence[Value]) -> None:
        self._odd: dict[Value, set[Expr]] = {}  # of each product that is to be padded
        self._zeros_wanted: dict[Value, set[int]] = defaultdict(set)  # along these axes of operands
        self._order_wanted: dict[Value, list[int]] = {}
        for product in order:
            if isinstance(product, Stage) and (factors := _factors(product)):
                self._odd[product] = odd = _odd_variables(product, factors)
                for access in factors:
                    self._zeros_wanted[access.value].update(_axes_at(access, odd))
                    if not odd and (axes := _sorted_axes(product, access)):
                        self._order_wanted.setdefault(access.value, axes)
        self._longer: dict[Value, set[int]] = {}  # the padded axes of each new stage
        self._with_zeros: set[Value] = set()  # those whose padding is zeros, and not just anything

    def element(self, old: Value, stage: Stage, is_fixed: bool) -> Expr | None:
        """A read that gives the stage's element, if its layout is to change."""
        if odd := self._odd.get(old):
            return self._padded_product(stage, odd)
        if stage.reducer:
            return self._with_whole_vectors_of_terms(stage)
        if is_fixed:
            return None
        if wanted := self._zeros_wanted.get(old):
            return algebra.read(self._zero_padded(stage, wanted), stage.axes)
        if order := self._order_wanted.get(old):
            axes = proper([stage.axes[k] for k in order])
            return algebra.read(reordered(stage, axes, ()), axes)
        followed = (e for e in stage.reads if e.args == stage.axes)
        if odd := {var for access in followed for var in self._in_padding(access)}:
            return self._noted(_padded(stage, odd)[0], stage)
        return None

    def _in_padding(self, access: Expr) -> list[Expr]:
        """The variables that could go on into the padding of what it reads."""
        pairs = (
            (access.args[k], access.value.shape[k]) for k in self._longer.get(access.value, ())
        )
        return [
            var
            for var, size in pairs
            if var.op is Op.VAR and size - _LINE < least(var.extent) == var.capacity < size
        ]

    def _noted(self, padded: Stage, stage: Stage) -> Expr:
        self._longer[padded] = {k for k, size in enumerate(stage.shape) if padded.shape[k] != size}
        return algebra.read(padded, stage.axes)

    def _zero_padded(self, stage: Stage, axes: Collection[int]) -> Stage:
        padded, is_old = _padded(stage, [stage.axes[k] for k in axes])
        padded = replace(padded, body=algebra.masked(is_old, padded.body), domain=TRUE)
        self._noted(padded, stage)
        self._with_zeros.add(padded)
        return padded

    def _padded_product(self, stage: Stage, odd: set[Expr]) -> Expr | None:
        if not (factors := _factors(stage)):  # a read of it has gained a condition
            return None
        copies = {}
        for access in factors:
            source, axes = access.value, _axes_at(access, odd)
            missing = [k for k in axes if source.shape[k] == access.args[k].extent]
            if len(missing) < len(axes) and source not in self._with_zeros:
                return None
            if missing:
                copy = replace(
                    mapped(source, source.element), origin=stage.origin, order=stage.order
                )
                copies[access] = algebra.read(self._zero_padded(copy, missing), access.args)
        product = replace(stage, body=algebra.replace(stage.body, copies))
        return self._noted(_padded(product, odd)[0], stage)

    def _with_whole_vectors_of_terms(self, stage: Stage) -> Expr | None:
        along = {var for access in stage.reads for var in self._in_padding(access)}
        if stage.contraction or not (odd := along.intersection(stage.reduce_axes)):
            return None
        padded, is_old = _padded(stage, odd)
        return replace(padded, where=algebra.both(padded.where, is_old)).element


def _axes_at(access: Expr, variables: Collection[Expr]) -> list[int]:
    return [k for k, index in enumerate(access.args) if index in variables]
