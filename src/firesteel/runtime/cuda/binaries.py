"""Compiles Triton functions to machine code, once for a process and for the disk cache.

Triton is imported only on a miss.
"""

from __future__ import annotations

import functools
import hashlib
import linecache
import re
from typing import Any, NamedTuple

import torch

from firesteel.cache import store
from firesteel.report.counters import timed
from firesteel.runtime.cuda import driver
from firesteel.runtime.cuda.blocks import LaunchConfig
from firesteel.runtime.cuda.driver import Binary, LaunchError
from firesteel.support.interrupts import synchronous

ALIGNMENT = 16  # a kernel is specialized on whether each address and integer is a multiple of it
# As in the IR, nothing is fused into a multiply-add, and subnormal numbers are kept.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
HEADER = """import triton
import triton.language as tl
from triton.language.extra import libdevice

from firesteel.runtime.cuda import library


@triton.jit
"""
POINTER_TYPES = {
    torch.bool: "*i1", torch.uint8: "*u8", torch.int8: "*i8", torch.int16: "*i16", torch.int32: "*i32",
    torch.int64: "*i64", torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32",
    torch.float64: "*fp64",
}  # fmt: skip


class Specialization(NamedTuple):
    """All that a kernel's machine code depends on, but for the GPU."""

    source: str  # of one function
    parameters: tuple[torch.dtype | None, ...]  # what each one points to, or None for an int64
    are_aligned: tuple[bool, ...]
    config: LaunchConfig
    has_wide_indices: bool

    def constants(self) -> dict[str, Any]:
        import triton.language as tl

        x_block, r_block, splits, _ = self.config
        return {"X": x_block, "R": r_block, "S": splits, "INDEX": tl.int64 if self.has_wide_indices else tl.int32}


@functools.cache
def load(kernel: Specialization, device: torch.device) -> driver.Launch:
    return driver.load(binary_of(kernel, driver.capability(device)), device, len(kernel.parameters))


def binary_of(kernel: Specialization, capability: int) -> Binary:
    key = repr((kernel, capability))
    if (binary := store.get("cubin", key, label="a GPU kernel")) is None:
        try:
            with timed("triton"):
                binary = _compile(kernel, capability)
        except synchronous(Exception) as error:
            raise LaunchError(f"Triton could not compile a kernel: {error}") from error
        store.put("cubin", key, binary, label="a GPU kernel")
    return binary


def function_of(source: str) -> Any:
    """Define a Triton function. Triton reads its text back through `linecache`."""
    text = HEADER + source
    name = f"firesteel_kernel_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    linecache.cache[f"{name}.py"] = len(text), None, text.splitlines(keepends=True), f"{name}.py"
    namespace: dict[str, Any] = {"__name__": name}
    exec(compile(text, f"{name}.py", "exec", dont_inherit=True), namespace)
    return namespace.popitem()[1]


def _compile(kernel: Specialization, capability: int) -> Binary:
    import triton
    from triton.backends.compiler import GPUTarget

    function, constants = function_of(kernel.source), kernel.constants()
    types = ["i64" if each is None else POINTER_TYPES[each] for each in kernel.parameters]
    signature = dict(zip(function.arg_names, types)) | dict.fromkeys(constants, "constexpr")
    hints = {(at,): [["tt.divisibility", ALIGNMENT]] for at, is_aligned in enumerate(kernel.are_aligned) if is_aligned}
    compiled = triton.compile(
        triton.compiler.ASTSource(function, signature, constants, hints),
        GPUTarget("cuda", capability, driver.WARP),
        {**OPTIONS, "num_warps": kernel.config.warps},
    )
    metadata = compiled.metadata
    declared = len(re.findall(rf"\.param .* {metadata.name}_param_\d+", compiled.asm["ptx"]))
    has_scratch = metadata.global_scratch_size or metadata.profile_scratch_size
    if has_scratch or not 0 <= declared - len(types) <= driver.TRITONS_PARAMETERS:
        raise NotImplementedError("its parameters are not those that firesteel passes")
    return Binary(compiled.asm["cubin"], metadata.name, metadata.num_warps, metadata.shared)
