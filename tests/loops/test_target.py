"""Lowering follows the `Target` that it is given, and every choice of it gives eager's values."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from loop_evaluator import evaluate
from loop_harness import calls_in, kernels_in
from torch.fx.experimental.proxy_tensor import make_fx

from firesteel import loops
from firesteel.loops import ir, lowering
from firesteel.loops.ir.analysis import statements
from firesteel.loops.ir.contraction import Attention, AttentionGradients, Convolution, Matmul, SiblingMatmuls
from firesteel.loops.ir.target import DotProduct, GemmThresholds, ReductionSplit, SplitK, Target
from firesteel.loops.lower import graph_lowering
from firesteel.options import Options
from firesteel.targets.cpu.description import describe

PLAIN = Target(
    device=torch.device("cpu"),
    threads=1,
    vector_bytes=4,
    cache_line_bytes=4,
    cache_bytes=1 << 20,
    spill_bytes=1 << 20,
    min_parallel_rows=1,
    contractions=frozenset({Matmul, SiblingMatmuls, Convolution, Attention, AttentionGradients}),
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def lowered(function, inputs, base=PLAIN, options=Options(), **fields):
    """Lowers for a made-up target, and checks the program in the evaluator."""
    graph = make_fx(lambda *args: [function(*args)], tracing_mode="fake")(*inputs)
    program = lowering.lower(graph, options, replace(base, **fields))
    tolerance = 0.1 if inputs[0].dtype == torch.bfloat16 else 1e-4
    torch.testing.assert_close(evaluate(program, inputs)[0], function(*inputs), atol=tolerance, rtol=tolerance)
    return program


def contractions(program):
    return [step for step in program.steps if isinstance(step, ir.Contract)]


def extents(loops):
    return [loop.extent for loop in loops]


def overriding(**methods):
    return type("MadeUp", (Target,), methods)(**vars(PLAIN))


def test_reductions_are_split_as_it_says():
    x = [torch.randn(700)]
    assert len(lowered(torch.sum, x).steps) == 1
    assert len(lowered(torch.sum, x, reduction_split=ReductionSplit(length=700, results=2, parts=7)).steps) == 1
    parts, _ = lowered(torch.sum, x, reduction_split=ReductionSplit(length=699, results=2, parts=7)).steps
    assert extents(parts.kernel.loops) == [7]


def test_a_row_is_spilled_only_if_it_has_room():
    def reloads(spill_bytes):
        (launch,) = lowered(lambda x: x.softmax(1), [torch.randn(3, 50)], spill_bytes=spill_bytes).steps
        return sum(isinstance(each, ir.Reload) for each in statements(launch.kernel.body))

    assert (reloads(200), reloads(199)) == (1, 0)


def test_a_kernel_is_divided_into_rows_if_it_is_small_or_has_enough_of_them():
    def steps(**fields):
        return len(lowered(lambda x: x - x.sum(1, keepdim=True), [torch.randn(3, 50)], **fields).steps)

    assert steps(cache_bytes=600, min_parallel_rows=4) == steps(cache_bytes=599, min_parallel_rows=3) == 1
    assert steps(cache_bytes=599, min_parallel_rows=4) == 2


@pytest.mark.parametrize("line, vector, run", [(8, 4, 8), (4, 12, 12), (4, 4, 4)])
def test_a_scatter_takes_whole_lines_and_vectors(line, vector, run):
    inputs = [torch.randn(5, 48), torch.tensor([1, 3, 1]), torch.randn(3, 48)]
    function = lambda x, i, rows: x.index_add(0, i, rows)
    program = lowered(function, inputs, cache_bytes=0, cache_line_bytes=line, vector_bytes=vector)
    assert extents(kernels_in(program)[-1].kernel.loops) == [48 // run]


def test_a_contraction_that_it_declines_runs_in_aten_with_its_reason(monkeypatch):
    reasons = []
    monkeypatch.setattr(graph_lowering, "left_to_aten", lambda op, reason, stack: reasons.append(reason))
    picky = overriding(refusal=lambda self, kind, sizes: "K is odd" if sizes[0][-1] % 2 else None)
    function, inputs = lambda x, y, z: x @ y @ z, [torch.randn(2, 4), torch.randn(4, 3), torch.randn(3, 5)]
    program = lowered(function, inputs, picky)
    assert (len(contractions(program)), calls_in(program), reasons) == (1, ["aten.mm.default"], ["K is odd"])
    assert calls_in(lowered(function, inputs, contractions=frozenset({Convolution}))) == ["aten.mm.default"] * 2


def test_the_cpu_declines_a_huge_window():
    program = lowered(F.conv1d, [torch.randn(1, 1, 520), torch.randn(1, 1, 513)], describe())
    assert calls_in(program) == ["aten.convolution.default"]


def test_gemms_are_split_merged_and_made_reductions_at_its_thresholds():
    inputs = [torch.randn(3, 40), torch.randn(40, 5)]
    (step,) = contractions(lowered(torch.mm, inputs, gemm=GemmThresholds(split_k=SplitK(5, 8, 2, 16))))
    assert step.operands[0].sizes == (4, 3, 10)
    (step,) = contractions(lowered(torch.mm, inputs, gemm=GemmThresholds(split_k=SplitK(4, 8, 2, 16))))
    assert step.operands[0].sizes == (3, 40)

    batch = [torch.randn(6, 3, 4), torch.randn(6, 4, 2)]
    assert contractions(lowered(torch.bmm, batch))
    assert not contractions(lowered(torch.bmm, batch, gemm=GemmThresholds(tiny_columns=2, tiny_elements=8)))

    def heads(x, q, k):
        q, k = q.t(), k.t()
        return (x @ q).view(3, 2, 4) * (x @ k).view(3, 2, 4)

    layers = [torch.randn(3, 5), torch.randn(8, 5), torch.randn(8, 5)]
    assert len(contractions(lowered(heads, layers))) == 2
    assert len(contractions(lowered(heads, layers, gemm=GemmThresholds(sibling_rows=3, sibling_width=8)))) == 1


def test_an_image_stays_narrow_only_for_a_dot_product_that_fits_its_channels():
    inputs = [torch.randn(1, 6, 5, 5).bfloat16(), torch.randn(2, 6, 3, 3).bfloat16()]

    def multiplied(*dot_products, base=PLAIN):
        (step,) = contractions(lowered(F.conv2d, inputs, base, dot_products=dot_products))
        return step.operands[0].buffer.dtype

    assert multiplied(DotProduct(torch.bfloat16, 3)) == torch.bfloat16
    assert multiplied() == multiplied(DotProduct(torch.bfloat16, 4)) == torch.float32
    unwilling = overriding(prefers_dot_product=lambda *args: False)
    assert multiplied(DotProduct(torch.bfloat16, 3), base=unwilling) == torch.float32


def test_an_inexact_convolution_needs_both_the_target_and_the_options():
    inputs = [torch.randn(1, 2, 7, 7), torch.randn(2, 2, 5, 5)]
    inexact = overriding(may_mix=lambda self, kind, window: list(window) == [5, 5])
    cases = (inexact, Options(freeze=True)), (inexact, Options()), (PLAIN, Options(freeze=True))
    found = [contractions(lowered(F.conv2d, inputs, *case))[0].contraction.may_mix for case in cases]
    assert found == [True, False, False]


def test_attention_gradients_are_shared_among_the_targets_threads_and_not_torchs():
    def gradient(q):
        result, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, q, q)
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(q, q, q, q, result, sums, 0, False)[
            0
        ]

    q = [torch.randn(1, 1, 384, 4)]
    parts = [contractions(lowered(gradient, q, describe(), threads=n))[1].contraction.parts for n in (1, 2, 3)]
    assert parts == [1, 2, 3]


def test_it_sees_the_steps_before_memory_is_planned():
    seen = []
    watching = overriding(fuse_consumers=lambda self, steps: seen.extend(steps) or [*steps, ir.Commit()])
    assert lowered(torch.exp, [torch.randn(3)], watching).steps == (*seen, ir.Commit())


SOURCES = {path.name: path.read_text() for path in Path(loops.__file__).parent.rglob("*.py") if path.stem != "__init__"}


def test_the_stage_asks_nothing_of_the_machine():
    assert [name for name, text in SOURCES.items() if "get_num_threads" in text or "firesteel.llvm" in text] == []


def test_every_refusal_has_a_reason_that_costs_nothing_to_make():
    calls = [node for text in SOURCES.values() for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)]
    reasons = [call.args[1] for call in calls if getattr(call.func, "id", None) == "require"]
    assert len(reasons) > 100
    assert all(isinstance(each, ast.Name | ast.Attribute) or getattr(each, "value", None) for each in reasons)
