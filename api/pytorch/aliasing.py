"""Lets a result share an argument's memory only where PyTorch's does, so that writes act alike.

Our tensors have none of PyTorch's strides, so the table gives a view wherever ATen's operator might.
The node's examples then tell whether it did.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from ..tracing.tensor import Tensor
from .complex import Complex
from .private import is_composite, schema_of


def _backing(x: Any) -> Any:
    return (
        x.pairs.backing if isinstance(x, Complex) else x.backing if isinstance(x, Tensor) else None
    )


def _shares(target: Any, result: Any, argument: Any) -> bool:
    if result.untyped_storage() is argument.untyped_storage():
        return True
    if not any(returned.alias_info for returned in schema_of(target).returns):
        return False
    # An example may have been made afresh, but between plain layouts `reshape` and its kin never copy.
    is_plain = (
        result.device == argument.device and result.is_contiguous() and argument.is_contiguous()
    )
    return bool(is_plain) or not is_composite(target)


def apart_where_theirs_are(node: Node, results: Any, values: Mapping[Node, Any]) -> Any:
    """The results of an ATen operator, with a copy for each view that is none in PyTorch."""

    def apart(result: Any, example: Any) -> Any:
        if isinstance(example, list | tuple) and isinstance(result, list | tuple):
            return [apart(y, own) for y, own in zip(result, example, strict=False)]
        if not isinstance(example, torch.Tensor) or (backing := _backing(result)) is None:
            return result
        sources = [x.meta["val"] for x in node.all_input_nodes if _backing(values[x]) is backing]
        is_view = not sources or any(_shares(node.target, example, x) for x in sources)
        return result if is_view else result.clone()

    return apart(results, node.meta.get("val"))
