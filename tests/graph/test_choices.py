"""Whatever the passes choose, and however a product is ordered, the results are the interpreter's."""

import random
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import grammar
import layout_grammar
import numpy as np
import product_grammar
import pytest
import scan_grammar
import streamed_forms
from instruction_sets import compiled_for, machines
from support import assert_close, is_float

import eingrad as eg
from eingrad.dsl.ir.expr import walk
from eingrad.dsl.ir.operations import Op
from eingrad.dsl.ir.values import topological
from eingrad.graph import choices
from eingrad.graph.passes.layouts import crossing, product_costs
from eingrad.graph.passes.products import network
from eingrad.runtime.building import plan_for
from eingrad.schedules.machine import host
from eingrad.schedules.records import Variant
from eingrad.tools.rehearsal import Rehearsal
from eingrad.tracing.trees import leaves_of


def with_slopes(f):
    @eg.jit
    def both(*xs):
        ys = list(filter(is_float, leaves_of(f(*xs))))
        return *ys, *eg.gradients(
            ys, filter(is_float, xs), [y.detach().clamp(-9, 9).cos() for y in ys]
        )

    return both


def check_any_choices(f, arrays, seed):
    """A choice changes the regions after it, so they are drawn in rounds."""
    rng, variants, offered = random.Random(seed), {}, set()
    with eg.interpreted():
        expected = f(*arrays)
    with mock.patch.object(choices, "_LEAST_WORK", 0):
        rehearsal = Rehearsal(f, tuple(arrays), {})
        for _ in range(4):
            rehearsal.plan(variants, offers := {})
            for key, (name, options, *_) in offers.items():
                if key not in offered and rng.random() < (
                    0.7 if name in ("order", "dissolved", "chunk", "form") else 0.25
                ):
                    variants[key] = Variant(((name, rng.choice(options)),))
            offered.update(offers)
        results = rehearsal.results(rehearsal.build(variants))
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual.reshape(wanted.shape), wanted, 1e-9)


def products(seed):
    return product_grammar.network(seed)[1:]


def waves(seed):
    return product_grammar.network(seed, waves=True)[1:]


def batches(seed):
    equation, arrays = product_grammar.batch_of_products(seed)
    return lambda a, b: eg.einsum(equation, a, b).tanh(), arrays


def operators(seed):
    operator = grammar.Generator(random.Random(5000 + seed)).operator()
    return operator.function(), operator.arguments()


def layouts(seed):
    made = layout_grammar.network(seed)
    return made.function(eg), made.arrays("float64")


def streamed(seed):
    form, _, arrays = streamed_forms.generated(seed)
    return replace(form, dropout=False) if hasattr(form, "dropout") else form, arrays


def scans(seed):
    recurrence, names = scan_grammar.Recurrence.generated(seed), {}
    exec(recurrence.source, names)
    return lambda *xs: names["f"](eg, eg.scan, *xs), recurrence.arrays


@pytest.mark.parametrize(
    ("family", "seed"),
    [
        pytest.param(family, seed, marks=pytest.mark.bulk if seed in quick else pytest.mark.slow)
        for family, quick, every in (
            (products, (0, 1, 2, 172), 200),  # the last has stores that LLVM must not merge
            (waves, (0, 1), 60),
            (batches, (0, 1, 2), 80),
            (operators, (), 60),
            (layouts, (0,), 40),
            (streamed, (), 30),
            (scans, (), 40),
        )
        for seed in range(every)
    ],
)
def test_generated_forms(family, seed):
    f, arrays = family(seed)
    if not arrays or not any(x.dtype == np.float64 for x in arrays):
        pytest.skip("it has nothing to differentiate")
    every = machines(seed)
    with (
        compiled_for(every[seed % len(every)]),
        streamed_forms.always_streaming(host()) if family is streamed else nullcontext(),
        scan_grammar.rewriting_eagerly() if family is scans else nullcontext(),
        # With no cost for a launch or an element, small networks are worth reordering too.
        mock.patch.multiple(network, _LAUNCH_COST=0, _ELEMENT_COST=0),
        mock.patch.object(crossing, "_LEAST_WORK", 0),
        mock.patch.dict(product_costs.WEIGHTS, launch=0),
    ):
        check_any_choices(with_slopes(f), arrays, seed)


def terms(f, *shapes):
    traced, _ = with_slopes(f).specialize(tuple(map(np.ones, shapes)), {})
    plan = plan_for(traced.computation, host(), {})
    return sum(
        value.work for value in topological(plan.computation.roots) if hasattr(value, "work")
    )


def test_many_factors_are_multiplied_in_pairs():
    def kronecker(x, a, c):
        return eg.compute(lambda b, p, q: eg.sum(lambda i, j: a[p, i] * c[q, j] * x[b, i, j]))

    def separable(x, u, v):
        return eg.compute(lambda i, j: eg.sum(lambda p, q: u[p] * v[q] * x[i + p, j + q]))

    assert terms(kronecker, (64, 32, 32), (32, 32), (32, 32)) < 9 * 64 * 32**3
    assert terms(separable, (270, 270), (15,), (15,)) < 9 * 15 * 280**2


def test_a_factor_sums_by_itself_what_no_other_has():
    def f(x, w):
        return eg.compute(lambda b, o: eg.sum(lambda i, k: x[b, i] * w[o, i, k]))

    assert terms(f, (256, 64), (64, 64, 16)) < 5 * 256 * 64 * 64


def test_a_costly_factor_of_indices_is_computed_once_for_the_batch():
    def cosines(x):
        return eg.compute(lambda b, k: eg.sum(lambda n: x[b, n] * eg.cos(0.1 * k * n)), x.shape)

    def waves_computed(shape):
        traced, _ = eg.jit(cosines).specialize((np.ones(shape),), {})
        stages = [s for k in plan_for(traced.computation, host(), {}).kernels for s in k.stages]
        return sum(s.work for s in stages if any(e.op is Op.COS for e in walk(s.body)))

    assert waves_computed((32, 100)) == 100 * 100
    assert waves_computed((8, 20_000)) == 8 * 20_000**2  # that table would dwarf the tensors


def test_a_product_of_low_rank_is_never_formed():
    assert terms(lambda x, a, b: x @ (a @ b), (64, 512), (512, 8), (8, 512)) < 10 * 64 * 512 * 8
