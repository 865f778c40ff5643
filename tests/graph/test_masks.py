"""Skipping the blocks that a mask rules out must change no result."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from instruction_sets import compiled_for, machines
from mask_grammar import (
    attention,
    blocks,
    case,
    check_partial_writes,
    documents,
    dropped_softmax,
    filled_softmax,
    fused_attention,
    linear_attention,
    matrix,
    padding,
    small_blocks,
    times,
    zeroed_scores,
)
from support import assert_close, check_against_interpreter
from tiers import mostly_bulk, mostly_slow, seeds

import eingrad as eg
from eingrad.dsl.ir.algebra import both, conjuncts
from eingrad.dsl.ir.conditions import is_blockwise
from eingrad.dsl.ir.expr import reads
from eingrad.graph.pipeline import make_plan
from eingrad.schedules.machine import host


@seeds(3, 3, 560)
def test_generated_masks_match_the_interpreter(seed):
    made, rng = case(seed), random.Random(-seed)
    machine, size = rng.choice(machines(seed)), rng.choice([16, 32, 64])
    with small_blocks(size, rng.choice([None, machine, machine])), compiled_for(machine):
        check_against_interpreter(made.step, *made.arrays, tolerance=1e-4)


def test_state_is_written_in_part():
    check_partial_writes("cpu")


def kernels_of(f, *args):
    traced, _ = eg.jit(f).specialize(args, {})
    return make_plan(traced.computation).kernels


@pytest.mark.parametrize("form", [attention, fused_attention, linear_attention])
@pytest.mark.parametrize("mask", [documents, blocks, matrix, padding, times])
def test_every_product_is_under_a_flag_that_layers_share(mask, form):
    table, holds = mask(np.random.default_rng(0), 4, 512, 512)

    def step(layers, x, table):
        y = x
        for _ in range(layers):
            y = form(y, y * 2, y * 3, lambda *at: holds(table, *at))
        return eg.gradients(y.square().sum(), [x])

    def flags(layers):
        kernels = kernels_of(partial(step, layers), eg.zeros(4, 512, 32), eg.tensor(table))
        products = [step.leader for k in kernels for step in k.steps if step.contraction]
        found = [
            {
                access.value
                for term in conjuncts(both(stage.where, stage.domain))
                if is_blockwise(term, [var for var in stage.variables if var.extent == 512])
                for access in reads(term)
            }
            for stage in products
        ]
        assert len(found) >= 6 * layers and all(found)
        return set().union(*found)

    assert len(flags(2)) == len(flags(1))


def test_explain_says_why_a_mask_skips_nothing():
    def above_a_threshold(q, k):
        scores = q @ k.mT
        return eg.compute(
            lambda i, d: eg.sum(lambda j: scores[i, j] * k[j, d], where=lambda j: scores[i, j] > 1)
        )

    rewrites = eg.explain(above_a_threshold, eg.zeros(512, 32), eg.ones(512, 32)).rewrites
    assert "no blocks are skipped" in rewrites


@pytest.mark.parametrize("form", mostly_bulk([filled_softmax, dropped_softmax, zeroed_scores], 3))
@pytest.mark.parametrize("is_data", mostly_slow([True, False], 2))
def test_zero_terms_are_kept_where_they_would_be_nan(form, is_data, normal):
    @eg.jit
    def step(q, k, v, dy, ids, first):
        def seen(h, i, j):
            return (j <= i) & (ids[i] == ids[j] if is_data else j >= first)

        y = form(q, k, v, seen)
        return y, *eg.gradients(y, [q, k, v], dy)

    def arguments(spoiled=None, first=0):
        arrays = [normal(2, 200, 8) for _ in range(4)]
        if spoiled is not None:
            arrays[spoiled][1, 130, 3] = np.nan if spoiled % 2 else np.inf
        return *arrays, np.arange(200) // 70, np.array(first)

    with small_blocks(32, host()):
        assert "made zero are skipped" in eg.explain(step, *arguments()).rewrites
        for args in (arguments(), *map(arguments, range(4)), arguments(first=40)):
            check_against_interpreter(step, *args, tolerance=1e-4)


@pytest.mark.parametrize("length", [0, 18, 95])
def test_rows_past_a_length_get_no_terms_when_threads_share_the_sum(length, normal):
    @eg.jit
    def product(a, b, lengths):
        return eg.compute(
            lambda j, d: eg.sum(lambda i: a[i, j] * b[i, d], None, lambda i: j < lengths[0])
        )

    a, b = normal(150, 96), normal(150, 4)
    with compiled_for(replace(host(), threads=2)):
        found = product(a, b, np.array([length]))
    assert_close(found, a.T @ b * (np.arange(96) < length)[:, None])
