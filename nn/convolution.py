"""Convolution layers."""

from __future__ import annotations

import math
from typing import Any

from .. import ops
from ..dsl.errors import ArgumentError
from ..ops.axes import per_axis
from ..ops.convolution import Sizes
from ..runtime.tensor import Tensor
from .layers import fan_in_uniform
from .module import Module


class _Convolution(Module):
    rank: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        device: object = None,
        dtype: object = None,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ArgumentError(
                f"{in_channels} and {out_channels} channels cannot form {groups} groups"
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis(kernel_size, self.rank, "kernel_size")
        self.stride, self.padding, self.dilation = stride, padding, dilation
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight = fan_in_uniform(shape, math.prod(shape[1:]), device, dtype)
        self.bias = fan_in_uniform(shape[:1], math.prod(shape[1:]), device, dtype) if bias else None

    def forward(self, input: Tensor) -> Any:
        convolve = (ops.conv1d, ops.conv2d, ops.conv3d)[self.rank - 1]
        return convolve(
            input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups
        )


class Conv1d(_Convolution):
    rank = 1


class Conv2d(_Convolution):
    rank = 2


class Conv3d(_Convolution):
    rank = 3
