"""Which accesses a thread can make 16 bytes at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...base.integers import ceil_div
from ...dsl.ir import affine, algebra
from ...dsl.ir.expr import Expr
from ..loops import Buffer, Builder, lane, lane_of, stride
from ..nest import loads
from .builder import VECTOR_BYTES

Access = tuple[Buffer, Expr]  # and an address in it


def accesses_of(*roots: Expr) -> list[Access]:
    return [(node.value, node.args[0]) for node in loads(*roots)]


def vector_start(buffer: Buffer, address: Expr) -> Expr | None:
    """The address of the first lane, if the lanes lie side by side and it is a multiple of their number."""
    address = affine.without_mod(address)
    lanes = lane_of(address)
    # An argument can be one slice of a longer array, so only its size says how it is aligned.
    if lanes is None or stride(address, lanes) != 1 or buffer.size % lanes.extent:
        return None
    start = affine.minus(address, lanes)
    terms, offset = affine.split(start)
    return None if any(number % lanes.extent for number in (offset, *terms.values())) else start


def vector_width(builder: Builder, accesses: Sequence[Access], var: Expr, most: int = 8) -> int:
    """The most values of `var` that one thread can take, with each access one aligned vector."""
    moving = [(buffer, address) for buffer, address in accesses if var in address.free]
    narrowest = min((buffer.dtype.itemsize for buffer, _ in moving), default=4)
    for width in (8, 4, 2):
        if width <= min(most, VECTOR_BYTES // narrowest) and var.extent % width == 0:
            vector = affine.combine((width, builder.var(var.extent // width)), (1, lane(width)))
            at = {var: vector}
            if all(vector_start(b, algebra.substitute(address, at)) for b, address in moving):
                return width
    return 1


def contiguity(builder: Builder, accesses: Iterable[Access], var: Expr) -> int:
    """The bytes of the tensors in which neighbouring values of `var` are neighbours."""
    pair = {var: affine.combine((2, builder.var(ceil_div(var.extent, 2))), (1, lane(2)))}
    return sum(
        buffer.size * buffer.dtype.itemsize
        for buffer, address in accesses
        if stride(algebra.substitute(address, pair), lane(2)) in (1, -1)
    )
