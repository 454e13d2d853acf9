"""A model's idle workspaces. A call takes one for as long as it runs, so there are as many as calls have run at once.

They lie in slots that are exchanged atomically: a lock could be held across a fork.
"""

from __future__ import annotations

from torch import int64

from firesteel.exporting.library.builder import Function, LibraryBuilder
from firesteel.exporting.program import ALIGNMENT
from firesteel.llvm.ssa import SSAValue
from firesteel.platform.interface import HUGE_PAGE

SLOTS = 64
HEAD_BYTES = ALIGNMENT  # a block starts with its size, and the workspace follows
SMALL_STEP = 64 << 10


@Function
def take(b: LibraryBuilder) -> SSAValue:
    """Give a block that has room for a workspace, or 0."""
    slots, needed = b.pointer_parameter(int64), b.parameter() + HEAD_BYTES
    block, at = b.variable(0), b.variable(0)
    with b.repeat_while(lambda: block.value.eq(0) & (at.value < SLOTS)):
        with b.when(b.atomic_load(slots + at.value).ne(0)):
            block.value = b.exchange(slots + at.value, 0)
        at.value += 1
    with b.when(block.value.ne(0)):
        with b.when(b.load(b.at(block.value, int64)) >= needed):
            b.leave(block.value)
        _unmap(b, block.value)

    # Pages cost nothing until they are written, and with some to spare, sizes that creep up do not remap each time.
    step = b.select(needed >= HUGE_PAGE, HUGE_PAGE, SMALL_STEP)
    size = (needed + (needed >> 3) + step - 1) & -step
    address = b.services.map_memory(b, size)
    with b.when(address.ne(0)):
        with b.when(needed >= HUGE_PAGE):
            b.machine.system.emit_advise_huge_pages(b, address, size)
        b.store(b.at(address, int64), size)
    return address


@Function
def give_back(b: LibraryBuilder) -> SSAValue:
    slots, block = b.pointer_parameter(int64), b.parameter()
    with b.loop(0, SLOTS) as at, b.when(b.compare_exchange(slots + at, 0, block).eq(0)):
        b.leave(b.value(0))
    _unmap(b, block)
    return b.value(0)


@Function
def free_all(b: LibraryBuilder) -> SSAValue:
    slots = b.pointer_parameter(int64)
    with b.loop(0, SLOTS) as at, b.when(b.load(slots + at).ne(0)):
        _unmap(b, b.load(slots + at))
    return b.value(0)


def _unmap(b: LibraryBuilder, block: SSAValue) -> None:
    b.services.unmap_memory(b, block, b.load(b.at(block, int64)))
