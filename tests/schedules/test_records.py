import json
import sys
from dataclasses import replace
from subprocess import Popen

import numpy as np
import pytest
from ship_logs import keys_in
from steps import GPTS, STEPS
from support import assert_close

import eingrad as eg
from eingrad.schedules import records
from eingrad.schedules.machine import host
from eingrad.schedules.records import Record, Variant

VARIANT = Variant((("tile_rows", 3),))
A = np.random.default_rng(0).standard_normal((40, 40), "f")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EINGRAD_CACHE_DIR", str(tmp_path))


def record(kernel, variant=VARIANT, machine=None):
    return Record.of(kernel, machine or host(), variant, 1.0)


def test_a_record_that_was_cut_off_harms_no_other():
    log = records.own_log()
    records.append(log, [record("first"), record("cut")])
    log.write_bytes(log.read_bytes()[:-30])
    records.append(log, [record("later")])
    assert [r.kernel for r in records.read_log(log)] == ["first", "later"]


def test_foreign_stale_and_garbled_records_are_misses():
    good = json.loads(record("bad").line())
    changes = [
        {"target": "other"},
        {"threads": 99},
        {"version": "0"},
        {"format": 2},
        {"decisions": 3},
        {"seconds": -1},
    ]
    lines = [json.dumps(good | change).encode() for change in changes] + [
        b"\xff\0",
        b"[]",
        b"null",
        b"",
    ]
    records.append(records.own_log(), [record("good")])
    with records.own_log().open("ab") as file:
        file.write(b"\r\n".join(lines))
    found = records.winners(host())
    assert found["good"] == VARIANT and "bad" not in found
    assert "good" not in records.winners(replace(host(), cpu="another"))


@pytest.mark.parametrize(
    "variant", [Variant((("tile_rows", 10**9), ("gone", 1))), Variant(trace="[[1], 2")]
)
def test_a_record_that_makes_no_sense_stops_no_program(variant):
    records.append(records.own_log(), [record(eg.matmul.compile(A, A).kernels[0].key, variant)])
    assert_close(eg.matmul(A, A), A @ A)


def test_the_users_own_come_before_those_that_ship_and_off_ignores_both(tmp_path, monkeypatch):
    shipped = tmp_path / "shipped.jsonl"
    records.append(shipped, [record("both", Variant((("unroll", 2),))), record("shipped")])
    monkeypatch.setattr(records, "shipped_logs", lambda: [shipped])
    records.append(records.own_log(), [record("both")])
    assert records.winners(host()) == {"both": VARIANT, "shipped": VARIANT}
    monkeypatch.setenv("EINGRAD_TUNING", "off")
    assert records.winners(host()) == {}


def test_every_shipped_record_is_whole_and_current():
    assert records.shipped_logs()
    for log in records.shipped_logs():
        found = records.read_log(log)
        assert len(found) == len(log.read_text().splitlines()) and all(r.is_current for r in found)


@pytest.mark.bulk
def test_every_shipped_record_is_for_a_kernel_or_a_region_of_today():
    for log in records.shipped_logs():
        shipped, met = {record.kernel: record.variant for record in records.read_log(log)}, set()
        for name in GPTS:
            # The layers between the first and the last have no kernels of their own.
            met |= keys_in(replace(STEPS[name], layers=3), shipped)
        assert not shipped.keys() - met, "run benchmarks/ship_logs.py"


def test_seeds_come_from_kernels_of_the_same_form_or_of_none(monkeypatch):
    monkeypatch.setattr(records, "shipped_logs", list)
    variants = [Variant((("unroll", k),)) for k in (2, 4, 8, 16)]
    elsewhere = replace(host(), threads=99)
    records.append(
        records.own_log(),
        [
            Record.of("old", elsewhere, variants[0], 1.0),
            Record.of("far", elsewhere, variants[1], 9.0, "mine"),
            Record.of("near", host(), variants[2], 1.1, "mine"),
            Record.of("unlike", host(), variants[3], 1.0, "other"),
        ],
    )
    assert records.seeds("mine", {"unroll": (1, 2, 4, 8, 16)}, 1.0) == variants[2::-1]


def test_several_writers_keep_every_record():
    code = (
        "import sys; from eingrad.schedules.records import *\n"
        "for k in range(300): append(own_log(), [Record(f'{sys.argv[1]}{k}', 't', 1, DEFAULT, 1.0, '1')])"
    )
    assert [
        writer.wait() for writer in [Popen([sys.executable, "-c", code, name]) for name in "ab"]
    ] == [0, 0]
    assert len({r.kernel for r in records.read_log(records.own_log())}) == 600


def test_an_export_keeps_the_records_that_the_file_had(tmp_path):
    log = tmp_path / "team.jsonl"
    records.append(
        log,
        [record("mine", records.DEFAULT), record("theirs", machine=replace(host(), threads=99))],
    )
    records.append(records.own_log(), [record("mine")])
    assert eg.export_tuning(log) == 1
    assert [(r.kernel, r.variant) for r in records.read_log(log)] == [
        ("theirs", VARIANT),
        ("mine", VARIANT),
    ]
