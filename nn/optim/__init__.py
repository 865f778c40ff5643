"""Optimizers, gradient clipping and rate schedules."""

from . import lr_scheduler
from .accumulation import GradientAccumulator
from .adam import Adam, AdamW
from .clipping import clip_grad_norm, grad_norm
from .lamb import LAMB, lamb_update
from .optimizer import Optimizer
from .rates import warmup_cosine
from .scaling import GradScaler
from .sgd import SGD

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
