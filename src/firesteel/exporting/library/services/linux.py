"""Linux, through the functions that glibc and musl have both always had."""

from __future__ import annotations

from torch import int32, int64, uint8

from firesteel.exporting.library.services.interface import STACK_BYTES, MappedFile, Services, call_int, call_word, text
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue

OPEN_FLAGS = 0x80800  # O_RDONLY, O_CLOEXEC, and O_NONBLOCK in case it is a pipe
SEEK_END = 2
PROT_READ, PROT_READ_WRITE = 1, 3
MAP_SHARED, MAP_PRIVATE_ANONYMOUS, MAP_FAILED = 1, 0x22, -1
ENOMEM = 12
SIG_SETMASK = 2
OPAQUE_WORDS = 16  # hold a `pthread_attr_t` or a `sigset_t`
AFFINITY_WORDS = 128
QUOTA_BYTES = 64
# The quota and the period of a container's control group, each as a file and a position in it: versions 2 and 1.
QUOTAS = (
    (("/sys/fs/cgroup/cpu.max", 0), ("/sys/fs/cgroup/cpu.max", 1)),
    (("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", 0), ("/sys/fs/cgroup/cpu/cpu.cfs_period_us", 0)),
)


class Linux(Services):
    out_of_memory = (ENOMEM,)

    def map_file(self, b: IRBuilder, path: PointerValue) -> MappedFile:
        address, size, error = b.variable(0), b.variable(0), b.variable(0)

        def fail() -> None:
            address.value, error.value = 0, b.load(b.at(call_word(b, "__errno_location"), int32)).to(int64)

        def map_and_close() -> None:
            size.value = call_word(b, "read", file, b.stack(uint8, 1), 0)  # which fails for a folder
            with b.when(size.value.eq(0)):
                size.value = call_word(b, "lseek", file, 0, SEEK_END)
            with b.when(size.value > 0):
                address.value = call_word(b, "mmap", 0, size.value, PROT_READ, MAP_SHARED, file, 0)
            with b.when((size.value < 0) | address.value.eq(MAP_FAILED)):
                fail()
            call_int(b, "close", file)

        file = call_int(b, "open", path, OPEN_FLAGS)
        b.either(file < 0, fail, map_and_close)
        return MappedFile(address.value, size.value, error.value)

    def unmap_file(self, b: IRBuilder, address: SSAValue, size: SSAValue) -> None:
        self.unmap_memory(b, address, size)

    def error_text(self, b: IRBuilder, error: SSAValue) -> PointerValue:
        return b.at(call_word(b, "strerror", error), uint8)

    def map_memory(self, b: IRBuilder, size: IntValue) -> SSAValue:
        address = call_word(b, "mmap", 0, size, PROT_READ_WRITE, MAP_PRIVATE_ANONYMOUS, -1, 0)
        return b.select(address.eq(MAP_FAILED), 0, address)

    def unmap_memory(self, b: IRBuilder, address: SSAValue, size: IntValue) -> None:
        call_int(b, "munmap", address, size)

    def processors(self, b: IRBuilder) -> SSAValue:
        mask, count = b.stack(int64, AFFINITY_WORDS), b.variable(0)
        with b.when(call_int(b, "sched_getaffinity", 0, AFFINITY_WORDS * int64.itemsize, mask).eq(0)):
            with b.loop(0, AFFINITY_WORDS) as word:
                count.value += b.elementwise("ctpop", b.load(mask + word))
        read = b.subroutine("read_number", _emit_read_number, "read_number")
        for places in QUOTAS:
            quota, period = (b.call_for(int64, read, text(b, path), position) for path, position in places)
            count.value = b.select((quota > 0) & (period > 0), b.min(count.value, b.divide(quota, period)), count.value)
        return b.max(count.value, 1)

    def process_id(self, b: IRBuilder) -> SSAValue:
        return call_int(b, "getpid")

    def start_thread(self, b: IRBuilder, function: str, argument: PointerValue) -> SSAValue:
        """It starts with all signals blocked, so that the program's handlers run only on the program's threads."""
        attributes, blocked, former = (b.stack(int64, OPAQUE_WORDS) for _ in range(3))
        thread = b.stack(int64, 1)
        call_int(b, "pthread_attr_init", attributes)
        call_int(b, "pthread_attr_setstacksize", attributes, STACK_BYTES)
        call_int(b, "sigfillset", blocked)
        call_int(b, "pthread_sigmask", SIG_SETMASK, blocked, former)
        error = call_int(b, "pthread_create", thread, attributes, b.symbol(function), argument)
        call_int(b, "pthread_sigmask", SIG_SETMASK, former, b.at(b.value(0), int64))
        call_int(b, "pthread_attr_destroy", attributes)
        return b.select(error.eq(0), b.load(thread), 0)

    def join_thread(self, b: IRBuilder, thread: SSAValue) -> None:
        call_int(b, "pthread_join", thread, 0)

    def create_key(self, b: IRBuilder, destructor: str) -> SSAValue:
        key = b.stack(int32, 1)
        error = call_int(b, "pthread_key_create", key, b.symbol(destructor))
        return b.select(error.eq(0), b.load(key).to(int64) + 1, 0)

    def delete_key(self, b: IRBuilder, key: SSAValue) -> None:
        call_int(b, "pthread_key_delete", key - 1)

    def read_key(self, b: IRBuilder, key: SSAValue) -> SSAValue:
        return call_word(b, "pthread_getspecific", key - 1)

    def write_key(self, b: IRBuilder, key: SSAValue, value: SSAValue) -> SSAValue:
        return call_int(b, "pthread_setspecific", key - 1, value).eq(0)


def _emit_read_number(b: IRBuilder) -> SSAValue:
    """Give the number at a position in a short file, or 0."""
    path, position = b.pointer_parameter(uint8), b.parameter()
    buffer, number = b.stack(uint8, QUOTA_BYTES), b.variable(0)
    file = call_int(b, "open", path, OPEN_FLAGS)
    with b.when(file >= 0):
        b.store(buffer + b.max(call_word(b, "read", file, buffer, QUOTA_BYTES - 1), 0), b.value(0))
        call_int(b, "close", file)
        cursor = b.spill(buffer.address)
        with b.loop(0, position + 1):
            number.value = call_word(b, "strtol", b.load(cursor), cursor, 10)
    return number.value
