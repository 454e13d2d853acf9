"""Keeps container operations atomic among threads, although a segment reads before its graph and writes after it.

While the process has one thread, a guard says so. Otherwise CPython runs such an operation.
"""

from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Any

from firesteel.capture.interpreter.exits import RunInCPython
from firesteel.capture.interpreter.hash_tables import KnownTable
from firesteel.capture.interpreter.storage import KnownItems
from firesteel.capture.interpreter.tracer import Tracer
from firesteel.capture.interpreter.values import Const, Known, Value, is_plain
from firesteel.guards.kinds import Truth
from firesteel.guards.sources import RootSource
from firesteel.process.shield import is_only_thread

# Each of these reads and changes a container in one step, which no other thread can come between.
_ATOMIC = {
    list: "pop remove insert clear sort reverse __delitem__ __setitem__ __imul__",
    deque: "pop popleft appendleft extendleft remove insert rotate clear reverse __delitem__",
    dict: "pop popitem setdefault clear __delitem__",
    OrderedDict: "pop popitem setdefault clear move_to_end __delitem__",
    set: """pop remove clear difference_update intersection_update symmetric_difference_update
        __isub__ __iand__ __ixor__""",
}
ATOMIC = frozenset(vars(cls)[name] for cls, names in _ATOMIC.items() for name in names.split())


def is_alone(tracer: Tracer) -> bool:
    """Whether this is the only thread. Only a yes needs a guard: what is right among threads is right alone."""
    if not is_only_thread():
        return False
    tracer.env.guard(Truth(tracer.env.refer_to(is_only_thread).call()))
    return True


def is_local(value: Value) -> bool:
    """Whether a value was reached only through the locals of the frames that an earlier segment left."""
    if type(value) is not Known or not value.source.depends_on(RootSource("frames")):
        return False
    return not value.source.mentions("__dict__", "__globals__", "cell_contents")


def before_method(tracer: Tracer, method: Any, args: Sequence[Value]) -> None:
    if method in ATOMIC and type(args[0]) is Known and _takes_or_moves(tracer, method, args) and not is_alone(tracer):
        raise RunInCPython


def _takes_or_moves(tracer: Tracer, method: Any, args: Sequence[Value]) -> bool:
    """Whether a call does more than read, or take back what this segment has put in."""
    container, *operands = args
    if method is list.__setitem__:
        return bool(operands) and tracer.env.type_of(operands[0]) is slice
    if method in (list.pop, deque.pop) and not operands:
        items = tracer.items(container)
        return not (isinstance(items, KnownItems) and items.appended())
    if method.__objclass__ in (dict, OrderedDict) and method.__name__ in ("pop", "setdefault") and operands:
        table, key = tracer.table(container), operands[0]
        if not (isinstance(table, KnownTable) and is_plain(tracer.env.type_of(key))):
            return True
        if any(place_of(key) == place_of(written) for written, _ in table.edits):
            return False
        return (table.get(key) is None) == (method.__name__ == "setdefault")
    return True


def place_of(key: Value) -> Any:
    return key.obj if type(key) is Const else key
