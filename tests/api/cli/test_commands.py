import json
import sys
from pathlib import Path

import numpy as np
import pytest
from support import run_python

import eingrad as eg
from eingrad.cli import main, session
from eingrad.cli.check_cases import Case
from eingrad.cli.runs import Run
from eingrad.dsl.ir import primitives
from eingrad.dsl.ir.operations import Op
from eingrad.schedules.cpu import FAMILIES

SMALL = ["--layers", "1", "--heads", "2", "--width", "32", "--context", "16", "--dropout", "0.1"]
PHRASE = "the quick [b]brown[/b] fox. "


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(PHRASE * 100)
    return "text.txt"


def test_train_then_sample(text, tmp_path, capsys):
    flags = "--steps 125 --eval-every 50 --warmup 5 --lr 0.01 --out run"
    assert main(["train", text, *SMALL, *flags.split()]) == 0
    assert "tokens/s" in capsys.readouterr().out
    assert (tmp_path / "run/loss.png").read_bytes().startswith(b"\x89PNG")
    rows = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [50, 100, 125]
    assert rows[-1]["val_loss"] < 0.2 and rows[-1]["train_loss"] < rows[0]["train_loss"]

    assert main(["sample", "run", "--prompt", "the q", "--temperature", "0", "--length", "51"]) == 0
    assert capsys.readouterr().out == PHRASE * 2 + "\n"
    assert main(["sample", "run", "--prompt", "the q", "--temperature", "0", "--stop", "["]) == 0
    assert capsys.readouterr().out == "the quick \n"
    assert main(["sample", "run", "--prompt", "Z"]) == 1
    assert "never seen 'Z'" in capsys.readouterr().err


def test_a_run_is_never_overwritten_silently(undrawn, tiny, text, tmp_path, capsys):
    train = ["train", text, *tiny, "--steps", "1"]
    assert main(train) == main(train) == 0
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["text-1", "text-2"]
    checkpoint = tmp_path / "runs/text-1/checkpoint.safetensors"
    before = checkpoint.read_bytes()
    assert main([*train, "--out", "runs/text-1", "--seed", "1"]) == 1
    assert "--overwrite" in capsys.readouterr().err and checkpoint.read_bytes() == before
    assert main([*train, "--out", "runs/text-1", "--seed", "1", "--overwrite"]) == 0
    assert checkpoint.read_bytes() != before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train absent.txt", "cannot read absent.txt"),
        ("train .", "cannot read ."),
        ("train empty.txt", "empty.txt is empty"),
        ("train short.txt", "short.txt is too short"),
        ("train binary.txt", "not text"),
        ("train text.txt --stepz 3", "--stepz"),
        ("train text.txt --steps 0", "--steps"),
        ("train text.txt --steps many", "--steps"),
        ("train text.txt --lr inf", "--lr"),
        ("train text.txt --beta1 1", "betas"),
        ("train text.txt --heads 5", "heads"),
        ("train text.txt --out text.txt", "is a file"),
        ("train text.txt --model nothing", "FILE.py:NAME"),
        ("train text.txt --batch 2000000000", "of memory"),
        ("train --resume absent", "no checkpoint at absent"),
        ("train --resume . --out other", "its own folder"),
        ("sample absent", "no checkpoint"),
        ("sample text.txt", "not an eingrad checkpoint"),
        ("frobnicate", "frobnicate"),
    ],
)
def test_a_mistake_gets_one_line(arguments, cause, text, tmp_path, capsys):
    for name, content in {"empty": "", "short": "abc" * 100, "binary": "a\0b" * 999}.items():
        (tmp_path / f"{name}.txt").write_text(content)
    assert main(arguments.split()) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (tmp_path / "runs").exists()


def test_users_text_is_neither_markup_nor_a_terminal_command(
    undrawn, tiny, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(session, "LENGTH", 40)
    (tmp_path / "[red]:cat:.txt").write_text("ab\x1b[2J" * 200)
    assert main(["train", "[red]:cat:.txt", *tiny, "--steps", "1"]) == 0
    output = capsys.readouterr().out
    assert "on [red]:cat:.txt" in output and "\\x1b" in output and "\x1b" not in output


def test_the_rate_falls_from_a_low_lr_too(undrawn, tiny, text, tmp_path):
    assert main(["train", text, *tiny, "--steps", "1", "--lr", "1e-5", "--out", "run"]) == 0
    assert Run.read(tmp_path / "run/checkpoint.safetensors").recipe.min_lr == pytest.approx(1e-6)


UNTIL_THE_PICTURE = """
import sys
from eingrad.cli import main, runs

loaded = []
runs.plot_losses = lambda *_: loaded.append("matplotlib" in sys.modules)
for command in (["--help"], ["info"], sys.argv[1:]):
    assert main(command) == 0
print(loaded, "matplotlib" in sys.modules)
"""


def test_matplotlib_is_not_loaded_before_something_is_drawn(text, tiny):
    output = run_python("-c", UNTIL_THE_PICTURE, "train", text, *tiny, "--steps", "1")
    assert output.endswith("[False] False\n")


@pytest.mark.slow
def test_the_check_reaches_every_family(capsys):
    assert main(["check"]) == 0
    report = capsys.readouterr().out
    assert all(family.name in report for family in FAMILIES) and str(Path.home()) not in report


def test_the_check_reports_differences_and_failures_and_goes_on(monkeypatch, capsys):
    cases = [Case(name, f, [(5,)], ("float32",)) for name, f in (("bad", eg.dot), ("exp", eg.exp))]
    monkeypatch.setattr(sys.modules["eingrad.cli.check"], "CASES", cases)
    monkeypatch.setitem(primitives.MEANING, Op.EXP, lambda x: np.exp(x) * 1.001)
    assert main(["check"]) == 1
    bad, exp, _, summary = capsys.readouterr().out.splitlines()[-4:]
    assert "FAILED" in bad and "DIFFERS" in exp and summary.startswith("0 of 2")
