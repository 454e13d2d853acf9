"""Finds data races in generated code by the C11 memory model, so on any processor and without having to lose one.

Each load and store of the IR reports to Python, which also performs the atomics and keeps vector clocks. One thread
runs at a time, and a seeded choice switches among them at each atomic. Gathers and scatters are not seen.
"""

import ctypes
import itertools
import random
import re
import threading
from dataclasses import dataclass, field

import torch

from firesteel.llvm import machine, masked
from firesteel.llvm.function import Module
from firesteel.targets.cpu.executor import thread_pools

TYPE = r"(?P<type><\d+ x \w+>|\w+)"
PLACE = r"ptr (?P<place>[%@][\w.]+)"
ACCESSES = {
    "read": re.compile(rf"%\S+ = load {TYPE}, {PLACE}"),
    "write": re.compile(rf"store {TYPE} .*, {PLACE}"),
}
ATOMIC = re.compile(
    rf"(?P<result>%\S+ = )?(?:atomicrmw )?(?P<kind>add|max|load|store) (?:atomic i64 ?(?P<stored>[^,]*), )?{PLACE}"
    r"(?:, i64 (?P<operand>\S+))? (?P<order>\w+)"
)
UPDATES = {"add": int.__add__, "max": max, "load": lambda old, _: old, "store": lambda _, new: new}
ORDERS = "monotonic", "acquire", "release", "acq_rel", "seq_cst"
ACQUIRING, RELEASING = {"acquire", "acq_rel", "seq_cst"}, {"release", "acq_rel", "seq_cst"}
CONFLICTS = ("write", "write"), ("write", "read"), ("write", "atomic"), ("read", "atomic write")

Hook = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4)


@dataclass
class Stretch:
    """The bytes that a thread has touched while its vector clock stood still."""

    thread: int
    clock: tuple
    touched: dict = field(default_factory=lambda: {kind: set() for pair in CONFLICTS for kind in pair})

    def precedes(self, other):
        return self.clock[self.thread] <= other.clock[self.thread]


class RaceDetector(thread_pools.ThreadPool):
    def __init__(self, monkeypatch, seed=0, reorder=lambda kind, order: order):
        """`reorder` gives the ordering that an atomic is taken to have."""
        self.races, self.orders, self.writers = [], set(), set()
        self._reorder, self._random, self._current = reorder, random.Random(seed), None
        self._hooks = {name: Hook(getattr(self, name)) for name in ("_access", "_atomic", "_team")}
        define = Module.function
        instrumented = lambda *arguments: define(*arguments[:-1], self._instrumented(arguments[-1]))
        monkeypatch.setattr(Module, "function", instrumented)
        monkeypatch.setattr(thread_pools, "torch_pool", lambda: self)
        monkeypatch.setenv("FIRESTEEL_CPU", "avx2" if machine.host().is_x86 else "neon")  # whose masks can be loops
        monkeypatch.setattr(masked, "_has_instruction", lambda pointer: False)
        monkeypatch.setattr(masked, "_static_count", lambda mask: None)

    def _address(self, hook):
        return ctypes.cast(self._hooks[hook], ctypes.c_void_p).value

    def _instrumented(self, body):
        variables = set(re.findall(r"(%\S+) = alloca (?:<.*>|\w+), align", body))
        call = lambda hook, place, *numbers: (
            f"call i64 inttoptr (i64 {self._address(hook)} to ptr)(ptr {place}, i64 {', i64 '.join(map(str, numbers))})"
        )
        lines = []
        for line in map(str.strip, body.splitlines()):
            if re.search(r"\batomic", line):
                it = ATOMIC.match(line)
                self.orders.add((it["kind"], it["order"]))
                kind, order = list(UPDATES).index(it["kind"]), ORDERS.index(self._reorder(it["kind"], it["order"]))
                line = (it["result"] or "") + call(
                    "_atomic", it["place"], kind, order, it["stored"] or it["operand"] or 0
                )
            for is_write, pattern in enumerate(ACCESSES.values()):
                if (it := pattern.match(line)) and it["place"] not in variables:
                    lines.append(f"%seen{len(lines)} = " + call("_access", it["place"], is_write, _size(it["type"]), 0))
            lines.append(line)
        return "\n  ".join(lines)

    def emit_parallel(self, b, handle, threads, function, argument):
        b.call(b.at(b.value(self._address("_team")), torch.uint8), b.symbol(function), argument, threads, 0)

    def _team(self, function, argument, size, _):
        member = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(function)
        self._stretches, self._released = [], {}
        self._turns = {thread: threading.Semaphore(0) for thread in range(size)}

        def run(thread):
            self._turns[thread].acquire()
            self._begin(thread, [int(each == thread) for each in range(size)])
            member(argument, thread, size)
            del self._turns[thread]
            if self._turns:
                self._random.choice(list(self._turns.values())).release()

        threads = [threading.Thread(target=run, args=(thread,)) for thread in range(size)]
        self._turns[0].release()
        for each in threads:
            each.start()
        for each in threads:
            each.join()
        self._current = None
        self.writers |= {each.thread for each in self._stretches if len(each.touched["write"]) > 256}
        for one, other in itertools.permutations(self._stretches, 2):
            if not (one.precedes(other) or other.precedes(one)):
                found = [(x, y, one.touched[x] & other.touched[y]) for x, y in CONFLICTS]
                self.races += [
                    (x, one.thread, y, other.thread, hex(min(both)), len(both)) for x, y, both in found if both
                ]
        return 0

    def _begin(self, thread, clock):
        self._current = Stretch(thread, tuple(clock))
        self._stretches.append(self._current)

    def _access(self, address, is_write, size, _):
        if self._current:
            self._current.touched["write" if is_write else "read"].update(range(address, address + size))
        return 0

    def _atomic(self, address, kind, order, operand):
        kind, order, word = list(UPDATES)[kind], ORDERS[order], ctypes.c_int64.from_address(address)
        if self._current:
            self._switch()
            self._synchronize(address, kind, order)
        old, word.value = word.value, UPDATES[kind](word.value, operand)
        return old

    def _switch(self):
        own = self._current
        self._random.choice(list(self._turns.values())).release()
        self._turns[own.thread].acquire()
        self._current = own

    def _synchronize(self, address, kind, order):
        """A store begins a release sequence, and a read-modify-write continues it."""
        thread, nothing = self._current.thread, (0,) * len(self._current.clock)
        released = nothing if kind == "store" else self._released.get(address, nothing)
        if order in ACQUIRING and (clock := tuple(map(max, self._current.clock, released))) != self._current.clock:
            self._begin(thread, clock)
        for each in ("atomic", "atomic write")[: 1 if kind == "load" else 2]:
            self._current.touched[each].update(range(address, address + 8))
        if kind != "load":
            clock = self._current.clock
            self._released[address] = tuple(map(max, clock, released)) if order in RELEASING else released
            self._begin(thread, [time + (each == thread) for each, time in enumerate(clock)])


def _size(type_text):
    *lanes, element = re.findall(r"\w+", type_text.replace(" x ", " "))
    bits = {"half": 16, "float": 32, "double": 64, "ptr": 64}.get(element) or int(element[1:])
    return max(int(*lanes or [1]) * bits // 8, 1)
