"""The places where Python keeps a value, and how to read and write each with no hook being run."""

from __future__ import annotations

import array
import ctypes
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from enum import Enum
from pathlib import PurePath
from types import CellType, EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np

from ...base.errors import TraceError
from ...runtime.foreign import as_array, is_array, is_on_host
from ..floats import RuntimeFloat
from ..sameness import are_identical
from ..sizes import Size
from ..tensor import Tensor, from_dlpack
from .authors import Author, author_of
from .objects import cached_by
from .paths import Span

ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "nothing"})()
CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_ATOMS = frozenset({int, float, bool, complex, str, bytes, range, NoneType, EllipsisType})
_ATOM_BASES = (np.number, np.bool_, np.character, np.dtype, PurePath, slice, type(ABSENT))
_BUFFERS = (bytearray, memoryview, array.array, ctypes.Array, ctypes.Structure, ctypes._SimpleCData)


def is_atom(x: object) -> bool:
    """Whether it cannot change, and holds nothing that can."""
    kind = type(x)
    if kind in _ATOMS or issubclass(kind, _ATOM_BASES):
        return True
    if issubclass(kind, Enum):  # the user's may have methods
        return author_of(kind) is not Author.USER
    return kind in (tuple, frozenset) and all(map(is_atom, x))  # type: ignore[call-overload]


def is_foreign_array(x: object) -> bool:
    kind = type(x)
    if issubclass(kind, Tensor | RuntimeFloat | Size | type):
        return False
    is_convertible = hasattr(kind, "__array__") and author_of(kind) is Author.OTHER
    return is_array(kind) or is_convertible or issubclass(kind, _BUFFERS)


class Kind(NamedTuple):
    """`read` takes a holder, a key and `ABSENT`; `write` takes a holder, a key and a value."""

    read: Callable[[Any, Any, Any], Any]
    write: Callable[[Any, Any, Any], None] | None = None
    is_measure: bool = False  # it gives a new object each time, which is compared by equality


class Slot(NamedTuple):
    kind: Kind
    key: Hashable = None

    def read(self, holder: Any) -> Any:
        return self.kind.read(holder, self.key, ABSENT)


def _write_item(holder: dict[Any, Any], key: Any, value: Any) -> None:
    base = OrderedDict if isinstance(holder, OrderedDict) else dict
    if value is not ABSENT:
        base.__setitem__(holder, key, value)
    elif key in holder:
        base.__delitem__(holder, key)


def _read_index(holder: Sequence[Any], position: int, absent: Any) -> Any:
    return holder[position] if -len(holder) <= position < len(holder) else absent


def _write_field(holder: Any, name: str, value: Any) -> None:
    base = type if isinstance(holder, type) else object
    if value is not ABSENT:
        base.__setattr__(holder, name, value)
    elif hasattr(holder, name):
        base.__delattr__(holder, name)


def _read_cell(cell: CellType, _: object, absent: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return absent


def _write_cell(cell: CellType, _: object, value: Any) -> None:
    if value is ABSENT:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _read_referent(reference: weakref.ref[Any], _: object, absent: Any) -> Any:
    return reference()


def contents_of(container: Any) -> list[Any]:
    """Its items in order. A dict's are its keys, and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def write_contents(container: Any, _: object, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents, contents[len(contents) // 2 :], strict=False):
            _write_item(container, key, value)
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _read_atoms(container: Any, *_: object) -> Any:
    """The types come first: 1 is not 1.0, and a tensor must never be asked whether it is equal."""
    contents = contents_of(container)
    return list(map(type, contents)), contents


def _index(key: Any) -> Any:
    return slice(*key) if type(key) is Span else key


def _on_host(x: Any) -> Any:
    if isinstance(x, np.ndarray) or not is_array(x):
        return np.asanyarray(memoryview(x) if isinstance(x, _BUFFERS) else x)
    return as_array(x) if is_on_host(x) else from_dlpack(x).numpy()


def _read_form(x: Any, *_: object) -> Any:
    return getattr(x, "shape", None), getattr(x, "dtype", None)


def _read_elements(whole: Any, key: Any, absent: Any) -> Any:
    try:
        part = _on_host(whole if key is ... else whole[_index(key)])
    except Exception:  # no such element, or a kind of tensor that only PyTorch can read
        return getattr(whole, "_version", absent)
    content = list(map(repr, part.flat)) if part.dtype.hasobject else part.tobytes()
    return part.shape, part.dtype, content


def _write_elements(whole: Any, key: Any, elements: Any) -> None:
    is_copy = not (is_array(whole) or isinstance(whole, _BUFFERS)) or not is_on_host(whole)
    if is_copy or not (isinstance(elements, tuple) and isinstance(elements[2], bytes)):
        raise TraceError(
            f"this function writes to a {type(whole).__name__}, which a compiled call cannot do "
            "again; return the value, and store it outside"
        )
    shape, dtype, content = elements
    _on_host(whole)[_index(key)] = np.frombuffer(content, dtype).reshape(shape)


def _extend(holder: list[Any], _: object, items: list[Any]) -> None:
    holder.extend(items)


def _read_namespace(holder: Any, *_: object) -> Any:
    lookup: Any = type(holder).__getattribute__  # a thread's local data has one of its own
    return lookup(holder, "__dict__")


NAMESPACE = Kind(_read_namespace)
ITEM = Kind(dict.get, _write_item)
INDEX = Kind(_read_index)
FIELD = Kind(getattr, _write_field)
CLASS_ATTRIBUTE = Kind(lambda cls, name, absent: vars(cls).get(name, absent), _write_field)
TYPE = Kind(lambda holder, *_: type(holder))
CELL = Kind(_read_cell, _write_cell)
REFERENT = Kind(_read_referent)
CONTEXT = Kind(lambda variable, _, absent: variable.get(absent))

LENGTH = Kind(lambda holder, *_: len(holder), is_measure=True)
KEYS = Kind(lambda holder, *_: list(holder), is_measure=True)
IDENTITIES = Kind(lambda holder, *_: list(map(id, holder)), is_measure=True)
CACHED = Kind(lambda wrapper, *_: sorted(map(id, cached_by(wrapper))), is_measure=True)
ATOMS = Kind(_read_atoms, is_measure=True)
FORM = Kind(_read_form, is_measure=True)
ELEMENTS = Kind(_read_elements, _write_elements, is_measure=True)

# These two are only written.
CONTENTS = Kind(lambda holder, *_: contents_of(holder), write_contents)
APPENDED = Kind(lambda holder, *_: [], _extend)


class Change(NamedTuple):
    """A write that a trace made."""

    holder: Any
    slot: Slot
    old: Any
    new: Any

    def undo(self) -> None:
        if self.slot.kind is APPENDED:
            del self.holder[self.old :]
        else:
            assert self.slot.kind.write
            self.slot.kind.write(self.holder, self.slot.key, self.old)


def changes_in(container: Any, before: list[Any]) -> Iterator[Change]:
    """Since it had these contents. A dict's come key by key, unless their order is another."""
    after = contents_of(container)
    if are_identical(before, after):
        return
    if isinstance(container, dict):
        old = dict(zip(before, before[len(before) // 2 :], strict=False))
        # Undoing a deletion key by key would lose the order too.
        if are_identical(list(old), after[: min(len(old), len(container))]):
            for key, new in container.items():
                if old.get(key, ABSENT) is not new:
                    yield Change(container, Slot(ITEM, key), old.get(key, ABSENT), new)
            return
    yield Change(container, Slot(CONTENTS), before, after)
