import math

import numpy as np
import pytest
import torch
from support import assert_close, assert_same, counted

import eingrad as eg
from eingrad import nn

SCALE = 2


def test_shapes_and_plain_values_select_the_trace_but_floats_do_not():
    f, traces = counted(lambda x, scale, times: x * scale * times)
    results = [
        f(np.ones(n, "f"), s, t).tolist()[0]
        for n, s, t in [(2, 1.0, 2), (2, 3.0, 2), (3, 3.0, 2), (3, 3.0, 4)]
    ]
    assert results == [2, 6, 6, 12] and len(traces) == 3


def test_a_float_that_python_looks_at_selects_the_trace():
    f, traces = counted(lambda x, p: x * p if p > 0 else -x)
    assert [f(eg.tensor(1.0), p).item() for p in (2.0, 3.0, -1.0, 4.0)] == [2, 3, -1, 4]
    assert len(traces) == 2
    root = eg.jit(lambda x, p: x * math.sqrt(p) if isinstance(p, float) else None)
    assert [root(eg.tensor(1.0), p).item() for p in (4.0, 9.0)] == [2, 3]


def test_closed_over_tensors_are_read_at_each_call_and_written_back():
    total, step = eg.zeros(2), eg.ones(2)
    add, traces = counted(lambda: total.add_(step))
    first = add()
    step.assign(10)
    add()
    assert total.tolist() == [11, 11] and first.tolist() == [1, 1] and len(traces) == 1


def test_rebinding_a_closure_variable_or_a_global_is_followed(monkeypatch):
    offset = eg.tensor(1.0)
    f = eg.jit(lambda x: eg.compute(lambda: x[()] * SCALE + offset))
    assert f(eg.tensor(1.0)).item() == 3
    offset = eg.tensor(5.0)
    assert f(eg.tensor(1.0)).item() == 7
    monkeypatch.setitem(globals(), "SCALE", 10)
    assert f(eg.tensor(1.0)).item() == 15


def test_a_modules_attributes_select_the_trace():
    model = nn.Sequential(nn.Dropout(0.5))
    f, traces = counted(lambda x: model(x).min())
    x = eg.ones(100)
    seen = [f(x).item()]
    for change in (model.eval, model.train, lambda: setattr(model[0], "p", 0.0)):
        change()
        seen.append(f(x).item())
    assert seen == [0, 1, 0, 1] and len(traces) == 3


def test_an_argument_is_not_confused_with_the_same_tensor_in_a_closure():
    w = eg.tensor(1.0)
    f = eg.jit(lambda a: a + w)
    assert [f(w).item(), f(eg.tensor(5.0)).item()] == [2, 6]


def test_arguments_that_share_memory_see_each_others_writes():
    @eg.jit
    def bump(a, b):
        a += 1
        return b * 1

    x, y = eg.zeros(2), eg.zeros(2)
    assert bump(x, y).tolist() == [0, 0]
    assert bump(x, x).tolist() == [2, 2]
    assert bump(x[1:], x).tolist() == [2, 3]


def test_state_can_be_swapped_and_transposed_in_place(normal):
    first, second = normal(64, 64), normal(64, 64)
    a, b = eg.tensor(first), eg.tensor(second)

    @eg.jit
    def swap():
        old = a.clone()
        a.assign(b.T)
        b.assign(old)

    swap()
    eg.jit(lambda: b.assign(b.T))()
    assert_same(a, second.T)
    assert_same(b, first.T)


def test_a_constant_made_inside_starts_afresh_at_each_call():
    f = eg.jit(lambda: eg.tensor([1.0]).add_(1))
    assert [f().item(), f().item()] == [2, 2]


@pytest.mark.parametrize(
    ("ids", "divisor", "error"),
    [([0, 3], 1, IndexError), ([0, -1], 1, IndexError), ([0, 1], 0, ZeroDivisionError)],
)
def test_a_fault_changes_no_state(ids, divisor, error):
    table, calls = eg.tensor([1.0, 2.0, 3.0]), eg.tensor(0)

    @eg.jit
    def step(ids, divisor):
        calls.add_(1)
        table.mul_(2)
        return eg.compute(lambda t: table[ids[t]] + 6 // divisor), eg.rand(2)

    random_state = eg.manual_seed(3).state
    with pytest.raises(error) as caught:
        step(np.array(ids), np.array(divisor))
    assert isinstance(caught.value, eg.Error) and "table[ids[t]]" in str(caught.value)
    assert (table.tolist(), calls.item(), random_state.tolist()) == ([1, 2, 3], 0, [3, 0])
    assert step(np.array([2, 0]), np.array(2))[0].tolist() == [9, 5]


def test_nested_arguments_and_results():
    f = eg.jit(lambda tree, *, k: {"sum": tree["a"] + tree["b"][0] * k, "rest": (None, "text")})
    result = f({"a": np.float32(1) * np.ones(1, "f"), "b": [torch.ones(1)]}, k=2)
    assert result["sum"].tolist() == [3] and result["rest"] == (None, "text")


def test_foreign_arrays_of_any_layout(normal):
    x = normal(8, 8)
    read_only = x.copy()
    read_only.flags.writeable = False
    shifted = np.zeros(x.nbytes + 1, np.uint8)[1:].view("f").reshape(8, 8)
    shifted[...] = x
    for array in (
        x.T,
        x[::2],
        x[::-1],
        read_only,
        shifted,
        x.astype(">f4"),
        torch.tensor(x, requires_grad=True).T,
    ):
        assert_close(eg.neg(array), -array)


def test_a_numpy_argument_cannot_be_assigned_to():
    x = np.zeros(2, "f")
    with pytest.raises(eg.ArgumentError, match=r"eg\.tensor"):
        eg.jit(lambda x: x.add_(1))(x)
    assert not x.any()


def test_methods_can_be_compiled():
    class Scaler:
        factor = 3

        @eg.jit
        def apply(self, x):
            return x * self.factor

    assert Scaler().apply(eg.tensor(2.0)).item() == 6


def test_a_program_can_be_inspected_and_called(normal):
    x = normal(4, 8)
    program = eg.jit(lambda x: (x * 2).softmax(-1)).compile(x)
    assert len(program.kernels) == 1 and "define" in program.source()
    assert program.graph.out_degree("x") >= 1
    assert_close(program(x), torch.tensor(x * 2).softmax(-1))
    with pytest.raises(eg.ArgumentError, match="shape"):
        program(x[:2])


def test_an_exported_tensor_can_be_passed_back_beside_itself():
    x = eg.arange(100.0)
    eg.jit(lambda a, b: a.assign(b.flip(0)))(x, torch.from_dlpack(x))
    assert_same(x, np.arange(100)[::-1])


@pytest.mark.parametrize("library", [np, torch])
def test_another_library_s_array_in_a_closure_is_never_stale(library):
    weights = library.ones((2, 2))
    f = eg.jit(lambda x: (x * weights).sum() + (x * weights[0]).sum() + x * library.zeros(1))
    assert f(eg.ones(1)).item() == 6
    weights *= 2
    assert f(eg.ones(1)).item() == 12
