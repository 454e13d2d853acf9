"""Tools for writing passes, which are functions from `torch.fx.GraphModule` to `GraphModule`."""

from __future__ import annotations

import copy
import difflib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.compare.comparator import Comparator, Verdict, coarsest
from firesteel.compare.reruns import Tape, detached_copies, sample_like
from firesteel.compare.tolerance import difference, pairs
from firesteel.errors import MismatchError, OptionError, warn
from firesteel.options import check_tolerances
from firesteel.report.logs import register_artifact
from firesteel.runtime.ops.higher_order import REGIONS
from firesteel.support.fx_nodes import invoke, meta, placeholders, run_graph, value_of
from firesteel.support.interrupts import synchronous
from firesteel.support.trees import leaves
from firesteel.torch_api.symbolic import SYMBOLIC, expression, unbacked_scalars
from firesteel.torch_api.tracing import is_fake

__all__ = ["Pass", "chain", "checked", "checked_at_batch_size", "logged", "register_artifact", "relaxed", "timed"]

Pass: TypeAlias = Callable[[fx.GraphModule], fx.GraphModule]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class chain:
    """One pass made of several. Before each, `node.meta["val"]` is a fake tensor of every node's current result.

    Call it as `chain(...)(module)`, or as `chain(...)(module, inputs)` to say what the module takes.
    """

    def __init__(self, *passes: Pass) -> None:
        self.passes: tuple[Pass, ...] = ()
        for each in passes:
            _check_callable(each)
            self.passes += each.passes if isinstance(each, chain) else (each,)

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any] | None = None) -> fx.GraphModule:
        if inputs is not None:
            module.meta["inputs"] = tuple(inputs)
        stale = inputs is not None or not self.passes or not _keeps_shapes(self.passes[0])
        for each in self.passes:
            if stale:
                _propagate_shapes(module)
            module = apply(each, module)
            stale = not _keeps_shapes(each)
        if stale:
            _propagate_shapes(module)
        return module

    def __repr__(self) -> str:
        return f"chain({', '.join(map(name_of, self.passes))})"


def _check_callable(function: object) -> None:
    if not callable(function):
        raise OptionError(f"a pass is a function from GraphModule to GraphModule, not {function!r}")


def apply(function: Pass, module: fx.GraphModule) -> fx.GraphModule:
    """Run one pass, and check that its result is a valid module whose code is up to date."""
    return _check_result(function, module, function(module))


def _check_result(function: Any, given: fx.GraphModule, result: Any) -> fx.GraphModule:
    if not isinstance(result, fx.GraphModule):
        raise OptionError(f"The pass {name_of(function)} must return a GraphModule, not {type(result).__name__}.")
    result.meta.update({key: given.meta[key] for key in ("inputs", "functional", "visible") if key in given.meta})
    if not _keeps_shapes(function):
        try:
            result.graph.lint()
        except synchronous(RuntimeError) as error:
            raise OptionError(f"The pass {name_of(function)} left a broken graph: {error}") from error
        result.recompile()
    return result


def keeps_shapes(function: _Function) -> _Function:
    """Mark a pass that takes and leaves a valid graph with fresh shapes, which spares `chain` the work."""
    function.keeps_shapes = function  # type: ignore[attr-defined]  # so that a wrapper's copy of it says nothing
    return function


def _keeps_shapes(function: Any) -> bool:
    return getattr(function, "keeps_shapes", None) is function


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)  # of a partial
    if isinstance(function, chain):
        return repr(function)
    return str(getattr(function, "__name__", type(function).__name__))


# Shape propagation, and inputs that fit the shapes


def _inputs(module: fx.GraphModule) -> tuple[Any, ...]:
    """Return the inputs that the module was given along with it, or else random ones of the shapes that it takes."""
    if "inputs" in module.meta:
        return tuple(each.clone_state() if type(each) is torch.Generator else each for each in module.meta["inputs"])
    generator = torch.Generator().manual_seed(0)
    return tuple(sample_like(_example(node), generator) for node in placeholders(module.graph))


def _example(node: fx.Node) -> Any:
    if "val" not in meta(node):
        raise OptionError(f"The shape of the input {node.name} is not known. Call chain(...)(module, inputs).")
    return value_of(node)


def _propagate_shapes(module: fx.GraphModule) -> None:
    """Set `meta["val"]` of every node, without computing anything."""
    from firesteel.torch_api.fakes.inference import Fakes  # which a warm start must not import

    nodes = placeholders(module.graph)
    given = module.meta.get("inputs")
    known = list(map(value_of, nodes))
    if given is not None and len(given) != len(nodes):
        raise OptionError(f"The module takes {len(nodes)} inputs, and {len(given)} were given.")
    if given is not None and not all(map(_describes, known, given)):
        fakes = Fakes([])
        values = list(given)
    else:
        fakes = Fakes(known)
        values = list(map(_example, nodes))

    def infer(node: Node, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        is_known = node.op == "call_function" and "val" in meta(node)
        if not (is_known and (node.target in REGIONS or is_decided_by_data(node))):
            value = invoke(node, args, kwargs)
            meta(node)["val"] = fakes.like(value) if node.op == "get_attr" and isinstance(value, Tensor) else value
        return value_of(node)

    with fakes.active(), torch.no_grad(), ExitStack() as stack:
        stack.callback(setattr, fakes.mode, "allow_non_fake_inputs", fakes.mode.allow_non_fake_inputs)
        fakes.mode.allow_non_fake_inputs = True  # submodules hold real parameters
        for node, value in zip(nodes, values):
            value = fakes.like(value) if isinstance(value, Tensor) and not is_fake(value) else value
            meta(node)["val"] = [value] if str(node.target).startswith("*") else value
        meta(module.graph.output_node())["val"] = run_graph(module.graph, list(map(value_of, nodes)), infer)


def _describes(example: Any, value: Any) -> bool:
    if not isinstance(value, Tensor):
        return isinstance(example, SYMBOLIC) or (type(example) is type(value) and example == value)
    if not is_fake(example) or (example.dtype, example.ndim) != (value.dtype, value.ndim):
        return False
    return all(type(size) is not int or size == real for size, real in zip(example.shape, value.shape))


def is_decided_by_data(node: Node) -> bool:
    """Tell whether running the node again would make new symbols for sizes or numbers that already have one."""

    def unbacked_symbols(nodes: Iterable[Node]) -> set[object]:
        return {
            symbol for each in unbacked_scalars(list(map(value_of, nodes))) for symbol in expression(each).free_symbols
        }

    if value_of(node) is None:
        return True  # an assertion
    own = unbacked_symbols([node])
    return bool(own) and not own <= unbacked_symbols(node.all_input_nodes)


# Decorators that check, time and log a pass. Each takes a function or a method, with or without arguments


Function = Callable[..., fx.GraphModule]
# Looks at a module before the pass, and gives what looks at the module after it.
PassObserver = Callable[[str, fx.GraphModule], Callable[[fx.GraphModule], None]]

logger = logging.getLogger("firesteel.passes")
_tolerance_multiple: ContextVar[float] = ContextVar("firesteel_relaxed", default=1.0)


def checked(function: Function | None = None, *, rtol: float | None = None, atol: float | None = None) -> Any:
    """Raise MismatchError if the pass changes the module's results.

    With no tolerance given, it may change them as far as rounding could.
    """
    check_tolerances(rtol, atol)
    return _wrap(function, lambda title, module: _comparison(title, module, _inputs(module), rtol, atol))


def checked_at_batch_size(
    function: Function | None = None, *, size: int = 3, rtol: float | None = None, atol: float | None = None
) -> Any:
    """Do as `checked`, with the first axis of the inputs cut or repeated to `size`. It catches a fixed size."""
    check_tolerances(rtol, atol)
    if type(size) is not int or size < 1:
        raise OptionError(f"size must be a positive int, not {size!r}")

    def observe(title: str, module: fx.GraphModule) -> Callable[[fx.GraphModule], None]:
        try:
            return _comparison(f"{title}, at batch size {size},", module, _rebatched(module, size), rtol, atol)
        except synchronous(RuntimeError, IndexError) as error:
            logger.warning("%s is not checked at batch size %d, which the graph never took: %s", title, size, error)
            return lambda result: None

    return _wrap(function, observe)


def timed(function: Function | None = None, *, runs: int = 5) -> Any:
    """Log how long the module takes to run, before the pass and after it: the best of some runs."""
    if type(runs) is not int or runs < 1:
        raise OptionError(f"runs must be a positive int, not {runs!r}")

    def milliseconds(module: fx.GraphModule) -> float:
        inputs = detached_copies(_inputs(module), _written(module))
        best = math.inf
        with torch.no_grad(), _forked_rng():
            for _ in range(runs + 1):  # the first warms it up
                start = time.perf_counter()
                module(*inputs)
                best = min(best, time.perf_counter() - start)
        return best * 1e3

    def observe(title: str, module: fx.GraphModule) -> Callable[[fx.GraphModule], None]:
        before = milliseconds(module)
        text = "%s: the graph ran in %.3f ms before, and %.3f ms after"
        return lambda result: logger.info(text, title, before, milliseconds(result))

    return _wrap(function, observe)


def logged(function: Function | None = None) -> Any:
    """Log whether the pass changed the graph, how long it took, and the diff."""

    def observe(title: str, module: fx.GraphModule) -> Callable[[fx.GraphModule], None]:
        before = str(module.graph).splitlines()
        start = time.perf_counter()

        def report(result: fx.GraphModule) -> None:
            milliseconds = (time.perf_counter() - start) * 1e3
            after = str(result.graph).splitlines()
            diff = "\n".join(difflib.unified_diff(before, after, "before", "after", lineterm="", n=1))
            outcome = f"changed the graph\n{diff}" if diff else "changed nothing"
            logger.info("%s took %.1f ms and %s", title, milliseconds, outcome)

        return report

    return _wrap(function, observe)


@contextmanager
def relaxed(multiple: float) -> Iterator[None]:
    """Within this context, a check that fails by no more than this multiple of its tolerance only warns."""
    if isinstance(multiple, bool) or not isinstance(multiple, (int, float)) or not multiple >= 1:
        raise OptionError(f"multiple must be at least 1, not {multiple!r}")
    token = _tolerance_multiple.set(multiple)
    try:
        yield
    finally:
        _tolerance_multiple.reset(token)


def _wrap(function: Function | None, observe: PassObserver) -> Any:
    if function is None:
        return functools.partial(_wrap, observe=observe)
    _check_callable(function)

    @functools.wraps(function, updated=())
    def observed(*args: Any, **kwargs: Any) -> fx.GraphModule:
        module = next((each for each in (*args, *kwargs.values()) if isinstance(each, fx.GraphModule)), None)
        if module is None:
            raise OptionError(f"The pass {name_of(function)} was given no GraphModule.")
        after = observe(name_of(function), module)
        result = _check_result(function, module, function(*args, **kwargs))
        after(result)
        return result

    observed.__name__ = name_of(function)
    return observed


def _written(module: fx.GraphModule) -> list[int] | None:
    """Return the positions of the inputs that an ATen graph writes. Any other graph might write them all."""
    if not module.meta.get("functional"):
        return None
    inputs = placeholders(module.graph)
    return [inputs.index(node.args[0]) for node in module.graph.nodes if node.target is torch.ops.aten.copy_.default]


def _forked_rng() -> AbstractContextManager[None]:
    return torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else [])


def _comparison(
    title: str, module: fx.GraphModule, inputs: Sequence[Any], rtol: float | None, atol: float | None
) -> Callable[[fx.GraphModule], None]:
    written = _written(module)
    tape = Tape()

    def results(of: fx.GraphModule) -> Any:
        copies = detached_copies(inputs, written)
        with torch.no_grad(), _forked_rng(), tape.playing():
            return {"output": of(*copies), "inputs": copies if written is None else {at: copies[at] for at in written}}

    expected = results(module)
    original = fx.GraphModule(module, copy.deepcopy(module.graph))
    dtypes = [each.dtype for each in leaves([expected, list(map(value_of, module.graph.nodes))], Tensor)]
    comparator = Comparator(coarsest(dtypes or [torch.float32]), rtol, atol)

    def compare(result: fx.GraphModule) -> None:
        try:
            actual = results(result)
        except synchronous(Exception) as error:
            raise MismatchError(f"The pass {title} gave a graph that raises {error!r}") from error
        compared = [pair for key in actual for pair in pairs(actual[key], expected[key], key)]
        found = [each for pair in compared if (each := difference(pair, comparator.tolerance()))]
        if not found:
            return
        is_default = rtol is None and atol is None
        if is_default and comparator.compare(actual, expected, lambda: results(original)).verdict is not Verdict.WRONG:
            return
        worst = max(found, key=lambda each: each.excess)
        text = f"The pass {title} changed the graph's results.\n{worst}."
        if worst.excess > _tolerance_multiple.get():
            raise MismatchError(text)
        warn(text)

    return compare


def _rebatched(module: fx.GraphModule, size: int) -> list[Any]:
    """Resize the batch: the first axis of the first tensor or, if sizes are symbolic, wherever its symbol is."""
    inputs = list(_inputs(module))
    examples = list(map(value_of, placeholders(module.graph)))
    batched = [at for at, each in enumerate(inputs) if isinstance(each, Tensor) and each.ndim and len(each)]
    batched = [at for at in batched if not isinstance(inputs[at], torch.nn.Parameter)]
    symbolic = [at for at in batched if examples[at] is not None and isinstance(examples[at].shape[0], torch.SymInt)]
    if symbolic:
        symbol = str(examples[symbolic[0]].shape[0])
        batched = [at for at in symbolic if str(examples[at].shape[0]) == symbol]
        inputs = [size if str(example) == symbol else each for each, example in zip(inputs, examples)]
    for at in [at for at in batched if len(inputs[at]) == len(inputs[batched[0]])]:
        inputs[at] = inputs[at].detach()[torch.arange(size) % len(inputs[at])]
    return inputs
