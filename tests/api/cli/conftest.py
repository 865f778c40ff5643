from pathlib import Path

import pytest

from eingrad.cli import runs, session

TINY = """
from eingrad import nn

def model(vocab):
    return nn.Sequential(nn.Embedding(vocab, 32), nn.Linear(32, vocab))
"""


@pytest.fixture(autouse=True)
def in_a_folder_with_a_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(300)))


@pytest.fixture
def tiny():
    """The flags for a model of few kernels, where which model it is does not matter."""
    Path("tiny.py").write_text(TINY)
    return ["--context", "16", "--model", "tiny.py:model"]


@pytest.fixture
def undrawn(monkeypatch):
    """Leave out the picture and the sample, which take most of a short run's time."""
    monkeypatch.setattr(runs, "plot_losses", lambda *_: None)
    monkeypatch.setattr(session, "LENGTH", 0)
