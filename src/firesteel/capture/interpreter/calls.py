"""Calls: through a model, by inlining a Python function, or through the callee's `__call__`."""

import inspect
import types
from collections.abc import Sequence
from typing import Any

from firesteel.capture.bytecode.decode import decode
from firesteel.capture.bytecode.generator_protocol import Suspension
from firesteel.capture.bytecode.instructions import Listing
from firesteel.capture.bytecode.versions import UndecodableError
from firesteel.capture.interpreter import containers
from firesteel.capture.interpreter.exits import GraphBreak, WillRaise
from firesteel.capture.interpreter.frames import Frame
from firesteel.capture.interpreter.hash_tables import new_keywords
from firesteel.capture.interpreter.lifetimes import MadeGenerators
from firesteel.capture.interpreter.tracer import NO_KEYWORDS, Keywords, Model, Outcome, Tracer, find_model
from firesteel.capture.interpreter.values import ABSENT, Concrete, Const, Known, Value, Virtual, new_tuple
from firesteel.guards.kinds import Equals
from firesteel.guards.sources import literal
from firesteel.support.interrupts import synchronous
from firesteel.support.lines import is_own

BOUND_BUILTINS = (types.BuiltinMethodType, types.MethodWrapperType)
BUILTIN_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)


def call(tracer: Tracer, callee: Value, args: Sequence[Value], kwargs: Keywords = NO_KEYWORDS) -> Outcome:
    env = tracer.env
    if isinstance(callee, Concrete):
        if model := model_of(tracer, callee.obj):
            env.constant(callee)
            if type(callee.obj) in BUILTIN_METHODS[:2]:
                _check_receiver(tracer, callee.obj, args)
                containers.keep_atomic(tracer, callee.obj, args)
            return run_model(tracer, model, args, kwargs)
        if type(callee.obj) in BOUND_BUILTINS and (unbound := _unbind(tracer, callee)):
            return call(tracer, unbound[0], [unbound[1], *args], kwargs)
    cls = env.type_of(callee)
    if cls is types.FunctionType:
        return inline(tracer, callee, args, kwargs)
    if cls is types.MethodType or (cls in BOUND_BUILTINS and type(callee) is Virtual):
        if tracer.observer and (observed := tracer.observer.call(callee, args, kwargs)):
            return observed
        return call(tracer, env.field(callee, "__func__"), [env.field(callee, "__self__"), *args], kwargs)
    if cls not in BOUND_BUILTINS + BUILTIN_METHODS:
        method = tracer.class_attribute(cls, "__call__")
        if method is None:
            raise WillRaise(f"a {cls.__name__} is called")
        if env.type_of(method) is not types.WrapperDescriptorType or model_of(tracer, env.constant(method)):
            return call_method(tracer, method, callee, args, kwargs)
    raise GraphBreak(f"a call of `{describe(tracer, callee)}`, which is not Python code and has no model")


def call_method(
    tracer: Tracer, method: Value, obj: Value, args: Sequence[Value], kwargs: Keywords = NO_KEYWORDS
) -> Outcome:
    """Call what the type of `obj` holds, as CPython calls a special method."""
    cls = tracer.env.type_of(method)
    if cls in (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType):
        return call(tracer, method, [obj, *args], kwargs)
    if (get := tracer.class_attribute(cls, "__get__")) is not None:
        method = tracer.run(call(tracer, get, [method, obj, Const(tracer.env.type_of(obj))]))
    return call(tracer, method, args, kwargs)


def model_of(tracer: Tracer, target: object) -> Model | None:
    if (entry := tracer.models.get(id(target))) is None:
        is_bound = type(target) in BOUND_BUILTINS and _descriptor_behind(target) is not None
        entry = tracer.models[id(target)] = (target, None if is_bound else find_model(target))
    return entry[1]


def describe(tracer: Tracer, callee: Value) -> str:
    obj = callee.obj if isinstance(callee, Concrete) else None
    if not isinstance(obj, (type, types.FunctionType, *BOUND_BUILTINS, *BUILTIN_METHODS)):
        return tracer.env.type_of(callee).__qualname__
    module = getattr(obj, "__module__", None)
    return obj.__qualname__ if module in (None, "builtins") else f"{module}.{obj.__name__}"


def _check_receiver(tracer: Tracer, method: Any, args: Sequence[Value]) -> None:
    """Check `self`, since one model often serves several types where each real method takes only its own."""
    owner = method.__objclass__
    if owner is not object and owner.__module__ in ("builtins", "collections"):
        if not args or not tracer.env.is_instance(args[0], owner):
            raise WillRaise(f"`{method.__qualname__}` is applied to an object of another type")


def run_model(tracer: Tracer, model: Model, args: Sequence[Value], kwargs: Keywords) -> Outcome:
    try:
        outcome = model(tracer, *args, **kwargs)
    except synchronous(TypeError) as error:
        assert error.__traceback__ is not None
        if error.__traceback__.tb_next is not None:
            raise
        raise WillRaise("a call with the wrong arguments") from None
    assert outcome is not None, f"{model} gave no value"
    return outcome


def _descriptor_behind(method: Any) -> Any:
    """Return the descriptor that a real bound built-in method came from, or None for a built-in function."""
    receiver, name = method.__self__, method.__name__
    if receiver is None or isinstance(receiver, types.ModuleType):
        return None
    owners: list[tuple[type, tuple[Any, ...]]] = [(base, (receiver,)) for base in type(receiver).__mro__]
    if isinstance(receiver, type):
        owners += [(base, (None, receiver)) for base in receiver.__mro__]
    for base, binding in owners:
        descriptor = vars(base).get(name)
        wanted = BUILTIN_METHODS[:2] if len(binding) == 1 else BUILTIN_METHODS[2:]
        if isinstance(descriptor, wanted) and descriptor.__get__(*binding) == method:  # type: ignore[attr-defined]
            return descriptor
    return None


def _unbind(tracer: Tracer, method: Concrete) -> tuple[Value, Value] | None:
    """Split a real bound built-in method into descriptor and receiver, since each lookup makes a new one."""
    if (descriptor := _descriptor_behind(method.obj)) is None:
        return None
    if not isinstance(method, Known):
        return Const(descriptor), Const(method.obj.__self__)
    env = tracer.env
    env.type_of(method)
    receiver = env.found(method.obj.__self__, method.source.attribute("__self__"))
    instance = [literal(None)] if type(descriptor) is types.ClassMethodDescriptorType else []
    env.guard(Equals(method.source, env.refer_to(descriptor).method("__get__", *instance, receiver.source)))
    return Const(descriptor), receiver


def listing_of(tracer: Tracer, function: Value) -> Listing:
    code = tracer.env.constant(tracer.env.field(function, "__code__"))
    try:
        return decode(code)
    except UndecodableError as error:
        raise GraphBreak(f"`{code.co_qualname}` cannot be traced: {error}") from None


def inline(tracer: Tracer, function: Value, args: Sequence[Value], kwargs: Keywords) -> Outcome:
    if type(function) is Known and is_own(function.obj.__code__) and function.obj.__closure__ is None:
        function = Const(tracer.env.constant(function))
    listing = listing_of(tracer, function)
    code = listing.code
    slots = _bind(tracer, function, code, args, kwargs)
    slots += [ABSENT] * (len(listing.slot_names) - len(code.co_freevars) - len(slots))
    if code.co_freevars:
        slots += tracer.items(tracer.env.field(function, "__closure__")).all()
    frame = Frame(function, listing, slots)
    frame.called_at = tracer.step
    return _new_generator(tracer, frame) if frame.is_generator else frame


def _bind(
    tracer: Tracer, function: Value, code: types.CodeType, args: Sequence[Value], kwargs: Keywords
) -> list[Value]:
    """Bind a call's arguments to the function's parameters, in the order of their slots."""
    env, positional = tracer.env, code.co_argcount
    names = code.co_varnames[: positional + code.co_kwonlyargcount]
    bound = dict(zip(names[:positional], args, strict=False))
    extra = {}
    for name, value in kwargs.items():
        if name not in names[code.co_posonlyargcount :]:
            extra[name] = value
        elif bound.setdefault(name, value) is not value or name in names[: min(len(args), positional)]:
            raise WillRaise(f"two values for `{name}`")
    takes_args, takes_kwargs = code.co_flags & inspect.CO_VARARGS, code.co_flags & inspect.CO_VARKEYWORDS
    if (len(args) > positional and not takes_args) or (extra and not takes_kwargs):
        raise WillRaise(f"too many arguments for `{code.co_name}`")
    for position, name in enumerate(names):
        if name in bound:
            continue
        defaults = env.field(function, "__defaults__" if position < positional else "__kwdefaults__")
        default: Value | None = None
        if not env.is_object(defaults, None):
            if position >= positional:
                default = tracer.table(defaults).get(Const(name))
            elif positional - position <= len(listed := tracer.items(defaults).all()):
                default = listed[position - positional]
        if default is None:
            raise WillRaise(f"no value for `{name}`")
        bound[name] = default
    slots = [bound[name] for name in names] + ([new_tuple(args[positional:])] if takes_args else [])
    return [*slots, new_keywords(tracer, extra)] if takes_kwargs else slots


def _new_generator(tracer: Tracer, frame: Frame) -> Value:
    code = frame.listing.code
    if code in tracer.retrace.dropped_generators:
        reason = f"the generator `{code.co_qualname}` is dropped while a `try` or `with` in it is open"
        raise GraphBreak(reason, "Exhaust it, or call its `close()`.")
    state = Virtual(Suspension, frame=new_tuple([Const(0), frame.function, frame.handled, *frame.slots]))
    tracer.scratch(MadeGenerators).append((state, frame.listing))
    function = frame.function
    fields: dict[str, Value] = {}
    for field, name in ("__name__", code.co_name), ("__qualname__", code.co_qualname):
        if type(function) is Known and not frame.is_own:  # read only if the program comes to ask
            fields[field] = tracer.env.known(getattr(function.obj, field), function.source.attribute(field))
        else:
            fields[field] = function.fields.get(field, Const(name)) if type(function) is Virtual else Const(name)
    return Virtual(types.GeneratorType, state=state, **fields)
