"""Prints the loop IR's types, constants, operations and indices as Triton expressions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from firesteel.loops import ir
from firesteel.loops.ir import HALVES
from firesteel.loops.ir import index as ix

BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
SIGNS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
AS_LOGICAL = {"add": "or", "mul": "and", "min": "and", "max": "or"}  # on bools

FOR_ALL = {op: f"{{0}} {sign} {{1}}" for op, sign in SIGNS.items()}
FOR_ALL |= {"abs": "tl.abs({0})", "where": "tl.where({0}, {1}, {2})"}
FOR_BOOLS = {**FOR_ALL, "not": "{0} == 0", **{op: FOR_ALL[logical] for op, logical in AS_LOGICAL.items()}}
FOR_INTEGERS = {
    **FOR_ALL,
    "neg": "-{0}",
    "not": "~{0}",
    "div": "library.divide({0}, {1})",
    "rem": "library.remainder({0}, {1})",
    "min": "tl.minimum({0}, {1})",
    "max": "tl.maximum({0}, {1})",
    "fma": "{0} * {1} + {2}",
}
BINARY_MATH = {"pow", "hypot", "nextafter", "atan2", "copysign"}
# Triton's own exp, sqrt and `/` approximate. libdevice is what eager's CUDA kernels call.
FOR_DOUBLES = {
    **FOR_ALL,
    **{op: f"libdevice.{op}({{0}})" for op in ir.VECTOR_MATH | ir.LIBRARY_MATH | {"floor", "ceil", "trunc"}},
    **{op: f"libdevice.{op}({{0}}, {{1}})" for op in BINARY_MATH},
    "neg": "{0} * -1.0",  # `-x` is `0 - x`, which has the wrong zero
    "div": "{0} / {1}",
    "rem": "libdevice.fmod({0}, {1})",
    "round": "libdevice.rint({0})",
    "sqrt": "tl.sqrt({0})",
    "fma": "tl.fma({0}, {1}, {2})",
    "min": "library.minimum({0}, {1})",
    "max": "library.maximum({0}, {1})",
}
FOR_FLOATS = {**FOR_DOUBLES, "div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}
TABLES = {torch.bool: FOR_BOOLS, torch.float32: FOR_FLOATS, torch.float64: FOR_DOUBLES}


def type_of(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch", "tl")


def constant(value: bool | int | float, dtype: torch.dtype, shape: str) -> str:
    survives_as_literal = math.isfinite(value) and (value != 0 or math.copysign(1, value) > 0)
    if dtype in HALVES or (dtype.is_floating_point and not survives_as_literal):
        bits = torch.tensor(value, dtype=dtype, device="cpu").view(BITS[dtype.itemsize])
        return f"{constant(bits.item(), bits.dtype, shape)}.to({type_of(dtype)}, bitcast=True)"
    return f"tl.full({shape}, {float(value) if dtype.is_floating_point else int(value)}, {type_of(dtype)})"


def apply(op: str, operands: Sequence[str], source: torch.dtype, result: torch.dtype) -> str:
    """Print an operation. `source` is the dtype of the last operand."""
    if op == "cast":
        return cast(operands[0], source, result)
    if op == "bitcast":
        return f"{operands[0]}.to({type_of(result)}, bitcast=True)"
    return TABLES.get(source, FOR_INTEGERS)[op].format(*operands)


def cast(text: str, source: torch.dtype, result: torch.dtype) -> str:
    if source == result:
        return text
    if result == torch.bool:
        return f"{text} != 0"
    if source.is_floating_point and not result.is_floating_point and result.itemsize < 4:
        text += ".to(tl.int64)"  # and then wrap, as eager does
    return f"{text}.to({type_of(result)})"


def combine(how: ir.Combine, dtype: torch.dtype, first: str, second: str) -> str:
    if dtype not in HALVES:
        return apply(how, (first, second), dtype, dtype)
    wide = combine(how, torch.float32, *(cast(each, dtype, torch.float32) for each in (first, second)))
    return cast(f"({wide})", torch.float32, dtype)


def fold(how: ir.Combine, dtype: torch.dtype, block: str) -> str:
    """Combine each row of a block into a column of one."""
    if dtype == torch.bool:
        return f"{fold('min' if how in ('and', 'min', 'mul') else 'max', torch.int32, f'{block}.to(tl.int32)')} != 0"
    if how == "mul":
        return f"tl.reduce({block}, 1, library.multiply)[:, None]"
    if how != "add" and dtype.is_floating_point:
        return f"library.row_{how}({block})"
    return f"tl.{'sum' if how == 'add' else how}({block}, 1)[:, None].to({type_of(dtype)})"


def scan(how: ir.Combine, dtype: torch.dtype, block: str) -> str:
    if dtype == torch.bool:
        return f"({scan('min' if how in ('and', 'min', 'mul') else 'max', torch.int32, f'{block}.to(tl.int32)')} != 0)"
    if how in ("add", "mul"):
        return f"tl.{'cumsum' if how == 'add' else 'cumprod'}({block}, 1).to({type_of(dtype)})"
    return f"tl.associative_scan({block}, 1, library.{how}imum)"


def atomic(how: ir.Combine | None, dtype: torch.dtype) -> str | None:
    """Name the function that merges a value into memory, if the GPU has one with the IR's meaning."""
    is_word = dtype in (torch.int32, torch.int64)
    if (how == "add" and (is_word or dtype.is_floating_point)) or (how in ("min", "max") and is_word):
        return f"tl.atomic_{how}"
    return None


def index(expression: ix.Index) -> str:
    match expression:
        case int():
            return str(expression)
        case ix.Symbol(name):
            return name
        case ix.Minimum(left, right) | ix.Maximum(left, right):
            return f"tl.{type(expression).__name__.lower()}({index(left)}, {index(right)})"
        case ix.Quotient(left, right) | ix.Remainder(left, right):
            is_quotient = isinstance(expression, ix.Quotient)
            if ix.at_most(0, left) and ix.at_most(0, right):
                return f"({grouped(left)} {'//' if is_quotient else '%'} {grouped(right)})"
            return f"library.floor_{'divide' if is_quotient else 'remainder'}({index(left)}, {index(right)})"
    products = ([str(c)] * (c != 1 or not atoms) + [index(atom) for atom in atoms] for atoms, c in expression.terms)
    return " + ".join("*".join(factors) for factors in products).replace("+ -", "- ")


def grouped(expression: ix.Index) -> str:
    return f"({index(expression)})" if isinstance(expression, ix.Sum) else index(expression)
