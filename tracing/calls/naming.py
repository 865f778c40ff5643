"""Names the values of a trace after the parameters that they are passed as."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

from ...dsl.ir.operations import Op
from ...dsl.ir.values import Input
from ..floats import RuntimeFloat
from ..tensor import Tensor, value_of
from ..trees import flatten, leaves_of, unflatten


def is_built_in(f: object) -> bool:
    """Say whether it is one of eingrad's own functions."""
    return str(getattr(f, "__globals__", {}).get("__name__")).startswith("eingrad.")


def positional_names(f: Callable[..., Any]) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(f), "__code__", None)
    return code.co_varnames[inspect.ismethod(f) : code.co_argcount] if code else ()


def leaves_by_name(f: Callable[..., Any], structure: Any) -> Iterator[tuple[str, Any, list[int]]]:
    """For each argument of a call, its name, its own structure, and the positions of its leaves."""
    args, kwargs = unflatten(structure, count())
    names = positional_names(f)
    for k, argument in (*enumerate(args), *kwargs.items()):
        positions: list[int] = []
        own = flatten(argument, positions)
        yield (
            k if isinstance(k, str) else names[k] if k < len(names) else f"number {k + 1}",
            own,
            positions,
        )


def name_arguments(f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Give the values of arguments the names of their parameters, for messages and printouts."""
    names = positional_names(f)
    for name, argument in (*zip(names, args, strict=False), *kwargs.items()):
        for leaf in leaves_of(argument):
            value = None
            if isinstance(leaf, Tensor):
                value = value_of(leaf)
            elif type(leaf) is RuntimeFloat and leaf.as_element().expr.op is Op.READ:
                value = leaf.as_element().expr.value
            # Our own operators call everything "input", which says nothing about an intermediate.
            if value and not value.name and (isinstance(value, Input) or not is_built_in(f)):
                value.name = name
