"""The examples in docstrings run, and give what they show."""

import doctest
import inspect
import sys

import numpy as np
import pytest
import torch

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


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (eg, torch),
        (eg.func, torch.func),
        (eg.linalg, torch.linalg),
        (eg.special, torch.special),
        (eg.nn, torch.nn),
        (eg.nn.functional, torch.nn.functional),
        (eg.nn.init, torch.nn.init),
        (eg.nn.metrics, None),
        (eg.optim, torch.optim),
        (eg.optim.lr_scheduler, torch.optim.lr_scheduler),
    ],
)
def test_public_names_say_what_they_do_and_those_that_pytorch_lacks_have_an_example(ours, theirs):
    for name in ours.__all__:
        public = getattr(ours, name)
        if callable(public):
            text = inspect.getdoc(public)
            is_error = isinstance(public, type) and issubclass(public, eg.Error)
            assert text and (">>>" in text or hasattr(theirs, name) or is_error), name
