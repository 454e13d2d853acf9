"""Lowers the nodes that have bodies: calls, loops and branches.

A body is lowered, fused and scheduled by itself, over buffers that are its parameters. The node becomes an `Expansion`,
which says what memory each parameter stands for. So a body that many calls share is scheduled once, and its kernels
are the same objects in each. A call that shares its body with no other is inlined.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from firesteel.loops import ir
from firesteel.loops.ir import analysis
from firesteel.loops.ir.axes import Indices, dense
from firesteel.loops.ir.index import Expr, Index, Symbol, maximum, product
from firesteel.loops.ir.rewrite import Steps
from firesteel.loops.lower import layout
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.graph_lowering import GraphLowering, LoweredGraph
from firesteel.loops.lower.operators.promotion import element
from firesteel.loops.lower.rules import require
from firesteel.loops.lower.stages import BufferStage, Computed, Expansion, Lazy, Stage, StridedView
from firesteel.loops.schedule.fuse import fuse
from firesteel.loops.schedule.loop_bodies import copy_of, in_place, stencils_out_of_place, without_invariants
from firesteel.loops.schedule.step_builder import StepBuilder
from firesteel.loops.schedule.step_order import hoist_calls
from firesteel.runtime.ops import higher_order
from firesteel.support.fx_nodes import Body, bodies_of, nested_nodes, outputs_of, placeholders, target_of, value_of
from firesteel.support.trees import leaves

Layouts = Sequence[Indices | None]  # strides for each result. None leaves them to the body


class Subprogram(NamedTuple):
    """A scheduled body."""

    steps: Steps
    parameters: Sequence[ir.Buffer | None]  # None for an operand that it was given by value: a scalar or a constant
    results: Sequence[ir.Buffer]
    preferred: Sequence[Indices]  # the strides that the results would best have

    @property
    def is_one_kernel(self) -> bool:
        return len(self.steps) <= 1 and all(isinstance(step, ir.Launch) for step in self.steps)

    def bound_to(self, operands: Iterable[object]) -> dict[str, StridedView]:
        pairs = zip(self.parameters, operands, strict=True)
        return {parameter.name: view for parameter, view in pairs if parameter and isinstance(view, StridedView)}


class Regions:
    """Lowers a graph with its regions. Each `lower_` method takes the arguments of its node."""

    def __init__(self, cx: Context, module: fx.GraphModule) -> None:
        self.top = GraphLowering(cx, module, self.lower)
        self.callers = Counter(body for node in nested_nodes(module.graph) for body in bodies_of(node))
        self.shared: dict[object, Subprogram] = {}
        self.rules: dict[object, Callable[..., Sequence[object]]] = {
            higher_order.call: self.lower_call,
            higher_order.cond: self.lower_cond,
            higher_order.loop: self.lower_loop,
            higher_order.while_loop: self.lower_while_loop,
        }

    def run(self) -> LoweredGraph:
        return self.top.run()

    def lower(self, outer: GraphLowering) -> Sequence[object]:
        node = outer.cx.node
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), outer.cx.values.__getitem__)
        if node.target is not higher_order.call:
            require(_has_plain_results(outer), "kernels do not take the dtype, layout or device of one of its results")
        return self.rules[target_of(node)](outer, *args, **kwargs)

    def lower_call(self, outer: GraphLowering, body: Body, operands: Sequence[Any]) -> Sequence[object]:
        """Two more kinds are inlined: a call with frozen weights of its own, since lowering packs and rearranges those,
        and a call of one kernel, which may fuse with the next.
        """
        cx = outer.cx
        own = [cx.values[each] for each in cx.node.all_input_nodes if len(each.users) == 1]
        has_weights = any(cx.is_constant(each) and each.rank > 1 for each in leaves(own, Lazy))
        if self.callers[body] == 1 or has_weights or not _has_plain_results(outer):
            return self.inline(outer, body, operands)
        given = [_operand(cx, each) for each in operands]
        key = body, *map(_signature, given)
        if (shared := self.shared.get(key)) is None:
            shared = self.shared[key] = self.schedule(cx.nested(), body, given, _output_layouts(outer))
        if shared.is_one_kernel:
            self.callers[body] = 1
            return self.inline(outer, body, operands)
        results = [_memory_like(each) for each in shared.results]
        arguments = shared.bound_to(given) | _filling(shared, results)
        return _expand(cx, shared.steps, arguments, results)

    def lower_cond(
        self, outer: GraphLowering, predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]
    ) -> Sequence[object]:
        cx = outer.cx
        if isinstance(predicate, int):
            return self.inline(outer, if_true if predicate else if_false, operands)
        test, arguments = _predicate(cx, predicate)
        given = [_operand(cx, each) for each in operands]
        first = self.schedule(cx.nested(), if_true, given, _output_layouts(outer))
        second = self.schedule(cx.nested(), if_false, given, [each.strides for each in first.results])
        _require_alike(first.results, second.results)
        results = [_memory_like(each) for each in first.results]
        for branch in (first, second):
            arguments |= branch.bound_to(given) | _filling(branch, results)
        step = ir.Branch(test, tuple(first.steps), tuple(second.steps), _stacks(cx))
        return _expand(cx, [step], arguments, results)

    def lower_loop(
        self,
        outer: GraphLowering,
        body: Body,
        count: Index,
        carried: Sequence[Lazy],
        invariants: Sequence[Any],
        reverse: bool = False,
    ) -> Sequence[object]:
        """A carried value is updated in place where that is safe. Otherwise it alternates between two places."""
        cx, width = outer.cx, len(carried)
        turn, trips = Symbol(cx.fresh_name("turn")), maximum(count, 0)
        index = count - 1 - turn if reverse else turn
        given = [_operand(cx, each) for each in invariants]
        stacks = [(cx.symbols.indices(each.shape), each.dtype) for each in cx.example[width:]]

        def schedule(states: Sequence[StridedView]) -> Subprogram:
            inner = cx.nested(is_loop=True)
            inner.symbols.turns[turn] = Symbol(turn.name, cx.symbols.ranged(count))
            inner.symbols.own_turn = turn
            layouts = [*(each.strides for each in states), *(dense(sizes[1:]) for sizes, _ in stacks)]
            return self.schedule(inner, body, [index, *states, *given], layouts)

        states, scheduled = _agree_on_layouts(outer, carried, schedule)
        steps, arguments = scheduled.steps, scheduled.bound_to([index, *states, *given])
        results = [Stage(sizes, dtype, dense(sizes), pinned=True) for sizes, dtype in stacks]
        for stack, row in zip(results, scheduled.results[width:], strict=True):
            require(stack.sizes[1:] == row.sizes, "the sizes of its rows may differ")
            arguments[row.name] = StridedView(stack, row.sizes, stack.strides[1:], index * product(row.sizes))
        finals: list[Lazy] = []
        changing = [each.name for each in scheduled.results]
        for state, old, new in zip(states, filter(None, scheduled.parameters[1:]), scheduled.results):
            changing.append(old.name)
            if (updating := in_place(steps, old, new)) is not None:
                steps = updating
                finals.append(Lazy.of(state.stage))
            else:
                size = product(old.sizes)
                pair = Stage((2, *old.sizes), old.dtype, (size, *state.strides), pinned=True)
                finals.append(Lazy.of(pair).view(old.sizes, lambda point: (trips % 2, *point)))
                arguments[old.name] = StridedView(pair, *_layout(state), turn % 2 * size)
                arguments[new.name] = StridedView(pair, *_layout(state), (1 - turn % 2) * size)
        steps = without_invariants(ir.Loop(turn, trips, tuple(steps), _stacks(cx)), changing)
        initial = _initial_values(cx, carried, states, [each.stage for each in finals])
        stacked = _expand(cx, steps, arguments, [*initial.values(), *results], initial)[width:]
        return [*finals, *stacked]

    def lower_while_loop(
        self, outer: GraphLowering, test: Body, body: Body, carried: Sequence[Lazy], extra: Sequence[Any]
    ) -> Sequence[object]:
        """Nothing counts the iterations, so a value that cannot be updated in place is copied back."""
        cx = outer.cx
        given = [_operand(cx, each) for each in extra]

        def schedule(states: Sequence[StridedView]) -> Subprogram:
            return self.schedule(cx.nested(is_loop=True), body, [*states, *given], [each.strides for each in states])

        states, scheduled = _agree_on_layouts(outer, carried, schedule)
        tested = self.schedule(cx.nested(), test, [*states, *given], [None], torch.bool)
        steps, copies = scheduled.steps, []
        arguments = scheduled.bound_to([*states, *given]) | tested.bound_to([*states, *given])
        for old, new in zip(filter(None, scheduled.parameters), scheduled.results):
            if (updating := in_place(steps, old, new)) is not None:
                steps = updating
            else:
                copies.append(copy_of(new, old))
        step = ir.WhileLoop(tuple(tested.steps), tested.results[0], (*steps, *copies), _stacks(cx))
        initial = _initial_values(cx, carried, states, [each.stage for each in states])
        return _expand(cx, [step], arguments, list(initial.values()), initial)

    def inline(self, outer: GraphLowering, body: Body, operands: Sequence[Any]) -> Sequence[object]:
        cx, examples = outer.cx, outer.cx.example
        saved = cx.symbols, cx.values, cx.node
        cx.symbols, cx.values = cx.symbols.nested(), {}
        try:
            inner = self.enter(cx, body, operands)
            inner.host = outer.host
            results = inner.lower_nodes(cx.values.__getitem__)
        finally:
            cx.symbols, cx.values, cx.node = saved
        for example, result in zip(examples, results, strict=True):
            _match(cx, example, result)
        return results

    def enter(self, cx: Context, body: Body, operands: Sequence[Any]) -> GraphLowering:
        for node, operand in zip(placeholders(body.graph), operands, strict=True):
            _match(cx, value_of(node), operand)
            cx.values[node] = operand
        return GraphLowering(cx, body.module, self.lower)

    def schedule(
        self, cx: Context, body: Body, operands: Sequence[Any], layouts: Layouts, dtype: torch.dtype | None = None
    ) -> Subprogram:
        """`cx` is the body's own. With a `dtype`, the results are cast to it."""
        values = [_parameter(cx, each) for each in operands]
        lowering = self.enter(cx, body, values)
        wanted = dict(zip(outputs_of(body.graph), layouts, strict=True))
        preferred: dict[fx.Node, Indices] = {}

        def place(node: fx.Node, strides: Indices | None) -> StridedView:
            tensor = cx.values[node]
            require(isinstance(tensor, Lazy) and not tensor.is_opaque, "one of its results is no tensor for kernels")
            tensor = cx.cast(tensor, dtype or tensor.dtype)
            preferred[node] = cx.layout_of(tensor)
            if isinstance(stage := tensor.stage, BufferStage) or (isinstance(stage, Computed) and stage.undefined):
                tensor = cx.map(tensor.sizes, tensor.at, tensor.dtype)  # only a store reaches the caller's memory
            return lowering.placed(tensor, preferred[node] if strides is None else strides)

        views = list(lowering.lower_nodes(lambda node: place(node, wanted[node])))
        for at, (node, strides) in enumerate(zip(outputs_of(body.graph), layouts)):
            if node in outputs_of(body.graph)[at + 1 :]:  # each has memory of its own
                views[at] = place(node, strides)
        lowering.result.outputs = tuple(views)
        if cx.is_repeated:
            stencils_out_of_place(cx)
        builder = StepBuilder(cx, fuse(cx, lowering.result), self.top.result.inputs, cx.fresh_name("b") + "t")
        steps = hoist_calls(builder.build(), cx.hint)
        pairs = zip(operands, values)
        parameters = [value.stage.buffer if isinstance(each, StridedView) else None for each, value in pairs]
        results = [builder.buffer(view.stage) for view in views]
        return Subprogram(steps, parameters, results, [preferred[node] for node in outputs_of(body.graph)])


# The edges of a body


def _has_plain_results(outer: GraphLowering) -> bool:
    """Whether kernels can write each result of the node, and its sizes are known beforehand."""
    known = outer.cx.symbols.known
    tensors = [each for each in outer.cx.example if isinstance(each, torch.Tensor) and outer.host.is_native(each)]
    return len(tensors) == len(outer.cx.example) and all(known(n) is not None for each in tensors for n in each.shape)


def _output_layouts(outer: GraphLowering) -> Layouts:
    """Eager's strides for those results of the node that the graph returns."""
    cx = outer.cx
    items = [each for each in cx.node.users if each.target is operator.getitem]
    returned = {each.args[1] for each in items if any(user.op == "output" for user in each.users)}
    return [_dense_like(outer, example) if at in returned else None for at, example in enumerate(cx.example)]


def _dense_like(outer: GraphLowering, example: torch.Tensor) -> Indices:
    sizes = outer.cx.symbols.indices(example.shape)
    return dense(sizes, layout.order_of(outer.host.strides(example, sizes), outer.cx.hint))


def _agree_on_layouts(
    outer: GraphLowering, carried: Sequence[Lazy], schedule: Callable[[Sequence[StridedView]], Subprogram]
) -> tuple[Sequence[StridedView], Subprogram]:
    """Give carried values eager's layout, unless the body prefers another for an image. Return memory for each."""
    require(all(isinstance(each, Lazy) and not each.is_opaque for each in carried), "it carries what kernels cannot")

    def attempt(layouts: Iterable[Indices]) -> tuple[Sequence[StridedView], Subprogram]:
        states = [Stage(each.sizes, each.dtype, strides, pinned=True).memory for each, strides in zip(carried, layouts)]
        return states, schedule(states)

    states, scheduled = attempt([_dense_like(outer, example) for example in outer.cx.example[: len(carried)]])
    _require_alike(carried, scheduled.results)
    pairs = list(zip(states, scheduled.preferred))
    if any(len(best) > 2 and not layout.same_strides(state.sizes, state.strides, best) for state, best in pairs):
        return attempt([best if len(best) > 2 else state.strides for state, best in pairs])
    return states, scheduled


def _initial_values(
    cx: Context, carried: Sequence[Lazy], states: Sequence[StridedView], homes: Sequence[Stage]
) -> dict[Stage, Stage]:
    """Copy each value that a loop starts from. Fusion stores it straight into the memory that the loop updates."""
    return {cx.copy(value, state.strides).stage: home for value, state, home in zip(carried, states, homes)}


def _require_alike(first: Iterable[Lazy | ir.Buffer], second: Iterable[ir.Buffer]) -> None:
    require(all((a.sizes, a.dtype) == (b.sizes, b.dtype) for a, b in zip(first, second)), "its values may change shape")


def _operand(cx: Context, value: object) -> object:
    """A tensor is passed as the view that it is. A constant matrix stays one, so that GEMMs still get it packed."""
    if not isinstance(value, Lazy) or (cx.is_constant(value) and value.rank > 1):
        return value
    if value.is_opaque:
        return value.stage.memory
    wanted = value.stage.strides if value.whole else cx.layout_of(value)
    return layout.pin(value, lambda view: True, wanted, cx.hint) or cx.copy(value, wanted)


def _signature(operand: object) -> object:
    """All that a scheduled body has assumed of an operand."""
    if isinstance(operand, StridedView):
        return operand.stage.dtype, *_layout(operand), _opaque_device(operand)
    if isinstance(operand, Lazy) and isinstance(operand.stage, BufferStage):
        return operand.stage.buffer.name, operand.sizes, operand.coordinates
    return repr(operand)  # which tells 1 from 1.0 and True


def _opaque_device(view: StridedView) -> torch.device | None:
    stage = view.stage
    return stage.buffer.device if isinstance(stage, BufferStage) and stage.buffer.strides is None else None


def _parameter(cx: Context, operand: object) -> Any:
    """Give the value that a body has for an operand."""
    if isinstance(operand, Lazy) and isinstance(constant := operand.stage, BufferStage):
        stage = BufferStage(constant.sizes, constant.dtype, constant.strides, pinned=True, buffer=constant.buffer)
        return Lazy(cx.add(stage), operand.sizes, operand.coordinates)
    if not isinstance(operand, StridedView):
        return operand
    dtype, sizes, device = operand.stage.dtype, operand.sizes, _opaque_device(operand)
    strides = None if device else operand.strides
    buffer = ir.Buffer(cx.fresh_name("p"), ir.Storage.INPUT, dtype, device or cx.target.device, sizes, strides)
    return Lazy.of(cx.add(BufferStage(sizes, dtype, operand.strides, pinned=True, buffer=buffer)))


def _match(cx: Context, example: object, value: object) -> None:
    """Bind the symbols of a fake value to what the lowered value has in their place."""
    if isinstance(example, torch.SymInt) and isinstance(value, int | Expr):
        cx.symbols.define(example, value)
    elif isinstance(example, torch.Tensor) and isinstance(value, Lazy):
        for size, index in zip(example.shape, value.sizes, strict=True):
            if cx.symbols.known(size) is None:
                cx.symbols.define(size, index)


def _predicate(cx: Context, predicate: Lazy | ir.Scalar | Expr) -> tuple[ir.Buffer | ir.Scalar, dict[str, StridedView]]:
    """Give a bool that the host has, or else a parameter with the memory in which a kernel leaves one."""
    if type(predicate) is ir.Scalar and predicate.type is bool:
        return predicate, {}
    require(not (isinstance(predicate, Lazy) and predicate.is_opaque), "kernels cannot read its predicate")
    value = predicate.reshape(()).at(()) if isinstance(predicate, Lazy) else element(predicate, torch.bool)
    view = cx.copy(cx.map((), lambda _: value, torch.bool), ())
    buffer = ir.Buffer(cx.fresh_name("p"), ir.Storage.INPUT, torch.bool, cx.target.device, (), ())
    return buffer, {buffer.name: view}


def _layout(view: StridedView) -> tuple[Indices, Indices]:
    return view.sizes, view.strides


def _memory_like(buffer: ir.Buffer) -> Stage:
    assert buffer.strides is not None
    return Stage(buffer.sizes, buffer.dtype, buffer.strides, pinned=True)


def _filling(body: Subprogram, results: Sequence[Stage]) -> dict[str, StridedView]:
    return {buffer.name: stage.memory for buffer, stage in zip(body.results, results, strict=True)}


def _stacks(cx: Context) -> tuple[Any, ...]:
    return (cx.origin.stack,) if cx.origin.stack else ()


def _read_by_host(step: ir.ProgramStep) -> list[ir.Buffer]:
    if isinstance(step, ir.WhileLoop | ir.Branch):
        return analysis.buffers_in(step.predicate)
    return analysis.reads(step) if isinstance(step, ir.Call) else []


def _expand(
    cx: Context,
    steps: Steps,
    arguments: Mapping[str, StridedView],
    results: Sequence[Stage],
    initial: Mapping[Stage, Stage] = {},
) -> list[Lazy]:
    exposed = {buffer.name for step in analysis.walk(steps) for buffer in _read_by_host(step)}
    cx.add(Expansion(steps, arguments, initial, arguments.keys() & exposed))
    return [Lazy.of(cx.add(each)) for each in results]
