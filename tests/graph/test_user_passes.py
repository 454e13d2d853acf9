"""A user's passes, and the tools for writing them."""

import logging

import pytest
import torch
from graph_harness import compile_and_run, lines_with, same_as_eager
from torch import fx, nn
from torch.nn import functional as F

import firesteel
from firesteel import FiresteelWarning, MismatchError, passes
from firesteel.errors import OptionError

aten = torch.ops.aten


def traced():
    torch.manual_seed(0)
    return fx.symbolic_trace(nn.Sequential(nn.Linear(4, 6), nn.Tanh())), [torch.randn(2, 4)]


def appending(function, *args):
    def append(module):
        end = module.graph.output_node()
        with module.graph.inserting_before(end):
            end.args = (module.graph.call_function(function, (end.args[0], *args)),)
        return module

    return append


def test_shapes_are_fresh_before_each_pass():
    shapes = []

    def look(module):
        shapes.append(tuple(module.graph.output_node().args[0].meta["val"].shape))
        return module

    result = passes.chain(look, passes.chain(appending(torch.t), look))(*(given := traced()))
    assert shapes == [(2, 6), (6, 2)] and result(*given[1]).shape == (6, 2)


def test_checked_takes_functions_and_methods():
    class Rewriter:
        @passes.checked(rtol=1e-3)
        def scale(self, module, factor):
            return appending(torch.mul, factor)(module)

    passes.chain(passes.checked(appending(torch.mul, 1.0)), lambda module: Rewriter().scale(module, 1.0001))(*traced())
    with pytest.raises(MismatchError, match=r"(?s)The pass scale changed.*output: 12 of 12"):
        passes.chain(lambda module: Rewriter().scale(module, factor=1.1))(*traced())


def test_relaxed_warns_inside_its_multiple_and_fails_beyond():
    shifting = lambda by: passes.chain(passes.checked(appending(torch.add, by), rtol=0, atol=0.01))
    with passes.relaxed(5):
        with pytest.warns(FiresteelWarning, match="3 times the tolerance"):
            shifting(0.03)(*traced())
        with pytest.raises(MismatchError):
            shifting(0.06)(*traced())
    with pytest.raises(MismatchError):
        shifting(0.03)(*traced())


def test_a_batch_size_that_was_built_in_is_caught():
    passes.chain(passes.checked_at_batch_size(appending(torch.reshape, (-1, 6))))(*traced())
    with pytest.raises(MismatchError, match="at batch size 5"):
        passes.chain(passes.checked_at_batch_size(appending(torch.reshape, (2, -1)), size=5))(*traced())


def test_logged_and_timed(caplog):
    with caplog.at_level(logging.INFO, "firesteel.passes"):
        passes.chain(passes.logged(lambda module: module), passes.timed(passes.logged(appending(torch.neg))))(*traced())
    idle, changed, times = caplog.messages
    assert "changed nothing" in idle and "ms before" in times
    assert "append took" in changed and any(
        line.startswith("+") and "torch.neg" in line for line in changed.split("\n")
    )


def replacing(target, make):
    def replace(module):
        for node in module.graph.find_nodes(op="call_function", target=target):
            with module.graph.inserting_before(node):
                proxies = fx.node.map_arg(node.args, fx.Proxy)
                node.replace_all_uses_with(make(*proxies).node)
            module.graph.erase_node(node)
        return module

    return replace


def copying(module):
    return fx.Transformer(module).transform()


def with_a_constant(module):
    module.register_buffer("two", torch.tensor([2.0]))
    with module.graph.inserting_before(next(node for node in module.graph.nodes if node.op != "placeholder")):
        two = fx.Proxy(module.graph.get_attr("two"))
    return replacing(aten.silu.default, lambda x: x * x.sigmoid() * two / 2)(module)


REWRITES = {
    "torch functions": replacing(aten.silu.default, lambda x: x * torch.sigmoid(x)),
    "other strides": replacing(aten.silu.default, lambda x: (x * x.sigmoid()).t().contiguous().t()),
    "several results": replacing(aten.silu.default, lambda x: x * torch.stack([x, x]).max(0)[0].sigmoid()),
    "a new module": passes.chain(copying, passes.checked(replacing(aten.silu.default, lambda x: x / (1 + (-x).exp())))),
    "a new constant": with_a_constant,
}


@pytest.mark.parametrize("rewrite, dynamic", [*((name, False) for name in REWRITES), ("a new module", True)])
def test_a_users_pass_may_add_any_functional_call(rewrite, dynamic):
    def function(x, count):
        count += 1
        return F.silu(x).flatten() + torch.rand(x.numel()) * 0

    result, text = compile_and_run(
        function, x := torch.randn(3, 4), count := torch.zeros(()), passes=[REWRITES[rewrite]], dynamic=dynamic
    )
    torch.testing.assert_close(result, F.silu(x).flatten())
    assert count == 1 and not lines_with(text, "silu")


def test_a_pass_that_finds_an_output_to_be_an_input_leaves_it_a_tensor_of_its_own():
    x = torch.rand(3)
    assert not lines_with(same_as_eager(torch.abs, x, passes=[drop := replacing(aten.abs.default, lambda x: x)]), "abs")
    assert firesteel.compile(torch.abs, passes=[drop])(x).data_ptr() != x.data_ptr()


@pytest.mark.parametrize(
    "bad, words",
    [
        (lambda module: None, "must return a GraphModule, not NoneType"),
        (lambda module: 1 / 0, "raised ZeroDivisionError"),
        (replacing(aten.sin.default, lambda x: x.sin_()), "nothing in it may write"),
        (replacing(aten.sin.default, lambda x: x.sum()), r"changed output 0 from float32\[3\] to float32\[\]"),
        (replacing(aten.sin.default, lambda x: x.view(7)), "which fails"),
    ],
)
def test_a_bad_pass_gets_a_clear_error(bad, words):
    with pytest.raises(OptionError, match=words):
        firesteel.compile(lambda x: x.sin(), passes=[bad])(torch.ones(3))


@pytest.mark.parametrize(
    "options", [{"verify": "often"}, {"dtype": torch.int8}, {"passes": print}, {"rtol": -1}, {"freeze": "yes"}]
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        firesteel.compile(print, **options)
