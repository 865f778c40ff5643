"""`gradients`, and the transformations built on it: `grad`, `value_and_grad` and `vjp`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from ..base.errors import ArgumentError, DTypeError, GradientError, ShapeError, TraceError
from ..base.origin import here
from ..dsl.ir.values import Input, Shape, Value, filled, topological
from ..graph import autodiff
from ..graph.computation import Computation
from ..graph.network import replayed
from ..graph.unreached import reached_by_each, reached_from, still_unreached
from ..runtime.device import DeviceArray
from ..runtime.foreign import is_array
from .backing import Backing, View
from .calls.arguments import Arguments
from .calls.naming import name_arguments
from .calls.specializer import specialize_call
from .function import Function, Result, jit, needs_trace
from .grad_mode import differentiating, is_grad_enabled
from .routes import before_overlooked_writes
from .running.halved import Halving
from .sizes import as_sizes
from .tape import Leaf, refusing
from .tensor import (
    Tensor,
    as_tensor,
    portable,
    route_of,
    tensor,
    tensor_of,
    uninitialised,
    value_of,
)
from .trace import Trace, current_trace
from .trees import leaves_like, leaves_of, like, map_leaves, unflatten
from .watched import listener

_PullBack = Callable[[Any], tuple[Any, ...]]


def require_float(x: Any, role: str) -> Tensor:
    if not isinstance(x, Tensor):
        raise DTypeError(f"{role} must be a tensor, not a {type(x).__name__}")
    if not x.dtype.is_floating_point:
        raise DTypeError(
            f"{role} has dtype {x.dtype}, and only floats have gradients; convert it with .float()"
        )
    return x


def gradients(y: Any, xs: Tensor | Iterable[Tensor], dy: Any = None) -> list[Tensor]:
    """Inside `jit`, return the gradient of `y` for each of `xs`, or zeros where `y` does not use it.

    `y` is one number, unless `dy` gives a cotangent of its shape. Both may be tuples.

    >>> w = eg.tensor([1.0, 2.0])
    >>> @eg.jit
    ... def step():
    ...     (slope,) = eg.gradients((w * w).sum(), [w])
    ...     w.sub_(0.25 * slope)
    >>> step()
    >>> w
    tensor([0.5, 1. ])
    """
    found = gradients_of(y, xs, dy)
    _keep_off_tape()
    return found


def _keep_off_tape() -> None:
    """A loop that takes its gradients this way has no `backward()` to free a tape, nor a `no_grad`."""
    trace = current_trace()
    assert trace is not None
    trace.refusal = (
        "it comes from a compiled function that calls eg.gradients or eg.grad; there, use "
        "eg.autograd.grad with create_graph=True, or eg.func.grad"
    )


def gradients_of(y: Any, xs: Tensor | Iterable[Tensor], dy: Any = None) -> list[Tensor]:
    if (trace := current_trace()) is None:
        raise TraceError(
            "eg.gradients works inside a function under @eg.jit; elsewhere use backward() or eg.grad(f)"
        )
    is_off = not is_grad_enabled()
    with differentiating:
        outputs, cotangents = seeded(y, dy)
        xs = [xs] if isinstance(xs, Tensor) else list(xs)
        used = set(topological(outputs))
        targets = [version_in(used, require_float(x, "what a gradient is taken for")) for x in xs]
        trace.differentiated.update(x.backing for x in xs)
        found = autodiff.gradients(outputs, cotangents, targets, hooks=hooks_of(trace))
        if constants := [pair for pair in zip(targets, found, strict=True) if not pair[1].operands]:
            reached = reached_from(outputs)
            unused = {target: zeros for target, zeros in constants if target not in reached}
            trace.require_at_hand(unused)
            _require_no_stand_ins(
                [x for x, v in zip(xs, targets, strict=True) if v in unused], reached
            )
            trace.unreached.update(unused.values())
        if is_off and trace.unreached.issuperset(found):
            raise GradientError("under no_grad(), every gradient is zero; use eg.enable_grad()")
        return [
            tensor_of(g) if g in trace.unreached else after_hooks(_leaf_hooks(x), tensor_of(g))
            for x, g in zip(xs, found, strict=True)
        ]


def with_later_gradients(ys: Sequence[Tensor], targets: Sequence[Value]) -> list[Tensor]:
    """End a trace with these results, and with their gradients for cotangents that are yet to come.

    Its runner is then a `HalvedRunner`, unless no result has a gradient.
    """
    trace = current_trace()
    assert trace is not None
    results = list(map(value_of, ys))
    smooth = [
        k
        for k, (y, bits) in enumerate(zip(results, reached_by_each(results, targets), strict=True))
        if y.dtype.is_floating_point and (bits or (targets and not y.size))
    ]
    if not smooth:
        return list(ys)
    outputs = [results[k] for k in smooth]
    cotangents = [Input(shape=y.shape, dtype=y.dtype, name="gradient") for y in outputs]
    trace.halving = Halving(len(ys), smooth, cotangents, targets)
    found = autodiff.gradients(outputs, cotangents, targets, hooks=hooks_of(trace))
    return [*ys, *map(tensor_of, found)]


def _require_no_stand_ins(unused: Sequence[Tensor], reached: Collection[Value]) -> None:
    """Zeros would be right for a parameter's detached view, but hardly what was meant."""
    for x in unused:
        is_detached = x.view_ and x.view_.link.detaches and not (x.view_.leaf or x.can_freeze)
        if is_detached and x.backing.has_parameter and value_of(Tensor(x.backing)) in reached:
            raise GradientError(
                "this is a detached view of a parameter, as state_dict() gives; take the gradient for "
                "the parameter, from named_parameters() or state_dict(keep_vars=True)"
            )


def seeded(y: Any, dy: Any) -> tuple[list[Value], list[Value]]:
    """Return the values to differentiate, and their cotangents."""
    outputs = [value_of(require_float(leaf, "the value to differentiate")) for leaf in leaves_of(y)]
    given = [None] * len(outputs) if dy is None else leaves_like(y, dy, "dy")
    cotangents: list[Value] = []
    for output, seed in zip(outputs, given, strict=True):
        require_fitting(as_sizes(output.shape), seed := seed if seed is None else as_tensor(seed))
        origin = replace(here(), backward=True)
        cotangents.append(
            filled(output.shape, 1, output.dtype, origin=origin)
            if seed is None
            else value_of(tensor(seed, output.dtype))
        )
    return outputs, cotangents


def require_fitting(shape: Shape, cotangent: Tensor | None) -> None:
    if cotangent is None and math.prod(shape) != 1:
        raise ShapeError(
            f"a gradient needs one number, not shape {shape}; reduce it, as with .sum(), or pass "
            "a cotangent of that shape"
        )
    if cotangent is not None and cotangent.shape != shape:
        raise ShapeError(f"a cotangent has shape {cotangent.shape}, but its value has {shape}")


def after_hooks(hooks: Iterable[Callable[[Tensor], Any]], gradient: Tensor) -> Tensor:
    for hook in hooks:
        if (new := hook(gradient)) is not None:
            if not isinstance(new, Tensor) or (new.shape, new.dtype) != (
                gradient.shape,
                gradient.dtype,
            ):
                raise GradientError(
                    f"a hook must return None, or a {gradient.dtype} tensor of shape {gradient.shape}"
                )
            gradient = new
    return gradient


def hooks_of(trace: Trace) -> dict[Value, Callable[[Value], Value]]:
    def run(hooks: Iterable[Callable[[Tensor], Any]], gradient: Value) -> Value:
        return value_of(after_hooks(hooks, tensor_of(gradient)))

    return {
        value: functools.partial(run, v.hooks) for value, v in trace.retained.items() if v.hooks
    }


def _leaf_hooks(x: Tensor) -> Sequence[Callable[[Tensor], Any]]:
    return leaf.hooks if (leaf := watched_leaf(x.view_ or x.backing)) else ()


def watched_leaf(holder: Backing | View) -> Leaf | None:
    """Return its leaf. A trace then serves only calls at which it has one too, or none too."""
    is_state = not isinstance(holder, Backing) or holder.memory is not None
    if is_state and (listening := listener.get()):
        listening.read_field(holder, "leaf")
    return holder.leaf


def unreached_among(grads: Sequence[Any]) -> list[int]:
    """Find the positions of the gradients that the loss has no use for, which PyTorch gives as None."""
    tensors = {k: grad for k, grad in enumerate(grads) if isinstance(grad, Tensor)}
    if (trace := current_trace()) is None:
        return [k for k, grad in tensors.items() if grad.backing.is_unreached]
    values, positions = list(map(value_of, tensors.values())), list(tensors)
    return [positions[k] for k in still_unreached(values, trace.unreached)]


def with_unreached(grads: Sequence[Tensor], positions: Collection[int]) -> list[Tensor]:
    """Mark these gradients so again, after they were kept in tensors of their own."""
    for k in positions:
        if trace := current_trace():
            trace.unreached.add(value_of(grads[k]))
        else:
            grads[k].backing.is_unreached = True
    return list(grads)


def version_in(used: set[Value], x: Tensor) -> Value:
    """Find the tensor's latest value among those that were used, as it may have been assigned to since."""
    trace, current = current_trace(), value_of(x)
    assert trace is not None
    # A parameter that is frozen now may have been read before it was.
    thawed = [value_of(Tensor(x.backing, x.view_))] * x.is_frozen
    own, routed = (trace.earlier.get(key or x.backing, ()) for key in (x.view_, route_of(x)))
    versions = (*own, *thawed, *routed, current)
    latest = next((value for value in reversed(versions) if value in used), current)
    return before_overlooked_writes(latest)


def _independent(tree: Any) -> Any:
    """Make copies that nothing else has read, so that only paths through the argument count."""

    def copy(leaf: Any) -> Tensor:
        result = require_float(tensor(leaf), "an argument to differentiate for")
        if isinstance(leaf, Tensor):
            value_of(result).name = value_of(leaf).name
        return result

    return map_leaves(copy, tree)


def _called(f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name_arguments(f, args, kwargs)
    return f(*args, **kwargs)


def _require_one_route(given: Any, copies: Any, others: Any, result: Any) -> None:
    """Only what is read through the argument counts, as in JAX. That must not pass for PyTorch's.

    The two differ where the function reaches the argument as a module's parameter, or only so.
    """
    trace = current_trace()
    assert trace is not None
    pairs = [
        (x, copy)
        for x, copy in zip(leaves_of(given), leaves_of(copies), strict=True)
        if isinstance(x, Tensor) and not x.is_traced
    ]
    if not pairs:
        return
    trace.differentiated.update(x.backing for x, _ in pairs)
    starts = {value_of(copy) for _, copy in pairs}
    outputs = [value_of(y) for y in leaves_of(result) if is_smooth(y)]
    reached = reached_from(outputs, stop=starts)
    passed = {x.backing for x in leaves_of(others) if isinstance(x, Tensor)}
    for x, copy in pairs:
        is_only_route = value_of(copy) not in reached and x.backing not in passed
        is_parameter = x.backing.has_parameter and x.backing not in passed
        if (is_only_route or is_parameter) and value_of(x) in reached:
            raise GradientError(
                f"the function reads its argument of shape {x.shape} through a module or a closure, "
                "and eg.grad only follows what is read through the argument; under eg.jit, use "
                "eg.gradients(loss, params), or pass a .clone() to hold the other route constant"
            )


def _pinned(tree: Any) -> Any:
    """Make tensors that keep the present values, whatever is assigned to the originals later."""
    return map_leaves(lambda x: tensor_of(value_of(x)), tree)


def value_and_grad(
    f: Callable[..., Result], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function[tuple[Result, Any]]:
    """Make a compiled function that returns `f`'s value, and its gradient as `grad` gives it.

    With `has_aux`, `f` returns a pair, of which only the first is differentiated. The value is then
    that pair.

    >>> eg.value_and_grad(lambda x: (x * x).sum())(eg.tensor([1.0, 2.0]))
    (tensor(5.), tensor([2., 4.]))
    """
    # A partial, and not a closure, so that a deep copy follows a method to its object's copy.
    with_gradient = functools.partial(_value_and_gradient, f, argnums, has_aux)
    return jit(functools.update_wrapper(with_gradient, f, updated=()))


def _value_and_gradient(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _keep_off_tape()
    return value_and_gradient(f, *args, **kwargs)


@differentiating
def value_and_gradient(
    f: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool, /, *args: Any, **kwargs: Any
) -> Any:
    positions = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(-len(args) <= k < len(args) for k in positions):
        raise ArgumentError(
            f"argnums is {argnums}, but the call has {len(args)} positional arguments"
        )
    positions = [k % len(args) for k in positions]
    chosen = {k: _independent(args[k]) for k in positions}
    targets = _pinned([chosen[k] for k in positions])
    result = _called(f, [chosen.get(k, arg) for k, arg in enumerate(args)], kwargs)
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise ArgumentError("with has_aux=True, the function must return a pair (value, aux)")
    value = require_float(result[0] if has_aux else result, "the value to differentiate")
    others = [arg for k, arg in enumerate(args) if k not in chosen], kwargs
    _require_one_route([args[k] for k in positions], targets, others, value)
    found = like(targets, gradients_of(value, leaves_of(targets)))
    return result, found[0] if isinstance(argnums, int) else tuple(found)


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function[Any]:
    """Make a compiled function that returns the gradient of `f`, which must return one number.

    `argnums` is the position of the argument to differentiate for, or a sequence of positions, which
    gives a tuple. Such an argument may be a nest of tuples, lists and dicts. With `has_aux`, `f` returns
    `(value, aux)`, and the result is `(gradient, aux)`. Apply it again for higher derivatives.

    >>> cube = lambda x: x**3
    >>> eg.grad(cube)(eg.tensor(4.0)), eg.grad(eg.grad(cube))(eg.tensor(4.0))
    (tensor(48.), tensor(24.))
    """
    gradient = functools.partial(_gradient, f, argnums, has_aux)
    return jit(functools.update_wrapper(gradient, f, updated=()))


def _gradient(
    f: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool, /, *args: Any, **kwargs: Any
) -> Any:
    result, found = _value_and_gradient(f, argnums, has_aux, *args, **kwargs)
    return (found, result[1]) if has_aux else found


@differentiating
def vjp(f: Callable[..., Result], *primals: Any) -> tuple[Result, _PullBack]:
    """Return `f(*primals)`, and a function from its cotangent to a tuple of the primals' cotangents.

    >>> y, pull_back = eg.vjp(lambda x: x * x, eg.tensor([1.0, 3.0]))
    >>> y, pull_back(eg.tensor([1.0, 10.0]))
    (tensor([1., 9.]), (tensor([ 2., 60.]),))
    """
    if current_trace() is None:
        return _vjp_at_once(f, primals)
    result, targets = called_on_copies(f, primals)
    outputs = map_leaves(lambda y: tensor_of(value_of(y)) if is_smooth(y) else None, result)

    @differentiating
    def pull_back(cotangent: Any) -> tuple[Any, ...]:
        pairs = [(y, dy) for y, dy in _paired(outputs, cotangent) if y is not None]
        found = gradients_of([y for y, _ in pairs], leaves_of(targets), [dy for _, dy in pairs])
        return tuple(like(targets, found))

    return result, pull_back


def called_on_copies(f: Callable[..., Any], primals: Any, others: Any = ()) -> tuple[Any, Any]:
    """Return `f(*primals)`, and the copies to differentiate it for. It also reads `others`."""
    copies = _independent(primals)
    targets = _pinned(copies)
    result = _called(f, copies, {})
    _require_one_route(primals, targets, others, result)
    return result, targets


def is_smooth(x: object) -> bool:
    """Say whether it is a tensor of floats, and so can have a gradient."""
    return isinstance(x, Tensor) and x.dtype.is_floating_point


def _paired(result: Any, cotangent: Any) -> list[tuple[Any, Any]]:
    cotangents = leaves_like(result, cotangent, "the cotangent")
    return list(zip(leaves_of(result), cotangents, strict=True))


def _vjp_at_once(f: Callable[..., Any], primals: tuple[Any, ...]) -> tuple[Any, _PullBack]:
    """The backward pass runs later, on a snapshot of all that `f` read, random state included."""
    seeds: list[Tensor] = []

    def both(*primals: Any) -> Any:
        result, pull_back = vjp(f, *primals)
        cotangent = map_leaves(
            lambda y: portable(uninitialised(y.shape, y.dtype)) if is_smooth(y) else None, result
        )
        seeds.extend(filter(is_smooth, leaves_of(cotangent)))
        return result, pull_back(cotangent)

    arguments = Arguments(map_leaves(lambda x: x if is_array(x) else tensor(x), primals), {})
    whole = specialize_call(both, arguments)
    forward_structure, backward_structure = whole.result_structure[2]
    computation = whole.computation
    results, stored = whole.results, computation.outputs[len(whole.results) :]
    count = len(results) - len(arguments.backings)
    inputs = whole.input_arrays(arguments)
    snapshot = _snapshot(inputs, arguments)
    forward = whole.computing(
        replace(computation, outputs=[*results[:count], *stored]),
        result_structure=forward_structure,
        result_leaves=whole.result_leaves[: len(whole.result_leaves) - len(arguments.backings)],
        unreached=(),
    )
    backward = whole.computing(Computation(computation.inputs, results[count:])).runner
    result = forward(arguments)

    def pull_back(cotangent: Any) -> tuple[Any, ...]:
        given = list(map(Tensor, snapshot))
        cotangents = (dy for y, dy in _paired(result, cotangent) if is_smooth(y))
        for seed, dy in zip(seeds, cotangents, strict=True):
            dy = tensor(dy, seed.dtype, whole.device)
            require_fitting(seed.shape, dy)
            if seed.backing.array in inputs:
                given[inputs.index(seed.backing.array)] = dy
        if current_trace() or any(x.backing.vertex for x in given):  # under vmap, or on the tape
            found = _replayed_on(given, computation.inputs, results[count:])
        else:
            arrays = backward.run([x.backing.array for x in given])
            found = [Tensor(Backing.of(array)) for array in arrays]
        return tuple(unflatten(backward_structure, found))

    return result, pull_back


def _snapshot(inputs: Sequence[DeviceArray], arguments: Arguments) -> list[Backing]:
    """Copy a call's inputs. Each copy takes the place of its original on the tape."""
    vertices = [*map(arguments.vertices.get, range(len(arguments.arrays)))]
    vertices += (backing.vertex for backing in arguments.captured)
    if any(root.vertex for root in arguments.roots):
        refusal = refusing(
            "this vjp reads a view that has a gradient of its own; pass it as a primal"
        )
        vertices = [refusal] * len(vertices)
    copies = [Backing.of(array.copy()) for array in inputs]
    for copy, vertex in zip(copies, vertices, strict=False):
        copy.vertex = vertex if copy.dtype.is_floating_point else None
    return copies


@needs_trace
def _replayed_on(
    given: Sequence[Tensor], inputs: Sequence[Value], roots: Sequence[Value]
) -> list[Tensor]:
    again = replayed(roots, dict(zip(inputs, map(value_of, given), strict=True)))
    return [tensor_of(again[root]) for root in roots]
