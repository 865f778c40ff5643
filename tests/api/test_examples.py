import json
import runpy
from pathlib import Path

import pytest

import eingrad as eg
from eingrad.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"
ATTENTION = EXAMPLES / "distance_attention.py"


def test_a_new_attention_has_the_right_gradient_and_trains(normal):
    example = runpy.run_path(ATTENTION)
    assert eg.gradcheck(example["distance_attention"], *(normal(1, 2, 40, 4) for _ in range(3)))
    before, after = example["main"]()
    assert after < 2.6 < 4 < before


def test_a_users_model_trains_from_the_command_line(tmp_path, capsys):
    model = ["--model", f"{ATTENTION}:model"]
    assert (
        main(
            [
                "train",
                *model,
                "--layers",
                "1",
                "--steps",
                "60",
                "--warmup",
                "5",
                "--out",
                str(tmp_path),
            ]
        )
        == 0
    )
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["val_loss"] < 3.5
    assert main(["sample", str(tmp_path), "--length", "5"]) == 1
    assert "--model" in capsys.readouterr().err
    assert main(["sample", str(tmp_path), "--length", "5", *model]) == 0


@pytest.mark.parametrize("name", ["distance_attention", "WINDOW", "absent"])
def test_a_name_that_builds_no_model_is_refused(name, capsys):
    assert main(["train", "--model", f"{ATTENTION}:{name}"]) == 1
    assert name in capsys.readouterr().err


def test_a_loss_with_a_second_derivative_solves_its_equation():
    assert runpy.run_path(EXAMPLES / "differential_equation.py")["main"]() < 1e-3
