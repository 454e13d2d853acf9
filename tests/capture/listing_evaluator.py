"""The instruction set, run on real objects: the reference that decoding and resuming are tested with."""

import builtins
import inspect
import sys
from types import CellType, FunctionType, SimpleNamespace

from firesteel.capture.bytecode.decode import decode
from firesteel.capture.bytecode.instructions import Op, live_slots
from firesteel.capture.bytecode.resume import finish, suspend
from firesteel.runtime.polyfills import operations
from firesteel.runtime.polyfills.operations import NULL

DEAD = "<dead>"


class Evaluator:
    """Evaluates every function of one module, and hands a frame to CPython at the nth chance."""

    def __init__(self, module_globals, hand_over_at=None):
        self.globals, self.hand_over_at = module_globals, hand_over_at
        self.chances = 0

    def is_time(self):
        self.chances += 1
        return self.chances - 1 == self.hand_over_at

    def call(self, function, args=(), kwargs={}, handled=None):
        if function is super and not args:
            raise AssertionError("super() needs the frame")
        if type(function) is not FunctionType or function.__globals__ is not self.globals:
            return while_handling(handled, function, *args, **kwargs)
        try:
            bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError:
            bound = None
        if bound is None:
            return while_handling(handled, function, *args, **kwargs)  # raises CPython's own message
        bound.apply_defaults()
        listing, cells = decode(function.__code__), function.__closure__ or ()
        arguments = {name.replace("implicit", "."): value for name, value in bound.arguments.items()}
        own = listing.slot_names[: len(listing.slot_names) - len(cells)]
        frame = Frame(self, listing, [*(arguments.get(name, NULL) for name in own), *cells])
        if function.__code__.co_flags & inspect.CO_GENERATOR:
            return frame.run()
        frame.handled = handled
        try:
            next(frame.run())
        except StopIteration as stop:
            result, error = stop.value
        if error is not None:
            raise_as_it_is(error)
        return result


def raise_as_it_is(error):
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context


def while_handling(handled, function, /, *args, **kwargs):
    if handled is None or handled is sys.exception():
        return function(*args, **kwargs)
    try:
        raise_as_it_is(handled)
    except BaseException:
        return function(*args, **kwargs)


class Frame:
    def __init__(self, evaluator, listing, slots):
        self.evaluator, self.listing, self.slots = evaluator, listing, slots
        self.stack, self.index, self.handled = [], 0, None
        self.is_generator = bool(listing.code.co_flags & inspect.CO_GENERATOR)

    def state(self, thrown=None):
        live = live_slots(self.listing, self.index - (thrown is not None))
        slots = [value if slot in live or value is NULL else DEAD for slot, value in enumerate(self.slots)]
        return self.listing, self.index, self.evaluator.globals, slots, self.stack, self.handled

    def run(self):
        """A generator even for a plain function, which then returns its result and its error."""
        thrown, after_effect = None, True
        while True:
            instructions = self.listing.instructions
            may_leave = thrown is not None or after_effect or instructions[self.index].offset is not None
            if may_leave and self.evaluator.is_time():
                if self.is_generator:
                    return (yield from finish(*self.state(thrown), thrown))
                try:
                    return finish(*self.state(thrown), thrown), None
                except BaseException as error:
                    return None, error
            if thrown is not None:
                handler = instructions[self.index - 1].handler
                if handler is None:
                    return raise_as_it_is(thrown) if self.is_generator else (None, thrown)
                self.stack[handler.depth :] = [0, thrown] if handler.lasti else [thrown]
                self.index, thrown = handler.target, None
            instruction = instructions[self.index]
            self.index += 1
            after_effect = instruction.op in (Op.APPLY, Op.CALL, Op.CALL_STAR, Op.YIELD)
            if instruction.op is Op.RETURN:
                return self.stack.pop() if self.is_generator else (self.stack.pop(), None)
            try:
                if instruction.op is Op.YIELD:
                    value = self.stack.pop()
                    if self.evaluator.is_time():
                        break
                    self.stack.append((yield value))
                elif getattr(self, instruction.op.name)(instruction.arg):
                    self.index = instruction.target
            except BaseException as error:
                thrown = error
        listing, index, scope, slots, stack, handled = self.state(thrown=True)
        function = SimpleNamespace(__code__=listing.code, __globals__=scope)
        return (yield from Suspended(value, suspend(index, function, handled, *slots, *stack)))

    def take(self, count):
        return [self.stack.pop() for _ in range(count)][::-1]

    def call(self, function, args, kwargs):
        if function is super and not args:
            first = self.slots[0]
            args = self.slots[self.listing.slot_names.index("__class__")].cell_contents, first
        self.stack.append(self.evaluator.call(function, args, kwargs, self.handled))

    def callee(self):
        return [value for value in self.take(2) if value is not NULL]

    def unbound(self, slot):
        name = self.listing.slot_names[slot]
        if slot >= len(self.slots) - len(self.listing.code.co_freevars):
            error = NameError(
                f"cannot access free variable '{name}' where it is not associated with a value in enclosing scope"
            )
        else:
            error = UnboundLocalError(f"cannot access local variable '{name}' where it is not associated with a value")
        while_handling(self.handled, operations.raise_error, error)

    def CONST(self, value):
        self.stack.append(value)

    def NULL(self, _):
        self.stack.append(NULL)

    def POP(self, _):
        self.stack.pop()

    def COPY(self, position):
        self.stack.append(self.stack[-position])

    def SWAP(self, position):
        self.stack[-1], self.stack[-position] = self.stack[-position], self.stack[-1]

    def SPREAD(self, count):
        items = self.stack.pop()
        assert type(items) is tuple and len(items) == count
        self.stack += items

    def BUILD(self, arg):
        kind, count = arg
        self.stack.append(slice(*self.take(count)) if kind is slice else kind(self.take(count)))

    def LOAD(self, slot):
        if self.slots[slot] is NULL:
            self.unbound(slot)
        self.LOAD_RAW(slot)

    def LOAD_RAW(self, slot):
        self.stack.append(self.slots[slot])

    def STORE(self, slot):
        self.slots[slot] = self.stack.pop()

    def DELETE(self, slot):
        self.LOAD(slot)
        self.stack.pop()
        self.slots[slot] = NULL

    def MAKE_CELL(self, slot):
        self.slots[slot] = CellType() if self.slots[slot] is NULL else CellType(self.slots[slot])

    def LOAD_CELL(self, slot):
        if self.slots[slot] == CellType():
            self.unbound(slot)
        self.stack.append(self.slots[slot].cell_contents)

    def STORE_CELL(self, slot):
        self.slots[slot].cell_contents = value = self.stack.pop()
        if value is NULL:
            del self.slots[slot].cell_contents

    def LOAD_GLOBAL(self, name):
        value = self.evaluator.globals.get(name, getattr(builtins, name, NULL))
        if value is NULL:
            while_handling(self.handled, operations.raise_error, NameError(f"name '{name}' is not defined"))
        self.stack.append(value)

    def GLOBALS(self, _):
        self.stack.append(self.evaluator.globals)

    def APPLY(self, arg):
        function, count = arg
        self.call(function, self.take(count), {})

    def CALL(self, arg):
        count, names = arg
        keywords = dict(zip(names, self.take(len(names))))
        positional = self.take(count - len(names))
        function, *first = self.callee()
        self.call(function, first + positional, keywords)

    def CALL_STAR(self, has_keywords):
        keywords = self.stack.pop() if has_keywords else NULL
        positional = self.stack.pop()
        (function,) = self.callee()
        self.call(function, tuple(positional), {} if keywords is NULL else keywords)

    def MAKE_FUNCTION(self, names):
        code = self.stack.pop()
        attributes = dict(zip(names, self.take(len(names))))
        function = FunctionType(code, self.evaluator.globals, None, None, attributes.pop("__closure__", None))
        for name, value in attributes.items():  # bytecode has the annotations as one flat tuple
            setattr(function, name, operations.build_dict(*value) if name == "__annotations__" else value)
        self.stack.append(function)

    def JUMP(self, _):
        return True

    def JUMP_IF_IS(self, value):
        return self.stack.pop() is value

    def JUMP_IF_IS_NOT(self, value):
        return self.stack.pop() is not value

    def HANDLED(self, _):
        self.stack.append(self.handled)

    def SET_HANDLED(self, _):
        self.handled = self.stack.pop()

    def RERAISE(self, _):
        raise_as_it_is(self.stack.pop())


class Suspended:
    """A delegate that yields `value`, and from then on is `generator`."""

    def __init__(self, value, generator):
        self.values, self.generator = [value], generator
        self.send, self.throw, self.close = generator.send, generator.throw, generator.close

    def __iter__(self):
        return self

    def __next__(self):
        return self.values.pop() if self.values else next(self.generator)
