"""Writes expressions and stages in index notation."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from . import affine
from .dtypes import FLOAT32
from .expr import TRUE, Expr, walk
from .operations import Op, Reducer
from .values import Bundle, Computed, Custom, Part, Scan, Scatter, Stage, Value, topological

_OR, _AND, _COMPARE, _SUM, _PRODUCT, _SIGN, _POWER, _ATOM = range(8)
_INFIX = {
    Op.OR: ("or", _OR),
    Op.AND: ("and", _AND),
    Op.LT: ("<", _COMPARE),
    Op.LE: ("<=", _COMPARE),
    Op.EQ: ("==", _COMPARE),
    Op.ADD: ("+", _SUM),
    Op.SUB: ("-", _SUM),
    Op.MUL: ("*", _PRODUCT),
    Op.DIV: ("/", _PRODUCT),
    Op.FLOORDIV: ("//", _PRODUCT),
    Op.MOD: ("%", _PRODUCT),
    Op.POW: ("**", _POWER),
}
_FUNCTIONS = {Op.SELECT: "where", Op.MAX: "maximum", Op.MIN: "minimum"}
_LONGEST_REPEATED_TEXT = 40
_Text = tuple[str, int]  # with the precedence of its outermost operator


class _Writer:
    """Writes expressions. A long part that appears twice gets a name, and a line of its own."""

    def __init__(self, names: Mapping[Expr, str], tensor_name: Callable[[Value], str]) -> None:
        self._names, self._tensor_name = names, tensor_name
        self._texts: dict[Expr, _Text] = {}
        self.definitions: list[str] = []

    def write(self, *roots: Expr) -> list[str]:
        nodes = list(walk(*roots))
        uses = Counter(arg for node in nodes for arg in set(node.args))
        for node in nodes:
            self._texts[node] = text = self._text(node)
            if uses[node] > 1 and len(text[0]) > _LONGEST_REPEATED_TEXT:
                self._texts[node] = (f"_{len(self.definitions) + 1}", _ATOM)
                self.definitions.append(f"{self._texts[node][0]} = {text[0]}")
        return [self._texts[root][0] for root in roots]

    def _operand(self, node: Expr, precedence: int) -> str:
        text, own = self._texts[node]
        return text if own >= precedence else f"({text})"

    def _sum(self, terms: affine.Terms, constant: int) -> _Text:
        parts = [
            (
                c,
                self._operand(t, _PRODUCT)
                if abs(c) == 1
                else f"{abs(c)}*{self._operand(t, _SIGN)}",
            )
            for t, c in terms.items()
        ]
        parts += [(constant, str(abs(constant)))] if constant or not parts else []
        parts.sort(key=lambda part: part[0] < 0)
        text = " ".join(f"{'-' if c < 0 else '+'} {part}" for c, part in parts)
        return text.removeprefix("+ ") if text[0] == "+" else "-" + text[2:], _SUM

    def _comparison(self, e: Expr, symbol: str) -> _Text:
        terms, constant = affine.split(e)
        left = {term: -c for term, c in terms.items() if c < 0}
        right = {term: c for term, c in terms.items() if c > 0}
        if symbol == "<=" and (constant == -1 or not right):
            symbol, constant = "<", constant + 1
        sides = self._sum(left, max(-constant, 0)), self._sum(right, max(constant, 0))
        return f"{sides[0][0]} {symbol} {sides[1][0]}", _COMPARE

    def _text(self, node: Expr) -> _Text:
        args = ", ".join(self._texts[arg][0] for arg in node.args)
        if (data := affine.unsaturated(node)) is not None:
            return self._texts[data]
        match node.op:
            case Op.CONST:
                number = node.dtype.numpy.type(node.value) if node.dtype is FLOAT32 else node.value
                return str(number).removesuffix(".0"), _SIGN if node.value < 0 else _ATOM
            case Op.VAR:
                return self._names.get(node) or f"i{node.value.slot}", _ATOM
            case Op.SIZE:
                return repr(node.value), _SUM
            case Op.READ:
                return self._tensor_name(node.value) + (f"[{args}]" if args else ""), _ATOM
            case Op.LINEAR:
                return self._sum(*affine.split(node))
            case Op.NONNEGATIVE | Op.ZERO:
                return self._comparison(node.args[0], "==" if node.op is Op.ZERO else "<=")
            case Op.NEG:
                return "-" + self._operand(node.args[0], _POWER), _SIGN
            case Op.NOT:
                return "not " + self._operand(node.args[0], _SUM), _COMPARE
            case Op.CAST:
                return f"{node.dtype}({args})", _ATOM
            case Op.REDUCE:
                return f"{node.value[0]}({self._texts[node.args[0]][0]})", _ATOM
            case Op.MUL if node.args[0] is node.args[1]:
                return self._operand(node.args[0], _ATOM) + " ** 2", _POWER
            case op if op in _INFIX:
                symbol, precedence = _INFIX[op]
                first, *rest = node.args
                texts = [self._operand(first, precedence + (op is Op.POW))]
                texts += [self._operand(arg, precedence + 1) for arg in rest]
                return f" {symbol} ".join(texts), precedence
        return f"{_FUNCTIONS.get(node.op, str(node.op))}({args})", _ATOM


def format_expr(e: Expr, names: Mapping[Expr, str] | None = None) -> str:
    writer = _Writer(names or {}, lambda value: value.name or "tensor")
    return ", with ".join([*writer.write(e), *writer.definitions])


class Printer:
    """Writes values as equations, and gives each a name that no other has."""

    def __init__(self, first: Iterable[Value] = ()) -> None:
        """The values in `first` have the first claim on their names."""
        self._names: dict[Value, str] = {}
        self._taken: set[str] = set()
        self._numbers: Counter[str] = Counter()
        for value in first:
            self.name(value)

    def name(self, value: Value) -> str:
        if value not in self._names:
            stem = name = value.name or "s"
            while name in self._taken or name == "s" != value.name:
                self._numbers[stem] += 1
                name = f"{stem}{'_' if value.name else ''}{self._numbers[stem]}"
            self._names[value] = name
            self._taken.add(name)
        return self._names[value]

    def lines(self, values: Iterable[Value]) -> list[str]:
        return [line for value in values for line in self._lines(value)]

    def _lines(self, value: Value) -> Iterator[str]:
        if isinstance(value, Computed):
            yield from self._equation(value)
        elif isinstance(value, Part):
            yield f"{self.name(value)} = {self.name(value.bundle)}.{value.position}"
        elif isinstance(value, Bundle):
            kind = "with_custom_gradient" if isinstance(value, Custom) else "scan"
            yield f"{self.name(value)} = {kind}({', '.join(map(self.name, value.inputs))})"
            if isinstance(value, Scan):
                order = "backwards " if value.reverse else ""
                params = ", ".join(map(self.name, value.params))
                yield f"    {order}for each of {value.length} steps, given {params}:"
                yield from (" " * 8 + line for line in self.lines(topological(value.results)))
                yield f"        yield {', '.join(map(self.name, value.results))}"

    def _equation(self, value: Computed) -> Iterator[str]:
        names = _index_names(value)
        writer = _Writer(names, self.name)
        body, where, *rest = writer.write(*value.expressions)
        loops = value.reduce_axes if isinstance(value, Stage) else value.variables
        ranges = ", ".join(f"{names[var]} < {var.extent}" for var in loops if var in names)
        ranges += "" if value.where is TRUE else f" if {where}"
        if isinstance(value, Scatter):
            update = "+=" if value.reducer is Reducer.SUM else f"{value.reducer}="
            yield f"{self.name(value)} = copy of {self.name(value.base)}"
            yield f"{self.name(value)}[{', '.join(rest)}] {update} {body}   for {ranges}"
        else:
            axes = ", ".join(names.get(axis, "0") for axis in value.axes)
            right = f"{value.reducer}({ranges}) {body}" if value.reducer else body
            needed = "" if value.expressions[2] is TRUE else f"   only where {rest[0]}"
            yield f"{self.name(value)}{f'[{axes}]' if axes else ''} = {right}{needed}"
        yield from (f"    with {definition}" for definition in writer.definitions)


def _index_names(value: Computed) -> dict[Expr, str]:
    names: dict[Expr, str] = {}
    spare = itertools.chain("ijklmnpqrsuv", (f"i{k}" for k in itertools.count()))
    for var, hint in itertools.zip_longest(value.variables, value.index_names):
        if var is not None and var.op is Op.VAR:
            taken = not hint or hint in names.values()
            names[var] = next(n for n in spare if n not in value.index_names) if taken else hint
    return names
