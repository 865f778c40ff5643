"""What a kernel would cost on a machine that is not at hand."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Estimate:
    """Of one launch. `seconds` is the least that its operations and bytes allow, and no measurement."""

    operations: int
    bytes: int
    occupancy: (
        float | None
    )  # the share of the threads that the machine can hold; None for a library's
    seconds: float
