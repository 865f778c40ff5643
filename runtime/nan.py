"""`detect_nan`: a debug mode that names the operator which made a NaN."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from ..dsl.errors import NotFiniteError
from ..dsl.interpreter import interpret
from ..dsl.primitives import Array
from ..dsl.values import Bundle, Custom, Input, Part, Value, topological
from ..graph.plan import Computation

is_detecting: ContextVar[bool] = ContextVar("is_detecting", default=False)


@contextmanager
def detect_nan() -> Iterator[None]:
    """Inside, a call that would return or store a NaN changes nothing, and raises with its cause."""
    token = is_detecting.set(True)
    try:
        yield
    finally:
        is_detecting.reset(token)


def has_nan(array: Array) -> bool:
    return bool((array != array).any())


def _sources(value: Value) -> Sequence[Value]:
    if not isinstance(value, Part):
        return value.operands
    bundle = value.bundle
    return [bundle.results[value.position]] if isinstance(bundle, Custom) else bundle.operands


def error_for(computation: Computation, inputs: Sequence[Array]) -> NotFiniteError:
    """Interprets the program as it was written, and follows the NaN back to where it began."""
    values = [value for value in topological(computation.roots) if not isinstance(value, Bundle)]
    arrays = interpret(values, dict(zip(computation.inputs, inputs, strict=True)))
    tainted = {value for value, array in zip(values, arrays, strict=True) if has_nan(array)}
    culprit, candidates = None, computation.roots
    while found := tainted.intersection(candidates):
        culprit = min(found, key=lambda value: value.serial)
        candidates = list(_sources(culprit))
    if culprit is None:
        return NotFiniteError(
            "a result is NaN, but not on the interpreter, so a long sum may have overflowed"
        )
    origin = culprit.origin
    if isinstance(culprit, Input):
        return NotFiniteError(
            f"the input {culprit.name or 'tensor'} of shape {culprit.shape} holds a NaN", origin
        )
    operator = f"{'the gradient of ' * origin.backward}{origin.operator or 'eg.compute'}"
    return NotFiniteError(
        f"{operator} made the first NaN, in a tensor of shape {culprit.shape}", origin
    )
