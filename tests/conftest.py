"""Every test runs strict, with seeded examples and a compile cache of its own."""

import _thread
import atexit
import ctypes
import itertools
import os
import shutil
import sys
import tempfile
import threading

import pytest
from hypothesis import HealthCheck, settings

# Falling back to eager would pass any comparison with eager, so a fault has to raise.
os.environ["FIRESTEEL_STRICT"] = "1"
for name in ("FIRESTEEL_DISABLE", "FIRESTEEL_LOGS_OUT", "FIRESTEEL_NO_CACHE", "FIRESTEEL_CACHE_SIZE"):
    os.environ.pop(name, None)
os.environ["FIRESTEEL_SELF_TEST"] = "0"  # each new cache would repeat it. It has tests of its own

os.environ["FIRESTEEL_CACHE_DIR"] = cache = tempfile.mkdtemp(prefix="firesteel-tests-")
atexit.register(shutil.rmtree, cache, ignore_errors=True)

# The workers of pytest-xdist share the cores, where a thread that spins only holds up the others.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# Triton reads this when it is imported, and a CUDA build of torch imports it long before the tests of our kernels do.
if not os.environ.get("FIRESTEEL_TEST_GPU"):
    os.environ["TRITON_INTERPRET"] = "1"

# HYPOTHESIS_PROFILE=sweep tries many fresh examples in each test that sets no count of its own.
common = dict(deadline=None, database=None, suppress_health_check=list(HealthCheck), print_blob=True)
settings.register_profile("quick", derandomize=True, max_examples=25, **common)
settings.register_profile("sweep", derandomize=False, max_examples=500, **common)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

numbers = itertools.count()
TP_VERSIONS_USED = 410  # its offset in a `PyTypeObject`


def pytest_addoption(parser):
    parser.addoption("--compile-cache", metavar="FOLDER", help="let all tests share this compile cache, and keep it")


def pytest_runtest_setup(item):
    if item.get_closest_marker("posix") and os.name != "posix":
        pytest.skip("it needs POSIX")
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("it needs Linux")


@pytest.fixture(autouse=True)
def early_snapshots(monkeypatch):
    """So whatever a test changes between two calls must get past a snapshot of the guards, and then their table."""
    from torch import nn  # only now, when the environment is set

    from firesteel.support.tested import series_of

    monkeypatch.setattr("firesteel.guards.checker.FIRST_WAIT", 1)
    if series_of("python") in ("3.13", "3.14"):
        # A class gets 1,000 versions, which snapshots need. The harnesses' `make_fx` spends two of this one's a call.
        ctypes.c_uint16.from_address(id(nn.Module) + TP_VERSIONS_USED).value = 0


@pytest.fixture(autouse=True)
def only_the_tests_own_threads(monkeypatch):
    """Code is cut differently among threads, so those of pytest-xdist and of earlier tests must not count."""
    for module, name, least in ((_thread, "_count", 0), (threading, "active_count", 1)):
        count = getattr(module, name)
        monkeypatch.setattr(module, name, lambda count=count, before=count() - least: count() - before)


@pytest.fixture(autouse=True)
def compile_cache(request):
    """An entry that another test left would make what is compiled depend on the order of the tests."""
    folder = request.config.getoption("--compile-cache") or os.path.join(cache, str(next(numbers)))
    os.environ["FIRESTEEL_CACHE_DIR"] = folder
    yield folder
    os.environ["FIRESTEEL_CACHE_DIR"] = cache
