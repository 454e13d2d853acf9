"""The mode in which tensors are fakes. It turns to torch's own fake kernels only if it must."""

from __future__ import annotations

import enum
import functools
import logging
from collections.abc import Hashable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.utils._python_dispatch import TorchDispatchMode

from firesteel.support.shield import run_in_thread
from firesteel.support.tested import Shortcut, is_tested
from firesteel.torch_api import operators
from firesteel.torch_api.dispatch_modes import CPU, DEVICE, META, bare
from firesteel.torch_api.fakes.corrections import CORRECTIONS
from firesteel.torch_api.fakes.dry_runs import Layout, try_on_zeros
from firesteel.torch_api.operators import Operator
from firesteel.torch_api.symbolic import is_backed

aten = torch.ops.aten
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN_TYPES = frozenset({bool, float, complex, torch.dtype, torch.layout, torch.memory_format})


class UndescribedError(Exception):
    """A value has more to it than its metadata, so what comes of it is not remembered."""


class _Kind(enum.Enum):
    COMPOSITE = enum.auto()
    VIEW = enum.auto()
    FRESH = enum.auto()
    IN_PLACE = enum.auto()
    OTHER = enum.auto()


@functools.cache
def _kind(op: Any) -> _Kind:
    if not isinstance(op, Operator) or op.namespace != "aten" or op is aten.lift_fresh.default:
        return _Kind.OTHER
    if torch.Tag.data_dependent_output in op.tags or torch.Tag.inplace_view in op.tags:
        return _Kind.OTHER
    if not any("Tensor" in str(result.type) for result in operators.results(op)):
        return _Kind.OTHER
    if operators.is_composite(op):
        return _Kind.COMPOSITE
    if sum("Tensor" in str(each.type) for each in operators.parameters(op)) > 1 and op.is_view:
        return _Kind.OTHER
    if op.is_view or operators.name_of(op) in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"):
        return _Kind.VIEW
    written = operators.written_parameters(op)
    if written == ((0, "self"),) and len(operators.results(op)) == 1:
        return _Kind.IN_PLACE
    return _Kind.OTHER if written else _Kind.FRESH


class FakeMode(FakeTensorMode):
    """It starts light: until something reads an attribute that is not set here, it imports neither sympy nor Dynamo."""

    def __init__(self, symbols: Any = None) -> None:
        self._layouts: dict[Hashable, Any] = {}
        self.fields: dict[str, Any] | None = None  # of a new fake on the CPU
        self._is_light = is_tested(Shortcut.LIGHT_FAKES)
        if self._is_light:
            self._start_light(symbols)
        else:
            super().__init__(shape_env=_new_symbols() if symbols is None else symbols)

    def _start_light(self, symbols: Any) -> None:
        TorchDispatchMode.__init__(self)
        self._mode_key = torch._C._TorchDispatchModeKey.FAKE
        self._allow_unsafe_data_ptr_access = False
        self.allow_meta, self.allow_non_fake_inputs = True, False
        self.in_kernel_invocation, self.enter_stack = False, list[Any]()
        with torch._C._DisableTorchDispatch():
            self.fields = vars(FakeTensor(self, torch.empty(0, device=META), CPU))
        if symbols is not None:
            self._complete(symbols)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_dispatch_key" or self.has_symbols or not self._is_light:
            raise AttributeError(name)
        with torch._C._DisableTorchDispatch():
            self._complete(_new_symbols())
        return getattr(self, name)

    def _complete(self, symbols: Any) -> None:
        for name, value in vars(FakeTensorMode(shape_env=symbols)).items():
            if name not in vars(self):
                setattr(self, name, value)

    @property
    def has_symbols(self) -> bool:
        return "shape_env" in vars(self)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is DEVICE:
            return META if self.in_kernel_invocation else args[0].fake_device
        kind, kwargs = _kind(op), kwargs or {}
        key = None if kind is _Kind.OTHER else _static_key(op, args, kwargs)
        if key is None:
            return self._ask(op, types, args, kwargs)
        if kind is _Kind.COMPOSITE:
            with self:
                return operators.expand_composite(op, args, kwargs, symbolic=False)
        if kind is _Kind.VIEW:
            with bare():
                result = op(meta_of(args[0]), *args[1:], **kwargs)
            return wrap(self, result) if isinstance(result, Tensor) else [wrap(self, piece) for piece in result]
        if key not in self._layouts:
            self._layouts[key] = None if _is_sized_by_data(op, args) else try_on_zeros(op, args, kwargs)
        if (layouts := self._layouts[key]) is None:
            return self._ask(op, types, args, kwargs)
        return args[0] if kind is _Kind.IN_PLACE else self._allocate(layouts)

    def forget_trials(self) -> None:
        self._layouts.clear()

    def _allocate(self, layouts: Any) -> Any:
        if type(layouts) is not Layout:
            return layouts and type(layouts)(map(self._allocate, layouts))
        with bare():
            return wrap(self, torch.empty_strided(layouts.sizes, layouts.strides, dtype=layouts.dtype, device=META))

    def _ask(self, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        ask = functools.partial(self._ask_torch, op, types, args, kwargs)
        correct = CORRECTIONS.get(op.name())
        if correct is None or getattr(args[0], "fake_device", None) != CPU:
            return ask()
        return correct(ask, *args, **kwargs)

    def _ask_torch(self, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        asking = _asking.set(True)
        try:
            with self.shape_env.ignore_fresh_unbacked_symbols():
                return self.dispatch(op, types, args, kwargs)
        finally:
            _asking.reset(asking)


@functools.cache
def _import_for_symbols() -> None:
    """torch imports hundreds of modules on its way to the first symbol."""

    def load(stop: object) -> None:
        from torch.fx.experimental import symbolic_shapes

        symbolic_shapes.ShapeEnv()
        getattr(symbolic_shapes, "uninteresting_files", list)()

    run_in_thread(load)


def _new_symbols() -> Any:
    _import_for_symbols()
    with torch._C._DisableTorchDispatch():  # the imports make tensors of their own
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        return ShapeEnv(duck_shape=False)


def wrap(mode: FakeTensorMode, meta: Tensor, device: torch.device = CPU) -> Tensor:
    """A fake with the geometry and the storage of a meta tensor, made in a fraction of its constructor's time."""
    if device != CPU or type(mode) is not FakeMode or mode.fields is None:
        return FakeTensor(mode, meta, device)
    fake = Tensor._make_subclass(FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=CPU)
    torch._C._set_throw_on_mutable_data_ptr(fake)
    vars(fake).update(mode.fields)
    return fake


def meta_of(fake: Any) -> Tensor:
    """A meta tensor with a fake's geometry and storage, which later changes to the fake leave alone."""
    if fake._has_symbolic_sizes_strides:
        with torch.no_grad(), in_kernel_invocation_manager(fake.fake_mode):
            return aten.alias.default(fake).detach()  # type: ignore[no-any-return]
    # An operator would ask the fake for its device, and outside the mode that imports sympy by way of DTensor.
    with torch.inference_mode(fake.is_inference()), bare():
        meta = torch.empty(0, dtype=fake.dtype, device=META)
        return meta.set_(fake.untyped_storage(), fake.storage_offset(), fake.shape, fake.stride())


# torch logs a traceback for each call that fakes refuse. Here that is no fault: eager then raises its own error.
_asking = ContextVar("firesteel_asks_for_fakes", default=False)
logging.getLogger(FakeTensorMode.__module__).addFilter(lambda record: not (record.exc_info and _asking.get()))


def _static_key(op: Operator, args: Any, kwargs: dict[str, Any]) -> Hashable | None:
    """What decides the results of a call on the CPU with no symbols in it, and None for any other call."""
    mentioned: set[Any] = set()
    try:
        key = op, torch.get_default_dtype(), describe((*args, *kwargs.items()), mentioned)
    except UndescribedError:
        return None
    return key if mentioned <= {CPU} else None


def _is_sized_by_data(op: Operator, args: Any) -> bool:
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.dynamic_output_shape in op.tags


def describe(value: Any, mentioned: set[Any]) -> Any:
    """A key for a value's metadata. The devices and the types of symbol that it mentions go into `mentioned`."""
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is FakeTensor:
        if value.constant is not None or value.layout != torch.strided or value.is_conj() or value.is_neg():
            raise UndescribedError
        geometry = (*value.shape, *value.stride(), value.storage_offset(), int(value.is_inference()))
        mentioned.add(device := value.fake_device)
        return value.dtype, device, describe(geometry, mentioned) if value._has_symbolic_sizes_strides else geometry
    if isinstance(value, (tuple, list)):
        return tuple([describe(item, mentioned) for item in value])
    if kind is torch.device:
        mentioned.add(value)
        return value
    if kind in _PLAIN_TYPES and (kind is not torch.layout or value is torch.strided):
        return kind, value
    if kind in _SYMBOLIC and is_backed(value.node._expr):
        mentioned.add(kind)
        return kind, value.node._expr
    raise UndescribedError
