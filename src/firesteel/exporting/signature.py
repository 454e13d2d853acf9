"""What callers see of all cases together: the sizes, their conditions, and the ports."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence

from torch import Tensor

from firesteel.capture.whole.results import Field, Path
from firesteel.exporting.arguments import ExampleCall, UniqueNames, memory_of
from firesteel.exporting.cases import Case, RefusedError
from firesteel.exporting.coverage import describe
from firesteel.exporting.domains import Domain, all_of, any_of, by_name, compare, symbol_of
from firesteel.exporting.library.abi import MAX_RANK
from firesteel.exporting.program import Condition, Port, Size, State
from firesteel.loops.ir import index as ix
from firesteel.loops.ir.analysis import buffer_of
from firesteel.report.journal import Break

MOST_CELLS = 4096


class Signature:
    def __init__(self, call: ExampleCall, cases: Sequence[Case]) -> None:
        self._cases = cases
        domains = [case.domain for case in cases]
        self._symbols = {each.name: symbol_of(each) for each in call.dimensions}
        # The dimensions that follow from others in every case are no sizes of their own.
        self.tied = {name: size for name, size in domains[0].equal.items() if self._is_always(name, size)}
        self.sizes = tuple(
            Size(name, min(each.ranges[name][0] for each in domains), max(each.ranges[name][1] for each in domains))
            for name in self._symbols
            if name not in self.tied
        )
        own = list(map(self._conditions_of, domains))
        self.margins = [all_of(each).margin for each in own]
        self.conditions = self._union(own)

        self.held = {key: tensor for case in cases for key, tensor in case.written.items()}
        self.held |= {id(tensor): tensor for case in cases for tensor in case.held.values()}
        given = {id(each.example): each.name for each in call.arguments if each.is_held}
        names = UniqueNames(each.name for each in call.arguments)
        known = {key: name for case in cases for key, name in case.names.items()}
        self.states = tuple(
            _state(given.get(key) or names.take(known.get(key) or "state"), tensor) for key, tensor in self.held.items()
        )
        is_input = lambda each: not (each.is_held and id(each.example) in self.held)
        self.arguments = [at for at, each in enumerate(call.arguments) if is_input(each)]  # by position
        self.inputs = tuple(
            Port(each.name, each.example.dtype, tuple(map(self.in_sizes, each.shape_at(self._symbols))))  # type: ignore[arg-type]
            for each in map(call.arguments.__getitem__, self.arguments)
        )
        self._require_like_outputs()
        self.paths = list(cases[0].outputs)
        self.outputs = tuple(self._output(names.take(_name_of(path)), path) for path in self.paths)
        for port in (*self.outputs, *(each.port for each in self.states)):
            if len(port.sizes) > MAX_RANK:
                raise RefusedError([Break(f"the tensor {port.name!r} has more than {MAX_RANK} dimensions", "", ())])

    def in_sizes(self, index: ix.Index) -> ix.Index:
        return by_name(index, self.tied)

    def _is_always(self, name: str, size: ix.Index) -> bool:
        return all(by_name(self._symbols[name] - size, case.domain.equal) == 0 for case in self._cases)

    def _conditions_of(self, domain: Domain) -> list[Condition]:
        found = []
        for size in self.sizes:
            symbol, (low, high) = self._symbols[size.name], domain.ranges[size.name]
            if size.name in domain.equal:
                found.append(compare(symbol, "==", self.in_sizes(domain.equal[size.name])))
            else:
                found += [compare(symbol, ">=", low)] * (low > size.low) + [compare(symbol, "<=", high)] * (
                    high < size.high
                )
        found += [Condition(self.in_sizes(each.margin), each.text) for each in domain.conditions]
        return [each for each in found if not ix.at_most(0, each.margin)]

    def _union(self, own: Sequence[Sequence[Condition]]) -> tuple[Condition, ...]:
        """Give the conditions that all cases share, and one more unless they fill the ranges between them."""
        common = [each for each in own[0] if all(each.margin in [it.margin for it in other] for other in own)]
        shared = {each.margin for each in common}
        rests = [[each for each in conditions if each.margin not in shared] for conditions in own]
        boxes = [
            case.domain.ranges
            for case in self._cases
            if all(self.in_sizes(each.margin) in shared for each in case.domain.conditions)
            and all(name in self.tied or isinstance(size, int) for name, size in case.domain.equal.items())
        ]
        if not all(rests) or self._are_filled_by(boxes):
            return tuple(common)
        return *common, any_of(list(map(all_of, rests)))

    def _are_filled_by(self, boxes: Sequence[Mapping[str, tuple[int, int]]]) -> bool:
        def starts(size: Size) -> set[int]:
            edges = (edge for box in boxes for edge in (box[size.name][0], box[size.name][1] + 1))
            return {size.low, *(edge for edge in edges if edge <= size.high)}

        corners = list(itertools.islice(itertools.product(*map(starts, self.sizes)), MOST_CELLS))
        holds = lambda box, corner: all(box[s.name][0] <= at <= box[s.name][1] for s, at in zip(self.sizes, corner))
        return len(corners) < MOST_CELLS and all(any(holds(box, corner) for box in boxes) for corner in corners)

    def _require_like_outputs(self) -> None:
        kinds = lambda case: {path: (buffer_of(each).dtype, len(each.sizes)) for path, each in case.outputs.items()}
        for case in self._cases:
            if kinds(case) != kinds(self._cases[0]):
                reason = f"where {describe(case.point)}, its results differ in their number, rank or dtype"
                raise RefusedError(
                    [Break(reason, "Narrow the range with mark_dynamic, or give `squeeze` its axis.", ())]
                )

    def _output(self, name: str, path: Path) -> Port:
        shapes = [case.shape_of(path) for case in self._cases]
        return Port(name, buffer_of(self._cases[0].outputs[path]).dtype, tuple(map(self._joined, zip(*shapes))))

    def _joined(self, sizes: Sequence[ix.Index]) -> ix.Index:
        """Give one expression that has each case's size in that case."""

        def is_zero(difference: ix.Index, domain: Domain) -> bool:
            difference = by_name(difference, domain.equal)
            return difference == 0 or compare(difference, "==", 0).margin in [each.margin for each in domain.conditions]

        for candidate in sizes:
            if all(is_zero(candidate - own, case.domain) for own, case in zip(sizes, self._cases)):
                return self.in_sizes(candidate)
        applies = (ix.minimum(ix.maximum(margin + 1, 0), 1) for margin in self.margins)  # 1 or 0
        return functools.reduce(ix.maximum, map(operator.mul, applies, map(self.in_sizes, sizes)))


def _state(name: str, tensor: Tensor) -> State:
    initial = memory_of(tensor).clone()
    return State(Port(name, tensor.dtype, tuple(initial.shape)), initial)


def _name_of(path: Path) -> str:
    steps = [step.name if isinstance(step, Field) else str(step) for step in path]
    return ".".join(steps if path and type(path[0]) is not int else ["output", *steps]) or "output"
