"""Programs that meet the corners of autograd: second derivatives, partial passes, and changes between the passes."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

CALLS = range(3)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 1)

    def forward(self, x):
        features = self.body(x).tanh()
        return features, self.head(features)


def outcome(fn, *args):
    """The result of a call, or the name of the built-in exception class that would catch it."""
    try:
        return fn(*args)
    except Exception as error:
        return next(cls.__name__ for cls in type(error).__mro__ if cls.__module__ == "builtins")


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def gradients(module):
    """Takes the gradients that a module has gathered."""
    found = [None if p.grad is None else p.grad.clone() for p in module.parameters()]
    module.zero_grad()
    return found


def case_gradient_penalty_with_l1_loss(compile):
    """An L1 loss of a compiled model is differentiated twice."""
    model, seen = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)), []
    f = compile(model)
    for _ in range(4):
        x = torch.randn(3, 4, requires_grad=True)
        (slope,) = torch.autograd.grad(f(x).abs().sum(), x, create_graph=True)
        seen += torch.autograd.grad(slope.square().sum(), model[0].weight)
    return seen


def case_hook_sees_gradient_penalty(compile):
    """A hook reverses the gradient of returned features, and the loss has a gradient penalty."""
    model = Critic()
    f, seen = compile(model), []
    for _ in range(3):
        x = torch.randn(5, 4, requires_grad=True)
        features, score = f(x)
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        features.register_hook(lambda gradient: -gradient)
        model.zero_grad()
        (score.mean() + 10 * slope.square().sum()).backward()
        seen.append(model.body.weight.grad.clone())
    return seen


def case_gradient_penalty_through_math_attention(compile):
    """Attention that ran under the math kernel can be differentiated twice after that block has been left."""
    critic = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    f, seen = compile(critic), []
    for _ in CALLS:
        x = leaf(2, 5, 16)
        with sdpa_kernel(SDPBackend.MATH):
            score = f(x)[..., 0].sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        slope.square().sum().backward()
        seen.append(gradients(critic))
    return seen


def case_custom_backward_reads_a_list_filled_later(compile):
    """A custom function's `backward` sees what the program put into a shared list after `forward` ran."""

    class Rescaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, blocks):
            ctx.blocks = blocks
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient / len(ctx.blocks), None

    def program(x):
        blocks = []
        for depth in range(3):
            blocks.append(depth)
            x = Rescaled.apply(x, blocks).tanh()
        return x.sum()

    f, seen = compile(program), []
    for _ in CALLS:
        x = leaf(5)
        seen.append(torch.autograd.grad(f(x), x))
    return seen


def case_tensor_kept_on_the_context_changes_later(compile):
    """A tensor that is kept as an attribute of the context is read by `backward` as it then is."""

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.scale = scale
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.scale, None

    def program(x, given):
        scale = torch.ones(())
        y = Scaled.apply(Scaled.apply(x, scale), given).sin()
        scale.copy_(y.detach().abs().mean())
        return y.sum()

    f, seen = compile(program), []
    for _ in CALLS:
        x, given = leaf(5), torch.ones(())
        loss = f(x, given)
        given.mul_(3)
        seen.append(torch.autograd.grad(loss, x))
    return seen


def case_weights_restored_through_data_before_backward(compile):
    """Weights that get other `.data` between the two passes are read by the backward pass as eager reads them."""
    layer = nn.Linear(4, 3, bias=False)
    f, seen = compile(lambda x: layer(x).tanh().sum(), fullgraph=True), []
    for swap in (False, True, True, True):
        x, full = leaf(2, 4), layer.weight.data
        if swap:
            layer.weight.data = full.sign()
        loss = f(x)
        layer.weight.data = full
        loss.backward()
        seen.append((x.grad, gradients(layer)))
    return seen


def case_two_branches_differentiated_in_turn(compile):
    """Two branches that are only added up can be differentiated one after the other with no graph retained."""
    actor, critic = nn.Linear(4, 2), nn.Linear(4, 1)
    f, seen = compile(lambda x: actor(x).tanh().sum() + critic(x).square().sum(), fullgraph=True), []
    for _ in CALLS:
        loss = f(torch.randn(5, 4))
        seen.append([torch.autograd.grad(loss, list(part.parameters())) for part in (actor, critic)])
    return seen


def case_forces_train_an_energy_model(compile):
    """A loss on forces, which are gradients of the energy, trains the weights, and hooks see all of it."""
    body, head = nn.Linear(3, 6), nn.Linear(6, 1)

    def program(positions):
        features = body(positions).tanh()
        return features, head(features.square()).sum()

    f, seen = compile(program, fullgraph=True), []
    for _ in CALLS:
        positions = leaf(5, 3)
        features, energy = f(positions)
        (forces,) = torch.autograd.grad(energy, positions, create_graph=True)
        features.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        (energy + forces.square().sum()).backward()
        seen.append((forces, gradients(body)))
    return seen


def case_penalty_after_a_counter_is_stepped(compile):
    """A second derivative does not mind that a tensor which was only added has been changed since."""
    offset, seen = torch.zeros(4), []
    f = compile(lambda x: (x + offset).sin().sum(), fullgraph=True)
    for _ in CALLS:
        x = leaf(4)
        score = f(x)
        offset.add_(0.1)
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        seen.append(torch.autograd.grad(slope.square().sum(), x))
    return seen


def case_checkpoint_that_does_not_keep_the_random_state(compile):
    """A checkpoint that is told not to keep the random state draws again, and moves the stream on."""
    block = lambda x: F.dropout(x.sin(), 0.5).exp()
    f, seen = compile(lambda x: checkpoint(block, x, use_reentrant=False, preserve_rng_state=False).sum()), []
    for _ in CALLS:
        x = leaf(12)
        seen.append((torch.autograd.grad(f(x), x), torch.rand(2)))
    return seen


def case_jacobian_for_each_sample_is_one_graph(compile):
    """The Jacobian of a small network for each sample of a batch is captured whole."""
    w = torch.randn(3, 4)
    f = compile(torch.vmap(torch.func.jacrev(lambda x: (x @ w).tanh())), fullgraph=True)
    return [f(torch.randn(5, 3)) for _ in CALLS]
