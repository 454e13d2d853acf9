"""Entries: one value each, filed under a kind, a key and a variant, and valid in one environment.

An entry is a checksum, a line of JSON that says what it is, and then the value, sealed under its key. The key is on
disk only as a digest, so an entry says nothing to a reader who could not have asked for it. The checksum covers the
entry's own name too, so that a file in the wrong place is as damaged as a torn one.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import json
import os
import platform
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from firesteel.cache import codec, folder
from firesteel.errors import OptionError
from firesteel.platform import current_platform, planned_threads
from firesteel.report.counters import count
from firesteel.report.logs import log
from firesteel.support.interrupts import suppress, synchronous
from firesteel.torch_api.autograd import gradient_bucket_bytes
from firesteel.version import VERSION

CHECKSUM_BYTES = hashlib.sha256().digest_size


def enabled() -> bool:
    return folder.refusal() is None


def put(kind: str, key: str, value: object, variant: str = "", *, label: str = "") -> bool:
    """Store a plain value (see `codec`) in place of that variant's last one. Return whether it was stored.

    `kind` is an identifier, and `key` and `variant` are any text. `label` names the entry in the log.
    """
    if not enabled():
        return False
    path = _path(kind, key, variant)
    try:
        header = {"environment": fingerprint(), "variant": variant}
        body = b"".join([json.dumps(header).encode(), b"\n", codec.seal(value, _bytes(key))])
        size = CHECKSUM_BYTES + len(body)
        if size > folder.size_cap():
            raise codec.UnportableError("it is larger than FIRESTEEL_CACHE_SIZE")
        folder.add_entry(path, _checksum(path, body) + body)
    except synchronous(codec.UnportableError, OSError) as error:
        reason = str(error)
        count("cache_not_stored")
        log("cache", lambda: f"not stored: {_title(kind, key, label)}, since {reason}")
        return False
    count("cache_writes")
    log("cache", lambda: f"stored: {_title(kind, key, label)}, {size:,} bytes")
    return True


def get(kind: str, key: str, variant: str = "", *, label: str = "") -> Any:
    """Return the value that was stored, or None."""
    if not enabled():
        return None
    path, title = _path(kind, key, variant), _title(kind, key, label)
    if (entry := _read(path, key, title)) is None:
        log("cache", lambda: f"miss: {title}, since {_why_missing(path.parent)}")
        return None
    log("cache", lambda: f"found: {title}")
    return entry[1]


def variants(kind: str, key: str, *, label: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each variant of a key with its value, the most recently used first. Each is read only when reached."""
    if not enabled():
        return
    home, title, found = _path(kind, key, "").parent, _title(kind, key, label), False
    ours = _environment_digest()
    for file in folder.files_in(home):
        if file.path.name.startswith(ours) and (entry := _read(file.path, key, title)) is not None:
            found = True
            yield entry
    if not found:
        log("cache", lambda: f"miss: {title}, since {_why_missing(home)}")


def discard(kind: str, key: str, variant: str = "") -> None:
    if enabled():
        with suppress(OSError):
            current_platform().change_file(_path(kind, key, variant).unlink)


def _read(path: Path, key: str, title: str) -> tuple[str, Any] | None:
    try:
        header, sealed = _unpack(path)
        entry = header["variant"], codec.unseal(sealed, _bytes(key))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except synchronous(Exception) as error:
        reason = str(error)
        count("cache_unreadable")
        log("cache", lambda: f"unreadable: {title}, since {reason}")
        return None
    with suppress(OSError):  # the folder may be read-only
        os.utime(path)
    return entry


def _unpack(path: Path) -> tuple[dict[str, Any], bytes]:
    with open(path, "rb") as file:
        if not current_platform().is_private(file.fileno()):
            raise PermissionError("another user can write to its file")
        checksum, body = file.read(CHECKSUM_BYTES), file.read()
    if checksum != _checksum(path, body):
        raise ValueError("its file is damaged")
    header, _, sealed = body.partition(b"\n")
    return json.loads(header), sealed


def _why_missing(home: Path) -> str:
    for file in folder.files_in(home):
        with suppress(Exception):  # another version may have another format
            if changes := differences(_unpack(file.path)[0]["environment"]):
                return changes
    return "there is no such entry"


def _path(kind: str, key: str, variant: str) -> Path:
    if not kind.isidentifier():
        raise OptionError(f"the kind of a cache entry must be an identifier, not {kind!r}")
    return folder.entries() / f"{kind}-{_digest(key)}" / f"{_environment_digest()}-{_digest(variant)}{folder.ENTRY}"


def _checksum(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(f"{path.parent.name}/{path.name}".encode() + body).digest()


def _environment_digest() -> str:
    return _digest(repr(fingerprint()))


def _digest(text: str) -> str:
    return hashlib.sha256(_bytes(text)).hexdigest()[:32]


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _title(kind: str, key: str, label: str) -> str:
    return f"{kind} {label or _digest(key)[:12]}"


# The environment: all that compiled code depends on besides the program, found without importing a stage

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
        "threads": planned_threads(),  # some kernels are tiled for them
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
        "torch's kernels": torch.backends.cpu.get_cpu_capability(),  # they decide its int4 packing and its random bits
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
    for parent, subfolders, names in os.walk(PACKAGE):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".pyc")):
                with open(os.path.join(parent, name), "rb", buffering=0) as file:
                    digest.update(name.encode() + file.read())
    return digest.hexdigest()[:12]
