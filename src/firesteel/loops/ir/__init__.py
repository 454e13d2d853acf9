"""The loop IR: what lowering hands to a target.

A `Program` is a list of steps over buffers, and a `Region` is a step with steps inside it.
A `Kernel` is a nest of parallel loops around statements in SSA form.
It names no buffer, offset or scalar of the program, so equal layers give kernels that are `==` and hash alike.

This file defines the nodes. Beside it are the algebra of sizes and addresses (`index`, `axes`), GEMM, convolution and
attention (`contraction`), the description of a target (`target`), and `analysis`, `rewrite`, `validate` and `printer`.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from firesteel.loops.ir.index import Index, Symbol, product
from firesteel.support.lines import Stack
from firesteel.support.records import record

HALVES = (torch.float16, torch.bfloat16)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = frozenset({torch.bool, *INTEGERS, *HALVES, torch.float32, torch.float64})
ARENA_ALIGNMENT = 64
_PURE_MODULES = (
    "_operator",
    "math",
    "builtins",
    "torch",
    "firesteel.runtime.ops.sampling",
    "firesteel.runtime.ops.pairs",
)

# The operations of `Apply`. Operands have the result's dtype, unless a comment says otherwise. Integers wrap.
# Nothing computes in float16 or bfloat16: such values are only loaded, stored and cast. A target fuses no
# multiply-add but `fma`, and gives an operation one result wherever it stands, so recomputing a value is exact.
ARITHMETIC = frozenset({"add", "sub", "mul", "neg", "abs"})  # integers and floats
DIVISION = frozenset({"div", "rem"})  # as in C. An integer divisor is never 0 or -1, whatever a masked load gave
EXTREMES = frozenset({"min", "max"})  # integers and floats; a NaN on either side wins
BITWISE = frozenset({"and", "or", "xor", "not"})  # integers and bools
SHIFTS = frozenset({"shl", "shr"})  # integers; the count is within the width, and `shr` keeps a signed type's sign
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})  # integers or floats to bool; only `ne` holds for NaN
EXACT_FLOAT = frozenset({"fma", "sqrt", "floor", "ceil", "trunc", "round", "copysign"})  # `round` ties to even
VECTOR_MATH = frozenset({"exp", "log", "tanh", "erf", "sin", "cos"})
LIBRARY_MATH = frozenset(  # as in C's math library, and rare enough that a target may call it lane by lane
    {"expm1", "log1p", "exp2", "log2", "log10", "pow", "erfc", "lgamma", "hypot", "nextafter"}
    | {"tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh"}
)
# `where(bool, a, b)`. `cast` is `Tensor.to`, with a 16-bit float only to or from float32. `bitcast` keeps the bits.
OTHER = frozenset({"where", "cast", "bitcast"})

Combine: TypeAlias = Literal["add", "mul", "min", "max", "and", "or"]  # `and` and `or` are for bools


def identity(combine: Combine, dtype: torch.dtype) -> bool | int | float:
    """The identity element of `combine`, which is what an empty reduction gives."""
    if combine in ("add", "or"):
        return 0
    if combine in ("mul", "and"):
        return 1
    if dtype.is_floating_point:
        return math.inf if combine == "min" else -math.inf
    if dtype == torch.bool:
        return combine == "min"
    return torch.iinfo(dtype).max if combine == "min" else torch.iinfo(dtype).min


class Value(NamedTuple):
    """An SSA value. It is in scope from its statement to the end of the enclosing serial loop, or kernel."""

    number: int
    dtype: torch.dtype


class _Statement:
    __slots__: tuple[str, ...] = ()

    @property
    def operands(self) -> tuple[Value, ...]:
        """The values that the statement reads."""
        fields = [getattr(self, name) for name in self.__slots__ if name != "result"]
        return tuple([each for each in fields if isinstance(each, Value)])

    @property
    def indices(self) -> tuple[Index, ...]:
        """The index expressions that the statement evaluates."""
        return (self.index,) if isinstance(self, (IndexValue, Load, Store)) else ()


@record(slots=True)
class Constant(_Statement):
    result: Value
    value: bool | int | float = field(compare=False)  # exactly representable in the dtype
    text: str = field(init=False)  # compared in its place: -0.0 is not 0.0, and NaN is NaN

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", repr(self.value))


@record(slots=True)
class Argument(_Statement):
    """One of the kernel's float64 scalars. An integer scalar is a `Symbol` in an index."""

    result: Value
    name: str


@record(slots=True)
class IndexValue(_Statement):
    """The value of an index expression, as an int64."""

    result: Value
    index: Index


@record(slots=True)
class InRange(_Statement):
    """The bool `low <= index < high`. A bound of None needs no test."""

    result: Value
    index: Index
    low: Index | None
    high: Index | None

    @property
    def indices(self) -> tuple[Index, ...]:
        return tuple(each for each in (self.index, self.low, self.high) if each is not None)


@record(slots=True)
class Apply(_Statement):
    result: Value
    op: str
    operands: tuple[Value, ...] = field()  # without `field`, the inherited property would be taken for a default


@record(slots=True)
class Load(_Statement):
    """Element `index` of a pointer parameter. Where `mask` is false it reads nothing and gives zero."""

    result: Value
    pointer: int
    index: Index
    mask: Value | None = None


@record(slots=True)
class Store(_Statement):
    """Writes `value`, or with `combine` merges it into what is there. Where `mask` is false it does nothing."""

    pointer: int
    index: Index
    value: Value
    mask: Value | None = None
    combine: Combine | None = None


@record(slots=True)
class IndirectIndex(_Statement):
    """Lets indices use an int64 value as `symbol`: the value if `0 <= value < symbol.extent`, and otherwise 0.

    The extent is never 0, so a bad index still gives a safe address. A `Check` beside it reports the error.
    """

    symbol: Symbol
    value: Value


@record(slots=True)
class Check(_Statement):
    """Sets the call's error flag where `condition` is false. The kernel goes on."""

    condition: Value


@record(slots=True)
class Reduce(_Statement):
    """Combines `value` over its serial loop, in any order. `result` is in scope after the loop, not within it.

    An empty loop gives the identity. The target keeps long float sums accurate, in blocks or pairs.
    """

    result: Value
    combine: Combine
    value: Value


@record(slots=True)
class Scan(_Statement):
    """Combines `value` over the iterations of its serial loop up to and including this one, in order."""

    result: Value
    combine: Combine
    value: Value


@record(slots=True)
class Hadamard(_Statement):
    """`value` in each `block` of iterations of its serial loop, times Sylvester's matrix of 1 and -1.

    The block is a power of two, and divides the extent of the loop's last variable.
    """

    result: Value
    block: int
    value: Value


@record(slots=True)
class Carry(_Statement):
    """A phi node: `initial` in the first iteration of its serial loop, and then what `following` was in the last one.

    `result` stays in scope after the loop. Lowering makes none: a target does, when it moves a `Loop` into a kernel.
    """

    result: Value
    initial: Value
    following: Value


@record(slots=True)
class Reload(_Statement):
    """What `source` was in this iteration of an earlier serial loop over the same variables.

    The target spills it to a row of scratch memory, or rematerializes it.
    """

    result: Value
    source: Value


@record(slots=True)
class ContractionResult(_Statement):
    """In an epilogue, the contraction's result at this point of the loops. In a callback, one of its arguments."""

    result: Value
    position: int = 0


@record(slots=True)
class Yield(_Statement):
    """Ends a callback, and hands `value` to the contraction."""

    value: Value


@record(slots=True)
class SerialLoop(_Statement):
    """A sequential loop over `loops`, outermost first. Its body holds no other.

    Two iterations write one address only through an `IndirectIndex` or with `combine`, and then in order.
    """

    loops: tuple[Symbol, ...]
    body: tuple[Statement, ...]


Definition: TypeAlias = (
    Constant | Argument | IndexValue | InRange | Apply | Load
    | Reduce | Scan | Carry | Hadamard | Reload | ContractionResult
)  # fmt: skip
Statement: TypeAlias = Definition | Store | IndirectIndex | Check | Yield | SerialLoop


class Parameter(NamedTuple):
    """A pointer. A bool is one byte. Two parameters may point into one buffer."""

    dtype: torch.dtype
    written: bool


class Scalar(NamedTuple):
    """A Python number, known at run time. `Symbol(name)` stands for an int or a bool in indices."""

    name: str
    type: type[int | float | bool | torch.Generator]  # a generator is only ever passed on to a `Call`


@record(slots=True)
class Kernel:
    """`body` runs once at each point of `loops`, in any order or all at once. Any extent may be 0 at run time.

    No point reads or writes what another one writes. In `loops` and in a serial loop, the last variable has the
    smallest strides; which of the two to vectorize is the target's choice.
    """

    pointers: tuple[Parameter, ...]
    scalars: tuple[Scalar, ...]  # int64 or float64
    loops: tuple[Symbol, ...]
    body: tuple[Statement, ...]

    @property
    def serial_loops(self) -> list[SerialLoop]:
        return [statement for statement in self.body if isinstance(statement, SerialLoop)]


class Storage(enum.Enum):
    INPUT = enum.auto()  # the caller's tensor; element 0 is at its `data_ptr()`
    CONSTANT = enum.auto()  # `Program.constants[name]`
    ARENA = enum.auto()  # at `Program.offsets[name]`; never seen as a tensor
    FRESH = enum.auto()  # `empty_strided` before its first use: an output, or something ATen reads
    RESULT = enum.auto()  # what a `Call` returns


@record(slots=True)
class Buffer:
    name: str  # a Python identifier, unique among the program's buffers and scalars
    storage: Storage
    dtype: torch.dtype
    device: torch.device
    sizes: tuple[Index, ...]
    strides: tuple[Index, ...] | None  # None: only ever passed on whole, so any layout will do
    undefined: bool = False  # as from `torch.empty`: it may be read though nothing wrote it

    @property
    def dense_bytes(self) -> Index:
        """Its size if it has no gaps, as no temporary has."""
        return product(self.sizes) * self.dtype.itemsize


@record(slots=True)
class View:
    """`as_strided` of a buffer. The offset counts elements from the buffer's own first one."""

    buffer: Buffer
    sizes: tuple[Index, ...]
    strides: tuple[Index, ...]
    offset: Index = 0


class ComplexView(NamedTuple):
    """An argument of a `Call`: the complex tensor over real pairs. The call then counts as a reader of their memory."""

    pairs: Any  # a `Buffer` or a `View`
    is_conjugated: bool


class Pointer(NamedTuple):
    buffer: Buffer
    offset: Index = 0  # in elements


@record(slots=True)
class Launch:
    """Runs a kernel. If the call fails at or after this step, `undo` runs: the latest such step's first."""

    kernel: Kernel
    pointers: tuple[Pointer, ...]
    scalars: tuple[str, ...]  # the program's names for `kernel.scalars`
    undo: Launch | None = None
    stacks: tuple[Stack, ...] = ()  # the user's lines that it computes
    operators: tuple[str, ...] = ()  # and the ATen operators, in order


class Contraction:
    """What a `Contract` step computes, in float32 if its operands are narrower. It is hashable."""

    @property
    def kind(self) -> str:
        """Its name in reports, without the parameters that `str` adds."""
        raise NotImplementedError

    def __str__(self) -> str:
        return self.kind


@record(slots=True)
class FusedConsumer:
    """A kernel that runs tile by tile with the contraction before it, as with Halide's `compute_at`.

    It is the only reader of `intermediate`, which is all that the epilogue writes. For each `tile`, the `ranges` of
    its outermost loops read only what comes from one box of the contraction's result. The box is contiguous in
    `intermediate`, so a target holds no more of that at a time, and the arena has no slot for it.
    """

    launch: Launch
    intermediate: Buffer
    tile: Symbol
    corner: tuple[Index, ...]  # of the box
    sizes: tuple[Index, ...]
    ranges: tuple[tuple[Index, Index], ...]  # for each of those loops, a start and a stop


class Band(NamedTuple):
    """How a padded channels-last image is cut for a window that moves down it."""

    lines: int  # that are new in each band
    halo: int  # lines that it shares with the band before
    stride: int  # of the window, in lines
    pitch: int  # elements in a line
    interior: tuple[range, range]  # the lines and pixels that are no padding
    fill: float  # the padding's value


@record(slots=True)
class BandedConsumer:
    """A depthwise convolution that runs band by band with the contraction before it, as in a line buffer.

    It is the only reader of `intermediate`, a padded image whose interior is all that the epilogue writes. So no step
    writes the padding, and the arena has no slot for the image.
    """

    launch: Launch  # its own epilogue
    intermediate: Buffer
    contraction: Contraction
    image: View
    filters: View
    band: Band
    sizes: tuple[Index, ...]  # of the box of the first contraction's result that makes a band and its halo

    @property
    def step(self) -> Contract:
        """What it computes, as a step of its own."""
        return Contract(self.contraction, (self.image, self.filters), self.launch)


@record(slots=True)
class Contract:
    """Runs a contraction. It never fails, and writes nothing that its operands cover.

    The epilogue stores the result. Its loops are the result's axes in order, those of size 1 too, and its body
    has no serial loop. Results that take no epilogue are written straight to `extras`.

    A callback is a function that the contraction applies to its intermediates, such as attention's scores. Its loops
    are their axes, as an epilogue's are the result's. It stores nothing, so it may run any number of times at a point.
    """

    contraction: Contraction
    operands: tuple[View | None, ...]
    epilogue: Launch | None
    extras: tuple[View, ...] = ()
    stacks: tuple[Stack, ...] = ()
    consumer: FusedConsumer | BandedConsumer | None = None
    callbacks: tuple[Launch, ...] = ()

    @property
    def launches(self) -> list[Launch]:
        return [each for each in (self.epilogue, *self.callbacks, self.consumer and self.consumer.launch) if each]

    @property
    def filters(self) -> list[View]:
        """The operand that a banded consumer has of its own."""
        return [self.consumer.filters] if isinstance(self.consumer, BandedConsumer) else []


@record(slots=True)
class Call:
    """Python on the host: an ATen operator, or a function of scalars such as `operator.mul`.

    Arguments are literals, `Buffer` (its whole tensor), `View`, `ComplexView`, `Scalar`, `Expr`, and sequences.
    `results` has the shape of what is returned: `Buffer`, `Scalar`, None (ignore it), or a tuple of them.
    Next, each of `measures` binds a symbol to `buffer.size(axis)`. Last, a result whose buffer has strides is
    copied if it came with other ones, or with a lazy negation; other sizes or another dtype are an error.
    """

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: Any
    measures: tuple[tuple[str, Buffer, int], ...] = ()
    stacks: tuple[Stack, ...] = ()

    @property
    def is_pure(self) -> bool:
        """Whether it only computes its results (which it may draw at random): it writes and prints nothing."""
        schema = getattr(self.target, "_schema", None)
        if schema is None:
            return getattr(self.target, "__module__", None) in _PURE_MODULES
        return schema.name.startswith("aten::") and not schema.is_mutable and "print" not in schema.name


@record(slots=True)
class Commit:
    """If the error flag is set, the call fails here. The steps after it may write inputs, and cannot fail."""

    keeps_order: bool = False  # they write in eager's order, so the call may be interrupted between them


@record(slots=True)
class Loop:
    """Runs `body` for each `index` in `range(count)`. The index is one of the program's scalars meanwhile.

    Values are carried and stacked in buffers, at offsets that depend on the index. With a `part`, which only a target
    gives it, the whole loop runs once for each value of that, in any order or all at once.
    """

    index: Symbol
    count: Index  # never negative
    body: tuple[ProgramStep, ...]
    stacks: tuple[Stack, ...] = ()
    part: Symbol | None = None  # its extent is their number, and its name is a scalar's meanwhile


@record(slots=True)
class WhileLoop:
    """Runs `test`, which writes the bool `predicate`. If that holds, it runs `body` and begins again."""

    test: tuple[ProgramStep, ...]
    predicate: Buffer
    body: tuple[ProgramStep, ...]
    stacks: tuple[Stack, ...] = ()


@record(slots=True)
class Branch:
    predicate: Buffer | Scalar  # a bool
    if_true: tuple[ProgramStep, ...]
    if_false: tuple[ProgramStep, ...]
    stacks: tuple[Stack, ...] = ()


# A region's blocks write no input, so they hold no `Commit` and no undo. A buffer that only one block uses is local to
# it: it keeps nothing from one run of the block to the next. A set error flag fails the call where a predicate is read.
Region: TypeAlias = Loop | WhileLoop | Branch
ProgramStep: TypeAlias = Launch | Contract | Call | Commit | Region


@record
class Program:
    """Steps run in order. A set error flag fails the call before the next `Call`, at `Commit`, or at the end.

    A call that fails, by the flag or by an exception, runs the `undo` of the launches that have run, and raises.
    One that succeeds bumps the version of each `written` input.
    """

    inputs: tuple[Buffer | Scalar | None, ...]  # None: not used
    steps: tuple[ProgramStep, ...]
    outputs: tuple[Any, ...]  # as the arguments of a `Call`
    constants: Mapping[str, torch.Tensor]
    offsets: Mapping[str, Index]  # in aligned bytes; like `arena_bytes`, made of the scalar inputs
    arena_bytes: Index
    written: tuple[Buffer, ...] = ()
    assumptions: tuple[Index, ...] = ()  # margins of the scalar inputs. Its caller sees that none is negative
