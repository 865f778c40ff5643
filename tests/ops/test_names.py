"""PyTorch's names that have no record, as they are not plain functions of tensors."""

import math

import numpy as np
import pytest
import torch
from support import assert_close

import eingrad as eg

pytestmark = pytest.mark.usefixtures("interpreted")


@pytest.mark.parametrize("dtype", [dtype for dtype in eg.DType if dtype is not eg.bool])
def test_limits_are_pytorchs(dtype):
    name = "finfo" if dtype.is_floating_point else "iinfo"
    ours, theirs = getattr(eg, name)(dtype), getattr(torch, name)(getattr(torch, dtype))
    assert vars(ours) == pytest.approx({key: getattr(theirs, key) for key in vars(ours)}, abs=0)
    with pytest.raises(eg.DTypeError):
        (eg.iinfo if dtype.is_floating_point else eg.finfo)(dtype)


def test_short_names_of_types_leave_pythons_own_alone():
    for name in ("float", "double", "half", "int", "short", "long"):
        assert f"torch.{getattr(eg, name)}" == str(getattr(torch, name))
        assert eg.ones(1).type(getattr(eg, name)).dtype is getattr(eg.ones(1), name)().dtype
    names = {}
    exec("from eingrad import *", names)
    assert "double" in names and not {"int", "float"} & names.keys()


def test_from_numpy_shares_memory_where_it_can():
    array = np.zeros((2, 3), "f")
    eg.from_numpy(array).add_(1)
    assert array.sum() == 6
    for other in (array.T, array[:, ::-2], np.broadcast_to(array, (2, 2, 3)), array[:0], array > 0):
        assert eg.from_numpy(other).tolist() == other.tolist()
    assert eg.jit(lambda x: eg.from_numpy(x) + eg.from_numpy(array))(array).sum() == 12
    with pytest.raises(eg.DTypeError):
        eg.from_numpy([1.0])


def test_new_tensors_follow_the_old_one():
    x = eg.ones(2, dtype=eg.half)
    made = eg.empty(2, 3, dtype=eg.half), eg.empty_like(x), x.new_empty(4), x.new_tensor([[1, 2]])
    assert [y.shape for y in made] == [(2, 3), (2,), (4,), (1, 2)]
    assert all(eg.is_tensor(y) and y.dtype is eg.half for y in made) and not eg.is_tensor(1.0)
    assert eg.broadcast_shapes((2, 1), 3, ()) == (2, 3)


def test_comparisons_of_whole_tensors_give_bools_outside_jit():
    x = eg.tensor([1.0, math.nan])
    assert eg.allclose(x, x + 1e-6, equal_nan=True) is True and x.allclose(x) is False
    assert eg.equal(x[:1], x[:1]) is True and not x[:1].equal(eg.ones(1, 1))
    with pytest.raises(eg.TraceError):
        eg.jit(eg.allclose)(x, x)


def test_views_and_in_place_methods_write_through():
    def program(lib):
        x, ids = lib.zeros(4, 4), lib.tensor([0, 2, 2])
        x.diagonal(1).add_(1)
        x.select(0, 3).unfold(0, 2, 2)[:, 0].fill_(2)
        x.movedim(0, 1).tensor_split(3)[2].sub_(3)
        x.fill_diagonal_(5).index_add_(0, ids, lib.ones(3, 4)).clamp_min_(-2).addcmul_(
            x, x, value=2
        )
        return x.masked_scatter_(x > 50, lib.arange(16.0)).index_put_((ids, ids), lib.ones(3), True)

    assert program(eg).tolist() == program(torch).tolist()


def test_namespaces_have_pytorchs_defaults():
    def program(lib):
        x = lib.arange(27.0).view(3, 3, 3).sin()
        return lib.linalg.cross(x, x.mT), x.cross(x.mT, 0), lib.linalg.diagonal(x)

    for ours, theirs in zip(program(eg), program(torch), strict=True):
        assert_close(ours, theirs)
    for name in eg.special.__all__:
        assert hasattr(torch.special, name)
