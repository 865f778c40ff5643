"""`vmap` and `jvp` of every built-in operator, of the forms that are rewritten, and of changing sizes."""

import changing_forms
import layout_grammar
import mask_grammar
import numpy as np
import pytest
import streamed_forms
from operator_records import RECORDS, Call, bound
from routed_forms import Experts, Segments, sorting_always
from support import assert_close, check_against_interpreter, is_float
from tiers import mostly_slow
from transform_checks import along_itself, check_vmap, with_slopes

import eingrad as eg
from eingrad.func import grad, jvp, vjp, vmap
from eingrad.runtime.cpu import CPU
from eingrad.tracing.trees import leaves_of


def smooth_results(f):
    return lambda *xs: list(filter(is_float, leaves_of(f(*xs))))


@pytest.mark.parametrize("name", mostly_slow(RECORDS, 50))
def test_an_operator(name, interpreted):
    calls = [call for call in RECORDS[name].calls if type(call) is Call]
    for call in calls[:3]:
        f, _, arrays = bound(RECORDS[name], call)
        arrays = [x.double().numpy() if is_float(x) else x.numpy() for x in arrays]
        if not arrays:
            continue
        twice = vmap(f, randomness="same")(*(np.stack([x, x]) for x in arrays))
        for rows, y in zip(leaves_of(twice), leaves_of(f(*map(eg.tensor, arrays))), strict=True):
            assert_close(rows, np.stack([y.numpy()] * 2))
        if all(np.isfinite(x).all() for x in arrays):
            check_transposes(smooth_results(f), arrays)


def check_transposes(f, arrays):
    """`dot(dy, jvp(dx))` is `dot(vjp(dy), dx)`, with the same choices at ties and corners."""
    rng, smooth = np.random.default_rng(0), [k for k, x in enumerate(arrays) if is_float(x)]

    def of_floats(*floats):
        given = dict(zip(smooth, floats, strict=True))
        return f(*(eg.tensor(given.get(k, x)) for k, x in enumerate(arrays))) or list(floats)

    def dot(xs, ys):
        return sum(np.sum(np.asarray(x) * np.asarray(y)) for x, y in zip(xs, ys, strict=True))

    if primals := tuple(arrays[k] for k in smooth):
        dxs = tuple(np.asarray(rng.standard_normal(x.shape)) for x in primals)
        ys, pushed = jvp(of_floats, primals, dxs)
        dys = [np.asarray(rng.standard_normal(y.shape)) for y in ys]
        assert_close(dot(dys, pushed), dot(vjp(of_floats, *primals)[1](dys), dxs), 1e-9)


def both_ways(f):
    """A function of rows of arguments: each row's gradients, and its tangent along the row itself."""
    return eg.jit(
        vmap(lambda *xs: (with_slopes(f)(*xs), along_itself(f, *xs)), randomness="different")
    )


def rows_of(arrays):
    return [np.stack([x, x * 0.5 if is_float(x) else x[::-1]]) for x in arrays]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_a_streamed_form(seed):
    form, _, arrays = streamed_forms.generated(seed)
    streamed_forms.check_streamed(both_ways(form), rows_of(arrays), seed, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_a_mask_from_data(seed):
    rng, form = np.random.default_rng(seed), mask_grammar.FORMS[seed]
    table, holds = mask_grammar.MASKS[seed % len(mask_grammar.MASKS)](rng, 2, 48, 48)
    f = both_ways(lambda q, k, v, table: form(q, k, v, lambda *at: holds(table, *at)))
    with mask_grammar.small_blocks(16, CPU.machine):
        check_against_interpreter(f, *rows_of([*rng.standard_normal((3, 2, 48, 4)), table]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_experts_and_segments(seed):
    experts, segments = Experts(seed), Segments(seed)
    for f, arrays in ((experts.forward, experts.inputs()), (segments.ours, segments.inputs())):
        arrays = [
            np.nan_to_num(x.astype("float64"), posinf=1, neginf=1) if is_float(x) else x
            for x in arrays
        ]
        with sorting_always():
            check_against_interpreter(both_ways(f), *rows_of(arrays))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_network_over_images(seed):
    network = layout_grammar.network(seed)
    check_vmap(network.function(eg), network.arrays("float64"), seed, size=2)


def recurrent_loss(w, xs):
    return eg.scan(lambda h, x: ((w @ h + x).tanh(), h), eg.zeros(4), xs)[1].square().mean()


CHANGING = {
    "instances": lambda x, w: vmap(lambda a: a @ w, 1)(x),
    "gradients": lambda x, w: vmap(grad(recurrent_loss), (None, 0))(w, x),
    "chunks": lambda x, w: vmap(grad(recurrent_loss), (None, 1), chunk_size=2)(w, x),
    "tangents": lambda x, w: along_itself(vmap(recurrent_loss, (None, 0)), w, x),
    "jacobians": lambda x, w: [
        jac(lambda a: a.sin().sum(-1))(x) for jac in (eg.func.jacrev, eg.func.jacfwd)
    ],
    "draws": lambda x, w: vmap(eg.nn.functional.dropout, randomness="different")(x),
}


@pytest.mark.parametrize("name", mostly_slow(CHANGING, len(CHANGING)))
def test_sizes_that_change_need_no_more_traces(name, normal):
    calls = [(normal(b, t, 4), normal(4, 4) / 2) for b, t in [(5, 7), (7, 9), (9, 5), (11, 13)]]
    assert changing_forms.check(CHANGING[name], calls) == 0
