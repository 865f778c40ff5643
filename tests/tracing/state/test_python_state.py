"""A compiled call does to Python's state what the plain call does, or raises."""

import contextvars
import copy
import dataclasses
import enum
import functools
import itertools
import logging
import os
import random
import sys
import threading
import time
import types
from collections import OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from support import assert_close, counted, run_python

import eingrad as eg
from eingrad import nn, optim

pytestmark = pytest.mark.usefixtures("interpreted")

TOTAL = SETTINGS = None
Pair = namedtuple("Pair", "h c")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    h: object


def plain(x):
    """Whatever a scenario shows, as plain values."""
    if isinstance(x, eg.Tensor | np.ndarray):
        return np.round(np.asarray(x, float), 4).tolist()
    if isinstance(x, dict):
        return [(plain(key), plain(value)) for key, value in x.items()]
    return list(map(plain, x)) if isinstance(x, list | tuple | deque) else x


SCENARIOS = {}


def scenario(most_traces):
    """A generator that takes `jit`, and yields what it sees. It must see the same without."""
    return lambda f: SCENARIOS.setdefault(f.__name__, (f, most_traces))


def inputs(count=5):
    return [eg.tensor([1.0, k]) for k in range(count)]


@scenario(1)
def tensor_in_a_dict(jit):
    state = {"h": eg.zeros(2)}

    @jit
    def f(x):
        state["h"] = state["h"] + x
        return state["h"] * 2

    kept = []
    for x in inputs():
        kept.append(state["h"])
        yield f(x), state, kept
    state["h"] = eg.ones(2)
    yield f(x), state


@scenario(1)
def nonlocal_and_global(jit):
    global TOTAL
    h, TOTAL = eg.zeros(2), eg.ones(2)

    @jit
    def f(x):
        nonlocal h
        global TOTAL
        h, TOTAL = h + x, TOTAL * 2 + h

    for x in inputs():
        yield f(x), h, TOTAL


@scenario(1)
def state_that_is_an_argument(jit):
    @jit
    def f(state, log, x):
        state["h"] = state["h"] * state["decay"] + x
        state["decay"] *= 0.5
        log[0], log[1] = x, log[0]

    state, log = {"h": eg.zeros(2), "decay": 1.0}, [eg.zeros(2), eg.ones(2)]
    for x in inputs():
        yield f(state, log, x), state, log, log[0] is x


@scenario(1)
def an_item_popped_from_a_batch(jit):
    f = jit(lambda batch: eg.mul(batch.pop("y"), batch["x"]))
    for k in range(3):
        batch = {"y": np.full(2, k, "f"), "x": np.ones(2, "f")}
        yield f(batch), batch, type(batch["x"])


@scenario(2)
def an_argument_that_is_also_a_closure(jit):
    state = {"h": eg.zeros(2)}

    @jit
    def f(given, x):
        given["h"] = given["h"] + x
        return state["h"] * 1

    for x in inputs():
        yield f(state, x), state


def momentum(jit, make_state, passed):
    params, state = [eg.zeros(1), eg.ones(2)], make_state()

    def update(params, state):
        for p in params:
            if p not in state:
                state[p] = eg.zeros_like(p)
            state[p] = 0.9 * state[p] + 1
            p -= state[p]

    f, arguments = {
        "neither": (lambda: update(params, state), ()),
        "params": (lambda ps: update(ps, state), (params,)),
        "both": (update, (params, state)),
    }[passed]
    f = jit(f)
    for _ in range(5):
        yield f(*arguments), params, [state[p] for p in params]


for _kind, _passed in itertools.product((dict, OrderedDict), ("neither", "params", "both")):
    SCENARIOS[f"momentum in a {_kind.__name__}, passing {_passed}"] = (
        functools.partial(momentum, make_state=_kind, passed=_passed),
        3,
    )


@scenario(2)
def a_defaultdict_updated_in_place(jit):
    state = defaultdict(lambda: eg.zeros(2))
    f = jit(lambda x: state["m"].add_(x) * 1)
    for x in inputs():
        yield f(x), state


@scenario(1)
def containers_and_records_made_anew(jit):
    box = types.SimpleNamespace(
        moments=[eg.zeros(2), eg.ones(2)],
        pair=Pair(eg.zeros(2), eg.ones(2)),
        record=Frozen(eg.ones(2)),
    )

    @jit
    def f(x):
        box.moments = [0.5 * m + x for m in box.moments]
        box.pair = Pair(box.pair.c, box.pair.h + x)
        box.record = Frozen(box.record.h * 2)

    for x in inputs():
        yield f(x), box.moments, box.pair.h, box.pair.c, box.record.h


@scenario(2)
def none_at_first(jit):
    class Cell(nn.Module):
        hidden = None

        def forward(self, x):
            self.hidden = x * 3 if self.hidden is None else (self.hidden + x).detach()
            return self.hidden * 1

    cell = Cell()
    f = jit(cell)
    for k, x in enumerate(inputs(6)):
        cell.hidden = None if k == 3 else cell.hidden
        yield f(x), cell.hidden


@scenario(3)
def a_buffer_that_another_name_holds(jit):
    module = nn.Module()
    module.start = eg.ones(2)
    module.register_buffer("average", module.start)

    @jit
    def update(x):
        module.average = module.average * 0.5 + x + module.start

    read = jit(lambda: module.average * 1)
    for x in inputs():
        yield update(x), read(), module.start


@scenario(4)
def a_tensor_that_grows(jit):
    state = [eg.zeros(0)]

    @jit
    def f(x):
        state[0] = eg.cat([state[0], x])

    for x in inputs(4):
        yield f(x), state


@scenario(1)
def a_window(jit):
    window = deque(inputs(3), maxlen=3)
    f = jit(lambda x: (window.append(x * 2), sum(window))[1])
    for x in inputs():
        yield f(x), window


@scenario(1)
def a_log(jit):
    losses, last = [], types.SimpleNamespace()

    @jit
    def f(x, rate):
        losses.append((x.sum(), rate * 2, "step"))
        last.x, last.first = (y := x * 2), y[0]

    for k, x in enumerate(inputs()):
        f(x, k / 2)
        last.x += 1
        yield losses, last.x, last.first


@scenario(2)
def every_second_call(jit):
    class Stepper:
        n, total = 0, eg.zeros(2)

        def step(self, x):
            self.n = (self.n + 1) % 2
            if self.n == 0:
                self.total += x

    stepper = Stepper()
    stepper.n, stepper.total = 0, eg.zeros(2)
    f = jit(stepper.step)
    for x in inputs(20):
        yield f(x), stepper.n, stepper.total


@scenario(4)
def a_default_and_attributes_of_a_function_and_a_class(jit):
    class Shared:
        h = eg.zeros(2)

    def g(x, memory={}):  # noqa: B006
        memory["h"] = memory.get("h", 0) + x
        g.h = g.h + memory["h"]
        Shared.h = Shared.h + g.h
        return Shared.h * 1

    g.h, f = eg.zeros(2), jit(g)
    for x in inputs():
        yield f(x), g.h, Shared.h


@scenario(3)
def a_mode_that_the_function_sets(jit):
    model = nn.Sequential(nn.Dropout(0.99))
    f = jit(lambda x: model.eval()(x))
    for mode in (False, True, True, False):
        model.train(mode)
        yield f(eg.ones(9)), model.training, model[0].training


@scenario(1)
def a_mode_that_it_puts_back(jit):
    model = nn.Dropout(0.99)

    @jit
    def f(x):
        y = model.eval()(x)
        model.train()
        return nn.ReLU()(y)

    for x in inputs():
        yield f(x), model.training


@scenario(1)
def state_through_a_nested_jit(jit):
    def inner(state, x):
        state["h"] = state["h"] + x + state["offset"]

    inner, state = eg.jit(inner), {"h": eg.zeros(2), "offset": np.ones(2, "f")}
    f = jit(lambda x: inner(state, x))
    for x in inputs():
        yield f(x), state, type(state["offset"])


@scenario(4)
def an_array_that_it_writes(jit):
    flags = np.zeros(2, int)

    @jit
    def f(x):
        flags[0] = 1 - flags[0]
        return x * int(flags[0])

    for x in inputs():
        yield f(x), flags


@scenario(2)
def state_made_untraced(jit):
    state = {}

    @jit
    def f(x):
        is_first = not state
        if is_first:
            with eg.untraced():
                state["h"] = eg.zeros(2)
        return state["h"].add_(x) * (10 if is_first else 1)

    for x in inputs():
        yield f(x), state


@scenario(1)
def changes_that_it_does_not_read(jit):
    class Trainer:
        def __init__(self):
            self.model, self.step, self.log = nn.Linear(2, 1), 0, []
            self.optimizers = [optim.SGD(self.model.parameters(), lr=0.1)]
            self.model.history = []

        def update(self, x):
            for opt in self.optimizers:
                opt.step(eg.gradients(self.model(x).sum(), self.model.parameters()))

    trainer = Trainer()
    f = jit(trainer.update, always=True)
    for x in inputs():
        trainer.step += 1
        trainer.optimizers[0].lr *= 0.5
        trainer.log.append(f(x))
        trainer.model.history.append(x)
        yield trainer.model.weight


@scenario(1)
def results_that_are_objects(jit):
    model = nn.ReLU()
    f = jit(lambda x: (Frozen([model(x)]), np.zeros(2), model))
    for x in inputs():
        record, array, same = f(x)
        array += 1
        yield record.h, array, same is model


@scenario(2)
def a_function_that_logs(jit):
    logger = logging.getLogger("a test")
    f = jit(lambda x: (logger.warning("called"), x * 2)[1])
    for x in inputs():
        logger.info("between calls")
        yield f(x)


@scenario(1)
def an_operator_with_its_own_gradient(jit):
    def add(total, log, x):
        log.append(x * 2)
        return total.add_(x) * 1

    operator, total = eg.op(add), eg.zeros(2)
    operator.gradient(lambda dy, y, total, log, x: (dy, dy))
    chosen = add if jit(add) is add else operator
    f = jit(lambda log, x: chosen(total, log, x))
    for x in inputs():
        yield f(log := [], x), log, total


@scenario(1)
def state_of_a_class(jit):
    class Totals:
        first = second = eg.zeros(2)

        @classmethod
        def add(cls, x):
            cls.first = cls.first + x

        def __call__(self, x):
            self.add(x)
            type(self).second = self.second + self.first

    totals = Totals()
    totals(eg.ones(2))
    f = jit(totals)
    for x in inputs():
        yield f(x), Totals.first, Totals.second


@scenario(7)
def state_by_the_id_of_an_argument(jit):
    first, second, state = eg.ones(2), eg.full((2,), 2.0), {}
    exempt = {id(first)}

    @jit
    def f(p):
        state[id(p)] = state.get(id(p), 0) + p * (1 if id(p) in exempt else 5)

    for p in (first, second) * 4:
        yield f(p), list(state.values())


@scenario(4)
def a_cached_mask(jit):
    for cache in (functools.cache, functools.lru_cache(maxsize=4)):
        mask = cache(lambda n: eg.ones(n, n).tril())
        f = jit(lambda x, mask=mask: mask(len(x)) @ x)
        yield [f(eg.ones(n)) for n in (2, 3, 2)], mask(2)


@scenario(2)
def a_log_for_each_name(jit):
    history = defaultdict(list)

    @jit
    def f(x):
        for name, value in {"sum": x.sum(), "max": x.amax()}.items():
            history[name].append(value)

    for x in inputs():
        yield f(x), history


@scenario(2)
def weights_that_are_drawn_on_first_use(jit):
    rng, cache = np.random.default_rng(0), {}

    @jit
    def f(x):
        if "w" not in cache:
            cache["w"] = rng.random(2, "f")
        return x * cache["w"]

    yield list(map(f, inputs()))


@scenario(1)
def dicts_of_other_kinds(jit):
    f = jit(lambda batch: (AttributeDict(y=batch.x * 2), OrderedDict(z=batch.x + 1)))
    for x in inputs():
        first, second = f(AttributeDict(x=x))
        yield first.y, second, type(second)


@scenario(1)
def a_trainer_with_counts_and_data(jit):
    @dataclasses.dataclass
    class Trainer:
        settings: dict
        batches: object
        act: str = "relu"
        step: int = 0

        def loss(self, x):
            assert x.ndim, f"a batch of shape {x.shape}"
            return scaled(getattr(nn.functional, self.act)(x), self.settings)

    def scaled(x, settings):
        return x * settings["scale"]

    trainer = Trainer({"scale": 2, "epoch": 0}, iter(inputs()))
    f = jit(trainer.loss)
    for x in trainer.batches:
        trainer.step += 1
        trainer.settings["epoch"] += 1
        yield f(x)


@scenario(1)
def a_float_that_is_read_at_each_call(jit):
    config = {"rate": 1.0}
    f = jit(lambda x: x * eg.runtime_float(lambda: config["rate"]))
    for config["rate"] in (1.0, 2.0, 3.0):
        yield f(eg.ones(1))


@pytest.mark.parametrize("name", SCENARIOS)
def test_it_does_what_the_plain_call_does(name):
    steps, most_traces = SCENARIOS[name]
    counts = []

    def jit(f, always=False):
        function, traces = counted(f)
        counts.append(traces)
        return function

    def fresh(f, always=False):
        """Gradients need a trace, so that one is traced anew for each call."""
        return (lambda *args: eg.jit(f)(*args)) if always else f

    seen = []
    for compiler in (fresh, jit):
        eg.manual_seed(0)
        seen.append([plain(x) for x in steps(compiler)])
    assert seen[0] == seen[1]
    assert sum(map(len, counts)) <= most_traces


class Config:
    beta = 2

    def __init__(self):
        self.inner = types.SimpleNamespace(beta=2)

    @property
    def twice(self):
        return 2 * self.inner.beta

    def __getitem__(self, name):
        return getattr(self.inner, name)

    def get(self, name):
        return vars(self.inner)[name]


class AttributeDict(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


@dataclasses.dataclass(slots=True)
class Slotted:
    beta: int = 2


def set_beta(x):
    x.beta = 5


def set_item(key):
    return lambda x: x.__setitem__(key, 5)


def module_with_beta():
    module = types.ModuleType("settings")
    module.beta = 2
    return module


def module_with_list():
    module = nn.Module()
    module.b = [2]
    return module


def local_with_beta():
    local = threading.local()
    local.beta = 2
    return local


def cached():
    made = functools.lru_cache(maxsize=2)(lambda: Config())
    made()
    return made


def variable():
    made = contextvars.ContextVar("beta")
    made.set(2)
    return made


# How to make it, read it, and change it.
READS = {
    "attribute": (lambda: types.SimpleNamespace(beta=2), "c.beta", set_beta),
    "slot": (Slotted, "c.beta", set_beta),
    "class attribute, shadowed": (Config, "c.beta", set_beta),
    "class attribute": (lambda: type("C", (Config,), {"beta": 2})(), "c.beta", lambda c: set_beta(type(c))),
    "property": (Config, "c.twice", lambda c: set_beta(c.inner)),
    "special method": (Config, "c['beta']", lambda c: set_beta(c.inner)),
    "getattr": (Config, "getattr(c, 'gamma', 2)", lambda c: setattr(c, "gamma", 5)),
    "computed name": (Config, "getattr(c.inner, 'be' + str('ta'))", lambda c: set_beta(c.inner)),
    "vars": (Config, "vars(c.inner)['beta']", lambda c: set_beta(c.inner)),
    "asdict": (Slotted, "dataclasses.asdict(c)['beta']", set_beta),
    "computed, of a module": (module_with_list, "getattr(c, str('b'))[0]", lambda c: set_item(0)(c.b)),
    "in a helper": (Config, "(lambda k: k.inner.beta)(c)", lambda c: set_beta(c.inner)),
    "either of two": (Config, "(c.inner if x.ndim else c).beta", lambda c: set_beta(c.inner)),
    "module": (module_with_beta, "c.beta", set_beta),
    "thread local": (local_with_beta, "c.beta", set_beta),
    "context variable": (variable, "c.get()", lambda c: c.set(5)),
    "item": (lambda: {"beta": 2}, "c['beta']", set_item("beta")),
    "missing item": (dict, "c.get('beta', 2)", set_item("beta")),
    "all items": (lambda: {"a": 2}, "sum(c.values())", set_item("b")),
    "dict of attributes": (lambda: AttributeDict(beta=2), "c.beta", set_beta),
    "list": (lambda: [1, 2], "c[-1]", lambda c: c.append(5)),
    "length": (lambda: [1, 2], "len(c)", lambda c: c.append(5)),
    "long list": (lambda: [1] * 999, "sum(c)", set_item(700)),
    "nested": (lambda: [(0, {"b": [2]})], "c[0][1]['b'][0]", lambda c: set_item(0)(c[0][1]["b"])),
    "set": (lambda: {1}, "len(c & {1, 2})", lambda c: c.add(2)),
    "array element": (lambda: np.ones(3), "float(c[0])", set_item(0)),
    "array slice": (lambda: np.ones(3), "float(c[1:].sum())", set_item(2)),
    "array arithmetic": (lambda: np.ones(2, "f"), "(c / 2)", set_item(1)),
    "pytorch tensor": (lambda: torch.ones(2), "(c * 2)", set_item(1)),
    "partial": (lambda: functools.partial(pow, 2, exp=2), "c()", lambda c: c.keywords.update(exp=3)),
    "a method called get": (Config, "c.get('beta')", lambda c: set_beta(c.inner)),
    "an alias": (Config, "(k := c.inner).beta * k.beta", lambda c: set_beta(c.inner)),
    "a subclass": (lambda: type("C", (Config,), {})(), "c.beta", lambda c: set_beta(type(c))),
    "another class": (Config, "c.beta", lambda c: setattr(c, "__class__", type("C", (Config,), {"beta": 5}))),
    "an enum's value": (lambda: enum.Enum("E", {"A": [2]}).A, "c.value[0]", lambda c: set_item(0)(c.value)),
    "a cached result": (cached, "c().beta", lambda c: set_beta(c())),
    "a view of a dict": (lambda: (d := {"b": 2}, d.values()), "sum(c[1])", lambda c: set_item("b")(c[0])),
    "bytes": (lambda: bytearray(b"ab"), "c[0]", set_item(0)),
    "an array of objects": (lambda: np.array(["a"], object), "len(c[0])", lambda c: c.fill("abc")),
    "a sparse tensor": (lambda: torch.ones(2).to_sparse(), "c.to_dense()", lambda c: c.mul_(2)),
    "a copy": (lambda: nn.LeakyReLU(0.5), "copy.copy(c)(-x)", lambda c: setattr(c, "negative_slope", 2)),
    "getenv": (lambda: os, "len(c.getenv('EG_BETA'))", lambda c: c.environ.update(EG_BETA="5")),
    "environment": (lambda: os.environ, "len(c.get('EG_BETA', ''))", lambda c: c.update(EG_BETA="5")),
}  # fmt: skip


@pytest.mark.parametrize("route", ["global", "closure", "argument", "module"])
@pytest.mark.parametrize("name", READS)
def test_a_change_between_calls_is_followed(name, route, monkeypatch):
    monkeypatch.setenv("EG_BETA", "")
    make, expression, change = READS[name]
    state, x, scope = make(), eg.ones(2), {"copy": copy, "dataclasses": dataclasses, "nn": nn}
    source = {
        "global": "c = state\ndef f(x): return x * {}",
        "closure": "def outer(c):\n return lambda x: x * {}\nf = outer(state)",
        "argument": "def f(x, box):\n c = box.c\n return x * {}",
        "module": "class M(nn.Module):\n def forward(self, x):\n  c = self.c\n  return x * {}\n"
        "m = M(); m.c = state; f = nn.Sequential(m)",
    }[route]
    exec(source.format(expression), scope := scope | {"state": state})
    args = (x, types.SimpleNamespace(c=state))[: 1 + (route == "argument")]
    f, traces = counted(scope["f"])
    before = [f(*args).tolist() for _ in range(2)]
    assert before == [scope["f"](*args).tolist()] * 2 and len(traces) == 1
    change(state)
    assert f(*args).tolist() == scope["f"](*args).tolist() != before[0]


def test_a_helper_two_calls_deep_is_followed():
    scope = {"eg": eg}
    exec(
        "def inner(x): return x * K\ndef middle(x): return inner(x)\nK = 2\n"
        "f = eg.jit(lambda x: middle(x))",
        scope,
    )
    seen = [scope["f"](eg.tensor(1)).item()]
    for change in (
        "K = 3",
        "def inner(x): return x + K",
        "inner.__code__ = (lambda x: -x).__code__",
    ):
        exec(change, scope)
        seen.append(scope["f"](eg.tensor(1)).item())
    assert seen == [2, 3, 4, -1]


def test_a_module_that_the_function_imports_is_followed(monkeypatch):
    monkeypatch.setitem(sys.modules, "own_settings", settings := module_with_beta())

    @eg.jit
    def f(x):
        from own_settings import beta

        return x * beta

    assert f(eg.tensor(1)).item() == 2
    settings.beta = 5
    assert f(eg.tensor(1)).item() == 5


def test_an_installed_package_is_followed_if_it_uses_eingrad(tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "layers.py").write_text("import eingrad\nSCALE = 2\ndef scaled(x): return x * SCALE")
    code = (
        f"import sys; sys.path.append({str(folder)!r}); import eingrad as eg, layers\n"
        "f = eg.jit(lambda x: layers.scaled(x))\n"
        "with eg.interpreted():\n"
        " for layers.SCALE in (2, 3): print(f(eg.tensor(1)).item())"
    )
    assert run_python("-c", code).split() == ["2", "3"]


def test_a_data_set_is_only_checked_where_it_is_read():
    rows, pixels = [[k] for k in range(100_000)], np.ones((100_000, 4), "f")
    f = eg.jit(lambda x, k: x * len(rows) + rows[k][0] + pixels[k] + pixels.shape[1])
    assert f(eg.ones(()), 7).tolist() == [100_012] * 4
    snapshot = f.specialize((eg.ones(()), 7), {})[0].conditions.snapshot
    assert len(snapshot.latest.objects) < 50
    assert max(map(len, map(repr, snapshot.latest.measures[1]))) < 200
    rows[7][0] = pixels[7, 0] = 0
    assert f(eg.ones(()), 7).tolist() == [100_004] + [100_005] * 3


def test_a_count_that_never_ends_is_refused_with_its_line():
    state = types.SimpleNamespace(n=0)

    @eg.jit
    def f(x):
        state.n += 1
        return x * state.n

    assert [f(eg.tensor(1)).item() for _ in range(8)] == list(range(1, 9))
    with pytest.raises(eg.TraceError, match=r"(?s)'n'.*eg\.tensor\(0\).*state\.n \+= 1"):
        f(eg.tensor(1))
    assert state.n == 8


def test_a_call_that_fails_changes_no_state():
    state = {"h": (first := eg.zeros(2)), "calls": []}

    @eg.jit
    def f(ids):
        state["h"] = state["h"][ids] + 1
        state["calls"].append(1)
        assert len(ids) == 2

    for ids, error in (([0, 5], IndexError), ([0], AssertionError)):
        with pytest.raises(error):
            f(np.array(ids))
    f.compile(np.array([0, 1]))
    eg.explain(f, np.array([0, 1]))
    assert state["h"] is first and not state["calls"]


RNG, PYTHON_RNG, TORCH_RNG = np.random.default_rng(0), random.Random(0), torch.Generator()
BATCHES, COUNTER = (k for k in itertools.repeat(1.0)), {"ids": itertools.count()}
SOURCES = {
    "random": lambda x: x * random.random(),
    "a Random": lambda x: x * PYTHON_RNG.gauss(),
    "numpy": lambda x: x * np.random.beta(1, 1),
    "a numpy generator": lambda x: x * RNG.normal(),
    "a new numpy generator": lambda x: x * np.random.default_rng().normal(),
    "torch": lambda x: x * torch.rand(2),
    "a torch generator": lambda x: x * torch.rand(2, generator=TORCH_RNG),
    "a new generator of ours": lambda x: eg.rand(2, generator=eg.Generator()),
    "a generator": lambda x: x * next(BATCHES),
    "a count": lambda x: x * sum(next(c) for c in COUNTER.values()),
    "the time": lambda x: x * time.time(),
    "a file": lambda x: x * len(open(__file__).read()),  # noqa: SIM115
}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("name", SOURCES)
def test_a_value_that_would_be_frozen_is_refused(name):
    with pytest.raises(eg.TraceError, match=rf'(?s)as an argument.*"{name}": lambda'):
        eg.jit(SOURCES[name])(eg.ones(2))


def test_draws_that_are_seeded_inside_or_read_at_each_call_are_fine():
    seeded = eg.jit(lambda x: x * np.random.default_rng(3).random())
    assert_close(seeded(eg.ones(())), np.random.default_rng(3).random())
    drawn = eg.jit(lambda x: x * eg.runtime_float(lambda: random.random()))
    assert len({drawn(eg.ones(())).item() for _ in range(3)}) == 3


def test_a_rate_cannot_be_set_where_the_step_would_miss_it():
    opt = optim.SGD([w := eg.ones(1)], lr=1.0)

    def by_group(rate):
        opt.param_groups[0]["lr"] = rate
        opt.step([w])

    for f in (by_group, lambda rate: setattr(opt, "lr", rate)):
        with pytest.raises(eg.TraceError, match="outside"):
            eg.jit(f)(0.5)
    assert (opt.lr, w.item()) == (1, 1)


def test_a_deep_copy_runs_its_own_weights():
    class Model(nn.Linear):
        def __init__(self):
            super().__init__(1, 1, bias=False)
            self.fast, self.slope = eg.jit(self.forward), eg.grad(self.forward)

    model, x = Model(), eg.ones(1)
    model.weight.assign(2)
    assert (model.fast(x).item(), model.slope(x).item()) == (2, 2)
    twin = copy.deepcopy(model)
    twin.weight.assign(3)
    assert [f(x).item() for f in (model.fast, twin.fast, twin.slope)] == [2, 3, 3]


def test_each_call_can_bring_an_object_of_its_own():
    f, traces = counted(lambda batch: Frozen(batch.h * 2))
    assert [f(Frozen(eg.full((2,), k))).h.tolist()[0] for k in range(3)] == [0, 2, 4]
    assert len(traces) == 1


def test_the_length_of_a_loader_costs_no_look_at_its_data():
    data = torch.utils.data
    loader = data.DataLoader(data.TensorDataset(torch.ones(1000, 8)), batch_size=10, shuffle=True)
    traced, _ = eg.jit(lambda x: x / len(loader) / len(loader.dataset)).specialize(
        (eg.ones(1),), {}
    )
    assert max(map(len, map(repr, traced.conditions.snapshot.latest.measures[1]))) < 1000


def test_another_threads_writes_are_not_taken_for_the_functions():
    stats, asked, done, over = {"scale": 2, "seen": 0}, *(threading.Event() for _ in range(3))

    def count():
        asked.wait()
        stats["seen"] += 1
        done.set()
        over.wait()

    f = eg.jit(lambda x: x * sum(stats.values()))
    inline = f._inline
    f._inline = lambda x: (asked.set(), done.wait(), inline(x))[2]
    (thread := threading.Thread(target=count)).start()
    try:
        assert f(eg.tensor(1)).item() == 3
        stats["seen"] = 0
        assert (f(eg.tensor(1)).item(), stats["seen"]) == (2, 0)
    finally:
        over.set()
        thread.join()
