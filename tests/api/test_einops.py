"""einops works on our tensors."""

import einops
import numpy as np
import pytest
from support import assert_close, counted, run_python

import eingrad as eg


def packed(x):
    joined, shapes = einops.pack([x, x[:, 0]], "b * c")
    return einops.unpack(joined * 2, shapes, "b * c")[0]


CALLS = {
    "rearrange": lambda x: einops.rearrange(x, "b t (h d) -> (b h) d t", h=2),
    "list": lambda x: einops.rearrange([x, -x], "n b t c -> b (n t) c"),
    "repeat": lambda x: einops.repeat(x, "b t c -> b r (t 2) c", r=3),
    "einsum": lambda x: einops.einsum(x, x, "b query c, b key c -> b query key"),
    "pack": packed,
    "any": lambda x: einops.reduce(x > 1, "b t c -> c", "any"),
    **{
        how: lambda x, how=how: einops.reduce(x, "b t (c 2) -> c b", how)
        for how in ("min", "max", "sum", "mean", "prod")
    },
}


@pytest.mark.parametrize("name", CALLS)
def test_results_are_numpys_inside_jit_and_outside(name, normal, interpreted):
    x = normal(2, 3, 4)
    for function in (CALLS[name], eg.jit(CALLS[name])):
        assert_close(function(eg.tensor(x)), CALLS[name](x))
    assert isinstance(einops.asnumpy(eg.tensor(x)), np.ndarray)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_sizes_that_change_stay_open(name, normal):
    function, traces = counted(CALLS[name])
    counts = []
    for length in (5, 9, 7, 12):
        x = normal(2, length, 4)
        assert_close(function(x), CALLS[name](x))
        counts.append(len(traces))
    assert counts[1] == counts[-1]


@pytest.mark.parametrize(
    "imports",
    [
        pytest.param("import einops, eingrad", marks=pytest.mark.slow),
        "import eingrad, sys; assert 'einops' not in sys.modules; import einops",
    ],
)
def test_either_may_be_imported_first(imports):
    code = (
        "import gc; gc.collect(); print(einops.rearrange(eingrad.ones(2, 3), 'a b -> b a').shape)"
    )
    assert run_python("-c", f"{imports}; {code}") == "(3, 2)\n"
