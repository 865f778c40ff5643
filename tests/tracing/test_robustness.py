"""Forks, threads, containers, limits and long runs."""

import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import numpy as np
import pytest
from support import assert_close, run_python

import eingrad as eg
from eingrad import nn
from eingrad.base import resources

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
PRODUCT = "import os, sys, eingrad as eg\nproduct = lambda n: (eg.ones(n, n) @ eg.ones(n, n))[0, 0].item()\n"
RESIDENT = (
    "import gc, psutil\nresident = lambda: gc.collect() * 0 + psutil.Process().memory_info().rss\n"
)


def test_a_forked_child_runs_parallel_kernels_and_exits():
    code = PRODUCT + (
        "import signal, time, torch\n"
        "product(300)\n"
        "time.sleep(0.5)\n"  # so that the pool's threads are asleep
        "if not os.fork():\n"
        "    signal.alarm(60)\n"
        "    sys.exit(int(product(300) + product(301)) % 256)\n"
        "status = os.waitstatus_to_exitcode(os.wait()[1])\n"
        "from torch.utils.data import DataLoader\n"
        "loader = DataLoader([300, 302], None, num_workers=2, collate_fn=product, timeout=60)\n"
        "print(status, list(loader), product(300))"
    )
    environment = os.environ | {"EINGRAD_NUM_THREADS": "2"}
    assert run_python("-c", code, env=environment) == f"{601 % 256} [300.0, 302.0] 300.0\n"


@pytest.mark.bulk
@on_linux
def test_kernels_stay_on_the_cpus_that_are_allowed():
    last = max(os.sched_getaffinity(0))
    code = f"import os; os.sched_setaffinity(0, [{last}])\n{PRODUCT}" + (
        "product(300)\n"
        "cpus = {cpu for t in os.listdir('/proc/self/task') for cpu in os.sched_getaffinity(int(t))}\n"
        "print(eg.schedules.machine.host().threads, cpus)"
    )
    environment = {
        name: value for name, value in os.environ.items() if name != "EINGRAD_NUM_THREADS"
    }
    assert run_python("-c", code, env=environment) == f"1 {{{last}}}\n"
    assert (
        run_python("-c", code, env=environment | {"EINGRAD_NUM_THREADS": "3"}) == f"3 {{{last}}}\n"
    )


CONTAINERS = {
    "version 2": (
        "0::/",
        {"cpu.max": "250000 100000", "memory.max": "8589934592", "memory.current": "0"},
    ),
    "limited further up": (
        "0::/pod/app",
        {
            "pod/app/cpu.max": "max 100000",
            "pod/cpu.max": "300000 100000",
            "pod/app/memory.max": "max",
            "pod/memory.max": "9589934592",
            "pod/memory.current": "1000000000",
        },
    ),
    "version 1": (
        "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc",
        {
            "cpu,cpuacct/cpu.cfs_quota_us": "300000",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "8589934592",
            "memory/memory.usage_in_bytes": "0",
        },
    ),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_s_quotas_count(name, tmp_path, monkeypatch):
    membership, files = CONTAINERS[name]
    for path, content in (files | {"self": membership}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(content + "\n")
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert resources.usable_cpus() == 3
    with pytest.raises(eg.OutOfMemoryError, match=r"needs 8\.0 GiB"):
        eg.zeros(2 << 30)


def test_threads_can_call_at_once_and_results_stay_valid(normal):
    @eg.jit
    def f(x, scale):
        return ((x @ x.T).softmax(-1) * scale) @ x

    def expected(x, scale):
        weights = np.exp(x @ x.T)
        return weights / weights.sum(1, keepdims=True) * scale @ x

    calls = [(normal(200 + k % 3, 200) / 20, float(k)) for k in range(1, 121)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: f(*call), calls))
    for result, call in zip(results, calls, strict=True):
        assert_close(result, expected(*call))


def test_many_small_tensors_are_refused_too(monkeypatch):
    held = []
    monkeypatch.setattr(resources, "free_memory", lambda: (400 - 4 * len(held)) << 20)
    with pytest.raises(eg.OutOfMemoryError):
        held.extend(eg.zeros(1 << 20) for _ in range(101))
    assert len(held) > 50


def test_a_program_that_cannot_fit_is_refused_with_its_size():
    def needs_the_arena(x):
        table = eg.compute(lambda i, j: eg.sin(x[i] * x[j]))
        return (table @ table.T).amax()

    for f in (needs_the_arena, lambda x: eg.outer(x, x)):
        with pytest.raises(
            eg.OutOfMemoryError,
            match=r"this program needs \d,\d{3}\.\d GiB of memory, and .* is free",
        ):
            eg.jit(f)(eg.ones(1 << 20))
    with pytest.raises(MemoryError, match="this tensor needs"):
        nn.Linear(1 << 20, 1 << 20)


def test_the_stated_limits_are_refused_by_name(monkeypatch):
    def sums(depth):
        return eg.sum(lambda i: i + sums(depth - 1), 2) if depth else 0

    def scans(depth):
        return (
            eg.scan(lambda x, _: (x + scans(depth - 1), None), eg.zeros(()), length=1)[0]
            if depth
            else 1
        )

    endless = []
    endless.append(endless)
    monkeypatch.setattr("eingrad.tracing.trace.MAX_TENSORS", 1000)
    for f, cause in (
        (lambda: eg.compute(lambda *i: 0, [1] * 33), "at most 32 axes"),
        (lambda: sums(10**6), "reductions may be nested at most 32"),
        (lambda: scans(10**6), "scans may be nested at most 32"),
        (lambda: eg.compute(lambda *i: 0, [1 << 20] * 3), r"at most 2\*\*48 elements"),
        (lambda: eg.arange(2**46)[eg.tensor([2**40 + 3])], r"at most 2\*\*36 long"),
        (lambda: eg.sum(lambda i: i, 2**40, where=lambda i: i > 2**40 - 3), r"at most 2\*\*36"),
        (lambda: endless, "nested at most 64"),
        (lambda: reduce(lambda x, _: x + 1, range(10**9), eg.ones(1)), "at most 1,000 tensors"),
    ):
        with pytest.raises(eg.Error, match=cause):
            eg.jit(f)()


def test_the_far_end_of_the_longest_axis_can_be_reached():
    last = 2**36 - 1

    @eg.jit
    def f(ids):
        line = eg.compute(lambda i: i % last + i // last * 7, [last + 1])
        return line[ids], line[-2:], eg.compute(lambda i, j: i * j, [last, 4096])[ids[0], -1]

    found = f(eg.tensor([last - 1, last]))
    assert [x.tolist() for x in found] == [[last - 1, 7], [last - 1, 7], (last - 1) * 4095]


def chain(length):
    def f(x):
        y = x
        for k in range(length):
            y = y.sin() if k % 2 else y + 0.5
        return y, *eg.gradients(y.sum(), [x])

    return f


def check_chain(length):
    y, slope = np.linspace(0, 1, 5), np.ones(5)
    found = eg.jit(chain(length))(y)
    for k in range(length):
        y, slope = (np.sin(y), slope * np.cos(y)) if k % 2 else (y + 0.5, slope)
    assert_close(found[0], y)
    np.testing.assert_allclose(found[1], slope, rtol=1e-9, atol=1e-300)


@pytest.mark.slow
def test_the_work_for_a_chain_grows_linearly():
    """It counts calls, of Python's functions and of built-in ones, so no clock is involved."""

    def calls(length):
        count = 0

        def note(*_):
            nonlocal count
            count += 1

        sys.setprofile(note)
        try:
            check_chain(length)
        finally:
            sys.setprofile(None)
        return count

    assert calls(2000) < 4.4 * calls(500)


@pytest.mark.slow
def test_a_chain_of_ten_thousand_operators():
    check_chain(10_000)


@pytest.mark.bulk
@on_linux
def test_memory_stays_flat_over_twenty_thousand_steps():
    code = RESIDENT + (
        "import numpy as np, eingrad as eg\n"
        "model = eg.nn.Sequential(eg.nn.Linear(64, 64), eg.nn.Dropout())\n"
        "opt = eg.optim.AdamW(model.parameters())\n"
        "@eg.jit\n"
        "def step(x):\n"
        "    y = model(x)\n"
        "    opt.step(eg.gradients(y.square().mean(), opt.params))\n"
        "    return y\n"
        "for k in range(21000):\n"
        "    start = resident() if k == 1000 else k > 1000 and start\n"
        "    opt.lr = 1e-3 / (k + 1)\n"
        "    step(np.ones((8, 64), 'f')).numpy()\n"
        "print(resident() - start)"
    )
    assert int(run_python("-c", code)) < 1 << 20


@on_linux
@pytest.mark.slow
def test_memory_stays_flat_over_a_thousand_shapes():
    code = RESIDENT + (
        "import numpy as np, eingrad as eg\n"
        "f = eg.jit(lambda x: (x * x).sum(0))\n"
        "for k in range(1400):\n"
        "    start = resident() if k == 400 else k > 400 and start\n"
        "    assert f(np.ones((k + 1, 3), 'f')).tolist() == [k + 1] * 3\n"
        "print(resident() - start)"
    )
    assert int(run_python("-c", code)) < 8 << 20


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda k: (eg.ones(k + 1), 1, 1.0), "shape or type of its argument x keeps"),
        (lambda k: (eg.ones(1), k, 1.0), "its argument step keeps changing; pass a number"),
        (lambda k: (eg.ones(1), 1, k / 2), "value of a float argument"),
    ],
)
def test_a_function_that_keeps_recompiling_warns_once(arguments, cause, interpreted):
    @eg.jit
    def shifted(x, step, rate):
        return x + step + float(rate)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for k in range(50):
            shifted(*arguments(k))
            eg.ones(k) + 1
    (warning,) = caught
    assert warning.category is eg.RecompileWarning and warning.filename == __file__
    assert "shifted has been compiled" in str(warning.message) and cause in str(warning.message)


def test_detect_nan_names_the_first_operator_and_changes_nothing():
    @eg.op
    def centred_log(x):
        return eg.compute(lambda i: eg.log(x[i] - 2))

    total = eg.zeros(())

    @eg.jit
    def accumulate(x):
        harmless = eg.where(x > 0, x, (-x).sqrt())
        total.add_(centred_log(harmless).tanh().sum())

    with eg.detect_nan():
        accumulate(eg.tensor([3.0, 4.0]))
        good = total.item()
        with pytest.raises(
            FloatingPointError, match=r"(?s)centred_log made the first NaN.*eg\.log\(x\[i\] - 2\)"
        ):
            accumulate(eg.tensor([3.0, 1.0]))
        with pytest.raises(eg.NotFiniteError, match="the input x "):
            accumulate(eg.tensor([3.0, np.nan]))
    assert total.item() == good > 0
