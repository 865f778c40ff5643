"""Which cases of a test run between edits. `make test-bulk` runs the others."""

import pytest


def mostly_bulk(cases, every):
    """Parameters of which only one in `every` is in `make test`. A tuple is several arguments."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=[pytest.mark.bulk] * bool(k % every),
        )
        for k, case in enumerate(cases)
    ]


def mostly_slow(cases, every):
    """Likewise, but only `make test-slow` runs the others."""
    return [
        pytest.param(*case.values, marks=[pytest.mark.slow] * bool(case.marks))
        for case in mostly_bulk(cases, every)
    ]


def seeds(count, every, slow):
    """CI runs the seeds below `count`, as `mostly_bulk` has them. `make test-slow` goes on to `slow`."""
    later = (pytest.param(k, marks=pytest.mark.slow) for k in range(count, slow))
    return pytest.mark.parametrize("seed", [*mostly_bulk(range(count), every), *later])
