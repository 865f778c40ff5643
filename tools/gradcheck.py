"""`gradcheck`: compares an operator's derivatives with finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..base.errors import ArgumentError, GradientError
from ..dsl.ir.dtypes import FLOAT64
from ..dsl.ir.primitives import Array
from ..runtime.foreign import is_array
from ..tracing.backing import Backing
from ..tracing.differentiate import gradients, is_smooth
from ..tracing.function import Function, as_function, jit
from ..tracing.tensor import Tensor, tensor
from ..tracing.trees import flatten, leaves_of, unflatten

_DIRECTIONS = 2

# From a list of float64 tensors to another.
_Flat = Callable[[Sequence[Any]], list[Tensor]]


def gradcheck(
    f: Callable[..., Any],
    *args: Any,
    order: int = 2,
    eps: float = 1e-6,
    atol: float = 1e-7,
    rtol: float = 1e-5,
) -> bool:
    """Check the derivatives of `f(*args)` against finite differences, and return True or raise.

    It checks each array of floats among the arguments, which may also be given as one tuple, as in
    PyTorch. `order` is the highest derivative, `eps` is the step, and `atol` and `rtol` bound the
    difference. It works in float64, with random cotangents and directions, and changes no state.

    >>> eg.gradcheck(lambda x: (x * x).tanh(), eg.randn(3))
    True
    >>> eg.gradcheck(lambda x: x * x.detach(), eg.randn(3))
    Traceback (most recent call last):
    eingrad.base.errors.GradientError: ...derivative 1 of <lambda> is wrong for argument 0...
    """
    leaves: list[Any] = []
    structure = flatten(args[0] if len(args) == 1 and type(args[0]) is tuple else args, leaves)
    leaves = [tensor(leaf) if is_array(leaf) else leaf for leaf in leaves]
    chosen = [k for k, leaf in enumerate(leaves) if is_smooth(leaf)]
    if not chosen or order < 1:
        raise ArgumentError(
            "gradcheck needs an array of floats among the arguments, and an order of 1 or more"
        )
    function = as_function(f)

    def flat(inputs: Sequence[Any]) -> list[Tensor]:
        given = dict(zip(chosen, inputs, strict=True))
        result = function(
            *unflatten(
                structure, (tensor(given[k]) if k in given else x for k, x in enumerate(leaves))
            )
        )
        return list(filter(is_smooth, leaves_of(result)))

    rng = np.random.default_rng(0)
    points = [tensor(leaves[k], FLOAT64).numpy() for k in chosen]
    names = [f"argument {k}" for k in chosen]
    current = jit(flat)
    for level in range(1, order + 1):
        cotangents = [np.asarray(rng.standard_normal(y.shape)) for y in _on_copies(current, points)]
        derived = jit(_derivative(current, len(points)))
        found = _on_copies(derived, [*points, *cotangents])
        for k, name in enumerate(names):
            for _ in range(_DIRECTIONS):
                direction = rng.standard_normal(points[k].shape)
                analytic = float(np.vdot(found[k].numpy(), direction))
                numeric, noise = _slope(current, points, cotangents, k, direction, eps)
                if not abs(analytic - numeric) <= atol + rtol * abs(numeric) + noise:
                    raise GradientError(
                        f"derivative {level} of {function.__name__} is wrong for {name}: along a random "
                        f"direction it gives {analytic:.9g}, but finite differences give {numeric:.9g}. "
                        "If there is no custom gradient, look for a detach, a kink, or a cast to fewer bits"
                    )
        names += ["a cotangent"] * len(cotangents)
        current, points = derived, [*points, *cotangents]
    return True


def _on_copies(f: Function[Any], points: Sequence[Array]) -> list[Tensor]:
    """`f(points)`, with copies of any state that it writes. So each call draws the same numbers."""
    traced, arguments = f.specialize((points,), {})
    outputs = traced.runner.run(traced.runner.with_state_copied(traced.input_arrays(arguments)))
    return [Tensor(Backing.of(array)) for array in outputs[: len(traced.results)]]


def _derivative(f: _Flat, count: int) -> _Flat:
    """From `f`'s inputs, followed by its outputs' cotangents, to the inputs' cotangents."""

    def derived(inputs: Sequence[Any]) -> list[Tensor]:
        own = [tensor(x) for x in inputs[:count]]
        return gradients(f(own), own, list(inputs[count:]))

    return derived


def _slope(
    f: Function[Any],
    points: list[Array],
    cotangents: list[Array],
    k: int,
    direction: Any,
    eps: float,
) -> tuple[float, float]:
    """A central difference, and how much of it may be rounding."""
    above, below = (
        [
            y.numpy()
            for y in _on_copies(
                f, [*points[:k], np.asarray(points[k] + step * direction), *points[k + 1 :]]
            )
        ]
        for step in (eps, -eps)
    )
    slope = noise = 0.0
    for high, low, cotangent in zip(above, below, cotangents, strict=True):
        moved = high != low  # an output that stays at infinity has no slope
        slope += float(np.vdot(high[moved] - low[moved], cotangent[moved])) / (2 * eps)
        noise += float(np.linalg.norm(high[moved])) * 8 * float(np.finfo(np.float64).eps) / eps
    return slope, noise
