"""Optimizers, gradient clipping and rate schedules."""

from .adam import Adam, AdamW
from .clipping import clip_grad_norm, grad_norm
from .optimizer import Optimizer
from .rates import warmup_cosine
from .sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "clip_grad_norm", "grad_norm", "warmup_cosine"]
