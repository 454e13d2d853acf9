"""What programs ask of tensors and make them from, each as one graph."""

import copy
import enum
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensor_harness import agree, agree_on, one_graph
from torch import nn

import firesteel

LAYER = nn.Linear(4, 4)


class Axis(enum.IntEnum):
    ROWS = 0


def unpacks_return_types(x):
    top = x.topk(2)
    values, indices = torch.max(x, 1)
    return top, top.indices + 1, values, indices[None], x.sort(0)[0], torch.linalg.qr(x).R.abs(), len(top)


def asks_for_types(x):
    kinds = (torch.FloatTensor, torch.LongTensor, torch.Tensor, torch.nn.Parameter, torch.cuda.FloatTensor)
    answers = [isinstance(each, kind) for each in (x, x.long(), 3) for kind in kinds]
    return x + 1, answers, torch.is_tensor(x), type(x + 1) is torch.Tensor, x.type(), x.type(torch.LongTensor)


def builds_descriptions(x):
    device = torch.device("cpu")
    limits = torch.finfo(x.dtype).min, torch.finfo().eps, torch.iinfo(torch.int8).max, x.dtype.is_floating_point
    facts = x.device == device, x.device.type, str(x.dtype), x.dtype.itemsize, torch.device(type="cpu").index
    return x.to(device).clamp(min=limits[0]), limits, facts, torch.Size([2, 3]) == x.shape[:2], repr(x.shape)


def builds_literals(x):
    made = torch.tensor([[1, 2.5]]), torch.LongTensor([1, 2]), torch.Tensor([3]), torch.as_tensor(3), x.new_tensor(2)
    return made, torch.tensor(x.shape), torch.tensor([x[0, 0], x[1, 1]]), x * torch.tensor(2.0).sqrt(), x.new([1, 2])


def edits_a_literal(x):
    total = torch.tensor(0.0)
    total += x.sum()
    table = torch.tensor([1.0, 2.0])
    table[0] = total
    return total, table


def takes_numpy_scalars(x):
    return x * np.float32(2) + np.sqrt(3) - np.pi, np.float64(0.5) * x, x.view(np.int64(-1)), x / np.prod(x.shape)


def computes_with_numpy(x):
    angles = np.arange(4)[None] / np.power(100, np.linspace(0, 1, 3))[:, None]
    table = np.concatenate([np.sin(angles[:, :2]), np.cos(angles[:, 2:])], axis=1).astype(np.float32)
    first, second = np.zeros(3), np.zeros(3)
    x = x + torch.from_numpy(table) * table.max() + len(table) + table[0, 1]
    return x[np.array([0, 2])], torch.from_numpy(first).add_(1), first, second, table.T.shape


def is_written_the_old_way(x):
    noise = torch.autograd.Variable(torch.FloatTensor(x.size()).zero_(), requires_grad=False)
    return nn.Softmax(dim=1)(LAYER.to(x.device).float()(x + noise)), x.new(2).fill_(1).type_as(x)


def uses_distributions(x):
    policy = torch.distributions.Categorical(logits=x)
    action = policy.sample()
    return action, policy.log_prob(action), policy.entropy(), round(x.sum().item(), 2)


def reads_metadata(x):
    y = x.t()
    layout = y.stride(), y.is_contiguous(), x[1].storage_offset(), y.nbytes, y.element_size(), x.mT.shape
    return y * 2, layout, x.ndim, x.is_leaf, y.grad_fn, x.requires_grad, x.layout, hasattr(x, "nothing")


def subscripts(x):
    rows = torch.tensor([2, 0])
    picked = x[None, ..., 1], x[rows], x[[0, 1], [1, 2]], x[True], x[rows[0]], x[:, rows[:, None]], x[range(2)]
    y = x.clone()
    y[0], y[:, 1:2], y[rows, rows] = 1, x[:, :1], 5.0
    y[y > 1] *= 2
    return picked, y, x.sum(Axis.ROWS), x[Axis.ROWS]


def operates_from_the_right(x):
    return 1 - x, 2 / x, 2**x, 3 // x, 3 % x, True & (x > 0), 1 << x.long().abs(), -x, +x, abs(x), x == None


def iterates(x):
    first, *rest = x
    return [row.sum() for row in x], first, rest, sum(x), list(reversed(x)), math.prod(x.shape), len(x)


def keeps_attributes(x):
    y = x + 1
    y.label = "kept"
    return y, y.label, getattr(x, "label", None)


def writes_through_views(x):
    first, second = x.sin(), x.sin()
    views = first[0], second[0]
    views[1].add_(1)
    second.unsqueeze_(0)
    return first, second, views


def uses_out(x):
    out = torch.empty(0)
    torch.add(x, 1, out=out)
    torch.mul(out, 2, out=x)
    return out, out.shape


def draws(x):
    sample = torch.distributions.Normal(x, 1.0).rsample()
    return F.dropout(x), torch.randn_like(x), torch.randint(5, (3,)), torch.empty(3).uniform_(), sample


def is_complex(x):
    z = torch.complex(x, x + 1) * 1j
    return z.conj() * z, z.real, torch.fft.rfft(x).abs(), z.conj().is_conj()


def calls_operators_by_schema(x):
    return torch.ops.aten.add.Tensor(x, x), torch.ops.aten.mul(x, 2), torch.masked.sum(x, 0, mask=x > 0)


exec("def asserts_numbers(x): assert (x == x).all(), 'not a number'")  # out of reach of pytest's rewriting


def checks_its_input(x):
    asserts_numbers(x)  # noqa: F821
    if not torch.isfinite(x).all():
        raise ValueError("not finite")
    torch._assert(x.dim() == 2, "a matrix")
    return x + 1


def changes_modes(x):
    with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16):
        inside = (x @ x.T).dtype, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
    with torch.set_grad_enabled(False), torch.autograd.profiler.record_function("label"):
        return x @ x.T, inside


def broadcasts(x):
    return (
        torch.broadcast_shapes(x.shape, (2, 1, 1)),
        torch.broadcast_tensors(x + 1, x + 2),
        torch.meshgrid(x[0], x[1], indexing="ij"),
    )


@pytest.mark.parametrize(
    "program",
    [
        unpacks_return_types, asks_for_types, builds_descriptions, builds_literals, edits_a_literal,
        takes_numpy_scalars, reads_metadata, subscripts, operates_from_the_right, iterates, keeps_attributes,
        writes_through_views, uses_out, draws, is_complex, calls_operators_by_schema, checks_its_input,
        changes_modes, broadcasts, computes_with_numpy, is_written_the_old_way, uses_distributions,
    ],
)  # fmt: skip
def test_is_one_graph(program):
    one_graph(program, torch.randn(3, 4))


def test_numpy_arrays_are_inputs():
    def program(x, array, rows):
        return x + torch.from_numpy(array), torch.as_tensor(array) * 2, torch.tensor(array), x[rows], array.shape

    calls = [(torch.randn(3), np.random.rand(3).astype("float32"), np.array([n, 0])) for n in (1, 2)]
    assert agree_on(program, *calls, fullgraph=True)["graphs"] == 1


def test_numpy_arithmetic_joins_the_graph():
    def program(x, array):
        return torch.from_numpy(np.tanh(x.sin().numpy()) + array * 2).cos(), x * torch.tensor(array.sum())

    one_graph(program, torch.randn(3), np.random.rand(3))


def test_a_write_through_from_numpy_reaches_the_array():
    one_graph(lambda array: torch.from_numpy(array).mul_(2) + 1, np.random.rand(3))


def test_numpy_sees_what_a_tensor_wrote():
    def scenario(compile):
        fast, x = (
            compile(lambda x, array: (array.sum(), x.add_(1) * array.sum(), np.add(array, 1, array))),
            torch.ones(3),
        )
        return [copy.deepcopy(fast(x, x.numpy())) for _ in range(2)]

    assert agree(scenario)["graph_breaks"] == 0


def test_a_module_is_converted_between_graphs():
    def scenario(compile):
        layer = nn.Linear(2, 2)
        fast = compile(lambda x: layer.to(x)(x.sin()))
        return [fast(torch.ones(2, dtype=dtype)) for dtype in (torch.float32, torch.float64, torch.float64)]

    assert agree(scenario, fullgraph=True)["graphs"] >= 2


def test_a_tensor_is_its_own_key():
    def program(x, table):
        y = x + 1
        return {y: 1, x: 2}[y] * y, y in [y], id(x) == id(y), x.contiguous() is x, x.to(x.dtype) is x

    one_graph(program, torch.randn(3), {})


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x @ x,
        lambda x: x.view(5),
        lambda x: x[7],
        lambda x: x.sum(3),
        lambda x: x + "text",
        lambda x: torch.cat([x, x[0]]),
        lambda x: F.linear(x, x.double()),
        lambda x: x.gather(0, torch.zeros(2, dtype=torch.long)),
        lambda x: x.long().add_(0.5),
        lambda x: x.item(),
        lambda x: x[torch.tensor([9])],
        lambda x: F.conv1d(x, x[None], stride=0),
        lambda x: x.expand(2, 3, 4).add_(1),
        lambda x: x.no_such_method(),
    ],
)
def test_errors_are_eagers_own_from_the_users_line(program, capfd):
    x = torch.randn(3, 4)
    with pytest.raises(Exception) as want:
        program(x)
    with pytest.raises(want.type) as got:
        firesteel.compile(program)(x)
    assert str(got.value) == str(want.value)
    assert program.__code__.co_firstlineno in [entry.lineno + 1 for entry in got.traceback if entry.name == "<lambda>"]
    assert capfd.readouterr().err == ""


def test_a_failed_check_raises_after_the_effects_before_it():
    def program(x, log):
        log.append("checked")
        return checks_its_input(x.add_(1))

    def scenario(compile):
        fast, log, bad = compile(program), [], torch.tensor([[1.0, math.inf]])
        fast(torch.ones(1, 2), log)
        with pytest.raises(ValueError, match="not finite"):
            fast(bad, log)
        return log, bad

    assert agree(scenario, fullgraph=True)["reruns"] == 1
