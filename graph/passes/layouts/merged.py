"""Values that a product reads with two distant axes as one, as it does the heads of attention.

With those side by side in memory, the product sees a plain matrix, and need not gather it.
"""

from __future__ import annotations

from collections.abc import Iterable

from ....dsl.ir.expr import Expr
from ....dsl.ir.values import Stage, Value


def merged_axes(order: Iterable[Value]) -> dict[Value, int]:
    """For each such value, the position of the axis that belongs just before its last."""
    products = (value for value in order if isinstance(value, Stage) and value.contraction)
    return {
        access.value: position
        for product in products
        for access in product.reads
        if not product.windows(access) and (position := _partner_of_last(access)) is not None
    }


def _partner_of_last(access: Expr) -> int | None:
    used = access.args[-1].free if access.args else ()
    partners = [k for k, index in enumerate(access.args[:-1]) if index.free == used]
    is_apart = len(used) == len(partners) == 1 and partners[0] < len(access.args) - 2
    return partners[0] if is_apart else None
