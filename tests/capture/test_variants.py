"""Variants that differ only in Python guards share their graph, and the limit counts each cause apart."""

import itertools
import warnings

import pytest
import torch
from capture_harness import counting, same
from tensor_harness import agree, agree_on

import firesteel

X = torch.linspace(-1, 1, 4)
TAGS = [f"tag{number}" for number in range(12)]


def tagged(x, tag, log):
    log[tag] = len(log)
    return {tag: (x * 2).sin()}


@pytest.mark.parametrize("dynamic", [None, True])
def test_variants_share_a_graph_and_do_not_reach_the_limit(dynamic):
    def scenario(compile):
        fast, log = compile(tagged), {}
        return [fast(torch.randn(3 + at * bool(dynamic)), tag, {}) for at, tag in enumerate(TAGS * 2)], log

    counts = agree(scenario, dynamic=dynamic, fullgraph=True)
    assert (counts["graphs"], counts["graphs_shared"], counts["segments_verified"]) == (1, 11, 12)
    counts = agree(scenario, dynamic=dynamic, fullgraph=True)  # nor do they when they come from the disk
    assert (counts["cache_hits"], counts["segments"]) == (12, 0)


@pytest.mark.parametrize(
    "program",
    [
        lambda x, first: x * (0.0 if first else -0.0) + (0.0 if first else -0.0),
        lambda x, first: x.long() * (1 if first else 1.0),
        lambda x, first: x.sin() if first else x.cos(),
        lambda x, first: x[None, :] * 2 if first else x[:, None] * 2,
        lambda x, first: (x + 1, x - 1)[:: 1 if first else -1],
        lambda x, first: torch.cond(x.sum() < 1, torch.sin if first else torch.cos, torch.neg, (x,)),
    ],
)
def test_graphs_that_differ_in_anything_are_not_shared(program):
    assert agree_on(program, (X, True), (X, False), backend="eager", fullgraph=True)["graphs"] == 2


def test_code_that_assumed_more_of_a_size_is_not_shared():
    def program(x, clamps):
        if clamps:
            torch._check(len(x) > 5)
        return x[:4] * 2

    calls = [(torch.randn(9), True), (torch.randn(9), False), (torch.randn(3), False), (torch.randn(4), False)]
    agree_on(program, *calls, dynamic=True, fullgraph=True)


def test_a_shared_graph_trains_and_writes():
    def step(x, total, tag):
        total += x.detach()
        return {tag: x.square().sum()}

    def scenario(compile):
        fast, total, x = compile(step), torch.zeros(4), X.clone().requires_grad_()
        losses = [fast(x, total, tag)[tag] for tag in TAGS[:3] * 2]  # each borrows while the backward is unchecked
        return [torch.autograd.grad(loss, x) for loss in losses], total

    counts = agree(scenario, fullgraph=True)
    assert (counts["graphs"], counts["graphs_shared"]) == (1, 2)


def test_each_cause_has_its_own_limit():
    def program(x, a, b, c):
        return (x.sin() if a else x) + (x.cos() if b else x) + (x.exp() if c else x)

    calls = [(X, *flags) for flags in itertools.product((False, True), repeat=3)]
    assert agree_on(program, *calls, backend="eager", fullgraph=True, recompile_limit=5)["graphs"] == 8


def test_shared_variants_have_a_limit_too():
    fast = firesteel.compile(tagged, backend="eager", recompile_limit=2)
    with counting() as counts, pytest.warns(firesteel.FiresteelWarning, match="tag was 'tag.' and is now 'tag8'"):
        for tag in TAGS:
            same(fast(X, tag, {}), tagged(X, tag, {}))
    assert (counts["graphs"], counts["segments"]) == (1, 8)


@pytest.mark.parametrize(
    ("program", "calls", "options", "words"),
    [
        (lambda x: -x, [(X[:n],) for n in (2, 3, 4)], {"dynamic": False}, r"x.shape was \(3,\).*out dynamic=False"),
        (lambda x: -x, [(X,), (X.double(),), (X.half(),)], {}, "is now torch.float16.*to one dtype"),
        (lambda xs: sum(xs[::-1]), [([X] * n,) for n in (1, 2, 3)], {}, r"len\(xs\).*length fixed"),
        (lambda x, f: f(x), [(X, f) for f in (torch.sin, torch.cos, torch.exp)], {}, "f was cos.*same object"),
        (lambda x, name: getattr(x, name)(), [(X, name) for name in ("sin", "cos", "exp")], {}, "'exp'.*disable"),
    ],
)
def test_the_warning_says_what_to_change(program, calls, options, words):
    fast = firesteel.compile(program, backend="eager", recompile_limit=2, **options)
    with warnings.catch_warnings(action="error"):
        for call in calls[:2]:
            fast(*call)
    with pytest.warns(firesteel.FiresteelWarning, match=f"(?s){words}.*or raise recompile_limit"):
        same(fast(*calls[2]), program(*calls[2]))
