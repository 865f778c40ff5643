"""`detect_nan`: a debug mode that names the operator which made a NaN."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from ...base.contexts import set_to
from ...base.errors import NotFiniteError
from ...dsl.ir.interpreter import interpret
from ...dsl.ir.primitives import Array
from ...dsl.ir.values import Bundle, Custom, Input, Part, Value, topological
from ...graph.computation import Computation

is_detecting: ContextVar[bool] = ContextVar("is_detecting", default=False)


@contextmanager
def detect_nan() -> Iterator[None]:
    """Inside, make a call that would return or store a NaN change nothing, and raise with its cause.

    Each call copies the state that it writes, so use it only to find a fault.

    >>> with eg.detect_nan():
    ...     eg.log(eg.tensor([-1.0]))
    Traceback (most recent call last):
    eingrad.base.errors.NotFiniteError: ...log made the first NaN, in a tensor of shape (1,)...
    """
    with set_to(is_detecting, True):
        yield


def has_nan(array: Array) -> bool:
    return bool((array != array).any())


def _sources(value: Value) -> Sequence[Value]:
    if not isinstance(value, Part):
        return value.operands
    bundle = value.bundle
    return [bundle.results[value.position]] if isinstance(bundle, Custom) else bundle.operands


def _first(tainted: set[Value], candidates: Sequence[Value]) -> Value | None:
    """Follows tainted values back to one whose own sources are not."""
    culprit = None
    while found := tainted.intersection(candidates):
        culprit = min(found, key=lambda value: value.order)
        candidates = _sources(culprit)
    return culprit


def _maker(value: Value) -> str:
    return f"{'the gradient of ' * value.origin.backward}{value.origin.operator or 'eg.compute'}"


def error_for(computation: Computation, inputs: Sequence[Array]) -> NotFiniteError:
    """Interprets the program as it was written, and finds where the NaN began."""
    values = [value for value in topological(computation.roots) if not isinstance(value, Bundle)]
    given = dict(zip(computation.inputs, inputs, strict=True))
    arrays = dict(zip(values, interpret(values, given), strict=True))
    culprit = _first({value for value in values if has_nan(arrays[value])}, computation.roots)
    if culprit is None:
        return NotFiniteError(
            "a result is NaN, but not on the interpreter, so a long sum may have overflowed"
        )
    if isinstance(culprit, Input):
        message = f"the input {culprit.name or 'tensor'} of shape {culprit.shape} holds a NaN"
        return NotFiniteError(message, culprit.origin)
    message = f"{_maker(culprit)} made the first NaN, in a tensor of shape {culprit.shape}"
    infinite = _first(
        {value for value in values if np.isinf(arrays[value]).any()}, _sources(culprit)
    )
    if infinite and not isinstance(infinite, Input):
        message += f", perhaps from an infinity that {_maker(infinite)} made"
    return NotFiniteError(message, culprit.origin)
