"""Real processes under torchrun, on the loopback interface."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.numpy
from support import assert_close

from eingrad.cli import main

SHORT = ["train", "text", "--steps", "10", "--warmup", "2"]
# Starting the processes takes most of the time, so one job trains, and then loses a rank.
TWO_RUNS = """
import os, signal, sys
from eingrad.cli import main, runs
from eingrad.nn.text import Corpus

runs.plot_losses = lambda *_: None
assert main([*sys.argv[1:], "--out", "two"]) == 0

def batch(corpus, size, seed, step, usual=Corpus.training_batch):
    if step == 7 and os.environ["RANK"] == "1":
        signal.raise_signal(signal.SIGKILL)
    return usual(corpus, size, seed, step)

Corpus.training_batch = batch
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # or torchrun may end rank 0 before it can say why
sys.exit(main([*sys.argv[1:], "--eval-every", "5", "--out", "run"]))
"""


def torchrun(*arguments):
    launcher = "torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    launcher += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    return subprocess.run(
        [sys.executable, "-m", *launcher.split(), *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )


def check_against_one_process(train, output):
    assert output.count("Saved to") == 1, output
    assert main([*train, "--out", "one"]) == 0
    one, two = (
        safetensors.numpy.load_file(f"{name}/checkpoint.safetensors") for name in ("one", "two")
    )
    assert max(abs(one[name] - two[name]).max() for name in one if name.startswith("model.")) < 1e-5
    rows = [json.loads(Path(name, "metrics.jsonl").read_text()) for name in ("one", "two")]
    for key in ("train_loss", "val_loss"):
        assert_close(rows[1][key], rows[0][key], 1e-5)


@pytest.mark.bulk
def test_two_ranks_train_as_one_process_does_and_end_when_one_dies(undrawn, tiny):
    Path("two_runs.py").write_text(TWO_RUNS)
    job = torchrun("two_runs.py", *SHORT, *tiny)
    check_against_one_process([*SHORT, *tiny], job.stdout)
    assert job.returncode and "one may have died" in job.stdout
    assert main(["sample", "run", "--length", "3", "--model", tiny[-1]]) == 0


@pytest.mark.slow
def test_two_ranks_reach_the_gpt_of_one_process():
    train = [*SHORT, "--layers", "1", "--heads", "2", "--width", "32", "--context", "16"]
    job = torchrun("-m", "eingrad", *train, "--out", "two")
    assert job.returncode == 0, job.stdout
    check_against_one_process(train, job.stdout)
