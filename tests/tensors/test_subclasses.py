"""Tensor subclasses, objects with `__torch_function__`, and torch function modes."""

import operator
import signal

import pytest
import torch
import torch.nn.functional as F
from tensor_harness import agree
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.errors import GraphBreakError
from firesteel.torch_api import overrides

aten = torch.ops.aten
calls = []  # what the overrides below have seen


class Bare(Tensor):
    def doubled(self):
        return self * 2


class Logged(Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        calls.append((cls.__name__, func.__name__, [each.__name__ for each in types], len(args), kwargs is None))
        return super().__torch_function__(func, types, args, kwargs)


class Child(Logged):
    pass


class Shy(Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        calls.append("declined")
        return NotImplemented


class Metres(Tensor):
    """Carries an attribute to its results, and looks functions up in a table."""

    OWN = {Tensor.shape.__get__: lambda x: "a shape", torch.sum: lambda x: x.scale}

    def __new__(cls, data, scale):
        return Tensor._make_subclass(cls, data)

    def __init__(self, data, scale):
        self.scale = scale

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in cls.OWN:
            return cls.OWN[func](*args)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        scale = next(each.scale for each in args if isinstance(each, Metres))
        return Metres(result, scale + 1) if isinstance(result, Tensor) else result


class Diagonal:
    """No tensor at all."""

    def __init__(self, values):
        self.values = values

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in (torch.matmul, Tensor.matmul, F.linear):
            return args[0] * args[1].values
        return torch.cat([each.values for each in args[0]]) if func is torch.cat else NotImplemented


class Pair(Tensor):
    """A wrapper that applies each operator to both of its tensors."""

    def __new__(cls, a, b):
        options = {"dtype": a.dtype, "device": a.device, "storage_offset": a.storage_offset()}
        return Tensor._make_wrapper_subclass(cls, a.shape, a.stride(), **options)

    @torch.compiler.disable
    def __init__(self, a, b):
        self.a, self.b = a, b

    def __tensor_flatten__(self):
        return ["a", "b"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, sizes, strides):
        return Pair(inner["a"], inner["b"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs):
        calls.append((func.__name__, len(args), sorted(kwargs)))

        def side(name, value):
            if isinstance(value, (tuple, list)):
                return [side(name, each) for each in value]
            return getattr(value, name) if isinstance(value, Pair) else value

        a, b = (func(*side(name, args), **kwargs) for name in "ab")
        if not isinstance(a, (Tensor, tuple, list)):
            return a
        made = Pair(a, b) if isinstance(a, Tensor) else type(a)(map(Pair, a, b))
        return return_and_correct_aliasing(func, args, kwargs, made)


class Log(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        calls.append(("mode", func.__name__, [each.__name__ for each in types]))
        return func(*args, **(kwargs or {}))


class Scaling(TorchFunctionMode):
    def __init__(self, factor):
        self.factor = factor

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * self.factor if func is torch.sin else result


def seen(value):
    """Describe a result without running any override."""
    if isinstance(value, (tuple, list)):
        return type(value).__name__, [seen(each) for each in value]
    if not isinstance(value, Tensor):
        return value
    with torch._C.DisableTorchFunction():
        metadata = type(value).__name__, tuple(value.shape), value.stride(), value.dtype, value.requires_grad
        inside = {name: seen(each) for name, each in vars(value).items()}
        return *metadata, inside, value._is_view() and type(value) not in (Pair, Tensor), *_values(value)


def _values(tensor):
    return () if isinstance(tensor, Pair) else (tensor.as_subclass(Tensor).detach().clone(),)


def check(program, make, *, graphs=1, sizes=(3, 3, 3), **options):
    """Compare results, arguments and all that the overrides have seen. `make(size)` gives the arguments."""

    def scenario(compile):
        fast, found = compile(program), []
        for size in sizes:
            args = make(size)
            calls.clear()
            found.append((seen(fast(*args)), seen([each for each in args if isinstance(each, Tensor)]), list(calls)))
        return found

    counts = agree(scenario, **{"fullgraph": True, **options})
    assert counts["reruns"] == 0
    assert graphs is None or counts["graphs"] == graphs


def of(*classes):
    return lambda size: [torch.randn(size, 4).as_subclass(cls) for cls in classes]


def pairs(count):
    return lambda size: [Pair(torch.randn(size, 4), torch.randn(size, 4)) for _ in range(count)]


def everyday(x, y):
    z = torch.cat([y, x.T.T + 1], dim=0)[1:, None]
    z += len(x) * x.shape[1] + x.dim()
    first, second = F.softmax(2 - z, -1).chunk(2, -1)
    with torch.no_grad():
        y[0] = x.new_ones(4) @ x.t()[:, :1]
    return first, second.max(-1), x.contiguous() is x, aten.mul(x, y), x == y, F.relu(y, inplace=True), x.dtype


@pytest.mark.parametrize("classes", [(Bare, Tensor), (Tensor, Logged), (Logged, Child)])
def test_subclasses_see_each_call_and_keep_their_class(classes):
    check(everyday, of(*classes), backend="eager" if Logged in classes else None)


def test_each_operator_of_python_reaches_the_override_as_in_eager():
    names = "add sub mul truediv floordiv mod pow and_ or_ xor lshift eq ne lt ge iadd imul ior".split()
    binary = [getattr(operator, name) for name in names]

    def program(x, y):
        pairs = [(x, y), (y, x), (3, x)]
        return (
            [each(left + 0, right) for each in binary for left, right in pairs],
            -x,
            ~x,
            abs(x),
            y[x],
            [row for row in x],
        )

    check(program, lambda _: (torch.ones(2).long().as_subclass(Logged), torch.tensor([1, 2])), backend="eager")


def test_sizes_of_a_subclass_become_symbolic():
    check(lambda x: x.doubled().reshape(x.shape[0] * 2, -1).sum(0), of(Bare), sizes=(3, 5, 7, 9), graphs=2)


def test_the_next_class_is_asked_when_one_declines():
    class Willing(Tensor):
        __torch_function__ = classmethod(lambda cls, func, types, args=(), kwargs=None: args[2] * 2)

    check(lambda *operands: torch.addcmul(*operands), of(Shy, Willing, Tensor))


@pytest.mark.parametrize("operation", [torch.add, operator.add, lambda x, y: x * "text"])
def test_calls_that_no_class_takes_raise(operation):
    def program(x, y):
        try:
            return operation(x.as_subclass(Shy), y)
        except TypeError:
            return x + 1

    check(program, of(Tensor, Tensor), fullgraph=False, graphs=None, backend="eager")


def test_attributes_travel_with_instances_made_inside():
    def program(x, y):
        z = (Metres(y * 2, 10) + x).cos()
        return z, z.shape, torch.sum(z), x.exp().as_subclass(Tensor), Bare(y)

    check(program, lambda size: (Metres(torch.randn(size), 1), torch.randn(size)))


def test_objects_that_are_not_tensors():
    def program(x, d):
        return x @ d + F.linear(x, Diagonal(x[0])), torch.cat([d, d])

    check(program, lambda size: (torch.randn(size, 4), Diagonal(torch.randn(4))))


def test_gradients_reach_instances_and_weights():
    def scenario(compile):
        layer, x = nn.Linear(4, 2), torch.randn(3, 4).as_subclass(Logged).requires_grad_()
        fast = compile(lambda x: layer(x).tanh())
        calls.clear()
        for _ in range(3):
            (y := fast(x)).sum().backward()
        return list(calls), seen([y, x.grad, layer.weight.grad])

    assert agree(scenario, fullgraph=True)["graphs"] == 1


def gradients_agree(program, cls=Tensor, **options):
    def scenario(compile):
        fast, found = compile(program), []
        for _ in range(2):
            x = torch.randn(3).as_subclass(cls).requires_grad_()
            calls.clear()
            (y := fast(x)).sum().backward()
            found.append((list(calls), seen([y, x.grad])))
        return found

    agree(scenario, **options)


def test_a_leaf_that_is_written_still_gets_its_gradient():
    def program(x):
        with torch.no_grad():
            x.mul_(2)
        return x * x

    gradients_agree(program, Bare)


def test_custom_functions_take_instances():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: -gradient)

    def scenario(compile):
        x, fast = torch.randn(3, requires_grad=True), compile(lambda x: Reversed.apply(x.as_subclass(Bare).sin()))
        return [seen([y := fast(x), *torch.autograd.grad(y.sum(), x)]) for _ in range(2)]

    agree(scenario, backend="eager")


def test_a_custom_function_that_needs_no_gradient_is_traced():
    class Product(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, weight: x @ weight.a.T)

    check(Product.apply, lambda size: (*of(Logged)(2), *pairs(1)(size)), backend="eager")


def test_stacks_of_layers_and_long_loops():
    layers = nn.Sequential(*[nn.Sequential(nn.Linear(4, 4), nn.GELU()) for _ in range(5)]).requires_grad_(False)

    def program(x, y):
        for _ in range(34):
            x = x.tanh()
        return layers(x), layers(y)

    check(program, lambda size: (*of(Logged)(size), *pairs(1)(size)), backend="eager", sizes=(3, 3))


def test_the_biases_of_attention():
    outer = causal_lower_right(3, 5)

    def program(q, k):
        biases = outer, causal_lower_right(3, k.shape[2]), causal_upper_left(3, k.shape[2])
        return [F.scaled_dot_product_attention(q, k, k, bias) for bias in biases]

    check(program, lambda _: (torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8)), backend="eager")


def test_a_changed_class_is_traced_again():
    def scenario(compile):
        class Late(Tensor):
            pass

        fast, x = compile(lambda x: x.sin()), torch.randn(3).as_subclass(Late)
        results = [seen(fast(x)), seen(fast(x))]
        with torch._C.DisableTorchFunctionSubclass():
            results.append(seen(fast(x)))
        Late.__torch_function__ = classmethod(lambda cls, *call: 7)
        return results, fast(x), fast(x)

    agree(scenario, fullgraph=True, backend="eager")


def test_a_break_inside_an_override_or_a_block():
    class Branching(Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs).as_subclass(Tensor)
            return result if result.sum() > 0 else -result

    def program(x, y):
        with torch._C.DisableTorchFunctionSubclass():
            z = y + 1 if y.sum() > 0 else y - 1
            z = z * y
        return x.cos() * 2, z, y.sin()

    check(program, of(Branching, Logged), fullgraph=False, graphs=None, backend="eager")


# Modes


def test_modes_entered_inside():
    def program(x, y):
        with Scaling(3.0), Log():
            inside = everyday(torch.sin(x), y), torch.zeros(2, device=torch.device("cpu"))
        return inside, torch.sin(x)

    check(program, of(Tensor, Logged), backend="eager")


def test_modes_that_are_active_outside():
    def scenario(compile):
        fast, x, results = compile(lambda x: torch.sin(x * 2).sum()), torch.randn(3), []
        calls.clear()
        for factor in (2.0, 2.0, 5.0, 6.0):
            results.append(fast(x))
            with Log(), Scaling(factor):
                results.append(fast(x))
        with Scaling(2.0), torch.device("meta"):
            results.append(compile(lambda: torch.sin(torch.ones(2)))().device)
        return results, list(calls)

    assert agree(scenario, fullgraph=True)["graphs"] == 4


def test_modes_outlive_a_break_and_an_error():
    def program(x):
        with Scaling(2.0):
            with Log():
                y = torch.sin(x) if x.sum() > 0 else torch.sin(-x)
            try:
                with Log():
                    y.view(7)
            except RuntimeError:
                y = torch.sin(y)
        return torch.sin(y), torch._C._len_torch_function_stack()

    check(program, of(Tensor), sizes=(3,) * 5, fullgraph=False, graphs=None, backend="eager")


def test_a_mode_is_left_on_and_taken_off():
    def scenario(compile):
        mode, x = Scaling(2.0), torch.ones(2)
        on = compile(lambda: (mode.__enter__(), torch.sin(x))[1])
        off = compile(lambda: (mode.__exit__(None, None, None), torch.sin(x))[1])
        return [(on(), on(), torch.sin(x), off(), off(), torch._C._len_torch_function_stack()) for _ in range(2)]

    agree(scenario, backend="eager")


def test_a_checkpoint_is_recomputed_outside_the_mode():
    def program(x):
        with Scaling(3.0):
            return checkpoint(lambda x: torch.sin(x) * x, x, use_reentrant=True)

    gradients_agree(program, backend="eager")


def test_a_mode_sees_the_calls_that_models_leave_out():
    layer, mask = nn.TransformerDecoder(nn.Identity(), 1), torch.zeros(3, 3)
    layer.layers[0].self_attn = nn.MultiheadAttention(1, 1)
    layer.layers[0].forward = lambda x, *args, **kwargs: x

    def program(x):
        with Log(), torch.profiler.record_function("label"):
            (slope,) = torch.autograd.grad(x.sin().sum(), x, create_graph=True)
            y = layer(slope[:, None], x, mask) * nn.utils.get_total_norm([x])
            return y * len(list(x)) * isinstance(x, torch.FloatTensor)

    gradients_agree(program, backend="eager")


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer")
def test_an_interrupt_loses_no_mode():
    def ring(number, frame):
        raise TimeoutError

    fast, x = firesteel.compile(lambda x: torch.sin(x), backend="eager"), torch.ones(2)
    before, remaining = signal.signal(signal.SIGALRM, ring), signal.alarm(0)
    try:
        with Scaling(2.0), Scaling(3.0):
            fast(x), fast(x)
            for turn in range(300):
                with pytest.raises(TimeoutError):
                    signal.setitimer(signal.ITIMER_REAL, (20 + turn) * 1e-6)
                    while True:
                        fast(x)
                assert (torch._C._len_torch_function_stack(), overrides.modes_set_aside()) == (2, ())
    finally:
        signal.alarm(remaining)
        signal.signal(signal.SIGALRM, before)


# Wrappers


def on_wrappers(x, y):
    weight = torch.ones(2, 4)
    z = F.linear(torch.stack([x, y * 2.5]), weight, weight[:, 0]).transpose(0, 1).reshape(-1, 2)
    x.add_(y, alpha=x.shape[1])
    names, context = z.__tensor_flatten__()
    swapped = Pair.__tensor_unflatten__(dict(zip(names, (z.b, z.a))), context, z.shape, z.stride())
    return F.softmax(swapped[1:], -1), z.to(torch.float64).max(0), y.sum().item(), x.T.is_contiguous(), len(x)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_wrappers_see_each_operator(mode):
    with mode():
        check(on_wrappers, pairs(2), backend=None if mode is torch.enable_grad else "eager")


def test_sizes_of_a_wrapper_become_symbolic():
    weight = torch.ones(2, 2)
    check(lambda x: x.reshape(x.shape[0], 2, 2).sin() @ weight, pairs(1), sizes=(3, 5, 7, 9), graphs=2, backend="eager")


def test_wrappers_inside_wrappers_and_subclasses():
    def make(size):
        return Pair(*pairs(2)(size)), torch.randn(4).as_subclass(Metres)

    check(lambda x, y: (x * 2).relu(), make, backend="eager")


def test_views_and_writes_of_a_wrapper_stay_tied_to_it():
    def scenario(compile):
        fast, (x,) = compile(lambda x: (x[0].add_(1), x.mul_(2).t())[1]), pairs(1)(3)
        return [(fast(x)._base is x, x._version, seen(x)) for _ in range(3)]

    agree(scenario, fullgraph=True, backend="eager")


def test_a_handler_reads_the_grad_mode_and_records_nothing():
    class Asking(Pair):
        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs):
            calls.append(torch.is_grad_enabled())
            with torch.set_grad_enabled(not torch.is_grad_enabled()):
                calls.append(torch.is_grad_enabled())
                return Pair.__torch_dispatch__(func, types, args, kwargs)

    def program(x):
        with torch.no_grad():
            y = x * 2
        return y, x + 1

    make = lambda cls: lambda size: [cls(torch.randn(size, 2, requires_grad=True), torch.randn(size, 2))]
    check(program, make(Asking), backend="eager")
    check(lambda x: x.t().a, make(Pair), backend="eager", fullgraph=False, graphs=None)


@torch.no_grad()
def test_wrappers_get_the_operators_that_eager_picks(monkeypatch):
    weight, bias = nn.Parameter(torch.randn(4, 4)), torch.randn(4)
    check(lambda x: x.expand(2, 3, 4) @ weight, pairs(1), backend="eager")
    monkeypatch.setattr("firesteel.capture.tensors.subclasses.torch_dispatch._LINEAR", ())  # as if it were not known
    linear = lambda x: F.linear(x.expand(2, 3, 4), weight, bias)
    check(linear, pairs(1), backend="eager", fullgraph=False, graphs=None)
    with pytest.raises(GraphBreakError, match="`linear` calls .* cannot be observed"):
        firesteel.compile(linear, fullgraph=True)(*pairs(1)(3))


@pytest.mark.parametrize("freeze", [False, True])
def test_wrappers_as_parameters(freeze):
    def scenario(compile):
        layer = nn.Linear(4, 3, bias=False)
        layer.weight = nn.Parameter(*pairs(1)(3))
        fast, results = compile(layer), []
        with torch.no_grad():
            for _ in range(2):
                results += [seen(fast(torch.randn(2, 4))) for _ in range(2)]
                layer.weight.a.mul_(2)
        return results

    assert agree(scenario, fullgraph=True, freeze=freeze)["graphs"] == 1 + freeze


def test_a_wrapper_that_computes_its_own_sizes_is_a_break():
    class Sized(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.Size([3])

    sized = torch.Tensor._make_wrapper_subclass(Sized, (3,), dispatch_sizes_strides_policy="sizes")
    with pytest.raises(GraphBreakError, match="Sized, which computes its own sizes"):
        firesteel.compile(torch.relu, fullgraph=True)(sized)


def test_gradients_through_a_wrapper_are_left_to_eager():
    def scenario(compile):
        x, fast = pairs(1)(3)[0].requires_grad_(), compile(lambda x: (x * x).sum())
        return [seen(torch.autograd.grad(fast(x), x)) for _ in range(2)]

    agree(scenario)
    with pytest.raises(GraphBreakError, match="gradient of `aten.mul.Tensor` goes through .* Pair"):
        firesteel.compile(lambda x: x * 2, fullgraph=True)(pairs(1)(3)[0].requires_grad_())
