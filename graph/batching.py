"""Turns the graph of one instance into that of many, by giving its values a first axis."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from ..base.origin import here
from ..dsl.derive.partials import element_at
from ..dsl.ir import affine, algebra
from ..dsl.ir.dtypes import BOOL
from ..dsl.ir.expr import Expr
from ..dsl.ir.operations import Op, Reducer
from ..dsl.ir.values import (
    Bundle,
    Custom,
    GradientRule,
    Input,
    Part,
    Scan,
    Scatter,
    Scope,
    Stage,
    Value,
    mapped,
    new_scope,
    stage_over,
    topological,
)
from .dependence import dependents_in_step
from .scans.building import make_scan, over_steps, placeholder, view
from .scans.nesting import joined, last_rows, leading_chunks

# The block in which a custom gradient is later traced for one instance of a batch.
Resume = Callable[["Batch"], AbstractContextManager[object]]


def has_rows(new: Value, old: Value) -> bool:
    """Whether `new`, which a batch gave for `old`, differs from instance to instance."""
    return len(new.shape) > len(old.shape)


def repeated(value: Value, size: int) -> Value:
    return view(value, (size, *value.shape), lambda _, *axes: axes)


def over_rows(value: Value, reducer: Reducer) -> Value:
    """Reduce the first axis."""
    row, *axes = value.axes
    total = stage_over(axes, element_at(value, value.axes), reducer, [row], origin=value.origin)
    if total.dtype is value.dtype:
        return total
    return mapped(total, algebra.cast(total.element, value.dtype))


class Batch:
    """Maps the values of one instance to those of `size` instances, which it puts in `scope`.

    Only what depends on a placeholder gets rows. The rest is computed once.
    """

    def __init__(self, size: int, scope: Scope, resume: Resume) -> None:
        self.size, self.scope, self._resume = size, scope, resume
        self._new: ChainMap[Value, Value] = ChainMap()
        self._repeats: dict[Value, Value] = {}
        self._swaps: dict[Value, Value] = {}
        self._steps: dict[Hashable, tuple[Batch, Scan, Input]] = {}

    def instance_of(self, rows: Value) -> Input:
        """Make the placeholder for one of the rows."""
        one = placeholder(rows, sliced=True)
        self._new[one] = rows
        return one

    def given(self, rows: Mapping[Input, Value], scope: Scope, size: int | None = None) -> Batch:
        """A batch that knows these placeholders too."""
        inner = Batch(self.size if size is None else size, scope, self._resume)
        inner._new = self._new.new_child(dict(rows.items()))
        return inner

    def __call__(self, root: Value) -> Value:
        """The value for all instances: with a row for each, or without, if they agree."""
        for value in topological([root], stop=self._new.__contains__):
            if value not in self._new:
                self._new[value] = self._made(value)
        return self._new[root]

    def rows_of(self, value: Value) -> Value:
        """The value with a row for each instance, even if they agree."""
        if has_rows(new := self(value), value):
            return new
        if value not in self._repeats:
            self._repeats[value] = self._placed(repeated(new, self.size), value)
        return self._repeats[value]

    def _anywhere(self, flag: Value) -> Value:
        """Whether a 0-d bool is true in some instance."""
        new = self(flag)
        return self._placed(over_rows(new, Reducer.MAX), flag) if has_rows(new, flag) else new

    def _placed(self, new: Value, old: Value) -> Value:
        return replace(new, scope=self.scope, order=old.order)

    def _has_rows(self, value: Value) -> bool:
        return has_rows(self._new[value], value)

    def _made(self, value: Value) -> Value:
        if all(self._new[operand] is operand for operand in value.operands):
            return value
        new: Value
        if isinstance(value, Part):
            new = self._part(value)
        elif not any(map(self._has_rows, value.operands)):
            new = value.with_operands(self._new.__getitem__)
        elif isinstance(value, Stage):
            new = self._stage(value)
        elif isinstance(value, Scatter):
            new = self._scatter(value)
        elif isinstance(value, Scan):
            new = self._scan(value)
        else:
            assert isinstance(value, Custom)
            new = self._custom(value)
        new.scope, new.order = self.scope, value.order
        return new

    def _element(self, value: Value, row: Expr, subscripts: Sequence[Expr]) -> Expr:
        return algebra.read(
            self._new[value], (row, *subscripts) if self._has_rows(value) else subscripts
        )

    def _stage(self, stage: Stage) -> Stage:
        whole = over_steps(stage, self.size, self._element)
        nest = {
            name: getattr(whole, name) for name in ("shape", "body", "reducer", "extents", "where")
        }
        return replace(stage, index_names=("", *whole.index_names[1:]), scope=self.scope, **nest)

    def _scatter(self, scatter: Scatter) -> Value:
        base = scatter.base
        # A base that was made to stand for no terms has to stay a plain constant.
        if isinstance(base, Stage) and not base.operands and base.scope == scatter.scope:
            base = self._stage(base)
        else:
            base = self.rows_of(base)
        if self.size == 0:
            return replace(base)
        extents = (self.size, *scatter.extents)
        row, *others = affine.variables(extents)
        moved = {old: new for old, new in zip(scatter.variables, others, strict=True) if old.free}

        def redirect(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
            return self._element(node.value, row, args) if node.op is Op.READ else moved.get(node)

        body, where, *indices = algebra.rewrite_all(scatter.expressions, redirect)
        return replace(
            scatter,
            shape=base.shape,
            base=base,
            extents=extents,
            body=body,
            where=where,
            indices=(row, *indices),
            index_names=("", *scatter.index_names),
        )

    def _swapped(self, value: Value) -> Value:
        """Exchange the first two axes, as a scan has its steps first. Twice gives the value itself."""
        if value not in self._swaps:
            first, second, *rest = value.shape
            other = self._placed(
                view(value, (second, first, *rest), lambda a, b, *i: (b, a, *i)), value
            )
            self._swaps |= {value: other, other: value}
        return self._swaps[value]

    def _part(self, part: Part) -> Value:
        bundle = self._new[part.bundle]
        assert isinstance(bundle, Bundle)
        shape = bundle.layouts[part.position][0]
        new = replace(part, bundle=bundle, shape=shape, scope=self.scope)
        is_stacked = isinstance(bundle, Scan) and part.position >= bundle.carries
        return self._swapped(new) if is_stacked and has_rows(new, part) else new

    def _scan(self, scan: Scan) -> Scan:
        """One loop takes all the instances through each step."""
        count, whole_from = scan.carries, scan.carries + scan.sequences
        varying = dependents_in_step(scan, set(filter(self._has_rows, scan.inputs)))
        step, loop, is_needed = self._step(scan, tuple(p in varying for p in scan.params))
        inputs = []
        for k, (param, given) in enumerate(zip(scan.params, scan.inputs, strict=True)):
            new = self.rows_of(given) if param in varying else self._new[given]
            inputs.append(
                self._swapped(new) if param in varying and count <= k < whole_from else new
            )
        results = tuple(
            step.rows_of(result) if k < count and scan.params[k] in varying else step(result)
            for k, result in enumerate(scan.results)
        )
        params, only_if = loop.params, None
        if scan.only_if:  # it runs for all if any needs it
            inputs.append(self._anywhere(scan.inputs[scan.params.index(scan.only_if)]))
            params, only_if = (*params, is_needed), is_needed
        return replace(
            scan,
            inputs=tuple(inputs),
            params=params,
            results=results,
            only_if=only_if,
            identity=loop.identity,
        )

    def _step(self, scan: Scan, varies: tuple[bool, ...]) -> tuple[Batch, Scan, Input]:
        """The copies of one loop get one body, so that they can still run as one."""
        if (key := (scan.identity, varies)) not in self._steps:
            params = tuple(
                replace(param, shape=(self.size, *param.shape)) if is_varying else param
                for param, is_varying in zip(scan.params, varies, strict=True)
            )
            step = self.given(dict(zip(scan.params, params, strict=True)), self.scope)
            self._steps[key] = (
                step,
                replace(scan.renewed(), params=params),
                Input(shape=(), dtype=BOOL),
            )
        return self._steps[key]

    def _custom(self, custom: Custom) -> Custom:
        read = custom.inputs[: custom.arguments + custom.hidden]
        inputs = (*map(self._new.__getitem__, read), *map(self.rows_of, custom.results))
        return replace(custom, inputs=inputs, rule=self._rule(custom))

    def _rule(self, custom: Custom) -> GradientRule:
        """The user's rule is traced for one instance too. A shared argument gets the sum of all."""
        varies = list(map(self._has_rows, custom.inputs[: custom.arguments]))

        def rule(
            arguments: Sequence[Value],
            outputs: Sequence[Value],
            cotangents: Sequence[Value],
            wanted: Sequence[bool],
        ) -> list[Value | None]:
            size = outputs[0].shape[0]  # one that changes may have been given its value since
            with new_scope() as scope, self._resume(batch := self.given({}, scope, size)):
                xs = [
                    batch.instance_of(x) if own else x
                    for x, own in zip(arguments, varies, strict=True)
                ]
                ys, dys = (list(map(batch.instance_of, vs)) for vs in (outputs, cotangents))
                found = [dx and batch.rows_of(dx) for dx in custom.rule(xs, ys, dys, wanted)]
            return [
                dx if own or dx is None else over_rows(dx, Reducer.SUM)
                for dx, own in zip(found, varies, strict=False)
            ]

        return rule


def batched(
    roots: Sequence[Value], rows: Mapping[Input, Value], resume: Resume, chunk: int | None = None
) -> list[Value]:
    """The roots for all instances, given the `rows` that each placeholder is one of.

    With `chunk`, which is less than their number, a scan takes that many instances at a time.
    """
    size = next(iter(rows.values())).shape[0]

    def batch_of(some: Sequence[Value], scope: Scope) -> Batch:
        return Batch(some[0].shape[0], scope, resume).given(
            dict(zip(rows, some, strict=True)), scope
        )

    if chunk is None:
        with new_scope() as scope:
            return list(map(batch_of(list(rows.values()), scope), roots))
    count, rest = divmod(size, chunk)
    chunks = [leading_chunks(x, count, chunk) for x in rows.values()]
    with new_scope() as scope:
        sliced = {placeholder(x, sliced=True): x for x in chunks}
        batch = batch_of(list(sliced), scope)
        varying = [root for root in roots if batch(root) is not root]
        results = list(map(batch.rows_of, varying))
    stacks = [make_scan({}, sliced, results, count, False, here())]
    if rest != 0:
        with new_scope() as scope:
            batch = batch_of([last_rows(x, rest) for x in rows.values()], scope)
            stacks.append(list(map(batch.rows_of, varying)))
    found = dict(zip(varying, map(joined, *stacks), strict=True))
    return [found.get(root, root) for root in roots]
