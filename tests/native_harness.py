"""What the tests of native code run under: a number of threads, and memory with nothing beside it."""

import contextlib
import ctypes
import math
import mmap
import sys

import torch

from firesteel.platform import address_of
from firesteel.runtime.cpu import occupancy


@contextlib.contextmanager
def thread_count(count):
    """Teams have this many threads, however few cores are free."""
    before = torch.get_num_threads(), occupancy.shared.cores, occupancy._due
    torch.set_num_threads(count)
    occupancy.shared.cores, occupancy._due = count, math.inf
    try:
        yield
    finally:
        torch.set_num_threads(before[0])
        occupancy.shared.cores, occupancy._due = before[1:]


def forbid_page(address):
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        assert ctypes.WinDLL("kernel32").VirtualProtect(*page, 1, ctypes.byref(ctypes.c_uint32()))
    else:
        assert not ctypes.CDLL(None).mprotect(*page, 0)


def fenced(tensor, at_end=True):
    """A copy that touches a page which cannot be read or written, so that one step past it is a crash."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    size, page = span * tensor.element_size(), mmap.PAGESIZE
    pages = -(-size // page)
    memory = mmap.mmap(-1, (pages + 2) * page)
    for fence in (0, pages + 1):
        forbid_page(address_of(memory) + fence * page)
    offset = (pages + 1) * page - size if at_end else page
    flat = torch.frombuffer(memory, dtype=tensor.dtype, count=span, offset=offset)
    return flat.as_strided(tensor.shape, tensor.stride()).copy_(tensor)


def host_statements(body):
    """Yield each statement of a host program in order, and after a compound one its own."""
    for statement in body:
        yield statement
        yield from host_statements(getattr(statement, "body", ()))
