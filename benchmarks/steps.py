"""Whole training steps: forward, backward, clipping and AdamW."""

from collections.abc import Callable
from dataclasses import dataclass, field

import models
import numpy as np

ADAMW = {"lr": 1e-3, "betas": (0.9, 0.99), "weight_decay": 0.1}


def trained(model):
    return {name: x for name, x in model.named_parameters() if x.requires_grad}


class Training:
    """A subclass gives `model(library)` and `data()`."""

    initial_weights = staticmethod(models.initial_weights)

    def eingrad(self, device="cpu", dtype="float32"):
        """The function to time, and its arguments."""
        import eingrad as eg
        import eingrad.nn.functional as F

        model = self.model(eg)
        for name, parameter in trained(model).items():
            parameter.assign(self.initial_weights(name, parameter.shape))
        opt = eg.optim.AdamW(trained(model.to(device)).values(), **ADAMW)

        @eg.jit
        def step(inputs, targets):
            with eg.autocast(dtype):
                loss = F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())
            opt.step(eg.optim.clip_grad_norm(eg.gradients(loss, opt.params), 1.0))
            return loss

        return step, tuple(eg.tensor(x, device=device) for x in self.data())

    def torch(self, compiled, device="cpu", dtype="float32"):
        import torch
        import torch.nn.functional as F

        model = self.model(torch)
        for name, parameter in trained(model).items():
            parameter.data.copy_(torch.from_numpy(self.initial_weights(name, parameter.shape)))
        parameters = list(trained(model.to(device)).values())
        opt = torch.optim.AdamW(parameters, fused=True, **ADAMW)

        def loss_of(inputs, targets):
            with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
                return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())

        loss_of = torch.compile(loss_of) if compiled else loss_of

        def step(inputs, targets):
            opt.zero_grad()
            loss = loss_of(inputs, targets)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            opt.step()
            return loss.detach()

        return step, tuple(torch.tensor(x, device=device) for x in self.data())


@dataclass
class Step(Training):
    """Of a language model."""

    batch: int
    vocab: int
    context: int
    width: int
    heads: int
    layers: int
    options: dict = field(default_factory=dict)

    @property
    def is_gpt(self):
        return "hidden" not in self.options

    @property
    def tolerance(self):
        """For the losses. Each library draws its own dropout masks."""
        return 1e-2 if self.options.get("dropout") else 1e-3

    @property
    def comparable(self):
        """Of the losses. After three updates, other masks alone move mini's by 1% in standard deviation."""
        return slice(1 if self.options.get("dropout") else None)

    @property
    def flops(self):
        """Of the matrix products, forward and backward, with attention's masked half left out."""
        feed_forward = 8 * self.width if self.is_gpt else 3 * self.options["hidden"]
        per_token = self.layers * (4 * self.width + feed_forward + self.context) + self.vocab
        return 6 * self.batch * self.context * self.width * per_token

    @property
    def sizes(self):
        return self.vocab, self.context, self.width, self.heads, self.layers

    def data(self):
        tokens = np.random.default_rng(0).integers(self.vocab, size=(self.batch, self.context + 1))
        return tokens[:, :-1].copy(), tokens[:, 1:].copy()

    def model(self, library):
        if self.is_gpt and hasattr(library.nn, "GPT"):
            return library.nn.GPT(*self.sizes, **self.options)
        build = models.reference_gpt if self.is_gpt else models.llama
        return build(library, *self.sizes, **self.options)

    def jax(self):
        import jax_gpt

        return jax_gpt.training_step(self, ADAMW), self.data()


@dataclass
class ImageStep(Training):
    """Of a classifier of ImageNet's shape."""

    build: Callable
    batch: int
    multiply_adds: float  # for one image, forward
    tolerance = 1e-3
    comparable = slice(1)  # Adam's first updates turn rounding errors into whole steps

    @property
    def flops(self):
        return 6 * self.batch * self.multiply_adds

    def model(self, library):
        return self.build(library, 1000)

    def data(self):
        rng = np.random.default_rng(0)
        images = rng.standard_normal((self.batch, 3, 224, 224), np.float32)
        return images, rng.integers(1000, size=self.batch)


STEPS = {
    "char": Step(12, 65, 64, 128, 4, 4),
    "mini": Step(8, 65, 256, 384, 6, 6, {"dropout": 0.2}),
    "gpt2": Step(4, 50257, 64, 768, 12, 12, {"bias": True}),
    "llama": Step(7, 1003, 101, 260, 5, 3, {"hidden": 691}),
    "long": Step(1, 65, 2048, 256, 4, 2),
    # The images need no gradient, which saves a third of the first layer's work.
    "resnet": ImageStep(models.resnet18, 16, 1.814e9 - 0.118e9 / 3),
    "vit": ImageStep(models.vit, 8, 1.254e9 - 0.029e9 / 3),
}
GPTS = ("char", "mini", "gpt2")  # those that have shipped tuning records, and a JAX twin
GPU_STEP = Step(16, 50257, 1024, 768, 12, 12, {"bias": True})  # GPT-2 124M
