"""Compiled code stores to the elements of an input that eager stores to, and to no others.

A custom operator stands in for another thread: in the middle of the graph it writes every other element, behind
torch's back. A store of an old value would undo that.
"""

import pytest
import torch

import firesteel
from firesteel import pipeline
from firesteel.report.logs import captured

ROWS, MASK = torch.tensor([3, 1]), torch.arange(24).view(4, 6) % 5 == 0
PLACES = torch.tensor([[1, 2, 0], [3, 0, 1]])
meanwhile = []


@torch.library.custom_op("written_elements::pause", mutates_args=())
def pause(x: torch.Tensor) -> torch.Tensor:
    for action in meanwhile:
        action()
    return x.clone()


pause.register_fake(torch.empty_like)


def assign(view, subscript, value):
    view[subscript] = value


def add_to_a_row(x, v):
    x[1] += v[0]


def several(x, v):
    x[0, :2] = v[0, :2]
    x.view(-1)[ROWS + 8] = x[0, :2] * 2
    x[2:].masked_fill_(MASK[2:], 0.5)
    x.t()[5, 3] += 1


NATIVE = {
    "row": lambda x, v: assign(x, 2, v[0]),
    "row_added": add_to_a_row,
    "stepped_slice": lambda x, v: x[1::2, ::3].mul_(3),
    "narrow": lambda x, v: x.narrow(1, 2, 3).copy_(v[0, :3]),
    "diagonal": lambda x, v: x.diagonal(1).neg_(),
    "strided": lambda x, v: x[1].as_strided((2, 2), (7, 2)).zero_(),
    "windows": lambda x, v: x.unfold(1, 2, 4).fill_(9),
    "chain": lambda x, v: assign(x[1:].view(2, 9).t()[3:].unsqueeze(0), (0, 2), v[0, :2]),
    "piece": lambda x, v: x.chunk(3, 1)[1].exp_(),
    "out": lambda x, v: torch.add(v[0], 1, out=x[3]),
    "foreach": lambda x, v: torch._foreach_add_([x[0], x[2]], 1),
    "index_put": lambda x, v: assign(x, ROWS, v),
    "index_put_flat": lambda x, v: assign(x.view(-1, 2), ROWS, v[:, :2]),
    "index_put_in_a_slice": lambda x, v: x.t()[2:4].index_put_((ROWS[1:], ROWS), v[0, :2], accumulate=True),
    "index_copy": lambda x, v: x.index_copy_(0, ROWS, v),
    "index_add": lambda x, v: x[:2].index_add_(1, ROWS, v[:, :2], alpha=2),
    "index_fill": lambda x, v: x.view(2, 2, 6).index_fill_(-1, ROWS, -4),
    "scatter": lambda x, v: x.scatter_(0, PLACES, v),
    "scatter_add": lambda x, v: x[1:].scatter_add_(1, PLACES, v),
    "scatter_reduce": lambda x, v: x.scatter_reduce_(0, PLACES, v, "sum"),
    "put": lambda x, v: x.t().put_(-ROWS, v[0, :2]),
    "mask": lambda x, v: assign(x, MASK, 0),
    "mask_of_rows": lambda x, v: assign(x[:, 1:], MASK[:, 0], 0),
    "mask_of_itself": lambda x, v: assign(x, (x > 20) & (x < 22), 0),
    "empty_mask": lambda x, v: assign(x, x.isnan(), 0),
    "masked_fill": lambda x, v: x[1:].masked_fill_(MASK[0], v[0, 0]),
    "masked_scatter": lambda x, v: x.masked_scatter_(MASK, v),
    "tril": lambda x, v: x.tril_(1),
    "triu": lambda x, v: x[1:].triu_(),
    "onto_itself": lambda x, v: assign(x, slice(1, 3), x[1:3]),
    "several": several,
}
IN_ATEN = {
    "mask_with_values": lambda x, v: assign(x, MASK, v[0, :5]),
    "mean": lambda x, v: x.scatter_reduce_(0, PLACES, v, "mean", include_self=False),
    "bits": lambda x, v: x.view(torch.int32)[1].bitwise_xor_(1 << 20),
    "row_from_data": lambda x, v: assign(x, ROWS[0], v[0]),
    "renorm": lambda x, v: torch.embedding_renorm_(x, ROWS, 20, 2),
    "mixed": lambda x, v: (several(x, v), assign(x, MASK, x[1, :5] * 2)),
}
WRITES = NATIVE | IN_ATEN


def operands(dtype=torch.float32, gaps=False):
    x = torch.zeros(4, 12 if gaps else 6, dtype=dtype)[:, :6].copy_(torch.arange(1, 25).view(4, 6))
    return x, (torch.arange(12).view(2, 6) + 30.25).to(dtype)


def outcome(function, write, *, fails=False, make=operands):
    """What a call leaves in its input, if all that it does not write is overwritten at the pause."""
    (x, v), (probe, _) = make(), make()
    with torch.no_grad():
        write(probe, v)
    others, memory, first = (probe == x).numpy(), x.detach().numpy(), [True]

    def interfere():
        if first and first.pop():
            memory[others] += 1000
        if fails:
            raise RuntimeError("planted")

    meanwhile.append(interfere)
    try:
        result = function(x, v)
    except RuntimeError:
        result = None
    finally:
        meanwhile.clear()
    return x, v, result


def check(program, write, *, make=operands, failing=True, **options):
    compiled = firesteel.compile(program, fullgraph=True, **options)
    torch.testing.assert_close(compiled(*make()), program(*make()))
    for fails in (False, True)[: 1 + failing]:
        got, want = (outcome(each, write, fails=fails, make=make) for each in (compiled, program))
        torch.testing.assert_close(got, want)


@pytest.fixture(autouse=True)
def fresh():
    firesteel.reset()


def then_pause(write):
    def program(x, v):
        write(x, v)
        return pause(x.sum())

    return program


def keeping_old_values(write):
    """The old values are needed last, so the write cannot be made in place ahead of the commit."""

    def program(x, v):
        old = x.clone()
        write(x, v)
        return (old.isfinite() * pause(x.sum())).cumsum(1)

    return program


def some(names, quick):
    """The others are left to the slow tests."""
    return [pytest.param(name, marks=[] if name in quick.split() else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", some(WRITES, "chain index_put_flat mask_of_itself masked_scatter several mixed"))
@pytest.mark.parametrize("program", [then_pause, keeping_old_values])
def test_only_eagers_elements_are_written(name, program):
    with captured("perf_hints") as hints:
        check(program(WRITES[name]), WRITES[name], failing=name in NATIVE and program is then_pause)
    assert firesteel.stats()["kernels"] and not firesteel.stats()["graphs_run_as_captured"]
    assert name in IN_ATEN or not [hint for hint in hints if "aten." in hint]


@pytest.mark.parametrize("name", some(NATIVE, "index_add"))
def test_inputs_with_gaps(name):
    check(then_pause(WRITES[name]), WRITES[name], make=lambda: operands(gaps=True), failing=False)


@pytest.mark.parametrize("name", some(["row", "index_put_flat", "masked_fill", "stepped_slice"], "index_put_flat"))
def test_symbolic_sizes(name):
    check(then_pause(WRITES[name]), WRITES[name], dynamic=True)


@pytest.mark.parametrize("name", ["row_added", "index_put"])
def test_a_dtype_that_only_aten_takes(name):
    check(then_pause(WRITES[name]), WRITES[name], make=lambda: operands(torch.complex64), failing=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_an_index_that_is_overwritten_in_the_same_call(dtype):
    def step(cache, place, value):
        old = cache.clone()
        cache[place] = value
        place += 1
        value.zero_()
        return (old * cache.sum()).cumsum(0)

    seen = []
    for function in (step, firesteel.compile(step, fullgraph=True)):
        cache, place = torch.zeros(5, dtype=dtype), torch.tensor([0])
        seen.append([[function(cache, place, torch.full((1,), n, dtype=dtype)) for n in (1, 2, 3)], cache, place])
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", some(WRITES, "row index_put_flat scatter put masked_fill tril"))
def test_a_graph_that_runs_operator_by_operator_takes_back_only_its_own_writes(name, inference):
    with torch.inference_mode(inference):
        check(then_pause(WRITES[name]), WRITES[name], backend="eager")


def test_a_graph_with_no_functional_form_takes_back_only_its_own_writes():
    write = lambda x, v: x.fill_diagonal_(-1)
    check(then_pause(write), write)
    assert firesteel.stats()["graphs_run_as_captured"]


@pytest.mark.parametrize(
    "write",
    [
        lambda x, v: torch.scatter(x, 0, PLACES, v, out=x),
        lambda x, v: torch.index_add(x[1:], 0, ROWS - 1, v, alpha=2, out=x[1:]),
        lambda x, v: torch.tril(x, 1, out=x),
        lambda x, v: torch.scatter(v, 1, PLACES, 0.5, out=x[1:3]),
    ],
)
def test_an_operator_whose_output_is_its_operand_takes_back_only_its_own_writes(write):
    check(then_pause(write), write)


def test_the_captured_graph_takes_back_only_its_own_writes_after_a_failed_verification(monkeypatch):
    def sum_to_mean(module):
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.sum.default):
            node.target = torch.ops.aten.mean.default
        return module

    monkeypatch.setenv("FIRESTEEL_STRICT", "0")
    with pytest.warns(firesteel.FiresteelWarning, match="sum_to_mean"):
        check(then_pause(several), several, passes=[sum_to_mean])


@pytest.mark.parametrize("how", [None, "eager"])
def test_a_bad_index_leaves_what_eager_leaves(how):
    def step(cache, counts, places):
        counts[1:] += 1
        cache.index_add_(0, places, torch.ones(2, 3))
        return pause(cache.sum())

    seen = []
    for function in (step, firesteel.compile(step, backend=how)):
        seen.append(state := (torch.zeros(4, 3), torch.zeros(3)))
        for _ in range(2):
            function(*state, ROWS)
        with pytest.raises(RuntimeError, match="out of bounds"):
            function(*state, torch.tensor([2, 4]))
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize("name", some(["row_added", "index_put_flat", "masked_scatter", "several"], "several"))
@pytest.mark.parametrize("is_view", [False, True])
def test_a_write_with_history(name, is_view):
    def program(x, v):
        paused = pause(v.detach())
        WRITES[name](x, v * paused.sign())
        return x * x

    def gradients(function):
        leaves = [each.requires_grad_() for each in operands()]
        x = (leaves[0] * 1).view(4, 6) if is_view else leaves[0] * 1
        # The pause now comes first, so the result may hold either value of the other elements.
        probe, v = operands()
        WRITES[name](probe, v)
        others, memory = (probe == x).numpy(), x.detach().numpy()
        meanwhile.append(lambda: memory.__setitem__(others, -1))
        try:
            result = function(x, leaves[1])
        finally:
            meanwhile.clear()
        return x.detach(), torch.autograd.grad(x.sum() + result[~torch.from_numpy(others)].sum(), leaves)

    compiled = firesteel.compile(program, fullgraph=True, verify="never")
    torch.testing.assert_close(gradients(compiled), gradients(program))
    assert firesteel.stats()["kernels"] and not firesteel.stats()["graphs_run_as_captured"]


@pytest.mark.parametrize("name", ["several", "mask_with_values"])
def test_a_device_with_no_kernels_of_ours(name, monkeypatch):
    monkeypatch.setattr(pipeline, "code_generator", lambda *_: pipeline.IN_ATEN)
    check(then_pause(WRITES[name]), WRITES[name], failing=False)
