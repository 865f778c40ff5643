"""One launch of a schedule as a CUDA function, which takes the address of a table of addresses."""

from __future__ import annotations

import tvm
from tvm import tirx

from ...dsl.ir import affine
from ...dsl.ir.expr import Expr
from ...schedules.cuda.builder import Grid
from ...schedules.cuda.gpu import Gpu
from ...schedules.loops import Assign, Buffer, Call, For, If, Let, Pointer, Statement
from ..legalize import legalize
from ..llvm.expressions import Tir, pointer_type
from ..llvm.statements import StatementWriter, sequence
from .expressions import C_TYPES, Expressions, converted, stored_type, type_of
from .scalars import lane_by_lane, lanes_of
from .writing import written_by_tvm

_KERNEL_LAUNCH = 2  # TVM's calling convention for a function that the host launches
_DEFINITION = 'extern "C" __global__'


def function_source(name: str, grid: Grid, arguments: int, gpu: Gpu) -> str:
    """As on the CPU, none of TVM's passes run. The function needs our prelude, and not TVM's."""
    function = _Function(grid, arguments).build().with_attr("global_symbol", name)
    target = tvm.target.Target({"kind": "cuda", "arch": f"sm_{gpu.capability}"})
    source = written_by_tvm(tvm.IRModule({name: function}), target)
    source = source[source.rindex(_DEFINITION) :].strip() + "\n"
    bounds = f"__launch_bounds__({grid.thread.extent}"
    return source.replace(bounds, f"{bounds}, {grid.residents}")


class _Function(StatementWriter):
    def __init__(self, grid: Grid, arguments: int) -> None:
        super().__init__()
        self._grid, self._arguments = grid, arguments
        self._parameter = tirx.Var("table", pointer_type("int64"))
        self._table = tirx.decl_buffer((arguments + 1,), "int64", "addresses", layout=None)
        self._declarations = [tirx.DeclBuffer(self._table, data=self._parameter)]
        self._buffers: dict[Buffer, Tir] = {}
        self._variables: dict[Expr, Tir] = {}

    def build(self) -> Tir:
        axes = {"threadIdx.x": self._grid.thread, "blockIdx.x": self._grid.block}
        self._variables = {var: tirx.Var(tag[:-5], "int32") for tag, var in axes.items()}
        body = self._block(self._grid.body)
        body = sequence([*self._declarations, body])
        for tag, var in axes.items():
            axis = tirx.IterVar(
                tvm.ir.Range(0, var.extent), self._variables[var], tirx.IterVar.ThreadIndex, tag
            )
            body = tirx.AttrStmt(axis, "thread_extent", tirx.IntImm("int32", var.extent), body)
        function = tirx.PrimFunc([self._parameter], body)
        return function.with_attr("calling_conv", _KERNEL_LAUNCH).with_attr("tirx.noalias", True)

    def _buffer(self, buffer: Buffer) -> Tir:
        if buffer in self._buffers:
            return self._buffers[buffer]
        dtype, shape = stored_type(buffer.dtype), (tirx.IntImm("int64", max(buffer.size, 1)),)
        if buffer.kind == "local":
            declared = tirx.decl_buffer((buffer.size,), dtype, "local", scope="local", layout=None)
            self._declarations.append(tirx.AllocBuffer(declared))
        else:
            place = tirx.IntImm("int64", buffer.position)
            if buffer.kind == "argument":
                place = tirx.BufferLoad(self._table, [buffer.position])
            elif buffer.kind == "workspace":
                place = tirx.Add(tirx.BufferLoad(self._table, [self._arguments]), place)
            memory = "eg_shared" if buffer.kind == "shared" else "eg_global"
            data = tirx.call_extern(pointer_type(dtype), f"{memory}<{C_TYPES[dtype]}>", place)
            declared = tirx.decl_buffer(
                shape, dtype, f"{buffer.kind}{buffer.position}", layout=None
            )
            self._declarations.append(tirx.DeclBuffer(declared, data=data))
        self._buffers[buffer] = declared
        return declared

    def _bind(self, value: Tir) -> Tir:
        var = tirx.Var("v", value.ty)
        self._statements.append(tirx.Bind(var, value))
        return var

    def _lowered(self, *roots: Expr) -> list[Tir]:
        return list(
            map(
                Expressions(self._variables, self._buffer, self._bind),
                legalize(roots, native=True),
            )
        )

    def _emit(self, statement: Statement) -> None:
        match statement:
            case Assign() if (lanes := lanes_of(statement)) and lanes not in self._variables:
                for part in lane_by_lane(statement, lanes):
                    self._emit(part)
            case Assign(stores):
                lowered = self._lowered(
                    *(e for s in stores for e in (affine.without_mod(s.address), s.value))
                )
                for store, address, value in zip(stores, lowered[::2], lowered[1::2], strict=True):
                    value = converted(value, stored_type(store.buffer.dtype))
                    self._statements.append(
                        tirx.BufferStore(self._buffer(store.buffer), value, [address])
                    )
            case If():
                self._branch(statement)
            case Let(values, body):
                self._variables.update(zip(values, self._lowered(*values.values()), strict=True))
                for inner in body:
                    self._emit(inner)
            case Call(name, arguments):
                lowered = self._lowered(
                    *(
                        affine.without_mod(a.start) if isinstance(a, Pointer) else a
                        for a in arguments
                    )
                )
                given = (
                    self._address(a.buffer, x) if isinstance(a, Pointer) else x
                    for a, x in zip(arguments, lowered, strict=True)
                )
                self._statements.append(tirx.Evaluate(tirx.call_extern("void", name, *given)))
            case For():
                self._loop(statement)

    def _loop(self, loop: For) -> None:
        name = type_of(loop.var)
        # Clamped, so that the bounds of a loop that does not run fit its variable too.
        end = affine.integer(loop.var.extent)
        start = affine.smaller(loop.start, end)
        count = affine.larger(affine.minus(loop.stop, start), affine.integer(0))
        bounds = [converted(x, name) for x in self._lowered(start, count)]
        var = self._variables[loop.var] = tirx.Var("i", name)
        body = self._block(loop.body)
        del self._variables[loop.var]
        kind = tirx.ForKind.UNROLLED if loop.unrolled else tirx.ForKind.SERIAL
        self._statements.append(tirx.For(var, *bounds, kind, body))

    def _address(self, buffer: Buffer, position: Tir) -> Tir:
        element = tirx.BufferLoad(self._buffer(buffer), [position])
        return tirx.call_intrin(pointer_type(stored_type(buffer.dtype)), "tirx.address_of", element)
