"""Turns a scan over steps into a scan over chunks of steps, before any gradient is taken of it.

A gradient stores the carry that enters each step of a scan, and computes the step again. So that of
a scan over chunks stores one carry for each chunk, which is a checkpoint.
"""

from __future__ import annotations

import math

from ...dsl.ir import affine, algebra
from ...dsl.ir.lengths import capacity
from ...dsl.ir.values import Input, Part, Scan, Stage, Value, new_scope
from ..choices import Pick
from ..unreached import reached_from
from .building import RunChunk, make_scan, placeholder, some_steps, view
from .linear import NotLinearError, chunk_size, linear_chunks
from .lookups import with_lookups_outside
from .low_rank import with_sums_factored

_LEAST_SAVED_BYTES = 1 << 20  # fewer carries than this stay in cache anyway
_CARRY_OVER_SLICES = 2  # a step's inputs and outputs are stored in any case
_LONGEST_CHUNK = 32  # so that the carries between two checkpoints stay in cache
_LEAST_STEPS = 16
_LEAST_CHUNKS = 100  # for another level of checkpoints, which computes every step once more


def in_best_form(parts: list[Value], pick: Pick) -> list[Value]:
    """Given the parts of a new scan, return values that equal them and are cheaper to differentiate."""
    if not (parts and isinstance(parts[0], Part) and isinstance(scan := parts[0].bundle, Scan)):
        return parts
    scan = with_sums_factored(with_lookups_outside(scan))
    parts = scan.parts()
    try:
        size = chunk_size(scan, pick)
    except NotLinearError as reason:
        smooth = (value for value in reached_from(scan.inputs) if value.dtype.is_floating_point)
        if not any(isinstance(value, Input) for value in smooth):  # as in a sort
            return parts
        scan.remark = str(reason)
    else:
        remark = f"a linear recurrence, run as contractions over chunks of {size} steps"
        return _in_chunks(scan, size, linear_chunks(scan, size), remark)
    return _with_checkpoints(parts, scan, _LEAST_STEPS)


def _with_checkpoints(parts: list[Value], scan: Scan, least_steps: int) -> list[Value]:
    carries, sliced = scan.params[: scan.carries], scan.params[scan.carries :][: scan.sequences]
    carried = sum(carry.nbytes for carry in carries)
    slices = sum(value.nbytes for value in (*sliced, *scan.results[scan.carries :]))
    most = capacity(scan.length)
    saves = carried * most >= _LEAST_SAVED_BYTES and carried >= _CARRY_OVER_SLICES * slices
    if not saves or most < least_steps:
        return parts
    wanted = min(math.isqrt(most), _LONGEST_CHUNK)
    # One that divides the length saves compiling the last steps apart.
    near = (n for n in range(wanted // 2 + 1, 3 * wanted // 2 + 1) if scan.length % n == 0)
    size = min(near, key=lambda n: abs(n - wanted), default=wanted)
    remark = "; ".join(
        filter(None, (scan.remark, f"a gradient stores its carry every {size} steps"))
    )
    return _in_chunks(scan, size, lambda inputs: some_steps(scan, inputs, size), remark)


def _in_chunks(scan: Scan, size: int, run_chunk: RunChunk, remark: str) -> list[Value]:
    """The steps that fill no chunk are the last in the sequences, and run apart."""
    count, rest = divmod(scan.length, size)
    carries = list(scan.inputs[: scan.carries])
    sequences = scan.inputs[scan.carries :][: scan.sequences]
    shared = scan.inputs[scan.carries + scan.sequences :]

    def whole_chunks(carries: list[Value]) -> list[Value]:
        chunked = [leading_chunks(x, count, size) for x in sequences]
        with new_scope():
            carried = {placeholder(value): value for value in carries}
            sliced = {placeholder(value, sliced=True): value for value in chunked}
            results = run_chunk([*carried, *sliced, *shared])
        parts = make_scan(carried, sliced, results, count, scan.reverse, scan.origin, remark)
        assert isinstance(parts[0], Part) and isinstance(parts[0].bundle, Scan)
        return _with_checkpoints(parts, parts[0].bundle, _LEAST_CHUNKS)

    def last_steps(carries: list[Value]) -> list[Value]:
        ends = [last_rows(x, rest) for x in sequences]
        return some_steps(scan, [*carries, *ends, *shared], rest)

    stacks: dict[object, list[Value]] = {}
    runs = (whole_chunks, last_steps) if rest != 0 else (whole_chunks,)
    for run in runs[:: -1 if scan.reverse else 1]:
        parts = run(carries)
        carries, stacks[run] = parts[: scan.carries], parts[scan.carries :]
    return carries + list(map(joined, *(stacks[run] for run in runs)))


def leading_chunks(x: Value, count: int, size: int) -> Value:
    """The start of the first axis, as `count` chunks of `size` rows."""
    shape = (count, size, *x.shape[1:])
    return view(x, shape, lambda c, t, *i: (affine.combine((size, c), (1, t)), *i))


def last_rows(x: Value, count: int) -> Value:
    return view(x, (count, *x.shape[1:]), lambda t, *i: (affine.plus(t, x.shape[0] - count), *i))


def joined(chunks: Value, end: Value | None = None) -> Value:
    """The outputs of all the chunks, and then those of the last steps, along one axis."""
    count, size, *each = chunks.shape
    shape = (count * size + (end.shape[0] if end else 0), *each)
    step, *axes = affine.variables(shape)
    body = algebra.read(chunks, (affine.floordiv(step, size), affine.mod(step, size), *axes))
    if end:
        late = algebra.read(end, (affine.plus(step, -count * size), *axes))
        body = algebra.select(affine.less(step, affine.integer(count * size)), body, late)
    return Stage(shape=shape, dtype=chunks.dtype, body=body, origin=chunks.origin)
