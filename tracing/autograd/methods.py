"""The methods and attributes of `Tensor` that have to do with `backward()`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, cast

from ...base.errors import DTypeError, GradientError, ShapeError, TraceError
from ..backing import Backing, View
from ..grad_mode import differentiating
from ..routes import detaching_map
from ..state.slots import Change, Kind, Slot
from ..tape import Leaf, Vertex
from ..tensor import Tensor, as_tensor, history_of, tensor, value_of
from ..trace import Trace, current_trace
from . import entry, in_trace


class RemovableHandle:
    """Takes a hook away again, by `remove()` or at the end of a `with` block."""

    def __init__(self, remove: Callable[[], object]) -> None:
        self.remove = remove

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def added_hook(holder: object, name: str, hook: Any, first: bool = False) -> RemovableHandle:
    """Add to a tuple of hooks. It is replaced and never changed, so that a trace notices."""
    old, is_there = getattr(holder, name), [True]
    setattr(holder, name, (hook, *old) if first else (*old, hook))

    def remove() -> None:
        hooks = list(getattr(holder, name))
        if is_there and is_there.pop():
            del hooks[[k for k, other in enumerate(hooks) if other is hook][-1]]
            setattr(holder, name, tuple(hooks))

    return RemovableHandle(remove)


def _holder(x: Tensor) -> Backing | View:
    return x.view_ or x.backing


def _layout(x: Tensor) -> object:
    whole = x.view_.to_backing if x.view_ else detaching_map(x.backing.shape)
    return whole.shape, whole.subscripts


def _own_vertex(x: Tensor) -> Vertex | None:
    """Where its `grad` is kept."""
    if (trace := current_trace()) is None:
        return _holder(x).vertex or history_of(x) or _holder(x).former
    in_trace.require_itself(trace, [x.backing] * (x.view_ is None))
    return in_trace.vertex_in(trace, x)


def _give_leaf(x: Any, _: object, leaf: Leaf | None) -> None:
    if isinstance(x, Tensor):  # and not another library's array
        if leaf and (given := _holder(x).leaf):  # before the call, for the tape
            vars(given).update(vars(leaf))
        else:
            _holder(x).vertex = leaf


def _set_leaf_in(trace: Trace, x: Tensor, leaf: Leaf | None) -> None:
    if x.view_ is None and not x.is_traced:
        in_trace.require_itself(trace, [x.backing])
        if x.backing.memory is not None:
            raise TraceError("set requires_grad of a tensor from outside jit before the call")
        trace.new_leaves += [x.backing] * bool(leaf)
        trace.writes.append(Change(x, Slot(Kind(lambda *_: None, _give_leaf)), None, leaf))
    elif leaf:
        trace.made_leaves.add(differentiating(value_of)(x))
    else:
        trace.made_leaves.discard(differentiating(value_of)(x))
    _holder(x).vertex = leaf


class Differentiable:
    """What `Tensor` gets from here."""

    @property
    def requires_grad(self) -> bool:
        """Whether it collects a gradient in `backward()`, or was computed from a tensor that does."""
        x, trace = cast(Tensor, self), current_trace()
        return in_trace.requires_grad(trace, x) if trace else history_of(x) is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        x = cast(Tensor, self)
        if wanted and not x.dtype.is_floating_point:
            raise DTypeError(f"only floats have gradients, and this tensor has dtype {x.dtype}")
        if bool(wanted) == self.requires_grad:
            return
        if not (wanted or self.is_leaf):
            raise GradientError(
                "this tensor was computed from one that requires a gradient; .detach() it"
            )
        if trace := current_trace():
            _set_leaf_in(trace, x, Leaf() if wanted else None)
        else:
            holder = _holder(x)
            holder.vertex, holder.former = (
                (holder.former or Leaf(), None) if wanted else (None, holder.leaf)
            )

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Have it collect a gradient in `backward()`, and return it.

        >>> x = eg.ones(2).requires_grad_()
        >>> (3 * x).sum().backward()
        >>> x.grad
        tensor([3., 3.])
        """
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> bool:
        """Whether it was not computed from a tensor that requires a gradient."""
        return isinstance(_own_vertex(cast(Tensor, self)), Leaf) or not self.requires_grad

    @property
    def grad_fn(self) -> object:
        """None for a leaf, and otherwise some object."""
        return None if self.is_leaf else "<derived>"

    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients that `backward()` has found for it, or None."""
        vertex = _own_vertex(cast(Tensor, self))
        return entry.grad_of(vertex) if vertex else None

    @grad.setter
    def grad(self, total: Any) -> None:
        x = cast(Tensor, self)
        if total is not None:
            total = as_tensor(total)
            if (total.shape, total.dtype) != (x.shape, x.dtype):
                raise ShapeError(
                    f"the grad of a {x.dtype} tensor of shape {x.shape} cannot be a {total.dtype} "
                    f"tensor of shape {total.shape}"
                )
        if vertex := _own_vertex(x):
            entry.set_grad(vertex, total)
        elif total is not None:
            raise GradientError("this tensor has no grad; call .requires_grad_() on it first")

    @property
    def data(self) -> Tensor:
        """The view from `detach()`. Setting it gives the tensor other memory."""
        return cast(Tensor, self).detach()

    @data.setter
    def data(self, new: Any) -> None:
        x, new = cast(Tensor, self), as_tensor(new)
        if new.backing is x.backing and _layout(new) == _layout(x):  # as after `x.data -= step`
            return
        if current_trace():
            if not x.is_traced or (new.shape, new.dtype) != (x.shape, x.dtype):
                raise TraceError(
                    "inside jit, this tensor cannot get other memory; use .data.copy_(value)"
                )
            x.backing, x.view_ = differentiating(tensor)(x).backing, None
            x.data.assign(new)
            return
        old, vertex, backing = _holder(x), _holder(x).vertex or history_of(x), new.backing
        if new.view_ is None or _layout(new) == _layout(Tensor(backing)):
            new = Tensor(backing)
        is_alone = not (new.view_ or backing.vertex or backing.has_parameter)
        if old.leaf:
            old.vertex, x.backing.has_parameter = None, x.backing.has_parameter and bool(x.view_)
        x.backing, x.view_ = backing, None if is_alone else new.detach().view_
        _holder(x).vertex, backing.has_parameter = vertex, backing.has_parameter or x.can_freeze

    def backward(
        self,
        gradient: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        """Add its gradient to the `grad` of each leaf that it depends on, as `autograd.backward` does."""
        entry.backward(cast(Tensor, self), [gradient], retain_graph, create_graph, inputs=inputs)

    def register_hook(self, hook: Callable[[Tensor], Any]) -> RemovableHandle:
        """Have `hook` called with each gradient for it. What that returns, unless None, takes its place.

        >>> x = eg.ones(2).requires_grad_()
        >>> handle = x.register_hook(lambda gradient: gradient * 2)
        >>> x.sum().backward()
        >>> x.grad
        tensor([2., 2.])
        """
        x, trace = cast(Tensor, self), current_trace()
        if not self.requires_grad:
            raise GradientError("a hook would never run, as this tensor requires no gradient")
        if trace is None or self.is_leaf:
            return added_hook(_own_vertex(x), "hooks", hook)
        if trace.steps or trace.instance:
            raise TraceError(
                "a hook cannot be registered inside a scan or vmap; give an op a gradient rule"
            )
        vertex = trace.retained.setdefault(in_trace.live_value(x), Vertex())
        return added_hook(vertex, "hooks", hook)

    def retain_grad(self) -> None:
        """Have `backward()` keep a `grad` for it, although it is no leaf."""
        if not self.is_leaf or not self.requires_grad:
            self.register_hook(lambda _: None).remove()
            vertex = _own_vertex(cast(Tensor, self))
            assert vertex
            vertex.retains = True

    def detach_(self) -> Self:
        """Let no gradient pass through it to what it was computed from, and return it."""
        x = cast(Tensor, self)
        if x.can_freeze or self.is_leaf:
            return self.requires_grad_(False)
        x.view_ = x.detach().view_
        return self
