"""From a computation to something that a device can run."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..base.forks import fork_safe_lock
from ..base.settings import uses_tuning_logs
from ..codegen.cache import Request, binaries
from ..dsl.ir.dtypes import DType
from ..dsl.ir.fingerprint import graph_fingerprint
from ..dsl.ir.kernel import Kernel
from ..dsl.ir.values import Input
from ..graph.passes.faults import with_deferred_checks
from ..graph.planning.fusion import Limits
from ..graph.planning.plan import Computation, Plan, make_plan
from ..schedules import records
from ..schedules.cuda.builder import WARP
from ..schedules.cuda.rows import STEP_SHARED_BYTES
from ..schedules.machine import Gpu, Machine
from ..schedules.records import Variant
from .cuda.device import CudaDevice
from .cuda.launcher import GraphLauncher
from .devices import Device
from .executable import HostLauncher, Observer
from .launch_list import LaunchList, requests_for

_MOST_EXECUTABLES = 256
_executables: OrderedDict[str, Executable] = OrderedDict()
_executables_lock = fork_safe_lock()


def plan_for(computation: Computation, machine: Machine, variants: Mapping[str, Variant]) -> Plan:
    if isinstance(machine, Gpu):
        limits = Limits(
            row_bytes=machine.shared_bytes - STEP_SHARED_BYTES - 1024,
            plenty_of_rows=math.inf,  # a row must fit in a block's shared memory, however many there are
            least_rows=machine.processors,
            small_work=1 << 18,
            columns_at_once=WARP,
            reread_bytes=8 << 20,
            step_stages=24,
        )
        return make_plan(with_deferred_checks(computation), limits=limits)
    # TVM's stock schedules may use an output as scratch, so those kernels cannot work in place.
    return make_plan(computation, {key for key, variant in variants.items() if variant.trace})


@dataclass(frozen=True)
class CompiledPlan:
    """All that it takes to run a plan, and nothing of its graph."""

    launch_list: LaunchList
    binaries: Sequence[Any]  # by kernel number
    # On a GPU a copy is a kernel too, as the driver's own would fix its addresses in the graph.
    copiers: Mapping[int, Any]

    @classmethod
    def of(cls, plan: Plan, machine: Machine, variants: Mapping[str, Variant]) -> CompiledPlan:
        compiled = binaries(requests_for(plan, machine, variants))
        launch_list = LaunchList.of(plan, [binary.workspace_bytes for binary in compiled])
        sizes = sorted(launch_list.copied_sizes()) if isinstance(machine, Gpu) else []
        copiers = binaries([Request(_copy_kernel(size), machine) for size in sizes])
        return cls(launch_list, compiled, dict(zip(sizes, copiers, strict=True)))


def _copy_kernel(nbytes: int) -> Kernel:
    source = Input(shape=(nbytes,), dtype=DType.uint8)
    return make_plan(Computation([source], [source])).kernels[0]


class Executable:
    """Code on a device. It keeps the code alive, and so in the cache of what is in use."""

    def __init__(self, code: CompiledPlan, device: Device) -> None:
        self.code = code
        executable = (
            GraphLauncher(code.launch_list, code.binaries, code.copiers, device)
            if isinstance(device, CudaDevice)
            else HostLauncher(code.launch_list, [binary.function for binary in code.binaries])
        )
        # Takes the addresses of the inputs and outputs. Returns the number of a check that failed.
        self.run: Callable[[Sequence[int], int | None, Observer | None], int | None] = (
            executable.run
        )


def build(plan: Plan, device: Device, variants: Mapping[str, Variant]) -> Executable:
    return Executable(CompiledPlan.of(plan, device.machine, variants), device)


def executable_for(computation: Computation, device: Device) -> Executable:
    """Equal graphs share one executable, so tracing the same thing again compiles nothing."""
    replaced = [computation.inputs.index(old) for old in computation.updates]
    context = (
        len(computation.outputs),
        replaced,
        device.name,
        records.changes(),
        uses_tuning_logs(),
    )
    key = graph_fingerprint(computation.inputs, computation.roots, context)
    with _executables_lock:
        executable = _executables.pop(key, None)
    if executable is None:
        variants = records.winners(device.machine)
        executable = build(plan_for(computation, device.machine, variants), device, variants)
    with _executables_lock:
        _executables[key] = executable
        if len(_executables) > _MOST_EXECUTABLES:
            _executables.popitem(last=False)
    return executable
