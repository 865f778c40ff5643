"""Programs in TVM's hands: built by its own pipeline, run by its runtime, found in its database."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm.s_tir.meta_schedule.database import JSONDatabase

import eingrad as eg
from eingrad import nn
from eingrad.codegen.backends import backend_for
from eingrad.runtime.launch_list import ScanLaunches
from eingrad.schedules import records
from eingrad.schedules.records import Record, Variant

EXAMPLE = Path(__file__).parents[2] / "examples" / "tvm_runtime"
EDGES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -2.5, 1e-40, 88.0, -104.0, 3e38]
F = nn.functional


class Built:
    """A program's module, with its own copy of the state."""

    def __init__(self, program, target=None):
        module = program.ir_module()
        self.main = tvm.compile(module, target or program.machine.tvm_target())["main"]
        self.state = {k: tvm.runtime.tensor(x) for k, x in program.captured_values().items()}
        self.outputs = [p for p in module["main"].params if p.name.startswith("output")]

    def __call__(self, *args):
        outputs = [tvm.runtime.empty(list(map(int, p.shape)), str(p.dtype)) for p in self.outputs]
        self.main(*(tvm.runtime.tensor(x.numpy()) for x in args), *self.state.values(), *outputs)
        return [y.numpy() for y in outputs]


def assert_same_bits(program, *args):
    ours = program(*args)
    for got, y in zip(Built(program)(*args), ours if type(ours) is tuple else [ours], strict=True):
        got, y = got.astype(np.float64), y.numpy().astype(np.float64)
        np.testing.assert_array_equal(got, y)
        assert (np.signbit(got) == np.signbit(y))[~np.isnan(y)].all()


def test_tvms_passes_leave_our_arithmetic_alone():
    def f(x, y):
        unsafe = x * 0, (x + 1e8) - 1e8, x - x, x / 3, x * y + y, eg.isnan(x), ~(x < y)
        return *unsafe, eg.maximum(x, y), eg.exp(x), eg.tanh(x), eg.erf(x), x.long() // 3

    x = eg.cat([eg.tensor(EDGES), eg.randn(26)])
    y = x.roll(1).clone()
    assert_same_bits(eg.jit(f).compile(x, y), x, y)


def attention(q, k):
    return F.scaled_dot_product_attention(q, k, k, is_causal=True)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (lambda x: eg.softmax(x, -1), [(5, 37)]),
        (lambda x: F.pad(x, (3, 2)) * 2, [(3, 21)]),
        slow(lambda a, b: (a @ b).relu(), [(200, 300), (300, 150)]),
        slow(lambda x, w: F.conv2d(x, w, padding=1), [(2, 8, 9, 9), (16, 8, 3, 3)]),
        slow(eg.grad(lambda q, k: attention(q, k).sum()), [(1, 2, 40, 8)] * 2),
        slow(lambda x: (x.half() * 3, x.bfloat16() * 3, x.double().sin(), x.sum()), [(50,)]),
        slow(lambda x: (x.T.contiguous(), x.argmax(1), (x * 99).to(eg.int8) * 7), [(33, 40)]),
        slow(lambda x, empty: (x, empty + 1), [(3,), (0, 2)]),
        slow(lambda a, b: a.bfloat16() @ b.bfloat16(), [(64, 96), (96, 80)]),
    ],
)
def test_kernels_give_the_same_bits(f, shapes):
    args = [eg.randn(*shape) for shape in shapes]
    assert_same_bits(eg.jit(f).compile(*args), *args)


def test_the_plain_llvm_target_builds_it_too():
    x = eg.randn(5, 37)
    program = eg.jit(lambda x: eg.softmax(x, -1)).compile(x)
    np.testing.assert_allclose(Built(program, "llvm")(x)[0], program(x), rtol=1e-5)


def test_parallel_loops_run_on_tvms_pool():
    x = eg.randn(512, 512)
    target = eg.jit(lambda: eg.ones(1)).compile().machine.tvm_target(**{"num-cores": 2})
    program = eg.jit(eg.tanh).compile(x, target=target)
    assert "T.parallel" in program.ir_module().script()
    np.testing.assert_allclose(Built(program)(x)[0], np.tanh(x.numpy()), atol=1e-6)


def test_a_training_step_updates_its_state_in_place():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)), eg.randn(6, 4)

    @eg.jit
    def step(x, rate):
        loss, weights = (model(x) ** 2).mean(), list(model.parameters())
        for w, gradient in zip(weights, eg.gradients(loss, weights), strict=True):
            w.assign(w - rate * gradient)
        return loss

    program = step.compile(x, 0.1)
    built = Built(program)
    assert list(built.state) == ["state0", "state1", "state2", "state3", "float_argument0"]
    for rate in (0.1, 0.3, 0.2):
        built.state["float_argument0"].copyfrom(np.array(rate))
        assert built(x)[0] == program(x, rate).item()
    for name, value in list(program.captured_values().items())[:4]:
        np.testing.assert_array_equal(built.state[name].numpy(), value)


def test_a_failed_check_raises_and_changes_no_state():
    a, b = eg.tensor([1.0, 2.0]), eg.tensor([3.0, 4.0])

    def swap(i):
        old = a.clone()
        a.assign(b.flip(0))
        b.assign(old.flip(0))
        return eg.compute(lambda k: old[i[k]])

    program = eg.jit(swap).compile(eg.tensor([0]))
    built = Built(program)
    assert program.plan.copies
    with pytest.raises(IndexError, match="out of range"):
        built(eg.tensor([2]))
    assert sorted(x.numpy().tolist() for x in built.state.values()) == [[1, 2], [3, 4]]
    assert built(eg.tensor([1]))[0] == 2
    assert sorted(x.numpy().tolist() for x in built.state.values()) == [[2, 1], [4, 3]]


@pytest.mark.parametrize(("length", "reverse"), [(4, True), slow(5, False)])
def test_a_scan_that_is_launched_a_step_at_a_time(length, reverse, monkeypatch):
    monkeypatch.setattr("eingrad.graph.planning.scan_kernels._MOST_STEPS", 0)

    def step(carry, x):
        total, other = carry
        new = eg.scatter_add(other, lambda k: ((k * k) % 6, total[k] * x[k]))
        return (eg.tanh(new), total), new.sum()

    def f(start, xs):
        (total, other), sums = eg.scan(step, (start, start * 2), xs, reverse=reverse)
        return total, other, sums

    args = eg.randn(6), eg.randn(length, 6)
    program = eg.jit(f).compile(*args)
    jobs = program._build.compiled.launch_list.jobs
    assert any(isinstance(task, ScanLaunches) for _, _, task in jobs)
    assert_same_bits(program, *args)


def test_what_cannot_be_exported_is_refused(tmp_path):
    double = eg.jit(lambda x: x * 2)
    with pytest.raises(eg.ArgumentError, match="ranges"):
        double.compile(eg.ones(3), ranges={"x": {0: (1, 8)}}).ir_module()
    with pytest.raises(eg.ArgumentError, match="Python state"):
        eg.jit(lambda x: eg.print(x * 2)).compile(eg.ones(3)).ir_module()
    with pytest.raises(eg.ArgumentError, match=r"must end in \.so"):
        double.compile(eg.ones(3)).export_library(tmp_path / "double.txt")


@pytest.mark.bulk
def test_a_program_for_a_gpu_is_refused():
    program = eg.jit(lambda x: x * 2).compile(eg.ones(3), target={"kind": "cuda", "arch": "sm_90"})
    with pytest.raises(eg.DeviceError, match="cannot be given to TVM"):
        program.ir_module()


@pytest.mark.bulk
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_cpp_runs_the_library_without_python(tmp_path):
    program = runpy.run_path(EXAMPLE / "export.py")["export"](tmp_path / "model.so")
    environment = os.environ | {"PYTHON": sys.executable}
    subprocess.run(["sh", EXAMPLE / "build.sh"], cwd=tmp_path, env=environment, check=True)
    command = ["./run_model", "./model.so", "model.params", "1", "-2", "0.5", "4"]
    printed = subprocess.check_output(command, cwd=tmp_path).split()
    expected = program(eg.tensor([[1, -2, 0.5, 4]]))[0]
    np.testing.assert_array_equal(np.array(list(map(float, printed)), np.float32), expected)


@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (lambda a, b: eg.tanh(a @ b).relu() + 1, [(16, 24), (24, 32)]),
        slow(lambda x: eg.softmax(x, -1), [(8, 32)]),
        slow(lambda a, b: F.gelu(F.pad(a, (1, 2)) @ b).abs(), [(8, 29), (32, 16)]),
    ],
)
def test_stock_records_become_a_database(f, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "cache_directory", lambda: tmp_path)
    args = [eg.randn(*shape) for shape in shapes]
    program = eg.jit(f).compile(*args)
    (kernel,), machine, expected = program.kernels, program.machine, program(*args).numpy()
    assert program.export_database(tmp_path / "empty") == {}
    winner, other, *_ = backend_for(machine).stock_search(kernel.kernel, 8).propose()
    tried = {other: 2e-3, Variant(trace="[[]]"): 1e-4, Variant((("rows", 1),)): 1e-4}
    trials = [Record.of(kernel.key, machine, *trial) for trial in tried.items()]
    records.append(records.trial_log(kernel.key), trials)
    with records.pinned([Record.of(kernel.key, machine, winner, 1e-3).line()]):
        for _ in range(2):  # the second adds nothing
            workload = program.export_database(tmp_path / "database")[kernel.key]
        assert "eingrad" not in workload.script()
        np.testing.assert_array_equal(Built(program)(*args)[0], expected)

    database, target = JSONDatabase(work_dir=str(tmp_path / "database")), machine.tvm_target()
    assert sorted(float(r.run_secs[0]) for r in database.get_all_tuning_records()) == [1e-3, 2e-3]
    schedule = database.query_schedule(workload, target, "main")
    assert schedule.trace.insts
    result = tvm.runtime.empty(expected.shape)
    tvm.compile(schedule.mod, target)(*(tvm.runtime.tensor(x.numpy()) for x in args), result)
    np.testing.assert_allclose(result.numpy(), expected, atol=1e-5)
