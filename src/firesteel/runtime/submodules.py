"""Leads the calls that a compiled module's methods make of its submodules to compiled code.

While a method such as `generate` runs, each submodule has a redirect where `Module.compile` would put its result. The
redirect leads to compiled code in that thread or task, and in no other.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import nn

from firesteel.guards.helpers import transient_dicts
from firesteel.torch_api.autograd import saved_tensor_hooks

SLOT = "_compiled_call_impl"  # `Module.__call__` calls this in place of `_call_impl`, unless it is None
_STACKS = (nn.ModuleList, nn.Sequential)


class Submodule(NamedTuple):
    module: nn.Module
    path: str
    layers: tuple[str, ...]  # the paths of the elements of stacks that it lies inside


class Plan:
    """The submodules that one call of a method redirects, by their ids."""

    def __init__(self, owner: Submodules, found: Iterator[Submodule]) -> None:
        self.owner = owner
        self.found = {id(each.module): each for each in found}
        self.hooks = saved_tensor_hooks()  # those of the method's caller
        self._compiled: dict[int, Any] = {}

    def compiled(self, module: nn.Module) -> Any:
        """Return the compiled form of a submodule, or None for any other module."""
        if id(module) not in self._compiled and (found := self.found.get(id(module))):
            self.owner.opened.update(found.layers)
            # A class's own `__call__` has begun by now, and must not run twice.
            is_plain = type(module).__call__ is nn.Module._wrapped_call_impl
            self._compiled[id(module)] = self.owner.compile(module if is_plain else module._call_impl, found.path)
        return self._compiled.get(id(module))

    def applies(self) -> bool:
        """Tell whether calls may be redirected here.

        A checkpoint that the method enters is repeated in the backward pass, when the redirects may be gone, and both
        runs must save the same tensors.
        """
        return bool(saved_tensor_hooks() == self.hooks)


current_plan: ContextVar[Plan | None] = ContextVar("firesteel_submodules", default=None)


def call_whole(compiled: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call compiled code. What it leaves to CPython stays there, and is not compiled again piece by piece."""
    token = current_plan.set(None)
    try:
        return compiled(*args, **kwargs)
    finally:
        current_plan.reset(token)


class CallRedirect(tuple[()]):
    """It is false, as the None that it hides is, so one guard passes with it and without it.

    It learns its module from the caller's frame, so it is also right in any copy of a module's `__dict__`.
    """

    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, plan = sys._getframe(1).f_locals["self"], current_plan.get()
        if plan is None or not plan.applies() or (compiled := plan.compiled(module)) is None:
            return module._call_impl(*args, **kwargs)
        return call_whole(compiled, args, kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return types.FunctionType  # the only kind of attribute that `torch.jit.script` may fail on and go on

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(None), ()


REDIRECT = CallRedirect()


class Submodules:
    """Installs the redirect in the submodules of one module.

    Guards are slower on a `__dict__` that keeps changing, and most of those lie inside the layers of a stack. So a
    method's later calls enter only the layers in which some method has called a module.
    """

    def __init__(
        self, root: nn.Module, compile: Callable[[nn.Module, str], Any], is_compiled: Callable[[object], bool]
    ) -> None:
        self.compile = compile
        self.opened: set[str] = set()
        self._root = root
        self._is_compiled = is_compiled
        self._methods: set[object] = set()
        self._installed: dict[int, dict[str, Any]] = {}

    def plan(self, method: object) -> Plan:
        key = getattr(method, "__code__", type(method))
        is_first = key not in self._methods
        self._methods.add(key)
        return Plan(self, self._walk(self._root, "", (), {id(self._root)}, is_first))

    def _walk(
        self, parent: nn.Module, prefix: str, layers: tuple[str, ...], seen: set[int], is_first: bool
    ) -> Iterator[Submodule]:
        for name, module in list(vars(parent).get("_modules", {}).items()):
            if module is not None and id(module) not in seen and not self._has_own_code(module):
                seen.add(id(module))
                path = f"{prefix}{name}"
                yield Submodule(module, path, layers)
                if not isinstance(parent, _STACKS):
                    yield from self._walk(module, f"{path}.", layers, seen, is_first)
                elif is_first or path in self.opened:
                    yield from self._walk(module, f"{path}.", (*layers, path), seen, is_first)

    def _has_own_code(self, module: nn.Module) -> bool:
        """Tell whether the user has compiled it apart, perhaps with other options."""
        attributes = vars(module)
        return bool(attributes.get(SLOT)) or self._is_compiled(module) or self._is_compiled(attributes.get("forward"))

    def install(self, plan: Plan) -> None:
        for module, _, layers in plan.found.values():
            attributes = self._installed[id(module)] = vars(module)
            if self.opened.issuperset(layers):
                transient_dicts.add(id(attributes))
            attributes.setdefault(SLOT, REDIRECT)

    def remove(self) -> None:
        for key, attributes in self._installed.copy().items():
            if attributes.get(SLOT) is REDIRECT:
                attributes.pop(SLOT, None)
            transient_dicts.discard(id(attributes))
            self._installed.pop(key, None)
