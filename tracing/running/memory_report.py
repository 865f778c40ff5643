"""Says what a program needs its memory for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from ...base.errors import in_bytes
from ...dsl.ir.values import Value
from ...graph.planning.plan import Plan, Storage

_MOST_LINES = 5


def largest_tensors(plan: Plan) -> str:
    """List, by the line that makes them, the largest of the tensors that exist at the program's peak."""
    sizes: Counter[tuple[str, int, str]] = Counter()
    alike: dict[tuple[str, int, str], list[Value]] = {}
    for value in _at_peak(plan):
        origin = value.origin
        sizes[key := (origin.file, origin.line, origin.label)] += value.nbytes
        alike.setdefault(key, []).append(value)
    lines = ["its largest tensors at one time:"]
    for (file, line, label), size in sizes.most_common(_MOST_LINES):
        values = alike[file, line, label]
        largest = max(values, key=lambda value: value.size)
        count = f"{len(values)}, up to " if len(values) > 1 else ""
        what = f"{label} ({count}{largest.dtype}{list(largest.shape)})"
        lines.append(f'  {in_bytes(size):>10}  {what}, "{file}", line {line}')
    return "\n".join(lines)


def _at_peak(plan: Plan) -> Iterator[Value]:
    first_result = len(plan.computation.inputs)
    inner: dict[Storage, Value] = {}
    for value, stretch in plan.storage.items():
        if stretch.external is None or stretch.external >= first_result:
            inner.setdefault(stretch, value)
    changes = [0] * (len(plan.jobs) + 2)
    for stretch in inner:
        if stretch.external is None:
            changes[stretch.first_use] += stretch.nbytes
            changes[stretch.last_use + 1] -= stretch.nbytes
    totals = list(accumulate(changes))
    peak = totals.index(max(totals))
    for stretch, value in inner.items():
        if stretch.external is not None or stretch.first_use <= peak <= stretch.last_use:
            yield value
