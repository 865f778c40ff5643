"""A CPU schedule as a TVM PrimFunc, which takes the address of a table of addresses."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tvm
from tvm import tirx

from ...base.integers import ceil_div
from ...dsl.ir import affine
from ...dsl.ir.dtypes import BOOL
from ...dsl.ir.expr import TRUE, Expr, walk
from ...dsl.ir.interpreter import evaluate
from ...dsl.ir.operations import Op
from ...schedules.families import Schedule
from ...schedules.loops import (
    Assign,
    Buffer,
    For,
    Prefetch,
    Statement,
    Store,
    lane_of,
    stride,
)
from ...schedules.machine import Cpu
from ..expressions import Expressions
from ..legalize import legalize
from ..statements import Statements
from ..tir import (
    Tir,
    alike,
    converted,
    element_type,
    index,
    lanes_of,
    pointer_type,
    sequence,
    widened,
)
from .expressions import (
    PAIRED_FMA_SOURCE,
    LlvmExpressions,
    any_lane,
    constant,
    kept_apart,
    shuffle,
    type_name,
)
from .masked_load import masked_load, masked_store, pieces_of

ENTRY = "kernel"
_WIDEST_SHUFFLED_LOAD = 4  # in vectors
# TIR has no way to forbid unrolling. But LLVM leaves a loop alone if it has assembly, however empty.
_STAY_ROLLED_SOURCE = """
define linkonce_odr i32 @eg_stay_rolled() {
  call void asm sideeffect "", ""() nounwind willreturn memory(inaccessiblemem: readwrite)
  ret i32 0
}
"""


def prim_func(loops: Schedule[Statement], machine: Cpu) -> Tir:
    return _Function(loops, machine).build()


def _memory_type(buffer: Buffer) -> str:
    return "uint8" if buffer.dtype is BOOL else type_name(buffer.dtype)


def _declaration(buffer: Tir, address: Tir) -> Tir:
    data = tirx.call_intrin(
        pointer_type(str(buffer.dtype)), "tirx.reinterpret", tirx.Cast("uint64", address)
    )
    return tirx.DeclBuffer(buffer, data=data)


def _declare(name: str, dtype: str, size: int, address: Tir) -> tuple[Tir, Tir]:
    buffer = tirx.decl_buffer((index(max(size, 1)),), dtype, name, layout=None)
    return buffer, _declaration(buffer, address)


def _entry(parameter: Tir, statements: list[Tir]) -> Tir:
    function = tirx.PrimFunc([parameter], sequence(statements))
    return function.with_attr("global_symbol", ENTRY).with_attr("tirx.noalias", True)


def taking_table(function: Tir) -> Tir:
    """A function of buffers, made to take their addresses as ours do."""
    lowered = tvm.IRModule({ENTRY: function})
    passes = tvm.s_tir.transform
    # These look for the buffers among the parameters.
    for step in (
        passes.LowerInitBlock(),
        passes.PlanAndUpdateBufferAllocationLocation(),
        passes.ConvertBlocksToOpaque(),
        passes.CompactBufferAllocation(),
        passes.LowerOpaqueBlock(),
    ):
        lowered = step(lowered)
    function, parameter = lowered[ENTRY], tirx.Var("table", "int64")
    table, declaration = _declare("addresses", "int64", len(function.params), parameter)
    buffers = [
        _declaration(buffer, tirx.BufferLoad(table, [index(k)]))
        for k, buffer in enumerate(function.params)
    ]
    return _entry(parameter, [declaration, *buffers, function.body])


def allocating_on_cpu(function: Tir) -> Tir:
    """Says where the function's large temporaries go."""
    body = function.body
    for key, number in (("device_id", 0), ("device_type", 1)):
        body = tirx.AttrStmt(0, key, tirx.IntImm("int32", number), body)
    return function.with_body(body)


class LocalsWriter:
    """Keeps values in local variables, for the statements that are being written."""

    def __init__(self) -> None:
        self.written: list[Tir] = []
        self._locals: list[Tir] = []  # those of the function, or of the thread, being written

    def _local(self, dtype: str, size: int = 1) -> Tir:
        buffer = tirx.decl_buffer((size,), dtype, "local", scope="local", layout=None)
        self._locals.append(tirx.AllocBuffer(buffer))
        return buffer

    def _keep(self, value: Tir) -> Tir:
        """Keep a value in a local, which LLVM makes a register.

        Not `tirx.Bind`: TVM's analyzer inlines every binding, which takes exponential time.
        """
        stored = converted(value, "int32") if element_type(value) == "bool" else value
        buffer = self._local(str(stored.ty.dtype))
        self.written.append(tirx.BufferStore(buffer, stored, [0]))
        return converted(tirx.BufferLoad(buffer, [0]), element_type(value))


class _Function(Statements, LocalsWriter):
    def __init__(self, loops: Schedule[Statement], machine: Cpu) -> None:
        super().__init__()
        self._loops, self._machine = loops, machine
        self._imports: dict[str, None] = {}  # the source of each function that it calls
        self._parameter = tirx.Var("table", "int64")
        self._table, declaration = _declare(
            "addresses", "int64", loops.arguments + 1, self._parameter
        )
        self.declarations.append(declaration)

    def build(self) -> Tir:
        body = self.block(self._loops.body)
        for source in self._imports:
            body = tirx.AttrStmt(0, "pragma_import_llvm", source, body)
        return _entry(self._parameter, [*self.declarations, *self._locals, body])

    def declare(self, buffer: Buffer) -> Tir:
        dtype = _memory_type(buffer)
        if buffer.kind == "local":
            return self._aligned_local(dtype, buffer)
        if buffer.kind == "argument":
            address = tirx.BufferLoad(self._table, [index(buffer.position)])
        else:
            workspace = tirx.BufferLoad(self._table, [index(self._loops.arguments)])
            address = tirx.Add(workspace, index(buffer.position))
        declared, declaration = _declare(
            f"{buffer.kind}{buffer.position}", dtype, buffer.size, address
        )
        self.declarations.append(declaration)
        return declared

    def _aligned_local(self, dtype: str, buffer: Buffer) -> Tir:
        """TVM aligns an array of numbers to 16 bytes at most, and its vectors would straddle lines."""
        lanes = self._machine.vector_bytes // buffer.dtype.itemsize
        if buffer.size <= lanes:
            return self._local(dtype, buffer.size)
        vectors = self._local(f"{dtype}x{lanes}", ceil_div(buffer.size, lanes))
        numbers = tirx.decl_buffer((buffer.size,), dtype, "local", scope="local", layout=None)
        self._locals.append(tirx.DeclBuffer(numbers, data=vectors.data))
        return numbers

    def lowered(self, *roots: Expr) -> list[Tir]:
        legal = legalize(roots)
        return list(map(LlvmExpressions(legal, self._leaf, self._keep), legal))

    def kept(self, *values: Expr) -> list[Tir]:
        return list(map(self._keep, self.lowered(*values)))

    def bounds(self, loop: For) -> list[Tir]:
        bounds = (loop.start, affine.minus(loop.stop, loop.start))
        pairs = zip(bounds, self.lowered(*bounds), strict=True)
        return [x if e.op is Op.CONST else self._keep(x) for e, x in pairs]

    def loop_body(self, loop: For) -> Tir:
        """Each thread of a parallel loop has locals of its own."""
        if self._fills_registers(loop):
            self._imports[_STAY_ROLLED_SOURCE] = None
            call = tirx.Evaluate(tirx.call_extern("int32", "eg_stay_rolled"))
            return sequence([self.block(loop.body), call])
        if not loop.parallel:
            return self.block(loop.body)
        outer, self._locals = self._locals, []
        body = self.block(loop.body)
        own, self._locals = self._locals, outer
        return sequence([*own, body])

    def _fills_registers(self, loop: For) -> bool:
        """LLVM would unroll such a loop, and at times load so far ahead that the totals spill."""
        stores = [store for s in loop.body if isinstance(s, Assign) for store in s.stores]
        totals = {store.buffer for store in stores if store.buffer.kind == "local"}
        return not loop.unrolled and 2 * len(totals) > self._machine.registers

    def instruction(self, statement: Statement) -> None:
        match statement:
            case Assign(stores):
                self._assign(stores)
            case Prefetch(buffer, address, level):
                where = self.address(buffer, *self.lowered(affine.without_mod(address)))
                to_read_data = (tirx.IntImm("int32", flag) for flag in (0, 4 - level, 1))
                call = tirx.call_llvm_intrin("void", "llvm.prefetch", where, *to_read_data)
                self.written.append(tirx.Evaluate(call))

    def _assign(self, stores: Sequence[Store]) -> None:
        legal = legalize([e for store in stores for e in store.expressions])
        if any(e.op is Op.PAIRED_FMA for e in walk(*legal)):
            self._imports[PAIRED_FMA_SOURCE] = None
        lower = LlvmExpressions(legal, self._leaf, self._keep)
        values = [lower(e) if len(stores) == 1 else self._keep(lower(e)) for e in legal[1::3]]
        places = [self._indices(address, lower) for address in legal[::3]]
        masks = [None if valid is TRUE else self._keep(lower(valid)) for valid in legal[2::3]]
        for store, value, place, mask in zip(stores, values, places, masks, strict=True):
            value = converted(value, "uint8") if store.buffer.dtype is BOOL else value
            value = widened(value, lanes_of(place))
            if store.buffer.kind != "local":
                value = kept_apart(value)
            self.written.append(self._store(store.buffer, place, value, mask))

    def _store(self, target: Buffer, place: Tir, value: Tir, mask: Tir | None) -> Tir:
        if mask is None or lanes_of(mask) == 1:
            whole = tirx.BufferStore(self.buffer(target), value, [place])
            return whole if mask is None else tirx.IfThenElse(mask, whole, None)
        if isinstance(place, tirx.Ramp) and place.stride.value == 1:
            return masked_store(self.address(target, place.base), mask, value, self._machine)
        vectors = self._keep(place), self._keep(value), mask
        lanes = ([shuffle([x], [k]) for x in vectors] for k in range(lanes_of(place)))
        return sequence([self._store(target, *lane) for lane in lanes])

    def _indices(self, address: Expr, lower: Expressions) -> Tir:
        address = affine.without_mod(address)
        lane = lane_of(address)
        step = None if lane is None else stride(address, lane)
        if lane is None or step is None:
            return lower(address)
        start = lower(affine.combine((1, address), (-step, lane)))
        return tirx.Ramp(start if step == 1 else self._keep(start), index(step), lane.extent)

    def _leaf(self, node: Expr, lower: Expressions) -> Tir:
        if node.op is Op.VAR:
            return self.variables[node]
        return self._load(node.value, affine.without_mod(node.args[0]), node.args[1], lower)

    def _load(self, source: Buffer, address: Expr, valid: Expr, lower: Expressions) -> Tir:
        buffer, lane = self.buffer(source), lane_of(address)
        zero = tirx.IntImm("uint8", 0) if source.dtype is BOOL else constant(0, source.dtype)
        start, offsets = _pattern(address, lane)
        if (
            offsets is not None
            and (valid is TRUE or lane_of(valid) is None)
            and max(offsets) < (source.size if valid is TRUE else source.least_size)
        ):
            # The lanes lie close together: load them all at once, and put them in order.
            first, span = lower(start), max(offsets) + 1
            if valid is not TRUE:
                first = tirx.Select(lower(valid), first, index(0))
            value = tirx.BufferLoad(
                buffer, [tirx.Ramp(first, index(1), span) if span > 1 else first]
            )
            if offsets != list(range(span)):
                value = shuffle([value], offsets) if span > 1 else value
        elif lane is not None and offsets == list(range(lane.extent)):
            if pieces := pieces_of(address, valid, lane, source.dtype, self._machine):
                loads = [self._load(source, *piece, lower) for piece in pieces]
                return shuffle(loads, range(lane.extent))
            where = self.address(source, lower(start))
            return masked_load(where, widened(lower(valid), lane.extent), zero, self._machine)
        else:
            places = self._indices(address, lower)
            if valid is not TRUE:
                # One element for all the lanes is loaded once, if any of them wants it.
                is_wanted = lower(valid) if lane else any_lane(lower(valid))
                places = tirx.Select(*alike(is_wanted, places, index(0)))
            value = tirx.BufferLoad(buffer, [places])
        return value if valid is TRUE else tirx.Select(*alike(lower(valid), value, zero))


def _pattern(address: Expr, lane: Expr | None) -> tuple[Expr, list[int] | None]:
    """The lowest address of the lanes, and their offsets from it if those are fixed and small."""
    if lane is None:
        return address, [0]
    terms, _ = affine.split(address)
    own = affine.linear({term: c for term, c in terms.items() if lane in term.free})
    if own is lane:
        return affine.minus(address, lane), list(range(lane.extent))
    if own.free != {lane} or not all(map(_is_index_arithmetic, walk(own))):
        return address, None
    (offsets,) = evaluate([own], [lane], {})
    lowest = int(offsets.min())
    if np.ptp(offsets) >= _WIDEST_SHUFFLED_LOAD * lane.extent:
        return address, None
    return affine.combine((1, address), (-1, own), constant=lowest), (offsets - lowest).tolist()


def _is_index_arithmetic(e: Expr) -> bool:
    return e.op in (Op.CONST, Op.VAR, Op.LINEAR, Op.MIN, Op.MAX) or affine.is_division(e)
