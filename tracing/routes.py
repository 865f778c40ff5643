"""Reads and writes through a chain of views, and what they mean for gradients."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from ..dsl.ir import affine, algebra
from ..dsl.ir.lengths import witness
from ..dsl.ir.operations import Op
from ..dsl.ir.values import Custom, Part, Shape, Value, mapped
from ..dsl.views import IndexMap, broadcast_indices
from .backing import Backing, View, map_to, root_of
from .grad_mode import no_grad_block
from .tape import Overwrite, Reindexing, Vertex, pass_on_retention, result_of
from .trace import Trace, current_trace

_MOST_PARENTS = 32  # outside a trace, where a loop of `x = x[1:]` would keep them all
MOST_MAPS = 4096

_remembered_after = lru_cache(MOST_MAPS)(IndexMap.after)


def _after(outer: IndexMap, inner: IndexMap) -> IndexMap:
    is_plain = not (witness.get() or outer.uses_traced_values or inner.uses_traced_values)
    return _remembered_after(outer, inner) if is_plain else outer.after(inner)


@lru_cache(MOST_MAPS)
def detaching_map(shape: Shape) -> IndexMap:
    return IndexMap(shape, affine.variables(shape), shape, detaches=True)


def view_of(parent: View | None, index_map: IndexMap) -> View:
    if parent is None:
        return View(index_map)
    to_backing = _after(index_map, parent.to_backing)
    if index_map.detaches and not current_trace():
        return View(to_backing)
    if parent.depth >= _MOST_PARENTS and not (parent.is_root or current_trace()):
        return View(to_backing, parent.parent, _after(index_map, parent.link), parent.depth)
    return View(to_backing, parent, index_map, parent.depth + 1)


def read(trace: Trace, backing: Backing, view: View | None) -> Value:
    """Return the value that is seen through the view, which under `no_grad` passes no gradient on."""
    value = _read(trace, backing, view)
    if not ((block := no_grad_block.get()) and value.dtype.is_floating_point):
        return value
    if (block, value) not in trace.constants:
        constant = detached_value(value)
        trace.constants[block, value] = trace.constants[block, constant] = constant
    return trace.constants[block, value]


def _read(trace: Trace, backing: Backing, view: View | None) -> Value:
    if view is None:
        value = trace.read(backing)
    else:
        source = _read(trace, backing, view.parent)
        if view not in trace.views or trace.views[view][0] is not source:
            _set(trace, view, source, view.link.read_value(source))
        value = trace.views[view][1]
    if (holder := view or backing).vertex:
        trace.tracked[value] = holder
    return value


def _set(trace: Trace, view: View, source: Value, value: Value) -> None:
    trace.earlier.setdefault(view, []).extend(trace.views.get(view, ())[1:])
    trace.views[view] = source, value


def detached_value(value: Value) -> Value:
    """Make the same value, through which no gradient passes."""
    result = mapped(value, algebra.apply(Op.DETACH, value.element))
    result.order, result.scope, result.name = value.order, value.scope, value.name
    return result


def write(trace: Trace, backing: Backing, view: View | None, new: Value) -> None:
    """As in PyTorch, gradients overlook a write under `no_grad`, or through a detached view of a tensor."""
    old, block, root = trace.read(backing), no_grad_block.get(), view
    while root and not root.link.detaches:
        root = root.parent
    whole = view.to_backing.written_value(old, new) if view else new
    if not ((block or root) and old.dtype.is_floating_point):
        trace.write(backing, whole)
        if old in trace.retained:
            pass_on_retention(trace.retained[old], trace.retained.setdefault(whole, Vertex()))
    elif trace.constants.get((block, old)) is old:
        trace.write(backing, trace.constants.setdefault((block, whole), whole))
    elif block or root is None or root.leaf:
        trace.write(backing, _in_place_of(old, whole))
    else:  # the detached view itself does pass a gradient on to what was written
        part, before = map_to(root, view), _read(trace, backing, root)
        trace.write(backing, _in_place_of(old, whole))
        own = part.written_value(before, new) if part else new
        _set(trace, root, _read(trace, backing, root.parent), own)


def _in_place_of(old: Value, new: Value) -> Value:
    """Make `new`, with a gradient that goes to `old` as it is."""
    inputs = old, detached_value(new)
    return Custom(inputs=inputs, arguments=1, hidden=0, rule=_passed_on, origin=new.origin).parts()[
        0
    ]


def before_overlooked_writes(value: Value) -> Value:
    """Find the value that gets the gradients of this one, and of its tensor's earlier uses too."""
    while isinstance(value, Part) and getattr(value.bundle, "rule", None) is _passed_on:
        value = value.bundle.operands[0]
    return value


def _passed_on(_: object, __: object, cotangents: Sequence[Value], ___: object) -> Sequence[Value]:
    return cotangents


def after_write(
    backing: Backing, view: View | None, new: Vertex | None, shape: Shape
) -> tuple[Backing | View, Vertex | None] | None:
    """Outside a trace, say which root gets which vertex once elements of `shape` are written."""
    root = root_of(backing, view)
    is_smooth = backing.dtype.is_floating_point and not no_grad_block.get()
    if root.leaf or not (is_smooth and (new or root.vertex)):
        return None
    target = view.to_backing.shape if view else backing.shape
    if new and shape != target:
        indices = broadcast_indices(affine.variables(target), shape)
        subscripts = tuple(affine.integer(k) if isinstance(k, int) else k for k in indices)
        new = result_of(Reindexing(new, IndexMap(target, subscripts, shape)))
    part = map_to(root, view)
    return root, result_of(Overwrite(root.vertex, new, part)) if part else new
