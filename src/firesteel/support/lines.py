"""Places in the user's source, which guards, graph nodes and kernels carry with them."""

from __future__ import annotations

import linecache
import os
from types import CodeType
from typing import NamedTuple

import torch

_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
MODULE_CALL_FILE = os.path.join("torch", "nn", "modules", "module.py")


def is_own(code: CodeType) -> bool:
    """Tell whether code is firesteel's, such as a polyfill. That is no line of the user's, and needs no guard."""
    return code.co_filename.startswith(_OWN_FOLDER)


def is_own_file(file: str) -> bool:
    """Tell whether a file is firesteel's, or is code that it has generated."""
    return file.startswith((_OWN_FOLDER, "<firesteel"))


class UserLine(NamedTuple):
    """One frame of the user's stack. It prints as `model.py:41 in forward`."""

    file: str
    number: int
    function: str

    def __str__(self) -> str:
        text = f"{os.path.basename(self.file)}:{self.number} in {self.function}"
        # This lands in comments of generated code, where a line break would end the comment.
        return text if text.isprintable() else ascii(text)


Stack = tuple[UserLine, ...]  # outermost call first


def format_stack(stack: Stack) -> str:
    """Lay a stack out as a traceback does, with the source of each line, and without the plumbing of module calls."""
    rows = []
    for line in [*(line for line in stack[:-1] if not line.file.endswith(MODULE_CALL_FILE)), *stack[-1:]]:
        rows.append(f'  File "{line.file}", line {line.number}, in {line.function}')
        if text := linecache.getline(line.file, line.number).strip():
            rows.append(f"    {text}")
    return "\n".join(rows)


def line_of(stack: Stack) -> UserLine:
    """Return the line that a user would look for: the innermost outside torch, such as the call of a Linear."""
    return next((line for line in reversed(stack) if not is_in_torch(line.file)), stack[-1])


def is_in_torch(file: str) -> bool:
    return file.startswith(_TORCH_FOLDER)
