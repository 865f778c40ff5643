"""From a computation to something that a device can run."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping

from ..base.forks import fork_safe_lock
from ..base.settings import uses_tuning_logs
from ..codegen.backends import backend_for
from ..codegen.cache import Request, binaries
from ..dsl.ir.dtypes import DType
from ..dsl.ir.fingerprint import graph_fingerprint
from ..dsl.ir.kernel import Kernel
from ..dsl.ir.values import Input
from ..graph.choices import Offer, Regions, is_region
from ..graph.computation import Computation
from ..graph.pipeline import make_plan
from ..graph.planning.plan import Plan
from ..schedules import records
from ..schedules.machine import Machine
from ..schedules.records import Variant
from . import plan_cache
from .device import Device
from .executable import CompiledPlan, Executable
from .launch_list import LaunchList, requests_for
from .pins import pinned_in

_MOST_EXECUTABLES = 256
_executables: OrderedDict[str, Executable] = OrderedDict()
_executables_lock = fork_safe_lock()


def regions_of(variants: Mapping[str, Variant], offers: dict[str, Offer] | None = None) -> Regions:
    own = ((key, variant.decisions) for key, variant in variants.items() if is_region(key))
    return Regions({key: decisions[0][1] for key, decisions in own if decisions}, offers)


def plan_for(
    computation: Computation,
    machine: Machine,
    variants: Mapping[str, Variant],
    offers: dict[str, Offer] | None = None,
) -> Plan:
    """Plan a computation within the limits of the machine's back end. `offers` collects its choices."""
    backend = backend_for(machine)
    # TVM's stock schedules may use an output as scratch, so those kernels cannot work in place.
    every = (*variants.items(), *((own.key, own.variant) for own, _ in pinned_in(computation)))
    stock = {key for key, variant in every if variant.trace and backend.has_stock_space}
    return make_plan(computation, backend.limits, stock, regions_of(variants, offers))


def compile_plan(
    plan: Plan, machine: Machine, variants: Mapping[str, Variant], key: str | None = None
) -> CompiledPlan:
    """Compile its kernels, each under its entry in `variants` or else by default.

    With a `key`, it is kept on disk under that.
    """
    compiled = binaries(requests := requests_for(plan, machine, variants))
    launch_list = LaunchList.of(plan, [binary.workspace_bytes for binary in compiled])
    sizes = sorted(launch_list.copied_sizes()) if backend_for(machine).copies_are_kernels else []
    copies = {size: Request(_copy_kernel(size), machine) for size in sizes}
    copiers = dict(zip(sizes, binaries(list(copies.values())), strict=True))
    if key:
        plan_cache.keep(key, launch_list, requests, copies)
    return CompiledPlan(launch_list, compiled, copiers)


def _copy_kernel(nbytes: int) -> Kernel:
    source = Input(shape=(nbytes,), dtype=DType.uint8)
    return make_plan(Computation([source], [source])).kernels[0]


def build(plan: Plan, device: Device, variants: Mapping[str, Variant]) -> Executable:
    """Compile a plan, and load it onto the device."""
    return device.load(compile_plan(plan, device.machine, variants))


def fingerprint_of(computation: Computation) -> str:
    replaced = [computation.inputs.index(old) for old in computation.updates]
    pins = [(s.key, s.form, s.variant, s.origin.label, name) for s, name in pinned_in(computation)]
    layout = len(computation.outputs), replaced, computation.is_rewritten, pins
    return graph_fingerprint(computation.inputs, computation.roots, layout)


def executable_for(computation: Computation, device: Device) -> Executable:
    """Equal graphs share one executable, so tracing the same thing again compiles nothing."""
    fingerprint, machine = fingerprint_of(computation), device.machine
    key = f"{fingerprint} {device.name} {records.changes()} {uses_tuning_logs()}"
    with _executables_lock:
        executable = _executables.pop(key, None)
    if executable is None:
        variants = records.winners(machine)
        stored = plan_cache.plan_key(fingerprint, machine, variants)
        executable = device.load(
            plan_cache.find(stored, machine)
            or compile_plan(plan_for(computation, machine, variants), machine, variants, stored)
        )
    with _executables_lock:
        _executables[key] = executable
        if len(_executables) > _MOST_EXECUTABLES:
            _executables.popitem(last=False)
    return executable
