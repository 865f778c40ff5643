import pytest
from conformance_cases import CASES, array
from conformance_runs import check, check_case

import eingrad as eg


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    check_case(name, "cpu")


@pytest.mark.parametrize(
    ("name", "options"), [("add_same_shape", {}), ("add_scaled", {"alpha": 0.5})]
)
def test_scaled_addition_in_all_three_forms(name, options):
    a, b = (eg.tensor(array(CASES[name]["inputs"][key])) for key in "ab")
    new, supplied = eg.add(a, b, **options), eg.zeros_like(a)
    assert eg.add(a, b, out=supplied, **options) is supplied and a.add_(b, **options) is a
    for result in (new, supplied, a):
        check(result, CASES[name], "y")
