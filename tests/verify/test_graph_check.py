import math
import re
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import firesteel
from firesteel import FiresteelWarning, MismatchError
from firesteel.graph.optimize import attention_fusion
from firesteel.loops.ir.axes import dense
from firesteel.loops.lower.graph_lowering import HostCalls
from firesteel.loops.lowering import RULES
from firesteel.platform import current_platform
from firesteel.runtime.artifact import CompiledGraph
from firesteel.runtime.proxy import parts_of
from firesteel.verify import backward_check

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def fresh():
    firesteel.reset()
    torch.manual_seed(0)


@pytest.fixture
def lenient(monkeypatch):
    monkeypatch.setenv("FIRESTEEL_STRICT", "0")


@pytest.fixture
def bad_sine(monkeypatch):
    monkeypatch.setitem(RULES, aten.sin.default, RULES[aten.cos.default])


def harmless(module):
    return module


def sin_to_cos(module):
    for node in module.graph.find_nodes(op="call_function", target=aten.sin.default):
        node.target = aten.cos.default
    return module


def also_harmless(module):
    return module


def wave(x):
    y = (x * 2 + 1).tanh()
    z = y.sin()
    return (z * 3).exp().sum(0), y


def test_a_planted_pass_is_caught_and_it_alone_is_named():
    with pytest.raises(MismatchError) as caught:
        firesteel.compile(wave, passes=[harmless, sin_to_cos, also_harmless])(torch.randn(4, 5))
    text = str(caught.value)
    assert "the pass sin_to_cos, where it meets aten.sin, at" in text and "z = y.sin()" in text
    assert "harmless" not in text and "kernel" not in text and "outputs[0]" in text


def test_a_planted_kernel_fault_is_named(bad_sine):
    with pytest.raises(MismatchError, match=r"(?s)the kernel for aten.sin, at.*z = y.sin\(\)"):
        firesteel.compile(wave)(torch.randn(4, 5))


def test_the_user_gets_the_right_result_and_one_warning(bad_sine, lenient):
    def step(x, state):
        state.add_(x.sin() + torch.rand(5))
        return state * 2

    fast, x, results = firesteel.compile(step), torch.randn(5), []
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for function in (fast, step):
            torch.manual_seed(1)
            state = torch.ones(10)[::2]
            results.append([function(x, state) for _ in range(3)] + [state, torch.rand(1)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert [each.category for each in seen] == [FiresteelWarning] and seen[0].filename == __file__


def test_a_strict_mismatch_before_a_break_leaves_the_inputs_alone(bad_sine):
    state = torch.ones(5)
    with pytest.raises(MismatchError, match=r"inputs\[0\]"):
        firesteel.compile(lambda x: print(x.add_(x.sin() + torch.rand(5))))(state)
    assert state.eq(1).all() and state._version == 0


@pytest.mark.parametrize("planted", ["pass", "kernel"])
def test_the_backward_pass_is_checked(planted, request):
    def function(x):
        return x.cos().sum()  # its gradient has the sine

    if planted == "kernel":
        request.getfixturevalue("bad_sine")
    x = torch.randn(5, requires_grad=True)
    fast = firesteel.compile(function, passes=[sin_to_cos] * (planted == "pass"))
    fast(x)  # no backward pass follows this one
    loss = fast(x)
    with pytest.raises(MismatchError, match=rf"(?s)the {planted} .*aten.sin, in the backward pass of.*x.cos\(\)"):
        loss.backward()


def test_a_wrong_backward_pass_is_replaced(bad_sine, lenient):
    x, fast = torch.randn(5, requires_grad=True), firesteel.compile(lambda x: x.cos().sum())
    with pytest.warns(FiresteelWarning) as seen:
        gradients = [torch.autograd.grad(fast(x), x)[0] for _ in range(3)]
    torch.testing.assert_close(gradients, [-x.detach().sin()] * 3)
    assert len(seen) == 1


def test_a_stored_backward_pass_that_never_ran_is_not_used_unchecked(bad_sine):
    def function(x):
        return x.cos().sum()

    x = torch.randn(5, requires_grad=True)
    firesteel.compile(function)(x)
    firesteel.reset()
    fast = firesteel.compile(function)
    fast(x).backward()
    torch.testing.assert_close(x.grad, -x.detach().sin())
    assert firesteel.stats()["cache_hits"] == 1 and not firesteel.stats()["graphs"]
    with pytest.raises(MismatchError, match="the kernel for aten.sin,"):
        fast(x).backward()


@pytest.mark.parametrize("edit", [lambda x: x, lambda x: x.mul_(3), lambda x: x.data.mul_(3)])
def test_the_first_pass_through_a_stored_graph_has_eagers_gradients_and_effects(edit):
    def function(x, weight, mean):
        hidden = F.dropout(F.batch_norm((x + weight).exp(), mean, mean + 1, training=True))
        return hidden, hidden.tanh().sum(), (hidden * weight).sum()

    def observed(run):
        torch.manual_seed(0)
        x, weight, mean, hooked = torch.randn(4, 5), torch.randn(5, requires_grad=True), torch.zeros(5), []
        hidden, first, second = run(x, weight, mean)
        hidden.register_hook(hooked.append)
        edit(x)
        (first + second).backward()
        return weight.grad, mean, hooked, torch.rand(1)

    firesteel.compile(function)(torch.randn(4, 5), torch.randn(5, requires_grad=True), torch.zeros(5))
    firesteel.reset()
    torch.testing.assert_close(observed(firesteel.compile(function)), observed(function))
    assert firesteel.stats()["cache_hits"] == 1 and not firesteel.stats()["graphs"]


def in_a_branch(x):
    return torch.cond(x.sum() < 99, lambda x: (x * 2).sin() + 1, lambda x: x - 1, (x.exp(),)) * 3


def in_a_late_turn(x):
    def turn(i, x):
        return i + 1, torch.cond(i > 2, lambda x: (x * 2).sin() + 1, lambda x: x - 1, (x,))

    return torch.while_loop(lambda i, x: i < 5, turn, (torch.tensor(0), x))[1]


@pytest.mark.parametrize(("function", "planted"), [(in_a_branch, "pass"), (in_a_late_turn, "kernel")])
def test_the_search_enters_branches_and_loops(function, planted, request):
    if planted == "kernel":
        request.getfixturevalue("bad_sine")
    with pytest.raises(MismatchError, match=rf"(?s)at fault is the {planted} [^\n]* aten.sin, at.*\(x \* 2\).sin"):
        firesteel.compile(function, fullgraph=True, passes=[sin_to_cos] * (planted == "pass"))(torch.randn(5))


WARNING = {
    "python": lambda x: F.softmax(x * 2),
    "native": lambda x: x[:1].var(0),
    "left to ATen": lambda x: torch.range(0, 3) + x,
}


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"verify": "always"}, {"backend": "eager"}], ids=str)
@pytest.mark.parametrize("kind", WARNING)
def test_an_operator_warns_no_more_often_than_in_eager(kind, options):
    def counts(function):
        for _ in range(2):
            with warnings.catch_warnings(record=True) as seen:
                warnings.simplefilter("always")
                function(torch.randn(3, 4, requires_grad=True)).sum().backward()
            yield len(seen)

    first, second = counts(firesteel.compile(WARNING[kind], fullgraph=True, **options))
    assert list(counts(WARNING[kind])) == [1, 1] and first == 1 and second <= 1


@pytest.mark.parametrize("verify", ["first", "never"])
def test_an_operators_warning_can_be_made_an_error(verify):
    with warnings.catch_warnings(action="error", category=UserWarning), pytest.raises(UserWarning, match="Implicit"):
        firesteel.compile(WARNING["python"], verify=verify)(torch.randn(3, 4))


@pytest.mark.parametrize("runs_backward", [False, True])
def test_a_stored_graph_is_compiled_again_at_most_once(runs_backward):
    def function(x):
        return x.tanh().sum() * runs_backward

    x, graphs = torch.randn(5, requires_grad=True), []
    for turn in range(3):
        firesteel.reset()
        fast = firesteel.compile(function)
        for _ in range(3):
            loss = fast(x)
            if turn or runs_backward:
                loss.backward()
        graphs.append(firesteel.stats()["graphs"])
    assert graphs == [1, not runs_backward, 0]


def test_the_search_names_a_fault_in_fusing_gradients(monkeypatch):
    real = attention_fusion.fuse_gradients

    def swapped(builder, node, softmax, gradients):
        real(builder, node, softmax, gradients._replace(found={2: gradients.found[0]} if 0 in gradients.found else {}))

    monkeypatch.setattr(attention_fusion, "fuse_gradients", swapped)
    q, k = torch.randn(2, 4, 8, requires_grad=True), torch.randn(2, 4, 8)
    with pytest.raises(MismatchError, match="the pass fuse_attention_and_gradients"):
        firesteel.compile(lambda q, k: (q @ k.mT).softmax(-1) @ k)(q, k).sum().backward()


@pytest.mark.parametrize("verify", ["first", "always", "passes"])
def test_strides_are_compared(verify, monkeypatch):
    monkeypatch.setattr(HostCalls, "strides", lambda self, example, sizes: dense(sizes))
    with pytest.raises(MismatchError, match=r"outputs\[0\]: its strides are \(3, 1\), not \(1, 4\)"):
        firesteel.compile(lambda x: x.t() * 2, verify=verify)(torch.randn(3, 4))


def test_inputs_that_change_before_the_backward_pass_raise_no_alarm():
    x, weight = torch.randn(5), torch.randn(5, requires_grad=True)
    loss = firesteel.compile(lambda x, weight: (x + weight).exp().sum())(x, weight)
    expected = (x + weight).exp()
    x.data.mul_(3)
    torch.testing.assert_close(torch.autograd.grad(loss, weight)[0], expected)


calls = []


@torch.library.custom_op("checks::noted", mutates_args=["total"])
def noted(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    calls.append(x.clone())
    total += 1
    return x + len(calls) + torch.rand(())


noted.register_fake(lambda x, total: torch.empty_like(x))


@pytest.mark.parametrize("faulty", [False, True])
def test_no_effect_happens_twice(faulty, request):
    def function(x, total):
        return noted(x.sin(), total) * torch.rand(3)

    for fixture in ("bad_sine", "lenient") if faulty else ():
        request.getfixturevalue(fixture)
    x, results = torch.randn(3), []
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for each in (firesteel.compile(function), function):
            calls.clear()
            torch.manual_seed(1)
            results.append((each(x, total := torch.zeros(())), total, list(calls), torch.rand(1)))
    torch.testing.assert_close(*results)
    assert len(seen) == faulty and firesteel.stats()["graphs_verified"]


def test_a_custom_backward_runs_once():
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            calls.append(gradient)
            return gradient * 2

    calls.clear()
    x = torch.randn(3, requires_grad=True)
    firesteel.compile(lambda x: Counted.apply(x.exp()).tanh().sum())(x).backward()
    assert len(calls) == 1 and firesteel.stats()["backward_graphs_verified"] == 2


def logistic(x):
    x = x.sigmoid()
    for _ in range(40):
        x = 3.9 * x * (1 - x)
    return x


def near_ties(x):
    sums = x.sum(1) - x.flip(1).cumsum(1)[:, -1]  # zero but for rounding
    return (sums > 0).float() * 100 + x[:, 0], sums.argmax(), sums.topk(3).indices


ILL_CONDITIONED = {
    "cancellation": lambda x: (x + 1e4).square().mean(1) - (x + 1e4).mean(1).square(),
    "chaos": logistic,
    "near ties": near_ties,
    "sampling after ties": lambda x: x[torch.multinomial((x.sum(1) > x.flip(1).sum(1)) + 1e-9, 4)] * 2,
    "large angles": lambda x: (x.exp() * 1e7).sin(),
    "undefined values": lambda x: (torch.empty_like(x), x + 1),
    "16-bit sums": lambda x: sum(x.bfloat16().abs()[:, at] for at in range(300)),
    "16-bit overflow": lambda x: x.half().abs() * 6e4 / 6e4,
    "16-bit ties": lambda x: (x.bfloat16() * 1.1 + 0.3).tanh().argmax(1),
}


@pytest.mark.parametrize("program", ILL_CONDITIONED)
def test_ill_conditioned_programs_raise_no_alarm(program):
    firesteel.compile(ILL_CONDITIONED[program], fullgraph=True)(torch.randn(16, 300))
    assert firesteel.stats()["graphs_verified"] == 1


def test_a_fault_behind_near_ties_is_still_found(bad_sine):
    with pytest.raises(MismatchError, match="the kernel for aten.sin,"):
        firesteel.compile(lambda x: near_ties(x)[0].sin())(torch.randn(16, 300))


def test_a_fault_beside_a_mask_of_huge_numbers_is_found(bad_sine):
    with pytest.raises(MismatchError):
        firesteel.compile(lambda x: (x.sin() * 1e-6).masked_fill(x > 0, -1e30))(torch.randn(50))


def tanh_gelu(module):
    for node in module.graph.find_nodes(op="call_function", target=aten.gelu.default):
        node.kwargs = {"approximate": "tanh"}
    return module


def test_the_tolerance_can_be_set():
    x = torch.randn(100) * 2
    with pytest.raises(MismatchError, match="tanh_gelu"):
        firesteel.compile(F.gelu, passes=[tanh_gelu])(x)
    result = firesteel.compile(F.gelu, passes=[tanh_gelu], rtol=1e-2)(x)
    torch.testing.assert_close(result, F.gelu(x, approximate="tanh"))


def test_never_first_and_always(monkeypatch):
    monkeypatch.setitem(RULES, aten.relu.default, RULES[aten.abs.default])
    for verify, checks in (("never", 0), ("first", 1), ("always", 2)):
        firesteel.reset()
        fast = firesteel.compile(lambda x: x.relu(), verify=verify)
        fast(torch.rand(3)), fast(torch.rand(3))
        assert firesteel.stats()["graphs_verified"] == checks
    with pytest.raises(MismatchError):
        fast(-torch.rand(3))


def test_passes_finds_a_fault_that_a_later_pass_hides():
    def cos_to_sin(module):
        for node in module.graph.find_nodes(op="call_function", target=aten.cos.default):
            node.target = aten.sin.default
        return module

    x = torch.randn(4, 5)
    firesteel.compile(wave, passes=[sin_to_cos, cos_to_sin])(x)
    with pytest.raises(MismatchError, match="the pass sin_to_cos"):
        firesteel.compile(wave, passes=[sin_to_cos, cos_to_sin], verify="passes")(x)


def test_an_error_of_eager_is_no_mismatch():
    fast = firesteel.compile(lambda x, at: x[at] * 2)
    with pytest.raises(IndexError):
        fast(torch.ones(3), torch.tensor([5]))
    assert fast(torch.ones(3), torch.tensor([1])) == 2 and firesteel.stats()["graphs_verified"] == 1


def test_a_network_with_kinks_and_zero_gradients_raises_no_alarm():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.2))
    firesteel.compile(model)(torch.randn(4, 3, 16, 16)).square().mean().backward()
    assert firesteel.stats()["backward_graphs_verified"] == 1 and model[1].num_batches_tracked == 1


def test_symbolic_sizes_are_searched_too(bad_sine):
    with pytest.raises(MismatchError) as caught:
        firesteel.compile(lambda x: (x.flatten() / math.prod(x.shape)).sin().cumsum(0), dynamic=True)(torch.randn(4, 5))
    assert re.search("the kernel for aten.sin,", str(caught.value))


def test_the_reference_recomputes_the_forward_pass_in_sections(monkeypatch, bad_sine):
    def function(x):
        results = []
        for _ in range(6):
            x = F.dropout(x.tanh() * x.softmax(0), 0.1) + x
            results.append(x)
        return results[2], x.cos()

    monkeypatch.setattr(backward_check, "SECTION_BYTES", 64)
    early, late = firesteel.compile(function)(torch.randn(4, 8, requires_grad=True))
    early.sum().backward(retain_graph=True)
    assert firesteel.stats()["backward_graphs_verified"] == 1
    with pytest.raises(MismatchError, match="the kernel for aten.sin,"):
        late.sum().backward()


def test_a_graph_too_large_for_eager_runs_unchecked(monkeypatch):
    x = torch.rand(2000)
    monkeypatch.setattr(type(current_platform()), "physical_memory", lambda _: 4 << 20)
    torch.testing.assert_close(firesteel.compile(lambda x: (x[:, None] - x).amax(1))(x), x - x.min())
    assert firesteel.stats()["graphs"] == 1 and not firesteel.stats()["graphs_verified"]


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_faults_are_found_in_other_modes(mode, bad_sine):
    def function(x, cache, at):
        cache[at] = F.dropout(F.linear(x, x), 0.5).float().sin()

    with mode(), pytest.raises(MismatchError, match="the kernel for aten.sin,"):
        firesteel.compile(function)(torch.randn(2, 3), torch.zeros(5, 2), torch.tensor([1, 3]))


def test_gradients_that_are_all_rounding_error_pass_and_still_show_a_fault(request):
    def program(x, w):
        return F.layer_norm((x @ w).cos(), (8,)).sum()  # constant, so both gradients are exactly zero

    x, w = torch.randn(5, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)
    firesteel.compile(program)(x, w).backward()
    assert firesteel.stats()["results_in_doubt"] and firesteel.stats()["backward_graphs_verified"] == 1
    request.getfixturevalue("bad_sine")
    firesteel.reset()
    with pytest.raises(MismatchError, match="aten.sin, in the backward pass"):
        firesteel.compile(program, name="another")(x, w).backward()


def test_a_random_training_graph_that_raises_on_a_checked_call_gives_eagers_error():
    fast = firesteel.compile(lambda x, index: F.dropout(x)[index].sum())
    x = torch.randn(4, requires_grad=True)
    fast(x, torch.tensor([1]))  # with no backward pass, so the next call is still being watched for one
    with pytest.raises(IndexError):
        fast(x, torch.tensor([9]))
    assert "Sum" not in fast(x, torch.tensor([2])).grad_fn.name()


def test_a_verified_segment_calls_its_compiled_code_directly():
    fast, x = firesteel.compile(lambda x: x.sin() * x), torch.randn(4, requires_grad=True)
    loss = fast(x).sum()
    (segment,) = parts_of(fast)[1].entry.segments
    assert segment.namespace["graph"] is not segment.graph.run
    loss.backward()
    assert segment.namespace["graph"] is segment.graph.run and type(segment.graph) is CompiledGraph
    assert segment.run.__globals__ is segment.namespace
