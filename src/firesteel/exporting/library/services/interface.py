"""What a library needs of a system beyond the executor's needs, which `llvm/systems/` has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch

from firesteel.llvm.ir_builder import IRBuilder, Operand
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue

PATH_BYTES = 4096
STACK_BYTES = 8 << 20  # of a worker. The default may be tiny: musl's is 128 KB


class MappedFile(NamedTuple):
    address: SSAValue  # 0 if the file is empty
    size: SSAValue
    error: SSAValue  # the system's code, or 0


class Services(ABC):
    """Each method emits LLVM IR. Addresses, handles and keys are int64, and 0 stands for a failure."""

    out_of_memory: tuple[int, ...]  # the codes of such errors

    @abstractmethod
    def map_file(self, b: IRBuilder, path: PointerValue) -> MappedFile:
        """Map a whole file read-only, on pages that processes share."""

    @abstractmethod
    def unmap_file(self, b: IRBuilder, address: SSAValue, size: SSAValue) -> None: ...

    @abstractmethod
    def error_text(self, b: IRBuilder, error: SSAValue) -> PointerValue: ...

    @abstractmethod
    def map_memory(self, b: IRBuilder, size: IntValue) -> SSAValue:
        """Map zeroed pages."""

    @abstractmethod
    def unmap_memory(self, b: IRBuilder, address: SSAValue, size: IntValue) -> None: ...

    @abstractmethod
    def processors(self, b: IRBuilder) -> SSAValue:
        """Count the threads of this process that can run at once."""

    @abstractmethod
    def process_id(self, b: IRBuilder) -> SSAValue:
        """Give a positive int32, widened, that differs in a forked child."""

    @abstractmethod
    def start_thread(self, b: IRBuilder, function: str, argument: PointerValue) -> SSAValue: ...

    @abstractmethod
    def join_thread(self, b: IRBuilder, thread: SSAValue) -> None: ...

    @abstractmethod
    def create_key(self, b: IRBuilder, destructor: str) -> SSAValue:
        """Make a thread-local word. A thread that ends calls `destructor` with its value, unless that is 0."""

    @abstractmethod
    def delete_key(self, b: IRBuilder, key: SSAValue) -> None: ...

    @abstractmethod
    def read_key(self, b: IRBuilder, key: SSAValue) -> SSAValue: ...

    @abstractmethod
    def write_key(self, b: IRBuilder, key: SSAValue, value: SSAValue) -> SSAValue:
        """Give whether it has been written."""


def c_string(string: str) -> bytes:
    """Encode any text, with escapes for what UTF-8 or C cannot hold."""
    return string.replace("\0", "\\0").encode(errors="backslashreplace") + b"\0"


def text(b: IRBuilder, string: str) -> PointerValue:
    return b.table(c_string(string), torch.uint8)


def call_int(b: IRBuilder, function: str, *arguments: Operand) -> SSAValue:
    """Call a C function that returns an `int`, and widen that."""
    return b.call_for(torch.int32, function, *arguments, declare=True).to(torch.int64)


def call_word(b: IRBuilder, function: str, *arguments: Operand) -> SSAValue:
    """Call a C function that returns a pointer or a 64-bit number."""
    return b.call_for(torch.int64, function, *arguments, declare=True)
