"""Replaces the user's data by placeholders, so that a reproducer holds the program and its shapes, and no values."""

from __future__ import annotations

import ast
import functools
import math
import re
import types
from collections.abc import Iterator
from typing import Any, TypeVar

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

    def note_source(self, tree: ast.AST) -> None:
        data = set(_data_in(tree))
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and node not in data:
                self._words.add(node.value)
            self._words.update(getattr(node, field, None) for field in ("id", "attr", "arg"))

    def note_library(self, module: types.ModuleType) -> None:
        self._words |= _words_in(module)

    def text(self, value: Text) -> Text:
        if value in self._words or (isinstance(value, str) and re.sub(r"\d{1,3}$", "", value) in self._words):
            return value
        placeholder = self._placeholders.setdefault(value, str(len(self._placeholders)).rjust(max(len(value), 2), "x"))
        return placeholder if isinstance(value, str) else placeholder.encode()

    def source(self, tree: ast.AST) -> str:
        """Return the source of a function or a class, without the data that it assigns to attributes."""
        self.note_source(tree)
        for node, is_element in _data_in(tree).items():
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
