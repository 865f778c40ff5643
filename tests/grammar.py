"""Random operators from the whole language, as Python source.

The same source runs on eingrad and on `Loops`, a few lines of plain Python that share nothing with it.
"""

import functools
import inspect
import itertools
import math
import types
from dataclasses import dataclass, field

import numpy as np

import eingrad as eg

UNARY = [
    "eg.tanh({})",
    "eg.sin({})",
    "eg.cos({})",
    "eg.sigmoid({})",
    "eg.erf({})",
    "eg.abs({})",
    "(-{})",
    "({}) ** 2",
    "eg.exp(eg.tanh({}))",
    "eg.expm1(eg.sin({}))",
    "eg.log(1.5 + eg.sin({}))",
    "eg.log1p(({}) ** 2)",
    "eg.sqrt(1 + ({}) ** 2)",
    "eg.rsqrt(2 + eg.cos({}))",
]
BINARY = [
    "({} + {})",
    "({} - {})",
    "({} * {})",
    "({} * {})",
    "({} / (2 + eg.sin({})))",
    "eg.maximum({}, {})",
    "eg.minimum({}, {})",
    "(2 + eg.sin({})) ** eg.tanh({})",
    "eg.atan2({}, 2 + eg.sin({}))",
]
REDUCTIONS = ["sum", "sum", "sum", "mean", "prod", "max", "min", "logsumexp", "argmax"]


@dataclass
class Operator:
    """`source` leaves some extents to be inferred; `explicit` is the same with all of them given."""

    source: str
    explicit: str
    inputs: dict = field(repr=False)

    def function(self, library=eg):
        scope = {"eg": library}
        exec(self.source if library is eg else self.explicit, scope)
        return scope["operator"]

    def arguments(self, dtype="float64"):
        return [x.astype(dtype) if x.dtype.kind == "f" else x for x in self.inputs.values()]

    def by_plain_loops(self):
        with np.errstate(all="ignore"):
            return [y.array for y in self.function(Loops)(*map(Guarded, self.inputs.values()))]

    def __repr__(self):
        return f"\n{self.source}# { ({name: x.shape for name, x in self.inputs.items()}) }"


class Generator:
    """`extents` are the sizes to draw from, and `most_points` bounds each loop nest."""

    def __init__(self, random, extents=(3, 2, 4, 1, 5), most_points=200):
        self.random, self.extents, self.most_points = random, extents, most_points
        self.rng = np.random.default_rng(random.randrange(1000))
        self.inputs, self.shapes = {}, {}
        self.names = (f"i{k}" for k in itertools.count())
        self.exact, self.inexact = (
            set(),
            set(),
        )  # indices used alone on an axis of their size, or not

    def chance(self, p):
        return self.random.randrange(100) >= 100 * (1 - p)

    def operator(self):
        lines, results = [], []
        for number in range(self.random.randint(1, 3)):
            scope = self.new_indices({}, self.random.randint(0, 3))
            result = f"y{number}"
            if scope and self.chance(0.1):
                lines.append(f"{result} = {self.scatter(scope, result)}")
            else:
                body = self.expression(scope, self.random.randint(1, 3))
                head, body = self.packed(scope, body)
                lines.append(f"{result} = eg.compute(lambda {head}: {body}, {self.shape(scope)})")
                self.shapes[result] = tuple(scope.values())
            results = [r for r in results if self.chance(0.3)] + [result]
        text = "".join(f"    {line}\n" for line in [*lines, f"return [{', '.join(results)}]"])
        text = f"def operator({', '.join(self.inputs)}):\n{text}"
        sizes = dict.fromkeys(self.exact - self.inexact)
        return Operator(text.format_map(Sizes(sizes)), text.format_map(Sizes()), self.inputs)

    def new_indices(self, scope, count):
        new = {}
        for _ in range(count):
            room = self.most_points // math.prod((scope | new).values())
            extent = self.random.choice([n for n in self.extents if n <= room] or [1])
            new[f"{next(self.names)}_{extent}"] = extent
        return new

    def shape(self, indices):
        return "(" + "".join(f"{{{name}}}, " for name in indices) + ")"

    def packed(self, scope, body):
        """Sometimes the leading indices are a `*b`."""
        names = list(scope)
        if not names or not self.chance(0.2):
            return ", ".join(names), body
        count = self.random.randint(1, len(names))
        return ", ".join(["*b", *names[count:]]), f"(lambda {', '.join(names[:count])}: {body})(*b)"

    def new_input(self, prefix, array):
        name = f"{prefix}{len(self.inputs)}"
        self.inputs[name] = np.asarray(array)
        return name

    def span(self, text, scope):
        """The least and greatest value of an index expression."""
        used = [name for name in scope if name in text]
        grids = dict(
            zip(used, np.indices([scope[name] for name in used], sparse=True), strict=True)
        )
        values = eval(text, {"eg": np} | self.inputs | grids)
        return int(np.min(values)), int(np.max(values))

    def index(self, scope, depth=2):
        """An integer expression in the indices."""
        if not scope:
            return str(self.random.randint(0, 2))
        name = self.random.choice(list(scope))
        kind = self.random.randrange(14) if depth else 0
        if kind <= 3:
            return name
        inner, c = self.index(scope, depth - 1), self.random.randint(2, 4)
        if kind <= 7:
            a, b = (self.random.choice([1, 1, 2, 3, -1, -2, 4]) for _ in range(2))
            return f"({a} * {name} + {b} * {inner} + {self.random.randint(-1, 2)})"
        if kind <= 11:
            return [
                f"({inner} // {c})",
                f"({inner} % {c})",
                f"({c} * {inner})",
                f"({c} - {inner})",
            ][kind - 8]
        if kind == 12:
            return self.random.choice(
                [f"eg.minimum({inner}, {c})", f"eg.abs({inner} - {name})", f"({inner} * {name})"]
            )
        if self.chance(0.5):
            return f"({inner} + {self.new_input('n', self.rng.integers(0, 3))}[()])"
        return f"{self.new_input('n', self.rng.integers(0, 4, scope[name]))}[{name}]"

    def subscript(self, scope, size=None):
        """A subscript, the size of its axis, and the guard that it needs."""
        fitting = [name for name in scope if size in (None, scope[name])]
        text = self.random.choice(fitting) if fitting and self.chance(0.5) else self.index(scope)
        low, high = self.span(text, scope)
        if size is None and not self.chance(0.15) and high - low < 400:
            return (
                text if low == 0 else f"({text} - {low})",
                high - low + 1 + self.chance(0.1),
                None,
            )
        size = size or self.random.choice(self.extents)
        if low >= 0 and high < size:
            return text, size, None
        if self.chance(0.4):
            return f"({text} % {size})", size, None
        return text, size, f"({text} >= 0) & ({text} < {size})"

    def read(self, scope, guarded):
        name = self.random.choice(list(self.shapes)) if self.shapes and self.chance(0.55) else None
        sizes = self.shapes[name] if name else [None] * self.random.randint(0, 3)
        parts = [self.subscript(scope, size) for size in sizes]
        if not name:
            name = self.new_input("x", self.rng.standard_normal([size for _, size, _ in parts]))
            self.shapes[name] = self.inputs[name].shape
        guards = [guard for _, _, guard in parts if guard]
        for text, size, _ in parts:
            if text in scope and size == scope[text] and not (guards or guarded):
                self.exact.add(text)
            elif text not in scope or size != scope[text]:
                self.inexact.update(index for index in scope if index in text)
        element = f"{name}[{', '.join(text for text, _, _ in parts) or '()'}]"
        return f"eg.where({' & '.join(guards)}, {element}, 0.25)" if guards else element

    def condition(self, scope, depth=1):
        kind = self.random.randrange(8 if depth else 5)
        if kind == 4 or not scope:
            return f"({self.read(scope, True)} > 0.1)"
        if kind < 4:
            sides = self.random.choice(list(scope)), self.index(scope, 1)
            self.inexact.update(index for index in scope if index in sides[1] and "[" in sides[1])
            return f"({sides[0]} {['<=', '>=', '<', '=='][kind]} {sides[1]})"
        a, b = self.condition(scope, 0), self.condition(scope, 0)
        return [f"({a} & {b})", f"({a} | {b})", f"eg.bitwise_not({a})"][kind - 5]

    def expression(self, scope, depth, guarded=False):
        kind = self.random.randrange(11) if depth else 0
        if kind <= 1:
            return self.read(scope, guarded)
        if kind <= 4:
            parts = (self.expression(scope, depth - 1, guarded) for _ in range(2))
            return self.random.choice(BINARY).format(*parts)
        if kind == 5:
            return self.random.choice(UNARY).format(self.expression(scope, depth - 1, guarded))
        if kind == 6:
            a, b = (self.expression(scope, depth - 1, True) for _ in range(2))
            return f"eg.where({self.condition(scope)}, {a}, {b})"
        if kind == 7:
            number = self.index(scope, 1)
            self.inexact.update(index for index in scope if index in number)
            return f"({self.expression(scope, depth - 1, guarded)} * 0.3 + {number} % 4)"
        return self.reduction(scope, depth, guarded)

    def reduction(self, scope, depth, guarded):
        kind, own = (
            self.random.choice(REDUCTIONS),
            self.new_indices(scope, self.random.randint(1, 2)),
        )
        head, inner = ", ".join(own), scope | own
        body = self.expression(inner, depth - 1, guarded)
        if kind == "sum" and self.chance(0.5):
            body = f"{self.read(inner, guarded)} * {body}"
        if kind == "prod":
            body = f"1.1 * eg.tanh({body})"
        where = self.condition(inner) if self.chance(0.4) else None
        if where and kind == "mean":
            where += f" | ({next(iter(own))} == 0)"
        limit = f", lambda {head}: {where}" if where else ""
        text = f"eg.{kind}(lambda {head}: {body}, {self.shape(own)}{limit})"
        if kind == "argmax":
            return f"({self.read(scope, guarded)} + {text} % 3)"
        # With no terms these are infinite.
        return f"eg.tanh({text})" if where and kind in ("max", "min", "logsumexp") else text

    def scatter(self, scope, result):
        parts = [self.subscript(scope) for _ in range(self.random.randint(1, 2))]
        self.inexact.update(scope)
        base = self.new_input("x", self.rng.standard_normal([size for _, size, _ in parts]))
        head, key = ", ".join(scope), "".join(f"{text}, " for text, _, _ in parts)
        value, guards = self.expression(scope, 1), [guard for _, _, guard in parts if guard]
        self.shapes[result] = self.inputs[base].shape
        where = f", lambda {head}: {' & '.join(guards)}" if guards else ""
        return (
            f"eg.scatter_add({base}, lambda {head}: (({key}), {value}), {self.shape(scope)}{where})"
        )


class Sizes(dict):
    """An index's name ends in its extent."""

    def __missing__(self, name):
        return name.rpartition("_")[2]


class Guarded:
    """An array that gives NaN outside its bounds, which shows if a guard lets that through."""

    def __init__(self, array):
        self.array = array

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        is_inside = all(0 <= k < n for k, n in zip(key, self.array.shape, strict=True))
        return self.array[key] if is_inside else np.float64("nan")


def _call(f, point):
    after = inspect.getfullargspec(f).kwonlyargs if f.__code__.co_kwonlyargcount else []
    cut = len(point) - len(after)
    return f(*point[:cut], **dict(zip(after, point[cut:], strict=True)))


def _terms(f, shape, where):
    points = enumerate(np.ndindex(*shape))
    return {position: f(*point) for position, point in points if where is None or where(*point)}


def _reduction(combine):
    return lambda f, shape, where=None: combine(
        np.array(list(_terms(f, shape, where).values()), float)
    )


def _argmax(f, shape, where=None):
    terms = _terms(f, shape, where)
    return max(terms, key=terms.get, default=0)


def _compute(f, shape):
    return Guarded(
        np.array([_call(f, point) for point in np.ndindex(*shape)], float).reshape(shape)
    )


def _scatter_add(base, f, shape, where=None):
    result = base.array.copy()
    for key, value in _terms(f, shape, where).values():
        result[key] += value
    return Guarded(result)


FROM_NUMPY = "tanh sin cos abs exp expm1 log log1p sqrt maximum minimum atan2"
Loops = types.SimpleNamespace(
    **{name: getattr(np, name) for name in FROM_NUMPY.split()},
    erf=math.erf,
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    rsqrt=lambda x: 1 / np.sqrt(x),
    bitwise_not=lambda condition: not condition,
    where=lambda condition, a, b: a if condition else b,
    sum=_reduction(np.sum),
    mean=_reduction(lambda terms: terms.sum() / np.float64(len(terms))),
    prod=_reduction(np.prod),
    max=_reduction(functools.partial(np.max, initial=-np.inf)),
    min=_reduction(functools.partial(np.min, initial=np.inf)),
    logsumexp=_reduction(np.logaddexp.reduce),
    argmax=_argmax,
    compute=_compute,
    scatter_add=_scatter_add,
)
