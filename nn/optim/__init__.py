"""Optimizers, gradient clipping and rate schedules."""

from . import lr_scheduler as lr_scheduler
from .accumulation import GradientAccumulator as GradientAccumulator
from .adam import Adam as Adam, AdamW as AdamW
from .clipping import clip_grad_norm as clip_grad_norm, grad_norm as grad_norm
from .lamb import LAMB as LAMB, lamb_update as lamb_update
from .muon import Muon as Muon
from .optimizer import Optimizer as Optimizer
from .rates import warmup_cosine as warmup_cosine
from .scaling import GradScaler as GradScaler
from .sgd import SGD as SGD

# Type checkers go by `name as name`, and would take an `__all__` that is computed for an empty one.
globals()["__all__"] = ["lr_scheduler"] + [
    name for name, value in globals().items() if callable(value)
]
