"""What models are written against: the tracer's state, its object protocol, and the decorators that register them."""

import itertools
import operator
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, Protocol, TypeVar, cast

import torch

from firesteel.capture.bytecode.instructions import Instruction, Listing
from firesteel.capture.interpreter import limits, values
from firesteel.capture.interpreter.environment import Environment, Moment
from firesteel.capture.interpreter.exits import GraphBreak, RetraceState, Rewind, RunEagerly, SideExit
from firesteel.capture.interpreter.frames import Frame, Turns
from firesteel.capture.interpreter.hash_tables import KnownTable, Table
from firesteel.capture.interpreter.storage import Items, KnownItems
from firesteel.capture.interpreter.values import DONE, NONE, Const, Known, Symbolic, Value, Virtual
from firesteel.runtime.polyfills import operations
from firesteel.support.lines import Stack

T = TypeVar("T")
Outcome = Value | Frame  # a result, or the frame that will return it
# A model takes the tracer and the call's arguments as Values. It may return a Frame (from `tracer.call`)
# as its last act, and a break inside that frame then costs no more than any other.
Model = Callable[..., Outcome]
Keywords = Mapping[str, Value]
NO_KEYWORDS: Keywords = types.MappingProxyType({})
SEQUENCES = (tuple, list, torch.Size)


class GraphRecorder(Protocol):
    """The part of the graph's recorder that the interpreter needs: its size, and its symbolic numbers."""

    size: int

    def as_known(self, number: Symbolic) -> Value: ...
    def specialise(self, value: Symbolic) -> Any: ...
    def operate(self, function: Callable[..., Any], *operands: Value) -> Value | None: ...


class MethodObserver(Protocol):
    """Sees the use of some objects' methods. Where it returns None, the tracer goes on as usual."""

    def look_up(self, obj: Value, name: str) -> Value | None: ...
    def call(self, method: Value, args: Sequence[Value], kwargs: Keywords) -> Outcome | None: ...


class Tracer(ABC):
    """The state of one attempt, and the interface that models are written against.

    Models, calls and the eval loop are mutually recursive. The abstract methods keep that out of the imports.
    """

    env: Environment
    graph: GraphRecorder

    def __init__(self, retrace: RetraceState) -> None:
        self.retrace = retrace
        self.frames: list[Frame] = []
        self.step = 0  # outermost instructions begun; those of a nested run belong to one such step
        self.work = 0  # all instructions since the graph last grew
        self.serials = itertools.count(1)  # order the writes, and tell apart sources that would otherwise be equal
        self.raised_at: dict[Value, int] = {}  # the step that raised each virtual exception
        self.loosely_worded: set[Value] = set()  # those that a polyfill raised, whose text may not be CPython's
        self.made_at: dict[Value, int] = {}  # the step that made each virtual object that may have to be real
        self.addresses: dict[Value, Value] = {}  # the real object behind each result of `id()`
        self.edited: dict[KnownTable, None] = {}
        self.namespaces: dict[type, Table] = {}
        self.pinned_mros: set[type] = set()
        self.class_attributes: dict[tuple[type, str], Value | None] = {}
        self.models: dict[int, tuple[object, Model | None]] = {}
        self.observer: MethodObserver | None = None
        self.headers: set[tuple[Listing, int]] = set()  # of the loops that may be rolled
        self._scratch: dict[type, object] = {}

    def scratch(self, record: type[T]) -> T:
        """Return this trace's one instance of `record`, in which a model keeps state of its own."""
        if record not in self._scratch:
            self._scratch[record] = record()
        return cast(T, self._scratch[record])

    @abstractmethod
    def advance(self, floor: int = 0) -> Value | None:
        """Run one instruction. Return the result once the frame at `floor` returns; its errors escape as Raised."""

    @abstractmethod
    def call(self, callee: Value, args: Sequence[Value], kwargs: Keywords = NO_KEYWORDS) -> Outcome: ...

    @abstractmethod
    def inline(self, function: Callable[..., Any] | Value, /, *args: Value, **kwargs: Value) -> Outcome:
        """Trace a function's own code, whatever model is registered for it."""

    @abstractmethod
    def constant(self, value: Value) -> Any:
        """Specialise on a value: a number (a symbolic size too), string, class, or tuple or list of such."""

    @abstractmethod
    def items(self, value: Value) -> Items:
        """Return the storage of a tuple, list, deque or range, or of an instance of a subclass."""

    @abstractmethod
    def table(self, value: Value) -> Table:
        """Return the storage of a dict or set, or of an instance of a subclass."""

    @abstractmethod
    def key(self, value: Value) -> Hashable:
        """Return an object that hashes and compares as `value` would."""

    @abstractmethod
    def hashes_by_identity(self, cls: type) -> bool: ...

    @abstractmethod
    def class_attribute(self, cls: type, name: str) -> Value | None:
        """Look `name` up along the MRO of `cls`, applying no descriptor."""

    @abstractmethod
    def released(self) -> list[Known]:
        """Return the real objects that the program has dropped, and that the segment still keeps alive."""

    @abstractmethod
    def now(self) -> Moment: ...

    @abstractmethod
    def begin_turn(self, frame: Frame) -> None:
        """The frame is at one of `headers`. Roll the loop if the time has come."""

    @abstractmethod
    def end_turn(self, frame: Frame, header: int, turns: Turns) -> None:
        """The frame takes a back edge."""

    # Running

    def enter(self, frame: Frame) -> None:
        if len(self.frames) >= limits.MAX_DEPTH:
            raise GraphBreak(f"calls nest more than {limits.MAX_DEPTH} deep", "Write the recursion as a loop.")
        if self.frames:
            frame.callers = self.frames[-1].lines()
            if frame.handled is NONE and not frame.is_generator:
                frame.handled = self.handled
        self.frames.append(frame)

    @property
    def handled(self) -> Value:
        """The exception that is being handled. A generator keeps only its own, since its consumer may change."""
        frame = self.frames[-1]
        if frame.is_generator and len(self.frames) > 1 and self.env.is_object(frame.handled, None):
            return self.frames[-2].handled
        return frame.handled

    def run(self, outcome: Outcome) -> Value:
        """Run an outcome to its value. A break in here hands the whole outermost instruction to CPython."""
        if not isinstance(outcome, Frame):
            return outcome
        floor = len(self.frames)
        self.enter(outcome)
        while (result := self.advance(floor)) is None:
            self.check_work()
        return result

    def check_work(self) -> None:
        if self.work > limits.MAX_WORK:
            reason = f"more than {limits.MAX_WORK} instructions run without a tensor operation"
            raise RunEagerly(reason, "Move the pure Python work out of the compiled function.")

    def note_raise(self, error: Virtual, handled: Value) -> None:
        """Make the exception that is being handled the context of `error`, without closing a cycle."""
        if error not in self.raised_at:
            self.raised_at[error] = self.builtin_step()
            if self.raised_at[error] != self.step and issubclass(error.cls, (TypeError, ValueError)):
                self.loosely_worded.add(error)
        if handled is error or self.env.is_object(handled, None):
            return
        link, seen = handled, set()
        while type(link) is Virtual and link not in seen:
            seen.add(link)
            if link.fields.get("__context__") is error:
                link.fields["__context__"] = NONE
            link = link.fields.get("__context__", NONE)
        error.fields["__context__"] = handled

    def builtin_step(self) -> int:
        """Return the step that called the builtin whose polyfill is running, or else the current step."""
        own = itertools.takewhile(lambda frame: frame.is_own, reversed(self.frames))
        calls = [frame.called_at for frame in own if frame.is_polyfill and frame.called_at is not None]
        return min([self.step, *calls])

    def make_for_real(self, value: Value) -> NoReturn:
        """Trace again, and leave it to CPython to make this object."""
        raise Rewind(self.made_at[value])

    @property
    def instruction(self) -> Instruction:
        """The instruction that runs next."""
        frame = self.frames[-1]
        return frame.listing.instructions[frame.index]

    def stack(self) -> Stack:
        return self.frames[-1].lines() if self.frames else ()

    # The object protocol

    def apply(self, function: Callable[..., Any], /, *args: Value) -> Value:
        """Trace a call of a real function to its end, such as `apply(len, x)` or `apply(operator.add, a, b)`."""
        return self.run(self.call(Const(function), args))

    def attribute(self, obj: Value, name: str) -> Value:
        return self.apply(getattr, obj, Const(name))

    def truth(self, value: Value) -> bool:
        return bool(self.constant(self.apply(operator.truth, value)))

    def compute(self, obj: object, function: Callable[..., object], *operands: Value) -> Known:
        """Return the value for `obj`, which each call works out anew as `function(*operands)`, without effects."""
        return self.env.found(obj, self.env.refer_to(function).call(*map(self.env.source_of, operands)))

    def compute_method(self, obj: object, receiver: Value, name: str) -> Known:
        """Like `compute`, for a call of a method without arguments."""
        return self.env.found(obj, self.env.source_of(receiver).method(name))

    def is_iterable(self, value: Value) -> bool:
        return any(self.class_attribute(self.env.type_of(value), name) for name in ("__iter__", "__getitem__"))

    def unpack(self, iterable: Value) -> list[Value]:
        """Return the items of any iterable."""
        if self.env.type_of(iterable) in SEQUENCES:
            return list(self.items(iterable).all())
        iterator, items = self.apply(operations.loop_over, iterable), []
        while not values.is_const(item := self.apply(operations.step, iterator), DONE.obj):
            items.append(item)
            if len(items) > limits.MAX_ITEMS:
                raise GraphBreak(f"an iterable of more than {limits.MAX_ITEMS} items is consumed at once")
        return items

    def known_sequences(self) -> list[KnownItems]:
        """Return the storage of each sequence from outside that the trace has used."""
        return [value.content for value in self.env.examined() if isinstance(value.content, KnownItems)]

    def modified_sequences(self) -> list[KnownItems]:
        return [items for items in self.known_sequences() if items.is_modified]

    def written(self, among: Collection[int] | None = None) -> set[int]:
        """Return the `id` of each real object, or of each `among` these, that the trace has changed."""
        contents = [value.content for value in self.env.examined(among)]
        owners = [each.owner for each in self.edited]
        owners += [each.owner for each in contents if isinstance(each, KnownItems) and each.is_modified]
        owners += [write.target[0] for write in self.env.writes if type(write.target) is tuple]
        for record in self._scratch.values():  # where a model keeps an object's state, such as an iterator's position
            owners += [owner for owner, state in record.items() if state] if isinstance(record, dict) else ()
        found = {id(owner.obj) for owner in owners if isinstance(owner, (Const, Known))}
        return found if among is None else found.intersection(among)

    def footprint(self, roots: Iterable[Value]) -> object:
        """Return a token that changes with each write to an outside object, or to one that `roots` lead to."""
        outside = len(self.env.writes), sum(len(table.edits) for table in self.edited)
        versions = sum(items.version for items in self.known_sequences())
        return outside, versions, [values.parts(made) for made in values.reachable(roots)]

    def note_edit(self, table: KnownTable) -> None:
        self.edited[table] = None
        if table.base is type:
            self.class_attributes.clear()


# The registry of models, which say what a callable does without running it. An unregistered call is a break.

ModelRule = Callable[[Any], Model | None]

_models: dict[int | str, Model] = {}  # by the callable's address or name
_registered: list[object] = []  # keeps those addresses from being reused
_rules: list[ModelRule] = []
_wrappers: list[Callable[[Any, Model], Model]] = []
GETTERS: dict[type, Model] = {}
SETTERS: dict[type, Model] = {}
_deferred: dict[int | str, Callable[[], object]] = {}  # what registers more, by a package's name or an address


def models(*callables: object) -> Callable[[T], T]:
    """Register `model(tracer, *args, **kwargs)`. A string names a Python function that may not be imported yet."""
    _registered.extend(callables)
    return register_in(_models, *[target if isinstance(target, str) else id(target) for target in callables])


def models_each(*callables: object) -> Callable[[T], T]:
    """Register `model(callable, tracer, *args, **kwargs)`, for a model that needs to know which one was called."""

    def register(model: Any) -> Any:
        for target in callables:
            models(target)(partial(model, target))
        return model

    return register


def exits_with(side_exit: type[SideExit], *args: str) -> Model:
    """Make a model that takes a side exit, whatever it is called with."""

    def model(tracer: object, /, *operands: object, **keywords: object) -> NoReturn:
        raise side_exit(*args)

    return model


def polyfills(*callables: object) -> Callable[[T], T]:
    """Register a polyfill: a plain Python function to be traced in place of these callables."""

    def register(replacement: Any) -> Any:
        models(*callables)(lambda tracer, /, *args, **kwargs: tracer.inline(replacement, *args, **kwargs))
        return replacement

    return register


def rule(find: ModelRule) -> ModelRule:
    """Register a function that returns the model for a whole family of callables, and None for others."""
    _rules.append(find)
    return find


def wraps_models(wrap: Callable[[Any, Model], Model]) -> Callable[[Any, Model], Model]:
    """Register a function that is given each callable and its model, and returns the model to use."""
    _wrappers.append(wrap)
    return wrap


def register_in(table: dict[Any, Any], *keys: object) -> Callable[[T], T]:
    def register(function: T) -> T:
        table.update(dict.fromkeys(keys, function))
        return function

    return register


gets = partial(register_in, GETTERS)  # getter(tracer, obj, name), for the C-level attributes that a class defines
sets = partial(register_in, SETTERS)  # setter(tracer, obj, name, value), likewise; ABSENT deletes


def models_on_demand(package: str, *callables: object) -> Callable[[T], T]:
    """Register a function that imports models, to be called when a trace meets the package or one of `callables`."""
    _registered.extend(callables)
    return register_in(_deferred, package, *map(id, callables))


def load_models_for(target: object) -> None:
    if load := _deferred.get(id(target)) or _deferred.get(_package_of(target)):
        load()


def _package_of(target: Any) -> str:
    cls = type(target)
    if cls is types.FunctionType:
        module = target.__globals__.get("__name__")
    elif cls in (type, types.BuiltinFunctionType):
        module = getattr(target, "__module__", None)
    elif cls in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return _package_of(target.__objclass__)
    else:  # a class with a metaclass, or a callable object. Neither is asked, since it might run the user's code
        return _package_of(cls)
    return module.partition(".")[0] if type(module) is str else ""


def find_model(target: object) -> Model | None:
    load_models_for(target)
    model = _models.get(id(target))
    if model is None and type(target) is types.FunctionType:
        model = _models.get(f"{target.__globals__.get('__name__')}.{target.__code__.co_qualname}")
    model = model or next(filter(None, (find(target) for find in _rules)), None)
    for wrap in _wrappers:
        model = model and wrap(target, model)
    return model
