"""Takes a call on wrapper subclasses apart into ATen operators, and traces `__torch_dispatch__` for each.

Only torch knows which operators a function calls, and that may depend on the strides that a handler gives. So the
function runs on fakes until it reaches an operator. That is traced, and the function runs again, this time getting
its result.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython, WillRaise
from firesteel.capture.interpreter.hash_tables import new_keywords
from firesteel.capture.interpreter.storage import new_list
from firesteel.capture.interpreter.tracer import Keywords
from firesteel.capture.interpreter.values import Const, Value, Virtual, is_plain, new_tuple
from firesteel.capture.tensors.recording.op_arguments import OpArguments, is_wrapper
from firesteel.capture.tensors.recording.op_recorder import DATA_HINT
from firesteel.capture.tensors.recording.recorded_ops import examples_of
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.capture.tensors.subclasses.instances import (
    SUBCLASS_HINT,
    VIEWED,
    Twins,
    in_dispatch_order,
    operands_in,
    requires_grad,
)
from firesteel.guards.sources import named
from firesteel.support.interrupts import synchronous
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api import operators, overrides
from firesteel.torch_api.autograd import any_autocast_enabled
from firesteel.torch_api.dispatch_modes import Intercepting
from firesteel.torch_api.fakes.mode import data_dependent_errors
from firesteel.torch_api.symbolic import SYMBOLIC_TYPES, constant_of, expression, hint_of

aten = torch.ops.aten
_LINEAR = (torch.nn.functional.linear, aten.linear, aten.linear.default)
MOST_OPERATORS = 64  # in one call; the runs on fakes grow with the square of this


@dataclass
class _Handlers:
    depth: int = 0  # of those that are being traced


class _Reached(Exception):
    """Carries an operator, its `args` and its `kwargs` out of a run on fakes."""


def dispatch(tracer: TorchTracer, function: Any, args: Sequence[Value], kwargs: Keywords) -> Value:
    """Trace a call of an ATen function, at least one of whose arguments is a wrapper."""
    expansion = _Expansion(tracer)
    call = [expansion.example(arg) for arg in args], {name: expansion.example(arg) for name, arg in kwargs.items()}
    results: list[Any] = []
    while len(results) <= MOST_OPERATORS:
        try:
            return expansion.value(expansion.run(function, call, results))
        except _Reached as reached:
            op, positional, named_args = reached.args
        operands = [expansion.value(each) for each in positional]
        if op is aten.add.Tensor and function in _LINEAR and not is_wrapper(tracer, operands[1]):
            op = aten.add_.Tensor  # only a dispatch mode keeps torch from adding a plain bias in place
        result = _call_operator(
            tracer, op, operands, {name: expansion.value(each) for name, each in named_args.items()}
        )
        results.append(expansion.example(result))
    raise GraphBreak(f"`{function.__name__}` of a wrapper subclass is over {MOST_OPERATORS} operators", SUBCLASS_HINT)


class _Expansion:
    """Translates between one call's values and the fakes that it runs on."""

    def __init__(self, tracer: TorchTracer) -> None:
        self.tracer = tracer
        self._twins = Twins(tracer)
        self._operands = OpArguments(tracer)
        self._copied: dict[int, tuple[Tensor, Value]] = {}  # by the identity of the copy, in the last run

    def example(self, value: Value) -> Any:
        return examples_of(self._operands.convert(self._twins.unwrap(value)))

    def run(self, function: Any, call: Any, results: list[Any]) -> Any:
        """Return the function's result, or raise _Reached at the first operator that has none yet."""
        graph = self.tracer.graph

        def serve(op: Any, args: Any, kwargs: Any) -> Any:
            if not pending:
                raise _Reached(op, args, kwargs)
            return pending.pop(0)

        # Autograd is what expands a composite such as `linear`. It is off in inference mode, and inside a handler.
        is_whole = graph.modes.initial(torch.is_inference_mode_enabled) or self.tracer.scratch(_Handlers).depth
        try:
            with graph.on_fakes(symbolic=self._operands.symbolic), torch.inference_mode(bool(is_whole)):
                if any_autocast_enabled():
                    raise GraphBreak("an operation on a wrapper subclass under autocast", SUBCLASS_HINT)
                (args, kwargs), pending = self._copies((call, results))
                with Intercepting(serve):
                    return function(*args, **kwargs)
        except data_dependent_errors():
            raise GraphBreak(f"what `{function.__name__}` does depends on the data of a tensor", DATA_HINT) from None
        except synchronous(RuntimeError, TypeError, ValueError, IndexError) as error:
            raise WillRaise(f"`{function.__name__}` fails: {type(error).__name__}: {error}") from None

    def _copies(self, examples: Any) -> Any:
        """Each run has fakes of its own, since torch notes on a result what it is a view of."""
        copies = {}
        self._copied = {}
        for key, fake in {id(fake): fake for fake in leaves(examples, Tensor)}.items():
            copy = copies[key] = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
            self._copied[id(copy)] = copy, self._twins.rewrap(self._operands.tensors[key])
        return map_leaves(lambda fake: copies[id(fake)], examples, Tensor)

    def value(self, example: Any) -> Value:
        if isinstance(example, Tensor):
            if id(example) not in self._copied:
                raise GraphBreak("an operation on a wrapper subclass makes a tensor of Python data", SUBCLASS_HINT)
            return self._copied[id(example)][1]
        if isinstance(example, (tuple, list)):
            items = list(map(self.value, example))
            return new_list(items) if isinstance(example, list) else new_tuple(items, type(example))
        if type(example := constant_of(example)) in SYMBOLIC_TYPES:
            return self._number(example)
        if not (is_plain(type(example)) or type(example) is torch.Generator):
            raise GraphBreak(f"an operation on a wrapper subclass takes a {type(example).__name__}", SUBCLASS_HINT)
        return Const(example)

    def _number(self, scalar: Any) -> Value:
        graph = self.tracer.graph
        for op in self._operands.numbers:
            if expression(op.example) == expression(scalar):
                return graph.number(op)
        if not graph.inputs.is_backed(scalar):
            raise GraphBreak("the size of a wrapper subclass depends on the data of a tensor", DATA_HINT)
        real = SYMBOLIC_TYPES[type(scalar)](hint_of(scalar))
        return graph.numbers.get(expression(scalar)) or self.tracer.env.known(real, graph.inputs.source_of(scalar))


# One operator


def _call_operator(tracer: TorchTracer, op: Any, args: list[Value], kwargs: dict[str, Value]) -> Value:
    operands = list(operands_in(tracer, [*args, *kwargs.values()]))
    if not (wrappers := [each for each in operands if is_wrapper(tracer, each)]):
        with tracer.graph.overrides.disabled():
            return tracer.run(tracer.call(Const(op), args, kwargs))
    _check_operator(tracer, op, [*args, *kwargs.values()], tracer.env.type_of(wrappers[0]))
    _give_source(tracer, op)
    order = in_dispatch_order(tracer, wrappers)
    types = new_tuple([Const(tracer.env.type_of(each)) for each in order])
    for wrapper in order:
        with _below_autograd(tracer):
            handler = tracer.attribute(wrapper, "__torch_dispatch__")
            result = tracer.run(tracer.call(handler, [Const(op), types, new_tuple(args), new_keywords(tracer, kwargs)]))
        if not tracer.env.is_object(result, NotImplemented):
            return _after_handler(tracer, op, args, kwargs, result)
    raise WillRaise(f"no `__torch_dispatch__` implements `{op}`")


def _check_operator(tracer: TorchTracer, op: Any, arguments: list[Value], cls: type) -> None:
    if torch.Tag.inplace_view in op.tags:
        raise GraphBreak(f"`{op}` reshapes a {cls.__name__} in place", SUBCLASS_HINT)
    if op is not aten.detach.default and tracer.graph.modes.grad_enabled:
        lists = [tracer.items(each).all() if tracer.env.is_instance(each, list) else [each] for each in arguments]
        if any(requires_grad(tracer, each) for items in lists for each in items):
            reason = f"the gradient of `{op}` goes through the `__torch_dispatch__` of a {cls.__name__}"
            raise GraphBreak(reason, "Call it under `torch.no_grad()` if no gradient is needed.")


def _give_source(tracer: TorchTracer, op: Any) -> None:
    """No guard may have met this operator, and another process must be able to find it."""
    namespace, name, overload = str(op).split(".")
    source = named("torch").attribute("ops").attribute(namespace).attribute(name).attribute(overload)
    tracer.env.set_source(op, lambda: source)


@contextmanager
def _below_autograd(tracer: TorchTracer) -> Iterator[None]:
    modes, handlers = tracer.graph.modes, tracer.scratch(_Handlers)
    grad_enabled = modes.grad_enabled
    modes.write(torch.is_grad_enabled, False)
    handlers.depth += 1
    try:
        yield
    finally:
        handlers.depth -= 1
        modes.write(torch.is_grad_enabled, grad_enabled)


def _after_handler(tracer: TorchTracer, op: Any, args: list[Value], kwargs: dict[str, Value], result: Value) -> Value:
    """Do what torch does for the operator's schema, above the handler: count writes, and tie views to their base."""
    written = written_operands(op, args, kwargs)
    is_outermost = not tracer.scratch(_Handlers).depth
    for operand in operands_in(tracer, written):
        if is_outermost and type(operand) is not Virtual and is_wrapper(tracer, operand):
            tracer.env.write("{}({})", Const(overrides.count_write), operand)
    if written and operators.results(op):
        return written[0] if len(written) == 1 else new_tuple(written)
    if is_view(op) and is_wrapper(tracer, args[0]):
        base = args[0].fields.get(VIEWED, args[0]) if type(args[0]) is Virtual else args[0]
        if type(base) is not Virtual and is_outermost and tracer.graph.modes.initial(torch.is_inference_mode_enabled):
            raise RunInCPython  # torch refuses such a view, unless the base too is an inference tensor
        for view in operands_in(tracer, [result]):
            if type(view) is Virtual and view is not base:
                view.fields[VIEWED] = base
                tracer.made_at[view] = tracer.step
    return result


def written_operands(op: Any, args: Sequence[Value], kwargs: Keywords) -> list[Value]:
    return [args[at] if at < len(args) else kwargs[name] for at, name in operators.written_parameters(op)]


def is_view(op: Any) -> bool:
    return any(each.alias_info is not None and not operators.is_written(each) for each in operators.results(op))
