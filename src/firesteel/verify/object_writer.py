"""Writes Python that builds objects again: tensors, modules, and the user's own functions and classes, as source."""

from __future__ import annotations

import ast
import collections
import enum
import functools
import inspect
import linecache
import math
import re
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from firesteel.support.source import LITERALS, SourceWriter, is_name, literal
from firesteel.support.strides import flat_view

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
        if kind in LITERALS:
            return literal(value)
        if kind in (slice, torch.Size):
            return SourceWriter().format(value)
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
                if self.redactor:
                    self.redactor.note_libraries([home])
                return ".".join([home.__name__, *parts])
        return None

    def _instance(self, value: Any) -> str:
        if not hasattr(value, "__dict__") or isinstance(value, (dict, list, tuple, set)):
            raise CannotRebuildError(f"no code can build a {type(value).__name__} again")
        name = self._assign("object", value, f"object.__new__({self.format(type(value))})")
        homes = [home for cls in type(value).__mro__ if (home := sys.modules.get(cls.__module__))]
        if self.redactor:
            self.redactor.note_libraries(homes)

        def field(item: Any) -> str:
            are_ints = type(item) is tuple and len(item) <= LONGEST_GEOMETRY and set(map(type, item)) <= {int}
            return repr(item) if are_ints and _is_installed(homes[0]) else self.format(item)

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


# Redaction: a reproducer holds the program and its shapes, with placeholders for the user's data

Text = TypeVar("Text", str, bytes)

SMALL = 8  # up to here, an int is more likely an axis or an exponent than data
# Words in the names of operators: of those whose lists are elements, and of those whose ints are values and not sizes.
_TAKES_ELEMENTS = frozenset("tensor asarray getitem setitem live".split())
_TAKES_VALUES = _TAKES_ELEMENTS | frozenset(
    """add radd iadd sub rsub isub mul rmul imul div truediv floordiv divide mod fmod remainder pow eq ne lt le gt ge
    and or xor bitwise clamp clip where fill full select isin foreach""".split()
)
_TAKES_TEXT = re.compile(r"live_|assert|check|torch\.ops\.(?!aten\.|prims\.)")


class Redactor:
    """Keeps the words that the program's code uses, and replaces each other text by a placeholder of its length."""

    def __init__(self) -> None:
        self._words: set[object] = {"", b""}
        self._placeholders: dict[object, str] = {}

    def note_libraries(self, modules: list[types.ModuleType]) -> None:
        self._words.update(*map(_words_in, filter(_is_installed, modules)))

    def text(self, value: Text) -> Text:
        if value in self._words or (isinstance(value, str) and re.sub(r"\d{1,3}$", "", value) in self._words):
            return value
        placeholder = self._placeholders.setdefault(value, str(len(self._placeholders)).rjust(max(len(value), 2), "x"))
        return placeholder if isinstance(value, str) else placeholder.encode()

    def source(self, tree: ast.AST) -> str:
        """Return the source of a function or a class, without the data that it assigns to attributes."""
        data = _data_in(tree)
        for each in ast.walk(tree):
            if isinstance(each, ast.Constant) and each not in data:
                self._words.add(each.value)
            self._words.update(getattr(each, field, None) for field in ("id", "attr", "arg"))
        for node, is_element in data.items():
            if isinstance(node.value, (str, bytes)):
                node.value = self.text(node.value)  # type: ignore[type-var]
            elif is_element:
                node.value = element(node.value)
        return ast.unparse(tree)

    def graph(self, source: str) -> str:
        """Redact generated operator calls. Nothing tells a literal of the program from one made of its data."""
        lines = source.splitlines(keepends=True)
        changes = {}
        for call in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)):  # outermost first
            callee = ast.unparse(call.func)
            for argument in (*call.args, *(each.value for each in call.keywords)):
                for node, is_element in _constants_in(argument):
                    changes[node.lineno - 1, node.col_offset] = node, self._operand(callee, node.value, is_element)
        for (row, start), (node, value) in sorted(changes.items(), reverse=True):
            if value != node.value:
                lines[row] = lines[row][:start] + ascii(value) + lines[row][node.end_col_offset :]
        return "".join(lines)

    def _operand(self, callee: str, value: Any, is_element: bool) -> Any:
        words = set(re.split(r"[._]", callee))
        if isinstance(value, (str, bytes)):
            return self.text(value) if _TAKES_TEXT.search(callee) else value  # type: ignore[type-var]
        if is_element and words & _TAKES_ELEMENTS:
            return element(value)
        return magnitude(value) if type(value) is float or words & _TAKES_VALUES else value


def element(value: Any) -> Any:
    """Return the placeholder for an item of a list. 1 is valid as an index, a size and a divisor."""
    return {int: 1, float: 0.5, complex: 0.5j}.get(type(value), value)


def magnitude(value: Any) -> Any:
    """Return a round number of the same order, and no farther from zero if it is an int."""
    if type(value) is int and abs(value) > SMALL:
        return (1 if value > 0 else -1) << value.bit_length() - 1
    if type(value) is float and math.isfinite(rounded := float(f"{value:.1g}")):
        return rounded
    return value


def _constants_in(tree: ast.AST, is_element: bool = False) -> Iterator[tuple[ast.Constant, bool]]:
    """Yield each constant, and whether it is an item of a display."""
    if isinstance(tree, ast.Constant):
        yield tree, is_element
    elif not isinstance(tree, ast.JoinedStr):
        is_display = isinstance(tree, (ast.List, ast.Set)) or (isinstance(tree, ast.Tuple) and len(tree.elts) > 3)
        for child in ast.iter_child_nodes(tree):
            yield from _constants_in(child, is_element or is_display)


def _data_in(tree: ast.AST) -> dict[ast.Constant, bool]:
    """Find the literals that become attributes or defaults."""
    places: list[ast.AST] = []
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name="__init__" | "__post_init__") | ast.arguments():
                places.append(node)
            case ast.ClassDef(body=body):
                places += [each for each in body if not isinstance(each, (ast.FunctionDef, ast.ClassDef))]
            case ast.Assign(targets=[ast.Attribute(), *_]) | ast.AnnAssign(target=ast.Attribute()):
                places.append(node)
    return dict(found for place in places for found in _constants_in(place))


@functools.cache
def _words_in(module: types.ModuleType) -> frozenset[object]:
    """Collect the names and strings in an installed module's functions."""
    members = list(vars(module).values())
    members += [each for cls in members if issubclass(type(cls), type) for each in vars(cls).values()]
    functions = [each.fget if type(each) is property else each for each in members]
    waiting: list[Any] = [(f.__code__, f.__defaults__) for f in functions if type(f) is types.FunctionType]
    words = set()
    while waiting:
        if type(item := waiting.pop()) is types.CodeType:
            waiting += [item.co_names, item.co_varnames, item.co_consts]
        elif type(item) in (tuple, frozenset):
            waiting += item
        elif type(item) is str:
            words.add(item)
    return frozenset(words)
