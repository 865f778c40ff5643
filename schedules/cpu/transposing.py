"""Loads squares whose memory runs the other way, and turns them in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from ...dsl.ir import affine, algebra
from ...dsl.ir.dtypes import BOOL, INT32
from ...dsl.ir.expr import Expr, make, point_count, walk
from ...dsl.ir.operations import Op
from ..loops import Assign, Block, Pointer, flattened, lane, load, loop, stride
from ..machine import Cpu
from ..nest import Nest, loads, looks_up
from ..ranges import nested, span_of, tiles
from .builder import CpuBuilder, scattered

_LEAST_SIDE = 4


def turned_square(
    machine: Cpu, row: Callable[[Expr, Expr], Expr], height: Expr, width: int, lanes: int
) -> list[Expr]:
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


def _turnable(builder: CpuBuilder, nest: Nest) -> tuple[Expr, list[Expr]] | None:
    """An axis, and the loads that are contiguous along it and not along the last, if those are all."""
    lanes, axis = builder.machine.lanes(nest.dtype), nest.axes[-1]

    def is_scattered(address: Expr, var: Expr) -> bool:
        return bool(scattered([address], var, min(lanes, var.extent), builder))

    values = (store.value for store in nest.stores)
    accesses = [e for e in walk(*values, stop=lambda e: e.op is Op.LOAD) if e.op is Op.LOAD]
    strided = [e for e in accesses if is_scattered(e.args[0], axis) and not looks_up(*e.args)]
    if axis.extent < _LEAST_SIDE or any(is_scattered(s.address, axis) for s in nest.stores):
        return None
    for var in sorted(nest.axes[:-1], key=lambda var: -var.extent):
        own = [e for e in strided if var in e.args[0].free and not is_scattered(e.args[0], var)]
        if own and len(own) == len(strided) and var.extent >= _LEAST_SIDE:
            return var, own
    return None


def _with_longer_rows(builder: CpuBuilder, nest: Nest) -> Iterator[Nest]:
    """The nest with its last axes joined, as far as it takes to fill vectors. The longest come first."""
    lanes, count = builder.machine.lanes(nest.dtype), 1
    while (
        count < len(nest.axes) - 1
        and (size := point_count(nest.axes[-count:])) % lanes
        and size < 4 * lanes
        and nest.domain.free.isdisjoint(nest.axes[-count - 1 :])
    ):
        count += 1
    for joined in range(count, 1, -1):
        flat, digits = flattened(builder, nest.axes[-joined:])
        yield replace(nest.substituted(digits), axes=(*nest.axes[:-joined], flat))
    yield nest


def _with_longer_columns(builder: CpuBuilder, nest: Nest) -> Iterator[Nest]:
    """Likewise for the axes along which a load runs on, if the first is short, as a window's is."""
    *others, last = nest.axes
    addresses = (access.args[0] for access in loads(*(store.value for store in nest.stores)))
    address = next((a for a in addresses if stride(a, last) not in (0, 1)), None)
    whole = [var for var in others if var not in nest.domain.free]
    by_stride = {stride(address, var): var for var in whole} if address else {}
    run: list[Expr] = []
    while (size := point_count(run)) < builder.machine.lanes(nest.dtype) and size in by_stride:
        run.insert(0, by_stride.pop(size))
    if len(run) > 1:
        flat, digits = flattened(builder, run)
        rest = (var for var in others if var not in run)
        yield replace(nest.substituted(digits), axes=(*rest, flat, last))
    yield nest


def turning_loops(builder: CpuBuilder, whole: Nest) -> Block | None:
    """A nest with vectors along its last axis, if some of its loads are contiguous along another."""
    if whole.reducer or not whole.is_bounded or len(whole.axes) < 2:
        return None
    addresses = [access.args[0] for access in loads(*(store.value for store in whole.stores))]
    if all(stride(address, whole.axes[-1]) in (0, 1) for address in addresses):
        return None
    for rows in _with_longer_rows(builder, whole):
        for nest in _with_longer_columns(builder, rows):
            if found := _turnable(builder, nest):
                return _in_squares(builder, nest, *found)
    return None


def _in_squares(builder: CpuBuilder, nest: Nest, across: Expr, accesses: list[Expr]) -> Block:
    lanes, axis = builder.machine.lanes(nest.dtype), nest.axes[-1]

    def band(top: Expr, height: int) -> Block:
        def square(left: Expr, width: int) -> Block:
            body: Block = []
            turned, offset = {}, builder.var(height)
            for access in accesses:
                pointer = builder.local(INT32 if access.dtype is BOOL else access.dtype, lanes**2)
                body += _turn(
                    builder, access, (axis, left, width), (across, top, height), pointer, lanes
                )
                place = affine.combine((lanes, offset), (1, lane(width)))
                turned[access] = algebra.cast(pointer.load(place), access.dtype)
            at = {axis: affine.plus(left, lane(width)), across: affine.plus(top, offset)}
            return body + loop(offset, nest.replaced(turned).substituted(at).finish())

        return tiles(builder, axis.extent, lanes, span_of(axis, nest.domain, [across]), square)

    others = [var for var in nest.axes if var not in (axis, across)]
    bands = tiles(builder, across.extent, lanes, span_of(across, nest.domain, [axis]), band)
    return nested(others, nest.domain, bands, [across, axis])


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
