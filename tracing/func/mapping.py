"""`vmap`: a function is traced for one instance, and its graph is then given a row for each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from ...base.errors import ArgumentError, DTypeError, GradientError, ShapeError, TraceError
from ...base.origin import here
from ...dsl.ir import affine
from ...dsl.ir.operations import Reducer
from ...dsl.ir.values import Check, Input, Scope, Value, new_scope, stage_over, topological
from ...graph.batching import Batch, batched, has_rows, over_rows, repeated
from ...graph.scans.building import placeholder, view
from ..calls.naming import name_arguments
from ..function import Function
from ..printing import Line, Loop, with_tensors
from ..sameness import are_identical
from ..sizes import as_size
from ..tensor import Tensor, tensor_of, value_of
from ..trace import Trace, current_trace
from ..trees import children_of, leaves_of, like, map_leaves, with_children
from .transformed import transformed

_RANDOMNESS = ("error", "same", "different")


class _Mapped(NamedTuple):
    """An argument that has a row for each instance, along its axis `dim`."""

    whole: Tensor
    dim: int
    rows: Value


class _Effects(NamedTuple):
    """What one instance does besides giving its results."""

    checks: list[Check]
    printed: list[Line | Loop]

    @property
    def roots(self) -> list[Value]:
        shown = (value_of(x) for x in leaves_of(self.printed) if isinstance(x, Tensor))
        return [*(check.flag for check in self.checks), *shown]

    def add_to(self, trace: Trace, size: int, rows_of: Callable[[Value], Value]) -> None:
        """Have all the instances do it."""
        for check in self.checks:
            trace.checks.append(replace(check, flag=over_rows(rows_of(check.flag), Reducer.MAX)))
        if self.printed:
            lines = with_tensors(lambda x: tensor_of(rows_of(value_of(x))), self.printed)
            trace.printed.append(Loop(lines, as_size(size), reverse=False))


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Function[Any]:
    """Make a compiled function that applies `func` to each slice of its arguments, and stacks the results.

    Args:
        in_dims: The axis to map over, or a tuple with one for each positional argument, which may be
            nested as that is. None gives all instances the whole argument, as a keyword does.
        out_dims: Where the new axis goes in the results. None is for a result that all instances share.
        randomness: Whether a random draw is an "error", the "same" for all instances, or "different".
        chunk_size: How many instances to compute at a time, to save memory. All, by default.

    >>> eg.func.vmap(eg.dot, in_dims=(0, None))(eg.tensor([[1.0, 2.0], [3.0, 4.0]]), eg.ones(2))
    tensor([3., 7.])
    """
    require_options(randomness, chunk_size)
    for name, dims in (("in_dims", in_dims), ("out_dims", out_dims)):
        if not all(dim is None or isinstance(dim, int) for dim in leaves_of(dims)):
            raise ArgumentError(f"{name} may hold only ints and None, but is {dims!r}")
    return transformed(_vmap, func, in_dims, out_dims, randomness, chunk_size)


def require_options(randomness: str = "error", chunk_size: int | None = None) -> None:
    if randomness not in _RANDOMNESS:
        raise ArgumentError(f"randomness must be one of {_RANDOMNESS}, not {randomness!r}")
    if chunk_size is not None and not (isinstance(chunk_size, int) and chunk_size > 0):
        raise ArgumentError(f"chunk_size must be None or an int above 0, not {chunk_size!r}")


def _vmap(
    f: Callable[..., Any],
    in_dims: Any,
    out_dims: Any,
    randomness: str,
    chunk_size: int | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    trace = current_trace()
    assert trace is not None
    pairs = zip(leaves_of(args), _dims_for(args, in_dims, "in_dims"), strict=True)
    mapped = {k: _mapped(x, dim) for k, (x, dim) in enumerate(pairs) if dim is not None}
    size = _common_size([x.rows for x in mapped.values()])
    row = affine.variable(0, size)
    numbers = stage_over([row], row, origin=here())

    with new_scope() as scope:
        number = placeholder(numbers, sliced=True)
        instances = {k: placeholder(x.rows, sliced=True) for k, x in mapped.items()}
        handles = {k: tensor_of(one) for k, one in instances.items()}
        own = _with_leaves(args, (handles.get(k, x) for k, x in enumerate(leaves_of(args))))
        with _one_instance(trace, randomness, scope, number) as effects:
            name_arguments(f, own, kwargs)
            result = f(*own, **kwargs)
        outputs = {k: value_of(y) for k, y in enumerate(leaves_of(result)) if isinstance(y, Tensor)}
    written = {
        k: last for k, x in handles.items() if (last := trace.read(x.backing)) is not instances[k]
    }

    roots = [*outputs.values(), *written.values(), *effects.roots]
    rows: dict[Input, Value] = {instances[k]: x.rows for k, x in mapped.items()} | {number: numbers}
    chunk = int(chunk_size) if chunk_size and as_size(size) > chunk_size else None
    resume = functools.partial(_resumed, randomness, number, chunk is not None)
    new = dict(zip(roots, batched(roots, rows, resume, chunk), strict=True))

    def rows_of(value: Value) -> Value:
        return new[value] if has_rows(new[value], value) else repeated(new[value], size)

    def stacked(value: Value, dim: int) -> Tensor:
        whole = rows_of(value)
        return tensor_of(_moved(whole, 0, _axis(dim, whole, "out_dims")))

    effects.add_to(trace, size, rows_of)
    _require_unshared(trace, [mapped[k] for k in written], list(mapped.values()), roots)
    for k, value in written.items():
        mapped[k].whole.assign(stacked(value, mapped[k].dim))

    leaves = leaves_of(result)
    is_lone_dim = isinstance(result, Tensor) and isinstance(out_dims, tuple) and len(out_dims) == 1
    for k, dim in enumerate(
        _dims_for(result, out_dims[0] if is_lone_dim else out_dims, "out_dims")
    ):
        if k not in outputs:
            if dim is not None:
                raise DTypeError(
                    f"a function under vmap returned a {leaves[k].__class__.__name__}, which cannot "
                    "be stacked; return a tensor, or give None for it in out_dims"
                )
        elif dim is not None:
            leaves[k] = stacked(outputs[k], dim)
        elif has_rows(new[outputs[k]], outputs[k]):
            raise ArgumentError("out_dims has None for a result that depends on a mapped argument")
        elif new[outputs[k]] is not outputs[k]:
            leaves[k] = tensor_of(new[outputs[k]])
    return like(result, leaves)


@contextmanager
def _one_instance(trace: Trace, randomness: str, scope: Scope, number: Value) -> Iterator[_Effects]:
    """Inside, the trace is that of the instance with this `number`."""
    outer = trace.checks, trace.printed, trace.steps, trace.instance, trace.may_draw
    trace.checks, trace.printed = effects = _Effects([], [])
    trace.steps, trace.instance = trace.steps + [number] * (randomness == "different"), scope
    trace.may_draw &= randomness != "error"
    try:
        yield effects
    finally:
        trace.checks, trace.printed, trace.steps, trace.instance, trace.may_draw = outer


@contextmanager
def _resumed(randomness: str, number: Value, is_in_scan: bool, batch: Batch) -> Iterator[None]:
    """The block in which a custom gradient is traced, once its vmap is over."""
    trace = current_trace()
    assert trace is not None
    with _one_instance(trace, randomness, batch.scope, number) as effects:
        yield
    if is_in_scan and any(effects):
        raise GradientError(
            "under vmap with a chunk_size, a custom gradient cannot print, or use a subscript or "
            "divisor that needs a run-time check; take the gradient inside the vmap",
            effects.checks[0].origin if effects.checks else None,
        )
    effects.add_to(trace, batch.size, batch.rows_of)


def _dims_for(tree: Any, dims: Any, what: str) -> list[int | None]:
    """One for each leaf. A dim stands for all that is nested in its place."""
    if children_of(dims) is None:
        return [dims] * len(leaves_of(tree))
    if isinstance(tree, dict) and isinstance(dims, dict) and tree.keys() == dims.keys():
        return [dim for key in tree for dim in _dims_for(tree[key], dims[key], what)]
    if isinstance(tree, tuple | list) and isinstance(dims, tuple | list) and len(tree) == len(dims):
        return [dim for pair in zip(tree, dims, strict=True) for dim in _dims_for(*pair, what)]
    raise ArgumentError(
        f"{what} has {dims!r} for what is nested as {map_leaves(lambda _: 'x', tree)!r}"
    )


def _with_leaves(tree: Any, leaves: Iterator[Any]) -> Any:
    """A container with no mapped tensor in it stays itself, so that the function can write to it."""
    if (children := children_of(tree)) is None:
        return next(leaves)
    items = [_with_leaves(child, leaves) for child in children]
    return tree if are_identical(items, children) else with_children(tree, items)


def _axis(dim: int, value: Value, what: str) -> int:
    if not -len(value.shape) <= dim < len(value.shape):
        raise ShapeError(
            f"{what} has {dim} for a tensor of shape {value.shape}, which has no such axis"
        )
    return int(dim) % len(value.shape)


def _mapped(x: Any, dim: int) -> _Mapped:
    if not isinstance(x, Tensor):
        raise DTypeError(
            f"vmap cannot map over a {x.__class__.__name__}; give None for it in in_dims"
        )
    whole = value_of(x)
    return _Mapped(x, dim, _moved(whole, _axis(dim, whole, "in_dims"), 0))


def _moved(value: Value, source: int, target: int) -> Value:
    """A node of its own, with the axis `source` at `target`."""
    order = [k for k in range(len(value.shape)) if k != source]
    order.insert(target, source)
    shape = [value.shape[k] for k in order]
    return view(value, shape, lambda *axes: [axes[order.index(k)] for k in range(len(order))])


def _common_size(rows: Sequence[Value]) -> int:
    if not rows:
        raise ArgumentError("vmap needs a positional argument to map over, but in_dims names none")
    first, *others = (value.shape[0] for value in rows)
    if any(as_size(size) != as_size(first) for size in others):
        raise ShapeError(f"the axes that vmap maps over must have one size, not {[first, *others]}")
    return first


def _require_unshared(
    trace: Trace, written: Sequence[_Mapped], mapped: Sequence[_Mapped], roots: Sequence[Value]
) -> None:
    """A write to an argument is made after the function, so no other route would have seen it."""
    read = set(topological(roots)) if written else set()
    for x in written:
        backing = x.whole.backing
        is_twice = sum(other.whole.backing is backing for other in mapped) > 1
        if is_twice or trace.read(backing) in read:
            raise TraceError(
                "a function under vmap assigns to an argument that it also reaches by another "
                "route; pass a .clone() for one of them"
            )
