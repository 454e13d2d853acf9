"""The FX interpreter gives what the module gives, and holds no value longer than it must."""

import weakref

import torch
from torch import fx, nn

from firesteel.support.fx_nodes import invoke, run_graph


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(3, 3))

    def forward(self, x):
        return torch.add(self.inner(x).relu(), other=self.inner[0].bias), x


def test_every_kind_of_node_runs():
    module, x = fx.symbolic_trace(Mixed()), torch.randn(2, 3)
    assert {"call_module", "call_method", "call_function", "get_attr"} <= {node.op for node in module.graph.nodes}
    torch.testing.assert_close(run_graph(module.graph, [x]), module(x))


def test_a_value_is_freed_after_its_last_use():
    results, alive = [], []

    def call(node, args, kwargs):
        alive.append(sum(each() is not None for each in results))
        results.append(weakref.ref(value := invoke(node, args, kwargs)))
        return value

    module = fx.symbolic_trace(lambda x: x.sin().cos().exp().tanh())
    run_graph(module.graph, [torch.ones(2)], call)
    assert alive == [0, 1, 1, 1]
