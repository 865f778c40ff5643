"""Convolution layers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import ClassVar

from .. import ops
from ..base.errors import ArgumentError
from ..ops.axes import Sizes, per_axis
from ..ops.convolution import margins
from ..tracing.tensor import Tensor
from .layers import fan_in_uniform
from .module import Module

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class _Convolution(Module):
    _rank: ClassVar[int]
    out_channels: int

    def __init_subclass__(cls, rank: int = 0) -> None:
        if rank:
            cls._rank = rank

    def _add_weights(
        self,
        channels: tuple[int, int],
        kernel_size: Sizes,
        groups: int,
        bias: bool,
        device: object,
        dtype: object,
    ) -> None:
        if groups < 1 or any(count % groups for count in channels):
            raise ArgumentError(
                f"{channels[0]} and {channels[1]} channels cannot form {groups} groups"
            )
        self.kernel_size, self.groups = per_axis(kernel_size, self._rank, "kernel_size"), groups
        shape = (channels[0], channels[1] // groups, *self.kernel_size)
        fan_in = math.prod(shape[1:])
        self.weight = fan_in_uniform(shape, fan_in, device, dtype)
        self.bias = fan_in_uniform((self.out_channels,), fan_in, device, dtype) if bias else None


class _Conv(_Convolution):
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
        padding_mode: str = "zeros",
        device: object = None,
        dtype: object = None,
    ) -> None:
        if padding_mode not in _PADDING_MODES:
            raise ArgumentError(
                f"padding_mode must be one of {', '.join(_PADDING_MODES)}, not {padding_mode!r}"
            )
        self.in_channels, self.out_channels = in_channels, out_channels
        self.stride = per_axis(stride, self._rank, "stride")
        self.dilation = per_axis(dilation, self._rank, "dilation")
        self.padding, self.padding_mode = padding, padding_mode
        channels = (out_channels, in_channels)
        self._add_weights(channels, kernel_size, groups, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            spans = tuple(
                d * (k - 1) + 1 for d, k in zip(self.dilation, self.kernel_size, strict=True)
            )
            pairs = list(zip(*margins(padding, spans, self.stride), strict=True))
            input = ops.pad(input, [n for pair in reversed(pairs) for n in pair], self.padding_mode)
            padding = 0
        convolve: Callable[..., Tensor] = getattr(ops, f"conv{self._rank}d")
        return convolve(
            input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )


class _ConvTranspose(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        *,
        device: object = None,
        dtype: object = None,
    ) -> None:
        self.in_channels, self.out_channels = in_channels, out_channels
        self.stride, self.padding = stride, padding
        self.output_padding, self.dilation = output_padding, dilation
        channels = (in_channels, out_channels)
        self._add_weights(channels, kernel_size, groups, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        convolve: Callable[..., Tensor] = getattr(ops, f"conv_transpose{self._rank}d")
        return convolve(
            input,
            self.weight,
            self.bias,
            self.stride,
            self.padding,
            self.output_padding,
            self.groups,
            self.dilation,
        )


# fmt: off
class Conv1d(_Conv, rank=1):
    """Convolves (batch, channel, length) with learned filters."""
class Conv2d(_Conv, rank=2):
    """Convolves (batch, channel, height, width) with learned filters."""
class Conv3d(_Conv, rank=3):
    """Convolves (batch, channel, depth, height, width) with learned filters."""
class ConvTranspose1d(_ConvTranspose, rank=1):
    """Applies the transpose of a convolution to (batch, channel, length)."""
class ConvTranspose2d(_ConvTranspose, rank=2):
    """Applies the transpose of a convolution to (batch, channel, height, width)."""
class ConvTranspose3d(_ConvTranspose, rank=3):
    """Applies the transpose of a convolution to (batch, channel, depth, height, width)."""
# fmt: on
