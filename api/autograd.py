"""PyTorch's `autograd.backward` and `autograd.grad`."""

from .tracing.autograd.entry import backward as backward, grad as grad

__all__ = ["backward", "grad"]
