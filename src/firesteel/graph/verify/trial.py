"""Runs a compiled graph's first call beside the captured graph, and compares the two."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.compare.closeness import Difference
from firesteel.compare.judge import Ruling, Verdict
from firesteel.compare.samples import stand_ins
from firesteel.compare.tape import Tape, is_foreign
from firesteel.errors import FiresteelError, MismatchError, report_fault
from firesteel.graph.geometry import same_strides
from firesteel.graph.nodes import draws, name
from firesteel.graph.trace import plain_modes
from firesteel.graph.verify.cases import Case, Values
from firesteel.graph.verify.gradients import BackwardCheck, Stretch
from firesteel.graph.verify.script import write_captured
from firesteel.graph.verify.subject import Subject, checking, outcome_of
from firesteel.quiet import quiet
from firesteel.report.counters import count
from firesteel.report.logs import log
from firesteel.runtime.artifact import Artifact, CompiledGraph, Run
from firesteel.runtime.autograd_replay import MOST_WATCHED
from firesteel.runtime.generated import execute
from firesteel.runtime.modes import Modes
from firesteel.runtime.transaction import RandomState, Stream, undoable
from firesteel.torch_api.autograd import has_saved_tensor_hooks


class Call:
    """One call's starting point, from which it can be run again with no effect happening twice."""

    def __init__(self, subject: Subject, inputs: Sequence[Any], written: Sequence[int], streams: Sequence[Stream]):
        self.subject, self.written, self._streams = subject, written, streams
        self.inputs = stand_ins(inputs, written)
        self._modes, self._random = Modes.current(), RandomState(streams)
        self._tape = Tape() if any(map(self._needs_taping, subject.effects)) else None

    def _needs_taping(self, node: Any) -> bool:
        args, kwargs, *_ = self.subject.recording.steps[node]
        return not draws(node.target, args, kwargs) and (not name(node) or is_foreign(node.target))

    def taped(self) -> Any:
        return self._tape.playing() if self._tape else contextlib.nullcontext()

    @contextlib.contextmanager
    def again(self) -> Iterator[Any]:
        """Go back to the start, and then return to the present."""
        present = RandomState(self._streams)
        self._random.restore()
        try:
            with self._modes.installed(), self.taped() as player:
                yield player
        finally:
            present.restore()

    def observe(self, run: Run) -> dict[str, Any]:
        """All that a run on copies of the inputs leaves behind."""
        inputs = stand_ins(self.inputs, self.written)
        with self.again() as player:
            return self.outcome(run(*inputs), inputs, player)

    def outcome(self, outputs: Sequence[Any], inputs: Sequence[Any], player: Any) -> dict[str, Any]:
        seen = {"outputs": list(outputs), "inputs": {at: inputs[at] for at in self.written}}
        seen["shapes"] = [(each.shape, each.stride()) for each in inputs if isinstance(each, Tensor)]
        if torch.device("cpu") in self._streams:
            seen["random state"] = torch.get_rng_state()
        return seen | {"operands": player.operands if player else {}}

    def effects(self, also: Sequence[Any] = ()) -> Values:
        """The values of the inputs, of the forward pass's effects, and `also` of some other nodes."""
        subject = self.subject
        with self.again(), plain_modes():
            return subject.recording.evaluate([*subject.forward_effects, *also], dict(zip(subject.inputs, self.inputs)))

    def case(self) -> Case:
        return self.subject.case(self.effects(), self.subject.results, self.subject.writes)


class Trial:
    """Stands in for a graph's code until that has passed, and puts the captured graph in its place if it fails."""

    def __init__(
        self,
        graph: CompiledGraph,
        artifact: Artifact,
        subject: Subject,
        stretches: Mapping[str, Stretch],
        captured: Callable[[], Artifact],
        streams: Sequence[Stream],
    ) -> None:
        self._graph, self._source, self._stretches, self._streams = graph, artifact.source, stretches, streams
        self.subject: Subject | None = subject
        self._compiled, self._written = graph.run, sorted(graph.written)
        self._as_captured, self._captured = captured, functools.cache(lambda: captured().load())
        self._always = subject.options.verify == "always"
        self._watched, self.failed = 0, False
        self._run: Run = self._checked
        graph.unproven = tuple(stretches)

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        return self._run(*inputs)

    def _checked(self, *inputs: Any) -> tuple[Any, ...]:
        if (subject := self.subject) is None:  # another thread has just finished
            return self._run(*inputs)
        with checking():
            call, random = Call(subject, inputs, self._written, self._streams), RandomState(self._streams)
            modes = Modes.current()
            expected = _attempt(lambda: call.observe(self._captured())) if subject.fits_in_memory else MemoryError()
        if isinstance(expected, Warning):  # the user has made an error of it
            raise expected
        if isinstance(expected, (MemoryError, torch.OutOfMemoryError)):
            log("perf_hints", lambda: "A graph is not verified, since it needs too much memory unless it is fused.")
            self._settle(self._compiled)
            with call.taped():
                return self._compiled(*inputs)
        # A run that the user could notice is made on copies first, since a wrong one could not be taken back.
        reshapes = isinstance(expected, dict) and expected["shapes"] != call.outcome((), inputs, None)["shapes"]
        rehearse = bool(self._written) or reshapes or has_saved_tensor_hooks()
        with quiet():  # the user has had the operators' warnings from the run above
            actual = _attempt(lambda: call.observe(self._compiled) if rehearse else self._for_real(call, inputs))
        if isinstance(actual, Exception) and isinstance(expected, Exception):
            raise actual
        fault = outcome_of(lambda: self._fault(call, inputs, actual, expected))
        if fault is None:
            with quiet():
                outputs = (self._for_real(call, inputs) if rehearse else actual)["outputs"]
            count("graphs_verified")
            if not self._always:
                self._settle(self._watching if self._stretches else self._compiled)
            return tuple(outputs)
        random.restore()
        modes.install()
        with quiet():
            return self._instead(call, inputs, fault, raised=isinstance(actual, Exception))

    def _for_real(self, call: Call, inputs: Sequence[Any]) -> dict[str, Any]:
        run = self._with_backward_checked(call)
        with call.taped() as player:
            return call.outcome(run(*inputs), inputs, player)

    def _fault(self, call: Call, inputs: Sequence[Any], actual: Any, expected: Any) -> MismatchError | None:
        subject, firm = call.subject, True
        if isinstance(actual, Exception):
            ruling = Ruling(Verdict.WRONG, Difference("The call", f"it raised {actual!r}"))
        elif isinstance(expected, Exception):
            ruling = Ruling(Verdict.WRONG, Difference("The call", f"it should have raised {expected!r}"))
        else:
            shared = [key for key in expected["operands"] if key in actual["operands"]]

            def comparable(seen: dict[str, Any]) -> dict[str, Any]:
                return seen | {"shapes": None, "operands": {key: seen["operands"][key] for key in shared}}

            rerun = lambda: comparable(call.observe(self._captured()))
            ruling = _with_plain_path(subject.judge.rule(comparable(actual), comparable(expected), rerun))
            if ruling.verdict is Verdict.SAME:
                ruling = _on_strides(actual["outputs"], expected["outputs"], subject.options.verify != "first")
            if "random state" in actual and not torch.equal(actual["random state"], expected["random state"]):
                firm = threading.active_count() == 1  # another thread may have drawn from the stream meanwhile
        write_whole = lambda text: write_captured(text, self._as_captured(), inputs, subject.options)
        return subject.fault_in(ruling, call.case, write_whole, firm=firm)

    def _instead(self, call: Call, inputs: Sequence[Any], fault: FiresteelError, *, raised: bool) -> tuple[Any, ...]:
        eager = undoable(self._captured(), self._written, self._streams)
        if raised:  # eager may refuse the real inputs where it took their copies, as it does a write to a leaf
            with call.taped():
                outputs = eager(*inputs)
            self.fail(fault)
            return outputs
        self.fail(fault)
        with call.taped():
            return eager(*inputs)

    def fail(self, fault: FiresteelError) -> None:
        if not self.failed:
            self.failed, self._graph.artifact = True, None
            self._settle(undoable(self._captured(), self._written, self._streams))
            self._graph.changed()
            report_fault(fault)

    def _settle(self, run: Run) -> None:
        self._run, self._graph.trial = run, None
        self._graph.run = self if self._stretches else run  # a backward pass may yet fail
        if run != self._watching:
            self.subject = None

    # The backward pass

    def _watching(self, *inputs: Any) -> tuple[Any, ...]:
        if (subject := self.subject) is None or self._watched >= MOST_WATCHED:
            self._settle(self._compiled)
            return self._compiled(*inputs)
        return tuple(self._for_real(Call(subject, inputs, self._written, self._streams), inputs)["outputs"])

    def _with_backward_checked(self, call: Call) -> Run:
        """The compiled code, bound to backward graphs that know this call."""
        self._watched += 1
        if not self._stretches or has_saved_tensor_hooks():  # a hook may change what is saved
            self._graph.unproven = ()  # so no other process could check it either
            return self._compiled
        names, check = dict(self._compiled.__globals__), BackwardCheck(call, self._stretches, self._backward_ends)
        names |= {part: functools.partial(check.run, part, names[part]) for part in self._stretches}
        run: Run = execute(self._source, "graph", names).pop("run")  # no cycle, so the inputs are freed at once
        return run

    def _backward_ends(self, fault: FiresteelError | None) -> None:
        if fault is not None:
            self.fail(fault)
        elif not self._always and not self.failed:
            self._settle(self._compiled)
            if self._graph.unproven:
                self._graph.unproven = ()
                self._graph.changed()


def _attempt(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:
        return error


def _on_strides(actual: Sequence[Any], expected: Sequence[Any], on_any_device: bool) -> Ruling:
    """A GPU's libraries choose layouts of their own, and right values under others are no reason to run eagerly."""
    for at, (ours, theirs) in enumerate(zip(actual, expected)):
        if isinstance(ours, Tensor) and ours.layout == torch.strided and not ours.is_nested and ours.numel():
            if (ours.is_cpu or on_any_device) and not same_strides(ours, theirs):
                text = f"its strides are {ours.stride()}, not {theirs.stride()}"
                return Ruling(Verdict.WRONG, Difference(f"The graph's outputs[{at}]", text))
    return Ruling(Verdict.SAME)


def _with_plain_path(ruling: Ruling) -> Ruling:
    """`['outputs'][0]` reads as `outputs[0]`."""
    if ruling.difference is None:
        return ruling
    path = ruling.difference.path.replace("['", "", 1).replace("']", "", 1)
    return ruling._replace(difference=ruling.difference._replace(path=f"The graph's {path}"))
