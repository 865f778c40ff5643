"""Times eingrad against PyTorch eager, torch.compile, and JAX where it is installed.

Each system gets a process of its own, the same threads and an empty compile cache. They take turns,
so that a drift in the machine's speed hits all alike, and their results must agree.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from peak import peak_flops
from rich.console import Console
from rich.table import Table
from steps import GPTS
from workloads import EAGER_ONLY, GROUPS, WORKLOADS

from eingrad.schedules.machine import host

SYSTEMS = ["eingrad", "eingrad+tuned", "eager", "compile", "jax"]
PEERS = ("eager", "compile")
SETTLE_SECONDS = 0.25  # idle thread pools spin for a while before they sleep


class Worker:
    def __init__(self, name, system, caches):
        threads = str(host().threads)
        environment = os.environ | {
            "OMP_NUM_THREADS": threads,
            "EINGRAD_NUM_THREADS": threads,
            "EINGRAD_CACHE_DIR": f"{caches}/{system}",
            "EINGRAD_TUNING": "on" if system.endswith("+tuned") else "off",
            "TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor",
            "TMPDIR": caches,  # where torch.compile keeps its precompiled headers
        }
        # These hold OpenBLAS to old kernels on some machines; no system should be handicapped.
        for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
            environment.pop(variable, None)
        command = [sys.executable, Path(__file__).with_name("worker.py"), name, system]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, text=True, env=environment
        )
        self.record = self._answer() | {"turns": []}

    def _answer(self):
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"a worker failed: {self.process.args[2:]}")
        return json.loads(line)

    def take_turn(self):
        time.sleep(SETTLE_SECONDS)
        print(file=self.process.stdin, flush=True)
        self.record["turns"].append(self._answer()["seconds"])

    def stop(self):
        self.process.communicate()
        return self.record


def measure(name, systems, rounds, warm, caches):
    workers = {system: Worker(name, system, caches) for system in systems}
    for _ in range(rounds):
        for worker in workers.values():
            worker.take_turn()
    records = {system: worker.stop() for system, worker in workers.items()}
    workload = WORKLOADS[name]
    expected = next(iter(records.values()))["results"][workload.comparable]
    for system, record in records.items():
        if not np.allclose(
            record["results"][workload.comparable], expected, rtol=workload.tolerance, atol=0
        ):
            sys.exit(f"{name}: {system} gives {record['results']}, not {expected}")
        record["seconds"] = statistics.median(record["turns"])
        if warm and system in ("eingrad", "compile"):
            record["warm"] = Worker(name, system, caches).stop()
    return records


def speedup(records, system):
    """Against the faster of PyTorch's two modes."""
    peers = [records[peer]["seconds"] for peer in PEERS if peer in records]
    return min(peers, default=float("nan")) / records[system]["seconds"]


def report(results, peak):
    table = Table(
        "workload", "system", "ms", "speed", "of peak", "first call", "warm", "memory", box=None
    )
    for name, records in results.items():
        for system, record in records.items():
            flops, warm = WORKLOADS[name].flops, record.get("warm")
            table.add_row(
                name,
                system,
                f"{record['seconds'] * 1e3:.2f}",
                f"{speedup(records, system):.2f}x",
                f"{flops / record['seconds'] / peak:.0%}" if flops else "",
                f"{record['first']:.1f} s",
                f"{warm['first']:.1f} s" if warm else "",
                f"{record['memory'] >> 20} MiB"
                + (f" ({warm['memory'] >> 20} warm)" if warm else ""),
            )
    Console(width=120).print(table)
    if results.keys() >= GROUPS["operators"].keys():
        mean = statistics.geometric_mean(
            speedup(results[name], "eingrad") for name in GROUPS["operators"]
        )
        print(f"Geometric mean over the operators: {mean:.2f}x")
    print(f"{host().name}, {host().threads} threads, measured peak {peak / 1e9:.0f} GFLOP/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"any of {', '.join([*GROUPS, *WORKLOADS])}; all by default"
    )
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--warm", nargs="*", default=["char"], help="workloads to start again with a warm cache"
    )
    parser.add_argument("--json", type=Path, help="write the measurements here")
    parser.add_argument("--chart", type=Path, help="draw the speeds here")
    options = parser.parse_args()
    names = [name for given in options.names or GROUPS for name in GROUPS.get(given, [given])]
    if unknown := set(names) - WORKLOADS.keys():
        parser.error(f"no workload is called {', '.join(unknown)}")
    systems = [s for s in options.systems if s != "jax" or importlib.util.find_spec("jax")]

    peak, results = peak_flops(), {}
    for name in names:
        print(f"measuring {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as caches:
            own = [s for s in systems if name in GPTS or s not in ("eingrad+tuned", "jax")]
            own = [s for s in own if s != "compile" or name not in EAGER_ONLY]
            results[name] = measure(name, own, options.rounds, name in options.warm, caches)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    report(results, max(peak, peak_flops()))
    if options.chart:
        from chart import draw

        speeds = {
            name: {system: speedup(records, system) for system in records}
            for name, records in results.items()
        }
        draw(speeds, f"{host().name}, {host().threads} threads, float32", options.chart)


if __name__ == "__main__":
    main()
