"""Writes Python that builds objects again: tensors, modules, and the user's own functions and classes, as source."""

from __future__ import annotations

import ast
import collections
import enum
import functools
import inspect
import linecache
import sys
import sysconfig
import types
from typing import Any

import torch
from torch import Tensor

from firesteel.support.source import LITERALS, SourceWriter, is_name, literal
from firesteel.support.strides import flat_view
from firesteel.verify.reproducers.redaction import Redactor, element, magnitude

MOST_OBJECTS = 20_000
LONGEST_GEOMETRY = 6  # ints in a tuple that a library's module holds, such as a padding, which is kept as it is
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class CannotRebuildError(Exception):
    """No source can build an object again. The text holds none of the user's data."""


class ObjectWriter:
    """`format` returns an expression for a value, and adds the `imports`, `statements` and `files` that it needs.

    Without a `redactor`, the values are the user's own.
    """

    def __init__(self, redactor: Redactor | None) -> None:
        self.redactor = redactor
        self.imports: set[str] = set()
        self.statements: list[str] = []
        self.files: dict[str, Tensor] = {}  # flat, to be written as raw bytes
        self._names: dict[int, tuple[str, Any]] = {}
        self._bound: set[str] = set()

    def format(self, value: Any, *, is_element: bool = False) -> str:
        if self.redactor and type(value) in (str, bytes):
            value = self.redactor.text(value)
        elif self.redactor and is_element:
            value = element(value)
        kind = type(value)
        if id(value) in self._names:
            return self._names[id(value)][0]
        if kind in LITERALS or kind in (slice, torch.Size):
            return SourceWriter().format(value) if kind in (slice, torch.Size) else literal(value)
        if kind in (tuple, list, set, frozenset):
            items = "".join(f"{self.format(item, is_element=True)}, " for item in value)
            listed = f"[{items[:-2]}]"
            return f"({items})" if kind is tuple else listed if kind is list else f"{kind.__name__}({listed})"
        if kind in (dict, collections.OrderedDict):
            pairs = (f"{self.format(key)}: {self.format(item, is_element=is_element)}" for key, item in value.items())
            text = "{" + ", ".join(pairs) + "}"
            return text if kind is dict else f"{self.format(kind)}({text if value else ''})"
        if kind is functools.partial:
            return f"{self.format(kind)}(*{self.format((value.func, *value.args))}, **{self.format(value.keywords)})"
        if kind is types.MethodType:
            return f"{self.format(value.__func__)}.__get__({self.format(value.__self__)})"
        if isinstance(value, enum.Enum):
            return f"{self.format(kind)}[{value.name!a}]"
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return f"{self.format(kind)}(*{self.format(tuple(value))})"
        if isinstance(value, Tensor):
            return self._assign("tensor", value, self._tensor(value))
        if (imported := self._imported(value)) is not None:
            return imported
        return self._define(value) if isinstance(value, (type, types.FunctionType)) else self._instance(value)

    def _assign(self, prefix: str, value: Any, expression: str) -> str:
        if len(self._names) >= MOST_OBJECTS:
            raise CannotRebuildError(f"the call reaches more than {MOST_OBJECTS} objects")
        name = f"{prefix}_{len(self._names)}"
        self._names[id(value)] = name, value
        self.statements.append(f"{name} = {expression}")
        return name

    def _tensor(self, tensor: Tensor) -> str:
        data = tensor.detach()
        values = ""
        if data.numel() and not data.is_meta:
            if self.redactor is None:
                name = f"{len(self.files)}.bin"
                self.files[name] = flat_view(data).cpu().resolve_conj().resolve_neg()
                values = f", file={name!a}"
            elif data.is_floating_point() or data.is_complex():
                values = ", low=-1" if data.is_complex() or not bool((data.double() >= 0).all()) else ""
            else:  # so that indices stay valid
                least, greatest = int(data.long().min()), int(data.long().max())
                high = magnitude(greatest) if greatest >= 0 else -1
                values = f", low={max(-1, min(least, 1))}, high={high}"
        text = f"tensor({list(tensor.shape)}, {list(tensor.stride())}, {tensor.dtype}, {str(tensor.device)!a}{values})"
        if isinstance(tensor, torch.nn.Parameter):
            return f"torch.nn.Parameter({text}, requires_grad={tensor.requires_grad})"
        return text + ".requires_grad_()" * tensor.requires_grad

    def _imported(self, value: Any) -> str | None:
        """Return the dotted name of something that an installed package has, and import that."""
        if type(value).__name__ in ("OpOverload", "OpOverloadPacket"):
            return f"torch.ops.{value}"
        if value is torch.ops or type(value).__name__ == "_OpNamespace":
            return value.__name__
        is_module = isinstance(value, types.ModuleType)
        home = value if is_module else sys.modules.get(getattr(value, "__module__", None) or "")
        if home is None or not (is_module or _is_installed(home)):
            return None
        paths = [""] if is_module else [getattr(value, name, None) for name in ("__qualname__", "__name__")]
        for path in paths:
            parts = path.split(".") if path else []
            if path is not None and functools.reduce(lambda at, part: getattr(at, part, None), parts, home) is value:
                self.imports.add(f"import {home.__name__}")
                if self.redactor and _is_installed(home):
                    self.redactor.note_library(home)
                return ".".join([home.__name__, *parts])
        return None

    def _instance(self, value: Any) -> str:
        if not hasattr(value, "__dict__") or isinstance(value, (dict, list, tuple, set)):
            raise CannotRebuildError(f"no code can build a {type(value).__name__} again")
        name = self._assign("object", value, f"object.__new__({self.format(type(value))})")
        homes = [home for cls in type(value).__mro__ if (home := sys.modules.get(cls.__module__))]
        if self.redactor:
            for home in filter(_is_installed, homes):
                self.redactor.note_library(home)

        def field(item: Any) -> str:
            is_geometry = (
                type(item) is tuple and len(item) <= LONGEST_GEOMETRY and all(type(each) is int for each in item)
            )
            return repr(item) if is_geometry and _is_installed(homes[0]) else self.format(item)

        fields = ", ".join(f"{self.format(key)}: {field(item)}" for key, item in vars(value).items())
        self.statements.append(f"vars({name}).update({{{fields}}})")
        return name

    def _define(self, value: Any) -> str:
        """Copy the source of a function or a class, after whatever it names."""
        tree = _source_of(value)
        name = getattr(tree, "name", f"function_{len(self._names)}")
        self._names[id(value)] = name, value
        self._bound.add(name)
        scope = dict(vars(sys.modules[value.__module__])) if isinstance(value, type) else {}
        for member in vars(value).values() if isinstance(value, type) else [value]:
            if isinstance(member := getattr(member, "__func__", member), types.FunctionType):
                scope |= member.__globals__ | inspect.getclosurevars(member).nonlocals  # type: ignore[operator]
        local = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
        for used in [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id not in local]:
            if used in scope and used not in self._bound and is_name(used):
                self._bound.add(used)
                if (text := self.format(scope[used])) != used:
                    self.statements.append(f"{used} = {text}")
        source = self.redactor.source(tree) if self.redactor else ast.unparse(tree)
        self.statements.append(f"{name} = " * isinstance(tree, ast.Lambda) + source)
        return name


def _is_installed(module: types.ModuleType) -> bool:
    if module.__name__.partition(".")[0] in ("torch", "firesteel", *sys.builtin_module_names):
        return True
    return str(getattr(module, "__file__", "")).startswith(_INSTALLED)


def _source_of(value: Any) -> ast.AST:
    if isinstance(value, type):
        file, line, name = inspect.getsourcefile(value), inspect.getsourcelines(value)[1], value.__name__
    else:
        file, line, name = value.__code__.co_filename, value.__code__.co_firstlineno, value.__code__.co_name
    for node in ast.walk(ast.parse("".join(linecache.getlines(file or "")))):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.Lambda)) and getattr(node, "name", "<lambda>") == name:
            decorators = getattr(node, "decorator_list", [])
            if line == min(each.lineno for each in (node, *decorators)):
                if isinstance(node, ast.FunctionDef):
                    node.decorator_list = []  # this is the function inside them
                return node
    raise CannotRebuildError(f"the source of {name} is not at hand")
