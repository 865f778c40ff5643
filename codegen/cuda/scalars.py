"""Turns a statement on vectors into wide copies, and arithmetic on one lane at a time."""

from __future__ import annotations

from ...dsl.ir import affine, algebra
from ...dsl.ir.expr import ZERO, Expr
from ...schedules.cuda.builder import VECTOR_BYTES
from ...schedules.cuda.vectors import vector_start
from ...schedules.loops import Assign, Block, Buffer, Call, Pointer, lane_of, unrolled, when
from ...schedules.nest import loads


def lane_variable(assign: Assign) -> Expr | None:
    used = (lane_of(e) for store in assign.stores for e in (store.address, store.value))
    return next(filter(None, used), None)


def lane_by_lane(assign: Assign, lanes: Expr) -> Block:
    """The lane variable becomes that of an unrolled loop."""

    def registers(like: Buffer) -> Pointer:
        return Pointer(Buffer(like.dtype, lanes.extent, "local"))

    def copy(to: Pointer, source: Pointer) -> Block:
        itemsize = to.buffer.dtype.itemsize
        step = min(lanes.extent, VECTOR_BYTES // itemsize)
        return [
            Call(
                f"eg_copy<{step * itemsize}>",
                [Pointer(a.buffer, affine.plus(a.start, k)) for a in (to, source)],
            )
            for k in range(0, lanes.extent, step)
        ]

    before: Block = []
    loaded: dict[Expr, Expr] = {}
    for access in loads(*(e for store in assign.stores for e in (store.address, store.value))):
        (address, valid), buffer = access.args, access.value
        start = vector_start(buffer, address)
        if start is not None and buffer.kind != "local" and lanes not in valid.free:
            held = registers(buffer)
            zeros = unrolled(lanes, [Assign([held.store(lanes, algebra.const(0, buffer.dtype))])])
            before += when(valid, copy(held, Pointer(buffer, start)), zeros)
            loaded[access] = held.load(lanes)

    stores, after = [], []
    for store in assign.stores:
        value = algebra.replace(store.value, loaded)
        start = vector_start(store.buffer, store.address)
        if start is None or store.buffer.kind == "local":
            stores.append(Pointer(store.buffer, ZERO).store(store.address, value))
        else:
            held = registers(store.buffer)
            stores.append(held.store(lanes, value))
            after += copy(Pointer(store.buffer, start), held)
    return before + unrolled(lanes, [Assign(stores)]) + after
