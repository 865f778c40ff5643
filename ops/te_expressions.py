"""TVM's scalar expressions, as functions that write the same in index notation.

They are translated once, when the operator is made, so that what cannot be is refused then.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

from .. import ops
from ..base.errors import ArgumentError
from ..dsl.ir.dtypes import DType
from ..dsl.scalar import as_scalar
from ..tracing.tensor import Tensor

Node = Any  # TVM ships no type information
TensorKey = tuple[int, int]
Picker = Callable[[Node, list[Node]], list[Node]]


def key_of(node: Node) -> int:
    """TVM's `==` builds an expression, so its objects are told apart by their addresses."""
    return int(node.__chandle__())


def tensor_key(tensor: Node) -> TensorKey:
    return key_of(tensor.op), int(tensor.value_index)


def kind_of(node: Node) -> str:
    """The name of its class, or of the intrinsic that it calls."""
    kind = type(node).__name__
    return str(getattr(node.op, "name", kind)).rpartition(".")[2] if kind == "Call" else kind


def refuse(what: str) -> NoReturn:
    raise ArgumentError(f"from_te cannot translate {what}")


def dtype_of(node: Node) -> DType:
    name = str(node.dtype.dtype if kind_of(node) == "Tensor" else node.ty.dtype)
    if name not in DType.__members__:
        refuse(f"the {'vector ' * ('x' in name)}type {name}")
    return DType[name]


@dataclass(frozen=True)
class Scope:
    """What TVM's variables and tensors stand for. Sizes are plain ints, and stay so in arithmetic."""

    variables: Mapping[int, Any]
    tensors: dict[TensorKey, Tensor]
    types: Mapping[DType, DType]  # the arguments' float types, by those of their placeholders
    known: dict[int, Any] = field(default_factory=dict)  # shared parts are written once

    def binding(self, variables: Mapping[int, Any]) -> Scope:
        return replace(self, variables={**self.variables, **variables}, known={})

    def converted(self, value: Any, dtype: DType) -> Any:
        return as_scalar(value).to(self.types.get(dtype, dtype))


@dataclass(frozen=True)
class Formula:
    """A translated expression. An index is integer arithmetic on variables, and reads no data."""

    write: Callable[[Scope], Any]
    variables: frozenset[int] = frozenset()
    is_index: bool = True

    def __call__(self, scope: Scope) -> Any:
        if id(self) not in scope.known:
            scope.known[id(self)] = self.write(scope)
        return scope.known[id(self)]


def _either(on_ints: Callable[..., Any], on_elements: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*args: Any) -> Any:
        is_plain = all(isinstance(x, int) for x in args)
        return on_ints(*args) if is_plain else on_elements(*map(as_scalar, args))

    return apply


def _truncated_quotient(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


_truncdiv = _either(_truncated_quotient, partial(ops.div, rounding_mode="trunc"))
_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Mod": _either(lambda a, b: a - b * _truncated_quotient(a, b), ops.fmod),
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Min": _either(min, ops.minimum),
    "Max": _either(max, ops.maximum),
    "EQ": operator.eq,
    "NE": operator.ne,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "LShift": operator.lshift,
    "RShift": operator.rshift,
}
_choose = _either(lambda condition, a, b: a if condition else b, ops.where)
_SAME_NAMES = (
    "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf exp exp2 floor fmod hypot "
    "isfinite isinf isnan log log10 log1p log2 pow round rsqrt sigmoid sin sinh sqrt tan tanh trunc"
)
_INTRINSICS: dict[str, Callable[..., Any]] = {
    **{name: getattr(ops, name) for name in _SAME_NAMES.split()},
    "fabs": ops.abs,
    "nearbyint": ops.round,
    "exp10": lambda x: 10.0**x,
    "fma": lambda a, b, c: a * b + c,
    "ldexp": lambda x, n: x * ops.exp2(n.to(x.dtype)),
}


def branches_of(node: Node) -> list[Node]:
    """The condition and the two sides of a `Select` or an `if_then_else`."""
    if kind_of(node) == "Select":
        return [node.condition, node.true_value, node.false_value]
    return list(node.args)


def _applied(f: Callable[..., Any], parts: list[Formula], is_index: bool = True) -> Formula:
    return Formula(
        lambda scope: f(*(part(scope) for part in parts)),
        frozenset().union(*(part.variables for part in parts)),
        is_index and all(part.is_index for part in parts),
    )


class Translator:
    """Translates expressions of the `variables`. `subscripts` picks those that a read keeps."""

    def __init__(
        self,
        variables: Collection[int],
        subscripts: Picker = lambda _, indices: indices,
    ) -> None:
        self._variables, self._subscripts = set(variables), subscripts
        self._done: dict[int, Formula] = {}

    def knowing(self, variables: Collection[int]) -> Translator:
        inner = Translator({*self._variables, *variables}, self._subscripts)
        inner._done |= self._done
        return inner

    def defining(
        self, variable: int, value: Formula, subscripts: Picker | None = None
    ) -> Translator:
        inner = Translator(self._variables, subscripts or self._subscripts)
        inner._done = self._done | {variable: value}
        return inner

    def __call__(self, node: Node) -> Formula:
        if (key := key_of(node)) not in self._done:
            self._done[key] = self._translate(node)
        return self._done[key]

    def _translate(self, node: Node) -> Formula:
        kind, dtype = kind_of(node), dtype_of(node)
        # These stay untyped, as our own indices are, so that subscripts remain affine.
        is_index = dtype in (DType.int32, DType.int64, DType.bool)
        match kind:
            case "IntImm" | "FloatImm":
                value = bool(node.value) if dtype is DType.bool else node.value
                if is_index:
                    return Formula(lambda _: value)
                return Formula(lambda scope: scope.converted(value, dtype), is_index=False)
            case "Var":
                if (key := key_of(node)) not in self._variables:
                    refuse(f"the variable {node.name}, which is no axis and no size of an input")
                return Formula(lambda scope: scope.variables[key], frozenset({key}))
            case "tensor_load":
                return self._read(*node.args)
            case "Cast":
                inner = self(node.value)
                if inner.is_index and is_index and DType.bool not in (dtype, dtype_of(node.value)):
                    return inner
                return Formula(lambda s: s.converted(inner(s), dtype), inner.variables, False)
            case "reinterpret":
                inner, source = self(node.args[0]), dtype_of(node.args[0])
                return _applied(lambda x: as_scalar(x).to(source).view(dtype), [inner], False)
            case "Select" | "if_then_else":
                return _applied(_choose, list(map(self, branches_of(node))))
            case "likely":
                return self(node.args[0])
            case "Let":
                return self.defining(key_of(node.var), self(node.value))(node.body)
            case "Not" | "BitwiseNot":
                on_ints = operator.not_ if dtype is DType.bool else operator.invert
                return _applied(_either(on_ints, operator.invert), [self(node.a)])
            case "Div" if not dtype.is_floating_point:
                return _applied(_truncdiv, [self(node.a), self(node.b)])
            case "Max" if kind_of(node.b) == "FloatImm" and node.b.value == 0:
                # At zero this passes no gradient, where `maximum` would pass half.
                return _applied(ops.relu, [self(node.a)], False)
            case _ if kind in _OPERATORS:
                return _applied(_OPERATORS[kind], [self(node.a), self(node.b)])
            case _ if kind in _INTRINSICS:
                f, args = _INTRINSICS[kind], list(map(self, node.args))
                return _applied(lambda *xs: f(*map(as_scalar, xs)), args, False)
        if kind.endswith("extern"):
            refuse(f"the call of the external function {node.args[0].value}")
        refuse(f"the {'intrinsic' if type(node).__name__ == 'Call' else 'expression'} {kind}")

    def _read(self, tensor: Node, *indices: Node) -> Formula:
        key, parts = tensor_key(tensor), list(map(self, self._subscripts(tensor, list(indices))))
        subscripts = _applied(lambda *i: tuple(map(as_scalar, i)), parts)

        def read(scope: Scope) -> Any:
            source = scope.tensors[key]
            return source[subscripts(scope)] if parts else as_scalar(source).to(source.dtype)

        return Formula(read, subscripts.variables, False)
