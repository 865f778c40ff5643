"""Finds the Python state that a function can reach, and notes what each slot of it holds.

It follows the paths in the function's code through the objects as they are now. Where a path ends
in some use, the object *escapes*: all of a container's items count, and any attribute that some code
reads of a value that it cannot name. Those attributes are the *loose* paths.
"""

from __future__ import annotations

import functools
import itertools
import os
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

from ...base.origin import Origin
from ..tensor import Tensor
from ..watched import Watched
from . import objects, slots
from .authors import Author, author_of
from .code import Code
from .graph import Edge, Node, StateGraph
from .objects import classes_of, code_of, functions_in, is_ours
from .paths import ANY, CALL, USE, Action, Path, Scope, Step, Variable, attribute, line_of
from .slots import ABSENT, CONTAINERS, Slot, is_atom, is_foreign_array

_FEW_ITEMS = 64  # more plain values than this are compared all at once
_ARRAY_PROPERTIES = frozenset(
    {"shape", "ndim", "dtype", "size", "nbytes", "itemsize", "numel", "dim"}
)
_CALLEES = ("__wrapped__", "_gradient")  # where a decorator, or an operator, keeps functions
_MUTATORS = frozenset(
    "append appendleft extend insert pop popleft popitem remove clear update add discard "  # noqa: SIM905
    "sort reverse rotate fill move_to_end".split()
)
# Python calls special methods unnamed. These it does not call on an object that is merely used.
_UNCALLED = frozenset(
    f"__{name}__"
    for name in "init post_init new del init_subclass getstate setstate repr str eq hash".split()  # noqa: SIM905
)
_ACCESSORS = tuple(
    f"__{name}__" for name in ("getitem", "setitem", "contains", "iter", "len", "call")
)
_SPECIAL = {Action.ITEM: "__getitem__", Action.LENGTH: "__len__", Action.CALL: "__call__"}
_LOOK_UPS = ("__getattr__", "__getattribute__")


class Walk(StateGraph):
    """Functions whose code is `read_later` run at each call, and are no part of the trace."""

    def __init__(self, read_later: Collection[types.CodeType] = ()) -> None:
        super().__init__()
        self.names: dict[str, types.CodeType] = {}  # in the user's code: globals and attributes
        self.endings: set[Action] = set()  # what that code does with values that it cannot name
        self._read_later = read_later
        self._queue: deque[tuple[Node, Path]] = deque()
        self._done: set[Any] = set()
        self._searched: set[Node] = set()  # by a name that is computed
        self._constant: set[Node] = set()
        self._escaped: list[Node] = []
        self._loose: dict[Path, None] = {}
        self._unsteady: set[object] = set()  # the names that some code stores to
        self._reliant: dict[object, list[Callable[[], None]]] = defaultdict(list)

    @property
    def may_write_containers(self) -> bool:
        return Action.STORE in self.endings or not _MUTATORS.isdisjoint(self.names)

    def follow(self, value: Any, path: Path = USE) -> None:
        self.node(value).is_named |= isinstance(value, types.ModuleType)
        self._enqueue(self.node(value), path)
        self._run()

    def follow_call(self, f: Any, arguments: Mapping[str, Any]) -> None:
        """`arguments` has the values of those parameters that are known."""
        self._callable(f, None, arguments)
        self._run()

    def pass_over(self, values: Iterable[Any]) -> None:
        """Take the insides of these objects to be constant."""
        self._constant.update(map(self.node, values))

    def follow_keys(self, keys: Iterable[Any]) -> None:
        for key in keys:
            self.node(key).is_key = True
            self.follow(key)

    def look_at(self, watched: Watched, name: str, author: Author) -> None:
        """An attribute that is being read. The user's paths say for themselves how deep they go."""
        self.follow(watched)
        if author is Author.USER:
            is_deep = self.node(watched) in self._searched
        else:
            is_deep = not name.startswith("_") and name not in type(watched)._self_guarded
        namespace = self._namespace(self.node(watched))
        assert namespace
        if name == "__dict__":  # to look for parameters and modules
            for key, x in namespace.value.items():
                if x is None or issubclass(type(x), Tensor | Watched):
                    self.read(namespace, Slot(slots.ITEM, key))
            return
        if name.startswith("__reduce"):  # to copy it
            self.follow(namespace.value)
        value = namespace.value.get(name, ABSENT)
        if is_deep or value is ABSENT or callable(value):
            self.follow(watched, (attribute(name), *USE))
        else:
            self.read(namespace, Slot(slots.ITEM, name))

    def line_of(self, *parts: str) -> Origin | None:
        """Where the user's code first has a name with one of these in it."""
        for part, (name, code) in itertools.product(parts, self.names.items()):
            if part in name and (line := line_of(code, name)):
                return Origin(code.co_filename, line)
        return None

    def _is_new(self, *key: Any) -> bool:
        is_new = key not in self._done
        self._done.add(key)
        return is_new

    def _enqueue(self, node: Node, path: Path) -> None:
        if not (node.is_plain or node in self._constant) and self._is_new(node, path):
            self._queue.append((node, path))

    def _run(self) -> None:
        while self._queue:
            node, path = self._queue.popleft()
            node.is_followed = True
            self._step(node, path[0], path[1:])

    def _through(self, holder: Node, slot: Slot, rest: Path, is_named: bool = True) -> None:
        edge = self.edge(holder, slot)
        if rest[0].action is Action.STORE:
            edge.store = edge.store or Origin(*rest[0].key)
            while edge.doubts:
                edge.doubts.pop()()
            return
        edge.is_read = True
        edge.node.is_named |= is_named and rest[0].action not in (Action.IS, Action.ATTRIBUTE)
        self._enqueue(edge.node, rest)
        _if_written(edge, lambda: self._loosen(rest))

    def _step(self, node: Node, step: Step, rest: Path) -> None:
        value, action = node.value, step.action
        if action is Action.ATTRIBUTE:
            self._attribute(node, step.key, rest)
        elif action is Action.IS:
            if step.key and issubclass(type(value), Tensor):
                self.endings.add(action)
        elif action is Action.FIELDS:
            self._escape(node)
            if objects.is_plain_object(value):
                self._all_attributes(node, USE)
        elif action is Action.PASS:
            self._function(step.key[0], {step.key[1]: node})
        elif action in (Action.ITEM, Action.GET):
            self._item(node, step, rest)
            self._loosen(rest)  # the container may be written as a whole
        elif action is Action.LENGTH and (type(value) in CONTAINERS or is_foreign_array(value)):
            self.read(node, Slot(slots.LENGTH))
        elif not (action is Action.USE and code_of(value) in self._read_later):
            self._special(node, _SPECIAL.get(action))

    def _special(self, node: Node, name: str | None) -> None:
        """A use that calls the special method of this name, if any. Else the object escapes."""
        value = node.value
        methods = [
            vars(owner)[name] for owner in type(value).__mro__ if name and name in vars(owner)
        ]
        is_followed = not (isinstance(value, type) or is_foreign_array(value)) and all(
            type(f) is types.FunctionType and author_of(f) is not Author.EINGRAD for f in methods
        )
        if name and methods and is_followed:
            self._members(node, name, CALL)
        else:
            self._escape(node)

    def _item(self, node: Node, step: Step, rest: Path) -> None:
        kind, key = type(node.value), step.key
        if is_store := rest[0].action is Action.STORE:
            self.endings.add(Action.STORE)
        if step.action is Action.GET and kind not in objects.DICTS:
            for name in ("get", "setdefault")[: 1 + (key is ANY)]:
                self._attribute(node, name, CALL)
        elif kind is dict and key is not ANY:
            self._through(node, Slot(slots.ITEM, key), rest)
        elif kind in (list, tuple) and type(key) is int and not is_store:
            self._through(node, Slot(slots.INDEX, key), rest)
        elif kind in objects.DICTS:
            self.endings.add(Action.STORE)  # which `setdefault` and a missing key can do too
            self._items(node, (Step(Action.IS),) if is_store else rest)
        elif is_foreign_array(node.value) and key is not ANY:
            self.read(node, Slot(slots.ELEMENTS, key))
        else:
            self._special(node, None if is_store else "__getitem__")

    def _namespace(self, node: Node) -> Node | None:
        """The object's `__dict__`."""
        value = node.value
        if not objects.has_namespace(value):
            return None
        if issubclass(type(value), Watched) and not objects.is_plain_object(value):
            return self.node(object.__getattribute__(value, "__dict__"))
        namespace = self.read(node, Slot(slots.NAMESPACE)).node
        namespace.is_followed = True
        return namespace

    def _attribute(self, node: Node, name: Any, rest: Path) -> None:
        value = node.value
        if type(value) is list and name in ("append", "extend"):
            node.length = len(value) if node.length is None else node.length
        elif is_foreign_array(value) and name in _ARRAY_PROPERTIES:
            self.read(node, Slot(slots.FORM))
        elif type(value) in CONTAINERS or is_foreign_array(value):
            self._escape(node)
        elif name is ANY or name == "__getattribute__":
            self._all_attributes(node, rest)
        elif name == "__class__":
            self._through(node, Slot(slots.TYPE), rest)
        elif name == "__dict__" and (namespace := self._namespace(node)):
            self._enqueue(namespace, rest)
        else:
            self._named_attribute(node, name, rest)

    def _named_attribute(self, node: Node, name: str, rest: Path) -> None:
        value = node.value
        if isinstance(value, type):
            self._through(node, Slot(slots.CLASS_ATTRIBUTE, name), rest)
        elif namespace := self._namespace(node):
            self._through(namespace, Slot(slots.ITEM, name), rest)
        is_found = self._members(node, name, rest) or name in getattr(value, "__dict__", ())
        if rest[0].action is Action.STORE:
            self._members(node, "__setattr__", CALL)
        for look_up in _LOOK_UPS[is_found:]:
            if self._members(node, look_up, CALL) and not issubclass(type(value), Watched):
                self._loosen(rest)
        if issubclass(type(value), (*CONTAINERS, types.MethodType)) or objects.is_opaque(value):
            self._escape(node)
            self._loosen(rest)

    def _all_attributes(self, node: Node, rest: Path) -> None:
        value = node.value
        if isinstance(value, types.ModuleType | type) and author_of(value) is not Author.USER:
            return
        self._loosen(rest)
        if issubclass(type(value), Watched):  # which will report the name
            self._searched.add(node)
            self._escape(node)
            return
        if rest[0].action is Action.STORE:
            self.endings.add(Action.STORE)
        if not is_ours(value) and (namespace := self._namespace(node)):
            self._enqueue(namespace, USE)
        for owner in classes_of(value):
            for name in vars(owner) if author_of(owner) is Author.USER else ():
                is_data = not functions_in(vars(owner)[name])
                if not name.startswith("__") and (is_data or rest[0].action is not Action.STORE):
                    self._enqueue(node, (attribute(name), *USE))

    def _members(self, node: Node, name: str, rest: Path) -> bool:
        """Follow each definition in the object's classes, as `super()` may. Says if there is any."""
        owners = [owner for owner in classes_of(node.value) if name in vars(owner)]
        if name not in (*_LOOK_UPS, "__setattr__"):
            for owner in classes_of(node.value):
                # A class may yet come to hide what it inherits.
                if author_of(owner) is Author.USER or (owner in owners and name == "forward"):
                    self.read(self.node(owner), Slot(slots.CLASS_ATTRIBUTE, name))
        if author_of(type(node.value)) is Author.USER:
            self.read(node, Slot(slots.TYPE))
        for owner in owners:
            self._member(node, owner, name, rest)
        return bool(owners)

    def _member(self, node: Node, owner: type, name: str, rest: Path) -> None:
        found, author = vars(owner)[name], author_of(owner)
        is_instance = not (isinstance(node.value, type) and owner in node.value.__mro__)
        if isinstance(found, types.MemberDescriptorType):
            if is_instance and author is not Author.OTHER:
                self._through(node, Slot(slots.FIELD, name), rest)
        elif not hasattr(type(found), "__get__"):
            if author is Author.USER and rest[0].action is not Action.STORE:
                self._through(self.node(owner), Slot(slots.CLASS_ATTRIBUTE, name), rest)
        else:  # a method or a property, which may return any part of the object
            self._loosen(rest)
            if isinstance(found, functools.cached_property):
                self._enqueue(node, (attribute(name), Step(Action.STORE, ())))
            own_class = self.node(type(node.value)) if is_instance else node
            receivers: dict[Any, Node | None] = {
                object: node if is_instance else None,
                type: own_class,
                None: None,
            }
            for f, receiver in functions_in(found):
                if not (rest == USE and code_of(f) in self._read_later):
                    self._callable(f, receivers[receiver])

    def _escape(self, node: Node) -> None:
        if not self._is_new(node):
            return
        value, kind = node.value, type(node.value)
        if issubclass(kind, CONTAINERS):
            self._items(node, USE)
        if kind in CONTAINERS or kind is Tensor:
            return
        if is_foreign_array(value):
            if not objects.is_constant(value):
                self.read(node, Slot(slots.ELEMENTS, ...))
        elif kind in (types.FunctionType, types.MethodType, functools.partial):
            self._callable(value, None)
            if kind is types.FunctionType and value.__dict__:
                self._expose(node)
        elif isinstance(value, weakref.ref):
            self._through(node, Slot(slots.REFERENT), USE)
        elif kind is ContextVar:
            self._through(node, Slot(slots.CONTEXT), USE)
        elif not isinstance(value, type) or author_of(value) is Author.USER:
            if objects.is_users_cache(value):
                self.read(node, Slot(slots.CACHED))
            for x in objects.hidden_in(value):
                self._enqueue(self.node(x), USE)
            self._object(node)

    def _items(self, node: Node, rest: Path) -> None:
        container = node.value
        contents = slots.contents_of(container)
        if node.contents is None and not issubclass(type(container), tuple | frozenset):
            node.contents = contents[: node.length]
        if isinstance(container, defaultdict):
            self._through(node, Slot(slots.FIELD, "default_factory"), USE)
        if len(contents) > _FEW_ITEMS and all(map(is_atom, contents)):
            self.read(node, Slot(slots.ATOMS))
        elif isinstance(container, list | tuple | deque):
            self.read(node, Slot(slots.LENGTH))
            for position in range(len(container)):
                self._through(node, Slot(slots.INDEX, position), rest, is_named=False)
        else:
            keys = list(map(self.node, container))
            self.read(node, Slot(slots.KEYS if all(k.is_plain for k in keys) else slots.IDENTITIES))
            for key in keys:
                key.is_key = True
                self._enqueue(key, USE)
                if isinstance(container, dict):
                    self._through(node, Slot(slots.ITEM, key.value), rest, is_named=False)

    def _object(self, node: Node) -> None:
        value = node.value
        if namespace := self._namespace(node):
            for name in _CALLEES:
                if name in namespace.value or (is_ours(value) and hasattr(value, name)):
                    self._through(namespace, Slot(slots.ITEM, name), USE)
            if not isinstance(value, types.ModuleType):
                self.read(namespace, Slot(slots.KEYS))
        # Going into a library that only sits in some container would lead everywhere.
        is_library = isinstance(value, types.ModuleType) and author_of(value) is not Author.USER
        if (is_ours(value) and callable(value)) or (is_library and not node.is_named):
            return
        for owner in classes_of(value):
            author = author_of(owner)
            names = vars(owner) if author is Author.USER else _ACCESSORS * (author is Author.OTHER)
            for name in names:
                is_called = name not in _UNCALLED or isinstance(value, type)
                if name.startswith("__") and is_called and functions_in(vars(owner).get(name)):
                    self._members(node, name, CALL)
        self._expose(node)

    def _expose(self, node: Node) -> None:
        self._escaped.append(node)
        for path in list(self._loose):
            self._try_loose(node, path)

    def _loosen(self, path: Path) -> None:
        """Any part of the path may start at any object that has escaped, or that will."""
        for position, step in enumerate(path):
            if step.action is Action.ATTRIBUTE and (rest := path[position:]) not in self._loose:
                self._loose[rest] = None
                for node in self._escaped:
                    self._try_loose(node, rest)

    def _try_loose(self, node: Node, path: Path) -> None:
        name, value, action = path[0].key, node.value, path[1].action
        namespace = self._namespace(node)
        if name in _UNCALLED and not isinstance(value, type):
            return
        if namespace and name in namespace.value:
            # `optimizer.step()` says nothing about a counter called `step`.
            applies = not (action is Action.CALL and is_atom(namespace.value[name]))
        elif action is Action.STORE or name in (ANY, "__class__", "__dict__"):
            applies = True
        else:
            applies = any(name in vars(c) or "__getattr__" in vars(c) for c in classes_of(value))
        if applies:
            self._enqueue(node, path)

    def _callable(
        self, f: Any, receiver: Node | None, arguments: Mapping[str, Any] | None = None
    ) -> None:
        """With `receiver` as its first argument."""
        if type(f) is types.MethodType:
            self.read(self.node(f), Slot(slots.FIELD, "__func__"))
            receiver = self.read(self.node(f), Slot(slots.FIELD, "__self__")).node
            self._callable(f.__func__, receiver, arguments)
        elif type(f) is functools.partial:
            for name in ("func", "args", "keywords"):
                self._through(self.node(f), Slot(slots.FIELD, name), USE)
        elif type(f) is types.FunctionType:
            known = {name: self.node(x) for name, x in (arguments or {}).items()}
            if receiver and f.__code__.co_argcount:
                known[f.__code__.co_varnames[0]] = receiver
            elif receiver:
                self._enqueue(receiver, USE)
            self._function(f, known)
        else:
            self._enqueue(self.node(f), CALL)
            if receiver:
                self._enqueue(receiver, USE)

    def _function(self, f: types.FunctionType, parameters: dict[str, Node]) -> None:
        if not self._is_new(f, *parameters.items()):
            return
        if f is os.getenv:
            self._enqueue(self.node(os.environ), USE)
        if author_of(f) is Author.EINGRAD:  # whose objects report for themselves
            for node in parameters.values():
                if not is_ours(node.value):
                    self._enqueue(node, USE)
            if not f.__closure__:
                return
            parameters = {}
        if author_of(f) is Author.USER:
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self._through(self.node(f), Slot(slots.FIELD, name), USE)
        self._code(f, parameters)

    def _code(self, f: types.FunctionType, parameters: dict[str, Node]) -> None:
        values = {name: node.value for name, node in parameters.items()}
        code = Code(f, values, self._read_later, self._unsteady)
        is_users = code.author is Author.USER
        for variable, path in code.paths:
            names = variable.name, *(key for action, key in path if action is Action.ATTRIBUTE)
            for name in names if is_users else ():
                self.names.setdefault(str(name), f.__code__)
            is_shared = len(path) > 1 or variable.scope is not Scope.LOCAL
            if path[-1].action is Action.STORE and is_shared and names[-1] not in self._unsteady:
                self._unsteady.add(names[-1])
                for again in self._reliant.pop(names[-1], ()):
                    again()
        for name in parameters.keys() - code.parameters.keys():
            self._enqueue(parameters[name], USE)
        for variable, unresolved in code.paths:
            path = code.resolved(unresolved)
            if variable == Variable(Scope.GLOBAL) and is_users:
                self._enqueue(self.node(f.__globals__), path)
            elif place := code.place_of(variable):
                self._through(self.node(place[0]), place[1], path)
            elif variable.scope is Scope.LOCAL and variable.name in code.parameters:
                self._enqueue(parameters[variable.name], path)
            elif is_users:
                self._unnamed(variable.scope, variable.name, path, f)
        for name in code.relied_on:
            self._reliant[name].append(lambda: self._code(f, parameters))

    def _unnamed(self, scope: Scope, name: Any, path: Path, f: types.FunctionType) -> None:
        """A path from an import, or from a value that only the run will know."""
        for module in objects.imported(name, f) if scope is Scope.IMPORT else ():
            self.node(module).is_named = True
            self._enqueue(self.node(module), USE)
        self._loosen(path)
        end = path[-1]
        is_item = len(path) > 1 and path[-2].action is not Action.ATTRIBUTE
        if (
            (end.action is Action.IS and end.key)
            or (end.action is Action.STORE and is_item)
            or (end.action is Action.NEXT and name)
        ):
            self.endings.add(end.action)


def _if_written(edge: Edge, then: Callable[[], object]) -> None:
    if edge.store:
        then()
    else:
        edge.doubts.append(then)
