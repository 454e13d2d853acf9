"""The IR builder of a library's own functions. They return early, and leave a message for their thread."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import int32, int64, uint8

from firesteel.exporting.library import abi
from firesteel.exporting.library.containers.shared_library import CONSTANTS, PAGE, VARIABLES
from firesteel.exporting.library.services import SERVICES, Services
from firesteel.exporting.library.services.interface import call_word, text
from firesteel.llvm.ir_builder import IRBuilder, Operand
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.targets.cpu.executor.c_entry import CStruct

MESSAGE_BYTES = 2 * PAGE
NO_BUFFER = 1  # in place of the address of a thread's message, if there was no memory for it
TEXT_MARK, NUMBER_MARK = "\x01", "\x02"  # in a message's format
MOST_DIGITS = 20


class LibraryBuilder(IRBuilder):
    @property
    def services(self) -> Services:
        return SERVICES[self.machine.system.name]

    def struct(
        self, kind: type[NamedTuple], start: SSAValue | PointerValue, index: IntValue = 0, words: int = 0
    ) -> CStruct:
        """View an element of an array of structs. Give `words` if more follows the named fields of each."""
        pointer = self.at(start, int64) if isinstance(start, SSAValue) else start
        return CStruct(kind._fields, pointer + index * (words or len(kind._fields)))

    def descriptor(self) -> CStruct:
        return self.struct(abi.Descriptor, call_word(self, CONSTANTS))

    def description(self) -> CStruct:
        return self.struct(abi.Description, self.descriptor()["description"])

    def compare_exchange(self, pointer: PointerValue, expected: IntValue, new: IntValue) -> SSAValue:
        """Store `new` if the word is as expected. Give what it was."""
        pair = self.fresh()
        self.emit(f"{pair} = cmpxchg {pointer}, {self.value(expected)}, {self.value(new)} seq_cst seq_cst")
        return self.effect(int64, 1, f"extractvalue {{i64, i1}} {pair}, 0")

    def exchange(self, pointer: PointerValue, new: IntValue) -> SSAValue:
        return self.effect(int64, 1, f"atomicrmw xchg {pointer}, {self.value(new)} seq_cst")

    def leave(self, result: SSAValue) -> None:
        """Return from the function."""
        self.splice([f"ret {result}"], self.fresh("unreachable"))

    def status(self, status: abi.Status) -> SSAValue:
        return self.value(status.value, int32)

    def explain(self, message: str, *arguments: Operand) -> None:
        """Set this thread's last error. Each `{}` stands for an argument: a number, or a pointer to a C string."""
        words = self.stack(int64, len(arguments))
        for at, argument in enumerate(arguments):
            self.store(words + at, argument.address if isinstance(argument, PointerValue) else self.value(argument))
        marks = (TEXT_MARK if isinstance(each, PointerValue) else NUMBER_MARK for each in arguments)
        _set_last_error(self, text(self, message.format(*marks)), words)

    def fail_if(self, condition: SSAValue, status: abi.Status, message: str, *arguments: Operand) -> None:
        with self.when(condition, rarely=True):
            self.explain(message, *arguments)
            self.leave(self.status(status))

    def require(self, status: SSAValue, clean_up: Callable[[], object] = lambda: None) -> None:
        """Pass on the failure of a function that has been called."""
        with self.when(status.ne(abi.Status.OK.value), rarely=True):
            clean_up()
            self.leave(status)


class Function:
    """Decorates the emitter of a native function, which declares its own parameters. Calling it emits a call."""

    def __init__(self, emit: Callable[[LibraryBuilder], SSAValue]) -> None:
        self._emit = emit
        self._result: SSAValue  # tells the type
        functools.update_wrapper(self, emit)

    def define(self, b: IRBuilder) -> str:
        """Write the function once in the builder's module, and give its name there."""
        if self not in b.module.subroutines:
            callee = LibraryBuilder(b.module)
            self._result = self._emit(callee)
            b.module.subroutines[self] = callee.finish(self._emit.__name__.lstrip("_"), self._result)
        return b.module.subroutines[self]

    def __call__(self, b: IRBuilder, *arguments: Operand) -> SSAValue:
        name = self.define(b)
        return b.call_for(self._result.dtype, name, *arguments)


# The last error. Its key is the library's one variable.


def _key(b: IRBuilder) -> PointerValue:
    return b.at(call_word(b, VARIABLES), int64)


@Function
def initialize(b: LibraryBuilder) -> SSAValue:
    b.store(_key(b), b.services.create_key(b, _free_message.define(b)))
    return b.value(1)


@Function
def finalize(b: LibraryBuilder) -> SSAValue:
    """The key's destructor must not outlive the library's code."""
    key = b.exchange(_key(b), 0)
    with b.when(key.ne(0)):
        _free_message(b, b.services.read_key(b, key))
        b.services.write_key(b, key, b.value(0))
        b.services.delete_key(b, key)
    return b.value(1)


@Function
def last_error(b: LibraryBuilder) -> SSAValue:
    key = b.load(_key(b))
    with b.when(key.eq(0)):
        b.leave(text(b, "the process has no thread-local key left for the messages of errors").address)
    buffer = b.services.read_key(b, key)
    constant = b.select(buffer.eq(0), text(b, "").address, text(b, "out of memory, even for a message").address)
    return b.select(buffer > NO_BUFFER, buffer, constant)


@Function
def _free_message(b: LibraryBuilder) -> SSAValue:
    buffer = b.parameter()
    with b.when(buffer > NO_BUFFER):
        b.services.unmap_memory(b, buffer, MESSAGE_BYTES)
    return b.value(0)


@Function
def _message_buffer(b: LibraryBuilder) -> SSAValue:
    key = b.load(_key(b))
    with b.when(key.eq(0)):
        b.leave(b.value(NO_BUFFER))
    buffer = b.services.read_key(b, key)
    with b.when(buffer > NO_BUFFER):
        b.leave(buffer)
    buffer = b.max(b.services.map_memory(b, MESSAGE_BYTES), NO_BUFFER)
    with b.when(~b.services.write_key(b, key, buffer)):
        _free_message(b, buffer)
        b.leave(b.value(NO_BUFFER))
    return buffer


@Function
def _set_last_error(b: LibraryBuilder) -> SSAValue:
    """A `printf` of our own: Windows has none that can be imported. A message that is too long is cut."""
    template, arguments = b.pointer_parameter(uint8), b.pointer_parameter(int64)
    address = _message_buffer(b)
    with b.when(address.eq(NO_BUFFER)):
        b.leave(b.value(0))
    buffer, length, taken = b.at(address, uint8), b.variable(0), b.variable(0)

    def put(character: SSAValue) -> None:
        b.store(buffer + length.value, character)
        length.value = b.min(length.value + 1, MESSAGE_BYTES - 1)

    def for_each(string: PointerValue, emit: Callable[[SSAValue], None]) -> None:
        at = b.variable(0)
        with b.repeat_while(lambda: b.load(string + at.value).ne(0)):
            emit(b.load(string + at.value))
            at.value += 1

    def next_argument() -> SSAValue:
        taken.value += 1
        return b.load(arguments + (taken.value - 1))

    def put_number() -> None:
        number, digits = next_argument(), b.stack(uint8, MOST_DIGITS + 1)
        with b.when(number < 0):
            put(b.value(ord("-")))
        rest, first = b.variable(abs(number)), b.variable(MOST_DIGITS)
        b.store(digits + MOST_DIGITS, b.value(0))
        with b.repeat_while(lambda: rest.value.ne(0) | first.value.eq(MOST_DIGITS)):
            first.value -= 1
            quotient = b.divide(rest.value, 10)
            b.store(digits + first.value, rest.value - quotient * 10 + ord("0"))
            rest.value = quotient
        for_each(digits + first.value, put)

    def expand(character: SSAValue) -> None:
        put_text = lambda: for_each(b.at(next_argument(), uint8), put)
        marks = [(character.eq(ord(TEXT_MARK)), put_text), (character.eq(ord(NUMBER_MARK)), put_number)]
        b.first_that_holds([*marks, (True, lambda: put(character))])

    for_each(template, expand)
    put(b.value(0))
    return b.value(0)
