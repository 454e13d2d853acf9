"""One call of a graph, which can be run many times while its effects happen once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from firesteel.compare.other_threads import OtherThreads
from firesteel.compare.samples import detached_copies
from firesteel.compare.tape import Tape
from firesteel.platform import current_platform
from firesteel.report.counters import timed
from firesteel.runtime.artifact import Run
from firesteel.runtime.modes import Modes
from firesteel.runtime.transactions.random_streams import RandomState, Stream
from firesteel.support.interrupts import synchronous

Result = TypeVar("Result")
Operands = dict[str, list[Tensor]]  # of each call of a custom operator


class Outcome(NamedTuple):
    """All that a run leaves behind."""

    outputs: list[Any]
    inputs: dict[int, Tensor]  # those that it writes, by position
    operands: Operands
    shapes: list[Any]  # of all the inputs
    random: RandomState

    def values(self, other: Outcome) -> dict[str, Any]:
        """The tensors and numbers that can be compared with those of `other`."""
        operands = {key: tensors for key, tensors in self.operands.items() if key in other.operands}
        return {"outputs": self.outputs, "inputs": self.inputs, "operands": operands}


class Call:
    """The first run *leads*: it draws from the shared generators, and calls the custom operators.

    Later runs start from the same point, draw the same numbers privately, and get the recorded results.
    """

    def __init__(self, inputs: Sequence[Any], written: Sequence[int], streams: Sequence[Stream], taped: bool) -> None:
        self.others = OtherThreads()
        self.inputs, self.written = detached_copies(inputs, written), written
        self.modes, self.random = Modes.current(), RandomState(streams)
        self.is_taped = taped
        self._tape, self._led_to = Tape(), self.random

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """Lead in the draws alone, as real Python does. Its calls of custom operators need not be the graph's."""
        try:
            yield
        finally:
            self._led_to = self.random.now()

    @contextlib.contextmanager
    def leading(self) -> Iterator[Operands]:
        with self.drawing(), self._playing() as operands:
            yield operands

    @contextlib.contextmanager
    def following(self) -> Iterator[Operands]:
        with self.random.replayed(), self._playing() as operands:
            yield operands

    @contextlib.contextmanager
    def again(self) -> Iterator[Operands]:
        """Follow under the modes that the call started in, and then return to the present ones."""
        with self.modes.installed(), self.following() as operands:
            yield operands

    @contextlib.contextmanager
    def _playing(self) -> Iterator[Operands]:
        if not self.is_taped:
            yield {}
            return
        with self._tape.playing() as player:
            yield player.operands

    def drew_alone(self, followed_to: RandomState) -> bool:
        """Whether a run that followed drew what the leader drew. It did not, if another thread drew in between."""
        return followed_to == self._led_to

    def lead(self, run: Run) -> Outcome:
        """Make the first run, on copies of the inputs."""
        inputs = detached_copies(self.inputs, self.written)
        with self.modes.installed(), self.leading() as operands:
            return self.outcome(run(*inputs), inputs, operands)

    def observe(self, run: Run, inputs: Sequence[Any] | None = None) -> Outcome:
        """Make a later run, on copies of the inputs unless others are given."""
        inputs = detached_copies(self.inputs, self.written) if inputs is None else inputs
        with self.again() as operands:
            return self.outcome(run(*inputs), inputs, operands)

    def outcome(self, outputs: Sequence[Any], inputs: Sequence[Any], operands: Operands) -> Outcome:
        written = {at: inputs[at] for at in self.written}
        return Outcome(list(outputs), written, operands, shapes_of(inputs), self.random.now())


def shapes_of(inputs: Sequence[Any]) -> list[Any]:
    return [(each.shape, each.stride()) for each in inputs if isinstance(each, Tensor)]


def attempt(function: Callable[[], Result]) -> Result | Exception:
    """The function's result, or the error that it raised."""
    try:
        return function()
    except synchronous(Exception) as error:
        return error


@contextlib.contextmanager
def checking() -> Iterator[None]:
    """Time a check, and then hand back the memory that eager's temporaries took, which compiled code will not reuse."""
    with timed("verify"):
        yield
        current_platform().trim_heap()
