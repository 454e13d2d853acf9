"""Prints a wrapper as Python."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any, assert_never

from firesteel.graph.wrapper import ir
from firesteel.options import Options
from firesteel.runtime.artifact import Artifact
from firesteel.runtime.autograd import node
from firesteel.runtime.autograd.derivative import Derivative
from firesteel.runtime.autograd.eager_graph import Recipe, Ref, ShellSpec, Tap, TensorLayout, junction
from firesteel.runtime.autograd.node import ClusterInfo, CustomBackward
from firesteel.runtime.cache.references import digest
from firesteel.runtime.ops.derived_bodies import bind
from firesteel.runtime.ops.functional import update
from firesteel.runtime.transactions.random_streams import RandomState
from firesteel.runtime.transactions.rollback import check_history_writable, check_writable, take_back_draws
from firesteel.support.source import SourceWriter, block, function, lazy_run
from firesteel.torch_api import autograd
from firesteel.torch_api.autograd import change_modes

_RECORDS = (CustomBackward, Recipe, Ref, TensorLayout, ShellSpec, Tap)  # printed as calls of their classes
# What is compiled on demand takes these of the user's options.
_INHERITED = ("mode", "dtype", "passes", "verify", "rtol", "atol", "debug_dir", "save_tensors")


def print_wrapper(wrapper: ir.Wrapper, parts: Mapping[str, Artifact], options: Options) -> Artifact:
    """Return the whole call. `parts` has the compiled code of "forward" and of each backward graph."""
    if wrapper.is_trivial:
        return parts["forward"]
    derivatives = {f"derivative_{at}": _print_derivative(cluster, options) for at, cluster in wrapper.clusters.items()}
    printer = _WrapperPrinter(wrapper)
    source = printer.source()
    return Artifact(source, printer.constants, {**parts, **derivatives}, printer.live)


def _nested(artifacts: Iterable[Artifact]) -> list[Artifact]:
    return [each for artifact in artifacts for each in (artifact, *_nested(artifact.parts.values()))]


def print_compile(writer: SourceWriter, options: Options) -> str:
    """Return an expression for `firesteel.compile` with the user's options, for code that compiles more on demand."""
    settings = writer.arguments((), {name: getattr(options, name) for name in _INHERITED})
    return f"lambda function, **more: firesteel.compile(function, {settings}, **more)"


def _print_derivative(cluster: ir.WrappedCluster, options: Options) -> Artifact:
    """Return code that makes a `Derivative`. Its recipe is long and seldom needed, so Python compiles it only then."""
    printer, outer = _ValuePrinter(), SourceWriter()
    body = function("run", [], [f"return {printer.format(cluster.recipe)}"])
    recipe = printer.header() + body
    bodies = _nested(printer.parts.values())
    key = digest((recipe, [each.source for each in bodies]))
    is_opaque = printer.live or any(each.live or each.constants for each in bodies) or cluster.info.has_custom_op
    compile = "None" if is_opaque else print_compile(outer, options)
    operands = f"{outer.format(lazy_run)}({recipe!r}, globals()), {key!r}, {compile}"
    text = f"run = {outer.format(Derivative)}({operands})\n"
    return Artifact(outer.header() + text, printer.constants, printer.parts, printer.live | outer.live)


class _ValuePrinter(SourceWriter):
    def __init__(self) -> None:
        super().__init__()
        self.parts: dict[str, Artifact] = {}  # the bodies of regions

    def format(self, value: Any) -> str:
        if type(value) is Artifact:
            name = next((name for name, each in self.parts.items() if each is value), f"body_{len(self.parts)}")
            self.parts[name] = value
            return name
        if type(value) is functools.partial:
            return self.call(bind, (value.func, *value.args))
        return self.call(type(value), value) if type(value) in _RECORDS else super().format(value)


class _WrapperPrinter(_ValuePrinter):
    def __init__(self, wrapper: ir.Wrapper) -> None:
        super().__init__()
        self._wrapper = wrapper
        self._inputs = tuple(map(ir.InputRef, range(wrapper.input_count)))

    def source(self) -> str:
        clusters = [
            f"cluster_{number} = {self.format(node.CompiledCluster)}({cluster.graph}, derivative_{number}, "
            f"{self.call(ClusterInfo, (), cluster.info._asdict())})\n"
            for number, cluster in self._wrapper.clusters.items()
        ]
        body = [*self._steps(self._wrapper.steps), f"return {self.format(self._wrapper.outputs)}"]
        run = function("run", map(self.format, self._inputs), body)
        return f"{self.header()}{''.join(clusters)}\n{run}"

    def format(self, value: Any) -> str:
        match value:
            case ir.InputRef(position):
                return f"x{position}"
            case ir.ResultRef(position):
                return f"r{position}"
            case ir.LocalRef(name):
                return name
            case ir.ViewOf(base, op, args):
                return self.call(op, (base, *args))
            case ir.AliasOf(base):
                return f"{self.format(base)}[...]"
            case ir.Detached(base):
                return f"{self.format(base)}.detach()"
            case ir.Untracked(base):
                return f"{self.format(base)}.data"
            case ir.Junction(sizes, dtype, device, is_leaf):
                return self.call(junction, (sizes, dtype, device)) + ".requires_grad_()" * is_leaf
            case ir.HistoryOf(source):
                return self.call(node.current_history, [source])
            case ir.ShapeOf(sizes):
                return f"torch.Size({self.format(sizes)})"
        return super().format(value)

    def _steps(self, steps: Iterable[ir.WrapperStep]) -> list[str]:
        return [line for step in steps for line in self._step(step)]

    def _assign(self, target: object, text: str) -> list[str]:
        return [f"{self.format(target)} = {text}"]

    def _step(self, step: ir.WrapperStep) -> list[str]:
        match step:
            case ir.CheckWritable(inputs, with_history):
                return [self.call(check_history_writable if with_history else check_writable, inputs)]
            case ir.CallForward(arguments, result_count, disables_autocast, enters_inference_mode, normal_results):
                results = tuple(map(ir.ResultRef, range(result_count)))
                lines = self._assign(results, f"forward({self.arguments(arguments)})")
                for each in normal_results:
                    lines += self._assign(each, self.call(autograd.as_normal_tensor, (each,)))
                if disables_autocast:
                    lines = block(f"with {self.call(autograd.autocast_disabled)}", lines)
                return block("with torch.inference_mode()", lines) if enters_inference_mode else lines
            case ir.Assign(target, value):
                return self._assign(target, self.format(value))
            case ir.WritePart(target, args, kwargs):
                return [self.call(update, (target, *args), kwargs)]
            case ir.CopyBack(target, value):
                return [f"{self.format(target)}.copy_({self.format(value)})"]
            case ir.AttachBackward(number, results, upstream):
                cluster = self._wrapper.clusters[number]
                operands = ir.LocalRef(f"cluster_{number}"), results, cluster.scalars, cluster.saved, upstream
                return self._assign(results, self.call(node.attach_backward, operands))
            case ir.AttachCustomBackward(backward, results, upstream, saved):
                return self._assign(results, self.call(node.attach_backward, (backward, results, (), saved, upstream)))
            case ir.WatchVersions(result, inputs):
                return [self.call(node.watch_versions, (result, *inputs))]
            case ir.SetGradMode(enabled):
                return [self.call(autograd.set_grad_enabled, [enabled])]
            case ir.SetModes(modes):
                return [self.call(change_modes, modes)]
            case ir.TryFinally(body, cleanup):
                return block("try", self._steps(body)) + block("finally", self._step(cleanup))
            case ir.UndoDrawsOnError(body, streams, written):
                undo = f"{self.format(take_back_draws)}(random, error, run, {self.arguments((self._inputs, written))})"
                handled = block("try", self._steps(body)) + block("except Exception as error", [undo, "raise"])
                given = [ir.InputRef(each) if isinstance(each, int) else each for each in streams]
                return [f"random = {self.call(RandomState, [given])}", *handled]
        assert_never(step)
