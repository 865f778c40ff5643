import pickle

import numpy as np
import pytest
import torch
import transformers
from support import assert_close, counted

import eingrad as eg
from eingrad import nn
from eingrad.codegen.backends import machine_for
from eingrad.runtime.building import plan_for
from eingrad.schedules.machine import host
from eingrad.tracing.function import Function


def test_a_cached_gpt_gives_the_whole_sequences_logits_from_one_trace():
    model, cache = nn.GPT(11, 9, 16, 2, 2, init_std=0.3).eval(), nn.KVCache(8)
    tokens = np.random.default_rng(0).integers(11, size=(2, 8))
    read, traces = counted(lambda tokens: model(tokens, cache))
    pieces = [read(tokens[:, :3]), *(read(tokens[:, t : t + 1]) for t in range(3, 8))]
    assert_close(eg.cat(pieces, 1), eg.jit(model)(tokens))
    assert len(traces) == 2
    with pytest.raises(IndexError):
        read(tokens[:, :1])
    assert cache.position.item() == 8
    cache.reset()
    assert_close(read(tokens[:, :3]), pieces[0])


def test_a_cached_decoder_matches_a_causal_one(normal):
    decoder, cache = (
        nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 12), 2).eval(),
        nn.KVCache(5),
    )
    x, memory = normal(5, 3, 8), normal(6, 3, 8)
    step = eg.jit(lambda x, memory: decoder(x, memory, cache=cache))
    assert_close(
        eg.cat([step(x[t : t + 1], memory) for t in range(5)]),
        eg.jit(decoder)(x, memory, tgt_is_causal=True),
    )


def test_generation_is_the_same_with_and_without_the_cache():
    model = nn.GPT(11, 9, 16, 2, 1, init_std=0.5).eval()
    cached = list(nn.generate(model, [1, 2], 14, 9, seed=3))
    assert list(nn.generate(model, [1, 2], 14, 9, seed=3, top_k=1)) == list(
        nn.generate(model, [1, 2], 14, 9, temperature=0)
    )
    model.takes_cache = False
    assert list(nn.generate(model, [1, 2], 14, 9, seed=3)) == cached and len(set(cached)) > 2


def test_a_block_that_serves_twice_has_keys_for_each_place(interpreted):
    model, cache = nn.GPT(20, 8, 8, 2, 2, init_std=0.5).eval(), nn.KVCache(8)
    model.h[1], tokens = model.h[0], eg.tensor([[3, 1, 4]])
    model(tokens[:, :2], cache)
    assert_close(model(tokens[:, 2:], cache), model(tokens)[:, 2:])


def test_with_no_seed_sampling_follows_manual_seed(interpreted):
    model, texts = nn.GPT(50, 8, 4, 1, 1).eval(), []
    for seed in (1, 1, 2):
        eg.manual_seed(seed)
        texts.append(list(nn.generate(model, [0], 6, 8)))
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize("target", [None, {"kind": "cuda", "arch": "sm_90"}])
def test_a_decoding_step_makes_no_copy_of_the_cache(target):
    model, cache = nn.GPT(11, 4096, 64, 2, 1).eval(), nn.KVCache(4096)
    traced, _ = eg.jit(lambda tokens: model(tokens, cache)).specialize((eg.tensor([[3]]),), {})
    plan = plan_for(traced.computation, machine_for(target) if target else host(), {})
    assert plan.arena_bytes < 4096 * 64 and all(old.size == 1 for old, _ in plan.copies)


def test_what_a_cache_holds_past_its_position_has_no_effect(normal):
    attention, cache = nn.MultiheadAttention(8, 2, batch_first=True), nn.KVCache(300)

    @eg.jit
    def step(x):
        y, _ = attention(x, x, x, need_weights=False, cache=cache)
        cache.advance(2)
        return y

    x = eg.tensor(normal(1, 4, 8))
    first = step(x[:, :2])
    step(x[:, :2] * np.nan)
    step(x[:, :2] * np.nan)
    cache.position.assign(2)
    expected, _ = attention(x, x, x, is_causal=True)
    assert_close(eg.cat([first, step(x[:, 2:])], 1), expected)


def constant_model(probabilities):
    model = nn.Embedding(len(probabilities), len(probabilities))
    model.weight.assign(np.log(probabilities))
    return model


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"top_p": 0.0}, {1}),
        ({"top_p": 0.75}, {1, 3}),
        ({"top_p": 0.85}, {1, 2, 3}),
        ({"top_p": 0.6, "top_k": 2}, {1}),  # of what top_k has left
        ({"top_p": 0.6, "temperature": 0.5}, {1}),  # and after the temperature
    ],
)
def test_top_p_keeps_the_fewest_tokens_that_reach_it(rule, expected, interpreted):
    tokens = list(nn.generate(constant_model([0.05, 0.5, 0.15, 0.3]), [0], 40, 1, seed=0, **rule))
    assert set(tokens) == expected


@pytest.mark.slow
def test_compiled_draws_follow_the_distribution_of_transformers():
    probabilities = np.random.default_rng(0).dirichlet(np.full(300, 0.1)) + 1e-9
    scores = torch.tensor(np.log(probabilities))[None]
    for warper in (
        transformers.TemperatureLogitsWarper(1.3),
        transformers.TopKLogitsWarper(20),
        transformers.TopPLogitsWarper(0.8),
    ):
        scores = warper(None, scores)
    expected = scores[0].softmax(0).numpy()
    tokens = nn.generate(constant_model(probabilities), [0], 20_000, 1, 1.3, 0, 20, 0.8)
    shares = np.bincount(list(tokens), minlength=300) / 20_000
    assert np.array_equal(shares > 0, expected > 0) and np.abs(shares - expected).max() < 0.01


def test_a_text_ends_with_its_stop_token(interpreted):
    model = constant_model([0.4, 0.4, 0.1, 0.1])
    whole = list(nn.generate(model, [0], 20, 1, seed=1))
    end = min(whole.index(2), whole.index(3)) + 1
    assert list(nn.generate(model, [2], 20, 1, seed=1, eos_token_id=[2, 3])) == whole[:end]
    with pytest.raises(eg.ArgumentError, match="top_p"):
        next(nn.generate(model, [0], 1, 1, top_p=1.5))


def test_later_texts_need_no_trace_and_those_under_way_do_not_meet(interpreted, monkeypatch):
    model, traces = nn.GPT(11, 40, 4, 1, 1, init_std=0.5).eval(), []
    trace = Function.traced_once
    monkeypatch.setattr(Function, "traced_once", lambda *args: traces.append(0) or trace(*args))
    prompts = [1, 2], [3, 4, 5] * 11
    alone = [list(nn.generate(model, prompt, 4, 40, 0.9, seed=5)) for prompt in prompts]
    traces.clear()
    assert list(nn.generate(model, prompts[0], 4, 40, 0.9, seed=5)) == alone[0]
    next(nn.generate(model, prompts[1], 4, 40, 0.5, seed=6))
    assert not traces
    together = zip(*(nn.generate(model, p, 4, 40, 0.9, seed=5) for p in prompts), strict=True)
    assert np.array(list(together)).T.tolist() == alone
    copied = pickle.loads(pickle.dumps(model))
    copied.takes_cache = False
    assert list(nn.generate(copied, prompts[1], 4, 40, 0.9, seed=5)) == alone[1]
    assert list(nn.generate(model.double(), prompts[0], 4, 40, 0.9, seed=5)) == alone[0]
