import os
from dataclasses import replace

import numpy as np
import pytest
from support import assert_close, run_python

import eingrad as eg
import eingrad.nn.functional as F
from eingrad import nn, optim
from eingrad.schedules.machine import host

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
    monkeypatch.setattr("eingrad.runtime.devices.host", lambda: avx2)
    for name, cause in {"avx512": r"lacks .*avx512f", "arm": "for aarch64"}.items():
        with pytest.raises(eg.DeviceError, match=cause):
            eg.load(tmp_path / name)


def test_a_bad_file_is_refused_before_its_code_is_loaded(tmp_path):
    eg.jit(eg.relu).compile(eg.ones(3)).save(tmp_path / "good")
    content = (tmp_path / "good").read_bytes()
    (tmp_path / "flipped").write_bytes(content[:-99] + bytes([content[-99] ^ 1]) + content[-98:])
    (tmp_path / "cut").write_bytes(content[:-1])
    (tmp_path / "newer").write_bytes(content.replace(b'format\\": 1', b'format\\": 9'))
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
