"""Where the executor gets the threads of a team."""

from __future__ import annotations

from torch import int32, int64

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import PointerValue, SSAValue
from firesteel.platform import current_platform
from firesteel.platform.interface import OpenMP

KMP_LOCATION = (0, 2, 0, 0, 0, 0)  # an `ident_t` whose one flag says "the C interface", with no name of a source file


class ThreadPool:
    """No pool at all: each team is the calling thread alone."""

    def emit_parallel(
        self, b: IRBuilder, handle: SSAValue, threads: SSAValue, function: str, argument: PointerValue
    ) -> None:
        """Call `function(argument, thread, team_size)` on each thread of a team of at most `threads`, and join.

        The caller is thread 0. `handle` is the `thread_pool` of the run's context, which may be 0.
        """
        b.call(function, argument, 0, 1)


class GnuOpenMP(ThreadPool):
    """libgomp. The handle is one more than the key of a thread-local flag, which says that the pool is alive."""

    def emit_parallel(
        self, b: IRBuilder, handle: SSAValue, threads: SSAValue, function: str, argument: PointerValue
    ) -> None:
        member = b.subroutine(("member", function), lambda m: _emit_member(m, function), "member")
        b.call("GOMP_parallel", b.symbol(member), argument, threads, 0, declare=True)
        with b.when(handle.ne(0)):
            b.call_for(int32, "pthread_setspecific", handle - 1, 1, declare=True)


class LlvmOpenMP(ThreadPool):
    """LLVM's libomp, or Intel's libiomp5, which it descends from."""

    def emit_parallel(
        self, b: IRBuilder, handle: SSAValue, threads: SSAValue, function: str, argument: PointerValue
    ) -> None:
        def emit_microtask(m: IRBuilder) -> None:
            m.pointer_parameter(int32), m.pointer_parameter(int32)  # the runtime's own numbers for the thread
            _emit_member(m, function)

        member, location = b.subroutine(("member", function), emit_microtask, "member"), b.table(KMP_LOCATION, int32)
        caller = b.call_for(int32, "__kmpc_global_thread_num", location, declare=True)
        b.call("__kmpc_push_num_threads", location, caller, threads.to(int32), declare=True)
        b.call_variadic("__kmpc_fork_call", [location, b.value(1, int32), b.symbol(member)], [argument])


POOLS = {OpenMP.NONE: ThreadPool(), OpenMP.GNU: GnuOpenMP(), OpenMP.LLVM: LlvmOpenMP()}


def torch_pool() -> ThreadPool:
    """Give the pool that ATen uses in this process. A second one would fight it for the cores."""
    return POOLS[current_platform().openmp]


def _emit_member(b: IRBuilder, function: str) -> None:
    argument = b.pointer_parameter(int64)
    thread = b.call_for(int32, "omp_get_thread_num", declare=True)
    team_size = b.call_for(int32, "omp_get_num_threads", declare=True)
    b.call(function, argument, thread.to(int64), team_size.to(int64))
