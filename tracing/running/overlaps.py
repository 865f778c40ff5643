"""Inputs that share memory through another library, where a trace took them for separate tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from numpy.lib.array_utils import byte_bounds

from ...base.errors import ArgumentError
from ...runtime.foreign import as_array, is_on_host
from ...runtime.registry import device_of
from ..backing import Backing

# When a trace first wrote an input and when it last read it, if ever, by a count of its accesses.
Access = tuple[int | None, int | None]


def _bounds(x: Any) -> tuple[int, int]:
    """Return the range of addresses of a backing, or of another library's array."""
    if not isinstance(x, Backing) and is_on_host(x):
        return byte_bounds(as_array(x))
    array = x.array if isinstance(x, Backing) else device_of(x).borrow(x)[0]
    return array.address, array.address + array.nbytes


def overlapping(inputs: Sequence[Any], written: Collection[int]) -> Iterator[tuple[int, int]]:
    """Yield pairs of positions: an input that is written, and another in the same memory."""
    spans = sorted((*_bounds(x), k) for k, x in enumerate(inputs))
    spans, written = [span for span in spans if span[0] < span[1]], set(written)
    for position, (_, end, first) in enumerate(spans):
        for later in range(position + 1, len(spans)):
            start, _, second = spans[later]
            if start >= end:
                break
            yield from (pair for pair in ((first, second), (second, first)) if pair[0] in written)


def to_copy(
    inputs: Sequence[Any], written: Collection[int], accesses: Sequence[Access]
) -> set[int]:
    """Find the inputs whose old elements are wanted, while another's new ones are written over them."""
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
