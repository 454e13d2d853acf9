"""Random programs of tensor operations, and their comparison with eager.

A program grows one line at a time, and a line stays if eager can run it. Results that depend on the order of
rounding are tracked, and never reach an operation that would turn a last digit into another answer.
A program that rounds just as eager does is then called with any kind of special value, and any other with the
kinds whose effect does not depend on the order of its sums.
"""

import contextlib
import ctypes
import dataclasses
import mmap
import random
from unittest import mock

import torch
import torch.nn.functional as F
from loop_harness import as_if_large, programs
from native_harness import forbid_page
from special_values import KINDS, with_special_values

import firesteel
from firesteel.capture.interpreter import limits
from firesteel.capture.tensors.models import tensor_rows

# In a line, a, b and c are earlier values, d and e are axes of a, k is a small count, and t is a dtype.
# Its mark is = if it rounds as eager does, ~ if it may not, ! if it needs exact operands, and ^ if its gradient does.
LINES = {
    "pointwise": """
        = {a} + {b} | = {a} - {b} | = {a} * {b} | = {a} * {k} | = 0.5 - {a} | = -{a} | = {a}.add({b}, alpha={k})
        = {a} / ({b}.abs() + 1) | = {a} + {a}.shape[{d}] | ^ {a}.abs() | ^ {a}.relu() | ^ {a}.clamp(-1, {k})
        ^ torch.maximum({a}, {b}) | ! {a} > {b} | ! {a} == {k} | ! {a}.floor() | ! {a}.to({t}) | ! {a} & {b}
        ! {a} // ({b}.abs() + 1) | ! {a} % {k} | ! torch.where({b} > 0, {a}, {c}) | ! {a}.masked_fill({b} < 0, {k})
        ~ {a}.tanh() | ~ {a}.sigmoid() * {b} | ~ {a}.sin() | ~ F.gelu({a}) | ~ F.silu({a}) | ~ ({a} * {a} + 1).rsqrt()
        = {a} + {b} * {c} | = {a} * {b}.transpose({d}, {e}) | = {a} - {b}.unsqueeze({d}) | = {a} + {b}.flip({d})
        = {a}.float() | = {a}.double() | = torch.ones_like({a}) | = torch.arange({a}.shape[-1]) + {a}
    """,
    "views": """
        = {a}.transpose({d}, {e}) | = {a}.movedim({d}, 0) | = {a}.unsqueeze({d}) | = {a}.flatten() | = {a}.clone()
        = {a}.flatten({d}) | = {a}.reshape({a}.shape[{d}], -1) | = {a}.reshape(-1, {a}.shape[{d}]) | = {a}[{k}:]
        = {a}.unflatten({d}, (2, -1)) | = {a}[..., ::{k}] | = {a}[..., :-1] | = {a}[:, 1:{k}] | = {a}.select({d}, -1)
        = {a}.select({d}, 0) | = {a}.expand({k}, *{a}.shape) | = {a}.expand_as({b}) | = {a}.contiguous()
        = {a}.chunk(2, {d})[-1] | = {a}.flip({d}) | = {a}.diagonal(0, {d}, {e}) | = {a}.unfold({d}, 2, {k})
        = {a}.repeat_interleave(2, {d}) | = {a}.tile(2) | = {a}.roll({k}, {d}) | = {a}.tril({k} - 2)
        = torch.cat([{a}, {b}], {d}) | = torch.cat([{a}, {a} * 2, {b}, {a}], {d}) | = torch.stack([{a}, {b}], {d})
        = F.pad({a}, ({k}, 1), value=1) | = F.pad({a}, (0, -1, 1, {k})) | = F.pad({a}, (1, 1), mode="reflect")
    """,
    "reductions": """
        ~ {a}.sum({d}) | ~ {a}.sum({d}, keepdim=True) | ~ {a}.sum() | ~ {a}.mean(({d}, {e}), keepdim=True)
        ~ {a} - {a}.mean({d}, keepdim=True) | ^ {a}.amax({d}) | ^ {a}.amin({d}, keepdim=True) | ! {a}.argmax({d})
        ! {a}.any({d}) | ^ {a}.min({d}).values | ~ {a}.softmax({d}) | ~ {a}.log_softmax({d}) | ~ {a}.cumsum({d})
        ~ F.layer_norm({a}, {a}.shape[-1:], eps=0.5) | ~ {a}.var({d}, correction=0, keepdim=True) | ~ {a}.logsumexp({d})
        ~ {a} * ({a} * {b}).sum({d}, keepdim=True) | ^ F.max_pool2d({a}, 3, 2, 1) | ~ F.avg_pool2d({a}, 2, 1, 1)
        ~ F.adaptive_avg_pool1d({a}, {k}) | ~ F.interpolate({a}, 5, mode="linear") | ~ F.instance_norm({a}, eps=0.5)
        ~ F.group_norm({a}, 2, eps=0.5) | ! {a}.cummax({d}).indices | ~ {a} - {b}.mean() | ! {a}.max({d}, True).indices
    """,
    "products": """
        ~ {a} @ {b} | ~ {a} @ {b}.mT | ~ F.linear({a}, {b}, {b}[:, 0]) | ~ {a}.mT @ {a}
        ~ F.conv1d({a}, {b}[..., :3], padding=1) | ~ F.scaled_dot_product_attention({a}[None], {b}[None], {b}[None])
    """,
    "indexing": """
        ! {a}[{b}.long() % {a}.shape[0]] | ! {a}.index_select({d}, {b}.flatten()[:5].long() % {a}.shape[{d}])
        ! {a}.gather({d}, {b}.long() % {a}.shape[{d}]) | ! {a}[..., {b}.flatten()[:2].long()] | ! {a}[{b} > 0]
        ! {a}[{b}.long() % {a}.shape[0], {c}.long() % {a}.shape[1]] | ! {a}.long() // {b}.flatten()[0].long()
        ! {a}.long().scatter_add({d}, {b}.long() % {a}.shape[{d}], {c}.long()) | ! {a}.sort({d}).values
        ! {a}.scatter_reduce({d}, {b}.long() % {a}.shape[{d}], {c}, "amax")
        ! {a}.index_fill({d}, {b}.flatten()[:2].long() % {a}.shape[{d}], {k})
    """,
    "writes": """
        = {a}.add_({b}.clone()) | = {a}.mul_({k}) | = {a}.copy_({b}.clone()) | = {a}.zero_() | ^ {a}.relu_()
        = {a}.select({d}, 0).fill_({k}) | = {a}[1:].copy_({a}[:-1].clone()) | = {a}[..., ::2].sub_(1)
        = {a}.sub_({a}.flip({d})) | ~ {a}.sub_({a}.mean({d}, keepdim=True)) | ! {a}.masked_fill_({b} > 0, {k})
        ! {a}.index_copy_({d}, {b}.flatten()[:1].long() % {a}.shape[{d}], {c}.narrow({d}, 0, 1).clone())
        ! {a}.index_put_(({b}.flatten()[:1].long().clone(),), {a}[-1] * 2)
        ! {a}.index_add_({d}, {b}.flatten()[:2].long() % {a}.shape[{d}], {c}.narrow({d}, 0, 2).clone())
    """,
    # `step` is a random line over the state h, the row x and an earlier value.
    "loops": """
        ~ scanned({step}, {a}, {d}) | ~ scanned({step}, {a}, {d})[-1] | ~ folded({step}, {a}, {d})
        ~ filled({step}, {a}, {d}) | ~ scanned(lambda h, x: folded({step}, x + h, 0) + h, {a}, {d})
    """,
}
LINES = {
    family: [line.strip().split(" ", 1) for row in text.strip().splitlines() for line in row.split("|")]
    for family, text in LINES.items()
}
FAMILIES = tuple(family for family in LINES if family != "loops")
STEPS = [text for family in FAMILIES[:4] for mark, text in LINES[family] if mark in "=~" and "{t}" not in text]
DTYPES = [torch.float32] * 8 + [torch.int64] * 2
DTYPES += [torch.float64, torch.bfloat16, torch.float16, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
SIZES = [2, 2, 3, 4, 4, 5, 6, 8, 9, 16, 17, 32, 35, 70]
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
ORDERLESS_KINDS = "nan", "zeros", "mask"
# ATen's kernels disagree on whether padding meets a NaN weight, and on a NaN query that has few keys.
UNSETTLED_AT_NAN = "F.conv1d", "F.scaled_dot_product_attention"
LARGEST_VALUE, MOST_ELEMENTS, LONGEST_LOOP = 100, 400_000, 20


def scanned(step, xs, dim):
    h, states = xs.select(dim, 0).sin(), []
    for x in xs.unbind(dim):
        h = (step(h, x) / 8).tanh().expand_as(h) + x / 2
        states.append(h)
    return torch.stack(states)


def folded(step, xs, dim):
    h = xs.select(dim, 0).sin()
    for t in reversed(range(xs.shape[dim])):
        h = (step(h, xs.select(dim, t)) / 8).tanh().expand_as(h) + h / 2
    return h


def filled(step, xs, dim):
    out = xs.sin().movedim(dim, 0).clone()
    for t in range(1, len(out)):
        out[t] += (step(out[t - 1].clone(), xs.select(dim, t)) / 8).tanh()
    return out


SCOPE = {"torch": torch, "F": F, "scanned": scanned, "folded": folded, "filled": filled}


@dataclasses.dataclass
class Input:
    axes: list  # for each, the number of one of the program's sizes, or None for 1
    dtype: torch.dtype
    order: list  # of the axes in memory
    step: int  # between the elements of the innermost axis
    margin: int  # unused elements at each end of a row

    def make(self, sizes, generator, kind=None):
        """The tensor, and the memory around it, which ends at pages that cannot be read or written."""
        shape = [1 if self.axes[axis] is None else sizes[self.axes[axis]] for axis in self.order]
        padded = [*shape[:-1], shape[-1] * self.step + 2 * self.margin]
        values = torch.randint(-12, 13, padded, generator=generator)
        values = values / 4 if self.dtype.is_floating_point else values > 0 if self.dtype == torch.bool else values // 3
        values = with_special_values(values.to(self.dtype), kind, generator) if kind else values
        memory = fenced(values.numel(), self.dtype, at_end=bool(sum(sizes) % 2)).view(padded).copy_(values)
        tensor = memory[..., self.margin : padded[-1] - self.margin : self.step]
        return tensor.permute([self.order.index(axis) for axis in range(len(shape))]).detach(), memory


def fenced(count, dtype, at_end=True):
    size, page = count * dtype.itemsize, mmap.PAGESIZE
    if not size:
        return torch.empty(0, dtype=dtype)
    pages = -(-size // page)
    memory = mmap.mmap(-1, (pages + 2) * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for fence in (0, pages + 1):
        forbid_page(start + fence * page)
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=(pages + 1) * page - size if at_end else page)


def overlaps_itself(x):
    reach = 1
    for stride, size in sorted((stride, size) for stride, size in zip(x.stride(), x.shape) if size > 1):
        if stride < reach:
            return True
        reach += (size - 1) * stride
    return False


class Program:
    def __init__(self, seed, families=FAMILIES, symbolic=False, gradients=0, longest=12, special_calls=2):
        """`gradients` is the order of the derivatives that are compared."""
        self.special_calls = special_calls  # at most
        self.random, self.seed, self.symbolic, self.gradients = random.Random(seed), seed, symbolic, gradients
        choice = self.random.choice
        self.sizes = [choice(SIZES) for _ in range(3)]
        axes = [choice([0, 1, 2, 0, 1, 2, None]) for _ in range(choice([1, 2, 2, 3, 3, 3, 4]))]
        while len(axes) == 4 and max(self.sizes) > 20:
            self.sizes = [choice(SIZES) for _ in range(3)]
        dtype = choice(DTYPES)
        self.inputs = [self.new_input(axes, choice([dtype, dtype, choice(DTYPES)])) for _ in range(choice([1, 2, 3]))]
        self.names = [f"x{number}" for number in range(len(self.inputs))]
        self.lines, self.unread = [], []
        self.values = dict(zip(self.names, self.arguments(self.sizes, 0)[0]))
        self.rounded = set()  # the storages whose values may differ from eager's in the last digits
        self.tolerance = 0
        for _ in range(self.random.randint(2, longest)):
            family = choice(families)
            any(self.try_line(family) for _ in range(12))
        outputs = dict.fromkeys([*self.unread, *self.random.sample(list(self.values), 1)])
        body = "".join(f"    {line}\n" for line in self.lines)
        self.source = f"def program({', '.join(self.names)}):\n{body}    return {', '.join(outputs)},\n"

    def __str__(self):
        mode = f"seed={self.seed}, symbolic={self.symbolic}, gradients={self.gradients}"
        return "\n".join([f"# {mode}, sizes={self.sizes}", *[f"# {each}" for each in self.inputs], self.source])

    def new_input(self, axes, dtype):
        choice, chance = self.random.choice, self.random.random
        if chance() < 0.4:
            axes = [None if chance() < 0.2 else axis for axis in axes[choice([0, 0, len(axes) - 1]) :]]
        order = self.random.sample(range(len(axes)), len(axes)) if chance() < 0.3 else list(range(len(axes)))
        return Input(axes, dtype, order, choice([1] * 6 + [2, 3]), choice([0] * 5 + [1]))

    def arguments(self, sizes, call, kind=None):
        generator = torch.Generator().manual_seed(self.seed + call)
        tensors, memories = zip(*[each.make(sizes, generator, kind) for each in self.inputs])
        return [x.requires_grad_(self.gradients > 0 and x.is_floating_point()) for x in tensors], memories

    def try_line(self, family):
        choice, names = self.random.choice, list(self.values)
        mark, text = choice(LINES[family])
        a, b, c = choice(names[-2:] + self.unread + names), choice(names), choice(names)
        if family == "loops":
            if max(self.values[a].shape, default=0) > LONGEST_LOOP:
                return False
            operands = dict(a="h", b=choice(["x", "x", "{b}"]), c=choice("hx"), d=-1, e=choice([0, -1]), k="{k}")
            text = text.replace("{step}", f"lambda h, x: {choice(STEPS).format(**operands)}")
        axes = range(-self.values[a].dim(), 0) or [0]
        fields = dict(a=a, b=b, c=c, d=choice(axes), e=choice(axes), k=choice([1, 2, 3]), t=choice(DTYPES))
        operands = [fields[name] for name in "abc" if f"{{{name}}}" in text]
        inexact = any(storage(self.values[name]) in self.rounded for name in operands)
        if inexact and (mark == "!" or (mark == "^" and self.gradients)):
            return False
        if family == "writes" and (
            overlaps_itself(self.values[a]) or (inexact and not self.values[a].is_floating_point())
        ):
            return False
        line = text.format(**fields)
        try:
            result = eval(line, SCOPE | self.values)
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError):
            return False
        if family != "writes" and not (0 < result.numel() <= MOST_ELEMENTS and result.dim() <= 5 and moderate(result)):
            return False
        if result.is_floating_point() and (inexact or mark == "~"):
            self.rounded.add(storage(result))
        for value in [result, *map(self.values.get, operands)] if self.rounded or self.gradients else ():
            self.tolerance = max(self.tolerance, TOLERANCE.get(value.dtype, 0))
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {line}")
        self.values[name] = result
        self.unread = [each for each in self.unread if each not in operands] + [name]
        return True

    def calls(self):
        """The sizes of each call, and its kind of special values."""
        choice, limit = random.Random(self.seed).choice, max(self.sizes) + 2
        grown = [size + 2 for size in self.sizes]
        others = [min(choice([size, size, 0, 1, *SIZES[:8]]), limit) for size in self.sizes]
        plain = [self.sizes, grown, others] if self.symbolic else [self.sizes] * 2
        kinds = ORDERLESS_KINDS if self.tolerance else KINDS
        kinds = [kind for kind in kinds if kind != "nan" or not any(each in self.source for each in UNSETTLED_AT_NAN)]
        kinds = random.Random(self.seed).sample(kinds, min(self.special_calls, len(kinds)))
        return [*((sizes, None) for sizes in plain), *((self.sizes, kind) for kind in kinds)]

    def observe(self, function, *call):
        arguments, memories = self.arguments(*call)
        try:
            results = function(*arguments)
            slopes = gradients_of(results, arguments, self.gradients) if self.gradients else []
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
            if isinstance(error, firesteel.FiresteelError):
                raise
            return type(error), list(memories)
        tensors = [*arguments, *results]
        sharing = [[storage(a) == storage(b) for b in tensors if b.numel()] for a in results if a.numel()]
        return sharing, [*results, *memories, *slopes]

    def check(self, evaluated=False):
        """Raises unless the results, their aliasing, any exception and all the inputs' memory are eager's."""
        namespace = {**SCOPE, "__name__": "random_program"}
        exec(compile(self.source, f"<program {self.seed}>", "exec"), namespace)
        function = namespace["program"]
        fast = firesteel.compile(function, dynamic=self.symbolic, verify="never")
        short_loops = mock.patch.multiple(limits, FEWEST_ROLLED=2, WORTH_ROLLING=[(2, 0)], WORTH_SYMBOLS=0)
        lazy_rows = mock.patch.object(tensor_rows, "MOST_UNBOUND", 2)
        with (
            short_loops,
            lazy_rows,
            programs(evaluated) as made,
            as_if_large() if self.seed % 2 else contextlib.nullcontext(),
        ):
            for call, (sizes, kind) in enumerate(self.calls()):
                (want, wanted), (got, found) = (self.observe(each, sizes, call, kind) for each in (function, fast))
                where = f"with sizes {sizes} and {kind or 'plain'} values"
                assert want == got, f"{where}, {want} became {got}"
                for number, (a, b) in enumerate(zip(wanted, found, strict=True)):
                    bound = 4 * self.tolerance * (1 + largest_finite(a)) if a.is_floating_point() else 0
                    message = lambda text: f"tensor {number} {where}: {text}"
                    torch.testing.assert_close(b, a, rtol=0, atol=bound, equal_nan=True, msg=message)
        return made


def storage(x):
    return x.untyped_storage().data_ptr()


def largest_finite(x):
    return float(x.detach().double().nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0


def moderate(x):
    return not x.is_floating_point() or bool((x.abs() <= LARGEST_VALUE).all())


def gradients_of(results, arguments, order=1):
    outputs, inputs = ([x for x in each if x.requires_grad] for each in (results, arguments))
    slopes = [(torch.arange(x.numel()) % 5 - 2).view(x.shape).to(x.dtype) for x in outputs]
    found = torch.autograd.grad(outputs, inputs, slopes, create_graph=order > 1, allow_unused=True) if outputs else []
    found = [each for each in found if each is not None]
    return found + gradients_of([*found, *outputs[:1]], arguments, order - 1) if order > 1 else found
