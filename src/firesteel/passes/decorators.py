"""Decorators that check, time and log a pass. Each takes a function or a method, with or without arguments."""

from __future__ import annotations

import difflib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx

from firesteel.compare.comparator import Comparator, Verdict, coarsest
from firesteel.compare.reruns import Tape, detached_copies
from firesteel.compare.tolerance import Difference, difference, pairs
from firesteel.errors import MismatchError, OptionError, warn
from firesteel.options import check_tolerances
from firesteel.passes.chaining import check_result, name_of
from firesteel.support.interrupts import synchronous
from firesteel.support.trees import leaves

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
        before = _listing(module)
        start = time.perf_counter()

        def report(result: fx.GraphModule) -> None:
            milliseconds = (time.perf_counter() - start) * 1e3
            diff = "\n".join(difflib.unified_diff(before, _listing(result), "before", "after", lineterm="", n=1))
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
    if not callable(function):
        raise OptionError(f"a pass is a function from GraphModule to GraphModule, not {function!r}")

    @functools.wraps(function, updated=())
    def observed(*args: Any, **kwargs: Any) -> fx.GraphModule:
        module = next((each for each in (*args, *kwargs.values()) if isinstance(each, fx.GraphModule)), None)
        if module is None:
            raise OptionError(f"The pass {name_of(function)} was given no GraphModule.")
        after = observe(name_of(function), module)
        result = check_result(function, module, function(*args, **kwargs))
        after(result)
        return result

    observed.__name__ = name_of(function)
    return observed


def _inputs(module: fx.GraphModule) -> Sequence[Any]:
    from firesteel.passes.shapes import inputs_of

    return inputs_of(module)


def _written(module: fx.GraphModule) -> list[int] | None:
    """Return the positions of the inputs that an ATen graph writes. Any other graph might write them all."""
    if not module.meta.get("functional"):
        return None
    inputs = module.graph.find_nodes(op="placeholder")
    return [inputs.index(node.args[0]) for node in module.graph.nodes if node.target is torch.ops.aten.copy_.default]


def _listing(module: fx.GraphModule) -> list[str]:
    return str(module.graph).splitlines()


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
    original = fx.GraphModule(module, _copy_of(module.graph))
    dtypes = [each.dtype for each in leaves([expected, [node.meta.get("val") for node in module.graph.nodes]], Tensor)]
    comparator = Comparator(coarsest(dtypes or [torch.float32]), rtol, atol)

    def compare(result: fx.GraphModule) -> None:
        try:
            actual = results(result)
        except synchronous(Exception) as error:
            raise MismatchError(f"The pass {title} gave a graph that raises {error!r}") from error
        found = [
            difference(pair, comparator.tolerance())
            for key in actual
            for pair in pairs(actual[key], expected[key], key)
        ]
        worst = max(filter(None, found), key=lambda each: each.excess, default=None)
        if worst is not None:
            has_tolerance = rtol is not None or atol is not None
            if (
                has_tolerance
                or comparator.compare(actual, expected, lambda: results(original)).verdict is Verdict.WRONG
            ):
                _report(title, worst)

    return compare


def _copy_of(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def _report(title: str, found: Difference) -> None:
    text = f"The pass {title} changed the graph's results.\n{found}."
    if found.excess > _tolerance_multiple.get():
        raise MismatchError(text)
    warn(text)


def _rebatched(module: fx.GraphModule, size: int) -> list[Any]:
    """Resize the batch: the first axis of the first tensor or, if sizes are symbolic, wherever its symbol is."""
    inputs = list(_inputs(module))
    examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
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
