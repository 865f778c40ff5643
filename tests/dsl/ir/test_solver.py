"""The index algebra, the prover and the solver, each against trying every point."""

import itertools
from collections import Counter

import numpy as np
from hypothesis import given, settings, strategies as st

from eingrad.dsl.ir import affine, algebra
from eingrad.dsl.ir.conditions import eliminate, impossible
from eingrad.dsl.ir.interpreter import evaluate
from eingrad.dsl.ir.solver import solve

EXTENTS = st.lists(st.integers(2, 7), min_size=3, max_size=3)
INDEX = st.recursive(
    st.integers(0, 2),
    lambda inner: (
        st.tuples(
            st.just("+"), st.integers(-6, 6), inner, st.integers(-6, 6), inner, st.integers(-9, 9)
        )
        | st.tuples(st.sampled_from(["//", "%"]), inner, st.integers(1, 12))
    ),
    max_leaves=5,
)


def built(tree, variables):
    """The tree as an expression, and as its values at every point."""
    if isinstance(tree, int):
        return variables[tree], np.indices([var.extent for var in variables])[tree]
    if tree[0] == "+":
        _, c, a, d, b, constant = tree
        (a, x), (b, y) = built(a, variables), built(b, variables)
        return affine.combine((c, a), (d, b), constant=constant), c * x + d * y + constant
    (a, x), divisor = built(tree[1], variables), tree[2]
    return (
        (affine.floordiv(a, divisor), x // divisor)
        if tree[0] == "//"
        else (affine.mod(a, divisor), x % divisor)
    )


@settings(max_examples=500)
@given(EXTENTS, INDEX)
def test_the_normal_form_keeps_values_and_bounds(extents, tree):
    variables = affine.variables(extents)
    e, values = built(tree, variables)
    forms = evaluate(
        [e, affine.without_mod(e), affine.nonnegative(e), affine.is_zero(e)], variables, {}
    )
    np.testing.assert_array_equal(forms, [values, values, values >= 0, values == 0])
    assert e.lo <= values.min() and values.max() <= e.hi


@settings(max_examples=300)
@given(EXTENTS, st.lists(INDEX, min_size=1, max_size=3))
def test_proofs_and_projections_are_sound(extents, trees):
    variables = affine.variables(extents)
    parts = [built(tree, variables) for tree in trees]
    condition = algebra.all_of(affine.nonnegative(e) for e, _ in parts)
    holds = np.all([values >= 0 for _, values in parts], axis=0)
    assert not (impossible(condition) and holds.any())
    projected, stuck = evaluate(eliminate(condition, variables[2:]), variables, {})
    np.testing.assert_array_equal(projected[..., 0] & stuck.any(-1), holds.any(-1))


@settings(max_examples=500)
@given(EXTENTS, st.lists(INDEX, min_size=1, max_size=2))
def test_the_preimage_visits_each_point_exactly_once(extents, trees):
    variables = affine.variables(extents)
    parts = [built(tree, variables) for tree in trees]
    # The targets cover only part of what the subscripts reach, as under a guard.
    sizes = [min(int(np.ptp(values)) + 1, 20) for _, values in parts]
    subscripts = [affine.plus(e, -int(values.min())) for e, values in parts]
    targets = affine.variables(sizes)
    preimage = solve(variables, subscripts, targets)

    landings = (
        (tuple(int(v[p] - v.min()) for _, v in parts), p)
        for p in itertools.product(*map(range, extents))
    )
    expected = Counter(
        (*j, *p) for j, p in landings if all(k < n for k, n in zip(j, sizes, strict=True))
    )
    guard, *columns = evaluate(
        [preimage.guard, *targets, *preimage.values.values()], (*targets, *preimage.free), {}
    )
    assert Counter(zip(*(column[guard].tolist() for column in columns), strict=True)) == expected
