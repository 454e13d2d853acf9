"""The writer of a segment's epilogue: the lines after the graph, which build escaping objects and replay writes."""

import contextvars
import inspect
import types
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from firesteel.capture import cached_calls
from firesteel.capture.builtins.exceptions import VirtualTraceback
from firesteel.capture.builtins.operator_dispatch import Address
from firesteel.capture.bytecode.generator_protocol import Suspension, suspension_of
from firesteel.capture.bytecode.instructions import Listing
from firesteel.capture.interpreter.environment import Moment
from firesteel.capture.interpreter.exits import Rewind, RunEagerly
from firesteel.capture.interpreter.hash_tables import KnownTable, Table
from firesteel.capture.interpreter.limits import MAX_NESTING
from firesteel.capture.interpreter.storage import Items, KnownItems
from firesteel.capture.interpreter.tracer import register_in
from firesteel.capture.interpreter.values import Concrete, Const, Known, Symbolic, Value, Virtual, is_plain
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.guards.sources import AttrSource, ItemSource, MethodSource, Source
from firesteel.report.logs import log
from firesteel.runtime.segment import Rehearsal
from firesteel.support.source import block, function

MOST_RECOMPUTED = 64  # operations between the old value of a place and its new one

# How virtual instances of each built-in base are reconstructed. A builder returns their variable.
BUILDERS: dict[type, Callable[["EpilogueWriter", Virtual], str]] = {}
builds = partial(register_in, BUILDERS)


class SideEffect(NamedTuple):
    """A statement that changes something outside the segment. Any other line only builds new objects."""

    statement: str
    rehearsed: str = ""  # the same on a copy, or nothing if a rehearsal leaves it out
    moment: Moment | None = None  # of the program's write that it replays

    def __str__(self) -> str:
        return self.statement


class EpilogueWriter:
    def __init__(self, tracer: TorchTracer) -> None:
        self.tracer, self.env = tracer, tracer.env
        self.lines: list[str | SideEffect] = []
        self.places: dict[str, None] = {}  # what is written: `(container,)` or `(object, field)`
        self.reads: dict[Source, str] = {}  # evaluated ahead of the graph, so before any write
        self.outputs: list[Symbolic] = []
        self.built: dict[Value, str] = {}
        self.building: list[Virtual] = []  # those that are half built, outermost first
        self._replayed = 0
        self._read_again: dict[Source, str] = {}  # after the graph; and what has been worked out from such values
        self._nans: dict[int, Value] = {}
        self.containers_are_replayed = False
        self.moment: Moment | None = None  # of the write that is being replayed

    def read(self, source: Source) -> str:
        return self.reads.setdefault(source, f"kept{len(self.reads)}") if source.operands else source.text

    def refer_to(self, obj: object) -> str:
        return self.read(self.env.refer_to(obj))

    def name(self, value: Value) -> str:
        """Return an expression for the real object behind `value`, building it first if it is virtual."""
        if type(value) is Known:
            cached_calls.check_escape(self.tracer, value)
            if self._read_again and (name := self._recompute(value.source)):
                return name
        if type(value) is Const and type(value.obj) is float and value.obj != value.obj:  # found only by identity
            return self.define(self._nans.setdefault(id(value.obj), value), self.refer_to(value.obj))
        if isinstance(value, Concrete):
            return self.read(self.env.source_of(value))
        if value in self.built:
            return self.built[value]
        if isinstance(value, Symbolic):
            if value.cls in (int, float, bool) and self.tracer.graph.is_backed(value):
                return self.name(self.tracer.graph.as_known(value))
            self.built[value] = f"output{len(self.outputs)}"
            self.outputs.append(value)
            self.fill_attributes(value)
            return self.built[value]
        assert isinstance(value, Virtual)
        if value in self.tracer.raised_at:
            raise Rewind(self.tracer.raised_at[value])  # it needs a real traceback
        if len(self.building) > MAX_NESTING:
            raise RunEagerly(f"objects that are made here nest more than {MAX_NESTING} deep", "Make them outside.")
        self.building.append(value)
        name = next(BUILDERS[base] for base in value.cls.__mro__ if base in BUILDERS)(self, value)
        self.building.pop()
        return name

    def name_update(self, value: Value, old: Source | None) -> str:
        """Like `name`, for a value that is about to replace `old`.

        In `self.calls += 1`, the old value is read again right before the write, as eager reads it. The guards' read
        came before the graph, and another thread may have counted since.
        """
        if type(value) is Known and old and old != value.source and self._derivation(old.__eq__, value.source):
            now = old.python(self.read)
            name = self._read_again[old] = f"again{len(self._read_again)}"
            self.lines.append(SideEffect(f"{name} = {now}", f"{name} = {self.read(old)}"))
        return self.name(value)

    def is_read_again(self, value: Known) -> bool:
        return value.source in self._read_again

    def _derivation(self, is_start: Callable[[Source], bool], source: Source) -> list[Source]:
        """Return the operations on plain values that lead from a start to `source`, in order, or none."""
        way: dict[Source, None] = {}
        seen: set[Source] = set()

        def leads(source: Source, depth: int) -> bool:
            if source not in seen and depth < MOST_RECOMPUTED and self._is_plain(source):
                seen.add(source)
                inner = [each for each in source.operands if each.operands]
                is_read = isinstance(source, (AttrSource, ItemSource, MethodSource))
                is_pure = not is_read and all(map(self._is_plain, inner))
                if is_start(source) or (is_pure and sum(leads(each, depth + 1) for each in inner)):
                    way[source] = None
            return source in way

        return list(way) if leads(source, 0) else []

    def _is_plain(self, source: Source) -> bool:
        return (value := self.env.value_at(source)) is not None and is_plain(type(value.obj))

    def _recompute(self, source: Source) -> str | None:
        names = self._read_again
        for each in self._derivation(names.__contains__, source):
            if each not in names:
                expression = each.python(lambda operand: names.get(operand) or self.read(operand))
                names[each] = f"again{len(names)}"
                self.lines.append(f"{names[each]} = {expression}")
        return names.get(source)

    def is_up_to_date(self, container: Value, storage: Items | Table) -> bool:
        """Whether the next line would find a container as the program has left it."""
        if isinstance(storage, KnownItems):
            return self.containers_are_replayed or not storage.is_modified
        if isinstance(storage, KnownTable):
            return self.containers_are_replayed or not storage.edits
        return not any(each.content is storage or each.fields.get("__dict__") is container for each in self.building)

    def names(self, values: Iterable[Value]) -> str:
        """Return the items of a display, each followed by a comma."""
        return "".join(f"{self.name(value)}, " for value in values).rstrip()

    def define(self, value: Value, expression: str) -> str:
        """Bind a new object to a variable, unless a cycle through its parts has built it already."""
        if value not in self.built:
            self.built[value] = f"made{len(self.built)}"
            self.lines.append(f"{self.built[value]} = {expression}")
        return self.built[value]

    def fill_attributes(self, value: Value) -> None:
        attributes = value.fields.get("__dict__")
        if attributes is None:
            return
        if attributes.fields.get("owner") is not value:  # the program assigned it
            self.lines.append(f"write_field({self.built[value]}, '__dict__', {self.name(attributes)})")
        elif entries := self.tracer.table(attributes).entries():
            pairs = ", ".join(f"{self.name(key)}: {self.name(item)}" for key, item in entries)
            self.lines.append(f"read_field({self.built[value]}, '__dict__').update({{{pairs}}})")

    def write_to(self, template: str, owner: str, *operands: str, field: str | None = None, real: str = "") -> None:
        """Add a statement that changes the contents of `owner`, which is `{0}` in it, or else one of its fields.

        `real` takes the template's place outside a rehearsal.
        """
        place = f"({owner},)" if field is None else f"({owner}, {field!a})"
        self.places[place] = None
        statement = (real or template).format(owner, *operands)
        self.lines.append(SideEffect(statement, template.format(f"copy_of{place}", *operands), self.moment))

    def replay_writes(self) -> None:
        """Emit the statements that are pending, other than writes to fields."""
        writes = self.env.writes[self._replayed :]
        self._replayed += len(writes)
        last = {write.target: write for write in writes}
        for write in writes:
            if write.target is None or (last[write.target] is write and type(write.target) is not tuple):
                self.lines.append(SideEffect(write.statement.format(*map(self.name, write.operands)), "", write.moment))


# A segment's rehearsal is its epilogue with each write aimed at a copy, for first-call verification.

# Making a second one of these is an effect in itself, or gives something that cannot be compared.
_UNREPEATABLE = (types.GeneratorType, Suspension, contextvars.Token, Address, VirtualTraceback)


def rehearsal_of(
    writer: EpilogueWriter, parameters: list[str], graph_inputs: list[str], result: str, resumed: list[Listing]
) -> Rehearsal | None:
    """Return the rehearsal of a segment that ends with `result`, or None if real Python cannot check it."""
    tracer = writer.tracer
    reached = tracer.env.reached()
    if obstacle := _obstacle(writer, reached.values(), resumed):
        log("perf_hints", lambda: f"The first call is not checked against real Python, since {obstacle}.")
        return None
    statements = [line.rehearsed if isinstance(line, SideEffect) else line for line in writer.lines]
    outputs = [writer.built[output] for output in writer.outputs]
    body = [
        f"[{', '.join(writer.reads.values())}] = reads",
        *block(
            f"def replay({', '.join(['copy_of', 'copy_rows', *outputs])})",
            [*filter(None, statements), f"return {result}"],
        ),
        f"return [{', '.join(graph_inputs)}], [{', '.join(writer.places)}], replay",
    ]
    saw_compiling = tracer.retrace.asked_compiling and tracer.retrace.compiling
    source = function("rehearsal", [*parameters, "reads"], body)
    return Rehearsal(source, reached, bool(tracer.graph.hooked), saw_compiling)


def _obstacle(writer: EpilogueWriter, reached: Iterable[object], resumed: Sequence[Listing]) -> str | None:
    if writer.tracer.graph.modes.follows_transforms:
        return "it runs under a torch.func transform"
    for callee in (callee for callee, _ in writer.tracer.models.values() if type(callee) is types.FunctionType):
        module, name = str(callee.__module__), callee.__code__.co_qualname
        is_higher_order = module.startswith(("torch._higher_order_ops", "torch.nn.attention.flex_attention"))
        if is_higher_order or (module, name) == ("torch", "compile") or name.startswith("_TorchDynamoContext."):
            return f"`{callee.__name__}` would start torch's own compiler"
    for cls in {value.cls for value in writer.built if type(value) is Virtual}:
        if issubclass(cls, _UNREPEATABLE) or any("__del__" in vars(base) for base in cls.__mro__):
            return f"it makes a `{cls.__name__}` that outlives it"
    in_generator = any(listing.code.co_flags & inspect.CO_GENERATOR for listing in resumed)
    states = (suspension_of(obj) if type(obj) is types.GeneratorType else obj for obj in reached)
    if in_generator or any(type(state) is Suspension for state in states):
        return "it goes on with a generator that compiled code started"
    return None
