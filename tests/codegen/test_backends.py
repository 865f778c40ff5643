"""A back end is a folder and one line in a table, and no other code asks which one it has."""

import ast
from dataclasses import dataclass
from pathlib import Path

import pytest

import eingrad as eg
from eingrad.codegen.backend import Backend
from eingrad.codegen.backends import BACKENDS
from eingrad.graph.planning.plan import Limits

ROOT = Path(__file__).parents[2]
NEUTRAL = [
    "codegen/*.py",
    "schedules/*.py",
    "runtime/building.py",
    "runtime/executable.py",
    "runtime/launch_list.py",
    "tools/profile.py",
    "tools/rehearsal.py",
    "tools/tuning/*.py",
    "tracing/program.py",
    "tracing/saving.py",
]
PARTICULAR = {"CPU", "Cpu", "Gpu", "CudaDevice", "CudaBinary", "LlvmBinary", "cpu", "cuda", "llvm"}


def questions(source):
    """The lines that compare something with one kind of hardware, or test for its class."""
    for node in ast.walk(ast.parse(source)):
        is_class_test = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "isinstance"
        if is_class_test or isinstance(node, ast.Compare | ast.MatchClass):
            words = {getattr(x, "id", None) or getattr(x, "value", None) for x in ast.walk(node)}
            if words & PARTICULAR:
                yield node.lineno


@pytest.mark.parametrize("pattern", NEUTRAL)
def test_shared_code_does_not_ask_which_hardware_it_has(pattern):
    paths = list(ROOT.glob(pattern))
    assert paths and not [(p.name, line) for p in paths for line in questions(p.read_text())]


def test_such_questions_are_found():
    source = "isinstance(m, Gpu | int)\nd is not CPU\nm.kind == 'cuda'\nisinstance(m, int)"
    assert sorted(questions(source)) == [1, 2, 3]


@dataclass(frozen=True)
class Abacus:
    kind, name, threads = "c", "abacus", 1


@dataclass(eq=False)
class Recipe:
    text: str
    workspace_bytes, family, has_source = 0, "recipe", True

    def source(self):
        return self.text


class AbacusBackend(Backend):
    """Its code is a list of a kernel's shapes. It fuses nothing, so its limits show in a plan."""

    device, copies_are_kernels, has_stock_space = "abacus", False, False
    limits = Limits(step_stages=1, row_bytes=0, plenty_of_rows=1 << 60)

    def __init__(self, machine):
        pass

    @staticmethod
    def machine_for(target):
        return Abacus()

    def compile(self, kernel, variant, aliases, key):
        return Recipe(str([value.shape for value in kernel.outputs]))

    def store(self, binary, key):
        return binary

    def listing(self, binaries):
        return " then ".join(binary.text for _, binary in binaries)

    def pack(self, binary):
        return binary.text.encode(), {}

    def requirements(self):
        return {"beads": 10}


def test_a_third_back_end_plans_compiles_lists_and_saves(monkeypatch, tmp_path):
    monkeypatch.setitem(BACKENDS, "c", f"{__name__}:AbacusBackend")
    f = eg.jit(lambda x: x - x.sum(1, keepdim=True))
    program = f.compile(eg.ones(20, 30), target="c")
    assert program.machine == Abacus() and program.source() == "[(20, 1)] then [(20, 30)]"
    program.save(tmp_path / "saved")
    content = (tmp_path / "saved").read_bytes()
    assert b"beads" in content and b"[(20, 30)]" in content
