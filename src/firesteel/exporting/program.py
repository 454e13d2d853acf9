"""`ExportedProgram`: a compiled model as one value, from which an export's files are written.

Its native code has one entry for each instruction set:

    int64_t firesteel_body(const struct firesteel_context *context, const int64_t *sizes, void **inputs,
                           void **outputs, void **states, void **weights, char *workspace);

`runtime/cpu/abi.py` declares the context, whose `image` is where that variant's image is mapped. The arrays follow the
order of the program's fields. Tensors are contiguous, and no output or state overlaps another tensor. The body trusts
its caller for all that, and for the ranges and conditions of the sizes. It only reads inputs and weights, never pauses,
and returns `RunStatus.DONE`, or `RunStatus.CHECK_FAILED` with the states as they were.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

from firesteel.llvm.machine import Machine
from firesteel.loops.ir import index as ix
from firesteel.platform import Image
from firesteel.support.records import record

BODY = "firesteel_body"
THREADS = "threads"  # the symbol, in `workspace_bytes`, for the context's `max_threads`
ALIGNMENT = 64  # of the workspace and of each weight. Other tensors need only their elements'
LARGEST_SIZE = 2**31 - 1  # where a mark gives no limit


@record
class Size:
    """A size that a call chooses. It is the whole of one input's dimension, at least."""

    name: str  # of its symbol in index expressions: an identifier
    low: int
    high: int  # inclusive


@record
class Condition:
    """What sizes must satisfy beside their ranges: that `margin` is not negative."""

    margin: ix.Index
    text: str  # the same for people, as in `s0 % 2 == 0 (model.py:41 in forward)`


@record
class Port:
    name: str  # the user's text, of any characters. No two inputs, outputs or states have the same
    dtype: torch.dtype
    sizes: tuple[ix.Index, ...]


@record(eq=False)
class State:
    """A tensor of static sizes that calls write in place."""

    port: Port
    initial: torch.Tensor


@record
class Variant:
    machine: Machine  # a processor must have all its features
    image: Image  # which exports BODY
    workspace_bytes: ix.Index


@record(eq=False)
class ExportedProgram:
    name: str  # of the model's class or function
    sizes: tuple[Size, ...]
    conditions: tuple[Condition, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    states: tuple[State, ...]
    weights: Mapping[str, torch.Tensor]  # contiguous, and packed for every variant alike
    variants: tuple[Variant, ...]  # the fastest first
    checks: tuple[str, ...] = ()  # the user's lines at which a check may fail, as that of an index does
