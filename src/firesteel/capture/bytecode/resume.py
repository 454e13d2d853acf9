"""Hands a frame over to CPython in the middle of its code.

Resume code is the original bytecode, unchanged, behind a prologue that fills the slots and the
stack and jumps in. The values arrive in one extra free variable, which the prologue empties. As
the last slot it moves no other, and once empty it does not show in `locals()`.
"""

import dis
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from inspect import CO_GENERATOR
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple, NoReturn

from firesteel.capture.bytecode.decode import decode
from firesteel.capture.bytecode.instructions import Instruction, Listing, Op
from firesteel.errors import CompilerError
from firesteel.runtime.polyfills.operations import NULL
from firesteel.runtime.segment import Place, Record
from firesteel.runtime.trampoline import Callers, fake_caller
from firesteel.support.lines import is_own

_FIRST_SLOT = 2  # of a frame's record, after the function and the handled exception


def finish_record(place: Place, frame: Record, callers: Callers) -> Any:
    """Have CPython run a frame of the trampoline's. This empties the record, which would keep dropped locals alive."""
    listing = decode(place.code)
    above = [fake_caller(caller, _instruction_before(at).line) for at, caller in callers if not is_own(at.code)]
    function, handled = _take(frame, _FIRST_SLOT)
    slots, scope = len(listing.slot_names), function.__globals__
    result = finish(listing, place.index, scope, _take(frame, slots), _take(frame, len(frame)), handled, above=above)
    return to_next_yield(result, None, None) if place.code.co_flags & CO_GENERATOR else result


def catch(place: Place, frame: Record, error: BaseException) -> tuple[int, int | None]:
    """Return the frame's line and the index of its handler, if it has one, and prepare its stack for that."""
    instruction = _instruction_before(place)
    handler, first = instruction.handler, _FIRST_SLOT + len(decode(place.code).slot_names)
    if handler is None or len(frame) < first + handler.depth:
        return instruction.line, None
    frame[first + handler.depth :] = [0] * handler.lasti + [error]
    return instruction.line, handler.target


def _take(frame: Record, count: int) -> list[Any]:
    taken = frame[:count]
    del frame[:count]
    return taken


def _instruction_before(place: Place) -> Instruction:
    return decode(place.code).instructions[max(place.index - 1, 0)]


def finish(
    listing: Listing,
    index: int,
    globals: dict[str, Any],
    slots: Sequence[Any],
    stack: Sequence[Any],
    handled: BaseException | None,
    thrown: BaseException | None = None,
    above: Sequence[Callable[..., Any]] = (),
) -> Any:
    """Run a frame from just before instruction `index` to its end, and return its result.

    `index` starts a CPython instruction, or follows an APPLY, a call or a YIELD. With `thrown`, that
    error is raised at instruction `index - 1` instead. For generator code the result is a real
    generator, whose first `next` goes on from there. `above` has fake frames for its callers, nearest
    first, since such functions as `namedtuple` look at those.
    """
    frame = _ResumedFrame(listing, globals, list(slots), list(stack), handled)
    start = frame.as_function(*frame.settle(index, thrown))
    del frame, slots, stack, thrown  # so that objects die when the frame lets go of them
    for caller in above:
        start = partial(caller, start, (), {})
    if handled is None or listing.code.co_flags & CO_GENERATOR:
        return start()
    return _call_apart(start)


def suspend(index: int, function: FunctionType, handled: BaseException | None, *rest: Any) -> Generator[Any, Any, Any]:
    """Make a real generator that waits at the YIELD before `index` for a `send`, a `throw` or a `close`.

    `rest` is its slots and its stack, with neither the value yielded nor one sent. At index 0 it has not started.
    """
    listing = decode(function.__code__)
    slots, stack = rest[: len(listing.slot_names)], rest[len(listing.slot_names) :]
    if index == 0:
        return finish(listing, 0, function.__globals__, slots, stack, handled)
    generator = finish(listing, index - 1, function.__globals__, slots, [*stack, None], handled)
    next(generator)  # runs the YIELD alone
    return generator


def to_next_yield(generator: Generator[Any, Any, Any], value: Any, error: BaseException | None) -> tuple[Any, Any]:
    """Return the generator (None once it has returned) and the value that it gives."""
    try:
        return generator, generator.send(value) if error is None else generator.throw(error)
    except StopIteration as stop:
        return None, stop.value


_finished: Any = (None for _ in ())
_finished.close()
# Raises an error as it is. A `raise` statement would replace its context and add a frame.
_propagate: Callable[[BaseException], NoReturn] = _finished.throw


def _call_apart(start: Callable[[], Any]) -> Any:
    """Call inside a generator, which has its own current exception, so that the caller's survives."""

    def run() -> Iterator[tuple[Any, StopIteration | None]]:
        outcome: tuple[Any, StopIteration | None]
        try:
            outcome = start(), None
        except StopIteration as stop:  # which a generator may not let out
            outcome = None, stop
        yield outcome

    result, stop = next(run())
    return result if stop is None else _propagate(stop)


class _EntryPoint(NamedTuple):
    """The key of the resume code's cache: all that it depends on, beside the original code."""

    offset: int
    is_null: tuple[bool, ...]  # for the stack, then for the slots that are not free variables
    handling: bool
    raising: bool  # at `offset`, rather than jumping there


class _ResumedFrame(NamedTuple):
    listing: Listing
    globals: dict[str, Any]
    slots: list[Any]
    stack: list[Any]
    handled: BaseException | None

    def settle(self, index: int, thrown: BaseException | None) -> tuple[int, BaseException | None]:
        """Run the rest of a half-done CPython instruction, and return the new `index` and `thrown`."""
        instructions = self.listing.instructions
        if thrown is not None:
            handler = instructions[index - 1].handler
            if handler is None or instructions[handler.target].offset is not None:
                return index, thrown
            index, self.stack[handler.depth :] = handler.target, [thrown]  # on its way to a `yield from` delegate
        while (instruction := instructions[index]).offset is None:
            index += 1
            if instruction.op is Op.APPLY:
                function, count = instruction.arg
                try:
                    self.stack.append(function(*reversed([self.stack.pop() for _ in range(count)])))
                except BaseException as error:
                    return index, error
            elif self._jumps(instruction):
                assert instruction.target is not None
                index = instruction.target
        return index, None

    def _jumps(self, instruction: Instruction) -> bool:
        """Run an instruction that calls nothing, and say whether it jumps."""
        stack, arg = self.stack, instruction.arg
        match instruction.op:
            case Op.JUMP:
                return True
            case Op.JUMP_IF_IS:
                return stack.pop() is arg
            case Op.JUMP_IF_IS_NOT:
                return stack.pop() is not arg
            case Op.POP:
                stack.pop()
            case Op.COPY:
                stack.append(stack[-arg])
            case Op.SWAP:
                stack[-1], stack[-arg] = stack[-arg], stack[-1]
            case Op.NULL:
                stack.append(NULL)
            case Op.CONST:
                stack.append(arg)
            case Op.SPREAD:
                stack.extend(stack.pop())
            case Op.MAKE_CELL:
                self.slots[arg] = CellType() if self.slots[arg] is NULL else CellType(self.slots[arg])
            case _:
                raise CompilerError(f"CPython cannot take {self.listing.code.co_qualname} over at {instruction}")
        return False

    def as_function(self, index: int, thrown: BaseException | None) -> Callable[[], Any]:
        """Return a function that goes on at instruction `index`, or raises `thrown` at the one before."""
        if thrown is None:
            offset, raising_call = self.listing.instructions[index].offset, []
        else:
            failed = self.listing.instructions[index - 1]
            del self.stack[failed.handler.depth if failed.handler else 0 :]
            offset, raising_call = failed.origin, [_propagate, thrown]
        assert offset is not None
        code, derived = self.listing.code, self.listing.derived
        own = len(self.slots) - len(code.co_freevars)
        values = [*self.stack, *raising_call, *self.slots[:own]]
        is_null = tuple(value is NULL for value in values)
        entry = _EntryPoint(offset, is_null, handling=self.handled is not None, raising=bool(raising_call))
        if entry not in derived:
            derived[entry] = _resume_code(code, own, entry)
        if entry.handling:
            values.append(self.handled)
        closure = (*self.slots[own:], CellType(values[::-1]))
        function = FunctionType(derived[entry], self.globals, None, None, closure)
        # The signature stays, for `super()` and `inspect`. The prologue overwrites these arguments.
        keywords = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
        return partial(function, *[None] * code.co_argcount, **dict.fromkeys(keywords))


def _prologue(code: CodeType, own_slots: int, entry: _EntryPoint) -> Iterator[tuple[str, int | None]]:
    state = own_slots + len(code.co_freevars)
    yield "COPY_FREE_VARS", len(code.co_freevars) + 1
    if code.co_flags & CO_GENERATOR:
        yield from [("RETURN_GENERATOR", None), ("POP_TOP", None)]
    yield from [("RESUME", 0), ("LOAD_DEREF", state), ("DELETE_DEREF", state)]
    yield "UNPACK_SEQUENCE", len(entry.is_null) + entry.handling
    if entry.handling:
        yield "POP_EXCEPT", None  # makes the top of the stack the exception being handled
    for position, is_null in enumerate(reversed(entry.is_null)):
        if is_null:
            yield from [("PUSH_NULL", None), ("SWAP", position + 2), ("POP_TOP", None)]
    for slot in reversed(range(own_slots)):
        yield "STORE_FAST", slot
    if not entry.raising:
        yield "JUMP_FORWARD", entry.offset // 2


_CALL = [(name, 0) for name in ("PRECALL", "CALL") if name in dis.opmap]  # of a function and its first argument


def _resume_code(code: CodeType, own_slots: int, entry: _EntryPoint) -> CodeType:
    from bytecode import UNSET, ConcreteBytecode, ConcreteInstr  # slow to import, and seldom needed
    from bytecode.concrete import ExceptionTableEntry

    def assembled(names_and_args: Iterable[tuple[str, int | None]]) -> Iterator[ConcreteInstr]:
        for name, arg in names_and_args:
            yield (instruction := ConcreteInstr(name, UNSET if arg is None else arg, location=body[place].location))
            yield from [ConcreteInstr("CACHE", 0, location=instruction.location)] * instruction.use_cache_opcodes()

    body: Any = ConcreteBytecode.from_code(code, extended_arg=True)
    place = entry.offset // 2  # the library counts in units of two bytes
    for instruction in body:
        if instruction.name == "RERAISE":
            instruction.arg = 0  # or else it would trust the `lasti` on the stack, which is our 0

    prologue = list(assembled(_prologue(code, own_slots, entry)))
    call = list(assembled(_CALL if entry.raising else []))
    shift = sum(instruction.size for instruction in prologue + call) // 2
    table = []
    for old in body.exception_table:
        handler = old.target + shift, old.stack_depth, old.push_lasti
        table.append(ExceptionTableEntry(old.start_offset + shift, old.stop_offset + shift, *handler))
        if call and old.start_offset <= place <= old.stop_offset:
            table.insert(0, ExceptionTableEntry(shift - len(call), shift - 1, *handler))
    body[:0] = prologue + call
    body.exception_table = table
    body.freevars.append(".state")
    stack_size = max(code.co_stacksize, len(entry.is_null)) + 2
    resumed: CodeType = body.to_code(stacksize=stack_size, compute_exception_stack_depths=False)
    return resumed
