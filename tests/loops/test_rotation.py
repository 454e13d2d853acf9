"""The kernels that rotate rows and quantize them, against the definitions of those operators."""

import math
from operator import getitem
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from loop_harness import calls_in, cpu_with, kernels_in, only, programs

import firesteel
from firesteel.loops import lowering
from firesteel.runtime.ops.quantized import hadamard, quantize_rows, unrounded_rows

aten = torch.ops.aten


def lowered(producer, x, block, operator=quantize_rows, **options):
    """Compile `operator(producer(x))`. No program can call the operator, so a marker is replaced by it."""

    def function(x):
        rows = producer(x)
        if operator is hadamard:
            return rows.cumsum(-1)
        return rows.cumsum(-1, dtype=torch.int8), rows.cumprod(-1)[..., :1].clone()

    def compile_lowered(module, *rest):
        graph = module.graph
        (marker,) = graph.find_nodes(op="call_function", target=aten.cumsum.default)
        results = graph.output_node().args[0]
        with graph.inserting_before(graph.output_node()):
            new = graph.call_function(operator, marker.args[:1], {"block": block})
            items = [new] if operator is hadamard else [graph.call_function(getitem, (new, at)) for at in (0, 1)]
        new.meta["val"] = tuple(each.meta["val"] for each in results)
        for item, result in zip(items, results):
            item.meta["val"] = result.meta["val"]
        graph.output_node().args = (tuple(items),)
        graph.eliminate_dead_code()
        return lower(module, *rest)

    lower = lowering.lower
    with mock.patch.object(lowering, "lower", compile_lowered), programs() as made:
        fast = firesteel.compile(function, verify="never", **options)
        return fast(x), only(made)


PRODUCERS = {
    "norm": (lambda x: F.layer_norm(x, [192]) * 3, (5, 192), 64),
    "one row": (lambda x: x * x.square().mean(-1, keepdim=True).rsqrt(), (1, 96), 32),
    "gate in groups": (lambda x: (F.silu(x[:, :128]) * x[:, 128:]).view(-1, 2, 64), (3, 256), 64),
    "heads narrower than a block": (lambda x: x.transpose(0, 1).reshape(3, 128), (8, 3, 16), 64),
    "heads as wide as a block": (lambda x: x.transpose(0, 1).reshape(3, 128), (2, 3, 64), 64),
    "columns": (lambda x: x.T.contiguous(), (64, 40), 64),
    "padding": (lambda x: F.pad(x, [0, 27]), (4, 37), 64),
    "the same in a row": (lambda x: x.expand(4, 64).contiguous(), (4, 1), 32),
}


@pytest.mark.parametrize("name", PRODUCERS)
def test_rows_are_quantized_in_the_kernel_that_makes_them(name):
    producer, sizes, block = PRODUCERS[name]
    x = torch.randn(sizes)
    (codes, scales), program = lowered(producer, x, block)
    steps, expected = unrounded_rows(producer(x), block=block)
    torch.testing.assert_close(scales, expected, rtol=1e-5, atol=0)
    assert (codes - steps).abs().max() <= 0.501 and codes.int().abs().amax(-1).eq(127).all()
    assert len(kernels_in(program)) == 1 and not calls_in(program)


def test_zeros_ties_and_what_is_not_finite():
    x = torch.zeros(6, 64)
    x[1, 3], x[2, 5], x[3, 63], x[4, 0] = math.nan, math.inf, -math.inf, 1e-40
    x[5] = hadamard(torch.tensor([127, 0.5, 1.5, 2.5, -0.5, -1.5] + [0] * 58), block=64) / 64
    (codes, scales), _ = lowered(lambda x: x * 1.0, x, 64)
    torch.testing.assert_close(scales, quantize_rows(x, block=64)[1], rtol=0, atol=0, equal_nan=True)
    assert scales.isnan().flatten().tolist() == [False, True, True, True, False, False]
    assert not codes[[0, 4]].any() and codes[5, :6].tolist() == [127, 0, 2, 2, 0, -2]


@pytest.mark.parametrize("largest", [64, 0], ids=["in a kernel", "on the host"])
def test_a_rotation_alone(largest):
    x = torch.randint(-100, 100, (3, 2, 128)).float()
    with cpu_with(hadamard_block=largest):
        result, program = lowered(lambda x: x + 1, x, 64, hadamard)
    assert torch.equal(result, hadamard(x + 1, block=64))
    assert any(getattr(step, "target", None) is hadamard for step in program.steps) == (not largest)
