"""SIREN (Sitzmann et al., 2020): a network of sines, for signals such as pictures and shapes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from .. import ops
from ..base.errors import ArgumentError
from ..tracing.tensor import Tensor
from .containers import ModuleList
from .layers import Linear
from .module import Module


class Siren(Module):
    """Applies linear layers of the given widths, with `sin(omega * x)` between them.

    Weights and biases start within sqrt(6 / inputs) / omega. With `wide_first_layer`, the first
    layer's start within 1 / inputs, which spans many periods.

    >>> picture = nn.Siren([2, 16, 16, 3])  # from a point in the plane to a colour
    >>> picture(eg.rand(100, 2)).shape
    (100, 3)
    """

    def __init__(
        self, widths: Sequence[int], omega: float = 30.0, wide_first_layer: bool = True
    ) -> None:
        if len(widths) < 2 or min(widths) < 1:
            raise ArgumentError(f"a Siren needs at least two positive widths, not {widths}")
        self.omega = omega
        self.layers = ModuleList(itertools.starmap(Linear, itertools.pairwise(widths)))
        for position, inputs in enumerate(widths[:-1]):
            bound = (
                1 / inputs if wide_first_layer and not position else math.sqrt(6 / inputs) / omega
            )
            for parameter in self.layers[position].parameters():
                ops.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            input = ops.sin(self.omega * layer(input))
        output: Tensor = last(input)
        return output
