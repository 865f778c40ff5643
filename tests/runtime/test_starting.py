"""What makes a program start sooner: plans on disk, and first calls that are interpreted."""

from collections import Counter, OrderedDict

import numpy as np
import pytest
from support import assert_close, check_against_interpreter

import eingrad as eg
from eingrad.codegen.sealed import kernel_directory
from eingrad.runtime import building
from eingrad.tracing.running import first_calls


@pytest.fixture
def plans(monkeypatch):
    """`plans(f, x)` calls as a new process would, and gives the result and how many plans were made."""
    made, plan_for = [], building.plan_for
    monkeypatch.setattr("eingrad.runtime.plan_cache.is_verifying", lambda: False)
    monkeypatch.setattr(building, "plan_for", lambda *args: (made.append(1), plan_for(*args))[1])

    def call(f, x):
        made.clear()
        monkeypatch.setattr(building, "_executables", OrderedDict())
        return f(x), len(made)

    return call


def test_a_plan_serves_only_an_equal_graph(plans, normal, monkeypatch, tmp_path):
    def summed(scale):
        return eg.jit(lambda x: eg.scan(lambda s, row: (s + row * scale, None), x[0] * 0, x)[0])

    monkeypatch.setenv("EINGRAD_CACHE_DIR", str(tmp_path))
    x = normal(5, 3)
    for scale, count in [(2, 1), (2, 0), (3, 1), (2, 0)]:
        result, made = plans(summed(scale), x)
        assert made == count
        assert_close(result, x.sum(0) * scale)
    for path in kernel_directory().glob("*.plan"):
        path.write_bytes(path.read_bytes().replace(b"64", b"32"))
    assert plans(summed(2), x)[1] == 1
    monkeypatch.setattr("eingrad.runtime.plan_cache._PLANNER", "another version")
    assert plans(summed(2), x)[1] == 1


@pytest.mark.parametrize("spelling", ["operator", "notation"])
def test_a_small_operation_is_compiled_at_its_fifth_call(spelling, normal, monkeypatch):
    def halved(x):
        return eg.compute(lambda i: x[i] * 0.4375)

    monkeypatch.setattr(first_calls, "INTERPRETED_CALLS", 4)
    monkeypatch.setattr(first_calls, "_calls", Counter())
    builds, build = [], building.executable_for
    monkeypatch.setattr(
        "eingrad.tracing.running.runner.executable_for", lambda *a: (builds.append(1), build(*a))[1]
    )
    f, x = eg.op(halved) if spelling == "operator" else halved, eg.tensor(normal(9))
    for number in range(1, 6):
        assert_close(f(x), x.numpy() * np.float32(0.4375))
        assert len(builds) == (number == 5)
    f(eg.tensor(normal(1 << 21)))
    assert len(builds) == 2


@pytest.mark.parametrize("width", [16, 5])
def test_the_steps_of_an_unrolled_loop_share_their_code(width, normal):
    @eg.jit
    def f(x, y, w):
        h = x[0]
        for k in range(65):
            h = (h @ w / 4 + x[k] * y[:, k]).tanh()
        return h

    arrays = normal(65, 64, width), normal(64, 65, width), normal(width, width)
    assert len({kernel.binary for kernel in f.compile(*arrays).kernels}) <= (
        3 if width == 16 else 18
    )
    check_against_interpreter(f, *arrays)
