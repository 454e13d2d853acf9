"""One small function for each instruction. The object model, not the handler, knows about types.

A handler returns what to push, a Frame to enter, Returned to leave its own frame, or None.
"""

from __future__ import annotations

import builtins
import types
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from firesteel.capture.bytecode.instructions import Instruction, Op
from firesteel.capture.interpreter import calls, limits
from firesteel.capture.interpreter.exits import Raised, WillRaise, throw
from firesteel.capture.interpreter.frames import Frame, Outcome
from firesteel.capture.interpreter.storage import new_dict, new_list
from firesteel.capture.interpreter.values import ABSENT, NONE, Const, Value, Virtual, new_tuple
from firesteel.guards.sources import Source

if TYPE_CHECKING:
    from firesteel.capture.interpreter.tracer import Tracer


class Returned(NamedTuple):
    value: Value


class Call(NamedTuple):
    callee: Value
    args: list[Value]
    kwargs: dict[str, Value]


Handler = Callable[["Tracer", Frame, Instruction], Outcome | Returned | None]
HANDLERS: dict[Op, Handler] = {}
WITH_IDENTITY = frozenset(
    {int, float, complex, str, bytes, tuple, frozenset}
)  # constants that `is` can tell from a copy


def handles(op: Op, **settings: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        HANDLERS[op] = partial(handler, **settings) if settings else handler
        return handler

    return register


# The stack

HANDLERS[Op.NULL] = lambda tracer, frame, instruction: ABSENT
HANDLERS[Op.COPY] = lambda tracer, frame, instruction: frame.stack[-int(instruction.arg)]


@handles(Op.CONST)
def load_constant(tracer: Tracer, frame: Frame, instruction: Instruction) -> Value:
    constant, code = instruction.arg, frame.listing.code
    if type(constant) is types.CodeType or (type(constant) in WITH_IDENTITY and not frame.is_own):
        tracer.env.spelled_as(constant, partial(_source_in, tracer, code, constant))
    return Const(constant)


def _source_in(tracer: Tracer, code: types.CodeType, constant: Any) -> Source:
    for position, item in enumerate(code.co_consts):
        if item is constant:
            return Source(f"{{}}.co_consts[{position}]", tracer.env.spell(code))
    return tracer.env.spell(constant)  # a name, which decoding has made an operand


@handles(Op.POP)
def pop(tracer: Tracer, frame: Frame, instruction: Instruction) -> None:
    frame.stack.pop()


@handles(Op.SWAP)
def swap(tracer: Tracer, frame: Frame, instruction: Instruction) -> None:
    stack, depth = frame.stack, instruction.arg
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


@handles(Op.SPREAD)
def spread(tracer: Tracer, frame: Frame, instruction: Instruction) -> None:
    frame.stack += tracer.items(frame.stack.pop()).all()


@handles(Op.BUILD)
def build(tracer: Tracer, frame: Frame, instruction: Instruction) -> Value:
    cls, count = instruction.arg
    items = frame.take(count)
    if cls is slice:
        return tracer.apply(slice, *items)
    return new_list(items) if cls is list else new_tuple(items)


# Variables

HANDLERS[Op.LOAD_RAW] = lambda tracer, frame, instruction: frame.slots[int(instruction.arg)]
HANDLERS[Op.GLOBALS] = lambda tracer, frame, instruction: tracer.env.field(frame.function, "__globals__")


def _unbound(frame: Frame, slot: int) -> None:
    name = frame.listing.slot_names[slot]
    if name in frame.listing.code.co_freevars:
        problem = "where it is not associated with a value in enclosing scope"
        throw(NameError, f"cannot access free variable '{name}' {problem}")
    throw(UnboundLocalError, f"cannot access local variable '{name}' where it is not associated with a value")


@handles(Op.LOAD)
def load(tracer: Tracer, frame: Frame, instruction: Instruction) -> Value:
    value: Value = frame.slots[instruction.arg]
    if tracer.env.is_absent(value):
        _unbound(frame, instruction.arg)
    return value


@handles(Op.STORE)
def store(tracer: Tracer, frame: Frame, instruction: Instruction) -> None:
    frame.slots[instruction.arg] = frame.stack.pop()


@handles(Op.DELETE)
def delete(tracer: Tracer, frame: Frame, instruction: Instruction) -> None:
    load(tracer, frame, instruction)
    frame.slots[instruction.arg] = ABSENT


@handles(Op.MAKE_CELL)
def make_cell(tracer: Tracer, frame: Frame, instruction: Instruction) -> None:
    content = frame.slots[instruction.arg]
    content = ABSENT if tracer.env.is_absent(content) else content
    frame.slots[instruction.arg] = Virtual(types.CellType, cell_contents=content)


@handles(Op.LOAD_CELL)
def load_cell(tracer: Tracer, frame: Frame, instruction: Instruction) -> Value:
    value = tracer.env.field(frame.slots[instruction.arg], "cell_contents")
    if tracer.env.is_absent(value):
        _unbound(frame, instruction.arg)
    return value


@handles(Op.STORE_CELL)
def store_cell(tracer: Tracer, frame: Frame, instruction: Instruction) -> None:
    tracer.env.set_field(frame.slots[instruction.arg], "cell_contents", frame.stack.pop())


@handles(Op.DELETE_CELL)
def delete_cell(tracer: Tracer, frame: Frame, instruction: Instruction) -> None:
    load_cell(tracer, frame, instruction)
    tracer.env.set_field(frame.slots[instruction.arg], "cell_contents", ABSENT)


@handles(Op.LOAD_GLOBAL)
def load_global(tracer: Tracer, frame: Frame, instruction: Instruction) -> Value:
    name = Const(instruction.arg)
    if type(frame.function) is Const and frame.is_own:  # our models see the real builtins
        scope = frame.function.obj.__globals__
        return Const(scope[name.obj] if name.obj in scope else vars(builtins)[name.obj])
    for scope in ("__globals__", "__builtins__"):
        if (value := tracer.table(tracer.env.field(frame.function, scope)).get(name)) is not None:
            return value
    throw(NameError, f"name '{instruction.arg}' is not defined")


# Calls


def take_call(tracer: Tracer, frame: Frame, instruction: Instruction) -> Call:
    """Pop the operands of APPLY or CALL, for the tracer to call or for CPython to."""
    if instruction.op is Op.APPLY:
        function, count = instruction.arg
        return Call(Const(function), frame.take(count), {})
    count, names = instruction.arg
    callee, *args = _take_callee(tracer, frame, frame.take(count))
    split = len(args) - len(names)
    return Call(callee, args[:split], dict(zip(names, args[split:], strict=True)) if names else {})


def take_star_call(tracer: Tracer, frame: Frame, instruction: Instruction) -> tuple[Value, Value, Value]:
    """Pop the callee, the iterable, and the dict of keywords or ABSENT."""
    keywords = frame.stack.pop() if instruction.arg else ABSENT
    callee, iterable = _take_callee(tracer, frame, frame.take(1))
    return callee, iterable, ABSENT if tracer.env.is_absent(keywords) else keywords


def _take_callee(tracer: Tracer, frame: Frame, args: list[Value]) -> list[Value]:
    return [value for value in frame.take(2) if not tracer.env.is_absent(value)] + args


@handles(Op.APPLY)
def apply(tracer: Tracer, frame: Frame, instruction: Instruction) -> Outcome:
    function, count = instruction.arg
    return calls.call(tracer, Const(function), frame.take(count), {})


@handles(Op.CALL)
def call(tracer: Tracer, frame: Frame, instruction: Instruction) -> Outcome:
    return calls.call(tracer, *take_call(tracer, frame, instruction))


@handles(Op.CALL_STAR)
def call_star(tracer: Tracer, frame: Frame, instruction: Instruction) -> Outcome:
    callee, iterable, keywords = take_star_call(tracer, frame, instruction)
    entries = [] if keywords is ABSENT else tracer.table(keywords).entries()
    if not all(tracer.env.type_of(name) is str for name, _ in entries):
        raise WillRaise("keywords that are not strings")
    if not any(tracer.class_attribute(tracer.env.type_of(iterable), name) for name in ("__iter__", "__getitem__")):
        raise WillRaise("`*` of what is not iterable")
    return tracer.call(callee, tracer.unpack(iterable), {tracer.constant(name): value for name, value in entries})


@handles(Op.MAKE_FUNCTION)
def make_function(tracer: Tracer, frame: Frame, instruction: Instruction) -> Value:
    *attributes, code = frame.take(len(instruction.arg) + 1)
    inherited = {scope: tracer.env.field(frame.function, scope) for scope in ("__globals__", "__builtins__")}
    defaults = dict.fromkeys(("__defaults__", "__kwdefaults__", "__closure__"), NONE)
    fields = {"__code__": code, **inherited, **defaults, **dict(zip(instruction.arg, attributes, strict=True))}
    if "__annotations__" in fields:  # bytecode has them as one flat tuple
        flat = tracer.unpack(fields["__annotations__"])
        fields["__annotations__"] = new_dict(tracer, zip(flat[::2], flat[1::2], strict=True))
    return Virtual(types.FunctionType, **fields)


# Control


@handles(Op.JUMP)
def jump(tracer: Tracer, frame: Frame, instruction: Instruction) -> None:
    assert instruction.target is not None
    if instruction.target < frame.index:
        limits.count_turn(tracer, frame, instruction.target)
    frame.index = instruction.target


@handles(Op.JUMP_IF_IS, when=True)
@handles(Op.JUMP_IF_IS_NOT, when=False)
def branch(tracer: Tracer, frame: Frame, instruction: Instruction, *, when: bool) -> None:
    if tracer.env.is_object(frame.stack.pop(), instruction.arg) is when:
        jump(tracer, frame, instruction)


@handles(Op.RETURN)
def leave(tracer: Tracer, frame: Frame, instruction: Instruction) -> Returned:
    value = frame.stack.pop()
    return Returned(new_tuple([NONE, value]) if frame.is_generator else value)


@handles(Op.YIELD)
def suspend(tracer: Tracer, frame: Frame, instruction: Instruction) -> Returned:
    """A generator's frame is an ordinary one that returns what is left of it; see `generators.proceed`."""
    value = frame.stack.pop()
    return Returned(new_tuple([new_tuple([Const(frame.index), *frame.record()]), value]))


HANDLERS[Op.HANDLED] = lambda tracer, frame, instruction: frame.handled


@handles(Op.SET_HANDLED)
def set_handled(tracer: Tracer, frame: Frame, instruction: Instruction) -> None:
    frame.handled = frame.stack.pop()


@handles(Op.RERAISE)
def reraise(tracer: Tracer, frame: Frame, instruction: Instruction) -> None:
    raise Raised(frame.stack.pop())
