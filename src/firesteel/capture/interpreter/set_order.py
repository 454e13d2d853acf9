"""The iteration order of sets.

It follows from the hashes of the members and from the set's whole history. So each operation on a virtual set is
logged. If the order comes to matter, CPython replays that log: to find the order, to guard it, and to build the set.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from firesteel.capture.interpreter.exits import Rewind, RunInCPython
from firesteel.capture.interpreter.hash_tables import AddressKey, KnownTable, TracedKey
from firesteel.capture.interpreter.tracer import Tracer
from firesteel.capture.interpreter.values import Concrete, Const, Symbolic, Value, Virtual, new_tuple
from firesteel.guards.kinds import Equals, Truth
from firesteel.guards.sources import Source, literal, named, tuple_source
from firesteel.runtime.polyfills.stdlib import SetProgram, is_in_order, replay

SETS = (set, frozenset)
MOST_ORDERS = 3  # of one set, each of which costs a variant


class SetOperation(NamedTuple):
    target: Value  # what it makes or changes
    function: Callable[..., Any]
    operands: tuple[Value, ...]
    step: int
    uses_edited_set: bool  # one from outside, which has yet to get the program's writes


@dataclass
class _History:
    operations: list[SetOperation] = field(default_factory=list)
    guessed: dict[Value, int] = field(default_factory=dict)  # the step that first saw a set in a guessed order


class SetRecipe(NamedTuple):
    """The arguments of `replay`."""

    program: SetProgram
    result: int
    inputs: list[Value]


def note(tracer: Tracer, target: Value, function: Callable[..., Any], *operands: Value) -> None:
    if type(target) is Virtual:
        tracer.made_at.setdefault(target, tracer.step)
        edited = any(_is_edited(tracer, operand) for operand in operands)
        tracer.scratch(_History).operations.append(SetOperation(target, function, operands, tracer.step, edited))


def _is_real_set(value: Value) -> bool:
    return isinstance(value, Concrete) and issubclass(type(value.obj), SETS)


def _is_edited(tracer: Tracer, value: Value) -> bool:
    return _is_real_set(value) and tracer.table(value) in tracer.edited


def _history(tracer: Tracer, members: Value) -> list[SetOperation]:
    """Return the operations that led to a set, with each run of additions joined into one."""
    needed, backwards = {members}, []
    for operation in reversed(tracer.scratch(_History).operations):
        if operation.target in needed:
            if operation.uses_edited_set:
                raise Rewind(operation.step)
            backwards.append(operation)
            needed.update(operation.operands if operation.function is not set.add else ())
    tracer.work += len(backwards)
    history: list[SetOperation] = []
    added: list[Value] = []
    for operation, earlier in zip(backwards, [*backwards[1:], None], strict=True):
        if operation.function is set.add:
            added.append(operation.operands[1])
            if earlier and earlier.function is set.add and earlier.target is operation.target:
                continue
            operation = operation._replace(function=set.update, operands=(operation.target, new_tuple(added[::-1])))
            added = []
        history.append(operation)
    return history[::-1]


def _recipe(history: list[SetOperation], members: Value) -> SetRecipe:
    functions = {operation.function: Const(operation.function) for operation in history}
    calls = [(functions[operation.function], *operation.operands) for operation in history]
    made = {operation.target for operation in history}
    inputs = list(dict.fromkeys(value for call in (*calls, [members]) for value in call if value not in made))
    registers = {value: position for position, value in enumerate(inputs)}
    for position, operation in enumerate(history, len(inputs)):
        registers.setdefault(operation.target, position)
    return SetRecipe(tuple(tuple(map(registers.__getitem__, call)) for call in calls), registers[members], inputs)


def _real_key(tracer: Tracer, key: Hashable) -> tuple[Any, Source]:
    """Return an object with the hash that the program's has, and its source."""
    if isinstance(key, Concrete):
        return key.obj, tracer.env.source_of(key)
    if isinstance(key, AddressKey):
        return int(key), key.source
    if isinstance(key, (Value, TracedKey)):
        raise RunInCPython  # it hashes by an address that it has yet to get, or by the user's own code
    if isinstance(key, (tuple, frozenset)):
        parts = [_real_key(tracer, part) for part in key]
        listed = tuple_source(source for _, source in parts)
        return type(key)(obj for obj, _ in parts), listed if type(key) is tuple else named("frozenset").call(listed)
    return key, tracer.env.refer_to(key)


class Replayed(NamedTuple):
    obj: Any
    source: Source
    inputs: list[Any]


def replayed(tracer: Tracer, members: Value) -> Replayed:
    """Return a real set in the same order."""
    if _is_edited(tracer, members):
        raise RunInCPython  # nothing copies a set with its layout, so its writes must come first
    if type(members) is not Virtual:
        obj, source = _real_key(tracer, members)
        return Replayed(obj, source, [obj])
    program, result, inputs = _recipe(_history(tracer, members), members)
    given = {value for value in inputs if _is_real_set(value) or (type(value) is Const and callable(value.obj))}
    keys = (value if value in given else tracer.key(value) for value in inputs)
    objects, sources = zip(*[_real_key(tracer, key) for key in keys], strict=True)
    source = tracer.env.refer_to(replay).call(literal(program), literal(result), *sources)
    return Replayed(replay(program, result, *objects), source, list(objects))


def in_order(tracer: Tracer, members: Value) -> list[Value]:
    table = tracer.table(members)
    if isinstance(table, KnownTable) and table.edits:
        raise RunInCPython
    listed = table.keys()
    if len(listed) < 2:
        return listed
    if isinstance(table, KnownTable) and table.source is not None:
        table.guard_order()
        return listed
    if sum(type(tracer.key(member)) in (Virtual, Symbolic) for member in listed) >= len(listed) - 1:
        # They hash by addresses that they have yet to get, so eager might give any order.
        tracer.scratch(_History).guessed.setdefault(members, tracer.step)
        return listed
    return left_in_order(tracer, members, listed)


def left_in_order(tracer: Tracer, members: Value, candidates: list[Value]) -> list[Value]:
    """Return those of `candidates` that the operations so far leave in the set, in its order."""
    real = replayed(tracer, members)
    keys = [_real_key(tracer, tracer.key(member)) for member in candidates]
    base: Any = set if isinstance(real.obj, set) else frozenset
    positions = {obj: position for position, (obj, _) in enumerate(keys)}
    order = [positions[obj] for obj in base.__iter__(real.obj)]
    operands = [each for each in real.inputs if not callable(each)]
    kinds = {type(obj) for each in operands for obj in (each if type(each) is tuple else [each])}
    if kinds <= {int, str} and not any(isinstance(tracer.key(member), AddressKey) for member in candidates):
        if str in kinds:  # which hash differently in each process
            tracer.env.guard(Equals(named("hash").call(literal("seed")), literal(hash("seed"))))
    else:
        _refuse_if_unsteady(tracer, real.source, order)
        expected = tuple_source(keys[position][1] for position in order)
        tracer.env.guard(Truth(tracer.env.refer_to(is_in_order).call(real.source, expected)))
    return [candidates[position] for position in order]


def _refuse_if_unsteady(tracer: Tracer, source: Source, order: list[int]) -> None:
    """Give up on an order that keeps changing, as that of new objects does, since each would need a variant."""
    seen = tracer.retrace.history.set_orders.setdefault(source.text, [])
    seen += [] if order in seen else [order]
    if len(seen) > MOST_ORDERS:
        raise RunInCPython


def recipe_for(tracer: Tracer, members: Virtual) -> SetRecipe:
    """Return the operations that build a virtual set after the segment's writes."""
    if (step := tracer.scratch(_History).guessed.get(members)) is not None:
        raise Rewind(step)  # the real set might contradict the order that the program has seen
    history = _history(tracer, members)
    for operation in history:
        if any(_is_edited(tracer, operand) for operand in operation.operands):
            raise Rewind(operation.step)
    return _recipe(history, members)
