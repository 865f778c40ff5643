"""Each test starts from a schedule that is certain to be slow, so that there is something to find."""

import itertools
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from faulty_bench import FAULTS, FaultyBench
from support import assert_close, run_python

import eingrad as eg
from eingrad import nn, optim
from eingrad.cli import main
from eingrad.dsl.ir import algebra
from eingrad.dsl.ir.operations import Op
from eingrad.dsl.ir.values import mapped
from eingrad.graph.passes.products.pairs import in_pairs
from eingrad.schedules import records
from eingrad.schedules.machine import host
from eingrad.schedules.records import Record, Variant
from eingrad.tools import tuning
from eingrad.tools.rehearsal import Rehearsal, Timings
from eingrad.tools.tuning.bench import Bench
from eingrad.tools.tuning.region_search import RegionSearch

SLOW = Variant((("tile_rows", 2), ("tile_vectors", 1), ("unroll", 1)))
A = np.random.default_rng(0).standard_normal((96, 96), "f")
SETUP = (
    "import numpy as np, eingrad as eg; from eingrad.tools import tuning; "
    "tuning._REGIONS_SHARES = 0, 0; a = np.ones((96, 96), 'f'); "
)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EINGRAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("EINGRAD_NUM_THREADS", str(host().threads))


@pytest.fixture
def key(monkeypatch):
    """Of the matrix product, which is now recorded with the slow schedule."""
    monkeypatch.setattr(
        tuning, "_REGIONS_SHARES", (0, 0)
    )  # another plan would be rid of that schedule
    (kernel,) = eg.matmul.compile(A, A).kernels
    records.append(records.own_log(), [Record.of(kernel.key, host(), SLOW, 1.0)])
    return kernel.key


def test_a_winner_is_found_within_the_budget_and_used_from_then_on(key, tmp_path):
    report = eg.tune(eg.matmul, A, A, seconds=10)
    assert report.seconds < 10 + 5 and report.after < report.before
    winner = records.winners(host())[key]
    assert winner == report.kernels[0].variant != SLOW
    assert_close(eg.matmul(A, A), A @ A)
    code = SETUP + "print(eg.matmul.compile(a, a).kernels[0].request.variant)"
    assert run_python("-c", code) == f"{winner}\n"
    assert "GFLOP/s" in str(report)
    report.plot(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size > 1000


@pytest.mark.bulk
def test_a_training_step_is_tuned_on_valid_indices_and_its_state_is_left_alone():
    model = nn.Sequential(nn.Embedding(50, 64), nn.Dropout(0.1), nn.Linear(64, 50))
    opt, ids = optim.SGD(model.parameters(), momentum=0.9), np.arange(512) % 50

    @eg.jit
    def step(ids):
        opt.step(eg.gradients(nn.functional.cross_entropy(model(ids), ids), opt.params))

    step(ids)
    moments = [x for state in opt.state.values() for x in state.values()]
    state = [*model.parameters(), *moments, eg.manual_seed(1).state]
    before = [x.tolist() for x in state]
    report = eg.tune(step, ids, seconds=12)
    assert [x.tolist() for x in state] == before
    assert sum(kernel.trials for kernel in report.kernels) > 0
    assert [(k.name, k.failures, k.error) for k in report.kernels if k.failures or k.error] == []


@pytest.mark.slow
def test_candidates_that_hang_crash_or_are_wrong_are_skipped(monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "Bench", FaultyBench)
    monkeypatch.setenv("ALL_CANDIDATES_FAIL", "1")
    report = eg.tune(eg.matmul, A, A, seconds=20)
    (kernel,) = report.kernels
    tried = {repr(r.variant.decisions): r.seconds for r in records.trials(kernel.key, host())}
    assert [tried[os.readlink(tmp_path / fault)] for fault in FAULTS] == [None] * len(FAULTS)
    assert len(kernel.failures) == kernel.trials and report.seconds < 20 + 5
    assert kernel.key not in records.winners(host()) and not psutil.Process().children()
    assert_close(eg.matmul(A, A), A @ A)


@pytest.mark.parametrize("rounds", [3, 11])
@pytest.mark.parametrize("delays", [(0, 4), (4, 0), (0, 0, 4)])
def test_another_process_on_the_core_does_not_make_a_winner(delays, rounds):
    bench, waits = Bench(), itertools.cycle(delays)
    bench.adopt(records.DEFAULT)
    bench._turn = lambda variant: (2.2 if variant == SLOW else 2) + next(waits)
    assert bench.ratio(SLOW, rounds) >= 1.1


def start_tuner(seconds):
    code = SETUP + f"eg.tune(eg.matmul, a, a, seconds={seconds})"
    # A job that a shell put in the background would inherit an ignored Ctrl-C.
    code = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {code}"
    return subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE)


@pytest.mark.slow
def test_ctrl_c_keeps_what_was_found_and_the_next_run_goes_on(key):
    tuner, deadline = start_tuner(600), time.monotonic() + 120
    while len(records.trials(key, host())) < 8 and time.monotonic() < deadline:
        time.sleep(0.1)
    workers = psutil.Process(tuner.pid).children()
    tuner.send_signal(signal.SIGINT)
    assert b"KeyboardInterrupt" in tuner.communicate(timeout=60)[1]
    assert not any(worker.is_running() for worker in workers)
    assert records.winners(host())[key] != SLOW

    first = records.trials(key, host())
    eg.tune(eg.matmul, A, A, seconds=8)
    later = records.trials(key, host())[len(first) :]
    assert later and {r.variant for r in first} & {r.variant for r in later} <= {records.DEFAULT}


@pytest.mark.slow
def test_two_tuners_at_once_lose_nothing(key):
    tuners = [start_tuner(20), start_tuner(20)]
    assert [(tuner.communicate(timeout=120), tuner.returncode)[1] for tuner in tuners] == [0, 0]
    for log in (records.own_log(), records.trial_log(key)):
        assert len(records.read_log(log)) == len(log.read_text().splitlines()) > 1
    assert records.read_log(records.own_log())[0].variant == SLOW


@pytest.mark.slow
def test_a_schedule_from_tvms_stock_space_can_be_found_and_replayed():
    def f(a, b):
        return eg.compute(
            lambda i, j: eg.sum(lambda k: a[i, k] * b[k, j], where=lambda k: k <= i) + 1
        )

    function = eg.jit(f)
    (kernel,) = eg.tune(function, A, A, seconds=20, space="stock").kernels
    assert not kernel.error
    measured = [r for r in records.trials(kernel.key, host()) if r.seconds and r.variant.trace]
    records.append(records.own_log(), measured[:1])
    assert function.compile(A, A).kernels[0].family == "stock"
    unaligned = np.zeros(A.size + 1, "f")[1:].reshape(A.shape)
    unaligned[...] = A
    assert_close(function(unaligned, A), np.tril(A) @ A + 1)


@pytest.mark.bulk
def test_the_command_line_tunes_exports_and_imports(key, tmp_path, monkeypatch, capsys):
    (tmp_path / "mine.py").write_text(SETUP + "\ndef work(): return eg.matmul, (a, a)")
    log = str(tmp_path / "shared.jsonl")
    assert main(["tune", f"{tmp_path}/mine.py:work", "--seconds", "8", "--export", log]) == 0
    winner = records.winners(host())[key]
    monkeypatch.setenv("EINGRAD_CACHE_DIR", str(tmp_path / "elsewhere"))
    assert key not in records.winners(host())
    assert main(["tune", "--seconds", "0", "--import", log]) == main(["info"]) == 0
    assert records.winners(host())[key] == winner != SLOW
    output = capsys.readouterr().out
    assert all(
        part in output for part in ("per call", "Imported 1 records", host().name, "elsewhere")
    )
    assert main(["tune", "--seconds", "0", "--export", str(tmp_path / "mine.py")]) == 1


@pytest.mark.parametrize("options", [{"seconds": 0}, {"seconds": float("nan")}, {"space": "other"}])
def test_bad_options(options):
    with pytest.raises(eg.ArgumentError):
        eg.tune(eg.matmul, A, A, **options)


UNUSABLE = [Variant(trace="not a trace"), Variant((("tile_rows", 12345), ("unknown", 1)))]


def test_a_record_that_cannot_be_built_is_reported_as_the_default(key):
    default = eg.matmul.compile(A, A).kernels[0].request
    for variant in UNUSABLE:
        records.append(records.own_log(), [Record.of(key, host(), variant, 1.0)])
        program = eg.matmul.compile(A, A)
        (kernel,) = program.kernels
        assert not kernel.tuned and kernel.request.key == replace(default, variant=Variant()).key
        assert_close(program(A, A), A @ A)
    code = SETUP + "print(eg.matmul.compile(a, a).kernels[0].tuned)"
    assert run_python("-c", code) == "False\n"


@pytest.mark.slow
def test_tuning_goes_on_from_the_default_if_the_record_cannot_be_built(key):
    records.append(records.own_log(), [Record.of(key, host(), UNUSABLE[0], 1.0)])
    (kernel,) = eg.tune(eg.matmul, A, A, seconds=15).kernels
    assert kernel.variant != UNUSABLE[0] and kernel.trials and not kernel.error


def kronecker(x, a, c):
    return eg.compute(lambda b, p, q: eg.sum(lambda i, j: a[p, i] * c[q, j] * x[b, i, j]))


FACTORS = A[:, :32, None] * A[:32, :32].T, A[:32, :32].copy(), A[32:64, :32].copy()


@pytest.fixture
def region():
    """The key of the product's order, which is now recorded to be as it was written."""
    Rehearsal(eg.jit(kronecker), FACTORS, {}).plan({}, offers := {})
    (key,) = (key for key, offer in offers.items() if offer.name == "order")
    records.append(records.own_log(), [Record.of(key, host(), Variant((("order", 0),)), 1.0)])
    return key


def by_terms(built):
    """Timings that no other process can disturb."""
    kernels = built.plan.kernels
    seconds = {k: 1e-9 * sum(stage.work for stage in own.stages) for k, own in enumerate(kernels)}
    return Timings(sum(seconds.values()), seconds, Counter(list(seconds)), kernels)


def searched(f):
    rehearsal, variants, wins = Rehearsal(f, FACTORS, {}), records.winners(host()), []
    rehearsal.timings_in_turns = lambda programs, *_: list(map(by_terms, programs))
    built = rehearsal.build(variants)
    search = RegionSearch(
        rehearsal, variants, built, rehearsal.timings(built), lambda change, _: wins.append(change)
    )
    search.run(*[time.monotonic() + 60] * 2)
    return wins


def products_in(f):
    return sum(
        bool(stage.reducer) for kernel in f.compile(*FACTORS).kernels for stage in kernel.stages
    )


@pytest.mark.bulk
def test_a_better_plan_is_found_and_carries_over_to_other_programs(region):
    other = eg.jit(lambda *xs: kronecker(*xs).tanh())
    assert products_in(other) == 1
    assert any(change.startswith("order") for change in searched(eg.jit(kronecker)))
    assert products_in(other) == 2
    assert_close(other(*FACTORS), np.tanh(np.einsum("bij,pi,qj->bpq", *FACTORS)), 1e-3)


def decaying_sums(q, k, v):
    def step(state, token):
        q, k, v = token
        state = 0.9 * state + k[:, None] * v
        return state, q @ state

    return eg.scan(step, eg.zeros(32, 32), (q, k, v))[1]


@pytest.mark.parametrize(("size", "remark"), [(8, "chunks of 8 steps"), (1, "found it slower")])
def test_a_record_changes_the_form_of_a_scan_that_was_traced_before(size, remark):
    f, tokens = eg.jit(decaying_sums), tuple(A[:64, k : k + 32].copy() for k in (0, 32, 64))
    rehearsal = Rehearsal(f, tokens, {})
    rehearsal.plan({}, offers := {})
    (key,) = (key for key, offer in offers.items() if offer.name == "chunk")
    variant, expected = Variant((("chunk", size),)), f(*tokens)
    tried = rehearsal.build({key: variant})
    assert_close(rehearsal.results(tried)[0], expected, 1e-3)
    assert remark not in str(eg.explain(f, *tokens))

    records.append(records.own_log(), [Record.of(key, host(), variant, 1.0)])
    assert remark in str(eg.explain(f, *tokens))
    assert {k.kernel.key for k in f.compile(*tokens).kernels} == {k.key for k in tried.plan.kernels}
    assert_close(f(*tokens), expected, 1e-3)


@pytest.mark.slow
def test_a_plan_whose_results_differ_does_not_win(region, monkeypatch):
    def faulty(stage, *rest):
        right = in_pairs(stage, *rest)
        return mapped(right, algebra.apply(Op.MUL, right.element, 1.01))

    monkeypatch.setattr("eingrad.graph.passes.products.in_pairs", faulty)
    assert not any(change.startswith("order") for change in searched(eg.jit(kronecker)))
    assert None in {record.seconds for record in records.trials(region, host())}


@pytest.mark.slow
def test_a_log_of_the_first_release_applies_or_seeds_the_search():
    log = Path(__file__).parents[1] / "formats" / "tuning-1.jsonl"
    assert eg.import_tuning(log) == 1
    (kernel,) = eg.tune(eg.matmul, A, A, seconds=0.1).kernels
    assert kernel.had_record
    (kernel,) = (report := eg.tune(eg.matmul, A[:80], A, seconds=10)).kernels
    assert records.read_log(log)[0].variant in {
        r.variant for r in records.trials(kernel.key, host())
    }
    assert kernel.seeds and f"{kernel.seeds} seeds" in str(report)
