"""PyTorch's database of operators: nothing is wrong, nothing crashes, and no fewer agree."""

from collections import Counter

import pytest
import torch

pytestmark = pytest.mark.slow
EXTREMES = (0, 1, -1, 0.5, 3, -3, 6, 1000, -1000)

# By name: the dtype, the options of `survey`, and how many operators agreed on all of their samples.
DIRECTLY = {
    "float32": (torch.float32, {}, 417),
    "compiled": (torch.float32, {"most": 1, "compiled": True}, 441),
    "extremes": (torch.float64, {"most": 10, "values": EXTREMES}, 423),
    "probabilities": (torch.float32, {"most": 10, "values": (0, 0.5, 1)}, 425),
    "int64": (torch.int64, {"most": 10}, 304),
    "uint8": (torch.uint8, {"most": 10}, 297),
    "bool": (torch.bool, {"most": 10}, 208),
}
BY_IMPORT = {
    "float32": (torch.float32, {"most": 40}, 551),
    "compiled": (torch.float32, {"most": 1, "compiled": True}, 505),
    "extremes": (torch.float64, {"most": 2, "values": EXTREMES}, 552),
    "int64": (torch.int64, {"most": 2}, 385),
}


@pytest.mark.parametrize(
    ("route", "dtype", "options", "agreed"),
    [
        pytest.param(route, *run, id=f"{route}-{name}")
        for route, runs in (("directly", DIRECTLY), ("by_import", BY_IMPORT))
        for name, run in runs.items()
    ],
)
def test_operators(route, dtype, options, agreed):
    import opinfo  # which takes seconds, so not while the quick tests are collected

    verdicts, samples, faults = Counter(), Counter(), []
    for name, info in opinfo.OPERATORS.items():
        counts, notes = opinfo.survey(info, getattr(opinfo, route), dtype, **options)
        verdicts[opinfo.verdict(counts)] += 1
        samples += counts
        faults += [f"{name} is {kind}: {note}" for kind, note in notes if kind != "refused"][:2]
    print(f"operators: {dict(verdicts)}; samples: {dict(samples)}")
    assert not faults, "\n".join(faults)
    assert verdicts["agrees"] >= agreed
