import math
import os
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from enum import IntEnum
from pathlib import Path
from tempfile import gettempdir

import numpy as np
import pytest
from safetensors import safe_open
from support import assert_close, run_python

import eingrad as eg
import eingrad.nn.functional as F
from eingrad import nn, optim
from eingrad.codegen.backends import backend_for
from eingrad.schedules import records
from eingrad.schedules.machine import host
from eingrad.schedules.records import Record, Variant

TOKENS = np.arange(40).reshape(4, 10) % 7
# With no compiler to fall back on, it takes two steps, saves, and takes one more from that file.
GO_ON = """
import sys, numpy as np, eingrad as eg
from eingrad.codegen import cache
cache.compiled = None
tokens = np.arange(40).reshape(4, 10) % 7
step = eg.load(sys.argv[1])
losses = [step(tokens, weight=w)["loss"].item() for w in (1.0, 0.5)]
step.save(sys.argv[1])
print([*losses, eg.load(sys.argv[1])(tokens, weight=2.0)["loss"].item()])
"""


def training_step():
    embedding, lstm, head = (
        nn.Embedding(7, 8),
        nn.LSTM(8, 8),
        nn.Sequential(nn.Dropout(0.2), nn.Linear(8, 7)),
    )
    opt = optim.AdamW(nn.ModuleList([embedding, lstm, head]).parameters(), lr=0.05)

    @eg.jit
    def step(tokens, weight):
        loss = weight * F.cross_entropy(
            head(lstm(embedding(tokens))[0]).flatten(0, 1), tokens.flatten()
        )
        opt.step(eg.gradients(loss, opt.params))
        return {"loss": loss, "note": ("fine", None)}

    return step


@pytest.mark.bulk
def test_a_training_step_goes_on_in_a_new_process(tmp_path):
    step = training_step()
    step(TOKENS, weight=1.0)
    step.compile(TOKENS, weight=1.0).save(tmp_path / "step")
    expected = [step(TOKENS, weight=w)["loss"].item() for w in (1.0, 0.5, 2.0)]
    environment = os.environ | {
        "EINGRAD_CACHE_DIR": str(tmp_path / "cache"),
        "PATH": "",
        "EINGRAD_NUM_THREADS": "3",
    }
    assert run_python("-c", GO_ON, tmp_path / "step", env=environment) == f"{expected}\n"
    assert not (tmp_path / "cache").exists()


def test_a_loaded_program_checks_its_arguments_and_its_data(tmp_path):
    training_step().compile(TOKENS, weight=1.0).save(tmp_path / "step")
    step = eg.load(tmp_path / "step")
    for args in ((TOKENS[1:],), (TOKENS.astype("f"),), (TOKENS, 3)):
        with pytest.raises(eg.ArgumentError, match=r"int64\[4, 10\].*weight"):
            step(*args, weight=1.0)
    with pytest.raises(IndexError):
        step(TOKENS + 1, weight=1.0)
    result = step(TOKENS, weight=1.0)
    assert result["loss"].item() == eg.load(tmp_path / "step")(TOKENS, weight=1.0)["loss"].item()
    assert result["note"] == ("fine", None)


def test_what_cannot_be_saved_faithfully_is_refused(tmp_path):
    eg.jit(lambda x, a: x + 1 if a > 0 else x).compile(eg.ones(1), 2.0).save(tmp_path / "f")
    assert eg.load(tmp_path / "f")(eg.ones(1), 2.0).item() == 2
    with pytest.raises(eg.ArgumentError, match=r"must stay 2\.0"):
        eg.load(tmp_path / "f")(eg.ones(1), -1.0)
    with pytest.raises(eg.ArgumentError, match="closure"):
        eg.jit(lambda model: model.weight + 1).compile(nn.Linear(1, 1)).save(tmp_path / "f")


def test_weights_can_be_read_back_by_name_and_are_never_stale(tmp_path):
    model = nn.Linear(1, 1, bias=False)
    program = eg.jit(lambda: model.weight.fill_(5).sum()).compile()
    program.save(tmp_path / "f", model)
    loaded = eg.load(tmp_path / "f")
    loaded()
    model.load_state_dict(loaded.state_dict())
    assert model.weight.item() == 5
    model.double()
    with pytest.raises(eg.ArgumentError, match="compile it again"):
        program.save(tmp_path / "f")


def test_hardware_that_lacks_its_instructions_refuses_it(tmp_path, monkeypatch, normal):
    model, x = nn.Linear(30, 20, dtype="bfloat16"), eg.tensor(normal(9, 30), "bfloat16")
    targets = {
        "avx512": ("x86_64-linux-gnu", "skylake-avx512"),
        "arm": ("aarch64-linux-gnu", "generic"),
    }
    for name, (triple, cpu) in targets.items():
        eg.jit(model).compile(x, target={"kind": "llvm", "mtriple": triple, "mcpu": cpu}).save(
            tmp_path / name
        )
    eg.jit(model).compile(x, target={"kind": "llvm", "mcpu": "generic"}).save(tmp_path / "any")
    assert_close(eg.load(tmp_path / "any")(x), model(x))
    avx2 = replace(host(), triple="x86_64-pc-linux-gnu", features=("+sse2", "+avx2", "-avx512f"))
    monkeypatch.setattr("eingrad.runtime.cpu.host", lambda: avx2)
    for name, cause in {"avx512": r"lacks .*avx512f", "arm": "for aarch64"}.items():
        with pytest.raises(eg.DeviceError, match=cause):
            eg.load(tmp_path / name)


def test_a_bad_file_is_refused_before_its_code_is_loaded(tmp_path):
    eg.jit(eg.relu).compile(eg.ones(3)).save(tmp_path / "good")
    content = (tmp_path / "good").read_bytes()
    (tmp_path / "flipped").write_bytes(content[:-99] + bytes([content[-99] ^ 1]) + content[-98:])
    (tmp_path / "cut").write_bytes(content[:-1])
    (tmp_path / "newer").write_bytes(content.replace(b'format\\": 2', b'format\\": 9'))
    eg.save_checkpoint(tmp_path / "checkpoint")
    causes = {
        "flipped": "damaged",
        "cut": "damaged",
        "newer": "newer",
        "checkpoint": "not an eingrad program",
        "absent": "no program",
    }
    for name, cause in causes.items():
        with pytest.raises(eg.FileError, match=f"{name}.*{cause}|{cause}.*{name}"):
            eg.load(tmp_path / name)


def test_detect_nan_guards_a_loaded_program(tmp_path):
    total = eg.zeros(())
    eg.jit(lambda x: total.add_(x.log())).compile(eg.ones(())).save(tmp_path / "f")
    loaded = eg.load(tmp_path / "f")
    with eg.detect_nan(), pytest.raises(eg.NotFiniteError):
        loaded(-eg.ones(()))
    assert loaded(eg.ones(())).item() == 0


def stored(path):
    with safe_open(path, "numpy") as file:
        code = [file.get_tensor(name).tobytes() for name in file.keys() if "code" in name]  # noqa: SIM118
        return file.metadata()["eingrad-program"], code


def test_a_program_runs_shows_and_saves_the_same_code_after_tuning(tmp_path, monkeypatch, normal):
    monkeypatch.setenv("EINGRAD_CACHE_DIR", str(tmp_path))
    a, b = normal(24, 900), normal(900, 24)
    program = eg.matmul.compile(a, b)
    (kernel,), source, result = program.kernels, program.source(), program(a, b)
    program.save(tmp_path / "before")
    options = backend_for(host()).search_space(kernel.kernel, {})
    variant = Variant(tuple(sorted((name, min(values)) for name, values in options.items())))
    records.append(records.own_log(), [Record.of(kernel.key, host(), variant, 1.0)])

    program.save(tmp_path / "after")
    eg.matmul.compile(a, b).save(tmp_path / "fresh")
    assert stored(tmp_path / "after") == stored(tmp_path / "fresh") != stored(tmp_path / "before")
    (shown,) = program.kernels
    assert shown.tuned and program.source() != source
    assert program(a, b).tolist() == eg.load(tmp_path / "after")(a, b).tolist()
    assert_close(program(a, b), result)


def test_a_program_runs_what_it_shows_when_another_process_has_tuned(tmp_path, monkeypatch, normal):
    monkeypatch.setenv("EINGRAD_CACHE_DIR", str(tmp_path))
    a = normal(40, 40)
    eg.matmul(a, a)
    key = eg.matmul.compile(a, a).kernels[0].key
    records.own_log().parent.mkdir()
    records.own_log().write_text(Record.of(key, host(), Variant((("tile_rows", 2),)), 1.0).line())
    program, calls = eg.matmul.compile(a, a), []
    monkeypatch.setattr(program.kernels[0].binary, "function", calls.append)
    program(a, a)
    assert program.kernels[0].tuned and len(calls) == 1
    records.append(records.own_log(), [])  # so that later tests do not get that function


@pytest.mark.parametrize("target", [None, {"kind": "llvm", "mtriple": "aarch64-linux-gnu"}])
def test_it_holds_file_names_and_no_folders(target, tmp_path):
    eg.jit(lambda x, ids: x[ids]).compile(eg.ones(9), TOKENS, target=target).save(tmp_path / "f")
    content = (tmp_path / "f").read_bytes()
    assert b"test_saving.py" in content
    for folder in (Path(__file__).parent, Path(eg.__file__).parent, sys.prefix, gettempdir()):
        assert f"{folder}/".encode() not in content


def test_its_errors_quote_no_other_file_of_the_same_name(tmp_path, monkeypatch):
    eg.jit(lambda x, ids: x[ids]).compile(eg.ones(9), TOKENS).save(tmp_path / "f")
    monkeypatch.chdir(tmp_path)
    Path("test_saving.py").write_text("stranger\n" * 999)
    with pytest.raises(IndexError, match=r'File "test_saving.py", line \d+') as caught:
        eg.load("f")(eg.ones(9), TOKENS + 9)
    assert "stranger" not in str(caught.value)


def test_values_that_are_equal_but_not_the_same_are_refused(tmp_path):
    mask = np.ones(1, bool)
    eg.jit(lambda x, n: x + n).compile(mask, 1).save(tmp_path / "plain")
    with pytest.raises(eg.ArgumentError, match="saved for the arguments"):
        eg.load(tmp_path / "plain")(mask, True)
    signed = eg.jit(lambda x, a: x * math.copysign(1, a))
    signed.compile(mask, 0.0).save(tmp_path / "zero")
    with pytest.raises(eg.ArgumentError, match=r"must stay 0\.0"):
        eg.load(tmp_path / "zero")(mask, -0.0)
    signed.compile(mask, math.nan).save(tmp_path / "nan")
    assert eg.load(tmp_path / "nan")(mask, math.nan).item() == 1


def test_named_tuples_and_enums_must_be_the_same(tmp_path):
    point, swapped = namedtuple("Point", "x y"), namedtuple("Point", "y x")
    mode, one = IntEnum("Mode", "double"), eg.ones(1)
    f = eg.jit(lambda p, how: p.x * 2 if how is mode.double else p.y)
    f.compile(point(one, one), mode.double).save(tmp_path / "f")
    loaded = eg.load(tmp_path / "f")
    assert loaded(point(one, one), mode.double).item() == 2
    for args in ((swapped(one, one), mode.double), (point(one, one), 1)):
        with pytest.raises(eg.ArgumentError, match=r"a tuple of x, y.*Mode\.double"):
            loaded(*args)


def test_it_does_not_ignore_autocast(tmp_path):
    a = eg.ones(2, 2)
    eg.matmul.compile(a, a).save(tmp_path / "full")
    with eg.autocast():
        eg.matmul.compile(a, a).save(tmp_path / "half")
        assert eg.load(tmp_path / "half")(a, a).dtype == "bfloat16"
        with pytest.raises(eg.ArgumentError, match="autocast"):
            eg.load(tmp_path / "full")(a, a)
    assert eg.load(tmp_path / "half")(a, a).dtype == "bfloat16"


def test_state_that_shares_memory_stays_shared_or_is_refused(tmp_path):
    base = eg.zeros(4)
    view = base[1:]
    eg.jit(lambda: (base.add_(1), view.sum())[1]).compile().save(tmp_path / "f")
    loaded = eg.load(tmp_path / "f")
    assert [loaded().item(), loaded().item()] == [3, 6]
    memory = np.zeros(4, "f")
    whole, part = eg.from_dlpack(memory), eg.from_dlpack(memory[1:])
    with pytest.raises(eg.Error, match=r"share|overlap"):
        eg.jit(lambda: (part.sum(), whole.add_(1))[0]).compile().save(tmp_path / "f")


def test_threads_draw_different_numbers_from_one_loaded_program(tmp_path):
    eg.jit(lambda: eg.rand(1 << 18)).compile().save(tmp_path / "f")
    loaded = eg.load(tmp_path / "f")
    with ThreadPoolExecutor(4) as pool:
        draws = set(pool.map(lambda _: tuple(loaded().numpy()[:4]), range(200)))
    assert len(draws) == 200


@pytest.mark.skipif("+avx2" not in host().features, reason="needs a processor that can load it")
@pytest.mark.filterwarnings("error")
def test_a_program_from_before_the_masks_were_fenced_is_pointed_out(tmp_path):
    target = {"kind": "llvm", "mcpu": "haswell", "num-cores": 1}
    eg.jit(eg.neg).compile(eg.ones(2), target=target).save(tmp_path / "f")
    loaded = eg.load(tmp_path / "f")
    del loaded._header["accesses"]
    loaded.save(tmp_path / "f")
    with pytest.warns(UserWarning, match="compile and save it again"):
        assert eg.load(tmp_path / "f")(eg.ones(2)).tolist() == [-1, -1]
