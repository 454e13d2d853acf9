"""Runs passes in turn, each on a graph whose nodes know their shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from torch import fx

from firesteel.errors import OptionError
from firesteel.support.interrupts import synchronous

Pass: TypeAlias = Callable[[fx.GraphModule], fx.GraphModule]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class chain:
    """One pass made of several. Before each, `node.meta["val"]` is a fake tensor of every node's current result.

    Call it as `chain(...)(module)`, or as `chain(...)(module, inputs)` to say what the module takes.
    """

    def __init__(self, *passes: Pass) -> None:
        for each in passes:
            if not callable(each):
                raise OptionError(f"a pass is a function from GraphModule to GraphModule, not {each!r}")
        self.passes: tuple[Pass, ...] = tuple(
            inner for each in passes for inner in (each.passes if isinstance(each, chain) else (each,))
        )

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any] | None = None) -> fx.GraphModule:
        from firesteel.passes.shapes import propagate_shapes

        if inputs is not None:
            module.meta["inputs"] = tuple(inputs)
        stale = inputs is not None or not self.passes or not _keeps_shapes(self.passes[0])
        for each in self.passes:
            if stale:
                propagate_shapes(module)
            module = apply(each, module)
            stale = not _keeps_shapes(each)
        if stale:
            propagate_shapes(module)
        return module

    def __repr__(self) -> str:
        return f"chain({', '.join(map(name_of, self.passes))})"


def apply(function: Pass, module: fx.GraphModule) -> fx.GraphModule:
    """Run one pass, and check that its result is a valid module whose code is up to date."""
    return check_result(function, module, function(module))


def check_result(function: Any, given: fx.GraphModule, result: Any) -> fx.GraphModule:
    if not isinstance(result, fx.GraphModule):
        raise OptionError(f"The pass {name_of(function)} must return a GraphModule, not {type(result).__name__}.")
    result.meta.update({key: given.meta[key] for key in ("inputs", "functional") if key in given.meta})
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
