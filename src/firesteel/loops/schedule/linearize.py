"""Turns a fused group's terms into statements: each value once, in the outermost place that can hold it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from firesteel.loops import ir
from firesteel.loops.ir.index import Index, Symbol, extent_of, product
from firesteel.loops.lower.axes import Indices, address, varying
from firesteel.loops.lower.lazy import Read, Stage
from firesteel.loops.lower.terms import HALVES, Mask, Range, Term
from firesteel.loops.schedule.group import Effect, Group

WORTH_KEEPING = 4  # the cost from which a later pass recalls a value instead of computing it again
LONGEST_KEPT_ROW = 1 << 18


@dataclass
class Draft:
    """A kernel in the group's own names, whose loops are not yet arranged. A pointer is a place in `buffers`."""

    loops: Sequence[Symbol]
    ordered: Sequence[Symbol]
    buffers: list[ir.Buffer] = field(default_factory=list)
    body: list[ir.Statement] = field(default_factory=list)


@dataclass
class _Scope:
    nest: int | None
    body: list[ir.Statement]
    values: dict[Any, Any] = field(default_factory=dict)  # by term, and by what their statements compute


def emit(group: Group, effects: Sequence[Effect], buffer_of: Callable[[Stage], ir.Buffer]) -> Draft:
    return _Emitter(group, buffer_of).run(effects)


class _Emitter:
    def __init__(self, group: Group, buffer_of: Callable[[Stage], ir.Buffer]) -> None:
        self.group, self.buffer_of = group, buffer_of
        self.draft = Draft(group.loops, group.nests[0] if group.ordered else ())
        self.outer = self.scope = _Scope(None, self.draft.body)
        self.kept: dict[Term, ir.Value] = {}  # what earlier passes computed
        self.recalled: set[Term] = set()
        self.places: dict[Term, tuple[int | None, int]] = {}
        self.reductions: list[Term] = []
        self.pointers: dict[str, int] = {}
        self.count = 0

    def run(self, effects: Sequence[Effect]) -> Draft:
        """A pass holds what loops over one nest and needs the same number of passes before it."""
        placed = [(self.place_effect(effect), effect) for effect in effects]
        last = max([level for (_, level), _ in placed] + [self.places[term][1] - 1 for term in self.reductions])
        passes: dict[tuple[int, int], list[Term | Effect]] = {}
        for term in self.reductions:
            passes.setdefault((self.places[term][1] - 1, term.detail[1]), []).append(term)
        for (nest, level), effect in placed:
            if nest is not None:
                level = (
                    last
                    if self.overwrites(effect)
                    else min((at for at, other in passes if other == nest and at >= level), default=level)
                )
                passes.setdefault((level, nest), []).append(effect)
        overwriting = {nest for (nest, _), effect in placed if self.overwrites(effect)}
        for key in sorted(passes, key=lambda key: (key[0], key[1] in overwriting)):
            self.run_pass(key[1], passes[key])
        self.perform([effect for (nest, _), effect in placed if nest is None])
        return self.draft

    def overwrites(self, effect: Effect) -> bool:
        """A store to an input comes after every load, which may be of the old value."""
        return effect.place is not None and self.buffer_of(effect.place.stage).storage is ir.Storage.INPUT

    def run_pass(self, nest: int, work: Sequence[Term | Effect]) -> None:
        self.scope = scope = _Scope(nest, [])
        results = {}
        for term in work:
            if isinstance(term, Term):
                operand = self.value(term.args[0])
                results[term] = self.define(scope, ir.Reduce, term.dtype, term.detail[0], operand)
        self.perform([each for each in work if isinstance(each, Effect)])
        self.outer.values.update(results)
        self.outer.body.append(ir.SerialLoop(tuple(self.group.nests[nest]), tuple(scope.body)))
        for term, value in scope.values.items():
            if isinstance(term, Term) and term not in self.recalled:
                self.kept[term] = value
        self.scope = self.outer

    def perform(self, effects: Sequence[Effect]) -> None:
        done: list[ir.Statement] = []
        for place, term, combine, condition in effects:
            if place is None:
                done.append(ir.Check(self.value(term)))
            else:
                value = self.value(term.stored_as(place.dtype))
                pointer, index = self.locate(place)
                done.append(
                    ir.Store(pointer, index, value, None if condition is None else self.value(condition), combine)
                )
        self.scope.body += done

    def place_effect(self, effect: Effect) -> tuple[int | None, int]:
        nest, level = self.place(effect.value)
        if effect.place is not None:
            own, own_level = self.place(effect.place)
            nest, level = (nest if own is None else own), max(level, own_level)
        return (0 if self.group.ordered and effect is self.group.effects[0] else nest), level

    def place(self, term: Term) -> tuple[int | None, int]:
        """The nest that a term varies in, if any, and how many passes must end before it can be computed."""
        if (known := self.places.get(term)) is not None:
            return known
        indices: Indices = ()
        operands: Sequence[Term] = term.args
        if isinstance(term, Read):
            if term.inlined is not None:
                operands = (term.inlined,)
            else:
                indices = (*term.coordinates, *(condition.value for condition in term.mask))
        elif term.op in ("position", "within"):
            indices = (term.detail if term.op == "position" else term.detail.value,)
        nest, level = None, 0
        if indices:
            nest, operands = (
                self.group.nest_of(indices),
                [self.group.lookups[each][0] for each in self.lookups(indices)],
            )
        for operand in operands:
            its_nest, its_level = self.place(operand)
            nest, level = (nest if its_nest is None else its_nest), max(level, its_level)
        if term.op == "reduce":
            nest, level = None, level + 1
            self.reductions.append(term)
        self.places[term] = result = (0 if term.op == "scan" else nest), level
        return result

    def lookups(self, indices: Indices) -> list[Symbol]:
        return [symbol for symbol in self.group.lookups if symbol in varying(indices)]

    def value(self, term: Term) -> ir.Value:
        while isinstance(term, Read) and term.inlined is not None:
            term = term.inlined
        scope = self.outer if self.place(term)[0] is None else self.scope
        if term not in scope.values:
            if term in self.kept and self.worth_recalling(term):
                self.recalled.add(term)
                scope.values[term] = self.define(scope, ir.Reload, term.dtype, self.kept[term])
            else:
                scope.values[term] = self.compute(term, scope)
        return scope.values[term]

    def worth_recalling(self, term: Term) -> bool:
        assert self.scope.nest is not None
        length = product(map(extent_of, self.group.nests[self.scope.nest]))
        if term.dtype in HALVES or (isinstance(length, int) and length > LONGEST_KEPT_ROW):
            return False
        return term in self.recalled or self.cost(term, set()) >= WORTH_KEEPING

    def cost(self, term: Term, seen: set[Term]) -> int:
        """Of computing `term` again in this pass."""
        while isinstance(term, Read) and term.inlined is not None:
            term = term.inlined
        if term in seen or term in self.scope.values or self.place(term)[0] is None:
            return 0
        seen.add(term)
        if term in self.recalled:
            return 1
        if isinstance(term, Read):
            return WORTH_KEEPING if self.lookups(term.coordinates) else 2
        return term.cost + sum(self.cost(arg, seen) for arg in term.args)

    def compute(self, term: Term, scope: _Scope) -> ir.Value:
        dtype = term.dtype
        if isinstance(term, Read):
            pointer, index = self.locate(term)
            return self.define(scope, ir.Load, dtype, pointer, index, self.mask(term.mask))
        match term.op:
            case "constant":
                return self.define(scope, ir.Constant, dtype, term.detail, key=repr(term.detail))
            case "argument":
                return self.define(scope, ir.Argument, dtype, term.detail)
            case "produced":
                return self.define(scope, ir.ContractionResult, dtype)
            case "position":
                return self.define(scope, ir.IndexValue, dtype, self.index(term.detail))
            case "within":
                return self.within(term.detail)
            case "scan":
                return self.define(scope, ir.Scan, dtype, term.detail, self.value(term.args[0]))
            case "cast" if dtype in HALVES and (narrow := _before_widening(term.args[0], dtype)) is not None:
                return self.value(narrow)
        return self.define(scope, ir.Apply, dtype, term.op, tuple([self.value(arg) for arg in term.args]))

    def define(self, scope: _Scope, kind: Any, dtype: torch.dtype, *fields: Any, key: object = None) -> ir.Value:
        key = (kind, dtype, key or fields)
        if key not in scope.values:
            scope.values[key] = result = ir.Value(self.count, dtype)
            scope.body.append(kind(result, *fields))
            self.count += 1
        return scope.values[key]

    def index(self, index: Index) -> Index:
        for symbol in self.lookups((index,)):
            term = self.group.lookups[symbol][0]
            scope = self.outer if self.place(term)[0] is None else self.scope
            if symbol not in scope.values:
                scope.values[symbol] = value = self.value(term)
                scope.body.append(ir.IndirectIndex(symbol, value))
        return self.group.resolve((index,))[0]

    def locate(self, read: Read) -> tuple[int, Index]:
        buffer = self.buffer_of(read.stage)
        if buffer.name not in self.pointers:
            self.pointers[buffer.name] = len(self.draft.buffers)
            self.draft.buffers.append(buffer)
        return self.pointers[buffer.name], self.index(address(self.group.resolve(read.coordinates), read.stage.strides))

    def within(self, condition: Range) -> ir.Value:
        scope = self.outer if self.place(Term("within", torch.bool, detail=condition))[0] is None else self.scope
        return self.define(scope, ir.InRange, torch.bool, self.index(condition.value), condition.low, condition.high)

    def mask(self, mask: Mask) -> ir.Value | None:
        result = None
        for condition in mask:
            value = self.within(condition)
            if result is not None:
                inner = any(self.group.nest_of((each.value,)) is not None for each in mask)
                value = self.define(self.scope if inner else self.outer, ir.Apply, torch.bool, "and", (result, value))
            result = value
        return result


def _before_widening(term: Term, dtype: torch.dtype) -> Term | None:
    while isinstance(term, Read) and term.inlined is not None:
        term = term.inlined
    return term.args[0] if term.op == "cast" and term.args[0].dtype == dtype else None
