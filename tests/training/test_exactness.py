"""Second derivatives, partial passes and changes between the passes, each against eager."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from graph.graph_harness import compiling, fast, leaves, same
from torch.autograd import Function, forward_ad, grad
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.runtime.autograd import node as runtime


def fails(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except RuntimeError as error:
        return torch.tensor([word in str(error) for word in ("second time", "inplace operation")])
    return torch.zeros(2, dtype=torch.bool)


class Cube(Function):
    """Saves an operand, its result, and a second result that only a second derivative reaches."""

    @staticmethod
    def forward(ctx, x):
        square = x * x
        ctx.save_for_backward(x, square)
        return square * x, square

    @staticmethod
    def backward(ctx, of_cube, of_square):
        x, square = ctx.saved_tensors
        return (3 * square * of_cube + 2 * x * of_square).clamp(-5, 5)


class Kept(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.x.cos()


def written(x, w):
    hidden = x @ w
    hidden[1:].mul_(x[:3]).sin_()
    hidden.t_().tanh_()
    return hidden, hidden.square().sum()


def attended(x, w):
    scores = ((x @ w)[None] @ x.t()[None] * 0.5).softmax(-1)
    mixed = (scores @ w[None]).tanh()
    return mixed, F.silu(mixed).sum()


def branching(x, w):
    cond = torch.cond if torch.compiler.is_compiling() else lambda _, taken, other, operands: taken(*operands)
    hidden = cond(x.sum() > -100, lambda x, w: (x @ w).sin(), lambda x, w: x * w, (x.tanh(), w))
    return hidden, hidden.square().sum()


def scored(make):
    def program(x, w):
        hidden = make(x, w)
        return hidden, (hidden * x).square().sum()

    return program


PROGRAMS = {
    "result_saved": scored(lambda x, w: F.layer_norm(F.dropout(x @ w, 0.3), (4,), w[0], w[1]).tanh()),
    "other_formula": scored(lambda x, w: torch.linalg.solve(w + 4 * torch.eye(4), F.mish(x)).norm(dim=0)),
    "custom_saves": scored(lambda x, w: Cube.apply(x @ w * 0.3)[0] + 1),
    "custom_keeps": scored(lambda x, w: Kept.apply(x @ w) + 1),
    "checkpoint": scored(lambda x, w: checkpoint(lambda x: F.dropout(x @ w, 0.3).tanh(), x, use_reentrant=False)),
    "written": written,
    "attended": attended,
    "branching": branching,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_higher_derivatives_pass_through_an_output(name):
    def scenario(function):
        x, w = leaves((4, 4), (4, 4))()
        hidden, score = function(x * 1, w)
        (slope,) = grad(score, x, create_graph=True)
        at_hidden = grad(slope.square().sum(), hidden, retain_graph=True)
        hidden.register_hook(lambda gradient: gradient.tanh())
        (curvature,) = grad(score + slope.square().mean(), w, create_graph=True)
        hidden.retain_grad()
        curvature.sin().sum().backward()
        return slope, at_hidden, curvature, hidden.grad, x.grad, w.grad, torch.rand(1)

    def in_doubles(function):
        torch.set_default_dtype(torch.float64)
        try:
            return scenario(function)
        finally:
            torch.set_default_dtype(torch.float32)

    same(in_doubles, PROGRAMS[name])


@pytest.mark.slow
def test_second_derivatives_for_all_sizes():
    def scenario(function):
        seen = []
        for rows in (3, 5):
            x, w = leaves((rows, 4), (4, 4))()
            (slope,) = grad(function(x, w, 0.1 * rows), x, create_graph=True)
            seen.append(grad(slope.square().sum(), w))
        return seen

    same(scenario, lambda x, w, scale: ((x @ w).flatten()[1:] * scale).tanh().mean(), dynamic=True)


CALLS = []


@torch.library.custom_op("exactness_tests::twisted", mutates_args=())
def twisted(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(x.shape)
    return x.sin()


twisted.register_fake(torch.empty_like)
twisted.register_autograd(
    lambda ctx, gradient: gradient * twisted(ctx.saved_tensors[0]),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0] + torch.pi / 2),
)


def test_a_custom_operator_runs_as_often_as_in_eager():
    def scenario(function):
        CALLS.clear()
        x, w = leaves((3,), (3,))()
        score = function(x, w)
        aside = grad(score, w, retain_graph=True)
        (slope,) = grad(score, x, create_graph=True)
        (score + slope.square().sum()).backward()
        return aside, slope, x.grad, len(CALLS)

    same(scenario, lambda x, w: twisted(x * 2).square().sum() + w.exp().sum())


class Twisted(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: twisted(gradient))


def hooked(x):
    x.register_hook(twisted)
    return x


@pytest.mark.parametrize("custom", [twisted, Twisted.apply, hooked])
def test_a_backward_graph_that_fails_a_screen_repeats_no_custom_operator(custom):
    def scenario(function):
        x, w = leaves((1, 2, 5), (2, 2, 3))()
        grad(function(x, w).sum(), x)
        w.data[0, 0, 0] = torch.inf
        CALLS.clear()
        return grad(function(x, w).sum(), x)[0].nan_to_num(7.0), len(CALLS)

    def program(x, w):
        return custom(torch.conv1d(x, w).clamp(-9, 9) + (torch.compiler.is_compiling() and 0))

    same(scenario, program, fullgraph=False)


def two_branches(x, a, b):
    return (x @ a).tanh().sum() + (x.sin() @ b).square().sum()


@pytest.mark.parametrize("retained", [False, True])
def test_a_branch_does_not_mind_that_another_was_stepped(retained):
    def scenario(function):
        x, a, b = torch.randn(3, 4), *leaves((4, 4), (4, 4))()
        loss = function(x, a, b)
        first = grad(loss, a, retain_graph=retained)
        with torch.no_grad():
            a.sub_(first[0])
        return first, grad(loss, b), fails(grad, loss, a), fails(grad, loss, b), fails(loss.backward)

    same(scenario, lambda x, a, b: (a @ a).tanh().sum() + (x.sin() @ b).square().sum())


def test_each_branch_frees_what_it_saved():
    x, a, b = torch.randn(3, 4), *leaves((4, 4), (4, 4))()
    packed, compiled = [], fast(two_branches)

    def pack(tensor):
        packed.append(weakref.ref(tensor.untyped_storage()))
        return tensor.detach()

    with compiling():
        compiled(x.clone(), a, b)
    gc.disable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            loss = compiled(x, a, b)
        del x
        alive = [sum(each() is not None for each in packed)]
        for weight in (a, b):
            grad(loss, weight)
            alive.append(sum(each() is not None for each in packed))
    finally:
        gc.enable()
    assert alive[0] > alive[1] > alive[2] == 0


def test_a_pass_that_leaves_no_branch_is_compiled(monkeypatch):
    monkeypatch.setattr(runtime, "EagerGraph", type("Unused", (), {}))
    same(lambda f: grad(f(x := leaves((3, 4))()[0], *leaves((4, 4), (4, 4))()), x), two_branches)


def test_a_second_pass_fails_where_eager_saved_only_a_number():
    def scenario(function):
        y = function(*leaves((3,))())
        return fails(y.backward), fails(y.backward)

    same(scenario, lambda x: (x * 2).sum())


@pytest.mark.parametrize("verify", ["never", "first"])
@pytest.mark.parametrize("change", ["assigned", "written"])
def test_data_that_changes_between_the_passes(change, verify):
    def program(x, itself, viewed, both, scale):
        hidden = F.linear(F.linear(x @ itself, viewed) @ both, both).tanh()
        return hidden, (hidden * scale).sin().cos().sum() + (scale.sin() * scale.cos()).sum()

    def scenario(function):
        seen = []
        for create_graph, first in ((False, 0), (False, 4), (False, 5), (True, 0)):
            inputs = [(each / 2).requires_grad_() for each in map(torch.randn, [(4, 4)] * 4 + [(4,)])]
            hidden, score = function(*inputs)
            for each in (*inputs, hidden)[first:]:
                if change == "assigned":
                    each.data = each.data * 0.5
                else:
                    each.data.mul_(0.5)
            seen.append(grad(score, inputs, create_graph=create_graph))
        return seen

    same(scenario, program, verify=verify)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gradients_have_eagers_strides(dynamic):
    def program(x, w, a, b):
        return (x * 2 + w).sin(), torch.cat([a, b], 1).exp() + b.new_ones(()), x.sum(0)

    def scenario(function):
        seen = []
        for rows in (3, 3, 5):
            inputs = leaves((rows, 4), (rows, 4), (rows, 2), (rows, 2))()
            wavy, joined, total = function(*inputs)
            for given in (torch.randn(4, rows).t(), torch.randn(4).expand(rows, 4)):
                seen += grad(wavy, inputs[:2], given, retain_graph=True)
            seen += grad(total, inputs[0], torch.randn(4), retain_graph=True)
            seen += grad(joined, inputs[2:], torch.randn(rows, 4)) if rows == 3 else ()
        return seen, [each.stride() for each in seen]

    same(scenario, program, dynamic=dynamic)


@pytest.mark.parametrize("how", ["returned", "global", "context"])
def test_a_list_that_forward_makes_and_hands_out(how):
    outside = {}

    class Counted(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.items = [1]
            if how != "returned":
                outside["it"] = ctx if how == "context" else ctx.items
            return x * 2, ctx.items if how == "returned" else None

        @staticmethod
        def backward(ctx, gradient, _):
            return gradient * len(ctx.items)

    def scenario(function):
        (x,) = leaves((3,))()
        y, items = function(x)
        (items or getattr(outside["it"], "items", outside["it"])).append(2)
        return grad(y.sum(), x)

    same(scenario, lambda x: Counted.apply(x.sin()))


def test_a_checkpoint_that_draws_nothing_need_not_keep_the_random_state():
    block = lambda x: F.dropout(x.sin(), 0.5, training=False).exp()
    program = lambda x: checkpoint(block, x.cos(), use_reentrant=False, preserve_rng_state=False).sum()
    same(lambda function: grad(function(x := leaves((3,))()[0]), x), program)
    assert firesteel.stats()["graphs"] == 1


def test_gradients_under_vmap():
    def scenario(function):
        x, w = leaves((4,), (4, 4))()
        y = function(x, w)
        return torch.vmap(lambda row: grad(y, x, row, retain_graph=True)[0])(torch.eye(4))

    same(scenario, lambda x, w: (w @ x).tanh())


def test_a_view_on_a_context_follows_a_write_to_the_output():
    class Scaled(Function):
        @staticmethod
        def forward(ctx, x, scales):
            ctx.scale = scales[1:]
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.scale, None

    def scenario(function):
        y, scales = function(x := leaves((3,))()[0])
        scales.mul_(3)
        return grad(y.sum(), x)

    same(scenario, lambda x: (Scaled.apply(x, scales := torch.arange(4.0) + 1), scales))


def test_a_second_derivative_reaches_an_input_that_was_written():
    def scenario(function):
        hidden = (x := leaves((3,))()[0]) * 1
        (slope,) = grad(function(hidden), x, create_graph=True)
        return grad(slope.square().sum(), hidden)

    same(scenario, lambda hidden: hidden.tanh_().sum(), functional=False)


def test_a_backward_pass_under_forward_mode():
    def scenario(function):
        y = function(x := leaves((3,))()[0])
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(grad(y, x, forward_ad.make_dual(*torch.randn(2, 3)))[0]))

    same(scenario, lambda x: x.sin().exp())
