"""Nested tuples, lists and dicts, taken apart into leaves and put together again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any


def flatten(tree: Any, leaves: list[Any]) -> Hashable:
    """Append the leaves to `leaves`, and return the structure around them."""
    if isinstance(tree, tuple | list):
        return type(tree), None, tuple([flatten(item, leaves) for item in tree])
    if isinstance(tree, dict):
        return dict, tuple(tree), tuple([flatten(item, leaves) for item in tree.values()])
    leaves.append(tree)
    return None


def unflatten(structure: Any, leaves: Iterable[Any]) -> Any:
    return _built(structure, iter(leaves))


def _built(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [_built(child, leaves) for child in children]
    if keys is not None:
        return dict(zip(keys, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    flatten(tree, leaves)
    return leaves


def map_leaves(f: Callable[[Any], Any], tree: Any) -> Any:
    leaves: list[Any] = []
    return unflatten(flatten(tree, leaves), map(f, leaves))


def like(tree: Any, leaves: Iterable[Any]) -> Any:
    """The leaves, in the structure of `tree`."""
    return unflatten(flatten(tree, []), leaves)
