"""A cost model over a kernel's choices, which learns from the few dozen trials that seconds allow.

The values of a choice lie in a row, and each step away from the default changes the time by a factor
of its own. All figures are logarithms of such factors.
"""

from __future__ import annotations

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ..dsl.ir.primitives import Array
from .choices import Options

Picks = Sequence[int]  # for each choice, the position of its value


class Tendency(NamedTuple):
    """What is usual for a step down and for a step up, and how far kernels differ in that."""

    down: float = 0.02
    up: float = 0.02
    spread: float = 0.06


# Judged from timings on Zen 5, as `benchmarks/choices.py` takes them. They only order the trials.
TENDENCIES = {
    "tile_rows": Tendency(0.02, 0.1, 0.06),
    "tile_vectors": Tendency(0.03, 0.03, 0.09),
    "pack_left": Tendency(-0.03, 0.06, 0.09),
    "pack_right": Tendency(-0.03, 0.02, 0.06),
    "cells": Tendency(0.15, 0, 0.15),
    "vector_axis": Tendency(0.05, 0.05, 0.12),
    "vectors": Tendency(0.005, 0, 0.04),
    "tile_points": Tendency(0, 0, 0.05),
    "depth_block": Tendency(0, 0, 0.02),
    "block_rows": Tendency(0.005, 0, 0.025),
    "cache_eighths": Tendency(0, 0, 0.012),
    "row_block": Tendency(0.015, 0, 0.015),
    "unroll": Tendency(0, 0.005, 0.02),
    "prefetch_depths": Tendency(0, 0, 0.012),
    "prefetch_outputs": Tendency(-0.005, 0, 0.015),
    "prefetch_sums": Tendency(0, 0, 0.012),
    "left_ahead": Tendency(0.02, 0.005, 0.02),
    "right_ahead": Tendency(0.02, 0.002, 0.02),
}
_NOISE = 0.015
# Factors that are large do not multiply well, so a trial that lost by much says little about the rest.
_NOISE_PER_LOSS, _WORST = 0.15, 0.4
_QUANTILES = np.array([NormalDist().inv_cdf((k + 0.5) / 64) for k in range(64)])


class Effects:
    """A normal distribution over all steps' factors, given the trials so far."""

    def __init__(self, options: Options) -> None:
        means, spreads, taken = [], [], []
        for number, (name, (default, *others)) in enumerate(options.items()):
            usual = TENDENCIES.get(name.rpartition(".")[2], Tendency())
            for end in others:
                means.append(usual.down if end < default else usual.up)
                spreads.append(usual.spread)
                beyond = [(value - end) * (end - default) >= 0 for value in (default, *others)]
                taken.append((number, beyond))
        # For each choice and each of its values, the steps that lead there. The last is the base time.
        self._steps = [np.zeros((len(values), len(taken) + 1)) for values in options.values()]
        for step, (number, beyond) in enumerate(taken):
            self._steps[number][:, step] = beyond
        self._prior = np.array([*means, 0]), np.diag(np.array([*spreads, 1]) ** -2.0)
        self._mean, self._covariance = self._prior[0], np.linalg.inv(self._prior[1])
        self._trials: list[tuple[float, Picks]] = []
        self.best: Picks = [0] * len(options)

    def _encoded(self, picks: Picks) -> Array:
        row: Array = np.sum([steps[k] for steps, k in zip(self._steps, picks, strict=True)], axis=0)
        row[-1] = 1
        return row

    def learn(self, trials: Sequence[tuple[float, Picks]]) -> None:
        """Each is a time in seconds, and its picks."""
        self._trials += trials
        least, self.best = min(self._trials)
        losses = np.minimum(np.log([seconds / least for seconds, _ in self._trials]), _WORST)
        x = np.array([self._encoded(picks) for _, picks in self._trials])
        weighed = x.T / (_NOISE + _NOISE_PER_LOSS * losses) ** 2
        mean, precision = self._prior
        self._covariance = np.linalg.inv(weighed @ x + precision)
        self._mean = self._covariance @ (weighed @ losses + precision @ mean)

    def _expected_gains(self, changes: Array) -> Array:
        """A change that loses is not kept, and so counts as no gain."""
        spreads = np.sqrt(((changes @ self._covariance) * changes).sum(1))
        outcomes = (changes @ self._mean)[:, None] + spreads[:, None] * _QUANTILES
        gains: Array = np.maximum(-outcomes, 0).mean(1)
        return gains

    def promise(self, candidates: Sequence[Picks]) -> Array:
        """What each may be expected to gain over the best trial."""
        rows = np.array([self._encoded(picks) for picks in candidates])
        return self._expected_gains(rows - self._encoded(self.best))

    def promise_of_values(self) -> list[Array]:
        """The same for each value of each choice, if it alone were changed."""
        pairs = zip(self._steps, self.best, strict=True)
        return [self._expected_gains(steps - steps[k]) for steps, k in pairs]
