"""A product's totals stay in registers, however its operands are addressed."""

import re

import pytest

import eingrad as eg
from eingrad.codegen.cache import compiled


def innermost_loops(assembly):
    return [body for _, body in re.findall(r"(\.LBB\w+):((?:\n\t.*)*?)\n\tj\w+\t\1\n", assembly)]


@pytest.mark.parametrize("cpu", ["znver3", "znver4"])
def test_a_register_tile_is_neither_unrolled_nor_spilled(cpu):
    @eg.jit
    def projected(heads, w):
        return eg.nn.functional.linear(heads.transpose(1, 2).flatten(2), w)

    program = projected.compile(
        eg.ones(3, 4, 20, 64),
        eg.ones(256, 256),
        target={"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": cpu},
        ranges={"heads": {0: (2, 16), 2: (2, 512)}},
    )
    sources = (compiled(kernel.request).module.inspect_source("asm") for kernel in program.kernels)
    loops = [body for source in sources for body in innermost_loops(source)]
    tiles = [body for body in loops if "vfmadd" in body]
    assert {"znver3": 12, "znver4": 24}[cpu] in [tile.count("vfmadd") for tile in tiles]
    assert not any(re.search(r"mm\d+.*%rsp|%rsp.*mm\d+", tile) for tile in tiles)
