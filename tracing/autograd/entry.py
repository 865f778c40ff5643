"""`backward` and `grad`, which go through the graph of a trace, or else through the tape."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ...base.errors import ArgumentError, GradientError
from ..differentiate import require_fitting, require_float
from ..function import op
from ..grad_mode import GradMode, differentiating
from ..notation import compute
from ..tape import Vertex
from ..tensor import Tensor, as_tensor, history_of, tensor
from ..trace import current_trace
from . import in_trace
from .sweep import Sweep, gradient_sum

Tensors = Tensor | Iterable[Tensor]


def _listed(xs: Tensors, role: str) -> list[Tensor]:
    return [require_float(x, role) for x in (xs if _is_several(xs) else [xs])]


def _is_several(xs: object) -> bool:
    return isinstance(xs, Iterable) and not hasattr(xs, "shape")


def _paired(outputs: Tensors, cotangents: Any) -> tuple[list[Tensor], list[Any]]:
    ys = _listed(outputs, "the value to differentiate")
    if cotangents is None:
        return ys, [None] * len(ys)
    dys = list(cotangents) if _is_several(cotangents) else [cotangents]
    if len(dys) != len(ys):
        raise ArgumentError(f"there are {len(dys)} cotangents for {len(ys)} tensors")
    return ys, dys


def _vertex(x: Tensor) -> Vertex:
    if (vertex := history_of(x)) is None:
        raise in_trace.nothing_requires_grad()
    return vertex


def _swept(
    ys: Sequence[Tensor], dys: Sequence[Any], xs: Sequence[Tensor] | None, frees: bool
) -> dict[Vertex, Tensor]:
    seeds = []
    for y, dy in zip(ys, dys, strict=True):
        require_fitting(y.shape, dy := dy if dy is None else as_tensor(dy))
        seed = tensor(1, y.dtype).expand(y.shape) if dy is None else dy
        seeds.append((_vertex(y), tensor(seed, y.dtype, y.device)))
    return Sweep(seeds, None if xs is None else set(map(_vertex, xs))).run(frees)


def grad_of(vertex: Vertex) -> Tensor | None:
    """What a trace has set, it reads with no dependence on what was there before."""
    trace = current_trace()
    is_own = trace and vertex in trace.written_leaves
    total: Tensor | None = object.__getattribute__(vertex, "total") if is_own else vertex.total
    return total


def set_grad(vertex: Vertex, total: Tensor | None) -> None:
    vertex.total = total
    if trace := current_trace():
        trace.written_leaves.add(vertex)


@op
def accumulate(total: Tensor, more: Tensor) -> None:
    total.assign(compute(lambda *i: total[i] + more[i], total.shape))


def backward(
    tensors: Tensors,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | None = None,
) -> None:
    """Add the tensors' gradients to the `grad` of each leaf that they depend on, or only of `inputs`.

    Args:
        grad_tensors: A cotangent for each. A tensor of one number needs none.
        retain_graph: Keep what is needed to do this again. The default is `create_graph`.
        create_graph: Let the gradients be differentiated in turn.

    >>> w = nn.Parameter([1.0, 2.0])
    >>> eg.autograd.backward([(w * w).sum(), w.sum()])
    >>> w.grad
    tensor([3., 5.])
    """
    ys, dys = _paired(tensors, grad_tensors)
    xs = None if inputs is None else _listed(inputs, "what a gradient is taken for")
    frees = not (create_graph if retain_graph is None else retain_graph)
    found: dict[Any, Tensor]
    if trace := current_trace():
        for x in xs or ():
            x.retain_grad()
        with differentiating:
            chosen = None if xs is None else {in_trace.vertex_in(trace, x) for x in xs}
            found = in_trace.leaf_gradients(trace, ys, dys, chosen)
            found = found if create_graph else {k: in_trace.constant(g) for k, g in found.items()}
        if frees:
            trace.refusal = "it comes from a compiled function that has called backward() itself"
    else:
        with GradMode(create_graph, is_users=False):
            found = _swept(ys, dys, xs, frees)
    for vertex, more in found.items():
        add_to_grad(vertex, more, create_graph)


def add_to_grad(vertex: Vertex, more: Tensor, create_graph: bool = False) -> None:
    with GradMode(create_graph, is_users=False):
        if (total := grad_of(vertex)) is None:
            set_grad(vertex, more)
        elif create_graph:
            set_grad(vertex, gradient_sum(total, more))
        else:
            accumulate(total, more)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool | None = None,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """Return the outputs' gradient for each of `inputs`, and leave every `grad` as it is.

    An input that they do not depend on raises. With `allow_unused` it gets None, and with
    `materialize_grads` zeros. The other arguments are as for `backward`.

    >>> x = eg.tensor(2.0, requires_grad=True)
    >>> (slope,) = eg.autograd.grad(x**3, x, create_graph=True)
    >>> slope, eg.autograd.grad(slope, x)[0]
    (tensor(12.), tensor(12.))
    """
    ys, dys = _paired(outputs, grad_outputs)
    xs = _listed(inputs, "what a gradient is taken for")
    found: list[Tensor | None]
    if trace := current_trace():
        with differentiating:
            found = in_trace.gradients_for(trace, ys, dys, xs)
            if not create_graph:
                found = [g if g is None else in_trace.constant(g) for g in found]
    else:
        with GradMode(create_graph, is_users=False):
            totals = _swept(
                ys, dys, xs, not (create_graph if retain_graph is None else retain_graph)
            )
        found = [totals.get(_vertex(x)) for x in xs]
    for k, x in enumerate(xs):
        if found[k] is None and materialize_grads:
            found[k] = tensor(tensor(0, x.dtype, x.device).expand(x.shape))
        elif found[k] is None and not allow_unused:
            raise GradientError(f"the outputs do not depend on input {k}; pass allow_unused=True")
    return tuple(found)
