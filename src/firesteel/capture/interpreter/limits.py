"""How far tracing unrolls and inlines before it lets a loop turn at run time, or CPython take over."""

from __future__ import annotations

from typing import TYPE_CHECKING

from firesteel.capture.interpreter.exits import GraphBreak, RunEagerly, SkipFrame, Split
from firesteel.capture.interpreter.frames import Frame

if TYPE_CHECKING:
    from firesteel.capture.interpreter.tracer import Tracer

MAX_DEPTH = 256  # frames
MAX_TURNS = 4096  # of any one loop
LONG_LOOP, LONG_LOOP_NODES = 400, 2000  # a loop past both is rolled, so that compile time stays in seconds
MAX_LOOP_NODES = 16_000
SHORT_LOOP = 128  # items; after a break in a longer loop, each turn is a segment
NODES_WORTH_A_TURN = 4  # with fewer, going from segment to segment costs more than eager does
MAX_NODES = 32_000  # in one graph
MAX_WORK = 400_000  # instructions without a tensor operation
MAX_ITEMS = 20_000  # in one container
MOST_COMPARED = 512  # items of two sequences
MAX_NESTING = 100  # of the objects that a segment builds

_HINT = "Move the pure Python work out of the compiled function."


def loop_key(frame: Frame, header: int) -> tuple[str, int, int]:
    code = frame.listing.code
    return code.co_qualname, code.co_firstlineno, header


def check_depth(tracer: Tracer) -> None:
    if len(tracer.frames) >= MAX_DEPTH:
        raise GraphBreak(f"calls nest more than {MAX_DEPTH} deep", "Write the recursion as a loop.")


def count_turn(tracer: Tracer, frame: Frame, header: int) -> None:
    turns, first_size = frame.loops.get(header, (0, tracer.graph.size))
    frame.loops = {start: loop for start, loop in frame.loops.items() if start < header}  # inner loops start afresh
    frame.loops[header] = (turns + 1, first_size)
    grown = tracer.graph.size - first_size
    if not (turns > MAX_TURNS or grown > MAX_LOOP_NODES or (turns > LONG_LOOP and grown > LONG_LOOP_NODES)):
        return
    retrace = tracer.retrace
    if loop_key(frame, header) in retrace.rolled_loops:  # to no avail: it turns inside one outer instruction
        raise GraphBreak("a long loop runs inside a built-in operation", "Write the loop as a `for` statement.")
    worth_compiling = retrace.options.fullgraph or grown >= NODES_WORTH_A_TURN * turns
    give_up = SkipFrame("a long loop does too little in each turn to gain from compiling", "Vectorise the loop.")
    retrace.rolled_loops[loop_key(frame, header)] = Split() if worth_compiling else give_up
    retrace.restart()


def check_nested_work(tracer: Tracer) -> None:
    if tracer.work > MAX_WORK:
        raise RunEagerly(f"more than {MAX_WORK} instructions run without a tensor operation", _HINT)


def check_work(tracer: Tracer) -> None:
    check_nested_work(tracer)
    if tracer.graph.size > MAX_NODES:
        raise RunEagerly(f"the graph grows past {MAX_NODES} operations", "Compile the repeated part on its own.")
