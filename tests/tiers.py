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
