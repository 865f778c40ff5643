import pickle

import numpy as np
import pytest
import torch
from support import assert_same

import eingrad as eg

EDITS = {
    "element": lambda x: x.__setitem__((1, -1), 7),
    "row": lambda x: x.__setitem__(0, x[2] * 2),
    "strided": lambda x: x[::2, 1::3].add_(1),
    "transposed": lambda x: x.T[1].mul_(-1),
    "reshaped": lambda x: x.view(4, 2, 3)[1:, 0].zero_(),
    "flattened": lambda x: x.flatten()[5:15].fill_(3),
    "split": lambda x: x.split(2, 1)[1].copy_(x[:, :2]),
    "broadcast": lambda x: x.__setitem__(slice(1, 3), x[0]),
    "index list": lambda x: x.__setitem__(([0, 3], [1, -1]), x[1, :2].clone()),
    "mask": lambda x: x.__setitem__(x > 10, 0),
    "augmented": lambda x: x.__setitem__(1, x[1].__iadd__(x[0])),
    "copying reshape": lambda x: x.T.reshape(-1).zero_(),
}


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize("run", [lambda f: f, eg.jit], ids=["eager", "jit"])
def test_writes_reach_the_base_and_its_other_views_as_in_pytorch(name, run):
    data = np.arange(24, dtype="f").reshape(4, 6)
    ours, theirs = eg.tensor(data), torch.tensor(data)
    view = ours.T[1:]
    run(EDITS[name])(ours)
    EDITS[name](theirs)
    assert_same(ours, theirs)
    assert_same(view, theirs.T[1:])


@pytest.mark.parametrize("run", [lambda f: f, eg.jit], ids=["eager", "jit"])
def test_writing_through_an_overlapping_view_raises(run):
    with pytest.raises(eg.ArgumentError, match="several of its elements"):
        run(lambda x: x.expand(3, 2).add_(1))(eg.zeros(2))


def test_gradients_pass_through_assignment():
    def f(x, v):
        y = x * x
        y[1:3] = v * y[:2]
        return (y * eg.arange(4)).sum()

    dx, dv = eg.grad(f, (0, 1))(eg.tensor([1.0, 2.0, 3.0, 4.0]), eg.tensor([5.0, 6.0]))
    assert dx.tolist() == [10, 48, 0, 24] and dv.tolist() == [1, 8]


def test_only_dlpack_shares_memory():
    source = np.zeros(2, "f")
    x = eg.tensor(source)
    snapshots, shared = [x.numpy(), np.asarray(x), source], np.from_dlpack(x)
    x += 1
    assert shared.tolist() == [1, 1] and not np.any(snapshots)


def test_dtypes_of_data():
    made = [
        eg.tensor(data).dtype for data in (1.5, [1], [True], np.zeros(1), torch.zeros(1).bfloat16())
    ]
    assert made == ["float32", "int64", "bool", "float64", "bfloat16"]
    assert eg.tensor([0.1], "float64").item() == 0.1
    with pytest.raises(eg.DTypeError, match="complex"):
        eg.tensor(np.zeros(1, complex))
    with pytest.raises(eg.ShapeError):
        eg.tensor([[1], [1, 2]])


def test_python_protocols():
    x = eg.tensor([[1.5, 2.0], [3.0, 4.0]])
    assert (len(x), float(x[0, 0]), f"{x[1, 1]:.1f}", [row.tolist() for row in x]) == (
        2,
        1.5,
        "4.0",
        x.tolist(),
    )
    assert_same(pickle.loads(pickle.dumps(x.T)), x.numpy().T)
    assert x[1].is_contiguous() and not x.T.is_contiguous()
    assert_same(np.ones(2, "f") - x, 1 - x.numpy())


@pytest.mark.parametrize("run", [lambda f: f, eg.jit], ids=["eager", "jit"])
def test_a_0d_index_and_detach_give_views(run):
    def write(cache, position, row):
        cache[position][:] = row
        cache[:, position].detach().add_(10)

    cache = eg.zeros(2, 2)
    run(write)(cache, eg.tensor(-1), eg.tensor([1.0, 2.0]))
    assert cache.tolist() == [[0, 10], [1, 12]]
    with pytest.raises(IndexError):
        run(write)(cache, eg.tensor(2), eg.ones(2))
    assert cache.tolist() == [[0, 10], [1, 12]]
