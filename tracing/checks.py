"""`require`: a check on data, which a compiled program makes at each call."""

from __future__ import annotations

from ..base.errors import ArgumentError
from ..base.origin import here
from ..dsl.ir.dtypes import BOOL
from ..dsl.ir.values import Check
from .function import op
from .notation import TensorLike, compute, reduce
from .tensor import value_of
from .trace import current_trace


@op
def require(condition: TensorLike, message: str) -> None:
    """Raise `ArgumentError(message)` unless every element of `condition` is true.

    Inside `jit` the program checks it at each call, and a call that fails changes no state.

    >>> eg.jit(lambda x: eg.require(x > 0, "x must be positive"))(eg.zeros(2))
    Traceback (most recent call last):
    eingrad.base.errors.ArgumentError: ...x must be positive...
    """
    trace = current_trace()
    assert trace is not None
    fails = compute(lambda: reduce("sum", lambda *i: ~condition[i].to(BOOL), condition.shape) > 0)
    trace.checks.append(Check(value_of(fails), ArgumentError, message, here()))
