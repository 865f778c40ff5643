"""The record of one traced call: what it reads, what it writes, and what it assumes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from operator import itemgetter
from typing import Any

from ..base.errors import DeviceError, TraceError
from ..base.origin import here
from ..dsl.capture import capturing
from ..dsl.ir.dtypes import INT64
from ..dsl.ir.lengths import Symbol
from ..dsl.ir.values import Check, Input, Scope, Sizes, Value, topological
from ..graph.choices import Offer
from ..graph.computation import Computation
from ..runtime.cpu import CPU
from ..runtime.device import Device
from ..runtime.registry import as_device
from .backing import Backing, View
from .running.halved import HalvedRunner, Halving
from .running.runner import GraphRunner
from .tape import Vertex
from .watched import Listener, listener

MAX_TENSORS = 100_000

# From the floats that a call was given, and then its sizes, to the value that something has in that call.
Evaluate = Callable[[Sequence[float]], Any]

_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current_trace() -> Trace | None:
    return _current.get()


def escaped(what: str) -> TraceError:
    return TraceError(
        f"this {what} was made inside a jit function, an operator, a scan step or vmap, and is used "
        "outside it; return it instead, or store it in a tensor made outside with .assign(value)"
    )


@contextmanager
def recording_into(trace: Trace | None) -> Iterator[None]:
    """Record into `trace`. With None, operations run at once again."""
    # Not `set_to`, whose two generators would slow every `eg.tensor` by a quarter.
    tokens = _current.set(trace), listener.set(trace.listener if trace else None)
    try:
        with capturing(None):
            yield
    finally:
        _current.reset(tokens[0])
        listener.reset(tokens[1])


class Trace:
    """Knows which value each tensor from outside holds, while a function runs on symbolic ones."""

    def __init__(self, floats: Sequence[float] = (), sizes: Mapping[Symbol, int] = {}) -> None:
        self.listener: Listener | None = None
        self.device = CPU  # until it meets a tensor on a GPU, or is asked for one
        self.checks: list[Check] = []
        self.initial: dict[Backing, Input] = {}  # of the backings that exist outside the trace
        self.latest: dict[Backing, Value] = {}
        self.earlier: dict[Hashable, list[Value]] = {}  # what each backing or view held before
        self.first_write: dict[Backing, int] = {}  # when, by a count of accesses
        self.last_read: dict[Backing, int] = {}
        self.differentiated: set[Backing] = set()  # those that a gradient was asked for
        self.unreached: set[Value] = set()  # gradients of what the loss did not use
        self.frozen: dict[Hashable, Any] = {}  # the views through which frozen parameters are read
        self.float_inputs: dict[Hashable, tuple[Input, Evaluate]] = {}
        self.assumptions: list[tuple[Evaluate, Any]] = []
        self.views: dict[Any, tuple[Value, Value]] = {}  # a view -> (its source's value, its own)
        self.finishers: dict[Hashable, Callable[[], object]] = {}  # run after the function
        self.draws: dict[Hashable, int] = {}  # how many each random generator has made
        self.seeds: dict[Hashable, Any] = {}  # the tensors that stand for some generators' states
        self.pins: dict[tuple[Any, str], None] = {}  # as `Computation` has them
        self.offers: dict[str, Offer] = {}  # the choices of `forms.py`
        self.halving: Halving | None = None  # if its gradients are to run in a later call
        # Values that were read from a tensor with a vertex, each with the holder of that.
        self.tracked: dict[Value, Backing | View] = {}
        self.constants: dict[tuple[object, Value], Value] = {}  # what each `no_grad` block sees
        self.retained: dict[Value, Vertex] = {}  # the hooks and the `grad` of what is no leaf
        self.ends: set[Value] = set()  # the inputs at which a `backward()` ended
        self.open_ends: set[Value] = set()  # likewise for `autograd.grad`, which may end at leaves
        self.new_leaves: list[Backing] = []  # the stand-ins that it has made leaves of
        self.made_leaves: set[Value] = set()  # and the values of its own that it has
        self.enables_gradients = False  # whatever its caller's mode
        self.written_leaves: set[object] = set()  # whose `grad` was set
        self.tracked_arguments: set[Backing] = set()  # stand-ins for what requires a gradient
        self.wanted_as_is: set[Backing] = set()  # those of them that will not do
        self.refusal: str | None = None  # why no gradient may pass through its results, outside
        self.has_rules = False  # of the user's for gradients, which may run after it is over
        self.writes: list[Any] = []  # to Python's state, that no walk would find
        self.printed: list[Any] = []
        self.steps: list[Value] = []  # the step number of each scan that is being traced
        self.instance: Scope | None = None  # of the innermost vmap that is being traced
        self.may_draw = True  # not inside a vmap that has not been told how to
        self.symbols = tuple(sizes)
        self.numbers, self.first_size = [*floats, *sizes.values()], len(floats)
        self.is_open = True
        self._tensors = self._accesses = 0

    def close(self) -> None:
        self.is_open = False

    @contextmanager
    def resumed(self, other: Trace) -> Iterator[Trace]:
        """Take another's place for a while, as a rule can only use its floats and sizes in this one."""
        before = vars(self).copy()
        vars(self).update(vars(other), float_inputs=dict(self.float_inputs), has_rules=True)
        try:
            yield self
        finally:
            vars(self).update(before)

    def count_tensor(self) -> None:
        self._tensors += 1
        if self._tensors > MAX_TENSORS:
            raise TraceError(
                f"one program may make at most {MAX_TENSORS:,} tensors, and a Python loop is written out "
                "in full; use eg.scan, or call the jit function from the loop"
            )

    def require_active(self, what: str) -> None:
        if self is not _current.get():
            raise escaped(what)

    def require_at_hand(self, values: Iterable[Value]) -> None:
        """None may depend on the step of a scan, or the instance of a vmap, that is over."""
        known = {*self.initial.values(), *(value for value, _ in self.float_inputs.values())}
        for value in topological(values):
            if isinstance(value, Input) and value not in known and not value.is_in_scope:
                raise escaped("tensor")

    def read(self, backing: Backing) -> Value:
        """Return the value that it holds now. One from outside becomes an input of the program."""
        if backing.trace is not None:
            if backing.trace is not _current.get():
                raise escaped("tensor")
            assert backing.value is not None
            return backing.value
        if backing not in self.latest:
            if self.device is CPU and not backing.follows_program:
                self.device = backing.device
            first = Input(shape=backing.shape, dtype=backing.dtype, origin=here())
            self.latest[backing] = self.initial[backing] = first
            if backing.is_unreached:
                self.unreached.add(first)
        self.last_read[backing] = self._accesses = self._accesses + 1
        return self.latest[backing]

    def stand_in_for(self, value: Any) -> Backing:
        """Make an input of some other graph an argument of this one."""
        backing = Backing(value.shape, value.dtype, self.device)
        self.latest[backing] = self.initial[backing] = value
        return backing

    def run_on(self, device: Device) -> None:
        if self.device not in (CPU, device):
            raise DeviceError(
                f"this function runs on {self.device.name}, and cannot put a tensor on {device.name}: "
                "a program has one device; move its result outside it"
            )
        self.device = device

    def write(self, backing: Backing, value: Value) -> None:
        old = self.read(backing)
        if self.instance and (backing.trace is None or not old.is_inside(self.instance)):
            raise TraceError(
                "a function under vmap cannot assign to a tensor that all its instances share; "
                "return the value, or pass the tensor as an argument with a row for each"
            )
        if self.steps and (backing.trace is None or not old.is_inside(self.steps[-1].scope)):
            raise TraceError(
                "a scan step cannot assign to a tensor from outside it; make that tensor part of the carry"
            )
        self.earlier.setdefault(backing, []).append(old)
        if backing.trace is None:
            self.latest[backing] = value
            self.first_write.setdefault(backing, self._accesses)
        else:
            backing.value = value

    def assume(self, evaluate: Evaluate) -> Any:
        """Return the outcome for this call's floats. The trace serves only calls that have the same one."""
        self.require_active("float")
        outcome = evaluate(self.numbers)
        self.assumptions.append((evaluate, outcome))
        return outcome

    def runner(
        self, arguments: Sequence[Backing], outputs: Sequence[Value]
    ) -> tuple[GraphRunner, list[Backing], list[Evaluate]]:
        """Return the program, and the tensors and floats that follow `arguments` among its inputs."""
        updates: dict[Value, Value] = {
            old: new for x, old in self.initial.items() if (new := self.latest[x]) is not old
        }
        roots = Computation((), outputs, updates, self.checks).roots
        needed = {value for value in topological(roots) if isinstance(value, Input)} | set(updates)
        captured = [x for x, value in self.initial.items() if value in needed and x.memory]
        floats = {value: get for value, get in self.float_inputs.values() if value in needed}
        arrays = [*arguments, *captured]
        inputs = [*(self.initial[x] for x in arrays), *floats]
        if not needed.issubset((*inputs, *(self.halving.cotangents if self.halving else ()))):
            raise escaped("tensor")
        for x, value in self.initial.items():
            if value in needed and x.device is not self.device:
                self._require_movable(x, value)
        supplied = list(floats.values())
        if self.symbols:
            inputs.append(Sizes(shape=(len(self.symbols),), dtype=INT64, symbols=self.symbols))
            supplied += map(itemgetter, range(self.first_size, self.first_size + len(self.symbols)))
        computation = Computation(inputs, outputs, updates, self.checks, tuple(self.pins))
        accesses = [(self.first_write.get(x), self.last_read.get(x)) for x in arrays]
        if self.halving:
            return (
                HalvedRunner(computation, self.device, accesses, self.halving),
                captured,
                supplied,
            )
        return GraphRunner(computation, self.device, accesses), captured, supplied

    def _require_movable(self, x: Backing, value: Input) -> None:
        # As in PyTorch, a single number on the CPU may be read anywhere.
        is_number = x.device is CPU and not x.shape and self.latest[x] is value
        if not (x.follows_program or is_number):
            what = repr(value.name) if value.name else "a tensor"
            raise DeviceError(
                f"{what} of shape {x.shape} is on {x.device.name}, but the rest of this program is "
                f"on {self.device.name}; move it with .to({self.device.name!r})",
                value.origin,
            )


def untraced() -> AbstractContextManager[None]:
    """Inside `jit`, run a block at once: for state that is made on first use, and must outlive the trace.

    >>> state = {}
    >>> @eg.jit
    ... def running_sum(x):
    ...     if not state:
    ...         with eg.untraced():
    ...             state["sum"] = eg.zeros(x.shape)
    ...     return state["sum"].add_(x)
    >>> running_sum(eg.ones(2)), running_sum(eg.ones(2))
    (tensor([1., 1.]), tensor([2., 2.]))
    """
    return recording_into(None)


def use_device(spec: object) -> None:
    """Take note of a `device=` argument: in a trace, the whole program then runs there."""
    device = None if spec is None else as_device(spec)
    if device and (trace := current_trace()):
        trace.run_on(device)
