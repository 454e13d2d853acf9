"""Runs a program again: on copies of its inputs, with its effects replayed, or with other rounding than its own."""

from __future__ import annotations

import ctypes
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firesteel.options import DTYPES
from firesteel.runtime.transactions.random_streams import RandomState, default_streams
from firesteel.support.interrupts import synchronous
from firesteel.support.strides import span
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api import aten_properties, operators
from firesteel.torch_api.dispatch_modes import Observer, bypassing_modes
from firesteel.torch_api.operators import Operator, name_of, parameters
from firesteel.torch_api.symbolic import hint_of, python_type

ALIGNMENT = 16  # bytes, which suits every dtype


def detached_copies(inputs: Sequence[Any], written: Collection[int] | None = None) -> list[Any]:
    """Detach the inputs, and copy those that are `written`, or all, keeping their strides and overlaps."""
    result = [each.detach() if isinstance(each, Tensor) else each for each in inputs]
    sharers: defaultdict[Any, list[int]] = defaultdict(list)
    dense: dict[int, Tensor] = {}
    for at, each in enumerate(result if written is None or written else ()):
        if isinstance(each, Tensor) and each.layout == torch.strided and each.numel():
            dense[at] = each
        elif isinstance(each, Tensor):
            result[at] = each.clone()
    for at, each in _in_common_storages(dense).items():
        dense[at] = each
        sharers[each.device, each.untyped_storage().data_ptr() or at].append(at)
    for positions in sharers.values():
        if written is None or any(at in written for at in positions):
            for at, copy in zip(positions, _copied_together([dense[at] for at in positions])):
                result[at] = copy
    first = {id(each): at for at, each in reversed(list(enumerate(inputs)))}
    return [result[first[id(each)]] for each in inputs]


def _in_common_storages(tensors: dict[int, Tensor]) -> dict[int, Tensor]:
    """Give tensors one storage where theirs overlap, as those of two views of a NumPy array do."""
    runs: list[tuple[int, int, list[int]]] = []
    storages = {at: each.untyped_storage() for at, each in tensors.items() if each.is_cpu}
    for start, size, at in sorted((each.data_ptr(), each.nbytes(), at) for at, each in storages.items()):
        first, end, members = runs.pop() if runs and 0 < runs[-1][0] <= start < runs[-1][1] else (start, start, [])
        runs.append((first, max(end, start + size), [*members, at]))
    result = dict(tensors)
    for first, end, members in runs:
        if len({(storages[at].data_ptr(), storages[at].nbytes()) for at in members}) > 1:
            first -= first % ALIGNMENT
            memory = (ctypes.c_char * (end - first)).from_address(first)
            whole = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
            for at in members:
                each = tensors[at]
                offset = (each.data_ptr() - first) // each.itemsize
                result[at] = each.new_empty(0).set_(whole, offset, each.shape, each.stride())
    return result


def _copied_together(tensors: list[Tensor]) -> list[Tensor]:
    starts = [each.storage_offset() * each.itemsize for each in tensors]
    end = max(start + span(each.shape, each.stride()) * each.itemsize for start, each in zip(starts, tensors))
    start = min(starts) // ALIGNMENT * ALIGNMENT
    memory = tensors[0].untyped_storage()[start:end].clone()
    return [
        each.new_empty(0).set_(memory, (own - start) // each.itemsize, each.shape, each.stride())
        for own, each in zip(starts, tensors)
    ]


def sample_like(example: Any, generator: torch.Generator) -> Any:
    """Make a real value like a fake or symbolic one. Integers are 0, the one index that is always valid."""
    if not isinstance(example, Tensor):
        return _hint(example)
    sizes, strides = [_hint(size) for size in example.shape], [_hint(stride) for stride in example.stride()]
    count = span(sizes, strides)
    if example.is_floating_point() or example.is_complex():
        flat = torch.randn(count, generator=generator)
    else:
        flat = torch.randint(2 if example.dtype is torch.bool else 1, (count,), generator=generator)
    return flat.to(example.device, example.dtype).as_strided(sizes, strides)


def _hint(scalar: Any) -> Any:
    if not isinstance(scalar, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return scalar
    return python_type(scalar)(2 if hint_of(scalar) is None else hint_of(scalar))


# Recording and replaying effectful operators, so that they happen once however often a program runs


def is_foreign(op: Operator) -> bool:
    """Tell whether an operator may have any effect at all, as a custom operator or a collective may."""
    return op.namespace not in (*operators.COMPUTING_NAMESPACES, "profiler") or operators.name_of(op) == "_print"


def is_random(op: Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and "attention" not in operators.name_of(op)


def written_by(op: Operator, args: Any, kwargs: Any) -> list[Tensor]:
    places = operators.written_parameters(op)
    return list(leaves([args[at] if at < len(args) else kwargs.get(name) for at, name in places], Tensor))


class Interceptor(Observer):
    """A dispatch mode that sees the same operators in inference mode as outside it."""

    def observe(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operators.is_composite(op):
            with self:
                return operators.expand_composite(op, args, kwargs, symbolic=False)
        return self.intercept(op, args, kwargs)

    def intercept(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class _WrittenArgument(NamedTuple):
    position: int


class _RecordedCall:
    """What a call returned or raised, what it wrote, and where it left the random streams that it drew from."""

    def __init__(self, result: Any, written: list[Tensor], random: RandomState) -> None:
        aliases = {id(each): _WrittenArgument(at) for at, each in enumerate(written)}
        self._result = map_leaves(lambda each: aliases.get(id(each)) or each.clone(), result, Tensor)
        self._written = [each.clone() for each in written]
        self._random = random

    def replay(self, written: list[Tensor]) -> Any:
        for target, value in zip(written, self._written):
            target.copy_(value)
        self._random.skip_to()
        if isinstance(self._result, Exception):
            raise self._result
        rebuild = lambda each: each.clone() if isinstance(each, Tensor) else written[each.position]
        return map_leaves(rebuild, self._result, (Tensor, _WrittenArgument))


class Tape:
    """Holds the results of some operators' calls. The first run that reaches an operator's nth call makes it."""

    def __init__(self, keeps: Callable[[Operator], bool] = is_foreign) -> None:
        self.keeps = keeps
        self.entries: defaultdict[Operator, list[_RecordedCall]] = defaultdict(list)

    def playing(self) -> TapePlayer:
        return TapePlayer(self)


class TapePlayer(Interceptor):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape
        self._calls = Counter[Operator]()
        self._given: dict[int, Tensor] = {}
        self.operands: dict[str, list[Tensor]] = {}  # a replayed result would hide an error in them

    def intercept(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._tape.keeps(op) or op.is_view:
            return op(*args, **kwargs)
        entries, number = self._tape.entries[op], self._calls[op]
        written = written_by(op, args, kwargs)
        self._calls[op] += 1
        # What another effect gave may still be on its way, as a collective's result is until the wait.
        operands = [each for each in leaves((args, kwargs), Tensor) if each.numel() and id(each) not in self._given]
        self.operands[f"call {number + 1} of {op}"] = [each.detach().clone() for each in operands]
        if number == len(entries):
            before = RandomState(default_streams())
            try:
                result = op(*args, **kwargs)
            except synchronous(Exception) as error:
                entries.append(_RecordedCall(error, written, before.moved()))
                raise
            entries.append(_RecordedCall(result, written, before.moved()))
        else:
            result = entries[number].replay(written)
        self._given.update((id(each), each) for each in leaves(result, Tensor) if op.namespace.endswith("_functional"))
        return result


# Other rounding: next to none, or some more

THIN_SLICE = 8  # a view that spans this many times its own elements is copied densely
WIDE_NOISE = 16  # units in the last place: well above what another order of a sum makes


def _is_float(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and (tensor.dtype in DTYPES or tensor.is_complex())


def _in_its_layout(change: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Change a float tensor elementwise, and keep its strides, which later views may count on."""
    if not _is_float(tensor):
        return tensor
    flat = tensor.as_strided([span(tensor.shape, tensor.stride())], [1])
    if len(flat) > THIN_SLICE * tensor.numel():
        return change(tensor)
    return change(flat).as_strided(tensor.shape, tensor.stride())


class InFloat64(Interceptor):
    def intercept(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.is_view or is_foreign(op):
            return op(*args, **kwargs)
        written = written_by(op, args, kwargs)
        narrow = [each for each in written if _is_float(each) and each.dtype != _wide(each.dtype)]
        wider = {id(each): _widened(each) for each in narrow}  # such as an input that is written

        def widen(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return _wide(value)
            return map_leaves(lambda each: wider[id(each)] if id(each) in wider else _widened(each), value, Tensor)

        result = call_safely(op, tuple(map(widen, args)), {name: widen(value) for name, value in kwargs.items()})
        originals = {id(wider[id(each)]): each.copy_(wider[id(each)]) for each in narrow}
        return map_leaves(lambda each: originals[id(each)] if id(each) in originals else _widened(each), result, Tensor)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype in DTYPES else dtype


def _widened(tensor: Tensor) -> Tensor:
    wide = _wide(tensor.dtype)
    return tensor if tensor.dtype == wide else _in_its_layout(lambda flat: flat.to(wide), tensor)


class WithNoise(Interceptor):
    """Perturbs what each inexact operator reads and gives, so the results show how much rounding can matter.

    Runs with one seed and both signs push each near tie both ways. `narrow` is the epsilon of a 16-bit type that the
    program may be computed in, and whose roundings may fall anywhere.
    """

    def __init__(self, seed: int, sign: int, narrow: float = 0.0) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)
        self._sign = sign
        self._narrow = narrow

    def intercept(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = name_of(op).removesuffix("_")
        if name in aten_properties.UNINITIALIZED:
            blank = op(*args, **kwargs)
            blank.untyped_storage().fill_(0xFF if self._sign > 0 else 0)  # NaN, and then 0
            return blank
        if op.is_view or torch.Tag.inplace_view in op.tags or is_foreign(op):
            return op(*args, **kwargs)
        if name in aten_properties.BIT_EXACT and not self._narrow:
            return call_safely(op, args, kwargs)
        written = {id(each) for each in written_by(op, args, kwargs)}
        if "batch_norm" in name:
            written.update(id(each) for each in args[3:5])  # whatever the schema says
        perturbed = lambda each: each if id(each) in written else _in_its_layout(self._noisy, each)
        result = call_safely(op, *map_leaves(perturbed, (args, kwargs), Tensor))
        for each in leaves(result, Tensor):
            if _is_float(each) and 0 not in each.stride():
                each.copy_(_in_its_layout(self._noisy, each))
        return result

    def _noisy(self, tensor: Tensor) -> Tensor:
        info = torch.finfo(tensor.dtype)
        size = max(self._narrow, info.eps * (WIDE_NOISE if info.bits > 16 else 1))
        noise = torch.rand(tensor.shape, generator=self._generator, device="cpu").sub_(0.5).mul_(2 * size * self._sign)
        result = torch.addcmul(tensor, tensor, noise.to(tensor.device)).to(tensor.dtype)
        return torch.where(result.abs() < math.inf, result, tensor)


# On a GPU a failed check of an operator is a device-side assertion, after which the process cannot use the device.
# So perturbed data is kept away from those checks.

# The range that some parameters must lie in. Noise can push a value out of it here, or at any earlier operator.
_UNIT, _NOT_NEGATIVE = (0, 1), (0, None)
DOMAINS: dict[str, dict[str, tuple[int, int | None]]] = {
    "binary_cross_entropy": {"self": _UNIT, "target": _UNIT},
    "bernoulli": {"self": _UNIT, "p": _UNIT},
    "bernoulli_": {"p": _UNIT},
    "binomial": {"count": _NOT_NEGATIVE, "prob": _UNIT},
    "multinomial": {"self": _NOT_NEGATIVE},
    "normal": {"std": _NOT_NEGATIVE},
    "poisson": {"self": _NOT_NEGATIVE},
}
_ONLY_ON_GPUS = ("attention", "cudnn", "miopen")  # their integers are seeds and lengths, which no noise reaches


def call_safely(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call an operator on perturbed operands, and raise the CPU's error where a device would assert."""
    if domains := DOMAINS.get(name_of(op)):
        is_limited = lambda name, value: name in domains and isinstance(value, Tensor) and value.is_floating_point()
        within = lambda name, value: value.clamp(*domains[name]) if is_limited(name, value) else value
        args = tuple(within(each.name, value) for each, value in zip(parameters(op), args))
        kwargs = {name: within(name, value) for name, value in kwargs.items()}
    tensors = list(leaves((args, kwargs), Tensor))
    if any(map(_is_on_a_device, tensors)) and _may_assert(op, tensors):
        with bypassing_modes():  # first on CPU copies, with a generator of its own
            copies, named = map_leaves(lambda each: each.detach().to("cpu", copy=True), (args, kwargs), Tensor)
            own = {"generator": torch.Generator(), "device": torch.device("cpu")}
            op(*copies, **named | {each.name: own[each.name] for each in parameters(op) if each.name in own})
    return op(*args, **kwargs)


def _is_on_a_device(tensor: Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)


def _may_assert(op: Operator, tensors: list[Tensor]) -> bool:
    """Tell whether a device may check the operands. Any integer may be an index that was computed from a float."""
    name = name_of(op)
    if name in DOMAINS or "assert" in name:
        return True
    if op.is_view or torch.Tag.pointwise in op.tags or any(word in name for word in _ONLY_ON_GPUS):
        return False
    return len(tensors) + ("repeat" in name) > 1 and any(each.dtype in (torch.int32, torch.int64) for each in tensors)
