"""The functions that `Program` traces: one with its gradients, and its transformations.

Each takes a seed, and then the arguments, and gives a list. Flags and axes are one for each tensor.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..tracing.autocast import autocast
from ..tracing.differentiate import gradients, is_smooth, with_later_gradients
from ..tracing.func.derivatives import jvp
from ..tracing.func.mapping import vmap
from ..tracing.grad_mode import differentiating
from ..tracing.random import drawing_from
from ..tracing.tensor import Tensor, value_of
from ..tracing.trees import leaves_of, map_leaves

Traceable = Callable[..., list[Tensor]]


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in leaves_of(tree) if isinstance(x, Tensor)]


def _with_tensors(tree: Any, tensors: Iterable[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_leaves(lambda x: next(remaining) if isinstance(x, Tensor) else x, tree)


def with_gradients(
    f: Traceable, seed: Tensor, half: Any, wanted: bytes, *args: Any
) -> list[Tensor]:
    # Flattened, as a gradient rule may draw outside a vmap that has a seed for each instance.
    with differentiating, drawing_from(seed.flatten()):
        targets = list(map(value_of, itertools.compress(tensors_in(args), wanted)))
        with autocast(dtype=half, enabled=half is not None):
            results = f(seed, *args)
        with autocast(enabled=False):
            return with_later_gradients(results, targets)


def pulled_back(
    f: Traceable, seed: Tensor, dys: Sequence[Any], wanted: Sequence[bool], *args: Any
) -> list[Tensor]:
    """`dys` has a cotangent, or None, for each result."""
    pairs = zip(f(seed, *args), dys, strict=True)
    given = [(y, dy) for y, dy in pairs if dy is not None and is_smooth(y)]
    targets = list(itertools.compress(tensors_in(args), wanted))
    with autocast(enabled=False):
        return gradients([y for y, _ in given], targets, [dy for _, dy in given])


def pushed_forward(f: Traceable, seed: Tensor, tangents: Sequence[Any], *args: Any) -> list[Tensor]:
    """A tangent for each result that is a float."""
    tensors = dict(enumerate(tensors_in(args)))
    moving = [k for k in tensors if tangents[k] is not None]

    def smooth(*primals: Tensor) -> list[Tensor]:
        own = tensors | dict(zip(moving, primals, strict=True))
        return list(filter(is_smooth, f(seed, *_with_tensors(args, own.values()))))

    primals, directions = (tuple(xs[k] for k in moving) for xs in (tensors, tangents))
    return list(jvp(smooth, primals, directions)[1])


def mapped(f: Traceable, seed: Tensor, dims: Sequence[Any], *args: Any) -> list[Tensor]:
    """The first of `dims` is the seed's. Instances draw the same numbers unless that is mapped too."""

    def instance(seed: Tensor, *tensors: Tensor) -> list[Tensor]:
        with drawing_from(seed.flatten()):
            return f(seed, *_with_tensors(args, tensors))

    axes = tuple(None if dim is None else int(dim) for dim in dims)
    return list(vmap(instance, axes, randomness="same")(seed, *tensors_in(args)))
