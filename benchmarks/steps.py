"""Whole training steps: forward, backward, clipping and AdamW."""

from dataclasses import dataclass, field

import models
import numpy as np

ADAMW = {"lr": 1e-3, "betas": (0.9, 0.99), "weight_decay": 0.1}


@dataclass
class Step:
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

    def eingrad(self, device="cpu", dtype="float32"):
        """The function to time, and its arguments."""
        import eingrad as eg
        import eingrad.nn.functional as F

        build = eg.nn.GPT if self.is_gpt else lambda *a, **k: models.llama(eg, *a, **k)
        model = build(*self.sizes, **self.options)
        for name, parameter in model.named_parameters():
            parameter.assign(models.initial_weights(name, parameter.shape))
        opt = eg.optim.AdamW(model.to(device).parameters(), **ADAMW)

        @eg.jit
        def step(tokens, targets):
            with eg.autocast(dtype):
                loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
            opt.step(eg.optim.clip_grad_norm(eg.gradients(loss, opt.params), 1.0))
            return loss

        return step, tuple(eg.tensor(x, device=device) for x in self.data())

    def torch(self, compiled, device="cpu", dtype="float32"):
        import torch
        import torch.nn.functional as F

        build = models.reference_gpt if self.is_gpt else models.llama
        model = build(torch, *self.sizes, **self.options)
        for name, parameter in model.named_parameters():
            parameter.data.copy_(torch.from_numpy(models.initial_weights(name, parameter.shape)))
        opt = torch.optim.AdamW(model.to(device).parameters(), fused=True, **ADAMW)

        def loss_of(tokens, targets):
            with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
                return F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())

        loss_of = torch.compile(loss_of) if compiled else loss_of

        def step(tokens, targets):
            opt.zero_grad()
            loss = loss_of(tokens, targets)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            opt.step()
            return loss.detach()

        return step, tuple(torch.tensor(x, device=device) for x in self.data())

    def jax(self):
        import jax_gpt

        return jax_gpt.training_step(self, ADAMW), self.data()


STEPS = {
    "char": Step(12, 65, 64, 128, 4, 4),
    "mini": Step(8, 65, 256, 384, 6, 6, {"dropout": 0.2}),
    "gpt2": Step(4, 50257, 64, 768, 12, 12, {"bias": True}),
    "llama": Step(7, 1003, 101, 260, 5, 3, {"hidden": 691}),
    "long": Step(1, 65, 2048, 256, 4, 2),
}
GPTS = ("char", "mini", "gpt2")  # those that have shipped tuning records, and a JAX twin
GPU_STEP = Step(16, 50257, 1024, 768, 12, 12, {"bias": True})  # GPT-2 124M
