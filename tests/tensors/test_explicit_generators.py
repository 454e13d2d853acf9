"""A `torch.Generator` is an input of the graph, wherever the program gets it from."""

import pytest
import torch
from tensor_harness import agree
from torch import nn
from torch.utils.checkpoint import checkpoint

import firesteel

GLOBAL = torch.Generator()


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def noisy(x, one, other):
    x = x + torch.randn(x.shape, generator=one) * torch.rand(x.shape) + torch.randint(9, x.shape, generator=other)
    mask = torch.empty_like(x).bernoulli_(0.5, generator=one)
    return x * mask + torch.rand(x.shape, generator=GLOBAL), torch.randperm(7, generator=other, device=other.device)


def assert_compiled(counts, graphs=1):
    assert (counts["graphs"], counts["graphs_run_as_captured"], counts["kernels"] > 0) == (graphs, 0, True)


def test_one_graph_serves_all_generators():
    def scenario(compile):
        fast, seen = compile(noisy), []
        GLOBAL.manual_seed(1)
        same = seeded(9)
        for pair in [(seeded(2), seeded(3)), (seeded(4), seeded(5)), (same, same), (torch.default_generator, GLOBAL)]:
            seen += fast(torch.ones(100), *pair), [each.get_state() for each in pair]
        return seen, torch.get_rng_state()

    assert_compiled(agree(scenario, fullgraph=True))


def test_the_graph_is_stored():
    firesteel.reset()
    firesteel.compile(noisy, fullgraph=True)(torch.ones(100), seeded(0), seeded(1))
    scenario = lambda compile: (GLOBAL.manual_seed(1), compile(noisy)(torch.ones(100), seeded(2), seeded(3)))[1]
    assert agree(scenario, fullgraph=True)["graphs"] == 0


class Jitter(nn.Linear):
    def __init__(self, seed):
        super().__init__(8, 8)
        self.generator = seeded(seed)

    def forward(self, x):
        return torch.normal(super().forward(x), 0.5, generator=self.generator).tanh() * x


def test_each_layer_draws_from_its_own_in_training():
    def scenario(compile):
        model = nn.Sequential(*map(Jitter, range(6)))
        fast, seen = compile(model), []
        for turn in range(2):
            x = torch.ones(16, 8, requires_grad=True)
            seen.append(torch.autograd.grad(fast(x).sum(), x, create_graph=bool(turn)))
            model[3].generator = seeded(77)
        return seen, [each.generator.get_state() for each in model]

    assert agree(scenario, fullgraph=True)["graphs_run_as_captured"] == 0


def test_a_long_loop_stays_a_loop():
    def walk(x, generator):
        for _ in range(300):
            x = x * 0.5 + torch.randn(x.shape, generator=generator)
        return x

    scenario = lambda compile: [(fast := compile(walk))(torch.ones(80), seeded(0)), fast(torch.ones(80), seeded(1))]
    assert_compiled(counts := agree(scenario, fullgraph=True))
    assert counts["kernels"] < 5


@pytest.mark.parametrize("backend", [None, "eager"])
def test_a_failed_call_draws_as_much_as_eager(backend):
    def scenario(compile):
        fast, generator = compile(lambda x, at, g: (x + torch.rand(100, generator=g))[at]), seeded(0)
        for _ in range(2):
            fast(torch.ones(100), torch.tensor([1]), seeded(1))
        with pytest.raises(IndexError):
            fast(torch.ones(100), torch.tensor([100]), generator)
        return generator.get_state()

    assert agree(scenario, backend=backend)["reruns"] == 1


def test_a_checkpoint_draws_again_as_in_eager():
    def scenario(compile):
        generator, x = seeded(0), torch.ones(8, requires_grad=True)
        layer = lambda each: (each * torch.rand(8, generator=generator)).sin()
        compile(lambda each: checkpoint(layer, each * 2, use_reentrant=False))(x).sum().backward()
        return x.grad, generator.get_state()

    agree(scenario)


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, generator):
        ctx.generator = generator
        return x + 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.rand(gradient.shape, generator=ctx.generator), None


def test_a_custom_backward_draws_from_the_generator_that_its_call_was_given():
    def scenario(compile):
        fast, seen = compile(lambda x, generator: NoisyGradient.apply(x * 2, generator).sin()), []
        for generator in seeded(0), seeded(1):
            x = torch.ones(8, requires_grad=True)
            seen += torch.autograd.grad(fast(x, generator).sum(), x), generator.get_state()
        return seen

    assert_compiled(agree(scenario, fullgraph=True))
