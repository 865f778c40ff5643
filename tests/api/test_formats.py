"""Files of each format version, as they were first written. Every later release must open them whole.

Never write these again: add files for the new version beside them.
"""

import platform
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import eingrad as eg
from eingrad import nn, optim
from eingrad.cli import main
from eingrad.nn import checkpoint
from eingrad.nn.resuming import Progress
from eingrad.schedules import records
from eingrad.schedules.machine import host
from eingrad.tracing import saving

FORMATS = Path(__file__).parents[1] / "formats"


def test_each_current_version_has_a_file():
    for kind, module in {
        "checkpoint": checkpoint,
        "run": checkpoint,
        "program": saving,
        "tuning": records,
    }.items():
        assert list(FORMATS.glob(f"{kind}-{module.FORMAT_VERSION}*"))


def test_checkpoint_1():
    """Of weights [[1, 2]] and bias [3], after one step of SGD with lr 0.5 on gradients of one."""
    model = nn.Linear(2, 1)
    opt = optim.SGD(model.parameters(), 0.1, momentum=0.1)
    assert eg.load_checkpoint(FORMATS / "checkpoint-1.safetensors", model, opt) == {"epoch": 3}
    assert eg.rand(3).tolist() == eg.rand(3, generator=eg.Generator(7)).tolist()
    opt.step(
        [eg.zeros(1, 2), eg.zeros(1)]
    )  # moves by the saved rate times the saved momentum of 0.5
    assert (model.weight.tolist(), model.bias.tolist()) == ([[0.25, 1.25]], [2.25])


def test_run_1(tmp_path, capsys):
    run = shutil.copytree(FORMATS / "run-1", tmp_path / "run")
    (tmp_path / "text").write_text("abc" * 100)
    assert main(["sample", str(run), "--prompt", "ab", "--length", "4", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == "abcabc\n"
    assert main(["train", str(tmp_path / "text"), "--resume", str(run), "--steps", "31"]) == 0
    saved, first = run / "checkpoint.safetensors", FORMATS / "run-1/checkpoint.safetensors"
    assert [row["step"] for row in Progress.read(saved).metrics] == [30, 31]
    assert checkpoint.read_extra(saved).keys() ^ checkpoint.read_extra(first).keys() <= {"encoding"}


@pytest.mark.slow
def test_run_1_with_adapters(tmp_path, capsys):
    """Of a Llama in bfloat16, with adapters of rank 2."""
    run = shutil.copytree(FORMATS / "run-1-lora", tmp_path / "run")
    (tmp_path / "text").write_text("Où est le café? It is here.\n" * 60)
    assert (
        main(["sample", str(run), "--prompt", "It is", "--temperature", "0", "--length", "5"]) == 0
    )
    assert capsys.readouterr().out.startswith("It is here.\nOù")
    assert main(["train", str(tmp_path / "text"), "--resume", str(run), "--steps", "31"]) == 0
    before, after = Progress.read(run / "checkpoint.safetensors").metrics
    assert after["step"] == 31 and after["val_loss"] == pytest.approx(before["val_loss"], abs=0.01)


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="it is machine code"
)
@pytest.mark.parametrize("version", [1, 2])
def test_program(version):
    """`total += scale * cumulative sums of table[ids]`, by a scan, with a table of [1, 10, 100]."""
    step = eg.load(FORMATS / f"program-{version}.safetensors")
    assert step(np.array([2, 0, 1]), 1.0).tolist() == [100, 101, 111]
    assert step(np.array([0, 0, 0]), 2.0).tolist() == [102, 105, 117]
    with pytest.raises(IndexError):
        step(np.array([0, 0, 3]), 1.0)


def test_tuning_1(tmp_path, monkeypatch):
    monkeypatch.setenv("EINGRAD_CACHE_DIR", str(tmp_path))
    assert eg.import_tuning(FORMATS / "tuning-1.jsonl") == 1
    machine, a = (
        replace(host(), triple="x86_64-pc-linux-gnu", cpu="znver5", threads=2),
        np.ones((96, 96), "f"),
    )
    (kernel,) = eg.matmul.compile(a, a, target=machine).kernels
    assert kernel.request.variant.decisions == (("tile_rows", 4), ("unroll", 2))


def test_tuning_1_with_a_region_and_a_form(tmp_path, monkeypatch):
    monkeypatch.setenv("EINGRAD_CACHE_DIR", str(tmp_path))
    machine = replace(host(), triple="x86_64-pc-linux-gnu", cpu="znver5", threads=2)
    f, factors = eg.jit(lambda x, a, b: x @ (a @ b)), [(64, 256), (256, 4), (4, 256)]

    def shapes():
        kernels = f.compile(*(np.ones(shape, "f") for shape in factors), target=machine).kernels
        return {stage.shape for kernel in kernels for stage in kernel.stages}

    assert (256, 256) not in shapes()
    assert eg.import_tuning(FORMATS / "tuning-1-regions.jsonl") == 2
    assert (256, 256) in shapes()
    (kernel,) = eg.matmul.compile(np.ones((80, 64), "f"), np.ones((64, 48), "f")).kernels
    assert kernel.schedule.form == records.read_log(records.own_log())[1].form
