"""Lowers a schedule's loops to TIR. A back end's subclass adds its memory and its instructions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tvm import tirx

from ..dsl.ir.expr import Expr
from ..schedules.loops import Buffer, For, If, Let, Statement
from .tir import Tir, pointer_type, sequence


class Statements(ABC):
    """Writes one function, which finds its buffers through a table of addresses."""

    def __init__(self) -> None:
        super().__init__()
        self.written: list[Tir] = []  # the statements of the block that is being written
        self.declarations: list[Tir] = []  # these go at the top of the function
        self.variables: dict[Expr, Tir] = {}
        self._buffers: dict[Buffer, Tir] = {}

    @abstractmethod
    def lowered(self, *roots: Expr) -> list[Tir]:
        """Legalise and lower the expressions of one statement."""

    @abstractmethod
    def declare(self, buffer: Buffer) -> Tir:
        """Make TVM's buffer for one of ours, at its first use."""

    @abstractmethod
    def bounds(self, loop: For) -> Sequence[Tir]:
        """The loop's start and count, in the type that its variable is to have."""

    @abstractmethod
    def instruction(self, statement: Statement) -> None:
        """Write a statement that holds no others, such as an assignment."""

    def kept(self, *values: Expr) -> list[Tir]:
        """Lower values that will be used many times."""
        return self.lowered(*values)

    def loop_body(self, loop: For) -> Tir:
        return self.block(loop.body)

    def buffer(self, buffer: Buffer) -> Tir:
        if buffer not in self._buffers:
            self._buffers[buffer] = self.declare(buffer)
        return self._buffers[buffer]

    def address(self, buffer: Buffer, position: Tir) -> Tir:
        element = tirx.BufferLoad(self.buffer(buffer), [position])
        return tirx.call_intrin(pointer_type(str(element.ty.dtype)), "tirx.address_of", element)

    def block(self, statements: Sequence[Statement]) -> Tir:
        outer, self.written = self.written, []
        self.write(statements)
        inner, self.written = self.written, outer
        return sequence(inner)

    def write(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case If(condition, body, otherwise):
                    (test,) = self.lowered(condition)
                    sides = self.block(body), self.block(otherwise) if otherwise else None
                    self.written.append(tirx.IfThenElse(test, *sides))
                case Let(values, body):
                    self.variables.update(zip(values, self.kept(*values.values()), strict=True))
                    self.write(body)
                case For():
                    self._loop(statement)
                case _:
                    self.instruction(statement)

    def _loop(self, loop: For) -> None:
        start, count = self.bounds(loop)
        var = self.variables[loop.var] = tirx.Var("i", start.ty)
        body = self.loop_body(loop)
        del self.variables[loop.var]
        kinds = tirx.ForKind
        kind = (
            kinds.PARALLEL if loop.parallel else kinds.UNROLLED if loop.unrolled else kinds.SERIAL
        )
        self.written.append(tirx.For(var, start, count, kind, body))
