"""Real processes under torchrun, on the loopback interface."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest
import safetensors.numpy
from support import assert_close

from eingrad.cli import main

SMALL = [
    "--layers",
    "1",
    "--heads",
    "2",
    "--width",
    "32",
    "--context",
    "16",
    "--warmup",
    "2",
    "--batch",
    "8",
]
STREAMS = """
import eingrad as eg
world = eg.World()
eg.manual_seed(world.rank)
model = eg.nn.Linear(1, 1)
world.share(model)
open(f"rank{world.rank}", "w").write(f"{model.weight.item()} {eg.rand(1).item()}")
"""


@pytest.fixture(autouse=True)
def text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(300)))


def torchrun(*arguments):
    launcher = "torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    launcher += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    return subprocess.Popen(
        [sys.executable, "-m", *launcher.split(), *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_two_ranks_reach_the_weights_of_one_process(tmp_path):
    train = ["train", "text", *SMALL, "--steps", "10"]
    assert main([*train, "--out", "one"]) == 0
    job = torchrun("-m", "eingrad", *train, "--out", "two")
    output = job.communicate(timeout=300)[0]
    assert job.returncode == 0 and output.count("Saved to") == 1, output
    one, two = (
        safetensors.numpy.load_file(f"{name}/checkpoint.safetensors") for name in ("one", "two")
    )
    assert max(abs(one[name] - two[name]).max() for name in one if name.startswith("model.")) < 1e-5
    rows = [json.loads((tmp_path / name / "metrics.jsonl").read_text()) for name in ("one", "two")]
    for key in ("train_loss", "val_loss"):
        assert_close(rows[1][key], rows[0][key], 1e-5)


def test_ranks_share_weights_but_not_random_numbers(tmp_path):
    (tmp_path / "streams.py").write_text(STREAMS)
    job = torchrun("streams.py")
    assert job.wait(300) == 0, job.stdout.read()
    first, second = ((tmp_path / f"rank{k}").read_text().split() for k in (0, 1))
    assert first[0] == second[0] and first[1] != second[1]


def test_when_a_rank_dies_the_job_ends_and_the_checkpoint_loads(tmp_path):
    job = torchrun(
        "-m",
        "eingrad",
        "train",
        "text",
        *SMALL,
        "--steps",
        "9999999",
        "--eval-every",
        "5",
        "--out",
        "run",
    )
    deadline = time.monotonic() + 300
    while (
        not (tmp_path / "run/checkpoint.safetensors").exists()
        and job.poll() is None
        and time.monotonic() < deadline
    ):
        time.sleep(0.1)
    next(p for p in psutil.Process(job.pid).children() if p.environ().get("RANK") == "1").kill()
    output = job.communicate(timeout=120)[0]
    assert job.returncode and "one may have died" in output
    assert main(["sample", "run", "--length", "3"]) == 0
