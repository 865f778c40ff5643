"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from .. import ops
from ..base.errors import ArgumentError, ShapeError
from ..ops.axes import sizes_of
from ..tracing.tensor import Tensor
from .layers import parameter
from .module import Module


class _Affine(Module):
    """A weight of ones and a bias of zeros, if they are wanted."""

    def __init__(
        self, shape: Sequence[int], weight: bool, bias: bool, device: object, dtype: object
    ) -> None:
        self.weight = parameter(shape, 1.0, device, dtype) if weight else None
        self.bias = parameter(shape, 0.0, device, dtype) if weight and bias else None


class LayerNorm(_Affine):
    """Gives the last axes a mean of 0 and a variance of 1, then scales and shifts them."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: object = None,
        dtype: object = None,
    ) -> None:
        self.normalized_shape, self.eps = sizes_of([normalized_shape]), eps
        super().__init__(self.normalized_shape, elementwise_affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return ops.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Affine):
    """Divides the last axes by their root mean square, then scales them."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: object = None,
        dtype: object = None,
    ) -> None:
        self.normalized_shape, self.eps = sizes_of([normalized_shape]), eps
        super().__init__(self.normalized_shape, elementwise_affine, False, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return ops.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Affine):
    """Normalises each group of channels of each sample, then scales and shifts each channel."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: object = None,
        dtype: object = None,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ArgumentError(f"{num_channels} channels cannot form {num_groups} groups")
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        super().__init__((num_channels,), affine, True, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return ops.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _Tracking(_Affine):
    """A norm that may keep running statistics, to use outside training."""

    _ranks: ClassVar[tuple[int, ...]]
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init_subclass__(cls, ranks: tuple[int, ...] = ()) -> None:
        if ranks:
            cls._ranks = ranks

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: object = None,
        dtype: object = None,
    ) -> None:
        super().__init__((num_features,), affine, True, device, dtype)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.track_running_stats = track_running_stats
        buffers = {
            "running_mean": ops.zeros(num_features, dtype=dtype, device=device),
            "running_var": ops.ones(num_features, dtype=dtype, device=device),
            "num_batches_tracked": ops.zeros((), dtype="int64", device=device),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer if track_running_stats else None)

    def _apply(
        self, norm: Callable[..., Tensor], x: Tensor, momentum: Any, from_input: bool, tracks: bool
    ) -> Tensor:
        if len(x.shape) not in self._ranks:
            raise ShapeError(
                f"{type(self).__name__} takes a tensor of rank "
                f"{' or '.join(map(str, self._ranks))}, not {x.shape}"
            )
        running = (self.running_mean, self.running_var) if tracks else (None, None)
        return norm(x, *running, self.weight, self.bias, from_input, momentum, self.eps)


class _BatchNorm(_Tracking):
    def forward(self, input: Tensor) -> Tensor:
        """With a momentum of None, the running statistics are plain averages."""
        count = self.num_batches_tracked if self.training and self.track_running_stats else None
        momentum: Any = self.momentum or 0.0
        if count is not None and self.momentum is None:
            momentum = 1 / (count + 1)
        from_input = self.training or self.running_mean is None
        tracks = self.track_running_stats or not self.training
        result = self._apply(ops.batch_norm, input, momentum, from_input, tracks)
        if count is not None:
            count.add_(1)
        return result


class _InstanceNorm(_Tracking):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: object = None,
        dtype: object = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        if len(input.shape) == self._ranks[0] - 1:
            return self.forward(input[None])[0]
        from_input = self.training or not self.track_running_stats
        return self._apply(ops.instance_norm, input, self.momentum or 0.0, from_input, True)


# fmt: off
class BatchNorm1d(_BatchNorm, ranks=(2, 3)):
    """Normalises each channel of (batch, channel) or (batch, channel, length) over the batch."""
class BatchNorm2d(_BatchNorm, ranks=(4,)):
    """Normalises each channel of (batch, channel, height, width) over the batch."""
class BatchNorm3d(_BatchNorm, ranks=(5,)):
    """Normalises each channel of (batch, channel, depth, height, width) over the batch."""
class InstanceNorm1d(_InstanceNorm, ranks=(3,)):
    """Normalises each channel of each sample over the last axis."""
class InstanceNorm2d(_InstanceNorm, ranks=(4,)):
    """Normalises each channel of each sample over the last two axes."""
class InstanceNorm3d(_InstanceNorm, ranks=(5,)):
    """Normalises each channel of each sample over the last three axes."""
# fmt: on


class AdaILN(Module):
    """Mixes instance and layer normalisation, then applies each sample's `gamma` and `beta`.

    This is the adaptive layer-instance norm of Kim et al., 2019. `rho` is the learned share of
    instance norm in each channel, and counts as far as it lies in [0, 1].

    >>> nn.AdaILN(3)(eg.randn(2, 3, 4, 4), gamma=eg.ones(2, 3), beta=eg.zeros(2, 3)).shape
    (2, 3, 4, 4)
    """

    def __init__(self, num_features: int, eps: float = 1e-5, rho: float = 0.9) -> None:
        self.eps, self.rho = eps, parameter((num_features,), rho)

    def forward(self, input: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        return ops.instance_layer_norm(input, self.rho.clamp(0, 1), gamma, beta, self.eps)


class ILN(Module):
    """Mixes instance and layer normalisation as `AdaILN` does, with a learned `gamma` and `beta`.

    >>> abs(nn.ILN(3)(5 + eg.randn(2, 3, 4, 4)).mean().item()) < 1e-5
    True
    """

    def __init__(self, num_features: int, eps: float = 1e-5, rho: float = 0.0) -> None:
        self.eps = eps
        self.rho, self.gamma, self.beta = (
            parameter((num_features,), value) for value in (rho, 1.0, 0.0)
        )

    def forward(self, input: Tensor) -> Tensor:
        return ops.instance_layer_norm(input, self.rho.clamp(0, 1), self.gamma, self.beta, self.eps)
