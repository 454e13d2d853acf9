"""A compiled function or module is the user's own in all but speed."""

import copy
import inspect
import io
import pickle
import traceback

import pytest
import torch
from capture_harness import Graphs, counting, same
from torch import nn

import firesteel

X = torch.linspace(-1, 1, 8).view(2, 4)


class Net(nn.Module):
    created = 0
    label = "net"

    def __init_subclass__(cls):
        Net.created += 1

    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, x, scale=1):
        """Documented."""
        return self.norm(self.layer(x)) * scale

    def twice(self, x):
        return self(self(x)), type(self).label

    def through_super(self):
        return super().extra_repr()


@firesteel.compile(backend="eager")
def decorated(x, *, scale=2):
    """Documented."""
    return x * scale


def test_a_module_keeps_its_manners():
    model = Net()
    fast = firesteel.compile(model, backend="eager")
    assert isinstance(fast, Net) and isinstance(fast, nn.Module) and Net.created == 0
    assert fast.__class__ is Net and type(fast).__name__ == "Net" and repr(fast) == repr(model)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert all(ours is theirs for ours, theirs in zip(fast.parameters(), model.parameters(), strict=True))
    assert fast.eval() is fast and not model.training and not model.norm.training
    assert fast.to(torch.float64) is fast and model.layer.weight.dtype is torch.float64
    fast.extra = nn.Parameter(torch.ones(1))
    assert "extra" in dict(model.named_parameters())
    assert fast.through_super() == ""
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    fast.load_state_dict(model.state_dict())


def test_other_methods_reach_the_compiled_forward_and_the_original_stays_eager():
    model, graphs = Net().eval(), Graphs()
    fast = graphs.compile(model)
    got, label = fast.twice(X)
    assert (graphs.calls, label) == (2, "net")
    same(got, model.twice(X)[0])
    assert graphs.calls == 2
    fast.forward(X)
    assert graphs.calls == 3


def save_and_load(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), save_and_load])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_copy_is_compiled_and_has_its_own_weights(clone, in_place):
    firesteel.reset()
    fast = model = Net().eval()
    if in_place:
        model.forward = firesteel.compile(model.forward, backend="eager")
    else:
        fast = firesteel.compile(model, backend="eager")
    other = clone(fast)
    with torch.no_grad():
        other.layer.weight.zero_()
    with counting() as events:
        same(other(X), Net.forward(other, X))
    assert events["graphs"] + events["cache_hits"] == 1
    assert isinstance(other, Net) and model.layer.weight.any()


def test_a_compiled_module_works_as_a_child():
    child, graphs = Net().eval(), Graphs()
    parent = nn.Sequential(firesteel.compile(child, backend="eager"), nn.ReLU())
    assert list(parent.state_dict()) == list(nn.Sequential(child).state_dict())
    same(graphs.compile(parent, fullgraph=True)(X), child(X).relu())
    assert len(graphs) == 1


def test_containers_keep_their_special_methods():
    fast = firesteel.compile(nn.Sequential(nn.ReLU(), nn.Tanh()))
    assert len(fast) == 2 and [type(each) for each in fast] == [nn.ReLU, nn.Tanh] and type(fast[1]) is nn.Tanh


def test_hooks_added_later_through_either_name_run():
    model, graphs = Net().eval(), Graphs()
    fast, plain = graphs.compile(model, fullgraph=True), model(X)
    same(fast(X), plain)
    handle = fast.register_forward_hook(lambda module, args, output: output + 1)
    same(fast(X), plain + 1)
    handle.remove()
    with model.layer.register_forward_pre_hook(lambda module, args: args[0] * 0):
        same(fast(X), model(X))
    same(fast(X), plain)
    assert graphs.calls == 4


def test_a_function_keeps_its_name_signature_and_pickles_by_name():
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Documented.")
    assert list(inspect.signature(decorated).parameters) == ["x", "scale"]
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_methods_and_classes_can_be_decorated():
    graphs = Graphs()

    class Scaler:
        scale = 3

        @firesteel.compile(backend=graphs)
        def method(self, x):
            return x * self.scale

        @staticmethod
        @firesteel.compile(backend=graphs)
        def static(x):
            return x + 1

    @firesteel.compile(backend=graphs)
    class Negate(nn.Module):
        def forward(self, x):
            return -x

    same([Scaler().method(X), Scaler().static(X), Negate()(X)], [X * 3, X + 1, -X])
    assert graphs.calls == 3


@pytest.mark.parametrize("function", [torch.sin, torch.Tensor.cos, nn.functional.gelu, abs])
def test_any_callable_can_be_compiled(function):
    graphs = Graphs()
    same(graphs.compile(function, fullgraph=True)(X), function(X))
    assert graphs.calls == 1


def test_disable_and_reset():
    graphs, skipped = Graphs(), firesteel.disable(lambda x: x.cos())
    fast = graphs.compile(lambda x: skipped(x.sin()).exp())
    same(fast(X), X.sin().cos().exp())
    assert graphs.operators == ["sin", "exp"]
    firesteel.reset()
    same(fast(X), X.sin().cos().exp())
    assert graphs.operators == ["sin", "exp"] * 2


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_shape_error_is_eagers_own_from_the_users_line(fullgraph):
    def program(x, log):
        log.append("before")
        return (x + 1) @ x

    def failure(function):
        log = []
        with pytest.raises(RuntimeError) as caught:
            function(X, log)
        last = traceback.extract_tb(caught.tb)[-1]
        return type(caught.value), str(caught.value), last.filename, last.lineno, log, caught.value.__context__

    assert failure(firesteel.compile(program, fullgraph=fullgraph)) == failure(program)


def test_wrong_arguments_raise_cpythons_own_error():
    with pytest.raises(TypeError, match=r"decorated\(\) takes 1 positional argument but 2 were given"):
        decorated(X, 2)


def broken_backend(module, inputs):
    raise ZeroDivisionError("planted")


def test_a_fault_raises_when_strict():
    with pytest.raises(firesteel.CompilerError, match="ZeroDivisionError: planted"):
        firesteel.compile(lambda x: x + 1, backend=broken_backend)(X)


def test_a_fault_otherwise_warns_once_and_runs_eagerly(monkeypatch):
    def program(x, log):
        log.append("once")
        firesteel.graph_break()
        return x + 1

    monkeypatch.delenv("FIRESTEEL_STRICT")
    fast, log = firesteel.compile(program, backend=broken_backend), []
    with pytest.warns(firesteel.FiresteelWarning, match="(?s)planted.*runs eagerly") as caught:
        for x in (X, X, X.double()):
            same(fast(x, log), x + 1)
    assert [each.filename for each in caught] == [__file__]
    assert log == ["once"] * 3


def test_generated_code_that_fails_is_withdrawn(monkeypatch):
    monkeypatch.delenv("FIRESTEEL_STRICT")
    fast = firesteel.compile(lambda x: x + 1, backend=lambda module, inputs: lambda x: {}["planted"])
    with pytest.warns(firesteel.FiresteelWarning, match="planted") as caught:
        for _ in range(3):
            same(fast(X), X + 1)
    assert len(caught) == 1


def test_hostile_names_stay_text():
    name = "a'\"\n{}\\ é); raise SystemExit #"
    model = nn.ModuleDict({name: nn.ReLU()})
    program = lambda x, table: {name: model[name](x) * table[name]}
    program.__code__ = program.__code__.replace(co_name=name, co_qualname=name, co_filename=name)
    same(firesteel.compile(program, fullgraph=True)(X, {name: 2}), {name: X.relu() * 2})
