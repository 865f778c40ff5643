"""Tuning logs: files with one JSON record per line. A line that cannot be used is passed over."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from .. import tuning_logs
from ..base.errors import FileError
from ..base.files import write_atomically
from ..base.forks import delaying_forks
from ..base.settings import cache_directory, uses_tuning_logs
from .choices import SPACE_VERSION
from .machine import Machine

FORMAT_VERSION = 1
OURS, STOCK = "eingrad", "stock"
_LOCK_SECONDS = 10


@dataclass(frozen=True)
class Variant:
    """One schedule of a kernel: decisions in our space, or a trace in TVM's. Neither is the default."""

    decisions: tuple[tuple[str, int], ...] = ()
    trace: str = ""  # MetaSchedule's, as JSON

    @property
    def space(self) -> str:
        return STOCK if self.trace else OURS


DEFAULT = Variant()


def _version_of(space: str) -> str:
    if space == OURS:
        return str(SPACE_VERSION)
    with delaying_forks():
        import tvm

    return f"{SPACE_VERSION}/{tvm.__version__}"


@dataclass(frozen=True)
class Record:
    """A variant was measured. `seconds` is None if it failed to build or run, or gave wrong results."""

    kernel: str
    target: str
    threads: int
    variant: Variant
    seconds: float | None
    version: str
    form: str = ""  # of the kernel, by which those of other sizes find it

    @classmethod
    def of(
        cls, kernel: str, machine: Machine, variant: Variant, seconds: float | None, form: str = ""
    ) -> Record:
        version = _version_of(variant.space)
        return cls(kernel, machine.name, machine.threads, variant, seconds, version, form)

    @property
    def key(self) -> tuple[str, str, int]:
        return self.kernel, self.target, self.threads

    @property
    def is_current(self) -> bool:
        return self.version == _version_of(self.variant.space)

    def line(self) -> str:
        fields = asdict(self)
        del fields["variant"]
        schedule = {"decisions": dict(self.variant.decisions), "trace": self.variant.trace}
        return json.dumps({"format": FORMAT_VERSION, **fields, **schedule}) + "\n"

    @classmethod
    def parse(cls, line: bytes) -> Record | None:
        try:
            fields: Any = json.loads(line)
            decisions = tuple(sorted((name, int(v)) for name, v in fields["decisions"].items()))
            seconds = None if fields["seconds"] is None else float(fields["seconds"])
            place = str(fields["kernel"]), str(fields["target"]), int(fields["threads"])
            variant = Variant(decisions, str(fields["trace"]))
            record = cls(
                *place, variant, seconds, str(fields["version"]), str(fields.get("form", ""))
            )
            is_usable = fields["format"] == FORMAT_VERSION and (
                seconds is None or 0 < seconds < math.inf
            )
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
            return None
        return record if is_usable else None


def read_log(path: Path) -> list[Record]:
    try:
        lines = path.read_bytes().splitlines()
    except OSError:
        return []
    return list(filter(None, map(Record.parse, lines)))


class _Changes:
    count = 0
    pinned: list[Record] | None = None


def append(path: Path, records: Iterable[Record]) -> None:
    """Safe beside other writers, and after one that was killed in mid-line."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path.with_name("lock"), timeout=_LOCK_SECONDS), path.open("ab+") as file:
            file.seek(max(file.tell() - 1, 0))
            separator = "" if file.read(1) in (b"", b"\n") else "\n"
            file.write((separator + "".join(record.line() for record in records)).encode())
    except OSError as error:
        raise FileError(f"cannot write the tuning log {path}: {error}") from error
    _Changes.count += path == own_log()


def own_log() -> Path:
    """The user's winners. For each key, the last one counts."""
    return cache_directory() / "tuning" / "winners.jsonl"


def trial_log(kernel: str) -> Path:
    """Everything that was tried for a kernel, so that the next search goes on from there."""
    return cache_directory() / "tuning" / f"trials-{kernel}.jsonl"


def shipped_logs() -> list[Path]:
    return sorted(Path(tuning_logs.__file__).parent.glob("*.jsonl"))


def note_change() -> None:
    _Changes.count += 1


def changes() -> int:
    """Grows whenever this process adds a winner or a pin, after which its programs must be built again."""
    return _Changes.count


def _latest(records: Iterable[Record]) -> dict[tuple[str, str, int], Record]:
    return {record.key: record for record in records if record.seconds and record.is_current}


@lru_cache(maxsize=16)
def _winners_in(path: Path, stamp: tuple[int, int]) -> dict[tuple[str, str, int], Record]:
    return _latest(read_log(path))


def _winner_tables() -> Iterator[dict[tuple[str, str, int], Record]]:
    if _Changes.pinned is not None:
        yield _latest(_Changes.pinned)
        return
    for path in (own_log(), *shipped_logs()) if uses_tuning_logs() else ():
        try:
            status = path.stat()
        except OSError:
            continue
        yield _winners_in(path, (status.st_mtime_ns, status.st_size))


def winning_records(machine: Machine) -> list[Record]:
    """One for each kernel: the user's own first, and then those that ship with eingrad."""
    found: dict[str, Record] = {}
    for table in _winner_tables():
        for (kernel, *place), record in table.items():
            if place == [machine.name, machine.threads]:
                found.setdefault(kernel, record)
    return list(found.values())


def winners(machine: Machine) -> dict[str, Variant]:
    return {record.kernel: record.variant for record in winning_records(machine)}


@contextmanager
def pinned(lines: Iterable[str]) -> Iterator[None]:
    """Inside, these records count and no others, so the kernels are the same as before."""
    before, _Changes.pinned = (
        _Changes.pinned,
        list(filter(None, (Record.parse(x.encode()) for x in lines))),
    )
    _Changes.count += 1
    try:
        yield
    finally:
        _Changes.pinned = before
        _Changes.count += 1


def trials(kernel: str, machine: Machine) -> list[Record]:
    key = kernel, machine.name, machine.threads
    return (
        [r for r in read_log(trial_log(kernel)) if r.key == key and r.is_current]
        if uses_tuning_logs()
        else []
    )


def seeds(form: str, options: Mapping[str, Sequence[int]], seconds: float) -> list[Variant]:
    """What has won, on any machine, for the kernels most like one that has this form, space and time.

    A record with no form may be for any kernel that has all of its choices.
    """
    ranked = []
    for record in (record for table in _winner_tables() for record in table.values()):
        decisions = record.variant.decisions
        usable = tuple((name, k) for name, k in decisions if k in options.get(name, ())[1:])
        has_all = all(name in options for name, _ in decisions)
        if usable and record.seconds and (record.form == form if record.form else has_all):
            ranked.append((not record.form, abs(math.log(record.seconds / seconds)), usable))
    return list(dict.fromkeys(Variant(usable) for *_, usable in sorted(ranked)))


def export_tuning(path: str | os.PathLike[str]) -> int:
    """Add the user's winners to a log that can be committed or shared. Returns how many.

    The log's other records stay, unless they are for the same kernel and machine.

    >>> from pathlib import Path
    >>> count = eg.export_tuning("team.jsonl")
    >>> len(Path("team.jsonl").read_text().splitlines()) == count
    True
    """
    target, own = Path(path), _latest(read_log(own_log()))
    try:
        lines = target.read_bytes().splitlines() if target.exists() else []
        parsed = [(line, Record.parse(line)) for line in lines if line.strip()]
        if parsed and not any(record for _, record in parsed):
            raise FileError(f"{path} exists, and is not a tuning log; choose another name")
        kept = [line + b"\n" for line, r in parsed if not (r and r.is_current and r.key in own)]
        write_atomically(target, b"".join(kept + sorted(r.line().encode() for r in own.values())))
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from error
    return len(own)


def import_tuning(path: str | os.PathLike[str]) -> int:
    """Make an exported log's records the user's own. Returns how many.

    >>> if eg.export_tuning("team.jsonl"):  # on one machine
    ...     count = eg.import_tuning("team.jsonl")  # and on another of its kind
    """
    records = read_log(Path(path))
    if not records:
        raise FileError(f"{path} cannot be read, or holds no tuning records")
    append(own_log(), records)
    return len(records)
