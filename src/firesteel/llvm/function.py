"""The text of LLVM modules and functions, and structured control flow in them.

CSE and LICM are applied to pure instructions as they are emitted, so LLVM need not run passes for them.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from firesteel.llvm.machine import Machine
from firesteel.llvm.ssa import Condition, PointerValue, SSAValue

GLOBAL_NAME = re.compile(r"@([\w.]+)")


class GlobalText(NamedTuple):
    text: str
    external: str  # what code that is compiled apart from it needs: a function's declaration, or a copy of a constant


class Module:
    """Functions and constants that become one image.

    Each is named by a digest of its text, which holds the names of all that it uses. So a name stands for the same
    code in every module, and is all that a cache of object code needs as a key.
    """

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.declarations: dict[str, str] = {}  # of intrinsics and of the process's own functions
        self.definitions: dict[str, GlobalText] = {}
        self.subroutines: dict[Hashable, str] = {}
        self.exports: dict[str, str] = {}  # the function that each public name stands for

    def function(self, hint: str, returns: str, parameters: Sequence[str], body: str) -> str:
        name = f"{hint}_{_digest(returns, *parameters, body)}"
        head = f"hidden {returns} @{name}({', '.join(parameters)})"
        self.definitions[name] = GlobalText(f"define {head} #0 {{\nentry:\n  {body}\n}}", f"declare {head}")
        return name

    def data(self, type_and_value: str) -> str:
        name = f"data_{_digest(type_and_value)}"
        text = f"@{name} = private constant {type_and_value}, align 64"
        self.definitions[name] = GlobalText(text, text)
        return name

    def include(self, other: Module) -> None:
        self.declarations.update(other.declarations)
        self.definitions.update(other.definitions)
        self.exports.update(other.exports)

    def functions(self) -> list[str]:
        return [name for name, each in self.definitions.items() if each.text != each.external]

    def text(self, names: Collection[str]) -> str:
        """Print a module that defines these functions, each in a section of its own, and declares what they use."""
        parts = [self.definitions[name].text.replace(" #0 {", f' #0 section ".text.{name}" {{', 1) for name in names]
        for used in dict.fromkeys(GLOBAL_NAME.findall("".join(parts))):
            if used not in names:
                parts.append(self.declarations.get(used) or self.definitions[used].external)
        width = self.machine.vector_bytes * 8
        attributes = "nounwind", f'"min-legal-vector-width"="{width}"', f'"prefer-vector-width"="{width}"'
        footer = f"attributes #0 = {{ {' '.join([*attributes, *self.machine.system.function_attributes])} }}"
        return "\n\n".join([*parts, footer]) + "\n"

    def __str__(self) -> str:
        return self.text(dict.fromkeys(self.functions()))


def _digest(*texts: str) -> str:
    return hashlib.blake2b("\0".join(texts).encode(), digest_size=8).hexdigest()


@dataclass
class Scope:
    label: str  # of the block that `lines` end in
    floor: int  # nothing is hoisted to a scope above this one: that would leave a branch
    lines: list[str] = field(default_factory=list)
    expressions: list[str] = field(default_factory=list)  # that it makes available to CSE


class FunctionBuilder:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.machine = module.machine
        self._scopes = [Scope("entry", 0)]
        self._available: dict[str, tuple[str, int]] = {}
        self._allocations: list[str] = []
        self._parameters: list[str] = []
        self._names = 0

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    def fresh(self, prefix: str = "%v") -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def emit(self, line: str) -> None:
        self._scopes[-1].lines.append(line)

    def define(self, text: str, *operands: SSAValue | PointerValue, floor: int | None = None) -> tuple[str, int]:
        """Emit a pure instruction once, in the outermost scope that has its operands. Return its name and depth."""
        known = self._available.get(text)
        if known is None:
            depth = self._scopes[-1].floor if floor is None else floor
            for operand in operands:
                depth = max(depth, operand.depth)
            known = self._available[text] = self.fresh(), depth
            self._scopes[depth].lines.append(f"{known[0]} = {text}")
            self._scopes[depth].expressions.append(text)
        return known

    def allocate(self, type_: str) -> str:
        name = self.fresh()
        self._allocations.append(f"{name} = alloca {type_}, align 64")
        return name

    def declare_parameter(self, type_: str) -> str:
        name = self.fresh()
        self._parameters.append(f"{type_} {name}")
        return name

    def finish(
        self, name: str, result: SSAValue | PointerValue | None = None, *, export: bool = False, visible: bool = False
    ) -> str:
        """Add the function to its module and return its name there.

        Equal functions are one. The image exports an `export`ed one as `name`, and a `visible` one by its full name.
        """
        body = "\n  ".join([*self._allocations, *self._scopes[0].lines, f"ret {'void' if result is None else result}"])
        full_name = self.module.function(name, "void" if result is None else result.type, self._parameters, body)
        if export or visible:
            self.module.exports[name if export else full_name] = full_name
        return full_name

    @contextmanager
    def scope(self, label: str, *, is_branch: bool) -> Iterator[Scope]:
        scope = Scope(label, len(self._scopes) if is_branch else self._scopes[-1].floor)
        self._scopes.append(scope)
        yield scope
        self._scopes.pop()
        for text in scope.expressions:
            del self._available[text]

    def splice(self, lines: Sequence[str], label: str) -> None:
        """Add closed scopes to the open one, and go on in a new block."""
        self._scopes[-1].lines += [*lines, f"{label}:"]
        self._scopes[-1].label = label

    @contextmanager
    def when(self, condition: Condition, *, rarely: bool = False) -> Iterator[None]:
        """Run the body only if `condition` holds. A value leaves it through a Variable."""
        then, done = self.fresh("then"), self.fresh("done")
        with self.scope(then, is_branch=True) as body:
            yield
        test = f"i1 {str(condition).lower()}" if isinstance(condition, bool) else condition
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rarely else ""
        branch = f"br {test}, label %{then}, label %{done}{weights}"
        self.splice([branch, f"{then}:", *body.lines, f"br label %{done}"], done)

    def either(self, condition: Condition, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        """Run one of two bodies. A static condition emits only that one."""
        if isinstance(condition, bool):
            (then if condition else otherwise)()
            return
        first, second, done = self.fresh("then"), self.fresh("else"), self.fresh("done")
        lines = [f"br {condition}, label %{first}, label %{second}"]
        for label, emit_body in ((first, then), (second, otherwise)):
            with self.scope(label, is_branch=True) as body:
                emit_body()
            lines += [f"{label}:", *body.lines, f"br label %{done}"]
        self.splice(lines, done)

    def first_that_holds(self, cases: Sequence[tuple[Condition, Callable[[], object]]]) -> None:
        """Emit an if-else chain. The last case is the `else`, whatever its test."""
        (test, body), *others = cases
        self.either(test if others else True, body, lambda: self.first_that_holds(others))

    @contextmanager
    def repeat_while(self, condition: Callable[[], SSAValue]) -> Iterator[None]:
        head, then, done = self.fresh("while"), self.fresh("do"), self.fresh("done")
        with self.scope(head, is_branch=True) as body:
            self.splice([f"br {condition()}, label %{then}, label %{done}"], then)
            yield
        self.splice([f"br label %{head}", f"{head}:", *body.lines, f"br label %{head}"], done)
