"""Putting channels last, and padding an image once, must change no result."""

import random
from functools import partial

import numpy as np
import product_grammar
import pytest
from instruction_sets import compiled_for, machines
from layout_grammar import network
from support import assert_close, check_against_interpreter, check_against_torch
from tiers import mostly_bulk, seeds

import eingrad as eg
import eingrad.nn.functional as F
from eingrad.dsl.ir.affine import parts_of
from eingrad.dsl.ir.algebra import inside
from eingrad.dsl.ir.expr import TRUE, reads
from eingrad.dsl.ir.operations import Op
from eingrad.graph.passes.layouts import channels, products
from eingrad.graph.passes.layouts.storage import stride_in
from eingrad.graph.pipeline import make_plan
from eingrad.tools.rehearsal import Rehearsal
from eingrad.tracing.trees import leaves_of


def with_own_gradients(f):
    @eg.jit
    def both(*args):
        ys = f(*args)
        return ys, eg.gradients(ys, args, [y.detach().sin() for y in ys])

    return both


@seeds(16, 4, 500)
def test_generated_networks_agree_with_pytorch(seed):
    import torch

    made = network(seed)
    print(made)
    with compiled_for(random.Random(seed).choice(machines(seed))):
        check_against_torch(made.function(eg), made.function(torch), *made.arrays("float64"))


@seeds(8, 4, 300)
def test_generated_networks_agree_with_the_interpreter_in_float32(seed):
    made = network(-1 - seed)
    print(made)
    with compiled_for(random.Random(seed).choice(machines(seed))):
        both = with_own_gradients(made.function(eg))
        check_against_interpreter(both, *made.arrays("float32"), tolerance=2e-4)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("infinite", ["weight", "cotangent"])
@pytest.mark.parametrize(
    ("image", "kernel"),
    [
        ((2, 16, 7, 8), (16, 16, 3, 3)),
        ((2, 21, 7, 9), (21, 1, 5, 5)),
        ((2, 5, 9, 37), (3, 5, 5, 5)),
    ],
    ids=["full", "depthwise", "thin"],
)
def test_padding_and_missing_taps_add_nothing_even_beside_infinity(
    stride, infinite, image, kernel, normal
):
    def convolved(x, w):
        return F.conv2d(x, w, None, stride, kernel[-1] // 2, 1, image[1] // kernel[1])

    x, w = normal(*image), normal(*kernel)
    dy = normal(*convolved(x, w).shape)
    (w if infinite == "weight" else dy)[1, 0, 0, 0] = np.inf

    @eg.jit
    def pull_back(x, w, dy):
        return eg.gradients(convolved(x, w), [x], dy)

    check_against_interpreter(pull_back, x, w, dy)
    assert np.isfinite(pull_back(x, w, dy)[0].numpy()).mean() > 0.5


def stages_of(f, *shapes):
    traced, _ = eg.jit(f).specialize(tuple(map(eg.zeros, shapes)), {})
    return [stage for kernel in make_plan(traced.computation).kernels for stage in kernel.stages]


def test_a_network_is_turned_only_at_its_ends_and_its_products_need_no_masks():
    def f(x, w):
        for _ in range(3):
            x = F.max_pool2d(F.conv2d(x, w, padding=1).relu(), 3, 1, 1)
        return x

    stages = stages_of(f, (2, 32, 9, 9), (32, 32, 3, 3))
    assert [stage.shape[-1] for stage in stages[1:-1] if stage.shape[-1] != 32] == []
    tall = [stage for stage in stages if stage.contraction]
    assert len(tall) == 3
    assert all(inside(e.args, e.value.shape) is TRUE for stage in tall for e in stage.reads)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
        lambda x: F.pixel_shuffle(x, 2).repeat(1, 4, 1, 1),
    ],
    ids=["upsampled", "reflected", "shuffled"],
)
def test_a_view_that_would_bend_a_convolutions_windows_is_stored(view, normal):
    def f(x, w):
        return [F.conv2d(view(x), w)]

    shapes = (2, 16, 9, 10), (16, 16, 3, 3)
    (product,) = (stage for stage in stages_of(f, *shapes) if stage.reducer)
    assert all(term.op is Op.VAR for e in product.reads for k in e.args for term in parts_of(k)[0])
    check_against_interpreter(with_own_gradients(f), *(normal(*shape) for shape in shapes))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ikc,jkc->ijc", [(60, 67, 9), (63, 67, 9)]),
        ("nic,io->noc", [(211, 64, 3), (64, 59)]),
        ("dab,adc->bca", [(64, 10, 128), (10, 64, 8)]),
    ],
)
def test_a_product_with_a_poor_last_axis_gets_wide_columns(equation, shapes, normal):
    def f(a, b):
        return [eg.einsum(equation, a, b)]

    (product,) = (stage for stage in stages_of(f, *shapes) if stage.reducer)
    assert product.contraction.columns[-1].extent >= 16
    check_against_interpreter(with_own_gradients(f), *(normal(*shape) for shape in shapes))


def locally_connected(x, w):
    return eg.compute(lambda b, o, t: eg.sum(lambda c, k: x[b, c, 2 * t + k] * w[o, c, t, k]))


def looked_up(x, w):
    rows = eg.arange(5).flip(0)
    return eg.compute(lambda b, o, c: eg.sum(lambda i: x[rows[b], i, c] * w[i, c, o].tanh()))


def any_product(seed):
    numbers = np.random.default_rng(seed)
    if seed % 4 == 0:
        equation, arrays = product_grammar.batch_of_products(seed)
        return partial(eg.einsum, equation), arrays
    if seed % 4 == 1:
        return product_grammar.network(seed)[1:]
    f, shapes = [
        (locally_connected, [(9, 3, 13), (5, 3, 6, 3)]),
        (looked_up, [(5, 7, 3), (7, 3, 9)]),
    ][seed % 2]
    return f, list(map(numbers.standard_normal, shapes))


@seeds(12, 3, 240)
def test_every_form_of_a_product_gives_its_values(seed, monkeypatch):
    rng = random.Random(seed)

    def in_any_form(stage, copies, _):
        forms = list(products.forms_of(stage))
        return forms and products.in_form(stage, rng.choice(forms), copies)

    monkeypatch.setattr(channels, "in_best_form", in_any_form)
    f, arrays = any_product(seed)
    both = with_own_gradients(lambda *xs: [f(*xs)])
    with eg.interpreted():
        expected = leaves_of(both(*arrays))
    with compiled_for(rng.choice(machines(seed))):
        rehearsal = Rehearsal(both, tuple(arrays), {})  # it keeps no plan for later calls
        results = rehearsal.results(rehearsal.build({}))
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual.reshape(wanted.shape), wanted, 1e-9)


def test_a_reduction_over_operands_that_lie_across_each_other_turns_one(normal):
    def f(x, y):
        return [eg.compute(lambda a: eg.max(lambda b, c: x[a, b, c] * y[c, b, a]))]

    shapes = (37, 80, 101), (101, 80, 37)
    (reduction,) = (stage for stage in stages_of(f, *shapes) if stage.reducer)
    assert len({access.args for access in reduction.reads}) == 1
    check_against_interpreter(with_own_gradients(f), *(normal(*shape) for shape in shapes))


def test_a_copy_that_turns_a_result_shares_no_tiles_with_its_product():
    f = eg.jit(partial(eg.einsum, "bjpq,ijrq->bipr"))
    traced, _ = f.specialize((eg.zeros(64, 32, 4, 4), eg.zeros(72, 32, 4, 4)), {})
    kernels = make_plan(traced.computation).kernels
    assert len(kernels) > 1 and all(len(kernel.steps) == 1 for kernel in kernels)


def test_a_shallow_convolution_is_turned_only_if_later_windows_read_it():
    def stem(x, w):
        return F.conv2d(x, w, None, 2).relu()

    def last_axis(f):
        stages = stages_of(f, (2, 3, 101, 101), (24, 3, 3, 3))
        return next(stage for stage in stages if stage.contraction).shape[-1]

    assert last_axis(stem) == 50
    assert last_axis(lambda x, w: F.max_pool2d(stem(x, w), 3, 1)) == 24


def test_a_bias_by_position_is_looked_up_once_for_a_batch(normal):
    places = eg.tensor(np.random.default_rng(0).integers(30, size=(20, 20)))

    def f(scores, table):
        return [(scores + table[places].permute(2, 0, 1)).softmax(-1)]

    shapes = (8, 3, 20, 20), (30, 3)
    lookups = (s for s in stages_of(f, *shapes) if any(reads(*e.args) for e in s.reads))
    assert [stage.work for stage in lookups] == [3 * 20 * 20]
    check_against_interpreter(with_own_gradients(f), *(normal(*shape) for shape in shapes))


@pytest.mark.parametrize(
    ("batch", "groups", "members"), mostly_bulk([(2, 4, 10), (1, 16, 2), (3, 2, 24), (2, 9, 3)], 4)
)
def test_groups_of_channels_that_are_last_are_reduced_by_channel(batch, groups, members, normal):
    import torch

    def normed(lib):
        own = lib.nn.functional

        def f(x, w, scale):
            y = own.conv2d(x, w, padding=1)
            largest = y.unflatten(1, (groups, -1)).amax((2, 3, 4))
            return own.avg_pool2d(own.group_norm(y, groups, scale).tanh(), 3, 1), largest

        return f

    channels = groups * members
    shapes = (batch, 8, 33, 35), (channels, 8, 3, 3), (channels,)
    check_against_torch(normed(eg), normed(torch), *(normal(*s).astype("d") for s in shapes))
    large = [s for s in stages_of(normed(eg), *shapes) if s.work >= batch * channels * 33 * 35]
    assert all(stage.size % channels == 0 for stage in large)
    pairs = ((e, stage.axes[-1]) for stage in large if not stage.slides for e in stage.reads)
    assert {stride_in(e, last) for e, last in pairs if last in e.free} == {1}


def test_a_batch_of_one_keeps_what_follows_a_product_in_its_kernel():
    def f(x, w, bias):
        return F.linear(F.gelu(F.linear(x[0], w)[None] + bias), w)

    traced, _ = eg.jit(f).specialize((eg.zeros(1, 70, 64), eg.zeros(64, 64), eg.zeros(64)), {})
    assert sum(len(kernel.steps) for kernel in make_plan(traced.computation).kernels) == 2


def test_a_convolution_whose_pixels_are_half_a_page_apart(normal):
    both = with_own_gradients(lambda x, w: [F.conv2d(x, w, None, 1, 1)])
    check_against_interpreter(both, normal(1, 512, 4, 5), normal(16, 512, 3, 3), tolerance=2e-4)


def correlation(x):
    def element(c, i, d, p):
        return eg.sum(lambda b, k: x[b, c, i + k] * x[b, d, p + k], (8, 194))

    return eg.compute(element, (3, 7, 3, 7))


@pytest.mark.parametrize(
    ("f", "shape"),
    [
        (lambda x: F.max_pool2d(x[:1], 3, 2, 1), (64, 32, 16, 16)),
        (lambda x: F.avg_pool2d(x[..., :16, :16], 3, 2, 1), (1, 16, 256, 256)),
        (lambda x: F.conv2d(x, x[:, :, :3, :3] * 2, None, 16, 1), (16, 16, 128, 128)),
    ],
)
def test_what_is_hardly_read_is_not_copied(f, shape):
    assert max(stage.size for stage in stages_of(f, shape)) < np.prod(shape) / 16


def test_the_windows_of_a_second_factor_are_not_copied():
    assert max(stage.size for stage in stages_of(correlation, (8, 3, 200))) <= 8 * 3 * 200


def test_a_reduction_is_not_repeated_along_an_axis_that_it_ignores():
    def f(w):
        return F.linear(eg.zeros(50, 30), w) + w.expand(50, -1, -1).amax(-1)

    assert max(stage.work for stage in stages_of(f, (20, 30))) == 50 * 20
    check_against_interpreter(eg.jit(f), np.full((20, 30), np.inf, "f"))


@pytest.mark.parametrize(("batch", "heads", "width"), [(2, 3, 10), (1, 4, 8), (3, 2, 17)])
def test_heads_that_a_product_merges_are_stored_side_by_side(batch, heads, width, normal):
    def project(weights, values, w):
        mixed = (weights @ values).transpose(1, 2).flatten(2)
        return (F.linear(mixed, w),)

    arrays = normal(batch, heads, 21, 21), normal(batch, heads, 21, width), normal(9, heads * width)
    check_against_interpreter(with_own_gradients(project), *arrays, tolerance=2e-4)
    traced, _ = eg.jit(project).specialize(tuple(map(eg.tensor, arrays)), {})
    mixing, _ = make_plan(traced.computation).kernels
    assert mixing.outputs[0].shape[-3:] == (21, heads, width)
