"""`jacrev`, `jacfwd` and `hessian`: a derivative along each direction of a basis, under `vmap`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from ...base.errors import ArgumentError
from ...dsl import capture
from ..differentiate import called_on_copies, gradients_of
from ..function import Function
from ..grad_mode import differentiating
from ..notation import compute
from ..tensor import Tensor, as_tensor
from ..trees import leaves_of, like, map_leaves
from .derivatives import Argnums, pushed_forward, tensors_in
from .mapping import require_options, vmap
from .transformed import transformed, value_and_aux


def jacrev(
    func: Callable[..., Any],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Function[Any]:
    """Make a compiled function that returns the Jacobian of `func`, a row at a time, by reverse mode.

    Each result gives a Jacobian for each of `argnums`, with its own axes and then the argument's.
    `chunk_size` is how many rows to compute at a time.

    >>> eg.func.jacrev(lambda x: x * x[0])(eg.tensor([2.0, 3.0])).tolist()
    [[4.0, 0.0], [3.0, 2.0]]
    """
    require_options(chunk_size=chunk_size)
    return transformed(_jacrev, func, argnums, has_aux, chunk_size)


@differentiating
def _jacrev(
    f: Callable[..., Any],
    argnums: Argnums,
    has_aux: bool,
    chunk_size: int | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    of_primals, primals, others = _of_chosen(f, argnums, args, kwargs)
    result, targets = called_on_copies(of_primals, primals, others)
    value, aux = value_and_aux(result, has_aux)
    ys, xs = tensors_in(value), leaves_of(targets)
    rows = vmap(lambda k: gradients_of(ys, xs, _direction(ys, k)), chunk_size=chunk_size)(
        _numbers(ys)
    )
    by_input = [
        [
            block.reshape((*y.shape, *x.shape))
            for y, block in zip(ys, _blocks(own, ys, 0), strict=True)
        ]
        for x, own in zip(xs, rows, strict=True)
    ]
    jacobian = _nested(
        value, primals, argnums, [[own[k] for own in by_input] for k in range(len(ys))]
    )
    return (jacobian, aux) if has_aux else jacobian


def jacfwd(
    func: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    randomness: str = "error",
) -> Function[Any]:
    """Make a compiled function that returns the Jacobian of `func`, a column at a time, by forward mode.

    It gives what `jacrev` does, and costs less if `func` has fewer inputs than results.

    >>> eg.func.jacfwd(lambda x: x * x[0])(eg.tensor([2.0, 3.0])).tolist()
    [[4.0, 0.0], [3.0, 2.0]]
    """
    require_options(randomness)
    return transformed(_jacfwd, func, argnums, has_aux, randomness)


def _jacfwd(
    f: Callable[..., Any],
    argnums: Argnums,
    has_aux: bool,
    randomness: str,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    of_primals, primals, others = _of_chosen(f, argnums, args, kwargs)
    xs = list(map(as_tensor, leaves_of(primals)))

    def column(number: Tensor) -> Any:
        tangents = like(primals, _direction(xs, number))
        _, tangent, aux = pushed_forward(of_primals, primals, tangents, has_aux, others)
        return tangent, aux if has_aux else ()

    columns, auxes = vmap(column, out_dims=(-1, 0), randomness=randomness)(_numbers(xs))
    by_output = [
        [
            block.reshape((*own.shape[:-1], *x.shape))
            for x, block in zip(xs, _blocks(own, xs, -1), strict=True)
        ]
        for own in leaves_of(columns)
    ]
    jacobian = _nested(columns, primals, argnums, by_output)
    return (jacobian, map_leaves(lambda aux: aux[0], auxes)) if has_aux else jacobian


def hessian(func: Callable[..., Any], argnums: Argnums = 0) -> Function[Any]:
    """Make a compiled function that returns the second derivatives of `func`, as `jacfwd` of `jacrev`.

    >>> eg.func.hessian(lambda x: x[0] ** 2 * x[1])(eg.tensor([2.0, 3.0])).tolist()
    [[6.0, 4.0], [4.0, 0.0]]
    """
    return jacfwd(jacrev(func, argnums), argnums)


def _of_chosen(
    f: Callable[..., Any], argnums: Argnums, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], tuple[Any, ...], Any]:
    """Return `f` as a function of the arguments at `argnums`, then those, and then all the others."""
    given = [argnums] if isinstance(argnums, int) else list(argnums)
    positions = [k % len(args) for k in given if -len(args) <= k < len(args)]
    if not given or len(set(positions)) != len(given):
        raise ArgumentError(
            f"argnums is {argnums}, but must name different ones of the {len(args)} positional arguments"
        )

    def of_primals(*primals: Any) -> Any:
        chosen = dict(zip(positions, primals, strict=True))
        return f(*(chosen.get(k, arg) for k, arg in enumerate(args)), **kwargs)

    others = [arg for k, arg in enumerate(args) if k not in positions], kwargs
    return of_primals, tuple(args[k] for k in positions), others


def _starts(tensors: Sequence[Tensor]) -> list[int]:
    """Where each begins if their elements are numbered in one sequence, and where the last ends."""
    return list(accumulate((x.numel() for x in tensors), initial=0))


def _numbers(tensors: Sequence[Tensor]) -> Tensor:
    return compute(lambda k: k, _starts(tensors)[-1])


def _direction(tensors: Sequence[Tensor], number: Tensor) -> list[Tensor]:
    """Tensors like these, with a one at the element of that number, and zeros elsewhere."""

    def part(x: Tensor, start: int) -> Tensor:
        return compute(
            lambda *i: (capture.position() + start == number.as_element()).to(x.dtype), x.shape
        )

    return list(map(part, tensors, _starts(tensors)))


def _blocks(whole: Tensor, tensors: Sequence[Tensor], dim: int) -> list[Tensor]:
    """Cut an axis that runs over the elements of all the tensors into a stretch for each."""
    pairs = zip(tensors, _starts(tensors), strict=False)
    return [whole.narrow(dim, start, x.numel()) for x, start in pairs]


def _nested(value: Any, primals: Any, argnums: Argnums, blocks: Sequence[Sequence[Tensor]]) -> Any:
    """Nest the blocks as the function's value is, and those of each result as its arguments are."""
    inputs = primals[0] if isinstance(argnums, int) else primals
    return like(value, (like(inputs, own) for own in blocks))
