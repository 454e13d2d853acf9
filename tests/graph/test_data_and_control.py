"""Scalars, sizes and branches that data decides stay within one compiled graph."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from graph_harness import check, compiling, fast, live_objects, randn


def scaled_by_item(x):
    top = x.max().item()
    return x * (top * 2 + 1), top


def sized_by_item(x):
    count = (x > 0).sum().item()
    torch._check(count >= 0)
    torch._check(count <= x.shape[0])
    return x[:count].sum(), torch.ones(count) * x.sum()


def masked(x):
    kept = x[x > 0]
    return kept.exp() / kept.sum(), kept.shape[0]


def alike_but_for_data(x):
    above, below = x > 0, x < 0
    return above.sum().item(), below.sum().item(), x[above] + (x * 2)[above], x[below]


def routed(x):
    (rows,) = torch.where(x > 0)
    return torch.zeros_like(x).index_add_(0, rows, x[rows].sin())


def branch(x):
    y = x.tanh()
    return torch.cond(x.sum() > 0, lambda t: (t.sin() * y, t + 1), lambda t: (t.cos(), y * 2), (x * 2,))[0] * x


def nested_branches(x):
    inner = lambda t: torch.cond(t.max() > 2, torch.sin, torch.cos, (t,))
    return torch.cond(x.sum() > 0, inner, lambda t: t * 2, (x,))


def loop(x):
    more = lambda turns, t: t.abs().sum() < 20
    return torch.while_loop(more, lambda turns, t: (turns + 1, t * 1.5 + x), (torch.tensor(0), x.clone()))


def plain_cond(test, yes, no, operands):
    return (yes if test else no)(*operands)


def plain_loop(more, body, carried):
    while more(*carried):
        carried = body(*carried)
    return carried


def check_plainly(program, *makers, **options):
    """Eager's own `cond` and `while_loop` call torch.compile, which takes seconds."""
    return check(
        program, *makers, eager=mock.patch.multiple(torch, cond=plain_cond, while_loop=plain_loop)(program), **options
    )


def shifted(size, shift, requires_grad):
    return lambda: [(torch.randn(size) + shift).requires_grad_(requires_grad)]


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    "program", [scaled_by_item, sized_by_item, masked, alike_but_for_data, routed, branch, nested_branches, loop]
)
def test_one_graph_serves_all_data(program, requires_grad):
    calls = [shifted(size, shift, requires_grad) for size, shift in ((5, 0), (7, 9), (6, -9), (9, 0.5))]
    (graph,) = check_plainly(program, *calls, dynamic=True)
    assert not live_objects(graph.artifact)


def test_a_branch_draws_from_eagers_stream():
    program = lambda x: torch.cond(x.sum() > 0, lambda t: t + torch.rand(5), lambda t: t * 2, (x,)) + torch.rand(5)
    check_plainly(program, shifted(5, 3, False), shifted(5, -3, False))


def test_the_operand_of_a_branch_not_taken_gets_zeros_as_in_eager():
    program = lambda x, a, b: torch.cond(x.sum() > 0, lambda t: t * a, lambda t: t * b, (x,))
    check(program, randn((5,), (5,), (5,), requires_grad=True))


@pytest.mark.parametrize("fails", [lambda x, i: x[i], lambda x, i: F.one_hot(i, 3)])
def test_an_index_out_of_range_stops_the_writes_after_it(fails):
    def program(count, x, i):
        result = fails(x, i)
        count.add_(1)
        return result

    count, x = torch.zeros(()), torch.randn(3, 2)
    with compiling():
        compiled = fast(program)
        torch.testing.assert_close(compiled(count, x, torch.tensor(2)), fails(x, torch.tensor(2)))
        with pytest.raises((IndexError, RuntimeError)):
            compiled(count, x, torch.tensor(7))
    assert count == 1


def test_a_failed_check_raises_eagers_error():
    def program(x):
        count = (x > 0).sum().item()
        torch._check(count < 3, lambda: "too many")
        return x * count

    with compiling():
        compiled = fast(program)
        assert compiled(torch.tensor([1.0, -1.0, 2.0])).tolist() == [2.0, -2.0, 4.0]
        with pytest.raises(RuntimeError, match="too many"):
            compiled(torch.ones(3))
