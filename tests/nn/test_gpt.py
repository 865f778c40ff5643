import numpy as np
import pytest
import torch
from models import reference_gpt
from support import assert_close
from tiers import mostly_slow

import eingrad as eg
import eingrad.nn.functional as F
from eingrad import nn, optim
from eingrad.nn.text import Corpus, python_reference
from eingrad.nn.training import Recipe, Trainer

DEFAULT = {"vocab": 65, "context": 64, "width": 128, "heads": 4, "layers": 4}
AWKWARD = {"vocab": 37, "context": 19, "width": 42, "heads": 3, "layers": 2, "bias": True}
LONG = {"vocab": 11, "context": 300, "width": 32, "heads": 2, "layers": 1}  # scores are recomputed


def twins(config):
    model, reference = nn.GPT(**config), reference_gpt(torch, **config)
    reference.load_state_dict(
        {name: torch.from_dlpack(x) for name, x in model.state_dict().items()}
    )
    return model, reference


def reference_loss(reference, tokens, targets):
    logits = reference(torch.from_numpy(tokens))
    return torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), torch.from_numpy(targets).flatten()
    )


@pytest.mark.parametrize(
    ("config", "batch"), mostly_slow([(AWKWARD, 5), (DEFAULT, 12), (LONG, 2)], 2)
)
def test_loss_and_every_gradient_match_pytorch(config, batch):
    model, reference = twins(config)
    tokens, targets = np.random.default_rng(0).integers(
        config["vocab"], size=(2, batch, config["context"])
    )

    @eg.jit
    def loss_and_gradients(tokens, targets):
        loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        return loss, eg.gradients(loss, model.parameters())

    loss, gradients = loss_and_gradients(tokens, targets)
    expected = reference_loss(reference, tokens, targets)
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), abs=1e-4)
    for (name, _), gradient in zip(model.named_parameters(), gradients, strict=True):
        assert_close(gradient, reference.get_parameter(name).grad, 1e-4)


def test_twenty_steps_follow_pytorch():
    corpus, recipe = Corpus(python_reference(), 64), Recipe(steps=20, warmup=5)
    model, reference = twins(DEFAULT | {"vocab": corpus.vocabulary.size})
    trainer = Trainer(model, recipe)
    groups = [
        {
            "params": [p for p in reference.parameters() if (p.ndim > 1) == is_matrix],
            "weight_decay": 0.1 * is_matrix,
        }
        for is_matrix in (True, False)
    ]
    opt = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    losses = []
    for step in range(recipe.steps + 1):
        for group in opt.param_groups:
            group["lr"] = optim.warmup_cosine(step, recipe.steps, recipe.warmup, 1e-3, 1e-4)
        opt.zero_grad()
        expected = reference_loss(
            reference, *corpus.training_batch(recipe.batch, recipe.seed, step)
        )
        expected.backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        opt.step()
        losses.append(trainer.step(corpus))
        assert losses[-1] == pytest.approx(expected.item(), abs=1e-4)
    assert losses[-1] < losses[0] - 1


def test_initial_weights():
    model = nn.GPT(**DEFAULT, bias=True)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            assert (parameter.numpy() == name.endswith("weight")).all()
        else:
            std = 0.02 / 8**0.5 if "c_proj" in name else 0.02
            assert parameter.numpy().std() == pytest.approx(std, rel=0.03)


@pytest.mark.bulk
def test_runs_repeat_bit_for_bit_with_dropout():
    def losses(seed):
        eg.manual_seed(seed)
        corpus = Corpus("to be or not to be " * 40, AWKWARD["context"])
        trainer = Trainer(nn.GPT(**AWKWARD, dropout=0.3), Recipe())
        return [trainer.step(corpus) for _ in range(3)]

    assert losses(1) == losses(1) != losses(2)


def test_bad_sizes_are_named():
    with pytest.raises(eg.ArgumentError, match="multiple of the number of heads"):
        nn.GPT(10, 8, 10, 3, 1)
    with pytest.raises(eg.ShapeError, match="context of 19"):
        nn.GPT(**AWKWARD)(np.zeros((1, 20), np.int64))
