"""Numbers and sizes that only the data decides stay in the graph until something branches on them."""

import math

import pytest
import torch
import torch.nn.functional as F
from tensor_harness import agree, agree_on

import firesteel


def checked_length(x):
    n = (x > 0).sum().item()
    torch._check(n >= 0)
    torch._check(n <= len(x))
    return x[:n].sum(), torch.ones(n), x.narrow(0, 0, n) * 2


def routed(x):
    out = torch.zeros_like(x)
    for chosen, scale in ((x > 0, 2), (x <= 0, 3)):
        (rows,) = torch.where(chosen)
        out.index_add_(0, rows, F.silu(x[rows][:, None] @ torch.ones(1, 3)).sum(1) * scale)
    return out


def masked_update(x):
    y = x.clone()
    y[x > 0] = x[x > 0].sqrt()
    return y


def reads_around_writes(x):
    counts = x.long()
    _, first = counts[0], counts[0]
    seen = [first.item()]
    counts.add_(1)
    seen.append(first.item())
    first.data.add_(1)
    return seen, first.item()


def reads_around_a_write_to_the_base(x):
    counts = x.long()
    _, first = counts[0], counts[0]
    return first.item(), counts.add_(1), first.item()


def counts_down(x):
    def body(turns, value):
        return turns - 1, value * 0.5 + x

    return torch.while_loop(lambda turns, value: turns > 0, body, ((x > 0).sum(), x.clone()))


def nested_cond(x):
    def positive(t):
        return {"y": torch.cond(t.max() > 9, torch.sin, torch.cos, (t,)), "z": t + x}

    return torch.cond(x.sum().item() > 0, positive, lambda t: {"y": t * 2, "z": t - 1}, (x,))


PROGRAMS = {
    "item": lambda x: (x / x.abs().max().item(), x.sum().item() * 2, int(x.argmax()) + 1, math.exp(float(x[0]))),
    "bool item": lambda x: ((x.sum() > 0).item(), x * (x[0] > 0).item()),
    "tolist": lambda x: (x.tolist(), x * sum(x.long().tolist())),
    "unchecked slice": lambda x: x[: (x > 0).sum()].sum() + x[int(x.argmax()) :].sum(),
    "index": lambda x: (x[x.argmax()] * 2, x[x.argmin().item()], x.outer(x)[:, x.argmax()] + 1),
    "arange": lambda x: torch.arange((x > 0).sum().item()) * 2,
    "length as a mask": lambda x: torch.arange(x.long().abs().max()) < x.long().abs()[:, None],
    "split": lambda x: [each.sum() for each in x.split(torch.stack([(x > 0).sum(), (x <= 0).sum()]).tolist())],
    "repeat_interleave": lambda x: x.repeat_interleave((x > 0).long() * 2).cumsum(0),
    "bincount": lambda x: torch.bincount(x.long().abs()) + 1,
    "one_hot": lambda x: F.one_hot(x.long().abs()).sum(0),
    "selection": lambda x: (x[x > 0].softmax(0), x[x > 0].view(-1, 1) * x, torch.cat([x[x > 0], x]), x[x > 0].numel()),
    "tensors as sizes": lambda x: (torch.zeros(x.argmax(), 2), torch.arange(x.argmin()), x.repeat([x.argmax(), 1])),
    "two masks": lambda x: (x[x > 0] * 2, x[-x > 0] * 3, x[(chosen := x > 1)] + x.sin()[chosen]),
    "around writes": reads_around_writes,
    "around a write to the base": reads_around_a_write_to_the_base,
    "checked": checked_length,
    "routed": routed,
    "masked update": masked_update,
    "while_loop": counts_down,
    "cond": nested_cond,
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_stays_one_graph(program):
    torch.manual_seed(1)
    calls = [(torch.randn(6) + shift,) for shift in (0, -9, 9, 1)] + [(torch.tensor([-1.0] * 5 + [2.0]),)]
    counts = agree_on(program, *calls, fullgraph=True)
    assert (counts["graphs"], counts["reruns"]) == (1, 0)


@pytest.mark.parametrize(
    "program", [lambda x: x + 1 if x.sum().item() > 0 else x - 1, lambda x: x * 2 if len(x[x > 0]) else x.sin()]
)
def test_a_branch_is_one_break(program):
    calls = [(torch.randn(4) + shift,) for shift in (-9, 9, 8, -7, 6, 5)]
    counts = agree_on(program, *calls)
    assert counts["graph_breaks"] == 1 and counts["graphs"] <= 3
    with pytest.raises(firesteel.GraphBreakError, match="data of a tensor"):
        firesteel.compile(program, fullgraph=True)(*calls[0])


def test_a_check_that_fails_raises_eagers_error():
    def program(x):
        n = x.sum().item()
        torch._check(n < 5, lambda: "too many")
        return x * n

    def scenario(compile):
        fast = compile(program)
        good = fast(torch.tensor([1, 2]))
        with pytest.raises(RuntimeError, match="too many"):
            fast(torch.tensor([4, 2]))
        return good

    assert agree(scenario, fullgraph=True)["graphs"] == 1


def test_an_index_from_data_that_is_out_of_range_raises():
    fast = firesteel.compile(lambda x, at: x[at] * 2, fullgraph=True)
    assert fast(torch.arange(4), torch.tensor(-1)) == 6
    with pytest.raises(IndexError, match="out of bounds"):
        fast(torch.arange(4), torch.tensor(4))


def test_a_users_back_end_can_run_branches():
    calls = [(torch.randn(6) + shift,) for shift in (-9, 9)]
    assert agree_on(nested_cond, *calls, backend=lambda module, inputs: module, fullgraph=True)["graphs"] == 1


def test_a_branch_with_effects_runs_only_if_it_is_taken():
    def program(x):
        taken = []
        y = torch.cond(x.sum() > 0, lambda t: taken.append("yes") or t + 1, lambda t: taken.append("no") or t - 1, (x,))
        return y.tolist(), taken

    fast = firesteel.compile(program)
    assert [fast(torch.tensor([n])) for n in (1.0, -1.0)] == [([2.0], ["yes"]), ([-2.0], ["no"])]
