"""Learning-rate schedules."""

from __future__ import annotations

import math


def warmup_cosine(step: int, steps: int, warmup: int, peak: float, final: float) -> float:
    """The rate for step `step`, from 0, of `steps`: a straight rise to `peak`, then a cosine to `final`."""
    if step < warmup:
        return peak * (step + 1) / warmup
    progress = min((step - warmup) / max(steps - warmup, 1), 1)
    return final + (peak - final) * (1 + math.cos(math.pi * progress)) / 2
