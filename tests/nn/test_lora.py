import numpy as np
import pytest
import torch
from llamas import TOKENS, assert_logits_of, write_model
from support import assert_close

import eingrad as eg
from eingrad import nn
from eingrad.nn.training import Recipe, Trainer
from eingrad.runtime.building import plan_for
from eingrad.schedules.machine import host


def trained(model):
    return {name: x for name, x in model.named_parameters() if x.requires_grad}


def as_if_trained(model):
    rng = np.random.default_rng(0)
    for x in trained(model).values():
        x.assign(0.2 * rng.standard_normal(x.shape))
    return model


def test_an_adapter_starts_at_nothing_and_has_pytorchs_gradients(normal, interpreted):
    model, x = nn.Sequential(layer := nn.Linear(5, 4)), normal(3, 5)
    before = model(x)
    assert nn.add_lora(model, 2, alpha=6)(x).tolist() == before.tolist()
    adapters = list(trained(as_if_trained(model)).values())
    a, b = (torch.tensor(p.numpy(), requires_grad=True) for p in adapters)
    weight, bias = torch.tensor(layer.weight.numpy()), torch.tensor(layer.bias.numpy())
    expected = torch.tensor(x) @ (weight + 3 * b @ a).T + bias
    expected.square().sum().backward()
    grads = eg.jit(lambda x: eg.gradients(model(x).square().sum(), adapters))(x)
    assert_close(grads[0], a.grad)
    assert_close(grads[1], b.grad)
    assert_close(nn.functional.linear(x, model[0].weight, model[0].bias), expected.detach())
    assert_close(nn.merge_lora(model)(x), expected.detach())
    assert model[0] is layer


def test_a_shared_layer_has_one_adapter_and_a_tied_weight_is_left_alone(normal, interpreted):
    shared, tied, x = nn.Linear(4, 4), nn.Linear(4, 4), normal(3, 4)
    tied.weight = shared.weight
    model = as_if_trained(nn.add_lora(nn.Sequential(shared, tied, shared), 2, targets=["0"]))
    assert model[0] is model[2] and model[1] is tied and len(trained(model)) == 2
    adapted = model(x)
    assert_close(nn.merge_lora(model)(x), adapted)


def test_an_adapters_dropout_follows_the_mode(normal, interpreted):
    model, x = nn.Sequential(layer := nn.Linear(5, 4)).eval(), normal(3, 5)
    as_if_trained(nn.add_lora(model, 2, dropout=1.0))
    assert model(x).tolist() != layer(x).tolist() == model.train()(x).tolist()


def test_a_mistake_changes_nothing(interpreted):
    model = nn.Sequential(nn.Linear(2, 2))
    for arguments, cause in [
        ({"rank": 0}, "rank"),
        ({"rank": 1, "dropout": 2}, "dropout"),
        ({"rank": 1, "targets": ["0", "q_proj"]}, "called q_proj"),
    ]:
        with pytest.raises(eg.ArgumentError, match=cause):
            nn.add_lora(model, **arguments)
    with pytest.raises(eg.ArgumentError, match="no adapters"):
        nn.merge_lora(model)
    assert list(trained(model)) == ["0.weight", "0.bias"]
    with pytest.raises(eg.ArgumentError, match="already"):
        nn.add_lora(nn.add_lora(model, 1), 1)
    with pytest.raises(eg.ArgumentError, match="no Linear"):
        nn.add_lora(nn.Embedding(2, 2), 1)
    with pytest.raises(eg.ArgumentError, match="lazy"):
        nn.add_lora(nn.Sequential(nn.LazyLinear(2)), 1)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_saved_model_has_its_adapters_merged_and_keeps_them(kind, tmp_path, interpreted):
    if kind == "llama":
        write_model(tmp_path, dtype=torch.bfloat16, num_hidden_layers=1)
        model = nn.add_lora(nn.Llama.from_pretrained(tmp_path, dtype="auto"), 2)
        assert len(trained(model)) == 2 * 7  # none for the output layer
    else:
        model = nn.GPT(48, 12, 8, 2, 1, tie=False, init_std=0.3).eval()
        model.lm_head.weight = model.wte.weight
        nn.add_lora(model, 2, targets=["c_proj", "lm_head"])
    names = list(as_if_trained(model).state_dict())
    model.save_pretrained(tmp_path)
    assert list(model.state_dict()) == names
    assert_logits_of(tmp_path, model)


@pytest.mark.slow
def test_frozen_weights_get_no_work_and_are_never_copied():
    model = nn.add_lora(nn.Llama(48, 12, 22, 1, 2, head_dim=10).to(eg.bfloat16), 2)
    frozen = {x.shape for x in model.parameters() if not x.requires_grad}
    traced, _ = Trainer(model, Recipe()).update.program.specialize((TOKENS, TOKENS), {})
    plan = plan_for(traced.computation, host(), {})
    written = {x.shape for kernel in plan.kernels for x in kernel.outputs}
    assert written >= {x.shape for x in trained(model).values()} and not written & frozen
