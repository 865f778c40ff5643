"""Where in flat memory a kernel finds each tensor, or the box of it that a tile needs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..dsl.ir import affine, algebra
from ..dsl.ir.expr import TRUE, ZERO, Expr
from ..dsl.ir.kernel import Kernel
from ..dsl.ir.lengths import has_ragged_rows
from ..dsl.ir.operations import Op
from ..dsl.ir.supplied import supplied
from ..dsl.ir.values import Shape, Value
from .loops import Buffer, Pointer, Store, load

# For some of a step's variables, the start and the length of the range that they run over.
Boxes = Mapping[Expr, tuple[Expr, int]]
Aliases = Mapping[int, int]  # from an output's argument number to the input that it overwrites


@dataclass(frozen=True)
class Placement:
    """Where a box of a tensor is kept: `shape` elements along each axis, from `corner` on."""

    pointer: Pointer
    shape: Shape
    corner: tuple[Expr, ...] = ()

    def _local(self, indices: Sequence[Expr]) -> Sequence[Expr]:
        return list(map(affine.minus, indices, self.corner)) if self.corner else indices

    def address(self, indices: Sequence[Expr]) -> Expr:
        return affine.without_mod(affine.flat_index(self._local(indices), self.shape))

    def load(self, indices: Sequence[Expr]) -> Expr:
        return self.pointer.load(
            self.address(indices), algebra.inside(self._local(indices), self.shape)
        )

    def store(self, indices: Sequence[Expr], value: Expr) -> Store:
        return self.pointer.store(self.address(indices), value)


@dataclass(frozen=True)
class _EndToEnd(Placement):
    """An array whose rows follow each other at this call's `lengths`, so no store may overrun one."""

    lengths: tuple[Expr, ...] = ()

    def address(self, indices: Sequence[Expr]) -> Expr:
        strides = (self.lengths[axis + 1 :] for axis in range(len(indices)))
        terms = map(scaled, indices, strides)
        return affine.combine(*((1, term) for term in terms))

    def store(self, indices: Sequence[Expr], value: Expr) -> Store:
        inside = algebra.all_of(map(affine.less, indices, self.lengths))
        return replace(super().store(indices, value), valid=inside)


def scaled(index: Expr, lengths: Sequence[Expr]) -> Expr:
    """The index times the lengths, term by term, so that terms can cancel."""
    constant = math.prod(e.value for e in lengths if e.op is Op.CONST)
    factor = algebra.multiplied([affine.integer(1), *(e for e in lengths if e.op is not Op.CONST)])
    terms, offset = affine.split(index)
    parts = ((c * constant, algebra.apply(Op.MUL, term, factor)) for term, c in terms.items())
    return affine.combine(*parts, (offset * constant, factor))


Places = Mapping[Value, Placement]


def argument_places(kernel: Kernel, aliases: Aliases) -> dict[Value, Placement]:
    """Where each of the kernel's arguments is. An output may share its buffer with an input."""
    buffers = [Buffer(v.dtype, v.size, "argument", k) for k, v in enumerate(kernel.arguments)]
    lengths: dict[Value, tuple[Expr, ...]] = {}
    if sizes := kernel.sizes:
        own = Pointer(buffers[kernel.arguments.index(sizes)])
        given: Places = {sizes: Placement(own, sizes.shape)}
        for value, shape in kernel.live_shapes.items():
            lengths[value] = tuple(with_loads([supplied(n, sizes) for n in shape], given, {}))
            k = kernel.arguments.index(value)
            buffers[k] = replace(buffers[k], end=algebra.multiplied(lengths[value]))

    def place(k: int, value: Value) -> Placement:
        pointer = Pointer(buffers[aliases.get(k, k)])
        if has_ragged_rows(kernel.live_shapes.get(value, ())):
            return _EndToEnd(pointer, value.shape, (), lengths[value])
        return Placement(pointer, value.shape)

    return {value: place(k, value) for k, value in enumerate(kernel.arguments)}


def box_of(value: Value, boxes: Boxes) -> tuple[Shape, tuple[Expr, ...]]:
    """The shape and corner of the part of `value` that lies in the boxes."""
    spans = [boxes.get(axis, (ZERO, axis.extent)) for axis in value.axes]
    return tuple(length for _, length in spans), tuple(start for start, _ in spans)


def with_loads(
    roots: Sequence[Expr], places: Places, in_registers: Mapping[Value, Expr]
) -> list[Expr]:
    def rule(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node.op is Op.READ:
            return in_registers.get(node.value) or places[node.value].load(args)
        if (
            node.op is Op.SELECT
            and args[1].op is Op.LOAD
            and args[2] is algebra.const(0, node.dtype)
        ):
            # Padding: the load's own mask does the work of the choice.
            address, valid = args[1].args
            if valid is not TRUE:
                return load(args[1].value, address, algebra.both(valid, args[0]))
        return None

    return algebra.rewrite_all(roots, rule)
