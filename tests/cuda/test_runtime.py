"""Tensors, state, faults and other libraries, on the GPU."""

import contextlib
import copy
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import emulator as emulation
import gpu as gpu_benchmark
import gpu_operators
import numpy as np
import pytest
import steps
import torch
from support import assert_close, assert_same
from tiers import mostly_slow

import eingrad as eg
import eingrad.nn.functional as F
from eingrad import nn, optim
from eingrad.cli import main
from eingrad.runtime import dlpack
from eingrad.runtime.cuda.driver import api
from eingrad.runtime.registry import as_device
from eingrad.schedules import records
from eingrad.schedules.cuda import FAMILIES
from eingrad.schedules.cuda.gpu import Gpu
from eingrad.tools import tuning

pytestmark = pytest.mark.usefixtures("gpu")


def test_tensors_are_made_on_a_device_and_stay_there(normal):
    data = normal(3, 4)
    x = eg.tensor(data, device="cuda")
    made = [
        x + 1,
        x.T,
        x.double(),
        eg.tensor(x),
        eg.zeros_like(x),
        eg.rand_like(x),
        copy.deepcopy(x),
    ]
    made += [f(3, device="cuda") for f in (eg.zeros, eg.arange, eg.eye, eg.randn)]
    made += [x * eg.tensor(2.0), x + data, eg.ones(2).cuda(), eg.ones(2).to(x)]
    assert {y.device for y in made} == {"cuda"} and x.to("cuda") is x and "device='cuda'" in repr(x)
    assert x.cpu().device == "cpu"
    x[1] = 7
    x.T[0] += eg.ones(3, device="cuda")
    data[1] = 7
    data[:, 0] += 1
    assert_same(x, data)
    assert_same(x.T * 2, data.T * 2)
    assert_same(x[1:] * 2, data[1:] * 2)
    assert_same(eg.zeros(3, 4).assign(x), data)
    assert (x[:0] + 1).numpy().shape == (0, 4)


def test_a_mix_of_devices_is_refused_by_name():
    on_gpu, on_cpu = eg.ones(3, device="cuda"), eg.ones(3)
    with pytest.raises(eg.DeviceError, match=r"'bias' of shape \(3,\) is on cpu, but .* on cuda"):
        eg.jit(lambda x, bias: x + bias)(on_gpu, on_cpu)
    with pytest.raises(eg.DeviceError, match="a program has one device"):
        eg.jit(lambda x: x.cpu())(on_gpu)
    with pytest.raises(eg.DeviceError, match="no GPU number 99"):
        eg.ones(1, device="cuda:99")


def test_an_optimizers_state_follows_its_model_to_the_gpu():
    model = nn.Linear(1, 1, bias=False)
    opt, start = optim.SGD(model.parameters(), 1.0, momentum=0.5), model.weight.item()
    for device in ("cpu", "cuda"):
        opt.step([eg.ones_like(model.to(device).weight)])
    assert model.weight.item() == pytest.approx(start - 2.5)


def test_with_no_gpu_the_error_says_so(tmp_path):
    command = [
        sys.executable,
        "-m",
        "eingrad",
        "train",
        "--device",
        "cuda",
        "--out",
        tmp_path / "run",
    ]
    done = subprocess.run(
        command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )
    assert done.returncode and "CUDA GPU here" in done.stderr and len(done.stderr.splitlines()) == 1
    assert not (tmp_path / "run").exists()


def test_too_little_memory_is_reported_with_the_size():
    with pytest.raises(eg.OutOfMemoryError, match=r"needs 4,096\.0 GiB more, and .* is free"):
        eg.jit(lambda: eg.ones(1 << 20, 1 << 20, device="cuda"))()
    assert eg.ones(2, device="cuda").sum().item() == 2


def test_memory_is_given_back(emulator):
    double, x = eg.jit(lambda x: x * 2), eg.ones(1000, device="cuda")
    double(x)
    gc.collect()
    before = emulator.allocated_bytes
    for _ in range(20):
        double(x)
    assert emulator.allocated_bytes == before


def test_a_fault_changes_no_state_and_raises_at_the_next_read():
    table, calls = eg.arange(5.0, device="cuda"), eg.zeros((), device="cuda")

    @eg.jit
    def look_up(ids, divisor):
        calls.add_(1)
        table.mul_(2)
        return eg.compute(lambda t: table[ids[t]] + ids[t] // divisor[()])

    for ids, divisor, error in (([0, 5], 1, IndexError), ([0, 1], 0, ZeroDivisionError)):
        result = look_up(np.array(ids), np.array(divisor))
        with pytest.raises(error, match=r"(?s)earlier call on the GPU.*table\[ids\[t\]\]"):
            result.numpy()
        assert (calls.item(), table.tolist()) == (0, [0, 1, 2, 3, 4])
    assert look_up(np.array([1, 4]), np.array(2)).tolist() == [2, 10] and calls.item() == 1


def test_random_bits_are_those_of_the_cpu():
    def draws(*devices):
        eg.manual_seed(3)
        return [
            (eg.rand(999, device=d).tolist(), eg.randint(1 << 40, (9,), device=d).tolist())
            for d in devices
        ]

    assert draws("cuda", "cpu", "cuda") == draws("cpu", "cpu", "cpu")


def test_two_threads_can_draw_on_two_devices():
    eg.manual_seed(0)
    expected = {tuple(eg.rand(4).tolist()) for _ in range(300)}
    eg.manual_seed(0)
    with ThreadPoolExecutor(2) as pool:
        drawn = pool.map(
            lambda device: tuple(eg.rand(4, device=device).tolist()), ["cpu", "cuda"] * 150
        )
    assert set(drawn) == expected


def test_state_that_is_swapped_and_scans(normal, either_order):
    a, b = eg.arange(6.0, device="cuda").view(2, 3).clone(), eg.zeros(2, 3, device="cuda")

    @eg.jit
    def swap():
        old = a.clone()
        a.assign(b.flip(1))
        b.assign(old.flip(1))

    swap()
    assert (a.tolist(), b.tolist()) == ([[0] * 3] * 2, [[2, 1, 0], [5, 4, 3]])
    lstm, x = nn.LSTM(3, 5), normal(7, 3, 3)
    slope = eg.grad(lambda x: lstm(x)[0].square().sum())
    expected = slope(x)
    lstm.to("cuda")
    assert slope(x).device == "cuda"
    assert_close(slope(x), expected)


def gpt_step(device, dtype):
    eg.manual_seed(0)
    model = nn.GPT(37, 32, 64, 2, 2, bias=True, dropout=0.1).to(device)
    opt = optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)

    @eg.jit
    def step(tokens):
        with eg.autocast(dtype):
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        opt.step(optim.clip_grad_norm(eg.gradients(loss, opt.params), 1.0))
        return loss

    return model, opt, step


TOKENS = np.random.default_rng(0).integers(37, size=(3, 4, 33))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), mostly_slow([("bfloat16", 2e-2), ("float32", 1e-4)], 2)
)
def test_three_steps_of_a_gpt_match_the_cpu(dtype, tolerance, either_order):
    results = []
    for device in ("cuda", "cpu"):
        model, _, step = gpt_step(device, dtype)
        losses = [step(tokens).item() for tokens in TOKENS]
        results.append(
            (
                np.array(losses),
                np.concatenate([p.numpy().ravel() for p in model.parameters() if p.ndim > 1]),
            )
        )
        assert {(p.device, p.dtype) for p in model.parameters()} == {(device, "float32")}
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, tolerance)


def test_a_step_is_one_graph_launch_and_reads_nothing_back(emulator):
    model, opt, step = gpt_step("cuda", "float32")
    step(TOKENS[0])

    def counts():
        return np.array(
            [
                emulator.graph_launches,
                emulator.launches,
                emulator.downloads,
                emulator.uploaded_bytes,
            ]
        )

    before, losses = counts(), []
    for tokens in TOKENS:
        opt.lr *= 0.5
        losses.append(step(tokens))
    *calls, uploaded = counts() - before
    assert calls == [3, 0, 0] and uploaded < sum(p.numel() for p in model.parameters())


def test_uploads_do_not_wait_for_the_stream_until_the_staging_memory_is_full(emulator, monkeypatch):
    total, add = eg.zeros(1 << 18, device="cuda"), eg.jit(lambda total, x: total.add_(x))
    add(total, np.zeros(1 << 18, "f"))
    monkeypatch.setattr(as_device("cuda")._memory, "_staged_bytes", 0)
    before, stalls = emulator.stalls, []
    for k in range(40):  # a mebibyte each
        add(total, np.full(1 << 18, k, "f"))
        stalls.append(emulator.stalls - before)
    assert (stalls[25], stalls[-1]) == (0, 1) and total.numpy().tolist() == [780] * (1 << 18)


def test_like_kernels_share_a_launch(emulator, either_order, normal):
    def launches(count):
        params = [eg.tensor(normal(300), device="cuda") for _ in range(count)]
        opt, expected = optim.SGD(params, 0.5, momentum=1.0), [x.numpy() * 0.3125 for x in params]
        step = eg.jit(lambda: opt.step([x / 2 for x in params]))
        step()
        before = emulator.graph_nodes + emulator.launches
        step()
        after = emulator.graph_nodes + emulator.launches
        assert_close(eg.stack(params), np.stack(expected))
        return after - before

    assert launches(3) == launches(30) == 2


def test_another_library_can_capture_a_call_in_its_graph(emulator, normal):
    device, driver = as_device("cuda"), api()
    x, w = (eg.tensor(normal(256, 256), device="cuda") for _ in range(2))
    f = eg.jit(lambda x, scale: (x.T @ w).softmax(1) * scale)
    f(x, 2.0)
    pool = [device.allocate((8 << 20,), eg.uint8) for _ in range(8)]
    stream, unused = device.call("cuStreamCreate", 1), iter(pool)
    mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    device.call("cuStreamBeginCapture", stream, mode)
    try:
        with device.captured(int(stream), lambda _: next(unused)):
            y = f(x, 3.0)
    finally:
        graph = device.call("cuStreamEndCapture", stream)
    replay = device.call("cuGraphInstantiate", graph, 0)
    for _ in range(2):
        x.assign(normal(256, 256))
        expected = f(x, 3.0).numpy()
        f(w, 5.0)  # which must not change what the graph sees
        device.call("cuGraphLaunch", replay, 0)
        assert_same(y, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch on a real GPU")
def test_pytorch_can_capture_an_exported_operator():
    @eg.to_torch
    def scaled(x, w):
        return (x * w).softmax(-1)

    def loss(x, w):
        return scaled(x.sin(), w).square().sum()

    compiled = torch.compile(loss, mode="reduce-overhead")
    for _ in range(4):  # it warms up, records, and then replays
        inputs = [torch.randn(s, device="cuda", requires_grad=True) for s in ((9, 64), (64,))]
        actual, expected = (torch.autograd.grad(f(*inputs), inputs) for f in (compiled, loss))
        torch.testing.assert_close(actual, expected)


def test_dlpack_shares_memory_both_ways(normal):
    data = normal(6, 10)
    x = eg.tensor(data, "bfloat16", "cuda")
    assert x.__dlpack_device__() == (2, 0)
    whole, part = eg.from_dlpack(x), eg.from_dlpack(x.T[3:, ::2])
    x.mul_(2)
    assert whole.backing.array.address == x.backing.array.address and (
        whole.dtype,
        part.device,
    ) == (
        "bfloat16",
        "cuda",
    )
    assert_same(part, x.numpy().T[3:, ::2])
    part.zero_()
    assert not x.numpy()[::2, 3:].any()

    class Foreign:
        __dlpack__, __dlpack_device__ = x[1].__dlpack__, x.__dlpack_device__

    expected = x.numpy()[1]
    del x, whole, part
    gc.collect()
    assert_same(eg.neg(Foreign()), -expected)


def test_a_tensor_can_be_assigned_from_another_in_its_own_memory():
    x = eg.arange(1000.0, device="cuda")
    x.assign(eg.from_dlpack(x).flip(0))
    assert x.tolist() == list(range(999, -1, -1))


def test_dlpack_makes_the_consumer_s_stream_wait(emulator, monkeypatch):
    x = eg.ones(2, 3, dtype="int16", device="cuda")
    emulator.waiting_stream = 0
    x.__dlpack__(stream=1)
    assert emulator.waiting_stream == 0
    capsule = x.T.__dlpack__(stream=0xABC0)
    assert emulator.waiting_stream == 0xABC0
    # Emulated memory is the host's, so PyTorch can vouch for the rest of the capsule.
    dlpack._contents(capsule).device_type = 1
    theirs = torch.from_dlpack(capsule)
    assert (theirs.dtype, theirs.stride(), theirs.data_ptr()) == (
        torch.int16,
        (1, 3),
        x.backing.array.address,
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch on a real GPU")
def test_dlpack_with_pytorch_on_another_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.ones(2048, 2048, device="cuda")
        y = eg.neg(x @ x)
        shared = torch.from_dlpack(y)
        assert shared.data_ptr() == y.backing.array.address and (shared == -2048).all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch on a real GPU")
@pytest.mark.parametrize("use", [eg.neg, lambda x: -eg.tensor(x)], ids=["argument", "copy"])
def test_an_array_of_another_stream_can_be_changed_after_the_call(use):
    busy = eg.ones(4096, 4096, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):  # the first time, compiling hides the race
            x = torch.ones(1000, device="cuda")
            for _ in range(5):
                eg.matmul(busy, busy)
            y = use(x)
            x.zero_()
            assert y.tolist() == [-1] * 1000


def test_dlpack_copies_only_where_it_may():
    x = eg.arange(6.0, device="cuda")
    assert np.from_dlpack(x, device="cpu").tolist() == x.tolist()
    with pytest.raises(BufferError, match="only a copy"):
        np.from_dlpack(x, device="cpu", copy=False)
    with pytest.raises(BufferError, match="move it"):
        x.cpu().__dlpack__(dl_device=(2, 0))


def test_a_fault_leaves_python_state_as_it_was():
    state = {"h": (first := eg.ones(2, device="cuda"))}
    f = eg.jit(lambda ids: state.update(h=state["h"][ids] * 2))
    with pytest.raises(IndexError):
        f(np.array([0, 2]))
    assert state["h"] is first
    f(np.array([0, 1]))
    assert state["h"].tolist() == [2, 2]


def test_a_saved_program_keeps_its_state_on_the_gpu(tmp_path, monkeypatch):
    total = eg.zeros(3, device="cuda")
    step = eg.jit(
        lambda ids: total.add_(eg.scan(lambda c, x: (c + x, None), total, eg.eye(3)[ids])[0])
    )
    step.compile(np.array([0, 2])).save(tmp_path / "step")
    monkeypatch.setattr("eingrad.codegen.cuda.nvrtc.machine_code", None)
    loaded = eg.load(tmp_path / "step")
    assert [loaded(np.array([0, 2])).tolist() for _ in range(2)] == [[1, 0, 1], [3, 0, 3]]
    with pytest.raises(IndexError):
        loaded(np.array([0, 3])).tolist()


@pytest.mark.parametrize(
    ("capability", "shared_kib", "problem"),
    [(86, 99, None), (89, 99, None), (86, 8, "shared memory"), (90, 227, "it is for sm_80")],
)
def test_a_saved_program_runs_on_later_gpus_of_its_generation(
    capability, shared_kib, problem, emulator, tmp_path, monkeypatch
):
    device, x = as_device("cuda"), eg.ones(70, 70, device="cuda")
    eg.matmul.compile(x, x, target="nvidia/nvidia-a100").save(tmp_path / "program")
    monkeypatch.setattr(device, "_gpu", Gpu(capability, 84, shared_kib << 10))
    with pytest.raises(eg.DeviceError, match=problem) if problem else contextlib.nullcontext():
        assert_same(eg.load(tmp_path / "program")(x, x), np.full((70, 70), 70))


@pytest.mark.slow
def test_profile_and_tune(gpu, normal, monkeypatch, tmp_path):
    monkeypatch.setenv("EINGRAD_CACHE_DIR", str(tmp_path))
    if gpu:
        monkeypatch.setattr(tuning, "Bench", emulation.EmulatedBench)
    a, machine = eg.tensor(normal(96, 96), device="cuda"), as_device("cuda").machine
    assert machine.name in str(eg.profile(eg.matmul, a, a))
    (kernel,) = eg.tune(eg.matmul, a, a, seconds=15).kernels
    assert kernel.trials and not kernel.failures and not kernel.error
    assert len(records.trials(kernel.key, machine)) == kernel.trials
    assert_close(eg.matmul(a, a), a.numpy() @ a.numpy())


@pytest.mark.slow
def test_the_command_line_trains_and_samples(tmp_path, capsys):
    (tmp_path / "text").write_text("abcdefg " * 100)
    sizes = "--steps 40 --warmup 0 --lr 0.03 --layers 1 --width 16 --heads 1 --context 8 --batch 4"
    run = str(tmp_path / "run")
    main(
        [
            "train",
            str(tmp_path / "text"),
            "--out",
            run,
            "--device",
            "cuda",
            "--dtype",
            "float16",
            *sizes.split(),
        ]
    )
    capsys.readouterr()
    for device in ("cuda", "cpu"):
        main(
            [
                "sample",
                run,
                "--prompt",
                "ab",
                "--length",
                "12",
                "--temperature",
                "0",
                "--device",
                device,
            ]
        )
        assert capsys.readouterr().out == "abcdefg abcdef\n"


@pytest.mark.slow
def test_the_check_reaches_every_family(capsys):
    assert main(["check", "--device", "cuda"]) == 0
    report = capsys.readouterr().out
    assert all(family.name in report for family in FAMILIES) and "agree with the CPU" in report


@pytest.mark.slow
def test_the_operator_benchmark_runs(capsys):
    gpu_operators.main(["lstm", "--tokens", "128", "--alone", "--rounds", "1", "--calls", "1"])
    assert "1.00x eingrad's time" in capsys.readouterr().out


@pytest.mark.bulk
def test_the_step_benchmark_runs(capsys, monkeypatch):
    monkeypatch.setitem(steps.STEPS, "char", steps.Step(2, 11, 16, 32, 1, 1))
    gpu_benchmark.main(["char", "--peers", "--rounds", "1", "--steps", "1"])
    assert "TFLOP/s" in capsys.readouterr().out
