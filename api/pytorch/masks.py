"""The operators for which the values of an argument, most often a mask, decide a shape.

Such an argument must be known when the graph is traced, and these functions get it as an array.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from .. import ops
from ..base.errors import ArgumentError
from ..dsl.ir.dtypes import BOOL, DType
from ..tracing.checks import require
from ..tracing.tensor import Tensor, tensor
from .table import Table

OPERATORS = Table()
_implements = OPERATORS.implements


def deciding_shapes(name: str, node: Node) -> list[Node]:
    """The arguments whose values must be known."""
    if name in ("aten.index", "aten.index_put"):
        given = [index for index in node.args[1] if index is not None]
        if name == "aten.index_put" and len(given) == 1:
            return []  # the values tell how many places there are, or else it does not matter
        return [index for index in given if index.meta["val"].dtype in (torch.bool, torch.uint8)]
    if name.startswith("aten.repeat_interleave") and node.kwargs.get("output_size") is None:
        repeats = node.args[0 if name.endswith(".Tensor") else 1]
        is_tensor = isinstance(repeats, Node) and isinstance(repeats.meta["val"], torch.Tensor)
        return [repeats] if is_tensor else []
    place = {"aten.masked_select": 1, "aten.nonzero": 0}.get(name)
    return [] if place is None else [node.args[place]]


def _without_masks(indices: Sequence[Any]) -> list[Any]:
    """A known mask becomes the positions where it holds, along each of its axes."""
    found: list[Any] = []
    for index in indices:
        if not isinstance(index, np.ndarray):
            found.append(index)
        elif index.ndim:
            found += map(tensor, index.nonzero())
        else:
            raise ArgumentError("a mask with no axes cannot index; use torch.where")
    return found


@_implements("index")
def _index(x: Tensor, indices: Sequence[Any]) -> Any:
    return x[tuple(slice(None) if k is None else k for k in _without_masks(indices))]


@_implements("index_put")
def _index_put(
    x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False
) -> Tensor:
    indices = _without_masks(indices)
    for axis, index in enumerate(indices):
        if index is not None and index.dtype in (BOOL, DType.uint8):
            return _put_by_mask(x, axis, index.to(BOOL), values, accumulate)
    return ops.index_put(x, indices, values, accumulate)


def _put_by_mask(x: Tensor, axis: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """For a mask that only the running program knows, and which starts at `axis`."""
    after = x.ndim - axis - mask.ndim
    rank = axis + 1 + after  # of the selection, in which the mask's axes are one
    sizes = (*[1] * rank, *values.shape)[-rank:]
    values, count = values.to(x.dtype).view(sizes), sizes[axis]
    if count == 1:
        values = values.view([*sizes[:axis], *[1] * mask.ndim, *sizes[axis + 1 :]])
        chosen: Tensor = mask.view([*mask.shape, *[1] * after])
        return ops.where(chosen, x + values if accumulate else values, x)
    require(mask.sum() == count, "a mask must pick as many places as there are values for them")
    positions = ops.nonzero_static(mask, size=count, fill_value=0).unbind(1)
    return ops.index_put(x, [*[None] * axis, *positions], values, accumulate)


@_implements("masked_select")
def _masked_select(x: Tensor, mask: Any) -> Any:
    shape = ops.broadcast_shapes(x.shape, mask.shape) or (1,)
    return _index(x.expand(shape), [np.broadcast_to(mask, tuple(map(int, shape)))])


OPERATORS |= {
    "nonzero": lambda x: tensor(np.argwhere(x)),
    "repeat_interleave": ops.repeat_interleave,
    "repeat_interleave.Tensor": lambda repeats, output_size=None: ops.repeat_interleave(
        ops.arange(repeats.shape[0]), repeats, output_size=output_size
    ).to(repeats.dtype),
}
