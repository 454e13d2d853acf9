"""The generator protocol as a polyfill, over a frame that is held as data.

The tracer inlines these functions, so a graph break inside a generator is like any other. A generator that outlives its
segment becomes a real one that drives its Suspension, which a later segment opens up again.
"""

from collections.abc import Generator
from typing import Any

from firesteel.capture.bytecode.resume import suspend, to_next_yield
from firesteel.runtime.polyfills.operations import pass_on


class Suspension:
    """`frame` is `(index, *record)`, a real generator that CPython took over, True while running, or None."""

    __slots__ = ("frame",)
    frame: Any


def proceed(state: Suspension, value: Any, error: BaseException | None) -> tuple[Any, Any]:
    """Run the frame to its next `yield`. Return its continuation (None once it has returned) and the value.

    Nothing holds the old record meanwhile, since it would keep alive the locals that the generator drops.
    """
    frame, state.frame = state.frame, True
    if type(frame) is tuple:
        frame = suspend(*frame)
    return to_next_yield(frame, value, error)


def advance(state: Suspension, value: Any, error: BaseException | None) -> Any:
    if state.frame is None:
        if error is not None:
            pass_on(error)
        return None
    if state.frame is True:
        raise ValueError("generator already executing")
    if value is not None and type(state.frame) is tuple and state.frame[0] == 0:
        raise TypeError("can't send non-None value to a just-started generator")
    try:
        state.frame, result = proceed(state, value, error)
    except BaseException as failure:
        state.frame = None
        if isinstance(failure, StopIteration):
            raise RuntimeError("generator raised StopIteration") from failure
        raise
    return result


def next_or(state: Suspension, default: Any) -> Any:
    result = advance(state, None, None)
    return default if state.frame is None else result


def send(state: Suspension, value: Any = None, error: BaseException | None = None) -> Any:
    result = advance(state, value, error)
    if state.frame is None:
        raise StopIteration() if result is None else StopIteration(result)
    return result


def throw(state: Suspension, error: Any, value: Any = None, traceback: Any = None) -> Any:
    if isinstance(error, type):
        error = value if isinstance(value, error) else error() if value is None else error(value)
    return send(state, None, error)


def close(state: Suspension) -> None:
    if state.frame is None:
        return
    try:
        advance(state, None, GeneratorExit())
    except GeneratorExit:
        return
    if state.frame is not None:
        raise RuntimeError("generator ignored GeneratorExit")


def _drive(state: Suspension) -> Generator[Any, Any, Any]:
    results = [None]  # a local would keep each item alive while this is suspended
    while True:
        try:
            value, error = (yield results.pop()), None
        except BaseException as thrown:
            if state.frame is True:  # dropped while a segment runs its frame
                raise
            value, error = None, thrown
        results.append(advance(state, value, error))
        if state.frame is None:
            return results.pop()


def real_generator(state: Suspension, name: str, qualname: str) -> Generator[Any, Any, Any]:
    generator: Any = _drive(state)
    next(generator)
    if getattr(state, "frame", True) is None:
        generator.close()
    generator.__name__, generator.__qualname__ = name, qualname
    return generator  # type: ignore[no-any-return]


def suspension_of(generator: Any) -> Suspension | None:
    """Return the state behind a `real_generator`, or None for a generator that CPython made."""
    frame = generator.gi_frame
    return frame.f_locals["state"] if frame is not None and frame.f_code is _drive.__code__ else None
