"""Whatever the analysis claims of a tensor must be what PyTorch computes."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx

from firesteel.graph.optimize.affine import AffineAnalysis, HalfSpace

aten = torch.ops.aten
small = st.integers(-3, 4)


def steps(draw, x, y):
    axis = draw(st.integers(-max(x.meta["val"].ndim, 1), 0))
    comparison = draw(st.sampled_from([aten.le, aten.lt, aten.ge, aten.gt, aten.eq, aten.ne]))
    return [
        (aten.arange.start_step, draw(small), draw(st.integers(4, 7)), draw(st.integers(1, 2))),
        (aten.add.Tensor, x, y),
        (aten.sub.Tensor, x, draw(small)),
        (aten.unsqueeze.default, x, axis),
        (aten.unsqueeze.default, x, -1),
        (aten.view.default, x, draw(st.sampled_from([[-1], [1, -1, 1], [2, -1]]))),
        (aten.expand.default, x, [2, *x.meta["val"].shape]),
        (aten.slice.Tensor, x, axis, draw(small), draw(small)),
        (aten.cat.default, [x, y], axis),
        (aten.index.Tensor, x, [y] * x.meta["val"].ndim),
        (comparison.Tensor, x, y),
        (comparison.Scalar, x, draw(small)),
        (aten.bitwise_and.Tensor, x, y),
        (aten.bitwise_not.default, x),
        (aten.cumsum.default, x, axis),
        (aten.ones.default, [3, 4]),
        (draw(st.sampled_from([aten.tril.default, aten.triu.default])), x, draw(small)),
    ]


@settings(max_examples=60)
@given(st.data())
def test_every_claim_is_true(data):
    graph, nodes = fx.Graph(), []

    def add(op, *args):
        try:
            value = op(*fx.node.map_arg(args, lambda node: node.meta["val"]))
        except (RuntimeError, IndexError):
            return
        nodes.append(graph.call_function(op, args))
        nodes[-1].meta["val"] = value

    add(aten.arange.default, 4)
    add(aten.unsqueeze.default, nodes[0], 1)
    for _ in range(10):
        x, y = (nodes[-1 - data.draw(st.integers(0, len(nodes) - 1))] for _ in "xy")
        add(*data.draw(st.sampled_from(steps(data.draw, x, y))))
    forms = AffineAnalysis(graph).facts
    assert nodes[1] in forms
    for node, form in forms.items():
        value, claimed = node.meta["val"], form
        if not isinstance(form, bool):
            line = form.affine if isinstance(form, HalfSpace) else form
            ramps = [torch.arange(size).view(-1, *[1] * at) for at, size in enumerate(reversed(value.shape))]
            claimed = line.offset + sum(slope * ramp for slope, ramp in zip(line.slopes, ramps))
            claimed = claimed >= 0 if isinstance(form, HalfSpace) else claimed
        assert (value == claimed).all(), f"{node} in {graph}"
