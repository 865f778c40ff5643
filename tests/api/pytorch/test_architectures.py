"""transformers' models through the `torch.compile` backend: trained, in its `Trainer`, and generating."""

import copy

import pytest
import torch
from architectures import ARCHITECTURES, build, text, tokens

import eingrad as eg


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    eg.backend_report(clear=True)


def assert_near(actual, expected, tolerance=2e-4):
    """Sums lose digits in proportion to their terms, for which the largest element stands."""
    assert actual.keys() == expected.keys()
    floor = 1e-3 * max(x.abs().max().item() for x in expected.values())
    for name, x in expected.items():
        margin = tolerance * max(x.abs().max().item(), floor)
        torch.testing.assert_close({name: actual[name]}, {name: x}, atol=margin, rtol=0)


def step(model, call, batch):
    """One of SGD. Returns the outputs and the gradients."""
    model.zero_grad()
    output = call(**batch)
    output.loss.backward()
    slopes = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    torch.optim.SGD(model.parameters(), 0.01).step()
    results = {name: y for name, y in output.items() if isinstance(y, torch.Tensor)}
    return results, slopes


def assert_trains_as_eager(model, batches, **options):
    twin = copy.deepcopy(model)
    compiled = torch.compile(model, backend="eingrad", **options)
    for batch in batches:
        for actual, expected in zip(
            step(model, compiled, batch), step(twin, twin, batch), strict=True
        ):
            assert_near(actual, expected)
    assert_near(*({k: x.double() for k, x in m.state_dict().items()} for m in (model, twin)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_trains_as_in_eager(name):
    model, batch = build(name)
    assert_trains_as_eager(model, [batch(), batch()])
    report = eg.backend_report()
    left = {fallback.operator for fallback in report.fallbacks}
    assert report.programs and left <= {"higher_order.autograd_function_apply"}, str(report)


@pytest.mark.bulk
def test_a_checkpointed_decoder_trains_on_lengths_that_change():
    model, _ = build("LlamaForCausalLM", num_hidden_layers=1)
    model.gradient_checkpointing_enable()
    batches = [{"input_ids": (ids := tokens(3, n)), "labels": ids} for n in (9, 14, 11)]
    assert_trains_as_eager(model, batches, dynamic=True)
    assert not eg.backend_report().fallbacks


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True])
def test_the_trainer(bf16, tmp_path):
    from transformers import Trainer, TrainingArguments

    def trained(backend):
        model, _ = build("LlamaForCausalLM")
        if backend:
            model.compile(backend=backend)
        rows = [{key: x[k] for key, x in text().items()} for k in (0, 1, 2) * 6]
        settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
        settings |= {"learning_rate": 0.1, "optim": "sgd", "use_cpu": True, "bf16": bf16}
        trainer = Trainer(model, TrainingArguments(tmp_path, **settings), None, rows, rows)
        loss = trainer.train().training_loss
        return model.state_dict(), {"losses": torch.tensor([loss, trainer.evaluate()["eval_loss"]])}

    for actual, expected in zip(trained("eingrad"), trained(None), strict=True):
        assert_near(actual, expected, 1e-2 if bf16 else 2e-4)
    report = eg.backend_report()
    assert report.programs and not report.fallbacks, str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LlamaForCausalLM", {}),
        ("LlamaForCausalLM", {"cache_implementation": "static"}),
        ("GPT2LMHeadModel", {"num_beams": 2}),
        ("T5ForConditionalGeneration", {}),
    ],
)
def test_generate(name, options):
    model, _ = build(name)
    options = options | {
        "max_new_tokens": 12,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    prompts = [tokens(2, 5), tokens(2, 7)]
    expected = [model.eval().generate(ids, **options) for ids in prompts]
    model.compile(backend="eingrad")
    for ids, wanted in zip(prompts, expected, strict=True):
        output = model.generate(ids, **options)
        assert torch.equal(output.sequences, wanted.sequences)
        assert_near(*(dict(enumerate(own.logits)) for own in (output, wanted)))
    report = eg.backend_report()
    assert report.programs and not report.fallbacks, str(report)
