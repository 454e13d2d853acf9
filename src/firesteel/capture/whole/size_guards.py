"""What a trace has assumed of its inputs' sizes, and the numbers that it computes from them ahead of the graph."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from firesteel.capture.tensors.recording.graph_inputs import GraphInputs
from firesteel.guards import kinds, sources
from firesteel.guards.helpers import are_disjoint
from firesteel.guards.printers import evaluate
from firesteel.guards.sources import BinarySource, CallSource, LiteralSource, Source, UnarySource
from firesteel.support.lines import Stack

Term = Any  # a plain value, a sympy expression, or an `Applied`


class Applied(NamedTuple):
    function: Callable[..., Any] | None  # None: some function that only Python can apply
    args: tuple[Term, ...]


class SizeGuard(NamedTuple):
    condition: Term
    stack: Stack


class SizeFacts(NamedTuple):
    dimensions: dict[Any, tuple[torch.Tensor, int]]  # for each symbol of a size, where it was read
    numbers: dict[Any, Term]  # what each other symbol stands for
    values: dict[Any, Any]  # of all symbols, in the traced call
    guards: list[SizeGuard]


def size_facts(inputs: GraphInputs, scope: Mapping[str, Any], stacks: Sequence[Stack]) -> SizeFacts:
    """`stacks` has the user's line for the first of torch's assumptions. `scope` is that of the trace's sources."""
    facts = SizeFacts({}, {}, {}, [])
    sizes: dict[Source, Term] = {}
    for symbol, op in inputs.symbols.items():
        given = inputs.all[op]
        facts.values[symbol] = given.real
        match given.source:
            case sources.ItemSource(sources.AttrSource(_, "shape"), LiteralSource(axis)):
                facts.dimensions[symbol], sizes[given.source] = (given.origin.obj, axis), symbol
    if not sizes:
        return facts
    reader = _Reader(sizes | inputs.formulas, scope)
    for symbol, op in inputs.symbols.items():
        if symbol not in facts.dimensions:
            facts.numbers[symbol] = reader.term(inputs.all[op].source)
        if type(op.example) is torch.SymInt:
            for function, bound in zip((operator.ge, operator.le), inputs.fakes.bounds(symbol)):
                facts.guards.extend([] if bound is None else [SizeGuard(Applied(function, (symbol, bound)), ())])
    relations = [*inputs.fakes.assumptions(), *inputs.single_row.assumptions()]
    for relation, stack in zip(relations, [*stacks, *[()] * len(relations)]):
        if relation.free_symbols <= inputs.symbols.keys():  # a loop's count answers for the others
            facts.guards.append(SizeGuard(relation, stack))
    for guard, stack in inputs.env.guards.values():
        facts.guards.extend(SizeGuard(each, stack) for each in reader.conditions(guard))
    for op in inputs.tensors.values():  # a size may have chosen it
        if used := reader.sizes_in([inputs.all[op].source]):
            facts.guards.append(SizeGuard(Applied(None, used), op.stack))
    return facts


class _Reader:
    """Turns the sources and guards that depend on sizes into terms."""

    def __init__(self, sizes: Mapping[Source, Term], scope: Mapping[str, Any]) -> None:
        self._sizes, self._scope = sizes, scope

    def sizes_in(self, roots: Sequence[Source]) -> tuple[Term, ...]:
        suspects = [root for root in roots if any(map(root.may_contain, self._sizes))]
        return tuple(self._sizes[each] for each in sources.reachable(suspects) if each in self._sizes)

    def term(self, source: Source) -> Term:
        if source in self._sizes:
            return self._sizes[source]
        if not (used := self.sizes_in([source])):
            return evaluate(source, self._scope)
        match source:
            case BinarySource(left, symbol, right):
                return Applied(getattr(operator, sources.BINARY_OPERATORS[symbol]), (self.term(left), self.term(right)))
            case UnarySource(symbol, operand):
                return Applied(getattr(operator, sources.UNARY_OPERATORS[symbol]), (self.term(operand),))
            case CallSource(callee, args, ()) if not self.sizes_in([callee]):
                return Applied(self.term(callee), tuple(map(self.term, args)))
        return Applied(None, used)

    def conditions(self, guard: kinds.Guard) -> Iterator[Term]:
        if not (used := self.sizes_in(guard.operands)):
            return
        subject = self.term(guard.subject)
        if isinstance(subject, Applied) and subject.function is are_disjoint:  # which the caller sees to
            return
        match guard:
            case kinds.Truth(_, holds):
                yield subject if holds else Applied(operator.not_, (subject,))
            case kinds.Identical(_, LiteralSource(bool(truth)), holds):
                yield subject if holds == truth else Applied(operator.not_, (subject,))
            case kinds.Equals(_, expected):
                yield Applied(operator.eq, (subject, self.term(expected)))
            case kinds.Exists() | kinds.HasType() | kinds.Identical(_, _, False) if _is_arithmetic(subject):
                pass  # whatever uses such a number computes it, or fixes the sizes
            case _:
                yield Applied(None, used)


def _is_arithmetic(term: Term) -> bool:
    if not isinstance(term, Applied):
        return isinstance(term, int | float) or hasattr(term, "free_symbols")
    return term.function is not None and all(map(_is_arithmetic, term.args))
