"""The dispatch mode under which tensors are fakes.

A CPU call with static sizes is answered without torch's fake kernels where possible: a composite operator is expanded,
a view runs on a meta tensor, and anything else gets a dry run. All other calls go to `FakeTensorMode`.
"""

from __future__ import annotations

import enum
import functools
import logging
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._prims_common import suggest_memory_format
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.utils._python_dispatch import TorchDispatchMode

from firesteel.process.shield import run_in_thread
from firesteel.support.tested import Shortcut, is_tested
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api import aten_properties, operators
from firesteel.torch_api.dispatch_modes import CPU, DEVICE, META, bypassing_modes
from firesteel.torch_api.fakes.dry_runs import TensorSpec, corrected_strides, dry_run
from firesteel.torch_api.fakes.forward_mode import ForwardMode
from firesteel.torch_api.fakes.shape_cache import ShapeCache, is_dense_fake
from firesteel.torch_api.operators import Operator
from firesteel.torch_api.symbolic import hint_of, statically_known_true

aten = torch.ops.aten
_STATIC_TYPES = frozenset({int, str, type(None), bool, float, complex, torch.dtype, torch.memory_format})

# torch logs a traceback for each call that a fake kernel refuses. Here that is no fault: eager raises its own error.
_in_fake_kernel = ContextVar("firesteel_in_fake_kernel", default=False)
logging.getLogger(FakeTensorMode.__module__).addFilter(lambda record: not (record.exc_info and _in_fake_kernel.get()))


_Kind = enum.Enum("_Kind", "COMPOSITE VIEW FRESH IN_PLACE OTHER")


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
    if op.is_view or operators.name_of(op) in aten_properties.UNDECLARED_VIEWS:
        return _Kind.VIEW
    written = operators.written_parameters(op)
    if written == ((0, "self"),) and len(operators.results(op)) == 1:
        return _Kind.IN_PLACE
    return _Kind.OTHER if written else _Kind.FRESH


class FakeMode(FakeTensorMode):
    """A `FakeTensorMode` that is initialized lazily, since the base class's `__init__` imports sympy and Dynamo.

    The first read of an attribute that `_init_minimally` does not set completes the initialization.
    """

    def __new__(cls, symbols: Any = None) -> FakeMode:
        return object.__new__(cls)  # that of torch 2.16 imports Dynamo, to ask whether to make a mode in C++

    def __init__(self, symbols: Any = None) -> None:
        self.dry_runs = ShapeCache[Any]()  # the TensorSpec of each result, or None if the dry run gave no answer
        self.fields: dict[str, Any] | None = None  # the attributes of a new fake on the CPU
        self.forward_mode = ForwardMode()
        self._is_lazy = is_tested(Shortcut.LIGHT_FAKES)
        if self._is_lazy:
            self._init_minimally(symbols)
        else:
            super().__init__(shape_env=_new_symbols() if symbols is None else symbols)

    def _init_minimally(self, symbols: Any) -> None:
        TorchDispatchMode.__init__(self)
        self._mode_key = torch._C._TorchDispatchModeKey.FAKE
        self._allow_unsafe_data_ptr_access = False
        self.allow_meta = True
        self.allow_non_fake_inputs = False
        self.in_kernel_invocation = False
        self.enter_stack = list[Any]()
        with torch._C._DisableTorchDispatch():
            self.fields = vars(FakeTensor(self, torch.empty(0, device=META), CPU))
        if symbols is not None:
            self._complete(symbols)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_dispatch_key" or self.has_symbols or not self._is_lazy:
            raise AttributeError(name)
        with torch._C._DisableTorchDispatch():
            self._complete(_new_symbols())
        return getattr(self, name)

    def _complete(self, symbols: Any) -> None:
        FakeTensorMode.__init__(whole := object.__new__(FakeTensorMode), shape_env=symbols)
        for name, value in vars(whole).items():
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
        kwargs = kwargs or {}
        if kwargs.get("generator") is not None:  # which says nothing of the result, and would rule out a dry run
            kwargs = {**kwargs, "generator": None}
        if self.forward_mode.takes(op, args, kwargs):
            return self.forward_mode.call(self, lambda op, *call: self._infer(op, types, *call), op, args, kwargs)
        return self._infer(op, types, args, kwargs)

    def _infer(self, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        kind = _kind(op)
        if kind is _Kind.OTHER or not _is_static_on_cpu((*args, *kwargs.values())):
            made = self._fake_kernel(op, types, args, kwargs)
            if kind is _Kind.FRESH and getattr(made, "fake_device", None) == CPU and is_dense_fake(made):
                if strides := corrected_strides(op, args, kwargs, made):
                    with self:
                        return torch.empty_strided(made.shape, strides, dtype=made.dtype, device=CPU)
            return made
        if kind is _Kind.COMPOSITE:
            with self:
                return operators.expand_composite(op, args, kwargs, symbolic=False)
        if kind is _Kind.VIEW:
            with bypassing_modes():
                result = op(meta_of(args[0]), *args[1:], **kwargs)
            return wrap(self, result) if isinstance(result, Tensor) else [wrap(self, piece) for piece in result]
        key = self.dry_runs.key(args, kwargs, op, torch.get_default_dtype())
        layouts = self.dry_runs[key] if key in self.dry_runs else self.dry_runs.store(key, dry_run(op, args, kwargs))
        if layouts is None:
            return self._fake_kernel(op, types, args, kwargs)
        return args[0] if kind is _Kind.IN_PLACE else map_leaves(self._allocate, layouts, TensorSpec)

    def _allocate(self, spec: TensorSpec) -> Tensor:
        with bypassing_modes():
            return wrap(self, torch.empty_strided(spec.sizes, spec.strides, dtype=spec.dtype, device=META))

    def _fake_kernel(self, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        def infer() -> Any:
            token = _in_fake_kernel.set(True)
            try:
                with self.shape_env.ignore_fresh_unbacked_symbols():
                    return self.dispatch(op, types, args, kwargs)
            finally:
                _in_fake_kernel.reset(token)

        correct = CORRECTIONS.get(op.name())
        if correct and getattr(next(leaves(args, Tensor), None), "fake_device", None) == CPU:
            return correct(infer, *args, **kwargs)
        return infer()


@functools.cache
def _import_for_symbols() -> None:
    """Import, safe from interrupts, the hundreds of modules that torch loads on its way to the first symbol."""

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
    """Make a fake with the geometry and storage of a meta tensor. This is several times faster than `FakeTensor()`."""
    if device != CPU or type(mode) is not FakeMode or mode.fields is None:
        return FakeTensor(mode, meta, device)
    fake = Tensor._make_subclass(FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=CPU)
    torch._C._set_throw_on_mutable_data_ptr(fake)
    vars(fake).update(mode.fields)
    return fake


def replica(mode: FakeTensorMode, meta: Tensor, device: torch.device) -> Tensor:
    """Wrap a meta tensor as a fake that has no history and a version counter of its own."""
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        return wrap(mode, meta, device)


def meta_of(fake: Any) -> Tensor:
    """Make a meta tensor with a fake's geometry and storage, unaffected by later changes to the fake."""
    if fake._has_symbolic_sizes_strides:
        with torch.no_grad(), in_kernel_invocation_manager(fake.fake_mode):
            return aten.alias.default(fake).detach()  # type: ignore[no-any-return]
    # An operator would ask the fake for its device, and outside the mode that imports sympy by way of DTensor.
    with torch.inference_mode(fake.is_inference()), bypassing_modes():
        meta = torch.empty(0, dtype=fake.dtype, device=META)
        meta.set_(fake.untyped_storage(), fake.storage_offset(), fake.shape, fake.stride())
    return with_lazy_flags(meta, fake)


def with_lazy_flags(new: Tensor, like: Tensor) -> Tensor:
    """Mark a new tensor as lazily conjugated or negated, just if another is."""
    if like.is_conj() or like.is_neg():
        torch._C._set_conj(new, like.is_conj())
        torch._C._set_neg(new, like.is_neg())
    return new


@contextmanager
def activated(mode: FakeTensorMode, *, symbolic: bool) -> Iterator[None]:
    """Enter a fake mode. Symbolic sizes also need the kernels that torch defines in Python."""
    with mode, enable_python_dispatcher() if symbolic else nullcontext():
        yield


def unbacked_symbol(symbols: Any, cls: type) -> Any:
    """Make a symbol for an `int`, `float` or `bool` that depends on tensor data."""
    with symbols.ignore_fresh_unbacked_symbols():
        return getattr(symbols, f"create_unbacked_sym{cls.__name__}")()


def loop_index(symbols: Any, count: Any) -> Any:
    """Make a symbol for the index of a loop, whose bounds need no check."""
    index = unbacked_symbol(symbols, int)
    torch._check(index >= 0)
    if statically_known_true(count >= 1):  # or else that would be taken for granted
        torch._check(index < count)
    return index


def _is_static_on_cpu(value: Any) -> bool:
    cls = type(value)
    if cls is FakeTensor:
        if value.fake_device != CPU or not is_dense_fake(value):
            return False
        return not value._has_symbolic_sizes_strides or _is_static_on_cpu(
            (value.shape, value.stride(), value.storage_offset())
        )
    if isinstance(value, (tuple, list)):
        return all(map(_is_static_on_cpu, value))
    return cls in _STATIC_TYPES or value is torch.strided or (cls is torch.device and value == CPU)


# Why a call failed on fakes

_NO_FAKE_KERNEL = (fake_tensor.UnsupportedOperatorException, fake_tensor.UnsupportedFakeTensorException)
# C++ kernels raise a plain RuntimeError in these two cases, so only the message tells.
_WANTS_MEMORY = ("data is not allocated", "data pointer")
_SYMBOL_WORDS = ("symbolic", "SymInt", "SymFloat", "SymBool", "SymNode")


def data_dependent_errors() -> tuple[type[Exception], ...]:
    """Return the errors that fakes raise for want of data. Call it in the `except` clause, as one type loads late."""
    errors = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
    symbols = sys.modules.get("torch.fx.experimental.symbolic_shapes")
    return errors if symbols is None else (*errors, symbols.GuardOnDataDependentSymNode)


def lacks_fake_kernel(error: Exception) -> bool:
    return isinstance(error, _NO_FAKE_KERNEL) or any(words in str(error) for words in _WANTS_MEMORY)


def refuses_symbols(error: Exception) -> bool:
    return any(word in str(error) for word in _SYMBOL_WORDS)


def is_limit_of_fakes(error: Exception) -> bool:
    """Tell whether an operator failed only because its operands are fake or symbolic."""
    return isinstance(error, data_dependent_errors()) or lacks_fake_kernel(error) or refuses_symbols(error)


# Corrections of torch's fake kernels for CPU operators, where their results are not eager's or they take no symbols

Infer = Callable[[], Any]  # runs torch's fake kernel


def _new(like: Any, sizes: Sequence[Any], layout: torch.memory_format) -> Tensor:
    with like.fake_mode:
        return torch.empty(sizes, dtype=like.dtype, device="cpu", memory_format=layout)


def _with_first_result_in(layout: torch.memory_format, results: Any) -> Any:
    if isinstance(results, Tensor):
        return _new(results, results.shape, layout)
    return _with_first_result_in(layout, results[0]), *results[1:]


def _contiguous(infer: Infer, *_: Any, **__: Any) -> Any:
    return _with_first_result_in(torch.contiguous_format, infer())


def _as_first_operand(infer: Infer, x: Tensor, *_: Any, **__: Any) -> Any:
    return _with_first_result_in(suggest_memory_format(x), infer())


def _batch_norm(infer: Infer, x: Tensor, *_: Any, **__: Any) -> Any:
    """An operand that is in both memory formats, as after global pooling, counts as contiguous."""
    steps = (stride == math.prod(x.shape[axis + 1 :]) for axis, stride in enumerate(x.stride()))
    is_contiguous = all(_is_one(size) or statically_known_true(step) for size, step in zip(x.shape, steps))
    return _contiguous(infer) if is_contiguous else _as_first_operand(infer, x)


def _viewed(infer: Infer, x: Any, *_: Any) -> Any:
    """Eager gives an axis of size 1 the extent of the next one, or the operand's last stride if there is none."""
    made = infer()
    if not x.ndim or not any(map(_is_one, made.shape)) or not statically_known_true(made.numel() > 0):
        return made
    strides, extent = list(made.stride()), x.stride(-1)
    for axis, size in reversed(list(enumerate(made.shape))):
        strides[axis] = extent if _is_one(size) else strides[axis]
        extent = strides[axis] * size
    if all(statically_known_true(new == old) for new, old in zip(strides, made.stride())):
        return made
    with x.fake_mode:
        return aten.as_strided.default(x, made.shape, strides, made.storage_offset())


def _is_one(size: Any) -> bool:
    return statically_known_true(size == 1)


def _resized(infer: Infer, x: Tensor, size: Sequence[Any], *_: Any, **__: Any) -> Any:
    sizes = [*x.shape[:2], *size]
    is_static = all(type(each) is int for each in (*sizes, *x.shape))
    return infer() if is_static else _new(x, sizes, suggest_memory_format(x))


def _convolved(infer: Infer, x: Any, weight: Tensor, bias: Any, *_: Any, **__: Any) -> Any:
    """torch guards on each size that chooses its back end, though here all of them give one layout."""
    outer = (*weight.shape, *(() if bias is None else bias.shape))
    changing = [size for size in x.shape if type(size) is not int]
    if not changing or any(type(size) is not int for size in outer) or any(hint_of(size) is None for size in changing):
        return infer()
    layouts = {suggest_memory_format(x), suggest_memory_format(weight)} - {torch.contiguous_format}
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled  # or NNPACK takes large batches
    if (layouts and (x.ndim != 4 or not has_onednn)) or (x.ndim == 3 and not weight.is_contiguous()):
        return infer()
    int(x.shape[1])  # the weight fixes the channels, which does need its guard
    with x.fake_mode.shape_env.suppress_guards():
        made = infer()
    if not all(size >= 1 for size in (*x.shape, *made.shape)):
        return infer()
    return _new(x, made.shape, layouts.pop() if layouts else torch.contiguous_format)


def _unique_along(infer: Infer, x: Any, dim: int | None, *_: Any, **__: Any) -> Any:
    """Eager stacks the slices that it keeps, and then moves that axis to its place."""
    values, inverse, counts = infer()
    if dim is None or not x.ndim:
        return values, inverse, counts
    axis = dim % x.ndim  # torch's fake kernel gives too many axes for -1
    kept, others = values.shape[axis], [*x.shape[:axis], *x.shape[axis + 1 :]]
    with x.fake_mode:
        stacked = _new(x, [kept, *others], torch.contiguous_format).movedim(0, axis)
        return x.new_empty_strided(stacked.shape, stacked.stride()), inverse, counts.new_empty([kept])


def _attention(infer: Infer, query: Tensor, *_: Any, **__: Any) -> Any:
    """torch 2.11 gives the logsumexp of float64 scores in float32."""
    result, logsumexp = infer()
    dtype = torch.promote_types(query.dtype, torch.float32)
    with result.fake_mode:
        return result, logsumexp.new_empty_strided(logsumexp.shape, logsumexp.stride(), dtype=dtype)


def _grouped_mm(infer: Infer, left: Any, right: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """torch's fake kernel has CUDA's limits, such as bfloat16 alone. It gets the calls that the CPU refuses too."""
    grain = 16 // left.element_size()

    def is_aligned(matrix: Tensor, along: int, across: int) -> bool:
        stride = matrix.stride(across)
        return bool(matrix.stride(along) == 1 and stride >= matrix.shape[along] and stride % grain == 0)

    if offs is None or (offs.ndim, offs.dtype) != (1, torch.int32) or bias is not None or left.ndim != 2:
        return infer()
    if left.dtype is torch.float64 or not left.is_floating_point() or {right.dtype, out_dtype} - {left.dtype, None}:
        return infer()
    sizes = [left.shape[0], right.shape[-1]] if right.ndim == 3 else [offs.shape[0], left.shape[0], right.shape[-1]]
    if right.shape[:-1] not in ((left.shape[1],), (offs.shape[0], left.shape[1])) or sizes[-1] % grain:
        return infer()
    are_aligned = all(is_aligned(each, -2, -1) or is_aligned(each, -1, -2) for each in (left, right))
    return _new(left, sizes, torch.contiguous_format) if are_aligned else infer()


_CONTIGUOUS = """
    _standard_gamma grid_sampler_2d grid_sampler_3d log_sigmoid_forward nll_loss2d_forward normal.Tensor_Tensor
    normal.float_Tensor poisson rrelu_with_noise rrelu_with_noise_functional
    """
_AS_FIRST_OPERAND = "channel_shuffle max_unpool2d reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d"
_BATCH_NORMS = """
    _native_batch_norm_legit _native_batch_norm_legit.no_stats _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training native_batch_norm
    """
_RESIZED = """
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
    """
_BACKWARDS = " ".join(f"{name}_backward" for name in _RESIZED.split())
# Each correction takes an Infer, and the operator's arguments.
_FAMILIES: dict[str, Callable[..., Any]] = {
    _CONTIGUOUS: _contiguous,
    _AS_FIRST_OPERAND: _as_first_operand,
    _BATCH_NORMS: _batch_norm,
    _RESIZED: _resized,
    _BACKWARDS: lambda infer, gradient, _, sizes, *__, **___: _new(gradient, sizes, suggest_memory_format(gradient)),
    "angle": lambda infer, x: _contiguous(infer) if x.is_complex() else infer(),
    "roll": lambda infer, x, shifts, dims=(): _as_first_operand(infer, x) if dims else infer(),
    "view": _viewed,
    "convolution": _convolved,
    "_grouped_mm": _grouped_mm,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "unique_dim": _unique_along,
    "unique_consecutive": lambda infer, x, return_inverse=0, return_counts=0, dim=None: _unique_along(infer, x, dim),
}
CORRECTIONS = {f"aten::{name}": correction for names, correction in _FAMILIES.items() for name in names.split()}
