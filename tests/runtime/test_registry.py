"""Names and DLPack types lead to devices."""

import copy
import pickle

import numpy as np
import pytest

import eingrad as eg
from eingrad.runtime.registry import as_device, device_of


def test_a_name_an_array_and_a_copy_all_give_the_one_cpu():
    cpu = as_device("cpu")
    assert device_of(np.ones(1)) is copy.deepcopy(cpu) is pickle.loads(pickle.dumps(cpu)) is cpu


@pytest.mark.parametrize("use", [eg.tensor, eg.from_dlpack, eg.neg, eg.zeros(1).assign])
def test_an_array_on_an_unknown_device_is_refused(use):
    class OnMetal:
        __dlpack__ = None

        def __dlpack_device__(self):
            return 8, 0

    with pytest.raises(eg.DeviceError, match="neither on the CPU nor on a CUDA GPU"):
        use(OnMetal())
