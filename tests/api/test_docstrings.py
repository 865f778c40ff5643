"""The examples in docstrings run, and give what they show."""

import doctest
import sys

import numpy as np
import pytest

import eingrad as eg
import eingrad.nn.training  # It and nn.text are public, but `import eingrad` does not load them.

NAMES = {"eg": eg, "nn": eg.nn, "F": eg.nn.functional, "optim": eg.optim, "np": np}
MODULES = [module for name, module in sorted(sys.modules.items()) if name.startswith("eingrad.")]
EXAMPLES = {
    test.name: test
    for module in MODULES
    for test in doctest.DocTestFinder().find(module, globs=NAMES)
    if test.examples
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, interpreted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(EXAMPLES[name]).failed
