"""Exceptions as objects, and raising them."""

import sys
import types
from typing import Any

from firesteel.capture.interpreter.exits import GraphBreak, Raised, Rewind, RunInCPython, WillRaise
from firesteel.capture.interpreter.tracer import (
    Model,
    Outcome,
    Tracer,
    exits_with,
    gets,
    models,
    models_each,
    polyfills,
    rule,
    sets,
)
from firesteel.capture.interpreter.values import ABSENT, NONE, Const, Value, Virtual, new_tuple, shown_type
from firesteel.runtime.polyfills import operations

WITH_FIELDS = (BaseException, StopIteration, SystemExit, AttributeError, NameError, ImportError)
KEYWORDS = {AttributeError: ("name", "obj"), NameError: ("name",), ImportError: ("name", "path")}
FIELD_TYPES = {"__traceback__": (types.TracebackType, type(None)), "__suppress_context__": (bool,)}


@models_each(operations.raise_error, operations.pass_on)
def raise_error(primitive: object, tracer: Tracer, error: Value) -> Value:
    if type(error) is not Virtual:
        raise RunInCPython  # only CPython can add to a real traceback
    tracer.note_raise(error, NONE if primitive is operations.pass_on else tracer.handled)
    raise Raised(error)


@models(operations.exception_matches)
def exception_matches(tracer: Tracer, error: Value, expected: Value) -> Outcome:
    kinds = tracer.unpack(expected) if tracer.env.is_instance(expected, tuple) else [expected]
    if all(tracer.env.is_instance(kind, type) and issubclass(tracer.constant(kind), BaseException) for kind in kinds):
        return Const(tracer.env.is_instance(error, tuple(map(tracer.constant, kinds))))
    return tracer.inline(operations.exception_matches, error, expected)


@models(sys.exception)
def being_handled(tracer: Tracer) -> Value:
    if tracer.env.is_object(tracer.handled, None):
        _assume_caller_handles_none(tracer)
    return tracer.handled


def _assume_caller_handles_none(tracer: Tracer) -> None:
    """Guard that the compiled function's caller handles no exception, since only CPython can chain to that."""
    if not tracer.env.is_object(tracer.compute(sys.exception(), sys.exception), None):
        raise RunInCPython


@polyfills(sys.exc_info)
def _exc_info() -> tuple[Any, Any, Any]:
    error = sys.exception()
    return (None, None, None) if error is None else (type(error), error, error.__traceback__)


def _initialise(tracer: Tracer, error: Value, /, *args: Value, **named: Value) -> Value:
    if type(error) is not Virtual:
        raise RunInCPython
    keywords = next((names for cls, names in KEYWORDS.items() if issubclass(error.cls, cls)), ())
    if named.keys() - set(keywords) or any(name in error.fields for name in (*keywords, "value", "code", "msg")):
        raise RunInCPython
    error.fields.update(named, args=new_tuple(args))
    return NONE


@rule
def exception_initialiser(target: Any) -> Model | None:
    is_init = type(target) is types.WrapperDescriptorType and target.__name__ == "__init__"
    return _initialise if is_init and issubclass(target.__objclass__, BaseException) else None


class VirtualTraceback:
    """The traceback of an error that was raised only in the tracer. It can be passed on, but not inspected."""

    __slots__ = ("of",)
    real_type = types.TracebackType

    def __getattr__(self, name: str) -> Any:
        raise NotImplementedError  # only the tracer has one


models(VirtualTraceback.__getattr__)(exits_with(RunInCPython))


@gets(*WITH_FIELDS)
def error_field(tracer: Tracer, error: Value, name: str) -> Value:
    if name == "args" and error in tracer.loosely_worded:
        raise Rewind(tracer.raised_at[error])
    if type(error) is not Virtual or name in error.fields:
        value = tracer.env.field(error, name)
        return NONE if value is ABSENT else value
    if name in ("value", "code", "msg"):
        args = tracer.unpack(error.fields["args"])
        if len(args) > 1 and name != "value":
            return error.fields["args"] if name == "code" else NONE
        return args[0] if args else NONE
    if name == "__traceback__" and error in tracer.raised_at:
        return Virtual(VirtualTraceback, of=error)
    if name in ("name", "obj") and error in tracer.raised_at:
        raise RunInCPython
    if name == "__context__" and error in tracer.raised_at:
        _assume_caller_handles_none(tracer)
    return Const(False) if name == "__suppress_context__" else NONE


@sets(*WITH_FIELDS)
def set_error_field(tracer: Tracer, error: Value, name: str, value: Value) -> Value:
    if value is ABSENT:
        raise GraphBreak(f"`{name}` of an exception is deleted")
    if name in ("__cause__", "__context__") and not tracer.env.is_instance(value, (BaseException, type(None))):
        raise WillRaise(f"`{name}` is set to what is not an exception")
    if name in FIELD_TYPES and shown_type(tracer.env.type_of(value)) not in FIELD_TYPES[name]:
        raise WillRaise(f"`{name}` is set to an object of another type")
    tracer.env.set_field(error, name, new_tuple(tracer.unpack(value)) if name == "args" else value)
    if name == "__cause__":
        tracer.env.set_field(error, "__suppress_context__", Const(True))
    return NONE


@polyfills(BaseException.with_traceback)
def _with_traceback(error: BaseException, traceback: Any, /) -> BaseException:
    error.__traceback__ = traceback
    return error


@polyfills(BaseException.add_note)
def _add_note(error: BaseException, note: str, /) -> None:
    if not isinstance(note, str):
        raise TypeError(f"note must be a str, not '{type(note).__name__}'")
    if not hasattr(error, "__notes__"):
        error.__notes__ = []
    list.append(error.__notes__, note)


@polyfills(BaseException.__str__, *[vars(cls)["__str__"] for cls in WITH_FIELDS[3:] if "__str__" in vars(cls)])
def _text(error: BaseException) -> str:
    return str(error.args[0] if len(error.args) == 1 else error.args) if error.args else ""


@polyfills(KeyError.__str__)
def _key_text(error: KeyError) -> str:
    return repr(error.args[0]) if len(error.args) == 1 else _text(error)


@polyfills(BaseException.__repr__)
def _representation(error: BaseException) -> str:
    return f"{type(error).__name__}({', '.join([repr(arg) for arg in error.args])})"
