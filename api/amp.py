"""Mixed precision, under the names that it has in PyTorch."""

from typing import Any

from .nn.optim import scaling
from .tracing.autocast import autocast as autocast

__all__ = ["GradScaler", "autocast"]


class GradScaler(scaling.GradScaler):
    """`optim.GradScaler`, with PyTorch's first argument. Its state follows the program to any device."""

    def __init__(self, device: object = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
