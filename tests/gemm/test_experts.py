"""Mixtures of experts, in each way that they are written, are one native GEMM for each expert."""

import math

import pytest
import torch
from loop_harness import compiled, programs
from native_harness import thread_count
from torch.nn import functional as F

import firesteel
from firesteel.graph.optimize.grouped_kernels import is_grouped_mm
from firesteel.loops import ir
from firesteel.loops.ir.analysis import writes


def kinds(made):
    return [step.contraction.kind for program in made for step in program.steps if isinstance(step, ir.Contract)]


def ends(*counts):
    return torch.tensor(counts).cumsum(0, dtype=torch.int32)


@pytest.fixture
def three_threads():
    with thread_count(3):
        yield


def test_groups_of_every_size_with_their_gradients(three_threads):
    stack = torch.randn(5, 72, 136).div(8).requires_grad_()
    counts = (1, 0, 9, 30, 7), (0, 0, 0, 0, 200), (4, 17, 2, 0, 0)
    calls = [(torch.randn(sum(each), 136).requires_grad_(), stack, ends(*each)) for each in counts]
    layer = lambda x, stack, offsets: F.grouped_mm(x, stack.mT, offs=offsets).tanh()
    made = compiled(layer, *calls, dynamic=None, rtol=1e-4, atol=1e-4)
    assert kinds(made)[-3:].count("expert matmul") == 2 and "gradient of experts" in kinds(made)[-3:]


@pytest.mark.parametrize("evaluated", [False, True])
def test_the_other_forms_in_bfloat16(evaluated):
    def forms(x, stack, offsets):
        by_depth = F.grouped_mm(x.T, x, offs=offsets)
        return F.grouped_mm(x, stack, offs=offsets), F.grouped_mm(stack.mT, x.T, offs=offsets), by_depth

    x, stack = torch.randint(-3, 4, (16, 24)).bfloat16(), torch.randint(-3, 4, (3, 24, 40)).bfloat16()
    compiled(forms, (x, stack, ends(3, 0, 13)), evaluated=evaluated, rtol=0, atol=0)


def test_a_value_that_is_not_finite_stays_with_its_expert():
    def layer(x, stack, offsets):
        return F.grouped_mm(x, stack.mT, offs=offsets), F.grouped_mm(x.T, x, offs=offsets)

    x, stack = torch.randn(23, 64), torch.randn(3, 64, 64)
    x[10, 3], stack[0, 5, 5], stack[1] = math.nan, math.inf, math.nan
    compiled(layer, (x, stack, ends(10, 0, 13)), rtol=1e-4, atol=1e-4)


def test_offsets_that_do_not_ascend_are_left_to_eager():
    layer = lambda x, stack, offsets: (F.grouped_mm(x, stack, offs=offsets), F.grouped_mm(x.T, x, offs=offsets))
    x, stack = torch.randn(8, 8), torch.randn(3, 8, 8)
    calls = [(x, stack, torch.tensor(each, dtype=torch.int32)) for each in ([2, 5, 8], [6, 3, 8], [2, 99, 99])]
    compiled(layer, *calls)


@pytest.mark.parametrize("rows", [4, 40])
def test_gathered_matrices_are_never_copied(rows):
    def layers(x, up, down, choice):
        hidden = torch.bmm(up[choice], x[..., None])[..., 0].relu()
        return torch.bmm(hidden[:, None], down.index_select(0, choice.abs()))

    x, up, down = (torch.randn(size).div(4).requires_grad_() for size in [(rows, 32), (6, 24, 32), (6, 24, 36)])
    made = compiled(layers, (x, up, down, torch.randint(-5, 6, (rows,))), rtol=1e-4, atol=1e-4)
    assert kinds(made).count("expert matmul") == 4 and kinds(made).count("gradient of experts") == 2
    assert "matmul" not in kinds(made)


def test_of_a_stack_with_gaps_only_the_chosen_matrices_are_copied():
    calls = [(torch.randn(2, 1, 24), torch.randn(9, 48, 48), torch.tensor(each)) for each in ([8, 3], [-1, 8])]
    (program,) = compiled(lambda x, stack, choice: x @ stack[:, ::2, 1::2][choice], *calls, rtol=1e-4, atol=1e-4)
    assert max(math.prod(buffer.sizes) for step in program.steps for buffer in writes(step)) == 2 * 24 * 24


def test_an_index_that_names_no_expert_raises():
    fast = firesteel.compile(lambda x, stack, choice: x @ stack[choice], fullgraph=True)
    x, stack = torch.randn(2, 3, 32), torch.randn(4, 32, 32)
    torch.testing.assert_close(fast(x, stack, torch.tensor([3, -4])), x @ stack[[3, 0]], rtol=1e-4, atol=1e-4)
    for bad in (4, -5):
        with pytest.raises(IndexError, match="out of bounds"):
            fast(x, stack, torch.tensor([0, bad]))


def by_groups(x: torch.Tensor, stack: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    result, start = torch.zeros(x.size(0), stack.size(2), dtype=x.dtype, device=x.device), 0
    for expert, end in enumerate(offsets.tolist()):
        if end > start:
            torch.mm(x[start:end], stack[expert], out=result[start:end])
        start = end
    return result


def test_a_custom_operator_that_is_grouped_mm_is_native_and_stored():
    op = torch.library.custom_op("test_experts::by_groups", by_groups, mutates_args=())
    op.register_fake(lambda x, stack, offsets: x.new_empty(x.shape[0], stack.shape[2]))

    def layer(x, stack, offsets):
        return torch.ops.test_experts.by_groups(x * 2 if torch.compiler.is_compiling() else x + x, stack, offsets)

    arguments = torch.randn(9, 7), torch.randn(3, 7, 5), torch.tensor([2, 2, 6])
    assert kinds(compiled(layer, arguments)) == ["expert matmul"]
    firesteel.reset()
    with programs() as made:
        result = firesteel.compile(layer, fullgraph=True, dynamic=False, verify="never")(*arguments)
    torch.testing.assert_close(result, layer(*arguments))
    assert not made


LOOP = """
def kernel(x, stack, offsets):
    result, start = x.new_zeros(x.shape[0], stack.shape[2]), 0
    for expert, end in enumerate(offsets.tolist()):
        {}
        start = end
    return result
"""


@pytest.mark.parametrize(
    ("statement", "is_same"),
    [
        ("result[start:end] = x[start:end] @ stack[expert]", True),
        ("result[start:end] = x[start:end] @ stack[0]", False),
        ("result[start:end] = (x[start:end] @ stack[expert]).clamp(-1e9, 1e9)", False),
        ("stop = min(end, start + 4096); result[start:stop] = x[start:stop] @ stack[expert]", False),
        ("if end < 4096: result[start:end] = x[start:end] @ stack[expert]", False),
        ("if x.shape[0] != 77: result[start:end] = x[start:end] @ stack[expert]", False),
        ("if start == end: break\n        result[start:end] = x[start:end] @ stack[expert]", False),
        ("result[0:end] = x[0:end] @ stack[expert]", False),
    ],
)
def test_a_kernel_that_differs_for_any_input_is_not_taken_for_it(statement, is_same):
    exec(LOOP.format(statement), scope := {})
    assert is_grouped_mm(scope["kernel"], (4, 8, 8), torch.float32) is is_same


def test_an_expert_may_get_any_number_of_rows():
    def expert(x, weight, bias, choice):
        (rows,) = torch.where(choice == 1)
        return x.index_add(0, rows, F.linear(x[rows], weight, bias).relu())

    operands = torch.randn(50, 64), torch.randn(64, 64) / 8, torch.randn(64)
    calls = [(*operands, (torch.arange(50) < count).long()) for count in (7, 0, 1, 50)]
    left = ["aten.nonzero.default"]
    assert kinds(compiled(expert, *calls, left=left, rtol=1e-4, atol=1e-4)) == ["matmul"]


def test_a_write_after_the_forward_pass_does_not_reach_gathered_matrices():
    def slope(layer):
        stack, choice = first.clone().requires_grad_(), torch.tensor([2, 1, 2])
        total = layer(x, stack, choice)
        stack.data.zero_(), choice.data.zero_()
        return torch.autograd.grad(total, [x, stack])[0]

    layer = lambda x, stack, choice: (x @ stack[choice]).sum() + stack.sin().sum()  # so eager saves the stack too
    x, first = torch.randn(3, 1, 24, requires_grad=True), torch.randn(3, 24, 24)
    with programs() as made:
        torch.testing.assert_close(slope(firesteel.compile(layer, fullgraph=True)), slope(layer), rtol=1e-4, atol=1e-4)
    assert kinds(made).count("expert matmul") == 2
