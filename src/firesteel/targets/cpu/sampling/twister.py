"""The Mersenne twister MT19937, on the state that a generator of torch holds.

Its words follow the recurrence `x[k + 624] = x[k + 397] ^ twist(x[k], x[k + 1])`. The nearest operand lies 227 words
back, so a vector of them has no dependence within it. The sequence is extended in a window on the stack, where no index
wraps, and whose first 624 words are the state.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from firesteel.llvm.ir_builder import IRBuilder
from firesteel.llvm.ssa import IntValue, PointerValue, SSAValue
from firesteel.torch_api.unsafe import TWISTER_LEFT, TWISTER_NEXT, TWISTER_STATE

BLOCK, MIDDLE = 624, 397  # words in the state, and the recurrence's second tap
MATRIX, UPPER_BIT = 0x9908B0DF, 0x80000000
LANES, UNROLL = 16, 3  # their product divides a block
STRIDE = 32  # elements that a transform makes at a time
CHUNK = 1920  # words that are made at a time: about three blocks, in whole strides
WINDOW = 2 * BLOCK + CHUNK + 2 * STRIDE  # the last stride of a chunk may be read in full

Transform = Callable[[SSAValue], SSAValue]  # from the words of a stride to its elements


class Twister:
    """A generator's engine, while its lock is held."""

    def __init__(self, b: IRBuilder, engine: PointerValue) -> None:
        self.b = b
        offsets = TWISTER_LEFT, TWISTER_NEXT, TWISTER_STATE
        self._left, self._next, self._state = ((engine + offset).view(torch.uint32) for offset in offsets)
        self._window = b.stack(torch.uint32, WINDOW)
        _copy_block(b, self._window, self._state)
        self._position = b.variable(BLOCK + 1 - b.load(self._left).to(torch.int64))  # of the next word

    def fill(self, out: PointerValue, count: IntValue, words_each: int, transform: Transform) -> None:
        """Store `count` elements, each of which takes `words_each` words."""
        b, window, chunk = self.b, self._window, CHUNK // words_each
        with b.loop(0, count, chunk) as start:
            length, position = b.min(b.value(count) - start, chunk), self._position.value
            end = position + length * words_each
            spent = b.divide(end - 1, BLOCK) * BLOCK  # as in eager, a block is made only once a word of it is needed
            _extend(b, window, spent)

            def stride(at: IntValue, mask: SSAValue | None) -> None:
                words = b.load(window + (position + at * words_each), STRIDE * words_each)
                b.store(out + (start + at), transform(_tempered(words)), mask)

            b.each_vector(length, length, STRIDE, stride)
            _copy_block(b, window, window + spent)
            self._position.value = end - spent

    def write_back(self) -> None:
        b, position = self.b, self._position.value
        _copy_block(b, self._state, self._window)
        b.store(self._next, position)
        b.store(self._left, BLOCK + 1 - position)


def _extend(b: IRBuilder, window: PointerValue, count: SSAValue) -> None:
    """Loads are aligned with the stores that made their words, since any other would wait for those to retire."""
    with b.loop(0, count, UNROLL * LANES) as k:
        vector = functools.cache(lambda at: b.load(window + (k + at), LANES))

        def words(at: int) -> SSAValue:
            shift = at % LANES
            return b.shuffle(vector(at - shift), vector(at - shift + LANES), range(shift, shift + LANES))

        for at in range(0, UNROLL * LANES, LANES):
            second = words(at + 1)
            mixed = words(at + MIDDLE) ^ (((vector(at) & UPPER_BIT) | (second & UPPER_BIT - 1)) >> 1)
            b.store(window + (k + at + BLOCK), b.select((second & 1).ne(0), mixed ^ MATRIX, mixed))


def _tempered(words: SSAValue) -> SSAValue:
    words = words ^ (words >> 11)
    words = words ^ ((words << 7) & 0x9D2C5680)
    words = words ^ ((words << 15) & 0xEFC60000)
    return words ^ (words >> 18)


def _copy_block(b: IRBuilder, target: PointerValue, source: PointerValue) -> None:
    with b.loop(0, BLOCK, LANES) as k:
        b.store(target + k, b.load(source + k, LANES))
