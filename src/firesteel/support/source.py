"""Writes values as Python source, for generated code that another process can load."""

from __future__ import annotations

import keyword
import math
import re
import struct
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.fx.immutable_collections

from firesteel.torch_api.operators import COMPUTING_NAMESPACES

# A name identifies a function only where the versions in the cache key pin its meaning.
_PINNED_PACKAGES = frozenset({"torch", "firesteel", "operator", "math", "builtins"})


def is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


class Speller:
    """Spells values, and keeps what the text then needs: `header()` above it, `constants` and `live` as globals.

    `special` is asked first about each value, at any depth, and may give its text.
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

    def __call__(self, value: Any) -> str:
        if (text := self._special(value)) is not None:
            return text
        kind = type(value)
        if value is None or value is Ellipsis or kind in (bool, int, str, bytes, range):
            return ascii(value)
        if kind is float:
            return repr(value) if math.isfinite(value) else self._non_finite(value)
        if kind is complex:
            return f"complex({self(value.real)}, {self(value.imag)})"
        if kind is slice:
            return f"slice({self.arguments((value.start, value.stop, value.step))})"
        if kind is torch.Size:
            return f"torch.Size([{self.arguments(value)}])"
        if kind is tuple:
            return f"({self.arguments(value)}{',' * (len(value) == 1)})"
        if kind in (list, torch.fx.immutable_collections.immutable_list):
            return f"[{self.arguments(value)}]"
        if kind in (dict, torch.fx.immutable_collections.immutable_dict):
            return "{" + ", ".join(f"{self(key)}: {self(item)}" for key, item in value.items()) + "}"
        if kind in (torch.dtype, torch.layout, torch.memory_format):
            return str(value)
        if kind is torch.device:
            return self.define(f"torch.device({str(value)!r})", value.type)
        if isinstance(value, torch.Tensor):
            return _register(self.constants, "constant", value)
        return self._by_name(value) or _register(self.live, "live", value)

    def arguments(self, args: Iterable[Any], kwargs: Mapping[str, Any] | None = None) -> str:
        parts = [self(arg) for arg in args]
        for key, value in (kwargs or {}).items():
            parts.append(f"{key}={self(value)}" if is_name(key) else f"**{{{key!a}: {self(value)}}}")
        return ", ".join(parts)

    def call(self, function: Any, args: Iterable[Any] = (), kwargs: Mapping[str, Any] | None = None) -> str:
        return f"{self(function)}({self.arguments(args, kwargs)})"

    def define(self, expression: str, hint: str) -> str:
        """Give a global name for `expression`, which is then evaluated once, on loading."""
        if expression not in self._definitions:
            name = "_" + re.sub(r"[^0-9A-Za-z]", "_", hint).strip("_")
            if name in self._definitions.values() or not is_name(name):
                name = f"{name}_{len(self._definitions)}"
            self._definitions[expression] = name
        return self._definitions[expression]

    def _non_finite(self, value: float) -> str:
        if not math.isnan(value):
            return f"float('{value}')"
        self._modules.add("struct")
        return self.define(f"struct.unpack('<d', {struct.pack('<d', value)!r})[0]", "nan")

    def _by_name(self, value: Any) -> str | None:
        if type(value).__name__ in ("OpOverload", "OpOverloadPacket"):
            parts = str(value).split(".")
            if parts[0] not in COMPUTING_NAMESPACES:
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
