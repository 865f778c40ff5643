"""Runs a generated program in eingrad, and compares outcomes. Nothing here needs PyTorch."""

import itertools

import numpy as np

import eingrad as eg

CALLS = 3


def numbers(seed, shape, dtype, below=None):
    """In a type that both libraries round to `dtype` alike."""
    rng = np.random.default_rng(seed)
    if "float" in dtype:
        return np.asarray(
            rng.standard_normal(shape), "float64" if dtype == "float64" else "float32"
        )
    low, high = (0, below) if below else (-9, 10)
    return np.asarray(rng.integers(low, high, shape))


class Eingrad:
    """eingrad as a program's `lib`. It can run the program from the start again, with no new trace."""

    def __init__(self, program, device):
        self.device, self.initial, self.optimizers = device, [], []
        self.state, self.call = program(self)

    def __getattr__(self, name):
        return getattr(eg, name)

    def data(self, seed, shape, dtype, below=None, requires_grad=False):
        self.initial.append(eg.tensor(numbers(seed, shape, dtype, below), dtype).numpy())
        return eg.tensor(self.initial[-1], device=self.device)

    def optimizer(self, kind, params, **settings):
        self.optimizers.append(getattr(eg.optim, kind)(params, **settings))
        return self.optimizers[-1]

    def outcome(self):
        for x, initial in zip(self.state, self.initial, strict=True):
            x.assign(initial)
        for optimizer in self.optimizers:
            for x in itertools.chain(*(state.values() for state in optimizer.state.values())):
                x.assign(0)
        return [[x.numpy() for x in (*self.call(), *self.state)] for _ in range(CALLS)]


def difference(actual, expected, tolerance):
    """Where two outcomes first differ, in words; None if they agree."""
    for call, arrays in enumerate(zip(actual, expected, strict=True), 1):
        for position, (a, b) in enumerate(zip(*arrays, strict=True)):
            what = f"call {call}, tensor {position} of the results and then the state"
            if (a.shape, a.dtype) != (b.shape, b.dtype):
                return f"{what}: {a.dtype} {a.shape}, not {b.dtype} {b.shape}"
            is_right = a == b
            if "float" in b.dtype.name:
                a, b = a.astype(np.float64), b.astype(np.float64)
                is_right = np.abs(a - b) <= tolerance * np.abs(b).max(initial=1)
            if not is_right.all():
                first = tuple(np.argwhere(~is_right)[0].tolist())
                count = f"{np.sum(~is_right)} of {b.size} differ"
                return f"{what}: {count}; at {first} it is {a[first]}, not {b[first]}"
    return None
