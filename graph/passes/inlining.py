"""Writes stages into their readers, where that costs less than storing them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...dsl.ir import affine, algebra
from ...dsl.ir.dtypes import BOOL
from ...dsl.ir.expr import Expr, reads, walk
from ...dsl.ir.kernel import Step
from ...dsl.ir.operations import Op
from ...dsl.ir.values import Computed, Scatter, Stage, Value, topological
from ..choices import Regions

_MOST_VIEW_NODES = 96
_MOST_STAGE_NODES = 400
_MOST_REPEATED_COST = 8  # instructions worth repeating to save a store and a load
_MOST_REPEATS = 8
_LEAST_OVERLAP = 2  # terms for each element
_LEAST_GATHERS, _MOST_GATHERED_BYTES = 4, 4 << 20  # of each element; and for a table in cache
_LEAST_TABLE_BYTES, _TABLE_EXPANSION = 1 << 20, 64

# Where a value is evaluated: in which stored stage, and at which subscripts.
_Site = tuple[Computed, tuple[Expr, ...]]


def _node_count(stage: Computed) -> int:
    return sum(1 for _ in walk(*stage.expressions))


def _rounds_to_half(stage: Stage) -> bool:
    """Such a stage is the one to store, in place of its operand: it takes half of the memory."""
    is_half = stage.dtype.working is not stage.dtype
    return is_half and stage.body.op is Op.CAST and stage.body.args[0].dtype.is_floating_point


def _is_cheap_table(stage: Stage, hosts: Sequence[Computed]) -> bool:
    """Large, but made of next to nothing, as a bias by distance is. A contraction would pack it anyway."""
    return (
        stage.nbytes >= _LEAST_TABLE_BYTES
        and algebra.cost(stage.body) <= _MOST_REPEATED_COST
        and all(operand.size * _TABLE_EXPANSION <= stage.size for operand in stage.operands)
        and not any(Step((host,)).contraction for host in hosts)
    )


def _bends_windows(reader: Stage, access: Expr, element: Expr) -> bool:
    """Whether overlapping windows would no longer lie evenly, as behind an upsampling or a reflection."""
    if not reader.reducer or reader.work < _LEAST_OVERLAP * access.value.size:
        return False
    slides = any(not affine.split_digits(index) for index in reader.windows(access))
    return slides and _is_affine(access) and not all(map(_is_affine, reads(element)))


def _repeats_gathers(reader: Stage, access: Expr, element: Expr) -> bool:
    """Whether elements would be looked up one by one for each of a batch, as a bias by position would."""
    value, lasts = access.value, {*reader.axes[-1:], *reader.reduce_axes[-1:]}
    if reader.work < _LEAST_GATHERS * value.size or value.nbytes > _MOST_GATHERED_BYTES:
        return False
    lookups = (lookup for e in reads(element) for lookup in reads(*e.args))
    is_view = not reader.reducer and algebra.is_movement(reader.body)
    return any(lasts & e.free for e in lookups) and not (is_view or reader.contraction)


def _is_affine(access: Expr) -> bool:
    return all(term.op is Op.VAR for index in access.args for term in affine.parts_of(index)[0])


def _inlined(roots: Sequence[Value], wanted: Callable[[Value, Stage], bool]) -> list[Value]:
    """Inline each stage for which `wanted(original, with its own operands inlined)` holds."""
    new: dict[Value, Value] = {}
    bodies: dict[Value, Stage] = {}

    def rule(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node.op is not Op.READ:
            return None
        if node.value in bodies:
            element = bodies[node.value].at(args)
            harms = _bends_windows, _repeats_gathers
            if not (isinstance(value, Stage) and any(f(value, node, element) for f in harms)):
                return element
        return algebra.read(new[node.value], args)

    for value in topological(roots):
        if isinstance(value, Scatter):
            new[value] = replace(value.rewritten(rule), base=new[value.base])
        elif isinstance(value, Stage):
            new[value] = stage = value.rewritten(rule)
            if not stage.reducer and wanted(value, stage):
                bodies[value] = stage
        else:
            new[value] = value.with_operands(lambda operand: _viewed(new[operand]))
    return [new[root] for root in roots]


def inline_views(roots: Sequence[Value]) -> list[Value]:
    """Transposes, slices, padding and the like become subscripts of whatever reads them."""
    kept = set(roots)

    def is_view(original: Value, stage: Stage) -> bool:
        # A result is stored anyway, but reading around it frees its readers from waiting for it.
        stored_cast = original in kept and any(node.op is Op.CAST for node in walk(stage.body))
        simple = algebra.is_movement(stage.body) and _node_count(stage) <= _MOST_VIEW_NODES
        return simple and not stored_cast and not _rounds_to_half(stage)

    return [_viewed(root) for root in _inlined(roots, is_view)]


def inline_conditions(roots: Sequence[Value]) -> list[Value]:
    """Masks that were built as tensors become conditions, in which bounds and blocks can be seen."""
    in_conditions: set[Value] = set()
    for value in reversed(topological(roots)):
        if isinstance(value, Stage):
            choices = (node.args[0] for node in walk(value.body) if node.op is Op.SELECT)
            used = value.reads if value in in_conditions else reads(value.where, *choices)
            in_conditions.update(e.value for e in used if e.free and _is_cheap_test(e.value))
    if not in_conditions:
        return list(roots)
    return _inlined(roots, lambda original, _: original in in_conditions)


def _is_cheap_test(value: Value) -> bool:
    """Whether it is a few comparisons of indices and smaller tensors, or other masks combined."""
    if not isinstance(value, Stage) or value.reducer or value.dtype.is_floating_point:
        return False
    if value.dtype is not BOOL:
        return all(
            node.op in (Op.VAR, Op.CONST, Op.LINEAR, Op.FLOORDIV) for node in walk(value.body)
        )
    return algebra.cost(value.body) <= _MOST_REPEATED_COST and all(
        operand.dtype is BOOL or operand.size < value.size for operand in value.operands
    )


def _viewed(value: Value) -> Value:
    """The operand of a stage that only copies it."""
    if isinstance(value, Stage) and not value.reducer and value.body.op is Op.READ:
        source: Value = value.body.value
        if source.shape == value.shape and value.body is source.element:
            return source
    return value


def inline_arithmetic(roots: Sequence[Value], regions: Regions) -> list[Value]:
    """Inline what is read once, and what is cheap enough to compute again for each reader."""
    stored = set(roots)
    sites: dict[Value, dict[_Site, None]] = defaultdict(dict)
    repeated_cost: Counter[Value] = (
        Counter()
    )  # of the inlined readers between a stage and its hosts
    host_nodes: Counter[Value] = Counter()
    chosen: set[Value] = set()

    def is_worthwhile(stage: Stage) -> bool:
        hosts = [host for host, _ in sites[stage]]
        if any(host_nodes[host] > _MOST_STAGE_NODES for host in hosts):
            return False
        is_streamed = any(getattr(own, "sweep", None) for own in (stage, *hosts))
        is_possible = len(hosts) <= _MOST_REPEATS and not (is_streamed or _rounds_to_half(stage))
        return bool(regions.pick("inlined", [stage], pays(stage, hosts), (0, 1) * is_possible))

    def pays(stage: Stage, hosts: Sequence[Computed]) -> bool:
        if any(host.work > stage.size for host in hosts):
            return _is_cheap_table(stage, hosts)
        if len(hosts) == 1 or _rounds_to_half(stage):
            return len(hosts) == 1
        streamed = {operand for operand in stage.operands if operand.size >= stage.size}
        cost = repeated_cost[stage] + algebra.cost(stage.body)
        return len(hosts) <= _MOST_REPEATS and len(streamed) <= 1 and cost <= _MOST_REPEATED_COST

    for value in reversed(topological(roots)):
        if not isinstance(value, Computed):
            stored.update(value.operands)
            continue
        if isinstance(value, Scatter):
            stored.add(value.base)
        own_sites: list[_Site] = [(value, ())]
        if (
            isinstance(value, Stage)
            and not value.reducer
            and value not in stored
            and is_worthwhile(value)
        ):
            chosen.add(value)
            own_sites = list(sites[value])
        for host, indices in own_sites:
            host_nodes[host] += _node_count(value)
            position = dict(zip(value.axes, indices, strict=False))
            for access in value.reads:
                subscripts = tuple(algebra.substitute(index, position) for index in access.args)
                sites[access.value][host, subscripts] = None
                if len(own_sites) > 1:
                    cost = repeated_cost[value] + algebra.cost(value.body)
                    repeated_cost[access.value] = max(repeated_cost[access.value], cost)
        sites.pop(value, None)
    return _inlined(roots, lambda original, _: original in chosen)
