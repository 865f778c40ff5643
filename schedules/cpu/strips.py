"""Asks ahead for the lines of a narrow strip of a large array, such as some channels of each pixel.

The processor's own prefetchers follow long runs, and leave a walk down a strip to wait for each row.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...dsl.ir import affine, algebra
from ...dsl.ir.expr import ZERO, Expr
from ..loops import CACHE_LINE, Assign, Block, Buffer, For, If, Prefetch, Statement, lane_of, stride
from ..nest import loads

_LEAST_BYTES, _WIDEST = 256 << 10, 1024  # of an array, and of a strip
_LEAST_ROWS, _MOST_REQUESTS = 7, 32
_LINES_AHEAD = 48


def with_requests(body: Sequence[Statement]) -> Block:
    """The same statements, with prefetches in the innermost loops that go down a strip."""
    return [_statement(statement) for statement in body]


def _statement(own: Statement) -> Statement:
    if not isinstance(own, For | If):
        return own
    body = with_requests(own.body)
    if isinstance(own, For) and own.var.extent >= _LEAST_ROWS:
        body = [*_requests(own), *body]
    return replace(own, body=body)


def _requests(own: For) -> Block:
    leading: dict[tuple[Buffer, Expr, int], int] = {}
    for buffer, address, inner in _accesses(own.body, ()):
        vector, step = lane_of(address), stride(address, own.var)
        if not (vector and step and stride(address, vector) == 1) or loads(address):
            continue
        run, at = vector.extent, {vector: ZERO}
        for var in (var for var in inner if var in address.free):
            if (gap := stride(address, var)) == run:
                run, at[var] = run * var.extent, ZERO
            elif gap is not None and var.extent < _LEAST_ROWS:
                at[var] = affine.integer(var.extent - 1 if gap > 0 else 0)
            else:
                break
        else:
            line = CACHE_LINE // buffer.dtype.itemsize
            if step <= run or run * buffer.dtype.itemsize > _WIDEST:
                continue
            terms, first = affine.split(affine.without_mod(algebra.substitute(address, at)))
            ahead = first + step * max(_LINES_AHEAD * line // max(run, line), 2)
            for offset in range(ahead, ahead + run, line):
                key = buffer, affine.linear(terms), offset % step
                leading[key] = max(offset, leading.get(key, offset))
    if len(leading) > _MOST_REQUESTS:
        return []
    return [Prefetch(buffer, affine.plus(start, k)) for (buffer, start, _), k in leading.items()]


def _accesses(
    body: Sequence[Statement], inner: tuple[Expr, ...]
) -> Iterator[tuple[Buffer, Expr, tuple[Expr, ...]]]:
    """Those to large arguments, each with its loops from the inside out."""
    for own in body:
        if isinstance(own, For):
            yield from _accesses(own.body, (own.var, *inner))
        elif isinstance(own, If):
            yield from _accesses(own.otherwise or own.body, inner)
        elif isinstance(own, Assign):
            found = [(e.value, e.args[0]) for e in loads(*(store.value for store in own.stores))]
            for buffer, address in found + [(store.buffer, store.address) for store in own.stores]:
                if (
                    buffer.kind == "argument"
                    and buffer.size * buffer.dtype.itemsize >= _LEAST_BYTES
                ):
                    yield buffer, address, inner
