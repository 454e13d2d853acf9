"""Trains on two gloo ranks over loopback, eagerly and compiled, and prints whether each scenario agrees."""

import contextlib
import json
import os
import sys
import traceback

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import firesteel
from firesteel.report import logs

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def network():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block(), Block())


def train(model, no_sync=contextlib.nullcontext, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(steps):
        with no_sync():
            model(torch.randn(5, 16)).float().square().mean().backward()
        model(torch.randn(5, 16)).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [getattr(each, "full_tensor", each.detach)() for each in model.parameters()]


def in_buckets(model, **options):
    return DistributedDataParallel(model, bucket_cap_mb=8 / 1024, **options)


@scenario
def ddp_around(compile):
    model = in_buckets(compile(network()))
    return train(model, model.no_sync)


@scenario
def ddp_inside(compile):
    model = compile(in_buckets(network(), gradient_as_bucket_view=True))
    return train(model, model.no_sync)


@scenario
def ddp_with_unused_parameters(compile):
    class Heads(nn.Sequential):
        def forward(self, x):
            trunk = self[0](x)
            return self[1](trunk), self[2](trunk)

    model = in_buckets(compile(Heads(*network())), find_unused_parameters=True)
    model.register_forward_hook(lambda module, args, heads: heads[dist.get_rank()])
    return train(model)


@scenario
def ddp_overlaps_the_backward_pass(compile):
    events, module = [], network()
    model = in_buckets(compile(module))
    model.register_comm_hook(None, lambda state, bucket: events.append("send") or allreduce_hook(state, bucket))
    with logs.captured("ddp_graphs") as texts:
        train(model, steps=1)
    assert compile is plain or int(texts[0].partition(" parts")[0].split()[-1]) >= 3, texts
    x = torch.randn(5, 16, requires_grad=True)
    x.register_hook(lambda gradient: events.append("done"))
    events.clear()
    model(x).sum().backward()
    return events.index("done") >= 2


def sharded(model, **options):
    for block in model:
        fully_shard(block, **options)
    return fully_shard(model, **options)


@scenario
def fsdp_inside(compile):
    return train(compile(sharded(network())))


@scenario
def fsdp_around_each_block(compile):
    model = network()
    for block in model:
        block.forward = compile(block.forward)
    return train(sharded(model))


@scenario
def fsdp_in_float64(compile):
    return train(compile(sharded(network(), mp_policy=MixedPrecisionPolicy(param_dtype=torch.float64))), steps=2)


@scenario
def collectives_keep_their_order(compile):
    def exchange(x):
        total = x.sin()
        dist.all_reduce(total)
        late = dist.all_reduce(top := total * x, dist.ReduceOp.MAX, async_op=True)
        first = x.cos()
        dist.broadcast(first, 0)
        late.wait()
        return top + first + collectives.all_reduce(x * 2, "sum", dist.group.WORLD).exp()

    # Only one rank is compiled, so a collective that is moved, dropped or repeated meets the wrong partner.
    exchange = compile(exchange) if dist.get_rank() == 0 else exchange
    torch.manual_seed(dist.get_rank())
    return [exchange(torch.randn(6)) for _ in range(3)]


def plain(function):
    return function


def run(rank, meeting):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    from datetime import timedelta

    dist.init_process_group("gloo", f"file://{meeting}", timedelta(seconds=90), world_size=2, rank=rank)
    for name, function in SCENARIOS.items():
        if name not in (sys.argv[2:] or SCENARIOS):
            continue
        firesteel.reset()
        try:
            torch.testing.assert_close(function(firesteel.compile), function(plain), rtol=1e-4, atol=1e-5)
        except Exception:
            traceback.print_exc()
            os._exit(1)
        if rank == 0:
            print(json.dumps([name, firesteel.stats()]), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, (sys.argv[1],), nprocs=2, start_method="fork")
