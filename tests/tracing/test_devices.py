import copy
import json
import pickle

import pytest
import torch

import eingrad as eg


@pytest.mark.parametrize("args", [("cpu",), ("cuda",), ("cuda:1",), ("cuda", 0)])
def test_a_device_has_pytorchs_parts(args):
    ours, theirs = eg.device(*args), torch.device(*args)
    assert (ours.type, ours.index, str(ours)) == (theirs.type, theirs.index, str(theirs))
    assert ours == eg.device(theirs) == copy.deepcopy(ours) == pickle.loads(pickle.dumps(ours))


def test_a_device_serves_as_its_name(interpreted):
    x = eg.ones(2, device=eg.device("cpu"))
    assert isinstance(x.device, eg.device) and x.to(x.device) is x
    assert json.dumps(x.device) == '"cpu"' and {"cpu": 1}[x.device] == 1
    assert eg.device("cuda:0") == "cuda" != eg.device("cuda:1")
    assert eg.jit(lambda x: eg.arange(2, device=x.device) * (x.device.type == "cpu"))(x)[1] == 1
    with pytest.raises(eg.DeviceError, match="mps"):
        eg.device("mps")
