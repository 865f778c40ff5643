"""What PyTorch's scripts ask about GPUs."""

from .base.errors import Error
from .runtime.registry import as_device

__all__ = ["is_available", "synchronize"]


def is_available() -> bool:
    """Tell whether there is a GPU that eingrad can use."""
    try:
        as_device("cuda")
    except Error:
        return False
    return True


def synchronize(device: object = None) -> None:
    """Wait for the work on a GPU to end, and raise any fault that it has met."""
    as_device(f"cuda:{device}" if isinstance(device, int) else device or "cuda").synchronize()
