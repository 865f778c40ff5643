"""What `inspect` and `help` show of the library. static_types.py has what type checkers see."""

import inspect

import pytest

import eingrad as eg
from eingrad.nn import functional as F

PUBLIC = {
    f"{owner.__name__}.{name}": function
    for owner in (eg, F, eg.Tensor)
    for name, function in inspect.getmembers(owner, callable)
    if not name.startswith("_") and not inspect.isclass(function)
}


def test_public_functions_say_what_they_return():
    results = {name: inspect.signature(f).return_annotation for name, f in PUBLIC.items()}
    vague = {name for name, result in results.items() if result in ("Any", inspect.Signature.empty)}
    # These two return plain Python data, nested as deeply as what they are given.
    assert vague <= {"Tensor.tolist", "eingrad.load_checkpoint"}


def test_public_functions_have_docstrings():
    assert [name for name, function in PUBLIC.items() if not function.__doc__] == []


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (F.linear, "input weight bias"),
        (F.conv2d, "input weight bias stride padding dilation groups"),
        (F.gelu, "input approximate out inplace"),
        (eg.sum, "input dim keepdim dtype"),
        (eg.ones(2).softmax, "dim dtype"),
        (eg.ones(2).tril_, "diagonal"),
    ],
)
def test_decorators_keep_the_parameters(function, parameters):
    assert list(inspect.signature(function).parameters) == parameters.split()


def test_a_method_has_its_operators_docstring():
    assert inspect.getdoc(eg.ones(2).softmax) == inspect.getdoc(eg.softmax)
