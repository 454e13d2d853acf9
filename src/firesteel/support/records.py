"""`@record`: an immutable dataclass that is quick to define.

`dataclass(frozen=True)` compiles six methods for each class, and each cold start pays that for all our IRs.
A record compiles only `__init__`, and leaves it to mypy to hold it frozen.
"""

import dataclasses
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform, overload

Class = TypeVar("Class", bound=type)


@overload
def record(cls: Class, /) -> Class: ...
@overload
def record(*, eq: bool = True, slots: bool = False, kw_only: bool = False) -> Callable[[Class], Class]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def record(cls: Any = None, /, *, eq: bool = True, slots: bool = False, kw_only: bool = False) -> Any:
    def define(cls: Any) -> Any:
        cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` would write one, by inspecting the signature
        cls = dataclasses.dataclass(cls, eq=False, repr=False, slots=slots, kw_only=kw_only)
        if cls.__repr__ is object.__repr__:
            cls.__repr__ = _repr
        if eq:
            cls.__eq__, cls.__hash__ = _comparisons(cls)
        return cls

    return define(cls) if cls else define


def _repr(self: Any) -> str:
    shown = (f"{field.name}={getattr(self, field.name)!r}" for field in dataclasses.fields(self) if field.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _comparisons(cls: Any) -> tuple[Callable[..., object], Callable[..., int]]:
    names = [field.name for field in dataclasses.fields(cls) if field.compare]
    values: Any = attrgetter(*names) if len(names) > 1 else lambda self: tuple(getattr(self, name) for name in names)

    def equals(self: object, other: object) -> object:
        return values(self) == values(other) if type(other) is type(self) else NotImplemented

    return equals, lambda self: hash(values(self))
