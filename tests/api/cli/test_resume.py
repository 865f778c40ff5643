"""Nothing is lost: runs are stopped, killed and starved of disk, and go on bit for bit."""

import json
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import safetensors.numpy

import eingrad as eg
from eingrad.base.files import write_atomically
from eingrad.cli import main, runs
from eingrad.cli.runs import Run
from eingrad.nn.resuming import Progress
from eingrad.nn.text import Corpus
from eingrad.nn.training import Trainer
from eingrad.schedules import records
from eingrad.schedules.machine import host
from eingrad.schedules.records import Record, Variant

SMALL = "--layers 1 --heads 2 --width 32 --context 16 --dropout 0.1"
TRAIN = f"train text {SMALL} --steps 30 --eval-every 4".split()
CHECKPOINT = Path("run/checkpoint.safetensors")
# Its gradient is NaN from the step at which the counter reaches 25, while its loss stays finite.
MODEL = """
import eingrad as eg

@eg.op
def root(x):
    return eg.sqrt(x)

class Model(eg.nn.Module):
    def __init__(self, vocab):
        self.table = eg.nn.Embedding(vocab, vocab)
        self.register_buffer("left", eg.tensor(25))

    def forward(self, tokens):
        if self.training:
            self.left -= 1
        logits = self.table(tokens)
        return logits + root((logits * self.left.clamp(min=0)).square()) / 1000
"""


def outcome(folder):
    tensors = safetensors.numpy.load_file(f"{folder}/checkpoint.safetensors")
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return {name: x.tobytes() for name, x in tensors.items()}, [
        (r["step"], r["train_loss"], r["val_loss"]) for r in rows
    ]


def start(*arguments):
    command = [sys.executable, "-m", "eingrad", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def stop_after_a_checkpoint(process, number):
    def stamp():
        return CHECKPOINT.exists() and CHECKPOINT.stat().st_mtime_ns

    before = stamp()
    while stamp() == before or not Progress.read(CHECKPOINT).step:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)
    process.send_signal(number)
    return process.communicate(timeout=120)[0]


def at_steps(monkeypatch, events):
    """Call each event in the middle of the step of that number, counted from 1."""
    training_batch = Corpus.training_batch

    def batch(corpus, size, seed, step):
        events.pop(step + 1, lambda: None)()
        return training_batch(corpus, size, seed, step)

    monkeypatch.setattr(Corpus, "training_batch", batch)


def test_a_run_goes_on_bit_for_bit_however_it_was_stopped(undrawn, monkeypatch, capsys):
    assert main([*TRAIN, "--out", "straight"]) == 0
    signals = {6: signal.SIGINT, 12: signal.SIGTERM, 19: signal.SIGKILL}
    events = {step: partial(signal.raise_signal, number) for step, number in signals.items()}
    at_steps(monkeypatch, events)

    assert main([*TRAIN, "--out", "run"]) == 130
    assert "Saved step 6." in capsys.readouterr().out and Progress.read(CHECKPOINT).step == 6
    assert main(["train", "--resume", "run"]) == 143
    assert "Saved step 12." in capsys.readouterr().out and Progress.read(CHECKPOINT).step == 12

    again = [*TRAIN, "--out", "run", "--resume"]
    (child := multiprocessing.get_context("fork").Process(target=main, args=[again])).start()
    child.join(120)
    assert (child.exitcode, Progress.read(CHECKPOINT).step) == (-signal.SIGKILL, 16)
    events.clear()
    Path("run/.checkpoint.safetensors.123.partial").write_text("as a kill in a save leaves it")

    good, limits = CHECKPOINT.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    events[18] = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (len(good) // 2, limits[1]))
    try:
        assert main(["train", "--resume", "run"]) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (line,) = capsys.readouterr().err.splitlines()
    assert "cannot write the checkpoint" in line and CHECKPOINT.read_bytes() == good

    assert main(["train", "text", "--resume", "run"]) == 0
    assert outcome("run") == outcome("straight") and not list(Path("run").glob(".*.partial"))


@pytest.mark.bulk
def test_a_process_can_be_stopped_from_outside_at_any_moment():
    train = [*TRAIN, "--steps", "1500", "--eval-every", "200"]
    assert main([*train, "--out", "straight"]) == 0

    process = start(*train, "--out", "run")
    output = stop_after_a_checkpoint(process, signal.SIGINT)
    assert process.returncode == 130 and f"Saved step {Progress.read(CHECKPOINT).step}." in output

    process = start("train", "--resume", "run")
    output = stop_after_a_checkpoint(process, signal.SIGTERM)
    assert process.returncode == 143 and f"Saved step {Progress.read(CHECKPOINT).step}." in output

    stop_after_a_checkpoint(start(*train, "--out", "run", "--resume"), signal.SIGKILL)
    assert Progress.read(CHECKPOINT).step < 1500
    assert main(["train", "text", "--resume", "run"]) == 0
    assert outcome("run") == outcome("straight") and not list(Path("run").glob(".*.partial"))


def test_a_run_keeps_its_own_tuning_records(undrawn, tiny, monkeypatch, tmp_path):
    from eingrad.codegen import cache

    monkeypatch.setenv("EINGRAD_CACHE_DIR", str(tmp_path / "cache"))
    used, binaries = [], cache.binaries
    monkeypatch.setattr(
        "eingrad.runtime.building.binaries",
        lambda requests: used.extend(requests) or binaries(requests),
    )
    assert main(["train", "text", *tiny, "--steps", "1", "--out", "first"]) == 0
    keys = {
        request.kernel.key
        for request in used
        if request.kernel.flops and request.kernel.origin.backward
    }

    def record(rows):
        records.append(
            records.own_log(),
            [Record.of(key, host(), Variant((("tile_rows", rows),)), 1.0) for key in keys],
        )

    record(2)
    assert main(["train", "text", *tiny, "--steps", "1", "--out", "run"]) == 0
    record(3)
    used.clear()
    assert main(["train", "--resume", "run", "--steps", "2", *tiny]) == 0
    first_uses = {request.kernel.key: request.variant for request in reversed(used)}
    assert {first_uses[key].decisions for key in keys if key in first_uses} == {(("tile_rows", 2),)}


def test_what_would_not_be_the_same_run_is_refused(undrawn, capsys):
    assert main([*TRAIN, "--steps", "3", "--out", "run"]) == 0
    good = CHECKPOINT.read_bytes()
    Path("other").write_text(Path("text").read_text()[::-1])
    for arguments, cause in {
        "--resume": "needs the run's folder",
        "--resume --out absent": "no checkpoint",
        "--resume run --lr 0.5": "begun with --lr 0.001",
        "--resume run --steps 2": "3 steps already",
        "other --resume run": "other is not the text",
    }.items():
        assert main(["train", *arguments.split()]) == 1
        assert cause in capsys.readouterr().err
    assert CHECKPOINT.read_bytes() == good


def test_two_runs_cannot_share_a_folder(undrawn, monkeypatch, capsys):
    statuses = []
    at_steps(monkeypatch, {2: lambda: statuses.append(main(["train", "--resume", "run"]))})
    assert main([*TRAIN, "--steps", "2", "--out", "run"]) == 0
    assert statuses == [1] and "another eingrad train is writing to run" in capsys.readouterr().err


def test_a_gradient_that_is_not_finite_stops_the_run_and_can_be_traced(capsys):
    Path("model.py").write_text(MODEL)
    train = ["train", "text", "--model", "model.py:Model", "--out", "run", "--eval-every", "5"]
    assert main(train) == 1
    assert "a gradient is not finite at step 25" in capsys.readouterr().err
    assert Progress.read(CHECKPOINT).step == 20
    assert main([*train, "--resume", "--detect-nan"]) == 1
    message = capsys.readouterr().err
    assert "at step 25, the gradient of square made the first NaN" in message
    assert "from an infinity that the gradient of root made" in message and "model.py" in message


def test_a_loss_that_is_not_finite_replaces_no_checkpoint(capsys):
    assert (
        main([*TRAIN, "--out", "run", "--eval-every", "1", "--lr", "1e12", "--warmup", "1000000"])
        == 1
    )
    step = Progress.read(CHECKPOINT).step
    assert f"step {step + 1}" in capsys.readouterr().err
    assert main(["sample", "run", "--length", "1"]) == 0


def test_a_run_goes_on_with_its_text_as_it_was_first_read(undrawn, tiny, capsys):
    """Windows-1251 used to be read as Windows-1252."""
    Path("text").write_bytes(("Модель учится писать простые предложения.\n" * 20).encode("cp1251"))
    first = "train text --steps 1 --out run --encoding windows-1252"
    assert main([*first.split(), *tiny]) == 0
    run = Run.read(CHECKPOINT)
    model = run.empty_model(tiny[-1])
    optimizer = Trainer(model, run.recipe).optimizer
    extra = eg.load_checkpoint(CHECKPOINT, model, optimizer)
    del extra["encoding"]
    eg.save_checkpoint(CHECKPOINT, model, optimizer, extra)
    assert main(["train", "--resume", "run", "--steps", "2", *tiny]) == 0
    assert "read as windows-1252 as before" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["metrics.jsonl", "model.safetensors"])
def test_what_a_kill_leaves_is_removed(name):
    def write_until_killed():
        os.fsync = lambda _: signal.raise_signal(signal.SIGKILL)
        write_atomically(Path("run", name), b"new")

    Path("run").mkdir()
    (child := multiprocessing.get_context("fork").Process(target=write_until_killed)).start()
    child.join(120)
    (left,) = Path("run").iterdir()
    shutil.copy(left, left.name)
    (in_hand := Path(f".{name}.{os.getpid()}-0.partial")).touch()
    write_atomically(Path(name), b"newer")
    assert list(Path().glob(".*.partial")) == [in_hand]
    runs.require_unused(Path("run"), overwrite=False)
    with runs.claimed(Path("run"), None):
        assert not left.exists()


@pytest.mark.parametrize("command", [["-m", "eingrad"], ["eingrad"]])
@pytest.mark.parametrize("module", ["numpy", "typer"])
def test_ctrl_c_during_the_imports_gives_one_line(command, module):
    Path("eingrad").write_text("import sys\nfrom eingrad.cli import main\nsys.exit(main())")
    Path("site").mkdir()
    Path(f"site/{module}.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    done = subprocess.run(
        [sys.executable, *command, "info"],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": "site"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert (done.returncode, done.stderr) == (130, "eingrad: interrupted\n")


def test_ctrl_c_before_the_first_step_gives_one_line(capsys):
    Path("model.py").write_text("raise KeyboardInterrupt")
    assert main(["train", "text", "--model", "model.py:Model"]) == 130
    assert capsys.readouterr().err == "eingrad: interrupted\n"
