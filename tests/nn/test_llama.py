import copy
import functools
import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from llamas import SIZES, TOKENS, assert_logits_of, contents, edit, theirs, write_model
from support import assert_close
from tiers import mostly_slow
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import eingrad as eg
from eingrad import nn
from eingrad.nn.llama_config import design_of

INDEX, TRAINED = "model.safetensors.index.json", "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, TRAINED: 16}
MIXED = ["sliding_attention", "full_attention"]
WINDOW = {"use_sliding_window": True, "sliding_window": 4}
FAMILY = {
    "llama": ("llama", {"rope_parameters": LLAMA3 | {TRAINED: 32}, "tie_word_embeddings": True}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "qwen2": ("qwen2", WINDOW | {"max_window_layers": 1, "rope_parameters": YARN}),
    "mistral": ("mistral", {"sliding_window": 5, "dtype": torch.bfloat16}),
    "qwen3": ("qwen3", WINDOW | {"layer_types": MIXED, "attention_bias": True}),
    "ministral": ("ministral", {"sliding_window": 3, "layer_types": MIXED, "head_dim": 8}),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return write_model(folder, dtype=torch.bfloat16, max_shard_size="16KB", num_hidden_layers=1)


@pytest.fixture
def sharded(written, tmp_path):
    return shutil.copytree(written, tmp_path / "sharded")


def check_against_transformers(name, folder):
    kind, settings = copy.deepcopy(FAMILY[name])
    write_model(folder, kind, max_shard_size="30KB", **settings)
    model, cache = nn.Llama.from_pretrained(folder, dtype="auto"), nn.KVCache(16)
    expected = assert_logits_of(folder, model)
    read = eg.exact_shapes()(eg.jit(lambda tokens: model(tokens, cache)))
    pieces = [read(TOKENS[:, t : t + 3]).numpy() for t in range(0, 12, 3)]
    np.testing.assert_allclose(np.concatenate(pieces, 1), expected, rtol=0, atol=1e-3)
    model.save_pretrained(folder / "again")
    assert torch.equal(theirs(folder / "again")(torch.tensor(TOKENS)).logits, expected)
    return model


@pytest.mark.parametrize("name", mostly_slow(FAMILY, 2))
def test_logits_match_with_and_without_the_cache_and_once_saved(name, tmp_path, interpreted):
    check_against_transformers(name, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILY)
def test_compiled_logits_text_and_gradients_match(name, tmp_path):
    model, reference = check_against_transformers(name, tmp_path), theirs(tmp_path)
    prompt = np.tile(TOKENS[0], 3)  # long enough to be read in a chunk
    expected = reference.generate(torch.tensor(prompt[None]), max_new_tokens=20, eos_token_id=None)
    assert list(nn.generate(model, prompt, 20, 64, temperature=0)) == expected[0, 36:].tolist()

    @eg.jit
    def slopes(tokens):
        logits = model(tokens)[:, :-1].flatten(0, 1)
        loss = nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())
        return dict(zip(parameters, eg.gradients(loss, parameters.values()), strict=True))

    parameters = dict(model.to(eg.float32).named_parameters())
    reference(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss.backward()
    ours = slopes(TOKENS)
    for key, parameter in reference.named_parameters():
        np.testing.assert_allclose(ours[key.removeprefix("model.")], parameter.grad, 1e-3, 1e-5)


@pytest.mark.slow
def test_sizes_that_change_and_half_precision_products(tmp_path):
    kind, settings = copy.deepcopy(FAMILY["qwen3"])
    model = nn.Llama.from_pretrained(write_model(tmp_path, kind, **settings))
    forward, reference = eg.jit(model), theirs(tmp_path)
    for length in (12, 7, 3, 9):
        expected = reference(torch.tensor(TOKENS[:, :length])).logits.detach()
        np.testing.assert_allclose(forward(TOKENS[:, :length]), expected, rtol=0, atol=1e-3)
    with eg.autocast():
        logits = forward(TOKENS[:, :9])
    assert logits.dtype == eg.bfloat16
    assert_close(logits, expected, 0.1)


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.parametrize("dtype", [None, "auto"])
def test_smollm2(dtype):
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", "The derivative of a sum is"
    prompt, model = nn.Tokenizer.from_pretrained(name).encode(text).tolist(), theirs(name)
    assert prompt == transformers.AutoTokenizer.from_pretrained(name).encode(text)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=60, do_sample=False)
    ours = nn.Llama.from_pretrained(name, dtype=dtype)
    tokens = nn.generate(ours, prompt, 60, ours.context, 0, eos_token_id=ours.eos_token_ids)
    assert prompt + list(tokens) == expected[0].tolist()
    assert_logits_of(name, ours, expected.numpy())


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_theta": 500000, "rope_scaling": None},
        {"rope_theta": 300.0, "rope_scaling": {"type": "linear", "factor": 2.5}},
        {"rope_theta": 300.0, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        {"rope_scaling": {"type": "dynamic", "factor": 3.0}},
        {"rope_scaling": LLAMA3},
        {"rope_scaling": YARN, TRAINED: 32},
        {"rope_parameters": YARN | {"factor": None, "truncate": False, "beta_fast": 2.0}},
        {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3, "beta_slow": 0.5}},
        {"rope_parameters": YARN | {"attention_factor": 1.5}},
    ],
)
def test_rotary_positions_are_those_of_transformers(settings, interpreted):
    rotary = design_of({"model_type": "llama"} | SIZES | settings).rotary
    reference = LlamaRotaryEmbedding(transformers.LlamaConfig(**SIZES | copy.deepcopy(settings)))
    turns = eg.jit(lambda start: rotary.turns(start, 40, eg.float32))
    for start in (0, 50):  # within the context, and past it
        expected = reference(torch.zeros(1), start + torch.arange(40)[None])
        for ours, wanted in zip(turns(eg.tensor(start)), expected, strict=True):
            assert_close(ours, wanted[0, :, :8], 1e-5)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gemma", "hidden_activation": "gelu"}, "model_type 'gemma'"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "linear"}}, "needs a factor"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor 0"),
        ({"rope_parameters": {"mrope_section": [2, 2]}}, "mrope_section"),
        ({"rope_parameters": "yarn"}, "rope_parameters"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"layer_types": ["chunked_attention"]}, "chunked_attention"),
        ({"layer_types": MIXED}, "all 1 layers"),
        ({"model_type": "mistral", "mlp_bias": True}, "mlp_bias"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"hidden_size": "32"}, "hidden_size '32'"),
        ({"head_dim": 7}, "even head_dim"),
        ({"intermediate_size": 41}, r"mlp.\w+.weight of shape .*41"),
        ({"num_hidden_layers": 2}, "lacks layers.1"),
    ],
)
def test_a_config_that_would_not_be_followed_is_refused_by_name(changes, cause, sharded):
    edit(sharded / "config.json", changes)
    with pytest.raises(eg.Error, match=cause):
        nn.Llama.from_pretrained(sharded)


def first_shard(folder):
    return min(folder.glob("model-*"))


def list_in_index(folder, name, key="model.norm.weight"):
    shard_of = json.loads((folder / INDEX).read_text())["weight_map"]
    edit(folder / INDEX, {"weight_map": shard_of | {key: name}})


def add_tensor(folder, key, tensor):
    tensors = safetensors.torch.load_file(path := first_shard(folder))
    safetensors.torch.save_file(tensors | {key: tensor}, path.with_name("new"))
    path.with_name("new").replace(path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: first_shard(f).unlink(), "has no model-00001"),
        (lambda f: os.truncate(first_shard(f), 3000), "model-00001.* is damaged"),
        (lambda f: (f / INDEX).unlink(), "has no model.safetensors"),
        (lambda f: (f / INDEX).write_text("{"), "index.json is damaged"),
        (lambda f: (f / INDEX).write_text('{"weight_map": [1]}'), "no weight_map"),
        (lambda f: (f / "config.json").write_text("[]"), "config.json is damaged"),
        (lambda f: list_in_index(f, "../model.safetensors"), "outside its folder"),
        (lambda f: list_in_index(f, str(first_shard(f))), "outside its folder"),
        (lambda f: list_in_index(f, first_shard(f).name), "norm.weight in model-00001"),
        (lambda f: add_tensor(f, "model.norm.weight", torch.ones(32)), "two shards"),
        (lambda f: add_tensor(f, "score.weight", torch.ones(2)), "score.weight has no place"),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(damage, cause, sharded):
    damage(sharded)
    with pytest.raises(eg.FileError, match=cause):
        nn.Llama.from_pretrained(sharded)


def test_loading_widens_unless_told_otherwise_and_draws_nothing(sharded, interpreted):
    add_tensor(sharded, "model.layers.0.self_attn.rotary_emb.inv_freq", torch.ones(8))
    wide, narrow = (nn.Llama.from_pretrained(sharded, dtype=dtype) for dtype in (None, "auto"))
    assert eg.rand(3).tolist() == eg.rand(3, generator=eg.Generator(0)).tolist()
    assert (wide.norm.weight.dtype, narrow.norm.weight.dtype) == (eg.float32, eg.bfloat16)
    assert eg.jit(wide)(TOKENS).tolist() == eg.jit(narrow)(TOKENS).tolist()
    with pytest.raises(eg.DTypeError, match="int8"):
        nn.Llama.from_pretrained(sharded, dtype="int8")


def test_shards_are_found_by_name_in_the_hubs_cache(written, tmp_path, monkeypatch):
    home, revision = tmp_path / "models--me--tiny", "0" * 40
    snapshot = shutil.copytree(written, home / "snapshots" / revision)
    (home / "refs").mkdir()
    (home / "refs/main").write_text(revision)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    by_name, by_path = map(nn.Llama.from_pretrained, ("me/tiny", written))
    assert by_name.norm.weight.tolist() == by_path.norm.weight.tolist()
    first_shard(snapshot).unlink()
    with pytest.raises(eg.FileError, match="did not give its model-00001"):
        nn.Llama.from_pretrained("me/tiny")


def test_a_save_leaves_no_stale_weights(sharded):
    model = nn.Llama.from_pretrained(sharded)
    (sharded / "notes.txt").write_text("mine")
    for k, (size, shards) in enumerate([("50GB", 0), (20_000, 3), ("40KB", 2), ("1GiB", 0)]):
        model.norm.weight.assign(k)
        model.save_pretrained(sharded, max_shard_size=size)
        weights = {f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)}
        weights |= {INDEX if shards else "model.safetensors"}
        assert {*contents(sharded)} == {
            "config.json",
            "generation_config.json",
            "notes.txt",
        } | weights
        assert theirs(sharded).model.norm.weight.tolist() == [k] * 32
    with pytest.raises(eg.ArgumentError, match="max_shard_size"):
        model.save_pretrained(sharded, max_shard_size="large")


@pytest.mark.parametrize(("owner", "name"), [(os, "fsync"), (Path, "replace")])
def test_a_save_that_fails_at_any_point_changes_nothing(owner, name, sharded, monkeypatch):
    model, before = nn.Llama.from_pretrained(sharded), contents(sharded)
    real, calls, readable = getattr(owner, name), [], []

    def failing(*args):
        calls.append(args)
        if (sharded / "config.json").exists():  # A kill here must not leave a mixture that loads.
            readable.append({k: x for k, x in contents(sharded).items() if k[0] != "."})
        if len(calls) == fails_at:
            raise OSError(28, "No space left on device")
        return real(*args)

    monkeypatch.setattr(owner, name, failing)
    for fails_at in range(1, 99):  # noqa: B007
        calls.clear()
        try:
            model.save_pretrained(sharded, max_shard_size="30KB")
            break
        except eg.FileError as error:
            assert "No space left" in str(error) and contents(sharded) == before
    assert fails_at > 4 and contents(sharded) != before
    assert all(files == before for files in readable)


def test_a_new_model_is_saved_with_what_was_changed(tmp_path, interpreted):
    model = nn.Llama(40, 16, 16, 2, 2, model_type="qwen3", initializer_range=0.3).eval()
    model.layers, model.embed_tokens = model.layers[:1], nn.Embedding(48, 16)
    model.lm_head = nn.Linear(16, 48, bias=False)
    model.save_pretrained(tmp_path)
    assert_logits_of(tmp_path, model)


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("norm.eps", 0.1, "differ in rms_norm_eps"),
        ("layers.0.self_attn.window", 3, "sliding_window"),
        ("layers.0.mlp", nn.Identity(), "layers.0.mlp is your own"),
        ("layers.0.self_attn", nn.Identity(), "your own"),
        ("layers.0.mlp.up_proj.bias", nn.Parameter(eg.ones(40)), "up_proj.bias"),
    ],
)
def test_a_model_that_no_config_describes_is_not_saved(path, value, cause, written, tmp_path):
    model, (*owners, name) = nn.Llama.from_pretrained(written), path.split(".")
    setattr(functools.reduce(getattr, owners, model), name, value)
    with pytest.raises(eg.ArgumentError, match=cause):
        model.save_pretrained(tmp_path)
    assert not os.listdir(tmp_path)
