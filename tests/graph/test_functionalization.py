"""Writes and views come out of the functional form as eager leaves them."""

import pytest
import torch
import torch.nn.functional as F
from graph_harness import check, compiling, fast, final_graphs, randn
from hypothesis import given
from hypothesis import strategies as st

from firesteel.report import logs


def write_through_views(x, y):
    x[1].mul_(2)
    x.t()[2:].add_(y[0])
    x.diagonal().zero_()
    return x.sum(0)


def stale_view(x, y):
    row = x[0]
    before = row.sin()
    x.add_(y)
    return before, row, row.cos()


def swap(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)


def outputs_share_memory(x, y):
    z = x + y
    return z, z[1:], z.t(), z, x, x[:, 1], y.detach()


def equal_results_stay_apart(x, y):
    return x + y, x + y, x.clone(), torch.zeros(3), torch.zeros(3), torch.tensor([1.0, 2.0])


def out_arguments(x, y):
    torch.add(x, 1, out=y)
    grown = torch.empty(0)
    return torch.mul(x, y, out=grown), torch.max(x, 0, out=(torch.empty(4), torch.empty(4, dtype=torch.long)))


def reshaped_in_place(x, y):
    z = (x * y).t_().unsqueeze_(0)
    z[0, 1] = 7
    return z


def pieces_written(x, y):
    z = x * 2
    left, right = z.chunk(2, 1)
    left.add_(right)
    for row in z.unbind():
        row.sub_(y[0])
    return z, left


def bits_written(x, y):
    x.view(torch.int32).bitwise_and_(0x7FFFFFFF)
    return x + y


def strided_window(x, y):
    z = x + y
    z.as_strided((2, 2), (5, 1), 1).mul_(3)
    return z, z.as_strided((3,), (4,))


def foreach(x, y):
    torch._foreach_mul_([x, y], [2.0, 3.0])
    return torch._foreach_addcmul([x, y], [y, x], [y, y], value=0.5), torch._foreach_norm([x, y])


def draws(x, y):
    torch.rand(3)
    x.t().normal_()
    return torch.rand(4) + torch.rand(4), y.bernoulli_(0.3), F.dropout(x, 0.5)


def mapped(x, y):
    return torch.vmap(lambda row: row.sum() * 3 + y)(x)


def narrowing_write(x, y):
    counts = torch.zeros(4, 4, dtype=torch.int32)
    counts[:2] = x[0] * 10
    return counts, y.half().add_(x)


def complex_parts(x, y):
    z = torch.complex(x, y)
    torch.view_as_real(z)[..., 1].neg_()
    return z * z


PROGRAMS = [
    write_through_views, stale_view, swap, outputs_share_memory, equal_results_stay_apart, out_arguments,
    reshaped_in_place, pieces_written, bits_written, strided_window, foreach, draws, narrowing_write, complex_parts,
    mapped,
]  # fmt: skip


@pytest.mark.parametrize("program", PROGRAMS)
def test_program_equals_eager(program):
    check(program, randn((4, 4), (4, 4)), randn((4, 4), (4, 4)))


@pytest.mark.parametrize("program", [write_through_views, stale_view, outputs_share_memory, pieces_written])
def test_with_symbolic_sizes(program):
    assert len(check(program, randn((4, 4), (4, 4)), randn((6, 6), (6, 6)), dynamic=True)) <= 2


def test_in_inference_mode():
    x, y = torch.randn(4, 4), torch.randn(4, 4)
    with compiling(), torch.inference_mode():
        found = fast(pieces_written)(x, y)
        torch.testing.assert_close(found, pieces_written(x, y))
    assert found[0].is_inference()


def test_a_write_that_reads_its_own_memory_runs_as_captured():
    check(lambda x: x[::2].copy_(x[:4]).sum(), randn((8,)), functional=False)


VIEWS = [
    lambda x: x, lambda x: x.transpose(0, -1), lambda x: x[1:], lambda x: x[..., ::2], lambda x: x.unsqueeze(1),
    lambda x: x.reshape(-1), lambda x: x.detach(), lambda x: x[-1:].squeeze(0) if x.ndim > 1 else x,
    lambda x: x.diagonal() if x.ndim > 1 else x, lambda x: x.split(2)[0], lambda x: x.sin(), lambda x: x.clone(),
]  # fmt: skip
WRITES = [lambda x: x.mul_(2), lambda x: x.add_(x.sum()), lambda x: x.fill_(0.5), lambda x: x.copy_(x.flip(0))]


@given(st.lists(st.tuples(st.sampled_from(VIEWS + WRITES), st.integers(0, 9)), min_size=2, max_size=9), st.booleans())
def test_random_views_and_writes(steps, with_history):
    def program(x, y):
        held = [x, y * 3]
        for step, position in steps:
            held.append(step(held[position % len(held)]))
        return held[1::2]

    def make_inputs():
        x, y = randn((4, 3, 5), (3, 4), requires_grad=with_history)()
        return x.clone().transpose(0, 1), y, x

    with_leaf = lambda x, y, leaf: program(x, y)
    try:
        outputs = with_leaf(*make_inputs())
        sum(each.sum() for each in outputs).backward() if with_history else None
    except RuntimeError:  # eager refuses it
        return
    check(with_leaf, make_inputs)


def test_dead_code_and_repeats_are_removed():
    def program(x):
        x.tanh().sum()
        return x.exp() + x.exp()

    (text,) = final_graphs(program, torch.randn(4))
    assert "tanh" not in text and text.count("aten.exp(") == 1


def test_zeros_of_either_sign_are_not_merged():
    check(lambda x: (1 / (x * 0.0), 1 / (x * -0.0), x.long() * 1, x.long() * 1.0), randn((5,)))


@pytest.mark.parametrize("backend", [None, "eager", lambda module, inputs: module])
def test_a_failed_call_has_only_eagers_effects(backend):
    def program(x, y, rows):
        x.add_(torch.rand(4))
        x[rows]
        y.mul_(2)

    def run(function, row):
        torch.manual_seed(0)
        x, y = torch.ones(4), torch.ones(4)
        try:
            function(x, y, torch.tensor([row]))
        except IndexError:
            return x, y, torch.rand(1), True
        return x, y, torch.rand(1), False

    with compiling():
        compiled = fast(program, backend=backend)
        for row in (1, 9, 2):
            torch.testing.assert_close(run(compiled, row), run(program, row))


def test_a_back_end_gets_the_captured_graph_and_real_inputs():
    layer, seen = torch.nn.Linear(4, 2), []

    def backend(module, inputs):
        seen.append(([node.target for node in module.graph.nodes if node.op == "call_function"], inputs))
        return module.forward

    x = torch.randn(3, 4)
    torch.testing.assert_close(fast(layer, backend=backend)(x), layer(x))
    ((targets, inputs),) = seen
    assert targets == [F.linear] and {*map(id, inputs)} == {*map(id, (x, layer.weight, layer.bias))}


AS_GEMMS = {
    "addbmm": lambda x: torch.addbmm(x[0, 0], x[0], x[1], beta=2, alpha=0.5),
    "addbmm of no matrices": lambda x: torch.addbmm(x[0, 0, 0], x[0, :0], x[1, :0], beta=3),
    "_addmm_activation with gelu": lambda x: torch._addmm_activation(*x.detach()[0, :3], use_gelu=True),
    "_addmm_activation with relu": lambda x: torch._addmm_activation(*x.detach()[0, :3], beta=0.5, alpha=-2),
}


@pytest.mark.parametrize("name", AS_GEMMS)
def test_an_operator_with_no_lowering_is_rewritten_to_addmm(name):
    make_inputs = randn((2, 4, 6, 6), requires_grad=True)
    with logs.captured("post_grad_graphs") as texts:
        check(AS_GEMMS[name], make_inputs, make_inputs)
    assert "aten.addmm(" in texts[0] and f"aten.{name.split()[0]}" not in texts[0]


LOWERED_WHOLE = {
    "dot": lambda x: x[0, 0, 0] @ x[1, 0, 0],
    "trace": lambda x: x[0, 0].trace(),
    "aminmax": lambda x: (*x.detach().aminmax(), *x.detach().aminmax(dim=1, keepdim=True)),
    "count_nonzero": lambda x: (x.relu().count_nonzero(), x.relu().count_nonzero((1, 2))),
    "nansum": lambda x: (x.detach().log().nansum(), x.detach().log().nansum(1, True)),
    "_weight_norm_interface": lambda x: torch._weight_norm(x, x[:, :1, :1, :1].clone(), 0),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "rot90": lambda x: (x.rot90(1, (1, 3)), x.rot90(-2)),
    "diag_embed": lambda x: (x.diag_embed(1, 3, 0), x.diagonal(1, 1, 2) * 2),
    "linalg_cross": lambda x: torch.linalg.cross(x[0, :3], x[1, :3, :1], dim=0),
}


@pytest.mark.parametrize("name", LOWERED_WHOLE)
def test_an_operator_and_its_gradient_need_no_call_of_aten(name):
    with logs.captured("schedule") as texts:
        check(LOWERED_WHOLE[name], randn((2, 4, 6, 6), requires_grad=True))
    assert texts and f"aten.{name}" not in "".join(texts)
