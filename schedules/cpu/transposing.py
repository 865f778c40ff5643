"""Loads squares whose memory runs the other way, and turns them in registers."""

from __future__ import annotations

from collections.abc import Callable

from ...dsl.ir import affine, algebra
from ...dsl.ir.dtypes import BOOL, INT32
from ...dsl.ir.expr import TRUE, Expr, make, walk
from ...dsl.ir.operations import Op
from ..loops import Assign, Block, Pointer, lane, load, loop
from ..machine import Cpu
from ..nest import Nest, loads
from ..ranges import Span, nested, tiles
from .builder import CpuBuilder, scattered

_LEAST_SIDE = 4


def turned_square(machine: Cpu, row: Callable[[Expr, Expr], Expr], height: Expr, width: int, lanes: int) -> list[Expr]:
    """The columns of a square, as vectors. `row(i, j)` is its element, and is loaded along `j`.

    Only `height` rows and `width` columns are read. The last row stands in for those beyond.
    """
    last = affine.plus(height, -1)

    def within_width(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node.op is not Op.LOAD or lane(lanes) not in args[0].free:
            return None
        is_inside = affine.less(lane(lanes), affine.integer(width))
        return load(node.value, args[0], algebra.both(args[1], is_inside))

    vectors = [row(affine.smaller(affine.integer(k), last), lane(lanes)) for k in range(lanes)]
    if width < lanes:
        vectors = algebra.rewrite_all(vectors, within_width)
    return _transpose(vectors, lanes * 16 // machine.vector_bytes)[:width]


def _transpose(vectors: list[Expr], per_block: int) -> list[Expr]:
    """Transpose a square of vectors, by the shuffles that CPUs have.

    These move whole 128-bit blocks of `per_block` lanes, or interleave lanes within such blocks.
    """
    size = len(vectors)

    def shuffle(a: Expr, b: Expr, picks: list[int]) -> Expr:
        return make(Op.SHUFFLE, (a, b), a.dtype, tuple(picks))

    distance = size // 2
    while distance >= per_block:
        low = [k if not k & distance else size + k - distance for k in range(size)]
        vectors = [
            shuffle(
                vectors[k & ~distance], vectors[k | distance], [p + (k & distance) for p in low]
            )
            for k in range(size)
        ]
        distance //= 2
    half = per_block // 2
    zipped = [k - k % per_block + k % per_block // 2 + size * (k % 2) for k in range(size)]
    for _ in range(per_block.bit_length() - 1):
        sources = [k - k % per_block + k % per_block // 2 for k in range(size)]
        vectors = [
            shuffle(vectors[source], vectors[source + half], [p + half * (k % 2) for p in zipped])
            for k, source in enumerate(sources)
        ]
    return vectors



def turning_loops(builder: CpuBuilder, nest: Nest, axis: Expr) -> Block | None:
    """A nest with vectors along `axis`, if some of its loads are contiguous only along another."""
    lanes = builder.machine.lanes(nest.dtype)
    values = [store.value for store in nest.stores]
    if nest.reducer or nest.domain is not TRUE or axis.extent < _LEAST_SIDE:
        return None

    def is_scattered(address: Expr, var: Expr) -> bool:
        return bool(scattered([address], var, min(lanes, var.extent), builder))

    accesses = [e for e in walk(*values, stop=lambda e: e.op is Op.LOAD) if e.op is Op.LOAD]
    strided = [e for e in accesses if is_scattered(e.args[0], axis) and not loads(*e.args)]
    options = {
        var: [e for e in strided if var in e.args[0].free and not is_scattered(e.args[0], var)]
        for var in nest.axes
        if var.extent >= _LEAST_SIDE
    }
    across = max(options, key=lambda var: len(options[var]))
    if not options[across] or any(is_scattered(store.address, axis) for store in nest.stores):
        return None

    def band(top: Expr, height: int) -> Block:
        def square(left: Expr, width: int) -> Block:
            body: Block = []
            turned, offset = {}, builder.var(height)
            for access in options[across]:
                pointer = builder.local(INT32 if access.dtype is BOOL else access.dtype, lanes**2)
                body += _turn(builder, access, (axis, left, width), (across, top, height), pointer, lanes)
                place = affine.combine((lanes, offset), (1, lane(width)))
                turned[access] = algebra.cast(pointer.load(place), access.dtype)
            at = {axis: affine.plus(left, lane(width)), across: affine.plus(top, offset)}
            return body + loop(offset, nest.replaced(turned).substituted(at).finish())

        return tiles(builder, axis.extent, lanes, Span.of(axis), square)

    others = [var for var in nest.axes if var not in (axis, across)]
    return nested(others, TRUE, tiles(builder, across.extent, lanes, Span.of(across), band))


def _turn(
    builder: CpuBuilder,
    access: Expr,
    along: tuple[Expr, Expr, int],
    across: tuple[Expr, Expr, int],
    pointer: Pointer,
    lanes: int,
) -> Block:
    """Fill `pointer` with one square of the access. Each side is an axis, a start and a length."""
    (axis, left, width), (other, top, height) = along, across

    def element(i: Expr, j: Expr) -> Expr:
        at = {axis: affine.plus(left, i), other: affine.plus(top, j)}
        return algebra.cast(algebra.substitute(access, at), pointer.buffer.dtype)

    columns = turned_square(builder.machine, element, affine.integer(width), height, lanes)
    stores = [pointer.store(affine.plus(lane(lanes), k * lanes), e) for k, e in enumerate(columns)]
    return [Assign(stores)]
