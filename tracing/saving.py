"""A compiled program and its state as one file, which runs with no source and no compiling."""

from __future__ import annotations

import json
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ..base import errors
from ..base.errors import ArgumentError, DeviceError, TraceError
from ..base.forks import fork_safe_lock
from ..base.origin import Origin
from ..codegen.backends import backend_for, device_for
from ..dsl.ir import affine
from ..dsl.ir.dtypes import BOOL, DType
from ..dsl.ir.lengths import as_data, from_data
from ..dsl.ir.primitives import Array
from ..dsl.ir.values import Check, Input
from ..dsl.views import IndexMap
from ..runtime.device import Device, DeviceArray
from ..runtime.executable import CompiledPlan, Executable
from ..runtime.launch_list import LaunchList
from ..runtime.registry import as_device
from ..runtime.tensor_files import Format, PathLike
from ..schedules.machine import Machine
from .autocast import half_type
from .backing import Backing
from .calls.arguments import Arguments
from .calls.entry_point import EntryPoint
from .calls.ranges import described
from .calls.sizing import Sizing
from .calls.specialization import Specialization
from .calls.taping import Taping
from .running.overlaps import overlapping
from .running.runner import Runner
from .sizes import is_open
from .tape import refusing
from .tensor import Tensor, viewed
from .trace import Evaluate, current_trace
from .trees import flatten, map_leaves, unflatten

FORMAT_VERSION = 2
_FORMAT = Format("program", "eingrad-program", FORMAT_VERSION)


def _encoded(tree: Any) -> Any:
    """Arguments or results as JSON: each node is a pair of its kind and its content."""
    if isinstance(tree, dict):
        return ["dict", [[_encoded(key), _encoded(item)] for key, item in tree.items()]]
    if isinstance(tree, tuple | list):
        return ["tuple" if isinstance(tree, tuple) else "list", list(map(_encoded, tree))]
    if tree is Tensor or tree is float or tree is int:
        return [tree.__name__, None]
    if is_open(tree):
        raise ArgumentError(
            "a saved program cannot return a size that has a range; return eg.tensor(size) instead"
        )
    if tree is None or isinstance(tree, bool | int | float | str):
        return ["constant", tree]
    raise ArgumentError(
        f"a saved program cannot take or return a {type(tree).__name__}, which another process would "
        "not have; let the function reach it through a closure instead"
    )


def _decoded(node: Any) -> Any:
    kind, content = node
    if kind == "dict":
        return {_decoded(key): _decoded(item) for key, item in content}
    if kind in ("tuple", "list"):
        return (tuple if kind == "tuple" else list)(map(_decoded, content))
    return {"Tensor": Tensor, "float": float, "int": int}.get(kind, content)


def _call_form(arguments: Arguments, sizing: Sizing | None) -> Any:
    """The call, with a class in the place of each value that is given at run time, or is the sizing's."""
    supplied = (Tensor, int) if sizing else (Tensor,)
    leaves = (
        kind
        if kind is float
        else kind[0]
        if isinstance(kind, tuple) and kind[0] in supplied
        else leaf
        for leaf, kind in zip(arguments.leaves, arguments.kinds, strict=True)
    )
    return _encoded(unflatten(arguments.structure, leaves))


def _classes(tree: Any) -> list[str]:
    """What `_encoded` loses: named tuples and enums, which pass for the plain kind."""
    if isinstance(tree, Enum):
        return [f"{type(tree).__name__}.{tree.name}"]
    items = (
        tree.items() if isinstance(tree, dict) else tree if isinstance(tree, tuple | list) else ()
    )
    own = [f"a tuple of {', '.join(tree._fields)}"] if hasattr(type(tree), "_fields") else []
    return own + [name for item in items for name in _classes(item)]


def _place(origin: Origin) -> dict[str, Any]:
    return {name: getattr(origin, name) for name in ("file", "line", "operator", "backward")}


class _Watcher(list[float]):
    """A call's floats. It notes which of them are looked at."""

    def __init__(self, floats: Sequence[float]) -> None:
        super().__init__(floats)
        self.seen: set[int] = set()

    def __getitem__(self, position: Any) -> Any:
        self.seen.add(position)
        return super().__getitem__(position)


def save(
    path: PathLike,
    traced: Specialization,
    arguments: Arguments,
    code: CompiledPlan,
    machine: Machine,
    named: Mapping[str, Tensor],
    autocast: DType | None,
) -> None:
    """Write the code, the state and a header that tells how to call it. `named` is a state dict."""
    state, first = arguments.captured, len(arguments.backings)
    # The file has a copy of each tensor, and a write to one copy would not show in another.
    if any(overlapping(state, [k - first for k in traced.runner.written])):
        raise ArgumentError(
            "this program assigns to memory that two of its tensors share through DLPack, "
            "which a saved one could not; make one a view of the other"
        )

    def source(evaluate: Evaluate) -> dict[str, Any]:
        floats = _Watcher(arguments.supplied)
        value = evaluate(floats)
        return {"argument": floats.seen.pop()} if floats.seen else {"value": value}

    decisive = _Watcher(arguments.supplied)
    for evaluate, _ in traced.assumptions:
        evaluate(decisive)
    distinct = {
        binary: k
        for k, binary in enumerate(dict.fromkeys((*code.binaries, *code.copiers.values())))
    }
    backend = backend_for(machine)
    packed = list(map(backend.pack, distinct))
    computation, places = traced.computation, {backing: k for k, backing in enumerate(state)}
    header = {
        "target": backend.requirements(),
        "call": _call_form(arguments, traced.sizing),
        "arguments": [(backing.shape, backing.dtype) for backing in arguments.backings],
        "fixed_floats": [(k, arguments.supplied[k]) for k in sorted(decisive.seen)],
        "classes": _classes(unflatten(arguments.structure, arguments.leaves)),
        "autocast": autocast,
        "floats": list(map(source, traced.floats)),
        "written": traced.runner.written,
        "accesses": traced.runner.accesses,
        "differentiated": traced.differentiated,
        "unreached": traced.unreached,
        "outputs": [
            (list(map(as_data, value.shape)), value.dtype) for value in computation.outputs
        ],
        "sizing": traced.sizing and traced.sizing.as_data(),
        "room": list(traced.runner.ragged.items()),
        "result": _encoded(unflatten(traced.result_structure, traced.result_leaves)),
        "checks": [
            (check.error.__name__, check.message, _place(check.origin))
            for check in computation.checks
        ],
        "layout": asdict(code.launch_list),
        "kernels": [distinct[binary] for binary in code.binaries],
        "copiers": [(size, distinct[binary]) for size, binary in code.copiers.items()],
        "code": [details for _, details in packed],
        "state": len(state),
        "names": {
            name: places[x.backing]
            for name, x in named.items()
            if x.backing in places and not x.view_
        },
        "views": {
            name: (places[x.backing], x.shape, *x.view_.to_backing.strided)
            for name, x in named.items()
            if x.backing in places and x.view_ and x.view_.to_backing.strided
        },
    }
    _write(path, header, [content for content, _ in packed], state)


def _write(path: PathLike, header: Any, code: Sequence[bytes], state: Sequence[Backing]) -> None:
    arrays = {f"code.{k}": np.frombuffer(content, np.uint8) for k, content in enumerate(code)}
    arrays |= {f"state.{k}": backing.array.read() for k, backing in enumerate(state)}
    # The author's folders are nobody else's business.
    checks = [
        (kind, text, place | {"file": Path(place["file"]).name})
        for kind, text, place in header["checks"]
    ]
    _FORMAT.write(path, header | {"checks": checks}, arrays)


def load(path: PathLike) -> SavedProgram:
    """Open a file that `Program.save` wrote, as a function that needs no source and no compiling.

    The file holds machine code, so load only those that you trust.

    >>> eg.jit(lambda x: x * 2).compile(eg.ones(3)).save("double.safetensors")
    >>> eg.load("double.safetensors")(eg.tensor([1.0, 2.0, 3.0])).tolist()
    [2.0, 4.0, 6.0]
    """
    with _FORMAT.opened(path) as contents:
        header, arrays = contents.header, {name: contents.array(name) for name in contents.names}
    instructions = header["target"].get("instructions", ())
    if "accesses" not in header and "avx" in instructions and "avx512f" not in instructions:
        warnings.warn(
            f"{path} was compiled for AVX2 by eingrad 0.1.0, whose kernels for slices, pads and cat "
            "could give wrong elements there; compile and save it again",
            stacklevel=2,
        )
    try:
        return SavedProgram(header, arrays)
    except DeviceError as error:
        raise type(error)(f"{path} cannot run here: {error.message}") from error


class _SavedRunner(Runner):
    def __init__(self, header: dict[str, Any], executable: Executable, device: Device) -> None:
        flag = Input(shape=(), dtype=BOOL)
        outputs = [
            (tuple(map(from_data, shape)), DType(dtype)) for shape, dtype in header["outputs"]
        ]
        checks = [
            Check(flag, getattr(errors, kind), text, Origin(**origin, has_source=False))
            for kind, text, origin in header["checks"]
        ]
        super().__init__(device, header["written"], outputs, checks, header.get("accesses", ()))
        self._executable = executable
        if sizing := header.get("sizing"):
            self.symbols, self.ragged = len(sizing["sources"]), dict(header["room"])

    @property
    def executable(self) -> Executable:
        return self._executable


def _entry_point(header: dict[str, Any], runner: Runner) -> EntryPoint:
    def source(where: dict[str, Any]) -> Evaluate:
        return lambda given: given[where["argument"]] if "argument" in where else where["value"]

    leaves: list[Any] = []
    structure = flatten(_decoded(header["result"]), leaves)
    marks = {key: header.get(key, ()) for key in ("differentiated", "unreached")}
    reason = "it comes from a loaded program, which has no graph to differentiate"
    taping = Taping(None, 0, runner.device, refusal=refusing(reason))
    floats = list(map(source, header["floats"]))
    return EntryPoint(runner, floats, structure, leaves, taping=taping, **marks)


def _require_separate(arguments: Arguments, touched: Sequence[int]) -> None:
    """With no source, there is no tracing again for a tensor that comes by two routes."""
    backings = [x if isinstance(x, Backing) else None for x in arguments.sources]
    counts = Counter(backings)
    if any(backings[k] and counts[backings[k]] > 1 for k in touched):
        raise ArgumentError(
            "this program assigns to a tensor that it was given twice, or takes its gradient; "
            "pass a .clone()"
        )


def _strided(backing: Backing, shape: Sequence[int], offset: int, strides: Sequence[int]) -> Tensor:
    axes = affine.variables(tuple(shape))
    position = affine.combine(*zip(strides, axes, strict=True), constant=offset)
    subscripts = tuple(affine.unflatten(position, backing.shape))
    return viewed(Tensor(backing), IndexMap(tuple(shape), subscripts, backing.shape))


class SavedProgram:
    """Runs a program from `eg.load`, on its own copy of the state. Call it as the function was called.

    >>> model = nn.Linear(3, 1)
    >>> eg.jit(lambda: model.weight * 2).compile().save("program.safetensors", model)
    >>> loaded = eg.load("program.safetensors")
    >>> loaded.state_dict()["weight"][...] = 4
    >>> loaded.save("changed.safetensors")
    >>> eg.load("changed.safetensors")().tolist()
    [[8.0, 8.0, 8.0]]
    """

    def __init__(self, header: dict[str, Any], arrays: dict[str, Array]) -> None:
        device = as_device(device_for(header["target"]))
        backend = backend_for(device.machine)
        backend.require(header["target"])
        self._header = header
        self._code = [arrays[f"code.{k}"].tobytes() for k in range(len(header["code"]))]
        binaries = list(map(backend.unpack, self._code, header["code"]))
        code = CompiledPlan(
            LaunchList.from_dict(header["layout"]),
            [binaries[k] for k in header["kernels"]],
            {size: binaries[k] for size, k in header["copiers"]},
        )
        self._state = [
            Backing.of(DeviceArray.holding(arrays.pop(f"state.{k}"), device))
            for k in range(header["state"])
        ]
        self._entry = _entry_point(header, _SavedRunner(header, device.load(code), device))
        self._sizing = Sizing.from_data(header["sizing"]) if header.get("sizing") else None
        self._accepted: set[Any] = set()
        # Its callers cannot keep out of each other's state, such as that of its random numbers.
        self._turn = fork_safe_lock() if header["written"] else nullcontext()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_trace():
            raise TraceError(
                "a loaded program has no graph, so it cannot be part of a jit function"
            )
        arguments = Arguments(args, kwargs)
        if (form := arguments.form if self._sizing else arguments.signature) not in self._accepted:
            self._check(arguments)
            self._accepted.add(form)
        if self._sizing:
            if (sizes := self._sizing.values_for(arguments.numbers)) is None:
                self._refuse_arguments()
            arguments.sizes = sizes
        for position, value in self._header["fixed_floats"]:
            # As text, NaN is itself, and -0.0 is not 0.0.
            if repr(arguments.supplied[position]) != repr(value):
                raise ArgumentError(
                    f"this program's Python looked at a float argument, which must stay {value}"
                )
        arguments.captured = self._state
        if touched := (*self._entry.runner.written, *self._entry.differentiated):
            _require_separate(arguments, touched)
        with self._turn:
            return self._entry(arguments)

    def _refuse_arguments(self) -> NoReturn:
        arrays = iter(self._header["arguments"])
        numbers = iter(self._sizing.numbers if self._sizing else ())

        def text(leaf: Any) -> Any:
            if leaf is Tensor:
                shape, dtype = next(arrays)
                return f"{dtype}[{', '.join(str(described(next(numbers, n))) for n in shape)}]"
            return described(next(numbers)) if leaf is int else "float" if leaf is float else leaf

        args, kwargs = map_leaves(text, _decoded(self._header["call"]))
        matching = ", with their sizes related as they were then" * bool(self._sizing)
        raise ArgumentError(
            f"this program was saved for the arguments {args}{f' and {kwargs}' * bool(kwargs)}{matching}"
        )

    def _check(self, arguments: Arguments) -> None:
        header, device = self._header, self._entry.device
        forms = [
            [(len(shape) if self._sizing else list(shape), dtype) for shape, dtype in arrays]
            for arrays in (header["arguments"], [(x.shape, x.dtype) for x in arguments.backings])
        ]
        # As text, in which True is not 1.
        if (
            json.dumps(_call_form(arguments, self._sizing)) != json.dumps(header["call"])
            or forms[0] != forms[1]
        ):
            self._refuse_arguments()
        classes = _classes(unflatten(arguments.structure, arguments.leaves))
        if classes != header.get("classes", classes):
            raise ArgumentError(
                f"this program was saved for arguments with {header['classes']} as their named "
                f"tuples and enums, not {classes}"
            )
        if (half := half_type.get()) and half != header.get("autocast", half):
            raise ArgumentError(
                f"this program was not saved under eg.autocast({str(half)!r}); "
                "call it outside that, or compile it inside"
            )
        if any(
            backing.device is not device and not backing.follows_program
            for backing in arguments.backings
        ):
            raise DeviceError(f"this program runs on {device.name}; move its arguments there")

    def state_dict(self) -> dict[str, Tensor]:
        """Give the live tensors of the model that was passed to `Program.save`, by that one's names."""
        state = self._state
        whole = {name: Tensor(state[k]) for name, k in self._header["names"].items()}
        return whole | {
            name: _strided(state[k], *strides)
            for name, (k, *strides) in self._header.get("views", {}).items()
        }

    def save(self, path: PathLike) -> None:
        """Write the program again, with its state as that is now."""
        with self._turn:
            _write(path, self._header, self._code, self._state)
