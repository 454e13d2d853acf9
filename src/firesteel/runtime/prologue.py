"""The constants of a frozen graph, as steps that make them from its weights.

The disk cache holds the steps and never a weight, and a warm start runs them. Graphs of one model, such as a prompt's
and a decoder's, share each constant that they make by the same steps.
"""

from __future__ import annotations

import functools
import hashlib
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firesteel.platform import address_of, current_platform
from firesteel.platform.interface import HUGE_PAGE
from firesteel.support.source import execute
from firesteel.support.strides import span
from firesteel.support.trees import leaves
from firesteel.torch_api import unsafe
from firesteel.torch_api.dispatch_modes import bypassing_modes

ALIGNMENT = 64  # bytes, a cache line
WORTH_A_MAPPING = 256 << 10  # bytes
MAPPING = 64 << 20  # bytes; the part that is never written costs nothing

Key = bytes  # equal keys mean equal values


class Weight(NamedTuple):
    position: int  # among the frozen weights


class Result(NamedTuple):
    step: int
    item: int  # among the tensors that the step returns


class Step(NamedTuple):
    source: bytes  # defines `run(*operands)`. Equal layers have equal sources, which the cache stores once
    operands: tuple[Weight | Result | Tensor, ...]
    is_packed: bool  # its result is read from end to end in each call, so it goes into huge pages


def is_readable(weight: Tensor) -> bool:
    """Whether all of a weight lies in the host's memory, as that of a released storage does not."""
    end = (weight.storage_offset() + span(weight.shape, weight.stride())) * weight.itemsize
    return not weight.numel() or (weight.is_cpu and weight.data_ptr() != 0 and end <= weight.untyped_storage().nbytes())


def checksum_of(weight: Tensor) -> str:
    """Describe all that a step could read of a weight."""
    held = weight.data  # should another thread replace it
    length = span(held.shape, held.stride()) * held.itemsize
    content = zlib.crc32(unsafe.window(held.data_ptr(), length)) if length else 0
    return f"{held.dtype} {tuple(held.shape)} {held.stride()} {held.storage_offset()} {content}"


def key_of(*parts: object) -> Key:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).digest()


def weight_key(weight: Tensor, checksum: str) -> Key:
    return key_of(weight.data_ptr(), weight._version, checksum)


def literal_key(tensor: Tensor) -> Key:
    content = unsafe.read_data(tensor, span(tensor.shape, tensor.stride()) * tensor.itemsize)
    return key_of(tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), content)


def step_key(source: bytes, operands: Sequence[Key], is_packed: bool) -> Key:
    return key_of(source, operands, is_packed)


# A WeakValueDictionary runs Python as an entry dies, and so could drop an interrupt.
_shared: dict[Key, weakref.ref[Tensor]] = {}
_packed: dict[Key, tuple[weakref.ref[Tensor], Callable[[Tensor], Tensor]]] = {}


def find(key: Key) -> Tensor | None:
    """Return a constant that this process still has, as it is or packed."""
    if (reference := _shared.get(key)) and (tensor := reference()) is not None:
        return tensor
    if (entry := _packed.get(key)) and (packed := entry[0]()) is not None:
        return share(key, entry[1](packed))
    return None


def share(key: Key, tensor: Tensor) -> Tensor:
    _shared[key] = weakref.ref(tensor, functools.partial(_shared.pop, key))
    return tensor


def share_packed(key: Key, packed: Tensor, unpack: Callable[[Tensor], Tensor]) -> None:
    _packed[key] = weakref.ref(packed, functools.partial(_packed.pop, key)), unpack


def run_prologue(
    steps: Sequence[Step], wanted: Sequence[Weight | Result], weights: Sequence[Tensor], checksums: Sequence[str]
) -> list[Tensor]:
    """Run the steps that `wanted` need, but for those whose results this process already has."""
    weight_keys = list(map(weight_key, weights, checksums))
    keys: list[Key] = []

    def operand_key(operand: Weight | Result | Tensor) -> Key:
        if isinstance(operand, Result):
            return key_of(keys[operand.step], operand.item)
        return weight_keys[operand.position] if isinstance(operand, Weight) else literal_key(operand)

    for source, operands, is_packed in steps:
        keys.append(step_key(source, list(map(operand_key, operands)), is_packed))

    values: dict[Result, Tensor] = {}
    readers: Counter[Result] = Counter()
    needed: set[int] = set()
    pending: list[Weight | Result | Tensor] = list(wanted)

    def take(operand: Weight | Result | Tensor) -> Tensor:
        if not isinstance(operand, Result):
            return weights[operand.position].detach() if isinstance(operand, Weight) else operand
        readers[operand] -= 1
        return values[operand] if readers[operand] else values.pop(operand)

    pages = HugePages()
    with bypassing_modes(), torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        while pending:
            if isinstance(result := pending.pop(), Result):
                readers[result] += 1
                if (found := find(operand_key(result))) is not None:
                    values[result] = found
                elif result.step not in needed:
                    needed.add(result.step)
                    pending += steps[result.step].operands
        for at in sorted(needed):
            source, operands, is_packed = steps[at]
            for item, tensor in enumerate(leaves(_function(source)(*map(take, operands)), Tensor)):
                if readers[result := Result(at, item)] and result not in values:
                    values[result] = share(operand_key(result), pages.copy_of(tensor) if is_packed else tensor)
        return list(map(take, wanted))


@functools.lru_cache(maxsize=256)
def _function(source: bytes) -> Callable[..., Any]:
    run: Callable[..., Any] = execute(source.decode(), "prologue", {})["run"]
    return run


class HugePages:
    """Memory for packed operands, in which each small page would be a TLB miss."""

    _free = memoryview(b"")

    def copy_of(self, tensor: Tensor) -> Tensor:
        size = -(-tensor.numel() * tensor.itemsize // ALIGNMENT) * ALIGNMENT
        if size > len(self._free):
            if size < WORTH_A_MAPPING:
                return tensor.clone(memory_format=torch.contiguous_format)
            memory = current_platform().map_memory(max(size, MAPPING) + HUGE_PAGE, huge_pages=True)
            self._free = memoryview(memory)[-address_of(memory) % HUGE_PAGE :]
        piece, self._free = self._free[:size], self._free[size:]
        return torch.frombuffer(piece, dtype=tensor.dtype, count=tensor.numel()).view(tensor.shape).copy_(tensor)
