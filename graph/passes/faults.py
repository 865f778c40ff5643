"""Run-time checks for a device that cannot stop in the middle of a call to ask the host."""

from __future__ import annotations

from dataclasses import replace

from ...dsl.ir import affine, algebra
from ...dsl.ir.dtypes import INT64
from ...dsl.ir.expr import FALSE, ZERO
from ...dsl.ir.values import Input, Stage, Value, mapped, topological
from ..network import rebuilt
from ..planning.plan import Plan


def defer_checks(plan: Plan) -> Plan:
    """Replace the checks by two more inputs: a ticket, and the fault word.

    If a check fails, all state keeps its old value, and the fault word becomes the ticket plus the
    check's number, unless it already tells of an earlier fault.
    """
    computation = plan.computation
    if not (plan.limits.defers_checks and computation.checks):
        return plan
    ticket, word = Input(shape=(), dtype=INT64), Input(shape=(), dtype=INT64)
    any_failed, code = FALSE, ZERO
    for number, check in reversed(list(enumerate(computation.checks))):
        any_failed = algebra.either(any_failed, check.flag.element)
        code = algebra.select(check.flag.element, affine.plus(ticket.element, number), code)
    failed = mapped(word, any_failed)

    # A write to part of a tensor takes the test into its own condition, and so stays in place.
    judged = set(topological(computation.flags))
    partial = {new: old for new, old in computation.partial_writes.items() if new not in judged}

    def unless_failed(original: Value, value: Value) -> Value:
        if original not in partial or not isinstance(value, Stage):
            return value
        kept = partial[original].element
        return replace(
            value, body=algebra.select(algebra.negation(failed.element), value.body, kept)
        )

    written = set(partial.values())
    computation = computation.with_roots(rebuilt(computation.roots, unless_failed))
    updates: dict[Value, Value] = {
        old: new
        if old in written
        else replace(
            mapped(new, algebra.select(failed.element, old.element, new.element)), order=new.order
        )
        for old, new in computation.updates.items()
    }
    updates[word] = mapped(word, algebra.select(affine.is_zero(word.element), code, word.element))
    inputs = [*computation.inputs, ticket, word]
    return replace(
        plan, computation=replace(computation, inputs=inputs, updates=updates, checks=())
    )
