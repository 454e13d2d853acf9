"""Writes ATen graphs with regions by hand, and holds their programs to the regions' references."""

import functools
import operator

import torch
from loop_evaluator import evaluate
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from firesteel.loops.lowering import lower
from firesteel.options import Options
from firesteel.runtime.ops import higher_order
from firesteel.support.fx_nodes import Body, outputs_of, value_of
from firesteel.targets.cpu.compile import compile_program
from firesteel.targets.cpu.description import describe
from firesteel.torch_api.fakes.mode import activated, unbacked_symbol

aten = torch.ops.aten
ON_TENSORS = {
    operator.add: aten.add.Tensor,
    operator.sub: aten.sub.Tensor,
    operator.mul: aten.mul.Tensor,
    operator.matmul: aten.mm.default,
    operator.lt: aten.lt.Scalar,
}


class Tracer(fx.proxy.GraphAppendingTracer):
    """Gives each node its fake value. `x[t]` is a select, and a real tensor is a constant."""

    def __init__(self, mode):
        super().__init__(fx.Graph())
        self.mode, self.root = mode, torch.nn.Module()

    def trace(self, function, examples):
        inputs = [self.add("placeholder", f"x{at}", (), {}, each) for at, each in enumerate(examples)]
        self.graph.output(self.create_arg(tuple(function(*inputs))))
        return fx.GraphModule(self.root, self.graph)

    def add(self, kind, target, args, kwargs, value):
        node = self.graph.create_node(kind, target, args, kwargs)
        node.meta["val"] = value
        return fx.Proxy(node, self)

    def create_arg(self, value):
        if not isinstance(value, torch.Tensor):
            return value if isinstance(value, Body) else super().create_arg(value)
        self.root.register_buffer(name := f"constant{len(self.graph.nodes)}", value)
        return self.add("get_attr", name, (), {}, self.mode.from_tensor(value, static_shapes=True)).node

    def create_proxy(self, kind, target, args, kwargs, *_, **__):
        args, kwargs = self.create_arg(args), self.create_arg(kwargs)
        if isinstance(fx.node.map_arg(args[0], value_of), torch.Tensor):
            args = (args[0], 0, args[1]) if target is operator.getitem else args
            target = aten.select.int if target is operator.getitem else ON_TENSORS.get(target, target)
        with activated(self.mode, symbolic=True), self.mode.shape_env.ignore_fresh_unbacked_symbols():
            value = target(*fx.node.map_arg(args, value_of), **fx.node.map_arg(kwargs, value_of))
        return self.add(kind, target, args, kwargs, value)

    def values(self, operands):
        return fx.node.map_arg(self.create_arg(list(operands)), value_of)

    def body(self, function, examples):
        return Body(Tracer(self.mode).trace(function, examples))

    def region(self, target, args, likes):
        """`likes` has a fake tensor and sizes for each result."""
        with activated(self.mode, symbolic=True):
            values = tuple(each.new_empty(sizes) for each, sizes in likes)
        node = self.add("call_function", target, self.create_arg(args), {}, values)
        return [node[at] for at in range(len(values))]


def _likes(body):
    return [(value_of(each), value_of(each).shape) for each in outputs_of(body.graph)]


def loop(function, count, carried, invariants=(), reverse=False):
    tracer = carried[0].tracer
    index = unbacked_symbol(tracer.mode.shape_env, int)
    torch._check(index >= 0)
    body = tracer.body(function, [index, *tracer.values([*carried, *invariants])])
    likes, (length,) = _likes(body), tracer.values([count])
    likes[len(carried) :] = [(row, (length, *sizes)) for row, sizes in likes[len(carried) :]]
    return tracer.region(higher_order.loop, (body, count, list(carried), list(invariants), reverse), likes)


def cond(predicate, if_true, if_false, operands):
    tracer = operands[0].tracer
    bodies = [tracer.body(each, tracer.values(operands)) for each in (if_true, if_false)]
    return tracer.region(higher_order.cond, (predicate, *bodies, list(operands)), _likes(bodies[0]))


def while_loop(test, function, carried, extra=()):
    tracer = carried[0].tracer
    bodies = [tracer.body(each, tracer.values([*carried, *extra])) for each in (test, function)]
    return tracer.region(higher_order.while_loop, (*bodies, list(carried), list(extra)), _likes(bodies[1]))


def shared(function):
    """Makes each call of a function a `call` of one body."""
    bodies = {}

    def call(*operands):
        tracer = operands[0].tracer
        if tracer not in bodies:
            bodies[tracer] = tracer.body(function, tracer.values(operands))
        return tracer.region(higher_order.call, (bodies[tracer], list(operands)), _likes(bodies[tracer]))

    return call


class Compiled:
    """An int is a symbol, and a leading size that equals it is that symbol."""

    def __init__(self, function, *inputs):
        mode = FakeTensorMode(shape_env=(env := ShapeEnv()))
        numbers = {}
        for n in filter(lambda each: isinstance(each, int), inputs):
            symbol = env.create_unspecified_symbol(n, ConstantSource(f"n{n}"), DimDynamic.DYNAMIC)
            numbers[n] = env.create_symintnode(symbol, hint=n)

        def example(x):
            if isinstance(x, int):
                return numbers[x]
            if not x.dim() or len(x) not in numbers:
                return mode.from_tensor(x, static_shapes=True)
            torch._check(numbers[len(x)] >= 2)
            with activated(mode, symbolic=True):
                return torch.empty(numbers[len(x)], *x.shape[1:], dtype=x.dtype)

        self.reference = Body(Tracer(mode).trace(function, [*map(example, inputs)]))

    @functools.cached_property
    def program(self):
        return lower(self.reference.module, Options(), describe())

    @functools.cached_property
    def artifact(self):
        return compile_program(self.program, Options())

    @functools.cached_property
    def run(self):
        return self.artifact.load()

    def check(self, *inputs, evaluated=True):
        expected = self.reference(*inputs)
        for results in [self.run(*inputs), *([evaluate(self.program, inputs)] if evaluated else [])]:
            torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
        return self


def checked(function, *calls):
    """Compiles for the first call, and runs each natively and in the evaluator."""
    compiled = Compiled(function, *calls[0])
    for inputs in calls:
        compiled.check(*inputs)
    return compiled
