"""Regions in the graph stage: bodies that are written here as FX graphs, and `torch`'s own control flow operators."""

import mmap
import re
import runpy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from graph_harness import check, fast, final_graphs, live_objects, observe, randn, same
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel import passes
from firesteel.loops.regions import Regions
from firesteel.report import logs


def plain_scan(combine, carry, xs, dim=0, reverse=False):
    rows, count = {}, tree_leaves(xs)[0].shape[dim]
    for at in reversed(range(count)) if reverse else range(count):
        carry, rows[at] = combine(carry, tree_map(lambda x: x.select(dim, at), xs))
    stacks = tree_map(lambda *each: torch.stack(each), *[rows[at] for at in range(count)])
    return carry, tree_map(lambda x: x.movedim(0, dim) if dim < x.ndim else x, stacks)


def plain_while(more, body, carried):
    while more(*carried):
        carried = body(*carried)
    return tree_map(lambda each: each.clone() if isinstance(each, torch.Tensor) else each, tuple(carried))


def plain_map(function, xs, *args):
    return plain_scan(lambda carry, x: (carry, function(x, *args)), (), xs)[1]


def plain_associative_scan(combine, xs, dim, reverse=False, combine_mode=None):
    def step(carry, x):
        return (x, x) if carry is None else (combine(carry, x),) * 2

    return plain_scan(step, None, xs, dim, reverse)[1]


def plainly(program):
    """Eager's own operators call torch.compile, which takes seconds."""
    cond = lambda test, yes, no, operands: (yes if test else no)(*operands)
    names = {"scan": plain_scan, "map_rows": plain_map, "associative_scan": plain_associative_scan}
    return mock.patch.dict(globals(), names)(mock.patch.multiple(torch, cond=cond, while_loop=plain_while)(program))


def recurrence(h, xs, w):
    return scan(lambda h, x: ((h @ w + x @ w.T).tanh(),) * 2, h, xs)


def trees_in_reverse(h, xs, w):
    def step(carry, x):
        new = carry["b"].sin() * x[0] + w[0]
        return {"a": carry["a"] + new, "b": carry["a"].cos()}, (new, x[1].sum() > 0)

    return scan(
        step, {"a": h, "b": torch.ones(2, 4)}, [xs.transpose(0, 1), xs.permute(1, 0, 2).exp()], dim=1, reverse=True
    )


def dropped(h, xs, w):
    last, rows = scan(lambda h, x: (F.dropout(h + x, 0.5).tanh(), h @ w), h, xs)
    return last + torch.rand(4), rows


def nested(h, xs, w):
    inner = lambda h, x: scan(lambda s, row: ((s * row.sum() + w[1]).tanh(), s * 2), h, x)
    return scan(inner, h, xs)


def branch_in_a_scan(h, xs, w):
    step = lambda h, x: (torch.cond(x.sum() > 0, lambda t: (t @ w).sin(), lambda t: t * w[0] + x, (h,)), h + 1)
    return scan(step, h, xs)


def looked_up(h, xs, w):
    tokens = xs.detach().argmax(-1)
    return scan(lambda h, token: ((h + F.embedding(token, w) @ w + w[token[:1]]).tanh(), h.sum()), h, tokens)


def mapped(h, xs, w):
    return map_rows(lambda x, scale: {"y": (x @ w).softmax(-1) * scale}, xs, h)


def associative(h, xs, w):
    combine = lambda left, right: (left[0] * right[0], right[0] * left[1] + right[1])
    return associative_scan(combine, (xs.sigmoid(), xs @ w + h), 0, reverse=True, combine_mode="generic")


def counted(h, xs, w):
    return torch.while_loop(lambda i, h: i < len(xs), lambda i, h: (i + 1, (h @ w + xs[i]).tanh()), (0, h))


def slow(*values):
    return [pytest.param(each, marks=pytest.mark.slow) for each in values]


PROGRAMS = [trees_in_reverse, dropped, mapped, *slow(nested, branch_in_a_scan, looked_up, associative, counted)]


def inputs(length, requires_grad=True):
    return lambda: [(each / 2).requires_grad_(requires_grad) for each in randn((2, 4), (length, 2, 4), (4, 4))()]


@pytest.mark.parametrize("program", PROGRAMS)
def test_control_flow_is_one_graph_with_compiled_gradients(program):
    with logs.captured("post_grad_graphs") as texts:
        (graph,) = check(program, inputs(5), inputs(5), eager=plainly(program))
    assert "loop(" in texts[0] and any("loop(" in text for text in texts[1:])
    assert not live_objects(graph.artifact)


@pytest.mark.slow
def test_a_scan_over_many_lengths_is_one_more_graph():
    assert len(check(recurrence, *map(inputs, (3, 5, 6, 9)), eager=plainly(recurrence))) == 2


def test_only_the_recurrent_gemm_stays_in_each_loop():
    def program(h, xs, w):
        return scan(lambda h, x: ((h @ (w * 2) + F.linear(x, w, w[0])).tanh(), h @ w), h, xs)[1]

    for text in final_graphs(program, *inputs(5)()):
        _, body = text.split("\n\n")
        assert body.count("mm(") == 1 and "select_backward" not in body and ", 2)" not in body, text


def test_what_nobody_reads_is_neither_carried_nor_stacked():
    def program(h, xs, w):
        return scan(lambda carry, x: ((carry[0] + x, carry[1].sin()), x.cos()), (h, w), xs)[0][0]

    (text,) = final_graphs(program, *inputs(5, False)())
    assert "aten.sin" not in text and "aten.cos" not in text


@pytest.mark.parametrize("program", [recurrence, *slow(dropped, branch_in_a_scan, counted)])
def test_second_derivatives(program):
    def scenario(function):
        given = inputs(3)()
        loss = sum(each.sin().sum() for each in tree_leaves(function(*given)) if isinstance(each, torch.Tensor))
        slopes = torch.autograd.grad(loss, given, create_graph=True)
        return slopes, torch.autograd.grad(sum(each.square().sum() for each in slopes), given)

    same(lambda function: scenario(plainly(program) if function is program else function), program)


@pytest.mark.slow
def test_a_gradient_of_a_scan_inside_the_graph():
    def program(h, xs, w):
        (slope,) = torch.autograd.grad(recurrence(h, xs, w)[1].square().sum(), xs, create_graph=True)
        return slope.square().sum()

    check(program, inputs(4), eager=plainly(program))


@pytest.mark.parametrize("options", [{"backend": "eager"}, *slow({"freeze": True}, {"dtype": torch.float64})], ids=str)
def test_options_reach_bodies(options):
    given = inputs(4, False)()
    found = firesteel.compile(recurrence, fullgraph=True, **options)(*given)
    torch.testing.assert_close(found, plainly(recurrence)(*given))


def test_a_users_pass_sees_each_body_as_a_graph():
    @passes.checked(rtol=9, atol=9)
    def tanh_to_sine(module):
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
            node.target = torch.ops.aten.sin.default
        return module

    h, xs, w = inputs(3, False)()
    expected = plain_scan(lambda h, x: ((h @ w + x @ w.T).sin(),) * 2, h, xs)
    torch.testing.assert_close(fast(recurrence, passes=[tanh_to_sine])(h, xs, w), expected)


@pytest.mark.slow
def test_a_reproducer_holds_the_body_of_its_loop(tmp_path, monkeypatch):
    right = Regions.lower_loop
    monkeypatch.setattr(Regions, "lower_loop", lambda *args: right(*args[:6], reverse=True))
    monkeypatch.setenv("FIRESTEEL_NO_CACHE", "0")  # so that what the script sets is taken back
    with pytest.raises(firesteel.MismatchError):
        firesteel.compile(torch.nn.RNN(3, 4).requires_grad_(False), debug_dir=tmp_path)(torch.randn(5, 2, 3))
    (script,) = tmp_path.rglob("reproduce.py")
    assert "def loop_body" in script.read_text()
    with pytest.raises(firesteel.MismatchError):
        runpy.run_path(str(script))


def test_a_break_names_the_construct_and_the_cause():
    program = lambda x: torch.cond(x.sum() > 0, lambda t: t[:2] * 2, lambda t: t + 1, (x,))
    with pytest.raises(firesteel.GraphBreakError, match=r"`torch.cond` .* branches differ in size or type: .*\[2\]"):
        fast(program)(torch.ones(3))


def test_a_scan_with_side_effects_is_unrolled():
    seen = []
    program = lambda h, xs: scan(lambda h, x: (seen.append(1) or h + x, h * 2), h, xs)
    with logs.captured("perf_hints") as hints:
        fast(program)(torch.ones(2), torch.ones(3, 2))
    assert len(seen) == 3 and any(
        "`scan` runs as plain Python, since its function has side effects" in each for each in hints
    )


def test_wrong_arguments_raise_eagers_error():
    with pytest.raises(RuntimeError) as eager:
        recurrence(*inputs(0)())
    with pytest.raises(eager.type) as compiled:
        firesteel.compile(recurrence)(*inputs(0)())
    assert str(compiled.value).splitlines()[:3] == str(eager.value).splitlines()[:3]


# Python's own loops, which become regions over a length that is marked as dynamic


def sequence(length, *shapes, requires_grad=True):
    def make():
        x, *others = randn((length, 4), *shapes, requires_grad=requires_grad)()
        firesteel.mark_dynamic(x, 0)
        return [x, *others]

    return make


def check_rolled(program, *makers, **options):
    with logs.captured("post_grad_graphs") as texts:
        check(program, *makers, **options)
    assert "loop(" in texts[0]
    return texts


def test_an_infinite_derivative_that_eager_never_takes_does_no_harm():
    def program(x, h):
        total, h = h.sum(), h.abs()
        for t in range(len(x)):
            total = total + (h * x[t]).sum()
            h = (h * (len(x) - 1 - t)).sqrt()  # of zero, in the last turn
        return total

    check_rolled(program, sequence(4, (4,)), sequence(6, (4,)))


def test_an_operand_behind_an_unused_result_gets_no_gradient():
    def program(x, w):
        a, b = x[0] * 1, x[1] * 1
        for row in x:
            a, b = a.sin() + row, b * w
        return a, b

    def scenario(function):
        x, w = sequence(5, (4,))()
        function(x, w)[0].sum().backward()
        return x.grad, w.grad

    same(scenario, program)


def test_a_loop_stores_only_the_rows_of_an_input_that_it_writes():
    def program(x, out):
        for t in range(len(x)):
            out[t + 1] = out[t] * x[t]

    (text,) = check_rolled(program, sequence(4, (9, 4), requires_grad=False), sequence(7, (9, 4), requires_grad=False))
    assert "updated(" in text


def by_index(x, out, rows):
    for t in range(len(x)):
        out[rows[:2] + t] = x[t, 0] + out[rows[2:] + t]


def by_mask(x, out, rows):
    for row in x:
        out.masked_fill_((torch.arange(12) == rows[1])[:, None, None], row[0])


def by_window(x, out, rows):
    for t in range(len(x)):
        out[t : t + 2] += x[t, 0]


def by_part_of_a_row(x, out, rows):
    for t in range(len(x)):
        out[t, -1] = out[t, 0] + x[t, 0]


def by_inner_loop(x, out, rows):
    for row in x:
        for t in range(len(x)):
            out[t] += row[0]


@pytest.mark.parametrize("has_history", [False, *slow(True)])
@pytest.mark.parametrize("program", [by_index, by_part_of_a_row, *slow(by_mask, by_window, by_inner_loop)])
def test_a_loop_leaves_alone_the_elements_that_eager_does_not_write(program, has_history, tmp_path):
    """A page of a private map shows later changes to its file, unless the page has been written."""
    path, length = tmp_path / "pages", 24 * mmap.PAGESIZE

    def scenario(function):
        path.write_bytes(bytes(length))
        out = torch.from_file(str(path), size=length // 4, dtype=torch.float32).view(12, 2, -1).detach()
        (x,) = sequence(4, requires_grad=has_history)()
        with logs.captured("post_grad_graphs") as texts:
            function(x, out, torch.tensor([1, 5, 1, 7]))
        assert function is program or "loop(" in texts[0]
        with path.open("r+b") as file:
            file.write(torch.ones(length // 4).numpy().tobytes())
        return out.detach().clone(), has_history and torch.autograd.grad(out.square().mean(), x)

    same(scenario, program)


class TwoStreams(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

    def forward(self, a, b):
        for _ in range(3):
            a, b = self.left(a).tanh(), self.right(b).sin()
        return a, b


@pytest.mark.parametrize("is_stack", [False, *slow(True)])
def test_independent_results_can_be_differentiated_one_after_the_other(is_stack):
    layers = torch.nn.ModuleList(TwoStreams() for _ in range(7))

    def program(x, a, b):
        for each in layers if is_stack else x:
            a, b = each(a, b) if is_stack else ((a + each).tanh(), (b * each).sin())
        return a, b

    def scenario(function):
        x, a, b = sequence(5, (4,), (4,))()
        for each in function(x, a.exp(), b.exp()):
            each.sum().backward()
        return x.grad, a.grad, b.grad

    same(scenario, program)


def test_a_parameter_that_eager_does_not_save_may_change_before_the_backward_pass():
    def program(x, h, bias):
        for row in x:
            h = (h * row + bias).tanh()
        return h

    def scenario(function):
        x, h, bias = sequence(3, (4,), (4,))()
        last = function(x, h, bias)
        bias.detach().add_(1)
        batched = torch.autograd.grad(last, x, torch.eye(4), retain_graph=True, is_grads_batched=True)
        return batched, torch.autograd.grad(last.sum(), bias)

    same(scenario, program)


@pytest.mark.slow
def test_a_second_derivative_of_a_stack_outside_the_context_that_chose_its_attention():
    layers = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(4, 1, 8, 0.0) for _ in range(7)))

    def scenario(function):
        x = torch.randn(3, 2, 4, requires_grad=True)
        with sdpa_kernel(SDPBackend.MATH):
            y = function(x)
        (slope,) = torch.autograd.grad(y[..., 0].sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().mean() / 100, x)

    same(scenario, layers)


def test_a_write_shows_through_another_view_of_its_memory():
    def program(x, u):
        u = u * 1
        inner, left = u[1:], u[:-1]
        for row in x:
            inner += left.sin() * row
        return u

    check_rolled(program, sequence(4, (5,), requires_grad=False), sequence(7, (5,), requires_grad=False))


@pytest.mark.slow
def test_a_row_of_the_tensor_that_a_loop_fills_is_saved_alone():
    def program(x):
        out = torch.ones_like(x)
        for t in range(1, len(x)):
            out[t] = out[t - 1].clone().sin() * x[t]
        return out

    forward, *_ = check_rolled(program, sequence(6), sequence(9))
    assert not re.search(r"float32\[[^\]]*s\d+[^\]]*, s\d+, 4\]", forward), forward


@pytest.mark.slow
def test_a_loop_under_autocast_and_in_a_checkpoint():
    def layer(x, w):
        h = x[0].to(torch.bfloat16)
        with torch.autocast("cpu"):
            for row in x:
                h = (h @ w).tanh() + row.to(torch.bfloat16)
        return h.float()

    program = lambda x, w: checkpoint(layer, x, w / 4, use_reentrant=False)
    found, expected = (observe(each, sequence(5, (4, 4)))[1:] for each in (fast(program), program))
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0.03)


@pytest.mark.slow
def test_a_while_loop_that_never_runs_passes_gradients_on():
    program = lambda x, w: torch.while_loop(lambda x: x.sum() > 9, lambda x: (x * w.sigmoid(),), (x,))
    shifted = lambda shift: lambda: [(torch.randn(3) + shift).requires_grad_(), torch.randn(3, requires_grad=True)]

    def scenario(function):
        results = [(function(*given)[0], given) for given in (shifted(9)(), shifted(0)())]
        return [torch.autograd.grad(y.square().sum(), given, materialize_grads=True) for y, given in results]

    same(lambda function: scenario(plainly(program) if function is program else function), program)


@pytest.mark.slow
def test_batched_and_partial_passes_go_through_a_region():
    def scenario(function):
        h, xs, w = inputs(3)()
        last = function(h, xs, w)[0]
        batched = torch.autograd.grad(last, w, torch.randn(5, 2, 4), retain_graph=True, is_grads_batched=True)
        return batched, torch.autograd.grad(last.sum(), h)

    same(lambda function: scenario(plainly(recurrence) if function is recurrence else function), recurrence)


def test_a_cond_under_vmap_chooses_for_each_sample():
    program = lambda x: torch.vmap(lambda row: torch.cond(row.sum() > 0, torch.sin, torch.cos, (row,)))(x)
    check(program, randn((6, 3)), eager=lambda x: torch.where(x.sum(1, keepdim=True) > 0, x.sin(), x.cos()))


def test_a_check_in_a_body_outlasts_its_first_trace():
    def program(xs, w, limit):
        count = limit.item()

        def step(h, x):  # which is traced again once `h` needs gradients
            torch._check(count <= 3)
            return h * w + x, h * count

        return scan(step, torch.zeros(2), xs)

    forward, *_ = final_graphs(program, torch.randn(3, 2), torch.randn(2, requires_grad=True), torch.tensor(2))
    assert "_assert_scalar" in forward
