"""The training loop, set up for a language model on a corpus."""

from __future__ import annotations

from dataclasses import dataclass

from .. import ops
from ..dsl.ir.primitives import Array
from ..tracing.autocast import autocast
from ..tracing.function import jit
from ..tracing.tensor import Tensor
from .distributed import World
from .loop import TrainingLoop
from .module import Module, in_mode
from .optim import AdamW, GradScaler, warmup_cosine
from .text import IGNORED, Corpus


@dataclass(frozen=True)
class Recipe:
    """Holds a `Trainer`'s settings, which are those of `eingrad train`'s flags of the same names.

    >>> from eingrad.nn.training import Recipe
    >>> Recipe(steps=100, warmup=10, lr=0.5).rate(step=4)
    0.25
    """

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

    def rate(self, step: int) -> float:
        """Give the learning rate of a step, counted from 0."""
        return warmup_cosine(step, self.steps, self.warmup, self.lr, self.min_lr)


class Trainer(TrainingLoop):
    """Trains a model from tokens to logits to predict the next token, with AdamW, by a `Recipe`.

    >>> from eingrad.nn.text import Corpus
    >>> from eingrad.nn.training import Recipe, Trainer
    >>> corpus = Corpus("abc" * 50, context=4)
    >>> trainer = Trainer(nn.Embedding(3, 3), Recipe(lr=0.5, warmup=0))
    >>> before = trainer.validation_loss(corpus)
    >>> losses = [trainer.step(corpus) for _ in range(5)]
    >>> trainer.validation_loss(corpus) < before / 2
    True
    """

    def __init__(self, model: Module, recipe: Recipe, world: World | None = None) -> None:
        self.recipe = recipe
        parameters = list(model.parameters())
        groups = [
            {"params": [p for p in parameters if p.ndim > 1]},
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
        super().__init__(
            model,
            AdamW(
                groups, recipe.lr, (recipe.beta1, recipe.beta2), weight_decay=recipe.weight_decay
            ),
            self._token_loss,
            schedule=recipe.rate,
            clip=recipe.clip or None,
            scaler=GradScaler() if recipe.dtype == "float16" else None,
            world=world or World(),
        )
        self._summed_loss = jit(lambda tokens, targets: self._token_loss(tokens, targets, "sum"))

    def _token_loss(self, tokens: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
        with autocast(self.recipe.dtype):
            return ops.cross_entropy(
                self.model(tokens).flatten(0, 1), targets.flatten(), reduction=reduction
            )

    def batch(self, corpus: Corpus) -> tuple[Array, Array]:
        """Give the tokens and targets that the next step trains on."""
        return corpus.training_batch(self.recipe.batch, self.recipe.seed, self.progress.step)

    def step(self, corpus: Corpus) -> float:
        """Train on the next batch, and return its loss."""
        return self.train_on(self.batch(corpus))

    def validation_loss(self, corpus: Corpus, most_batches: int | None = None) -> float:
        """Compute the mean loss per token of the validation text, or of a sample of it."""
        total, count = 0.0, 0
        with in_mode(self.model, training=False):
            for batch in corpus.validation_batches(self.recipe.batch, most_batches):
                tokens, targets = map(self.world.part_of, batch)
                total += float(self._summed_loss(tokens, targets))
                count += int((targets != IGNORED).sum())
        total, counted = self.world.total(total, count)
        return total / counted
