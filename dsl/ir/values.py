"""The nodes of a program. Each stands for one immutable tensor.

A stage's variables are numbered by position, output axes first, so two stages that compute the
same thing from the same operands have the same expressions.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from ...base.contexts import set_to
from ...base.errors import Error, ShapeError
from ...base.origin import Origin
from . import affine, algebra
from .contraction import Contraction, find_contraction
from .dtypes import BOOL, DType
from .expr import FALSE, TRUE, UNKNOWN_EXTENT, Expr, point_count, reads
from .filters import Filter, find_filter
from .lengths import Symbol, capacity, least
from .operations import Op, Reducer

Shape = tuple[int, ...]
MAX_ELEMENTS = 1 << 48
_clock = itertools.count()

# The blocks of code that were open when a value was made, outermost first.
Scope = tuple[int, ...]
_scope: ContextVar[Scope] = ContextVar("scope", default=())
_may_recompute = ContextVar("may_recompute", default=False)


class Checkpoint(int):
    """In a scope, a block whose values are not to be kept for the backward pass."""


@contextmanager
def new_scope(kind: type[int] = int) -> Iterator[Scope]:
    """Marks the values that are made inside it, such as those of a scan's step."""
    with set_to(_scope, (*_scope.get(), kind(next(_clock)))):
        yield _scope.get()


@contextmanager
def recomputing() -> Iterator[None]:
    """The values that are made inside it `may_recompute`."""
    with set_to(_may_recompute, True):
        yield


def _require_reachable(extents: Shape) -> None:
    """Subscripts are simplified and clamped on the assumption that no axis is longer."""
    if (longest := max(map(least, extents), default=0)) > UNKNOWN_EXTENT:
        raise ShapeError(f"an axis may be at most 2**36 long, not {longest:,}; split it in two")


@dataclass(eq=False, kw_only=True, repr=False)
class Value:
    """One tensor of a program. Its subclass says where its elements come from."""

    shape: Shape
    dtype: DType
    origin: Origin = field(default_factory=Origin)
    name: str = ""  # for people only, as are the names of indices
    index_names: tuple[str, ...] = ()
    remark: str = ""  # for `explain`: how it was rewritten, or why it was not
    # A pass that rewrites a value keeps these three.
    order: int = field(default_factory=_clock.__next__)  # kernels run in the order of the source
    scope: Scope = field(default_factory=_scope.get)
    # A bulky operand may be computed again for it, rather than be kept until it runs.
    may_recompute: bool = field(default_factory=_may_recompute.get)

    def __post_init__(self) -> None:
        if math.prod(map(least, self.shape)) > MAX_ELEMENTS:
            raise ShapeError(
                f"a tensor may have at most 2**48 elements, and one of shape {self.shape} has more"
            )
        _require_reachable(self.shape)

    @property
    def size(self) -> int:
        """How many elements it has, at most."""
        return math.prod(map(capacity, self.shape))

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @cached_property
    def axes(self) -> tuple[Expr, ...]:
        return affine.variables(self.shape)

    @property
    def element(self) -> Expr:
        """This value, read at its own axes."""
        return algebra.read(self, self.axes)

    @property
    def operands(self) -> tuple[Value, ...]:
        return ()

    @property
    def content(self) -> Hashable:
        """Equal for two values that are bound to hold the same elements."""
        return self

    def with_operands(self, new: Callable[[Value], Value]) -> Value:
        return self

    def renewed(self) -> Self:
        """The same computation, as if it had been written just now."""
        return replace(self, order=next(_clock), scope=_scope.get())

    def is_inside(self, scope: Scope) -> bool:
        return self.scope[: len(scope)] == scope

    @property
    def is_in_scope(self) -> bool:
        """Whether each block that it was made in is still open."""
        return _scope.get()[: len(self.scope)] == self.scope

    def __repr__(self) -> str:
        label = self.name or self.origin.label
        return f"<{type(self).__name__} {label} {self.dtype}{list(self.shape)}>"


@dataclass(eq=False, kw_only=True, repr=False)
class Input(Value):
    """A tensor that is given when the program runs."""


@dataclass(eq=False, kw_only=True, repr=False)
class Sizes(Input):
    """The values of the symbols that a program's lengths are made of."""

    symbols: tuple[Symbol, ...]
    is_outermost: bool = (
        True  # if not, the inputs are those of a scan's step, and have their padding
    )


@dataclass(eq=False, kw_only=True, repr=False)
class Computed(Value):
    """A value that one loop nest computes from expressions."""

    body: Expr
    reducer: Reducer = Reducer.NONE
    extents: Shape = ()
    where: Expr = TRUE
    share: float = (
        1.0  # for reports: how many of its terms the conditions on data are known to keep
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_reachable(self.extents)

    @property
    def variables(self) -> tuple[Expr, ...]:
        raise NotImplementedError

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.body, self.where

    @property
    def needed(self) -> Expr:
        """The condition under which the body's value matters."""
        return self.where

    @property
    def work(self) -> int:
        """How many times the body is evaluated, at most."""
        return point_count(self.variables)

    @cached_property
    def reads(self) -> list[Expr]:
        return reads(*self.expressions)

    @cached_property
    def operands(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(node.value for node in self.reads))

    def rewritten(self, rule: algebra.Rule) -> Self:
        raise NotImplementedError

    def with_operands(self, new: Callable[[Value], Value]) -> Self:
        def redirect(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
            return algebra.read(new(node.value), args) if node.op is Op.READ else None

        return self.rewritten(redirect) if any(new(v) is not v for v in self.operands) else self


@dataclass(frozen=True)
class Sweep:
    """Puts a stage in the streamed kernel of that `name`. It does not change what the stage holds.

    `slots` says which variables of the stage's loop nest are the kernel's shared axes.
    """

    name: Hashable
    slots: tuple[int, ...]


@dataclass(eq=False, kw_only=True, repr=False)
class Stage(Computed):
    """`out[axes] = reducer over reduce_axes, where ..., of body`, or just `out[axes] = body`."""

    domain: Expr = TRUE  # nobody looks at the elements outside it, so they may hold anything
    is_recomputation: bool = False  # a deliberate repeat, which must not merge with the original
    sweep: Sweep | None = None
    # The conjuncts of `where` outside which a factor of the body is zero anyway.
    zeroed: Expr = TRUE

    @cached_property
    def reduce_axes(self) -> tuple[Expr, ...]:
        return affine.variables(self.extents, len(self.shape))

    @property
    def variables(self) -> tuple[Expr, ...]:
        return self.axes + self.reduce_axes

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.body, self.where, self.domain

    @property
    def needed(self) -> Expr:
        return algebra.both(self.where, self.domain)

    @property
    def content(self) -> Hashable:
        placing = self.is_recomputation, self.sweep
        return self.shape, self.extents, self.reducer, *placing, *self.expressions

    @cached_property
    def contraction(self) -> Contraction | None:
        return find_contraction(self.axes, self.reduce_axes, self.reads)

    @cached_property
    def filter(self) -> Filter | None:
        is_sum = self.reducer is Reducer.SUM
        return find_filter(self.axes, self.reduce_axes, self.body) if is_sum else None

    @property
    def slides(self) -> bool:
        """Whether any of its reads has a window."""
        return any(map(self.windows, self.reads))

    def windows(self, access: Expr) -> list[Expr]:
        """The subscripts of a read that slide, as `2 * i + k` does with an axis and a reduce axis.

        One that only splits its axis in two, as `64 * head + feature` does, is none by itself.
        """
        mixed = [
            index
            for index in access.args
            if index.op is Op.LINEAR
            and not index.free.isdisjoint(self.axes)
            and not index.free.isdisjoint(self.reduce_axes)
            and not reads(index)
        ]
        return [] if len(mixed) == 1 and affine.split_digits(mixed[0]) else mixed

    def rewritten(self, rule: algebra.Rule) -> Self:
        body, where, domain, zeroed = algebra.rewrite_all((*self.expressions, self.zeroed), rule)
        return replace(self, body=body, where=where, domain=domain, zeroed=zeroed)

    def at(self, indices: Sequence[Expr]) -> Expr:
        """The body of a stage with no reduction, at the given subscripts."""
        return algebra.substitute(self.body, dict(zip(self.axes, indices, strict=True)))


@dataclass(eq=False, kw_only=True, repr=False)
class Scatter(Computed):
    """`base`, with `body` reduced into the element at `indices` at each point of `extents`."""

    base: Value
    indices: tuple[Expr, ...]

    @cached_property
    def variables(self) -> tuple[Expr, ...]:
        return affine.variables(self.extents)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.body, self.where, *self.indices

    @cached_property
    def operands(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys((self.base, *(node.value for node in self.reads))))

    @property
    def content(self) -> Hashable:
        return self.base, self.extents, self.reducer, *self.expressions

    def rewritten(self, rule: algebra.Rule) -> Self:
        body, where, *indices = algebra.rewrite_all(self.expressions, rule)
        return replace(self, body=body, where=where, indices=tuple(indices))

    def with_operands(self, new: Callable[[Value], Value]) -> Self:
        result = super().with_operands(new)
        return result if result is self else replace(result, base=new(self.base))


@dataclass(eq=False, kw_only=True, repr=False)
class Bundle(Value):
    """A node with several results. It holds nothing itself: each is taken out by a `Part`."""

    shape: Shape = ()
    dtype: DType = BOOL
    inputs: tuple[Value, ...]

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.inputs

    @property
    def layouts(self) -> list[tuple[Shape, DType]]:
        raise NotImplementedError

    def with_operands(self, new: Callable[[Value], Value]) -> Self:
        inputs = tuple(map(new, self.inputs))
        return self if inputs == self.inputs else replace(self, inputs=inputs)

    def parts(self) -> list[Value]:
        return [
            Part(shape=shape, dtype=dtype, origin=self.origin, bundle=self, position=position)
            for position, (shape, dtype) in enumerate(self.layouts)
        ]


@dataclass(eq=False, kw_only=True, repr=False)
class Part(Value):
    """One of the results of a bundle."""

    bundle: Value
    position: int

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.bundle,)

    @property
    def content(self) -> Hashable:
        return self.bundle, self.position

    def with_operands(self, new: Callable[[Value], Value]) -> Value:
        return self if new(self.bundle) is self.bundle else replace(self, bundle=new(self.bundle))


@dataclass(eq=False, kw_only=True, repr=False)
class Scan(Bundle):
    """Runs the graph from `params` to `results` once per step.

    `inputs` and `params` line up: the carries, then the sequences (a step sees one slice of each),
    then values that every step sees whole. The results, and the parts, are the carries and then
    the outputs, which are stacked.
    """

    params: tuple[Input, ...]
    results: tuple[Value, ...]
    carries: int
    sequences: int
    length: int
    reverse: bool = False
    only_if: Value | None = None  # a shared bool. If it is false, nobody looks at the parts.
    # If its last steps are idle: how many are not, and the results with no choice for those that are.
    live: tuple[int, tuple[Value, ...]] | None = None
    is_chunk: bool = False  # of a longer scan, so what its gradient stores stays in cache
    # Shared by the copies of one loop, which differ at most in how many results they stack.
    identity: int = field(default_factory=_clock.__next__)

    def renewed(self) -> Self:
        return replace(super().renewed(), identity=next(_clock))

    @property
    def work(self) -> int:
        """The least that it can be: what its steps give."""
        return capacity(self.length) * sum(result.size for result in self.results)

    @property
    def layouts(self) -> list[tuple[Shape, DType]]:
        return [
            (
                result.shape if position < self.carries else (self.length, *result.shape),
                result.dtype,
            )
            for position, result in enumerate(self.results)
        ]


# (arguments, results, their cotangents, which arguments need one) -> a gradient, or None, for each
GradientRule = Callable[
    [Sequence[Value], Sequence[Value], Sequence[Value], Sequence[bool]], Sequence[Value | None]
]


@dataclass(eq=False, kw_only=True, repr=False)
class Custom(Bundle):
    """Results with a gradient of the user's.

    `inputs` holds the arguments, then whatever else the operator read, and then the results.
    """

    arguments: int
    hidden: int
    rule: GradientRule

    @property
    def results(self) -> tuple[Value, ...]:
        return self.inputs[self.arguments + self.hidden :]

    @property
    def layouts(self) -> list[tuple[Shape, DType]]:
        return [(result.shape, result.dtype) for result in self.results]


@dataclass(frozen=True)
class Check:
    """A fault that only the data can reveal: `flag` is a 0-d bool, true if it occurred."""

    flag: Value
    error: type[Error]
    message: str
    origin: Origin


def identity_of(reducer: Reducer, dtype: DType) -> Expr:
    """The result of a reduction over no terms."""
    if reducer in (Reducer.SUM, Reducer.PROD):
        return algebra.const(int(reducer is Reducer.PROD), dtype)
    lowest, highest = (-math.inf, math.inf) if dtype.is_floating_point else dtype.limits
    return algebra.const(highest if reducer is Reducer.MIN else lowest, dtype)


def stage_over(
    axes: Sequence[Expr],
    body: Expr,
    reducer: Reducer = Reducer.NONE,
    reduce_axes: Sequence[Expr] = (),
    where: Expr = TRUE,
    names: Mapping[Expr, str] | None = None,
    **details: Any,
) -> Stage:
    """A stage from expressions in any variables."""
    reduce_axes = [var for var in reduce_axes if var.extent != 1]
    if any(var.extent == 0 for var in axes):
        body, reducer = algebra.const(0, body.dtype), Reducer.NONE
    elif reducer and (where is FALSE or any(var.extent == 0 for var in reduce_axes)):
        body, reducer = identity_of(reducer, body.dtype), Reducer.NONE
    elif reducer and not reduce_axes:
        body, reducer = algebra.select(where, body, identity_of(reducer, body.dtype)), Reducer.NONE
    if not reducer:
        reduce_axes, where = [], TRUE
    old = (*axes, *reduce_axes)
    numbered = dict(zip(old, affine.variables(var.extent for var in old), strict=True))
    return Stage(
        shape=tuple(var.extent for var in axes),
        dtype=body.dtype,
        body=algebra.substitute(body, numbered),
        reducer=reducer,
        extents=tuple(var.extent for var in reduce_axes),
        where=algebra.substitute(where, numbered),
        index_names=tuple((names or {}).get(var, "") for var in old),
        **details,
    )


def filled(shape: Shape, number: float, dtype: DType, **details: Any) -> Stage:
    """The stage whose elements are all `number`."""
    return Stage(shape=shape, dtype=dtype, body=algebra.const(number, dtype), **details)


def is_filled(value: Value, constant: Expr) -> bool:
    """Whether the value is a stage whose elements are all `constant`."""
    return isinstance(value, Stage) and not value.reducer and value.body is constant


def mapped(like: Value, body: Expr) -> Stage:
    """The stage that holds `body`, an expression in the axes of `like`."""
    return Stage(
        shape=like.shape,
        dtype=body.dtype,
        body=body,
        origin=like.origin,
        may_recompute=like.may_recompute,
        index_names=like.index_names[: len(like.shape)],
    )


def topological(roots: Iterable[Value], stop: Callable[[Value], bool] | None = None) -> list[Value]:
    """Everything that `roots` need, operands first. What `stop` holds for is not entered."""
    order: list[Value] = []
    seen: set[Value] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, finished = stack.pop()
        if finished:
            order.append(value)
        elif value not in seen:
            seen.add(value)
            stack.append((value, True))
            if not (stop and stop(value)):
                stack.extend((operand, False) for operand in reversed(value.operands))
    return order
