"""Takes the writes out of a graph, and keeps the places where gradients stop, which that would drop."""

from __future__ import annotations

import operator
from typing import Any

import torch

from ..base.errors import ArgumentError, first_line
from .markers import COTANGENTS, DETACH, GRAD, HOOK
from .private import HigherOrderOperator, Overload, is_of_transformation, schema_of

_DETACH, _DETACH_IN_PLACE = torch.ops.aten.detach.default, torch.ops.aten.detach_.default


def functional(program: Any) -> Any:
    """The program, with no operator that writes and no graph inside another."""
    if not any(map(_is_irregular, program.graph.nodes)):
        return program
    _require_pure_backwards(program.graph)
    _mark_detached(program)
    try:
        return program.run_decompositions({})
    except (RuntimeError, AssertionError) as error:
        raise ArgumentError(f"PyTorch cannot export this module: {first_line(error)}") from error


def _is_irregular(node: Any) -> bool:
    target = node.target
    if not isinstance(target, Overload):
        return is_of_transformation(target) or isinstance(target, HigherOrderOperator)
    may_write = schema_of(target).is_mutable or torch.Tag.maybe_aliasing_or_mutating in target.tags
    return may_write or target is HOOK  # which must find the one node that stands for its tensor


def _alias_info(node: Any) -> Any:
    """How an operator's result is its first argument's memory, if it is."""
    schema = schema_of(node.target)
    return schema.arguments[0].alias_info if schema and schema.arguments else None


def _shares(node: Any) -> bool:
    """Whether the node's memory is its first argument's. Its schema only says that it may be."""
    if node.target is operator.getitem:
        return bool(_alias_info(node.args[0]))
    if not _alias_info(node):
        return False
    own, source = node.meta.get("val"), node.args[0].meta.get("val")
    are_known = isinstance(own, torch.Tensor) and isinstance(source, torch.Tensor)
    return not are_known or own.dtype == source.dtype


def _root(node: Any) -> Any:
    while _shares(node):
        node = node.args[0]
    return node


def _is_write(node: Any) -> bool:
    info = _alias_info(node)
    return bool(info and info.is_write) and node.target is not _DETACH_IN_PLACE


def _writes(node: Any) -> list[Any]:
    """The operators that change it in place, itself or through a view."""
    aliases = [user for user in node.users if user.args[:1] == (node,) and _shares(user)]
    return [*filter(_is_write, aliases), *(write for a in aliases for write in _writes(a))]


def _is_no_grad(node: Any) -> bool:
    return (
        node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and node.args[0] is False
    )


def _body(block: Any) -> Any:
    return getattr(block.graph.owning_module, block.args[1].target).graph


def _inside(block: Any) -> list[tuple[Any, Any]]:
    """Each input of the block, as the block has it and as the graph around it does."""
    return list(zip(_body(block).find_nodes(op="placeholder"), block.args[2:], strict=True))


def _modules_with_gradients(module: Any) -> list[Any]:
    without = {node.args[1].target for node in module.graph.nodes if _is_no_grad(node)}
    children = (child for name, child in module.named_children() if name not in without)
    return [module, *(inner for child in children for inner in _modules_with_gradients(child))]


def _require_pure_backwards(graph: Any) -> None:
    """They come last in the graph, but must not run with it."""
    for first in graph.find_nodes(op="call_function", target=COTANGENTS)[:1]:
        for node in (node for node in graph.nodes if node > first):
            written = [node.args[0]] if _is_write(node) else []
            if _is_no_grad(node):
                written = [o for i, o in _inside(node) if _writes(i)]
            if any(_root(x) < first for x in written):
                raise ArgumentError(
                    "a hook or a custom backward of this module changes a tensor that is not its own, "
                    "which cannot be imported; let it return new tensors only"
                )


def _mark_detached(program: Any) -> None:
    """Put our marker after each `detach`, and after whatever is computed under `no_grad`."""
    buffers = program.graph_signature.inputs_to_buffers

    def stop_at(writes: list[Any], target: Any) -> None:
        """For writes behind autograd's back. A buffer gets the values, and no gradient."""
        root = _root(target)
        is_flat = root.name in buffers or (root in constants and not _writes(root))
        if writes and not is_flat:
            raise ArgumentError(
                "this module changes a tensor in place behind autograd's back, through detach or under "
                "no_grad; only a buffer can be imported with that, so compute a new tensor instead"
            )
        for write in writes:
            for operand in write.all_input_nodes:
                if operand is not write.args[0] and _is_tensor(operand):
                    write.replace_input_with(operand, _mark_for(write, operand))

    blocks: list[Any] = []
    detaches: list[Any] = []
    for module in (modules := _modules_with_gradients(program.graph_module)):
        blocks += filter(_is_no_grad, module.graph.nodes)
        detaches += (n for n in module.graph.nodes if n.target in (_DETACH, _DETACH_IN_PLACE))
    constants, views = [], []
    written = {_root(n) for m in modules for n in m.graph.nodes if _is_write(n)}
    for block in blocks:
        inputs = dict(_inside(block))
        for item in filter(_is_tensor, list(block.users)):
            result = _body(block).output_node().args[0][item.args[1]]
            while _is_write(result):
                result = result.args[0]
            if result in inputs:  # so that it is still known for what it is
                item.replace_all_uses_with(inputs[result])
            elif _root(result) in inputs:
                views.append((item, inputs[_root(result)]))
            else:
                constants.append(item)
        for inner, outer in inputs.items():
            stop_at(_writes(inner), outer)
            written |= {_root(outer)} if _writes(inner) else set()
    constants += [node for node in detaches if _is_only_handle(node)]
    for node, base in [*views, *((n, n) for n in detaches if n not in constants)]:
        stop_at(_writes(node), base)
        (_mark_readers if _root(base) in written else _mark)(node)
    for node in constants:
        _mark(node)
    for module in program.graph_module.modules():
        module.recompile()


def _is_tensor(node: Any) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _is_only_handle(node: Any) -> bool:
    """Whether nothing but this node can see what is written to it."""
    while _shares(node):
        node = node.args[0]
        if len(node.users) > 1:
            return False
    return node.op != "placeholder" and node.target is not operator.getitem


def _mark_for(reader: Any, node: Any) -> Any:
    """The marker is a copy. Just before its reader, it sees all the writes that the reader would."""
    with node.graph.inserting_before(reader):
        marked = node.graph.call_function(DETACH, (node,))
    marked.meta = dict(node.meta)
    return marked


def _mark(node: Any) -> None:
    marked = _mark_for(node.next, node)
    node.replace_all_uses_with(marked, lambda user: user is not marked)


def _mark_readers(node: Any) -> None:
    """Of a detached view and of the views of that, whose memory may change while they are held."""
    for reader in list(node.users):
        if reader.args[:1] == (node,) and _shares(reader):
            _mark_readers(reader)
        elif reader.target is GRAD:
            raise ArgumentError(
                "this module takes a gradient for a detached tensor whose source it changes in place; "
                "use .detach().clone()"
            )
        elif not _is_no_grad(reader):
            reader.replace_input_with(node, _mark_for(reader, node))
