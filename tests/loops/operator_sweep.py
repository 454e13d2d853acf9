"""Runs PyTorch's own operator samples (OpInfo) through `firesteel.compile`, and compares with eager.

    python tests/loops/operator_sweep.py [--dtypes float32,int64] [--variants plain,strided] [-k add,mul]

Each operator runs in a process of its own, so a crash or a hang costs that operator alone. Each ends with a line
of progress, and `--start` takes a run up again at that line's number. In the variant `special`, a sample that has
native code is called again with each kind of special value.

With `--device cuda` all run in one process, since CUDA does not survive a fork, and without the variant `errors`.
"""

import argparse
import collections
import contextlib
import functools
import gc
import itertools
import logging
import multiprocessing
import os
import random
import resource
import signal
import sys
import warnings
from copy import deepcopy
from typing import NamedTuple

import torch
from loop_harness import calls_in, programs
from special_values import KINDS, with_special_values
from torch.testing._internal.common_methods_invocations import BinaryUfuncInfo, UnaryUfuncInfo, op_db
from torch.utils._pytree import tree_flatten, tree_map_only

import firesteel

DTYPES = "float32 float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()
VARIANTS = "plain strided channels_last symbolic symbolic_channels_last gradients errors special".split()
TOLERANCE = {torch.float64: 1e-8, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
MOST_SPLIT = 12  # operators whose plain float32 samples may fail to be one graph
CPU_SECONDS = 300
device = "cpu"
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Result(NamedTuple):
    eager: torch.Tensor
    ours: torch.Tensor
    input: torch.Tensor
    kind: str
    is_gradient: bool

    def neither_is_finite(self):
        return ~self.eager.isfinite() & ~self.ours.isfinite()


# The elements for which eager has no one answer, by operator.
UNSETTLED = {
    name: elements
    for names, elements in {
        # The last few elements of ATen's loops differ from its vectors.
        "hardtanh relu6 hardswish hardshrink softshrink": lambda r: r.is_gradient and r.input.isnan(),
        "elu celu selu": lambda r: r.is_gradient and r.input.isnan() & (r.eager.isnan() ^ r.ours.isnan()),
        "logit": lambda r: r.is_gradient and (r.input == 0) & (r.ours == -r.eager),
        # Running moments meet an infinity in an order of their own, and end in NaN or in that infinity.
        "var_mean std_mean native_layer_norm": lambda r: r.neither_is_finite(),
        # So do the factors that a group's statistics are folded into. Its gradient weighs their overflow by 0.
        "native_group_norm group_norm": lambda r: (
            r.neither_is_finite() | (r.eager.isnan() & (r.is_gradient and r.kind == "huge"))
        ),
        # Its terms cancel: one unit in the last place of the input moves eager's gradient a millionfold.
        "linalg.householder_product": lambda r: r.is_gradient and r.kind == "equal",
    }.items()
    for name in names.split()
}
# The sign of a zero differs between those vectors and last elements.
ANY_ZERO = "softshrink max.binary min.binary maximum minimum clamp clamp_min clamp_max".split()


def comparable(op, dtype):
    """Leaves out what has no single right answer, reseeds the generator or is not a dense tensor."""
    reseeds = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    excluded = any(word in op.name for word in ("empty", "sparse", "resize", "jiterator"))
    return dtype in op.supported_dtypes(device) and not (op.has_nondeterministic_output or reseeds or excluded)


def samples_of(op, dtype, variant, count, seed):
    """The usual first few for plain float32, and otherwise a choice that starts with a tensor of some size."""
    if variant == "errors":
        wanted = op.error_inputs_func and dtype == torch.float32
        return [error.sample_input for error in op.error_inputs(device)] if wanted else []
    gradients = with_gradients(op, dtype, variant)
    if (variant == "gradients" and not gradients) or ("channels_last" in variant and dtype != torch.float32):
        return []
    every = list(itertools.islice(op.sample_inputs(device, dtype, requires_grad=gradients), 200))
    if variant == "special":
        every = [sample for sample in every if not isinstance(sample.input, torch.Tensor) or sample.input.numel() > 2]
    if "channels_last" in variant:
        every = [sample for sample in every if is_rearranged(sample.input)]
    if (variant, dtype, seed) == ("plain", torch.float32, 0):
        return every[: 2 * count : 2]
    random.Random(f"{dtype}{variant}{seed}").shuffle(every)
    telling = [sample for sample in every if not isinstance(sample.input, torch.Tensor) or sample.input.numel() > 2][:1]
    chosen = [*telling, *(sample for sample in every if sample not in telling)][:count]
    if "channels_last" in variant:
        return [sample.transform(channels_last) for sample in chosen]
    return [sample.noncontiguous() for sample in chosen] if variant == "strided" else chosen


def with_gradients(op, dtype, variant):
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    return differentiable and (variant in ("gradients", "special") or "channels_last" in variant)


def channels_last(x):
    if not isinstance(x, torch.Tensor) or x.dim() not in CHANNELS_LAST or x.layout != torch.strided:
        return x
    return x.detach().contiguous(memory_format=CHANNELS_LAST[x.dim()]).requires_grad_(x.requires_grad)


def is_rearranged(x):
    return isinstance(x, torch.Tensor) and x.dim() in CHANNELS_LAST and not channels_last(x).is_contiguous()


def outcome(function, args, kwargs, gradients):
    """On copies of the arguments, which are compared too, since some operators write to them."""
    torch.manual_seed(0)
    copy = functools.cache(lambda x: deepcopy(x.detach(), storages).requires_grad_(x.requires_grad))
    storages = {}
    args, kwargs = tree_map_only(torch.Tensor, copy, (args, kwargs))
    results = function(args, kwargs)
    if not gradients:
        return results, [each for each in tree_flatten((args, kwargs))[0] if isinstance(each, torch.Tensor)]
    outputs, inputs = (
        [each for each in tree_flatten(tree)[0] if getattr(each, "requires_grad", False)]
        for tree in (results, (args, kwargs))
    )
    slopes = [torch.randn(each.shape).to(each) for each in outputs]
    return results, outputs and torch.autograd.grad(outputs, inputs, slopes, allow_unused=True)


def difference(want, got, precise):
    """Past the tolerance, a float result still passes if it is about as near to float64's as eager's is."""
    (wanted, structure), (found, other) = tree_flatten(want), tree_flatten(got)
    if structure != other:
        return f"{structure} became {other}"
    for number, (a, b) in enumerate(zip(wanted, found)):
        if not isinstance(a, torch.Tensor | float):
            if a != b:
                return f"{a!r} became {b!r}"
            continue
        dtype = getattr(a, "dtype", torch.float32)
        tolerance = TOLERANCE.get(dtype.to_real(), 0)
        try:
            torch.testing.assert_close(b, a, rtol=tolerance, atol=tolerance, equal_nan=True)
        except AssertionError as error:
            if not (tolerance and getattr(b, "dtype", None) == dtype and as_accurate(a, b, precise, number)):
                return f"result {number}: {' '.join(str(error).split())[:200]}"
    return None


def other_strides(want, got):
    """Only a dimension of several elements has a stride that matters."""
    for number, (a, b) in enumerate(zip(tree_flatten(want)[0], tree_flatten(got)[0])):
        dense = isinstance(a, torch.Tensor) and a.layout == torch.strided and a.numel()
        if dense and any(size > 1 and x != y for size, x, y in zip(a.shape, a.stride(), b.stride())):
            return f"result {number} of {list(a.shape)}: strides {a.stride()} became {b.stride()}"
    return None


def as_accurate(eager, ours, precise, number):
    try:
        exact = tree_flatten(precise())[0][number]
        if eager.itemsize == 2:  # where a 16-bit intermediate of eager's overflows, float64's result is the one to give
            eager = eager.where(eager.isfinite(), exact.to(eager.dtype))
        if eager.shape != ours.shape:
            return False
        alike = (ours == eager) | (ours.isnan() & eager.isnan())
        errors = [(each - exact).masked_fill(alike & ~eager.isfinite(), 0).norm() for each in (ours, eager)]
        return bool(errors[0] <= 2 * errors[1] and errors[1].isfinite())
    except RuntimeError:
        return False


def special_difference(want, got, precise, kind, unsettled=lambda *_: False):
    """Each element must be eager's, or else float64's where an intermediate of eager's leaves the dtype's range."""
    for number, (a, b) in enumerate(zip(tree_flatten(want)[0], tree_flatten(got)[0], strict=True)):
        if not (isinstance(a, torch.Tensor) and a.is_floating_point() and a.numel() and a.shape == b.shape):
            if found := difference(a, b, precise):
                return found
            continue
        a, b, tolerance = a.detach(), b.detach(), TOLERANCE[a.dtype]
        largest = float(a.nan_to_num(0, 0, 0).abs().max())
        scale = largest if kind in ("huge", "tiny") else max(largest, 1) if kind == "equal" else 1
        near = functools.partial(b.isclose, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
        # Whether sums that overflow end in NaN or in an infinity depends on their order.
        right = near(a) | (~a.isfinite() & ~b.isfinite() & (kind in ("huge", "extremes")))
        right |= unsettled(a, b, number)
        if not right.all():
            with contextlib.suppress(RuntimeError):
                right |= near(tree_flatten(precise())[0][number].to(a.dtype))
        if not (right.all() or as_accurate(a, b, precise, number)):
            return f"result {number}: {a[~right][:3].tolist()} became {b[~right][:3].tolist()} in {int((~right).sum())}"
    return None


def judge_special_values(op, function, fast, arguments, gradients):
    found, name = [], op.full_name.removeprefix("nn.functional.").removesuffix(".unbiased")
    keeps_signs = isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo) and name not in ANY_ZERO

    def unsettled(eager, ours, number):
        is_gradient = gradients and number >= len(tree_flatten(want[0])[0])
        return name in UNSETTLED and UNSETTLED[name](Result(eager, ours, changed[0][0], kind, is_gradient))

    for kind in KINDS:
        generator = torch.Generator().manual_seed(0)
        changed = tree_map_only(torch.Tensor, functools.partial(refilled, kind=kind, generator=generator), arguments)
        if gradients and name.startswith("grid_sample"):
            keep_grid_finite(*changed)
        want, got = (outcome_or_error(each, *changed, gradients) for each in (function, fast))
        if isinstance(want, Exception) or isinstance(got, Exception):
            fault = type(want) is not type(got) and f"{want!r:.100} became {got!r:.100}"
        else:
            precise = functools.partial(in_float64, function, changed, gradients)
            fault = special_difference(want, got, precise, kind, unsettled)
            fault = fault or (keeps_signs and other_zeros(want[0], got[0]))
        found += [f"{kind}: {fault}"] if fault else []
    return found and ("WRONG", "\n    ".join(found))


def keep_grid_finite(args, kwargs):
    """ATen's own backward kernel crashes on a position that is not finite, unless it pads with zeros."""
    if (args[3] if len(args) > 3 else kwargs.get("padding_mode", "zeros")) not in (0, "zeros"):
        args[1].detach().nan_to_num_().clamp_(-1e4, 1e4)


def other_zeros(want, got):
    if not (isinstance(want, torch.Tensor) and want.is_floating_point()):
        return None
    count = int(((want == 0) & (got == 0) & (want.signbit() != got.signbit())).sum())
    return count and f"{count} zeros changed their sign"


def refilled(x, kind, generator):
    """With the same strides, so that the same code runs."""
    if x.layout != torch.strided or not x.is_floating_point() or 0 in x.stride():
        return x
    values = with_special_values(x.detach().cpu(), kind, generator)
    return deepcopy(x.detach()).copy_(values).requires_grad_(x.requires_grad)


def outcome_or_error(*arguments):
    try:
        return outcome(*arguments)
    except Exception as error:
        return error


def in_float64(function, arguments, gradients):
    widen = lambda x: x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
    return outcome(function, *tree_map_only(torch.Tensor, widen, arguments), gradients)


def is_native(made):
    return any(len(calls_in(program)) < len(program.steps) for program in made)


def judge(op, sample, dtype, variant):
    """None, or the kind of fault and its description."""
    function, gradients = op.op, with_gradients(op, dtype, variant)
    args, kwargs = (sample.input, *sample.args), sample.kwargs

    def call(args, kwargs):
        return function(*args, **kwargs)

    precise = functools.partial(in_float64, call, (args, kwargs), gradients)
    want = outcome_or_error(call, args, kwargs, gradients)
    firesteel.reset()
    fast = firesteel.compile(
        call, fullgraph=not isinstance(want, Exception), dynamic="symbolic" in variant, verify="never"
    )
    try:
        with programs() as made:
            got = outcome(fast, args, kwargs, gradients)
    except firesteel.GraphBreakError as error:
        return "SPLIT", str(error).partition("\n")[0]
    except Exception as error:
        return None if type(error) is type(want) else ("RAISED", f"{error!r} from {error.__cause__!r}"[:300])
    if isinstance(want, Exception):
        return "WRONG", f"eager raises {want!r}"[:200]
    if found := difference(want, got, precise):
        return "WRONG", found
    if variant == "special" and is_native(made):
        return judge_special_values(op, call, fast, (args, kwargs), gradients)
    found = other_strides(want[0], got[0])  # not of gradients, which in eager follow the slopes' layout
    return found and ("STRIDES", found)


def sweep(op, options):
    """An operator that is all ATen's in float32 is not tried again in other dtypes."""
    faults, left, tried = [], set(), 0
    for name in options.dtypes:
        dtype = getattr(torch, name)
        with programs() as made:
            for variant in options.variants if comparable(op, dtype) else ():
                if dtype != torch.float32 and variant not in options.in_every_dtype:
                    continue
                first = (variant, dtype) == ("plain", torch.float32)
                for sample in samples_of(op, dtype, variant, max(3 * first, options.samples), options.seed):
                    tried += 1
                    if fault := judge(op, sample, dtype, variant):
                        faults.append((fault[0], name, variant, f"{fault[1]}\n    {sample.summary()[:400]}"))
                        break
        left.update(call for program in made for call in calls_in(program))
        if dtype == torch.float32 and tried and not is_native(made):
            break
    return faults, left, tried


def isolated(op, options):
    def in_child():
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS + 1))  # a busy machine is no hang
        writer.send(sweep(op, options))

    reader, writer = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    writer.close()
    try:
        return reader.recv()
    except EOFError:
        child.join()
        return [("HUNG" if child.exitcode == -signal.SIGXCPU else "CRASHED", "", "", "")], set(), 0
    finally:
        child.kill()
        child.join()


def main():
    global device
    names = lambda text: text.split(",")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dtypes", type=names, default=DTYPES)
    parser.add_argument("--variants", type=names, default=VARIANTS)
    parser.add_argument("--in-every-dtype", type=names, default=VARIANTS[:-1], help="the others run in float32 alone")
    parser.add_argument("--samples", type=int, default=1, help="for each operator, dtype and variant")
    parser.add_argument("--seed", type=int, default=0, help="chooses other samples")
    parser.add_argument("--part", default="1/1", help="2/3 takes the second of every three operators")
    parser.add_argument("--start", type=int, default=1, help="the number of the first operator to run")
    parser.add_argument("--left", action="store_true", help="list the operators that ran in ATen")
    parser.add_argument("-k", type=names, help="only these operators")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=device)
    options = parser.parse_args()
    if (device := options.device) == "cuda":  # eager's errors there end the process's use of it
        options.variants = [each for each in options.variants if each != "errors"]
    os.environ["FIRESTEEL_STRICT"] = "1"
    os.environ["FIRESTEEL_NO_CACHE"] = "1"  # all samples share one function, whose entries each would have to search
    if device == "cpu":
        torch.manual_seed = torch.default_generator.manual_seed  # the original formats a stack for each absent device
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)  # OpenMP does not survive a fork
    firesteel.compile(lambda x: x.softmax(0) @ x, dynamic=True)(torch.ones(3, requires_grad=True))  # imports, once
    gc.freeze()  # or each child's first full collection copies the whole heap

    ops = [op for op in op_db if any(comparable(op, getattr(torch, name)) for name in options.dtypes)]
    part, parts = map(int, options.part.split("/"))
    counts, split, left = collections.Counter(), set(), set()
    ops = [op for op in ops[part - 1 :: parts] if not options.k or op.full_name in options.k]
    for number, op in list(enumerate(ops, 1))[options.start - 1 :]:
        faults, calls, tried = (isolated if device == "cpu" else sweep)(op, options)
        counts.update({"operators": 1, "samples": tried}, **collections.Counter(fault[0] for fault in faults))
        for kind, dtype, variant, text in faults:
            print(f"{op.full_name} {dtype} {variant}: {kind} {text}", flush=True)
            split.update([op.full_name] if (kind, dtype, variant) == ("SPLIT", "float32", "plain") else [])
        if options.left and calls - left:
            print(f"{op.full_name} leaves {' '.join(sorted(calls - left))}", flush=True)
        left |= calls
        print(f"[{number}/{len(ops)}] {op.full_name}: {tried} samples", file=sys.stderr, flush=True)
    print(dict(counts), f"not one graph in float32: {len(split)} {sorted(split)}")
    return len(split) > MOST_SPLIT or not counts.keys() <= {"operators", "samples", "SPLIT"}


if __name__ == "__main__":
    sys.exit(main())
