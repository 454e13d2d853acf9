"""Guards in the user's words: what was assumed, and what a call brought instead."""

from __future__ import annotations

import ast
import contextlib
import enum
import types
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from firesteel.lines import format_stack
from firesteel.report.journal import FailedGuard

if TYPE_CHECKING:
    from firesteel.runtime.notes import GuardNote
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
    subject, old = _subject_and_value(note.text)
    names = ("frames",) if len(inputs) == 1 else ("target", "args", "kwargs")
    new = ""
    with contextlib.suppress(Exception):  # the path to it may be gone
        value = eval(note.subject, {**segment.namespace, **dict(zip(names, inputs))})
        new = show(_as_tested(subject, value))
    return FailedGuard(note.text, subject, old, new if subject else "", note.cause)


def _subject_and_value(guard: str) -> tuple[str, str]:
    """`x.dtype is torch.float32` gives `x.dtype` and `torch.float32`."""
    try:
        test = ast.parse(guard.removesuffix(" exists"), mode="eval").body
    except (SyntaxError, ValueError, RecursionError):
        return "", ""
    if isinstance(test, ast.BoolOp):  # `type(n) is int and n == 3`
        test = test.values[-1]
    match test:
        case ast.Compare(left=left, ops=[ast.Eq() | ast.Is()], comparators=[right]) if _is_path(left):
            return ast.unparse(left), ast.unparse(right)
        case ast.Call(func=ast.Name(id="same_value"), args=[left, right]):
            return ast.unparse(left), ast.unparse(right)
        case ast.UnaryOp(op=ast.Not(), operand=operand) if _is_path(operand):
            return ast.unparse(operand), "false"
        case ast.Compare(left=left, ops=[ast.IsNot() | ast.NotEq()], comparators=[right]) if _is_path(left):
            return ast.unparse(left), f"not {ast.unparse(right)}"
    return (ast.unparse(test), "") if _is_path(test) and not isinstance(test, ast.Call) else ("", "")


def _is_path(node: ast.expr) -> bool:
    return isinstance(node, (ast.Name, ast.Attribute, ast.Subscript, ast.Call))


def _as_tested(subject: str, value: Any) -> Any:
    """A guard's operand may be wrapped in its test, as `x` is in `type(x) is Tensor`."""
    if subject.startswith("type(") and not isinstance(value, type):
        return type(value)
    if subject.startswith("len(") and type(value) in (tuple, list, dict, set, frozenset, str):
        return len(value)
    return value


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
