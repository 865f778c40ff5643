"""Every Python block in the manual runs. The blocks of one page share their variables."""

import re
from pathlib import Path

import pytest
import typer

import eingrad as eg
from eingrad import nn
from eingrad.cli import app

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
SHELL_BLOCK = re.compile(r"^```sh\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(BLOCK.findall(page.read_text())), page.name, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", BLOCK.sub("", page.read_text())):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize(
    "module",
    [
        eg,
        eg.func,
        eg.linalg,
        eg.special,
        nn.functional,
        nn,
        nn.init,
        nn.metrics,
        eg.optim,
        eg.optim.lr_scheduler,
    ],
    ids=lambda m: m.__name__,
)
def test_the_library_page_lists_exactly_the_public_names(module):
    name = module.__name__.replace("nn.optim", "optim")
    section = (
        (ROOT / "docs/library.md").read_text().partition(f"\n## {name}\n")[2].partition("\n## ")[0]
    )
    cells = [line.rpartition(" | ")[2] for line in section.splitlines() if line.startswith("| ")]
    assert sorted(re.findall(r"`(\w+)`", " ".join(cells))) == sorted(module.__all__)


def test_shell_blocks_use_real_commands_and_flags():
    """They take minutes, a GPU or the user's own files, so the tests of the command line run their like."""
    commands, targets = typer.main.get_command(app).commands, (ROOT / "Makefile").read_text()
    text = "".join(block for page in PAGES for block in SHELL_BLOCK.findall(page.read_text()))
    assert all(
        f"\n{target}:" in targets for target in re.findall(r"^make (\S+)", text, re.MULTILINE)
    )
    calls = re.findall(r"(?:^|-m )eingrad (\w+)([^#\n]*)", text, re.MULTILINE)
    assert len(calls) > 10
    for name, arguments in calls:
        known = {flag for parameter in commands[name].params for flag in parameter.opts}
        assert set(re.findall(r"--[\w-]+", arguments)) <= known, arguments
