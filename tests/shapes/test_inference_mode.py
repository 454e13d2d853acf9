"""`no_grad` and `inference_mode` share code, and each keeps its own rules."""

import itertools

import pytest
import torch
from tensor_harness import agree

import firesteel

MODES = (torch.no_grad, torch.inference_mode)
WEIGHT = torch.nn.Parameter(torch.ones(3, 3))


def facts(tensor):
    return tensor.clone(), tensor.is_inference(), tensor.requires_grad


def reads(x):
    return (x @ WEIGHT).relu(), x[1:], WEIGHT.t(), x.detach(), torch.tensor([1.0, 2.0])


def writes(x):
    x[0] += 1
    return x * 2, x[1]


def writes_unseen(x):
    x.data.mul_(2)
    return (x + 1,)


@pytest.mark.parametrize("order", [MODES, MODES[::-1]], ids=["no_grad first", "inference_mode first"])
@pytest.mark.parametrize("program", [reads, writes, writes_unseen])
def test_one_graph_serves_both_modes_and_both_kinds_of_tensor(program, order):
    def scenario(compile):
        fast, seen = compile(program), []
        for mode, made_in in itertools.product(order * 2, order):
            with made_in():
                x = torch.arange(6.0).view(2, 3).clone()
            with mode():
                try:
                    results = fast(x)
                except RuntimeError as error:
                    seen.append(str(error))
                    continue
            seen.append([facts(each) for each in (*results, x)] + [x.is_inference() or x._version > 0])
        return seen

    assert agree(scenario, fullgraph=True)["graphs"] == 1


def test_a_large_result_is_of_the_mode_of_its_call():
    fast, x = firesteel.compile(lambda x: x + 1), torch.ones(1 << 17)
    for mode in MODES * 3:
        with mode():
            assert fast(x).is_inference() == (mode is torch.inference_mode)


def asks(x):
    return x + torch.is_inference_mode_enabled() + 2 * (x + 1).is_inference()


def records(x):
    with torch.enable_grad():
        return x @ WEIGHT


@pytest.mark.parametrize("program", [asks, records])
def test_a_program_that_can_tell_the_modes_apart_gets_code_for_each(program):
    def scenario(compile):
        fast, x = compile(program), torch.ones(3)
        return [facts(mode()(fast)(x)) for mode in MODES * 2]

    assert agree(scenario)["graphs"] == 2
