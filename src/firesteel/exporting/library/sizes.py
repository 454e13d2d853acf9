"""The functions that differ from one export to the next: those that compute with its symbolic sizes.

int resolve(const firesteel_tensor *inputs, int64_t *sizes, int64_t *output_shapes);
int64_t workspace_bytes(const int64_t *sizes, int64_t threads);  // one for each variant
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping

from torch import float64, int64, uint8

from firesteel.exporting.library import abi
from firesteel.exporting.library.abi import Status
from firesteel.exporting.library.builder import Function, LibraryBuilder
from firesteel.exporting.library.services.interface import text
from firesteel.exporting.program import THREADS, ExportedProgram, Port, Variant
from firesteel.llvm.ir_builder import Operand
from firesteel.llvm.ssa import SSAValue
from firesteel.loops.ir import index as ix
from firesteel.targets.cpu.indices import emit_index

LARGEST = 2.0**60  # no machine has as many bytes
TOO_LARGE = -1  # in place of a workspace's bytes


def _value(b: LibraryBuilder, index: ix.Index, symbols: Mapping[str, SSAValue]) -> SSAValue:
    return b.value(emit_index(b, index, lambda symbol: symbols[symbol.name]))


def _may_overflow(b: LibraryBuilder, indices: Iterable[ix.Index], symbols: Mapping[str, SSAValue]) -> SSAValue:
    """Bound each term of the expressions and of their operands, in floating point. The innermost to wrap shows."""
    bound = b.value(0.0, float64)
    for monomial, coefficient in dict.fromkeys(term for index in indices for term in ix.nested_terms(index)):
        factors = (abs(_value(b, atom, symbols).to(float64)) for atom in monomial)
        bound += functools.reduce(operator.mul, factors, b.value(float(abs(coefficient)), float64))
    return bound > LARGEST


def _bytes_of(port: Port) -> ix.Index:
    return ix.product(port.sizes) * port.dtype.itemsize


def resolver(program: ExportedProgram) -> Function:
    """The caller has checked each input's rank, and each of its sizes against the port's own range."""

    def resolve(b: LibraryBuilder) -> SSAValue:
        inputs, sizes, shapes = (b.pointer_parameter(int64) for _ in range(3))
        ports = b.description().pointer("inputs")
        name_of = lambda number: b.struct(abi.Port, ports, number, abi.PORT_WORDS).pointer("name", uint8)
        actual = lambda number, axis: b.load(b.struct(abi.Tensor, inputs, number, abi.TENSOR_WORDS).end + axis)
        dimensions = {
            (at, axis): size for at, port in enumerate(program.inputs) for axis, size in enumerate(port.sizes)
        }
        sources = {size.name: place for place, size in reversed(dimensions.items()) if isinstance(size, ix.Symbol)}
        symbols = {size.name: actual(*sources[size.name]) for size in program.sizes}
        for at, value in enumerate(symbols.values()):
            b.store(sizes + at, value)

        # The sizes' names and the conditions are the user's text, so they are arguments and never part of a format.
        known = ", ".join(["{} = {}"] * len(symbols))
        values: list[Operand] = [each for name, value in symbols.items() for each in (text(b, name), value)]
        used = [size for port in (*program.inputs, *program.outputs) for size in (*port.sizes, _bytes_of(port))]
        used += [condition.margin for condition in program.conditions]
        message = f"the sizes are too large for any memory: {known}"
        b.fail_if(_may_overflow(b, used, symbols), Status.BAD_SHAPE, message, *values)

        for (number, axis), size in dimensions.items():
            if isinstance(size, int) or (isinstance(size, ix.Symbol) and sources[size.name] == (number, axis)):
                continue
            given, wanted = actual(number, axis), _value(b, size, symbols)
            message = "input '{}' has size {} in dimension {}, which must be {}"
            reason: list[Operand]
            if isinstance(size, ix.Symbol):
                source, its_axis = sources[size.name]
                message, reason = message + ", as in dimension {} of input '{}'", [its_axis, name_of(source)]
            else:
                message, reason = f"{message}: that is {{}}, where {known}", [text(b, str(size)), *values]
            b.fail_if(given.ne(wanted), Status.BAD_SHAPE, message, name_of(number), given, axis, wanted, *reason)
        for condition in program.conditions:
            margin, message = _value(b, condition.margin, symbols), f"the sizes are {known}, and the model needs that"
            b.fail_if(margin < 0, Status.BAD_SHAPE, message + " {}", *values, text(b, condition.text))
        for number, port in enumerate(program.outputs):
            for axis, size in enumerate(port.sizes):
                b.store(shapes + (number * abi.MAX_RANK + axis), _value(b, size, symbols))
        return b.status(Status.OK)

    return Function(resolve)


def workspace_sizer(program: ExportedProgram, variant: Variant) -> Function:
    def workspace_bytes(b: LibraryBuilder) -> SSAValue:
        sizes, threads = b.pointer_parameter(int64), b.parameter()
        symbols = {size.name: b.load(sizes + at) for at, size in enumerate(program.sizes)}
        symbols[THREADS], size = threads, variant.workspace_bytes
        return b.select(_may_overflow(b, [size], symbols), TOO_LARGE, b.max(_value(b, size, symbols), 0))

    return Function(workspace_bytes)
