"""Finds slow corners: times every operator and layer against PyTorch eager, forward and backward.

Sizes and layouts are drawn from a seed, small and large. The results must agree. A call's *limit* is
the longer of its products at the machine's peak, and its inputs and results at the bandwidth of a copy
of that size.
"""

import argparse
import ctypes
import itertools
import json
import math
import re
import statistics
import sys
import time
import warnings
import zlib
from collections import defaultdict
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for the operators' records

import numpy as np
import torch
from operator_records import Record, bound
from peak import copy_bandwidth, peak_flops
from rich.console import Console
from rich.table import Table
from sweep_cases import CASES, Sizes

import eingrad as eg
from eingrad.graph.pipeline import make_plan
from eingrad.schedules.machine import host
from eingrad.tracing.trees import leaves_of

TURN_SECONDS, TURNS = 0.02, 2
TOGETHER = 16  # calls that are timed in one library's turn
SETTLE_SECONDS = 0.2  # idle thread pools spin for a while before they sleep
TRANSPOSED_SHARE = 0.15  # of the calls: their first array is given as a transposed view
TOLERANCES = {"float32": 2e-3, "float64": 1e-9, "bfloat16": 3e-2}  # of the norm of a result
CONTIGUOUS_ONLY = {"view", "nll_loss"}  # in PyTorch
RANDOM = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"}


@dataclass
class Timing:
    kind: str
    call: str
    is_large: bool
    limit: float
    ours: float = math.inf
    theirs: float = math.inf

    @property
    def speed(self):
        return self.theirs / self.ours


def _modules(name, options):
    """The layer in each library, with the same weights."""
    torch.manual_seed(0)
    ours, theirs = (getattr(lib.nn, name)(*options.args, **options.kwargs) for lib in (eg, torch))
    ours.load_state_dict({key: x.numpy() for key, x in theirs.state_dict().items()})
    return ours, theirs


def _transposing(f):
    return lambda first, *others: f(first.transpose(-1, -2), *others)


class Pair:
    """One drawn call, forward and backward, in both libraries."""

    def __init__(self, case, seed, is_large):
        number = [c for c in CASES if c.name == case.name].index(case)
        rng = np.random.default_rng([seed, zlib.crc32(case.name.encode()), number, is_large])
        self.case, self.is_large = case, is_large
        call, record, weights = case.call(Sizes(rng, is_large)), case.record, ([], [])
        if record is None:
            modules = _modules(case.name, call[0])
            call, record = call[1], Record(*modules, ())
            weights = [[x for _, x in sorted(m.named_parameters())] for m in modules]
        ours, theirs, arrays = bound(record, call, dtype=getattr(torch, case.dtype))
        self.text = f"{case.name}({_described(call)})"
        self.text += f" {case.dtype}" * (case.dtype != "float32")
        is_transposed = rng.random() < TRANSPOSED_SHARE and case.name not in CONTIGUOUS_ONLY
        if is_transposed and arrays and arrays[0].ndim > 1:
            arrays[0] = arrays[0].transpose(-1, -2).contiguous()
            ours, theirs, self.text = _transposing(ours), _transposing(theirs), f"{self.text} .mT"

        trained = [k for k, x in enumerate(arrays) if x.is_floating_point()]
        inputs = [x.clone().requires_grad_(k in trained) for k, x in enumerate(arrays)]
        results = leaves_of(theirs(*inputs))
        seeded = [k for k, y in enumerate(results) if y.requires_grad]
        seeds = [torch.randn(results[k].shape).to(results[k].dtype) for k in seeded]
        given = {x.untyped_storage().data_ptr() for x in (*inputs, *seeds)}

        def their_results():
            ys = leaves_of(theirs(*inputs))
            wanted = [inputs[k] for k in trained] + weights[1]
            if not seeds:
                return ys, ()
            outputs = [ys[k] for k in seeded]
            return ys, torch.autograd.grad(outputs, wanted, seeds, materialize_grads=True)

        # Inside a program a view costs neither library anything. Alone, both are to make a copy.
        is_view = [x.untyped_storage().data_ptr() in given for x in leaves_of(their_results())]

        def their_step():
            ys, grads = their_results()
            return [
                x.clone(memory_format=torch.contiguous_format) if copies else x.contiguous()
                for x, copies in zip((*ys, *grads), is_view, strict=True)
            ]

        def our_step(arrays, seeds):
            ys = leaves_of(ours(*arrays))
            wanted = [arrays[k] for k in trained] + weights[0]
            return ys + (eg.gradients([ys[k] for k in seeded], wanted, seeds) if seeds else [])

        self.program = eg.jit(our_step)
        self.arguments = [[eg.tensor(x) for x in group] for group in (arrays, seeds)]
        self.steps = {"ours": lambda: self.program(*self.arguments), "theirs": their_step}
        self.inputs = inputs + seeds + weights[1]

    def agrees(self):
        for actual, wanted in zip(self.steps["ours"](), self.steps["theirs"](), strict=True):
            a, b = torch.from_dlpack(actual).double(), wanted.detach().double()
            if not (a - b).norm() <= TOLERANCES[self.case.dtype] * b.norm():
                return self.case.name in RANDOM
        return True

    def limit(self):
        """The least seconds that this machine could take."""
        nbytes = sum(x.numel() * x.element_size() for x in (*self.inputs, *self.steps["theirs"]()))
        traced, _ = self.program.specialize(tuple(self.arguments), {})
        flops = sum(kernel.flops for kernel in make_plan(traced.computation).kernels)
        peak = _peak() / (2 if self.case.dtype == "float64" else 1)
        return max(flops / peak, nbytes / _bandwidth(nbytes.bit_length()))


_peak = cache(peak_flops)


@cache
def _bandwidth(bits):
    return copy_bandwidth(max(1 << bits >> 1, 1 << 20))


def _described(call):
    def text(x):
        if isinstance(x, list):
            return f"[{', '.join(map(text, x))}]"
        return "x".join(map(str, x.shape)) if hasattr(x, "shape") else str(x)

    return ", ".join([*map(text, call.args), *(f"{k}={text(x)}" for k, x in call.kwargs.items())])


def median_seconds(step):
    step()
    seconds = []
    while sum(seconds) < TURN_SECONDS or (len(seconds) < 3 and sum(seconds) < 10 * TURN_SECONDS):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def measured(pairs):
    """The libraries take turns, and each call counts with its better turn."""
    timings = [Timing(pair.case.kind, pair.text, pair.is_large, pair.limit()) for pair in pairs]
    for _, side in itertools.product(range(TURNS), ("theirs", "ours")):
        time.sleep(SETTLE_SECONDS)
        for pair, timing in zip(pairs, timings, strict=True):
            setattr(timing, side, min(getattr(timing, side), median_seconds(pair.steps[side])))
    return timings


def keep_freed_memory():
    """Or PyTorch would spend up to nine tenths of a call on page faults, depending on earlier ones."""
    most_mappings, trim_threshold = -4, -1  # glibc's numbers for these settings
    ctypes.CDLL(None).mallopt(most_mappings, 0)
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)


def report(timings, worst):
    def mean(group, figure=lambda t: t.speed):
        return statistics.geometric_mean(map(figure, group)) if group else math.nan

    calls = Table("call", "ms", "PyTorch", "speed", "of limit", box=None)
    for t in sorted(timings, key=lambda t: t.speed)[:worst]:
        figures = f"{t.ours * 1e3:.3f}", f"{t.theirs * 1e3:.3f}", f"{t.speed:.2f}"
        calls.add_row(t.call, *figures, f"{t.limit / t.ours:.0%}")
    kinds = defaultdict(list)
    for timing in timings:
        kinds[timing.kind].append(timing)
    table = Table("kind", "calls", "speed", "small", "large", "worst", "large, of limit", box=None)
    for kind, group in [*sorted(kinds.items(), key=lambda item: mean(item[1])), ("all", timings)]:
        small, large = ([t for t in group if t.is_large is flag] for flag in (False, True))
        speeds = (*map(mean, (group, small, large)), min(t.speed for t in group))
        share = mean(large, lambda t: t.limit / t.ours)
        table.add_row(kind, str(len(group)), *(f"{x:.2f}" for x in speeds), f"{share:.0%}")
    Console(width=150, markup=False).print(calls, "", table)
    print(f"{host()}, {8 * host().vector_bytes}-bit vectors, peak {_peak() / 1e9:.0f} GFLOP/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default=".*", help="for a whole kind or name")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--sizes", nargs="+", choices=("small", "large"), default=("small", "large")
    )
    parser.add_argument("--worst", type=int, default=30, help="how many calls to list")
    parser.add_argument("--profile", action="store_true", help="also print each call's kernels")
    parser.add_argument("--json", type=Path, help="write the measurements here")
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    keep_freed_memory()
    torch.set_num_threads(host().threads)
    cases = [c for c in CASES if any(re.fullmatch(options.pattern, x) for x in (c.kind, c.name))]
    if not cases:
        parser.error(f"no kind or operator matches {options.pattern}")
    draws = list(itertools.product(options.sizes, cases))
    timings, differing = [], []
    for first in range(0, len(draws), TOGETHER):
        group = draws[first : first + TOGETHER]
        pairs = [Pair(case, options.seed, size == "large") for size, case in group]
        differing += [pair.text for pair in pairs if not pair.agrees()]
        timings += measured(pairs)
        for pair in pairs if options.profile else ():
            Console(width=150, markup=False).print(
                pair.text, eg.profile(pair.program, *pair.arguments)
            )
        if options.json:
            options.json.write_text(json.dumps(list(map(asdict, timings)), indent=1))
    report(timings, options.worst)
    if differing:
        sys.exit("\n".join(["These differ from PyTorch:", *differing]))


if __name__ == "__main__":
    main()
