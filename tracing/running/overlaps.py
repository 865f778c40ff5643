"""Inputs that share memory through another library, where a trace took them for separate tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from numpy.lib.array_utils import byte_bounds

from ...base.errors import ArgumentError
from ...runtime.storage import Cell, as_array, is_on_gpu
from ..tensor import Tensor, from_dlpack


def _bounds(x: Any) -> tuple[int, int]:
    """Of a backing, a tensor or another library's array."""
    if not isinstance(x, Cell | Tensor) and not is_on_gpu(x):
        return byte_bounds(as_array(x))
    backing = x if isinstance(x, Cell) else (x if isinstance(x, Tensor) else from_dlpack(x)).backing
    return backing.address, backing.address + backing.nbytes


def overlapping(inputs: Sequence[Any], written: Collection[int]) -> Iterator[tuple[int, int]]:
    """Pairs of positions: an input that is written, and another in the same memory."""
    spans = sorted((*_bounds(x), k) for k, x in enumerate(inputs))
    spans, written = [span for span in spans if span[0] < span[1]], set(written)
    for position, (_, end, first) in enumerate(spans):
        for later in range(position + 1, len(spans)):
            start, _, second = spans[later]
            if start >= end:
                break
            yield from (pair for pair in ((first, second), (second, first)) if pair[0] in written)


def to_copy(
    inputs: Sequence[Any],
    written: Collection[int],
    accesses: Sequence[tuple[int | None, int | None]],
) -> set[int]:
    """The inputs whose old elements are wanted, while another's new ones are written over them."""
    found = set()
    for target, other in overlapping(inputs, written):
        first_write, last_read = (accesses[target][0], accesses[other][1]) if accesses else (0, 1)
        if last_read is None:
            continue
        if other in written or first_write is None or last_read > first_write:
            raise ArgumentError(
                "this function assigns to a tensor, and then uses another that shares its memory "
                "through DLPack; make one a view of the other, or pass a copy"
            )
        found.add(other)
    return found
