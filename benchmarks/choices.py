"""Moves each choice of the unusual operators' large kernels by one step, for `schedules/effects.py`.

It prints how that changes the logarithm of the kernel's time, in its place in the program.
"""

import argparse
import math
import statistics
from collections import defaultdict

from unusual import STUDIED

from eingrad.codegen.backends import backend_for
from eingrad.schedules.machine import host
from eingrad.schedules.records import Variant
from eingrad.tools.rehearsal import Rehearsal

LEAST_SHARE = 0.15


def steps_from_default(options):
    for name, (default, *others) in options.items():
        if lower := [value for value in others if value < default]:
            yield name, "down", max(lower)
        if higher := [value for value in others if value > default]:
            yield name, "up", min(higher)


def effects(workload):
    f, args = workload.eingrad()
    rehearsal = Rehearsal(f, tuple(args), {})
    timings = rehearsal.timings(default := rehearsal.build({}))
    for key, kernel in {kernel.key: kernel for kernel in timings.kernels}.items():
        if timings.by_kernel[key] < LEAST_SHARE * timings.total:
            continue
        for name, way, value in steps_from_default(backend_for(host()).search_space(kernel, {})):
            changed = rehearsal.build({key: Variant(((name, value),))}, default.plan)
            old, new = rehearsal.timings_in_turns([default, changed], 0.01, 7)
            yield (name.rpartition(".")[2], way), math.log(new.by_kernel[key] / old.by_kernel[key])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(STUDIED))
    found = defaultdict(list)
    for name in parser.parse_args().names:
        for step, effect in effects(STUDIED[name]):
            found[step].append(effect)
    print(f"{'':<24}{'count':>6}{'mean':>8}{'spread':>8}")
    for step, own in sorted(found.items()):
        mean, spread = statistics.mean(own), statistics.pstdev(own)
        print(f"{' '.join(step):<24}{len(own):6}{mean:8.3f}{spread:8.3f}")
    print(f"{host().name}, {host().threads} threads")


if __name__ == "__main__":
    main()
