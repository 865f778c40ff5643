"""Optimizers, gradient clipping and rate schedules."""

from .nn.optim import (
    LAMB,
    SGD,
    Adam,
    AdamW,
    GradientAccumulator,
    GradScaler,
    Optimizer,
    clip_grad_norm,
    grad_norm,
    lamb_update,
    lr_scheduler,
    warmup_cosine,
)

__all__ = [
    "LAMB",
    "SGD",
    "Adam",
    "AdamW",
    "GradScaler",
    "GradientAccumulator",
    "Optimizer",
    "clip_grad_norm",
    "grad_norm",
    "lamb_update",
    "lr_scheduler",
    "warmup_cosine",
]
