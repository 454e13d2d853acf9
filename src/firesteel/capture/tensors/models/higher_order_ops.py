"""Models of `cond`, `while_loop`, `scan`, `associative_scan` and `map`. Each is a region of the graph.

One that cannot be is traced as the plain Python that it stands for.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firesteel.capture.interpreter.exits import GraphBreak, Raised, SideExit, WillRaise
from firesteel.capture.interpreter.hash_tables import new_dict
from firesteel.capture.interpreter.storage import new_list
from firesteel.capture.interpreter.tracer import Outcome, models, polyfills
from firesteel.capture.interpreter.values import Const, Symbolic, Value, new_tuple
from firesteel.capture.tensors.recording.op_arguments import is_tensor, op_of
from firesteel.capture.tensors.recording.op_recorder import number_argument
from firesteel.capture.tensors.recording.operator_calls import record, run_whole
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp, examples_of
from firesteel.capture.tensors.recording.subgraphs import Subgraph, new_fake, operands_of, recording
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer, without_effects
from firesteel.report.logs import log
from firesteel.runtime.ops import higher_order
from firesteel.support.interrupts import synchronous
from firesteel.torch_api.fakes.mode import data_dependent_errors, loop_index
from firesteel.torch_api.symbolic import statically_known_true


class FlatTree(NamedTuple):
    """Nested tuples, lists and dicts, split into their tensors and the rest."""

    tensors: list[Value]
    form: Any  # equal for trees that differ only in their tensors
    rebuild: Callable[[Iterator[Value]], Value]  # makes a tree of this form from other tensors


def flatten(tracer: TorchTracer, tree: Value) -> FlatTree:
    cls = tracer.env.type_of(tree)
    if issubclass(cls, torch.Tensor):
        return FlatTree([tree], torch.Tensor, next)
    if not (issubclass(cls, tuple) or cls in (list, dict)):
        constant = tracer.constant(tree)
        return FlatTree([], (cls, constant), lambda tensors: Const(constant))
    entries = tracer.table(tree).entries() if cls is dict else []
    keys = [key for key, _ in entries]
    items = [item for _, item in entries] if cls is dict else tracer.items(tree).all()
    parts = [flatten(tracer, item) for item in items]

    def rebuild(tensors: Iterator[Value]) -> Value:
        new = [part.rebuild(tensors) for part in parts]
        if cls is dict:
            return new_dict(tracer, zip(keys, new))
        return new_list(new) if cls is list else new_tuple(new, cls)

    form = ([tracer.constant(key) for key in keys], [part.form for part in parts])
    return FlatTree([tensor for part in parts for tensor in part.tensors], form, rebuild)


def _map(function: Callable[..., Any], *trees: Any) -> Any:
    """Like `_leaves`, this is traced. torch's own would take longer, and would show in the user's stacks."""
    if isinstance(first := trees[0], dict):
        return {key: _map(function, *[tree[key] for tree in trees]) for key in first}
    if not isinstance(first, (tuple, list)):
        return function(*trees)
    items = [_map(function, *parts) for parts in zip(*trees, strict=True)]
    return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    _map(found.append, tree)
    return found


# A function as a body


class TracedFunction(NamedTuple):
    subgraph: Subgraph
    result: FlatTree

    @property
    def examples(self) -> list[Tensor]:
        return [op.example for op in self.subgraph.outputs]


def _trace(
    tracer: TorchTracer, function: Value, own: Sequence[RecordedOp], arguments: Callable[[], Sequence[Value]]
) -> TracedFunction:
    """Trace a call, and keep its ops out of the enclosing graph. `own` has the placeholders of its arguments."""
    with recording(tracer.graph, own) as subgraph:
        args = arguments()
        with without_effects(tracer, "its function", [function, *args]):
            result = flatten(tracer, tracer.run(tracer.call(function, args)))
        subgraph.close(op_of(tracer, tensor) for tensor in result.tensors)
    if subgraph.written or not subgraph.keeps_modes:
        raise GraphBreak("its function writes a tensor that it did not make, or leaves a mode changed")
    return TracedFunction(subgraph, result)


def _carrying(tracer: TorchTracer, tree: FlatTree) -> tuple[list[RecordedOp], list[RecordedOp]]:
    """Return the ops of some values that a loop starts from, and the body's placeholders for them."""
    first = [op_of(tracer, tensor) for tensor in tree.tensors]
    return first, [RecordedOp.placeholder(new_fake(tracer.graph, op.example), tracer.stack()) for op in first]


def _require_alike(first: Sequence[Tensor], second: Sequence[Tensor], is_same_form: bool, what: str) -> None:
    if not is_same_form:
        raise GraphBreak(f"{what} differ in their structure, or in something that is not a tensor")
    for one, other in zip(first, second):
        if (one.dtype, one.device, one.shape) != (other.dtype, other.device, other.shape):
            types = (f"{each.dtype} {list(each.shape)} on {each.device}" for each in (one, other))
            raise GraphBreak(f"{what} differ in size or type: {', and '.join(types)}")


def _results(tracer: TorchTracer, region: Any, *args: Any) -> Iterator[Value]:
    return iter(tracer.unpack(tracer.graph.value_of(run_whole(tracer, region, args, {}))))


def _site(tracer: TorchTracer) -> str:
    return f"in Python: {tracer.stack()}"


@contextmanager
def _or_else_in_python(tracer: TorchTracer, name: str, *, on_data: bool) -> Iterator[None]:
    """If the operator traced in here cannot be a region, retrace it as plain Python, which breaks if `on_data`."""
    site, retrace = _site(tracer), tracer.retrace
    try:
        yield
    except synchronous(Exception) as trouble:
        if not isinstance(trouble, (SideExit, Raised, *data_dependent_errors())):
            raise
        cause = getattr(trouble, "reason", "") or "its function raises, or does what only Python can"
        if on_data and retrace.options.fullgraph and isinstance(trouble, GraphBreak):
            trouble.reason = f"`{name}` cannot be part of the graph, since {cause}"
            raise
        log("perf_hints", lambda: f"`{name}` runs as plain Python, since {cause}.")
        retrace.python_sites.add(site)
        retrace.restart()


def polyfills_if(accepts: Callable[..., bool], target: str) -> Callable[[Any], Any]:
    """Register a polyfill for the arguments that a function `accepts`. With others, the real one raises its error."""

    def register(polyfill: Any) -> Any:
        @models(target)
        def model(tracer: TorchTracer, /, *args: Value, **kwargs: Value) -> Outcome:
            if not tracer.truth(tracer.run(tracer.inline(accepts, *args, **kwargs))):
                raise WillRaise(f"`{target.rpartition('.')[2]}` refuses its arguments")
            return tracer.inline(polyfill, *args, **kwargs)

        return polyfill

    return register


def _as_predicate(tracer: TorchTracer, truth: Value) -> Value:
    return (
        truth
        if is_tensor(tracer, truth)
        else record(tracer, torch.scalar_tensor, (truth,), {"dtype": Const(torch.bool)})
    )


# cond


def _branch(pred: Any, true_fn: Any, false_fn: Any, operands: Any) -> Any:
    return true_fn(*operands) if pred else false_fn(*operands)


@models("torch._higher_order_ops.cond.cond")
def cond(tracer: TorchTracer, pred: Value, true_fn: Value, false_fn: Value, operands: Value | None = None) -> Outcome:
    operands = operands or new_tuple([])
    if is_tensor(tracer, pred) and statically_known_true(op_of(tracer, pred).example.numel() != 1):
        raise WillRaise("the predicate of `torch.cond` has not just one element")
    on_data = is_tensor(tracer, pred) or (type(pred) is Symbolic and not tracer.graph.is_backed(pred))
    if not on_data or _site(tracer) in tracer.retrace.python_sites:
        return tracer.inline(_branch, pred, true_fn, false_fn, operands)
    with _or_else_in_python(tracer, "torch.cond", on_data=True):
        predicate = op_of(tracer, _as_predicate(tracer, pred))
        yes, no = (_trace(tracer, each, (), lambda: tracer.unpack(operands)) for each in (true_fn, false_fn))
        _require_alike(yes.examples, no.examples, yes.result.form == no.result.form, "the results of its branches")
        inputs = operands_of(yes.subgraph, no.subgraph)
        bodies = yes.subgraph.module(inputs), no.subgraph.module(inputs)
        return yes.result.rebuild(_results(tracer, higher_order.cond, predicate, *bodies, inputs))


# while_loop


def _while(cond_fn: Any, body_fn: Any, carried: Any) -> Any:
    while cond_fn(*carried):
        carried = body_fn(*carried)
    return tuple(carried)


def _while_on_tensors(cond_fn: Any, body_fn: Any, carried: Any) -> Any:
    """An int is carried as a tensor."""
    carried = tuple(carried)
    are_ints = _map(lambda each: type(each) is int, carried)

    def box(values: Any) -> Any:
        as_tensor = lambda each: torch.scalar_tensor(each, dtype=torch.int64, device="cpu")
        return _map(lambda is_int, each: as_tensor(each) if is_int else each, are_ints, tuple(values))

    def unbox(values: Any) -> Any:
        return _map(lambda is_int, each: each.item() if is_int else each, are_ints, values)

    def test(*values: Any) -> Tensor:
        truth = cond_fn(*unbox(values))
        return truth if isinstance(truth, Tensor) else torch.scalar_tensor(truth, dtype=torch.bool, device="cpu")

    return unbox(_while_region(test, lambda *values: box(body_fn(*unbox(values))), box(carried)))


def _while_region(test: Any, body: Any, carried: Any) -> Any:
    return _while(test, body, carried)


@models("torch._higher_order_ops.while_loop.while_loop")
def while_loop(tracer: TorchTracer, cond_fn: Value, body_fn: Value, carried_inputs: Value) -> Outcome:
    if _site(tracer) in tracer.retrace.python_sites:
        return tracer.inline(_while, cond_fn, body_fn, carried_inputs)
    with _or_else_in_python(tracer, "torch.while_loop", on_data=True):
        return tracer.run(tracer.inline(_while_on_tensors, cond_fn, body_fn, carried_inputs))


@models(_while_region)
def while_region(tracer: TorchTracer, cond_fn: Value, body_fn: Value, carried: Value) -> Value:
    tree = flatten(tracer, carried)
    first, own = _carrying(tracer, tree)
    arguments = lambda: tracer.unpack(tree.rebuild(map(tracer.graph.value_of, own)))
    test, body = (_trace(tracer, function, own, arguments) for function in (cond_fn, body_fn))
    if test.examples[0].numel() != 1:
        raise GraphBreak("its condition has not just one element")
    _require_alike(examples_of(own), body.examples, body.result.form == tree.form, "the values that it carries")
    invariants = operands_of(test.subgraph, body.subgraph)
    bodies = (each.subgraph.module([*own, *invariants]) for each in (test, body))
    return tree.rebuild(_results(tracer, higher_order.while_loop, *bodies, first, invariants))


# scan, and the operators that are one


def _repeat(name: str, step: Any, count: int, carry: Any, reverse: bool) -> tuple[Any, Any]:
    """Run `step(index, carry) -> (carry, row)`. Return the last carry, and the stacked rows."""
    rows = []
    for index in reversed(range(count)) if reverse else range(count):
        carry, row = step(index, carry)
        rows.append(row)
    stack = lambda *each: None if each[0] is None else torch.stack(each)
    return carry, _map(stack, *(rows[::-1] if reverse else rows))


@models(_repeat)
def repeat(tracer: TorchTracer, name: Value, step: Value, count: Value, carry: Value, reverse: Value) -> Outcome:
    graph, turns = tracer.graph, number_argument(tracer.graph, count)
    # A transform of `torch.func` has no rule for a `loop`, and neither has a user's back end.
    is_unknown = graph.transform_levels or callable(tracer.retrace.options.backend)
    if turns == 1 or is_unknown or _site(tracer) in tracer.retrace.python_sites:
        return tracer.inline(_repeat, name, step, count, carry, reverse)
    with _or_else_in_python(tracer, tracer.constant(name), on_data=False):
        tree = flatten(tracer, carry)
        first, own = _carrying(tracer, tree)
        index = RecordedOp.placeholder(loop_index(graph.inputs.fakes.env, examples_of(turns)), tracer.stack())
        body = _trace(
            tracer, step, [index, *own], lambda: [graph.number(index), tree.rebuild(map(graph.value_of, own))]
        )
        _require_alike(
            examples_of(own), body.examples, body.result.form[1][0] == tree.form, "the values that it carries"
        )
        invariants = operands_of(body.subgraph)
        module = body.subgraph.module([index, *own, *invariants])
        results = _results(tracer, higher_order.loop, module, turns, first, invariants, tracer.truth(reverse))
        return body.result.rebuild(results)


def _can_sweep(xs: Any, dim: Any, reverse: Any) -> bool:
    """Tell whether these are tensors of one length along an axis, and have a first row."""
    tensors = _leaves(xs)
    if not (tensors and all(isinstance(each, Tensor) for each in tensors)):
        return False
    if type(dim) is not int or type(reverse) is not bool or not -tensors[0].ndim <= dim < tensors[0].ndim:
        return False
    axis, count = dim % tensors[0].ndim, tensors[0].shape[dim]
    return count != 0 and all(each.ndim > axis and each.shape[axis] == count for each in tensors)


def _can_scan(combine_fn: Any, init: Any, xs: Any, *, dim: int = 0, reverse: bool = False) -> bool:
    states = _leaves(init)
    return len(states) > 0 and all(isinstance(each, Tensor) for each in states) and _can_sweep(xs, dim, reverse)


@polyfills_if(_can_scan, "torch._higher_order_ops.scan.scan")
def scan(combine_fn: Any, init: Any, xs: Any, *, dim: int = 0, reverse: bool = False) -> Any:
    first = _leaves(xs)[0]
    axis = dim % first.ndim

    def step(index: int, carry: Any) -> tuple[Any, Any]:
        carry, row = combine_fn(carry, _map(lambda x: x.select(axis, index), xs))
        return carry, row

    last, stacks = _repeat("scan", step, first.shape[axis], init, reverse)
    return last, _map(lambda x: x.movedim(0, axis) if axis and axis < x.ndim else x, stacks)


@polyfills_if(lambda f, xs, *args: _can_sweep(xs, 0, False), "torch._higher_order_ops.map.map")
def map_rows(f: Any, xs: Any, *args: Any) -> Any:
    step = lambda index, carry: (carry, f(_map(lambda x: x[index], xs), *args))
    return _repeat("map", step, _leaves(xs)[0].shape[0], (), False)[1]


def _can_combine(combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise") -> bool:
    if not _can_sweep(xs, dim, reverse):
        return False
    is_on_gpu = all(each.device.type in ("cuda", "xpu") for each in _leaves(xs))
    return combine_mode == "generic" or (combine_mode == "pointwise" and is_on_gpu)


@polyfills_if(_can_combine, "torch._higher_order_ops.associative_scan.associative_scan")
def associative_scan(combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise") -> Any:
    """On a CPU a plain scan does the least work. A GPU needs wide steps, and 16-bit sums need a tree to keep digits."""
    tensors = _leaves(xs)
    axis = dim % tensors[0].ndim
    xs = _map(lambda x: x.movedim(axis, 0).flip(0) if reverse else x.movedim(axis, 0), xs)
    if (count := tensors[0].shape[axis]) > 1:
        is_serial = all(each.is_cpu and not (each.is_floating_point() and each.itemsize < 4) for each in tensors)
        xs = (_scan_serially if is_serial else _scan_by_doubling)(combine_fn, xs, count)
    return _map(lambda x: (x.flip(0) if reverse else x).movedim(0, axis), xs)


def _scan_serially(combine_fn: Any, xs: Any, count: int) -> Any:
    later = _map(lambda x: x[1:], xs)

    def step(index: int, carry: Any) -> tuple[Any, Any]:
        combined = combine_fn(carry, _map(lambda x: x[index], later))
        return combined, combined

    _, stacks = _repeat("associative_scan", step, count - 1, _map(lambda x: x[0], xs), False)
    return _map(lambda x, rest: torch.cat([x[:1], rest]).contiguous(), xs, stacks)


def _scan_by_doubling(combine_fn: Any, xs: Any, count: int) -> Any:
    """Scan in log(n) rounds (Hillis and Steele): each doubles the span that every element covers."""
    reach = 1
    while reach < count:
        earlier, later = _map(lambda x: x[:-reach], xs), _map(lambda x: x[reach:], xs)  # noqa: B023
        xs = _map(lambda x, rest: torch.cat([x[:reach], rest]), xs, torch.vmap(combine_fn)(earlier, later))  # noqa: B023
        reach *= 2
    return _map(lambda x: x.contiguous(), xs)


# A reproducer calls the regions themselves


@polyfills(higher_order.loop)
def loop(body: Any, count: int, carried: Any, invariants: Any, reverse: bool = False) -> tuple[Tensor, ...]:
    def step(index: int, state: Any) -> tuple[Any, Any]:
        results = body(index, *state, *invariants)
        return results[: len(state)], results[len(state) :]

    last, stacks = _repeat("loop", step, count, tuple(carried), reverse) if count > 0 else (carried, ())
    return *last, *stacks


@polyfills(higher_order.while_loop)
def while_loop_with_invariants(test: Any, body: Any, carried: Any, invariants: Any) -> tuple[Tensor, ...]:
    more, step = lambda *state: test(*state, *invariants)[0], lambda *state: body(*state, *invariants)
    return _while_region(more, step, tuple(carried))


polyfills(higher_order.call)(higher_order.reference_of(higher_order.call))
models(higher_order.cond)(cond)
