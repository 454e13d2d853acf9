"""torch's modes and settings as the traced program sees them. The real modes change only during a run on fakes."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from firesteel.capture.interpreter.environment import Environment
from firesteel.capture.interpreter.exits import RunEagerly, RunInCPython
from firesteel.capture.interpreter.values import Const
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp
from firesteel.guards import helpers
from firesteel.guards.kinds import Equals, Identical, Truth
from firesteel.guards.sources import literal, named
from firesteel.torch_api.autograd import (
    AUTOCAST_DEVICES,
    any_autocast_enabled,
    autocast_depth,
    saved_tensor_hooks_hidden,
    set_grad_enabled,
)
from firesteel.torch_api.tracing import SETTINGS

# Each reader of a mode, with its writer. Autocast's take the kind of device first.
WRITERS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.is_grad_enabled: set_grad_enabled,
    torch.is_autocast_enabled: torch.set_autocast_enabled,
    torch.get_autocast_dtype: torch.set_autocast_dtype,
    torch.is_autocast_cache_enabled: torch.set_autocast_cache_enabled,
}
NESTING = {torch.autocast_increment_nesting: 1, torch.autocast_decrement_nesting: -1, torch.clear_autocast_cache: 0}
CHANGES = frozenset({*WRITERS.values(), *NESTING})


# The settings by which torch picks some operators' kernels, and so their strides: everywhere, and only off the CPU.
_KERNEL_CHOICES: dict[re.Pattern[str], tuple[Sequence[Any], Sequence[Any]]] = {
    re.compile("scaled_dot_product_attention|multi_head_attention"): (
        SETTINGS["attention"],
        [*SETTINGS["GPU attention"], *SETTINGS["deterministic"], helpers.attention_priorities],
    ),
    re.compile("conv|lstm|gru|rnn_"): (SETTINGS["CPU libraries"], SETTINGS["cuDNN"]),
    re.compile("batch_norm|instance_norm|grid_sample|affine_grid|ctc_loss"): ((), SETTINGS["cuDNN"]),
    re.compile("einsum"): ([helpers.einsum_strategy], ()),
}
# In deterministic mode these raise, warn or use another algorithm, in the forward or the backward pass.
_NONDETERMINISTIC = re.compile(r"unpool|^put_?$|resize_")
_NONDETERMINISTIC_OFF_THE_CPU = re.compile(
    r"unpool|^put_?$|resize_|pool|interpolate|upsample|pad|nll_loss|cross_entropy|ctc_loss|embedding_bag|histc|bincount"
    r"|kthvalue|median|grid_sample|cumsum|_reduce"
)
_EMPTY = re.compile(r"(new_)?empty(_like|_strided|_permuted)?")


class TracedModes:
    def __init__(self, env: Environment, record: Callable[..., RecordedOp]) -> None:
        self.env = env
        self._record = record
        self.changed: dict[tuple[Any, ...], Any] = {}  # (reader, *its arguments) -> what the program set
        self.deeper = 0  # autocast blocks entered, less those left
        self.follows_transforms = False  # the segment is compiled for the transforms that are active around it
        # Below autograd, the program reads and sets this grad mode, while the graph's stays off.
        self.apparent_grad_mode: bool | None = None
        self._initial: dict[tuple[Any, ...], Any] = {}

    def initial(self, reader: Callable[..., Any], *args: Any) -> Any:
        """Return what a reader of the thread's state gives at the start of the segment, under a guard."""
        if (key := (reader, *args)) not in self._initial:
            name = reader.__name__
            function = named(f"torch.{name}") if vars(torch).get(name) is reader else self.env.refer_to(reader)
            found = self._initial[key] = reader(*args)
            source = function.call(*map(literal, args))
            if type(found) is bool:
                self.env.guard(Truth(source, found))
            else:
                kind = Identical if found is None or type(found) is torch.dtype else Equals
                self.env.guard(kind(source, self.env.refer_to(found)))
        return self._initial[key]

    def settings(self) -> list[str]:
        """List all that the trace has read of the state at its start."""
        return sorted(f"{id(reader)} {args!r} {found!r}" for (reader, *args), found in self._initial.items())

    def read(self, reader: Callable[..., Any], *args: Any) -> Any:
        key = (reader, *args)
        return self.changed[key] if key in self.changed else self.initial(*key)

    def write(self, reader: Callable[..., Any], *args: Any) -> None:
        *which, setting = args
        if self.read(reader, *which) != setting:
            self.changed[(reader, *which)] = setting
            self._record(WRITERS[reader], args, {}, None)

    def nest(self, function: Callable[[], Any]) -> int:
        self.deeper += NESTING[function]
        self._record(function, (), {}, None)
        return int(self.initial(autocast_depth)) + self.deeper

    @property
    def grad_enabled(self) -> bool:
        return bool(self.read(torch.is_grad_enabled))

    @contextmanager
    def with_gradients(self) -> Iterator[None]:
        """Trace code that its caller, and not the graph, will run in grad mode."""
        before = self.grad_enabled
        self.changed[(torch.is_grad_enabled,)] = True
        yield
        self.changed[(torch.is_grad_enabled,)] = before

    @contextmanager
    def below_autograd(self) -> Iterator[None]:
        """Trace a `__torch_dispatch__`, where no history is recorded whatever the grad mode is."""
        if self.is_below_autograd:
            yield
            return
        self.apparent_grad_mode = self.grad_enabled
        self.write(torch.is_grad_enabled, False)
        try:
            yield
        finally:
            self.write(torch.is_grad_enabled, self.apparent_grad_mode)
            self.apparent_grad_mode = None

    @property
    def is_below_autograd(self) -> bool:
        return self.apparent_grad_mode is not None

    @property
    def default_device(self) -> torch.device | None:
        return self._function_modes()[0]

    @property
    def function_mode_count(self) -> int:
        """How many of the user's torch function modes are active at the start of the segment."""
        return self._function_modes()[1]

    def _function_modes(self) -> tuple[torch.device | None, int]:
        self.require_plain_dispatch()
        return (None, 0) if self.follows_transforms else self.initial(helpers.interceptor) or (None, 0)

    def require_plain_dispatch(self) -> None:
        if isinstance(found := self.initial(helpers.interceptor), str) and not self.follows_transforms:
            raise RunEagerly(f"{found} is active, and must see each operator", "Call the compiled code outside it.")

    def guard_modes(self) -> None:
        """Guard all the state that decides what operators give. Inference mode is left to `compiling`."""
        for reader in (torch.is_grad_enabled, torch.get_default_dtype):
            self.initial(reader)
        if self.initial(any_autocast_enabled):
            for device in AUTOCAST_DEVICES:
                if self.initial(torch.is_autocast_enabled, device):
                    self.initial(torch.get_autocast_dtype, device)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Set the real modes to the traced ones, for a run on fakes that leaves nothing behind."""
        self.guard_modes()
        # Out of inference mode, fakes count their versions, and composite operators run as eager runs them.
        settings = {(torch.is_grad_enabled,): self.grad_enabled, **self.changed}
        settings[(torch.is_autocast_cache_enabled,)] = False
        before = [(key, key[0](*key[1:])) for key in settings]
        try:
            with torch.inference_mode(False), saved_tensor_hooks_hidden():
                for (reader, *which), setting in settings.items():
                    WRITERS[reader](*which, setting)
                yield
        finally:
            for (reader, *which), setting in before:
                WRITERS[reader](*which, setting)

    @contextmanager
    def compiling(self, ops: Sequence[RecordedOp], *, is_ours: bool) -> Iterator[None]:
        """Set the real modes to those that a graph is compiled under.

        Code made under `no_grad` serves inference mode too. It allocates its results and takes its views in the mode of
        each call, and asks that mode before it writes an input. Where gradients are on, only one of the two records.
        """
        enables_gradients = any(op.target is set_grad_enabled and op.args[0] for op in ops)
        if is_ours and not (self.initial(torch.is_grad_enabled) or enables_gradients or self.follows_transforms):
            with torch.inference_mode(False), torch.no_grad():
                yield
        else:
            self.initial(torch.is_inference_mode_enabled)
            yield

    def is_change(self, op: RecordedOp) -> bool:
        return op.target in CHANGES

    def replay(self, changes: Sequence[RecordedOp]) -> None:
        """Have the segment itself change the modes, when there is no graph to do it."""
        for op in changes:
            call = "{}(" + ", ".join(["{}"] * len(op.args)) + ")"
            self.env.write(call, Const(op.target), *map(Const, op.args))

    # A graph is guarded only on the settings that could affect its operators

    def before_operator(self, name: str, operands: Sequence[RecordedOp]) -> None:
        on_cpu = all(op.example.device.type == "cpu" for op in operands)
        for operators, (everywhere, off_the_cpu) in _KERNEL_CHOICES.items():
            if operators.search(name):
                for reader in (*everywhere, *(() if on_cpu else off_the_cpu)):
                    self.initial(reader)
        if (_NONDETERMINISTIC if on_cpu else _NONDETERMINISTIC_OFF_THE_CPU).search(name) and self._is_deterministic():
            raise RunInCPython

    def after_operator(self, name: str, op: RecordedOp) -> None:
        """In deterministic mode, fill the result of `empty` with NaN or the greatest value, as eager does."""
        if _EMPTY.fullmatch(name) and self._is_deterministic() and self.initial(helpers.fills_empty_tensors):
            made = op.example
            if made.is_complex() or made.requires_grad or name.endswith("strided"):
                raise RunInCPython
            marker = math.nan if made.is_floating_point() else made.dtype is torch.bool or torch.iinfo(made.dtype).max
            self._record("fill_", (op, marker), {}, made)

    def _is_deterministic(self) -> bool:
        return any(map(self.initial, SETTINGS["deterministic"]))
