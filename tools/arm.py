"""Run AArch64 builds of Python, torch and llvmlite under qemu-user, with the checkout's firesteel.

    python tools/arm.py [--only PARTS] test [PYTEST_ARGUMENTS]
    python tools/arm.py python [PYTHON_ARGUMENTS]

It needs micromamba, and Debian's qemu-user and gcc-aarch64-linux-gnu. All else is installed once, under
~/.cache/firesteel-arm, and takes about 2 GB.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import struct
import subprocess
import sys
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parent.parent
HOME = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "firesteel-arm")
VERSION = "{}.{}".format(*sys.version_info)  # the same as here, so that this Python can compile the other's bytecode
TORCH, ZIG = "torch==2.13.0", "ziglang==0.17.1"
TORCH_NEEDS = "filelock", "typing-extensions", "sympy", "networkx", "fsspec"
LINUX, MACOS = HOME / "linux", HOME / "macos"
SITE = Path("lib", f"python{VERSION}", "site-packages")
PROGRAMS = "micromamba", "qemu-aarch64", "aarch64-linux-gnu-gcc"
NVIDIAS = "_*(?:cu|nccl|nvrtc|nvshmem)"  # how the names of its libraries and functions begin
NO_DEVICE = 100  # the status that CUDA's runtime gives on a machine without a GPU
MACH_HEADER_BYTES, LC_SYMTAB, LC_LOAD_DYLIB, N_SECT, N_EXT = 32, 0x2, 0xC, 0xE, 0x1


class Processor(NamedTuple):
    """A machine for qemu to be. torch and LLVM ask /proc and /sys what it is, so it gets such files of its own."""

    qemu: str
    part: int
    features: str
    page_bytes: int


BASE = "fp asimd aes pmull sha1 sha2 crc32 cpuid"
RECENT = f"{BASE} atomics fphp asimdhp asimdrdm jscvt fcma lrcpc asimddp asimdfhm i8mm bf16"
RECENT_QEMU = "max,sve=off,sme=off,pauth=off"  # signing return addresses would take most of qemu's time
PROCESSORS = {
    "neoverse-v2": Processor(RECENT_QEMU, 0xD4F, RECENT, 4 << 10),  # whose SVE is hidden, as by a hypervisor
    "neoverse-v2-16k": Processor(RECENT_QEMU, 0xD4F, RECENT, 16 << 10),
    # It reports only Armv8.0. On a processor that has no more, the BLAS of this torch meets an illegal instruction.
    "neoverse-n1-64k": Processor("neoverse-n1", 0xD0C, BASE, 64 << 10),
}
# Each has a processor, or None for this one, then pytest's plugins, and the tests.
WHOLE_PATH = "tests/platform/test_arm.py"
KERNELS = "tests/gemm", "tests/targets/cpu/test_cpu_kernels.py", "tests/targets/cpu/test_vector_math.py"
PARTS = {
    "kernels": (None, ["emulated_neon"], KERNELS),
    "macos-files": (None, [], ["tests/platform/test_macos.py"]),
    "macos": ("neoverse-v2-16k", ["emulated_macos"], [WHOLE_PATH]),
    "baseline": ("neoverse-n1-64k", [], [WHOLE_PATH]),
    "linux": ("neoverse-v2", [], ["@tests/platform/arm.txt"]),
}
CPUINFO = """processor\t: {number}
Features\t: {features}
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: {part:#x}
CPU revision\t: 0

"""
# A script can be executed from inside qemu too. It passes for `sys.executable`, so child processes are emulated alike.
LAUNCHER = """#!/bin/sh
export FIRESTEEL_TEST_PAGE={cpu.page_bytes}
exec qemu-aarch64 -cpu {cpu.qemu} -p {cpu.page_bytes} -L "{root}" -0 "$0" "{python}" "$@"
"""


def run(*command: object, **options: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def once(step: Callable[[], None]) -> None:
    stamp = HOME / f"{step.__name__}-{VERSION}-{TORCH}"
    if not stamp.exists():
        print(f"== {step.__doc__}", flush=True)
        step()
        stamp.touch()


def install_python(folder: Path, platform: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    pretended = os.environ | {"CONDA_OVERRIDE_GLIBC": "2.28", "CONDA_OVERRIDE_OSX": "14.0"}
    options = "-qy", "--no-pyc", "-p", folder, "--platform", platform, "-c", "conda-forge"
    run("micromamba", "create", *options, f"python={VERSION}", env=pretended)


def install_wheels(folder: Path, platforms: Iterable[str], *arguments: str) -> None:
    options = "--quiet", "--no-warn-conflicts", "--only-binary=:all:", "--target", folder / SITE
    run(sys.executable, "-m", "pip", "install", *options, *[f"--platform={each}" for each in platforms], *arguments)


def linux() -> None:
    """Installing Python, torch and the test tools for Linux on AArch64"""
    install_python(LINUX, "linux-aarch64")
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    wanted = *project["dependencies"], *project["optional-dependencies"]["test"], *TORCH_NEEDS
    platforms = [f"manylinux{glibc}_aarch64" for glibc in ("2014", *[f"_2_{minor}" for minor in range(17, 29)])]
    install_wheels(LINUX, platforms, *[each for each in wanted if not each.startswith("torch")])
    install_wheels(LINUX, platforms, "--no-deps", TORCH)
    stub_cuda(LINUX / SITE / "torch" / "lib")
    run(sys.executable, "-m", "compileall", "-qq", "-x", "site-packages|/tests?/", LINUX / SITE.parent)


def python_on(name: str) -> Path:
    """Give a program that runs the AArch64 Python on one of `PROCESSORS`."""
    cpu, root, launcher = PROCESSORS[name], HOME / name, LINUX / "bin" / f"python-{name}"
    numbers = range(os.cpu_count() or 1)
    midr = f"{0x410F0000 | cpu.part << 4:#018x}\n"
    files = {root / f"sys/devices/system/cpu/cpu{number}/regs/identification/midr_el1": midr for number in numbers}
    files[root / "proc/cpuinfo"] = "".join(CPUINFO.format(number=number, **cpu._asdict()) for number in numbers)
    files[launcher] = LAUNCHER.format(cpu=cpu, root=root, python=LINUX / "bin" / f"python{VERSION}")
    for path, text in files.items():
        if not path.exists() or path.read_text() != text:  # another run may be reading it
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    if not (root / "lib").exists():
        (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    launcher.chmod(0o755)
    return launcher


def stub_cuda(folder: Path) -> None:
    """PyPI's torch for Arm is linked to gigabytes of NVIDIA's libraries. One stub stands for all, and finds no GPU."""
    users = [*folder.glob("libtorch*.so"), folder / "libc10_cuda.so"]
    imports = dict(re.findall(rf" U ({NVIDIAS}\w*)@?(\S*)", run("nm", "--dynamic", "--undefined-only", *users)))
    stub, script = folder / "no_gpu.so", folder / "no_gpu.versions"
    names_in = lambda version: "".join(f"{name}; " for name in imports if imports[name] == version)
    script.write_text("\n".join(f"{version} {{ {names_in(version)}}};" for version in set(imports.values()) - {""}))
    source = "\n".join(f"int {name}(void) {{ return {NO_DEVICE}; }}" for name in imports)
    run("aarch64-linux-gnu-gcc", "-shared", f"-Wl,--version-script={script}", "-o", stub, "-xc", "-", input=source)
    for library in set(re.findall(rf"NEEDED.*\[(lib{NVIDIAS}.*)\]", run("readelf", "--dynamic", *users))):
        (folder / library).symlink_to(stub.name)


def macos() -> None:
    """Fetching Python and torch for macOS, and libSystem's headers and list of symbols, which Zig ships"""
    install_python(MACOS, "osx-arm64")
    install_wheels(MACOS, ["macosx_14_0_arm64"], "--no-deps", "--no-compile", TORCH, ZIG)
    torch, libc = MACOS / SITE / "torch", MACOS / SITE / "ziglang" / "lib" / "libc"
    exports = set(re.findall(r"[\s\[]_(\w+)", (libc / "darwin" / "libSystem.tbd").read_text()))
    pending, seen = [MACOS / "bin" / f"python{VERSION}", *torch.glob("_C.*.so")], set()
    while pending:  # as `dlsym` searches
        names, libraries = read_mach_o(pending.pop())
        exports |= names
        pending += [path for name in libraries - seen if (path := torch / "lib" / name).exists()]
        seen |= libraries
    (MACOS / "exports.txt").write_text("\n".join(sorted(exports)))
    (libc / "include" / "any-darwin-any").rename(MACOS / "include" / "system")
    (torch / "include" / "torch" / "csrc" / "inductor").rename(MACOS / "include" / "torch")
    shutil.rmtree(MACOS / "lib")


def read_mach_o(path: Path) -> tuple[set[str], set[str]]:
    """Give the C names of what a 64-bit Mach-O file exports, and the names of the libraries that it loads."""
    data, exports, libraries = path.read_bytes(), set(), set()
    text_at = lambda start: data[start : data.index(0, start)].decode()
    start = MACH_HEADER_BYTES
    for _ in range(struct.unpack_from("<16xI", data)[0]):
        command, size, offset, count, strings = struct.unpack_from("<5I", data, start)
        if command == LC_LOAD_DYLIB:
            libraries.add(Path(text_at(start + offset)).name)
        elif command == LC_SYMTAB:
            symbols = struct.iter_unpack("<IB11x", data[offset : offset + 16 * count])
            exports |= {text_at(strings + name + 1) for name, kind in symbols if kind == N_SECT | N_EXT}
        start += size
    return exports, libraries


def test(parts: list[str], arguments: list[str]) -> bool:
    """Run some of `PARTS`, or all. Any `arguments` for pytest replace their tests."""
    stand_in = CHECKOUT / "tests" / "platform" / "emulated_macos.c"
    run("aarch64-linux-gnu-gcc", "-O1", "-shared", "-fPIC", stand_in, "-o", MACOS / "emulated_macos.so")
    passed = {}
    for name in parts or PARTS:
        print(f"== {name}", flush=True)
        processor, plugins, tests = PARTS[name]
        python = python_on(processor) if processor else sys.executable
        command = [python, "-m", "pytest", *[f"-p{each}" for each in plugins], *(arguments or tests)]
        passed[name] = subprocess.run(command, cwd=CHECKOUT).returncode == 0
    for name, has_passed in passed.items():
        print(f"{name}: {'passed' if has_passed else 'FAILED'}")
    return all(passed.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", help=f"parts of the tests, separated by commas: {', '.join(PARTS)}")
    parser.add_argument("action", choices=["test", "python"])
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    parts = options.only.split(",") if options.only else []
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}; there are {', '.join(PARTS)}")
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        sys.exit(f"Running Arm's Python needs {' and '.join(missing)} on PATH. See `python tools/arm.py --help`.")
    HOME.mkdir(parents=True, exist_ok=True)
    once(linux)
    os.environ["PYTHONPATH"] = os.pathsep.join(
        str(CHECKOUT / each) for each in ("src", "tests/platform", "tests/targets/cpu")
    )
    run(sys.executable, "-m", "compileall", "-q", CHECKOUT / "src")
    if options.action == "python":
        sys.exit(subprocess.run([python_on("neoverse-v2"), *options.arguments]).returncode)
    once(macos)
    os.environ |= {"FIRESTEEL_TEST_MACOS": str(MACOS), "OMP_WAIT_POLICY": "passive"}
    sys.exit(not test(parts, options.arguments))


if __name__ == "__main__":
    main()
