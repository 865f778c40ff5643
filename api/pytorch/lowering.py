"""Turns Dynamo's graph of Python calls into one of ATen's operators, by running it on fake tensors.

Composite operators stay whole, writes stay writes, and autocast is written out. A call whose meaning is
more than its operators, such as one of an `autograd.Function`, is *opaque*, and is copied as it is.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_aggregate, map_arg

from .evaluating import settings_of
from .modes import Modes
from .private import (
    TorchDispatchMode,
    below_autograd,
    enter_inference_mode,
    fake_mode_of,
    is_checkpoint,
    is_composite,
    is_mode_switch,
    is_of_transformation,
    is_of_vmap,
    is_transformed,
    is_transforming,
    leave_vmaps,
    pytree,
    schema_of,
)
from .symbols import SYMBOLIC, Formula

aten = torch.ops.aten
# The modules whose functions do nothing but call operators, and work out numbers.
_TRANSPARENT = re.compile(
    r"_?operator|builtins|math|einops.*|torch(\.(_C(\._\w+)?|_ops\..*|_tensor|functional|nn\.(functional|init)))?"
)
_PLAIN = (int, float, str, torch.dtype, torch.device, torch.layout, slice, *SYMBOLIC)
_NEED_EVERY_GRADIENT = ("register_hook", "retain_grad", "backward", "grad")
# These read only the shape of their second argument.
_BY_SHAPE = {
    aten.view_as.default: aten.view.default,
    aten.expand_as.default: aten.expand.default,
    aten.reshape_as.default: aten.reshape.default,
}


class NotLowered(Exception):
    """The whole graph must run in PyTorch."""


@dataclass
class Notes:
    """What is known of a node besides its arguments."""

    modes: Modes
    line: str = ""  # the user's, as in a traceback
    checkpoint: Node | None = None  # the call that it is part of
    has_gradient: bool = False  # some argument requires one
    is_opaque: bool = False
    # A view or a formula, which whoever needs it works out from its arguments.
    is_repeated: bool = False
    out_of_place: tuple[Any, Any] | None = None  # of a write: that operator, and its fake result
    writers: list[Node] = field(default_factory=list)  # of its memory, if it is no view
    written: Sequence[Node] = ()  # the bases of what it writes to


def notes(node: Node) -> Notes:
    found: Notes = node.meta["eingrad"]
    return found


def base_of(node: Node) -> Node:
    """The node whose memory this one is a view of."""
    while notes(node).is_repeated and node.args:
        node = node.args[0]
    return node


def is_part(node: Node) -> bool:
    """Whether it is one of another node's several results."""
    is_item = node.target is operator.getitem and isinstance(node.args[0], Node)
    return is_item and isinstance(node.args[0].meta["val"], tuple | list)


def _tensors(tree: Any) -> list[Any]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _share(x: Any, y: Any) -> bool:
    return x.untyped_storage() is y.untyped_storage()


def name_of_call(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


@functools.cache
def _out_of_place(write: Any) -> Any:
    """Such as `add.Tensor` for `add_.Tensor`, or None."""

    def parameters(overload: Any) -> list[tuple[str, str]]:
        own = enumerate(schema_of(overload).arguments)
        return [(p.name if k else "self", str(p.type)) for k, p in own]

    if not isinstance(schema_of(write).arguments[0].type, torch.TensorType):
        return None  # it writes to a list
    name = write.overloadpacket.__name__
    stem = re.sub("^__i", "__", name) if name.startswith("__i") else name.removesuffix("_")
    packets = (getattr(aten, own, None) for own in (stem, f"{stem}_functional"))
    overloads = (getattr(p, own) for p in packets if p for own in p.overloads())
    pure = (o for o in overloads if write.namespace == "aten" and not schema_of(o).is_mutable)
    return next((o for o in pure if parameters(o) == parameters(write)), None)


def _is_detached(node: Node) -> bool:
    """Such a view has a history of its own, which those who make it again from its base would lack."""
    is_view = notes(node).is_repeated and bool(node.args)
    return is_view and (node.target is aten.detach.default or _is_detached(node.args[0]))


def _note_writes(node: Node) -> None:
    """A norm's schema does not say that it writes to its statistics."""
    settings, found = settings_of(node), list[Node]()
    is_updating = settings.get("training", settings.get("use_input_stats", True))
    for p in schema_of(node.target).arguments:
        if (p.alias_info and p.alias_info.is_write) or (is_updating and "running_" in p.name):
            map_arg(settings[p.name], found.append)
    if notes(node).has_gradient and any(map(_is_detached, found)):
        raise NotLowered("it writes to a detached tensor, with a gradient")
    notes(node).written = list(map(base_of, found))
    for base in notes(node).written:
        notes(base).writers.append(node)


def _is_factory(call: tuple[Any, ...], x: Any) -> bool:
    """Whether the call made `x` from no tensor's values. PyTorch detaches those, which changes nothing."""
    f, args, _, result, _ = call
    name = f.overloadpacket.__name__
    return result is x and (not _tensors(args) or name.endswith("_like") or name.startswith("new_"))


class _Recording(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any, Any, Modes]] = []

    def __torch_dispatch__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if f is aten.detach_.default and self.calls and args[0] is self.calls[-1][3]:
            return args[0]  # as torch.tensor does to what it has just made
        if torch.Tag.inplace_view in f.tags:
            raise NotImplementedError("it changes the shape of a tensor in place")
        result = f(*args, **(kwargs or {}))
        if f is aten.detach.default and self.calls and _is_factory(self.calls[-1], args[0]):
            self.calls[-1] = (*self.calls[-1][:3], result, self.calls[-1][4])
            return result
        operands = _tensors(args)
        is_many = isinstance(result, tuple | list) and len(operands) > 1 and is_composite(f)
        if is_many and any(_share(y, x) for y in _tensors(result) for x in operands):
            with self:  # views of several tensors, as from meshgrid, are taken one by one
                return f.decompose(*args, **(kwargs or {}))
        if f.namespace != "prim":  # which only ask for the device and the like
            self.calls.append(
                (f, args, kwargs or {}, result, Modes.current()._replace(autocast=()))
            )
        return result


class _Lowering:
    def __init__(self) -> None:
        self.graph = Graph(owning_module=torch.nn.Module())
        self.entered = ExitStack()  # the modes to leave, if it stops inside them
        self._notes = Notes(Modes.current())
        self._fakes: dict[int, tuple[Any, Node]] = {}  # by identity, so each is kept alive
        self._symbols: dict[Any, Node] = {}
        self._values: dict[Node, Any] = {}
        self._opaque: dict[Node, Node] = {}  # for the results that are no tensors

    def run(self, module: Any, given: Sequence[Any] | None = None) -> Any:
        """Without `given` inputs, those of the module become the graph's."""
        inputs = iter(given or ())
        *sources, output = module.graph.nodes
        for source in sources:
            if source.op == "placeholder" and given is not None:
                outer = next(inputs)
                self._values[source] = map_arg(outer, self._values.__getitem__)
                if outer in self._opaque:
                    self._opaque[source] = self._opaque[outer]
                continue
            examples = (x.meta.get("example_value") for x in source.all_input_nodes)
            self._notes = Notes(
                Modes.current(),
                "".join(re.findall(r'File ".*\n.*', source.stack_trace or "")[-1:]),
                self._notes.checkpoint,
                torch.is_grad_enabled() and any(x.requires_grad for x in _tensors(list(examples))),
            )
            self._values[source] = self._value_of(source, module)
        return output.args[0]

    def finish(self, results: Any) -> Graph:
        self._notes = Notes(Modes.current())
        self._noted(self.graph.output(map_arg(results, self._argument_for)))
        return self.graph

    def _value_of(self, source: Node, module: Any) -> Any:
        example = source.meta.get("example_value")
        if source.op == "placeholder":
            return self._bound(source, self.graph.placeholder(source.name), example)
        if source.op == "get_attr":
            held = operator.attrgetter(source.target)(module)
            return self._bound(source, self._attribute(held), held)
        name, target = name_of_call(source), source.target
        if (
            is_of_transformation(target) and not is_of_vmap(target)
        ) or name in _NEED_EVERY_GRADIENT:
            raise NotLowered(f"it calls {name}")
        args, kwargs = map_arg((source.args, source.kwargs), self._values.__getitem__)
        if target is enter_inference_mode:
            if not args[0] and torch.is_inference_mode_enabled():
                raise NotLowered("it leaves inference mode")
            return self.entered.push(target(*args))
        if is_mode_switch(target):
            return target(*args, **kwargs)
        if "autocast" in name or source.op == "call_module":
            raise NotLowered(f"it calls {name}")
        if is_checkpoint(target):
            return self._inlined(source, args[0])
        f = operator.methodcaller(name, *args[1:], **kwargs) if source.op == "call_method" else None
        call = functools.partial(f, args[0]) if f else functools.partial(target, *args, **kwargs)
        if is_of_vmap(target) and "_batch_dim" not in name:
            return call()
        if is_of_vmap(target) or self._is_transparent(source, [example, args, kwargs]):
            try:
                with below_autograd(), _Recording() as recording:
                    result = call()
                self._add_recorded(recording, source, result)
            except RuntimeError:  # which NotImplementedError is too
                pass
            else:
                return result
        if is_transforming():
            raise NotLowered(f"it calls {name} under vmap")
        return self._copied(source, call)

    def _is_transparent(self, source: Node, values: Any) -> bool:
        module = str(getattr(source.target, "__module__", ""))
        is_known = source.op == "call_method" or bool(_TRANSPARENT.fullmatch(module))
        leaves = [x for x in pytree.tree_leaves(values) if isinstance(x, (torch.Tensor, *SYMBOLIC))]
        others = (self._values[x] for x in source.all_input_nodes if x in self._opaque)
        return (
            is_known
            and name_of_call(source) != "item"
            and all(isinstance(x, (*SYMBOLIC, tuple, list)) for x in others)
            and not has_free_unbacked_symbols(leaves)
        )

    def _inlined(self, source: Node, body: Any) -> Any:
        outer, self._notes.checkpoint = self._notes.checkpoint, self._notes.checkpoint or source
        results = map_arg(self.run(body, source.args[1:]), self._values.__getitem__)
        self._notes = replace(self._notes, checkpoint=outer)
        return results

    def _noted(self, node: Node, value: Any = None, **changes: Any) -> Node:
        node.meta.update(val=value, eingrad=replace(self._notes, writers=[], **changes))
        return node

    def _attribute(self, held: Any) -> Node:
        name = f"held{len(self.graph.nodes)}"
        vars(self.graph.owning_module)[name] = held
        return self.graph.create_node("get_attr", name)

    def _bound(self, source: Node, node: Node, example: Any) -> Any:
        """Make a fresh value for a node that is no operator's, and remember where it comes from."""

        def fresh(x: Any) -> Any:
            is_plain = type(x).__name__ in ("FakeTensor", "Tensor", "Parameter")
            if not is_plain or x.layout is not torch.strided or x.is_nested or x.is_quantized:
                raise NotLowered("it has a tensor of a subclass, or one that is not strided")
            if x.is_conj() or x.is_neg():
                raise NotLowered("it has a tensor that is lazily conjugated or negated")
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)

        value = pytree.tree_map_only(torch.Tensor, fresh, example)
        self._register(self._noted(node, value, is_opaque=True), value)
        if not isinstance(value, torch.Tensor):
            self._opaque[source] = node
        return value

    def _register(self, node: Node, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self._fakes[id(value)] = value, node
        elif isinstance(value, SYMBOLIC) and value.node.expr.is_Symbol:
            self._symbols.setdefault(value.node.expr, node)
        elif isinstance(value, tuple | list):
            own = notes(node)
            for k, item in enumerate(value):
                if _tensors(item):
                    part = self.graph.call_function(operator.getitem, (node, k))
                    part.meta.update(
                        val=item, eingrad=replace(own, writers=[], written=(), out_of_place=None)
                    )
                    self._register(part, item)

    def _copied(self, source: Node, call: Any) -> Any:
        args, kwargs = map_arg((source.args, source.kwargs), self._argument_for)
        first = args[0] if args and isinstance(args[0], Node) else None
        name, example = name_of_call(source), source.meta.get("example_value")
        # A float comes as a tensor on the host. To read it before all else parts no program.
        is_float = name == "item" and example is not None and not has_free_unbacked_symbols(example)
        calls = (n for n in self.graph.nodes if n.op != "placeholder")
        is_early = is_float and first and first.op == "placeholder" and not notes(first).writers
        node = self.graph.create_node(source.op, source.target, args, kwargs)
        if is_early and (earliest := next(calls)) is not node:
            earliest.prepend(node)
        gives_back = first and example is source.args[0].meta.get("example_value", first)
        if not (first and gives_back and name.endswith("_")):
            return self._bound(source, node, example)
        # It may change the shape of its argument, or make a leaf of it, and stands for that from now on.
        if any(user is not node and notes(user).is_repeated for user in first.users):
            raise NotLowered(f"it calls {name} on a tensor that has views")
        first.meta["val"] = first.meta["val"].detach()
        self._register(self._noted(node, result := call(), is_opaque=True), result)
        return result

    def _argument_for(self, source: Node) -> Any:
        value = self._values[source]
        is_number = isinstance(value, SYMBOLIC) and not has_free_unbacked_symbols(value)
        return (
            self._opaque[source]
            if source in self._opaque and not is_number
            else self._argument(value)
        )

    def _argument(self, tree: Any) -> Any:
        def leaf(x: Any) -> Any:
            if isinstance(x, torch.Tensor):
                return self._fakes[id(x)][1]
            if not isinstance(x, SYMBOLIC):
                return x
            formula = Formula(x.node.expr)
            if not formula.symbols:
                return formula()
            node = self.graph.call_function(formula, tuple(map(self._symbol, formula.symbols)))
            return self._noted(node, x, is_repeated=True)

        return map_aggregate(tuple(tree) if isinstance(tree, torch.Size) else tree, leaf)

    def _symbol(self, symbol: Any) -> Node:
        if symbol not in self._symbols:  # a part of a graph, as DDP makes, need not be given it
            for x in self.graph.find_nodes(op="placeholder"):
                for axis, size in enumerate(getattr(x.meta["val"], "shape", ())):
                    if isinstance(size, torch.SymInt) and size.node.expr == symbol:
                        node = self.graph.call_function(aten.sym_size.int, (x, axis))
                        return self._noted(node, size, is_repeated=True)
        return self._symbols[symbol]

    def _add_recorded(self, recording: _Recording, source: Node, result: Any) -> None:
        """Raises NotImplementedError, with nothing added, unless the operators tell the whole story."""
        known = set(self._fakes)
        for f, args, kwargs, made, _ in recording.calls:
            is_constant = f is aten.lift_fresh.default
            if not (is_constant or known.issuperset(map(id, _tensors((args, kwargs))))):
                raise NotImplementedError("it reads a tensor that is no argument")
            known.update(map(id, _tensors(made)))
        leaves, name = pytree.tree_leaves(result), name_of_call(source)
        known.update(id(x) for x in _tensors(result) if is_transformed(x))
        is_explained = all(id(x) in known or isinstance(x, _PLAIN) or x is None for x in leaves)
        may_have_effect = result is None or (name.endswith("_") and not name.endswith("__"))
        if not is_explained or (may_have_effect and not recording.calls):
            raise NotImplementedError("it does more than call operators")
        examples = _tensors(source.meta.get("example_value", result))
        if [x.dtype for x in examples] != [x.dtype for x in _tensors(result)]:
            raise NotLowered(f"{name} depends on a setting that was not followed")
        for f, args, kwargs, made, modes in recording.calls:
            self._notes = replace(self._notes, modes=modes)
            self._add(f, args, kwargs, made)

    def _add(self, f: Any, args: Any, kwargs: Any, result: Any) -> None:
        if f is aten.lift_fresh.default:
            constant = self._noted(self._attribute(args[0]), result, is_repeated=True)
            node = self.graph.call_function(aten.clone.default, (constant,))
            self._register(self._noted(node, result), result)
            return
        schema, operands, made = schema_of(f), _tensors((args, kwargs)), _tensors(result)
        if not schema.is_mutable and (
            isinstance(result, _PLAIN) or any(result is x for x in operands)
        ):
            return
        if f in _BY_SHAPE:
            f, args, operands = _BY_SHAPE[f], (args[0], list(result.shape)), operands[:1]
        node = self.graph.call_function(f, *self._argument((args, kwargs)))
        if schema.is_mutable:
            self._add_write(node, args, kwargs)
            if any(id(x) not in self._fakes for x in made):
                raise NotLowered(f"{f} both writes to a tensor and makes one")
            return
        shared = [any(_share(y, x) for x in operands) for y in made]
        is_view = bool(made) and all(shared) and len(operands) == 1 and operands[0] is args[0]
        # It counts in the storage, and nothing says where in that a tensor from outside starts.
        is_placed = "as_strided" in f.name() and notes(base_of(node.args[0])).is_opaque
        is_opaque = is_placed or (any(shared) and not is_view)
        self._noted(node, result, is_repeated=is_view and not is_opaque, is_opaque=is_opaque)
        _note_writes(node)
        self._register(node, result)

    def _add_write(self, node: Node, args: Any, kwargs: Any) -> None:
        if pure := _out_of_place(node.target):  # which may have other defaults
            rest = schema_of(node.target).arguments[len(args) :]
            defaults = tuple(p.default_value for p in rest if not p.kwarg_only)
            node.args, args = (*node.args, *defaults), (*args, *defaults)
        with below_autograd(), self._notes.modes.in_force():
            out_of_place = pure and (pure, pure(*args, **kwargs))
        self._noted(node, out_of_place=out_of_place, is_opaque=not pure)
        _note_writes(node)


def lowered(module: Any, examples: Sequence[Any]) -> Graph:
    if is_transforming():
        raise NotLowered("it is called under torch.func")
    lowering, modes = _Lowering(), Modes.current()
    with modes.in_force(), fake_mode_of(examples), lowering.entered:
        try:
            graph = lowering.finish(lowering.run(module))
        finally:
            leave_vmaps()
        if Modes.current()._replace(has_gradients=modes.has_gradients) != modes:
            raise NotLowered("it enters autocast or inference mode, and does not leave it")
    return graph
