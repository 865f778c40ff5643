"""These tests run on the emulator, or with `--gpu` on a real one."""

import os

import emulator as emulation
import pytest


@pytest.fixture(scope="session")
def toolkit():
    if reason := emulation.why_not():
        (pytest.fail if os.environ.get("REQUIRE_CUDA_TESTS") else pytest.skip)(reason)
    return emulation.toolkit()


@pytest.fixture(scope="session")
def gpu(request):
    """Makes "cuda" usable. Its value is the emulator, or None on a real GPU."""
    if request.config.getoption("--gpu"):
        return None
    request.getfixturevalue("toolkit")
    return emulation.install()


@pytest.fixture
def emulator(gpu):
    return gpu or pytest.skip("this looks inside the emulator")


@pytest.fixture(params=["forward", "reversed"])
def either_order(request, gpu):
    """Most missing barriers show in only one order of the threads."""
    if request.param == "forward":
        yield
        return
    emulator = request.getfixturevalue("emulator")
    emulator.reversed = True
    yield
    emulator.reversed = False
