"""The basic layers. Each keeps PyTorch's arguments, parameter names and initial distributions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .. import ops
from ..ops.activations import require_probability
from ..ops.axes import sizes_of
from ..runtime.tensor import Tensor
from .module import Module, Parameter


def parameter(
    shape: Sequence[int], fill: float = 0.0, device: object = None, dtype: object = None
) -> Parameter:
    return Parameter(ops.full(shape, fill, dtype=dtype or "float32", device=device))


def fan_in_uniform(shape: Sequence[int], fan_in: int, device: object, dtype: object) -> Parameter:
    result, bound = parameter(shape, 0.0, device, dtype), 1 / math.sqrt(fan_in or 1)
    ops.uniform_(result, -bound, bound)
    return result


class Linear(Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: object = None,
        dtype: object = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = fan_in_uniform((out_features, in_features), in_features, device, dtype)
        self.bias = fan_in_uniform((out_features,), in_features, device, dtype) if bias else None

    def forward(self, input: Tensor) -> Any:
        return ops.linear(input, self.weight, self.bias)


class Embedding(Module):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: object = None,
        dtype: object = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim, self.padding_idx = (
            num_embeddings,
            embedding_dim,
            padding_idx,
        )
        self.weight = parameter((num_embeddings, embedding_dim), 0.0, device, dtype)
        ops.normal_(self.weight)
        if padding_idx is not None:
            self.weight[padding_idx] = 0

    def forward(self, input: Tensor) -> Any:
        return ops.embedding(input, self.weight, self.padding_idx)


class LayerNorm(Module):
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
        self.weight = (
            parameter(self.normalized_shape, 1.0, device, dtype) if elementwise_affine else None
        )
        self.bias = (
            parameter(self.normalized_shape, 0.0, device, dtype)
            if elementwise_affine and bias
            else None
        )

    def forward(self, input: Tensor) -> Any:
        return ops.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: object = None,
        dtype: object = None,
    ) -> None:
        self.normalized_shape, self.eps = sizes_of([normalized_shape]), eps
        self.weight = (
            parameter(self.normalized_shape, 1.0, device, dtype) if elementwise_affine else None
        )

    def forward(self, input: Tensor) -> Any:
        return ops.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class Dropout(Module):
    def __init__(self, p: float = 0.5) -> None:
        require_probability(p)
        self.p = p

    def forward(self, input: Tensor) -> Any:
        return ops.dropout(input, self.p) if self.training and self.p else input


class GELU(Module):
    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, input: Tensor) -> Any:
        return ops.gelu(input, self.approximate)


class ReLU(Module):
    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: Tensor) -> Any:
        return ops.relu(input, out=input if self.inplace else None)


class SiLU(Module):
    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: Tensor) -> Any:
        return ops.silu(input, out=input if self.inplace else None)


class Sigmoid(Module):
    def forward(self, input: Tensor) -> Any:
        return ops.sigmoid(input)


class Tanh(Module):
    def forward(self, input: Tensor) -> Any:
        return ops.tanh(input)


class Identity(Module):
    def forward(self, input: Any) -> Any:
        return input


class Flatten(Module):
    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Any:
        return ops.flatten(input, self.start_dim, self.end_dim)


class MSELoss(Module):
    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = reduction

    def forward(self, input: Tensor, target: Tensor) -> Any:
        return ops.mse_loss(input, target, reduction=self.reduction)


class CrossEntropyLoss(Module):
    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        self.weight: Tensor | None
        self.register_buffer("weight", weight)
        self.ignore_index, self.reduction, self.label_smoothing = (
            ignore_index,
            reduction,
            label_smoothing,
        )

    def forward(self, input: Tensor, target: Tensor) -> Any:
        return ops.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
