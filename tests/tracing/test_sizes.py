"""Sizes that change: one program serves them, and gives what a program for the exact shapes would."""

import math
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from changing_forms import FORMS, RNG, SHAPES, WIDTH, W, check, with_gradient
from open_sizes import all_sizes_open
from streamed_forms import always_streaming, derivatives, generated
from support import assert_close, check_against_interpreter, counted
from tiers import mostly_slow

import eingrad as eg
from eingrad import nn
from eingrad.nn import functional as F
from eingrad.schedules.machine import host
from eingrad.tracing.calls.arguments import Arguments
from eingrad.tracing.calls.losses import calls_worth_a_compile


@pytest.mark.parametrize("name", mostly_slow(FORMS, 9))
def test_ordinary_code_takes_one_program(name, normal):
    calls = [[normal(b, t, WIDTH)] for b, t in SHAPES]
    assert check(with_gradient(FORMS[name]), calls) == 0


@pytest.mark.parametrize(
    "seed",
    [
        *mostly_slow(range(1, 7), 3),
        *(pytest.param(k, marks=pytest.mark.slow) for k in range(7, 80)),
    ],
)
def test_a_streamed_form_with_its_sizes_left_open(seed):
    form, order, arrays = generated(seed)
    with all_sizes_open(), always_streaming(host()):
        check_against_interpreter(derivatives(form, order), *arrays)


def test_sizes_that_must_agree_are_found(normal):
    def f(x, y, flat):
        return (x[:, :-1] * y).flatten() + flat

    calls = [[normal(b, t), normal(b, t - 1), normal(b * (t - 1))] for b, t in SHAPES]
    assert check(f, calls) == 0


def test_a_size_may_have_to_be_a_multiple(normal):
    calls = [[normal(n)] for n in (8, 20, 12, 64, 36)]
    assert check(lambda x: x.view(-1, 4).softmax(1).flatten() * x, calls) == 0


def test_sizes_that_were_equal_may_part(normal):
    calls = [[normal(a, 3), normal(b, 3)] for a, b in [(4, 4), (6, 6), (5, 7), (7, 2), (3, 3)]]
    assert check(lambda x, y: (x @ y.T).softmax(1), calls) == 1


@pytest.mark.parametrize("size", [0, 1, 300])
def test_a_size_outside_the_range_gets_another_program(size, normal):
    calls = [[normal(n, 3)] for n in (4, 6, size)]
    assert check(lambda x: (x.squeeze(), x.sum(0)), calls) == 1


def test_each_side_of_a_branch_has_its_program(normal):
    def f(x):
        return x.sum() if x.shape[0] > 10 or x.shape[0] % 4 == 1 else x[: min(x.shape[0], 6)]

    check(f, [[normal(n)] for n in (3, 4, 12, 5, 7, 6, 10, 11, 9, 2, 8)])


@pytest.mark.parametrize(
    "use",
    [
        len,
        lambda x: len(range(x.shape[0])),
        lambda x: math.sqrt(x.shape[0]),
        lambda x: math.ceil(x.shape[0] / 2),
        lambda x: {3: 1.0, 5: 2.0}.get(x.shape[0], 3.0),
        lambda x: len(f"{x.shape[0]}"),
        lambda x: np.prod(x.shape).item(),
        lambda x: x.shape[0].bit_length() + (x.shape[0] >> 1),
        lambda x: sum(row for row in x),
        lambda x: x.shape[0] * 6364136223846793005 % 1000003,
        lambda x: (x.shape[0] * 20000) ** 4 / 1e19,
    ],
)
def test_a_use_that_pins_a_size_is_right(use, normal):
    check(lambda x: x * use(x), [[normal(n)] for n in (3, 4, 5, 12)])


@pytest.mark.slow
def test_the_warning_names_the_line_that_pins():
    @eg.jit
    def f(x):
        y = x * 2
        return y / len(x)

    with pytest.warns(eg.RecompileWarning, match=r"(?s)argument x .*return y / len\(x\)"):
        for n in range(2, 20):
            f(eg.ones(n))


def test_ints_and_results_follow_the_call():
    state = SimpleNamespace()

    def f(x, n):
        state.shape = x.shape
        return eg.arange(n).sum() + x.numel(), x.shape[0] * n, x.shape[0] / n

    function, traces = counted(f)
    for size, n in [(3, 4), (5, 7), (2, 9), (8, 3)]:
        total, product, ratio = function(eg.ones(size, 2), n)
        assert (int(total), product, state.shape) == (sum(range(n)) + 2 * size, size * n, (size, 2))
        assert type(product) is type(state.shape[0]) is int
        assert float(ratio) == pytest.approx(size / n)
    assert len(traces) == 2


def test_an_argument_is_written_in_place(normal):
    f = eg.jit(lambda x: x[:, 1:].mul_(2).sum())
    for shape in SHAPES:
        x = eg.tensor(before := normal(*shape))
        f(x)
        assert_close(x, before * np.where(np.arange(shape[1]), 2, 1).astype("float32"))


def test_errors_are_those_of_the_exact_shapes():
    f = eg.jit(lambda x, y, k: (x + y)[k])
    for n in (3, 5, 6):
        assert f(eg.ones(n), eg.ones(n), eg.tensor([n - 1])).tolist() == [2]
    with pytest.raises(eg.BoundsError):
        f(eg.ones(4), eg.ones(4), eg.tensor([4]))  # there is room for it
    with pytest.raises(eg.ShapeError, match=r"\(4,\) and \(6,\)"):
        f(eg.ones(4), eg.ones(6), eg.tensor([0]))
    table = eg.ones(8)
    g = eg.jit(lambda x: eg.compute(lambda i: x[i] * table[i], x.shape))
    assert [g(eg.ones(n)).sum().item() for n in (3, 5, 8)] == [3, 5, 8]
    with pytest.raises(eg.BoundsError, match="outside axis 0 of table"):
        g(eg.ones(9))


def test_an_operator_alone_stops_compiling(normal):
    @eg.op
    def centred(x):
        return x - x.mean(1, keepdim=True)

    with warnings.catch_warnings(action="error"):
        for n in range(2, 40):
            x = normal(3, n)
            assert_close(centred(x), x - x.mean(1, keepdims=True))


def test_a_shape_that_keeps_coming_gets_its_own_program(monkeypatch):
    monkeypatch.setattr("eingrad.tracing.calls.losses._COMPILING_KERNEL", 2 * 10**8)
    function, traces = counted(lambda x: x * 2)
    for n in (3, 4, *[5] * 100):
        function(eg.ones(n))
    assert len(traces) == 3


def test_a_large_image_gets_its_own_program_sooner_than_a_batch_of_its_size():
    def calls_until_its_own(shapes):
        f = eg.jit(lambda x: F.avg_pool2d(x, 2))
        for shape in shapes:
            f(x := eg.ones(shape))
        arguments = Arguments((x,), {})
        return calls_worth_a_compile(f.trace_for(arguments).runner, arguments.sizes)

    batches = calls_until_its_own([(3, 16, 200, 200), (4, 16, 200, 200)])
    assert 10 < calls_until_its_own([(4, 16, 100, 100), (4, 16, 200, 200)]) < batches / 4


def test_exact_shapes_keep_their_own_programs():
    function, traces = counted(lambda x: x * 2)
    with eg.exact_shapes():
        for n in (3, 4, 5):
            function(eg.ones(n))
    assert len(traces) == 3


def test_any_prompt_and_a_fresh_cache_take_no_trace():
    model = nn.GPT(vocab=11, context=32, width=8, heads=2, layers=1).eval()
    function, traces = counted(lambda tokens, cache: model(tokens, cache=cache)[0, -1])
    for number, length in enumerate([5, 9, 3, 17, 12]):
        if number == 2:
            traces.clear()
        tokens, cache = RNG.integers(0, 11, (1, length + 1)), nn.KVCache(32)
        function(tokens[:, :-1], cache)
        with eg.interpreted():
            expected = model(tokens)[0, -1]
        assert_close(function(tokens[:, -1:], cache), expected)
    assert not traces


def test_a_saved_program_has_a_range(tmp_path, normal):
    def f(x, y, n):
        return (x @ W).tanh().mean(1) + y.sum(1, keepdim=True), x[:, :, 0] * n

    ranges = {"x": {0: (1, 6), 1: (1, 40)}, "y": {0: (1, 6), 1: (1, 40)}, "n": {0: (1, 9)}}
    program = eg.jit(f).compile(normal(3, 7, WIDTH), normal(3, 7), 2, ranges=ranges)
    program.save(tmp_path / "program")
    for run in (program, eg.load(tmp_path / "program")):
        for b, t in [(1, 1), (6, 40), (2, 13)]:
            arguments = normal(b, t, WIDTH), normal(b, t), b + 1
            with eg.interpreted():
                expected = eg.jit(f)(*arguments)
            for found, wanted in zip(run(*arguments), expected, strict=True):
                assert_close(found, wanted)
        for b, other in [(7, 7), (3, 4)]:
            with pytest.raises(eg.ArgumentError, match=r"1 to 6, 1 to 40, 8|differ in shape"):
                run(normal(b, 5, WIDTH), normal(other, 5), 2)


@pytest.mark.parametrize(
    ("f", "ranges", "message"),
    [
        (lambda x: x / len(x), {"x": {0: (2, 9)}}, r"(?s)needs the value.*len\(x\)"),
        (lambda x: x[:5], {"x": {0: (2, 9)}}, "something else for a size of 9"),
        (lambda x: x * (x.shape[0] != 5), {"x": {0: (2, 9)}}, "something else for a size of 5"),
        (lambda x: x * min(1.0, x.shape[0] / 5), {"x": {0: (2, 9)}}, "compares a float"),
        (lambda x: x, {"y": {0: (2, 9)}}, "has 'y'"),
        (lambda x: x, {"x": {1: (2, 9)}}, "no axis 1"),
        (lambda x: x, {"x": {0: (5, 9)}}, "size 3 between"),
    ],
)
def test_a_range_that_cannot_be_served_is_refused(f, ranges, message):
    with pytest.raises(eg.Error, match=message):
        eg.jit(f).compile(eg.ones(3), ranges=ranges)


def test_a_size_is_not_saved_as_a_constant(tmp_path):
    program = eg.jit(lambda x: x.shape[0]).compile(eg.ones(3), ranges={"x": {0: (2, 9)}})
    assert program(eg.ones(7)) == 7
    with pytest.raises(eg.ArgumentError, match="cannot return a size"):
        program.save(tmp_path / "program")


def test_large_arguments_get_little_room_to_spare(monkeypatch):
    monkeypatch.setattr("eingrad.tracing.calls.family._ROOM", {2: 1 << 16, 1: 1 << 18})
    f = eg.jit(lambda x: x * 2)
    for shape in [(2, 10, 10), (33, 65, 65)]:
        f(x := eg.ones(shape))
    assert f.trace_for(Arguments((x,), {})).runner.array_bytes < 2 * 2 * 4 * x.numel()


@pytest.mark.slow
def test_threads_share_a_product_by_rows_or_by_columns_as_its_size_asks(normal):
    w = normal(600, 128) / 25
    calls = [[normal(rows, 600)] for rows in (300, 400, 2, 61, 255, 256, 1024)]
    assert check(with_gradient(lambda x: (x @ w).tanh()), calls) == 0
