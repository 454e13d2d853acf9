"""A stand-in for capture, so that the graph stage can be tested on its own."""

import operator

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode


class Capture(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.graph, self.nodes = fx.Graph(), {}

    def node(self, value):
        return self.nodes[id(value)][0] if isinstance(value, torch.Tensor) else value

    def note(self, node, value):
        node.meta["example_value"] = value
        if isinstance(value, torch.Tensor):
            self.nodes[id(value)] = node, value
        elif isinstance(value, (tuple, list)):
            for at, item in enumerate(value):
                if isinstance(item, torch.Tensor):
                    self.note(self.graph.call_function(operator.getitem, (node, at)), item)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        operands = fx.node.map_aggregate((args, kwargs or {}), self.node)
        if function.__name__ == "__get__":
            if not isinstance(result, torch.Tensor):
                return result
            function, operands = getattr, ((operands[0][0], function.__self__.__name__), {})
        self.note(self.graph.call_function(function, *operands), result)
        return result


def capture(function, inputs):
    mode, tracer = FakeTensorMode(shape_env=ShapeEnv()), Capture()
    fakes = []
    with mode:
        for at, real in enumerate(inputs):
            fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, requires_grad=real.requires_grad)
            node = tracer.graph.placeholder(f"x{at}")
            node.meta["input_value"] = fake
            fakes.append(fake.clone())
            tracer.note(node, fakes[-1])
        with tracer:
            outputs = function(*fakes)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    tracer.graph.output(tuple(map(tracer.node, outputs)))
    return fx.GraphModule({}, tracer.graph)
