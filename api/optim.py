"""Optimizers, gradient clipping and rate schedules."""

from .nn.optim import SGD, Adam, AdamW, Optimizer, clip_grad_norm, grad_norm, warmup_cosine

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "clip_grad_norm", "grad_norm", "warmup_cosine"]
