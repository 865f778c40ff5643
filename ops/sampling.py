"""Draws from distributions other than the uniform and the standard normal."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

from ..base.errors import ArgumentError, ShapeError
from ..dsl.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from ..dsl.scalar import Scalar, as_scalar
from ..tracing.checks import require
from ..tracing.function import op
from ..tracing.notation import TensorLike, compute
from ..tracing.random import Generator, default_generator
from ..tracing.tensor import Tensor
from ..tracing.trace import use_device
from .axes import at, broadcast_shapes
from .creation import full, gpu_of, randint, randn
from .cumulative import cumsum
from .elementary import tan
from .pointwise import ceil, clamp, exp, log, log1p
from .reductions import require_floats
from .searching import first_true, searchsorted
from .selection import take_along
from .signatures import Params
from .sorting import argsort, topk
from .special import ndtr, normal_quantile

_MOST_SORTED = 4096  # a cipher on so few bits mixes less well than a sort by random keys
_ROUNDS = 12


def _random_word(generator: Generator | None) -> Scalar:
    source = generator or default_generator
    return source.bits().to(INT64) << 32 | source.bits().to(INT64) & 0xFFFFFFFF


def _fine_uniform(generator: Generator | None) -> Scalar:
    """A float64 strictly between 0 and 1. The 24 bits of `rand` are too few for rare events."""
    return ((_random_word(generator) & (2**52 - 1)).to(FLOAT64) + 0.5) * 2.0**-52


def randint_like(
    input: TensorLike,
    low: int = 0,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    dtype: object = None,
    device: object = None,
) -> Tensor:
    """Draw integers as `randint` does, in a tensor with the shape, dtype and device of `input`."""
    low, high = (0, low) if high is None else (low, high)
    kind, place = dtype or input.dtype, device or gpu_of(input)
    return randint(low, high, input.shape, generator=generator, dtype=kind, device=place)


def _scrambled(n: int, generator: Generator | None) -> Tensor:
    """Put the numbers below a power of two through a cipher with a random key, and keep those below `n`."""
    bits = next(bits for bits in itertools.count() if n <= 1 << bits)
    keys = compute(lambda _: (generator or default_generator).bits(), _ROUNDS + 1)

    def enciphered(k: Scalar) -> Scalar:
        # Feistel's rounds only make even permutations, and a shift by an odd number is an odd one.
        x = (k.to(INT32) + keys[_ROUNDS]) & (1 << bits) - 1
        low = bits // 2
        for turn in range(_ROUNDS):
            half = x & (1 << low) - 1
            mixed = (half ^ keys[turn]) * 0x2C1B3C6D
            mixed = (mixed ^ mixed >> 15) * 0x297A2D39 >> 16
            x = half << bits - low | (x >> low ^ mixed) & (1 << bits - low) - 1
        return x

    numbers = compute(enciphered, 1 << bits)
    return take_along(numbers, first_true(numbers < n, n), 0)


@op
def randperm(
    n: int, *, generator: Generator | None = None, dtype: object = INT64, device: object = None
) -> Tensor:
    """Draw an order of the numbers from 0 up to but not including `n`."""
    use_device(device)
    if _MOST_SORTED < n <= 1 << 30:
        return _scrambled(n, generator).to(dtype or INT64)
    return argsort(compute(lambda _: _random_word(generator), n)).to(dtype or INT64)


@op
def bernoulli(input: TensorLike, p: Any = None, *, generator: Generator | None = None) -> Tensor:
    """Draw 1 with the probability that each element gives, or with `p`, and otherwise 0."""
    chance = input if p is None else p
    if isinstance(chance, Tensor):
        chance = chance.expand(input.shape)
        require((chance >= 0) & (chance <= 1), "a probability must be between 0 and 1")
    elif not 0 <= chance <= 1:
        raise ArgumentError(f"a probability must be between 0 and 1, not {chance}")
    source = generator or default_generator
    return compute(lambda *i: (source.uniform() < at(chance, i)).to(input.dtype), input.shape)


def bernoulli_(input: Tensor, p: Any = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill the tensor with 1 with probability `p`, and otherwise with 0."""
    return input.assign(bernoulli(input, p, generator=generator))


@op
def multinomial(
    input: TensorLike,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Draw positions along the last axis of a vector or a matrix, in proportion to the elements."""
    require_floats(input, "multinomial")
    if input.ndim not in (1, 2) or not input.shape[-1]:
        raise ShapeError(f"multinomial takes a vector or a matrix, not shape {input.shape}")
    if num_samples < 1 or (not replacement and num_samples > input.shape[-1]):
        raise ArgumentError(f"cannot draw {num_samples} of {input.shape[-1]} positions")
    weights = input.detach()
    require((weights >= 0) & (weights < math.inf), "weights cannot be negative, infinite or NaN")
    require(weights.amax(-1) > 0, "the weights of a row cannot all be zero")
    if replacement or num_samples == 1:
        ends = cumsum(weights, -1, dtype=FLOAT64)
        points = compute(
            lambda *b, _: _fine_uniform(generator) * ends[*b, ends.shape[-1] - 1],
            (*input.shape[:-1], num_samples),
        )
        return searchsorted(ends, points)

    # Each position waits for an exponential time at its own rate, and the earliest are drawn.
    def earliness(*i: Scalar) -> Scalar:
        wait = -log1p(-_fine_uniform(generator).to(FLOAT32) * (1 - 2.0**-24))
        return log(weights[i]) - log(wait)

    return topk(compute(earliness, input.shape), num_samples).indices


@op
def normal(
    mean: Any = 0.0,
    std: Any = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    dtype: object = None,
    device: object = None,
) -> Tensor:
    """Draw from normal distributions, whose means and deviations are numbers or tensors."""
    mean, std = (x.detach() if isinstance(x, Tensor) else x for x in (mean, std))
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    if bool(tensors) == (size is not None):
        raise ArgumentError("normal takes a size if, and only if, mean and std are both numbers")
    if isinstance(std, Tensor):
        require(std >= 0, "a standard deviation cannot be negative")
    elif not std >= 0:
        raise ArgumentError(f"a standard deviation cannot be {std}")
    shape = broadcast_shapes(*(x.shape for x in tensors)) if size is None else size
    kind = dtype or (tensors[0].dtype if tensors else FLOAT32)
    noise = randn(shape, generator=generator, dtype=kind, device=device)
    draws: Tensor = mean + std * noise
    return draws.to(kind)


def filling(f: Callable[Params, Tensor]) -> Callable[Params, Tensor]:
    """Make an operator that writes its first argument, and returns that very object."""
    compiled, first = op(f), next(iter(inspect.signature(f).parameters))

    @functools.wraps(f)
    def function(*args: Params.args, **kwargs: Params.kwargs) -> Tensor:
        compiled(*args, **kwargs)
        return cast(Tensor, args[0] if args else kwargs[first])

    return function


def _fill_by_quantile(x: Tensor, generator: Generator | None, f: Callable[[Scalar], Any]) -> None:
    x.assign(compute(lambda *_: f(_fine_uniform(generator)), x.shape))


@filling
def exponential_(
    input: Tensor, lambd: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill the tensor with draws from the exponential distribution of rate `lambd`."""
    require_floats(input, "exponential_")
    if not lambd > 0:
        raise ArgumentError(f"the rate must be positive, not {lambd}")
    _fill_by_quantile(input, generator, lambda u: -log(u) / lambd)
    return input


@filling
def geometric_(input: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    """Fill the tensor with the numbers of trials up to a first success, which has probability `p`."""
    if not 0 < p < 1:
        raise ArgumentError(f"p must be strictly between 0 and 1, not {p}")
    _fill_by_quantile(input, generator, lambda u: ceil(log(u) / log1p(-as_scalar(p))))
    return input


@filling
def cauchy_(
    input: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill the tensor with draws from a Cauchy distribution."""
    require_floats(input, "cauchy_")
    if not sigma > 0:
        raise ArgumentError(f"sigma must be positive, not {sigma}")
    _fill_by_quantile(input, generator, lambda u: median + sigma * tan(math.pi * (u - 0.5)))
    return input


@filling
def log_normal_(
    input: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill the tensor with draws whose logarithms are normal, with this mean and deviation."""
    require_floats(input, "log_normal_")
    if not std > 0:
        raise ArgumentError(f"std must be positive, not {std}")
    noise = randn(input.shape, generator=generator, dtype=input.dtype.working)
    return input.assign(exp(mean + std * noise))


@filling
def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Fill with draws from the part of a normal distribution that lies between `a` and `b`."""
    require_floats(tensor, "trunc_normal_")
    if not (std > 0 and a <= b):
        raise ArgumentError(f"no distribution of deviation {std} lies between {a} and {b}")
    # Chances near 0 have more digits than those near 1, so an interval above the mean is mirrored.
    scale = -std if a > mean else std

    first, last = (ndtr(full((), (end - mean) / scale, dtype=FLOAT64)) for end in (a, b))

    def quantile(u: Scalar) -> Scalar:
        chance = first[()] + u * (last[()] - first[()])
        return clamp(mean + scale * normal_quantile(chance, tensor.dtype.working), a, b)

    _fill_by_quantile(tensor, generator, quantile)
    return tensor


@op(autocast="float32")
def gumbel_softmax(
    logits: TensorLike, tau: float = 1, hard: bool = False, *, dim: int = -1
) -> Tensor:
    """Draw a soft choice among the logits. A `hard` one is one-hot, with the soft one's gradient."""
    require_floats(logits, "gumbel_softmax")
    working = logits.dtype.working
    noise = compute(lambda *_: -log((-log(_fine_uniform(None))).to(working)), logits.shape)
    soft: Tensor = ((logits + noise) / tau).softmax(dim)
    if hard:
        choice = soft.new_zeros(soft.shape).scatter(dim, soft.argmax(dim, True), 1.0)
        soft = choice + (soft - soft.detach())
    return soft.to(logits.dtype)
