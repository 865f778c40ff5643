"""Decides what of a contraction is packed, and the blocks that keep it in this machine's caches."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...base.integers import ceil_div, rounded_up
from ...dsl.ir.expr import Expr, walk
from ...dsl.ir.operations import Op
from ..loops import CACHE_LINE, PAGE, stride
from ..nest import loads
from ..ranges import Span
from .builder import scattered
from .packing import Operand
from .product import Product

_STREAMS = 16  # rows of an operand that are read side by side
_LEAST_PANELS = 5  # of the right operand in a block, for each pass through the left one
_DEEPEST = 768
_LEAST_DISTANT_BYTES, _LEAST_BLOCKS = 128 << 10, 4
_MOST_WAITING_ROWS = 768  # with more, the wait for a right operand is a small part of the time


@dataclass(frozen=True)
class Blocking:
    """A block of the right operand is `depth` by `width`, and one of the left `height` by `depth`.

    All of a block's rows go through `group` of its columns at a time.
    """

    left: list[Operand]  # those that are packed, or tabulated
    right: list[Operand]
    distant: list[Operand]  # those that are asked for ahead of their use
    depth: int
    width: int
    height: int
    group: int


def choose_blocking(
    product: Product, rows: Span, columns: Span, depths: Span, is_packed_ahead: bool
) -> Blocking:
    """If the right operand `is_packed_ahead`, it is one block."""
    builder, itemsize = product.builder, product.body.dtype.itemsize
    right = [operand for operand in product.right if _packs_right(product, operand, rows.most)]
    depth = depths.most if is_packed_ahead else _depth(product, rows, columns, depths, right)
    left = [operand for operand in product.left if _packs_left(product, operand, depth)]
    distant = [
        operand
        for side, operands in (("left", product.left), ("right", product.right))
        for operand in operands
        if product.is_dense and not (is_packed_ahead or operand.is_windowed)
        if builder.pick(f"{side}_ahead", _is_distant(product, operand, rows), (0, 1))
    ]
    width = columns.most
    if not is_packed_ahead:
        most = _fitting_columns(product, rows, columns, depth)
        if not left and set(right).intersection(distant):
            # Nothing hides the wait for the first block, so that is a small part of the whole.
            part = columns.most * ceil_div(depths.most, depth) // _LEAST_BLOCKS
            most = min(most, max(part, 2 * product.tile_columns))
        width = _even_block(columns.most, most, product.tile_columns)
    if width >= columns.most and depth == depths.most:  # no block follows
        distant = [operand for operand in distant if operand.axis is product.m]

    height = rows.most
    if not all(operand.is_windowed for operand in left):
        # Each depth of a looked-up operand is a jump in memory, so more of it is taken at a time.
        row_tiles = 16 if any(operand.is_looked_up for operand in left) else 8
        row_tiles = builder.pick("row_block", row_tiles, (1, 2, 4, 8, 16, 32))
        height = rounded_up(product.tile_rows * row_tiles, product.band)

    # What was packed ahead may not fit the cache. Then all the rows use one part of it at a time.
    fitting, group = builder.machine.l2_bytes // (2 * depth * itemsize), width
    if is_packed_ahead and width > fitting and rows.most > product.tile_rows:
        group = max(fitting // (2 * product.tile_columns), 1) * product.tile_columns
    return Blocking(left, right, distant, depth, width, height, group)


def _fitting_columns(product: Product, rows: Span, columns: Span, depth: int) -> int:
    """Those of the right operand that the second cache holds, with room for the rest."""
    builder, nbytes = product.builder, depth * product.body.dtype.itemsize
    is_large = columns.most * nbytes > 64 << 10
    # A tight fit beats transposing the larger operand again for a second block of columns.
    is_tight = 4 < 8 * columns.most * nbytes / builder.machine.l2_bytes <= 6
    share = 6 if is_tight and rows.most > columns.most and not _lies_along_depth(product) else 4
    share = builder.pick("cache_eighths", share, (1, 2, 3, 4, 6, 8, 16) if is_large else ())
    return builder.machine.l2_bytes * share // (8 * nbytes)


def _even_block(extent: int, most: int, unit: int) -> int:
    """The size of equal blocks, each a multiple of the unit and about `most` at most."""
    count = ceil_div(extent, max(most // unit * unit, unit))
    return ceil_div(extent, count * unit) * unit


def _depth(product: Product, rows: Span, columns: Span, depths: Span, packed: list[Operand]) -> int:
    builder, machine = product.builder, product.builder.machine
    itemsize = product.body.dtype.itemsize
    in_place = (operand for operand in product.right if operand not in packed)
    is_flat = product.n.extent > product.tile_columns and not _rereads_right(product, rows.most)
    if is_flat and any(_is_far_apart(product, operand, depths.most) for operand in in_place):
        deepest = _STREAMS  # what is read only once comes fastest as a few long streams
    elif product.is_narrow and all(operand.is_windowed for operand in product.left):
        # Partial sums go out to memory after each block, which costs more than to read windows again.
        deepest = machine.l2_bytes * 3 // (8 * columns.most * itemsize)
    else:
        # A tile's rows of the left operand stay in the first cache, while the right one streams by.
        deepest = rounded_up(machine.l1_bytes // 128, 128)
        if not _lies_along_depth(product):  # it shares the cache with its transposed copy
            deepest = min(deepest, 256)
        elif all(o.is_strided_load for o in product.left) and _rereads_right(product, rows.most):
            # Rows that are read in place can stream by as well, which spares the partial sums.
            fitting = machine.l2_bytes // (2 * _LEAST_PANELS * product.tile_columns * itemsize)
            deepest = max(deepest, min(fitting // 128 * 128, _DEEPEST))
        # Read where it lies, it takes a line or two for each depth.
        if any(_is_read_across(product, o) and not _crowds(product, o) for o in product.left):
            deepest = min(deepest, machine.l1_bytes // (4 * CACHE_LINE))
    if loads(product.limited_depths.stop):  # its blocks are not evened out, so they get the slack
        deepest = deepest * 4 // 3
    options = (128, 192, 256, 384, 512, 768, 1024) if depths.most > 128 else ()
    deepest = builder.pick("depth_block", deepest, options)
    is_deep = depths.most > deepest * 4 // 3
    return _even_block(depths.most, deepest, product.depth_granule) if is_deep else depths.most


def _lies_along_depth(product: Product) -> bool:
    return all(operand.runs_along_depth(product.builder) for operand in product.left)


def _is_far_apart(product: Product, operand: Operand, depth: int) -> bool:
    """Whether a walk along the depth would touch more cache lines, or pages, than stay put."""
    step = _step(operand, product.k)
    return step > CACHE_LINE and step * depth > 2 * product.builder.machine.l1_bytes


def _step(operand: Operand, var: Expr) -> int:
    """In bytes. Scratch counts as contiguous: it was just written, and is padded against conflicts."""
    access = loads(operand.expr)[-1]
    step = stride(access.args[0], var) if access.value.kind == "argument" else 0
    return abs(step or 0) * access.dtype.itemsize


def _is_distant(product: Product, operand: Operand, rows: Span) -> bool:
    """Whether it is unlikely to be in a near cache, and is used so little that the wait would show."""
    nbytes = operand.axis.extent * product.k.extent * operand.expr.dtype.itemsize
    if all(access.value.kind != "argument" for access in loads(operand.expr)):
        return False
    if operand.axis is product.n:
        return nbytes >= _LEAST_DISTANT_BYTES and rows.most <= _MOST_WAITING_ROWS
    if not operand.runs_along_depth(product.builder):  # the processor foresees none of its lines
        return nbytes >= _LEAST_DISTANT_BYTES
    # Rows have mostly just been written by the same thread.
    return nbytes > product.builder.machine.l2_bytes and not _evicts_own_rows(product, operand)


def _evicts_own_rows(product: Product, operand: Operand) -> bool:
    """Whether a tile's rows and the next tile's would not fit in the one cache set that they all fall in."""
    step = _step(operand, product.m)
    return step > 0 and 2 * product.tile_rows > _lines_kept(product, step)


def _lines_kept(product: Product, step: int) -> int:
    """How many lines that are `step` bytes apart the first cache holds. Each of its ways is a page."""
    return product.builder.machine.l1_bytes // max(math.gcd(step, PAGE), CACHE_LINE)


def _is_read_across(product: Product, operand: Operand) -> bool:
    """Whether a left operand needs a new line at each depth, faster than the second cache gives them."""
    is_quick = product.tile_columns * product.body.dtype.itemsize <= CACHE_LINE
    return is_quick and not product.is_narrow and _step(operand, product.k) > CACHE_LINE


def _crowds(product: Product, operand: Operand) -> bool:
    """Whether its depths fall in so few cache sets that not even a shallow block stays."""
    return _lines_kept(product, _step(operand, product.k)) < product.builder.machine.l1_bytes // 128


def _packs_left(product: Product, operand: Operand, depth: int) -> bool:
    if not operand.is_strided_load or operand.expr.op is not Op.LOAD:
        return True
    # Lines that spread over the cache's sets, and share pages, are best read where they lie.
    step = _step(operand, product.k)
    default = _is_far_apart(product, operand, depth) and (step > PAGE or step % (PAGE // 2) == 0)
    default &= product.n.extent > product.tile_columns or _crowds(product, operand)
    default |= _is_read_across(product, operand) and _crowds(product, operand)
    # To find a row by a length that changes takes a division, which each tile would do again.
    default |= any(e.op is Op.FLOORDIV and loads(e.args[1]) for e in walk(*operand.addresses))
    return bool(product.builder.pick("pack_left", default, (0, 1)))


def _packs_right(product: Product, operand: Operand, rows: int) -> bool:
    builder, n = product.builder, product.n
    width = min(builder.machine.lanes(product.body.dtype), n.extent)
    if not operand.is_strided_load or scattered(operand.addresses, n, width, builder):
        return True
    is_aligned = n.extent % width == 0 and operand.expr.op is Op.LOAD
    is_panel = n.extent <= product.tile_columns and is_aligned
    pitch = max(_step(operand, product.k), n.extent * operand.expr.dtype.itemsize)
    stays_near = is_aligned and pitch * product.k.extent <= builder.machine.l1_bytes // 2
    # A copy that only moves it takes twice the uses to pay, of one that converts it too.
    pays = _rereads_right(product, rows // 2 if operand.expr.op is Op.LOAD else rows)
    return bool(builder.pick("pack_right", pays and not (is_panel or stays_near), (0, 1)))


def _rereads_right(product: Product, rows: int) -> bool:
    return rows > 2 * product.tile_rows
