"""Winograd's method must give what the plain product does, also where its own arithmetic would not."""

import math
import random
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import pytest
import torch
from instruction_sets import machines
from open_sizes import poisoned
from schedule_cases import sampled
from support import assert_close, assert_same, check_against_torch, counted, with_gradients
from tiers import seeds

import eingrad as eg
import eingrad.nn.functional as F
from eingrad.codegen.backends import backend_for
from eingrad.runtime.building import compile_plan, plan_for
from eingrad.runtime.cpu import CPU
from eingrad.runtime.device import DeviceArray
from eingrad.schedules.records import Variant

IMAGE, WEIGHTS = (4, 48, 15, 18), (40, 48, 3, 3)


def convolved(x, w):
    return F.conv2d(x, w, padding=1)


def defaults(f, *args):
    """For each kernel that could use the method, whether it does."""
    kernels = plan_for(f.specialize(args, {})[0].computation, CPU.machine, {}).kernels
    spaces = (backend_for(CPU.machine).search_space(kernel, {}) for kernel in kernels)
    return [space["winograd"][0] for space in spaces if "winograd" in space]


def drawn(rng):
    """A convolution that is just large enough for the method, as a function of the library."""
    rank, groups = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 1, 1, 2])
    windows = [3, *(rng.choice([3, 3, 3, 1, 2]) for _ in range(rank - 1))]
    rng.shuffle(windows)
    widths = (32, 35, 48, 70, 96) if windows.count(3) > 1 else (128, 140, 161)
    inputs, outputs = rng.choice(widths), rng.choice(widths)
    gaps = [rng.choice([1, 1, 1, 2, 3]) for _ in range(rank)]
    margins = [
        rng.choice([0, gap, gap]) if k == 3 else 0 for gap, k in zip(gaps, windows, strict=True)
    ]
    sizes = [rng.randint(*{1: (40, 300), 2: (14, 29), 3: (10, 13)}[rank]) for _ in range(rank)]
    pixels = math.prod(n - gap * (k - 1) for n, gap, k in zip(sizes, gaps, windows, strict=True))
    batch = max(
        -(-(1 << 24) // (groups * inputs * outputs * math.prod(windows) * pixels)),
        1500 // pixels,
        1,
    )
    is_transposed = rng.random() < 0.25
    name = f"conv{'_transpose' * is_transposed}{rank}d"
    pair = (groups * inputs, outputs) if is_transposed else (groups * outputs, inputs)
    ending = rng.choice([lambda y: y, lambda y: (y / 30).tanh(), lambda y: y * y.mean(1, True)])

    def function(lib):
        convolve = getattr(lib.nn.functional, name)
        return lambda x, w, b: ending(
            convolve(x.sin(), w, b, 1, margins, dilation=gaps, groups=groups)
        )

    shapes = (batch, groups * inputs, *sizes), (*pair, *windows), (groups * outputs,)
    print(name, shapes, margins, gaps)
    return function, shapes


@seeds(3, 3, 200)
def test_generated_convolutions_agree_with_pytorch_under_any_choices(seed):
    rng, numbers = random.Random(seed), torch.Generator().manual_seed(seed)
    function, shapes = drawn(rng)
    dtype = rng.choice([torch.float32, torch.float64])
    inputs = [torch.randn(shape, generator=numbers).double().requires_grad_() for shape in shapes]
    y = function(torch)(*inputs)
    dy = torch.randn(y.shape, generator=numbers).double()
    expected = [y, *torch.autograd.grad(y, inputs, dy)]

    given = [x.detach().to(dtype) for x in inputs], [dy.to(dtype)]
    traced, arguments = with_gradients(function(eg)).specialize(given, {})
    machine = replace(rng.choice(machines(seed)), threads=rng.choice([1, 2, 3, 8]))
    machine = replace(machine, l2_bytes=rng.choice([64, 1024]) << 10)
    plan, sources = plan_for(traced.computation, machine, {}), traced.input_arrays(arguments)

    def results(variants):
        code = compile_plan(plan, machine, variants)
        outputs = [torch.full(x.shape, math.nan, dtype=dtype) for x in expected]
        arena = DeviceArray.holding(np.full(code.launch_list.arena_bytes + 8, 255, "B"), CPU)
        CPU.load(code).run(
            [x.address for x in sources] + [x.data_ptr() for x in outputs], arena.address
        )
        return outputs

    own = [k for k in plan.kernels if "winograd" in backend_for(machine).search_space(k, {})]
    choices = {k.key: dict(sampled(k, machine, rng).decisions) for k in own}
    fast, plain = (
        results(
            {key: Variant(tuple((c | {"winograd": flag}).items())) for key, c in choices.items()}
        )
        for flag in (1, 0)
    )
    assert own and not all(map(torch.equal, fast, plain))  # or it has only run the plain product
    for actual, wanted in zip(fast, expected, strict=True):
        assert_close(actual, wanted, 1e-10 if dtype is torch.float64 else 1e-4)


def test_it_is_the_default_both_ways_unless_the_weights_have_few_uses():
    def uses(image, weights):
        x, w = eg.zeros(image), eg.zeros(weights)
        return defaults(
            with_gradients(convolved), [x, w], [eg.zeros(image[0], weights[0], *image[2:])]
        )

    assert uses(IMAGE, WEIGHTS) == [1, 1, 1]
    assert not any(uses((1, 256, 7, 7), (256, 256, 3, 3)))


def test_a_users_own_windows_get_it(normal):
    @eg.jit
    def own(x, w):
        return eg.compute(
            lambda t, o: eg.sum(lambda k, c: x[t + 4 - 2 * k, c] * w[k, c, o]), (len(x) - 4, 128)
        )

    x, w = normal(505, 128), normal(3, 128, 128)
    assert defaults(own, x, w) == [1]
    assert_close(own(x, w), sum(x[4 - 2 * k :][:501].astype("d") @ w[k] for k in range(3)))


@pytest.mark.parametrize("odd", [math.inf, math.nan, 3e38])
@pytest.mark.parametrize("place", range(3), ids=["image", "weights", "cotangent"])
def test_values_that_its_sums_would_spoil(odd, place, normal):
    arrays = [normal(*shape) / 64 for shape in (IMAGE, WEIGHTS, (4, 40, *IMAGE[2:]))]
    arrays[place][1, 2, 0, :2] = odd
    f = with_gradients(convolved)
    (y,), gradients = f(arrays[:2], arrays[2:])
    with eg.interpreted():
        (wanted,), others = f(arrays[:2], arrays[2:])
    for actual, expected in zip([y, *gradients], [wanted, *others], strict=True):
        assert_close(actual, expected)


def test_a_result_that_could_take_its_operands_memory_survives_a_second_start(normal):
    def f(x, w, v):
        return F.avg_pool2d(convolved(x, w) + convolved(x, v), 3, 1)

    x, w, v = normal(*IMAGE), normal(*WEIGHTS), normal(*WEIGHTS)
    x[1, 2, 3, 4] = math.inf
    assert defaults(eg.jit(f), x, w, v) == [1, 1]
    with eg.interpreted():
        expected = f(*map(eg.tensor, (x, w, v)))
    assert_close(eg.jit(f)(x, w, v), expected)


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_pixel_moves_only_the_outputs_that_see_it(is_masked, normal):
    """To the last bit, as an autoregressive model needs."""
    x, w = normal(*IMAGE), normal(*WEIGHTS)
    seen = np.ones((3, 3), bool)
    if is_masked:
        seen[2], seen[1, 1:] = False, False
    f = eg.jit(convolved)
    before = f(x, w * seen).numpy()
    for row, column in [(6, 6), (7, 9)]:
        moved, reached = x.copy(), np.zeros(IMAGE[2:], bool)
        moved[:, :, row, column] = 1e20
        reached[row - 1 : row + 2, column - 1 : column + 2] = seen[::-1, ::-1]
        assert_same((f(moved, w * seen).numpy() != before).any((0, 1)), reached)


def test_whole_numbers_stay_exact_and_flat_regions_flat(normal):
    f, w = eg.jit(convolved), normal(*WEIGHTS)
    x, whole = np.round(4 * normal(*IMAGE)), np.ceil(4 * np.abs(w)) * np.sign(w)
    assert_same(f(x, whole), torch.conv2d(*map(torch.tensor, (x, whole)), padding=1))
    flat = f(np.broadcast_to(normal(4, 48, 1, 1), IMAGE).copy(), w).numpy()[..., 1:-1, 1:-1]
    assert (flat == flat[..., :1, :1]).all()


def test_sizes_that_change(normal):
    both, traces = counted(with_gradients(convolved))
    w = normal(*WEIGHTS)
    with poisoned():
        for batch, *sizes in [(4, 15, 18), (5, 12, 21), (2, 4, 5), (7, 23, 16)]:
            x, dy = normal(batch, 48, *sizes), normal(batch, 40, *sizes)
            (y,), gradients = both([x, w], [dy])
            inputs = [torch.tensor(a).requires_grad_() for a in (x, w)]
            wanted = torch.conv2d(*inputs, padding=1)
            expected = wanted, *torch.autograd.grad(wanted, inputs, torch.tensor(dy))
            for actual, reference in zip([y, *gradients], expected, strict=True):
                assert_close(actual, reference)
    assert len(traces) == 2
    program = eg.jit(convolved).compile(x, w, ranges={"x": {0: (2, 8), 2: (2, 30), 3: (2, 30)}})
    assert any("winograd = 1" in str(kernel.schedule) for kernel in program.kernels)


@pytest.mark.bulk
def test_inside_a_scan(normal):
    def step(lib, w, h, x):
        return (lib.nn.functional.conv2d(h, w, padding=1) + x).tanh()

    def ours(xs, w):
        return eg.scan(lambda h, x: (step(eg, w, h, x), ()), xs[0], xs)[0]

    def theirs(xs, w):
        return reduce(partial(step, torch, w), xs, xs[0])

    check_against_torch(ours, theirs, normal(3, *IMAGE), normal(48, 48, 3, 3) / 20)


@pytest.mark.bulk
def test_gradients_for_each_sample_and_a_saved_program(tmp_path, normal):
    def each(lib):
        def loss(w, x):
            return lib.nn.functional.conv2d(x[None], w, padding=1).sin().sum()

        return lib.func.vmap(lib.func.grad(loss), (None, 0))

    w, x = normal(*WEIGHTS) / 20, normal(3, 48, 40, 31)
    assert defaults(eg.jit(each(eg)), w, x) == [1, 1]
    eg.jit(each(eg)).compile(w, x).save(path := tmp_path / "each.safetensors")
    assert_close(eg.load(path)(w, x), each(torch)(torch.tensor(w), torch.tensor(x)))


def test_a_residual_block(normal):
    def block(lib):
        convolve = lib.nn.functional.conv2d
        return lambda x, w, v: convolve(convolve(x, w, padding=1).tanh(), v, padding=1) + x

    arrays = normal(*IMAGE), normal(*WEIGHTS) / 20, normal(48, 40, 3, 3) / 20
    check_against_torch(block(eg), block(torch), *arrays)
