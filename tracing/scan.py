"""`scan`: a loop whose body is traced and compiled once, however many steps it takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ..base.errors import ArgumentError, ShapeError
from ..base.origin import here
from ..dsl.capture import MAX_NESTING, as_extent
from ..dsl.ir import affine
from ..dsl.ir.values import Value, new_scope, stage_over
from ..graph.scans.building import make_scan, placeholder
from ..graph.scans.nesting import in_best_form
from .forms import pick_form
from .function import needs_trace
from .notation import reduce
from .printing import Loop, with_tensors
from .sizes import as_size, as_sizes
from .tensor import Tensor, as_tensor, tensor_of, value_of
from .trace import current_trace
from .trees import flatten, leaves_like, leaves_of, unflatten


def _values(tree: Any) -> list[Value]:
    return [value_of(as_tensor(leaf)) for leaf in leaves_of(tree) if leaf is not None]


def _filled(tree: Any, values: list[Value]) -> Any:
    """The tree with handles on the values in place of its leaves, apart from those that are None."""
    leaves: list[Any] = []
    structure, remaining = flatten(tree, leaves), iter(values)
    return unflatten(
        structure, (None if leaf is None else tensor_of(next(remaining)) for leaf in leaves)
    )


def _length(sequences: list[Value], length: int | None) -> int:
    lengths = [as_size(value.shape[0]) if value.shape else None for value in sequences]
    lengths += [] if length is None else [length]
    if not lengths or any(n is None or n != lengths[0] for n in lengths):
        shapes = [value.shape for value in sequences]
        raise ShapeError(
            f"scan needs one length, but got length={length} and xs of shapes {shapes}"
        )
    count = lengths.pop()
    if not isinstance(count, int) or count < 0:
        raise ArgumentError(f"scan's length must be a whole number from 0 up, not {length!r}")
    return as_extent(count)


@needs_trace
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each `x` along the first axis of `xs`, as JAX's scan does.

    Returns the last carry and the stacked `y`. Each may be a tensor, None, or a nest of them.
    The step is traced and compiled once. Without `xs`, `length` says how many steps to take.

    >>> total, running = eg.scan(lambda s, x: (s + x, s + x), eg.zeros(()), eg.tensor([1.0, 2.0, 3.0]))
    >>> total.item(), running.tolist()
    (6.0, [1.0, 3.0, 6.0])
    """
    trace, origin = current_trace(), here()
    if trace and len(trace.steps) >= MAX_NESTING:
        raise ShapeError(f"scans may be nested at most {MAX_NESTING} deep")
    assert trace is not None
    if not callable(f):
        raise ArgumentError(f"scan takes a function of (carry, x) first, not a {type(f).__name__}")
    starts, sequences = _values(init), _values(xs)
    count = _length(sequences, length)
    step = affine.variable(0, count)
    numbers = stage_over([step], step, origin=origin)
    with new_scope():
        sliced = {placeholder(value, sliced=True): value for value in (numbers, *sequences)}
        carries = {placeholder(value): value for value in starts}

        number, *slices = sliced
        outer_checks, trace.checks = trace.checks, []
        outer_printed, trace.printed = trace.printed, []
        trace.steps.append(number)
        try:
            result = f(_filled(init, list(carries)), _filled(xs, list(slices)))
            if not (isinstance(result, tuple) and len(result) == 2):
                raise ArgumentError("scan's function must return a pair (carry, y); y may be None")
            new, outputs = (
                _values(leaves_like(init, result[0], "the carry that a step returns")),
                _values(result[1]),
            )
        finally:
            trace.steps.pop()
            checks, trace.checks = trace.checks, outer_checks
            printed, trace.printed = trace.printed, outer_printed
        shown = [value_of(x) for x in leaves_of(printed) if isinstance(x, Tensor)]
    if [(v.dtype, as_sizes(v.shape)) for v in starts] != [
        (v.dtype, as_sizes(v.shape)) for v in new
    ]:
        before, after = ([f"{v.dtype}{list(v.shape)}" for v in values] for values in (starts, new))
        raise ShapeError(
            f"scan's carry starts as {before}, but a step returns {after}; make them agree"
        )

    flags = [check.flag for check in checks]
    parts = in_best_form(
        make_scan(carries, sliced, [*new, *outputs, *shown, *flags], count, reverse, origin),
        partial(pick_form, trace),
    )
    for check, stacked in zip(
        checks if count else (), parts[len(parts) - len(flags) :], strict=False
    ):
        trace.checks.append(replace(check, flag=value_of(_any(tensor_of(stacked)))))
    if printed:
        stacks = map(tensor_of, parts[len(new) + len(outputs) :])
        trace.printed.append(
            Loop(with_tensors(lambda _: next(stacks), printed), as_size(count), reverse)
        )
    return _filled(init, parts), _filled(result[1], parts[len(new) :])


def _any(flags: Tensor) -> Any:
    return reduce("max", lambda step: flags[step])
