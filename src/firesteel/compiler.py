"""Joins the stages for one compiled function, and turns their faults into eager execution.

The stages are imported when first needed, so that `import firesteel` and a warm start stay quick.
"""

from __future__ import annotations

import traceback
from typing import TYPE_CHECKING, Any

import torch

from firesteel.errors import CompilerError, FiresteelError, report_fault
from firesteel.options import Options
from firesteel.report.counters import count, timed
from firesteel.report.logs import log
from firesteel.runtime.artifact import CompiledGraph
from firesteel.runtime.dispatch import Site
from firesteel.runtime.segment import Action, Exit, Place, Record, Segment

if TYPE_CHECKING:
    from firesteel.capture.plan import Plan


class Compiler:
    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options
        self.rolled: dict[Any, Any] = {}
        self.breaks: dict[str, None] = {}

    def capture(self, site: Site, inputs: tuple[Any, ...]) -> Segment:
        try:
            from firesteel.capture.segments import capture

            with timed("capture"):
                segment = capture(site.chain, inputs, self.plan(site), self._compile_graph, self.report_break)
        except Exception as error:
            if isinstance(error, FiresteelError) and not isinstance(error, CompilerError):
                raise
            cause = traceback.format_exception_only(error)[-1].strip()
            fault = CompilerError(f"firesteel failed to compile {self.name}: {cause}")
            fault.__cause__ = error
            count("faults")
            report_fault(fault)
            return Segment("def segment(*inputs):\n    return (), None\n", {}, None, Exit(Action.EAGER), {})
        count("segments")
        log("guards", lambda: "\n".join(dict.fromkeys(map(str, segment.guards.values()))))
        log("bytecode", lambda: segment.source)
        return segment

    def plan(self, site: Site) -> Plan:
        from firesteel.capture.plan import Plan

        return Plan(self.options, site.history, self.rolled, compiling=self.options.fullgraph or not site.chain)

    def finish(self, place: Place, frame: Record) -> Any:
        from firesteel.capture import handover

        return handover.finish(place, frame)

    def catch(self, place: Place, frame: Record, error: BaseException) -> tuple[int, int | None]:
        from firesteel.capture import handover

        return handover.catch(place, frame, error)

    def report_break(self, text: str) -> None:
        if text not in self.breaks:
            self.breaks[text] = None
            count("graph_breaks")
            log("graph_breaks", lambda: text)

    def _compile_graph(self, graph: torch.fx.GraphModule, inputs: list[Any], options: Options) -> CompiledGraph:
        from firesteel.backend import compile_graph

        count("graphs")
        log("graph_code", lambda: graph.code.strip())
        return compile_graph(graph, inputs, options)
