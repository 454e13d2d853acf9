"""A first call leaves what later calls leave: in generators, in the program's objects, and in autograd."""

import types

import pytest
import torch

import firesteel


@pytest.mark.parametrize("backend", [None, "eager"])
def test_a_generator_of_the_users_is_drawn_from_once(backend):
    def draws(compile):
        generator = torch.Generator().manual_seed(1)
        noisy = compile(lambda x: x + torch.randn(4, generator=generator) + x.clone().uniform_(generator=generator))
        return [noisy(torch.zeros(4)) for _ in range(3)], generator.get_state()

    firesteel.reset()
    torch.testing.assert_close(draws(firesteel.compile(backend=backend)), draws(lambda function: function))
    assert firesteel.stats()["segments_verified"] == 1


@pytest.mark.parametrize("backend", [None, "eager"])
def test_a_result_that_is_compiling_explains_comes_with_its_own_effects_and_history(backend):
    state, weight = types.SimpleNamespace(calls=0), torch.ones(3, requires_grad=True)

    @firesteel.compile(backend=backend)
    def step(x):
        state.calls += 1
        state.last = x * weight
        return state.last, torch.compiler.is_compiling()

    for calls in (1, 2, 3):
        result, was_compiling = step(torch.ones(3))
        assert (result is state.last, was_compiling, state.calls) == (True, True, calls)
        result.sum().backward()
        assert weight.grad.tolist() == [calls] * 3
