"""Run-time checks for a device that cannot stop in the middle of a call to ask the host."""

from __future__ import annotations

from dataclasses import replace

from ...dsl.ir import affine, algebra
from ...dsl.ir.dtypes import INT64
from ...dsl.ir.expr import FALSE, ZERO
from ...dsl.ir.values import Input, Value, mapped
from ..planning.plan import Computation


def with_deferred_checks(computation: Computation) -> Computation:
    """The computation with no checks, and with two more inputs: a ticket, and the fault word.

    If a check fails, all state keeps its old value, and the fault word becomes the ticket plus the
    check's number, unless it already tells of an earlier fault.
    """
    if not computation.checks:
        return computation
    ticket, word = Input(shape=(), dtype=INT64), Input(shape=(), dtype=INT64)
    any_failed, code = FALSE, ZERO
    for number, check in reversed(list(enumerate(computation.checks))):
        any_failed = algebra.either(any_failed, check.flag.element)
        code = algebra.select(check.flag.element, affine.plus(ticket.element, number), code)
    failed = mapped(word, any_failed)

    updates: dict[Value, Value] = {
        old: replace(
            mapped(new, algebra.select(failed.element, old.element, new.element)), serial=new.serial
        )
        for old, new in computation.updates.items()
    }
    updates[word] = mapped(word, algebra.select(affine.is_zero(word.element), code, word.element))
    return Computation([*computation.inputs, ticket, word], computation.outputs, updates)
