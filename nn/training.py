"""Trains a language model on a corpus, one compiled program per step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .. import ops
from ..runtime.autocast import autocast
from ..runtime.differentiate import gradients
from ..runtime.function import jit
from ..runtime.tensor import Tensor
from .fitting import in_mode
from .module import Module
from .optim import AdamW, GradScaler, clip_grad_norm, warmup_cosine
from .text import IGNORED, Corpus


@dataclass(frozen=True)
class Recipe:
    steps: int = 2000
    batch: int = 12
    lr: float = 1e-3
    min_lr: float = 1e-4
    warmup: int = 100
    beta1: float = 0.9
    beta2: float = 0.99
    weight_decay: float = 0.1  # on matrices only
    clip: float = 1.0  # 0 for none
    seed: int = 0
    dtype: str = "float32"  # of the products; weights are always kept in float32


class Trainer:
    """`update(tokens, targets)` is the compiled step; `step` feeds it."""

    def __init__(self, model: Module, recipe: Recipe) -> None:
        self.model, self.recipe, self.steps_done = model, recipe, 0
        parameters = list(model.parameters())
        groups = [
            {"params": [p for p in parameters if p.ndim > 1]},
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = AdamW(
            groups, recipe.lr, (recipe.beta1, recipe.beta2), weight_decay=recipe.weight_decay
        )
        self.scaler = GradScaler() if recipe.dtype == "float16" else None
        self.update = jit(self._update)
        self._summed_loss = jit(lambda tokens, targets: self._loss(tokens, targets, "sum"))

    def _loss(self, tokens: Tensor, targets: Tensor, reduction: str) -> Any:
        with autocast(self.recipe.dtype):
            return ops.cross_entropy(
                self.model(tokens).flatten(0, 1), targets.flatten(), reduction=reduction
            )

    def _update(self, tokens: Tensor, targets: Tensor) -> Any:
        loss, optimizer, scaler = self._loss(tokens, targets, "mean"), self.optimizer, self.scaler
        grads: Any = gradients(scaler.scale(loss) if scaler else loss, optimizer.params)
        grads = scaler.unscale(grads) if scaler else grads
        grads = clip_grad_norm(grads, self.recipe.clip) if self.recipe.clip else grads
        if scaler:
            scaler.step(optimizer, grads)
        else:
            optimizer.step(grads)
        return loss

    def step(self, corpus: Corpus) -> float:
        """Train on the next batch, and return its loss."""
        recipe = self.recipe
        self.optimizer.lr = warmup_cosine(
            self.steps_done, recipe.steps, recipe.warmup, recipe.lr, recipe.min_lr
        )
        loss = self.update(*corpus.training_batch(recipe.batch, recipe.seed, self.steps_done))
        self.steps_done += 1
        return float(loss)

    def validation_loss(self, corpus: Corpus, most_batches: int | None = None) -> float:
        """The mean loss per character of the validation text, or of a sample of it."""
        total, count = 0.0, 0
        with in_mode(self.model, training=False):
            for tokens, targets in corpus.validation_batches(self.recipe.batch, most_batches):
                total += float(self._summed_loss(tokens, targets))
                count += int((targets != IGNORED).sum())
        return total / count
