"""Times random products of two tensors, with their axes in any order, against `torch.einsum`.

With `--fit`, it times several forms of each instead, and prints the weights that explain those times
best, for `graph/passes/layouts/product_costs.py`.
"""

import argparse
import math
import random
import statistics
import time
from unittest import mock

import numpy as np
import torch
from peak import peak_flops
from sweep import SETTLE_SECONDS, keep_freed_memory, median_seconds

import eingrad as eg
from eingrad.graph.passes.layouts import channels, products
from eingrad.graph.passes.layouts.product_costs import WEIGHTS
from eingrad.schedules.machine import host
from eingrad.tools.rehearsal import Rehearsal

LENGTHS = (3, 4, 5, 7, 8, 8, 12, 16, 16, 20, 24, 32, 32, 48, 50, 64, 64, 100, 128, 256, 300, 512)
GROUP_SIZES = ((0, 0, 1, 1, 2), (1, 1, 2, 2), (1, 1, 2), (1, 1, 2, 2))


def drawn(seed):
    """An equation and its operands, with 3 to 300 million terms."""
    rng = random.Random(seed)
    while True:
        letters = iter("abcdefgh")
        batch, rows, columns, depth = (
            [next(letters) for _ in range(rng.choice(sizes))] for sizes in GROUP_SIZES
        )
        lengths = {name: rng.choice(LENGTHS) for name in batch + rows + columns + depth}
        tensors = [
            rng.sample(names, len(names))
            for names in (batch + rows + depth, batch + columns + depth, batch + rows + columns)
        ]
        shapes = [[lengths[name] for name in names] for names in tensors]
        if 3e6 < math.prod(lengths.values()) < 3e8 and max(map(math.prod, shapes)) < 1.5e6:
            return "{},{}->{}".format(*map("".join, tensors)), list(map(torch.randn, shapes[:2]))


def speed(equation, a, b):
    program, ours = eg.jit(lambda x, y: eg.einsum(equation, x, y)), (eg.tensor(a), eg.tensor(b))
    expected = torch.einsum(equation, a, b)
    assert (torch.from_dlpack(program(*ours)) - expected).norm() < 1e-5 * expected.norm()
    turns = []
    for call in (lambda: program(*ours), lambda: torch.einsum(equation, a, b).contiguous()) * 2:
        time.sleep(SETTLE_SECONDS)
        turns.append(median_seconds(call))
    return min(turns[1::2]) / min(turns[::2])


def timed_forms(seed):
    """What each weight counts in some forms of a product, and their seconds. The first is as written."""
    equation, operands = drawn(seed)
    arguments = tuple(map(eg.tensor, operands))
    rehearsal, stages = Rehearsal(lambda x, y: eg.einsum(equation, x, y), arguments, {}), []
    with mock.patch.object(channels, "in_best_form", lambda stage, *_: stages.append(stage)):
        rehearsal.plan({})
    forms = list(products.forms_of(*stages))
    with mock.patch.dict(WEIGHTS, zip(WEIGHTS, np.eye(len(WEIGHTS)), strict=True)):
        counts = np.array([form.cost for form in products.forms_of(*stages)])
    ranked = sorted(range(len(forms)), key=lambda k: forms[k].cost)
    chosen = sorted({0, *ranked[:3], *random.Random(seed).choices(ranked, k=4)})
    programs = []
    for form in (forms[k] for k in chosen):

        def forced(stage, copies, _, form=form):
            return products.in_form(stage, form, copies)

        with mock.patch.object(channels, "in_best_form", forced):
            programs.append(rehearsal.build({}))
    return counts[chosen], [own.total for own in rehearsal.timings_in_turns(programs, 0.1, 5)]


def fit(seeds):
    """Least squares in the logarithms. Errors that all forms of a product share count for little."""
    from scipy.optimize import least_squares

    per_second, old = peak_flops() / 2, np.array(list(WEIGHTS.values()))
    cases = [(counts, per_second * np.array(times)) for counts, times in map(timed_forms, seeds)]

    def errors(logs):
        each = [np.log(counts @ np.exp(logs) / costs) for counts, costs in cases]
        return np.concatenate([*(e - 0.7 * e.mean() for e in each), 0.05 * (logs - np.log(old))])

    new = np.exp(least_squares(errors, np.log(old), loss="soft_l1", f_scale=0.15).x)
    print({name: float(f"{weight:.2g}") for name, weight in zip(WEIGHTS, new, strict=True)})
    for title, weights in (("as written", 0 * old), ("now", old), ("fitted", new)):
        losses = (costs[np.argmin(counts @ weights)] / costs.min() for counts, costs in cases)
        print(f"{title}: {statistics.geometric_mean(losses):.2f} times the best form's time")


def compare(seeds):
    keep_freed_memory()
    torch.set_num_threads(host().threads)
    rows = sorted(
        (speed(equation, a, b), equation, [*a.shape], [*b.shape])
        for equation, (a, b) in map(drawn, seeds)
    )
    for ratio, *case in rows[:10]:
        print(f"{ratio:5.2f}", *case)
    mean = statistics.geometric_mean(row[0] for row in rows)
    print(f"{mean:5.2f} in geometric mean, on {host().name} with {host().threads} threads")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--fit", action="store_true")
    options = parser.parse_args()
    (fit if options.fit else compare)(range(options.first, options.first + options.count))


if __name__ == "__main__":
    main()
