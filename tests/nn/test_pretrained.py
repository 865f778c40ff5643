import functools
import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from support import assert_close, run_python

import eingrad as eg
from eingrad import nn
from eingrad.cli import main
from eingrad.nn.text import Corpus, python_reference
from eingrad.nn.training import Recipe, Trainer

TEXT = "Où est le café? 🙂 It is  here.\n\n" * 60


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A folder with a random GPT-2 and a tokenizer, as transformers writes them."""
    folder, tokenizer = tmp_path_factory.mktemp("gpt2"), tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], vocab_size=262, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    torch.manual_seed(0)
    sizes = {"vocab_size": 262, "n_positions": 80, "n_embd": 32, "n_layer": 2, "n_head": 2}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)
    )
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def check_logits_and_greedy_text(ours, source, prompt):
    theirs, tokens = transformers.GPT2LMHeadModel.from_pretrained(source), torch.tensor([prompt])
    np.testing.assert_allclose(ours(tokens), theirs(tokens).logits.detach(), rtol=0, atol=1e-3)
    expected = theirs.generate(tokens, max_new_tokens=30, do_sample=False, pad_token_id=0)[
        0, len(prompt) :
    ]
    assert list(nn.generate(ours, prompt, 30, ours.context, temperature=0)) == expected.tolist()


def check_fine_tuning(source, text):
    recipe = Recipe(steps=20, batch=4, lr=1e-4, min_lr=1e-4, warmup=0, weight_decay=0)
    corpus = Corpus(text, 32, vocabulary=nn.Tokenizer.from_pretrained(source))
    trainer = Trainer(nn.GPT.from_pretrained(source, dropout=0).train(), recipe)
    theirs = transformers.GPT2LMHeadModel.from_pretrained(source)
    opt = torch.optim.Adam(theirs.parameters(), recipe.lr, (recipe.beta1, recipe.beta2))
    for _ in range(recipe.steps):
        tokens, targets = map(torch.tensor, trainer.batch(corpus))
        loss = torch.nn.functional.cross_entropy(
            theirs(tokens).logits.flatten(0, 1), targets.flatten()
        )
        opt.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), recipe.clip)
        opt.step()
        assert trainer.step(corpus) == pytest.approx(loss.item(), abs=1e-3)


@pytest.mark.bulk
def test_a_small_model_matches_transformers(small):
    check_logits_and_greedy_text(nn.GPT.from_pretrained(small), small, list(range(1, 38)))
    check_fine_tuning(small, TEXT)


@pytest.mark.slow
@pytest.mark.download
def test_gpt2():
    name, prompt = "openai-community/gpt2", "The derivative of a sum is"
    tokens = nn.Tokenizer.from_pretrained(name).encode(prompt).tolist()
    assert tokens == transformers.AutoTokenizer.from_pretrained(name).encode(prompt)
    check_logits_and_greedy_text(nn.GPT.from_pretrained(name), name, tokens)


@pytest.mark.slow
@pytest.mark.download
def test_fine_tuning_distilgpt2():
    path = os.environ.get("FINE_TUNING_TEXT")
    check_fine_tuning(
        "distilbert/distilgpt2", Path(path).read_text() if path else python_reference()
    )


def test_any_gpt_saves_in_a_form_that_transformers_loads(tmp_path):
    ours = nn.GPT(50, 40, 16, 2, 1, tie=False, init_std=0.3).eval()
    ours.save_pretrained(tmp_path)
    check_logits_and_greedy_text(ours, tmp_path, [3, 1, 4])


def test_long_texts_are_encoded_as_if_whole(small):
    tokenizer, text = nn.Tokenizer.from_pretrained(small), TEXT * 200
    tokens = tokenizer.encode(text).tolist()
    assert tokens == tokenizers.Tokenizer.from_file(str(small / "tokenizer.json")).encode(text).ids
    assert "".join(tokenizer.stream(tokens[:999])) == tokenizer.decode(tokens[:999]).rstrip(
        "\ufffd"
    )


@pytest.mark.slow
def test_the_command_line_fine_tunes_with_no_pytorch(small, tmp_path, capsys):
    (tmp_path / "text").write_text(TEXT)
    run, code = (
        tmp_path / "run",
        "import sys; sys.modules['torch'] = None; from eingrad.cli import main; sys.exit(main())",
    )
    flags = "--steps 150 --warmup 0 --lr 0.02 --context 48 --dropout 0"
    run_python(
        "-c", code, "train", tmp_path / "text", "--from", small, "--out", run, *flags.split()
    )
    for source in ([str(run)], ["--from", str(run)]):
        assert (
            main(["sample", *source, "--prompt", "Où est", "--temperature", "0", "--length", "20"])
            == 0
        )
        assert capsys.readouterr().out.startswith("Où est le café? 🙂")
    tokens = torch.tensor([transformers.AutoTokenizer.from_pretrained(run).encode(TEXT[:30])])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(run)
    assert theirs(tokens, labels=tokens).loss < 0.5
    assert_close(nn.GPT.from_pretrained(run)(tokens), theirs(tokens).logits, 1e-4)
    assert main(["train", "--from", str(small), "--layers", "3"]) == 1
    assert "--layers" in capsys.readouterr().err
    tiny = "--layers 1 --heads 1 --width 8 --context 8 --steps 1 --overwrite"
    assert main(["train", str(tmp_path / "text"), "--out", str(run), *tiny.split()]) == 0
    assert not {"config.json", "model.safetensors", "tokenizer.json"} & set(os.listdir(run))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "bert"}, "model_type 'bert'"),
        ({"n_layer": 3}, "lacks h.2"),
        ({"n_embd": 16}, "no place"),
    ],
)
def test_another_model_is_refused(change, cause, small, tmp_path):
    with pytest.raises(eg.FileError, match=r"has no config\.json"):
        nn.GPT.from_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((small / "config.json").read_text()) | change)
    )
    (tmp_path / "model.safetensors").symlink_to(small / "model.safetensors")
    with pytest.raises(eg.Error, match=cause):
        nn.GPT.from_pretrained(tmp_path)


def altered(source, folder, settings=(), change_tensors=lambda tensors: None):
    """A setting of ... is left out."""
    config = json.loads((source / "config.json").read_text()) | dict(settings)
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v != ...}))
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    tensors |= change_tensors(tensors) or {}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_logits_of_transformers(ours, folder):
    theirs = transformers.GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.arange(9)[None]
    assert_close(ours(tokens), theirs(tokens).logits.detach(), 1e-5)


WTE, MASK = "transformer.wte.weight", "transformer.h.0.attn.bias"


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        ({"n_head": ..., "num_attention_heads": 4}, dict),
        ({"num_attention_heads": 8}, dict),
        ({"n_embd": ..., "hidden_size": 32, "n_layer": ..., "num_hidden_layers": 2}, dict),
        ({"n_positions": ..., "max_position_embeddings": 80, "n_inner": 128}, dict),
        ({"layer_norm_epsilon": 0.1, "activation_function": "gelu_python"}, dict),
        ({}, lambda t: {"lm_head.weight": t[WTE].flip(0)}),
        ({}, lambda t: {"lm_head.weight": t[WTE].clone(), MASK: torch.ones(1, 1, 80, 80).tril()}),
        ({}, lambda t: {"lm_head.weight": t.pop(WTE)}),
        ({"dtype": "bfloat16"}, lambda t: {name: x.bfloat16() for name, x in t.items()}),
        ({"dtype": "float64"}, lambda t: {name: x.double() for name, x in t.items()}),
    ],
)
def test_a_folder_is_followed_and_saved_again(settings, change, small, tmp_path, interpreted):
    ours = nn.GPT.from_pretrained(altered(small, tmp_path, settings, change))
    assert (ours.wte.weight.dtype == "float64") == (settings.get("dtype") == "float64")
    assert_logits_of_transformers(ours, tmp_path)
    ours.save_pretrained(tmp_path / "again")
    assert_logits_of_transformers(ours, tmp_path / "again")
    assert_logits_of_transformers(nn.GPT.from_pretrained(tmp_path / "again"), tmp_path)


@pytest.mark.parametrize(
    ("settings", "change", "cause"),
    [
        ({"is_causal": False}, dict, "is_causal"),
        ({"pruned_heads": {"0": [1]}}, dict, "pruned_heads"),
        ({"quantization_config": {"bits": 8}}, dict, "quantization_config"),
        ({"n_head": None}, dict, "n_head cannot be None"),
        ({}, lambda t: {MASK: torch.ones(1, 1, 80, 80)}, "causal"),
        ({}, lambda t: {WTE: t[WTE].to(torch.int8)}, "I8"),
        ({}, lambda t: {"wte.weight": t[WTE] + 1}, "both"),
        ({}, lambda t: {"lm_head.bias": torch.ones(262)}, "no place"),
    ],
)
def test_what_would_not_be_followed_is_refused(settings, change, cause, small, tmp_path):
    with pytest.raises(eg.Error, match=cause):
        nn.GPT.from_pretrained(altered(small, tmp_path, settings, change))


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("h.1.attn.heads", 4, "differ in n_head"),
        ("h.1.ln_2.eps", 0.1, "differ in layer_norm_epsilon"),
        ("h.1.mlp.approximate", "tanh", "differ in activation_function"),
        ("h.1.mlp.dropout.p", 0.5, "differ in resid_pdrop"),
        ("h.0.attn.attention", lambda q, k, v: v, "own attention"),
        ("h.0.ln_1", nn.RMSNorm(16), "h.0.ln_1 is your own"),
        ("ln_f", nn.LayerNorm(16, elementwise_affine=False), "lacks ln_f.weight"),
        ("lm_head", nn.Linear(16, 50), "lm_head.bias"),
        ("forward", lambda tokens: tokens, "forward is your own"),
    ],
)
def test_a_model_that_no_config_describes_is_not_saved(path, value, cause, tmp_path):
    model, (*owners, name) = nn.GPT(50, 8, 16, 2, 2), path.split(".")
    setattr(functools.reduce(getattr, owners, model), name, value)
    with pytest.raises(eg.ArgumentError, match=cause):
        model.save_pretrained(tmp_path)
    assert not os.listdir(tmp_path)


def test_a_larger_embedding_is_saved_with_its_size(tmp_path, interpreted):
    model = nn.GPT(50, 9, 16, 2, 1, init_std=0.3).eval()
    model.wte = nn.Embedding(60, 16)
    model.save_pretrained(tmp_path)
    assert_logits_of_transformers(model, tmp_path)


def test_a_tokenizer_that_adds_a_space_adds_only_one(tmp_path):
    theirs, text = (
        tokenizers.ByteLevelBPETokenizer(add_prefix_space=True),
        "one\ntwo\n" * 9000 + "a b",
    )
    theirs.train_from_iterator([TEXT], vocab_size=262, show_progress=False)
    theirs.save(str(tmp_path / "tokenizer.json"))
    assert nn.Tokenizer.from_pretrained(tmp_path).encode(text).tolist() == theirs.encode(text).ids
