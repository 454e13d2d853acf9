"""Models the call of a module: replays a summary if one applies, and observes the call if it is likely to repeat."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from firesteel.capture.blocks.interface import Interface, NotRepeatable
from firesteel.capture.blocks.outlining import Layers, Stacks
from firesteel.capture.blocks.summaries import Replay, Summary
from firesteel.capture.blocks.visits import Visit, bundle, when_done
from firesteel.capture.interpreter.exits import Raised, SideExit
from firesteel.capture.interpreter.tracer import Keywords, Outcome, models
from firesteel.capture.interpreter.values import NONE, Known, Value
from firesteel.capture.tensors.models.torch_nn import MODULE_CALLS, call_module
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.torch_api.tracing import is_compile_region

FEWEST_SIBLINGS = 4  # modules of one class in one container are a stack
FEWEST_CALLS = 16  # of one class, after which its other modules count as repeated too
MOST_VARIANTS = 4  # summaries for one class and form of arguments
MOST_REFUSALS = 3  # after which a class is not observed, so that the modules inside it can be


@dataclass
class Repeats:
    """What one trace knows of its modules."""

    calls: Counter[type] = field(default_factory=Counter)
    refusals: Counter[type] = field(default_factory=Counter)
    siblings: dict[int, Counter[type]] = field(default_factory=dict)  # by the identity of their container
    # A visit is summarized only when another call has the same key.
    variants: defaultdict[object, list[Visit | Summary]] = field(default_factory=lambda: defaultdict(list))
    summaries: list[Summary] = field(default_factory=list)
    observed_siblings: int = 0  # of the module that is being observed


@models(*MODULE_CALLS)
def call_block(tracer: TorchTracer, module: Value, /, *args: Value, **kwargs: Value) -> Outcome:
    if type(module) is not Known or tracer.graph.transform_levels:
        return call_module(tracer, module, *args, **kwargs)
    repeats, cls = tracer.scratch(Repeats), type(module.obj)
    repeats.calls[cls] += 1
    siblings, is_marked = _count_siblings(tracer, module), is_compile_region(vars(cls).get("forward"))
    if siblings < FEWEST_SIBLINGS and not is_marked:
        if repeats.calls[cls] < FEWEST_CALLS:
            return call_module(tracer, module, *args, **kwargs)
        return _replay_or_trace(tracer, module, siblings, args, kwargs)
    ops, start = tracer.graph.ops, len(tracer.graph.ops)
    key = id(ops), cls, *module.source.operands[:1]
    layers = tracer.scratch(Stacks).setdefault(key, Layers(siblings, is_marked, ops))
    outcome = _replay_or_trace(tracer, module, siblings, args, kwargs)
    return when_done(outcome, lambda result: layers.calls.append(range(start, len(ops))))


def _count_siblings(tracer: TorchTracer, module: Known) -> int:
    container = tracer.env.value_at(module.source.operands[0]) if module.source.operands else None
    if container is None or type(members := container.obj) not in (dict, OrderedDict, list, tuple):
        return 1
    siblings = tracer.scratch(Repeats).siblings
    if id(members) not in siblings:
        siblings[id(members)] = Counter(map(type, list(members.values() if isinstance(members, dict) else members)))
    return siblings[id(members)][type(module.obj)]


def _replay_or_trace(
    tracer: TorchTracer, module: Known, siblings: int, args: Sequence[Value], kwargs: Keywords
) -> Outcome:
    repeats, cls = tracer.scratch(Repeats), type(module.obj)
    trace = partial(call_module, tracer, module, *args, **kwargs)
    if cls in tracer.retrace.unsummarized or tracer.handled is not NONE or not tracer.graph.has_inputs:
        return trace()
    if not tracer.graph.inputs.cache.is_enabled:  # a replay gives replicas
        return trace()
    if tracer.graph.overrides.stack or tracer.graph.overrides.blocks:
        return trace()
    if isinstance(outer := tracer.observer, Visit):  # summaries do not nest, so the longer stack wins
        if outer.is_live and siblings <= max(repeats.observed_siblings, FEWEST_SIBLINGS - 1):
            return trace()
        outer.stop()
    elif tracer.env.touched is not None:  # in a callout of a replay
        return trace()
    canonical, interface = tracer.env.canonical(module), Interface(tracer)
    if type(canonical) is not Known:
        return trace()
    try:
        variants = repeats.variants[cls, tracer.graph.context(), interface.form(bundle(tracer, args, kwargs))]
    except NotRepeatable:
        return trace()
    for summary in _summaries(repeats, variants):
        if (found := summary.read(module.obj)) and (replay := Replay(summary, canonical, found, interface)).begin():
            return _run(tracer, replay)
    if len(variants) >= MOST_VARIANTS or repeats.refusals[cls] >= MOST_REFUSALS:
        return trace()

    def close(is_repeatable: bool) -> None:
        variants.extend([visit] * is_repeatable)
        repeats.refusals[cls] += not is_repeatable

    repeats.observed_siblings = siblings
    visit = Visit(tracer, canonical, interface, close)
    return visit.follow(trace())


def _summaries(repeats: Repeats, variants: list[Visit | Summary]) -> Iterator[Summary]:
    for variant in list(variants):
        if isinstance(visit := variant, Visit):
            variants.remove(visit)
            try:
                variant = Summary(visit, f"pattern{len(repeats.summaries)}")
            except NotRepeatable:
                repeats.refusals[type(visit.module.obj)] += 1
                continue
            variants.append(variant)
            repeats.summaries.append(variant)
        assert isinstance(variant, Summary)
        yield variant


def _run(tracer: TorchTracer, replay: Replay) -> Value:
    try:
        return replay.run()
    except (NotRepeatable, SideExit, Raised):  # in a callout, which has no frames of the block's around it
        tracer.retrace.unsummarized.add(type(replay.module.obj))
        tracer.retrace.restart()


def with_replayed(tracer: TorchTracer, read: Iterable[Known]) -> list[Known]:
    """Return some objects that the trace has read, and those that took their places where a summary was replayed."""
    values = dict.fromkeys(read)
    for summary in tracer.scratch(Repeats).summaries:
        for own in filter(values.__contains__, summary.own):
            for replay in summary.replays:
                if type(moved := tracer.env.canonical(replay.move(own))) is Known:
                    values[moved] = None
    return list(values)
