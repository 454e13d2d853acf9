"""The texts of the log artifacts `graph_sizes` and `sym_node`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from firesteel.capture.tensors.steps import Step
from firesteel.torch_api.tracing import SYMBOLIC_TYPES, hint_of

if TYPE_CHECKING:
    from firesteel.capture.tensors.inputs import Inputs


def sizes(module: torch.fx.GraphModule, inputs: Inputs) -> str:
    """Each tensor's sizes, and where they are symbolic, what they come to in this call."""
    rows = [f"{symbol}: {inputs.all[step].source}" for symbol, step in inputs.symbols.items()]
    for node in module.graph.nodes:
        if isinstance(fake := node.meta.get("example_value"), torch.Tensor):
            shape, now = str(tuple(fake.shape)), str(tuple(map(_present, fake.shape)))
            rows.append(f"{node.name}: {shape}" + ("" if now == shape else f" = {now}"))
    return "\n".join(rows)


def arithmetic(step: Step) -> str:
    """One step that gives a symbolic number, such as `mul(s0, 2) -> 2*s0 = 8  # model.py:3 in forward`."""
    name = getattr(step.target, "__name__", step.target)
    now = "" if hint_of(step.example) is None else f" = {hint_of(step.example)}"
    line = f"  # {step.stack[-1]}" if step.stack else ""
    return f"{name}({', '.join(map(_operand, step.args))}) -> {step.example}{now}{line}"


def _operand(argument: Any) -> str:
    example = argument.example if type(argument) is Step else argument
    return f"tensor{list(example.shape)}" if isinstance(example, torch.Tensor) else repr(example)


def _present(size: Any) -> Any:
    return size if type(size) not in SYMBOLIC_TYPES or hint_of(size) is None else hint_of(size)
