"""Works out the sizes, strides and dtypes that operators give, on fake tensors."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.experimental.symbolic_shapes import statically_known_true as statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _pop_mode_temporarily

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
real_tensors = _disable_current_modes
_DEVICE = torch.ops.prim.device.default


def is_fake(value: object) -> bool:
    return isinstance(value, FakeTensor)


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
        if op is _DEVICE:  # more than half of all calls
            tensor = args[0]
            return torch.device("meta") if tensor.fake_mode.in_kernel_invocation else tensor.fake_device
        return self.observe(op, args, kwargs or {})

    def observe(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class _Blank(NamedTuple):
    """What is remembered of a result."""

    meta: torch.Tensor
    device: torch.device


class _NotRememberedError(Exception):
    pass


class Fakes:
    """One compilation's fake tensors and symbols.

    Results are remembered by the metadata of the arguments, so a repeated layer costs a lookup. Equal
    results then share a fake storage, which therefore says nothing about aliasing.
    """

    def __init__(self, examples: list[Any]) -> None:
        scalars = [each for each in examples if isinstance(each, SYMBOLIC)]
        mode = next((each.fake_mode for each in examples if is_fake(each)), None)
        self.mode = mode or FakeTensorMode(shape_env=scalars[0].node.shape_env if scalars else ShapeEnv())
        self.symbols = self.mode.shape_env
        self.symbolic = bool(scalars)
        self._remembered: dict[Hashable, Any] = {}
        self._checks_seen = {id(check) for check in self._checks()}
        self._check_count = self.symbols.num_deferred_runtime_asserts if self.symbols else 0

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.mode)
            if self.symbolic:
                stack.enter_context(enable_python_dispatcher())
                stack.enter_context(self.symbols.ignore_fresh_unbacked_symbols())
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
            key = (op, torch.is_inference_mode_enabled(), _describe(args), _describe(tuple(kwargs.items())))
        except _NotRememberedError:
            return op(*args, **kwargs)
        if (blank := self._remembered.get(key)) is not None:
            return self._rebuild(blank)
        result = op(*args, **kwargs)
        try:
            _describe(result)  # a size that depends on data is a new symbol each time
            if op.namespace == "aten":
                self._remembered[key] = self._blank(result)
        except _NotRememberedError:
            pass
        return result

    def unknown(self, example: Any) -> Any:
        """A new symbol of the same kind as a symbolic scalar, of which nothing is known."""
        kind = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}[type(example)]
        return getattr(self.symbols, f"create_unbacked_sym{kind}")()

    def depends_on_data(self, value: Any) -> bool:
        """Whether a symbolic scalar mentions a value that was read from a tensor."""
        return not _is_backed(original_expression(value))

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
                raise _NotRememberedError
            with in_kernel_invocation_manager(self.mode):
                return _Blank(torch.ops.aten.alias.default(result), result.fake_device)
        if type(result) in (tuple, list):
            return type(result)(item if item is None else self._blank(item) for item in result)
        raise _NotRememberedError

    def _rebuild(self, blank: Any) -> Any:
        if type(blank) is _Blank:
            # Below this key, the new tensor gets a version counter of its own.
            with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
                fake = FakeTensor(self.mode, blank.meta, blank.device)
            fake.firesteel_blank = blank
            return fake
        return blank if blank is None else type(blank)(map(self._rebuild, blank))


def _is_backed(expression: Any) -> bool:
    return not any(symbol.name.startswith(("u", "zuf")) for symbol in expression.free_symbols)


def _describe(value: Any) -> Any:
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is FakeTensor:
        if value.constant is not None or value.layout != torch.strided:
            raise _NotRememberedError
        geometry = (*value.shape, *value.stride(), value.storage_offset())
        return value.dtype, value.fake_device, _describe(geometry) if value._has_symbolic_sizes_strides else geometry
    if isinstance(value, (tuple, list)):
        return tuple(map(_describe, value))
    if kind in (bool, float, complex, torch.dtype, torch.device, torch.layout, torch.memory_format):
        return kind, value
    if kind in SYMBOLIC and _is_backed(expression := original_expression(value)):
        return kind, expression
    raise _NotRememberedError
