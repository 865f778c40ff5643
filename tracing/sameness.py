"""Comparisons that never call an object's own `==`, which for a tensor would compute something."""

from __future__ import annotations

import operator
from collections.abc import Collection


def are_identical(first: Collection[object], second: Collection[object]) -> bool:
    """Say whether the two hold the very same objects, in the same order."""
    return len(first) == len(second) and all(map(operator.is_, first, second))


def same(a: object, b: object) -> bool:
    """Say whether rebinding a name from `a` to `b` changes nothing."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple) and isinstance(b, tuple):
        return are_identical(a, b) or (len(a) == len(b) and all(map(same, a, b)))
    return isinstance(a, int | float | str) and repr(a) == repr(b)


class ByIdentity:
    """A key that is equal only for one and the same object, which it keeps alive."""

    __slots__ = ("target",)

    def __init__(self, target: object) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.target is self.target
