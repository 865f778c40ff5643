"""Table lookups."""

from __future__ import annotations

from typing import Any

from ..dsl.errors import BoundsError
from ..runtime.function import op
from ..runtime.notation import compute
from ..runtime.tensor import Tensor
from .pointwise import detach, where


@op
def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Any:
    """The rows of `weight` that `input` names. The padding row gets no gradient."""
    rows = weight.shape[0]
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise BoundsError(f"padding_idx {padding_idx} is not one of the {rows} rows")

    def element(*b: Any, d: Any) -> Any:
        value = weight[input[b], d]
        return (
            value
            if padding_idx is None
            else where(input[b] == padding_idx % rows, detach(value), value)
        )

    return compute(element, (*input.shape, None))
