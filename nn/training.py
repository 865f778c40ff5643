"""Trains a language model on a corpus, one compiled program per step."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from .. import ops
from ..base.errors import NotFiniteError
from ..tracing.autocast import autocast
from ..tracing.differentiate import gradients
from ..tracing.function import jit
from ..tracing.tensor import Tensor, portable
from .distributed import World
from .fitting import in_mode
from .module import Module
from .optim import AdamW, GradScaler, clip_grad_norm, grad_norm, warmup_cosine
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
    """`update(tokens, targets)` is the compiled step; `step` feeds it this process's part of a batch."""

    def __init__(self, model: Module, recipe: Recipe, world: World | None = None) -> None:
        self.world = world or World()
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
        self._gradient_norm = portable(ops.zeros(()))
        self.update: Any = self.world.step(self.optimizer.params, self._slopes, self._apply)
        # With several processes, the step is two programs, and this is the one that takes the time.
        self.compiled_part: Any = getattr(self.update, "fill", self.update)
        self._summed_loss = jit(lambda tokens, targets: self._loss(tokens, targets, "sum"))

    def _loss(self, tokens: Tensor, targets: Tensor, reduction: str) -> Any:
        with autocast(self.recipe.dtype):
            return ops.cross_entropy(
                self.model(tokens).flatten(0, 1), targets.flatten(), reduction=reduction
            )

    def _slopes(self, tokens: Tensor, targets: Tensor) -> Any:
        loss, scaler = self._loss(tokens, targets, "mean"), self.scaler
        grads = gradients(scaler.scale(loss) if scaler else loss, self.optimizer.params)
        return loss, scaler.unscale(grads) if scaler else grads

    def _apply(self, grads: Any) -> None:
        self._gradient_norm.assign(grad_norm(grads))
        grads = clip_grad_norm(grads, self.recipe.clip) if self.recipe.clip else grads
        if self.scaler:
            self.scaler.step(self.optimizer, grads)
        else:
            self.optimizer.step(grads)

    def batch(self, corpus: Corpus) -> list[Any]:
        """This process's part of the next one."""
        whole = corpus.training_batch(self.recipe.batch, self.recipe.seed, self.steps_done)
        return list(map(self.world.part_of, whole))

    def step(self, corpus: Corpus) -> float:
        """Train on the next batch, and return its loss."""
        recipe, batch = self.recipe, self.batch(corpus)
        self.optimizer.lr = warmup_cosine(
            self.steps_done, recipe.steps, recipe.warmup, recipe.lr, recipe.min_lr
        )
        self.steps_done += 1
        try:
            loss = float(self.update(*batch))
        except NotFiniteError as error:
            raise NotFiniteError(
                f"at step {self.steps_done}, {error.message}", error.origin
            ) from error
        if not math.isfinite(loss):
            raise NotFiniteError(f"the loss became {loss} at step {self.steps_done}")
        # A scaler expects to overflow now and then, and skips those steps, until its scale is gone.
        if not math.isfinite(self._gradient_norm) and not (
            self.scaler and self.scaler.get_scale() >= 1
        ):
            raise NotFiniteError(f"a gradient is not finite at step {self.steps_done}")
        return loss

    def validation_loss(self, corpus: Corpus, most_batches: int | None = None) -> float:
        """The mean loss per token of the validation text, or of a sample of it."""
        total, count = 0.0, 0
        with in_mode(self.model, training=False):
            for batch in corpus.validation_batches(self.recipe.batch, most_batches):
                tokens, targets = map(self.world.part_of, batch)
                total += float(self._summed_loss(tokens, targets))
                count += int((targets != IGNORED).sum())
        total, counted = self.world.total(total, count)
        return total / counted
