"""What kind of thing an object is, found out with none of its code being run."""

from __future__ import annotations

import abc
import argparse
import functools
import gc
import importlib.util
import sys
import threading
import types
from collections import Counter, OrderedDict, UserDict, UserList, defaultdict
from contextvars import ContextVar
from typing import Any, Generic

import numpy as np

from ..watched import Watched
from .authors import Author, author_of

DICTS = (dict, OrderedDict, defaultdict, Counter)
_RECORDS = (types.SimpleNamespace, argparse.Namespace, UserDict, UserList)
_VIEWS: tuple[type, ...] = (
    types.MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
_CACHE = type(functools.cache(len))


def is_plain_object(x: object) -> bool:
    """Whether its attributes are all that there is to it."""
    return _is_plain_class(type(x))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _is_plain_class(kind: type) -> bool:
    harmless = {owner for record in _RECORDS for owner in record.__mro__} | {abc.ABC, Generic}
    if issubclass(kind, Watched):
        return kind._is_plain
    return kind in _RECORDS or (
        author_of(kind) is Author.USER
        and all(
            owner in harmless
            or owner.__module__ == "collections.abc"
            or author_of(owner) is Author.USER
            for owner in kind.__mro__
        )
    )


def has_namespace(x: object) -> bool:
    is_thread_local = isinstance(x, threading.local)
    return not isinstance(x, type) and bool(type(x).__dictoffset__ or is_thread_local)


def is_opaque(x: object) -> bool:
    """Whether it holds objects that it has no attribute for."""
    return type(x) in (*_VIEWS, _CACHE, ContextVar)


def is_users_cache(x: Any) -> bool:
    return type(x) is _CACHE and author_of(x) is Author.USER


def cached_by(wrapper: Any) -> list[Any]:
    """The results that a function under `functools.lru_cache` has kept."""
    held = [x for x in gc.get_referents(wrapper) if x is not wrapper.__dict__]
    if wrapper.cache_parameters()["maxsize"] is None:
        return [result for x in held if type(x) is dict for result in x.values()]
    # Each link has its key, its result and its type.
    return [
        held[k - 1] for k, x in enumerate(held) if getattr(x, "__name__", "") == "_lru_list_elem"
    ]


def hidden_in(x: Any) -> list[Any]:
    """What an object of C's holds: a view's dict, a method's object, or a cache's results."""
    if type(x) in _VIEWS:
        return gc.get_referents(x)
    if type(x) in (types.BuiltinMethodType, types.MethodWrapperType):
        return [] if isinstance(x.__self__, types.ModuleType) else [x.__self__]
    return cached_by(x) if is_users_cache(x) else []


def is_ours(x: object) -> bool:
    """Of eingrad's own objects, those that a trace depends on report what is read of them."""
    return author_of(type(x)) is Author.EINGRAD and not issubclass(type(x), Watched)


def classes_of(x: object) -> tuple[type, ...]:
    """Where its attributes may be defined."""
    own = x.__mro__[:-1] if isinstance(x, type) else ()
    return *own, *(owner for owner in type(x).__mro__[:-1] if owner is not type)


def code_of(x: object) -> types.CodeType | None:
    f = x.__func__ if type(x) is types.MethodType else x
    return f.__code__ if type(f) is types.FunctionType else None


def functions_in(member: Any) -> list[tuple[Any, type | None]]:
    """What runs when a class's member is used, and whether each gets the `object` or its `type`."""
    if isinstance(member, property | types.DynamicClassAttribute):
        return [(f, object) for f in (member.fget, member.fset, member.fdel) if f]
    if isinstance(member, staticmethod | classmethod):
        return [(member.__func__, type if isinstance(member, classmethod) else None)]
    if isinstance(member, functools.cached_property):
        return [(member.func, object)]
    if is_ours(member) and hasattr(member, "__wrapped__"):
        rule = getattr(member, "_gradient", None)
        return [(member.__wrapped__, object), *[(rule, None)] * bool(rule)]
    is_written_in_python = type(member) is types.FunctionType or type(member).__dictoffset__
    return [(member, object)] if is_written_in_python and hasattr(type(member), "__get__") else []


def is_constant(array: Any) -> bool:
    """Whether nothing can write to it."""
    while isinstance(array, np.ndarray):
        if array.flags.writeable:
            return False
        if not isinstance(array.base, np.ndarray):
            return array.base is None
        array = array.base
    return False


def imported(name: str, f: types.FunctionType) -> list[types.ModuleType]:
    """The module of an import statement in `f`, and the packages around it."""
    parts = importlib.util.resolve_name(name, f.__globals__.get("__package__")).split(".")
    names = (".".join(parts[: k + 1]) for k in range(len(parts)))
    return [module for each in names if (module := sys.modules.get(each))]
