"""What generated code knows of the operating system that it will run on. Start at `interface.py`.

A `System` describes a target and not this process, so any host can generate code for any of them.
"""

from firesteel.llvm.systems.interface import System
from firesteel.llvm.systems.linux import Linux
from firesteel.llvm.systems.macos import MacOS
from firesteel.llvm.systems.windows import Windows

SYSTEMS: dict[str, System] = {system.name: system for system in (Linux(), MacOS(), Windows())}
