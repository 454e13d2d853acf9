"""Polyfills of the opcodes that `operator` and the builtins do not cover.

Each is written once and used twice: the tracer inlines it, and at a graph break CPython runs it. So these keep
CPython's order of effects and its messages, and none uses the syntax that it implements. The primitives have models
instead.
"""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from firesteel.support.markers import Marker

NULL, MISSING, EXHAUSTED = Marker.NULL, Marker.MISSING, Marker.EXHAUSTED

# Bits of `type.__flags__`.
SEQUENCE_FLAG, MAPPING_FLAG, _IMMUTABLE, _HEAP_TYPE, _MATCHES_ITSELF = 1 << 5, 1 << 6, 1 << 8, 1 << 9, 1 << 22
_SINCE_3_14 = sys.version_info >= (3, 14)


# Primitives


def step(iterator: Iterator[Any]) -> Any:
    return next(iterator, EXHAUSTED)


def loop_over(iterable: Any) -> Iterator[Any]:
    """Like `iter`, for a holder that only ever steps the result and never shows it to the program."""
    return unwrapped(iter(iterable))


def unwrapped(iterator: Iterator[Any]) -> Iterator[Any]:
    """Return the iterator. For a virtual lazy iterator, the model returns its polyfill instead."""
    return iterator


def raise_error(error: BaseException) -> NoReturn:
    """Raise an instance, with the exception being handled as its context."""
    raise error


def pass_on(error: BaseException) -> NoReturn:
    """Raise an error as a finished generator does: it gets no context."""
    finished: Any = (None for _ in ())
    finished.close()
    raise finished.throw(error)


def special_method(owner: object, name: str) -> Any:
    """Look a method up as CPython does: on the type alone, then bound. Return MISSING if there is none."""
    for base in type(owner).__mro__:
        if name in base.__dict__:
            found = base.__dict__[name]
            bind = getattr(type(found), "__get__", None)
            return found if bind is None else bind(found, owner, type(owner))
    return MISSING


def import_name(level: int, fromlist: tuple[str, ...] | None, name: str, globals: dict[str, Any]) -> Any:
    return __import__(name, globals, None, fromlist, level)  # type: ignore[arg-type]


# Expressions, and helpers for their messages


def type_name(kind: type) -> str:
    """Return the name that C code prints, which for a type written in C includes its module."""
    if kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE) == _HEAP_TYPE or kind.__module__ == "builtins":
        return kind.__name__
    return kind.__module__ + "." + kind.__name__


def _has_iteration(value: object) -> bool:
    return special_method(value, "__iter__") is not MISSING or special_method(value, "__getitem__") is not MISSING


def invoke(target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Be the outermost frame of every call, so that the first segment starts as any other does."""
    return target(*args, **kwargs)


def holds(left: Any, right: Any, compare: Callable[[Any, Any], Any]) -> bool:
    return operator.truth(compare(left, right))


def hash_from(number: int) -> int:
    """Convert the result of a `__hash__` as `hash` does."""
    return int(number) if -sys.maxsize - 1 <= number <= sys.maxsize and number != -1 else int.__hash__(number)


def lacks(container: Any, item: Any) -> bool:
    return not operator.contains(container, item)


def format_converted(value: Any, spec: str, convert: Callable[[Any], str]) -> str:
    return format(convert(value), spec)


def super_attribute(make_proxy: Any, kind: type, instance: Any, name: str, explicit: bool) -> Any:
    """Run `super().name`, where the name `super` may have been bound to something else."""
    if explicit or make_proxy is super:
        return getattr(make_proxy(kind, instance), name)
    return getattr(make_proxy(), name)


def delete_global(globals: dict[str, Any], name: str) -> None:
    if name not in globals:
        raise NameError(f"name '{name}' is not defined", name=name)
    del globals[name]


def import_from(module: Any, name: str) -> Any:
    if (value := getattr(module, name, MISSING)) is not MISSING:
        return value
    package = getattr(module, "__name__", "<unknown module name>")
    value = sys.modules.get(f"{package}.{name}", MISSING)  # in a circular import, not yet an attribute
    if value is not MISSING:
        return value
    path = getattr(module, "__file__", None)
    source = f"{package!r} ({path or 'unknown location'})"
    if path and getattr(getattr(module, "__spec__", None), "_initializing", False):
        source = f"partially initialized module {package!r} (most likely due to a circular import) ({path})"
    raise ImportError(f"cannot import name {name!r} from {source}", name=package, path=path)


# Building containers


def build_dict(*keys_and_values: Any) -> dict[Any, Any]:
    return dict(zip(keys_and_values[::2], keys_and_values[1::2]))


def build_dict_with_keys(*values_then_keys: Any) -> dict[Any, Any]:
    return dict(zip(values_then_keys[-1], values_then_keys))


def build_set(*items: Any) -> set[Any]:
    return set(items)


def extend_list(items: list[Any], iterable: Any) -> None:
    try:
        return list.extend(items, iterable)
    except TypeError:
        if _has_iteration(iterable):
            raise
    raise TypeError(f"Value after * must be an iterable, not {type_name(type(iterable))}")


def update_dict(items: dict[Any, Any], mapping: Any) -> None:
    if type(mapping) is not dict and not hasattr(mapping, "keys"):
        raise TypeError(f"'{type_name(type(mapping))}' object is not a mapping")
    dict.update(items, mapping)


def _function_name(function: Any) -> str:
    if (name := getattr(function, "__qualname__", None)) is None:
        return str(function)
    module = getattr(function, "__module__", None)
    return f"{name}()" if module is None or module == "builtins" else f"{module}.{name}()"


def merge_keywords(keywords: dict[str, Any], mapping: Any, function: Any) -> None:
    """Merge the `**mapping` of a call to `function`."""
    if type(mapping) is not dict:
        if not hasattr(mapping, "keys"):
            kind = type_name(type(mapping))
            raise TypeError(f"{_function_name(function)} argument after ** must be a mapping, not {kind}")
        mapping = dict(mapping)
    if keywords:
        for key in mapping:
            if key in keywords:
                raise TypeError(f"{_function_name(function)} got multiple values for keyword argument '{key}'")
    dict.update(keywords, mapping)


# Unpacking. The items come last first, which is how they lie on the stack.


def unpack(iterable: Any, count: int) -> tuple[Any, ...]:
    if type(iterable) is tuple and len(iterable) == count:
        return iterable[::-1]
    iterator = _start_unpacking(iterable)
    items = _take(iterator, count)
    if len(items) < count:
        raise ValueError(f"not enough values to unpack (expected {count}, got {len(items)})")
    if step(iterator) is not EXHAUSTED:
        got = f", got {len(iterable)}" if _SINCE_3_14 and type(iterable) in (tuple, list, dict) else ""
        raise ValueError(f"too many values to unpack (expected {count}{got})")
    return tuple(items)[::-1]


def unpack_starred(iterable: Any, before: int, after: int) -> tuple[Any, ...]:
    iterator = _start_unpacking(iterable)
    items = _take(iterator, before)
    rest = list(iterator) if len(items) == before else []
    got = len(items) + len(rest)
    if got < before + after:
        raise ValueError(f"not enough values to unpack (expected at least {before + after}, got {got})")
    split = len(rest) - after
    return tuple(items + [rest[:split]] + rest[split:])[::-1]


class Hinted:
    """Iterates as `list` does, which then asks the iterable how much room to make."""

    def __init__(self, iterable: Any) -> None:
        self.iterable = iterable

    def __iter__(self) -> Iterator[Any]:
        iterator = iter(self.iterable)
        _ask_for_length(self.iterable)
        return iterator


def _ask_for_length(iterable: Any) -> None:
    hint = NotImplemented
    try:
        if special_method(iterable, "__len__") is not MISSING:
            len(iterable)
            return
    except TypeError:
        pass
    try:
        if (method := special_method(iterable, "__length_hint__")) is not MISSING:
            hint = method()
    except TypeError:
        pass
    if hint is not NotImplemented and not isinstance(hint, int):
        raise TypeError(f"__length_hint__ must be an integer, not {type_name(type(hint))}")
    if hint is not NotImplemented and hint < 0:
        raise ValueError("__length_hint__() should return >= 0")


def _start_unpacking(iterable: Any) -> Iterator[Any]:
    try:
        return iter(iterable)
    except TypeError:
        if _has_iteration(iterable):
            raise
    raise TypeError(f"cannot unpack non-iterable {type_name(type(iterable))} object")


def _take(iterator: Iterator[Any], count: int) -> list[Any]:
    items = []
    for _ in range(count):
        if (item := step(iterator)) is EXHAUSTED:
            break
        items.append(item)
    return items


# Exceptions


def throw(error: Any, cause: Any = MISSING) -> NoReturn:
    """Run `raise error from cause`."""
    error = _exception_instance(error, "exceptions must derive from BaseException")
    if cause is None:
        error.__cause__ = None
    elif cause is not MISSING:
        error.__cause__ = _exception_instance(cause, "exception causes must derive from BaseException")
    raise_error(error)


def _exception_instance(error: Any, complaint: str) -> BaseException:
    if isinstance(error, BaseException):
        return error
    if not _is_exception_class(error):
        raise_error(TypeError(complaint))
    made = error()
    if not isinstance(made, BaseException):
        message = f"calling {error!r} should have returned an instance of BaseException, not {type(made)!r}"
        raise_error(TypeError(message))
    return made


def _is_exception_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def throw_again(error: BaseException | None) -> NoReturn:
    """Run a bare `raise`. Where no traced frame handles an exception, a caller still may."""
    if error is None:
        error = sys.exception()
    raise_error(RuntimeError("No active exception to reraise") if error is None else error)


def exception_matches(error: BaseException, expected: Any) -> bool:
    matches = False
    for kind in expected if isinstance(expected, tuple) else (expected,):
        if not _is_exception_class(kind):
            raise TypeError("catching classes that do not inherit from BaseException is not allowed")
        if kind in type(error).__mro__:  # `except` does not ask __instancecheck__
            matches = True
    return matches


# `with`


def enter_context(manager: Any) -> tuple[Any, Any]:
    """Return the bound `__exit__` and the result of `__enter__`."""
    enter = context_method(manager, "__enter__")
    return context_method(manager, "__exit__"), enter()


def context_method(manager: Any, name: str) -> Any:
    if (method := special_method(manager, name)) is not MISSING:
        return method
    kind = type(manager)
    missed = f" (missed {name} method)" if _SINCE_3_14 or name == "__exit__" else ""
    kind_name = type_name(kind)
    if _SINCE_3_14:
        kind_name = ("" if kind.__module__ in ("builtins", "__main__") else kind.__module__ + ".") + kind.__qualname__
    raise TypeError(f"'{kind_name}' object does not support the context manager protocol{missed}")


def exit_context(exit: Callable[..., Any], error: BaseException) -> Any:
    return exit(type(error), error, error.__traceback__)


# `yield from`. Each returns a value, and whether that is the delegate's result rather than one to yield.


def send_to(delegate: Any, value: Any) -> tuple[Any, bool]:
    try:
        return next(delegate) if value is None else delegate.send(value), False
    except StopIteration as stop:
        return stop.value, True


def throw_to(delegate: Any, error: BaseException) -> tuple[Any, bool]:
    if isinstance(error, GeneratorExit):
        if hasattr(delegate, "close"):
            delegate.close()
    elif hasattr(delegate, "throw"):
        try:
            return delegate.throw(error), False
        except StopIteration as stop:
            return stop.value, True
    pass_on(error)


# `match`. The last two return a tuple of the matched parts, or None.


def has_flag(subject: Any, flag: int) -> bool:
    return type(subject).__flags__ & flag != 0


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    values: list[Any] = []
    for key in keys:
        if key in keys[: len(values)]:
            raise ValueError(f"mapping pattern checks duplicate key ({key!r})")
        if (value := subject.get(key, MISSING)) is MISSING:
            return None
        values.append(value)
    return tuple(values)


def match_class(subject: Any, kind: Any, keywords: tuple[str, ...], positional: int) -> tuple[Any, ...] | None:
    if not isinstance(kind, type):
        raise TypeError("called match pattern must be a " + ("class" if sys.version_info >= (3, 12) else "type"))
    if not isinstance(subject, kind):
        return None
    values = []
    seen: list[str] = []
    for name in _positional_patterns(kind, positional) + keywords:
        if name is MISSING:
            values.append(subject)
            continue
        if type(name) is not str:
            raise TypeError(f"__match_args__ elements must be strings (got {type_name(type(name))})")
        if name in seen:
            raise TypeError(f"{type_name(kind)}() got multiple sub-patterns for attribute {name!r}")
        seen.append(name)
        if (value := getattr(subject, name, MISSING)) is MISSING:
            return None
        values.append(value)
    return tuple(values)


def _positional_patterns(kind: type, count: int) -> tuple[Any, ...]:
    """Return the attribute that each positional pattern matches. MISSING is the subject itself, as in `int(n)`."""
    if count == 0:
        return ()
    names = getattr(kind, "__match_args__", MISSING)
    if names is MISSING:
        names = (MISSING,) if kind.__flags__ & _MATCHES_ITSELF else ()
    if type(names) is not tuple:
        raise TypeError(f"{type_name(kind)}.__match_args__ must be a tuple (got {type_name(type(names))})")
    if len(names) < count:
        plural = "" if len(names) == 1 else "s"
        raise TypeError(f"{type_name(kind)}() accepts {len(names)} positional sub-pattern{plural} ({count} given)")
    return names[:count]
