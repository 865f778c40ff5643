import os
import sys
import zlib
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from open_sizes import all_sizes_open

import eingrad as eg

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Test processes share the cores, and a thread that spins while it waits would starve the others.
os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "0")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("EINGRAD_VERIFY", "1")
# Many tests start an interpreter, and each would take a second to compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_addoption(parser):
    parser.addoption(
        "--gpu", action="store_true", help="run tests/cuda on a real GPU, not the emulator"
    )
    parser.addoption("--one-in", type=int, default=1, help="run a seeded sample of the tests")
    parser.addoption("--open-sizes", action="store_true", help="compile for changing sizes at once")


def pytest_collection_modifyitems(config, items):
    share = config.getoption("--one-in")
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % share == 0]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, pytestconfig):
    """The tests neither read nor fill the user's cache.

    All workers and later runs share their compiled code, which is keyed by the compiler's source.
    `--cache-clear` starts afresh. Tuning logs would change what a test compiles, so they stay apart.
    """
    folder = tmp_path_factory.mktemp("cache")
    for name in ("kernels", "emulator"):
        (folder / name).symlink_to(pytestconfig.cache.mkdir(name))
    os.environ["EINGRAD_CACHE_DIR"] = str(folder)


@pytest.fixture(autouse=True)
def seeded():
    eg.manual_seed(0)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(autouse=True)
def compiled_at_once(monkeypatch):
    """Most tests make one call, and mean to test its kernels."""
    monkeypatch.setattr("eingrad.tracing.running.first_calls.INTERPRETED_CALLS", 0)


@pytest.fixture(autouse=True)
def sizes_as_asked(pytestconfig):
    with all_sizes_open() if pytestconfig.getoption("--open-sizes") else nullcontext():
        yield


@pytest.fixture
def normal():
    """`normal(*shape, dtype=...)` gives seeded standard normal arrays."""
    rng = np.random.default_rng(0)
    return lambda *shape, dtype="float32": np.asarray(rng.standard_normal(shape)).astype(dtype)


@pytest.fixture
def interpreted():
    with eg.interpreted():
        yield
