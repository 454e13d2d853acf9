"""Turns an observed call into a summary, and replays that for another module in place of tracing it.

Each read of the module has left a guard on a source that leads through it. So another module would be traced in just
the same way if it passes those guards, with the sources rerooted, and if its arguments have the same form.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from firesteel.capture.blocks.interface import Interface, NewContainer, NotRepeatable, Template
from firesteel.capture.blocks.surroundings import Surroundings
from firesteel.capture.blocks.visits import (
    Stretch,
    Visit,
    addresses_of,
    as_index,
    form_of_answer,
    is_of_one_block,
    method_of,
)
from firesteel.capture.interpreter.hash_tables import KnownTable
from firesteel.capture.interpreter.values import Concrete, Const, Known, Symbolic, Value, is_plain
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp, scalars_in
from firesteel.capture.tensors.recording.tensor_tracer import tensor_guards
from firesteel.guards.helpers import SCOPE
from firesteel.guards.kinds import Assumption, Like, Pattern
from firesteel.guards.printers import Tabulation, define, evaluate
from firesteel.guards.sources import RootSource, Source, is_input, reachable, rerooting
from firesteel.support.interrupts import synchronous
from firesteel.support.lines import Stack
from firesteel.support.source import execute
from firesteel.support.trees import leaves, map_leaves


class Summary:
    """What one call read and did. Making one raises NotRepeatable if that may depend on more than its guards say."""

    def __init__(self, visit: Visit, name: str) -> None:
        self.visit, self.tracer, self.root = visit, visit.tracer, visit.module.source
        env, inputs = self.tracer.env, self.tracer.graph.inputs
        touched = sorted((each for each in visit.touched if type(each) is Known), key=lambda each: each.source.text)
        self.own = [each for each in touched if self._is_own(each.source)]
        self.shared = addresses_of(visit.touched) - addresses_of(self.own)
        made = sorted(filter(None, (inputs.tensors.get(id(each.obj)) for each in touched)), key=_position(inputs.all))
        self.weights = {op: inputs.all[op] for op in made if self._is_own(inputs.all[op].source)}
        self.shared_tensors = [op for op in made if op not in self.weights]
        self._check_reach()
        self._check_ops()
        self._keep_identified_apart()
        reached = env.reached().items()
        numbers = [(source, obj) for source, obj in reached if isinstance(obj, (int, float)) and self._is_own(source)]
        self.numbers = [source for source, obj in numbers if inputs.dynamism.has_seen(obj, source)]
        leaving = [each for stretch in visit.stretches for each in _knowns_in(stretch.leaving) if visit.is_own(each)]
        self.reads = list(dict.fromkeys([self.root, *[each.source for each in (*self.own, *leaving)], *self.numbers]))
        assumptions = self._assumptions()
        self._read = self._reader(self._pattern(name, assumptions))
        self.patterns = self._split(name, assumptions)
        self.replays: list[Replay] = []

    def read(self, module: object) -> dict[Source, Any] | None:
        """Return what the sources reach in another module, or None if it fails a guard."""
        found = self._read(module)
        return dict(zip(self.reads, found, strict=True)) if type(found) is list else None

    @functools.cached_property
    def _ownership(self) -> dict[str, bool]:
        return {self.root.text: True}

    def _is_own(self, source: Source) -> bool:
        if not source.may_contain(self.root):
            return False
        if source.text not in self._ownership:
            is_known = any(self._ownership.get(each.text) for each in source.operands)
            self._ownership[source.text] = is_known or source.depends_on(self.root)
        return self._ownership[source.text]

    # What rules a summary out

    def _check_reach(self) -> None:
        """A source through the module must stand for `self`, so the block may not have got there from above."""
        holder = self.tracer.env.value_at(self.root.operands[0]) if self.root.operands else None
        if holder is None:  # a class's namespace, say, whose reads a visit does not see
            may_be_reached = not is_input(self.root)
        else:  # nor does it see that of a method's receiver
            may_be_reached = type(holder.obj) is types.MethodType or id(holder.obj) in addresses_of(self.visit.touched)
        if may_be_reached or any(map(self.visit.is_own, self.visit.interface.objects)):
            raise NotRepeatable

    def _check_ops(self) -> None:
        """Its sizes must follow from its arguments', and its tensors from those and from the module's."""
        inputs = self.tracer.graph.inputs
        ops = [op for stretch in self.visit.stretches for op in stretch.ops]
        known = {*ops, *self.weights, *self.shared_tensors, *[each.node for each in self.visit.interface.tensors]}
        operands = [each for each in leaves([(op.args, op.kwargs) for op in ops], RecordedOp) if each not in known]
        scalars = [each for op in (*ops, *operands) for example in leaves(op.example) for each in scalars_in(example)]
        if any(isinstance(each.example, torch.Tensor) for each in operands) or not all(map(inputs.is_backed, scalars)):
            raise NotRepeatable
        # Such a write bumps no version, and the copies of views in a replay would not show what it reaches.
        if any(getattr(op.target, "__name__", "").startswith(("_foreach", "_fused")) for op in ops):
            raise NotRepeatable
        is_written = any(inputs.cache.aliases(op.example).writes for op in (*self.weights, *self.shared_tensors))
        is_dynamic = any(scalars_in(op.example) for op in self.weights)
        others = *inputs.symbols.values(), *inputs.generators.values()
        if is_written or is_dynamic or any(self._is_own(inputs.all[op].source) for op in others):
            raise NotRepeatable

    def _keep_identified_apart(self) -> None:
        """Guard now, and not only at the segment's end, that the objects which it may have put in a set differ."""
        env = self.tracer.env
        if not any(map(env.is_identified, self.own)):
            return
        tables = [each.content for each in self.visit.touched if isinstance(each.content, KnownTable)]
        keys = [key for table in tables if table.complete for key in table.keys()]
        if not all(isinstance(key, Concrete) and is_plain(type(key.obj)) for key in keys):
            raise NotRepeatable  # another module may be among them
        by_class: dict[type, list[Source]] = {}
        for each in self.visit.touched:
            if isinstance(each, (Const, Known)) and env.is_identified(each):
                by_class.setdefault(type(each.obj), []).append(env.source_of(each))
        for sources in sorted((sorted(each, key=repr) for each in by_class.values()), key=repr):
            env.keep_apart(sources, [])

    # Guards

    def _assumptions(self) -> list[Assumption]:
        """Return all the guards on the module so far, which include those that the call relied on."""
        graph = self.tracer.graph
        candidates = [(key, each) for key, each in self.tracer.env.guards.items() if each.guard.may_contain(self.root)]
        shared = (each for key, each in candidates if not is_of_one_block(key))
        own = [each for each in shared if any(map(self._is_own, each.guard.operands))]
        of_weights = [(op, guard) for op, given in self.weights.items() for guard in tensor_guards(graph.inputs, given)]
        return own + [Assumption(guard, op.stack) for op, guard in of_weights]

    def _pattern(self, name: str, assumptions: Sequence[Assumption], given: Sequence[Source] = ()) -> Pattern:
        """Its parameters are the module, the `given` sources, and those that do not lead through the module."""

        def is_parameter(source: Source) -> bool:
            return source == self.root or source in given or not self._is_own(source)

        operands = [source for guard, _ in assumptions for source in guard.operands] + ([] if given else self.reads)
        found = filter(is_parameter, reachable(operands, stops_at=is_parameter))
        others = [each for each in found if each != self.root and (each.operands or type(each) is RootSource)]
        return Pattern(name, (self.root, *others), tuple(assumptions))

    def _split(self, name: str, assumptions: Sequence[Assumption]) -> list[Pattern]:
        """Return a pattern that a table can check, and one for the rest, which starts from what the table has found."""
        table = Tabulation([each.text for each in self._pattern(name, assumptions).parameters], assumptions, ())
        residual = set(map(id, table.residual))
        tabled = self._pattern(name, [each for each in assumptions if id(each) not in residual])
        rest = self._pattern(f"{name}rest", table.residual, [self.root, *table.kept])
        return [tabled, rest] if residual else [tabled]

    def _reader(self, pattern: Pattern) -> Callable[[object], object]:
        env = self.tracer.env
        scope = {**SCOPE, **{name: each.binding for name, each in env.references.items()}, "binds": lambda *_: False}

        def value_of(source: Source) -> object:
            known = filter(None, map(env.value_at, reachable([source], stops_at=lambda each: bool(env.value_at(each)))))
            variables = {f"given{at}": each for at, each in enumerate(known)}
            objects = {name: each.obj for name, each in variables.items()}
            return evaluate(source, scope | objects, {each.source: name for name, each in variables.items()})

        try:
            others = [known.obj if (known := env.value_at(each)) else value_of(each) for each in pattern.parameters[1:]]
        except synchronous(Exception):
            raise NotRepeatable from None
        function = execute(define(pattern, self.reads)[0], "summary", scope)[pattern.name]
        return lambda module: function(module, *others)


class Replay:
    """One use of a summary."""

    def __init__(self, summary: Summary, module: Known, found: Mapping[Source, Any], interface: Interface) -> None:
        self.summary, self.module, self.found, self.interface = summary, module, found, interface
        self.tracer = summary.tracer
        self.reroot = rerooting(summary.root, module.source)
        self._ops: dict[RecordedOp, RecordedOp] = {}  # this call's, for the summary's
        self._stack = self.tracer.stack()

    def move(self, value: Known) -> Known:
        """Return the value that takes the place of one of the summary's."""
        if value.source not in self.found:
            return value
        return self.tracer.env.known(self.found[value.source], self.reroot(value.source))

    def begin(self) -> bool:
        """Assume that the module is like the summary's, and take its weights. If it returns False, trace the call."""
        summary, env, inputs = self.summary, self.tracer.env, self.tracer.graph.inputs
        varies = [inputs.dynamism.number_varies(self.found[each], self.reroot(each)) for each in summary.numbers]
        if any(varies) or not self._finds_all_as_it_was():
            return False
        if is_other := self.module.source != summary.root:
            for pattern in summary.patterns:
                subject, *others = map(self.reroot, pattern.parameters)
                env.guard(Like(subject, summary.root, pattern, tuple(others)))
            summary.replays.append(self)
        for op, model in summary.weights.items():
            weight = self.move(model.origin)
            weight.typed = True
            own = self._ops[op] = inputs.tensor_like(self.tracer.graph.known(weight), op, self._place(op.stack))
            if scalars_in(own.example):
                return False
            if is_other and inputs.all[own].origin is weight:
                inputs.all[own].is_guarded = True
        if self.tracer.retrace.options.freeze:  # which looks for constants among the attributes of these
            for each in summary.own:
                if isinstance(each.obj, torch.nn.Module):
                    env.canonical(self.move(each))
        return self._are_tensors_unwritten()

    def run(self) -> Value:
        """Record the ops, and trace the callouts. Raise NotRepeatable if one of those ends in another way."""
        tracer, model = self.tracer, self.summary.visit.interface.tensors
        *callouts, last = self.summary.visit.stretches
        for stretch in callouts:
            self._record(stretch, model)
            args, kwargs = tracer.unpack(self.interface.build(stretch.leaving, self._ops, self._move_index))
            named = {tracer.constant(name): each for name, each in tracer.table(kwargs).entries()}
            assert stretch.method is not None
            touched = tracer.env.touched = set[Value]()
            answer = tracer.run(tracer.call(stretch.method, tracer.unpack(args), named))
            tracer.env.touched = None
            if form_of_answer(self.interface, answer) != stretch.answer or self.summary.visit.is_disturbed_by(touched):
                raise NotRepeatable
            if not (self._finds_all_as_it_was() and self._are_tensors_unwritten()):
                raise NotRepeatable
        self._record(last, model)
        return self.interface.build(last.leaving, self._ops, self.move)

    def _finds_all_as_it_was(self) -> bool:
        tracer, summary = self.tracer, self.summary
        if any(table.base is type for table in tracer.edited):
            return False
        own = {id(self.found[each.source]) for each in summary.own}
        now = Surroundings(tracer, own | summary.shared)
        if not (now.written.isdisjoint(own) and now.agrees_with(summary.visit.surroundings, summary.shared)):
            return False
        return all(method_of(tracer, obj, name) is function for obj, name, function in summary.visit.lookups.values())

    def _are_tensors_unwritten(self) -> bool:
        aliases = self.tracer.graph.inputs.cache.aliases
        weights = map(self._ops.__getitem__, self.summary.weights)
        return not any(aliases(op.example).writes for op in (*weights, *self.summary.shared_tensors))

    def _move_index(self, value: Known) -> Value:
        if value not in self.summary.visit.indices:
            return value
        moved = self.move(value)
        if self.tracer.graph.inputs.follows_a_change(moved.source):
            raise NotRepeatable
        return as_index(self.tracer, moved)

    def _record(self, stretch: Stretch, model: Sequence[Symbolic]) -> None:
        graph, ops, metas = self.tracer.graph, self._ops, self.summary.visit.metas
        ops |= {old.node: new.node for old, new in zip(model, self.interface.tensors)}
        shift = len(graph.ops) - stretch.start
        for op in stretch.ops:
            args, kwargs = map_leaves(lambda each: ops.get(each, each), (op.args, op.kwargs), RecordedOp)
            copy = ops[op] = graph.add(op.target, args, kwargs, op.example, optional=op.optional)
            copy.stack = self._place(op.stack)
            if op in metas:
                copy.meta = {key: each + shift if key == "recompute" else each for key, each in metas[op].items()}

    def _place(self, stack: Stack) -> Stack:
        """Move the user's lines inside the summary's call to this one."""
        there = self.summary.visit.stack
        return stack if there == self._stack else self._stack + stack[len(there) :]


def _position(ordered: Iterable[RecordedOp]) -> Callable[[RecordedOp], int]:
    return {op: at for at, op in enumerate(ordered)}.__getitem__


def _knowns_in(template: Template) -> list[Known]:
    if type(template) is NewContainer:
        return [each for part in template.parts for each in _knowns_in(part)]
    return [template] if type(template) is Known else []
