"""Differentiates PyTorch's own operator samples (OpInfo) twice across a compiled call, in native code.

    python tests/training/second_order_sweep.py [--samples 2] [--every 20] [-k add,mul]

Each sample must give eager's derivatives under hooks, and pass `gradgradcheck` if eager does. A note names each whose
derivatives ran operator by operator.
"""

import argparse
import contextlib
import itertools
import sys
import warnings
from unittest import mock

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import firesteel
from firesteel.report import logs
from firesteel.runtime.autograd.eager_graph import EagerGraph


def is_differentiable(value):
    return isinstance(value, torch.Tensor) and value.requires_grad


def differentiable(tree):
    return list(filter(is_differentiable, tree_leaves(tree)))


def derivatives(function, operands):
    """The first and second ones, with a hook on each result."""
    torch.manual_seed(0)
    inputs, outputs = differentiable(operands), differentiable(function(*operands))
    loss = sum((each * torch.randn_like(each.detach().contiguous())).sum().real for each in outputs)
    slopes = torch.autograd.grad(loss, inputs, create_graph=True, allow_unused=True)
    for output in outputs:
        output.register_hook(lambda gradient: None if gradient is None else gradient * 0.5)
    total = loss + sum(each.square().sum() for each in differentiable(slopes))
    return slopes, torch.autograd.grad(total, inputs, allow_unused=True)


def gradgradcheck(function, operands):
    leaves, spec = tree_flatten(operands)

    def of_points(*points):
        given = iter(points)
        arguments = tree_unflatten([next(given) if is_differentiable(each) else each for each in leaves], spec)
        return tuple(differentiable(function(*arguments)))

    torch.manual_seed(0)
    return torch.autograd.gradgradcheck(of_points, differentiable(operands), fast_mode=True)


def check(op, sample):
    """Raise at a fault. Return None if eager has no such derivatives, and otherwise a list of notes."""

    def program(x, args, kwargs):
        x, args, kwargs = tree_map_only(torch.Tensor, torch.clone, (x, args, kwargs))
        return op.op(x, *args, **kwargs)

    operands = sample.input, sample.args, sample.kwargs
    try:
        expected = derivatives(program, operands)
    except Exception:
        return None
    is_checkable = False
    with contextlib.suppress(Exception):
        is_checkable = gradgradcheck(program, operands)
    firesteel.reset()
    compiled = firesteel.compile(program, verify="never")
    with logs.captured("perf_hints") as hints:
        derivatives(compiled, operands)
        with mock.patch.object(EagerGraph, "gradients", autospec=True, side_effect=EagerGraph.gradients) as in_eager:
            found = derivatives(compiled, operands)
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6, equal_nan=True)
        assert not is_checkable or gradgradcheck(compiled, operands)
    notes = sorted({each for each in hints if "operator by operator" in each})
    assert notes or not in_eager.called, "eager's functions ran, and no hint says why"
    return notes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--samples", type=int, default=2, help="of each operator")
    parser.add_argument("--every", type=int, default=1, help="take one operator in so many")
    parser.add_argument("--first", type=int, default=0, help="with --every, which of them")
    parser.add_argument("-k", type=lambda text: text.split(","))
    chosen, faults, noted, tried = parser.parse_args(), 0, 0, 0
    warnings.simplefilter("ignore")
    ops = [op for op in op_db if op.supports_autograd and torch.float64 in op.supported_backward_dtypes("cpu")]
    ops = [op for op in ops if "sparse" not in op.name and (not chosen.k or op.name in chosen.k)]
    for op in ops[chosen.first :: chosen.every]:
        name = f"{op.name}.{op.variant_test_name}".rstrip(".")
        samples = itertools.islice(op.sample_inputs("cpu", torch.float64, requires_grad=True), 30)
        samples = [each for each in samples if any(x.numel() > 1 for x in differentiable(each.input))]
        for sample in samples[:: max(len(samples) // chosen.samples, 1)][: chosen.samples]:
            try:
                notes = check(op, sample)
            except Exception as error:
                faults, notes = faults + 1, []
                print(f"FAULT {name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
            tried += notes is not None
            noted += bool(notes)
            for note in notes or ():
                print(f"note: {name}: {note}", flush=True)
    print(f"{faults} faults and {noted} notes in {tried} samples, of {len(ops)} operators")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
