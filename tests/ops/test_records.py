"""The tests that every operator's record drives."""

from contextlib import nullcontext

import pytest
import torch
from operator_records import LESS_USED, RECORDS, Bad, Large, bound
from support import assert_close, check_against_torch
from sweep_cases import CASES

import eingrad as eg
from eingrad import ops
from eingrad.tracing.trees import leaves_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
REFUSALS = (RuntimeError, ValueError, IndexError, TypeError, AssertionError, NotImplementedError)


def slow_if(condition):
    return [pytest.mark.slow] * bool(condition)


NAMES = [pytest.param(name, marks=slow_if(name in LESS_USED)) for name in RECORDS]


def cases():
    for name, record in RECORDS.items():
        is_rare = name in LESS_USED
        for k, call in enumerate(record.calls):
            if not isinstance(call, Bad):
                marks = slow_if(k or is_rare)
                yield pytest.param(name, k, True, marks=marks, id=f"{name}-{k}-compiled")
            if (k or is_rare) and not isinstance(call, Bad | Large):
                marks = slow_if(k and is_rare)
                yield pytest.param(name, k, False, marks=marks, id=f"{name}-{k}-interpreted")


@pytest.mark.parametrize(("name", "k", "compiled"), list(cases()))
def test_values_dtypes_and_gradients(name, k, compiled):
    ours, theirs, arrays = bound(RECORDS[name], RECORDS[name].calls[k])
    with nullcontext() if compiled else eg.interpreted():
        # Sums of thousands of float32 terms differ in more than their last digits, in PyTorch too.
        check_against_torch(
            ours,
            theirs,
            *arrays,
            tolerance=1e-4 if isinstance(RECORDS[name].calls[k], Large) else None,
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(LESS_USED))
def test_backward_outside_jit(name, interpreted):
    ours, theirs, arrays = bound(RECORDS[name], RECORDS[name].calls[0])
    found = []
    for f, lib in (theirs, torch), (ours, eg):
        inputs = [lib.tensor(x.numpy()).requires_grad_(x.is_floating_point()) for x in arrays]
        results = f(*inputs)
        results = results if isinstance(results, tuple | list) else [results]
        if smooth := [y for y in results if y.requires_grad]:
            sum(y.square().sum() for y in smooth).backward()
        found.append([x.grad for x in inputs])
    for expected, actual in zip(*found, strict=True):
        if expected is not None:
            assert_close(actual, expected)


def accepts(f, arrays):
    try:
        f(*arrays)
    except REFUSALS:
        return False
    return True


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_empty_and_awkward_sizes_in_float64(name, compiled):
    checked = 0
    for n in (0, 1, 17):
        ours, theirs, arrays = bound(RECORDS[name], RECORDS[name].calls[0], n, torch.float64)
        if accepts(theirs, arrays):
            checked += 1
            with nullcontext() if compiled else eg.interpreted():
                check_against_torch(ours, theirs, *arrays)
    assert checked >= 2


@pytest.mark.parametrize("name", NAMES)
def test_half_types_stay_half_and_close_to_float32(name, interpreted):
    for dtype in (torch.float16, torch.bfloat16):
        ours, theirs, arrays = bound(RECORDS[name], RECORDS[name].calls[0], dtype=dtype)
        exact = leaves_of(theirs(*(x.float() if x.is_floating_point() else x for x in arrays)))
        is_half = any(x.is_floating_point() for x in arrays)
        for actual, expected in zip(leaves_of(eg.jit(ours)(*arrays)), exact, strict=True):
            if is_half and expected.is_floating_point():
                assert actual.dtype == str(dtype).removeprefix("torch.")
                assert_close(actual, expected)
            else:
                assert (
                    actual.shape == expected.shape
                )  # rounding makes ties, which may break either way


@pytest.mark.parametrize(
    ("name", "k"),
    [(name, k) for name, r in RECORDS.items() for k, c in enumerate(r.calls) if isinstance(c, Bad)],
)
def test_what_pytorch_refuses_is_refused(name, k, interpreted):
    ours, theirs, arrays = bound(RECORDS[name], RECORDS[name].calls[k])
    assert not accepts(theirs, arrays)
    with pytest.raises(eg.Error):
        ours(*map(eg.tensor, arrays))


def test_the_sweep_times_every_operator():
    timed = {case.name for case in CASES}
    assert {name for name in RECORDS if hasattr(ops, name)} - timed == {"detach"}


def test_every_operator_has_a_record():
    random = "rand randn randint rand_like randn_like normal_ uniform_"  # see test_random.py
    on_handles = "store index index_assign copy_ fill_ zero_ size contiguous to type_as"  # see test_tensor.py
    synonyms = "view_as expand_as reversed_axes matrix_transpose"
    in_conformance = "sinusoidal_positions"
    draws = """randint_like randperm bernoulli bernoulli_ multinomial normal exponential_ geometric_
        cauchy_ log_normal_ trunc_normal_ gumbel_softmax"""  # see test_sampling.py
    sized_by_data = """nonzero argwhere masked_select bincount unique
        unique_consecutive"""  # see test_searching.py
    outside_jit = """allclose equal broadcast_shapes from_numpy is_tensor empty empty_like new_empty
        new_tensor fill_diagonal_"""  # see test_names.py
    operators = {name for name, value in vars(ops).items() if callable(value)}
    assert operators - RECORDS.keys() == set(
        f"{random} {on_handles} {synonyms} {in_conformance} {draws} {sized_by_data} {outside_jit}".split()
    )
