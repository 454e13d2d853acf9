"""Differentiates PyTorch's own operator samples (OpInfo) twice across a compiled call, and compares with eager.

    python tests/training/second_order_sweep.py [--samples 2] [-k add,mul]

The graphs go through every pass and then run in ATen, since what is under test is autograd and not the kernels.
"""

import argparse
import itertools
import sys
import warnings
from unittest import mock

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import firesteel
from firesteel import pipeline
from firesteel.report import logs
from firesteel.targets import aten


def differentiable(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor) and each.requires_grad]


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


def fault_in(op, sample):
    def program(x, args, kwargs):
        x, args, kwargs = tree_map_only(torch.Tensor, torch.clone, (x, args, kwargs))
        return op.op(x, *args, **kwargs)

    operands = sample.input, sample.args, sample.kwargs
    try:
        expected = derivatives(program, operands)
    except Exception:
        return None
    firesteel.reset()
    try:
        with logs.captured("perf_hints") as hints:
            found = derivatives(firesteel.compile(program, verify="never"), operands)
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6, equal_nan=True)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    for hint in (each for each in hints if "operator by operator" in each):
        print(f"note: {op.name}: {hint}", flush=True)
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("-k", type=lambda text: text.split(","))
    chosen, faults, tried = parser.parse_args(), 0, 0
    warnings.simplefilter("ignore")
    target = pipeline.code_generator
    in_aten = lambda *args: target(*args)._replace(compile=aten.compile_functional)
    with mock.patch("firesteel.pipeline.code_generator", in_aten):
        for op in op_db:
            if not op.supports_autograd or torch.float64 not in op.supported_backward_dtypes("cpu"):
                continue
            if "sparse" in op.name or (chosen.k and op.name not in chosen.k):
                continue
            samples = itertools.islice(op.sample_inputs("cpu", torch.float64, requires_grad=True), 30)
            samples = [each for each in samples if any(x.numel() > 1 for x in differentiable(each.input))]
            for sample in samples[:: max(len(samples) // chosen.samples, 1)][: chosen.samples]:
                tried += 1
                if (fault := fault_in(op, sample)) is not None:
                    faults += 1
                    print(f"FAULT {op.name}.{op.variant_test_name}: {fault}", flush=True)
    print(f"{faults} faults in {tried} samples")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
