import signal

import numpy as np
import pytest
from support import assert_close

import eingrad as eg
import eingrad.nn.functional as F
from eingrad import nn, optim
from eingrad.nn import metrics


def test_fit_ends_with_the_best_weights_and_the_mode_that_it_found():
    model, x = nn.Linear(1, 1, bias=False).eval(), np.ones((8, 1), "f")
    model.weight.assign(0)
    # Each epoch adds 1 to the weight, and validation wants 3.
    history = nn.fit(
        model,
        F.l1_loss,
        optim.SGD(model.parameters(), 0.5),
        x,
        99 * x,
        batch_size=4,
        epochs=6,
        validation=(x, 3 * x),
    )
    assert (history.scores, history.best_epoch) == ([2, 1, 0, 1, 2, 3], 2)
    assert model.weight.item() == 3 and not model.training


def test_accumulated_gradients_equal_those_of_the_whole_batch(normal):
    model, x = nn.Linear(4, 2), normal(6, 4)
    accumulator = optim.GradientAccumulator(model.parameters())
    gradients = eg.jit(lambda x: eg.gradients(model(x).square().mean(), model.parameters()))
    add = eg.jit(lambda x: accumulator.add(gradients(x)))
    for _ in range(2):
        for part in np.split(x, 3):
            add(part)
        for actual, expected in zip(eg.jit(accumulator.take)(), gradients(x), strict=True):
            assert_close(actual, expected)


def test_fit_keeps_the_highest_accuracy_unless_told_otherwise(interpreted):
    def history(**options):
        model, x, y = nn.Linear(1, 2, bias=False), np.ones((4, 1), "f"), np.ones(4, int)
        model.weight.assign([[1.0], [0.0]])
        opt = optim.SGD(model.parameters(), 0.3)
        options = {"validation": (x, y), "metric": metrics.accuracy} | options
        return nn.fit(model, F.cross_entropy, opt, x, y, epochs=3, **options)

    assert (history().scores, history().best_epoch) == ([0, 0, 1], 2)
    assert history(maximize=False).best_epoch == 0
    for mistake in ({"validation": 0}, {"validation": -0.5}, {"clip": 0}):
        with pytest.raises(eg.ArgumentError):
            history(**mistake)


def fitted(x, y, seed=0, width=4, **options):
    eg.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 1)
    )
    options = {"batch_size": 4, "epochs": 5, "validation": 0.2} | options
    history = nn.fit(model, F.mse_loss, optim.Adam(model.parameters(), 0.3), x, y, **options)
    return history, [w.tolist() for w in model.state_dict().values()], eg.rand(2).tolist()


def test_a_stopped_fit_goes_on_bit_for_bit(normal, tmp_path, monkeypatch):
    x, y, path = normal(22, 3), normal(22, 1), tmp_path / "run"
    unbroken, train_on, steps = fitted(x, y), nn.TrainingLoop.train_on, []

    def interrupted(loop, batch):
        steps.append(loop.progress.step)
        if len(steps) == 18:  # in the middle of the last epoch, which is not the best
            signal.raise_signal(signal.SIGINT)
        return train_on(loop, batch)

    monkeypatch.setattr(nn.TrainingLoop, "train_on", interrupted)
    fitted(x, y, checkpoint=path, epochs=2)
    with pytest.raises(KeyboardInterrupt):
        fitted(x, y, 1, checkpoint=path)
    assert fitted(x, y, 2, checkpoint=path) == unbroken
    assert steps == list(range(20)) and unbroken[0].best_epoch < 4


def test_fit_refuses_the_checkpoint_of_another_run(normal, tmp_path, interpreted):
    x, y, saved = normal(22, 3), normal(22, 1), {"checkpoint": tmp_path / "run", "epochs": 1}
    fitted(x, y, **saved)
    for row in range(len(y)):
        with pytest.raises(eg.FileError, match=r"different (first batch of )?data"):
            fitted(x, y + (np.arange(len(y)) == row)[:, None], **saved)
    for change, cause in {
        ("width", 5): "model",
        ("batch_size", 5): "batch size",
        ("validation", 0.3): "data set",
        ("metric", metrics.mean_absolute_error): "metric",
    }.items():
        with pytest.raises(eg.FileError, match=f"different {cause}"):
            fitted(x, y, **saved, **dict([change]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_fit_that_diverges_ends_with_its_best_weights_or_leaves_its_checkpoint(
    tmp_path, interpreted
):
    def fit(**options):
        model.weight.assign(1)
        opt = optim.SGD(model.parameters(), 1e12)
        return nn.fit(model, F.mse_loss, opt, x, 0 * x, epochs=5, validation=(x, 0 * x), **options)

    model, x = nn.Linear(1, 1, bias=False), np.ones((2, 1), "f")
    history = fit()
    assert not np.isfinite(history.losses[-1]) and model.weight.item() == pytest.approx(-2e12)
    with pytest.raises(eg.NotFiniteError, match="at step 3"):
        fit(checkpoint=tmp_path / "run")
    assert eg.load_checkpoint(tmp_path / "run", model)["step"] == 2
