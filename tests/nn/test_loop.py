import signal
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from support import assert_close

import eingrad as eg
import eingrad.nn.functional as F
from eingrad import nn, optim
from eingrad.nn.resuming import Progress
from eingrad.optim import lr_scheduler

SCHEDULES = {
    "function": lambda opt: lambda step: 0.3 / (step + 1),
    "scheduler": lambda opt: lr_scheduler.MultiStepLR(opt, [2, 7, 7]),
    "plateau": lambda opt: lr_scheduler.ReduceLROnPlateau(opt, patience=1),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def batches(step):
    x = np.random.default_rng(step).standard_normal((8, 3), np.float32)
    return x, x[:, :1]


def new_loop(seed=0, width=4, activation=nn.Tanh, lr=0.1, schedule="function", **options):
    eg.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, width), activation(), nn.Dropout(0.3), nn.Linear(width, 1))
    opt = optim.Adam(model.parameters(), lr)
    return nn.TrainingLoop(
        model,
        opt,
        lambda x, y: F.mse_loss(model(x), y),
        schedule=SCHEDULES[schedule](opt),
        **options,
    )


def run(loop, path, stop_at=None, number=signal.SIGINT):
    """The score is best at step 4, so a run that stops after it must remember those weights."""

    def on_step(*_):
        if loop.progress.step == stop_at:
            signal.raise_signal(number)

    def validate():
        return {"distance": abs(loop.progress.step - 4), "output": loop.model(eg.ones(1, 3)).item()}

    rows = loop.run(
        batches,
        11,
        every=2,
        validate=validate,
        keep_best="distance",
        checkpoint=path,
        on_step=on_step,
    )
    tensors = {name: x.tobytes() for name, x in safetensors.numpy.load_file(path).items()}
    weights = [x.tolist() for x in loop.model.parameters()]
    return rows, tensors, weights, loop.progress, loop.optimizer.lr, eg.rand(2).tolist()


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_stopped_run_goes_on_bit_for_bit(schedule):
    def fresh(seed):
        scaler = optim.GradScaler(growth_interval=3)
        return new_loop(seed, schedule=schedule, clip=0.5, scaler=scaler)

    with eg.interpreted() if schedule != "function" else nullcontext():
        unbroken, handler = run(loop := fresh(0), "unbroken"), signal.getsignal(signal.SIGTERM)
        assert loop.model.eval()(eg.ones(1, 3)).item() == unbroken[0][1]["output"]
        assert loop.optimizer.lr < 0.05
        for seed, (step, number) in enumerate([(5, signal.SIGINT), (8, signal.SIGTERM)]):
            with pytest.raises(nn.Stopped, match=f"step {step} is saved") as stop:
                run(fresh(seed), "run", step, number)
            assert stop.value.signal == number and Progress.read("run").step == step
        assert run(fresh(2), "run") == unbroken and signal.getsignal(signal.SIGTERM) is handler
        assert run(fresh(3), "run") == unbroken  # Nothing is left to do but to take the best.


def test_the_loop_follows_pytorch(interpreted):
    model, theirs = nn.Linear(3, 1), torch.nn.Linear(3, 1)
    model.load_state_dict(theirs.state_dict())
    opt, their_opt = optim.SGD(model.parameters(), 0.2), torch.optim.SGD(theirs.parameters(), 0.2)
    their_schedule, losses = torch.optim.lr_scheduler.StepLR(their_opt, 2), []
    for step in range(5):
        x, y = map(torch.tensor, batches(step))
        their_opt.zero_grad()
        (loss := torch.nn.functional.mse_loss(theirs(x), y)).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        their_opt.step()
        their_schedule.step()
        losses.append(loss.item())
    schedule = lr_scheduler.StepLR(opt, 2)
    loop = nn.TrainingLoop(
        model, opt, lambda x, y: F.mse_loss(model(x), y), schedule=schedule, clip=0.5
    )
    rows = loop.run(batches, 5, every=3)
    assert [row["step"] for row in rows] == [3, 5]
    expected = [np.mean(losses[:3]), np.mean(losses[3:])]
    assert [row["train_loss"] for row in rows] == pytest.approx(expected, rel=1e-5)
    assert_close(model.weight, theirs.weight.detach())


@pytest.mark.parametrize(
    ("built", "given", "cause"),
    [
        ({"width": 5}, {}, "different model"),
        ({"activation": nn.ReLU}, {}, "different model"),
        ({"lr": 0.5}, {}, "different optimizer"),
        ({"schedule": "plateau"}, {}, "different scheduler"),
        ({}, {"batches": lambda step: batches(step + 1)}, "different first batch of data"),
        ({}, {"identity": {"text": "b"}}, "different text"),
        ({}, {"identity": None}, "different text"),
        ({}, {"keep_best": "train_loss"}, "different choice of best weights"),
        ({}, {"steps": 1}, "has done 2 steps already"),
        ({}, {"checkpoint": "plain"}, "not written by a training loop"),
        ({}, {"batches": lambda _: (np.random.rand(8, 3),)}, "could not be resumed"),
    ],
)
def test_what_would_not_be_the_same_run_is_refused(built, given, cause, interpreted):
    options = {"batches": batches, "steps": 2, "checkpoint": "run", "identity": {"text": "a"}}
    new_loop().run(**options)
    good, loop = Path("run").read_bytes(), new_loop(1, **built)
    weights = [x.tolist() for x in loop.model.parameters()]
    eg.save_checkpoint("plain", loop.model)
    with pytest.raises(eg.Error, match=cause):
        loop.run(**options | given)
    assert Path("run").read_bytes() == good
    assert [x.tolist() for x in loop.model.parameters()] == weights


def test_divergence_leaves_the_last_checkpoint_to_go_on_from(interpreted):
    def spoiled(step):
        return tuple(x * (np.nan if step == 4 else 1) for x in batches(step))

    with pytest.raises(eg.NotFiniteError, match="the loss became nan at step 5"):
        (loop := new_loop()).run(spoiled, 6, every=3, checkpoint="run")
    assert Progress.read("run").step == 3
    assert loop.run(batches, 6, every=3, checkpoint="run") == new_loop().run(batches, 6, every=3)


def test_a_second_ctrl_c_and_one_with_no_checkpoint_act_at_once(interpreted):
    for checkpoint, count in (("run", 2), (None, 1)):

        def on_step(*_, count=count):
            for _ in range(count):
                signal.raise_signal(signal.SIGINT)

        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt) as stop:
            new_loop().run(batches, 3, checkpoint=checkpoint, on_step=on_step)
        signal.signal(signal.SIGINT, before)
        assert stop.type is KeyboardInterrupt and Progress.read("run").step == 0


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"every": 0}, "every must be"),
        ({"keep_best": "accuracy"}, "one of step, train_loss"),
        ({"batches": lambda step: batches(step)[0]}, "a batch is a tuple"),
        ({"validate": lambda: 0.5}, "must give a dict"),
        ({"checkpoint": "absent/run"}, "cannot write the checkpoint"),
    ],
)
def test_a_mistake_is_named(mistake, cause, interpreted):
    with pytest.raises(eg.Error, match=cause):
        new_loop().run(**{"batches": batches, "steps": 1} | mistake)


def test_a_module_that_does_more_in_train_is_put_back_by_train(interpreted):
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    model, seen = Merging(3, 1).train(), []
    opt = optim.SGD(model.parameters(), 0.1)
    loop = nn.TrainingLoop(model, opt, lambda x, y: F.mse_loss(model(x), y))
    loop.run(batches, 3, every=1, on_step=lambda *_: seen.append(model.is_merged))
    assert seen == [False] * 3


@pytest.mark.parametrize("mistake", [{"validate": lambda: {"a": [1, 2]}}, {"keep_best": "typo"}])
def test_a_mistake_in_validation_costs_no_steps(mistake, interpreted):
    with pytest.raises(eg.ArgumentError):
        new_loop().run(batches, 4, every=2, checkpoint="run", **mistake)
    assert Progress.read("run").step == 2
    assert new_loop().run(batches, 4, every=2, checkpoint="run") == new_loop().run(
        batches, 4, every=2
    )


def test_a_batch_of_nests_and_numbers_goes_on_from_a_file_that_save_wrote(interpreted):
    def nested(step):
        return dict(zip("xy", batches(step), strict=True)), 0.5

    def trained(steps, **options):
        eg.manual_seed(0)
        model = nn.Linear(3, 1)
        opt = optim.SGD(model.parameters(), 0.1)
        loop = nn.TrainingLoop(model, opt, lambda b, w: w * F.mse_loss(model(b["x"]), b["y"]))
        return loop, loop.run(nested, steps, every=2, identity={"data": Path("here")}, **options)

    trained(2, checkpoint="run")[0].save("copy")
    assert trained(4, checkpoint="copy")[1] == trained(4)[1]
