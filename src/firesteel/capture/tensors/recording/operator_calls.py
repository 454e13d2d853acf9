"""Records a call of a tensor operator: converts its arguments, runs it on fakes, and wraps the result."""

import operator
import re
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from firesteel.capture.interpreter.exits import GraphBreak, Restart, RunInCPython, SideExit, WillRaise
from firesteel.capture.interpreter.tracer import exits_with
from firesteel.capture.interpreter.values import NOT_IMPLEMENTED, Const, Known, Value
from firesteel.capture.tensors.recording.dynamism import KeepsChanging
from firesteel.capture.tensors.recording.op_arguments import ForeignArgument, OpArguments, keep_ints_symbolic
from firesteel.capture.tensors.recording.op_recorder import DATA_HINT, OpRecorder
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp, examples_of
from firesteel.capture.tensors.recording.tensor_tracer import TorchTracer
from firesteel.guards.kinds import Truth
from firesteel.process.quiet import CapturedWarning, capturing_warnings, may_be_error, quiet
from firesteel.runtime.ops.recurrent import as_traced, without_loops
from firesteel.runtime.polyfills import stdlib
from firesteel.support import interrupts
from firesteel.support.interrupts import synchronous
from firesteel.support.strides import last_offset
from firesteel.support.trees import leaves
from firesteel.torch_api.autograd import version
from firesteel.torch_api.fakes.mode import data_dependent_errors, lacks_fake_kernel, refuses_symbols
from firesteel.torch_api.symbolic import statically_known_true
from firesteel.torch_api.tracing import function_modes_hidden, is_aten_name, takes_default_device

_SPECIAL = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift div".split()
_SYNTAX = {
    f"__{name}__": getattr(operator, f"__{name}__", None)
    for name in (*_SPECIAL, *(f"i{name}" for name in _SPECIAL), *"eq ne lt le gt ge invert getitem setitem".split())
}
SPECIAL_METHODS = frozenset({*_SYNTAX, *(f"__r{name}__" for name in _SPECIAL)})
# These change a tensor's sizes, strides or history, which a graph cannot do to one of its inputs.
RESHAPING = frozenset(
    """resize_ resize_as_ as_strided_ squeeze_ unsqueeze_ transpose_ t_ swapaxes_ swapdims_ detach_ set_""".split()
)


run_in_cpython = exits_with(RunInCPython)  # the model of a function that must run on real objects


def call_now(function: Any, convert: Callable[[Value], Any], args: Sequence[Value], kwargs: Mapping[str, Value]) -> Any:
    """Call a pure function while tracing. If it refuses, CPython makes the call, so that the user's line raises."""
    positional = list(map(convert, args))
    named = {name: convert(value) for name, value in kwargs.items()}
    try:
        return function(*positional, **named)
    except synchronous(TypeError, RuntimeError) as error:
        raise WillRaise(str(error)) from None


def method_name(function: Any) -> str | None:
    """Return the name under which `Tensor` has this very function, if any."""
    name = function.__name__
    candidates = name, f"__{name}__", f"__i{name[:-1]}__"
    return next((each for each in candidates if getattr(torch.Tensor, each, None) is function), None)


def record(
    tracer: TorchTracer,
    function: Callable[..., Any],
    args: Sequence[Value],
    kwargs: Mapping[str, Value] | None = None,
    *,
    retry: bool = True,
) -> Value:
    """Record one call. If the operator turns out to take no symbolic numbers, specialize on them and retry."""
    name = getattr(function, "__name__", "")
    if tracer.graph.overrides.has_mode:
        raise GraphBreak(f"a TorchFunctionMode cannot be traced over the function that leads to `{name}`")
    stem = name.partition(".")[0]  # an overload of `torch.ops.aten` is named like `t_.default`
    if tracer.retrace.options.passes:
        function = without_loops(function)
    function, args = keep_ints_symbolic(tracer, function, name, args)
    arrays = name in ("__getitem__", "__setitem__", "tensor", "as_tensor", "asarray", "new_tensor")
    for specialise in (False, True):
        operands = OpArguments(tracer, specialise=specialise, arrays=arrays)
        try:
            positional = tuple(map(operands.convert, args))
            named = {key: operands.convert(value) for key, value in (kwargs or {}).items()}
        except ForeignArgument:
            if name in SPECIAL_METHODS and not name.endswith("item__") and _is_no_number(tracer, args[-1]):
                return NOT_IMPLEMENTED
            raise
        _prepare(tracer.graph, function, stem, positional, named)
        tracer.graph.modes.before_operator(stem, operands.ops)
        try:
            result, wrote = _run_for_any_rows(tracer, function, positional, named, operands)
        except (Restart, SideExit):
            raise
        except synchronous(Exception) as error:
            inputs = tracer.graph.inputs
            symbols = inputs.symbols_in(number.example for number in operands.numbers)
            if specialise or not (retry and symbols and _blames_symbols(error)):
                raise _diagnose(tracer, name, error, operands, retry) from None
            if inputs.keeps_changing(symbols):
                raise KeepsChanging from None
            continue
        if result is not NotImplemented or not operands.numbers:
            break
    if result is NotImplemented:
        return NOT_IMPLEMENTED
    for written in leaves(_written_without_a_version(function, stem, positional, named), RecordedOp):
        tracer.graph.inputs.cache.aliases(written.example).writes += 1
    if id(result) in operands.tensors and not wrote and not name.endswith("_"):  # such as `contiguous`
        if name == "contiguous" and tracer.graph.has_transforms:
            return tracer.graph.value_of(tracer.graph.add(name, positional, named, result))
        return operands.tensors[id(result)]
    if isinstance(result, torch.Tensor) and result.layout is not torch.strided:
        raise GraphBreak("an operation gives a tensor that is not dense", "Only dense tensors are compiled.")
    op = tracer.graph.add(_target(function), positional, named, result)
    if _is_new_leaf(result, operands, named):
        confine_leaf(tracer, op)
    tracer.graph.modes.after_operator(stem, op)
    return tracer.graph.value_of(op, operands.tensors)


def run_whole(tracer: TorchTracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> RecordedOp:
    """Record a call that makes many operator calls, as a transform does. Its arguments are converted already."""
    graph = tracer.graph
    operands = [op.example for op in leaves((args, kwargs), RecordedOp) if isinstance(op.example, torch.Tensor)]
    try:
        with graph.on_fakes(symbolic=bool(graph.inputs.symbols)):
            result = function(*examples_of(args), **examples_of(kwargs))
    except synchronous(Exception) as error:
        if isinstance(error, data_dependent_errors()):
            raise GraphBreak("what an operator in it does depends on the data of a tensor", DATA_HINT) from None
        if _blames_symbols(error):
            graph.inputs.pin(op.example for op in leaves((args, kwargs), RecordedOp))
        if lacks_fake_kernel(error):
            raise GraphBreak("an operator in it cannot be traced", "It runs eagerly, between compiled code.") from None
        raise WillRaise(f"a derivative or a batching rule fails: {_first_line(error)}") from None
    with function_modes_hidden():
        graph.inputs.cache.after_call(None, result, operands, [])
    return graph.add(function, args, kwargs, result)


def _first_line(error: Exception) -> str:
    """Leave out the C++ stack that some of torch's errors end with."""
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def _is_no_number(tracer: TorchTracer, value: Value) -> bool:
    env = tracer.env
    return not env.is_instance(value, (int, float, complex)) and env.type_of(value).__module__ != "numpy"


def _prepare(graph: OpRecorder, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (device := graph.modes.default_device) and kwargs.get("device") is None and takes_default_device(function):
        kwargs["device"] = device
    if name in RESHAPING:
        subject = args[0] if args else kwargs.get("self", kwargs.get("input"))
        if name == "set_" or (type(subject) is RecordedOp and subject.target is None):
            raise RunInCPython
    if name.startswith("as_strided"):
        _check_as_strided(graph, name, args, kwargs)


def _run_for_any_rows(
    tracer: TorchTracer, function: Any, args: Any, kwargs: Any, operands: OpArguments
) -> tuple[Any, bool]:
    """Do as `_run`, with a shadow run if the graph may serve one row too."""
    graph, name = tracer.graph, getattr(function, "__name__", "")
    if not graph.inputs.single_row.is_possible:
        return _run(tracer, function, args, kwargs, operands)

    def run_on_one_row(args: Any, kwargs: Any) -> Any:
        with graph.on_fakes(symbolic=True):
            result, warned = _call(tracer, as_traced(function), args, kwargs)
        if warned:
            raise RunInCPython
        _check_variance(name, args, kwargs, result)
        return result

    call, fakes = examples_of((args, kwargs)), [op.example for op in operands.ops]
    context = function, *graph.modes.changed.items()
    with graph.inputs.single_row.shadowing(name, run_on_one_row, call, fakes, *context) as results:
        result, wrote = _run(tracer, function, args, kwargs, operands)
        results.append(result)
    return result, wrote


def _run(tracer: TorchTracer, function: Any, args: Any, kwargs: Any, operands: OpArguments) -> tuple[Any, bool]:
    """Run a call on fakes. Return its result, and whether it wrote any operand."""
    graph = tracer.graph
    fakes = [op.example for op in operands.ops]
    cache = graph.inputs.cache
    fake_args, fake_kwargs = examples_of((args, kwargs))
    refused = tracer.retrace.unstable_operators
    if refused and (function, tracer.stack()) in refused:
        raise KeepsChanging
    key = cache.key(fake_args, fake_kwargs, fakes, function, *graph.modes.changed.items())
    if key in cache:
        return cache.load(key, fakes), False
    cache.before_call(fakes)
    versions = list(map(version, fakes))
    inputs = [op.example for op in operands.ops if op.target is None] if "out" in kwargs else []
    shapes = [str(fake.shape) for fake in inputs]
    assumed = len(graph.inputs.fakes.assumptions()) if operands.symbolic else None
    try:
        with graph.on_fakes(symbolic=operands.symbolic):
            result, warned = _call_for_warnings(tracer, as_traced(function), fake_args, fake_kwargs)
    except synchronous(RuntimeError):
        cache.after_failure(fakes)
        raise
    if shapes != [str(fake.shape) for fake in inputs]:
        raise RunInCPython  # it resized an input
    if assumed is not None:
        # Where the number of results follows the size, the code after the operator would be compiled again anyway.
        if type(result) not in (tuple, list) and graph.inputs.keeps_changing(graph.inputs.fixed_since(assumed)):
            refused.add((function, tracer.stack()))  # so that the next trace stops before the symbol is fixed
            raise KeepsChanging
        graph.inputs.keep_simple(result)
    if any(version(fake) != count for fake, count in graph.hooked):
        raise RunInCPython  # the hook belongs to the value from before this write
    written = [fake for fake, count in zip(fakes, versions) if version(fake) != count]
    if written and any(map(version, graph.read_only)):
        raise RunInCPython
    if warned:
        _replay_warnings(tracer, warned)
    else:
        _check_variance(getattr(function, "__name__", ""), fake_args, fake_kwargs, result)
    with function_modes_hidden():
        cache.after_call(None if warned else key, result, fakes, written)
    return result, bool(written)


def _written_without_a_version(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the arguments that a call writes although their fakes' versions stay as they are."""
    if name.endswith("_") and name.startswith(("_foreach_", "_fused_", "_amp_")):
        return args[:1] if name.startswith("_foreach_") else [each for each in args if type(each) in (list, tuple)]
    if name.endswith(("batch_norm", "instance_norm")):
        updates = args[5] if len(args) > 5 else kwargs.get("training", kwargs.get("use_input_stats", "inst" in name))
        statistics = args[1:3] if type(function) is types.FunctionType else args[3:5]
        return (statistics, kwargs.get("running_mean"), kwargs.get("running_var")) if updates is True else ()
    return ()


def _blames_symbols(error: Exception) -> bool:
    return isinstance(error, (TypeError, AssertionError)) or refuses_symbols(error)


def _diagnose(tracer: TorchTracer, name: str, error: Exception, operands: OpArguments, retry: bool) -> Exception:
    """Choose the side exit for a failed call: eager may refuse it too, or only fakes may be unable to run it."""
    if isinstance(error, data_dependent_errors()):
        return GraphBreak(f"what `{name}` does depends on the data of a tensor", DATA_HINT)
    if retry and operands.symbolic and _blames_symbols(error):
        tracer.graph.inputs.pin(op.example for op in (*operands.ops, *operands.numbers))
    if lacks_fake_kernel(error):
        is_torchs = is_aten_name(name.partition(".")[0]) or name in vars(torch.nn.functional)
        hint = "It runs eagerly, between compiled code." if is_torchs else "Register a fake kernel for it."
        return GraphBreak(f"`{name}` cannot say what it gives without running", hint)
    return WillRaise(f"`{name}` fails: {_first_line(error)}")


def _is_new_leaf(result: Any, operands: OpArguments, kwargs: Mapping[str, Any]) -> bool:
    if not isinstance(result, torch.Tensor) or not result.requires_grad:
        return False
    inherits = any(op.example.requires_grad for op in operands.ops) and not kwargs.get("requires_grad")
    # `is_leaf` comes last: it raises for a view of a parameter that was made and written under `no_grad`.
    return not inherits and result.is_leaf


def confine_leaf(tracer: TorchTracer, op: RecordedOp) -> None:
    """Gradients accumulate in a leaf, so it must be a real tensor, unless the program never sees it after the graph."""
    graph, retrace = tracer.graph, tracer.retrace
    if graph.transform_levels or callable(retrace.options.backend) or tracer.stack() in retrace.escaping:
        raise RunInCPython
    graph.require_histories()
    graph.confined[op] = tracer.stack()


def _target(function: Any) -> Callable[..., Any] | str:
    """Return the FX target that back ends expect: a name for a method, and an `operator` function for syntax."""
    name = method_name(function) if hasattr(function, "__name__") else None
    return function if name is None else _SYNTAX.get(name) or name


def _check_as_strided(graph: OpRecorder, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Compiled code sees only an input's own elements, counted from its first. Other uses need the real storage."""
    if not args or type(args[0]) is not RecordedOp or (given := graph.inputs.aliased_by(args[0].example)) is None:
        return
    names = ("self", *(["src"] if name == "as_strided_scatter" else []), "size", "stride", "storage_offset")
    call = examples_of(dict(zip(names, args)) | kwargs)
    try:
        offset = call["self"].storage_offset() if call.get("storage_offset") is None else call["storage_offset"]
        reach = offset + last_offset(call["size"], call["stride"])
    except synchronous(KeyError, TypeError):
        return  # the call itself will say what is wrong
    if reach > last_offset(given.sizes, given.strides):
        raise RunInCPython
    if not (given.real.is_contiguous() or given.real.permute(given.real.dim_order()).is_contiguous()):
        graph.needs_eager = True
    elif call.get("storage_offset") is not None or name == "as_strided_scatter":
        at_start = given.real.storage_offset() == 0
        graph.tracer.env.guard(Truth(given.source.method("storage_offset"), not at_start))
        graph.needs_eager |= not at_start


# The warnings that an operator gives on fakes are captured, so that each call of the segment can replay them

MAX_CALLERS = 4  # how many frames above an operator its `stacklevel` is followed
_SYMBOL = re.compile(r"\b[su]\d+\b")
_VARIANCES = ("var", "std", "var_mean", "std_mean")


class OperatorWarning(NamedTuple):
    text: str
    category: type[Warning]
    callers_up: int | None  # how far above the calling frame it points, or None if into torch's own Python
    module: str
    file: str
    line: int


def _relay(relays: Sequence[Any], function: Any, args: Any, kwargs: Any) -> Any:
    return relays[-1](relays[:-1], function, args, kwargs) if relays else function(*args, **kwargs)


# An operator is called through a chain of relays. Each has its own module name, which reveals a warning's `stacklevel`.
_CALLERS = {f"{__name__}.caller{up}": up for up in range(MAX_CALLERS)}
_RELAYS = [types.FunctionType(_relay.__code__, {**globals(), "__name__": name}) for name in _CALLERS]


def _call_for_warnings(tracer: TorchTracer, function: Any, args: Any, kwargs: Any) -> tuple[Any, list[OperatorWarning]]:
    """Call an operator on fakes. Return its result, and the warnings that it would give on every call."""
    result, given = _call(tracer, function, args, kwargs)
    if given and not getattr(function, "__name__", "").endswith("_") and "out" not in kwargs:
        again = _call(tracer, function, args, kwargs)[1]
        for warning in given:
            if warning not in again:
                _give_now(tracer, warning)
        given = [warning for warning in given if warning in again]
    return result, given


def _call(tracer: TorchTracer, function: Any, args: Any, kwargs: Any) -> tuple[Any, list[OperatorWarning]]:
    scope = getattr(function, "__globals__", {})
    shown = scope.pop("__warningregistry__", None)  # no filter is asked about a warning that is in there
    try:
        with capturing_warnings() as captured:
            result = _relay(_RELAYS, function, args, kwargs)
    finally:
        if shown is not None:
            scope["__warningregistry__"] = shown
    if captured:  # a kernel that has warned must get a dry run the next time too
        tracer.graph.inputs.fakes.mode.dry_runs.clear()
    return result, list(map(_placed, captured))


def _placed(warning: CapturedWarning) -> OperatorWarning:
    is_inside_torch = warning.module.startswith("torch.") and warning.module in sys.modules
    is_of_the_fakes = warning.module.startswith(("torch._", "torch.fx", "firesteel.torch_api"))
    up = None if is_inside_torch and not is_of_the_fakes else _CALLERS.get(warning.module, 0)
    return OperatorWarning(warning.text, warning.category, up, warning.module, warning.file, warning.line)


def _place(tracer: TorchTracer, warning: OperatorWarning) -> tuple[Value, int, Value]:
    """Return the file, line and globals that eager would attribute a warning to."""
    frames = [frame for frame in tracer.frames if not frame.is_own]
    if warning.callers_up is None:
        return Const(warning.file), warning.line, tracer.env.field(Const(sys.modules[warning.module]), "__dict__")
    if not frames:
        raise RunInCPython
    frame = frames[max(len(frames) - 1 - warning.callers_up, 0)]
    file = tracer.attribute(Const(frame.listing.code), "co_filename")
    return file, frame.lines()[-1].number, tracer.env.field(frame.function, "__globals__")


def _give_now(tracer: TorchTracer, warning: OperatorWarning) -> None:
    """Give a once-per-process warning now, since the run on fakes has used it up."""
    file, line, scope = _place(tracer, warning)
    if isinstance(file, (Const, Known)) and isinstance(scope, (Const, Known)):
        with quiet(False), interrupts.suppress(Warning):
            stdlib.warn_at(warning.text, warning.category, file.obj, line, scope.obj)


def _replay_warnings(tracer: TorchTracer, given: Sequence[OperatorWarning]) -> None:
    env = tracer.env
    for warning in given:
        could_raise = env.refer_to(may_be_error).call(env.refer_to(warning.category))
        if env.truth(env.known(may_be_error(warning.category), could_raise)) or _SYMBOL.search(warning.text):
            raise RunInCPython
        file, line, scope = _place(tracer, warning)
        operands = Const(warning.text), Const(warning.category), file, Const(line), scope
        env.write("{}({}, {}, {}, {}, {})", Const(stdlib.warn_at), *operands)
        tracer.graph.replays_warnings = True


def _check_variance(name: str, args: Any, kwargs: Any, result: Any) -> None:
    """Leave a variance with too few degrees of freedom to eager, since only its real kernel warns of that."""
    if name in _VARIANCES and (tensor := args[0] if args else kwargs.get("input")) is not None:
        is_biased = any(each is False for each in (*args[1:3], kwargs.get("unbiased")))
        correction = 0 if is_biased else 1 if kwargs.get("correction") is None else kwargs["correction"]
        results = (result[0] if isinstance(result, tuple) else result).numel()
        if statically_known_true(results > 0) and statically_known_true(tensor.numel() <= correction * results):
            raise RunInCPython
