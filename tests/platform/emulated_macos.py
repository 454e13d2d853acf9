"""A pytest plugin with which firesteel takes Linux on AArch64 for macOS. `make test-arm` uses it.

The code is generated for macOS, and is loaded by its `Platform`. A small C library stands in for the system. A function
is found only if the real Python, torch or libSystem of macOS exports it.
"""

import ctypes
import os
from pathlib import Path

import torch

import firesteel.platform
from firesteel.platform.macos import MacOS

FILES = Path(os.environ["FIRESTEEL_TEST_MACOS"])
EXPORTS = set((FILES / "exports.txt").read_text().split())

ctypes.CDLL(Path(torch.__file__).parent / "lib" / "libgomp.so.1", os.RTLD_GLOBAL)
system = ctypes.CDLL(FILES / "emulated_macos.so", os.RTLD_GLOBAL)


class EmulatedMacOS(MacOS):
    def find_function(self, name):
        return super().find_function(name) if name in EXPORTS else 0

    def calls(self, kind):
        return ctypes.c_long.in_dll(system, kind).value


firesteel.platform._current = EmulatedMacOS()
