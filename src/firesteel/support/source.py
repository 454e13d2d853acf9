"""Writes and runs generated Python: blocks, literals, and expressions that another process can load."""

from __future__ import annotations

import functools
import keyword
import math
import re
import struct
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.fx.immutable_collections

# A name identifies a function only where the versions in the cache key pin its meaning.
_PINNED_PACKAGES = frozenset({"torch", "firesteel", "operator", "math", "builtins"})
_PINNED_OPERATORS = ("aten", "prim", "prims")


def is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


# Statements


def block(header: str, body: Iterable[str]) -> list[str]:
    """Return the lines of a compound statement, such as `block("try", lines)`."""
    return [f"{header}:", *(f"    {line}" for line in list(body) or ["pass"])]


def function(name: str, parameters: Iterable[str], body: Iterable[str]) -> str:
    return "\n".join([*block(f"def {name}({', '.join(parameters)})", body), ""])


def tuple_of(items: Iterable[str]) -> str:
    texts = list(items)
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"


# Literals


def _float(number: float) -> str:
    if math.isfinite(number):
        return repr(number)
    bits = struct.pack("d", number)
    if bits == struct.pack("d", float(str(number))):
        return f"float('{number}')"
    return f"memoryview({bits!r}).cast('d')[0]"  # a NaN with a sign or a payload


def _call(name: str, *arguments: object) -> str:
    return f"{name}({', '.join(map(literal, arguments))})"


LITERALS: dict[type, Callable[[Any], str]] = {
    **dict.fromkeys((type(None), bool, str, bytes, type(...), type(NotImplemented)), ascii),
    **dict.fromkeys((torch.dtype, torch.layout, torch.memory_format, torch.qscheme), repr),
    int: lambda number: repr(number) if number.bit_length() < 256 else hex(number),  # Python limits decimal text
    float: _float,
    complex: lambda number: _call("complex", number.real, number.imag),
    range: lambda steps: _call("range", steps.start, steps.stop, steps.step),
    torch.device: lambda device: _call("torch.device", str(device)),
    torch.finfo: lambda info: f"torch.finfo(torch.{info.dtype})",
    torch.iinfo: lambda info: f"torch.iinfo(torch.{info.dtype})",
}


def literal(value: object) -> str:
    """Return a bit-exact expression for a value whose type is in LITERALS, or for a tuple of such values.

    It needs only the builtins and `torch`. A negative number has no parentheses.
    """
    return tuple_of(map(literal, value)) if isinstance(value, tuple) else LITERALS[type(value)](value)


# Values of any kind


class SourceWriter:
    """Formats values as expressions, and collects what those need: `header()`, and `constants` and `live` as globals.

    `special` is asked first about each value, at any depth, and may return its text.
    """

    def __init__(self, special: Callable[[Any], str | None] = lambda value: None) -> None:
        self.constants: dict[str, torch.Tensor] = {}
        self.live: dict[str, object] = {}  # what no text can rebuild
        self._special = special
        self._modules = {"torch"}
        self._definitions: dict[str, str] = {}  # expression -> its short name

    def header(self) -> str:
        imports = [f"import {module}\n" for module in sorted(self._modules)]
        return "".join(imports + [f"{name} = {text}\n" for text, name in self._definitions.items()])

    def format(self, value: Any) -> str:
        if (text := self._special(value)) is not None:
            return text
        kind = type(value)
        if kind is torch.device:
            return self.define(literal(value), value.type)
        if kind in LITERALS:
            return literal(value)
        if kind is slice:
            return f"slice({self.arguments((value.start, value.stop, value.step))})"
        if kind is torch.Size:
            return f"torch.Size([{self.arguments(value)}])"
        if kind is tuple:
            return tuple_of(map(self.format, value))
        if kind in (list, torch.fx.immutable_collections.immutable_list):
            return f"[{self.arguments(value)}]"
        if kind in (dict, torch.fx.immutable_collections.immutable_dict):
            return "{" + ", ".join(f"{self.format(key)}: {self.format(item)}" for key, item in value.items()) + "}"
        if isinstance(value, torch.Tensor):
            return _register(self.constants, "constant", value)
        return self._by_name(value) or _register(self.live, "live", value)

    def arguments(self, args: Iterable[Any], kwargs: Mapping[str, Any] | None = None) -> str:
        parts = [self.format(arg) for arg in args]
        for key, value in (kwargs or {}).items():
            parts.append(f"{key}={self.format(value)}" if is_name(key) else f"**{{{key!a}: {self.format(value)}}}")
        return ", ".join(parts)

    def call(self, callee: Any, args: Iterable[Any] = (), kwargs: Mapping[str, Any] | None = None) -> str:
        return f"{self.format(callee)}({self.arguments(args, kwargs)})"

    def define(self, expression: str, hint: str) -> str:
        """Return a global name for `expression`, which is then evaluated once, on loading."""
        if expression not in self._definitions:
            name = "_" + re.sub(r"[^0-9A-Za-z]", "_", hint).strip("_")
            if name in self._definitions.values() or not is_name(name):
                name = f"{name}_{len(self._definitions)}"
            self._definitions[expression] = name
        return self._definitions[expression]

    def _by_name(self, value: Any) -> str | None:
        if type(value).__name__ in ("OpOverload", "OpOverloadPacket"):
            parts = str(value).split(".")
            if parts[0] not in _PINNED_OPERATORS:
                return None
            path = "torch.ops"
            for part in parts:
                path = f"{path}.{part}" if is_name(part) else f"getattr({path}, {part!r})"
            return self.define(path, "_".join(parts).removesuffix("_default"))
        module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
        if not isinstance(name, str) or not is_name(name):
            return None
        if getattr(torch.Tensor, name, None) is value:
            return f"torch.Tensor.{name}"
        module = "operator" if module == "_operator" else module
        if not isinstance(module, str) or module.partition(".")[0] not in _PINNED_PACKAGES:
            return None
        if getattr(sys.modules.get(module), name, None) is not value:
            return None
        self._modules.add(module)
        return self.define(f"{module}.{name}", name)


def _register(table: dict[str, Any], prefix: str, value: Any) -> str:
    name = next((name for name, held in table.items() if held is value), f"{prefix}_{len(table)}")
    table[name] = value
    return name


# Running it


def execute(source: str, kind: str, namespace: dict[str, Any]) -> dict[str, Any]:
    """Run `source` as a module whose globals are `namespace`, and return those."""
    exec(compile(source, f"<firesteel {kind}>", "exec", dont_inherit=True), namespace)
    return namespace


def lazy_run(source: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    """Return the `run` of source that few programs need, which is compiled when it is first called."""
    module = functools.cache(functools.partial(execute, source, "graph", dict(namespace)))
    return lambda *args: module()["run"](*args)
