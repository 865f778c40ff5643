"""Recurrent layers. Each layer and direction is one scan, so the length costs no compile time."""

from __future__ import annotations

from typing import Any

from .. import ops
from ..base.errors import ArgumentError, ShapeError
from ..ops.recurrent import KINDS, State, Weights, layers
from ..tracing.tensor import Tensor, as_tensor
from .layers import fan_in_uniform
from .module import Module


class _Recurrent(Module):
    """What cells and layers share. An LSTM's state is a pair; any other is one tensor."""

    def __init__(self, kind: str, input_size: int, hidden_size: int, bias: bool) -> None:
        self.kind, self.input_size = kind, input_size
        self.hidden_size, self.bias = hidden_size, bias

    def _add_weights(self, suffix: str, inputs: int, device: object, dtype: object) -> None:
        gates = KINDS[self.kind][0] * self.hidden_size
        shapes = (gates, inputs), (gates, self.hidden_size), (gates,), (gates,)
        for name, shape in zip(Weights._fields, shapes, strict=True):
            is_wanted = self.bias or len(shape) == 2
            weight = fan_in_uniform(shape, self.hidden_size, device, dtype) if is_wanted else None
            setattr(self, name + suffix, weight)

    def _weights(self, suffix: str) -> Weights:
        return Weights(*(getattr(self, name + suffix) for name in Weights._fields))

    def _state(self, hx: Any, shape: tuple[int, ...], like: Tensor) -> State:
        count = 2 if self.kind == "lstm" else 1
        if hx is None:
            return tuple(
                ops.zeros(shape, dtype=like.dtype, device=like.device) for _ in range(count)
            )
        state = tuple(map(as_tensor, hx if isinstance(hx, tuple | list) else [hx]))
        if [part.shape for part in state] != [shape] * count:
            raise ShapeError(
                f"the state must be {count} tensor(s) of shape {shape}, not {[part.shape for part in state]}"
            )
        return state


def _nonlinearity(name: str) -> str:
    if name not in ("tanh", "relu"):
        raise ArgumentError(f"the nonlinearity must be 'tanh' or 'relu', not {name!r}")
    return name


class _Cell(_Recurrent):
    def __init__(
        self,
        kind: str,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: object = None,
        dtype: object = None,
    ) -> None:
        super().__init__(kind, input_size, hidden_size, bias)
        self._add_weights("", input_size, device, dtype)

    def forward(self, input: Any, hx: Any = None) -> Any:
        x, weights = as_tensor(input), self._weights("")
        state = self._state(hx, (*x.shape[:-1], self.hidden_size), x)
        from_input = ops.linear(x, weights.weight_ih, weights.bias_ih)
        from_state = ops.linear(state[0], weights.weight_hh, weights.bias_hh)
        state = KINDS[self.kind][1](from_input, from_state, state)
        return state if len(state) > 1 else state[0]


class RNNCell(_Cell):
    """Takes one step of an Elman network: from an input and a state to the next state."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        **options: Any,
    ) -> None:
        super().__init__(_nonlinearity(nonlinearity), input_size, hidden_size, bias, **options)


class GRUCell(_Cell):
    """Takes one step of a gated recurrent unit: from an input and a state to the next state."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("gru", *args, **kwargs)


class LSTMCell(_Cell):
    """Takes one step of an LSTM: from an input and a pair `(h, c)` to the next pair."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("lstm", *args, **kwargs)


class _Layers(_Recurrent):
    def __init__(
        self,
        kind: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: object = None,
        dtype: object = None,
    ) -> None:
        if min(hidden_size, num_layers) < 1:
            raise ArgumentError("hidden_size and num_layers must be at least 1")
        super().__init__(kind, input_size, hidden_size, bias)
        self.num_layers, self.batch_first, self.dropout = num_layers, batch_first, dropout
        self._directions = ("", "_reverse") if bidirectional else ("",)
        for layer in range(num_layers):
            for direction in self._directions:
                inputs = len(self._directions) * hidden_size if layer else input_size
                self._add_weights(f"_l{layer}{direction}", inputs, device, dtype)

    def forward(self, input: Any, hx: Any = None) -> Any:
        """Return the last layer's output at each step, and every layer's last state."""
        x = as_tensor(input)
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size:
            raise ShapeError(
                f"expected a sequence of {self.input_size} features, not shape {x.shape}"
            )
        is_swapped = self.batch_first and x.ndim == 3
        x = x.transpose(0, 1) if is_swapped else x
        first = self._state(
            hx, (self.num_layers * len(self._directions), *x.shape[1:-1], self.hidden_size), x
        )
        weights = [
            self._weights(f"_l{k}{d}") for k in range(self.num_layers) for d in self._directions
        ]
        dropout = self.dropout if self.training else 0
        x, stacked = layers(self.kind, x, first, weights, len(self._directions), dropout)
        return x.transpose(0, 1) if is_swapped else x, stacked if len(stacked) > 1 else stacked[0]


class RNN(_Layers):
    """Runs a stack of Elman networks over a sequence."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            _nonlinearity(nonlinearity), input_size, hidden_size, num_layers, *args, **kwargs
        )


class GRU(_Layers):
    """Runs a stack of gated recurrent units over a sequence."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("gru", *args, **kwargs)


class LSTM(_Layers):
    """Runs a stack of long short-term memories over a sequence."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("lstm", *args, **kwargs)
