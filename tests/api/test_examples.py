import csv
import itertools
import json
import runpy
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import translate

import eingrad as eg
from eingrad.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"
ATTENTION = EXAMPLES / "distance_attention.py"


@pytest.mark.slow
def test_a_new_attention_has_the_right_gradient_and_trains(normal):
    example = runpy.run_path(ATTENTION)
    assert eg.gradcheck(example["distance_attention"], *(normal(1, 2, 40, 4) for _ in range(3)))
    before, after = example["main"]()
    assert after < 2.6 < 4 < before


@pytest.mark.bulk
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


@pytest.mark.slow
def test_a_mixture_of_experts_learns_from_the_command_line(normal, tmp_path):
    path = EXAMPLES / "experts.py"
    chosen = eg.tensor([[[0, 2], [2, 1], [1, 0]]])
    with eg.interpreted():
        mixture = runpy.run_path(path)["mixture"]
        arrays = normal(1, 3, 4), normal(1, 3, 2), normal(3, 5, 4), normal(3, 4, 5)
        assert eg.gradcheck(lambda x, *rest: mixture(x, chosen, *rest), *arrays)
    flags = ["--layers", "1", "--steps", "150", "--warmup", "10", "--out", str(tmp_path)]
    assert main(["train", "--model", f"{path}:model", *flags]) == 0
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["val_loss"] < 2.8
    assert main(["sample", str(tmp_path), "--length", "5", "--model", f"{path}:model"]) == 0


def test_a_loss_with_a_second_derivative_solves_its_equation():
    assert runpy.run_path(EXAMPLES / "differential_equation.py")["main"]() < 1e-3


def number_pairs():
    """Three digits in English, and the same in French and in reverse."""
    english, french = (
        ["zero", "one", "two", "three", "four"],
        ["zéro", "un", "deux", "trois", "quatre"],
    )
    digits = itertools.product(range(5), repeat=3)
    return "".join(
        f"{' '.join(english[d] for d in ds)}\t{' '.join(french[d] for d in ds[::-1])} !\n"
        for ds in digits
    )


@pytest.mark.slow
def test_the_translator_learns_a_small_language(tmp_path, capsys):
    (tmp_path / "pairs.tsv").write_text(number_pairs())
    bleu, chrf = translate.main(
        [str(tmp_path / "pairs.tsv"), "--steps", "300", "--translate", "One two ZERO"]
    )
    assert min(bleu, chrf) > 80 and "one two zero -> zéro deux un !" in capsys.readouterr().out


def test_sentence_pairs_are_split_by_source_however_they_were_saved(tmp_path):
    text = number_pairs() + number_pairs().replace(" !", "\u202f?")
    (tmp_path / "clean").write_text(text)
    (tmp_path / "windows").write_bytes(text.replace("\n", "\tsome credit\r\n\r\n").encode("utf-16"))
    clean, windows = (translate.Pairs(tmp_path / name) for name in ("clean", "windows"))
    assert clean.held_out == windows.held_out and (clean.training[1] == windows.training[1]).all()
    assert not {tuple(row) for row in clean.training[0]} & {
        tuple(row) for row in clean.validation[0]
    }
    (tmp_path / "commas").write_text(text.replace("\t", ","))
    with pytest.raises(SystemExit, match=r"line 1 .* no tab"):
        translate.main([str(tmp_path / "commas")])


def test_a_spreadsheets_header_quotes_and_accents_change_nothing(tmp_path):
    rows = [line.split("\t") for line in number_pairs().splitlines()]
    rows += [['"Hello," I said.', 'Il dit "allô".'], ['"Go', "Va"], ["Stop", 'Halte"']]
    (tmp_path / "clean").write_text("".join(f"{a}\t{b}\n" for a, b in rows))
    clean = translate.Pairs(tmp_path / "clean")
    for quoting, names in ((csv.QUOTE_MINIMAL, ["English", "French"]), (csv.QUOTE_ALL, ["A", "B"])):
        with (tmp_path / "sheet").open("w", newline="") as file:
            decomposed = [[unicodedata.normalize("NFD", cell) for cell in row] for row in rows]
            csv.writer(file, "excel-tab", quoting=quoting).writerows(
                [names, *([a, b.replace(" ", "\t")] for a, b in decomposed), ["", ""]]
            )
        with pytest.raises(eg.FileError, match="--header"):
            translate.Pairs(tmp_path / "sheet")
        sheet = translate.Pairs(tmp_path / "sheet", header=True)
        assert (sheet.held_out, sheet.target.words) == (clean.held_out, clean.target.words)
        assert all((a == b).all() for a, b in zip(sheet.training, clean.training, strict=True))
    assert translate.words_of("नमस्ते दुनिया!") == ["नमस्ते", "दुनिया", "!"]
    (tmp_path / "numbered").write_text("".join(f"{k}\t{a}\t{b}\n" for k, (a, b) in enumerate(rows)))
    with pytest.raises(eg.FileError, match="column of numbers"):
        translate.Pairs(tmp_path / "numbered")


def test_a_flag_that_the_users_model_does_not_take_is_refused(tmp_path, capsys):
    (tmp_path / "m.py").write_text(
        "import eingrad as eg\nm = lambda vocab: eg.nn.Embedding(vocab, vocab)"
    )
    assert main(["train", "--model", f"{tmp_path}/m.py:m", "--layers", "2"]) == 1
    assert "--layers would do nothing" in capsys.readouterr().err


@pytest.mark.slow
def test_linear_attention_trains_from_the_command_line(tmp_path):
    model = ["--model", f"{EXAMPLES / 'linear_attention.py'}:model"]
    options = ["--layers", "1", "--steps", "150", "--warmup", "10", "--lr", "3e-3"]
    assert main(["train", *model, *options, "--out", str(tmp_path)]) == 0
    # No model that sees only the last character gets below about 2.14 on this text.
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["val_loss"] < 2.1
    assert main(["sample", str(tmp_path), "--length", "5", *model]) == 0


@pytest.mark.slow
def test_distilbert_learns_from_batches_of_any_shape():
    transformers = pytest.importorskip("transformers")
    example, rng = runpy.run_path(EXAMPLES / "finetune_distilbert.py"), np.random.default_rng(0)
    config = transformers.DistilBertConfig(
        vocab_size=20, n_layers=1, n_heads=2, dim=16, hidden_dim=16
    )
    labels = rng.integers(0, 2, 200).tolist()
    rows = [(rng.integers(1, 10, rng.integers(3, 15)) + 10 * label).tolist() for label in labels]
    example["our_step"].__globals__["RATE"] = 0.01
    model = transformers.DistilBertForSequenceClassification(config)
    first, last = example["train"](
        example["our_step"], model, example["batches_of"](rows, labels), 60
    )
    assert last < first / 4
