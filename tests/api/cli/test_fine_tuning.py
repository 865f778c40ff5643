import shutil
from pathlib import Path

import pytest
import safetensors.numpy
import torch
import transformers
from llamas import TEXT, assert_logits_of, edit, theirs, write_model, write_tokenizer

import eingrad as eg
from eingrad import nn
from eingrad.cli import main
from eingrad.cli.runs import Run
from eingrad.nn.loop import TrainingLoop
from eingrad.nn.stopping import Stopped

CHECKPOINT = "checkpoint.safetensors"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("llama"))
    return write_model(
        folder, "llama", torch.bfloat16, "16KB", num_hidden_layers=1, attention_dropout=0.1
    )


@pytest.fixture
def base(written):
    Path("text").write_text(TEXT)
    return shutil.copytree(written, Path("base"))


def run(command):
    return main(command.split())


def tensors_of(path):
    return {key: x.tobytes() for key, x in safetensors.numpy.load_file(path).items()}


def check_a_broken_run_against_a_straight_one(flags, monkeypatch):
    """It must go on with no help from the folder that it began from, and be saved as it was trained."""
    train = f"train text --from base --steps 3 --warmup 0 --lr 0.02 --context 8 {flags}"
    assert run(f"{train} --out straight") == 0
    step = TrainingLoop.train_on

    def interrupted(self, batch):
        if self.progress.step == 2:
            raise Stopped(2, 2)
        return step(self, batch)

    with monkeypatch.context() as patch:
        patch.setattr(TrainingLoop, "train_on", interrupted)
        assert run(f"{train} --out run --eval-every 2") == 130
    Path("base").rename("gone")
    assert run(f"{train} --out run --resume") == 0
    for name in (CHECKPOINT, "model.safetensors"):
        assert tensors_of(f"run/{name}") == tensors_of(f"straight/{name}")
    eg.load_checkpoint(
        f"run/{CHECKPOINT}", model := Run.read(Path("run", CHECKPOINT)).empty_model(None)
    )
    assert_logits_of("run", model.eval())
    before, after = theirs("gone").state_dict(), theirs("run").state_dict()
    return {key.split(".")[-2] for key in before if not torch.equal(before[key], after[key])}


@pytest.mark.bulk
def test_adapters_train_resume_and_are_saved_merged(base, undrawn, monkeypatch, capsys):
    with eg.interpreted():
        changed = check_a_broken_run_against_a_straight_one("--lora 2 --batch 40", monkeypatch)
    assert changed == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
    assert "Training 1,072 of " in capsys.readouterr().out
    tokenizer = transformers.AutoTokenizer.from_pretrained("run")
    assert (
        tokenizer.apply_chat_template([{"role": "user", "content": "Où"}], tokenize=False) == "Où!"
    )
    assert tokenizer.eos_token == "</s>" and Path("run/generation_config.json").exists()
    assert run("train --resume run --lora 3") == 1
    assert "--lora 2, which cannot change" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--lora 2", "--lora 2 --dtype bfloat16"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_each_model_is_fine_tuned_in_each_way(kind, flags, base, monkeypatch, capsys):
    if kind == "gpt2":
        nn.GPT(48, 16, 16, 2, 1, bias=True, dropout=0.1, init_std=0.3).save_pretrained(base)
    changed = check_a_broken_run_against_a_straight_one(flags, monkeypatch)
    assert changed and bool(changed & {"embed_tokens", "wte"}) == (not flags)
    capsys.readouterr()
    texts = set()
    for source in ("run", "--from run"):  # with the adapters, and merged
        assert run(f"sample {source} --prompt It --length 9 --top-k 5 --top-p 0.9") == 0
        texts.add(capsys.readouterr().out)
    assert len(texts) == 1
    assert run("train text --out run --overwrite --steps 1 --layers 1 --context 8") == 0
    left = {path.name for path in Path("run").glob("[!.]*")}
    assert left == {CHECKPOINT, "metrics.jsonl", "loss.png"}


def test_sampling_opens_and_ends_a_text_as_transformers_does(base, capsys, interpreted):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    prompt = tokenizer("It is", return_tensors="pt").input_ids
    tokens = theirs(base).generate(prompt, max_new_tokens=4, eos_token_id=None)[0].tolist()
    assert tokens[0] == 1 and tokens[-1] not in tokens[-4:-1]
    edit(base / "generation_config.json", {"eos_token_id": [tokens[-1]]})
    for flags, expected in [("--top-k 1", tokens[1:-1]), ("--top-p 0 --ignore-eos", tokens[1:])]:
        command = ["sample", "--from", "base", "--prompt", "It is", "--length", "4", *flags.split()]
        assert main(command) == 0
        assert capsys.readouterr().out == tokenizer.decode(expected) + "\n"


def test_a_tokenizer_leaves_none_of_anothers_settings(base):
    Path("bare").mkdir()
    shutil.copy(base / "tokenizer.json", "bare")
    nn.Tokenizer.from_pretrained("bare").save_pretrained(base)
    assert not {"tokenizer_config.json", "chat_template.jinja"} & {x.name for x in base.iterdir()}


@pytest.mark.parametrize(
    ("command", "changes", "cause"),
    [
        ("train text --lora 8", {}, "name one with --from"),
        ("train text --from base --lora 0", {}, "--lora"),
        ("train text --from base --lora 2 --context 65", {}, "at most 64 tokens"),
        ("train text --from base --context 8", {"model_type": "gemma"}, "model_type 'gemma'"),
        ("sample --from base --stop caféine", {}, "one token"),
        ("sample --from base --top-p 2", {}, "--top-p"),
    ],
)
def test_a_mistake_gets_one_line(command, changes, cause, base, capsys):
    Path("text").write_text(TEXT * 3)
    edit(base / "config.json", changes)
    assert run(command) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not Path("runs").exists()
