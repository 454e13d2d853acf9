"""A repeated module is traced once, and a layer that differs in anything that it reads is still traced on its own."""

import contextlib
import copy
import functools

import pytest
import torch
from tensor_harness import agree, assert_alike
from torch import nn
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.capture.blocks.summaries import Replay

DEPTH = 6


@pytest.fixture
def replayed(monkeypatch):
    """The modules whose calls were replayed."""
    modules, run = [], Replay.run

    def counted(replay):
        result = run(replay)
        modules.append(replay.module.obj)
        return result

    monkeypatch.setattr(Replay, "run", counted)
    return modules


class Layer(nn.Module):
    def __init__(self, index=0):
        super().__init__()
        self.index, self.scale, self.mode, self.activation = index, 0.5, "plain", torch.tanh
        self.linear = nn.Linear(4, 4)
        self.register_buffer("shift", torch.randn(4))

    def forward(self, x):
        y = self.activation(self.linear(x)) * self.scale + self.shift
        return x - y if self.mode == "negated" else x + y


class Stack(nn.Module):
    def __init__(self, layer=Layer, depth=DEPTH):
        super().__init__()
        self.layers = nn.ModuleList(map(layer, range(depth)))

    def forward(self, x, *args):
        x = x + 1
        for layer in self.layers:
            x = layer(x, *args)
        return x


def with_forward(forward):
    return type("Custom", (Layer,), {"forward": forward})


def positions(model, replayed):
    return [at for at, layer in enumerate(model.layers) if any(layer is each for each in replayed)]


def compare(model, *args, calls=2, **options):
    """Call copies of the model with and without the compiler, and return the compiled one."""
    models = []

    def scenario(compile):
        models.append(own := copy.deepcopy(model))
        fast = compile(own)
        with torch.no_grad():
            return [fast(torch.randn(3, 4), *args) for _ in range(calls)], own.state_dict()

    counts = agree(scenario, **{"backend": "eager", **options})
    assert counts["graphs"] and not counts["faults"]
    return models[-1]


CHANGES = {
    "number": lambda layer: setattr(layer, "scale", 2.0),
    "type of a number": lambda layer: setattr(layer, "scale", 1),
    "string": lambda layer: setattr(layer, "mode", "negated"),
    "function": lambda layer: setattr(layer, "activation", torch.sin),
    "missing bias": lambda layer: setattr(layer.linear, "bias", None),
    "dtype": lambda layer: setattr(layer, "shift", layer.shift.half()),
    "shape": lambda layer: setattr(layer, "shift", layer.shift[:1]),
    "strides": lambda layer: setattr(layer.linear, "weight", nn.Parameter(layer.linear.weight.detach().t())),
    "hook": lambda layer: layer.register_forward_hook(lambda module, args, result: result * 2),
    "inner hook": lambda layer: layer.linear.register_forward_pre_hook(lambda module, args: args[0] * 2),
    "own forward": lambda layer: setattr(layer, "forward", functools.partial(torch.mul, other=3)),
    "inner class": lambda layer: setattr(layer, "linear", nn.Identity()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_layer_that_differs_is_traced_on_its_own(change, replayed):
    model = Stack()
    change(model.layers[3])
    assert positions(compare(model), replayed) == [1, 2, 4, 5]


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_later_change_to_one_layer_is_caught(change, replayed):
    def scenario(compile):
        model = Stack()
        fast, x = compile(model), torch.randn(3, 4)
        with torch.no_grad():
            before = fast(x)
            change(model.layers[4])
            return before, fast(x)

    assert agree(scenario, backend="eager")["graphs"] == 2 and replayed


def test_the_table_and_its_snapshot_catch_changes_too(replayed):
    model, x = Stack().requires_grad_(False), torch.randn(3, 4)
    fast = firesteel.compile(model)
    for at, change in enumerate(CHANGES[name] for name in ("number", "inner hook")):
        for _ in range(3):
            assert_alike(fast(x), model(x))
        with torch.no_grad():
            change(model.layers[5 - at])
        model.requires_grad_(False)
    assert_alike(fast(x), model(x))
    assert replayed and firesteel.stats()["kernels"]


def test_a_recompile_names_the_layer_and_its_attribute(replayed):
    model, x = Stack(), torch.randn(3, 4)
    explain = firesteel.explain(model, backend="eager")
    explain(x)
    model.layers[4].mode = "negated"
    [recompile] = explain(x).recompiles
    assert recompile.failed.change == "self.layers[4].mode was not 'negated' and is now 'negated'"
    assert recompile.failed.stack[-1].file == __file__ and model.layers[4] in replayed


def test_a_segment_from_the_disk_still_checks_each_layer(replayed):
    model, x = Stack().requires_grad_(False), torch.randn(3, 4)
    firesteel.compile(model)(x)
    firesteel.reset()
    replayed.clear()
    fast = firesteel.compile(model := Stack().requires_grad_(False))
    assert_alike(fast(x), model(x))
    assert not replayed
    model.layers[5].activation = torch.sin
    assert_alike(fast(x), model(x))
    assert replayed


def test_tied_weights_and_a_layer_used_twice(replayed):
    def scenario(compile):
        model = Stack()
        model.layers[3].linear.weight = model.layers[2].linear.weight
        model.layers[5] = model.layers[1]
        fast, results = compile(model), []
        for _ in range(2):
            (y := fast(torch.randn(3, 4))).sum().backward()
            results += y, [each.grad.clone() for each in model.parameters()]
            model.layers[3].linear.weight = nn.Parameter(torch.randn(4, 4))
        return results

    agree(scenario, backend="eager")
    assert replayed


def test_a_number_that_keeps_changing_in_every_layer_costs_one_recompile():
    def scenario(compile):
        model = Stack()
        fast, results = compile(model), []
        for step in range(5):
            for layer in model.layers:
                layer.scale = 0.1 * (step + 1)
            results.append(fast(torch.ones(3, 4)))
        return results

    assert agree(scenario, backend="eager")["graphs"] == 2


def test_symbolic_sizes(replayed):
    model = Stack(with_forward(lambda self, x: self.linear(x.view(x.shape[0] * 2, 2).view(-1, 4)) / x.shape[0]))

    def scenario(compile):
        fast = compile(model)
        return [fast(torch.randn(rows, 4)) for rows in (3, 5, 7)]

    assert agree(scenario, backend="eager", dynamic=True)["graphs"] == 1 and replayed


def counts_its_calls(self, x):
    self.index += 1
    return self.linear(x) * self.index


def writes_its_buffer(self, x):
    self.shift.add_(x.mean(0))
    return self.linear(x) + self.shift


def reads_the_first_layer(self, x):
    return self.linear(x) + self.family[0].layers[0].shift


def reads_the_second_layer(self, x):
    return self.linear(x) + self.family[0].layers[1].shift if self.index else x * 2


def counts_distinct_modules(self, x):
    return self.linear(x) * len(list(self.modules()))


def catches_an_error(self, x):
    try:
        return self.missing(x)
    except AttributeError:
        return self.linear(x)


def breaks_the_graph(self, x):
    x = self.linear(x)
    return x + 1 if x.sum() > 0 else x - 1


def gives_back_a_view(self, x):
    return x.mul_(self.scale).add_(self.shift).t().t()


FORWARDS = [
    *(counts_its_calls, writes_its_buffer, reads_the_first_layer, reads_the_second_layer, counts_distinct_modules),
    *(catches_an_error, breaks_the_graph, gives_back_a_view),
    lambda self, x: self.linear(x) * (self.index + 1),
    lambda self, x: self.linear(x) if self.index % 2 else x.cos(),
    lambda self, x: nn.functional.dropout(self.linear(x), 0.5),
    lambda self, x: self.linear(x) * x.sum().item(),
    lambda self, x: self.shift.expand(3, 4) + x if self.shift is self.other else self.other.expand(3, 4),
]


@pytest.mark.parametrize("forward", FORWARDS)
def test_layers_that_do_more_than_compute(forward):
    model = Stack(with_forward(forward))
    for at, layer in enumerate(model.layers):
        layer.family, layer.other = [model], layer.shift if at % 3 else torch.randn(4)
        layer.spare = layer.linear if at == 4 else nn.Linear(4, 4)
    compare(model)


def test_arguments_that_differ(replayed):
    def forward(self, x, factor, count, pair):
        return self.linear(x) * factor * count.item() + (pair[0] is pair[1])

    class Model(Stack):
        def forward(self, x):
            for at, layer in enumerate(self.layers):
                x = layer(x + 1, 2 if at == 4 else 2.5, torch.arange(at, at + 1)[0], (x, x + 0 if at == 3 else x))
            return x

    compare(Model(with_forward(forward)))


@pytest.mark.parametrize("holder", ["tuple", "tuple in the class", "class"])
def test_a_layer_that_reaches_the_first_one_by_the_callers_path(holder):
    def find(layer, layers):
        return layer.first if holder == "class" else (layers or layer.siblings)[0]

    cls = with_forward(lambda self, x, layers: self.linear(x) + find(self, layers).shift)
    cls.siblings = layers = tuple(cls().requires_grad_(False) for _ in range(DEPTH))
    cls.first = layers[0]
    cls.forward = torch.compiler.nested_compile_region(cls.forward) if holder == "class" else cls.forward

    def model(x, layers):
        x = x + 1
        for layer in (cls.first, *layers[1:]) if holder == "class" else layers or cls.siblings:
            x = layer(x, layers)
        return x

    given = None if holder == "tuple in the class" else layers
    agree(lambda compile: compile(model)(torch.randn(3, 4), given), backend="eager", verify="never")


@pytest.mark.parametrize("write", [lambda part: part.fill_(3), lambda part: torch._foreach_add_([part], 3)])
def test_a_result_that_the_layer_has_written_is_no_constant(write):
    def forward(self, x):
        write((counts := torch.zeros(2, dtype=torch.long))[1:])
        return self.linear(x), counts

    def model(x):
        x, counts = x + 1, []
        for layer in layers:
            x, new = layer(x)
            counts += new.tolist()
        return counts

    layers = Stack(with_forward(forward)).requires_grad_(False).layers
    agree(lambda compile: compile(model)(torch.randn(3, 4)), backend="eager", verify="never")


def test_a_write_to_one_of_two_results_that_share_memory():
    def model(x):
        results = [x.sin(), *(layer(x) for layer in layers)][1:]
        return [(row.mul_(2), whole) for whole, row in results]

    layers = Stack(with_forward(lambda self, x: (y := self.linear(x), y[0]))).requires_grad_(False).layers
    agree(lambda compile: compile(model)(torch.randn(3, 4)), backend="eager")


def test_a_write_ahead_of_the_call_is_seen(replayed):
    class Model(Stack):
        def forward(self, x, target):
            target.mode = "negated"
            result = super().forward(x)
            target.mode = "plain"
            return result

    def scenario(compile):
        model = Model()
        fast = compile(model)
        return [fast(torch.ones(3, 4), target) for target in (Layer(), Layer(), model.layers[3], model.layers[4])]

    agree(scenario, backend="eager")
    assert replayed


class Context:
    factor = 1.0

    def __init__(self):
        self.factor = 1.0

    @contextlib.contextmanager
    def doubled(self):
        before, self.factor = self.factor, self.factor * 2
        yield
        self.factor = before


CONTEXT = Context()


def test_shared_state_that_is_put_back_or_changed_between_layers(replayed):
    def forward(self, x):
        with CONTEXT.doubled():
            return self.linear(x) * CONTEXT.factor

    class Model(Stack):
        def forward(self, x):
            x = x + 1
            for at, layer in enumerate(self.layers):
                with CONTEXT.doubled() if at == 3 else contextlib.nullcontext():
                    x = layer(x)
            return x

    assert positions(compare(Model(with_forward(forward))), replayed) == [1, 2, 4, 5]


class Cache:
    def __init__(self):
        self.rows = [None] * DEPTH

    def update(self, new, index):
        self.rows[index] = new if self.rows[index] is None else torch.cat([self.rows[index], new])
        return self.rows[index]


class ShortCache(Cache):
    def update(self, new, index):
        return super().update(new, index)[: 1 if index == 3 else None]


class BreakingCache(Cache):
    def update(self, new, index):
        return super().update(new if index != 3 or new.sum() > 0 else -new, index)


class ContextCache(Cache):
    def update(self, new, index):
        return super().update(new * CONTEXT.factor if index == 3 else new, index)


def attends(self, x, cache):
    with CONTEXT.doubled():
        seen = cache.update(self.linear(x), self.index)
    return x + seen.sum(0) / len(seen)


def attends_and_asks_its_index(self, x, cache):
    return attends(self, x, cache) * (2 if self.index == 0 else 3)


def attends_and_peeks(self, x, cache):
    return attends(self, x, cache) + cache.rows[0].sum()


@pytest.mark.parametrize(
    ("forward", "cache", "is_replayed"),
    [
        *[(attends, cache, cache is Cache) for cache in (Cache, ShortCache, BreakingCache, ContextCache)],
        (attends_and_asks_its_index, Cache, True),
        (attends_and_peeks, Cache, False),
    ],
)
def test_a_cache_that_each_layer_updates(forward, cache, is_replayed, replayed):
    model = Stack(with_forward(forward)).requires_grad_(False)

    def prompt(x):
        made = cache()
        return model(x, made), made

    def scenario(compile):
        x, filled = compile(prompt)(torch.randn(3, 4))
        step = compile(model)
        return x, [step(torch.randn(1, 4), filled) for _ in range(3)], filled.rows

    agree(scenario, backend="eager")
    assert not is_replayed or replayed.count(model.layers[-1]) >= 2


@pytest.mark.slow
@pytest.mark.parametrize("is_inside", [False, True])
def test_checkpoints_and_dropout(is_inside, replayed):
    def forward(self, x):
        def part(x):
            return nn.functional.dropout(Layer.forward(self, x), 0.25)

        return checkpoint(part, x, use_reentrant=False) if is_inside else part(x)

    class Model(Stack):
        def forward(self, x):
            for layer in self.layers:
                x = layer(x) if is_inside else checkpoint(layer, x, use_reentrant=False)
            return x

    def scenario(compile):
        model = Model(with_forward(forward), 4)
        fast = compile(model)
        for _ in range(2):
            fast(torch.randn(3, 4)).square().sum().backward()
        return [each.grad for each in model.parameters()], torch.rand(1)

    assert agree(scenario)["kernels"] and replayed
