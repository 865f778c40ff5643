import copy

import numpy as np
import pytest

import eingrad as eg
from eingrad import nn
from eingrad.nn.training import Recipe, Trainer


@pytest.mark.slow
def test_a_llama_trains_adapters_samples_and_saves_as_on_a_cpu(gpu, tmp_path):
    settings = {"model_type": "mistral", "num_key_value_heads": 1, "sliding_window": 4}
    base = nn.Llama(40, 48, 16, 2, 1, initializer_range=0.3, **settings).to(eg.bfloat16)
    nn.add_lora(base, 2)
    tokens, results = np.random.default_rng(0).integers(40, size=(2, 2, 17)), []
    for device in ("cpu", "cuda"):
        model = copy.deepcopy(base).to(device)
        trainer = Trainer(model, Recipe(warmup=0, lr=0.01))
        losses = [trainer.train_on(tuple(tokens)) for _ in range(3)]
        text = nn.generate(model.eval(), tokens[0].ravel(), 8, 48, seed=0, top_k=9, top_p=0.9)
        model.save_pretrained(tmp_path / device)
        merged = nn.Llama.from_pretrained(tmp_path / device).layers[0].mlp.up_proj.weight
        results.append([losses, list(text), merged.numpy()])
    for on_cpu, on_gpu in zip(*results, strict=True):
        np.testing.assert_allclose(on_gpu, on_cpu, rtol=0, atol=1e-3)
