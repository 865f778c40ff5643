"""A kernel that TVM's stock space scheduled computes what ours does, to the bit."""

import itertools
from contextlib import contextmanager

import numpy as np
import pytest
from generated import LARGE, for_examples
from instruction_sets import compiled_for, machines
from support import assert_close, assert_same, with_gradients
from tvm.s_tir import ScheduleError, meta_schedule

import eingrad as eg
import eingrad.nn.functional as F
from eingrad.codegen.llvm.te import has_te_form, te_function
from eingrad.schedules import records
from eingrad.schedules.machine import host
from eingrad.schedules.search import StockSearch
from eingrad.tools.rehearsal import Rehearsal
from eingrad.tracing.trees import leaves_of


@pytest.fixture(autouse=True)
def seeded_search(monkeypatch):
    context, seeds = meta_schedule.TuneContext, itertools.count(1)

    def seeded(*args, **options):
        return context(*args, **options | {"rand_state": next(seeds), "num_threads": 1})

    monkeypatch.setattr(meta_schedule, "TuneContext", seeded)


def proposals(kernel, machine):
    try:
        return StockSearch(te_function(kernel), machine, 1).propose()
    except ScheduleError:  # TVM's own rules fail on a few kernels, which the tuner passes over too
        return []


@contextmanager
def stock_winners(f, args, machine, chosen=lambda kernel: True):
    """Inside, the chosen kernels of `f` have a stock schedule as their tuning record."""
    kernels = {k.key: k.kernel for k in f.compile(*args, target=machine).kernels}
    lines = [
        records.Record.of(key, machine, variant, 1.0).line()
        for key, kernel in kernels.items()
        if chosen(kernel) and has_te_form(kernel)
        for variant in proposals(kernel, machine)[:1]
    ]
    with compiled_for(machine), records.pinned(lines):
        stock = {kernel.key for kernel in f.compile(*args).kernels if kernel.family == "stock"}
        assert len(stock) == len(lines)  # none gave way to the default
        yield len(stock)


def test_the_gradient_of_a_max_finds_the_winner_that_a_stock_kernel_chose(normal):
    @eg.jit
    def f(x):
        y = eg.compute(lambda i: eg.max(lambda k: eg.exp(x[i, k])))
        return y, eg.gradients(y.norm(), [x])[0]  # the norm ends the kernel of the max

    x = normal(200, 7)
    y = np.exp(x.max(1, keepdims=True))
    expected = np.where(x == x.max(1, keepdims=True), y * y / np.linalg.norm(y), 0)
    with stock_winners(
        f, [x], machines()[-1], lambda k: str(k.stages[0].reducer) == "max"
    ) as count:
        assert count == 1
        assert_close(f(x)[1], expected)


EXPRESSIONS = {
    "functions": lambda x, y: [f(x) for f in (eg.exp, eg.log, eg.tanh, eg.erf, eg.sigmoid, eg.sin)],
    "nested functions": lambda x, y: [F.gelu(x.sin().exp().log1p().tanh() ** y).expm1().cos()],
    "a product in a sum": lambda x, y: [x * y + x, x - y * y],
    "unsafe rewrites": lambda x, y: [x * 0, (x + 1e8) - 1e8, x / 3, y - y, x / x, -x, x * 3 * 7],
    "conversions": lambda x, y: [
        x.long(),
        x.int() * (1 << 30),
        x.long() // -3,
        x.bfloat16().float(),
    ],
    "choices": lambda x, y: [x.maximum(y), x.relu(), (x == x).float(), F.pad(x, (3, -3, -1, 1))],
    "draws": lambda x, y: [x * eg.rand(20, 48)],
    "indices": lambda x, y: [x * eg.arange(48) + eg.arange(20)[:, None] // 3],
}


@pytest.mark.parametrize("name", EXPRESSIONS)
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_elementwise_arithmetic_has_the_same_bits(name, dtype, normal):
    x, y = normal(2, 20, 48, dtype=dtype) * 3
    x[0, :8] = np.nan, np.inf, -np.inf, 0.0, -0.0, 1e30, -1e30, 1e-40
    f = eg.jit(EXPRESSIONS[name])
    for machine in machines(threads=[2])[-2:]:
        with compiled_for(machine):
            eg.manual_seed(0)
            expected = [result.numpy() for result in f(x, y)]
        with stock_winners(f, [x, y], machine) as count:
            assert count == len({kernel.key for kernel in f.compile(x, y).kernels})
            eg.manual_seed(0)
            for actual, wanted in zip(f(x, y), expected, strict=True):
                assert_same(actual, wanted)
                assert_same(np.signbit(actual) & (wanted == 0), np.signbit(wanted) & (wanted == 0))


def test_a_long_sum_is_as_exact_as_ours():
    f, x = eg.jit(lambda x: x.sum(1)), np.full((2, 1 << 20), 0.1, "f")
    with stock_winners(f, [x], machines()[-1]) as count:
        assert count == 1
        assert_close(f(x), x.astype("d").sum(1), 1e-7)


@pytest.mark.slow
def test_no_proposal_adds_the_terms_of_a_recomputed_sum_twice():
    def f(x, g):
        y = eg.compute(
            lambda i, j: eg.tanh(eg.min(lambda k: x[()], 8, lambda k: k < 4 * i)), g.shape
        )
        return eg.gradients([y], [x], [g])

    rehearsal = Rehearsal(f, (np.array(-0.55), np.ones((8, 130))), {})
    (expected,) = rehearsal.results(built := rehearsal.build({}))
    kernel = max(built.plan.kernels, key=lambda kernel: len(kernel.steps))
    variants = StockSearch(te_function(kernel), host(), 60).propose()
    assert len(variants) > 30
    for variant in variants:
        assert_close(*rehearsal.results(rehearsal.build({kernel.key: variant})), expected, 1e-9)


@pytest.mark.slow
def test_generated_operators_under_stock_schedules_match_the_interpreter():
    def check(operator):
        f, arguments = eg.op(operator.function()), operator.arguments()
        with eg.interpreted():
            args = arguments, [np.cos(y.numpy()) for y in f(*arguments) if y.is_floating_point()]
            expected = (both := with_gradients(f))(*args)
        machine = machines()[len(operator.source) % len(machines())]
        with stock_winners(both, args, machine):
            actual = both(*args)
        for a, b in zip(leaves_of(actual), leaves_of(expected), strict=True):
            assert_close(a, b, 1e-9)

    for_examples(LARGE, 100, check)
