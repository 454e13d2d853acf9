"""From a functional ATen graph to a `Program`: lower each node, fuse, schedule, and plan the arena."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from firesteel.loops import ir
from firesteel.loops.ir.analysis import buffers_in, reads
from firesteel.loops.ir.index import at_most, product
from firesteel.loops.ir.printer import format_fusion, format_program
from firesteel.loops.ir.target import Target
from firesteel.loops.lower import (
    layout,
    operators,  # noqa: F401 - these fill the table
)
from firesteel.loops.lower.context import Context
from firesteel.loops.lower.fallback import Host
from firesteel.loops.lower.lazy import HostCall, Lazy, Origin, Source, Strided
from firesteel.loops.lower.rules import RULES, TAKE_ANY_SIZES, Unsupported, require
from firesteel.loops.schedule import memory_plan
from firesteel.loops.schedule.fuse import Written, fuse
from firesteel.loops.schedule.order import schedule
from firesteel.loops.schedule.steps import Steps
from firesteel.options import Options
from firesteel.report.counters import timed
from firesteel.report.events import left_to_aten
from firesteel.report.logs import log
from firesteel.runtime.ops.partial_writes import update, updated, updates_between
from firesteel.support.trees import leaves
from firesteel.torch_api.symbolic import expression, hint_of

aten = torch.ops.aten


def is_lowered(op: Any) -> bool:
    """Whether `op` has a rule. A use of it that the rule declines is still called in ATen."""
    return op in RULES


def lower(graph: fx.GraphModule, options: Options, target: Target) -> ir.Program:
    """Operators on the target's device become kernels. All others are called in ATen."""
    with timed("lower"):
        program = _Lowering(graph, target.device, Context(target, options.trades_exactness)).run()
    log("fusion", lambda: format_fusion(program))
    log("schedule", lambda: format_program(program))
    return program


class _Lowering:
    def __init__(self, module: fx.GraphModule, device: torch.device, cx: Context) -> None:
        self.module, self.device = module, device
        self.nodes = list(module.graph.nodes)
        self.cx = cx
        self.host = Host(self.cx, device, any(node.target is aten.copy_.default for node in self.nodes))
        self.returned = set(self.nodes[-1].all_input_nodes)
        self.outputs: dict[fx.Node, Any] = {}
        self.written: dict[Source, Written] = {}
        self.host_writes: list[HostCall] = []

    def run(self) -> ir.Program:
        cx = self.cx
        inputs = self.bind_inputs([node for node in self.nodes if node.op == "placeholder"])
        for number, node in enumerate(self.nodes[:-1]):
            if node.op != "placeholder":
                name = getattr(node.target, "__name__", "").partition(".")[0]
                cx.node, cx.origin = node, Origin(number, name, node.meta.get("stack", ()))
                cx.values[node] = self.lower_node(node)
            if node in self.returned:
                self.outputs[node] = self.output(node)  # at once, before any reader pins another layout
        outputs = tuple(fx.node.map_arg(self.nodes[-1].args[0], self.outputs.__getitem__))

        fused = fuse(cx, [outputs, [(call.args, call.kwargs) for call in self.host_writes]], self.written)
        for call in self.host_writes:
            call.position = fused.commit + len(self.written)
        fused.calls += self.host_writes
        builder = Steps(fused, cx.hint, self.device, {each.name for each in inputs if isinstance(each, ir.Scalar)})
        steps = schedule(builder.build(), lambda buffer: cx.hint(buffer.dense_bytes))
        steps = list(cx.target.fuse_consumers(steps))
        results = builder.for_host(outputs)
        used = {buffer.name for step in steps for buffer in reads(step)} | {each.name for each in buffers_in(results)}
        constants = {name: tensor for name, tensor in cx.constants.items() if name in used}
        in_aten = [call.args[0].stage for call in self.host_writes]
        written = tuple(source.buffer for source in dict.fromkeys([*self.written, *in_aten]))
        return ir.Program(tuple(inputs), tuple(steps), results, constants, *memory_plan.plan(steps, cx.hint), written)

    def bind_inputs(self, nodes: list[fx.Node]) -> list[ir.Buffer | ir.Scalar | None]:
        """Plain symbols go first, since the other scalars and the sizes of the tensors are made of them."""
        cx, inputs = self.cx, dict[int, ir.Buffer | ir.Scalar | None]()

        def turn(number: int) -> int:
            example = nodes[number].meta.get("val")
            if isinstance(example, torch.SymInt):
                return 0 if expression(example).is_Symbol else 1
            return 2

        for number in sorted(range(len(nodes)), key=turn):
            node, example = nodes[number], nodes[number].meta.get("val")
            if isinstance(example, torch.Tensor):
                source = self.host.tensor_input(f"x{number}", example)
                inputs[number], cx.values[node] = source.buffer, Lazy.of(source)
            else:
                inputs[number], cx.values[node] = self.host.input(f"s{number}", example)
        return [inputs[number] for number in range(len(nodes))]

    def lower_node(self, node: fx.Node) -> Any:
        cx, example = self.cx, node.meta.get("val")
        if node.op == "get_attr":
            return self.attribute(operator.attrgetter(str(node.target))(self.module))
        if node.target is operator.getitem and isinstance(whole := cx.values[node.args[0]], tuple | list):
            return whole[node.args[1]]
        if node.target is aten.copy_.default:
            return self.write(node)
        if isinstance(example, torch.SymInt) and not node.meta.get("effect"):
            if (known := cx.symbols.known(example)) is not None:
                traced = hint_of(example) is not None and not cx.symbols.data_dependent([known])
                if traced or node.target is aten.sym_size.int:  # other arithmetic on data may raise
                    return known
        reason = "it has no lowering"
        if node.target in RULES:
            mark = len(cx.events)
            try:
                return self.apply_rule(node)
            except Unsupported as refusal:
                del cx.events[mark:]
                reason = str(refusal) or "its lowering does not take these arguments"
        called = node.args[3] if node.target is updated else node.target
        if hasattr(called, "_schema") and any(True for _ in leaves(example, torch.Tensor)):
            left_to_aten(str(called), reason, cx.origin.stack)
        return self.host.call(node)

    def attribute(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        name = self.host.name("c")
        self.cx.constants[name] = value
        return Lazy.of(self.cx.add(self.host.source(name, ir.Storage.CONSTANT, value)))

    def apply_rule(self, node: fx.Node) -> Any:
        cx, example = self.cx, node.meta["val"]
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), cx.values.__getitem__)
        operands = list(leaves([cx.values[each] for each in node.all_input_nodes], Lazy))
        examples = list(leaves(example, torch.Tensor))
        native = all(map(self.host.native, examples)) and not any(map(_only_for_aten, operands))
        require(native, "kernels do not take this dtype, layout or device")
        shapes = [cx.symbols.indices(each.shape) for each in examples]
        sizes = [size for shape in (*shapes, *(each.sizes for each in operands)) for size in shape]
        if 0 in sizes or cx.symbols.data_dependent(sizes):
            taken = node.target in TAKE_ANY_SIZES and all(at_most(0, size) for size in sizes)
            require(taken, "a size is 0, or depends on data")
        if not examples:
            return cx.emit(node.target, *args, **kwargs)
        cx.sizes, cx.dtype = shapes[0], examples[0].dtype
        result = cx.emit(node.target, *args, **kwargs)
        if isinstance(example, torch.Tensor):
            return self.conform(result, example)
        return tuple(self.conform(*pair) for pair in zip(result, example, strict=True))

    def conform(self, result: Lazy | None, example: torch.Tensor | None) -> Lazy | None:
        """Gives a rule's result eager's dtype, and sizes that are spelled as tracing spelled them."""
        if result is None or example is None:
            return None
        cx, sizes = self.cx, self.cx.symbols.indices(example.shape)
        if result.sizes != sizes:
            require(not cx.symbols.data_dependent(sizes + result.sizes))
            assert list(map(cx.hint, sizes)) == list(map(cx.hint, result.sizes)), (
                f"{cx.node.target} gave {result.sizes}"
            )
            result = result.view(sizes, lambda point: point)
        return cx.cast(result, example.dtype)

    def write(self, node: fx.Node) -> Lazy:
        """A `copy_` into an input. Kernels make it if they can, and otherwise ATen does, after all of theirs."""
        cx, (given, new) = self.cx, node.args[:2]
        target, value, updates = cx.values[given], cx.values[new], updates_between(given, new)
        stages = [cx.values[each].stage for each in updates or ()]
        if updates is not None and (_only_for_aten(target) or any(isinstance(each, Source) for each in stages)):
            for each in updates:
                self.write_in_aten(update, given, each.args[2:], each.kwargs)
        elif _only_for_aten(target) or _only_for_aten(value):
            self.write_in_aten(aten.copy_.default, given, (new,), {})
        elif 0 not in target.sizes:
            value = cx.cast(value, target.dtype).expand(target.sizes)
            self.written[target.stage] = Written(value, cx.origin, None if updates is None else stages)
        return target

    def write_in_aten(self, function: Any, given: fx.Node, args: Any, kwargs: Any) -> None:
        args, kwargs = fx.node.map_arg((tuple(args), kwargs), self.host.lasting_argument)
        operands = self.host.argument(given), *args
        self.host_writes.append(HostCall(function, operands, dict(kwargs), None, origin=self.cx.origin))

    def output(self, node: fx.Node) -> Any:
        """The stage fills the output's own memory if the output is all of it, in the same order."""
        cx, tensor = self.cx, self.cx.values[node]
        if not isinstance(tensor, Lazy):
            return tensor
        stage, sizes = tensor.stage, tensor.sizes
        if _only_for_aten(tensor):
            return layout.strided(tensor)
        strides = self.host.strides(node.meta["val"], sizes)
        if isinstance(stage, Source):
            fits = stage.buffer.storage is ir.Storage.RESULT and tensor.whole and stage.strides == strides
        else:
            fits = product(sizes) == product(stage.sizes) and layout.is_dense(sizes, strides, cx.hint)

        def accept(view: Strided) -> bool:
            return view.offset == 0 and layout.same_strides(sizes, view.strides, strides)

        if not (fits and stage.output is None and layout.pin(tensor, accept, strides, cx.hint)):
            stage = cx.copy(tensor, strides).stage
        stage.output = sizes, strides
        return Strided(stage, sizes, strides, 0)


def _only_for_aten(tensor: Lazy) -> bool:
    return isinstance(tensor.stage, Source) and tensor.stage.buffer.strides is None
