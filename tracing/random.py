"""Counter-based random numbers: a hash of the seed, the draw's number and the element's position.

Nothing is stored per element, so a backward pass can draw the same dropout mask again.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ..base.errors import ArgumentError, TraceError
from ..dsl import capture
from ..dsl.ir.dtypes import FLOAT32, INT32, INT64
from ..dsl.ir.operations import Op
from ..dsl.scalar import Scalar, as_scalar, call
from .notation import compute
from .tensor import Tensor, portable, tensor, tensor_of, uninitialised
from .trace import current_trace

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_WORD = 1 << 32


def _signed(number: int, bits: int) -> int:
    half = 1 << (bits - 1)
    return (number + half) % (2 * half) - half


def _mix64(x: Scalar) -> Scalar:
    """The finaliser of Steele, Lea and Flood's SplitMix64."""
    x = (x ^ call(Op.LSHR, x, 30)) * _signed(0xBF58476D1CE4E5B9, 64)
    x = (x ^ call(Op.LSHR, x, 27)) * _signed(0x94D049BB133111EB, 64)
    return x ^ call(Op.LSHR, x, 31)


def _mix32(x: Scalar, key: Scalar) -> Scalar:
    """Two rounds of multiplying and folding, with the constants of Chris Wellons's lowbias32."""
    x = x ^ key
    x = (x ^ call(Op.LSHR, x, 16)) * _signed(0x7FEB352D, 32)
    return (x ^ call(Op.LSHR, x, 15)) * _signed(0x846CA68B, 32)


class Generator:
    """A stream of random numbers of its own. With no `seed`, the system picks one.

    `state` is a tensor that holds the seed, and how many draws have been made.

    >>> first, second = eg.Generator(7), eg.Generator(7)
    >>> eg.rand(3, generator=first).tolist() == eg.rand(3, generator=second).tolist()
    True
    """

    children = 0  # the processes that have been given a stream since it was seeded

    def __init__(self, seed: int | None = None) -> None:
        if seed is None and current_trace():
            raise TraceError(
                "a Generator with no seed would get the same one at each compiled call; "
                "make it outside the function, or pass it as an argument"
            )
        self.state = portable(uninitialised((2,), INT64))
        self.manual_seed(secrets.randbits(63) if seed is None else seed)

    def manual_seed(self, seed: int) -> Generator:
        """Start the stream again from this seed, and return the generator."""
        if not isinstance(seed, int | np.integer):
            raise ArgumentError(f"a seed must be an integer, not {seed!r}")
        if (trace := current_trace()) is not None:
            trace.draws.pop(self, None)
        self.state.assign(np.array([_signed(int(seed), 64), 0], np.int64))
        if trace is None:
            self.children = 0
        return self

    def bits(self) -> Scalar:
        """Inside a lambda, draw 32 random bits, as an int32, for each point of the indices in scope.

        >>> generator = eg.Generator(0)
        >>> coins = eg.compute(lambda i: generator.bits() & 1, 100)
        >>> set(coins.tolist())
        {0, 1}
        """
        position, trace = capture.position(), current_trace()
        assert trace is not None
        if not trace.may_draw:
            raise TraceError(
                "a function under vmap or jacfwd draws random numbers; pass randomness='different' "
                "to give each instance its own, or randomness='same' to share them"
            )
        number = trace.draws.get(self, 0)
        trace.draws[self] = number + 1
        if (state := trace.seeds.get(self)) is None:
            state, trace.finishers[self] = self.state, self._advance
        # As data rather than a constant, so that every layer's dropout is the same kernel.
        draw = state[1] + tensor(number).as_element()
        key = _mix64(_mix64(as_scalar(state[0])) + (draw + 1) * _signed(_GOLDEN_RATIO, 64))
        for step in trace.steps:
            key = _mix64(key + tensor_of(step).as_element())
        # The second term is zero, and is folded away, below 2**32 elements.
        counter = position.to(INT32) + (position // _WORD * 0x632BE5AB).to(INT32)
        return _mix32(_mix32(counter, key.to(INT32)), call(Op.LSHR, key, 32).to(INT32))

    def uniform(self) -> Scalar:
        """Inside a lambda, draw a float32 from 0 up to, but not including, 1.

        >>> generator = eg.Generator(0)
        >>> round(eg.mean(lambda i: generator.uniform(), 10_000).item(), 1)
        0.5
        """
        return call(Op.LSHR, self.bits(), 8).to(FLOAT32) * 2.0**-24

    def _advance(self) -> None:
        trace = current_trace()
        assert trace is not None
        draws = trace.draws.get(self, 0)
        self.state.assign(compute(lambda k: self.state[k] + k * draws))


default_generator = Generator()


@contextmanager
def drawing_from(state: Tensor) -> Iterator[None]:
    """In a trace, take two int64 for the default generator's state, and leave its own alone."""
    trace = current_trace()
    assert trace is not None
    outer, trace.seeds = trace.seeds, trace.seeds | {default_generator: state}
    try:
        yield
    finally:
        trace.seeds = outer


def manual_seed(seed: int) -> Generator:
    """Seed the default generator, and return it.

    The same seed gives the same numbers, inside `jit` or outside.

    >>> def draw():
    ...     eg.manual_seed(1)
    ...     return eg.rand(3).tolist()
    >>> draw() == draw()
    True
    """
    return default_generator.manual_seed(seed)
