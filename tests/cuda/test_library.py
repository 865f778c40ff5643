"""Plain products by cuBLASLt: which it gets, in what layouts, and how graphs keep up with their operands."""

import ctypes
import json

import numpy as np
import pytest
from support import assert_close, check_against_interpreter, run_python
from tiers import mostly_bulk

import eingrad as eg
import eingrad.nn.functional as F
from eingrad.runtime.cuda.library import _Heuristic
from eingrad.runtime.registry import as_device

pytestmark = pytest.mark.usefixtures("gpu", "small_products_count")


@pytest.fixture
def small_products_count(monkeypatch, tmp_path):
    """Kernels that are cached under these limits must not reach other tests."""
    monkeypatch.setenv("EINGRAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("eingrad.schedules.cuda.library._LEAST_WORK", 0)
    monkeypatch.setattr("eingrad.graph.passes.layouts.matrices._LEAST_WORK", 0)
    monkeypatch.setattr("eingrad.graph.passes.layouts.matrices._LEAST_SIDE", 8)
    monkeypatch.setattr("eingrad.codegen.cache._in_use", {})


def products_of(f, *args):
    kernels = eg.jit(f).compile(*args).kernels
    return [k.binary for k in kernels if any(step.contraction for step in k.kernel.steps)]


# A function, the shapes of its inputs, and for its product whether there is a bias and a launch of ours.
FORMS = {
    "plain": (lambda a, b: a @ b, [(21, 32), (32, 40)], (False, False)),
    "transposed": (lambda a, b: a.T @ b.T, [(32, 24), (40, 32)], (False, False)),
    "bias": (F.linear, [(3, 7, 32), (40, 32), (40,)], (True, False)),
    "gelu": (lambda *x: F.gelu(F.linear(*x)), [(21, 32), (40, 32), (40,)], (True, True)),
    "batches": (lambda a, b: a @ b.mT, [(2, 3, 9, 16), (2, 3, 24, 16)], (False, False)),
    "bias of batches": (lambda a, b, c: a @ b + c, [(2, 9, 16), (2, 16, 8), (8,)], (False, True)),
    "slices": (lambda a, b: a[2:, 8:40] @ b[:, 16:], [(21, 48), (32, 40)], (False, False)),
    "in place": (lambda a, b, c: c.add_(a @ b), [(21, 32), (32, 40), (21, 40)], (False, True)),
    "odd slice": (lambda a, b: a[:, 1:33] @ b, [(21, 48), (32, 40)], None),
    "every other": (lambda a, b: a[:, ::2] @ b, [(21, 64), (32, 40)], None),
    "reversed": (lambda a, b: a.flip(0) @ b, [(21, 32), (32, 40)], None),
    "windows": (lambda x, w: F.conv1d(x[None], w), [(8, 47), (16, 8, 8)], None),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("dtype", mostly_bulk(["bfloat16", "float32", "float16", "float64"], 4))
def test_what_the_library_takes(name, dtype, normal):
    f, shapes, expected = FORMS[name]
    arrays = [normal(*shape) for shape in shapes]
    ours, theirs = ([eg.tensor(x, dtype, device) for x in arrays] for device in ("cuda", "cpu"))
    (binary,) = products_of(f, *ours)
    assert (binary.product and (bool(binary.product.bias), bool(binary.launches))) == expected
    assert_close(eg.jit(f)(*ours), eg.jit(f)(*theirs))


@pytest.mark.parametrize("autocast", [True, False])
def test_an_odd_vocabulary_is_padded_and_the_padding_is_never_seen(autocast, normal, either_order):
    def loss(x, w, bias, targets):
        with eg.autocast(enabled=autocast):
            logits = F.linear(x, w, bias)
            value = F.cross_entropy(logits, targets) + F.pad(logits, (0, 5)).float().amax(1).mean()
        return value, eg.gradients(value, (x, w, bias))

    dtype = "float32" if autocast else "bfloat16"
    inputs = [
        eg.tensor(x, dtype, "cuda") for x in (normal(40, 16), normal(77, 16), normal(77) - 30)
    ]
    inputs.append(eg.tensor(np.arange(40) * 76 // 39, device="cuda"))
    assert [bool(binary.product) for binary in products_of(loss, *inputs)] == [True] * 3
    check_against_interpreter(eg.jit(loss), *inputs, tolerance=2e-2)


def test_padding_of_the_depth_adds_no_nan(normal):
    a, b, c = (eg.tensor(normal(*s), "bfloat16", "cuda") for s in ((24, 16), (16, 21), (21, 8)))
    a[3, 0] = np.inf  # times the zeros that pad b
    b[0], c[:] = 1, 1
    chain = eg.jit(lambda a, b, c: (a @ b) @ c)
    assert all(binary.product for binary in products_of(chain, a, b, c))
    check_against_interpreter(chain, a, b, c)


def test_heads_are_stored_side_by_side_for_the_product_after_them(normal):
    def f(x, w):
        y = F.linear(x.softmax(-1).transpose(1, 2).flatten(2), w)
        return y, eg.gradients(y, [w], y.detach())

    inputs = [eg.tensor(normal(*s), "bfloat16", "cuda") for s in ((2, 3, 20, 16), (24, 48))]
    assert [bool(binary.product) for binary in products_of(f, *inputs)] == [True] * 2
    check_against_interpreter(eg.jit(f), *inputs)


def test_a_graph_follows_operands_that_move(emulator, normal):
    w = eg.tensor(normal(32, 32), device="cuda")
    f = eg.jit(lambda x: ((x @ w).tanh() @ w).softmax(1))
    inputs = [eg.tensor(normal(16, 32), device="cuda") for _ in range(4)]
    captures = []
    for x in inputs:
        before = emulator.captures
        result = f(x)
        captures.append(emulator.captures - before)
        with eg.interpreted():
            assert_close(result, f(x))
    assert captures == [1, 1, 0, 0]  # the first product leaves the graph, and the second stays

    device = as_device("cuda")
    device.arena(device._arena[2] + (1 << 20))
    check_against_interpreter(f, inputs[0])


def test_a_saved_program_calls_the_library(normal, tmp_path):
    x, w, b = (eg.tensor(normal(*s), "bfloat16", "cuda") for s in ((21, 32), (40, 32), (40,)))
    program = eg.jit(lambda x: F.linear(x, w, b).relu()).compile(x)
    assert program.kernels[0].binary.product
    program.save(tmp_path / "program")
    assert_close(eg.load(tmp_path / "program")(x), program(x))


@pytest.mark.slow
def test_the_real_library_takes_our_descriptors(toolkit):
    """They can be made with no GPU. It refuses an attribute of the wrong size."""
    code = """
import ctypes, json
from eingrad.runtime.cuda import library
from eingrad.schedules.cuda.library import LibraryCall, Matrix
a, b, c = (Matrix(k, 0, "bfloat16", k == 1, 64, 4096) for k in range(3))
product = library.LibraryProduct(LibraryCall(3, 16, 24, 32, a, b, c, c, c, 1024))
product._operation.set(library._BIAS_POINTER, ctypes.c_void_p(256))
preference = product.preference([16, 32, 64, 128])
def read(descriptor, attribute, kind):
    value, size = kind(), ctypes.c_size_t(ctypes.sizeof(kind))
    library._call(descriptor._kind + "GetAttribute", descriptor, attribute, ctypes.byref(value), size, None)
    return value.value
layouts = [[read(x, k, ctypes.c_int64) for k in (2, 3, 4, 6)] for x in product._layouts[:3]]
print(json.dumps([layouts, [read(preference, k, ctypes.c_uint32) for k in (3, 5, 6, 7, 8)]]))
"""
    layouts, preferences = json.loads(run_python("-c", code))
    assert layouts == [[32, 24, 64, 4096], [32, 16, 64, 4096], [24, 16, 64, 4096]]
    assert preferences == [2, 16, 32, 64, 128] and ctypes.sizeof(_Heuristic) == 96
