"""Nested tuples, lists and dicts, taken apart into leaves and put together again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from ..dsl.errors import ArgumentError, ShapeError

MAX_DEPTH = 64


def flatten(tree: Any, leaves: list[Any], depth: int = 0) -> Hashable:
    """Append the leaves to `leaves`, and return the structure around them."""
    if not isinstance(tree, tuple | list | dict):
        leaves.append(tree)
        return None
    if depth > MAX_DEPTH:
        raise ArgumentError(f"tuples, lists and dicts may be nested at most {MAX_DEPTH} deep")
    if isinstance(tree, dict):
        return (
            dict,
            tuple(tree),
            tuple([flatten(item, leaves, depth + 1) for item in tree.values()]),
        )
    return type(tree), None, tuple([flatten(item, leaves, depth + 1) for item in tree])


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


def leaves_like(reference: Any, tree: Any, what: str) -> list[Any]:
    """The leaves of `tree`, in the order of those of `reference`, whose structure it must have."""
    pairs: Iterable[tuple[Any, Any]]
    if isinstance(reference, dict) and isinstance(tree, dict) and tree.keys() == reference.keys():
        pairs = ((item, tree[key]) for key, item in reference.items())
    elif (
        isinstance(reference, tuple | list)
        and isinstance(tree, tuple | list)
        and len(tree) == len(reference)
    ):
        pairs = zip(reference, tree, strict=True)
    elif not any(isinstance(side, tuple | list | dict) for side in (reference, tree)):
        return [tree]
    else:
        wanted, given = (map_leaves(lambda _: "x", side) for side in (reference, tree))
        raise ShapeError(f"{what} must be nested as {wanted}, not as {given}")
    return [leaf for a, b in pairs for leaf in leaves_like(a, b, what)]
