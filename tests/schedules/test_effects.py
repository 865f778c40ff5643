"""The search over a family's choices, on made-up times."""

import math

import pytest

from eingrad.schedules.effects import Effects
from eingrad.schedules.machine import host
from eingrad.schedules.records import DEFAULT, Record
from eingrad.schedules.search import FamilySearch

OPTIONS = {"size": (4, 1, 2, 8, 16), "flag": (0, 1), "step1.prefetch_sums": (1, 0)}


def test_a_step_that_loses_counts_against_the_values_beyond_it_and_not_those_on_the_other_side():
    effects = Effects(OPTIONS)
    effects.learn([(1.0, [0, 0, 0]), (1.3, [3, 0, 0])])
    own, _, lower, tried, beyond = effects.promise_of_values()[0]
    assert own == 0 and max(tried, beyond) < lower


def test_two_changes_that_each_gained_promise_most_together():
    effects = Effects(OPTIONS)
    effects.learn([(1.0, [0, 0, 0]), (0.8, [2, 0, 0]), (0.85, [0, 1, 0])])
    together, *others = effects.promise([[2, 1, 0], [2, 0, 1], [1, 0, 0], [3, 1, 0]])
    assert effects.best == [2, 0, 0] and together > max(others)


def test_what_is_usual_for_a_choice_holds_in_any_step_of_a_kernel():
    options = {"step1.pack_left": (1, 0), "step1.prefetch_sums": (1, 0)}
    (_, packing), (_, prefetching) = Effects(options).promise_of_values()
    assert packing > 3 * prefetching > 0


@pytest.mark.parametrize("failing", [None, ("flag", 1)])
def test_a_search_proposes_nothing_twice_and_finds_the_best(failing):
    factors = {("size", 1): 1.2, ("size", 8): 0.9, ("size", 16): 0.7, ("flag", 1): 0.8}
    search, tried, variants = FamilySearch(OPTIONS, host(), 4), {}, [DEFAULT]
    while variants:
        assert tried.keys().isdisjoint(variants)
        for variant in variants:
            seconds = math.prod(factors.get(decision, 1) for decision in variant.decisions)
            tried[variant] = None if failing in variant.decisions else seconds
        search.learn([Record.of("kernel", host(), own, tried[own]) for own in variants])
        variants = search.propose()
    assert min(filter(None, tried.values())) == pytest.approx(0.7 if failing else 0.56)
