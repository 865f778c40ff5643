import copy

import numpy as np
import pytest
from support import assert_same

import eingrad as eg
from eingrad import nn


def test_a_state_that_does_not_fit_changes_nothing():
    layer = nn.Linear(2, 3)
    before = layer.weight.numpy()
    with pytest.raises(eg.ShapeError, match="bias"):
        layer.load_state_dict({"weight": np.zeros((3, 2)), "bias": np.zeros(4)})
    with pytest.raises(eg.ArgumentError, match="lacks bias"):
        layer.load_state_dict({"weight": np.zeros((3, 2))})
    assert_same(layer.weight, before)


def test_tied_parameters_are_listed_once_and_stay_tied_in_a_copy():
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4, bias=False))
    model[1].weight = model[0].weight
    twin = copy.deepcopy(model)
    assert len(list(model.parameters())) == 1 and list(model.state_dict()) == [
        "0.weight",
        "1.weight",
    ]
    assert twin[0].weight is twin[1].weight is not model[0].weight


def test_buffers_are_state_but_not_parameters():
    module = nn.Module()
    module.register_buffer("kept", eg.zeros(2))
    module.register_buffer("scratch", eg.zeros(2), persistent=False)
    assert list(module.state_dict()) == ["kept"] and not list(module.parameters())
    assert [name for name, _ in module.named_buffers()] == ["kept", "scratch"]


def test_converting_a_module_reaches_a_compiled_function():
    layer = nn.Linear(2, 2)
    weight = eg.jit(lambda: layer.weight + 0)
    assert weight().dtype == "float32"
    layer.double()
    assert weight().dtype == "float64"
