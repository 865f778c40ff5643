"""A trace for the ranges of sizes that a user names. It serves all of them, or is refused."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any, NoReturn

import numpy as np

from ...base.errors import ArgumentError, ShapeError
from ...dsl.ir.lengths import capacity, content_of, evaluated, least, symbols_in
from .arguments import Arguments, numbers_in
from .naming import leaves_by_name
from .sizing import Guards, Pin, Sizing, traced_with
from .specialization import Specialization

_MOST_TRIED = 1 << 20  # sizes of a range. A call with any other is still tested.

# By the name of a parameter, and then by axis: the least size and the most. An int has one axis.
Ranges = Mapping[str, Mapping[int, tuple[int, int]]]


def traced_for_ranges(
    f: Callable[..., Any],
    arguments: Arguments,
    ranges: Ranges,
    trace: Callable[[Guards | None], Specialization],
) -> Specialization:
    numbers = arguments.numbers
    wanted = [
        ([k], lo, hi) for k, (lo, hi) in _by_position(f, arguments, ranges).items() if lo < hi
    ]

    def refuse(pin: Pin) -> NoReturn:
        trace(None)  # it raises if the fault is the function's own
        raise ShapeError(
            "this line needs the value of a size that was given a range; give a range to each axis "
            "that must match it, and use x.shape and tensor code here",
            pin.origin,
        )

    traced = traced_with(Sizing.of(numbers, wanted), numbers, trace, refuse, narrowings=0)
    if traced is None or traced.sizing is None:
        return trace(None)
    try:
        for evaluate, _ in traced.assumptions:
            evaluate(arguments.floats)
    except IndexError:
        raise ShapeError(
            "this function compares a float that is made from a size with a range; compare the size "
            "itself, or use tensor code such as eg.minimum"
        ) from None
    for (length, is_bound), origin in traced.sizing.guards.items():
        if len(symbols := symbols_in(length)) == 1:
            (symbol,) = symbols
            sizes = np.arange(symbol.lo, min(symbol.hi, symbol.lo + _MOST_TRIED) + 1)
            sizes[-1] = symbol.hi
            values = evaluated(length, {symbol.number: sizes})
            if (failing := sizes[values < 0 if is_bound else values == 0]).size:
                size = failing[-1] * traced.sizing.sources[symbol.number].unit
                raise ShapeError(
                    f"this line does something else for a size of {size}, which is in a range that "
                    "was given; narrow that range",
                    origin,
                )
    return traced


def described(length: int) -> int | str:
    """A size that a program takes, for a message."""
    if least(length) == capacity(length):
        return length
    step = content_of(length)[0]
    return f"{least(length)} to {capacity(length)}" + f" in steps of {step}" * (step > 1)


def _by_position(
    f: Callable[..., Any], arguments: Arguments, ranges: Ranges
) -> dict[int, tuple[int, int]]:
    """A range applies to each array in its argument."""
    counts = [len(numbers_in(kind)) for kind in arguments.kinds]
    starts = list(accumulate(counts, initial=0))
    leaves = {name: own for name, _, own in leaves_by_name(f, arguments.structure)}
    found = {}
    for name, axes in ranges.items():
        if not any(counts[k] for k in leaves.get(name, ())) or not isinstance(axes, Mapping):
            raise ArgumentError(
                f"ranges must map the names of arguments with sizes, among {list(leaves)}, to "
                f"{{axis: (least, most)}}, but has {name!r}: {axes!r}"
            )
        for axis, ends in axes.items():
            for leaf in (k for k in leaves[name] if counts[k]):
                if not -counts[leaf] <= axis < counts[leaf]:
                    raise ArgumentError(f"{name} has no axis {axis} to give a range")
                size = arguments.numbers[position := starts[leaf] + axis % counts[leaf]]
                is_pair = isinstance(ends, tuple | list) and list(map(type, ends)) == [int, int]
                if not (is_pair and 1 <= ends[0] <= size <= ends[1]):
                    raise ArgumentError(
                        f"the range of axis {axis} of {name} must be two ints from 1 up, with its "
                        f"size {size} between them, not {ends!r}"
                    )
                found[position] = ends[0], ends[1]
    return found
