"""Generated whole programs, and the check that they give PyTorch's results over a few calls.

`python tests/programs.py 17` prints the program of seed 17.
"""

import itertools
import random
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from instruction_sets import targets
from program_grammar import Generator
from program_runs import CALLS, Eingrad, difference, numbers

from eingrad.runtime.foreign import as_array

# Of the largest element, by the narrowest float that a program names.
TOLERANCE = {"bfloat16": 4e-2, "float16": 5e-3, "float32": 1e-4, "": 1e-10}
LARGEST_RESULT = 1e4
NUDGE = 4  # in units in the last place


class Torch:
    """PyTorch as a program's `lib`. A `nudge` of 1 or -1 moves its floats a little, each way."""

    def __init__(self, nudge=0):
        self.nudge = nudge

    def __getattr__(self, name):
        return getattr(torch, name)

    def data(self, seed, shape, dtype, below=None, requires_grad=False):
        x = torch.tensor(numbers(seed, shape, dtype, below)).to(getattr(torch, dtype))
        if x.is_floating_point() and self.nudge:
            steps = torch.tensor(numbers(seed + 1000, shape, "float64")).sign() * self.nudge
            size = torch.finfo(x.dtype).eps * (NUDGE if x.itemsize > 2 else 1)
            x = (x.double() * (1 + steps * size)).to(x.dtype)
        return x.requires_grad_(requires_grad)

    def jit(self, f):
        # With copies saved, a later write does not spoil the backward pass.
        def with_copies_saved(*args):
            with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.clone, lambda x: x):
                return f(*args)

        return with_copies_saved

    def gradients(self, y, xs):
        return torch.autograd.grad(y, xs, materialize_grads=True)

    def optimizer(self, kind, params, **settings):
        optimizer = getattr(torch.optim, kind)(params, **settings)

        def step(grads):
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            optimizer.step()

        return SimpleNamespace(step=step)

    def outcome(self, program):
        """For each call, the results and then the tensors that outlive it."""
        state, call = program(self)
        arrays = []
        for _ in range(CALLS):
            arrays.append([np.array(as_array(x.detach())) for x in (*call(), *state)])
            for x in state:
                if not x.is_leaf:  # the next call's gradients stop here
                    x.detach_()
        return arrays


@dataclass
class Program:
    """The source defines `program(lib)`."""

    source: str
    seed: int | None = None

    def __post_init__(self):
        exec(self.source, scope := {})
        self.function = scope["program"]
        self.tolerance = next(limit for name, limit in TOLERANCE.items() if name in self.source)
        self.expected = Torch().outcome(self.function)

    @classmethod
    def generated(cls, seed):
        rng = random.Random(seed)
        while True:
            try:
                program = cls(Generator(rng, Torch()).source(), seed)
                if program.is_stable():
                    return program
            except RuntimeError:  # PyTorch refuses it as a whole
                continue

    def is_stable(self):
        """Whether rounding alone cannot make a right result look wrong."""
        floats = (x for x in itertools.chain(*self.expected) if "float" in x.dtype.name)
        return all(np.abs(x.astype(float)).max() < LARGEST_RESULT for x in floats) and not any(
            difference(Torch(nudge).outcome(self.function), self.expected, self.tolerance / 2)
            for nudge in (1, -1)
        )

    def check(self, device="cpu", contexts=None):
        """In each of the contexts. On a CPU, by default, those compile for every instruction set."""
        try:
            ours = Eingrad(self.function, device)
            for context in contexts or targets(device, self.seed or 0):
                with context:
                    if fault := difference(ours.outcome(), self.expected, self.tolerance):
                        raise AssertionError(fault)
        except Exception as error:
            error.add_note(self.script(device))
            raise

    def script(self, device="cpu"):
        return (
            f"# Seed {self.seed}. Run this with tests/ on PYTHONPATH.\n"
            "from programs import Program\n\n"
            f"Program('''\n{self.source}''', {self.seed}).check({device!r})\n"
        )


if __name__ == "__main__":
    print(Program.generated(int(sys.argv[1])).script())
