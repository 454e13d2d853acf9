"""Checks a graph that multiplies codes, which no run of the float model can confirm.

Nor can a plain run of the quantized graph: a last bit of difference flips a code, that flips more in the next layer,
and soon the two runs differ by as much as quantizing costs. So the kernels are compiled once more, with their codes as
further outputs. The reference checks that each code is a right rounding of its own value, and then goes on with the
kernels' codes. What remains between the two is float rounding.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.compare.comparator import Comparator, Comparison, Verdict, coarsest
from firesteel.compare.tolerance import Deviation, Difference, other_strides, pairs, rms
from firesteel.graph.builder import plain_modes
from firesteel.graph.nodes import is_view, op_name
from firesteel.runtime.artifact import Artifact, Run
from firesteel.runtime.ops.quantized import (
    LARGEST_CODE,
    hadamard,
    quantize_rows,
    quantized_convolution,
    quantized_mm,
    unrounded_rows,
)
from firesteel.support.fx_nodes import CallHook, call_as_eager, meta, operand, outputs_of, run_graph, stack_of, value_of
from firesteel.support.lines import line_of
from firesteel.verify.replay import RepeatableCall, RunResult

FAR = {"int8": 0.1, "int4": 0.5}  # relative distances from the float model, some four times what is usual
SAMPLE = 1 << 16  # elements of a result, from which its distance is estimated
_PRODUCTS = (quantized_mm, quantized_convolution)
_AFTER_ROUNDING = ("_to_copy", "add", "clamp", "clamp_min", "clamp_max", "clone")


def is_quantized(graph: fx.Graph) -> bool:
    """Tell whether the graph rounds values to multiply them, or looks up rows of codes and rotates them back."""
    return any(node.target is hadamard for node in graph.nodes) or bool(_rounding_sites(graph))


class QuantizedCheck:
    """`forward` is the graph that the code generator was given, and `with_forward` puts other code in its place."""

    def __init__(
        self,
        forward: fx.GraphModule,
        generate: Callable[[fx.GraphModule], Artifact],
        with_forward: Callable[[Run], Run],
    ) -> None:
        self._module = forward
        self._generate = generate
        self._with_forward = with_forward
        self.sites = _rounding_sites(forward.graph)

    @functools.cached_property
    def _tapped(self) -> Run:
        output = self._module.graph.output_node()
        results = outputs_of(self._module.graph)
        output.args = ((*results, *self.sites),)
        try:
            return self._generate(self._module).load()
        finally:
            output.args = (results,)

    def _interpreted(self, call: CallHook) -> Run:
        def run(*inputs: Any) -> Any:
            with plain_modes():
                return tuple(run_graph(self._module.graph, inputs, call))

        return self._with_forward(run)

    # The kernels against the quantized graph

    def compare(self, call: RepeatableCall, actual: RunResult, in_float: RunResult) -> Comparison:
        comparator = replace(call.comparator, precision=coarsest([call.comparator.precision, torch.float32]))
        codes: dict[Node, Tensor] = {}

        def with_taps(*inputs: Any) -> Any:
            results = self._tapped(*inputs)
            own = len(results) - len(self.sites)
            codes.update(zip(self.sites, results[own:]))
            return results[:own]

        if found := _structural_difference(actual, in_float):
            return Comparison(Verdict.WRONG, found)
        tapped = call.replay(self._with_forward(with_taps))
        if not call.agree(actual, tapped):  # the further outputs may have changed the order of some sum
            if not distance(actual, tapped) <= 2 * distance(tapped, in_float):
                return Comparison(Verdict.WRONG, Difference("The graph's outputs", "they change with its fusion"))

        def follow(watched: Collection[Node] | None = None) -> tuple[_Follower, dict[str, Any]]:
            follower = _Follower(self.sites, codes, comparator, watched)
            result = call.replay(self._interpreted(follower))
            return follower, self._by_name(follower.steps, result.values(tapped))

        first, expected = follow()
        ours = self._by_name(first.nearest, tapped.values(tapped))
        verdict, found = comparator.compare(ours, expected, lambda: follow(first.steps)[1])
        return Comparison(verdict, found and found._replace(path=found.path.replace("['", "", 1).replace("']", "", 1)))

    def _by_name(self, steps: Mapping[Node, Tensor], values: Mapping[str, Any]) -> dict[str, Any]:
        inputs = {f"The codes for {self.sites[node].reader}": each for node, each in steps.items()}
        return inputs | {f"Its {key}": each for key, each in values.items()}

    # The quantized graph against the float model

    def worst_layer(self, call: RepeatableCall) -> tuple[str, float]:
        """Find the layer whose result moves most when its operands move as they did in rounding."""
        errors: dict[str, float] = {}
        generator = torch.Generator().manual_seed(0)
        dithered = lambda codes: torch.rand(codes.shape, generator=generator, device="cpu").sub_(0.5).add_(codes)

        def measure(node: Node, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
            result = call_as_eager(node, args, kwargs)
            if layers := meta(node).get("layers"):
                x, x_scales, codes, scales = args
                moved = call_as_eager(node, (dithered(x), x_scales, dithered(codes), scales), kwargs) - result
                widths = [width for _, width in layers]
                for (name, _), noise, signal in zip(layers, moved.split(widths, 1), result.split(widths, 1)):
                    errors[name] = max(errors.get(name, 0.0), rms(noise) / (rms(signal) or math.inf))
            return result

        call.replay(self._interpreted(measure))
        return max(errors.items(), key=operator.itemgetter(1), default=("", 0.0))


def _structural_difference(actual: RunResult, in_float: RunResult) -> Difference | None:
    """Quantizing changes values, and the sizes that depend on them, but nothing else."""
    if actual.random != in_float.random:
        return Difference("The random state", "it is left at another point")
    for at, (ours, theirs) in enumerate(zip(actual.outputs, in_float.outputs)):
        if isinstance(theirs, Tensor) and ours.shape == theirs.shape:
            text = other_strides(ours, theirs) if ours.dtype is theirs.dtype else f"its dtype is not {theirs.dtype}"
            if text:
                return Difference(f"The graph's outputs[{at}]", text)
    return None


def distance(actual: RunResult, expected: RunResult) -> float:
    """Return the relative RMS error of the float results. Each counts by its size, and against its own magnitude."""
    total = count = 0.0
    for _, ours, theirs, _ in pairs(actual.values(expected), expected.values(actual)):
        if isinstance(theirs, Tensor) and theirs.is_floating_point() and theirs.numel() and ours.shape == theirs.shape:
            ours, theirs = (each.detach().flatten()[:: each.numel() // SAMPLE | 1] for each in (ours, theirs))
            found = Deviation(*(each.where(theirs.isfinite(), 0) for each in (ours, theirs)))
            if size := rms(found.expected):
                total += len(theirs) * (found.distance_of(found.actual) / size) ** 2
                count += len(theirs)
    return math.sqrt(total / count) if count else 0.0


class _Site(NamedTuple):
    rounding: Node  # `quantize_rows`, or a `round` whose result is only shifted, clamped and cast
    reader: str  # for a message


def _rounding_sites(graph: fx.Graph) -> dict[Node, _Site]:
    """Find the codes that products take, and where each is rounded."""
    sites: dict[Node, _Site] = {}
    for product in (node for node in graph.nodes if node.target in _PRODUCTS or op_name(node) == "_int_mm"):
        codes = operand(product)
        while is_view(codes) or op_name(codes) in ("clone", "constant_pad_nd"):
            codes = operand(codes)
        source = codes
        while op_name(source) in _AFTER_ROUNDING or is_view(source) or source.target is operator.getitem:
            source = operand(source)
        is_rounded = source.target in (quantize_rows, torch.ops.aten.round.default)
        if is_rounded and not value_of(codes).is_floating_point():
            layers = ", ".join(name for name, _ in meta(product).get("layers", ()))
            place = f" at {line_of(stack)}" if (stack := stack_of(product)) else ""
            sites.setdefault(codes, _Site(source, f"{layers or 'a product'}{place} ({codes.name})"))
    return sites


class _Follower:
    """Runs the quantized graph with the kernels' `codes` in the place of its own.

    At a site whose codes are in doubt, or that is `watched`, it keeps its own unrounded `steps`, and the `nearest`
    values that would have been rounded as the kernels did.
    """

    def __init__(
        self,
        sites: Mapping[Node, _Site],
        codes: Mapping[Node, Tensor],
        comparator: Comparator,
        watched: Collection[Node] | None,
    ) -> None:
        self._sites, self._codes, self._watched = sites, codes, watched
        self._roundings = {site.rounding for site in sites.values()}
        self._slack = comparator.tolerance().rtol * LARGEST_CODE
        self._unrounded: dict[Node, Tensor] = {}
        self.steps: dict[Node, Tensor] = {}
        self.nearest: dict[Node, Tensor] = {}

    def __call__(self, node: Node, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if node in self._roundings and node.target is quantize_rows:
            self._unrounded[node], scales = unrounded_rows(*args, **kwargs)
            return self._unrounded[node].round().to(torch.int8), scales
        if node in self._roundings:
            self._unrounded[node] = args[0]
        own = call_as_eager(node, args, kwargs)
        if node not in self._sites or own.shape != self._codes[node].shape:
            return own
        steps = self._unrounded.pop(self._sites[node].rounding, None)
        if steps is not None and steps.numel() == own.numel() > 0:
            steps = steps.float().reshape(own.shape)
            theirs = steps.round() + (self._codes[node].float() - own)
            nearest = steps.clamp(theirs - 0.5, theirs + 0.5)
            is_doubtful = self._watched is None and (nearest - steps).nan_to_num(0).abs().max() > self._slack
            if is_doubtful or node in (self._watched or ()):
                self.steps[node], self.nearest[node] = steps, nearest
        return self._codes[node]
