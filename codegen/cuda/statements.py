"""One launch of a schedule as a CUDA function, which takes the address of a table of addresses."""

from __future__ import annotations

import tvm
from tvm import tirx

from ...dsl.ir import affine
from ...dsl.ir.expr import TRUE, Expr
from ...dsl.ir.operations import Op
from ...schedules.cuda.builder import Grid
from ...schedules.cuda.gpu import Gpu
from ...schedules.loops import Assign, Buffer, Call, For, Pointer, Statement
from ..expressions import Expressions
from ..legalize import legalize
from ..statements import Statements
from ..tir import Tir, converted, pointer_type, sequence
from .expressions import C_TYPES, CudaExpressions, stored_type
from .scalars import lane_by_lane, lane_variable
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


class _Function(Statements):
    def __init__(self, grid: Grid, arguments: int) -> None:
        super().__init__()
        self._grid, self._arguments = grid, arguments
        self._parameter = tirx.Var("table", pointer_type("int64"))
        self._table = tirx.decl_buffer((arguments + 1,), "int64", "addresses", layout=None)
        count = tirx.IntImm("int32", arguments + 1)
        own = tirx.call_extern(pointer_type("int64"), "eg_own_table", self._parameter, count)
        self.declarations = [tirx.DeclBuffer(self._table, data=own)]

    def build(self) -> Tir:
        axes = {"threadIdx.x": self._grid.thread, "blockIdx.x": self._grid.block}
        self.variables = {var: tirx.Var(tag[:-5], "int32") for tag, var in axes.items()}
        body = self.block(self._grid.body)
        body = sequence([*self.declarations, body])
        for tag, var in axes.items():
            axis = tirx.IterVar(
                tvm.ir.Range(0, var.extent), self.variables[var], tirx.IterVar.ThreadIndex, tag
            )
            body = tirx.AttrStmt(axis, "thread_extent", tirx.IntImm("int32", var.extent), body)
        function = tirx.PrimFunc([self._parameter], body)
        return function.with_attr("calling_conv", _KERNEL_LAUNCH).with_attr("tirx.noalias", True)

    def declare(self, buffer: Buffer) -> Tir:
        dtype, shape = stored_type(buffer.dtype), (tirx.IntImm("int64", max(buffer.size, 1)),)
        if buffer.kind == "local":
            declared = tirx.decl_buffer((buffer.size,), dtype, "local", scope="local", layout=None)
            self.declarations.append(tirx.AllocBuffer(declared))
        else:
            place = tirx.IntImm("int64", buffer.position)
            if buffer.kind == "argument":
                place = tirx.BufferLoad(self._table, [buffer.position])
            elif buffer.kind == "workspace":
                place = tirx.Add(tirx.BufferLoad(self._table, [self._arguments]), place)
            memory = "eg_shared" if buffer.kind == "shared" else "eg_global"
            data = tirx.call_extern(pointer_type(dtype), f"{memory}<{C_TYPES[dtype]}>", place)
            name = f"{buffer.kind}{buffer.position}"
            declared = tirx.decl_buffer(shape, dtype, name, layout=None)
            self.declarations.append(tirx.DeclBuffer(declared, data=data))
        return declared

    def _bind(self, value: Tir) -> Tir:
        var = tirx.Var("v", value.ty)
        self.written.append(tirx.Bind(var, value))
        return var

    def _leaf(self, node: Expr, lower: Expressions) -> Tir:
        if node.op is Op.VAR:
            return self.variables[node]
        (address, valid), name = node.args, lower.type_of(node)
        value = converted(tirx.BufferLoad(self.buffer(node.value), [lower(address)]), name)
        zero = converted(tirx.IntImm("int32", 0), name)
        return value if valid is TRUE else tirx.Select(lower(valid), value, zero)

    def lowered(self, *roots: Expr) -> list[Tir]:
        legal = legalize(roots, native=True)
        return list(map(CudaExpressions(legal, self._leaf, self._bind), legal))

    def instruction(self, statement: Statement) -> None:
        match statement:
            case Assign() if (lanes := lane_variable(statement)) and lanes not in self.variables:
                self.write(lane_by_lane(statement, lanes))
            case Assign(stores):
                lowered = self.lowered(
                    *(e for s in stores for e in (affine.without_mod(s.address), s.value))
                )
                for store, address, value in zip(stores, lowered[::2], lowered[1::2], strict=True):
                    value = converted(value, stored_type(store.buffer.dtype))
                    self.written.append(
                        tirx.BufferStore(self.buffer(store.buffer), value, [address])
                    )
            case Call(name, arguments):
                lowered = self.lowered(
                    *(
                        affine.without_mod(a.start) if isinstance(a, Pointer) else a
                        for a in arguments
                    )
                )
                given = (
                    self.address(a.buffer, x) if isinstance(a, Pointer) else x
                    for a, x in zip(arguments, lowered, strict=True)
                )
                self.written.append(tirx.Evaluate(tirx.call_extern("void", name, *given)))

    def bounds(self, loop: For) -> list[Tir]:
        """They are clamped, so that those of a loop that does not run fit its variable too."""
        start = affine.smaller(loop.start, affine.integer(loop.var.extent))
        count = affine.larger(affine.minus(loop.stop, start), affine.integer(0))
        name = CudaExpressions.index_type(loop.var.lo, loop.var.hi)
        return [converted(x, name) for x in self.lowered(start, count)]
