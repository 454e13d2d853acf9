#!/usr/bin/env python3
"""Time each lowered operator by itself against ATen, forward and backward.

python benchmarks/operators.py [--only PATTERN] [--part 1/4] [--threads 1] [--all]

A row loses if it takes over 100 us and runs at under 0.8 of ATen's speed, both at first and when it is timed again for
longer. The run fails if a row loses, or if a whole run finds a lowered operator with no sample. On one thread the clock
is that thread's CPU time, which other processes hardly disturb.

A backward row replays the ATen calls that autograd makes. So it times those operators, and not the cost of entering an
autograd node.
"""

from __future__ import annotations

import argparse
import ast
import functools
import os
import re
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from operator import getitem
from typing import Any, NamedTuple

import torch
from operator_samples import CONSTANTS, FAMILIES, OPERANDS, Form
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import firesteel
from firesteel.loops.lowering import RULES

SHORTEST, LEAST_SPEEDUP = 100e-6, 0.8
FIRST_LOOK, SECOND_LOOK = (3, 0.008), (9, 0.1)  # the least turns, and seconds

CALLED: set[object] = set()  # the operators that have a sample


class Sample(NamedTuple):
    family: str
    expression: str
    form: Form
    is_backward: bool

    def __str__(self) -> str:
        return f"{self.family}: {self.expression}  [{self.form}{', backward' * self.is_backward}]"


class Row(NamedTuple):
    sample: Sample
    aten: float  # seconds
    compiled: float

    @property
    def speedup(self) -> float:
        return self.aten / self.compiled

    @property
    def is_long(self) -> bool:
        return max(self.aten, self.compiled) > SHORTEST

    @property
    def loses(self) -> bool:
        return self.is_long and self.speedup < LEAST_SPEEDUP

    def __str__(self) -> str:
        return f"{self.speedup:6.2f}x {self.aten * 1e6:7.0f} {self.compiled * 1e6:7.0f}  {self.sample}"


class Recorder(TorchDispatchMode):
    """Records eager's ATen calls as a graph. The tensors that none of them made are its `inputs`."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.inputs: list[Tensor] = []
        self.nodes: dict[Tensor, fx.Node] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it

    def __torch_dispatch__(self, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        CALLED.add(operator.overloadpacket)
        node = self.graph.call_function(operator, *tree_map_only(Tensor, self.node_of, (args, kwargs or {})))
        result = operator(*args, **kwargs or {})
        if isinstance(result, tuple | list):
            self.nodes |= {each: self.graph.call_function(getitem, (node, n)) for n, each in enumerate(result)}
        else:
            self.nodes[result] = node
        return result

    def node_of(self, tensor: Tensor) -> fx.Node:
        if tensor not in self.nodes:
            self.inputs.append(tensor.detach())
            self.nodes[tensor] = self.graph.placeholder(f"input{len(self.inputs)}")
        return self.nodes[tensor]

    def function(self, results: Sequence[Tensor]) -> Callable[..., Any]:
        self.graph.output([self.node_of(each) for each in results])
        code = self.graph.python_code("self")
        exec(code.src, scope := code.globals | {"__name__": __name__})
        return functools.partial(scope["forward"], None)


def samples() -> Iterator[Sample]:
    for family in FAMILIES:
        for form in family.forms:
            for expression in family.expressions():
                yield from (Sample(family.name, expression, form, each) for each in (False, True)[: 1 + form.trains])


@functools.lru_cache(maxsize=16)
def operand(name: str, form: Form) -> Tensor:
    torch.manual_seed(list(OPERANDS).index(name))
    return OPERANDS[name](form)


def program_of(sample: Sample) -> tuple[Callable[..., Any], list[Tensor]] | None:
    """Make a function and its arguments. None if the sample is a backward pass, and nothing has a gradient."""
    used = {node.id for node in ast.walk(ast.parse(sample.expression)) if isinstance(node, ast.Name)}
    arguments = {name: operand(name, sample.form).detach() for name in OPERANDS if name in used}
    scope = {"torch": torch, "F": torch.nn.functional, "aten": torch.ops.aten, "__name__": __name__}
    forward = eval(f"lambda {', '.join(arguments)}: {sample.expression}", scope)
    if not sample.is_backward:
        with Recorder():
            forward(**arguments)
        return forward, list(arguments.values())
    varied = [x.requires_grad_() for name, x in arguments.items() if x.is_floating_point() and name not in CONSTANTS]
    if not (results := [each for each in tree_leaves(forward(**arguments)) if each.requires_grad]):
        return None
    slopes = [torch.full_like(each, 0.5) for each in results]
    with Recorder() as recorder:
        gradients = torch.autograd.grad(results, varied, slopes)
    return recorder.function(gradients), recorder.inputs


def race(calls: Sequence[Callable[[], Any]], turns: int, seconds: float) -> list[float]:
    """The median time of each call, in turns."""
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    times: list[list[float]] = [[] for _ in calls]
    end = clock() + seconds
    while len(times[0]) < turns or clock() < end:
        for call, seen in zip(calls, times, strict=True):
            start = clock()
            call()
            seen.append(clock() - start)
    return [statistics.median(each) for each in times]


def measure(sample: Sample) -> Row | None:
    if (program := program_of(sample)) is None:
        return None
    eager, arguments = program
    compiled = firesteel.compile(eager, fullgraph=True, verify="never")
    calls = [functools.partial(each, *arguments) for each in (eager, compiled)]
    race(calls, 1, 0)
    row = Row(sample, *race(calls, *FIRST_LOOK))
    return Row(sample, *race(calls, *SECOND_LOOK)) if row.loses else row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="a regular expression that a row's description must contain")
    parser.add_argument("--part", default="1/1", help="K/N takes every Nth row, from the Kth")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--all", action="store_true", help="print every row, and not only those that lose")
    options = parser.parse_args()
    first, step = map(int, options.part.split("/"))
    torch.set_num_threads(options.threads)
    os.environ.update(FIRESTEEL_NO_CACHE="1")
    warnings.filterwarnings("ignore", module="torch|__main__")

    rows = []
    print("speedup ATen us ours us", flush=True)
    for sample in [each for each in samples() if re.search(options.only, str(each))][first - 1 :: step]:
        if (row := measure(sample)) is not None:
            rows.append(row)
            if options.all or row.loses:
                print(row, flush=True)
    long, losers = [row for row in rows if row.is_long], [row for row in rows if row.loses]
    mean = statistics.geometric_mean([row.speedup for row in long] or [1])
    print(f"{len(rows)} rows on {options.threads} threads. {len(long)} take over {SHORTEST * 1e6:.0f} us.")
    print(f"Of those, the geometric mean is {mean:.2f}x ATen, and {len(losers)} are under {LEAST_SPEEDUP}x.")
    lowered = {each.overloadpacket for each in RULES if getattr(each, "namespace", None) == "aten"}
    missing = sorted(each.__name__ for each in lowered - CALLED) if step == 1 and not options.only else []
    if missing:
        print("Lowered, with no sample:", *missing)
    return bool(losers or missing)


if __name__ == "__main__":
    sys.exit(main())
