"""A faulty pass is caught and named, and `explain` shows what each pass left."""

from dataclasses import replace

import pytest

import eingrad as eg
from eingrad.dsl.ir import affine, algebra
from eingrad.dsl.ir.operations import Op
from eingrad.dsl.ir.values import Input, mapped
from eingrad.dsl.ir.verifier import IllFormedError
from eingrad.graph import pipeline
from eingrad.graph.pipeline import on_roots


def layers(x, w):
    return eg.softmax((x @ w) @ w, -1) @ w + x @ w


def each_root(change):
    return on_roots(lambda roots: list(map(change, roots)))


def all_at_offset_zero(plan):
    for storage in plan.storage.values():
        storage.offset = 0
    return plan


def with_crossed_axes(plan):
    def crossed(kernel):
        (*earlier, own), last = kernel.shared_axes[0], kernel.steps[-1].leader
        other = next(var for var in last.variables if var.free and var is not own)
        return replace(kernel, shared_axes=((*earlier, other),))

    jobs = (replace(j, task=crossed(j.task)) if j.task.passed else j for j in plan.jobs)
    return replace(plan, jobs=list(jobs))


STRAY = algebra.cast(affine.variable(7, 3), eg.float32)
FAULTS = {
    "another type": ("inline views", each_root(lambda v: replace(v, dtype=eg.float64))),
    "outside its loop": ("inline views", each_root(lambda v: replace(v, body=STRAY))),
    "not one of the program's": (
        "inline views",
        each_root(lambda v: mapped(v, Input(shape=v.shape, dtype=v.dtype).element)),
    ),
    "no such operation": (
        "inline views",
        each_root(lambda v: mapped(v, algebra.apply(Op.DETACH, v.element))),
    ),
    "leaves its tile": ("fuse", with_crossed_axes),
    "no job computes": ("fuse", lambda plan: replace(plan, jobs=plan.jobs[:-1])),
    "before what it reads": ("order jobs", lambda plan: replace(plan, jobs=plan.jobs[::-1])),
    "writes over what it uses": ("assign storage", all_at_offset_zero),
    "leaves the arena": ("assign storage", lambda plan: replace(plan, arena_bytes=64)),
}


@pytest.mark.parametrize("rule", FAULTS)
def test_a_faulty_pass_is_named(rule, monkeypatch):
    after, fault = FAULTS[rule]
    passes = list(pipeline.PASSES)
    passes.insert(list(dict(passes)).index(after) + 1, ("the faulty one", fault))
    monkeypatch.setattr(pipeline, "PASSES", passes)
    with pytest.raises(IllFormedError, match=rule) as caught:
        eg.explain(layers, eg.zeros(64, 32), eg.zeros(32, 32))
    assert "the faulty one" in caught.value.__notes__[0]


def test_explain_shows_the_graph_after_each_pass():
    def running(x):
        total = eg.logsumexp(lambda k: x[0, k])
        return eg.scan(lambda s, row: (s * row, s), x[0] + total, x.T)[1]

    plain, shown = (eg.explain(running, eg.zeros(4, 4), passes=flag) for flag in (False, True))
    assert list(shown.passes) == [name for name, _ in pipeline.PASSES]
    assert not plain.passes and "After" not in repr(plain) and plain.kernels == shown.kernels
    assert all(f"After {name!r}" in repr(shown) for name in shown.passes)
    assert "logsumexp(" in shown.forward and "logsumexp(" not in shown.passes["drop gradient forms"]
    assert shown.passes["defer checks"] == "no change"
    scans = [shown.passes[name].count("= scan(") for name in ("drop gradient forms", "share scans")]
    assert scans == [3, 2]
    assert "arena byte" in shown.passes["assign storage"] and "arena" not in shown.passes["fuse"]
    assert "= scan(" in shown.passes["fuse"] and "= scan(" not in shown.passes["compile scans"]


def test_a_stage_that_is_needed_nowhere_stays_well_formed():
    def never(x):
        def element(i, j):
            return eg.logsumexp(lambda k, n: x[n], (5, None), lambda k, n: j < j // 2).tanh()

        return eg.compute(element, (5, 3))

    y, dx = eg.jit(lambda x: (y := never(x), *eg.gradients(y.sum(), [x])))(eg.ones(2))
    assert (y.tolist(), dx.tolist()) == ([[-1] * 3] * 5, [0, 0])
