"""Takes out of a scan the products that need not wait for its carries, and runs each once for all steps.

Those with weights that all steps share go before the loop, and the gradients of such weights after it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ...dsl.ir import affine, algebra
from ...dsl.ir.contraction import find_contraction
from ...dsl.ir.expr import Expr, Role, make
from ...dsl.ir.kernel import Step
from ...dsl.ir.lengths import capacity
from ...dsl.ir.operations import Op, Reducer
from ...dsl.ir.values import Input, Part, Scan, Stage, Value, mapped, stage_over, topological
from ..network import rebuilt
from ..scans.building import over_steps, placeholder
from .inlining import inline_views
from .simplify import drop_gradient_forms, merge_equal_values, share_scans

_MOST_GROWTH = 8  # how many times what a step reads and carries may be stored for each step instead
_MOST_HOISTED = 4  # times the carries, as the gates of a recurrent layer are


def move_out_of_scans(roots: Sequence[Value]) -> list[Value]:
    order = topological(roots)
    used: dict[Value, set[int]] = {value: set() for value in order if isinstance(value, Scan)}
    if not used:
        return list(roots)
    for part in (value for value in order if isinstance(value, Part)):
        used[part.bundle].add(part.position)
    parts: dict[Value, dict[int, Value]] = {}

    def visit(original: Value, value: Value) -> Value:
        if isinstance(value, Scan):
            parts[original] = _Motion(value, used[original]).parts()
        return parts[original.bundle][original.position] if isinstance(original, Part) else value

    return rebuilt(roots, visit)


class _Motion:
    """One scan, taken apart. Its results are kept by their old positions."""

    def __init__(self, scan: Scan, used: set[int]) -> None:
        self._scan, self._used = scan, used
        self._sources = dict[Value, Value](zip(scan.params, scan.inputs, strict=True))
        self._sliced = dict[Value, None].fromkeys(scan.params[scan.carries :][: scan.sequences])
        self._carries = dict[int, Value](enumerate(scan.params[: scan.carries]))
        live = sorted(used.union(self._carries))
        body = share_scans(drop_gradient_forms([scan.results[k] for k in live]))
        body = merge_equal_values(inline_views(move_out_of_scans(body)))
        self._results = dict(zip(live, body, strict=True))
        self._room = _MOST_GROWTH * sum(v.nbytes for v in (*self._carries.values(), *self._sliced))

    def parts(self) -> dict[int, Value]:
        totals = {}
        if capacity(self._scan.length) > 1 and not self._scan.only_if:
            totals = self._take_totals()
            self._hoist_products()
        operands = dict.fromkeys(v for terms in totals.values() for t in terms for v in t.operands)
        stacked = [v for v in operands if v not in self._sources or v in self._carries.values()]
        found, stacks = self._rebuilt(stacked)
        for k, terms in totals.items():
            found[k] = self._scan.inputs[k]
            for term in terms:
                total = self._summed(term, dict(zip(stacked, stacks, strict=True)))
                found[k] = mapped(total, algebra.apply(Op.ADD, found[k].element, total.element))
        return found

    def _take_totals(self) -> dict[int, list[Stage]]:
        """Remove each carry that only adds up contractions, and return those."""
        uses = Counter(self._results.values())
        uses.update(v for value in topological(self._results.values()) for v in value.operands)
        totals = {}
        for k, carry in list(self._carries.items()):
            terms = _addends(self._results[k], uses) if uses[self._results[k]] == 1 else []
            products = [term for term in terms if isinstance(term, Stage) and _is_product(term)]
            if uses[carry] != 1 or carry not in terms or not 0 < len(products) == len(terms) - 1:
                continue
            stored = {v for term in products for v in term.operands if v not in self._sources}
            # Storing more than the total for each step would cost more than adding to it.
            if sum(value.nbytes for value in stored) <= min(
                self._room, _MOST_GROWTH * carry.nbytes
            ):
                totals[k] = products
                del self._carries[k], self._results[k]
        return totals

    def _element(
        self, stacks: dict[Value, Value], value: Value, step: Expr, at: Sequence[Expr]
    ) -> Expr:
        if value in stacks or value in self._sliced:
            return algebra.read(stacks.get(value) or self._sources[value], (step, *at))
        return algebra.read(self._sources[value], at)

    def _summed(self, term: Stage, stacks: dict[Value, Value]) -> Stage:
        each = over_steps(term, self._scan.length, lambda *read: self._element(stacks, *read))
        step, *axes = each.axes
        total = stage_over(axes, each.body, Reducer.SUM, (step, *each.reduce_axes), each.where)
        return replace(total, origin=term.origin, order=self._scan.order, name=term.name)

    def _hoist_products(self) -> None:
        """A product of a sequence and shared weights becomes a sequence itself."""
        shared = (
            self._sources.keys()
            - self._sliced.keys()
            - set(self._scan.params[: self._scan.carries])
        )
        free = {*shared, *self._sliced}
        whole: dict[Value, Value] = {}

        def visit(_: Value, value: Value) -> Value:
            if not (isinstance(value, Stage) and free.issuperset(value.operands)):
                return value
            if value.nbytes > self._room:
                return value
            free.add(value)
            each = over_steps(value, self._scan.length, lambda *read: self._element(whole, *read))
            whole[value] = replace(each, order=self._scan.order)
            is_bulky = value.nbytes > _MOST_HOISTED * sum(c.nbytes for c in self._carries.values())
            if is_bulky or shared.isdisjoint(value.operands) or not Step((each,)).contraction:
                return value
            param = placeholder(value)
            self._sources[param], self._sliced[param] = whole[value], None
            free.add(param)
            return param

        self._results = dict(
            zip(self._results, rebuilt(list(self._results.values()), visit), strict=True)
        )

    def _rebuilt(self, stacked: list[Value]) -> tuple[dict[int, Value], list[Value]]:
        """Make the scan of what is still needed. Returns its parts, and the stacks of `stacked`."""
        wanted = [self._results[k] for k in self._results if k in self._used] + stacked
        carried: list[int] = []
        while True:
            needed = set(topological([*wanted, *(self._results[k] for k in carried)]))
            more = [k for k, carry in self._carries.items() if carry in needed or k in self._used]
            if more == carried:
                break
            carried = more
        sliced = [param for param in self._sliced if param in needed]
        rest = self._scan.params[self._scan.carries + self._scan.sequences :]
        params = [
            *map(self._carries.__getitem__, carried),
            *sliced,
            *(p for p in rest if p in needed or p is self._scan.only_if),
        ]
        outputs = {k: result for k, result in self._results.items() if k not in self._carries}
        stacks = list(dict.fromkeys((*outputs.values(), *stacked)))
        parts = replace(
            self._scan.renewed(),
            order=self._scan.order,
            inputs=tuple(map(self._sources.__getitem__, params)),
            params=tuple(param for param in params if isinstance(param, Input)),
            results=(*map(self._results.__getitem__, carried), *stacks),
            carries=len(carried),
            sequences=len(sliced),
        ).parts()
        parts = [replace(part, order=self._scan.order) for part in parts]
        stack_of = dict(zip(stacks, parts[len(carried) :], strict=True))
        found = dict(zip(carried, parts, strict=False)) | {
            k: stack_of[v] for k, v in outputs.items()
        }
        return found, [stack_of[value] for value in stacked]


def _is_product(stage: Stage) -> bool:
    """Whether it is a sum of products, or an outer product, that all steps together make a contraction."""
    step = affine.variable(0, 2, Role.SPARE)
    accesses = [make(Op.READ, (step, *e.args), e.dtype, e.value) for e in stage.reads]
    is_sum = stage.reducer in (Reducer.SUM, Reducer.NONE) and stage.body.op is Op.MUL
    return is_sum and bool(find_contraction(stage.axes, (step, *stage.reduce_axes), accesses))


def _addends(value: Value, uses: Counter[Value]) -> list[Value]:
    """The values whose sum it is, through the additions that nothing else reads."""
    if not (isinstance(value, Stage) and not value.reducer and value.body.op is Op.ADD):
        return [value]
    sides = [side.value for side in value.body.args if side.op is Op.READ]
    if [side.element for side in sides] != list(value.body.args) or sides[0] is sides[1]:
        return [value]
    if any(side.shape != value.shape for side in sides):
        return [value]
    return [
        term for side in sides for term in (_addends(side, uses) if uses[side] == 1 else [side])
    ]
