"""Seeded sums of products of many factors, with windows, bounds and differences, alone and in chains."""

import random

import numpy as np

import eingrad as eg


def batch_of_products(seed):
    """An einsum of two operands, each with its axes in any order, and arrays for it."""
    rng = random.Random(seed)
    batch, rows, columns, depth = (
        names[: rng.randint(least, 2)]
        for names, least in (("ab", 0), ("ij", 1), ("mn", 1), ("pq", 1))
    )
    sizes = {name: rng.choice([2, 3, 5, 9, 17]) for name in batch + rows + columns + depth}
    left, right, result = (
        "".join(rng.sample(names, len(names)))
        for names in (batch + rows + depth, batch + depth + columns, batch + rows + columns)
    )
    numbers = np.random.default_rng(seed)
    arrays = [numbers.standard_normal([sizes[name] for name in names]) for names in (left, right)]
    return f"{left},{right}->{result}", arrays


def network(seed, waves=False):
    """Its source, the function, and arrays for it. `waves` are factors that use an index as a number."""
    rng = random.Random(seed)
    sizes = {name: rng.choice([1, 2, 3, 5, 8, 17]) for name in "abcdef"[: rng.randint(3, 6)]}
    shapes, lines = [], []

    def factor(names):
        own = rng.sample(names, rng.randint(1, min(3, len(names))))
        subscripts, shape = list(own), [sizes[name] for name in own]
        if rng.random() < 0.25 and (others := sorted(set(names) - set(own))):
            other, step = rng.choice(others), rng.choice([1, 1, 2])
            subscripts[0] = f"{step} * {own[0]} + {other}"
            shape[0] = step * (shape[0] - 1) + sizes[other]
        shapes.append(shape)
        return f"x[{len(shapes) - 1}][{', '.join(subscripts)}]"

    def stage(name, earlier):
        axes = rng.sample(sorted(sizes), rng.randint(0, min(3, len(sizes) - 1)))
        summed = [k for k in sizes if k not in axes and (k in earlier[1] or rng.random() < 0.7)]
        summed = summed or [next(k for k in sizes if k not in axes)]
        factors = [factor(axes + summed) for _ in range(rng.randint(1 if earlier[0] else 2, 4))]
        factors += [f"{earlier[0]}[{', '.join(earlier[1]) or '()'}]"] * bool(earlier[0])
        if rng.random() < 0.3:
            factors[0] = f"({factors[0]} - {factor(axes + summed)})"
        factors += rng.choice([[], [], ["-0.5"], [factors[0]]])
        if waves:
            phase = rng.choice([factor(axes + summed), f"x[0][{'0, ' * len(shapes[0])}]"])
            factors.append(f"eg.cos({phase} * {rng.choice(summed)} + {rng.choice(axes + summed)})")
        rng.shuffle(factors)
        own = ", ".join(summed)
        bound = f", where=lambda {own}: {summed[0]} <= {rng.choice(axes + summed)}" * (
            rng.random() < 0.25
        )
        total = f"eg.sum(lambda {own}: {' * '.join(factors)}, {[sizes[k] for k in summed]}{bound})"
        lines.append(
            f"{name} = eg.compute(lambda {', '.join(axes)}: {total}, {[sizes[k] for k in axes]})"
        )
        return name, axes

    last = "", []
    for k in range(rng.choice([1, 1, 2, 3])):
        last = stage(f"y{k}", last)
    source = "\n    ".join(["def f(*x):", *lines, f"return {last[0]}"])
    exec(source, scope := {"eg": eg})
    numbers = np.random.default_rng(seed)
    return source, scope["f"], [numbers.standard_normal(shape) for shape in shapes]
