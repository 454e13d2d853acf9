"""The C API's structs and numbers, as `templates/header.h.jinja` declares them, and the library's own structs.

Each field is 8 bytes wide. What the header shows is part of the format, and changes only with FORMAT.
"""

from __future__ import annotations

import enum
from typing import NamedTuple, TypeAlias

import torch

from firesteel.exporting.library.containers.shared_library import Address

FORMAT = 1
MAX_RANK = 16
MANIFEST_FILE, WEIGHTS_FILE = "manifest.json", "weights.safetensors"

# A dtype's code is its position here, counted from 1, so that a tensor whose dtype has not been set is refused.
DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32),
    *(torch.uint64, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
)
DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES, 1)}

Word: TypeAlias = int | Address


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Status(enum.IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    BAD_DTYPE = 2
    BAD_SHAPE = 3
    CHECK_FAILED = 4
    UNREADABLE_FILE = 5
    BAD_WEIGHTS = 6
    NEWER_FORMAT = 7
    OUT_OF_MEMORY = 8
    UNSUPPORTED_PROCESSOR = 9


class Tensor(NamedTuple):
    """Its shape follows, in MAX_RANK words."""

    data: int
    bytes: int
    dtype: int
    rank: int


class Port(NamedTuple):
    """The least of each size follows, and then the most, in MAX_RANK words each."""

    name: Word
    dtype: int
    rank: int


class Description(NamedTuple):
    format: int
    manifest: Word
    input_count: int
    output_count: int
    state_count: int
    inputs: Word
    outputs: Word
    states: Word


class Options(NamedTuple):
    threads: int
    instruction_set: int
    trust_weights: int


TENSOR_WORDS, PORT_WORDS = len(Tensor._fields) + MAX_RANK, len(Port._fields) + 2 * MAX_RANK


# The rest is private to a library.


class Descriptor(NamedTuple):
    """The start of the constants. It is all that tells the API's code of one export from another's."""

    description: Word
    tag: int  # that a model of this export starts with. A state starts with its complement
    dtypes: Word  # a `DType` for each code
    size_count: int
    resolve: Word  # the function of `sizes.py`
    checks: Word  # the message for a failed check
    variant_count: int
    variants: Word
    instruction_sets: Word  # their names, as one text
    signature: Word  # the start of the weights' header, up to the end of their id
    file_bytes: int
    checksum: int
    weight_count: int
    weight_offsets: Word  # in the file
    state_bytes: int
    state_tensors: Word


class DType(NamedTuple):
    name: Word
    itemsize: int
    alignment: int


class Variant(NamedTuple):
    name: Word
    features: Word  # the bits that it needs of each word of `processors.py`
    image: Word
    body: Word
    workspace_bytes: Word  # the function of `sizes.py`


class StateTensor(NamedTuple):
    offset: int  # in a state
    bytes: int
    initial: int  # the offset of its first value in the weights' file, or 0 for zeros


class Model(NamedTuple):
    """The idle workspaces follow, and then the address of each weight."""

    tag: int
    references: int  # the caller's, one for each state, and one for each call that is running
    variant: int
    threads: int
    pool: int
    weights: int  # where their file is mapped


class State(NamedTuple):
    """Its tensors follow."""

    tag: int
    model: int  # whose weights have the first values
    lock: int  # 0, or the id of the process in which a call has it
