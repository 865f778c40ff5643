"""Generated recurrences give what a loop in PyTorch gives, in whatever form they are run."""

from instruction_sets import compiled_for, machines
from scan_grammar import Recurrence, rewriting_eagerly
from tiers import seeds


@seeds(12, 3, 200)
def test_the_derived_forms_to_second_order(seed, interpreted):
    with rewriting_eagerly():
        Recurrence.generated(seed).check(order=2)


@seeds(8, 4, 150)
def test_compiled(seed):
    every = machines(seed, threads=(1, 2, 3))
    with rewriting_eagerly(), compiled_for(every[seed % len(every)]):
        Recurrence.generated(1000 + seed).check()
