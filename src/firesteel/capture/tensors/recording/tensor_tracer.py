"""The interpreter with its tensor recorder, which compiles and guards the recorded graph when a segment ends."""

import dataclasses
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from firesteel.capture.interpreter.environment import Moment
from firesteel.capture.interpreter.eval_loop import Interpreter
from firesteel.capture.interpreter.exits import GraphBreak, RetraceState, RunEagerly
from firesteel.capture.interpreter.frames import is_own
from firesteel.capture.interpreter.hash_tables import KnownTable
from firesteel.capture.interpreter.tracer import Outcome
from firesteel.capture.interpreter.values import Known, Symbolic, Value, parts, reachable
from firesteel.capture.tensors.recording.dynamism import is_weight
from firesteel.capture.tensors.recording.graph_inputs import INT64, GraphInput, GraphInputs
from firesteel.capture.tensors.recording.op_recorder import OpRecorder
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp, build_graph, live_ops
from firesteel.capture.tensors.recording.shared_graphs import GraphIdentity, Sharing
from firesteel.guards.helpers import Samples, are_as_frozen, are_disjoint, flushes_denormals
from firesteel.guards.kinds import (
    Between,
    Equals,
    Guard,
    MarkedAs,
    TensorMatch,
    TensorMatchesPeer,
    Truth,
    metadata_guards,
)
from firesteel.guards.sources import BinarySource, Source, literal, tuple_source
from firesteel.marks import marked_bounds
from firesteel.options import Options
from firesteel.runtime.artifact import CompiledGraph
from firesteel.runtime.autograd.node import attach
from firesteel.runtime.cpu.binding import have_memory
from firesteel.runtime.ops.transforms import autograd_grad, require_gradients
from firesteel.support.strides import last_offset
from firesteel.torch_api.autograd import any_autocast_enabled
from firesteel.torch_api.symbolic import constant_of
from firesteel.torch_api.tracing import SETTINGS

Backend = Callable[[torch.fx.GraphModule, list[Any], Options], CompiledGraph]
Ops = list[RecordedOp]
Outliner = Callable[[Ops, Ops, Options], tuple[Ops, Ops]]  # rewrites a graph's ops and results
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


class GraphCall(NamedTuple):
    compiled: CompiledGraph
    inputs: list[Source]
    sharing: Sharing


class TensorRecorder(OpRecorder):
    """Closes the recorded graph."""

    def compile(self, outputs: list[Symbolic], backend: Backend, outline: Outliner) -> GraphCall | None:
        """Compile the graph, or return None if there is nothing to run. Later tracing may add only guards."""
        if self.skipped_modes:  # the code after this segment will need them
            self.tracer.retrace.needs_real_modes = True
            self.tracer.retrace.restart()
        if self.overrides.blocks:
            self.tracer.make_for_real(self.overrides.blocks[0])
        for precondition in self.preconditions:
            precondition(outputs)
        results = [output.node for output in outputs]
        if escaping := [stack for op, stack in self.confined.items() if self._escapes(op, results)]:
            self.tracer.retrace.escaping.update(escaping)
            self.tracer.retrace.restart()
        ops, read = live_ops(self.ops, results)
        if not outputs and all(map(self.modes.is_change, ops)):
            self.modes.replay(ops)
            return None
        inputs = self.inputs
        options = self.tracer.retrace.options
        if self.has_transforms or self.tracer.retrace.differentiates:
            inputs.single_row.rule_out("a transform or a backward pass is traced")
        inputs.single_row.settle(ops, results)
        inputs.require_guards_to_hold()
        self.modes.guard_modes()
        for reader in (flushes_denormals, *SETTINGS["warnings"]):  # constants are folded under the first
            self.modes.initial(reader)
        records_history = any(getattr(op.example, "requires_grad", False) for op in ops)
        if records_history and self.modes.initial(torch.is_anomaly_enabled):
            if not options.fullgraph:
                hint = "Turn it off once you have its report."
                raise RunEagerly("anomaly mode is on, and must see each operator", hint)
            self.needs_eager = True
        tensors = [op for op in read if isinstance(op.example, torch.Tensor)]
        symbols = inputs.symbols_in(op.example for op in read)
        placeholders = list(dict.fromkeys([*tensors, *symbols, *read]))
        if options.freeze:
            inputs.mark_weights(tensors)
        reals = [inputs.all[op].real for op in placeholders]
        if any(op.target is autograd_grad for op in ops):
            tracked = tuple(op for op in tensors if inputs.all[op].real.requires_grad)
            ops.insert(0, RecordedOp(require_gradients, tracked, {}, None, ops[0].stack))

        def compile_with(options: Options) -> tuple[CompiledGraph, Sharing]:
            with self.modes.compiling(ops, is_ours=not callable(options.backend)), inputs.single_row.unwatched():
                module = build_graph(placeholders, *outline(ops, results, options))
                module.meta["transformed"] = self.modes.follows_transforms
                identity = GraphIdentity(inputs, module, options, self.modes.settings())
                if borrowed := identity.borrow(self.tracer.retrace.variants):
                    return borrowed
                return backend(module, reals, options), identity.once_compiled()

        if self.modes.follows_transforms:
            self._require_transformable(ops, results, tensors)

        eager = dataclasses.replace(options, backend="eager", quantize=None, exclude=())
        compiled, sharing = compile_with(eager if self.needs_eager else options)
        if compiled.written and not self.needs_eager:
            written = [op for position, op in enumerate(tensors) if position in compiled.written]
            others = [op for position, op in enumerate(tensors) if position not in compiled.written]
            if not _guard_overlap(inputs, written, others):
                self.needs_eager = True
                compiled, sharing = compile_with(eager)
        if compiled.frozen:
            _guard_frozen(inputs, [placeholders[position] for position in sorted(compiled.frozen)])
        for postcondition in self.postconditions:
            postcondition()
        return GraphCall(compiled, [inputs.all[op].source for op in placeholders], sharing)

    def _require_transformable(self, ops: list[RecordedOp], results: list[RecordedOp], given: list[RecordedOp]) -> None:
        """A graph under transforms is called in several ways, so it must do no more than compute new tensors."""
        fakes = [op.example for op in results]
        owners = [self.inputs.cache.aliases(each) for each in fakes if isinstance(each, torch.Tensor)]
        taken = {self.inputs.cache.aliases(op.example) for op in given}
        if len(set(owners) - taken) < len(fakes):
            raise refusal_under_transform("gives a number, or a view of an argument or of another result")
        if any(map(self.modes.is_change, ops)) or self.modes.initial(any_autocast_enabled) or self.hooked:
            raise refusal_under_transform("uses autocast, a hook or a change of grad mode")

    def _escapes(self, op: RecordedOp, results: list[RecordedOp]) -> bool:
        """Tell whether the program can reach a confined value after the graph. A leaf's views lead to it."""
        if not isinstance(op.example, torch.Tensor):
            return op in results
        aliases = self.inputs.cache.aliases
        fakes = [each.example for each in results if getattr(each.example, "requires_grad", False)]
        is_on_a_context = any(each.target is attach for each in self.ops)
        return is_on_a_context or any(aliases(fake) is aliases(op.example) for fake in fakes)

    def guard(self) -> None:
        """Add the guards on input metadata and size relations. Call it last, when no more can be assumed."""
        if self.has_inputs:
            self.inputs.single_row.settle([], [])
            self.inputs.require_guards_to_hold()
            _guard_inputs(self.inputs)


def refusal_under_transform(cause: str) -> RunEagerly:
    reason = f"a torch.func transform is active around compiled code that {cause}"
    return RunEagerly(reason, "Compile the transformed function instead, as in `compile(vmap(f))`.")


class TorchTracer(Interpreter):
    """The interpreter, together with the recorder of its tensor operations."""

    graph: TensorRecorder

    def __init__(self, retrace: RetraceState) -> None:
        super().__init__(retrace)
        self.graph = TensorRecorder(self)

    def now(self) -> Moment:
        graph = self.graph
        return Moment(next(self.serials), self.step, len(graph.ops), graph.has_inputs and len(graph.inputs.all))

    def can_roll(self) -> bool:
        """Tell whether a Python loop may become a `loop` node here. Its fakes have no true autograd history."""
        options = self.retrace.options
        if callable(options.backend) or options.passes:  # the user's code is promised the operators themselves
            return False
        return not (self.graph.transform_levels or self.retrace.differentiates or self.graph.overrides.has_mode)

    def as_written(self, function: Any, /, *args: Value, **kwargs: Value) -> Outcome:
        """Trace a function's own code, bypassing its model, under guards on that code."""
        return self.inline(self.env.known(function, self.env.refer_to(function), typed=True), *args, **kwargs)

    def caller_is_in(self, folder: str) -> bool:
        """Tell whether the code being traced lies in a folder of torch."""
        codes = (frame.listing.code for frame in reversed(self.frames))
        return next(code for code in codes if not is_own(code)).co_filename.startswith(_TORCH_FOLDER + folder)


# Guards on a graph's inputs: their metadata, the relations between their sizes, and their overlap

MANY_PEERS = 8  # tensors of one symbolic geometry, as in a decoder's cache. More are compared with the first


def _guard_inputs(inputs: GraphInputs) -> None:
    env = inputs.env
    alike: dict[tuple[object, ...], list[Source]] = {}
    for op in inputs.tensors.values():
        if not (given := inputs.all[op]).is_guarded:
            geometry = (_tuple(inputs, each).text for each in (given.sizes, given.strides))
            peers = alike.setdefault(
                (given.real.dtype, given.real.device, given.real.is_conj(), given.real.is_neg(), *geometry), []
            )
            for guard in tensor_guards(inputs, given, peers[0] if len(peers) >= MANY_PEERS else None):
                env.guard(guard, cause=op.stack)
            peers.append(given.source)
    floats = {symbol for symbol, op in inputs.symbols.items() if type(op.example) is torch.SymFloat}
    for symbol, op in inputs.symbols.items():
        if symbol not in floats:
            env.guard(_bounds_guard(inputs, symbol, inputs.all[op]), cause=op.stack)
    for relation in [*inputs.fakes.assumptions(), *inputs.single_row.assumptions()]:
        ops = [op for symbol, op in inputs.symbols.items() if symbol in relation.free_symbols]
        if relation.is_Equality and floats & relation.free_symbols:
            for given in map(inputs.all.__getitem__, ops):  # floats are equal only if their bits are
                env.constant(env.known(given.real, given.source))
        elif ops and relation.free_symbols.isdisjoint(inputs.indices):  # a loop's count answers for those
            env.guard(Truth(inputs.source_of_expression(relation)), cause=ops[-1].stack)
    on_gpu = [op for op in inputs.tensors.values() if inputs.all[op].real.is_cuda]
    if on_gpu and not inputs.may_be_wrapped:
        listed = tuple_source(inputs.all[op].source for op in on_gpu)
        env.guard(Truth(env.refer_to(have_memory).call(listed)), cause=on_gpu[0].stack)


def tensor_guards(inputs: GraphInputs, given: GraphInput, peer: Source | None = None) -> Iterator[Guard]:
    real, source = given.real, given.source
    flags = {"is_conj": real.is_conj(), "is_neg": real.is_neg()}
    has_a_row = not (inputs.may_be_wrapped or any(flags.values()))
    if _are_static([*given.sizes, *given.strides]) and has_a_row:
        yield TensorMatch(source, real.dtype, real.device, tuple(given.sizes), tuple(given.strides))
    else:
        sizes, strides = _tuple(inputs, given.sizes), _tuple(inputs, given.strides)
        if peer is None or not has_a_row:
            yield from metadata_guards(source, real.dtype, real.device, sizes, strides, **flags)
        else:
            yield TensorMatchesPeer(source, peer, real.dtype, real.device, sizes, strides)
    if real.is_floating_point() or real.is_complex():
        yield Truth(source.attribute("requires_grad"), real.requires_grad)
    if given.sizes and not is_weight(real, source):
        # A tensor that is marked with other ranges must meet the tracer, which enforces them.
        yield MarkedAs(source, inputs.env.refer_to(marked_bounds), literal(marked_bounds(real)))


def _are_static(numbers: Sequence[object]) -> bool:
    return all(type(number) is int for number in numbers)


def _tuple(inputs: GraphInputs, numbers: Sequence[Any]) -> Source:
    return literal(tuple(numbers)) if _are_static(numbers) else tuple_source(map(inputs.source_of, numbers))


def _bounds_guard(inputs: GraphInputs, symbol: Any, given: GraphInput) -> Guard:
    least, greatest = inputs.fakes.bounds(symbol)
    if type(given.origin.obj) is int:  # unlike a size, it may not fit a register
        least = INT64[0] if least is None else least
        greatest = INT64[-1] if greatest is None else greatest
    if greatest is None:
        return Truth(BinarySource(given.source, ">=", literal(least)))
    return Between(given.source, literal(least), literal(greatest))


def _guard_overlap(inputs: GraphInputs, written: list[RecordedOp], others: list[RecordedOp]) -> bool:
    """Assume that the written tensors stay apart from all the rest, or go on overlapping. Return which."""
    count = sum(inputs.all[op].real.numel() > 0 for op in written)
    tensors = [inputs.all[op] for op in written + others if inputs.all[op].real.numel()]
    if not count or len(tensors) < 2:
        return True
    reals = [given.real for given in tensors]
    apart = are_disjoint(reals, [_span(real.shape, real.stride(), real) for real in reals], count)
    lengths = _tuple(inputs, [constant_of(_span(given.sizes, given.strides, given.real)) for given in tensors])
    listed = tuple_source(given.source for given in tensors)
    call = inputs.env.refer_to(are_disjoint).call(listed, lengths, literal(count))
    inputs.env.guard(Truth(call, apart), cause=written[0].stack)
    return apart


def _span(sizes: Sequence[Any], strides: Sequence[Any], like: torch.Tensor) -> Any:
    """Count the bytes from the start of a tensor's first element to the end of its last."""
    return (1 + last_offset(sizes, strides)) * like.element_size()


def _guard_frozen(inputs: GraphInputs, ops: Sequence[RecordedOp]) -> None:
    """Assume that the weights whose values were compiled in are the same tensors, and have not been written."""
    weights = [inputs.all[op] for op in ops]
    for op, given in zip(ops, weights):
        inputs.env.constant(given.origin)
        inputs.env.guard(Equals(given.source.attribute("_version"), literal(given.real._version)), cause=op.stack)
    owners = frozenset(id(given.origin.obj) for given in weights)
    known = inputs.env.refer_to(Samples.of([given.real for given in weights])._replace(owners=owners))
    listed = tuple_source(given.source for given in weights)
    inputs.env.guard(Truth(inputs.env.refer_to(are_as_frozen).call(listed, known)), cause=ops[0].stack)


# Side effects in a traced call that eager would run twice, or perhaps not at all


@contextmanager
def without_effects(tracer: TorchTracer, what: str, given: Iterable[Value]) -> Iterator[None]:
    """Break the graph if the code traced in here writes to an outside object, or to one reachable from `given`."""
    made = reachable(given)
    before = _outside(tracer), list(map(parts, made))
    yield
    if (_outside(tracer), list(map(parts, made))) != before:
        raise GraphBreak(f"{what} has side effects", "Move them out of it.")


def _outside(tracer: TorchTracer) -> tuple[Any, ...]:
    items = {each: list(each.all() if each.changed else each.appended()) for each in tracer.known_sequences()}
    changed = {each: (values, len(each.dropped)) for each, values in items.items() if each.is_modified}
    last = {(table, tracer.key(key)): value for table in tracer.edited for key, value in table.edits}
    edits = {place: value for place, value in last.items() if not _is_put_back(*place, value)}
    return len(tracer.env.writes), tracer.graph.inputs.writes(), changed, edits


def _is_put_back(table: KnownTable, key: Hashable, value: Value | None) -> bool:
    """Tell whether an edit restores the original item, as `functional_call` does with the weights it swaps."""
    if key in table.read:
        return table.read[key] is value
    if type(value) is not Known or value.source.operands[:1] != [table.source]:
        return False
    return type(table.real) is dict and table.real.get(key) is value.obj
