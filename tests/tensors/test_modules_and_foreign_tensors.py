"""`torch.nn` at its least regular, and the tensors, callees and modes that must stay outside a graph."""

import collections
import copy
import functools
import warnings

import pytest
import torch
from tensor_harness import agree, agree_on, one_graph
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import firesteel


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 5, 2, bidirectional=True, batch_first=True),
        lambda: nn.GRU(4, 5),
        lambda: nn.RNN(4, 5, nonlinearity="relu"),
        lambda: nn.Sequential(nn.Flatten(0, 1), nn.LSTMCell(4, 5)),
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval(),
        lambda: parametrizations.weight_norm(nn.Linear(4, 2)),
        lambda: parametrizations.spectral_norm(nn.Linear(4, 2)).eval(),
        lambda: nn.Sequential(nn.BatchNorm1d(3), nn.InstanceNorm1d(3), nn.Upsample(scale_factor=2)),
    ],
)
def test_module_is_one_graph(make, grad):
    def scenario(compile):
        module = make()
        fast = compile(module)
        with torch.set_grad_enabled(grad):
            return [fast(torch.randn(2, 3, 4)) for _ in range(2)], dict(module.state_dict())

    assert agree(scenario, fullgraph=True)["graphs"] == 1


@pytest.mark.parametrize("padding", [[[0, 0, 1], [0, 1, 1]], [[1, 0, 0], [0, 0, 0]], [[0, 0, 0], [0, 0, 1]]])
@torch.no_grad()
def test_transformer_pads_as_eager_does(padding):
    model = nn.Transformer(4, 2, 1, 1, 8, batch_first=True).eval()
    causal = nn.Transformer.generate_square_subsequent_mask(2)

    def program(source, target, padded):
        memory = model.encoder(source, src_key_padding_mask=padded)
        return memory, model.decoder(target, memory, tgt_mask=causal, memory_key_padding_mask=padded)

    with warnings.catch_warnings(action="ignore"):
        one_graph(program, torch.randn(2, 3, 4), torch.randn(2, 2, 4), torch.tensor(padding).bool())


def test_packed_sequences():
    lstm = nn.LSTM(4, 5)

    def program(x, lengths):
        packed, _ = lstm(rnn.pack_padded_sequence(x.sin(), lengths, enforce_sorted=False))
        return rnn.pad_packed_sequence(packed)[0] * 2

    calls = [(torch.randn(3, 2, 4), torch.tensor(lengths)) for lengths in ([2, 3], [1, 2])]
    assert agree_on(program, *calls, fullgraph=True)["graphs"] == 1


def test_lazy_modules_initialise_once_and_then_are_one_graph():
    def scenario(compile):
        model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(2))
        fast = compile(model)
        return [fast(torch.randn(3, 5)) for _ in range(3)], dict(model.state_dict()), type(model[0]).__name__

    assert agree(scenario, fullgraph=True)["graphs"] >= 1


@pytest.mark.parametrize(
    "exotic",
    [
        lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
        lambda x: x.to_sparse(),
        lambda x: x.to_sparse_csr(),
        lambda x: x.to_mkldnn(),
        lambda x: torch.nested.nested_tensor([x[0], x[1]]),
        lambda x: torch.nested.nested_tensor([x[0], x[1]], layout=torch.jagged),
        lambda x: torch._neg_view(x),
    ],
)
def test_exotic_tensors_run_outside_the_graph(exotic):
    def program(x):
        y = x.relu()
        dense = y.dequantize() if y.is_quantized else torch.stack(y.unbind()) if y.is_nested else y.to_dense()
        return dense * 2 + 1

    def scenario(compile):
        fast, x = compile(program), torch.randn(2, 3)
        return [fast(each) for each in (x, exotic(x), exotic(x), x)]

    with warnings.catch_warnings(action="ignore"):
        assert agree(scenario)["graphs"] >= 2


def test_meta_tensors():
    result = firesteel.compile(lambda x: (x @ x.T).relu(), fullgraph=True)(torch.empty(3, 4, device="meta"))
    assert (result.shape, result.device.type) == ((3, 3), "meta")


class FunctionLog(TorchFunctionMode):
    def __init__(self, names):
        self.names = names

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **kwargs or {})


class DispatchLog(TorchDispatchMode):
    def __init__(self, names):
        super().__init__()
        self.names = names

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("mode", [FunctionLog, DispatchLog])
def test_active_modes_see_what_they_see_in_eager(mode):
    def inside(x, names):
        y = x.exp()
        with mode(names):
            y = y.sin() + 1
        return y.cos()

    def scenario(compile):
        fast, names, x = compile(lambda x: x.sin() * 2), [], torch.randn(3)
        results = [fast(x)]
        with mode(names):
            results += [fast(x), fast(x)]
        return results, fast(x), compile(inside)(x, names), names

    assert agree(scenario)["graphs"] >= 2


def test_function_transforms_outside_and_inside():
    def scenario(compile):
        weight, x = torch.randn(3), torch.randn(2, 3)
        loss = lambda row: (row * weight).sin().sum()
        fast = compile(loss)
        outside = fast(x[0]), torch.vmap(fast)(x), torch.func.grad(fast)(x[0]), torch.func.jvp(fast, (x,), (x,))
        inside = compile(lambda x: torch.vmap(torch.func.grad(loss))(x * 2) + torch.func.jacrev(torch.sin)(x[0]).sum())
        return outside, inside(x), inside(x + 1)

    assert agree(scenario)["graphs"] >= 3


def test_functional_call_swaps_the_weights():
    layer = nn.Linear(3, 2)
    before = copy.deepcopy(layer.state_dict())
    weights = {name: torch.randn_like(value) for name, value in before.items()}
    counts = agree_on(lambda w, x: torch.func.functional_call(layer, w, (x,)).sin(), (weights, torch.randn(3)))
    assert counts["graphs"] >= 1 and torch.equal(layer.weight, before["weight"])


def test_helpers_of_torchs_compiler():
    calls = []

    @torch.compiler.assume_constant_result
    def width():
        calls.append(1)
        return 3

    @torch.compiler.allow_in_graph
    def allowed(x):
        return x * 2

    @torch.compiler.nested_compile_region
    def region(x):
        return x.sin()

    fast = firesteel.compile(lambda x: region(allowed(x)) * width() + torch.compiler.is_compiling(), fullgraph=True)
    x = torch.randn(3)
    for _ in range(3):
        torch.testing.assert_close(fast(x), (x * 2).sin() * 3 + 1)
    assert calls == [1] * 3


@pytest.mark.parametrize("stop", [torch.compiler.disable(lambda: None), torch._dynamo.graph_break])
def test_torchs_own_breaks(stop):
    def program(x):
        y = x.sin()
        stop()
        return y.cos()

    counts = agree_on(program, (torch.randn(3),))
    assert (counts["graphs"], counts["graph_breaks"]) == (2, 1)


def test_pytrees_and_return_types():
    point = collections.namedtuple("Point", "x y")

    def program(x):
        tree = {"list": [x, (x + 1, None)], "point": point(x, 2), "result": torch.return_types.max((x, x.neg()))}
        leaves, spec = pytree.tree_flatten(tree)
        again = pytree.tree_map_only(torch.Tensor, torch.sin, pytree.tree_unflatten(leaves, spec))
        return again, again["result"].indices, spec == pytree.tree_structure(again)

    one_graph(program, torch.randn(3), backend="eager")


def test_torch_compile_is_inlined_unless_the_program_looks_at_what_it_gives():
    layer = nn.Linear(3, 3)

    def program(x):
        return torch.compile(layer, backend="eager")(x) + torch.compile(backend="eager")(torch.sin)(x)

    one_graph(program, torch.randn(3), backend="eager")
    looks = firesteel.compile(lambda: isinstance(it := torch.compile(layer), nn.Module) and it._orig_mod)
    assert looks() is layer


def test_an_operator_that_only_names_a_function_is_traced():
    factors = [2.0]

    def kernel(x, sizes, shift=1.0):
        return x.view(sizes) * factors[0], x + (shift if type(sizes) is list and type(shift) is float else 100)

    def scenario(compile):
        fast, factors[0] = compile(lambda x: torch.ops.named.both(x.sin(), (2, 2), shift=3)), 2.0
        first = fast(torch.randn(4))
        factors[0] = 5.0
        return first, fast(torch.randn(4))

    library = torch.library.Library("named", "DEF")
    library.define("both(Tensor x, int[] sizes, float shift=1.0) -> (Tensor, Tensor)")
    library.impl("both", kernel, "CompositeImplicitAutograd")
    counts = agree(scenario, backend="eager")
    assert counts["graphs"] == counts["segments"] == 2


def test_a_composite_kernel_gets_the_arguments_that_the_dispatcher_gives():
    library = torch.library.Library("bound", "DEF")
    kernels = {
        "partly(Tensor x) -> Tensor": functools.partial(lambda x, k=1.0: x * k, k=5.0),
        "defaults(Tensor x, float k=2.0, float j=3.0) -> Tensor": lambda x, k=1.0, j=1.0: x * k + j,
        "renamed(Tensor x, float k=2.0, float j=3.0) -> Tensor": lambda x, j=2.0, k=3.0: x * k + j,
    }
    for schema, kernel in kernels.items():
        library.impl(library.define(schema), kernel, "CompositeImplicitAutograd")
    ops = torch.ops.bound
    program = lambda x: (ops.partly(x), ops.defaults(x, j=7.0), ops.renamed(x, j=7.0))
    agree(lambda compile: compile(program)(torch.randn(3)), backend="eager", verify="never")


def test_an_inner_compile_refuses_what_torch_refuses():
    with pytest.raises(TypeError, match="fullgrahp"):
        firesteel.compile(lambda x: torch.compile(torch.sin, fullgrahp=True)(x))(torch.ones(2))
