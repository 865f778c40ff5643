"""Finds the contractions that cuBLASLt can take: sums of products of plain matrices, in whole vectors.

The library adds a bias and rounds. Whatever else the step does is left to a launch of ours, as the library's
other epilogues differ from the definitions: its GELU is the tanh form, and its ReLU says nothing of NaN.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from ...dsl.ir import affine, algebra
from ...dsl.ir.contraction import Contraction
from ...dsl.ir.dtypes import DType
from ...dsl.ir.expr import TRUE, ZERO, Expr, walk
from ...dsl.ir.operations import Op, Reducer
from ..loops import Buffer, Pointer, flattened, load
from ..nest import Nest, loads
from .builder import VECTOR_BYTES, GpuBuilder

ALIGNMENT = 256  # of the library's workspace
_LEAST_WORK = 1 << 24  # anything smaller is all launch, and ours needs no second one
_MOST_BATCH, _MOST_EXTENT = 65535, 2**31 - 1


@dataclass(frozen=True)
class Matrix:
    """It starts `offset` bytes after an entry of its kernel's table. The last entry is the workspace.

    Its rows are `pitch` elements apart, or its columns are if it `is_transposed`. The next of a batch is
    `stride` elements on.
    """

    entry: int
    offset: int
    dtype: str
    is_transposed: bool = False
    pitch: int = 0
    stride: int = 0


@dataclass(frozen=True)
class LibraryCall:
    """`output = left @ right + bias`, where `left` is `rows` by `depth`. It is all plain data."""

    batch: int
    rows: int
    columns: int
    depth: int
    left: Matrix
    right: Matrix
    output: Matrix
    bias: Matrix | None = None
    workspace: Matrix | None = None  # it has room to start at a multiple of `ALIGNMENT`
    workspace_bytes: int = 0

    @property
    def positions(self) -> list[int]:
        """The entries of the table that it uses."""
        used = self.left, self.right, self.output, self.bias, self.workspace
        return [matrix.entry for matrix in used if matrix]

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        matrices = {name: Matrix(**x) for name, x in fields.items() if isinstance(x, dict)}
        return cls(**{**fields, **matrices})


def library_call(
    builder: GpuBuilder, nest: Nest, roles: Contraction
) -> tuple[LibraryCall, Nest] | None:
    """The call, and the nest that makes the stores which it leaves."""
    body = nest.body
    is_dot = nest.reducer is Reducer.SUM and body.op is Op.MUL and body.dtype.is_floating_point
    if not (is_dot and nest.is_unconditional):
        return None
    groups = roles.batch, roles.rows, roles.columns, nest.reduce_axes
    (b, m, n, k), digits = zip(*(flattened(builder, group) for group in groups), strict=True)
    flat = nest.substituted({var: e for group in digits for var, e in group.items()})
    factors = sorted(map(_unwidened, flat.body.args), key=lambda e: n in e.free)
    left, right = _matrix(factors[0], b, m, k), _matrix(factors[-1], b, k, n)
    if not (left and right and left.dtype == right.dtype) or b.extent > _MOST_BATCH:
        return None
    if n.extent * factors[0].dtype.itemsize % VECTOR_BYTES:
        return None
    if not builder.pick(
        "library", math.prod(v.extent for v in (b, m, n, k)) >= _LEAST_WORK, (0, 1)
    ):
        return None

    values = [store.value for store in flat.stores]
    epilogues = _epilogues(flat, factors[0].dtype, b, n)
    made, bias = next((e, bias) for e, bias in epilogues if _stands_for(e, flat.result, values))
    read = {access.value for access in loads(*values)}
    for store in flat.stores:
        output = _matrix(load(store.buffer, store.address), b, m, n)
        if store.value is made and store.buffer not in read and output and not output.is_transposed:
            break
    else:
        shape = [var.extent for var in (b, m, n)]
        buffer = builder.workspace(made.dtype, math.prod(shape), ALIGNMENT)
        store = Pointer(buffer).store(affine.flat_index((b, m, n), shape), made)
        output = _matrix(load(buffer, store.address), b, m, n)
    assert output

    room = (32 if builder.gpu.capability >= 90 else 4) << 20  # as NVIDIA recommends
    room = min(room, 16 * b.extent * m.extent * n.extent * body.dtype.itemsize)
    workspace = _start(builder.workspace(DType.uint8, room + ALIGNMENT), 0)
    extents = b.extent, m.extent, n.extent, k.extent
    known = {made: load(store.buffer, store.address)}
    rest = (
        replace(s, value=algebra.replace(s.value, known)) for s in flat.stores if s is not store
    )
    axes = tuple(var for var in (b, m, n) if var is not ZERO)
    return LibraryCall(*extents, left, right, output, bias, workspace, room), Nest(
        axes, tuple(rest)
    )


def _stands_for(part: Expr, result: Expr, values: list[Expr]) -> bool:
    """Whether the values use the result only by way of that part."""
    return part is result or result not in walk(*values, stop=lambda e: e is part)


def _unwidened(e: Expr) -> Expr:
    return e.args[0] if e.op is Op.CAST and e.args[0].dtype.working is e.dtype else e


def _start(buffer: Buffer, first: int) -> Matrix:
    offset = first * buffer.dtype.itemsize
    if buffer.kind == "argument":
        return Matrix(buffer.position, offset, str(buffer.dtype))
    return Matrix(-1, buffer.position + offset, str(buffer.dtype))


def _is_in_vectors(access: Expr, *counts: int) -> bool:
    """An argument can be one slice of a longer array, so only its size says how it is aligned."""
    buffer = access.value
    return not any(count * buffer.dtype.itemsize % VECTOR_BYTES for count in (buffer.size, *counts))


def _matrix(access: Expr, batch: Expr, row: Expr, column: Expr) -> Matrix | None:
    if access.op is not Op.LOAD or access.args[1] is not TRUE:
        return None
    terms, first = affine.split(affine.without_mod(access.args[0]))
    is_transposed = terms.get(column) != 1
    outer, inner = (column, row) if is_transposed else (row, column)
    pitch, step = terms.pop(outer, 0), terms.pop(batch, 0)
    is_plain = terms == {inner: 1} and inner.extent <= pitch <= _MOST_EXTENT and step >= 0
    if (
        is_plain
        and outer.extent <= _MOST_EXTENT
        and _is_in_vectors(access, first, inner.extent, pitch, step)
    ):
        return replace(
            _start(access.value, first), is_transposed=is_transposed, pitch=pitch, stride=step
        )
    return None


def _epilogues(
    nest: Nest, dtype: DType, batch: Expr, column: Expr
) -> Iterator[tuple[Expr, Matrix | None]]:
    """What the library could give, each with its bias. Those that do the most come first."""
    total = nest.result
    for node in walk(*(store.value for store in nest.stores)) if batch is ZERO else ():
        if node.op is Op.ADD and total in node.args:
            bias = _unwidened(node.args[node.args[0] is total])
            if bias.op is Op.LOAD and bias.dtype is dtype and bias.args[1] is TRUE:
                terms, first = affine.split(affine.without_mod(bias.args[0]))
                if terms == {column: 1} and _is_in_vectors(bias, first):
                    yield algebra.cast(node, dtype), _start(bias.value, first)
    yield algebra.cast(total, dtype), None
    yield total, None
