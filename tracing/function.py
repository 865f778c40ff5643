"""`jit` and `op`: functions that are traced once for each kind of call, and then run compiled."""

from __future__ import annotations

import copy
import functools
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

from ..base.errors import ArgumentError, TraceError
from ..base.forks import fork_safe_lock
from ..base.origin import current_operator, inside_operator
from ..runtime.foreign import is_array
from ..schedules import records
from ..schedules.pinning import Pins, Schedule
from .autocast import Precision, in_precision
from .calls.arguments import Arguments
from .calls.family import Family, exact_shapes, is_exact
from .calls.naming import is_built_in, name_arguments
from .calls.ranges import Ranges, traced_for_ranges
from .calls.recompiles import Recompiles
from .calls.sizing import Guards
from .calls.specialization import Specialization
from .calls.specializer import run_at_once, specialize_call
from .custom import with_custom_gradient
from .program import Program
from .running.runner import is_compiled_only
from .tensor import Tensor, tensor
from .trace import current_trace
from .trees import converted

Params = ParamSpec("Params")
Rest = ParamSpec("Rest")
Result = TypeVar("Result")
Item = TypeVar("Item")

_MOST_SIGNATURES = 128
_MOST_TRACES_PER_SIGNATURE = 32
_LONGEST_CYCLE = 8  # of the values of a count


class Function(Generic[Result]):
    """A function that keeps one trace for each kind of call, as `jit` returns it.

    Inside another traced function it simply becomes part of that one.
    """

    __name__: str
    _gradient: Callable[..., Any] | None = None
    _patience = 1  # values of a size, which each get a program of their own

    def __init__(self, f: Callable[..., Result]) -> None:
        if not callable(f):
            raise ArgumentError(f"expected a function, but got a {type(f).__name__}")
        functools.update_wrapper(self, f, updated=())
        self.__name__ = getattr(f, "__name__", type(f).__name__)
        self._f = f
        self._traces: OrderedDict[Hashable, list[Specialization]] = OrderedDict()
        self._families: OrderedDict[Hashable, Family] = OrderedDict()
        self._lock, self._pins = fork_safe_lock(), Pins()
        self._recompiles = (
            None if is_built_in(getattr(f, "func", f)) else Recompiles(f, self.__name__)
        )

    def __repr__(self) -> str:
        return f"<eingrad {type(self).__name__.lower()} {self.__name__}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Function[Result]:
        """As for what it wraps: a plain function is shared, and a method moves to its object's copy."""
        if (f := copy.deepcopy(self._f, memo)) is self._f:
            return self
        vars(made := object.__new__(type(self))).update(vars(self))
        Function.__init__(made, f)
        return made

    def __reduce__(self) -> Any:
        """Its traces are left behind. As a decorator, it has taken its function's name."""
        own = {name: x for name, x in vars(self).items() if name in ("_gradient", "_precision")}
        return name_to_pickle(self, self._f) or (type(self), (self._f,), own)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Result:
        result: Result
        if current_trace() is None:
            arguments = Arguments(args, kwargs)
            result = self.trace_for(arguments)(arguments)
        else:
            with converted(_as_tensor_if_array, (args, kwargs)) as (args, kwargs):
                result = self._inline(*args, **kwargs)
        return result

    def _inline(self, *args: Any, **kwargs: Any) -> Result:
        if trace := current_trace():
            trace.pins[self._pins, current_operator()] = None
        name_arguments(self._f, args, kwargs)
        return self._f(*args, **kwargs)

    def pin(self, *schedules: Schedule) -> None:
        """Have its kernels run under these schedules, whatever tuning finds, wherever it is called.

        At other sizes, those decisions count that differ from the defaults. Compiling raises if one does
        not apply.

        >>> square, a = eg.op(lambda a: a @ a), eg.ones(64, 64)
        >>> square.pin(square.compile(a).kernels[0].schedule.replace(unroll=4))
        >>> square.compile(eg.ones(80, 80)).kernels[0].schedule["unroll"]
        4
        """
        if not all(isinstance(schedule, Schedule) for schedule in schedules):
            raise ArgumentError("pin takes schedules, as `program.kernels[k].schedule` gives them")
        self._pins.schedules = (*self._pins.schedules, *schedules)
        records.note_change()

    def unpin(self) -> None:
        """Forget all that `pin` was given.

        >>> eg.matmul.unpin()
        """
        self._pins.schedules = ()
        records.note_change()

    def specialize(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Specialization, Arguments]:
        """Find the trace for just these shapes, or make it now. Nothing is compiled or run."""
        arguments = Arguments(args, kwargs)
        with exact_shapes():
            return self.trace_for(arguments), arguments

    def traced_once(self, arguments: Arguments, guards: Guards | None = None) -> Specialization:
        """Make a trace that is not kept. With `guards`, the sizes that they leave open are symbolic."""
        return specialize_call(self._inline, arguments, (self._f, self._gradient), guards)

    def trace_for(self, arguments: Arguments) -> Specialization:
        """Find a trace that fits, or make one, which may serve other sizes too."""
        key = arguments.key
        with self._lock:
            candidates = self._traces.get(key, ())
            for position, traced in enumerate(candidates):
                if traced.fits(arguments):
                    self._traces.move_to_end(key)
                    if position:
                        self._traces[key].insert(0, self._traces[key].pop(position))
                    return traced
            family = _latest(self._families, arguments.family, lambda: Family(self._patience))
            may_generalise = not is_exact.get() and is_compiled_only()
            found = family.find(arguments) if may_generalise else None
            if found and not family.has_earned_own(arguments, found):
                return found
            return self._traced_anew(arguments, family, may_generalise and not found)

    def _traced_anew(
        self, arguments: Arguments, family: Family, may_generalise: bool
    ) -> Specialization:
        trace = functools.partial(self.traced_once, arguments)
        traced = family.generalised(arguments, trace) if may_generalise else None
        if traced:
            others = family.traces
        else:
            traced, others = trace(), _latest(self._traces, arguments.key, list)
            traced.runner.starts_interpreted = isinstance(self, Operator)
        _refuse_counting([traced, *others])
        family.note(arguments.numbers, traced)
        if self._recompiles:
            changed = others[0].conditions.snapshot.changed if others else None
            self._recompiles.note(arguments, changed, family.pinned_at)
        if traced.is_reusable:
            others[:] = traced, *others[: _MOST_TRACES_PER_SIGNATURE - 1]
        return traced

    def compile(
        self, *args: Any, target: Any = None, ranges: Ranges | None = None, **kwargs: Any
    ) -> Program:
        """Compile the program for arguments like these, and return it without running it.

        `target` is any TVM target. By default it is the machine that the tensors are on. `ranges` has
        the sizes that may differ from those given: `{"x": {1: (20, 250)}}` for axis 1 of argument `x`.

        >>> program = eg.jit(lambda x: (x * x).sum()).compile(eg.ones(8))
        >>> len(program.kernels), program(eg.ones(8))
        (1, tensor(8.))
        """
        if not ranges:
            return Program(*self.specialize(args, kwargs), target)
        arguments = Arguments(args, kwargs)
        trace = functools.partial(self.traced_once, arguments)
        with exact_shapes():
            traced = traced_for_ranges(self._f, arguments, ranges, trace)
        return Program(traced, arguments, target)


class Operator(Function[Result], Generic[Result, Params]):
    """A `Function` with a name, a precision and perhaps a gradient rule, as `op` returns it."""

    _patience = 3  # it compiles quickly, and one model calls it with a few shapes that never change

    if TYPE_CHECKING:  # it takes what its function takes, also as a method

        def __call__(self, *args: Params.args, **kwargs: Params.kwargs) -> Result: ...
        def __get__(
            self: Operator[Result, Concatenate[Any, Rest]], instance: object, owner: object = None
        ) -> Callable[Rest, Result]: ...

    def __init__(self, f: Callable[..., Result], autocast: Precision | None = None) -> None:
        if autocast not in (None, "half", "float32"):
            raise ArgumentError(f"autocast must be 'half' or 'float32', not {autocast!r}")
        super().__init__(f)
        self._precision = autocast

    def gradient(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Decorate `rule(dy, y, *args, **kwargs)`, which then replaces the derived gradient.

        The rule returns a gradient, or None, for each tensor among the arguments. If the operator
        returns a tuple, `dy` and `y` are tuples too.

        >>> @eg.op
        ... def rounded(x):
        ...     return x.round()
        >>> @rounded.gradient
        ... def straight_through(dy, y, x):
        ...     return dy
        >>> eg.grad(lambda x: rounded(x).sum())(eg.tensor([0.2, 1.7]))
        tensor([1., 1.])
        """
        self._gradient = rule
        self._traces.clear()
        self._families.clear()
        return rule

    def _inline(self, *args: Any, **kwargs: Any) -> Result:
        with (
            inside_operator(self.__name__),
            in_precision(self._precision, (args, kwargs)) as (args, kwargs),
        ):
            if self._gradient is None:
                return super()._inline(*args, **kwargs)
            result: Result = with_custom_gradient(super()._inline, self._gradient, args, kwargs)
            return result


def name_to_pickle(wrapper: object, f: Callable[..., Any]) -> str | None:
    """The name of a function, if its module has the wrapper under that."""
    name = getattr(f, "__qualname__", "")
    module = sys.modules.get(getattr(f, "__module__", ""))
    found = functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), module)
    return name if found is wrapper else None


def _latest(table: OrderedDict[Hashable, Item], key: Hashable, new: Callable[[], Item]) -> Item:
    """Find or make an entry, and forget the one that has gone unused the longest."""
    if key not in table:
        table[key] = new()
        if len(table) > _MOST_SIGNATURES:
            table.popitem(last=False)
    table.move_to_end(key)
    return table[key]


def _refuse_counting(traces: list[Specialization]) -> None:
    """A short cycle of values is fine, as each has its trace. One that never ends would only compile."""
    for key, origin in traces[0].counts:
        values = {traced.counts.get((key, origin)) for traced in traces} - {None}
        if len(values) > _LONGEST_CYCLE:
            what = repr(key) if isinstance(key, str) else "a list or an array"
            raise TraceError(
                f"this function reads {what} and changes it, so each call would be compiled anew; "
                "keep it in a tensor, as with `count = eg.tensor(0)` outside and `count += 1` "
                "inside, or change it outside the function",
                origin,
            )


def _as_tensor_if_array(leaf: Any) -> Any:
    return tensor(leaf) if not isinstance(leaf, Tensor | type) and is_array(leaf) else leaf


def jit(f: Callable[..., Result]) -> Function[Result]:
    """Compile `f`, with every operator, gradient and assignment in it, as one program.

    `f` is traced again for each new combination of ranks, dtypes and arguments that are neither
    arrays nor numbers, and when Python state that it reads has changed. Once a size or an int has
    changed, one program serves a range of its values. Tensors that `f` reaches through a closure or a
    module are read, and written, at each call.

    >>> total = eg.zeros(2)
    >>> @eg.jit
    ... def accumulate(x, rate):
    ...     total.add_(rate * x)
    ...     return total.sum()
    >>> accumulate(eg.ones(2), 0.5), accumulate(eg.ones(2), 2.0)
    (tensor(1.), tensor(5.))
    """
    return Function(f)


class _Decorator(Protocol):
    def __call__(self, f: Callable[Params, Result]) -> Operator[Result, Params]: ...


@overload
def op(
    f: Callable[Params, Result], *, autocast: Precision | None = None
) -> Operator[Result, Params]: ...
@overload
def op(*, autocast: Precision) -> _Decorator: ...
def op(
    f: Callable[..., Any] | None = None, *, autocast: Precision | None = None
) -> Callable[..., Any]:
    """Make `f` an operator: it is named in errors and profiles, and compiled when it is called alone.

    Its gradient is derived, unless `@operator.gradient` gives a rule. `@op(autocast="half")` or
    `"float32"` says what its floats become under `eg.autocast`.

    >>> @eg.op
    ... def row_norms(x):
    ...     return eg.compute(lambda i: eg.sqrt(eg.sum(lambda j: x[i, j] ** 2)))
    >>> row_norms(eg.tensor([[3.0, 4.0], [0.0, 2.0]]))
    tensor([5., 2.])
    """
    return functools.partial(op, autocast=autocast) if f is None else Operator(f, autocast)


def as_function(f: Callable[..., Any]) -> Function[Any]:
    return f if isinstance(f, Function) else Function(f)


def needs_trace(f: Callable[Params, Result]) -> Callable[Params, Result]:
    """Decorate a function that takes lambdas: outside `jit`, each call is traced afresh and runs at once."""

    @functools.wraps(f)
    def wrapper(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        result: Result = (
            f(*args, **kwargs) if current_trace() else run_at_once(lambda: f(*args, **kwargs))
        )
        return result

    return wrapper
