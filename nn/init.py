"""Fills parameters in place."""

from __future__ import annotations

from ..ops import normal_, uniform_
from ..runtime.tensor import Tensor

__all__ = ["constant_", "normal_", "ones_", "uniform_", "zeros_"]


def constant_(tensor: Tensor, val: float) -> Tensor:
    return tensor.assign(val)


def zeros_(tensor: Tensor) -> Tensor:
    return tensor.assign(0)


def ones_(tensor: Tensor) -> Tensor:
    return tensor.assign(1)
