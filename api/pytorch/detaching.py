"""Keeps the places where a module stops gradients, which decomposing would drop."""

from __future__ import annotations

import operator
from typing import Any

import torch

from ..dsl.errors import ArgumentError


def _copy(x: Any) -> Any:
    return x.clone()


_marker = torch.library.custom_op(
    "eingrad::detach", _copy, mutates_args=(), schema="(Tensor x) -> Tensor"
)
_marker.register_fake(torch.empty_like)


def _alias_info(node: Any) -> Any:
    """How an operator's result is its first argument's memory, if it is."""
    schema = getattr(node.target, "_schema", None)
    return schema.arguments[0].alias_info if schema and schema.arguments else None


def _is_written(node: Any) -> bool:
    """In place, itself or through a view."""
    aliases = (
        (user, info)
        for user in node.users
        if user.args[:1] == (node,) and (info := _alias_info(user))
    )
    return any(info.is_write or _is_written(user) for user, info in aliases)


def _is_no_grad(node: Any) -> bool:
    return (
        node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and node.args[0] is False
    )


def mark_detached(program: Any) -> None:
    """Put our marker after each `detach`, and after whatever is computed under `no_grad`."""
    buffers = program.graph_signature.inputs_to_buffers

    def is_buffer(node: Any) -> bool:
        while node.op == "call_function" and _alias_info(node):
            node = node.args[0]
        return node.name in buffers

    for module in program.graph_module.modules():
        for node in list(module.graph.nodes):
            if _is_no_grad(node):
                inner = getattr(module, node.args[1].target).graph.find_nodes(op="placeholder")
                _refuse_writes(
                    any(
                        _is_written(i) and not is_buffer(o)
                        for i, o in zip(inner, node.args[2:], strict=True)
                    )
                )
            elif node.target is torch.ops.aten.detach.default and not is_buffer(node):
                _refuse_writes(_is_written(node))
                _mark(node)
            elif (
                node.target is operator.getitem
                and _is_no_grad(node.args[0])
                and isinstance(node.meta.get("val"), torch.Tensor)
            ):
                _mark(node)
        module.recompile()


def _refuse_writes(found: bool) -> None:
    if found:
        raise ArgumentError(
            "this module changes a tensor in place behind autograd's back, through detach or under no_grad; "
            "only a buffer can be imported with that, so compute a new tensor instead"
        )


def _mark(node: Any) -> None:
    with node.graph.inserting_after(node):
        marked = node.graph.call_function(torch.ops.eingrad.detach.default, (node,))
    marked.meta = dict(node.meta)
    node.replace_all_uses_with(marked, lambda user: user is not marked)
