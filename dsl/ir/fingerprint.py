"""A digest of what values compute, which is the same in every process and ignores all names."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

from .algebra import conjuncts
from .expr import walk
from .operations import Op
from .values import Bundle, Computed, Custom, Part, Scan, Scatter, Sizes, Stage, Value, topological


def fingerprint(given: Sequence[Value], computed: Sequence[Value], layout: object = None) -> str:
    """`computed` lists operands first. `layout` adds whatever else should tell two apart."""
    lines = (*_lines(given, computed), repr(layout))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:32]


def graph_fingerprint(
    inputs: Sequence[Value], roots: Sequence[Value], layout: object = None
) -> str:
    computed = [
        value for value in topological(roots) if value.operands or isinstance(value, Computed)
    ]
    number = {value: k for k, value in enumerate((*inputs, *computed))}
    return fingerprint(inputs, computed, ([number[root] for root in roots], layout))


def _lines(given: Sequence[Value], computed: Sequence[Value]) -> Iterator[str]:
    number = {value: k for k, value in enumerate((*given, *computed))}
    roots = [e for value in computed if isinstance(value, Computed) for e in value.expressions]
    nodes = {node: k for k, node in enumerate(walk(*roots))}
    for node in nodes:
        detail: Any = number[node.value] if node.op is Op.READ else node.value
        detail = detail[:2] if node.op is Op.VAR else detail  # all have one role
        yield f"{node.op} {node.dtype} {detail} {[nodes[arg] for arg in node.args]}"
    for value in number:
        yield f"{value.dtype} {value.shape}"
        if isinstance(value, Sizes):
            yield f"{[tuple(symbol) for symbol in value.symbols]}"
    for value in computed:
        if isinstance(value, Computed):
            base = number[value.base] if isinstance(value, Scatter) else None
            yield f"{value.reducer} {value.extents} {base} {[nodes[e] for e in value.expressions]}"
            if isinstance(value, Stage) and (terms := conjuncts(value.zeroed)):
                yield f"zeroed {[nodes[term] for term in terms]}"
        elif isinstance(value, Part):
            yield f"{number[value.bundle]}.{value.position}"
        elif isinstance(value, Bundle):
            yield f"{[number[operand] for operand in value.inputs]}"
        if isinstance(value, Scan):
            form = value.carries, value.sequences, value.length, value.reverse
            yield graph_fingerprint(value.params, value.results, form)
        elif isinstance(value, Custom):
            yield f"{len(value.results)}"
