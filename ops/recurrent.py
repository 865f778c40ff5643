"""The steps of recurrent networks, and a layer that scans one over a sequence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..tracing.function import op
from ..tracing.scan import scan
from ..tracing.tensor import Tensor
from .activations import dropout, relu
from .linalg import linear
from .pointwise import add, tanh
from .shapes import cat, stack

State = tuple[Tensor, ...]  # the hidden state; for an LSTM, then the cell's


class Weights(NamedTuple):
    """The parameters of one layer in one direction, under PyTorch's names."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None


def _gru(from_input: Tensor, from_state: Tensor, state: State) -> State:
    (reset, update, new), (held_reset, held_update, held_new) = (
        from_input.chunk(3, -1),
        from_state.chunk(3, -1),
    )
    candidate = (new + (reset + held_reset).sigmoid() * held_new).tanh()
    return (candidate + (update + held_update).sigmoid() * (state[0] - candidate),)


def _lstm(from_input: Tensor, from_state: Tensor, state: State) -> State:
    admit, forget, candidate, emit = (from_input + from_state).chunk(4, -1)
    cell = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


# For each kind: its number of gates, and its step from the projected input and state.
KINDS: dict[str, tuple[int, Callable[[Tensor, Tensor, State], State]]] = {
    "tanh": (1, lambda a, b, _: (tanh(add(a, b)),)),
    "relu": (1, lambda a, b, _: (relu(add(a, b)),)),
    "gru": (3, _gru),
    "lstm": (4, _lstm),
}


@op
def recurrence(
    kind: str, sequence: Tensor, state: State, weights: Weights, reverse: bool = False
) -> tuple[State, Tensor]:
    """Run over a sequence of (time, ..., features); return the last state and each hidden state."""

    def step(state: State, from_input: Tensor) -> tuple[State, Tensor]:
        state = KINDS[kind][1](
            from_input, linear(state[0], weights.weight_hh, weights.bias_hh), state
        )
        return state, state[0]

    # The inputs of all steps are projected in one product, before the loop.
    return scan(step, state, linear(sequence, weights.weight_ih, weights.bias_ih), reverse=reverse)


def layers(
    kind: str,
    x: Tensor,
    first: State,
    weights: Sequence[Weights],
    directions: int,
    dropout_p: float,
) -> tuple[Tensor, State]:
    """Run stacked layers; return the top one's outputs and the last states of all.

    `first` and `weights` are ordered by layer, and then by direction.
    """
    last: list[State] = []
    for start in range(0, len(weights), directions):
        x, outputs = dropout(x, dropout_p) if start and dropout_p else x, []
        for k in range(start, start + directions):
            state, output = recurrence(
                kind, x, tuple(part[k] for part in first), weights[k], k > start
            )
            last.append(state)
            outputs.append(output)
        x = cat(outputs, -1)
    return x, tuple(stack(parts) for parts in zip(*last, strict=True))
