"""`eingrad check`."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import typer

from ..base.errors import first_line
from ..dsl.ir.primitives import Array
from ..runtime.registry import as_device
from ..tracing.differentiate import gradients
from ..tracing.function import jit
from ..tracing.running.runner import interpreted
from ..tracing.tensor import Tensor, tensor
from . import models
from .check_cases import CASES, Case
from .info import show_system

# Of the largest element of a result.
_TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


def check(device: models.Device = "cpu") -> None:
    """Run every kind of kernel, and compare a GPU's results with the CPU's, or those with the interpreter's.

    The report suits a bug ticket. The status is not 0 if a result differs.
    """
    start, is_host = time.monotonic(), as_device(device).is_host
    show_system()
    print(f"\n{'case':<18}{'type':<10}{'error':>8}{'allowed':>9}  {'result':<8}families")
    cases = [(case, dtype) for case in CASES for dtype in case.dtypes]
    failures = sum(not _passes(case, dtype, device) for case, dtype in cases)
    reference = "the interpreter" if is_host else "the CPU"
    print(
        f"\n{len(cases) - failures} of {len(cases)} cases on {device} agree with {reference}, "
        f"in {time.monotonic() - start:.0f} s"
    )
    if failures:
        raise typer.Exit(1)


def _passes(case: Case, dtype: str, device: str) -> bool:
    """Print the case's line of the report."""
    print(f"{case.name:<18}{dtype:<10}", end="", flush=True)  # first, in case the process dies
    try:
        error, families = _compared(case, dtype, device)
    except Exception as failure:  # the other cases may tell more
        print(f"{'':>17}  FAILED  {type(failure).__name__}: {first_line(failure)}")
        return False
    is_right = error <= _TOLERANCES[dtype]
    verdict = "ok" if is_right else "DIFFERS"
    print(f"{error:>8.1e}{_TOLERANCES[dtype]:>9.0e}  {verdict:<8}{', '.join(families)}")
    return is_right


def _compared(case: Case, dtype: str, device: str) -> tuple[float, list[str]]:
    @jit
    def results(*inputs: Tensor) -> list[Tensor]:
        y = case.f(*inputs)
        return [y, *gradients(y, inputs, y.detach().sin())]

    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape) / np.sqrt(shape[-1]) ** 0.5 for shape in case.shapes]
    ours, theirs = ([tensor(x, dtype, place) for x in arrays] for place in (device, "cpu"))
    program = results.compile(*ours)
    actual = _as_arrays(program(*ours))
    with interpreted() if as_device(device).is_host else contextlib.nullcontext():
        expected = _as_arrays(results(*theirs))
    errors = (
        np.abs(a - b).max(initial=0) / np.abs(b).max(initial=1e-3)
        for a, b in zip(actual, expected, strict=True)
    )
    return float(np.max(list(errors))), sorted({kernel.family for kernel in program.kernels})


def _as_arrays(tensors: Sequence[Any]) -> list[Array]:
    return [x.numpy().astype(np.float64) for x in tensors]
