"""The shapes that a module's nodes have, and inputs that fit them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from firesteel.compare.samples import sample_like
from firesteel.errors import OptionError
from firesteel.torch_api.fakes.inference import Fakes
from firesteel.torch_api.symbolic import SYMBOLIC, depends_on_data, expression
from firesteel.torch_api.tracing import is_fake


def placeholders(module: fx.GraphModule) -> list[fx.Node]:
    return list(module.graph.find_nodes(op="placeholder"))


def inputs_of(module: fx.GraphModule) -> tuple[Any, ...]:
    """The inputs that the module was given along with it, or else random ones of the shapes that it takes."""
    if "inputs" in module.meta:
        return tuple(module.meta["inputs"])
    generator = torch.Generator().manual_seed(0)
    return tuple(sample_like(_example(node), generator) for node in placeholders(module))


def _example(node: fx.Node) -> Any:
    if "val" not in node.meta:
        raise OptionError(f"The shape of the input {node.name} is not known. Call chain(...)(module, inputs).")
    return node.meta["val"]


def refresh(module: fx.GraphModule) -> None:
    """Set `meta["val"]` of every node, without computing anything."""
    nodes, given = placeholders(module), module.meta.get("inputs")
    known = [node.meta.get("val") for node in nodes]
    if given is not None and len(given) != len(nodes):
        raise OptionError(f"The module takes {len(nodes)} inputs, and {len(given)} were given.")
    if given is not None and not all(map(_describes, known, given)):
        fakes, values = Fakes([]), list(given)
    else:
        fakes, values = Fakes(known), [_example(node) for node in nodes]
    with _admitting_real_tensors(fakes), fakes.active(), torch.no_grad():
        values = [fakes.like(each) if isinstance(each, Tensor) and not is_fake(each) else each for each in values]
        _Propagation(module, fakes).run(*values, enable_io_processing=False)


def _describes(example: Any, value: Any) -> bool:
    if not isinstance(value, Tensor):
        return isinstance(example, SYMBOLIC) or (type(example) is type(value) and example == value)
    if not is_fake(example) or (example.dtype, example.ndim) != (value.dtype, value.ndim):
        return False
    return all(type(size) is not int or size == real for size, real in zip(example.shape, value.shape))


@contextmanager
def _admitting_real_tensors(fakes: Fakes) -> Iterator[None]:
    """Submodules hold real parameters."""
    before, fakes.mode.allow_non_fake_inputs = fakes.mode.allow_non_fake_inputs, True
    try:
        yield
    finally:
        fakes.mode.allow_non_fake_inputs = before


class _Propagation(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, fakes: Fakes) -> None:
        super().__init__(module)
        self.fakes = fakes

    def run_node(self, node: fx.Node) -> Any:
        if node.op == "call_function" and "val" in node.meta and is_decided_by_data(self.fakes, node):
            return node.meta["val"]
        value = super().run_node(node)
        if node.op == "get_attr" and isinstance(value, Tensor):
            value = self.fakes.like(value)
        node.meta["val"] = value
        return value


def is_decided_by_data(fakes: Fakes, node: fx.Node) -> bool:
    """Whether running the node again would make new symbols for sizes or numbers that already have one."""

    def symbols(*values: Any) -> set[Any]:
        parts: list[Any] = []
        fx.node.map_aggregate(values, lambda each: parts.extend(each.shape if isinstance(each, Tensor) else [each]))
        unknown = [each for each in parts if isinstance(each, SYMBOLIC) and depends_on_data(each)]
        return {symbol for each in unknown for symbol in expression(each).free_symbols}

    if node.meta["val"] is None:
        return True  # an assertion
    own = symbols(node.meta["val"])
    return bool(own) and not own <= symbols(*(operand.meta.get("val") for operand in node.all_input_nodes))
