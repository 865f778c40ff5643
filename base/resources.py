"""How many CPUs and how much cache and memory this process may use, its container's limits included."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from .errors import OutOfMemoryError, in_bytes

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
PROCESSORS = Path("/sys/devices/system/cpu")
_CHECK_EVERY_BYTES = 128 << 20  # asking costs more than a small kernel


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, in either version's layout."""
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (CGROUPS / controllers / group for group in (own, *own.parents))


def _numbers(*files: Path) -> list[int]:
    """Nothing if there is no limit, which is written as "max" or as -1."""
    try:
        words = [word for file in files for word in file.read_text().split()]
    except OSError:
        return []
    return list(map(int, words)) if all(map(str.isdecimal, words)) else []


def usable_cpus() -> int:
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for group in _groups("cpu"):
        if quota := _numbers(group / "cpu.max") or _numbers(
            group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"
        ):
            count = min(count, math.ceil(quota[0] / quota[1]))
    return count


def cache_bytes() -> dict[int, int]:
    """One CPU's share of each level of data cache. Where cores differ, that is the least."""
    sizes: dict[int, int] = {}
    for cache in PROCESSORS.glob("cpu*/cache/index*"):
        with contextlib.suppress(OSError):  # a virtual machine may leave some of this out
            kind, level, size, sharers = (
                (cache / name).read_text().strip()
                for name in ("type", "level", "size", "shared_cpu_map")
            )
            count = int(sharers.replace(",", ""), 16).bit_count()
            share = (int(size.removesuffix("K")) << 10) // max(count, 1)
            if kind != "Instruction" and share:
                sizes[int(level)] = min(share, sizes.get(int(level), share))
    return sizes


def _unused_quota(group: Path) -> int | None:
    for limit, usage, cache in (
        ("memory.max", "memory.current", r"^(?:in)?active_file (\d+)"),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", r"^total_(?:in)?active_file (\d+)"),
    ):
        if numbers := _numbers(group / limit, group / usage):
            # Cached files count as used, but give way.
            statistics = (
                (group / "memory.stat").read_text() if (group / "memory.stat").exists() else ""
            )
            return (
                numbers[0] - numbers[1] + sum(map(int, re.findall(cache, statistics, re.MULTILINE)))
            )
    return None


def free_memory() -> int:
    quotas = (quota for quota in map(_unused_quota, _groups("memory")) if quota is not None)
    return max(min([int(psutil.virtual_memory().available), *quotas]), 0)


class _Unchecked:
    bytes = 0


def require_memory(size: int, what: str) -> None:
    """Linux would hand the memory out, and kill the process when it is used."""
    _Unchecked.bytes += size
    if _Unchecked.bytes < _CHECK_EVERY_BYTES:
        return
    _Unchecked.bytes = 0
    if size > (free := max(free_memory() - _CHECK_EVERY_BYTES, 0)):
        raise OutOfMemoryError(
            f"{what} needs {in_bytes(size)} of memory, and {in_bytes(free)} is free; "
            "use a smaller batch or model"
        )
