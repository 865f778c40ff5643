"""Linear layers and tables. Each keeps PyTorch's arguments, parameter names and initial distributions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar

from .. import ops
from ..base.contexts import set_to
from ..dsl.ir.dtypes import DType
from ..tracing.tensor import Tensor, uninitialised
from ..tracing.trace import untraced
from .module import Module, Parameter, UninitializedParameter

_blank_type: ContextVar[DType | None] = ContextVar("blank_type", default=None)


def blank_parameters(dtype: DType) -> AbstractContextManager[None]:
    """Inside, new layers get untouched memory of this type, for weights that are about to be loaded."""
    return set_to(_blank_type, dtype)


def fills_parameters() -> bool:
    return _blank_type.get() is None


def parameter(
    shape: Sequence[int], fill: float = 0.0, device: object = None, dtype: object = None
) -> Parameter:
    if blank := _blank_type.get():
        return Parameter(uninitialised(tuple(shape), blank))
    return Parameter(ops.full(shape, fill, dtype=dtype or "float32", device=device))


def fan_in_uniform(shape: Sequence[int], fan_in: int, device: object, dtype: object) -> Parameter:
    result, bound = parameter(shape, 0.0, device, dtype), 1 / math.sqrt(fan_in or 1)
    if fills_parameters():
        ops.uniform_(result, -bound, bound)
    return result


class Linear(Module):
    """Computes `input @ weight.T + bias`."""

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

    def forward(self, input: Tensor) -> Tensor:
        return ops.linear(input, self.weight, self.bias)


class LazyLinear(Linear):
    """Takes its input width from its first call. Make that call before making an optimizer."""

    def __init__(
        self, out_features: int, bias: bool = True, device: object = None, dtype: object = None
    ) -> None:
        super().__init__(0, out_features, bias, device, dtype)
        self.weight = UninitializedParameter(self.weight)

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(self.weight, UninitializedParameter):
            with untraced():
                has_bias, like = self.bias is not None, self.weight
                super().__init__(
                    input.shape[-1], self.out_features, has_bias, like.device, like.dtype
                )
        return super().forward(input)


class Embedding(Module):
    """Looks up a learned vector for each index."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: object = None,
        dtype: object = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = padding_idx
        self.weight = parameter((num_embeddings, embedding_dim), 0.0, device, dtype)
        if fills_parameters():
            ops.normal_(self.weight)
            if padding_idx is not None:
                self.weight[padding_idx] = 0

    def forward(self, input: Tensor) -> Tensor:
        return ops.embedding(input, self.weight, self.padding_idx)


class EmbeddingBag(Module):
    """Looks up learned vectors, and takes the mean, sum or maximum of each bag of them."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: object = None,
        dtype: object = None,
    ) -> None:
        self.mode, self.include_last_offset = mode, include_last_offset
        self.padding_idx = padding_idx
        self.weight = Embedding(
            num_embeddings, embedding_dim, padding_idx, device=device, dtype=dtype
        ).weight

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return ops.embedding_bag(
            input,
            self.weight,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )


class PReLU(Module):
    """Multiplies negative elements by a learned slope, or by one for each channel."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: object = None,
        dtype: object = None,
    ) -> None:
        self.weight = parameter((num_parameters,), init, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return ops.prelu(input, self.weight)
