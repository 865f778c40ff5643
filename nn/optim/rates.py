"""Learning-rate schedules."""

from __future__ import annotations

import math


def warmup_cosine(step: int, steps: int, warmup: int, peak: float, final: float) -> float:
    """Give the learning rate of `step`, counted from 0, in a run of `steps`.

    It rises in a straight line to `peak` over `warmup` steps, and then falls to `final` as a cosine.

    >>> [optim.warmup_cosine(step, steps=4, warmup=2, peak=1.0, final=0.0) for step in range(5)]
    [0.5, 1.0, 1.0, 0.5, 0.0]
    """
    if step < warmup:
        return peak * (step + 1) / warmup
    progress = min((step - warmup) / max(steps - warmup, 1), 1)
    return final + (peak - final) * (1 + math.cos(math.pi * progress)) / 2
