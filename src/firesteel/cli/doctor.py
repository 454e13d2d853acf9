"""`firesteel doctor` and `firesteel cache`."""

from __future__ import annotations

import contextlib
import os
import platform
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from importlib import metadata

import torch

from firesteel import api
from firesteel.cache import folder, installation
from firesteel.errors import FiresteelError, FiresteelWarning, environment_flag
from firesteel.platform import current_platform
from firesteel.report.counters import stats
from firesteel.report.listings import columns
from firesteel.report.summary import duration

Rows = list[tuple[str, str]]


def examine() -> int:
    settings = [(name, value) for name, value in sorted(os.environ.items()) if name.startswith("FIRESTEEL_")]
    print(columns([*_versions(), *_processor(), *_cache(), *settings]), end="\n\n", flush=True)
    passed = True
    for name, check in CHECKS.items():
        start = time.perf_counter()
        try:
            with warnings.catch_warnings(), _without_disk_cache():
                warnings.simplefilter("error", FiresteelWarning)
                check()
            print(f"ok      {name} ({duration(time.perf_counter() - start)})", flush=True)
        except Exception as error:
            passed = False
            print(f"FAILED  {name}: {error}", flush=True)
    return 0 if passed else 1


def describe_cache() -> int:
    print(columns(_cache()))
    return 0


def clear_cache() -> int:
    before = folder.all_files()
    folder.clear()
    left = folder.all_files()
    freed = sum(file.size for file in before) - sum(file.size for file in left)
    print(f"Removed {len(before) - len(left):,} entries ({_size(freed)}) from {folder.location()}")
    if left:
        print(f"{len(left):,} could not be removed, or have just been written")
    return int(bool(left))


def _versions() -> Rows:
    parts = installation.fingerprint()
    return [
        *((name, parts[name]) for name in ("firesteel", "torch", "Python")),
        *((name, _installed(name)) for name in ("llvmlite", "triton")),
        ("system", platform.platform()),
    ]


def _installed(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _processor() -> Rows:
    try:
        from firesteel.llvm import machine

        cpu = machine.current()
        target = f"{cpu.cpu}, {cpu.name}: {cpu.registers} vector registers of {cpu.vector_bytes * 8} bits"
    except (ImportError, OSError, FiresteelError) as error:
        target = f"cannot be compiled for: {error}"
    has_openmp = current_platform().thread_pool() is not None
    team = "torch's OpenMP" if has_openmp else "but kernels use one, since this torch has no OpenMP runtime"
    return [
        ("CPU", target),
        ("CPU features", installation.fingerprint()["CPU features"] or "unknown"),
        ("threads", f"{torch.get_num_threads()} ({team})"),
        ("GPU", torch.cuda.get_device_name() if torch.cuda.is_available() else "none"),
    ]


def _cache() -> Rows:
    files = folder.all_files()
    kinds = Counter(file.path.parent.name.partition("-")[0] for file in files)
    by_kind = ", ".join(f"{number:,} {kind}" for kind, number in sorted(kinds.items()))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FiresteelWarning)
        refusal = folder.refusal()
    is_writable = os.access(next(path for path in folder.entries().parents if path.exists()), os.W_OK)
    return [
        ("cache folder", str(folder.location())),
        ("cache state", f"off: {refusal}" if refusal else "on" if is_writable else "read-only"),
        ("cache entries", f"{len(files):,}" + (f" ({by_kind})" if files else "")),
        ("cache size", f"{_size(sum(file.size for file in files))} of at most {_size(folder.size_cap())}"),
    ]


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


@contextlib.contextmanager
def _without_disk_cache() -> Iterator[None]:
    """Turn the cache off, since an entry from an earlier run would hide a compiler that no longer works."""
    before = os.environ.get("FIRESTEEL_NO_CACHE", "")
    os.environ["FIRESTEEL_NO_CACHE"] = "1"
    try:
        yield
    finally:
        os.environ["FIRESTEEL_NO_CACHE"] = before


def _compare(run: Callable[[torch.nn.Module, torch.Tensor], object]) -> None:
    if environment_flag("FIRESTEEL_DISABLE"):
        raise FiresteelError("FIRESTEEL_DISABLE is set, so nothing is compiled")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(96, 200), torch.nn.GELU(), torch.nn.LayerNorm(200), torch.nn.Softmax(1))
    x = torch.randn(257, 96)
    api.reset()
    compiled = api.compile(model, fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(run(compiled, x), run(model, x), rtol=1e-3, atol=1e-4)
    if not stats()["kernels"]:
        raise FiresteelError("no kernel was generated")


def _inference(model: torch.nn.Module, x: torch.Tensor) -> object:
    with torch.no_grad():
        return model(x)


def _gradients(model: torch.nn.Module, x: torch.Tensor) -> object:
    return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))


CHECKS: dict[str, Callable[[], None]] = {
    "inference compiles to native code, and equals eager": lambda: _compare(_inference),
    "training compiles to native code, and equals eager": lambda: _compare(_gradients),
}
