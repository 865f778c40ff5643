"""These tests run on a real GPU with `--gpu`, or where a driver would hide the emulator's."""

import ctypes.util
import os

import emulator as emulation
import pytest

import eingrad as eg
from eingrad.runtime.registry import as_device


@pytest.fixture(scope="session")
def toolkit():
    if reason := emulation.why_not():
        (pytest.fail if os.environ.get("REQUIRE_CUDA_TESTS") else pytest.skip)(reason)
    return emulation.toolkit()


@pytest.fixture(scope="session")
def gpu(request):
    """Makes "cuda" usable. Its value is the emulator, or None on a real GPU."""
    if request.config.getoption("--gpu") or ctypes.util.find_library("cuda"):
        if not request.config.getoption("--gpu"):
            try:
                as_device("cuda")
            except eg.DeviceError as error:
                pytest.skip(f"a driver is installed, so the emulator cannot be: {error.message}")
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
