"""Guards in the user's words: what was assumed, and what a call brought instead."""

from __future__ import annotations

import ast
import enum
import types
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from firesteel.report.journal import FailedGuard
from firesteel.support.interrupts import suppress
from firesteel.support.lines import format_stack

if TYPE_CHECKING:
    from firesteel.guards.notes import GuardNote
    from firesteel.runtime.segment import Segment

LONGEST_VALUE = 120
# Showing these runs none of the user's code.
PLAIN = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.layout)
NAMED = (type, types.FunctionType, types.BuiltinFunctionType)


def listing(notes: Iterable[GuardNote], *, verbose: bool) -> str:
    if verbose:
        return "\n".join(dict.fromkeys(f"{note.text}\n{format_stack(note.cause)}".rstrip() for note in notes))
    return "\n".join(dict.fromkeys(map(str, notes)))


def failure(segment: Segment, line: int, inputs: tuple[Any, ...]) -> FailedGuard:
    """Guards have no effects, so the subject of the one that failed can be evaluated again to see its new value."""
    note = segment.guards.get(line)
    if note is None:
        return FailedGuard("the code that was compiled earlier has been withdrawn", "", "", "", ())
    names = ("frames",) if len(inputs) == 1 else ("target", "args", "kwargs")
    subject = old = new = ""
    with suppress(Exception):  # the path to it may be gone, or too long to have been kept
        worded, old = _subject_of(_parse(note.text.removesuffix(" exists")))
        generated, _ = _subject_of(_parse(note.code))
        subject = ast.unparse(worded)
        value = eval(ast.unparse(generated), {**segment.namespace, **dict(zip(names, inputs))})
        new = show(value)
        if type(value) in (tuple, list, dict, set):
            old = {"False": "empty", "True": "not empty"}.get(old, old)
    return FailedGuard(note.text, subject, old, new, note.cause)


def _parse(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _subject_of(test: ast.expr, holds: bool = True) -> tuple[ast.expr, str]:
    """What a test is about, and the value that made it hold: `x.dtype is torch.float32` has both."""
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=inner):
            return _subject_of(inner, not holds)
        case ast.Call(func=ast.Name(id="bool"), args=[inner]):
            return _subject_of(inner, holds)
        case ast.Compare(left=inner, ops=[ast.Is()], comparators=[ast.Constant(value=bool(truth))]) if _is_test(inner):
            return _subject_of(inner, holds == truth)
        case ast.Compare(left=left, ops=[ast.Is(), ast.IsNot()], comparators=[right, _]):  # with a weak reference
            return left, ast.unparse(right)
        case ast.Compare(left=left, ops=[ast.Eq() | ast.Is()], comparators=[right]):
            return left, ast.unparse(right) if holds else f"not {ast.unparse(right)}"
        case ast.Compare(left=left, ops=[ast.NotEq() | ast.IsNot()], comparators=[right]):
            return left, f"not {ast.unparse(right)}" if holds else ast.unparse(right)
        case ast.Compare(left=ast.Constant(), comparators=[inner, *_]) | ast.Compare(left=inner):  # a bound, or `in`
            return inner, ""
        case ast.Call(func=ast.Name(id="same_value"), args=[left, right]):
            return left, ast.unparse(right)
        case ast.BoolOp(values=[*_, last]):  # `type(n) is int and n == 3`
            return _subject_of(last, holds)
        case ast.Call(func=ast.Name(id="len")):
            return test, "not 0" if holds else "0"
    return test, str(holds)


def _is_test(node: ast.expr) -> bool:
    return isinstance(node, ast.Compare) or (isinstance(node, ast.Call) and ast.unparse(node.func) == "bool")


def show(value: Any, depth: int = 0) -> str:
    kind = type(value)
    if kind in PLAIN:
        text = repr(value)
    elif kind in (tuple, list, torch.Size) and depth < 2:
        items = ", ".join(show(item, depth + 1) for item in value[:LONGEST_VALUE])
        text = f"[{items}]" if kind is list else f"({items}{',' * (len(value) == 1)})"
    elif issubclass(kind, NAMED):
        text = value.__qualname__
    elif issubclass(kind, enum.Enum):
        text = f"{kind.__name__}.{value.name}"
    elif kind in (dict, set, frozenset):
        text = f"a {kind.__name__} of {len(value)}"
    else:
        text = f"a {kind.__qualname__}"
    return text if len(text) <= LONGEST_VALUE else f"{text[: LONGEST_VALUE - 3]}..."
