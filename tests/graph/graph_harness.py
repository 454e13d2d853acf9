"""Runs a program eagerly and compiled, and compares all that the graph stage has to restore."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import firesteel
import firesteel.pipeline
from firesteel.report import logs


@contextmanager
def compiling(*, functional=True):
    """Collects the graphs that are compiled, of which there must be some."""
    graphs, original = [], firesteel.pipeline.compile_graph

    def compile_graph(*args):
        graphs.append(original(*args))
        return graphs[-1]

    firesteel.reset()
    with mock.patch("firesteel.pipeline.compile_graph", compile_graph), logs.captured("perf_hints") as hints:
        yield graphs
    assert graphs
    assert bool(firesteel.stats()["graphs_run_as_captured"]) != functional, hints


def fast(function, **options):
    """Unverified, so that a wrong answer reaches the test."""
    return firesteel.compile(function, **{"fullgraph": True, "verify": "never", **options})


def observe(function, make_inputs):
    torch.manual_seed(0)
    inputs = make_inputs()
    outputs = function(*inputs)
    tensors = [each for each in tree_leaves((inputs, outputs)) if isinstance(each, torch.Tensor)]
    storages = [each.untyped_storage().data_ptr() for each in tensors]
    facts = {
        "same object": [next(at for at, other in enumerate(tensors) if other is each) for each in tensors],
        "same memory": [storages.index(each) if each else None for each in storages],
        "strides": [[step for size, step in zip(each.shape, each.stride()) if size > 1] for each in tensors],
        "requires_grad": [(each.requires_grad, each.is_leaf) for each in tensors],
        "written": [each._version > 0 for each in tree_leaves(inputs) if isinstance(each, torch.Tensor)],
        "next draw": torch.rand(()).item(),
    }
    values = [
        each.detach().clone() if isinstance(each, torch.Tensor) else each for each in tree_leaves((inputs, outputs))
    ]
    differentiable = [each for each in tensors if each.grad_fn is not None]
    if differentiable:
        sum((each * torch.randn(each.shape)).sum().real for each in differentiable).backward()
    return facts, values, [each.grad for each in tensors if each.is_leaf]


def check(function, *makers, functional=True, eager=None, **options):
    """Each maker gives the inputs of one call."""
    with compiling(functional=functional) as graphs:
        compiled = fast(function, **options)
        for make_inputs in makers:
            facts, *expected = observe(eager or function, make_inputs)
            found_facts, *found = observe(compiled, make_inputs)
            assert found_facts == facts
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
    return graphs


def randn(*shapes, requires_grad=False):
    return lambda: [torch.randn(shape, requires_grad=requires_grad) for shape in shapes]


def saved_bytes(function, *inputs):
    storages = {}

    def pack(tensor):
        if not isinstance(tensor._base if tensor._base is not None else tensor, torch.nn.Parameter):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(*inputs)
    return sum(storages.values())


def live_objects(artifact):
    return [*artifact.live.values(), *(each for part in artifact.parts.values() for each in live_objects(part))]


def final_graphs(function, *inputs, **options):
    """The text of each graph that reaches the target."""
    with compiling(), logs.captured("post_grad_graphs") as texts:
        fast(function, **options)(*inputs)
    return texts


def leaves(*shapes):
    return randn(*shapes, requires_grad=True)


def same(scenario, function, functional=True, **options):
    """`scenario` takes the function, eager or compiled, and gives what it saw."""
    torch.manual_seed(0)
    expected = scenario(function)
    with compiling(functional=functional):
        torch.manual_seed(0)
        torch.testing.assert_close(scenario(fast(function, **options)), expected, rtol=1e-4, atol=1e-5)


def compile_and_run(function, *args, **options):
    """The result, and the text of the graphs."""
    firesteel.reset()
    with logs.captured("post_grad_graphs") as graphs:
        result = firesteel.compile(function, fullgraph=True, **options)(*args)
    assert graphs and not firesteel.stats()["reruns"]
    return result, "\n".join(graphs)


def same_as_eager(function, *args, tolerance=1e-5, **options):
    result, text = compile_and_run(function, *args, **options)
    torch.testing.assert_close(result, function(*args), rtol=tolerance, atol=tolerance, equal_nan=True)
    return text


def lines_with(text, word):
    return [line for line in text.splitlines() if f"aten.{word}" in line]
