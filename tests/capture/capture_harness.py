"""Compiles with a back end that counts, so that tests of capture see graphs and depend on no later stage."""

import contextlib
from unittest import mock

import torch

import firesteel
from firesteel.capture.interpreter.exits import RunInCPython, SkipFrame, Split
from firesteel.capture.segments import TraceAttempt

EXITS = [RunInCPython, Split, lambda: SkipFrame("a test asks for it", "")]


class Graphs:
    """A back end that keeps the graphs it is given, and counts their calls."""

    def __init__(self):
        self.graphs, self.calls = [], 0

    def __call__(self, module, example_inputs):
        self.graphs.append(module)

        def run(*inputs):
            self.calls += 1
            return module(*inputs)

        return run

    def __len__(self):
        return len(self.graphs)

    def compile(self, model, **options):
        return firesteel.compile(model, backend=self, **options)

    @property
    def operators(self):
        nodes = [node for module in self.graphs for node in module.graph.nodes if node.op.startswith("call")]
        return [getattr(node.target, "__name__", node.target).strip("_") for node in nodes]


@contextlib.contextmanager
def exit_forced(step, stop):
    """End each call's first segment at `step`. Yields a list, which is empty if no trace got that far."""
    reached, plain_trace = [], TraceAttempt._trace

    def trace(attempt):
        tracer, plain_advance = attempt.tracer, attempt.tracer.advance

        def advance(floor=0):
            if not attempt.given and tracer.step == step:
                reached.append(step)
                raise stop()
            return plain_advance(floor)

        with mock.patch.object(tracer, "advance", advance):
            return plain_trace(attempt)

    with mock.patch.object(TraceAttempt, "_trace", trace):
        yield reached


@contextlib.contextmanager
def counting():
    """Yields a Counter that holds, afterwards, the events of the block."""
    before, events = firesteel.stats(), firesteel.stats()
    yield events
    events.clear()
    events.update(firesteel.stats() - before)


def same(got, want):
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-6, equal_nan=True)
