"""All that compiled code depends on besides the program, found without importing a compiler stage."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import platform
import re
import sys
from collections.abc import Mapping
from pathlib import Path

import torch

from firesteel.platform import current_platform
from firesteel.torch_api.autograd import gradient_bucket_bytes
from firesteel.version import VERSION

PACKAGE = os.path.dirname(os.path.dirname(__file__))
# The features that code generation can use. The other flags tell of the kernel and the hypervisor, which differ
# between machines that run the same code.
FEATURE_PREFIXES = (
    "sse", "ssse", "avx", "amx", "fma", "f16c", "bmi", "abm", "adx", "popcnt", "movbe", "gfni", "vaes", "vpclmul",
    "apx", "asimd", "sve", "fp", "bf16", "i8mm", "atomics", "lrcpc", "fcma", "frint",
)  # fmt: skip


def fingerprint() -> dict[str, str]:
    """Describe the installation and the machine, each part under the name by which a miss reports it."""
    return {**_fixed_parts(), "FIRESTEEL_CPU": os.environ.get("FIRESTEEL_CPU", "")}


def settings() -> dict[str, object]:
    """Return the settings that compiling reads without a guard, and that a program may change as it runs."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return {
        "compute_capabilities": [torch.cuda.get_device_capability(gpu) for gpu in gpus],
        "gradient_bucket_bytes": gradient_bucket_bytes(),  # where the backward graph is cut
    }


def differences(theirs: Mapping[str, str]) -> str:
    """Say how another fingerprint differs from ours, as in `torch was 2.11.0 and is 2.13.0`."""
    found = []
    for part, now in fingerprint().items():
        before = str(theirs.get(part, ""))
        if before != now and part == "CPU features":
            found.append(f"{part} differ in {' '.join(sorted(set(before.split()) ^ set(now.split())))}")
        elif before != now:
            found.append(f"{part} was {before or 'unset'} and is {now or 'unset'}")
    return "; ".join(found)


@functools.cache
def _fixed_parts() -> dict[str, str]:
    cpu = current_platform().processor()
    return {
        "firesteel": f"{VERSION} ({_source_digest()})",
        "torch": f"{torch.__version__} ({(torch.version.git_version or '')[:8]})",
        "Python": f"{platform.python_version()}{getattr(sys, 'abiflags', '')} on {sys.platform}",
        "Triton": _version_of("triton"),  # a GPU's code was verified with it
        "CPU": cpu.model,
        "CPU features": " ".join(sorted(name for name in cpu.features if name.startswith(FEATURE_PREFIXES))),
    }


def _version_of(package: str) -> str:
    """Read a package's version from its source: importing it takes long, and its distribution has several names."""
    if (module := sys.modules.get(package)) is not None:
        return str(getattr(module, "__version__", "unknown"))
    if (spec := importlib.util.find_spec(package)) is None or spec.origin is None:
        return "absent"
    found = re.search(rb"""^__version__ = ['"](.*?)['"]""", Path(spec.origin).read_bytes(), re.MULTILINE)
    return found[1].decode() if found else "unknown"


def _source_digest() -> str:
    """Hash our own source by content, since copying an installation changes its dates."""
    digest = hashlib.sha256()
    for folder, subfolders, names in os.walk(PACKAGE):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".pyc")):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    digest.update(name.encode() + file.read())
    return digest.hexdigest()[:12]
