"""How to build and run a C program for each target. Only this machine's own is quick; the others are `slow`."""

import os
import platform
import shutil
import subprocess
from typing import NamedTuple

import pytest

STRICT = "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"
ARM_ROOT = "/usr/aarch64-linux-gnu"


class Toolchain(NamedTuple):
    target: str
    compiler: str
    runner: tuple[str, ...] = ()

    def build(self, source, program, *folders, flags=()):
        options = [*STRICT, *flags, *(f"-{flag}{folder}" for folder in folders for flag in "IL")]
        libraries = [f"-l{folder.name}" for folder in folders]
        if self.target.startswith("windows"):  # which looks for a library beside the program
            program = program.with_suffix(".exe")
            for folder in folders:
                shutil.copy(folder / f"{folder.name}.dll", program.parent)
        else:
            options += ["-pthread", *(f"-Wl,-rpath,{folder}" for folder in folders)]
        done = subprocess.run(
            [self.compiler, *options, source, "-o", program, *libraries], capture_output=True, text=True
        )
        assert (done.returncode, done.stderr) == (0, "")
        return program

    def run(self, program, *arguments, status=0):
        quiet = {"WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mscoree,mshtml=", "LC_ALL": "C.UTF-8"}
        environment = {"WINEPREFIX": os.path.expanduser("~/.cache/firesteel-wine-exports"), **quiet, **os.environ}
        if self.runner == ("wine",):
            os.makedirs(environment["WINEPREFIX"], exist_ok=True)
        command = [*self.runner, program, *map(str, arguments)]
        done = subprocess.run(command, input="", capture_output=True, text=True, env=environment, timeout=300)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def param(self, name, *marks):
        missing = [each for each in (self.compiler, *self.runner[:1]) if not shutil.which(each)]
        return pytest.param(self, id=name, marks=[pytest.mark.skipif(bool(missing), reason=f"needs {missing}"), *marks])


def arm(*options):
    return Toolchain("linux-aarch64", "aarch64-linux-gnu-gcc", ("qemu-aarch64", "-L", ARM_ROOT, *options))


HERE = Toolchain(f"linux-{platform.machine()}", "gcc")
on_linux = pytest.mark.skipif(platform.system() != "Linux", reason="the toolchains are Debian's")
ALL = [
    HERE.param("here", on_linux),
    HERE._replace(compiler="musl-gcc").param("musl", on_linux, pytest.mark.slow),
    arm("-cpu", "cortex-a76").param("arm", on_linux, pytest.mark.slow),
    arm("-cpu", "cortex-a72", "-p", "65536").param("arm-64k", on_linux, pytest.mark.slow),
    Toolchain("windows-x86_64", "x86_64-w64-mingw32-gcc", ("wine",)).param("windows", on_linux, pytest.mark.slow),
]
