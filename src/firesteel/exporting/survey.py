"""Lists every cause that keeps a call from being exported, those after a graph break too.

What follows a break can be traced only once Python has run that far. So the call is made in a forked child, where its
side effects reach none of the user's objects.
"""

from __future__ import annotations

import dataclasses
import io
import multiprocessing
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import fx

from firesteel import pipeline
from firesteel.capture.whole.attempt import capture_surveyed
from firesteel.compiler import Compiler
from firesteel.exporting.arguments import ExampleCall
from firesteel.exporting.lowering import Lowering
from firesteel.loops.ir.target import Target
from firesteel.options import Options
from firesteel.report.journal import Break
from firesteel.runtime.artifact import CompiledGraph
from firesteel.runtime.dispatch import Dispatcher, Site
from firesteel.runtime.segment import PastCall, Segment
from firesteel.support.interrupts import suppress, synchronous
from firesteel.support.lines import UserLine, is_own_file

PATIENCE_SECONDS = 300  # for the next segment
RECOMPILE_LIMIT = 64


class _Surveyor(Compiler):
    """Runs each graph operator by operator, and sends what it finds on the way."""

    def __init__(self, options: Options, target: Target, report: Connection) -> None:
        super().__init__("the model", options)
        self._target, self._report = target, report

    def _load_or_compile(self, site: Site, inputs: tuple[Any, ...], past: PastCall | None) -> Segment:
        segment, causes = capture_surveyed(site.chain, inputs, self.retrace_state(site), self)
        self._report.send(causes)
        return segment

    def guard_loop(self) -> None:
        return None

    def compile_graph(self, graph: fx.GraphModule, inputs: list[Any], options: Options) -> CompiledGraph:
        (lowering := Lowering(self._target, None)).compile_graph(graph, inputs, options)
        self._report.send(lowering.causes)
        return pipeline.compile_graph(graph, inputs, dataclasses.replace(options, backend="eager"), pipeline.build)


def survey(call: ExampleCall, target: Target) -> Sequence[Break]:
    """Give the causes in the order in which they are found. Where a process cannot fork, there are none."""
    if sys.platform == "win32":
        return []
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forking with threads
        if not (child := os.fork()):  # `multiprocessing` would refuse a daemon its child
            _run(call, target, sender)
    causes: list[Break] = []
    try:
        sender.close()
        with receiver, suppress(EOFError):
            while receiver.poll(PATIENCE_SECONDS):
                causes += receiver.recv()
    finally:
        with suppress(ProcessLookupError, ChildProcessError):  # the program may ignore SIGCHLD
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return causes


def _run(call: ExampleCall, target: Target, report: Connection) -> None:
    try:
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        sys.stdout = sys.stderr = io.StringIO()
        torch.set_num_threads(1)  # the parent's threads are not here
        options = Options(dynamic=False, freeze=True, verify="never", recompile_limit=RECOMPILE_LIMIT)
        dispatcher = Dispatcher("the model", id(call), options, lambda: _Surveyor(options, target, report))
        dispatcher.call(call.model, *call.with_tensors(each.resized(call.example) for each in call.arguments))
    except synchronous(Exception) as error:
        frames = (each for each in traceback.extract_tb(error.__traceback__) if not is_own_file(each.filename))
        stack = tuple(UserLine(each.filename, each.lineno or 0, each.name) for each in frames)
        report.send(
            [Break(f"for the example, the model itself raises {type(error).__name__}: {error}".rstrip("."), "", stack)]
        )
    finally:
        os._exit(0)
