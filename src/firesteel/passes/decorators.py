"""Wrappers that watch a pass. Each takes a function or a method, and works as a decorator with or without arguments."""

from __future__ import annotations

import difflib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx

from firesteel.compare.comparator import Comparator, Verdict, coarsest
from firesteel.compare.samples import detached_copies
from firesteel.compare.tolerance import Difference, difference, pairs
from firesteel.errors import MismatchError, OptionError, warn
from firesteel.options import check_tolerances
from firesteel.passes.chaining import name_of, settle
from firesteel.support.interrupts import synchronous
from firesteel.support.trees import leaves

Function = Callable[..., fx.GraphModule]
# Looks at a module before the pass, and gives what looks at the module after it.
Watcher = Callable[[str, fx.GraphModule], Callable[[fx.GraphModule], None]]

logger = logging.getLogger("firesteel.passes")
_leeway: ContextVar[float] = ContextVar("firesteel_leeway", default=1.0)


def checked(function: Function | None = None, *, rtol: float | None = None, atol: float | None = None) -> Any:
    """Raise MismatchError if the pass changes the module's results.

    With no tolerance given, it may change them as far as rounding could.
    """
    check_tolerances(rtol, atol)
    return _wrap(function, lambda title, module: _comparison(title, module, _inputs(module), rtol, atol))


def checked_at_batch_size(
    function: Function | None = None, *, size: int = 3, rtol: float | None = None, atol: float | None = None
) -> Any:
    """The same, with the first axis of the inputs cut or repeated to `size`. It catches a size that was built in."""
    check_tolerances(rtol, atol)
    if type(size) is not int or size < 1:
        raise OptionError(f"size must be a positive int, not {size!r}")

    def watch(title: str, module: fx.GraphModule) -> Callable[[fx.GraphModule], None]:
        try:
            return _comparison(f"{title}, at batch size {size},", module, _rebatched(module, size), rtol, atol)
        except synchronous(RuntimeError, IndexError) as error:
            logger.warning("%s is not checked at batch size %d, which the graph never took: %s", title, size, error)
            return lambda result: None

    return _wrap(function, watch)


def timed(function: Function | None = None, *, runs: int = 5) -> Any:
    """Log how long the module takes to run, before the pass and after it: the best of some runs."""
    if type(runs) is not int or runs < 1:
        raise OptionError(f"runs must be a positive int, not {runs!r}")

    def milliseconds(module: fx.GraphModule) -> float:
        inputs, best = detached_copies(_inputs(module), _written(module)), math.inf
        with torch.no_grad(), _random_state_kept():
            for _ in range(runs + 1):  # the first warms it up
                start = time.perf_counter()
                module(*inputs)
                best = min(best, time.perf_counter() - start)
        return best * 1e3

    def watch(title: str, module: fx.GraphModule) -> Callable[[fx.GraphModule], None]:
        before, text = milliseconds(module), "%s: the graph ran in %.3f ms before, and %.3f ms after"
        return lambda result: logger.info(text, title, before, milliseconds(result))

    return _wrap(function, watch)


def logged(function: Function | None = None) -> Any:
    """Log whether the pass changed the graph, how long it took, and the diff."""

    def watch(title: str, module: fx.GraphModule) -> Callable[[fx.GraphModule], None]:
        before, start = _listing(module), time.perf_counter()

        def report(result: fx.GraphModule) -> None:
            milliseconds = (time.perf_counter() - start) * 1e3
            diff = "\n".join(difflib.unified_diff(before, _listing(result), "before", "after", lineterm="", n=1))
            outcome = f"changed the graph\n{diff}" if diff else "changed nothing"
            logger.info("%s took %.1f ms and %s", title, milliseconds, outcome)

        return report

    return _wrap(function, watch)


@contextmanager
def relaxed(multiple: float) -> Iterator[None]:
    """Meanwhile, a check that fails by no more than this multiple of its tolerance only warns."""
    if isinstance(multiple, bool) or not isinstance(multiple, (int, float)) or not multiple >= 1:
        raise OptionError(f"multiple must be at least 1, not {multiple!r}")
    token = _leeway.set(multiple)
    try:
        yield
    finally:
        _leeway.reset(token)


def _wrap(function: Function | None, watch: Watcher) -> Any:
    if function is None:
        return functools.partial(_wrap, watch=watch)
    if not callable(function):
        raise OptionError(f"a pass is a function from GraphModule to GraphModule, not {function!r}")

    @functools.wraps(function, updated=())
    def watched(*args: Any, **kwargs: Any) -> fx.GraphModule:
        module = next((each for each in (*args, *kwargs.values()) if isinstance(each, fx.GraphModule)), None)
        if module is None:
            raise OptionError(f"The pass {name_of(function)} was given no GraphModule.")
        after = watch(name_of(function), module)
        result = settle(function, module, function(*args, **kwargs))
        after(result)
        return result

    watched.__name__ = name_of(function)
    return watched


def _inputs(module: fx.GraphModule) -> Sequence[Any]:
    from firesteel.passes.shapes import inputs_of

    return inputs_of(module)


def _written(module: fx.GraphModule) -> list[int] | None:
    """The positions of the inputs that an ATen graph writes. Any other graph might write them all."""
    if not module.meta.get("functional"):
        return None
    inputs = module.graph.find_nodes(op="placeholder")
    return [inputs.index(node.args[0]) for node in module.graph.nodes if node.target is torch.ops.aten.copy_.default]


def _listing(module: fx.GraphModule) -> list[str]:
    return str(module.graph).splitlines()


@contextmanager
def _random_state_kept() -> Iterator[None]:
    with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        yield


def _comparison(
    title: str, module: fx.GraphModule, inputs: Sequence[Any], rtol: float | None, atol: float | None
) -> Callable[[fx.GraphModule], None]:
    from firesteel.compare.tape import Tape

    written, tape = _written(module), Tape()

    def results(of: fx.GraphModule) -> Any:
        copies = detached_copies(inputs, written)
        with torch.no_grad(), _random_state_kept(), tape.playing():
            return {"output": of(*copies), "inputs": copies if written is None else {at: copies[at] for at in written}}

    expected, original = results(module), fx.GraphModule(module, _copy_of(module.graph))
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
            is_exacting = rtol is not None or atol is not None
            if is_exacting or comparator.compare(actual, expected, lambda: results(original)).verdict is Verdict.WRONG:
                _complain(title, worst)

    return compare


def _copy_of(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def _complain(title: str, found: Difference) -> None:
    text = f"The pass {title} changed the graph's results.\n{found}."
    if found.excess > _leeway.get():
        raise MismatchError(text)
    warn(text)


def _rebatched(module: fx.GraphModule, size: int) -> list[Any]:
    """The batch is the first axis of the first tensor. Where sizes are symbolic, it is wherever its symbol is."""
    inputs, examples = (
        list(_inputs(module)),
        [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")],
    )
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
