"""Optimizers, gradient clipping and rate schedules, under the name that they have in PyTorch."""

from .nn import optim as _optim
from .nn.optim import *  # noqa: F403

globals()["__all__"] = vars(_optim)["__all__"]
