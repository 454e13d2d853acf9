"""Shape propagation for any `GraphModule`, and inputs that fit its shapes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from firesteel.compare.reruns import sample_like
from firesteel.errors import OptionError
from firesteel.support.fx_nodes import invoke, meta, placeholders, run_graph, value_of
from firesteel.torch_api.fakes.inference import Fakes
from firesteel.torch_api.symbolic import SYMBOLIC, expression, unbacked_scalars
from firesteel.torch_api.tracing import is_fake


def inputs_of(module: fx.GraphModule) -> tuple[Any, ...]:
    """Return the inputs that the module was given along with it, or else random ones of the shapes that it takes."""
    if "inputs" in module.meta:
        return tuple(module.meta["inputs"])
    generator = torch.Generator().manual_seed(0)
    return tuple(sample_like(_example(node), generator) for node in placeholders(module.graph))


def _example(node: fx.Node) -> Any:
    if "val" not in meta(node):
        raise OptionError(f"The shape of the input {node.name} is not known. Call chain(...)(module, inputs).")
    return value_of(node)


def propagate_shapes(module: fx.GraphModule) -> None:
    """Set `meta["val"]` of every node, without computing anything."""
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
        if not (node.op == "call_function" and "val" in meta(node) and is_decided_by_data(node)):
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
