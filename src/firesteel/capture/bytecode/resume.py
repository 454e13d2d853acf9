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

from bytecode import UNSET, ConcreteBytecode, ConcreteInstr
from bytecode.concrete import ExceptionTableEntry
from bytecode.instr import InstrLocation

from firesteel.capture.bytecode.instructions import Instruction, Listing, Op
from firesteel.errors import CompilerError
from firesteel.runtime.polyfills.operations import NULL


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
    index, thrown = frame.settle(index, thrown)
    start = frame.entered_at(index) if thrown is None else frame.raising(thrown, listing.instructions[index - 1])
    del frame, slots, stack, thrown  # so that objects die when the frame lets go of them
    for caller in above:
        start = partial(caller, start, (), {})
    if handled is None or listing.code.co_flags & CO_GENERATOR:
        return start()
    return _call_apart(start)


def suspend(
    listing: Listing,
    index: int,
    globals: dict[str, Any],
    slots: Sequence[Any],
    stack: Sequence[Any],
    handled: BaseException | None,
) -> Generator[Any, Any, Any]:
    """Make a real generator that waits at the YIELD before `index` for a `send`, a `throw` or a `close`.

    `stack` holds neither the value yielded nor one sent. At index 0 the generator has not started.
    """
    if index == 0:
        return finish(listing, 0, globals, slots, stack, handled)
    generator = finish(listing, index - 1, globals, slots, [*stack, None], handled)
    next(generator)  # runs the YIELD alone
    return generator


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

    def entered_at(self, index: int) -> Callable[[], Any]:
        offset = self.listing.instructions[index].offset
        assert offset is not None
        return self._bind(offset, [])

    def raising(self, error: BaseException, instruction: Instruction) -> Callable[[], Any]:
        del self.stack[instruction.handler.depth if instruction.handler else 0 :]
        return self._bind(instruction.origin, [_propagate, error])

    def _bind(self, offset: int, raising_call: list[Any]) -> Callable[[], Any]:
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


def _prologue(code: CodeType, own_slots: int, entry: _EntryPoint) -> Iterator[tuple[str, int]]:
    state = own_slots + len(code.co_freevars)
    yield "COPY_FREE_VARS", len(code.co_freevars) + 1
    if code.co_flags & CO_GENERATOR:
        yield from [("RETURN_GENERATOR", UNSET), ("POP_TOP", UNSET)]
    yield from [("RESUME", 0), ("LOAD_DEREF", state), ("DELETE_DEREF", state)]
    yield "UNPACK_SEQUENCE", len(entry.is_null) + entry.handling
    if entry.handling:
        yield "POP_EXCEPT", UNSET  # makes the top of the stack the exception being handled
    for position, is_null in enumerate(reversed(entry.is_null)):
        if is_null:
            yield from [("PUSH_NULL", UNSET), ("SWAP", position + 2), ("POP_TOP", UNSET)]
    for slot in reversed(range(own_slots)):
        yield "STORE_FAST", slot
    if not entry.raising:
        yield "JUMP_FORWARD", entry.offset // 2


_CALL = [(name, 0) for name in ("PRECALL", "CALL") if name in dis.opmap]  # of a function and its first argument


def _instructions(names_and_args: Iterable[tuple[str, int]], location: InstrLocation) -> list[ConcreteInstr]:
    instructions = []
    for name, arg in names_and_args:
        instruction = ConcreteInstr(name, arg, location=location)
        instructions += [instruction, *[ConcreteInstr("CACHE", 0, location=location)] * instruction.use_cache_opcodes()]
    return instructions


def _resume_code(code: CodeType, own_slots: int, entry: _EntryPoint) -> CodeType:
    body: Any = ConcreteBytecode.from_code(code, extended_arg=True)
    place = entry.offset // 2  # the library counts in units of two bytes
    for instruction in body:
        if instruction.name == "RERAISE":
            instruction.arg = 0  # or else it would trust the `lasti` on the stack, which is our 0

    prologue = _instructions(_prologue(code, own_slots, entry), body[place].location)
    call = _instructions(_CALL if entry.raising else [], body[place].location)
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
