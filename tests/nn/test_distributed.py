"""Two forked processes, which find each other through a file and talk on the loopback interface."""

import multiprocessing
import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch.distributed
from support import assert_close

import eingrad as eg
import eingrad.nn.functional as F
from eingrad import nn, optim


def as_rank(rank, work, folder):
    os.chdir(folder)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    with eg.interpreted():
        return work(eg.World())


@pytest.fixture
def on_two_ranks(tmp_path):
    def results(work):
        with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
            return list(pool.map(as_rank, (0, 1), [work] * 2, [tmp_path] * 2, timeout=120))

    return results


def weight_and_draw(world):
    eg.manual_seed(world.rank)
    world.share(model := nn.Linear(1, 1))
    return model.weight.item(), eg.rand(1).item()


def test_ranks_share_weights_but_not_random_numbers(on_two_ranks):
    first, second = on_two_ranks(weight_and_draw)
    assert first[0] == second[0] and first[1] != second[1]


def batches(step):
    x = np.random.default_rng(step).standard_normal((8, 3), np.float32)
    return x, x[:, :1]


def trained(world, dropout=0.0, **options):
    eg.manual_seed(world.rank)
    model = nn.Sequential(nn.Dropout(dropout), nn.Linear(3, 1))
    opt = optim.Adam(model.parameters(), 0.1)
    loop = nn.TrainingLoop(model, opt, lambda x, y: F.mse_loss(model(x), y), world=world)
    rows = loop.run(batches, 6, every=2, **options)
    return model[1].weight.tolist(), [row["train_loss"] for row in rows]


def test_two_ranks_train_as_one_process_does(on_two_ranks, interpreted):
    first, second = on_two_ranks(trained)
    assert first == second
    for shared, alone in zip(first, trained(eg.World()), strict=True):
        assert_close(shared, alone, 1e-5)


def stopped_and_resumed(world):
    losses = []

    def on_step(loss, _):
        losses.append(loss)
        if (world.rank, len(losses)) == (1, 3):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(nn.Stopped) as stop:
        trained(world, 0.5, checkpoint="run", on_step=on_step)
    resumed = trained(world, 0.5, checkpoint="run", on_step=on_step)
    with pytest.raises(eg.FileError, match="each must see the same checkpoint"):
        trained(world, 0.5, checkpoint="run" if world.is_first else "elsewhere")
    return (stop.value.signal, stop.value.step, len(losses)), resumed, trained(world, 0.5)


def test_a_signal_to_one_rank_stops_both_and_they_go_on_bit_for_bit(on_two_ranks):
    for stop, resumed, unbroken in on_two_ranks(stopped_and_resumed):
        assert stop == (signal.SIGTERM, 3, 6) and resumed == unbroken


@pytest.fixture
def on_gpus(monkeypatch):
    """Stands in for `torch.distributed`, as the second of two processes on one machine."""
    for name, value in {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    distributed = mock.Mock(new_group=lambda backend, timeout: (backend, timeout.total_seconds()))

    def gather(places, own, _):
        places[:] = (*own[:2], "cuda:0"), own

    distributed.all_gather_object = gather
    monkeypatch.setattr(torch, "distributed", distributed)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    return distributed


def test_ranks_do_not_share_a_gpu(on_gpus):
    assert eg.World("cuda").device == "cuda:1" and eg.World("cuda:2").device == "cuda:2"
    with pytest.raises(eg.ArgumentError, match="several processes would use cuda:0"):
        eg.World("cuda:0")


def test_ranks_wait_for_each_other_where_a_dead_one_is_noticed(on_gpus):
    eg.World("cuda")._sum_in_place(eg.ones(3))
    groups = [call.kwargs["group"] for call in on_gpus.all_reduce.call_args_list]
    assert groups == [("gloo", 6 * 3600), ("nccl", 600)]
