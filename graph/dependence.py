"""Which values depend on some others. The results of a scan are told apart."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from operator import attrgetter

from ..dsl.ir.values import Part, Scan, Value, topological

# The operands through which a value can depend on anything.
Links = Callable[[Value], Sequence[Value]]
_ALL: Links = attrgetter("operands")


def dependents(roots: Sequence[Value], sources: Iterable[Value], links: Links = _ALL) -> set[Value]:
    """The sources, and all that the roots need which depends on one."""
    found = set(sources)
    steps: dict[Value, set[Value]] = {}
    for value in topological(roots):
        if found.isdisjoint(links(value)):
            continue
        if isinstance(value, Scan):
            steps[value] = dependents_in_step(value, found, links)
        elif isinstance(value, Part) and isinstance(scan := value.bundle, Scan):
            own = scan.params if value.position < scan.carries else scan.results
            if own[value.position] not in steps[scan]:
                continue
        found.add(value)
    return found


def dependents_in_step(scan: Scan, sources: Container[Value], links: Links = _ALL) -> set[Value]:
    """The scan's parameters, and the values of its body, that depend on a source in some step."""
    params = {p for p, given in zip(scan.params, scan.inputs, strict=True) if given in sources}
    while True:
        found = dependents(scan.results, params, links)
        carries = zip(scan.params[: scan.carries], scan.results, strict=False)
        more = {carry for carry, result in carries if result in found} - params
        if not more:
            return found
        params |= more
