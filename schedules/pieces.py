"""Cuts a nest where its choices by position change, as between the parts of a `cat`."""

from __future__ import annotations

from itertools import pairwise

from ..dsl.ir import affine
from ..dsl.ir.expr import Expr, walk
from ..dsl.ir.operations import Op
from .loops import Builder
from .nest import Nest, part_of

_MOST_PIECES = 8
_MOST_NODES = 400  # of all the pieces, each of which is compiled
_LEAST_MEAN_LENGTH = 16  # along the last axis, where a piece has vectors of its own


def in_pieces(builder: Builder, nest: Nest) -> list[Nest]:
    """Nests that do the same between them, and in which those choices have been made."""
    if nest.reducer:
        return [nest]
    nodes = list(walk(*nest.expressions))
    for axis in reversed(nest.axes):
        cuts = sorted(
            {0, axis.extent}.union(
                *(_changes(node, axis) for node in nodes if _counts(node, axis, nest))
            )
        )
        count = len(cuts) - 1
        least = _LEAST_MEAN_LENGTH if axis is nest.axes[-1] else 1
        if 1 < count <= min(_MOST_PIECES, _MOST_NODES // len(nodes), axis.extent // least):
            return [
                part_of(builder, nest, axis, affine.integer(a), b - a) for a, b in pairwise(cuts)
            ]
    return [nest]


def _counts(node: Expr, axis: Expr, nest: Nest) -> bool:
    """A quotient is only in the way of vectors."""
    return axis is nest.axes[-1] or node.op is not Op.FLOORDIV


def _changes(node: Expr, axis: Expr) -> set[int]:
    """The values of the axis at which a comparison, or a quotient, differs from the one before."""
    is_quotient = node.op is Op.FLOORDIV and affine.is_division(node)
    if node.free != {axis} or not (is_quotient or node.op in (Op.NONNEGATIVE, Op.ZERO)):
        return set()
    terms, offset = affine.split(node.args[0])
    if terms.keys() != {axis} or node.hi - node.lo > _MOST_PIECES:
        return set()
    levels = [0, 1] if node.op is Op.ZERO else [0]
    if is_quotient:
        levels = [q * node.args[1].value for q in range(node.lo + 1, node.hi + 1)]
    slope = terms[axis]
    crossings = (
        -((offset - level) // slope) if slope > 0 else (offset - level) // -slope + 1
        for level in levels
    )
    return {at for at in crossings if 0 < at < axis.extent}
