"""A loop program as a TVM PrimFunc, which takes the address of a table of addresses."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tvm
from tvm import tirx

from ...dsl.ir import affine
from ...dsl.ir.dtypes import BOOL
from ...dsl.ir.expr import TRUE, Expr, walk
from ...dsl.ir.interpreter import evaluate
from ...dsl.ir.operations import Op
from ...schedules.loops import (
    Assign,
    Buffer,
    For,
    If,
    Let,
    Loops,
    Prefetch,
    Statement,
    Store,
    lane_of,
    stride,
)
from ...schedules.machine import Cpu
from ..legalize import legalize
from .expressions import (
    Expressions,
    Tir,
    alike,
    constant,
    converted,
    index,
    lanes_of,
    pointer_type,
    shuffle,
    type_name,
    vector_of,
    widened,
)
from .masked_load import masked_load, pieces_of

ENTRY = "kernel"
_WIDEST_SHUFFLED_LOAD = 4  # in vectors


def prim_func(loops: Loops, machine: Cpu) -> Tir:
    return _Function(loops, machine).build()


def sequence(statements: list[Tir]) -> Tir:
    if len(statements) < 2:
        return statements[0] if statements else tirx.Evaluate(0)
    return tirx.SeqStmt(statements)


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


class StatementWriter:
    """What writing loops as TIR has in common on every target."""

    def __init__(self) -> None:
        self._statements: list[Tir] = []  # of the block that is being written

    def _lowered(self, *roots: Expr) -> list[Tir]:
        raise NotImplementedError

    def _emit(self, statement: Statement) -> None:
        raise NotImplementedError

    def _block(self, statements: Sequence[Statement]) -> Tir:
        outer, self._statements = self._statements, []
        for statement in statements:
            self._emit(statement)
        inner, self._statements = self._statements, outer
        return sequence(inner)

    def _branch(self, branch: If) -> None:
        (test,) = self._lowered(branch.condition)
        body = self._block(branch.body)
        otherwise = self._block(branch.otherwise) if branch.otherwise else None
        self._statements.append(tirx.IfThenElse(test, body, otherwise))


class LocalsWriter(StatementWriter):
    """Writes statements for LLVM, and the local variables that they need."""

    def __init__(self) -> None:
        super().__init__()
        self._locals: list[Tir] = []  # those of the function, or of the thread, being written

    def _local(self, dtype: str, size: int) -> Tir:
        buffer = tirx.decl_buffer((size,), dtype, "local", scope="local", layout=None)
        self._locals.append(tirx.AllocBuffer(buffer))
        return buffer

    def _share(self, value: Tir) -> Tir:
        """Keep a value in a local, which LLVM makes a register.

        Not `tirx.Bind`: TVM's analyzer inlines every binding, which takes exponential time.
        """
        name, lanes = str(value.ty.dtype), lanes_of(value)
        is_bool = name.startswith("bool")
        buffer = self._local(vector_of("int32", lanes) if is_bool else name, 1)
        self._statements.append(
            tirx.BufferStore(buffer, converted(value, "int32") if is_bool else value, [0])
        )
        kept = tirx.BufferLoad(buffer, [0])
        return converted(kept, "bool") if is_bool else kept


class _Function(LocalsWriter):
    def __init__(self, loops: Loops, machine: Cpu) -> None:
        super().__init__()
        self._loops, self._machine = loops, machine
        self._parameter = tirx.Var("table", "int64")
        self._table, declaration = _declare(
            "addresses", "int64", loops.arguments + 1, self._parameter
        )
        self._declarations = [declaration]
        self._buffers: dict[Buffer, Tir] = {}
        self._variables: dict[Expr, Tir] = {}

    def build(self) -> Tir:
        body = self._block(self._loops.body)
        return _entry(self._parameter, [*self._declarations, *self._locals, body])

    def _buffer(self, buffer: Buffer) -> Tir:
        if buffer not in self._buffers:
            dtype = _memory_type(buffer)
            if buffer.kind == "local":
                self._buffers[buffer] = self._local(dtype, buffer.size)
            else:
                is_argument = buffer.kind == "argument"
                slot = buffer.position if is_argument else self._loops.arguments
                address = tirx.BufferLoad(self._table, [index(slot)])
                address = address if is_argument else tirx.Add(address, index(buffer.position))
                name = f"{buffer.kind}{buffer.position}"
                self._buffers[buffer], declaration = _declare(name, dtype, buffer.size, address)
                self._declarations.append(declaration)
        return self._buffers[buffer]

    def _lowered(self, *roots: Expr) -> list[Tir]:
        legal = legalize(roots)
        return list(map(Expressions(legal, self._leaf, self._share), legal))

    def _emit(self, statement: Statement) -> None:
        match statement:
            case Assign(stores):
                self._assign(stores)
            case If():
                self._branch(statement)
            case Let(values, body):
                self._variables.update(
                    zip(values, map(self._share, self._lowered(*values.values())), strict=True)
                )
                inner = self._block(body)
                self._statements.append(inner)
            case Prefetch(buffer, address):
                where = self._address(buffer, *self._lowered(affine.without_mod(address)))
                read_into_all_caches = (tirx.IntImm("int32", flag) for flag in (0, 3, 1))
                self._statements.append(
                    tirx.Evaluate(
                        tirx.call_llvm_intrin("void", "llvm.prefetch", where, *read_into_all_caches)
                    )
                )
            case For():
                self._loop(statement)

    def _loop(self, loop: For) -> None:
        bounds = (loop.start, affine.minus(loop.stop, loop.start))
        start, count = (
            x if e.op is Op.CONST else self._share(x)
            for e, x in zip(bounds, self._lowered(*bounds), strict=True)
        )
        var = self._variables[loop.var] = tirx.Var("i", "int64")
        if loop.parallel:
            outer, self._locals = self._locals, []
            body = self._block(loop.body)
            body, self._locals = sequence([*self._locals, body]), outer
        else:
            body = self._block(loop.body)
        kind = tirx.ForKind.PARALLEL if loop.parallel else tirx.ForKind.SERIAL
        self._statements.append(tirx.For(var, start, count, kind, body))

    def _assign(self, stores: Sequence[Store]) -> None:
        legal = legalize([e for store in stores for e in (store.address, store.value)])
        lower = Expressions(legal, self._leaf, self._share)
        values = [lower(e) if len(stores) == 1 else self._share(lower(e)) for e in legal[1::2]]
        places = [self._indices(address, lower) for address in legal[::2]]
        for store, value, place in zip(stores, values, places, strict=True):
            value = converted(value, "uint8") if store.buffer.dtype is BOOL else value
            self._statements.append(
                tirx.BufferStore(
                    self._buffer(store.buffer), widened(value, lanes_of(place)), [place]
                )
            )

    def _address(self, buffer: Buffer, position: Tir) -> Tir:
        element = tirx.BufferLoad(self._buffer(buffer), [position])
        return tirx.call_intrin(pointer_type(_memory_type(buffer)), "tirx.address_of", element)

    def _indices(self, address: Expr, lower: Expressions) -> Tir:
        address = affine.without_mod(address)
        lane = lane_of(address)
        step = None if lane is None else stride(address, lane)
        if lane is None or step is None:
            return lower(address)
        start = lower(affine.combine((1, address), (-step, lane)))
        return tirx.Ramp(start if step == 1 else self._share(start), index(step), lane.extent)

    def _leaf(self, node: Expr, lower: Expressions) -> Tir:
        if node.op is Op.VAR:
            return self._variables[node]
        value = self._load(node.value, affine.without_mod(node.args[0]), node.args[1], lower)
        return converted(value, "bool") if node.dtype is BOOL else value

    def _load(self, source: Buffer, address: Expr, valid: Expr, lower: Expressions) -> Tir:
        buffer, lane = self._buffer(source), lane_of(address)
        zero = tirx.IntImm("uint8", 0) if source.dtype is BOOL else constant(0, source.dtype)
        start, offsets = _pattern(address, lane)
        if (
            offsets is not None
            and (valid is TRUE or lane_of(valid) is None)
            and max(offsets) < source.size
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
            where = self._address(source, lower(start))
            return masked_load(where, widened(lower(valid), lane.extent), zero, self._machine)
        else:
            places = self._indices(address, lower)
            if valid is not TRUE:
                places = tirx.Select(*alike(lower(valid), places, index(0)))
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
