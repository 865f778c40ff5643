"""Low-rank adaptation (Hu et al.): a frozen weight gains a trained product of two thin matrices."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from .. import ops
from ..base.errors import ArgumentError
from ..tracing.autocast import autocast
from ..tracing.calls.family import exact_shapes
from ..tracing.function import jit
from ..tracing.grad_mode import no_grad
from ..tracing.tensor import Tensor, as_tensor
from .layers import Linear
from .module import Module, Parameter, UninitializedParameter

Model = TypeVar("Model", bound=Module)
_OUTPUT_LAYER = "lm_head"


class AdaptedLinear(Module):
    """Computes `base_layer(x) + scaling * lora_B(lora_A(x))`. These names are peft's."""

    def __init__(self, base_layer: Linear, rank: int, scaling: float, dropout: float) -> None:
        self.base_layer, self.scaling, self.dropout = base_layer, scaling, dropout
        self.out_features, self.in_features = base_layer.weight.shape
        device, dtype = base_layer.weight.device, base_layer.weight.dtype.working
        self.lora_A = Linear(self.in_features, rank, False, device, dtype)
        self.lora_B = Linear(rank, self.out_features, False, device, dtype)
        self.lora_B.weight.assign(0)  # so that training starts from the model as it is
        self.train(base_layer.training)

    @property
    def weight(self) -> Tensor:
        """The adapted weight, for a module that reads its layer's weight and never calls the layer."""
        return merged_weight(self).to(self.base_layer.weight.dtype)

    @property
    def bias(self) -> Tensor | None:
        return self.base_layer.bias

    def forward(self, input: Tensor) -> Tensor:
        output, x = self.base_layer(input), as_tensor(input).to(self.lora_A.weight.dtype)
        x = ops.dropout(x, self.dropout, self.training) if self.dropout else x
        return (output + self.lora_B(self.lora_A(x) * self.scaling)).to(output.dtype)


@jit
def _merged(weight: Tensor, a: Tensor, b: Tensor, scaling: float) -> Tensor:
    with autocast(enabled=False):
        wide = weight.dtype.working
        return weight.to(wide) + b.to(wide) @ a.to(wide) * scaling


def merged_weight(layer: AdaptedLinear) -> Tensor:
    """Add the adapter to its weight, in at least float32."""
    with exact_shapes():
        return _merged(
            layer.base_layer.weight, layer.lora_A.weight, layer.lora_B.weight, layer.scaling
        )


def add_lora(
    model: Model,
    rank: int,
    *,
    alpha: float | None = None,
    dropout: float = 0.0,
    targets: Iterable[str] | None = None,
) -> Model:
    """Freeze a model, give its `Linear` layers adapters of this rank to train, and return it.

    Args:
        alpha: An adapter's output is multiplied by `alpha / rank`, which is 1 by default.
        dropout: Of an adapter's input.
        targets: The names of the layers, or their last parts, such as "q_proj". By default all
            but a language model's `lm_head`.

    >>> model = nn.add_lora(nn.Sequential(nn.Linear(64, 32)), rank=2)
    >>> [p.shape for p in model.parameters() if p.requires_grad]
    [(2, 64), (32, 2)]
    """
    if not (isinstance(rank, int) and rank >= 1):
        raise ArgumentError(f"the rank must be a whole number of at least 1, not {rank!r}")
    if not 0 <= dropout <= 1:
        raise ArgumentError(f"dropout must be from 0 to 1, not {dropout}")
    if _adapters(model):
        raise ArgumentError("this model has adapters already; call nn.merge_lora on it first")
    scaling = 1.0 if alpha is None else alpha / rank
    layers = _chosen(model, [targets] if isinstance(targets, str) else targets)
    adapted = {layer: AdaptedLinear(layer, rank, scaling, dropout) for layer in layers}
    model.requires_grad_(False)
    _replace(model, adapted)
    return model


@no_grad
def merge_lora(model: Model) -> Model:
    """Add each adapter to its layer's weight, take it out of the model, and return the model.

    The sum is rounded to the weight's type, so convert a model of a half type to float32 first.
    The weights stay frozen until `model.requires_grad_()`.

    >>> model = nn.add_lora(nn.Sequential(nn.Linear(64, 32)), rank=2)
    >>> list(nn.merge_lora(model).state_dict())
    ['0.weight', '0.bias']
    """
    adapters = dict.fromkeys(_adapters(model).values())
    if not adapters:
        raise ArgumentError("this model has no adapters to merge")
    for adapter in adapters:
        layer = adapter.base_layer
        # A new parameter, since the old one may be tied to a layer that was not adapted alike.
        layer.weight = Parameter(adapter.weight, layer.weight.requires_grad)
        _replace(model, {adapter: layer})
    return model


@contextmanager
def adapters_aside(model: Module) -> Iterator[dict[str, AdaptedLinear]]:
    """Inside, a model has its plain layers again. Yields the adapted ones, by each of their names."""
    adapters = _adapters(model)
    _replace(model, {adapter: adapter.base_layer for adapter in adapters.values()})
    try:
        yield adapters
    finally:
        _replace(model, {adapter.base_layer: adapter for adapter in adapters.values()})


def _adapters(model: Module) -> dict[str, AdaptedLinear]:
    return {name: x for name, x in model._walk() if isinstance(x, AdaptedLinear)}


def _chosen(model: Module, targets: Iterable[str] | None) -> list[Linear]:
    layers = {name: x for name, x in model._walk() if name and isinstance(x, Linear)}

    def named(target: str) -> list[str]:
        return [name for name in layers if f".{name}".endswith(f".{target}")]

    if targets is None:
        names = layers.keys() - named(_OUTPUT_LAYER)
    else:
        found = {target: named(target) for target in targets}
        if unknown := [target for target in found if not found[target]]:
            raise ArgumentError(f"this model has no Linear layer called {unknown[0]}")
        names = {name for own in found.values() for name in own}
    if not names:
        raise ArgumentError("there is no Linear layer inside this model to give an adapter")
    if any(isinstance(layers[name].weight, UninitializedParameter) for name in names):
        raise ArgumentError("a lazy layer has no weights yet; call the model once first")
    return list(dict.fromkeys(layer for name, layer in layers.items() if name in names))


def _replace(model: Module, replacements: Mapping[Any, Module]) -> None:
    by_identity = {id(old): new for old, new in replacements.items()}
    for owner in list(model.modules()) if by_identity else ():
        for name, child in list(owner.named_children()):
            if id(child) in by_identity:
                setattr(owner, name, by_identity[id(child)])
