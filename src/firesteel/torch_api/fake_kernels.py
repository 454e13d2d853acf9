"""Works out the sizes, strides and dtypes that operators give, on fake tensors."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _pop_mode_temporarily

from firesteel.torch_api.fake_mode import DEVICE, META, FakeMode, UndescribedError, describe, is_backed, meta_of, wrap

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
real_tensors = _disable_current_modes


def is_fake(value: object) -> bool:
    return isinstance(value, FakeTensor)


def statically_known_true(condition: Any) -> bool:
    """Whether a condition holds for all values of its symbols. This adds no guard."""
    if type(condition) is bool:
        return condition
    from torch.fx.experimental import symbolic_shapes

    return bool(symbolic_shapes.statically_known_true(condition))


def graph_module(graph: fx.Graph, attributes: dict[str, Any]) -> fx.GraphModule:
    """A module that generates its Python only if someone calls or prints it."""
    return _LazyGraphModule(attributes, graph)


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, while any of them lives."""
    return int(tensor.untyped_storage()._cdata)


def original_expression(value: Any) -> Any:
    """The expression of a symbolic scalar, before any equality learnt later is substituted."""
    return value.node._expr


class Observer(TorchDispatchMode):
    """Sees each ATen call, after autocast and autograd have had their turn."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is DEVICE:  # more than half of all calls
            tensor = args[0]
            return META if tensor.fake_mode.in_kernel_invocation else tensor.fake_device
        return self.observe(op, args, kwargs or {})

    def observe(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class _Blank(NamedTuple):
    """What is remembered of a result."""

    meta: torch.Tensor
    device: torch.device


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
        return self.run(torch.ops.aten.empty_strided.default, (tensor.shape, tensor.stride()), options)

    def alias(self, tensor: torch.Tensor) -> torch.Tensor:
        """A new fake for the same elements, with no history."""
        return self._rebuild(getattr(tensor, "firesteel_blank", None) or self._blank(tensor))

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        try:
            key = (op, torch.is_inference_mode_enabled(), describe((*args, *kwargs.items()), set()))
        except UndescribedError:
            return op(*args, **kwargs)
        if (blank := self._remembered.get(key)) is not None:
            return self._rebuild(blank)
        result = op(*args, **kwargs)
        try:
            describe(result, set())  # a size that depends on data is a new symbol each time
            if op.namespace == "aten":
                self._remembered[key] = self._blank(result)
        except UndescribedError:
            pass
        return result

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

    def depends_on_data(self, value: Any) -> bool:
        """Whether a symbolic scalar mentions a value that was read from a tensor."""
        return not is_backed(original_expression(value))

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

    def _blank(self, result: Any) -> Any:
        if is_fake(result):
            if result.layout != torch.strided or result.is_conj() or result.is_neg():
                raise UndescribedError
            return _Blank(meta_of(result), result.fake_device)
        if type(result) in (tuple, list):
            return type(result)(item if item is None else self._blank(item) for item in result)
        raise UndescribedError

    def _rebuild(self, blank: Any) -> Any:
        if type(blank) is _Blank:
            # Below this key, the new tensor gets a version counter of its own.
            with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
                fake = wrap(self.mode, blank.meta, blank.device)
            fake.firesteel_blank = blank
            return fake
        return blank if blank is None else type(blank)(map(self._rebuild, blank))
