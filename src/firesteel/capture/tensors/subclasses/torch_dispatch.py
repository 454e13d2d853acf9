"""Takes a call on wrapper subclasses apart into ATen operators, and traces `__torch_dispatch__` for each.

Only torch knows which operators a function calls, and that may depend on the strides that a handler gives. So the
function runs on fakes until it reaches an operator. That is traced, and the function runs again, this time getting
its result. A dispatch mode observes those runs, and some functions behave otherwise under one, so a trial with none
confirms the operators.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel.capture.interpreter.exits import GraphBreak, RunInCPython, WillRaise
from firesteel.capture.interpreter.hash_tables import new_keywords
from firesteel.capture.interpreter.storage import new_list
from firesteel.capture.interpreter.tracer import Keywords
from firesteel.capture.interpreter.values import Const, Symbolic, Value, Virtual, held_by, is_plain, new_tuple
from firesteel.capture.tensors.recording.op_arguments import OpArguments, is_wrapper
from firesteel.capture.tensors.recording.op_recorder import DATA_HINT
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp, examples_of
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
from firesteel.process.quiet import quiet
from firesteel.support.interrupts import suppress, synchronous
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api import operators, overrides
from firesteel.torch_api.autograd import any_autocast_enabled
from firesteel.torch_api.dispatch_modes import Intercepting, eager_kernels
from firesteel.torch_api.fakes.mode import data_dependent_errors, refuses_symbols
from firesteel.torch_api.symbolic import SYMBOLIC_TYPES, constant_of, expression, hint_of
from firesteel.torch_api.tracing import function_modes_hidden

aten = torch.ops.aten
_LINEAR = (torch.nn.functional.linear, aten.linear, aten.linear.default)
MOST_OPERATORS = 64  # in one call; the runs on fakes grow with the square of this


class _Reached(Exception):
    """Carries an operator, its `args` and its `kwargs` out of a run on fakes."""


def dispatch(tracer: TorchTracer, function: Any, args: Sequence[Value], kwargs: Keywords) -> Value:
    """Trace a call of an ATen function, at least one of whose arguments is a wrapper."""
    expansion = _Expansion(tracer, function, args, kwargs)
    results: list[Any] = []
    handled: list[tuple[Any, Any]] = []  # the operators that had a wrapper, and their results
    while len(results) <= MOST_OPERATORS:
        try:
            result = expansion.value(expansion.run(results))
        except _Reached as reached:
            op, positional, named_args = reached.args
        else:
            if len(results) > 1 and not expansion.is_whole and not expansion.is_confirmed(handled):
                reason = f"the operators that `{function.__name__}` calls for a wrapper subclass cannot be observed"
                raise GraphBreak(reason, SUBCLASS_HINT)
            return result
        operands = [expansion.value(each) for each in positional]
        options = {name: expansion.value(each) for name, each in named_args.items()}
        if op is aten.add.Tensor and function in _LINEAR and not is_wrapper(tracer, operands[1]):
            op = aten.add_.Tensor  # only a dispatch mode keeps torch from adding a plain bias in place
        results.append(expansion.example(_call_operator(tracer, op, operands, options)))
        if any(is_wrapper(tracer, each) for each in operands_in(tracer, [*operands, *options.values()])):
            handled.append((op, results[-1]))
        elif operators.draws(op, positional, named_args):  # the trial would draw for real
            raise GraphBreak(f"`{function.__name__}` of a wrapper subclass draws plain random numbers", SUBCLASS_HINT)
    raise GraphBreak(f"`{function.__name__}` of a wrapper subclass is over {MOST_OPERATORS} operators", SUBCLASS_HINT)


class _Expansion:
    """Translates between one call's values and the fakes that it runs on."""

    def __init__(self, tracer: TorchTracer, function: Any, args: Sequence[Value], kwargs: Keywords) -> None:
        self.tracer = tracer
        self._function = function
        self._twins = Twins(tracer)
        self._operands = OpArguments(tracer)
        self._copied: dict[int, tuple[Tensor, Value]] = {}  # by the identity of the copy, in the last run
        # Autograd is what expands a composite such as `linear`. It is off in inference mode, and inside a handler.
        modes = tracer.graph.modes
        self.is_whole = modes.is_below_autograd or bool(modes.initial(torch.is_inference_mode_enabled))
        self._call = list(map(self.example, args)), {name: self.example(arg) for name, arg in kwargs.items()}
        # Whether an operand requires gradients steers `matmul`, even where none are recorded.
        operands = () if modes.grad_enabled else self._operands.tensors
        self._marked = {key for key in operands if requires_grad(tracer, self._value_of(key))}

    def example(self, value: Value) -> Any:
        return examples_of(self._operands.convert(self._twins.unwrap(value)))

    def run(self, results: list[Any]) -> Any:
        """Return the function's result, or raise _Reached at the first operator that has none yet."""
        graph, function = self.tracer.graph, self._function

        def serve(op: Any, args: Any, kwargs: Any) -> Any:
            if not pending:
                raise _Reached(op, args, kwargs)
            return pending.pop(0)

        graph.inputs.single_row.rule_out("a wrapper subclass is used")
        try:
            with graph.on_fakes(symbolic=self._operands.symbolic), torch.inference_mode(self.is_whole), torch.no_grad():
                if any_autocast_enabled():
                    raise GraphBreak("an operation on a wrapper subclass under autocast", SUBCLASS_HINT)
                (args, kwargs), pending = self._copies((self._call, results))
                with Intercepting(serve), eager_kernels():
                    return function(*args, **kwargs)
        except data_dependent_errors():
            raise GraphBreak(f"what `{function.__name__}` does depends on the data of a tensor", DATA_HINT) from None
        except synchronous(RuntimeError, TypeError, ValueError, IndexError) as error:
            if self._operands.symbolic and refuses_symbols(error):
                graph.inputs.pin(op.example for op in (*self._operands.ops, *self._operands.numbers))
            raise WillRaise(f"`{function.__name__}` fails: {type(error).__name__}: {error}") from None

    def is_confirmed(self, handled: list[tuple[Any, Any]]) -> bool:
        """Call the function on zeros and on wrappers of ours, and tell whether those get just these operators."""
        pending = list(handled)

        def stand_in(example: Any) -> Any:
            if not isinstance(example, Tensor):
                return hint_of(example)
            sizes, strides = map_leaves(hint_of, (tuple(example.shape), example.stride()))
            kind, needs = (example.dtype, example.device), id(example) in self._marked
            if is_wrapper(self.tracer, self._value_of(id(example))):
                wrapper: Any = overrides.new_wrapper(overrides.Listening, (sizes, strides, 0, *kind, needs))
                wrapper.answer = answer
                return wrapper
            return torch.empty_strided(sizes, strides, dtype=kind[0], device=kind[1]).zero_().requires_grad_(needs)

        def answer(op: Any) -> Any:
            if not pending or pending[0][0] is not op:
                raise _Reached(op)
            return map_leaves(stand_in, pending.pop(0)[1], (Tensor, *SYMBOLIC_TYPES))

        with suppress(_Reached, RuntimeError, TypeError, ValueError, IndexError):
            with function_modes_hidden(), self.tracer.graph.modes.installed(), torch.no_grad(), quiet():
                args, kwargs = map_leaves(stand_in, self._call, (Tensor, *SYMBOLIC_TYPES))
                self._function(*args, **kwargs)
            return not pending
        return False

    def _value_of(self, key: int) -> Value:
        return self._twins.rewrap(self._operands.tensors[key])

    def _copies(self, examples: Any) -> Any:
        """Each run has fakes of its own, since torch notes on a result what it is a view of."""
        copies = {}
        self._copied = {}
        for key, fake in {id(fake): fake for fake in leaves(examples, Tensor)}.items():
            copy = copies[key] = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
            self._copied[id(copy)] = copy.requires_grad_(key in self._marked), self._value_of(key)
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
    start = len(tracer.graph.ops)
    for wrapper in order:
        with tracer.graph.modes.below_autograd():
            handler = tracer.attribute(wrapper, "__torch_dispatch__")
            result = tracer.run(tracer.call(handler, [Const(op), types, new_tuple(args), new_keywords(tracer, kwargs)]))
        if not tracer.env.is_object(result, NotImplemented):
            _require_no_history(tracer, tracer.graph.ops[start:], result)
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


def _require_no_history(tracer: TorchTracer, ops: Sequence[RecordedOp], result: Value) -> None:
    """A view of a parameter requires gradients even where they are off, but not below autograd."""
    views = {op for op in ops if isinstance(op.example, Tensor) and op.example.requires_grad}
    if views and any(type(each) is Symbolic and each.node in views for each in held_by([result])):
        raise GraphBreak("a `__torch_dispatch__` gives a view of a tensor that requires gradients", SUBCLASS_HINT)


def _after_handler(tracer: TorchTracer, op: Any, args: list[Value], kwargs: dict[str, Value], result: Value) -> Value:
    """Do what torch does for the operator's schema, above the handler: count writes, and tie views to their base."""
    written = written_operands(op, args, kwargs)
    is_outermost = not tracer.graph.modes.is_below_autograd
    for operand in map(_base_of, operands_in(tracer, written)):
        if is_outermost and type(operand) is not Virtual and is_wrapper(tracer, operand):
            tracer.env.write("{}({})", Const(overrides.count_write), operand)
    if written and operators.results(op):
        return written[0] if len(written) == 1 else new_tuple(written)
    if is_view(op) and is_wrapper(tracer, args[0]):
        base = _base_of(args[0])
        if type(base) is not Virtual and is_outermost and tracer.graph.modes.initial(torch.is_inference_mode_enabled):
            raise RunInCPython  # torch refuses such a view, unless the base too is an inference tensor
        for view in operands_in(tracer, [result]):
            if type(view) is Virtual and view is not base:
                view.fields[VIEWED] = base
                tracer.made_at[view] = tracer.step
    return result


def _base_of(wrapper: Value) -> Value:
    return wrapper.fields.get(VIEWED, wrapper) if type(wrapper) is Virtual else wrapper


def written_operands(op: Any, args: Sequence[Value], kwargs: Keywords) -> list[Value]:
    return [args[at] if at < len(args) else kwargs[name] for at, name in operators.written_parameters(op)]


def is_view(op: Any) -> bool:
    return any(each.alias_info is not None and not operators.is_written(each) for each in operators.results(op))
