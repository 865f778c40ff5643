"""Builds, times and checks the candidates for one kernel. It runs in a worker process."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from ...codegen.backend import Binary
from ...codegen.backends import load_compilers
from ...codegen.cache import Request, compiled
from ...dsl.ir import algebra
from ...dsl.ir.dtypes import DType
from ...dsl.ir.expr import reads
from ...dsl.ir.interpreter import evaluate
from ...dsl.ir.primitives import Array
from ...dsl.ir.values import Stage, Value
from ...runtime.device import DeviceArray
from ...runtime.registry import as_device
from ...schedules.machine import host
from ...schedules.records import DEFAULT, Variant

_TURN_SECONDS = 0.002
_HOPELESS = 1.25  # a first turn this many times slower than the best needs no second
_RANDOM_BLOCK = 65521  # a prime, so that repeating the block lines up with no axis
# Of the largest element. Sums that are only reordered stay well within it.
_ROUNDING = {DType.float64: 1e-11, DType.float32: 2e-5, DType.float16: 2e-3, DType.bfloat16: 2e-2}


class Bench:
    def __init__(self) -> None:
        load_compilers()  # now, while the other worker starts too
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
        try:
            binary = compiled(replace(self._request, variant=variant))
            self._device.kernel(binary)
        except Exception:  # whatever a bad candidate makes TVM raise
            return None
        return binary

    def build(self, variants: Sequence[Variant]) -> list[Variant]:
        """Those that could be built. Nothing is timed meanwhile."""
        self._built = {v: binary for v, binary in self._built.items() if v in (DEFAULT, self._best)}
        with ThreadPoolExecutor(host().threads) as pool:
            built = zip(variants, pool.map(self._compiled, variants), strict=True)
            self._built |= {variant: binary for variant, binary in built if binary}
        size = max((binary.workspace_bytes for binary in self._built.values()), default=0)
        self._workspace, address = self._device.allocate((size,), DType.uint8)
        self._table = DeviceArray.holding(
            np.array([*(x.address for x in self._arrays), address]), self._device
        )
        return [variant for variant in variants if variant in self._built]

    def _run(self, variant: Variant, calls: int = 1) -> None:
        function, table = self._device.kernel(self._built[variant]), self._table.address
        for _ in range(calls):
            function(table)

    def _turn(self, variant: Variant) -> float:
        return self._device.seconds(lambda: self._run(variant, self._calls)) / self._calls

    def ratio(self, variant: Variant, rounds: int) -> float:
        """Its time over the best variant's, with the two taking turns."""
        ratios = []
        for _ in range(rounds):
            ratios.append(self._turn(variant) / self._turn(self._best))
            if min(ratios) > _HOPELESS and (len(ratios) > 1 or ratios[0] > 3):
                return min(ratios)
        return statistics.median(ratios)

    def adopt(self, variant: Variant) -> None:
        self._best = variant

    def is_right(self, variant: Variant) -> bool:
        """Whether it gives the default's results: on real inputs, on random ones, and around a NaN."""
        try:
            for inputs in ("real", "positive", "nan"):
                pairs = zip(
                    self._request.kernel.outputs,
                    self._outputs(variant, inputs),
                    self._outputs(DEFAULT, inputs),
                    strict=True,
                )
                if not all(
                    _agree(actual, expected, output.dtype) for output, actual, expected in pairs
                ):
                    return False
            return True
        finally:
            self._fill("real")

    def _fill(self, inputs: str) -> None:
        rng, count = np.random.default_rng(0), len(self._request.kernel.inputs)
        # Outputs first, as one may share an input's memory: an element left unwritten must show.
        for k, value in reversed(list(enumerate(self._request.kernel.arguments))):
            array = self._arrays[k].read()
            flat = array.reshape(-1)
            if k >= count:
                flat.view(np.uint8)[:] = 0x7F if value.dtype is not DType.bool else 0
            elif k in self._given and (inputs == "real" or not value.dtype.is_floating_point):
                array[...] = self._given[k]
            else:
                block = (
                    rng.uniform(0.25, 1, _RANDOM_BLOCK)
                    if inputs == "positive"
                    else rng.standard_normal(_RANDOM_BLOCK)
                )
                flat[:] = np.resize(block.astype(flat.dtype), flat.size)
                if inputs == "nan" and flat.size > 1:
                    flat[rng.integers(flat.size)] = np.nan
            self._arrays[k].write(array)

    def _outputs(self, variant: Variant, inputs: str) -> Iterator[Array]:
        """Copies of the elements that matter: those in each output's domain."""
        self._fill(inputs)
        kernel, count = self._request.kernel, len(self._request.kernel.inputs)
        given = {value: x.read() for value, x in zip(kernel.inputs, self._arrays, strict=False)}
        needed = [_domain_mask(output, given) for output in kernel.outputs]
        self._run(variant)
        results = zip((x.read() for x in self._arrays[count:]), needed, strict=True)
        return iter([array.copy() if mask is None else array[mask] for array, mask in results])


def _domain_mask(output: Value, inputs: Mapping[Value, Array]) -> Array | None:
    terms = algebra.conjuncts(output.domain) if isinstance(output, Stage) else ()
    known = [term for term in terms if all(access.value in inputs for access in reads(term))]
    return evaluate([algebra.all_of(known)], output.axes, inputs)[0] if known else None


def _agree(actual: Array, expected: Array, dtype: DType) -> bool:
    if np.array_equal(actual, expected) or dtype not in _ROUNDING:
        return np.array_equal(actual, expected)
    actual, expected = (x.astype(dtype.working.numpy, copy=False) for x in (actual, expected))
    scale = np.max(np.abs(expected), where=np.isfinite(expected), initial=0)
    return np.allclose(actual, expected, rtol=0, atol=_ROUNDING[dtype] * scale, equal_nan=True)
