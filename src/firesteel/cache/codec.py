"""Serializes plain values, and seals them under a secret. Nothing is pickled.

Plain values are None, bools, numbers, strings, bytes, dtypes and small tensors; tuples, lists, dicts and sets of
them; and the runtime's own dataclasses, named tuples and enums, such as `Artifact`. Each comes back with its type.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import importlib
import io
import json
import math
import os
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firesteel.support.interrupts import synchronous
from firesteel.support.strides import flat_view, span
from firesteel.torch_api.unsafe import read_data, write_data

LARGEST_TENSOR = 1 << 16  # bytes; a literal of the program fits, and what is larger may well be a weight
# Where records may be defined. A warm start imports these anyway.
RECORD_HOMES = tuple(f"firesteel.{at}." for at in ("runtime", "guards", "platform", "support.lines", "report.journal"))


class UnportableError(Exception):
    """A value means something only in this process."""


def encode(value: object) -> tuple[bytes, list[bytes]]:
    """Return JSON, in which each object is `{tag: content}`, and the distinct blobs that it refers to by position."""
    blobs: dict[bytes, int] = {}

    def walk(value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            return [walk(item) for item in value]
        if kind is bytes:
            return {"bytes": blobs.setdefault(value, len(blobs))}
        tag, content = _tagged(value)
        return {tag: walk(content)}

    try:
        return json.dumps(walk(value), separators=(",", ":")).encode(), list(blobs)
    except synchronous(ValueError, RecursionError) as error:  # an int of thousands of digits, or a cycle
        raise UnportableError(str(error)) from None


def decode(text: bytes, blobs: Sequence[bytes]) -> Any:
    builders = {**_BUILDERS, "bytes": blobs.__getitem__}

    def build(tagged: dict[str, Any]) -> Any:
        ((tag, content),) = tagged.items()
        return builders[tag](content)

    return json.loads(text, object_hook=build)


def _tagged(value: Any) -> tuple[str, Any]:
    kind = type(value)
    if kind in (tuple, set, frozenset):
        return kind.__name__, list(value)
    if kind is dict:
        return "dict", [[key, item] for key, item in value.items()]
    if kind is float:
        return "float", struct.pack("d", value).hex()
    if kind is complex:
        return "complex", [value.real, value.imag]
    if kind is torch.dtype:
        return "dtype", str(value).removeprefix("torch.")
    if kind is torch.Tensor:
        return "tensor", _tensor_fields(value)
    if not _is_record(kind):
        raise UnportableError(f"it holds a {kind.__qualname__}")
    if live := getattr(value, "live", None):
        raise UnportableError(f"it refers to objects of this process: {', '.join(map(str, live))}")
    if isinstance(value, enum.Enum):
        fields = {"value": value.value}
    elif isinstance(value, tuple):
        fields = dict(zip(kind._fields, value))
    else:
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    return "record", [kind.__module__, kind.__qualname__, fields]


def _is_record(kind: Any) -> bool:
    if not f"{kind.__module__}.".startswith(RECORD_HOMES) or not kind.__qualname__.isidentifier():
        return False
    return dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum) or hasattr(kind, "_fields")


def _build_record(module: str, name: str, fields: dict[str, Any]) -> Any:
    kind = getattr(importlib.import_module(module), name) if f"{module}.".startswith(RECORD_HOMES) else object
    if not _is_record(kind):
        raise ValueError(f"{module}.{name} is not one of the runtime's records")
    return kind(**fields)


def _tensor_fields(tensor: torch.Tensor) -> list[Any]:
    is_odd = tensor.is_quantized or tensor.is_nested or tensor.requires_grad or tensor.is_conj() or tensor.is_neg()
    if is_odd or tensor.layout is not torch.strided or not (tensor.is_cpu or tensor.is_cuda):
        raise UnportableError("it holds a tensor that is not plain data on the CPU or on CUDA")
    if (length := span(tensor.shape, tensor.stride()) * tensor.element_size()) > LARGEST_TENSOR:
        raise UnportableError(f"it holds a tensor of {length:,} bytes, and weights are never stored")
    data = read_data(tensor if tensor.is_cpu else flat_view(tensor).cpu(), length)
    return [tensor.dtype, list(tensor.shape), list(tensor.stride()), data, str(tensor.device)]


def _build_tensor(dtype: torch.dtype, sizes: list[int], strides: list[int], data: bytes, device: str) -> torch.Tensor:
    # It outlives the call that loads it, so it takes on none of that call's modes.
    with torch.inference_mode(False):
        tensor = torch.empty_strided(sizes, strides, dtype=dtype, device="cpu")
        if type(tensor) is not torch.Tensor or tensor.untyped_storage().nbytes() != len(data):
            raise ValueError("a tensor's bytes do not fit its shape")
        write_data(tensor, data)
        return tensor if device == "cpu" else flat_view(tensor).to(device).as_strided(sizes, strides)


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
    "float": lambda bits: struct.unpack("d", bytes.fromhex(bits))[0],
    "complex": lambda parts: complex(*parts),
    "dtype": lambda name: getattr(torch, name),
    "tensor": lambda parts: _build_tensor(*parts),
    "record": lambda parts: _build_record(*parts),
}


# Sealing. The standard library has no cipher, so SHAKE-128 of the secret and a random nonce serves as the key stream,
# whose first bytes show whether a secret is the right one. An entry's checksum finds damage before this runs.

NONCE_BYTES = PROOF_BYTES = 16


class WrongSecretError(Exception):
    """The value was sealed under another secret."""


def seal(value: object, secret: bytes) -> bytes:
    """Encrypt a plain value, so that it tells no more than a digest of the secret would."""
    text, blobs = encode(value)
    lengths = json.dumps([len(part) for part in (text, *blobs)]).encode()
    nonce = os.urandom(NONCE_BYTES)
    packed = zlib.compress(b"".join([lengths, b"\n", text, *blobs]), level=1)  # unpacking is quicker than unmasking
    return nonce + _masked(bytes(PROOF_BYTES) + packed, nonce + secret)


def unseal(sealed: bytes, secret: bytes) -> Any:
    key, content = sealed[:NONCE_BYTES] + secret, sealed[NONCE_BYTES:]
    if any(_masked(content[:PROOF_BYTES], key)):
        raise WrongSecretError
    stream = io.BytesIO(zlib.decompress(_masked(content, key)[PROOF_BYTES:]))
    text, *blobs = [stream.read(length) for length in json.loads(stream.readline())]
    return decode(text, blobs)


def _masked(data: bytes, key: bytes) -> bytes:
    mask = hashlib.shake_128(key).digest(len(data))
    return (int.from_bytes(data, "little") ^ int.from_bytes(mask, "little")).to_bytes(len(data), "little")
