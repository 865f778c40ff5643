"""A view is a tensor and an index map. This file reads and writes through the map."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..base.errors import ArgumentError
from ..base.origin import here
from .ir import affine, algebra
from .ir.dtypes import INT64
from .ir.expr import ZERO, Expr, reads, walk
from .ir.interpreter import evaluate
from .ir.lengths import is_ragged
from .ir.operations import Op, Reducer
from .ir.primitives import Array
from .ir.solver import Preimage, solve
from .ir.values import Scatter, Shape, Stage, Value, filled


@dataclass(frozen=True)
class IndexMap:
    """The element at the axes of `shape` is the source's element at `subscripts`."""

    shape: Shape
    subscripts: tuple[Expr, ...]
    source_shape: Shape
    detaches: bool = False
    known_position: Expr | None = field(default=None, compare=False)  # in the source, row-major

    @cached_property
    def axes(self) -> tuple[Expr, ...]:
        return affine.variables(self.shape)

    def after(self, inner: IndexMap) -> IndexMap:
        """The map straight to the source of `inner`, whose view is the source of this one."""
        *subscripts, position = algebra.substitute_all(
            [*inner.subscripts, inner._position],
            dict(zip(inner.axes, self.subscripts, strict=True)),
        )
        if self.is_reshape and inner.is_affine:
            position = inner._position_of_element(self._position)
        detaches = self.detaches or inner.detaches
        return IndexMap(self.shape, tuple(subscripts), inner.source_shape, detaches, position)

    @cached_property
    def is_reshape(self) -> bool:
        number = affine.flat_index(self.axes, self.shape)
        is_whole = math.prod(self.shape) == math.prod(self.source_shape) != 0
        return is_whole and self.subscripts == affine.unflatten(number, self.source_shape)

    @cached_property
    def _position(self) -> Expr:
        """In the source. The algebra cannot always join the digits of a reshape again."""
        if self.is_reshape:
            return affine.flat_index(self.axes, self.shape)
        position = self.known_position or affine.flat_index(self.subscripts, self.source_shape)
        return affine.without_mod(position)

    def _position_of_element(self, number: Expr) -> Expr:
        """From its row-major number in an affine view. Axes that run on into the next count as one."""
        sizes: list[int] = []
        strides: list[int] = []
        for axis in (axis for axis in self.axes if axis.free):
            stride = affine.parts_of(self._position)[0].get(axis, 0)
            if strides and strides[-1] == stride * axis.extent:
                sizes[-1], strides[-1] = sizes[-1] * axis.extent, stride
            else:
                sizes, strides = [*sizes, axis.extent], [*strides, stride]
        start = algebra.substitute(self._position, dict.fromkeys(self.axes, ZERO))
        return affine.combine(
            (1, start), *zip(strides, affine.unflatten(number, sizes), strict=True)
        )

    @cached_property
    def strided(self) -> tuple[int, tuple[int, ...]] | None:
        """`(offset, strides)` in elements, if the map can be put that way."""
        terms, offset = affine.split(self._position)
        if 0 in self.shape or not terms.keys() <= set(self.axes):
            return None
        return offset, tuple(terms.get(axis, 0) for axis in self.axes)

    @property
    def is_affine(self) -> bool:
        """Whether it has strides, even if its offset is only known at run time."""
        return all(
            term.op is Op.VAR or not term.free for term in affine.parts_of(self._position)[0]
        )

    @cached_property
    def uses_traced_values(self) -> bool:
        return bool(reads(*self.subscripts))

    @cached_property
    def lengths(self) -> list[int]:
        """Those that it is made of."""
        sizes = (node.value for node in walk(*self.subscripts) if node.op is Op.SIZE)
        return [*filter(is_ragged, (*self.shape, *self.source_shape)), *sizes]

    @property
    def is_contiguous(self) -> bool:
        gap = affine.minus(self._position, affine.flat_index(self.axes, self.shape))
        return 0 in self.shape or not gap.free

    @cached_property
    def _inverse(self) -> Preimage | None:
        """Which element of the view each of the source's is, if the solver can say."""
        targets = affine.variables(self.source_shape)
        problems = (
            (self.subscripts, targets),
            # The digits of a reshape may invert only as one number.
            ([self._position], [affine.flat_index(targets, self.source_shape)]),
        )
        preimages = (solve(self.axes, *problem) for problem in problems)
        return next((preimage for preimage in preimages if not preimage.free), None)

    @property
    def has_distinct_elements(self) -> bool:
        """Whether that can be proved."""
        return 0 in self.shape or self._inverse is not None

    def _require_distinct_elements(self) -> None:
        if self.has_distinct_elements:
            return
        if self.uses_traced_values:
            raise ArgumentError(
                "cannot write through this view, as data decides whether several of its elements "
                "are one element of its base; assign with base[indices] = value instead"
            )
        size = operator.index(math.prod(self.shape))
        if size > math.prod(self.source_shape) or np.unique(self._positions()).size < size:
            raise ArgumentError(
                "cannot write through this view, as several of its elements are one element of its "
                "base; write to a .clone() of it instead"
            )

    def read_value(self, source: Value) -> Value:
        body = (
            algebra.const(0, source.dtype)
            if 0 in self.shape
            else algebra.read(source, self.subscripts)
        )
        body = algebra.apply(Op.DETACH, body) if self.detaches else body
        return Stage(shape=self.shape, dtype=source.dtype, body=body, origin=here())

    def written_value(self, source: Value, new: Value) -> Value:
        """The source, after `new` was written through the view."""
        if 0 in self.shape:
            return source
        self._require_distinct_elements()
        preimage = self._inverse or self._tabulated_inverse()
        element = algebra.substitute(new.element, preimage.values)
        body = algebra.select(preimage.guard, element, source.element)
        return Stage(shape=source.shape, dtype=source.dtype, body=body, origin=here())

    def _tabulated_inverse(self) -> Preimage:
        """Each element of the view notes its own position at its place in the source."""
        table = Scatter(
            shape=self.source_shape,
            dtype=INT64,
            origin=here(),
            base=filled(self.source_shape, -1, INT64, origin=here()),
            extents=self.shape,
            indices=self.subscripts,
            body=affine.flat_index(self.axes, self.shape),
            reducer=Reducer.MAX,
        )
        position = affine.saturated(table.element)
        values = dict(zip(self.axes, affine.unflatten(position, self.shape), strict=True))
        return Preimage(values, (), affine.nonnegative(position), searched=False)

    def read_array(self, source: Array) -> Array:
        """Shares the source's memory if the map is strided."""
        if self.strided is None:
            return np.asarray(source.reshape(-1)[self._positions()]).reshape(self.shape)
        offset, strides = self.strided
        size = source.itemsize
        memory: Any = source.reshape(-1).view(np.uint8)
        return np.ndarray(
            self.shape, source.dtype, memory, offset * size, [s * size for s in strides]
        )

    def write_array(self, source: Array, new: Array) -> None:
        self._require_distinct_elements()
        if self.strided is None:
            source.reshape(-1)[self._positions()] = new.copy()
        else:
            self.read_array(source)[...] = new

    def _positions(self) -> Array:
        return evaluate([self._position], self.axes, {})[0]


def repeats(size: int) -> bool:
    """Whether an axis of this size is broadcast. One whose size changes never is: it must match."""
    return type(size) is int and size == 1


def broadcast_indices(indices: Sequence[Any], shape: Shape) -> tuple[Any, ...]:
    """The subscripts with which a tensor of `shape` is read when it is broadcast over `indices`."""
    own = indices[len(indices) - len(shape) :]
    return tuple(0 if repeats(size) else index for index, size in zip(own, shape, strict=True))
