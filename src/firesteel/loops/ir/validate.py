"""The static checker of the loop IR, which runs on every program when strict.

It checks scopes, dtypes, ranks and the order of writes and reads. Addresses, shapes and the arena are checked wherever
they are static, or are static once the scalars have the values that they had while tracing. It reports only what is
sure to be a fault. Each kernel is checked once, however often it is launched.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import torch

from firesteel.errors import CompilerError
from firesteel.loops import ir
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.analysis import blocks, live_ranges, walk, writes
from firesteel.loops.ir.contraction import ATTENTION_OPERANDS, Attention, AttentionGradients, GemmLike, Matmul
from firesteel.support.trees import leaves

BOOL, INTEGERS, FLOATS = frozenset({torch.bool}), frozenset(ir.INTEGERS), frozenset({torch.float32, torch.float64})
NUMBERS = INTEGERS | FLOATS
OPERAND_DTYPES = {
    **dict.fromkeys(ir.ARITHMETIC | ir.DIVISION | ir.EXTREMES | ir.COMPARISONS, NUMBERS),
    **dict.fromkeys(ir.BITWISE, INTEGERS | BOOL),
    **dict.fromkeys(ir.SHIFTS, INTEGERS),
    **dict.fromkeys(ir.EXACT_FLOAT | ir.VECTOR_MATH | ir.LIBRARY_MATH, FLOATS),
}
BINARY = ir.DIVISION | ir.EXTREMES | ir.SHIFTS | ir.COMPARISONS | {"add", "sub", "mul", "and", "or", "xor"}
ARITY = {"fma": 3, **dict.fromkeys(BINARY | {"copysign", "pow", "atan2", "hypot", "nextafter"}, 2)}  # or else 1


class InvalidProgramError(CompilerError):
    """A program breaks a rule of the loop IR."""


def validate(program: ir.Program, scalars: Mapping[str, int] = {}) -> None:
    """Raise `InvalidProgramError` at the first fault. `scalars` has the values of any of them in one real call."""
    _ProgramChecker(program, scalars).run()


def _expect(condition: object, message: str, *details: object) -> None:
    if not condition:
        raise InvalidProgramError(message.format(*details))


def _is_typed(op: str, result: torch.dtype, operands: Sequence[torch.dtype]) -> bool:
    match op, operands:
        case "cast", [source]:
            return torch.float32 in (source, result) or not (source in ir.HALVES or result in ir.HALVES)
        case "bitcast", [source]:
            return source.itemsize == result.itemsize and {source, result} <= NUMBERS
        case "where", [condition, a, b]:
            return condition == torch.bool and a == b == result and result not in ir.HALVES
    if len(operands) != ARITY.get(op, 1) or len(set(operands)) != 1 or operands[0] not in OPERAND_DTYPES.get(op, ()):
        return False
    return result == (torch.bool if op in ir.COMPARISONS else operands[0])


def _combines(combine: ir.Combine | None, dtype: torch.dtype) -> bool:
    return combine is None or dtype in (BOOL if combine in ("and", "or") else NUMBERS)


class _KernelChecker:
    """Checks a kernel, and notes what its launches must provide."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.scalars = dict(kernel.scalars)
        self.defined: dict[int, Sequence[ix.Symbol] | None] = {}  # each value so far, with its serial loop if any
        self.accesses: set[tuple[int, ix.Index]] = set()  # those that have no mask
        self.loaded: set[int] = set()  # the pointers whose old contents matter
        self.kinds: set[type] = set()  # of its statements
        self.check_body(kernel.loops, kernel.body, set(), None)

    def check_body(
        self, loops: Sequence[ix.Symbol], body: Sequence[ir.Statement], scope: set[object], serial: ir.SerialLoop | None
    ) -> None:
        """`scope` has the values and the symbols that are visible."""
        self.check_indices(map(ix.extent_of, loops), set(), "an extent")
        scope.update(loops)
        for statement in body:
            self.kinds.add(type(statement))
            self.check_indices(statement.indices, scope, statement)
            if not isinstance(statement, ir.Reload):
                _expect(scope.issuperset(statement.operands), "{} uses a value that is not in scope", statement)
            _expect(self.is_typed(statement), "{} has the wrong dtypes", statement)
            match statement:
                case ir.SerialLoop():
                    _expect(serial is None, "serial loops are nested")
                    self.check_body(statement.loops, statement.body, set(scope), statement)
                    scope.update(each.result for each in statement.body if isinstance(each, ir.Reduce))
                case ir.IndirectIndex(symbol):
                    _expect(symbol.extent not in (None, 0), "{} has no extent", statement)
                    scope.add(symbol)
                case ir.Store() | ir.Check() | ir.Yield():
                    pass
                case _:
                    self.define(statement, scope, serial)
            if isinstance(statement, ir.Load | ir.Store):
                self.note_access(statement, loops)

    def define(self, statement: ir.Definition, scope: set[object], serial: ir.SerialLoop | None) -> None:
        _expect(statement.result.number not in self.defined, "{} defines a value again", statement)
        if isinstance(statement, ir.Reduce | ir.Scan | ir.Hadamard | ir.Reload):
            _expect(serial, "{} is outside a serial loop", statement)
        if serial and isinstance(statement, ir.Hadamard):
            _expect(ix.extent_of(serial.loops[-1]) % statement.block == 0, "{} has a partial block", statement)
        if serial and isinstance(statement, ir.Reload):
            is_earlier = self.defined.get(statement.source.number) == serial.loops and statement.source not in scope
            _expect(is_earlier, "{} does not reload from an earlier loop over the same variables", statement)
        self.defined[statement.result.number] = serial.loops if serial else None
        if not isinstance(statement, ir.Reduce):
            scope.add(statement.result)

    def note_access(self, access: ir.Load | ir.Store, loops: Sequence[ix.Symbol]) -> None:
        if isinstance(access, ir.Store):
            _expect(self.kernel.pointers[access.pointer].written, "{} writes through a read-only pointer", access)
        if isinstance(access, ir.Load) or access.combine:
            self.loaded.add(access.pointer)
        if access.mask is None and ix.trip_count(loops) != 0:
            self.accesses.add((access.pointer, access.index))

    def check_indices(self, indices: Iterable[ix.Index], scope: set[object], where: object) -> None:
        for symbol in chain.from_iterable(map(ix.symbols_of, indices)):
            is_bound = self.scalars.get(symbol.name) is int if symbol.extent is None else symbol in scope
            _expect(is_bound, "{} uses the unbound symbol {}", where, symbol)

    def is_typed(self, statement: ir.Statement) -> bool:
        match statement:
            case ir.Apply(result, op, operands):
                return _is_typed(op, result.dtype, [operand.dtype for operand in operands])
            case ir.Load(value, pointer, _, mask) | ir.Store(pointer, _, value, mask):
                _expect(0 <= pointer < len(self.kernel.pointers), "{} has no such pointer", statement)
                if isinstance(statement, ir.Store) and not _combines(statement.combine, value.dtype):
                    return False
                return value.dtype == self.kernel.pointers[pointer].dtype and (mask is None or mask.dtype in BOOL)
            case ir.Constant(result) | ir.ContractionResult(result):
                return result.dtype not in ir.HALVES
            case ir.Argument(result, name):
                return result.dtype == torch.float64 and self.scalars.get(name) is float
            case ir.IndexValue(value) | ir.IndirectIndex(_, value):
                return value.dtype == torch.int64
            case ir.InRange(value) | ir.Check(value):
                return value.dtype == torch.bool
            case ir.Reduce(result, combine, value) | ir.Scan(result, combine, value):
                return result.dtype == value.dtype and _combines(combine, value.dtype)
            case ir.Reload(result, source) | ir.Hadamard(result, _, source):
                return result.dtype == source.dtype
        return True


class _ProgramChecker:
    def __init__(self, program: ir.Program, values: Mapping[str, int]) -> None:
        self.program = program
        self.values = values
        self.scalars = dict(each for each in program.inputs if isinstance(each, ir.Scalar))
        self.filled = {each.name for each in program.inputs if isinstance(each, ir.Buffer)} | set(program.constants)
        self.written_inputs = {buffer.name for buffer in program.written}
        self.spans: dict[str, int | None] = {}  # in elements, of each buffer that has been checked
        self.kernels: dict[int, _KernelChecker] = {}  # by `id`, which is cheaper than a kernel's hash
        self.reaches: dict[object, list[tuple[int, int, int]]] = {}

    def run(self) -> None:
        self.check_steps(self.program.steps)
        self.check_host_arguments(self.program.outputs)
        self.check_arena()

    def check_steps(self, steps: Sequence[ir.ProgramStep]) -> None:
        for number, step in enumerate(steps):
            try:
                match step:
                    case ir.Launch():
                        self.check_launch(step)
                    case ir.Contract():
                        self.check_contract(step)
                    case ir.Call():
                        self.check_call(step)
                    case ir.Loop() | ir.WhileLoop() | ir.Branch():
                        self.check_region(step)
            except InvalidProgramError as error:
                raise InvalidProgramError(f"step {number} of the loop IR is invalid: {error}") from None

    def check_region(self, region: ir.Region) -> None:
        """A block's scalars end with it. A loop's addresses are checked in its first iteration."""
        for step in walk([region]):
            _expect(not (isinstance(step, ir.Commit) or getattr(step, "undo", None)), "a region commits or undoes")
        _expect(self.written_inputs.isdisjoint(each.name for each in writes(region)), "a region writes an input")
        scalars, values, before = self.scalars, self.values, set(self.filled)
        filled = set(before)
        for block in blocks(region):
            self.scalars = dict(scalars)
            if isinstance(region, ir.Loop):
                self.check_bound([region.count])
                _expect(ix.at_most(0, region.count), "a loop's count may be negative")
                self.scalars[region.index.name] = int
                self.values = {**values, region.index.name: 0} if self.number(region.count) else {}
            elif isinstance(region, ir.Branch):
                self.filled = set(before)
            self.check_steps(block)
            filled |= self.filled
        self.scalars, self.values, self.filled = scalars, values, filled
        if not isinstance(region, ir.Loop):
            predicate = region.predicate
            self.check_host_arguments(predicate)
            is_bool = predicate.type is bool if isinstance(predicate, ir.Scalar) else predicate.dtype == torch.bool
            _expect(is_bool, "the predicate {} is not a bool", predicate.name)

    def number(self, index: ix.Index) -> int | None:
        value = ix.specialize(index, self.values)
        return value if isinstance(value, int) else None

    def differ(self, a: ix.Index, b: ix.Index) -> bool:
        return a != b and self.number(a - b) not in (0, None)

    def check_bound(self, indices: Iterable[ix.Index]) -> None:
        for symbol in chain.from_iterable(map(ix.symbols_of, indices)):
            _expect(self.scalars.get(symbol.name) in (int, bool), "the symbol {} is unbound", symbol)

    def span(self, sizes: Sequence[ix.Index], strides: Sequence[ix.Index] | None) -> int | None:
        """The number of elements from a layout's first to its last, if it is known."""
        if strides is None:
            return None
        _expect(len(sizes) == len(strides), "the sizes {} and the strides {} differ in rank", sizes, strides)
        if 0 in map(self.number, sizes):
            return 0
        return self.number(sum((size - 1) * stride for size, stride in zip(sizes, strides)) + 1)

    def check_buffer(self, buffer: ir.Buffer, is_read: bool) -> int | None:
        """Return its span."""
        is_given = buffer.storage not in (ir.Storage.ARENA, ir.Storage.FRESH)
        if buffer.name not in self.spans:
            self.spans[buffer.name] = self.span(buffer.sizes, buffer.strides)
            if not is_given:
                self.check_bound((*buffer.sizes, *(buffer.strides or ())))
                self.filled.update([buffer.name] if buffer.undefined or 0 in buffer.sizes else [])
        _expect(buffer.name in self.filled or not (is_read or is_given), "{} is read before it is written", buffer.name)
        return self.spans[buffer.name]

    def write(self, buffer: ir.Buffer) -> None:
        is_writable = buffer.storage is not ir.Storage.INPUT or buffer.name in self.written_inputs
        _expect(is_writable and buffer.storage is not ir.Storage.CONSTANT, "{} must not be written", buffer.name)
        self.filled.add(buffer.name)

    def check_view(self, view: ir.View, is_read: bool) -> None:
        self.check_bound((*view.sizes, *view.strides, view.offset))
        room = self.check_buffer(view.buffer, is_read)
        span, offset = self.span(view.sizes, view.strides), self.number(view.offset)
        if span and offset is not None and room is not None:
            _expect(0 <= offset and offset + span <= room, "a view of {} is out of bounds", view.buffer.name)

    def check_launch(self, launch: ir.Launch, is_epilogue: bool = False) -> None:
        kernel = launch.kernel
        if (checked := self.kernels.get(id(kernel))) is None:
            checked = self.kernels[id(kernel)] = _KernelChecker(kernel)
        misplaced = {ir.SerialLoop} if is_epilogue else {ir.ContractionResult}
        _expect(checked.kinds.isdisjoint(misplaced), "this kind of kernel cannot hold a {.__name__}", *misplaced)
        counts = len(launch.pointers), len(launch.scalars)
        _expect(counts == (len(kernel.pointers), len(kernel.scalars)), "its arguments do not match its kernel's")
        for name, scalar in zip(launch.scalars, kernel.scalars):
            given = self.scalars.get(name)
            _expect(given and (given is float) == (scalar.type is float), "the scalar {} is unbound or mistyped", name)
        spans = []
        for number, ((buffer, offset), parameter) in enumerate(zip(launch.pointers, kernel.pointers)):
            _expect(buffer.dtype == parameter.dtype, "{} has the wrong dtype for its pointer", buffer.name)
            _expect(buffer.strides is not None, "{} has no layout for a kernel to use", buffer.name)
            self.check_bound([offset])
            spans.append(self.check_buffer(buffer, number in checked.loaded))
        for number, least, most in self.reach(checked, launch.scalars):
            buffer, offset = launch.pointers[number]
            if (start := self.number(offset)) is not None and (span := spans[number]) is not None:
                _expect(0 <= start + least and start + most < span, "an access to {} is out of bounds", buffer.name)
        for buffer in writes(launch):
            self.write(buffer)
        if launch.undo:
            self.check_launch(launch.undo)

    def reach(self, checked: _KernelChecker, scalars: tuple[str, ...]) -> list[tuple[int, int, int]]:
        """The pointer, the least index and the greatest one of each affine access that is sure to happen."""
        key = id(checked), scalars
        if key not in self.reaches:
            pairs = zip(checked.kernel.scalars, scalars)
            values = {own.name: self.values[name] for own, name in pairs if name in self.values}
            runs = ix.specialize(ix.trip_count(checked.kernel.loops), values) != 0
            ranges = [(pointer, ix.static_range(index, values)) for pointer, index in checked.accesses if runs]
            self.reaches[key] = [(pointer, *found) for pointer, found in ranges if found]
        return self.reaches[key]

    def check_contract(self, step: ir.Contract) -> None:
        operands = [view for view in step.operands if view]
        for view in operands:
            self.check_view(view, is_read=True)
        if isinstance(step.contraction, GemmLike):
            self.check_gemm(step, step.contraction, operands)
        elif isinstance(step.contraction, Attention | AttentionGradients):
            _expect(all(step.operands[:3]), "attention lacks a query, a key or a value")
            matrices = [view for view in step.operands[:ATTENTION_OPERANDS] if view]
            is_laid_out = all(len(view.sizes) == 4 and view.strides[3] == 1 for view in matrices)
            _expect(is_laid_out, "an operand of attention is not 4-D and contiguous in its last axis")
            query, key, value = (view.sizes for view in operands[:3])
            _expect(not (self.differ(query[3], key[3]) or self.differ(key[2], value[2])), "its operands' sizes differ")
        banded = step.consumer if isinstance(step.consumer, ir.BandedConsumer) else None
        for launch in step.launches[: 1 if banded else None]:
            self.check_launch(launch, is_epilogue=launch is step.epilogue or launch in step.callbacks)
            yields = type(launch.kernel.body[-1]) is ir.Yield if launch.kernel.body else False
            _expect(yields == (launch in step.callbacks), "a callback, and nothing else, ends with a yield")
            _expect(ir.Check not in self.kernels[id(launch.kernel)].kinds, "a contraction must not fail")
        if banded:
            self.check_contract(banded.step)
        for view in step.extras:
            self.check_view(view, is_read=False)
            self.write(view.buffer)

    def check_gemm(self, step: ir.Contract, gemm: GemmLike, operands: Sequence[ir.View]) -> None:
        _expect(len(operands) >= 2 and all(step.operands[:2]), "{} lacks an operand", gemm)
        if isinstance(gemm, Matmul):
            left, right = (view.sizes for view in operands)
            _expect(len(left) == len(right) >= 2, "its operands differ in rank")
            shared = zip((*left[:-2], left[-1]), right[:-1])
            _expect(not any(self.differ(a, b) for a, b in shared), "its operands' sizes differ")
        axes = gemm.axes(*operands)
        factors = operands[:2] if axes.experts or axes.is_ragged else operands
        is_float = all(view.buffer.dtype.is_floating_point for view in factors)
        _expect(axes.codes or is_float, "{} has an integer operand", gemm)
        _expect(not axes.codes or operands[1].buffer.dtype == torch.int8, "the codes of {} are not int8", gemm)
        extents: dict[int, ix.Index] = {}
        for axis in (*axes.batch, *axes.rows, axes.column):
            extents[axis.result] = extents.get(axis.result, 1) * axis.extent
        loops = step.epilogue.kernel.loops if step.epilogue else ()
        _expect(len(loops) == len(extents), "its epilogue has not one loop for each axis of the result")
        for number, loop in enumerate(loops):
            is_wrong = isinstance(loop.extent, int) and self.differ(loop.extent, extents[number])
            _expect(not is_wrong, "its epilogue has the wrong extent for axis {}", number)

    def check_call(self, call: ir.Call) -> None:
        self.check_host_arguments((call.args, call.kwargs))
        self.scalars.update(leaves(call.results, ir.Scalar))
        self.scalars.update((name, int) for name, _, _ in call.measures)
        self.filled.update(buffer.name for buffer in writes(call))

    def check_host_arguments(self, arguments: object) -> None:
        for scalar in leaves(arguments, ir.Scalar):
            _expect(scalar.name in self.scalars, "the scalar {} is unbound", scalar.name)
        for leaf in leaves(arguments):
            if isinstance(leaf, ix.Expr):
                self.check_bound([leaf])
            elif isinstance(leaf, ir.View | ir.Buffer):
                buffer = leaf.buffer if isinstance(leaf, ir.View) else leaf
                _expect(buffer.storage is not ir.Storage.ARENA, "the host sees {}, which is in the arena", buffer.name)
                self.check_buffer(buffer, is_read=True)
                if isinstance(leaf, ir.View):
                    self.check_view(leaf, is_read=True)

    def check_arena(self) -> None:
        """Sweep the buffers in the order in which they begin, with the list of live allocations."""
        ranges = live_ranges(self.program.steps)
        size = self.number(self.program.arena_bytes)
        live: dict[str, range] = {}  # the bytes of each
        for buffer, (first, _) in sorted(ranges.values(), key=lambda each: each[1]):
            live = {name: taken for name, taken in live.items() if ranges[name][1][1] >= first}
            _expect(buffer.name in self.program.offsets, "{} has no place in the arena", buffer.name)
            start, span = self.number(self.program.offsets[buffer.name]), self.spans[buffer.name]
            if start is None or not span:
                continue
            stop = start + span * buffer.dtype.itemsize
            _expect(start % ir.ARENA_ALIGNMENT == 0, "{} is not aligned", buffer.name)
            _expect(0 <= start and (size is None or stop <= size), "{} lies outside the arena", buffer.name)
            for other, taken in live.items():
                is_apart = stop <= taken.start or taken.stop <= start
                _expect(is_apart, "{} and {} overlap in the arena while both are live", other, buffer.name)
            live[buffer.name] = range(start, stop)
