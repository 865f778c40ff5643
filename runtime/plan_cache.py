"""Compiled plans on disk, so that a program that has run before needs no planning."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from .. import graph
from ..base.settings import is_verifying
from ..codegen.backends import backend_for
from ..codegen.cache import Request, as_built, cached_binaries
from ..codegen.identity import compiler_digest, files_digest
from ..codegen.sealed import kernel_directory, sealed, store, unsealed
from ..schedules.machine import Machine
from ..schedules.records import Variant
from .executable import CompiledPlan
from .launch_list import LaunchList

_PLANNER = files_digest((graph.__name__, __package__))


def plan_key(fingerprint: str, machine: Machine, variants: Mapping[str, Variant]) -> str:
    """A digest of all that a plan depends on: the graph, the target, the tuning records and the code."""
    limits, records = (
        backend_for(machine).limits,
        sorted(variants.items(), key=lambda item: item[0]),
    )
    parts = fingerprint, machine, limits, records, compiler_digest(machine.kind), _PLANNER
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _path(key: str) -> Path:
    return kernel_directory() / f"{key}.plan"


def keep(
    key: str, launches: LaunchList, kernels: Sequence[Request], copiers: Mapping[int, Request]
) -> None:
    keys = [as_built(request).key for request in (*kernels, *copiers.values())]
    store(_path(key), sealed(key, b"", [asdict(launches), keys, list(copiers)]))


def find(key: str, machine: Machine) -> CompiledPlan | None:
    """None unless the plan and all of its kernels are there. To be verified, the passes must run."""
    if is_verifying() or not (content := unsealed(key, _path(key))):
        return None
    launches, keys, sizes = content[1]
    if (found := cached_binaries(keys, machine)) is None:
        return None
    count = len(keys) - len(sizes)
    copiers = dict(zip(sizes, found[count:], strict=True))
    return CompiledPlan(LaunchList.from_dict(launches), found[:count], copiers)
