"""The eval loop, and one small handler for each instruction. The object model, not the handler, knows types.

A handler returns a value to push, a Frame to enter, Returned to leave its own frame, or None.
"""

import builtins
import types
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from firesteel.capture.bytecode.instructions import Instruction, Op
from firesteel.capture.interpreter import calls, containers, folding, limits
from firesteel.capture.interpreter.environment import Environment
from firesteel.capture.interpreter.exits import GraphBreak, Raised, RetraceState, SkipFrame, Split, WillRaise, throw
from firesteel.capture.interpreter.frames import Frame, Turns
from firesteel.capture.interpreter.hash_tables import new_dict
from firesteel.capture.interpreter.lifetimes import Lifetimes
from firesteel.capture.interpreter.storage import new_list
from firesteel.capture.interpreter.tracer import Outcome, Tracer, register_in
from firesteel.capture.interpreter.values import ABSENT, NONE, Const, Known, Value, Virtual, new_tuple
from firesteel.guards.sources import Source
from firesteel.report import events


class Returned(NamedTuple):
    value: Value


HANDLERS: dict[Op, Callable[[Tracer, Frame, Instruction], Outcome | Returned | None]] = {}
handles = partial(register_in, HANDLERS)
WITH_IDENTITY = {int, float, complex, str, bytes, tuple, frozenset}  # constants that `is` can tell from a copy


# The stack

HANDLERS[Op.NULL] = lambda tracer, frame, instruction: ABSENT
HANDLERS[Op.COPY] = lambda tracer, frame, instruction: frame.stack[-int(instruction.arg)]


@handles(Op.CONST)
def load_constant(tracer: Tracer, frame: Frame, instruction: Instruction) -> Value:
    constant, code = instruction.arg, frame.listing.code
    if type(constant) is types.CodeType or (type(constant) in WITH_IDENTITY and not frame.is_own):
        tracer.env.set_source(constant, partial(_source_in, tracer, code, constant))
    return Const(constant)


def _source_in(tracer: Tracer, code: types.CodeType, constant: Any) -> Source:
    for position, item in enumerate(code.co_consts):
        if item is constant:
            return tracer.env.refer_to(code).attribute("co_consts").item(position)
    return tracer.env.refer_to(constant)  # a name, which decoding has made an operand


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


def _bound(tracer: Tracer, frame: Frame, slot: int, value: Value) -> Value:
    """Return the value of a variable, or raise CPython's error if it is unbound."""
    if not tracer.env.is_absent(value):
        return value
    name = frame.listing.slot_names[slot]
    if name in frame.listing.code.co_freevars:
        problem = "where it is not associated with a value in enclosing scope"
        throw(NameError, f"cannot access free variable '{name}' {problem}")
    throw(UnboundLocalError, f"cannot access local variable '{name}' where it is not associated with a value")


@handles(Op.LOAD)
def load(tracer: Tracer, frame: Frame, instruction: Instruction) -> Value:
    return _bound(tracer, frame, instruction.arg, frame.slots[instruction.arg])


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
    return _bound(tracer, frame, instruction.arg, tracer.env.field(frame.slots[instruction.arg], "cell_contents"))


@handles(Op.STORE_CELL)
def store_cell(tracer: Tracer, frame: Frame, instruction: Instruction) -> None:
    tracer.env.set_field(frame.slots[instruction.arg], "cell_contents", frame.stack.pop())


@handles(Op.LOAD_GLOBAL)
def load_global(tracer: Tracer, frame: Frame, instruction: Instruction) -> Value:
    name = Const(instruction.arg)
    if type(frame.function) is Const and frame.is_own:  # polyfills see the real builtins
        scope = frame.function.obj.__globals__
        return Const(scope[name.obj] if name.obj in scope else vars(builtins)[name.obj])
    for scope in ("__globals__", "__builtins__"):
        if (value := tracer.table(tracer.env.field(frame.function, scope)).get(name)) is not None:
            return value
    throw(NameError, f"name '{instruction.arg}' is not defined")


# Calls


def take_call(tracer: Tracer, frame: Frame, instruction: Instruction) -> tuple[Value, list[Value], dict[str, Value]]:
    """Pop the operands of APPLY or CALL, for the tracer to call or for CPython to."""
    if instruction.op is Op.APPLY:
        function, count = instruction.arg
        return Const(function), frame.take(count), {}
    count, names = instruction.arg
    callee, *args = _take_callee(tracer, frame, frame.take(count))
    split = len(args) - len(names)
    return callee, args[:split], dict(zip(names, args[split:], strict=True)) if names else {}


def take_star_call(tracer: Tracer, frame: Frame, instruction: Instruction) -> tuple[Value, Value, Value]:
    """Pop the callee, the iterable, and the dict of keywords or ABSENT."""
    keywords = frame.stack.pop() if instruction.arg else ABSENT
    callee, iterable = _take_callee(tracer, frame, frame.take(1))
    return callee, iterable, ABSENT if tracer.env.is_absent(keywords) else keywords


def _take_callee(tracer: Tracer, frame: Frame, args: list[Value]) -> list[Value]:
    return [value for value in frame.take(2) if not tracer.env.is_absent(value)] + args


@handles(Op.APPLY, Op.CALL)
def call(tracer: Tracer, frame: Frame, instruction: Instruction) -> Outcome:
    return calls.call(tracer, *take_call(tracer, frame, instruction))


@handles(Op.CALL_STAR)
def call_star(tracer: Tracer, frame: Frame, instruction: Instruction) -> Outcome:
    callee, iterable, keywords = take_star_call(tracer, frame, instruction)
    entries = [] if keywords is ABSENT else tracer.table(keywords).entries()
    if not all(tracer.env.type_of(name) is str for name, _ in entries):
        raise WillRaise("keywords that are not strings")
    if not tracer.is_iterable(iterable):
        raise WillRaise("`*` of what is not iterable")
    args = containers.tuple_items(tracer, iterable)
    return tracer.call(callee, args, {tracer.constant(name): value for name, value in entries})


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
        _count_iteration(tracer, frame, instruction.target)
    frame.index = instruction.target


def _count_iteration(tracer: Tracer, frame: Frame, header: int) -> None:
    """Count a back edge. If the loop has become too long to unroll, trace again with an exit at its header."""
    frame.loops = {start: loop for start, loop in frame.loops.items() if start <= header}  # inner loops start afresh
    turns = frame.loops.setdefault(header, Turns(tracer.graph.size))
    count, grown = turns.count, tracer.graph.size - turns.first_size
    turns.count += 1
    tracer.end_turn(frame, header, turns)
    is_long = count > limits.LONG_LOOP and grown > limits.LONG_LOOP_NODES
    if not (is_long or count > limits.MAX_ITERATIONS or grown > limits.MAX_LOOP_NODES):
        return
    retrace = tracer.retrace
    if frame.loop_key(header) in retrace.split_loops:  # to no avail: the loop runs inside one outer instruction
        raise GraphBreak("a long loop runs inside a built-in operation", "Write the loop as a `for` statement.")
    worth_compiling = retrace.options.fullgraph or grown >= limits.NODES_WORTH_A_SEGMENT * count
    skip = SkipFrame("a long loop does too little in each iteration to gain from compiling", "Vectorize the loop.")
    retrace.split_loops[frame.loop_key(header)] = Split() if worth_compiling else skip
    retrace.restart()


@handles(Op.JUMP_IF_IS, Op.JUMP_IF_IS_NOT)
def branch(tracer: Tracer, frame: Frame, instruction: Instruction) -> None:
    if tracer.env.is_object(frame.stack.pop(), instruction.arg) is (instruction.op is Op.JUMP_IF_IS):
        jump(tracer, frame, instruction)


@handles(Op.RETURN)
def leave(tracer: Tracer, frame: Frame, instruction: Instruction) -> Returned:
    value = frame.stack.pop()
    return Returned(new_tuple([NONE, value]) if frame.is_generator else value)


@handles(Op.YIELD)
def suspend(tracer: Tracer, frame: Frame, instruction: Instruction) -> Returned:
    """Return the frame's continuation beside the value, as `generator_protocol.proceed` does."""
    value = frame.stack.pop()
    return Returned(new_tuple([new_tuple([Const(frame.index), *frame.record()]), value]))


HANDLERS[Op.HANDLED] = lambda tracer, frame, instruction: frame.handled


@handles(Op.SET_HANDLED)
def set_handled(tracer: Tracer, frame: Frame, instruction: Instruction) -> None:
    frame.handled = frame.stack.pop()


@handles(Op.RERAISE)
def reraise(tracer: Tracer, frame: Frame, instruction: Instruction) -> None:
    raise Raised(frame.stack.pop())


# The loop


class Interpreter(Tracer):
    """Implements `Tracer` with the opcode handlers and the object model. A subclass supplies the graph."""

    items = containers.items
    table = containers.table
    key = containers.key
    hashes_by_identity = containers.hashes_by_identity
    class_attribute = containers.class_attribute
    constant = folding.constant
    call = calls.call

    def __init__(self, retrace: RetraceState) -> None:
        super().__init__(retrace)
        self.lifetimes = Lifetimes(self)
        self.env = Environment(self.stack, self.now, self.lifetimes.loosen)
        self.logger = events.trace_logger()  # None unless a log asks for each step

    def close(self) -> None:
        """Release the user's objects now. The tracer is full of cycles, which would keep them until a collection."""
        self.env.close()
        for part in (self.graph, self.lifetimes, self):
            vars(part).clear()

    def advance(self, floor: int = 0) -> Value | None:
        frame = self.frames[-1]
        if self.headers and (frame.listing, frame.index) in self.headers:
            self.begin_turn(frame)
        instruction = frame.listing.instructions[frame.index]
        frame.index += 1
        self.work += 1
        if self.logger:
            code, depth = frame.listing.code, len(frame.callers)
            self.logger.step(code, instruction.origin, instruction.line, depth, self.graph.size)
        try:
            outcome = HANDLERS[instruction.op](self, frame, instruction)
        except Raised as raised:
            self._unwind(raised, floor)
            return None
        if type(outcome) is Returned:
            for tell in self.frames.pop().on_return:
                tell(outcome.value)
            if len(self.frames) == floor:
                return outcome.value
            outcome = outcome.value
        if type(outcome) is Frame:
            self.enter(outcome)
        elif outcome is not None:
            assert isinstance(outcome, Value), (instruction, outcome)
            self.frames[-1].stack.append(outcome)
        return None

    def _unwind(self, raised: Raised, floor: int) -> None:
        if type(raised.error) is Virtual and raised.error not in self.raised_at:
            self.note_raise(raised.error, self.handled)
        while len(self.frames) > floor:
            if self.frames[-1].catch(raised.error):
                return
            self.frames.pop()
        raise raised

    def inline(self, function: Callable[..., Any] | Value, /, *args: Value, **kwargs: Value) -> Outcome:
        return calls.inline(self, function if isinstance(function, Value) else Const(function), args, kwargs)

    def released(self) -> list[Known]:
        return self.lifetimes.released(self.frames)
