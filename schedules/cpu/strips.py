"""Asks ahead for the lines of a narrow strip of a large array, such as some channels of each pixel.

The processor's own prefetchers follow long runs, and leave a walk down a strip to wait for each row.
"""

from __future__ import annotations

from collections import defaultdict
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
        requests = list(_requests(own.var, own.body))
        body = requests + body if len(requests) <= _MOST_REQUESTS else body
    return replace(own, body=body)


def _requests(var: Expr, body: Sequence[Statement]) -> Iterator[Statement]:
    # For each strip and each place in its row: the offset that is furthest on, and the length of its run.
    strips: dict[tuple[Buffer, Expr, int], dict[int, tuple[int, int]]] = defaultdict(dict)
    for buffer, address, inner in _accesses(body, ()):
        if (step := stride(address, var) or 0) > 0 and (run := _run(address, inner)):
            terms, first = affine.split(affine.without_mod(run[0]))
            runs, own = strips[buffer, affine.linear(terms), step], (first, run[1])
            runs[first % step] = max(own, runs.get(first % step, own))
    for (buffer, start, step), runs in strips.items():
        line = CACHE_LINE // buffer.dtype.itemsize
        width = sum(length for _, length in runs.values())
        if width + line <= step and width * buffer.dtype.itemsize <= _WIDEST:
            later = affine.plus(start, step * (_LINES_AHEAD * line // max(width, line)))
            for first, length in runs.values():
                offsets = range(first, first + length, line)
                yield from (Prefetch(buffer, affine.plus(later, k)) for k in offsets)


def _run(address: Expr, inner: Sequence[Expr]) -> tuple[Expr, int] | None:
    """The start and length of what the inner loops reach, if that is one run, or the last of a few."""
    vector = lane_of(address)
    if not vector or stride(address, vector) != 1 or loads(address):
        return None
    length, at = vector.extent, {vector: ZERO}
    for var in (var for var in inner if var in address.free):
        if (step := stride(address, var)) == length:
            length, at[var] = length * var.extent, ZERO
        elif step is not None and var.extent < _LEAST_ROWS:
            at[var] = affine.integer(var.extent - 1 if step > 0 else 0)
        else:
            return None
    return algebra.substitute(address, at), length


def _accesses(
    body: Sequence[Statement], inner: tuple[Expr, ...]
) -> Iterator[tuple[Buffer, Expr, tuple[Expr, ...]]]:
    """Those to large arguments, each with its loops from the inside out."""
    for own in body:
        if isinstance(own, For):
            yield from _accesses(own.body, (own.var, *inner))
        elif isinstance(own, If):  # where there are two sides, the first is the rare one
            yield from _accesses(own.otherwise or own.body, inner)
        elif isinstance(own, Assign):
            found = [(e.value, e.args[0]) for e in loads(*(store.value for store in own.stores))]
            for buffer, address in found + [(store.buffer, store.address) for store in own.stores]:
                is_large = buffer.size * buffer.dtype.itemsize >= _LEAST_BYTES
                if is_large and buffer.kind == "argument":
                    yield buffer, address, inner
