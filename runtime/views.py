"""A view is a tensor and an index map. This file reads and writes through the map."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..dsl import affine, algebra
from ..dsl.errors import ArgumentError
from ..dsl.expr import Expr, reads
from ..dsl.interpreter import evaluate
from ..dsl.origin import here
from ..dsl.primitives import Array
from ..dsl.solver import Preimage, solve
from ..dsl.values import Shape, Stage, Value


@dataclass(frozen=True)
class IndexMap:
    """The element at the axes of `shape` is the source's element at `subscripts`."""

    shape: Shape
    subscripts: tuple[Expr, ...]
    source_shape: Shape
    detaches: bool = False

    @cached_property
    def axes(self) -> tuple[Expr, ...]:
        return affine.variables(self.shape)

    def after(self, inner: IndexMap) -> IndexMap:
        """The map straight to the source of `inner`, whose view is the source of this one."""
        subscripts = algebra.substitute_all(
            inner.subscripts, dict(zip(inner.axes, self.subscripts, strict=True))
        )
        return IndexMap(
            self.shape, tuple(subscripts), inner.source_shape, self.detaches or inner.detaches
        )

    @cached_property
    def _position(self) -> Expr:
        return affine.without_mod(affine.flat_index(self.subscripts, self.source_shape))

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
        return all(term.op == "var" or not term.free for term in affine.split(self._position)[0])

    @cached_property
    def uses_traced_values(self) -> bool:
        return bool(reads(*self.subscripts))

    @property
    def is_contiguous(self) -> bool:
        gap = affine.minus(self._position, affine.flat_index(self.axes, self.shape))
        return 0 in self.shape or not gap.free

    def _preimage(self) -> Preimage:
        preimage = solve(self.axes, self.subscripts, affine.variables(self.source_shape))
        if preimage.free and 0 not in self.shape:
            raise ArgumentError(
                "cannot write through this view, as several of its elements are one element of its "
                "base; write to a .clone() of it instead"
            )
        return preimage

    def read_value(self, source: Value) -> Value:
        body = (
            algebra.const(0, source.dtype)
            if 0 in self.shape
            else algebra.read(source, self.subscripts)
        )
        body = algebra.apply("detach", body) if self.detaches else body
        return Stage(shape=self.shape, dtype=source.dtype, body=body, origin=here())

    def written_value(self, source: Value, new: Value) -> Value:
        """The source, after `new` was written through the view."""
        if 0 in self.shape:
            return source
        preimage = self._preimage()
        element = algebra.substitute(new.element, preimage.values)
        body = algebra.select(preimage.guard, element, source.element)
        return Stage(shape=source.shape, dtype=source.dtype, body=body, origin=here())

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
        self._preimage()
        if self.strided is None:
            source.reshape(-1)[self._positions()] = new.copy()
        else:
            self.read_array(source)[...] = new

    def _positions(self) -> Array:
        return evaluate([self._position], self.axes, {})[0]


def broadcast_indices(indices: Sequence[Any], shape: Shape) -> tuple[Any, ...]:
    """The subscripts with which a tensor of `shape` is read when it is broadcast over `indices`."""
    own = indices[len(indices) - len(shape) :]
    return tuple(0 if size == 1 else index for index, size in zip(own, shape, strict=True))
