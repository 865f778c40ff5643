"""Generated programs give PyTorch's results on every instruction set, on one thread and on two."""

import pytest
from instruction_sets import compiled_for, machines
from open_sizes import all_sizes_open
from programs import Program
from support import run_python
from tiers import mostly_slow, seeds

pytestmark = pytest.mark.filterwarnings("ignore:var.*degrees of freedom")


@seeds(16, 2, 60)
def test_a_generated_program_agrees_with_pytorch(seed):
    Program.generated(seed).check()


@pytest.mark.parametrize(
    "seed",
    [
        *mostly_slow(range(100, 124), 4),
        *(pytest.param(k, marks=pytest.mark.slow) for k in range(124, 600)),
    ],
)
def test_a_generated_program_agrees_with_its_sizes_left_open(seed):
    options = machines(seed)
    with all_sizes_open():
        Program.generated(seed).check(contexts=[compiled_for(options[seed % len(options)])])


@pytest.mark.slow
@pytest.mark.parametrize("first", range(60, 3000, 60))
def test_thousands_of_generated_programs_agree_with_pytorch(first):
    for seed in range(first, first + 60):
        Program.generated(seed).check()


@pytest.mark.slow
def test_a_failure_gives_its_seed_and_a_script_that_runs(monkeypatch, pytestconfig):
    program = Program.generated(1)
    program.expected[-1][0] = program.expected[-1][0] + 100
    with pytest.raises(AssertionError, match="call 3, tensor 0") as failure:
        program.check()
    script = failure.value.__notes__[-1]
    assert script.startswith("# Seed 1.") and Program.generated(1).source in script
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath / "tests"))
    run_python("-c", script)
