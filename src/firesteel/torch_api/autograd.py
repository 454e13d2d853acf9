"""Autograd's and autocast's private state. This is safe to import on a warm start."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch

from firesteel.support.interrupts import synchronous
from firesteel.torch_api.names import private, required

Result = TypeVar("Result")
_C: Any = torch._C  # its stubs leave the submodules out
set_grad_enabled = required("_C._set_grad_enabled")
autocast_disabled = required("_C._DisableAutocast")
no_torch_function = required("_C._disabled_torch_function_impl")
any_autocast_enabled = required("_C._is_any_autocast_enabled")
next_sequence_number: Callable[[], int] = required("autograd._get_sequence_nr")

# These describe the running backward pass.
backward_pass_number: Callable[[], int] = required("_C._current_graph_task_id")
graph_is_retained: Callable[[], bool] = required("_C._autograd._get_current_graph_task_keep_graph")
reaches_all_leaves: Callable[[], bool] = required("autograd._is_checkpoint_valid")  # it was given no `inputs`

# A pass, and the ids of leaves that it returns gradients for. Finding one out costs an exception from C++.
_returned_leaves: tuple[int, set[int]] = -1, set()
_version_of = operator.attrgetter("_version")
_DEFAULT_BUCKET_BYTES = 25 << 20  # DistributedDataParallel's


def version(tensor: torch.Tensor) -> int:
    """Return the tensor's version counter, or 0 for an inference tensor, which has none."""
    return 0 if tensor.is_inference() else tensor._version


def versions(saved: Sequence[torch.Tensor]) -> list[int]:
    """Return the version counters of tensors that autograd may save, which no inference tensor is among."""
    return list(map(_version_of, saved))


def set_version(tensor: torch.Tensor, count: int) -> None:
    if not tensor.is_inference():
        _C._autograd._unsafe_set_version_counter((tensor,), (count,))


def as_normal_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Make a tensor that has a version counter, in the memory of an inference tensor."""
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    with torch.inference_mode(False):
        normal = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage(), *geometry)
    set_version(normal, 0)
    return normal


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor's base if it is a view, and otherwise the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def refuses_history_of_view(error: Exception) -> bool:
    """Tell whether autograd refused to rebase a view, such as a piece of `chunk`, after a write to its base."""
    return "its base or another view of its base has been modified inplace" in str(error)  # a plain RuntimeError


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is neither a subclass with kernels of its own nor a wrapper made by `vmap` or `grad`."""
    functorch = _C._functorch
    if functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor):
        return False
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not tensor._is_zerotensor()


def is_batched(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor has a value for each sample of some `vmap`."""
    functorch = _C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor) and not functorch.is_batchedtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return bool(functorch.is_batchedtensor(tensor))


def gradient_bucket_bytes() -> int | None:
    """Return the size of DistributedDataParallel's gradient buckets, or None on one process."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1):
        return None
    wrapper = torch.nn.parallel.DistributedDataParallel._active_ddp_module
    return int(getattr(wrapper, "bucket_bytes_cap", _DEFAULT_BUCKET_BYTES))


def in_anomaly_or_forward_mode() -> bool:
    """Tell whether anomaly detection or forward-mode differentiation is on."""
    return torch.is_anomaly_enabled() or in_forward_mode()


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def has_hooks(leaf: torch.Tensor) -> bool:
    return bool(leaf._backward_hooks)


def is_observed(tensor: torch.Tensor) -> bool:
    """Tell whether a hook, or `retain_grad`, sees the gradient of a tensor."""
    return has_hooks(tensor) or tensor.retains_grad


def needs_gradient(function: Any) -> bool:
    """Tell whether the running backward pass needs the gradient that goes to an autograd node."""
    global _returned_leaves
    number, leaves = _returned_leaves
    leaf = id(getattr(function, "variable", None))
    if leaf in leaves and number == backward_pass_number():
        return True
    try:
        return function is not None and bool(_C._will_engine_execute_node(function))
    except synchronous(RuntimeError) as error:  # torch raises for a leaf whose gradient `autograd.grad` returns
        if "leaf node" not in str(error):
            raise
    if number != backward_pass_number():
        _returned_leaves = _, leaves = backward_pass_number(), set()
    leaves.add(leaf)
    return True


def run_nested(roots: Sequence[tuple[Any, torch.Tensor]], targets: Sequence[Any]) -> Sequence[Any]:
    """Run `autograd.grad` with the flags of the running backward pass. The public function would import sympy."""
    tensors, gradients = zip(*roots)
    flags = graph_is_retained(), torch.is_grad_enabled()
    run: Any = torch.autograd.Variable._execution_engine.run_backward
    return run(tensors, gradients, *flags, tuple(targets), allow_unreachable=True, accumulate_grad=False)  # type: ignore[no-any-return]


def in_a_full_pass(work: Callable[[], Result]) -> Result:
    """Do work that calls autograd's functions. Those leave out each gradient that a running pass does not ask for."""
    if reaches_all_leaves():
        return work()
    endings: list[Any] = []
    grad = torch.is_grad_enabled()

    def hook(gradient: torch.Tensor) -> None:
        try:
            with torch.set_grad_enabled(grad):
                endings.append(work())
        except BaseException as error:  # raised below, with its own traceback
            endings.append(error)

    leaf = torch.zeros((), device="cpu", requires_grad=True)
    leaf.register_hook(hook)
    run: Any = torch.autograd.Variable._execution_engine.run_backward
    with torch.autograd.set_multithreading_enabled(False):
        run((leaf,), (leaf.detach(),), False, False, (), allow_unreachable=True, accumulate_grad=True)
    if isinstance(endings[0], BaseException):
        raise endings.pop()
    return endings.pop()  # type: ignore[no-any-return]


def gradients_of(
    roots: Sequence[tuple[torch.Tensor, torch.Tensor]], targets: Sequence[Any], *, retain: bool
) -> Sequence[Any]:
    """Run `autograd.grad` in this thread, from tensors with their gradients. Grad mode stands for `create_graph`."""
    if not roots:
        return [None] * len(targets)
    run: Any = torch.autograd.Variable._execution_engine.run_backward
    with torch.autograd.set_multithreading_enabled(False):
        flags = retain, torch.is_grad_enabled()
        return run(*zip(*roots), *flags, tuple(targets), allow_unreachable=True, accumulate_grad=False)  # type: ignore[no-any-return]


def exposes_saved_tensors(function: Any) -> bool:
    """Tell whether an ATen autograd node exposes its saved tensors. Those of most foreach operators do not."""
    return type(function).__name__ != "CppFunction"


@functools.cache
def saved_names(kind: type) -> tuple[str, ...]:
    """Name the tensors and tensor lists that a class of ATen autograd node may save."""
    return tuple(name.removeprefix("_raw_saved_") for name in dir(kind) if name.startswith("_raw_saved_"))


def holds_saved(function: Any, name: str) -> bool:
    """Tell whether a node saved the tensor `name`. Never ask about an operand that was a Python number."""
    saved = getattr(function, f"_raw_saved_{name}")
    return any(each.data is not None for each in (saved if isinstance(saved, tuple) else (saved,)))


def saved_unchecked(ctx: Any) -> list[torch.Tensor] | None:
    """Return what a custom function saved, with no version check, or None if hooks have packed it."""
    saved = ctx._raw_saved_tensors
    return None if any(each.unpack_hook is not None for each in saved) else [each.data for each in saved]


def without_memory(cls: type, sizes: Any, strides: Any, offset: int, dtype: torch.dtype, device: torch.device) -> Any:
    """Make an instance of a tensor subclass that has metadata and no memory."""
    return torch.Tensor._make_wrapper_subclass(cls, sizes, strides, offset, dtype=dtype, device=device)


def restride(tensor: torch.Tensor, sizes: Any, strides: Any, offset: int) -> None:
    """Change the metadata of a tensor made by `without_memory`, from within its `__torch_dispatch__`."""
    with _C._DisableTorchDispatch():
        tensor.as_strided_(sizes, strides, offset)


@contextmanager
def only_autograd() -> Iterator[None]:
    """Run operators through autograd alone, bypassing the thread's modes and transforms."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
    from torch.utils._python_dispatch import _disable_current_modes

    with torch.inference_mode(False), torch.enable_grad(), autocast_disabled(), _C.DisableTorchFunction():
        with temporarily_clear_interpreter_stack(), _disable_current_modes(), _C._DisablePythonDispatcher():
            with saved_tensor_hooks_hidden(False), torch.autograd._force_original_view_tracking(False):
                yield


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return a custom function's `apply` without the Python that looks for transforms. None may be active."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


def node_type(function: Any) -> type:
    """Return the class of the autograd nodes that a custom function makes."""
    return function._backward_cls  # type: ignore[no-any-return]


def sequence_number(function: Any) -> int:
    return int(function._sequence_nr())


def expected_gradients(function: Any) -> list[tuple[list[Any], torch.dtype]]:
    """List the shape and dtype of each gradient that an autograd node takes."""
    return [(expected.shape, expected.dtype) for expected in function._input_metadata]


def with_history(tensor: torch.Tensor) -> torch.Tensor:
    """Make an alias, neither a leaf nor a view, of a tensor that requires gradients."""
    return _C._functions.DelayedError("a placeholder has no backward pass", 1)(tensor)


def end_of_history(tensor: torch.Tensor) -> object:
    """Return the key by which `ends_of_history` knows a leaf, or a tensor that `with_history` made."""
    return id(tensor) if tensor.grad_fn is None else tensor.grad_fn


def ends_of_history(tensors: Sequence[torch.Tensor]) -> dict[object, bool]:
    """Walk back through ATen's own functions. Return what stops the walk: the ids of leaves, and other functions."""
    stack = [each.grad_fn for each in tensors]
    seen = set(stack)
    ends: dict[object, bool] = {}
    while stack:
        function: Any = stack.pop()
        if hasattr(function, "variable"):
            ends[id(function.variable)] = True
        elif isinstance(function, torch.autograd.function.BackwardCFunction) or type(function).__name__ == "Error":
            ends[function] = True
        elif function is not None:
            stack += (fresh := {each for each, _ in function.next_functions} - seen)
            seen |= fresh
    return ends


def is_freed(function: Any) -> bool:
    """Tell whether a backward pass has freed what one of autograd's functions saved."""
    prefix = "saved" if isinstance(function, torch.autograd.function.BackwardCFunction) else "_saved"
    try:
        for name in saved_names(function.__class__):
            getattr(function, f"{prefix}_{name}")
    except synchronous(RuntimeError) as error:
        return "a second time" in str(error)  # a plain RuntimeError
    return False


def views_replayed() -> AbstractContextManager[Any]:
    """Differentiate writes to views through the view operators themselves, not `as_strided`."""
    return torch.autograd._force_original_view_tracking(True)  # type: ignore[no-any-return]


def saved_tensor_hooks() -> Any:
    """Return the active pack and unpack hooks, or None."""
    return _C._autograd._top_saved_tensors_default_hooks(False)


def has_saved_tensor_hooks() -> bool:
    return saved_tensor_hooks() is not None


def ends_recomputation(error: Exception) -> bool:
    """Tell whether this is the error with which a checkpoint stops its recomputation early."""
    return isinstance(error, tuple(private("utils.checkpoint._StopRecomputationError")))


@contextmanager
def saved_tensor_hooks_hidden(hidden: bool = True) -> Iterator[None]:
    """Keep the user's pack and unpack hooks (checkpointing, offloading) from seeing the compiler's own runs."""
    before = _C._autograd._saved_tensors_hooks_set_tracing(hidden)
    try:
        yield
    finally:
        _C._autograd._saved_tensors_hooks_set_tracing(before)


AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
Autocast = tuple[tuple[bool, torch.dtype], ...]  # for each kind of device


class Modes(NamedTuple):
    """A thread's grad and autocast modes, as a value."""

    grad: bool
    autocast: Autocast
    autocast_cache: bool
    autocast_depth: int

    @staticmethod
    def current() -> Modes:
        autocast = tuple((torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in AUTOCAST_DEVICES)
        return Modes(torch.is_grad_enabled(), autocast, torch.is_autocast_cache_enabled(), autocast_depth())

    def install(self) -> None:
        set_grad_enabled(self.grad)
        for kind, (enabled, dtype) in zip(AUTOCAST_DEVICES, self.autocast):
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        torch.set_autocast_cache_enabled(self.autocast_cache)
        depth = autocast_depth()
        for _ in range(depth, self.autocast_depth):
            torch.autocast_increment_nesting()
        for _ in range(self.autocast_depth, depth):
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()

    @contextmanager
    def installed(self) -> Iterator[None]:
        before = Modes.current()
        self.install()
        try:
            yield
        finally:
            before.install()


def change_modes(grad: bool, autocast: Autocast, cache: bool, deeper: int) -> None:
    """Set the modes that a graph leaves behind. No guard fixes the autocast nesting depth, so it is relative."""
    Modes(grad, autocast, cache, autocast_depth() + deeper).install()


def autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())
