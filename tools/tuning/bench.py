"""Builds, times and checks the candidates for one kernel. It runs in a worker process."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np

from ...codegen.backend import Binary
from ...codegen.backends import load_compiler
from ...codegen.cache import Request, cached_binaries, compiled
from ...dsl.ir.dtypes import DType
from ...dsl.ir.primitives import Array
from ...runtime.device import DeviceArray
from ...runtime.registry import as_device
from ...schedules.machine import host
from ...schedules.records import DEFAULT, Variant
from .agreement import RANDOM_BLOCK, agree

_TURN_SECONDS = 0.002
_HOPELESS, _HOPELESS_AT_ONCE = 1.25, 3  # times the best: after two turns, and after one
_INTERRUPTED = 1.5  # times a variant's own fastest turn


class Bench:
    def __init__(self) -> None:
        load_compiler(host().kind)  # now, while the other worker starts too
        self._built: dict[Variant, Binary] = {}

    def open(self, request: Request, device: str, given: Mapping[int, Array]) -> float:
        """Set up for a kernel, and return the time of its current variant.

        `given` has inputs from the real program: all that are not floats, so indices are valid.
        """
        self._request, self._given, self._best = request, given, request.variant
        kernel, aliases = request.kernel, dict(request.aliases)
        self._device = as_device(device)
        arrays = [
            DeviceArray.empty(value.shape, value.dtype, self._device) for value in kernel.arguments
        ]
        self._arrays = [arrays[aliases.get(k, k)] for k in range(len(arrays))]
        self._built = {}
        self._fill("real")
        if len(self.build(list({DEFAULT, self._best}))) != len({DEFAULT, self._best}):
            raise RuntimeError("the kernel does not build")
        self._calls = 1
        self._calls = max(round(_TURN_SECONDS / min(self._turn(self._best) for _ in range(3))), 1)
        return statistics.median(self._turn(self._best) for _ in range(3))

    def _compiled(self, variant: Variant) -> Binary | None:
        request = replace(self._request, variant=variant)
        try:
            return (cached_binaries([request.key], request.machine) or [compiled(request)])[0]
        except Exception:  # whatever a bad candidate makes TVM raise
            return None

    def _loads(self, variant: Variant) -> bool:
        try:
            self._runner(variant, 1)
        except Exception:  # or its compiler for the device
            return False
        return True

    def build(self, variants: Sequence[Variant]) -> list[Variant]:
        """Those that could be built. Nothing is timed meanwhile."""
        self._built = {v: binary for v, binary in self._built.items() if v in (DEFAULT, self._best)}
        self._runners: dict[tuple[Variant, int], Callable[[], None]] = {}
        with ThreadPoolExecutor(host().threads) as pool:
            built = zip(variants, pool.map(self._compiled, variants), strict=True)
            self._built |= {variant: binary for variant, binary in built if binary}
            size = max((binary.workspace_bytes for binary in self._built.values()), default=0)
            self._workspace, address = self._device.allocate((size,), DType.uint8)
            self._table = DeviceArray.holding(
                np.array([*(x.address for x in self._arrays), address]), self._device
            )
            return list(compress(variants, pool.map(self._loads, variants)))

    def _runner(self, variant: Variant, calls: int) -> Callable[[], None]:
        if (variant, calls) not in self._runners:
            run = self._device.repeating(self._built[variant], self._table, calls)
            self._runners[variant, calls] = run
        return self._runners[variant, calls]

    def _turn(self, variant: Variant) -> float:
        return self._device.seconds(self._runner(variant, self._calls)) / self._calls

    def ratio(self, variant: Variant, rounds: int) -> float:
        """Its time over the best variant's, with the two taking turns."""
        turns: list[list[float]] = []
        for number in range(rounds):
            # In a fixed order, another process's time slices can fall on the same one every time.
            way = -1 if number % 2 else 1
            turns.append([self._turn(one) for one in (variant, self._best)[::way]][::way])
            least = np.min(turns, axis=0)
            if (ratio := float(least[0] / least[1])) > (_HOPELESS if number else _HOPELESS_AT_ONCE):
                return ratio
        calm = [own[0] / own[1] for own in turns if all(own < _INTERRUPTED * least)]
        return statistics.median(calm or [ratio])

    def adopt(self, variant: Variant) -> None:
        self._best = variant

    def is_right(self, variant: Variant) -> bool:
        """Whether it gives the default's results: on real inputs, on random ones, and around a NaN."""
        kernel, count = self._request.kernel, len(self._request.kernel.inputs)
        given, outputs = dict(zip(kernel.inputs, self._arrays, strict=False)), self._arrays[count:]
        try:
            for inputs in ("real", "positive", "nan"):
                results = []
                for one in (variant, DEFAULT):
                    self._fill(inputs)
                    self._runner(one, 1)()
                    results.append([x.copy() for x in outputs])
                self._fill(inputs)  # an output may have overwritten an input that its domain reads
                cases = zip(kernel.outputs, *results, strict=True)
                if not all(agree(output, a, b, given) for output, a, b in cases):
                    return False
            return True
        finally:
            self._fill("real")

    def _fill(self, inputs: str) -> None:
        rng, count = np.random.default_rng(0), len(self._request.kernel.inputs)
        # Outputs first, as one may share an input's memory: an element left unwritten must show.
        for k, value in reversed(list(enumerate(self._request.kernel.arguments))):
            array, dtype = self._arrays[k], value.dtype
            if k >= count:
                _repeat(array, np.full(RANDOM_BLOCK, 0x7F * (dtype is not DType.bool), np.uint8))
            elif k in self._given and (inputs == "real" or not dtype.is_floating_point):
                array.write(self._given[k])
            else:
                draw = (
                    partial(rng.uniform, 0.25, 1) if inputs == "positive" else rng.standard_normal
                )
                _repeat(array, np.asarray(draw(RANDOM_BLOCK), dtype.numpy))
                if inputs == "nan" and value.size > 1:
                    array.part(int(rng.integers(value.size)), ()).write(np.array(np.nan))


def _repeat(array: DeviceArray, block: Array) -> None:
    """Fill the array with copies of the block's bytes, all but the first made on its device."""
    first = block.view(np.uint8)[: array.nbytes]
    array.device.write(array.address, first)
    done = first.size
    while done < array.nbytes:
        array.device.copy(array.address + done, array.address, min(done, array.nbytes - done))
        done *= 2
