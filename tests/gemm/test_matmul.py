import pytest
import torch
from gemm_harness import TARGETS, TOLERANCES, assert_matches, check, compiled, lowered, random, weight
from hypothesis import given
from hypothesis import strategies as st
from loop_evaluator import evaluate
from native_harness import thread_count
from torch.nn import functional as F

from firesteel.loops import ir

sizes = st.sampled_from([1, 2, 3, 5, 8, 16, 17, 31, 48, 65, 130, 200])
layouts = st.sampled_from(["rows", "columns", "rows", "columns", "padded", "spaced"])


@given(
    st.tuples(sizes, sizes, sizes | st.just(1100)),
    st.tuples(layouts, layouts),
    st.sampled_from([(), (), (3,)]),
    st.sampled_from(list(TOLERANCES)),
    st.sampled_from(TARGETS),
    st.integers(1, 5),
)
def test_any_matmul_equals_eager(shape, layout, batch, dtype, target, threads):
    rows, columns, depth = shape
    left = random(*batch, rows, depth, dtype=dtype, layout=layout[0])
    right = random(*batch, depth, columns, dtype=dtype, layout=layout[1])
    check(torch.bmm if batch else torch.mm, left, right, target=target, threads=threads)


@pytest.mark.parametrize("left", ["rows", "columns"])
@pytest.mark.parametrize("right", ["rows", "columns"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sums_of_several_blocks_in_every_transposition(left, right, dtype):
    check(torch.mm, random(50, 2200, dtype=dtype, layout=left), random(2200, 70, dtype=dtype, layout=right))


def test_more_rows_than_partial_sums_have_room_for():
    check(torch.mm, random(2100, 1030), random(1030, 20), threads=1)
    check(torch.mm, random(1024, 300, layout="columns"), random(300, 270), threads=3)


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_one_row_against_more_columns_than_a_block(layout):
    check(torch.mm, random(1, 37), random(37, 5003, layout=layout))


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_one_compilation_serves_all_sizes(layout, target):
    make = lambda rows, columns, depth: (random(rows, depth), random(depth, columns, layout=layout))
    run = compiled(torch.mm, make(5, 6, 7), symbolic=True, target=target)
    shapes = [(rows, 2 + 7 * rows % 150, 2 + 5 * rows % 41) for rows in range(2, 56)]
    for number, shape in enumerate([*shapes, (200, 130, 1100), (4, 70, 2100), (1100, 9, 3)]):
        with thread_count(1 + number % 3):
            assert_matches(run(*make(*shape)), torch.mm, make(*shape))


def test_bias_activation_and_residual_join_the_gemm():
    layer = lambda x, w, bias, skip: F.gelu(F.linear(x, w, bias)) + skip
    run = check(layer, random(3, 21, 40), weight(70, 40), weight(70), random(3, 21, 70))
    assert [type(step) for step in run.program.steps if not isinstance(step, ir.Commit)] == [ir.Contract]


def test_heads_that_were_merged_into_one_batch_are_not_copied():
    scores = lambda query, key: query.transpose(1, 2) @ key.permute(0, 2, 3, 1)
    run = check(scores, random(2, 9, 3, 16), random(2, 11, 3, 16))
    assert [type(step) for step in run.program.steps if not isinstance(step, ir.Commit)] == [ir.Contract]


def test_weights_are_read_in_place_on_every_call():
    x, w = random(40, 32), weight(48, 32)
    run = check(F.linear, x, w)
    w.data.mul_(2)
    assert_matches(run(x, w), F.linear, (x, w))


def test_scales_and_broadcast_operands():
    def matmuls(bias, left, right):
        shared = right.expand(3, -1, -1)
        return (
            torch.baddbmm(bias, left, shared, beta=0.5, alpha=-2),
            torch.addmm(bias * torch.nan, left[0], right, beta=0),
            torch.bmm(left[:, :4], shared),
            torch.addmv(bias, right.T, left[0, 0], alpha=3),
        )

    check(matmuls, random(20), random(3, 7, 9), random(9, 20))


@pytest.mark.parametrize("rows", [1, 7, 25])
def test_nan_and_infinity_reach_only_their_own_row_and_column(rows):
    left, right = random(rows, 21), random(21, 19, layout="columns")
    left[-1, -1], right[0, -1] = torch.inf, torch.nan
    check(torch.mm, left, right)


def test_long_sums_stay_accurate():
    left, right = torch.full((20, 200_000), 0.1), torch.full((200_000, 2), 1.0)
    check(torch.mm, left, right)


def test_integer_and_empty_gemms_are_left_to_aten():
    for left, right in [(torch.ones(3, 4).long(), torch.ones(4, 5).long()), (torch.ones(3, 0), torch.ones(0, 5))]:
        program, arguments = lowered(torch.mm, (left, right))
        assert not any(isinstance(step, ir.Contract) for step in program.steps)
        assert torch.equal(evaluate(program, arguments((left, right)))[0], left @ right)


def test_the_evaluator_agrees_with_eager():
    inputs = random(5, 7), random(9, 7), random(9)
    program, arguments = lowered(F.linear, inputs)
    assert_matches(evaluate(program, arguments(inputs)), F.linear, inputs)
