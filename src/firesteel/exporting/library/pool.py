"""A model's thread pool, from which the executor's teams get their helpers.

There is no queue and no lock. A call claims the workers that are idle, and makes do with as many as it gets. Workers
start when they are first claimed, and sleep soon after their last job. A forked child has none of the threads, so a
pool belongs to one process, and a child makes another.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import int64, uint8

from firesteel.exporting.library import abi
from firesteel.exporting.library.builder import Function, LibraryBuilder
from firesteel.exporting.library.containers.shared_library import WORD
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.runtime.cpu.abi import PATIENT_SPINS, Occupancy
from firesteel.targets.cpu.executor import team
from firesteel.targets.cpu.executor.c_entry import CStruct
from firesteel.targets.cpu.executor.thread_pools import ThreadPool


class Pool(NamedTuple):
    """The next cache line has an `Occupancy`, and the workers follow that."""

    run_team: int  # the function, so that a variant's image needs no link to the library's
    process: int
    started: int  # no later worker has a thread


class Job(NamedTuple):
    """What follows a worker's mailbox."""

    is_claimed: int
    thread: int  # the system's handle
    function: int
    argument: int
    number: int
    team_size: int


FIRST_WORKER, WORKER_WORDS = 2 * team.LINE, team.HEAD_WORDS + team.LINE
POOL_BYTES = (FIRST_WORKER + team.MAX_THREADS * WORKER_WORDS) * WORD  # of which only those in use are ever touched


class LibraryPool(ThreadPool):
    """The handle is the address of a `Pool`."""

    def emit_parallel(
        self, b: IRBuilder, handle: SSAValue, threads: SSAValue, function: str, argument: PointerValue
    ) -> None:
        run_team = CStruct(Pool._fields, b.at(handle, int64)).pointer("run_team")
        b.call_for(int64, run_team, handle, threads, b.symbol(function), argument)


POOL = LibraryPool()


class Worker(team.Team):
    """Its mailbox is the head of a team of two, so it waits and is woken as a helper is."""

    def __init__(self, b: LibraryBuilder, memory: PointerValue) -> None:
        super().__init__(b, memory)
        self.job = b.struct(Job, memory + team.HEAD_WORDS)
        self.claim = self.job.address("is_claimed")

    def post(self) -> None:
        self._post(self.b.value(1))

    def await_job(self) -> None:
        self._await(self.b.value(1))

    def serve(self) -> None:
        """Run jobs until the worker is dismissed."""
        b, ticket = self.b, self.b.variable(team.FIRST_TICKET)

        def next_is_a_job() -> SSAValue:
            last = ticket.value
            ticket.value = self._wait(team.TICKET, lambda now: now.ne(last), team.SLEPT_ON, last, team.HELPER_SPINS)
            return (ticket.value & (team.SERIAL - 1)).ne(0)

        with b.repeat_while(next_is_a_job):
            b.call(
                self.job.pointer("function"), self.job.pointer("argument"), self.job["number"], self.job["team_size"]
            )
            self._finish_one()


def occupancy_of(pool: CStruct) -> CStruct:
    return CStruct(Occupancy._fields, pool.start + team.LINE)


def _worker(b: LibraryBuilder, pool: CStruct, number: IntValue) -> Worker:
    return Worker(b, pool.start + (number * WORKER_WORDS + FIRST_WORKER))


@Function
def current_pool(b: LibraryBuilder) -> SSAValue:
    """Give a model's pool in this process, or 0 if there is no memory for one.

    An inherited pool is left mapped, since another thread may be looking at it too.
    """
    model = b.struct(abi.Model, b.pointer_parameter(int64))
    process, known = b.services.process_id(b), b.atomic_load(model.address("pool"))
    with b.when(known.ne(0)), b.when(b.struct(Pool, known)["process"].eq(process)):
        b.leave(known)
    address = b.services.map_memory(b, POOL_BYTES)
    with b.when(address.eq(0)):
        b.leave(address)
    pool = b.struct(Pool, address)
    pool["run_team"], pool["process"] = b.symbol(_run_team.define(b)).address, process
    winner = b.compare_exchange(model.address("pool"), known, address)
    with b.when(winner.ne(known)):
        b.services.unmap_memory(b, address, POOL_BYTES)
        b.leave(winner)
    return address


def sized_pool(b: LibraryBuilder, model: CStruct, threads: SSAValue) -> CStruct:
    """Give the pool, with `threads` for all callers to share. Fail if there is no memory for it."""
    address = current_pool(b, model.start)
    b.fail_if(address.eq(0), abi.Status.OUT_OF_MEMORY, "out of memory: cannot map {} bytes for threads", POOL_BYTES)
    pool = b.struct(Pool, address)
    b.atomic_store(occupancy_of(pool).address("cores"), threads)
    return pool


@Function
def free_pool(b: LibraryBuilder) -> SSAValue:
    pool = b.struct(Pool, b.pointer_parameter(int64))
    with b.when(pool["process"].eq(b.services.process_id(b))), b.loop(0, pool["started"]) as number:
        worker = _worker(b, pool, number)
        with b.when(worker.job["thread"].ne(0)):
            worker.dismiss(b.value(0))
            b.services.join_thread(b, worker.job["thread"])
    b.services.unmap_memory(b, pool.start.address, POOL_BYTES)
    return b.value(0)


@Function
def _run_team(b: LibraryBuilder) -> SSAValue:
    pool, threads = b.struct(Pool, b.parameter()), b.parameter()
    function, argument = b.pointer_parameter(uint8), b.pointer_parameter(int64)
    claimed, count, number = b.stack(int64, threads), b.variable(0), b.variable(0)
    workers = b.atomic_load(occupancy_of(pool).address("cores")) - 1
    with b.repeat_while(lambda: (number.value < workers) & (count.value < threads - 1)):
        worker = _worker(b, pool, number.value)
        with b.when(b.atomic_load(worker.claim).eq(0)), b.when(b.exchange(worker.claim, 1).eq(0)):
            with b.when(worker.job["thread"].eq(0), rarely=True):
                worker.form(b.value(0), b.value(PATIENT_SPINS))
                worker.job["thread"] = b.services.start_thread(b, _work.define(b), worker.memory)
                b.atomic_max(pool.address("started"), number.value + 1)

            def enlist() -> None:
                b.store(claimed + count.value, number.value)
                count.value += 1

            def give_up() -> None:  # the system has no more threads to give
                b.atomic_store(worker.claim, 0)
                number.value = workers

            b.either(worker.job["thread"].ne(0), enlist, give_up)
        number.value += 1

    with b.loop(0, count.value) as at:
        worker = _worker(b, pool, b.load(claimed + at))
        worker.job["function"], worker.job["argument"] = function.address, argument.address
        worker.job["number"], worker.job["team_size"] = b.value(at + 1), count.value + 1
        worker.post()
    b.call(function, argument, 0, count.value + 1)
    with b.loop(0, count.value) as at:
        worker = _worker(b, pool, b.load(claimed + at))
        worker.await_job()
        b.atomic_store(worker.claim, 0)
    return b.value(0)


@Function
def _work(b: LibraryBuilder) -> SSAValue:
    Worker(b, b.pointer_parameter(int64)).serve()
    return b.value(0)
