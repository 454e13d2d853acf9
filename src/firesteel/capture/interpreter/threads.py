"""Where other threads could tell that a segment reads before its graph and writes after it.

While the process has one thread, nobody can, and a guard says so. Otherwise the segment ends at such a place.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from firesteel.capture.interpreter.environment import Moment
from firesteel.capture.interpreter.exits import RunInCPython
from firesteel.capture.interpreter.storage import KnownItems, KnownTable
from firesteel.capture.interpreter.values import Const, Known, Symbolic, Value, is_plain
from firesteel.guards.sources import Source, call_of
from firesteel.runtime.polyfills.stdlib import is_only_thread

if TYPE_CHECKING:
    from firesteel.capture.interpreter.tracer import Tracer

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
    """Only a yes needs a guard: what is right among threads is right without them."""
    if not is_only_thread():
        return False
    tracer.env.guard("{}", call_of(tracer.env.spell(is_only_thread), [], {}))
    return True


def is_local(value: Value) -> bool:
    """Whether it was reached through nothing but the locals of the frames that an earlier segment left."""
    text = value.source.text if type(value) is Known else ""
    return "frames[" in text and not any(way in text for way in ("__dict__", "__globals__", "cell_contents"))


def before_method(tracer: Tracer, method: Any, args: Sequence[Value]) -> None:
    if method in ATOMIC and type(args[0]) is Known and _takes_or_moves(tracer, method, args) and not is_alone(tracer):
        raise RunInCPython


def _takes_or_moves(tracer: Tracer, method: Any, args: Sequence[Value]) -> bool:
    """Not if the call turns out only to read, or to take back what this segment has put in."""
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
        if any(_place(key) == _place(written) for written, _ in table.edits):
            return False
        return (table.get(key) is None) == (method.__name__ == "setdefault")
    return True


def _place(key: Value) -> Any:
    return key.obj if type(key) is Const else key


class Change(NamedTuple):
    moment: Moment
    place: Any
    value: Value | None = None
    old: Source | None = None  # of what the place held, if that is known


def _changes(tracer: Tracer) -> Iterator[Change]:
    """The writes to what other threads may see."""
    env = tracer.env
    for table in tracer.edited:
        for (key, value), moment in zip(table.edits, table.moments, strict=True):
            held = table.read.get(key.obj, key) if type(key) is Const and is_plain(type(key.obj)) else key
            fills_a_cache = held is None and not _is_plain(value)
            if not (is_local(table.owner) and "owner" not in table.owner.fields) and not fills_a_cache:
                yield Change(moment, (table, _place(key)), value, table.source_at(key))
    for owner in env.examined():
        if isinstance(owner.content, KnownItems) and owner.content.is_modified and not is_local(owner):
            yield from (Change(moment, object()) for moment in owner.content.moments)
    for write in env.writes:
        if type(write.target) is tuple and not is_local(owner := write.target[0]):
            yield Change(write.moment, write.target, write.operands[-1], owner.source.attribute(write.target[1]))


def _is_plain(value: Value | None) -> bool:
    return isinstance(value, (Const, Known)) and is_plain(type(value.obj))


def last_urgent_write(tracer: Tracer, *, may_split_graph: bool) -> int | None:
    """The step of the last write that must not wait for the graph's end, if other threads are there to see it.

    Any write ahead of all tensor work is urgent. Later ones are put off, as if this thread had been held up. Only a
    ticket that the graph uses, and a flag that would never show, are worth a split; once, so that no graph crumbles.
    """
    graph, retrace = tracer.graph, tracer.retrace
    work = [at for at, step in enumerate(graph.steps) if not (step.optional or graph.state.is_change(step))]
    changes = sorted(_changes(tracer), key=lambda change: change.moment) if work else []
    last = {change.place: change for change in changes}
    if is_told := retrace.compiling and retrace.asked_compiling:
        # Under that flag, libraries keep a thread's own state in shared objects and put it back. It must not show.
        changes = [change for change in changes if last[change.place] is change]
    changes = [change for change in changes if type(change.value) is not Symbolic and not _is_put_back(change)]
    urgent = [change for change in changes if change.moment.steps <= work[0]][-1:]
    if may_split_graph and not is_told:
        between = [change for change in changes if work[0] < change.moment.steps <= work[-1]]
        urgent += [change for change in between if _is_passing_flag(change, last) or _is_ticket(tracer, change)][:1]
    return urgent[-1].moment.step if urgent and not is_alone(tracer) else None


def _is_put_back(change: Change) -> bool:
    return type(change.value) is Known and change.value.source == change.old


def _is_passing_flag(change: Change, last: dict[Any, Change]) -> bool:
    is_flag = type(change.value) is Const and type(change.value.obj) is bool
    return is_flag and last[change.place].moment.steps > change.moment.steps


def _is_ticket(tracer: Tracer, change: Change) -> bool:
    """Whether it updates a number, which the graph takes only afterwards."""
    if type(change.value) is not Known or change.old is None or not change.value.source.depends_on(change.old):
        return False
    inputs = enumerate(tracer.graph.inputs.all.values())
    return next((at >= change.moment.inputs for at, given in inputs if given.source.depends_on(change.old)), False)
