"""Nested tuples, lists and dicts, taken apart into leaves and put together again.

Their subclasses are containers too, with no registering, which is where this differs from optree.
"""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ..base.errors import ArgumentError, ShapeError
from .sameness import are_identical

MAX_DEPTH = 64
_CONTAINERS = (tuple, list, dict)


def flatten(
    tree: Any, leaves: list[Any], is_leaf: Callable[[Any], bool] | None = None, depth: int = 0
) -> Hashable:
    """Append the leaves to `leaves`, and return the structure around them.

    `is_leaf` picks containers that are to stay whole.
    """
    if not isinstance(tree, _CONTAINERS) or (is_leaf and is_leaf(tree)):
        leaves.append(tree)
        return None
    if depth > MAX_DEPTH:
        raise ArgumentError(f"tuples, lists and dicts may be nested at most {MAX_DEPTH} deep")
    keys, items = (tuple(tree), tree.values()) if isinstance(tree, dict) else (None, tree)
    return type(tree), keys, tuple([flatten(item, leaves, is_leaf, depth + 1) for item in items])


def is_special_dict(x: object) -> bool:
    """Say whether it is a kind of dict that `unflatten` would make a plain one of."""
    return isinstance(x, dict) and type(x) not in (dict, OrderedDict)


def unflatten(structure: Any, leaves: Iterable[Any]) -> Any:
    return _built(structure, iter(leaves))


def _built(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [_built(child, leaves) if child else next(leaves) for child in children]
    if keys is not None:
        return (kind if kind is OrderedDict else dict)(zip(keys, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def children_of(tree: Any) -> Collection[Any] | None:
    """Return the items of a container, or None for a leaf."""
    if isinstance(tree, dict):
        return tree.values()
    return tree if isinstance(tree, _CONTAINERS) else None


def copy_of(container: Any) -> Any:
    made = copy.copy(container)
    if getattr(container, "__dict__", None) is container:  # its items are its attributes
        made.__dict__ = made
    return made


def with_children(tree: Any, children: list[Any]) -> Any:
    """Make a container like this one. A dict keeps its type, unless it has attributes besides its items."""
    if not isinstance(tree, dict):
        return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
    made = copy_of(tree) if getattr(tree, "__dict__", {}).keys() <= tree.keys() else {}
    for key, child in zip(tree, children, strict=True):
        made[key] = child
    return made


def subtrees_of(tree: Any, found: list[Any]) -> list[Any]:
    """Add the tree, and then each container and leaf in it, in the order in which they are written."""
    found.append(tree)
    for child in children_of(tree) or ():
        if isinstance(child, _CONTAINERS):
            subtrees_of(child, found)
        else:
            found.append(child)
    return found


@contextmanager
def converted(f: Callable[[Any], Any], tree: Any) -> Iterator[Any]:
    """Yield the tree with `f` of each leaf, for a function that may write to the containers.

    A container is copied only if a leaf in it changes, and what is written to the copy is passed on.
    """
    copies: list[tuple[Any, Any]] = []
    originals: dict[int, tuple[Any, Any]] = {}

    def convert(x: Any) -> Any:
        if (children := children_of(x)) is None:
            new = f(x)
        elif are_identical(items := list(map(convert, children)), children):
            new = x
        else:
            copies.append((x, new := with_children(x, items)))
        originals[id(new)] = new, x
        return new

    yield convert(tree)
    for original, made in copies:
        items = [originals.get(id(x), (x, x))[1] for x in children_of(made) or ()]
        if isinstance(original, list):
            original[:] = items
        elif isinstance(original, dict) and not (
            are_identical(made, original) and are_identical(items, original.values())
        ):
            original.clear()
            original.update(dict(zip(made, items, strict=True)))


def leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    flatten(tree, leaves)
    return leaves


def map_leaves(f: Callable[[Any], Any], tree: Any) -> Any:
    leaves: list[Any] = []
    return unflatten(flatten(tree, leaves), map(f, leaves))


def like(tree: Any, leaves: Iterable[Any]) -> Any:
    """Put the leaves into the structure of `tree`."""
    return unflatten(flatten(tree, []), leaves)


def leaves_like(reference: Any, tree: Any, what: str) -> list[Any]:
    """Return the leaves of `tree`, in the order of those of `reference`, whose structure it must have."""
    pairs: Iterable[tuple[Any, Any]]
    if isinstance(reference, dict) and isinstance(tree, dict) and tree.keys() == reference.keys():
        pairs = ((item, tree[key]) for key, item in reference.items())
    elif (
        isinstance(reference, tuple | list)
        and isinstance(tree, tuple | list)
        and len(tree) == len(reference)
    ):
        pairs = zip(reference, tree, strict=True)
    elif not any(isinstance(side, _CONTAINERS) for side in (reference, tree)):
        return [tree]
    else:
        wanted, given = (map_leaves(lambda _: "x", side) for side in (reference, tree))
        raise ShapeError(f"{what} must be nested as {wanted}, not as {given}")
    return [leaf for a, b in pairs for leaf in leaves_like(a, b, what)]
