"""What a `Contract` step can compute.

Matmuls and convolutions are all GEMMs over strided memory, whose M, N and K may each be several loops. Each says which
`Axes` its operands give, and a target schedules only those.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from firesteel.loops.ir import Contraction, View
from firesteel.loops.ir.index import Index
from firesteel.support.records import record

SMALL_GROUPS = 1, 2, 4, 8  # a convolution with so many channels in each group is vectorized across groups
MASKING_GAP = 1e8  # a term of a mask that lies so far below its row's highest hides its key

Operand = TypeVar("Operand")


class Codes(NamedTuple):
    """Says that the right operand is int8, and how it is read. With an integer left one, the sums are int32."""

    bits: int = 8  # or 4, if all lie in -8..7
    offset: int = 0  # 0, or what is added to each to make it unsigned, as some instructions need
    group: int = 0  # terms that share a scale, or 0 if the sums are not scaled


class Axis(NamedTuple):
    """A loop of a contraction, and how far one iteration of it moves in each operand and in the result."""

    extent: Index
    left: Index
    right: Index
    result: int = -1  # the axis of the result that it moves along; a summed axis has none
    scale: Index = 1


class Axes(NamedTuple):
    """`result[batch, rows, column]` is the sum, over `sums`, of `left[batch, rows, sums] * right[batch, sums, column]`.

    In a depthwise convolution, the column moves in the left operand too. Its first summed axis then goes through the
    small group of columns that holds it, from the first of them on.
    """

    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    column: Axis
    sums: tuple[Axis, ...]
    # Implicit im2col: K and N have no one stride in the right operand, and these are the axes that each is made of.
    im2col: tuple[tuple[Axis, ...], tuple[Axis, ...]] | None = None
    siblings: tuple[Index, ...] = ()  # the batch iterations at which the next operand takes over as the right one
    may_mix: bool = False  # see `Convolution`
    # If known, by axis of the image, output and tap: whether the tap lies inside the image, and not on its padding.
    inside: tuple[tuple[tuple[bool, ...], ...], ...] = ()
    codes: Codes | None = None
    experts: Axis | None = None  # the right operand's matrices, if each row chooses one
    is_ragged: bool = False  # each of the batch sums over a range of its own, which may be empty


class GemmLike(Contraction, ABC):
    """A contraction that is a sum of products of two operands."""

    @abstractmethod
    def axes(self, left: View, right: View, /) -> Axes: ...


@record
class Matmul(GemmLike):
    """`left @ right`, with equal leading sizes."""

    kind = "matmul"

    def axes(self, left: View, right: View) -> Axes:
        rank = len(left.sizes)
        sizes = map(_plainer, right.sizes[:-2], left.sizes)
        batch = [Axis(size, left.strides[d], right.strides[d], d) for d, size in enumerate(sizes)]
        rows = [Axis(left.sizes[-2], left.strides[-2], 0, rank - 2)]
        while batch and batch[-1][1:3] == (rows[0].extent * rows[0].left, 0):  # more rows, for the same right operand
            rows.insert(0, batch.pop())
        column = Axis(right.sizes[-1], 0, right.strides[-1], rank - 1)
        terms = Axis(_plainer(right.sizes[-2], left.sizes[-1]), left.strides[-1], right.strides[-2])
        return Axes(tuple(batch), tuple(rows), column, (terms,))


def _plainer(size: Index, equal: Index) -> Index:
    """Of two expressions for one size, prefer a static one."""
    return size if isinstance(size, int) else equal


class QuantizedOperands(NamedTuple, Generic[Operand]):
    left: Operand  # [rows, depth]
    right: Operand  # [depth, columns]
    scales: Operand | None = None  # [groups, columns]
    zeros: Operand | None = None  # [groups, columns]
    left_scales: Operand | None = None  # float32 [rows, groups]
    left_sums: Operand | None = None  # float32 [rows, groups]: of each group of `left`, if there are zeros or an offset
    experts: Operand | None = None  # int64 [rows]: for each row, a place on a leading axis of right, scales and zeros


@record
class QuantizedMatmul(GemmLike):
    """`left @ (right + offset)`, of `QuantizedOperands`.

    With groups, the result is float32: each group's product, less `left_sums * (zeros + offset)`, is multiplied by
    both scales, and these are added up. With groups or 4 bits, `right`, `scales` and `zeros` must be constants.
    """

    kind = "quantized matmul"
    codes: Codes

    def __str__(self) -> str:
        return f"{self.kind}(bits={self.codes.bits}, offset={self.codes.offset}, group={self.codes.group})"

    def axes(self, left: View, right: View, /, *_: View) -> Axes:
        rows = Axis(left.sizes[0], left.strides[0], 0, 0)
        column = Axis(right.sizes[-1], 0, right.strides[-1], 1)
        terms = Axis(right.sizes[-2], left.strides[1], right.strides[-2])
        experts = Axis(right.sizes[0], 0, right.strides[0]) if len(right.sizes) == 3 else None
        return Axes((), (rows,), column, (terms,), codes=self.codes, experts=experts)


@record
class ExpertMatmul(GemmLike):
    """`runtime.ops.experts.expert_mm`."""

    kind = "expert matmul"

    def axes(self, left: View, right: View, /, *_: View) -> Axes:
        rows, column = Axis(left.sizes[0], left.strides[0], 0, 0), Axis(right.sizes[2], 0, right.strides[2], 1)
        terms = Axis(_plainer(right.sizes[1], left.sizes[1]), left.strides[1], right.strides[1])
        return Axes((), (rows,), column, (terms,), experts=Axis(right.sizes[0], 0, right.strides[0]))


@record
class ExpertGradient(GemmLike):
    """The stack of `left[:, start:end] @ right[start:end]`. The third operand has the int64 ends, which ascend."""

    kind = "gradient of experts"

    def axes(self, left: View, right: View, /, *ends: View) -> Axes:
        rows, column = Axis(left.sizes[0], left.strides[0], 0, 1), Axis(right.sizes[1], 0, right.strides[1], 2)
        terms = Axis(left.sizes[1], left.strides[1], right.strides[0])
        return Axes((Axis(ends[0].sizes[0], 0, 0, 0),), (rows,), column, (terms,), is_ragged=True)


@record
class SiblingMatmuls(GemmLike):
    """One matrix times several, each the transpose of a contiguous one. The result is `[rows, pieces, width]`."""

    kind = "sibling matmuls"
    width: int

    def axes(self, left: View, /, *rights: View) -> Axes:
        *firsts, pieces = itertools.accumulate(right.sizes[1] // self.width for right in rights)
        depth = rights[0].sizes[0]
        return Axes(
            (Axis(pieces, 0, self.width * depth, 1),),
            (Axis(left.sizes[0], left.strides[0], 0, 0),),
            Axis(self.width, 0, depth, 2),
            (Axis(depth, left.strides[1], 1),),
            siblings=tuple(firsts),
        )


@record
class Convolution(GemmLike):
    """Convolves an image that is already padded, and adds no bias."""

    kind = "convolution"
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    may_mix: bool = False  # a result may be computed from pixels beyond its window, which cancel only up to rounding
    unpadded: tuple[range, ...] = ()  # if known, along each axis: the places beyond which all is zero
    codes: Codes | None = None

    def __str__(self) -> str:
        notes = ", may_mix" * self.may_mix + (f", offset={self.codes.offset}" if self.codes else "")
        return f"convolution(stride={self.stride}, dilation={self.dilation}, groups={self.groups}{notes})"

    def is_depthwise(self, weight_sizes: Sequence[Index]) -> bool:
        """Whether its groups are so small that vectors lie across them. Both operands are then contiguous that way."""
        outputs, inputs = weight_sizes[:2]
        return self.groups > 1 and inputs in SMALL_GROUPS and outputs == self.groups * inputs

    def axes(self, image: View, weight: View) -> Axes:
        outputs, inputs = weight.sizes[0] // self.groups, weight.sizes[1]
        rows = [Axis(image.sizes[0], image.strides[0], 0, 0)]
        taps = []
        for d, (stride, dilation) in enumerate(zip(self.stride, self.dilation), 2):
            extent = (image.sizes[d] - dilation * (weight.sizes[d] - 1) - 1) // stride + 1
            rows.append(Axis(extent, stride * image.strides[d], 0, d))
            taps.append(Axis(weight.sizes[d], dilation * image.strides[d], weight.strides[d]))
        channel = Axis(inputs, image.strides[1], weight.strides[1])
        if self.is_depthwise(weight.sizes):
            column = Axis(weight.sizes[0], image.strides[1], weight.strides[0], 1)
            return Axes((), tuple(rows), column, (channel, *taps))
        group = Axis(self.groups, inputs * image.strides[1], outputs * weight.strides[0], 1, outputs)
        column = Axis(outputs, 0, weight.strides[0], 1)
        inside = tuple(map(_inside, self.unpadded, rows[1:], taps, self.stride, self.dilation))
        sums = channel, *taps
        return Axes((group,), tuple(rows), column, sums, may_mix=self.may_mix, inside=inside, codes=self.codes)


def _inside(image: range, outputs: Axis, taps: Axis, stride: int, dilation: int) -> tuple[tuple[bool, ...], ...]:
    assert isinstance(outputs.extent, int) and isinstance(taps.extent, int)
    offsets = [tap * dilation for tap in range(taps.extent)]
    return tuple(tuple(output * stride + offset in image for offset in offsets) for output in range(outputs.extent))


@record
class FilterGradient(GemmLike):
    """A convolution's weight gradient, from the result's gradient, as `[pixels, outputs]`, and the padded image.

    It is `[parts, groups, outputs, taps * inputs]`, where each split-K part sums over an equal share of the images.
    If it is depthwise, the result and both operands are contiguous along the groups.
    """

    kind = "filter gradient of convolution"
    forward: Convolution
    window: tuple[int, ...]
    parts: int = 1

    def __str__(self) -> str:
        return f"filter gradient of {self.forward}"

    def axes(self, gradient: View, image: View) -> Axes:
        stride, dilation, groups = self.forward.stride, self.forward.dilation, self.forward.groups
        outputs, inputs = gradient.sizes[1] // groups, image.sizes[1] // groups
        images, terms = image.sizes[0] // self.parts, gradient.sizes[0] // self.parts
        pixels = [Axis(images, 0, image.strides[0])]
        taps = []
        for size, apart, count, step, gap in zip(image.sizes[2:], image.strides[2:], self.window, stride, dilation):
            pixels.append(Axis((size - gap * (count - 1) - 1) // step + 1, 0, step * apart))
            taps.append(Axis(count, 0, gap * apart))
        return Axes(
            (
                Axis(self.parts, terms * gradient.strides[0], images * image.strides[0], 0),
                Axis(groups, outputs * gradient.strides[1], inputs * image.strides[1], 1),
            ),
            (Axis(outputs, gradient.strides[1], 0, 2),),
            Axis(math.prod(self.window) * inputs, 0, 0, 3),
            (Axis(terms, gradient.strides[0], 0),),
            im2col=(tuple(pixels), (*taps, Axis(inputs, 0, image.strides[1]))),
        )


class AttentionOperands(NamedTuple, Generic[Operand]):
    """Each has four axes, and is contiguous in the last. The optional ones broadcast over the others."""

    query: Operand  # [batch, heads, length, width]
    key: Operand  # query heads share key heads in equal runs
    value: Operand
    mask: Operand | None = None  # [batch, heads, queries, keys], added to the scores
    visible: Operand | None = None  # likewise, but bool: where it is false, the score is the fill
    keep: Operand | None = None  # likewise: the weights that dropout keeps
    seen: Operand | None = None  # bool [batch, heads, strips, keys]: false if a `Target.attention_strip` hides the key


ATTENTION_OPERANDS = len(AttentionOperands._fields)


@record
class Attention(Contraction):
    """`runtime.ops.attention.attend` of `AttentionOperands`, with each row's log-sum-exp as an extra.

    A callback may take each dot product of a query and a key to what is scaled and masked in its place.
    `seen` changes no result. It says what has no weight as long as the values are finite and, if `hides_by_adding`,
    the scaled dot products are far smaller than `MASKING_GAP`.
    """

    kind = "attention"
    scale: float
    causal: bool  # query i sees the keys up to i
    fill: float = -math.inf
    adds_fill: bool = False
    is_safe: bool = True
    as_written: bool = False  # or else as ATen's fused operator, which differs in where a NaN or an overflow shows
    gain: float = 1.0  # of the weights that dropout keeps
    in_parts: bool = False  # see `attend`
    slope: float | None = None  # see `scores_of`
    hides_by_adding: bool = False
    is_prescaled: bool = False  # the callback has applied the scale

    def __str__(self) -> str:
        steps = f", fill={self.fill}, adds_fill={self.adds_fill}, is_safe={self.is_safe}" if self.as_written else ""
        steps += f", gain={self.gain}" * (self.gain != 1) + ", in_parts" * self.in_parts
        return f"attention(scale={self.scale}, causal={self.causal}{steps})"


@record
class AttentionGradients(Contraction):
    """The gradients of query, key and value, as three extras.

    Operands are those of `forward`, then the result's gradient, the log-sum-exp, and each row's `result . gradient`.
    So that more threads find work, the query's gradient may come in any `parts`, and the others in `shares`,
    one for each run of a key's query heads. These lie side by side on the axis of heads, and are to be added up.

    If the forward pass has a callback, so has this. A second takes a dot product, and the gradient of what the first
    made of it, to its own gradient.
    """

    kind = "gradients of attention"
    forward: Attention
    parts: int = 1
    shares: int = 1

    def __str__(self) -> str:
        return f"gradients of {self.forward}"
