"""Takes a streamed kernel apart, and says whether a warp can keep all that it passes on in registers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto

from ....dsl.ir import affine, algebra
from ....dsl.ir.dtypes import FLOAT32
from ....dsl.ir.expr import TRUE, ZERO, Expr, reads
from ....dsl.ir.kernel import Kernel, Step
from ....dsl.ir.operations import Op, Reducer
from ....dsl.ir.values import Computed
from ...tiling import Axis, Tiling
from ..builder import GpuBuilder
from ..multipliers import half_parts

WIDEST = 256  # features of a product, be they summed or carried


class Role(Enum):
    SCORES = auto()  # a product with an element for each row and column
    ELEMENTS = auto()  # arithmetic on those
    ROW_TOTAL = auto()  # a reduction of them along each row
    CARRIED = auto()  # a sum along each row, of them times a matrix


class Unsuited(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Part:
    """A step, in the frame's variables. All of its own count as one, `feature`.

    A product's `left` factor varies with the row, and its `right` one with the column alone. Each is a sum
    of parts in a half type.
    """

    step: Step
    role: Role
    position: dict[Expr, Expr]
    feature: Expr = ZERO
    left: tuple[Expr, ...] = ()
    right: tuple[Expr, ...] = ()

    @property
    def leader(self) -> Computed:
        return self.step.leader

    def framed(self, e: Expr) -> Expr:
        return algebra.substitute(e, self.position)

    @property
    def where(self) -> Expr:
        return self.framed(self.leader.where)

    @property
    def is_reduction(self) -> bool:
        return self.role in (Role.ROW_TOTAL, Role.CARRIED)


class Frame:
    """Here a *row* is a value of the axis that blocks divide, and a *column* one of the streamed axis."""

    def __init__(self, builder: GpuBuilder, kernel: Kernel, tiling: Tiling) -> None:
        """Raises `Unsuited` if some step has none of the roles."""
        self._builder, self.kernel = builder, kernel
        self.variables: dict[Axis, Expr] = {
            axis: builder.var(axis[0].extent) for axis in kernel.shared_axes
        }
        self.row, self.column = self.variables[tiling.blocked], self.variables[tiling.streamed]
        self._features: dict[int, Expr] = {}  # equal operands of two products then look alike
        self.parts = [self._part(number, step) for number, step in enumerate(kernel.steps)]
        if not self.having(Role.SCORES):
            raise Unsuited

    def having(self, role: Role) -> list[Part]:
        return [part for part in self.parts if part.role is role]

    def _part(self, number: int, step: Step) -> Part:
        leader = step.leader
        position = {axis[number]: var for axis, var in self.variables.items()}
        kept, summed = (
            [var for var in group if var.free and var not in position]
            for group in (leader.axes, leader.variables[len(leader.axes) :])
        )
        axes = {position.get(var) for var in leader.axes}
        is_tile = self.column in axes
        if self.row not in axes or (kept if is_tile else summed):
            raise Unsuited
        if not (own := kept or summed):
            return Part(step, Role.ELEMENTS if is_tile else Role.ROW_TOTAL, position)
        extents = [var.extent for var in own]
        if (width := math.prod(extents)) > WIDEST:
            raise Unsuited
        feature = self._features.setdefault(width, self._builder.var(width))
        position |= zip(own, affine.unflatten(feature, extents), strict=True)
        part = Part(step, Role.SCORES if is_tile else Role.CARRIED, position, feature)
        left, right = self._factors(part)
        return Part(step, part.role, position, feature, tuple(left), tuple(right))

    def _factors(self, part: Part) -> tuple[list[Expr], list[Expr]]:
        leader, body = part.leader, part.framed(part.leader.body)
        if not (leader.reducer is Reducer.SUM and body.op is Op.MUL and body.dtype is FLOAT32):
            raise Unsuited
        left, right = sorted(body.args, key=lambda factor: self.row not in factor.free)
        is_scores = part.role is Role.SCORES
        staged = reads(right, *[left] * is_scores)
        if (
            self.row in right.free
            or (self.column if is_scores else part.feature) in left.free
            or (part.where is not TRUE if is_scores else part.feature in part.where.free)
            or any(access.value in self.kernel.stages for access in staged)
            or not (halves := half_parts(left, right, self._builder.works_in_half))
        ):
            raise Unsuited
        return halves
