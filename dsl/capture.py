"""Runs a user's lambdas on symbolic indices, and records the expression that they build."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, TypeVar

from ..base.contexts import set_to
from ..base.errors import ArgumentError, DTypeError, ShapeError, TraceError
from ..base.origin import Origin, here
from .ir import affine, algebra
from .ir.dtypes import INT64, Strength
from .ir.expr import TRUE, UNKNOWN_EXTENT, Expr, Role, make
from .ir.operations import Op, Reducer
from .ir.values import Value
from .scalar import Scalar, as_condition, as_scalar, call

MAX_RANK = 32
MAX_NESTING = 32
ShapeHint = int | Sequence[int | None] | None
Result = TypeVar("Result")

_slots = itertools.count()


@dataclass(eq=False)
class Index:
    """One parameter of a lambda."""

    var: Expr
    name: str
    origin: Origin
    extent: int | None  # as given in `shape=`


@dataclass(eq=False)
class _Pack:
    """The indices behind a `*b`. The first read that uses them all tells how many there are."""

    name: str
    variables: tuple[Expr, ...]
    settled: bool
    matched: bool = False  # some read had the right rank with these indices


class _Resize(BaseException):
    """Unwinds to the lambda that owns a pack, to run it again with another number of indices."""

    def __init__(self, pack: _Pack, length: int) -> None:
        self.pack, self.length = pack, length


@dataclass
class Capture:
    """What is known about one outermost `compute` or reduction while its lambdas run."""

    origin: Origin
    indices: dict[Expr, Index] = field(default_factory=dict)
    open: list[Expr] = field(default_factory=list)  # the indices now in scope, outermost first
    packs: list[_Pack] = field(default_factory=list)
    sites: dict[Expr, Origin] = field(default_factory=dict)  # where each read was written
    labels: dict[int, str] = field(default_factory=dict)  # id of an object -> its variable's name
    depth: int = 0

    @property
    def names(self) -> dict[Expr, str]:
        return {var: index.name for var, index in self.indices.items()}

    def check_scope(self, e: Expr) -> None:
        if not e.free.issubset(self.open):
            raise TraceError(
                "an index was used outside the lambda that it belongs to; an inner eg.compute "
                "cannot use outer indices either, so write the inner part as a function of indices"
            )


_current: ContextVar[Capture | None] = ContextVar("capture", default=None)


def current() -> Capture | None:
    """The capture whose lambda is running, if there is one."""
    return _current.get()


def capturing(capture: Capture | None) -> AbstractContextManager[None]:
    return set_to(_current, capture)


def _active() -> Capture:
    if (capture := _current.get()) is None:
        raise TraceError("an index was used outside the eg.compute or reduction that made it")
    return capture


@dataclass(frozen=True)
class _Parameters:
    before: tuple[str, ...]
    pack: str | None
    after: tuple[str, ...]

    @classmethod
    def of(cls, f: Callable[..., Any]) -> _Parameters:
        if not callable(f):
            raise ArgumentError(
                f"expected a function of indices, as in lambda i: x[i], not a {type(f).__name__}"
            )
        # A parameter with a default is the `k=k` idiom for binding a loop variable, not an index.
        parameters = [p for p in inspect.signature(f).parameters.values() if p.default is p.empty]
        return cls(
            tuple(p.name for p in parameters if p.kind < p.VAR_POSITIONAL),
            next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None),
            tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY),
        )

    @property
    def fixed(self) -> int:
        return len(self.before) + len(self.after)

    def check_count(self, count: int, what: str) -> None:
        if count < self.fixed or (count > self.fixed and not self.pack):
            least = "at least " if self.pack else ""
            raise ShapeError(f"{what}, but the function takes {least}{self.fixed} indices")

    def call(self, f: Callable[..., Result], indices: Sequence[Scalar]) -> Result:
        positional = len(indices) - len(self.after)
        return f(*indices[:positional], **dict(zip(self.after, indices[positional:], strict=True)))


def _hinted_extents(shape: ShapeHint) -> list[int | None] | None:
    if shape is None:
        return None
    sizes: list[Any] = list(shape) if isinstance(shape, Sequence) else [shape]
    for size in sizes:
        if size is not None and (not isinstance(size, Integral) or size < 0):
            raise ShapeError(
                f"shape= takes whole numbers from 0 up, or None to infer one, not {size!r}; "
                "a bound that is only known at run time goes in where="
            )
    return [None if size is None else as_extent(size) for size in sizes]


def as_extent(size: Any) -> int:
    """A size as the compiler holds it: a plain int, or the length that one stands for."""
    return size.as_extent() if hasattr(size, "as_extent") else int(size)


def run_lambda(
    f: Callable[..., Any], shape: ShapeHint, where: Callable[..., Any] | None = None
) -> tuple[tuple[Expr, ...], Any, Expr]:
    """Call `f` and `where` on new indices. Returns the indices, the result and the condition."""
    capture, parameters, extents = _active(), _Parameters.of(f), _hinted_extents(shape)
    if capture.depth >= MAX_NESTING:
        raise ShapeError(f"reductions may be nested at most {MAX_NESTING} deep")
    if extents is not None:
        parameters.check_count(len(extents), f"shape= has {len(extents)} sizes")
    _note_labels(capture, f)
    settled = extents is not None or not parameters.pack
    length = len(extents) - parameters.fixed if extents is not None else int(not settled)
    while True:
        pack_names = [f"{parameters.pack}{k if length > 1 else ''}" for k in range(length)]
        indices = _new_indices(
            capture, (*parameters.before, *pack_names, *parameters.after), extents
        )
        variables = tuple(index.expr for index in indices)
        pack = _Pack(parameters.pack or "", variables[len(parameters.before) :][:length], settled)
        try:
            with _in_scope(capture, variables, pack):
                result = parameters.call(f, indices)
                condition = TRUE if where is None else _run_condition(where, indices)
                for part in (*(result if isinstance(result, tuple) else (result,)), condition):
                    if isinstance(part, Scalar | Expr):
                        capture.check_scope(part.expr if isinstance(part, Scalar) else part)
        except _Resize as resize:
            if resize.pack is not pack:
                raise
            length, settled = resize.length, True
            continue
        if not (pack.settled or pack.matched):
            raise ShapeError(
                f"cannot tell how many axes *{pack.name} stands for: no read uses it apart from "
                "another such group; pass shape="
            )
        return variables, result, condition


def _new_indices(
    capture: Capture, names: Sequence[str], extents: Sequence[int | None] | None
) -> list[Scalar]:
    if len(names) > MAX_RANK:
        raise ShapeError(
            f"a tensor or reduction may have at most {MAX_RANK} axes, not {len(names)}"
        )
    origin, indices = here(), []
    for name, extent in zip(names, extents or [None] * len(names), strict=True):
        var = affine.variable(next(_slots), UNKNOWN_EXTENT, Role.PARAMETER)
        capture.indices[var] = Index(var, name, origin, extent)
        indices.append(Scalar(var, INT64, Strength.NUMBER))
    return indices


@contextmanager
def _in_scope(capture: Capture, variables: Sequence[Expr], pack: _Pack) -> Iterator[None]:
    outer = len(capture.open)
    capture.open += variables
    capture.packs.append(pack)
    capture.depth += 1
    try:
        yield
    finally:
        del capture.open[outer:]
        capture.packs.pop()
        capture.depth -= 1


def _run_condition(where: Callable[..., Any], indices: Sequence[Scalar]) -> Expr:
    parameters = _Parameters.of(where)
    parameters.check_count(
        len(indices), f"where= is called with the reduction's {len(indices)} indices"
    )
    return as_condition(parameters.call(where, indices))


def _note_labels(capture: Capture, f: Callable[..., Any]) -> None:
    """Learn what the lambda calls its tensors, so that messages and printouts can do the same."""
    if not inspect.isfunction(f):
        return
    for name in f.__code__.co_names:
        capture.labels.setdefault(id(f.__globals__.get(name)), name)
    for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
        try:
            capture.labels.setdefault(id(cell.cell_contents), name)
        except ValueError:  # not assigned yet
            continue


def element(tensor: Value, key: Sequence[Any], handle: object = None) -> Scalar:
    """The element `tensor[key]`. `handle` is the object that the user subscripted."""
    subscripts = [as_scalar(k) for k in key]
    if key or _current.get():
        capture = _active()
        tensor.name = tensor.name or capture.labels.get(id(handle), "")
    for subscript in subscripts:
        if not subscript.dtype.is_integer:
            raise DTypeError(
                f"a subscript must be an integer, not {subscript.dtype}; "
                "use // in place of /, or convert with .to(eg.int64)"
            )
        capture.check_scope(subscript.expr)
    indices = tuple(algebra.cast(subscript.expr, INT64) for subscript in subscripts)
    if indices:
        _settle_packs(capture, indices, len(tensor.shape))
    if len(indices) != len(tensor.shape):
        raise ShapeError(
            f"{describe(tensor)} needs {len(tensor.shape)} subscripts, but got {len(indices)}; "
            "give one for each axis, or use *b for the leading ones"
        )
    node = make(Op.READ, indices, tensor.dtype, tensor)
    if indices and node not in capture.sites:
        capture.sites[node] = here()
    strength = Strength.TENSOR if indices else Strength.ZERO_DIM
    return Scalar(algebra.cast(node, tensor.dtype.working), tensor.dtype, strength)


def describe(tensor: Value) -> str:
    """Name a tensor for an error message."""
    return f"{tensor.name or 'a tensor'} of shape {tensor.shape}"


def _settle_packs(capture: Capture, indices: tuple[Expr, ...], rank: int) -> None:
    used = [p for p in capture.packs if not p.settled and p.variables[0] in indices]
    if not used:
        return
    # Until it is settled a pack has one index, so what the read lacks is what the pack lacks.
    pack = used[-1]
    missing, remainder = divmod(rank - len(indices), indices.count(pack.variables[0]))
    if missing and missing >= -1 and not remainder:
        raise _Resize(pack, 1 + missing)
    # A rank of one is no proof: `slopes[b[-1]]` looks the same. A later read may still resize it.
    pack.matched = len(used) == 1 or pack.matched


def extent_of(var: Expr) -> Scalar:
    """The number of values that an index takes, as soon as that is known."""
    return Scalar(make(Op.EXTENT, (), INT64, var), INT64, Strength.NUMBER)


def position(variables: Sequence[Expr] | None = None) -> Scalar:
    """The row-major position among the given indices, or among all that are in scope."""
    result = as_scalar(0)
    for var in _active().open if variables is None else variables:
        result = result * extent_of(var) + Scalar(var, INT64, Strength.NUMBER)
    return result


def reduction(
    kind: str, f: Callable[..., Any], shape: ShapeHint, where: Callable[..., Any] | None
) -> Scalar:
    """Reduce over the indices of `f`."""
    variables, result, condition = run_lambda(f, shape, where)
    term = as_scalar(result)
    if term.strength is Strength.NUMBER:
        term = term.to(term.stored().dtype)

    def reduce(reducer: Reducer, term: Scalar, condition: Expr = condition) -> Scalar:
        node = make(Op.REDUCE, (term.expr, condition), term.expr.dtype, (reducer, variables))
        _active().sites.setdefault(node, here())
        return Scalar(node, term.dtype, Strength.TENSOR)

    if kind in ("mean", "logsumexp") and not term.dtype.is_floating_point:
        term = term * 1.0
    elif kind in ("sum", "prod") and not term.dtype.is_floating_point:
        term = term.to(INT64)
    if kind == "mean":
        count = as_scalar(1)
        for var in variables if where is None else ():
            count = count * extent_of(var)
        return reduce(Reducer.SUM, term) / (count if where is None else reduce(Reducer.SUM, count))
    if kind in ("argmax", "argmin"):
        best = reduce(Reducer(kind.removeprefix("arg")), call(Op.DETACH, term))
        wins = (term == best) | (term != term)
        first = reduce(Reducer.MIN, call(Op.SELECT, wins, position(variables), INT64.limits[1]))
        return call(Op.SELECT, first == INT64.limits[1], 0, first)
    return reduce(Reducer(kind), term)
