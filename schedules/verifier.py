"""Checks the loops that a schedule made. `dsl/ir/verifier.py` has the rules for their expressions."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from ..dsl.ir.dtypes import BOOL, INT64, DType
from ..dsl.ir.expr import Expr
from ..dsl.ir.verifier import Dialect, require, verify_expressions, verify_variables
from .loops import Assign, Call, For, If, Let, Pointer, Prefetch, Statement, lane_of


def verify_loops(body: Sequence[Statement], variables: Collection[Expr] = ()) -> None:
    """`variables` have values before `body` starts, as a GPU's block and thread do."""
    roots: list[Expr] = []

    def use(expressions: Iterable[Expr], dtype: DType | None, bound: frozenset[Expr]) -> None:
        for e in expressions:
            require(dtype in (None, e.dtype), f"a statement needs {dtype} here", e)
            verify_variables(e, bound)
            roots.append(e)

    def enter(statements: Sequence[Statement], bound: frozenset[Expr]) -> None:
        for statement in statements:
            match statement:
                case Assign(stores):
                    for store in stores:
                        use([store.address], INT64, bound)
                        use([store.value], store.buffer.dtype, bound)
                        use([store.valid], BOOL, bound)
                        fits = lane_of(store.value) in (None, lane_of(store.address))
                        require(fits, "a vector and its addresses differ in width", store.value)
                case For(var, start, stop, inner):
                    use([start, stop], INT64, bound)
                    require(start.lo >= 0 and stop.hi <= var.extent, "a loop leaves its range", var)
                    enter(inner, bound | {var})
                case If(condition, inner, otherwise):
                    use([condition], BOOL, bound)
                    enter([*inner, *otherwise], bound)
                case Let(values, inner):
                    use(values.values(), INT64, bound)
                    enter(inner, bound.union(values))
                case Prefetch(_, address):
                    use([address], INT64, bound)
                case Call(_, arguments):
                    use((a.start if isinstance(a, Pointer) else a for a in arguments), None, bound)

    enter(body, frozenset(variables))
    verify_expressions(roots, Dialect.SCHEDULED)
