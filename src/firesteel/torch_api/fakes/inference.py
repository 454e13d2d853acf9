"""Works out the sizes, strides and dtypes that operators give, on fake tensors."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _pop_mode_temporarily

from firesteel.torch_api.fakes.mode import FakeMode, UndescribedError, describe, meta_of, wrap
from firesteel.torch_api.symbolic import SYMBOLIC
from firesteel.torch_api.tracing import is_fake


class Fakes:
    """One compilation's fake tensors and symbols.

    Results are remembered by the metadata of the arguments, so a repeated layer costs a lookup. Equal
    results then share a fake storage, which therefore says nothing about aliasing.
    """

    def __init__(self, examples: list[Any]) -> None:
        scalars = [each for each in examples if isinstance(each, SYMBOLIC)]
        mode = next((each.fake_mode for each in examples if is_fake(each)), None)
        self.mode = mode or FakeMode(scalars[0].node.shape_env if scalars else None)
        self.symbolic = bool(scalars)
        self._remembered: dict[Hashable, Any] = {}
        self._kinds: dict[int, tuple[Any, Hashable]] = {}
        self._numbers: dict[Hashable, int] = {}
        self._checks_seen = {id(check) for check in self._checks()}
        self._check_count = self.symbols.num_deferred_runtime_asserts if self.symbols else 0

    @property
    def symbols(self) -> Any:
        """The environment of the symbols, or None while there has been no need for one."""
        return vars(self.mode).get("shape_env")

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.mode)
            if self.symbolic:
                stack.enter_context(enable_python_dispatcher())
            yield

    def unobserved(self) -> Any:
        """A context that hides calls from the innermost Observer."""
        return _pop_mode_temporarily()

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        """A new fake with the tensor's sizes, strides and dtype, and no history."""
        options = {"dtype": tensor.dtype, "device": tensor.device}
        return self.alias(self.run(torch.ops.aten.empty_strided.default, (tensor.shape, tensor.stride()), options))

    def alias(self, tensor: Any) -> torch.Tensor:
        """A new fake for the same elements as one that never changes, with no history."""
        if (meta := getattr(tensor, "firesteel_meta", None)) is None:
            if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
                raise NotImplementedError("a tensor is not plain and dense")
            meta = tensor.firesteel_meta = meta_of(tensor)
        # Below this key, the new tensor gets a version counter of its own.
        with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
            return wrap(self.mode, meta, tensor.fake_device)

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        """What a call gives. The fakes must never be changed."""
        try:
            key = (op, torch.is_inference_mode_enabled(), self._describe((*args, *kwargs.items())))
        except UndescribedError:
            return op(*args, **kwargs)
        if (result := self._remembered.get(key)) is not None:
            return self._again(result)
        result = op(*args, **kwargs)
        with suppress(UndescribedError):  # a size that depends on data is a new symbol each time
            fakes = result if isinstance(result, (tuple, list)) else [result]
            if op.namespace == "aten" and all(each is None or is_fake(each) for each in fakes):
                for fake in fakes:
                    self._kinds[id(fake)] = fake, self._describe(fake)
                self._remembered[key] = result
        return result

    def _again(self, result: Any) -> Any:
        """Each value needs a fake of its own, since torch notes on it the symbols for `item` and `nonzero`."""
        if not is_fake(result):
            return result and type(result)(map(self._again, result))
        fake = self.alias(result)
        fake.firesteel_meta = result.firesteel_meta
        self._kinds[id(fake)] = fake, self._kinds[id(result)][1]
        return fake

    def _describe(self, value: Any) -> Hashable:
        """Reading symbolic sizes is slow, so each remembered fake is described once, and then known by a number."""
        if isinstance(value, (tuple, list)):
            return tuple([item if type(item) is int else self._describe(item) for item in value])
        if type(value) is not FakeTensor:
            return describe(value, set())  # type: ignore[no-any-return]
        if known := self._kinds.get(id(value)):
            return known[1]
        return "tensor", self._numbers.setdefault(describe(value, set()), len(self._numbers))

    def unknown(self, example: Any) -> Any:
        """A new symbol of the same kind as a symbolic scalar, of which nothing is known."""
        kind = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}[type(example)]
        with self.symbols.ignore_fresh_unbacked_symbols():
            return getattr(self.symbols, f"create_unbacked_sym{kind}")()

    def unknown_size(self) -> Any:
        with self.mode.shape_env.ignore_fresh_unbacked_symbols():
            size = self.symbols.create_unbacked_symint()
        torch._check(size >= 0)
        self.new_checks()  # a size cannot fail that one
        return size

    def new_checks(self) -> list[Any]:
        """The conditions that were assumed since the last call, and that must be checked at run time."""
        if not self.symbols or self.symbols.num_deferred_runtime_asserts == self._check_count:
            return []
        self._check_count = self.symbols.num_deferred_runtime_asserts
        fresh = [check for check in self._checks() if id(check) not in self._checks_seen]
        self._checks_seen.update(map(id, fresh))
        return [check.expr for check in fresh]

    def scalar(self, expression: Any) -> Any:
        """The symbolic scalar whose value is a sympy expression."""
        from torch.fx.experimental.sym_node import SymNode

        if expression.is_Relational or expression.is_Boolean and not expression.is_Symbol:
            return torch.SymBool(SymNode(expression, self.symbols, bool, None))
        if expression.is_integer:
            return torch.SymInt(SymNode(expression, self.symbols, int, None))
        return torch.SymFloat(SymNode(expression, self.symbols, float, None))

    def _checks(self) -> Iterator[Any]:
        for checks in self.symbols.deferred_runtime_asserts.values() if self.symbols else ():
            yield from checks
