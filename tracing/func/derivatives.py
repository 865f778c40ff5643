"""Derivatives along one direction: `grad`, `grad_and_value`, `vjp` and `jvp`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ...base.errors import ArgumentError, DTypeError, GradientError, ShapeError
from ...graph import forward
from ...graph.autodiff import zeros_like
from .. import differentiate
from ..differentiate import called_on_copies, is_smooth
from ..function import Function
from ..grad_mode import differentiating
from ..notation import detached
from ..tensor import Tensor, as_tensor, tensor, tensor_of, value_of
from ..trace import current_trace
from ..trees import leaves_like, leaves_of, like, map_leaves
from .transformed import transformed, value_and_aux

Argnums = int | Sequence[int]


def grad(func: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Function[Any]:
    """Make a compiled function that returns the gradient of `func`, as `eg.grad` does.

    >>> eg.func.vmap(eg.func.grad(lambda x: x**3))(eg.tensor([1.0, 2.0]))
    tensor([ 3., 12.])
    """
    return transformed(_grad, func, argnums, has_aux)


def _grad(
    f: Callable[..., Any], argnums: Argnums, has_aux: bool, /, *args: Any, **kwargs: Any
) -> Any:
    result, found = differentiate.value_and_gradient(f, argnums, has_aux, *args, **kwargs)
    return (found, result[1]) if has_aux else found


def grad_and_value(
    func: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Function[Any]:
    """Make a compiled function that returns the gradient of `func`, and then what `func` returns.

    >>> eg.func.grad_and_value(lambda x: x**3)(eg.tensor(2.0))
    (tensor(12.), tensor(8.))
    """
    return transformed(_grad_and_value, func, argnums, has_aux)


def _grad_and_value(
    f: Callable[..., Any], argnums: Argnums, has_aux: bool, /, *args: Any, **kwargs: Any
) -> Any:
    return differentiate.value_and_gradient(f, argnums, has_aux, *args, **kwargs)[::-1]


def vjp(func: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Return `func(*primals)`, and a function from its cotangent to a tuple of the primals' cotangents.

    With `has_aux`, `func` returns `(value, aux)`, and `aux` comes third.

    >>> y, pull_back = eg.func.vjp(lambda x: x * x, eg.tensor([1.0, 3.0]))
    >>> eg.func.vmap(pull_back)(eg.eye(2))[0].tolist()
    [[2.0, 0.0], [0.0, 6.0]]
    """
    if not has_aux:
        return differentiate.vjp(func, *primals)
    auxes: list[Any] = []

    def with_aux_detached(*primals: Any) -> Any:
        value, aux = value_and_aux(func(*primals), True)
        auxes.extend([aux] * is_traced)
        return value, map_leaves(lambda x: detached(x) if is_smooth(x) else x, aux)

    is_traced = current_trace() is not None
    (value, aux), pull_back = differentiate.vjp(with_aux_detached, *primals)
    # Nothing reaches the primals through `aux`, so it serves as its own cotangent.
    return value, lambda cotangent: pull_back((cotangent, aux)), auxes[0] if is_traced else aux


def jvp(
    func: Callable[..., Any],
    primals: tuple[Any, ...],
    tangents: tuple[Any, ...],
    *,
    strict: bool = False,
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """Return `func(*primals)`, and its derivative along `tangents`, by forward mode.

    With `has_aux`, `func` returns `(value, aux)`, and `aux` comes third. With `strict`, a result that
    does not depend on the primals raises.

    >>> eg.func.jvp(lambda x: x * x, (eg.tensor([1.0, 3.0]),), (eg.tensor([1.0, 10.0]),))
    (tensor([1., 9.]), tensor([ 2., 60.]))
    """
    if not (isinstance(primals, tuple) and isinstance(tangents, tuple)):
        raise ArgumentError(
            "jvp takes a tuple of primals and a tuple of tangents, as in (x,), (t,)"
        )
    result: tuple[Any, ...] = transformed(_jvp, func, strict, has_aux)(*primals, tangents=tangents)
    return result


def _jvp(
    f: Callable[..., Any], strict: bool, has_aux: bool, /, *primals: Any, tangents: Any
) -> Any:
    value, tangent, aux = pushed_forward(f, primals, tangents, has_aux, strict=strict)
    return (value, tangent, aux) if has_aux else (value, tangent)


@differentiating
def pushed_forward(
    f: Callable[..., Any],
    primals: Any,
    tangents: Any,
    has_aux: bool,
    others: Any = (),
    strict: bool = False,
) -> tuple[Any, Any, Any]:
    """In a trace, return the value, its tangent and `aux`. The function also reads `others`."""
    directions = []
    for x, t in zip(leaves_of(primals), leaves_like(primals, tangents, "tangents"), strict=True):
        x = as_tensor(x)
        direction = tensor(t, x.dtype)
        if direction.shape != x.shape:
            raise ShapeError(f"a tangent has shape {direction.shape}, but its primal has {x.shape}")
        directions.append(value_of(direction))
    result, targets = called_on_copies(f, primals, (others, tangents))
    value, aux = value_and_aux(result, has_aux)
    outputs = list(map(value_of, tensors_in(value)))
    found = forward.tangents(
        outputs, dict(zip(map(value_of, leaves_of(targets)), directions, strict=True))
    )
    if strict and None in found:
        raise GradientError(
            "with strict=True, each result must depend on the primals, but one does not"
        )
    pairs = zip(outputs, found, strict=True)
    return value, like(value, (tensor(tensor_of(t or zeros_like(y))) for y, t in pairs)), aux


def tensors_in(value: Any) -> list[Tensor]:
    """The leaves of what is to be differentiated."""
    leaves = leaves_of(value)
    if not leaves or not all(isinstance(y, Tensor) for y in leaves):
        kinds = map_leaves(lambda y: y.__class__.__name__, value)
        raise DTypeError(f"the function must return one or more tensors, not {kinds!r}")
    return leaves
