"""Small networks of convolutions, pools, transposes and the layers between them, in either library.

Their sizes are large enough for channels to be put last, and squares to be turned.
"""

import math
import random
from dataclasses import dataclass

import numpy as np

CHANNELS = (1, 3, 8, 12, 16, 20, 32, 33)
MOST_ELEMENTS = 40_000


@dataclass
class Network:
    """Each layer is a line of Python, which computes `x` from `x`, earlier values and `weights`."""

    lines: list
    shapes: list

    def function(self, lib):
        # A batch norm cancels an earlier bias, whose gradient would be nothing but rounding errors.
        cancels = any("batch_norm" in line for line in self.lines)
        ending = "return x, kept" + ", *(w.sum() for w in weights if w.ndim == 1)" * cancels
        source = "\n    ".join(["def f(x, *weights):", *self.lines, ending])
        exec(source, scope := {"lib": lib, "F": lib.nn.functional})
        return scope["f"]

    def arrays(self, dtype):
        rng = np.random.default_rng(0)
        scales = [1, *(math.prod(shape[1:]) ** -0.5 for shape in self.shapes[1:])]
        return [
            (rng.standard_normal(s) * k).astype(dtype)
            for s, k in zip(self.shapes, scales, strict=True)
        ]

    def __str__(self):
        return "\n".join([str(self.shapes), *self.lines])


class Generator:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.rank = rng.choice([1, 2, 2, 2, 3])
        longest = {1: 70, 2: 15, 3: 6}[self.rank]
        self.shape = [rng.choice([1, 2, 5]), rng.choice(CHANNELS)]
        self.shape += [rng.randint(2, longest) for _ in range(self.rank)]
        self.network = Network([], [tuple(self.shape)])

    def weight(self, *shape):
        self.network.shapes.append(shape)
        return f"weights[{len(self.network.shapes) - 2}]"

    def each_axis(self, *options):
        return tuple(self.rng.choice(options) for _ in range(self.rank))

    def resized(self, channels, sizes):
        shape = [self.shape[0], channels, *sizes]
        if min(shape) < 1 or math.prod(shape) > MOST_ELEMENTS:
            return False
        self.shape = shape
        return True

    def convolution(self):
        rng, inputs = self.rng, self.shape[1]
        windows, strides = self.each_axis(1, 2, 3, 3, 4, 5), self.each_axis(1, 1, 2, 2, 3)
        margins, gaps = self.each_axis(0, 1, 1, 2), self.each_axis(1, 1, 1, 2)
        groups = rng.choice([1, 1, 1, inputs, math.gcd(inputs, 2)])
        outputs = groups * (rng.choice([1, 1, 2]) if groups == inputs > 1 else rng.choice(CHANNELS))
        axes = list(zip(self.shape[2:], windows, strides, margins, gaps, strict=True))
        if rng.random() < 0.3:
            name, pair = "conv_transpose", (inputs, outputs // groups)
            sizes = [(n - 1) * s - 2 * p + d * (k - 1) + 1 for n, k, s, p, d in axes]
        else:
            name, pair = "conv", (outputs, inputs // groups)
            sizes = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]
        if not self.resized(outputs, sizes):
            return None
        weight, bias = self.weight(*pair, *windows), rng.random() < 0.5 and self.weight(outputs)
        options = f"{strides}, {margins}, dilation={gaps}, groups={groups}"
        return f"F.{name}{self.rank}d(x, {weight}, {bias or None}, {options})"

    def pool(self):
        window, stride = self.rng.choice([(2, 2), (3, 2), (3, 1), (2, 1)])
        margin, kind = self.rng.choice([0, window // 2]), self.rng.choice(["max", "avg"])
        sizes = [(n + 2 * margin - window) // stride + 1 for n in self.shape[2:]]
        if min(self.shape[2:]) >= window and self.resized(self.shape[1], sizes):
            return f"F.{kind}_pool{self.rank}d(x, {window}, {stride}, {margin})"
        return None

    def adaptive_pool(self):
        sizes = self.each_axis(1, 2, 3, 5)
        kind = self.rng.choice(["max", "avg"])
        return (
            self.resized(self.shape[1], sizes) and f"F.adaptive_{kind}_pool{self.rank}d(x, {sizes})"
        )

    def norm(self):
        channels = self.shape[1]
        if math.prod(self.shape[2:]) < 8:
            return None
        return self.rng.choice([
            lambda: f"F.batch_norm(x, None, None, {self.weight(channels)}, None, True)",
            lambda: f"F.group_norm(x, {math.gcd(channels, 4)}, {self.weight(channels)})",
            lambda: "x.softmax(1)",
            lambda: "x * x.mean(-1, True)",
            lambda: "x.cumsum(-1) / 4",
        ])()  # fmt: skip

    def elementwise(self):
        return self.rng.choice(
            ["x.tanh()", "F.silu(x) + x", f"x * {self.weight(*self.shape[1:])} * 9"]
        )

    def movement(self):
        rng, (_, channels, *sizes) = self.rng, self.shape
        return rng.choice([
            lambda: self.resized(2 * channels, sizes) and "lib.cat([x, x.sin()], 1)",
            lambda: self.resized(channels, [*sizes[:-1], 2 * sizes[-1]]) and "lib.cat([x, -x], -1)",
            lambda: self.resized(channels, [*sizes[:-1], sizes[-1] - 1]) and "x[..., 1:]",
            lambda: self.resized(channels, [*sizes[:-1], sizes[-1] + 3]) and "F.pad(x, (1, 2))",
            lambda: self.resized(sizes[-1], [*sizes[:-1], channels]) and "x.transpose(1, -1)",
            lambda: self.resized(channels, [2 * n for n in sizes]) and "F.interpolate(x, None, 2.0)",
            lambda: f"x.roll(3, {rng.choice([1, -1])}).flip(-1)",
            lambda: "x[:, lib.arange(x.shape[1]) * 5 % x.shape[1]]",
        ])()  # fmt: skip

    def linear(self):
        inputs, outputs = self.shape[1], self.rng.choice(CHANNELS)
        if not self.resized(outputs, self.shape[2:]):
            return None
        return f"F.linear(x.transpose(1, -1), {self.weight(outputs, inputs)}).transpose(1, -1)"

    def generate(self):
        rng, lines = self.rng, self.network.lines
        kinds = [self.convolution] * 4 + [self.pool, self.movement] * 2
        kinds += [self.adaptive_pool, self.norm, self.elementwise, self.linear]
        count = rng.randint(1, 4)
        while len(lines) < count:
            if line := rng.choice(kinds)():
                lines.append(f"x = {line}")
        lines.insert(rng.randint(1, count), "kept = x.square()")
        return self.network


def network(seed):
    return Generator(seed).generate()
