"""What the code generator needs to know of an operating system."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from firesteel.llvm.ir_builder import IRBuilder
    from firesteel.llvm.ssa import PointerValue, SSAValue


class System(ABC):
    """The `emit_` methods write LLVM IR with the builder that they are given."""

    name: ClassVar[str]
    # For each architecture, LLVM's triple for the system's calling convention in ELF objects, which our linker reads.
    triples: ClassVar[Mapping[str, str]]
    # The machine code of routines that LLVM calls of its own accord, and that the linker supplies.
    support_routines: ClassVar[Mapping[str, bytes]] = {}
    function_attributes: ClassVar[tuple[str, ...]] = ()  # LLVM's, for every function

    @abstractmethod
    def emit_clock(self, b: IRBuilder) -> SSAValue:
        """Read a monotonic clock, in nanoseconds."""

    @abstractmethod
    def emit_yield(self, b: IRBuilder) -> None:
        """Let another thread have this core, if one is waiting for it."""

    @abstractmethod
    def emit_wait(self, b: IRBuilder, word: PointerValue, value: SSAValue) -> None:
        """Sleep while the int32 at `word` equals `value`. Returning early is allowed."""

    @abstractmethod
    def emit_wake(self, b: IRBuilder, word: PointerValue, count: SSAValue) -> None:
        """Wake at least `count` of the threads that sleep on `word`, if there are as many."""

    def emit_advise_huge_pages(self, b: IRBuilder, start: SSAValue, size: SSAValue) -> None:  # noqa: B027
        """Ask for huge pages in a range that is aligned to one. Most systems have no way to."""
