"""The builder of LLVM IR, through which all native code is emitted.

b = IRBuilder(Module(machine))
x, n = b.pointer_parameter(torch.float32), b.parameter(torch.int64)
total = b.variable(b.value(0.0, torch.float32, 16))
with b.loop(0, n, 16) as i:
    total.value += b.load(x + i, 16, b.first(n - i, 16))
b.finish("sum", b.fold(total.value, operator.add), export=True)
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Concatenate, ParamSpec, overload

import torch

from firesteel.llvm import masked, ssa
from firesteel.llvm.function import FunctionBuilder
from firesteel.llvm.ssa import Condition, IntValue, Numeric, PointerValue, PrefixMask, SSAValue, stored_as, type_text
from firesteel.support.trees import leaves

P = ParamSpec("P")
Operand = int | SSAValue | PointerValue
Callee = str | PointerValue
Combine = Callable[[SSAValue, SSAValue], SSAValue]
VectorBody = Callable[[IntValue, SSAValue | None], None]  # given the position and the mask

# For floats, signed and unsigned integers.
INSTRUCTIONS = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", None, None),
    "//": (None, "sdiv", "udiv"),
    "%": ("frem", "srem", "urem"),
    "&": (None, "and", "and"),
    "|": (None, "or", "or"),
    "^": (None, "xor", "xor"),
    "<<": (None, "shl", "shl"),
    ">>": (None, "ashr", "lshr"),
}
RIGHT_IDENTITY = {"+": 0, "-": 0, "*": 1, "//": 1, "|": 0, "^": 0, "<<": 0, ">>": 0}


class IRBuilder(FunctionBuilder):
    # Values

    def parameter(self, dtype: torch.dtype = torch.int64, lanes: int = 1) -> SSAValue:
        return SSAValue(self, dtype, lanes, self.declare_parameter(type_text(dtype, lanes)), 0)

    def pointer_parameter(self, dtype: torch.dtype) -> PointerValue:
        return PointerValue(self, dtype, self.declare_parameter("ptr"), 0)

    def value(self, operand: Numeric, dtype: torch.dtype | None = None, lanes: int = 1) -> SSAValue:
        """Make a constant of a number (int64 unless told), or broadcast a scalar to `lanes`."""
        if isinstance(operand, SSAValue):
            if dtype is not None and operand.dtype != dtype:
                raise TypeError(f"expected {dtype}, got {operand.dtype}")
            return self.splat(operand, lanes)
        if dtype is None:
            dtype = {bool: torch.bool, int: torch.int64}[type(operand)]
        text = ssa.literal(operand, dtype)
        return SSAValue(self, dtype, lanes, text if lanes == 1 else f"splat ({type_text(dtype)} {text})", 0, operand)

    def vector(self, numbers: Sequence[float], dtype: torch.dtype) -> SSAValue:
        if len(numbers) == 1:
            return self.value(numbers[0], dtype)
        elements = ", ".join(f"{type_text(dtype)} {ssa.literal(number, dtype)}" for number in numbers)
        return SSAValue(self, dtype, len(numbers), f"<{elements}>", 0)

    def iota(self, lanes: int, dtype: torch.dtype = torch.int64) -> SSAValue:
        return self.vector(range(lanes), dtype)

    def variable(self, initial: Numeric) -> ssa.Variable:
        return ssa.Variable(self, self.value(initial))

    def pure(self, dtype: torch.dtype, lanes: int, text: str, *operands: SSAValue | PointerValue) -> SSAValue:
        return SSAValue(self, dtype, lanes, *self.define(text, *operands))

    def effect(self, dtype: torch.dtype, lanes: int, text: str) -> SSAValue:
        """Emit an instruction that must stay where it is, so is exempt from CSE and LICM."""
        name = self.fresh()
        self.emit(f"{name} = {text}")
        return SSAValue(self, dtype, lanes, name, self.depth)

    def alike(self, *operands: Numeric) -> list[SSAValue]:
        """Bring the operands to one dtype and one number of lanes."""
        dtype = None
        lanes = 1
        for operand in operands:
            if isinstance(operand, SSAValue):
                dtype, lanes = operand.dtype, max(lanes, operand.lanes)
        return [self.value(operand, dtype, lanes) for operand in operands]

    # Arithmetic

    def binary(self, symbol: str, left: Numeric, right: Numeric) -> SSAValue:
        a, b = self.alike(left, right)
        is_float = a.dtype.is_floating_point
        instruction = INSTRUCTIONS[symbol][0 if is_float else 2 if a.dtype in ssa.UNSIGNED else 1]
        if instruction is None or a.dtype in ssa.HALVES:
            raise TypeError(f"{symbol} is not defined for {a.dtype}")
        if not is_float:
            if b.number is not None and b.number == RIGHT_IDENTITY.get(symbol):
                return a
            if symbol == "*" and b.number == 0:
                return b
        text = f"{instruction} {a}, {b.name}"
        may_trap = symbol in ("//", "%") and not is_float and (b.number is None or b.number <= 0)
        return SSAValue(self, a.dtype, a.lanes, *self.define(text, a, b, floor=self.depth if may_trap else None))

    def divide(self, dividend: IntValue, divisor: IntValue) -> SSAValue:
        """`//` of numbers that are not negative. It is faster and never traps: a divisor of 0 counts as 1."""
        a, b = self.alike(dividend, divisor)
        if b.number is None:
            b = self.splat(self.select(b.eq(0), 1, b), a.lanes)
        return a if b.number in (0, 1) else self.pure(a.dtype, a.lanes, f"udiv {a}, {b.name}", a, b)

    def compare(self, relation: str, left: Numeric, right: Numeric) -> SSAValue:
        a, b = self.alike(left, right)
        if a.dtype in ssa.HALVES:
            raise TypeError(f"comparison is not defined for {a.dtype}")
        if a.dtype.is_floating_point:
            test = f"fcmp {'u' if relation == 'ne' else 'o'}{relation}"
        else:
            test = f"icmp {'' if relation in ('eq', 'ne') else 'u' if a.dtype in ssa.UNSIGNED else 's'}{relation}"
        return self.pure(torch.bool, a.lanes, f"{test} {a}, {b.name}", a, b)

    def select(self, condition: Condition, then: Numeric, otherwise: Numeric) -> SSAValue:
        a, b = self.alike(then, otherwise)
        if isinstance(condition, bool):
            return a if condition else b
        a, b = self.splat(a, condition.lanes), self.splat(b, condition.lanes)
        return self.pure(a.dtype, a.lanes, f"select {condition}, {a}, {b}", condition, a, b)

    def pick(self, condition: Condition, then: IntValue, otherwise: IntValue) -> IntValue:
        """Like `select`, but the result stays an int where it can."""
        if isinstance(condition, bool):
            return then if condition else otherwise
        return then if then is otherwise else self.select(condition, then, otherwise)

    def elementwise(self, intrinsic: str, *operands: Numeric) -> SSAValue:
        """Call one of LLVM's generic intrinsics, such as sqrt, floor or copysign."""
        values = self.alike(*operands)
        dtype, lanes = values[0].dtype, values[0].lanes
        return self.intrinsic(f"llvm.{intrinsic}.{ssa.type_suffix(dtype, lanes)}", dtype, lanes, *values)

    def intrinsic(self, name: str, dtype: torch.dtype, lanes: int, *operands: SSAValue) -> SSAValue:
        """Call a pure intrinsic by its full name, given the type of its result."""
        return self.pure(
            dtype, lanes, self._call_text(name, type_text(dtype, lanes), operands, declare=True), *operands
        )

    def fma(self, a: Numeric, b: Numeric, c: Numeric) -> SSAValue:
        """a * b + c, rounded once."""
        x, y, z = self.alike(a, b, c)
        return self.elementwise("fma", x, y, z) if x.dtype.is_floating_point else x * y + z

    @overload
    def min(self, a: int, b: int) -> int: ...
    @overload
    def min(self, a: SSAValue, b: Numeric) -> SSAValue: ...
    @overload
    def min(self, a: float, b: SSAValue) -> SSAValue: ...
    @overload
    def min(self, a: IntValue, b: IntValue) -> IntValue: ...
    def min(self, a: Any, b: Any) -> Any:
        """`a if a < b else b`, one instruction on x86: a NaN on either side gives `b`."""
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.select(a < b, a, b)

    @overload
    def max(self, a: int, b: int) -> int: ...
    @overload
    def max(self, a: SSAValue, b: Numeric) -> SSAValue: ...
    @overload
    def max(self, a: float, b: SSAValue) -> SSAValue: ...
    @overload
    def max(self, a: IntValue, b: IntValue) -> IntValue: ...
    def max(self, a: Any, b: Any) -> Any:
        """`a if a > b else b`, one instruction on x86: a NaN on either side gives `b`."""
        return max(a, b) if isinstance(a, int) and isinstance(b, int) else self.select(a > b, a, b)

    # Lanes

    def splat(self, value: SSAValue, lanes: int) -> SSAValue:
        if lanes in (1, value.lanes):
            return value
        if value.lanes != 1:
            raise TypeError(f"expected {lanes} lanes, got {value.lanes}")
        if value.number is not None:
            return self.value(value.number, value.dtype, lanes)
        vector = type_text(value.dtype, lanes)
        one = self.pure(value.dtype, lanes, f"insertelement {vector} poison, {value}, i64 0", value)
        text = f"shufflevector {one}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.pure(value.dtype, lanes, text, one)

    def shuffle(self, a: SSAValue, b: SSAValue, picks: Sequence[int]) -> SSAValue:
        """Pick lanes from `a` followed by `b`."""
        if len(picks) == 1:
            return a[picks[0]] if picks[0] < a.lanes else b[picks[0] - a.lanes]
        if a.lanes == 1:
            a, b = self.splat(a, 2), self.splat(b, 2)
            picks = [2 * pick for pick in picks]
        return self.pure(a.dtype, len(picks), f"shufflevector {a}, {b}, {self.vector(picks, torch.int32)}", a, b)

    def fold(self, vector: SSAValue, combine: Combine) -> SSAValue:
        """Reduce a power of two of lanes to a scalar, pairwise."""
        while vector.lanes > 1:
            vector = combine(*self.halves(vector))
        return vector

    def fold_each(self, vectors: list[SSAValue], combine: Combine) -> list[SSAValue]:
        """Reduce each of a power of two of vectors. The results come one to a lane, in order."""
        lanes = vectors[0].lanes
        even, odd = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
        for _ in range(lanes.bit_length() - 1):
            pairs = zip(vectors[::2], vectors[1::2] or vectors)
            vectors = [combine(self.shuffle(x, y, even), self.shuffle(x, y, odd)) for x, y in pairs]
        return vectors

    def halves(self, vector: SSAValue) -> tuple[SSAValue, SSAValue]:
        half = vector.lanes // 2
        return self.shuffle(vector, vector, range(half)), self.shuffle(vector, vector, range(half, vector.lanes))

    def transpose(self, rows: Sequence[SSAValue]) -> list[SSAValue]:
        """Transpose a square of vectors, with a power of two of lanes."""
        rows, lanes = list(rows), len(rows)
        for bit in (1 << shift for shift in range(lanes.bit_length() - 1)):
            low = [lane + lanes - bit if lane & bit else lane for lane in range(lanes)]
            for row in (row for row in range(lanes) if not row & bit):
                a, b = rows[row], rows[row + bit]
                rows[row], rows[row + bit] = self.shuffle(a, b, low), self.shuffle(a, b, [pick + bit for pick in low])
        return rows

    def first(self, count: IntValue, lanes: int) -> SSAValue | None:
        """The mask of the first `count` lanes (none if negative), or None where that is surely all of them."""
        if not isinstance(count, int):
            mask = self.iota(lanes, torch.int32) < self.max(self.min(count, lanes), 0).to(torch.int32)
            return PrefixMask(mask, count)
        if count >= lanes:
            return None
        return PrefixMask(self.vector([lane < count for lane in range(lanes)], torch.bool), max(count, 0))

    def any(self, mask: SSAValue) -> SSAValue:
        if mask.lanes == 1:
            return mask
        return self.intrinsic(f"llvm.vector.reduce.or.v{mask.lanes}i1", torch.bool, 1, mask)

    # Memory. Nothing needs more than its element's alignment, and lanes that are masked off are not touched.

    def load(self, pointer: PointerValue, lanes: int = 1, mask: SSAValue | None = None) -> SSAValue:
        """Load consecutive elements. Lanes that are masked off are 0."""
        dtype = stored_as(pointer.dtype)
        if mask is None:
            loaded = self.effect(dtype, lanes, f"load {type_text(dtype, lanes)}, {pointer}, align {dtype.itemsize}")
        elif lanes == 1:
            result = self.variable(self.value(0, dtype))
            with self.when(mask):
                result.value = self.load(pointer.view(dtype))
            loaded = result.value
        else:
            loaded = masked.load(pointer.view(dtype), self.splat(mask, lanes))
        return loaded.to(pointer.dtype)

    def load_unchanging(self, pointer: PointerValue) -> SSAValue:
        """Load an element that nothing writes meanwhile. The load is hoisted out of loops, which therefore must run."""
        dtype = stored_as(pointer.dtype)
        return self.pure(dtype, 1, f"load {type_text(dtype)}, {pointer}", pointer).to(pointer.dtype)

    def store(self, pointer: PointerValue, value: SSAValue, mask: SSAValue | None = None) -> None:
        """Store to consecutive elements, converting to the pointer's dtype."""
        value = value.to(pointer.dtype).to(stored_as(pointer.dtype))
        if mask is None:
            self.emit(f"store {value}, {pointer}, align {value.dtype.itemsize}")
        elif value.lanes == 1:
            with self.when(mask):
                self.store(pointer.view(value.dtype), value)
        else:
            masked.store(pointer.view(value.dtype), value, self.splat(mask, value.lanes))

    def gather(self, pointer: PointerValue, offsets: SSAValue, mask: SSAValue | None = None) -> SSAValue:
        """Load the elements at a vector of int32 or int64 offsets."""
        if offsets.lanes == 1:
            return self.load(pointer + offsets, 1, mask)
        return masked.gather(pointer.view(stored_as(pointer.dtype)), offsets, mask).to(pointer.dtype)

    def scatter(self, pointer: PointerValue, offsets: SSAValue, value: SSAValue, mask: SSAValue | None = None) -> None:
        """Store to a vector of offsets. Of equal offsets, the last lane wins."""
        dtype, lanes = stored_as(pointer.dtype), offsets.lanes
        if lanes == 1:
            return self.store(pointer + offsets, value, mask)
        value = self.splat(value.to(pointer.dtype).to(dtype), lanes)
        masked.scatter(pointer.view(dtype), offsets, value, mask)

    def prefetch(self, pointer: PointerValue, *, level: int = 1) -> None:
        """Prefetch a cache line for reading. Any address is harmless."""
        flags = (self.value(flag, torch.int32) for flag in (0, 4 - level, 1))
        self.call("llvm.prefetch.p0", pointer, *flags, declare=True)

    def stack(self, dtype: torch.dtype, count: IntValue) -> PointerValue:
        """Allocate on the stack, aligned to a cache line. Keep it to a few KB, and out of loops if not static."""
        if isinstance(count, SSAValue):
            name = self.fresh()
            self.emit(f"{name} = alloca {type_text(stored_as(dtype))}, {count}, align 64")
            return PointerValue(self, dtype, name, self.depth)
        return PointerValue(self, dtype, self.allocate(f"[{count} x {type_text(stored_as(dtype))}]"), 0)

    def spill(self, value: SSAValue) -> PointerValue:
        """Store a vector on the stack, so that a loop can go through its lanes."""
        row = self.stack(value.dtype, value.lanes)
        self.store(row, value)
        return row

    def table(self, numbers: Sequence[float], dtype: torch.dtype) -> PointerValue:
        elements = ", ".join(f"{type_text(dtype)} {ssa.literal(number, dtype)}" for number in numbers)
        return self.symbol(self.module.data(f"[{len(numbers)} x {type_text(dtype)}] [{elements}]"), dtype)

    def symbol(self, name: str, dtype: torch.dtype = torch.uint8) -> PointerValue:
        return PointerValue(self, dtype, f"@{name}", 0)

    def at(self, address: SSAValue, dtype: torch.dtype) -> PointerValue:
        """Convert an int64 to a pointer: the inverse of `PointerValue.address`."""
        return PointerValue(self, dtype, *self.define(f"inttoptr {address} to ptr", address))

    def atomic_add(self, pointer: PointerValue, amount: IntValue) -> SSAValue:
        """Add, and return the old value."""
        return self.effect(pointer.dtype, 1, f"atomicrmw add {pointer}, {self.value(amount, pointer.dtype)} seq_cst")

    def atomic_max(self, pointer: PointerValue, value: SSAValue) -> SSAValue:
        """Raise to at least `value`, and return the old value."""
        return self.effect(pointer.dtype, 1, f"atomicrmw max {pointer}, {value} seq_cst")

    def atomic_load(self, pointer: PointerValue) -> SSAValue:
        text = f"load atomic {type_text(pointer.dtype)}, {pointer} seq_cst, align {pointer.dtype.itemsize}"
        return self.effect(pointer.dtype, 1, text)

    def atomic_store(self, pointer: PointerValue, value: IntValue) -> None:
        stored = self.value(value, pointer.dtype)
        self.emit(f"store atomic {stored}, {pointer} release, align {pointer.dtype.itemsize}")

    # Control flow, beside FunctionBuilder's

    @contextmanager
    def loop(self, start: IntValue, stop: IntValue, step: IntValue = 1, *, runs: bool = False) -> Iterator[IntValue]:
        """`for i in range(start, stop, step)`, upwards. `runs` promises an iteration, which saves a test."""
        if isinstance(start, int) and isinstance(stop, int) and start < stop:
            runs = True
            if isinstance(step, int) and start + step >= stop:
                yield start
                return
        start, stop, step = self.value(start), self.value(stop), self.value(step)
        head, done, index = self.fresh("loop"), self.fresh("done"), self.fresh("%i")
        with self.scope(head, is_branch=False) as body:
            yield SSAValue(self, torch.int64, 1, index, self.depth)
        branch = lambda test: f"br i1 {index}.{test}, label %{head}, label %{done}"
        enter = [f"br label %{head}"] if runs else [f"{index}.any = icmp slt {start}, {stop.name}", branch("any")]
        counter = f"{index} = phi i64 [{start.name}, %{self._scopes[-1].label}], [{index}.next, %{body.label}]"
        advance = f"{index}.next = add nsw i64 {index}, {step.name}"
        test = f"{index}.more = icmp slt i64 {index}.next, {stop.name}"
        self.splice([*enter, f"{head}:", counter, *body.lines, advance, test, branch("more")], done)

    def each_vector(self, count: IntValue, total: IntValue, lanes: int, body: VectorBody, start: IntValue = 0) -> None:
        """Emit `body` up to `count`. The range is a piece of `total` that starts at a whole vector."""
        with self.loop(start, count, lanes, runs=isinstance(start, int) and start == 0) as position:
            partly = lambda: body(position, self.first(count - position, lanes))
            if not ssa.may_be_ragged(total, lanes):
                body(position, None)
            elif self.machine.name == "avx512":  # where a mask costs nothing
                partly()
            else:
                self.either(count - position >= lanes, lambda: body(position, None), partly)

    def subroutine(self, key: Hashable, emit: Callable[[IRBuilder], SSAValue | None], hint: str = "outlined") -> str:
        """Have `emit` write a function, once for each key in a module, and return its name."""
        if key not in self.module.subroutines:
            builder = IRBuilder(self.module)
            self.module.subroutines[key] = builder.finish(hint, emit(builder))
        return self.module.subroutines[key]

    def call(self, function: Callee, *arguments: Operand, declare: bool = False) -> None:
        """Call a subroutine, a function pointer or, with `declare`, a function outside the module."""
        self.emit(self._call_text(function, "void", arguments, declare))

    def call_for(
        self, dtype: torch.dtype, function: Callee, *arguments: Operand, lanes: int = 1, declare: bool = False
    ) -> SSAValue:
        return self.effect(dtype, lanes, self._call_text(function, type_text(dtype, lanes), arguments, declare))

    def call_variadic(self, function: str, named: Sequence[Operand], others: Sequence[Operand]) -> None:
        """Call a C function that ends in `...`. Some systems pass those arguments in another way."""
        values = [each if isinstance(each, SSAValue | PointerValue) else self.value(each) for each in (*named, *others)]
        types = ", ".join([*(value.type for value in values[: len(named)]), "..."])
        self.module.declarations[function] = f"declare void @{function}({types})"
        self.emit(f"call void ({types}) @{function}({', '.join(map(repr, values))})")

    def _call_text(self, function: Callee, returns: str, arguments: Sequence[Operand], declare: bool) -> str:
        values = [each if isinstance(each, SSAValue | PointerValue) else self.value(each) for each in arguments]
        if isinstance(function, str):
            if declare and function not in self.module.declarations:
                types = ", ".join(value.type for value in values)
                self.module.declarations[function] = f"declare {returns} @{function}({types})"
            function = self.symbol(function)
        return f"call {returns} {function.name}({', '.join(map(repr, values))})"


# Outlined functions. They take their sizes at run time, so all the layers of a program share one copy.


class Fixed(int):
    """An argument on which an outlined function is specialized."""


def fixed(number: IntValue) -> IntValue:
    return Fixed(number) if isinstance(number, int) else number


def outlined(emit: Callable[Concatenate[IRBuilder, P], None]) -> Callable[Concatenate[IRBuilder, P], None]:
    """Make a call of `emit` emit a call of a native function, which `emit` writes once for each set of keywords.

    Positional arguments are passed at run time: numbers, values, pointers, and named tuples of them. None stays
    None, and a `Fixed` number arrives as an int.
    """

    def call(b: IRBuilder, /, *arguments: P.args, **static: P.kwargs) -> None:
        def write(callee: IRBuilder) -> None:
            emit(callee, *_map(partial(_parameter_like, callee), arguments), **static)

        key = emit, _map(partial(_signature, b), arguments), tuple(static.items())
        passed = (each for each in leaves(arguments) if each is not None and not isinstance(each, Fixed))
        b.call(b.subroutine(key, write, emit.__name__.lstrip("_")), *passed)

    return call


def _map(function: Callable[[Operand], object], tree: Any) -> Any:
    """Like `map_leaves`, but ints are mapped too."""
    if isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)([_map(function, branch) for branch in tree])
    return None if tree is None else function(tree)


def _signature(b: IRBuilder, argument: Operand) -> Hashable:
    if isinstance(argument, PointerValue):
        return argument.dtype
    return argument if isinstance(argument, Fixed) else b.value(argument).type


def _parameter_like(b: IRBuilder, argument: Operand) -> Operand:
    if isinstance(argument, PointerValue):
        return b.pointer_parameter(argument.dtype)
    return int(argument) if isinstance(argument, Fixed) else b.parameter(b.value(argument).dtype)
