"""Writes the weights as a safetensors file that kernels can read where it is mapped.

The format allows no gaps, so a tensor whose size is no multiple of the alignment is followed by one of padding. A
library never parses the header: it knows each offset, and looks only at the signature with which the header starts.
"""

from __future__ import annotations

import ctypes
import hashlib
import json
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from firesteel.exporting.library import abi, checksum
from firesteel.exporting.library.containers.shared_library import PAGE, WORD, aligned
from firesteel.exporting.program import ALIGNMENT

# The signature is these pieces, with the format's number and the weights' id between them.
BEFORE_FORMAT, BEFORE_ID = '{"__metadata__":{"firesteel_format":"', '","firesteel_weights":"'
ID_CHARACTERS = 32
SIGNATURE_BYTES = len(f"{BEFORE_FORMAT}{abi.FORMAT}{BEFORE_ID}") + ID_CHARACTERS

BLOCK_BYTES = 2 << 20  # of each write, which lets Linux keep the file on huge pages
DTYPE_NAMES = (
    {torch.bool: "BOOL", torch.uint8: "U8", torch.uint16: "U16", torch.uint32: "U32", torch.uint64: "U64"}
    | {torch.int8: "I8", torch.int16: "I16", torch.int32: "I32", torch.int64: "I64"}
    | {torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32", torch.float64: "F64"}
)


class WeightsFile(NamedTuple):
    id: str
    size: int
    checksum: int
    offsets: list[int]  # of the tensors

    @property
    def signature(self) -> str:
        return _signature(self.id)


def write(path: Path, tensors: Sequence[tuple[str, torch.Tensor]]) -> WeightsFile:
    entries: dict[str, object] = {}
    pieces: list[torch.Tensor] = []
    offsets: list[int] = []
    size = 0

    def add(name: str, tensor: torch.Tensor) -> None:
        nonlocal size
        name = name.encode(errors="backslashreplace").decode()
        while name in entries or name == "__metadata__":
            name += "_"
        data = bytes_of(tensor)
        is_known = tensor.dtype in DTYPE_NAMES  # others are stored as their bytes
        dtype, shape = (tensor.dtype, tensor.shape) if is_known else (torch.uint8, (*tensor.shape, tensor.itemsize))
        entries[name] = {"dtype": DTYPE_NAMES[dtype], "shape": shape, "data_offsets": (size, size + len(data))}
        pieces.append(data)
        size += len(data)

    for name, tensor in tensors:
        offsets.append(size)
        add(name, tensor)
        if size % ALIGNMENT:
            add(f"{name}.padding", torch.zeros(-size % ALIGNMENT, dtype=torch.uint8, device="cpu"))

    layout = json.dumps(entries, separators=(",", ":"))
    start = len(_header("0" * ID_CHARACTERS, layout))
    data_sum = _checksum(pieces, start)
    id_ = hashlib.blake2b(f"{layout} {data_sum}".encode(), digest_size=ID_CHARACTERS // 2).hexdigest()
    header = _header(id_, layout)
    with open(path, "wb") as file:
        for block in _blocks([header, *pieces]):
            file.write((ctypes.c_char * len(block)).from_address(block.data_ptr()))
    total = (_checksum([header], 0) + data_sum) % 2**64
    return WeightsFile(id_, start + size, total, [start + offset for offset in offsets])


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu") if not tensor.numel() else tensor.detach()
    return flat.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _signature(id_: str) -> str:
    return f"{BEFORE_FORMAT}{abi.FORMAT}{BEFORE_ID}{id_}"


def _header(id_: str, layout: str) -> torch.Tensor:
    """Give the header after its length, with spaces up to the end of a page."""
    text = _signature(id_) + '"}' + ("}" if layout == "{}" else f",{layout[1:]}")
    text = text.ljust(aligned(WORD + len(text), PAGE) - WORD)
    return torch.frombuffer(bytearray(struct.pack("<Q", len(text)) + text.encode()), dtype=torch.uint8)


def _checksum(pieces: Sequence[torch.Tensor], start: int) -> int:
    blocks = enumerate(_blocks(pieces))
    return sum(checksum.of_words(each.view(torch.int64), (start + at * BLOCK_BYTES) // WORD) for at, each in blocks)


def _blocks(pieces: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Join bytes, and cut them into blocks. Each takes the place of the last."""
    block, filled = torch.empty(BLOCK_BYTES, dtype=torch.uint8, device="cpu"), 0
    for piece in pieces:
        while count := min(len(piece), BLOCK_BYTES - filled):
            block[filled : filled + count], piece = piece[:count], piece[count:]
            filled = (filled + count) % BLOCK_BYTES
            if not filled:
                yield block
    yield block[:filled]
