"""From a model and an example call to an `ExportedProgram`. Read it top to bottom."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from firesteel.errors import ExportError, warn
from firesteel.exporting import variants
from firesteel.exporting.arguments import ExampleCall, Point, memory_of
from firesteel.exporting.cases import Case, RefusedError, trace_case
from firesteel.exporting.coverage import cover
from firesteel.exporting.program import ExportedProgram
from firesteel.exporting.signature import Signature
from firesteel.exporting.survey import survey
from firesteel.exporting.variants import ExportTarget, Weights
from firesteel.guards.helpers import are_disjoint
from firesteel.loops.ir import analysis
from firesteel.loops.ir.target import Target
from firesteel.options import Options
from firesteel.report.journal import Break
from firesteel.support.interrupts import synchronous
from firesteel.support.lines import format_stack, line_of
from firesteel.targets.cpu.standalone.body import UnboundedMemoryError


class Built(NamedTuple):
    program: ExportedProgram
    signature: Signature
    cases: Sequence[Case]


def build(name: str, call: ExampleCall, options: Options, target: ExportTarget, threads: int) -> Built:
    lowering = variants.lowering_target(target, threads, has_dynamic_sizes=bool(call.dimensions))
    try:
        cases = _cases(call, options, lowering)
        signature = Signature(call, cases)
        ports = *signature.inputs, *signature.outputs, *(each.port for each in signature.states)
        weights = Weights([each.name for each in ports])
        machines = variants.machines_for(target, threads, multiplies_codes=variants.multiplies_codes(cases))
        compiled = tuple(variants.compile_variant(call, cases, signature, weights, each) for each in machines)
    except synchronous(UnboundedMemoryError):
        raise _error(name, [Break("the memory that it needs depends on data", "", ())]) from None
    except synchronous(RefusedError) as refusal:
        raise _error(name, _all_causes(call, lowering, refusal)) from None
    _warn_of_fixed_sizes(call, cases)
    sizes, conditions, states = signature.sizes, signature.conditions, signature.states
    program = ExportedProgram(
        name, sizes, conditions, signature.inputs, signature.outputs, states, weights.tensors, compiled, _checks(cases)
    )
    return Built(program, signature, cases)


def _all_causes(call: ExampleCall, target: Target, refusal: RefusedError) -> Sequence[Break]:
    """Where the model raises, its own error says more than the trace can."""
    found = survey(call, target) if refusal.is_cut_short else []
    return found if found and refusal.raises else [*found, *refusal.causes]


def _cases(call: ExampleCall, options: Options, target: Target) -> list[Case]:
    """A tensor that any case writes is state in all of them, so one that has frozen it is traced again."""
    state: set[int] = set()

    def trace(point: Point) -> Case:
        case = trace_case(call, point, options, target, state)
        state.update(case.written)
        return case

    while True:
        cases = cover(call, trace)
        if all(state.isdisjoint(map(id, case.frozen)) for case in cases):
            _require_own_memory(cases)
            return cases


def _require_own_memory(cases: Sequence[Case]) -> None:
    """Capture sees to this within one case. A write in one must not reach, by an alias, what another has read."""
    written = {key: tensor for case in cases for key, tensor in case.written.items()}
    read = {id(each): each for case in cases for each in (*case.frozen, *case.held.values())}
    tensors = [each for each in (written | read).values() if each.numel()]
    count = sum(each.numel() > 0 for each in written.values())
    if count and not are_disjoint(tensors, [memory_of(each).nbytes for each in tensors], count):
        reason = "a tensor that it writes at some sizes shares its memory with one that it uses at others"
        raise RefusedError([Break(reason, "Take the view inside the model.", ())])


def _warn_of_fixed_sizes(call: ExampleCall, cases: Sequence[Case]) -> None:
    for name, size in call.example.items():
        if all(case.domain.ranges[name] == (size, size) for case in cases):
            place = format_stack(cases[0].domain.fixed_by.get(name, ()))
            warn(f"{name} is marked as dynamic, but the model takes only {size} there.\n{place}".rstrip())


def _checks(cases: Sequence[Case]) -> tuple[str, ...]:
    steps = (step for case in cases for step in analysis.walk(case.program.steps) if not analysis.blocks(step))
    checking = (step for step in steps if analysis.may_fail(step) or analysis.calls_in([step]))
    return tuple(
        dict.fromkeys(str(line_of(stack)) for step in checking for stack in getattr(step, "stacks", ()) if stack)
    )


def _error(name: str, causes: Iterable[Break]) -> ExportError:
    """A cause that recurs at one line, as in each layer, is listed once."""
    distinct: dict[object, Break] = {}
    for cause in causes:
        hint = cause.hint.replace(", or accept the split", "")  # which `compile` can
        distinct.setdefault((cause.reason, line_of(cause.stack) if cause.stack else None), cause._replace(hint=hint))
    entries = [
        "\n".join(
            filter(None, [f"{number}. {why[0].upper()}{why[1:]}.", format_stack(stack), hint and f"  Hint: {hint}"])
        )
        for number, (why, hint, stack) in enumerate(distinct.values(), 1)
    ]
    count = "one cause" if len(entries) == 1 else f"{len(entries)} causes"
    return ExportError("\n\n".join([f"{name} cannot be exported, for {count}:", *entries]))
