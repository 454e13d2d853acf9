"""Small programs of the kinds that PyTorch compilers have been reported to get wrong.

Each situation is met at least three times, since a compiler may answer a first call eagerly.
"""

import random
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

CALLS = range(3)


def outcome(fn, *args):
    """The result of a call, or the name of the built-in exception class that would catch it."""
    try:
        return fn(*args)
    except Exception as error:
        return next(cls.__name__ for cls in type(error).__mro__ if cls.__module__ == "builtins")


def share_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


# Numerics: special values, integers and low precision


def case_nan_passes_through_chained_trigonometry(compile):
    """A NaN stays a NaN through pairs of functions that have a closed form together."""

    def program(x):
        slope = x.log().atan()
        return slope.sin(), slope.cos()

    f = compile(program, fullgraph=True)
    return [(f(-torch.rand(1) - 0.5), f(torch.randn(37))) for _ in CALLS]


def case_adding_zero_clears_negative_zero(compile):
    """Adding zero turns -0.0 into +0.0, while negating and scaling carry the sign along."""

    def program(x):
        zero = x.trunc()
        return 1 / -zero, (zero * 3).signbit(), 1 / (zero + 0.0), 1 / (x.new_zeros(x.shape) + zero)

    f = compile(program, fullgraph=True)
    return [f(torch.rand(21) * 1.8 - 0.9) for _ in CALLS]


def case_float_floor_division_near_whole_quotients(compile):
    """A quotient just below a whole number is floored down, even if plain division rounds it up."""
    f = compile(lambda position, width: position // width, fullgraph=True)
    widths = torch.tensor([0.05, 0.3, 0.7, -0.9]).unsqueeze(1)
    return [f(torch.randint(-60, 60, (4, 19)) * widths, widths) for _ in CALLS]


def case_int32_overflow_wraps_before_widening(compile):
    """Products and sums of int32 wrap around before they are compared or widened."""

    def program(key):
        mixed = key * 40503 + key * 977
        return mixed.long(), mixed < 0, key + 2_000_000_000 > key

    f = compile(program, fullgraph=True)
    return [f(torch.randint(10**8, 10**9, (n,), dtype=torch.int32)) for n in (1, 35) for _ in CALLS]


def case_integer_division_signs_and_zero_divisor(compile):
    """Integer division follows each rounding rule for all signs and raises on a zero divisor."""

    def program(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")

    f = compile(program, fullgraph=True)
    seen = []
    for has_zero in (False, True, False):
        for _ in CALLS:
            b = torch.randint(1, 9, (27,)) * (torch.randint(0, 2, (27,)) * 2 - 1)
            if has_zero:
                b[25] = 0
            seen.append(outcome(f, torch.randint(-99, 99, (27,)), b))
    return seen


def case_explicit_narrowing_cast_rounds(compile):
    """A cast to 16 bits and back really rounds, so the rounding error can be measured."""

    def program(x):
        return x - x.half().float(), x - x.bfloat16().float()

    f = compile(program, fullgraph=True)
    return [f(torch.randn(3, 23) * 500) for _ in CALLS]


def case_bfloat16_compared_with_python_float(compile):
    """A Python float is rounded to bfloat16 before a bfloat16 tensor is compared with it."""
    f = compile(lambda x: (x == 0.3, x > 0.3, x <= 0.7), fullgraph=True)
    levels = torch.tensor([0.1, 0.3, 0.7, 0.9], dtype=torch.bfloat16)
    return [f(levels[torch.randint(0, 4, (45,))]) for _ in CALLS]


def case_scalars_do_not_widen_dtypes(compile):
    """Python numbers and zero-dimensional tensors take part in promotion by category only."""

    def program(counts, reward, wide):
        picked = torch.where(counts > 2, reward, 0.0)
        return picked, picked * wide, counts + 1, counts * reward, counts * wide, counts / 2

    f = compile(program, fullgraph=True)
    return [f(torch.randint(0, 6, (9,), dtype=torch.int16), 1.5, torch.rand((), dtype=torch.float64)) for _ in CALLS]


# Numerics: reductions, shapes and indices


def case_instance_norm_over_millions_of_values(compile):
    """Statistics of a large plane whose mean is far from zero keep their accuracy."""
    f = compile(lambda x: (F.instance_norm(x), x.sum((2, 3))), fullgraph=True)
    seen = []
    for _ in CALLS:
        normalised, total = f(torch.rand(1, 2, 1700, 1900) + 8.1)
        seen.append((normalised[..., ::97, ::89].clone(), total))
    return seen


def case_flat_argmax_of_permuted_tensor(compile):
    """A flat argmax or argmin counts positions in logical order, whatever the memory order."""

    def program(volume):
        scores = volume.permute(2, 0, 1) * 2
        return scores.argmax(), scores.argmin(), volume[0].T.abs().argmax()

    f = compile(program, fullgraph=True)
    return [f(torch.randn(3, 7, 11)) for _ in CALLS]


def case_argmax_takes_first_of_equal_values(compile):
    """Among equal extremes the first index wins, along either axis."""

    def program(votes):
        return votes.argmax(0), votes.argmax(1), votes.float().argmin(1), votes.max(1).indices

    f = compile(program, fullgraph=True)
    return [f(torch.randint(0, 4, (41, 53))) for _ in CALLS]


def case_byte_extremes_ignore_unused_lanes(compile):
    """Extremes of 8-bit values that are all of one sign are not disturbed by zero padding."""

    def program(bright, dark):
        return bright.amin(), bright.argmin(), dark.amax(), dark.argmax()

    f = compile(program, fullgraph=True)
    return [
        f(
            torch.randint(20, 250, (n,), dtype=torch.uint8),
            torch.randint(-120, -9, (n,), dtype=torch.int8),
        )
        for n in (21, 83)
        for _ in CALLS
    ]


def case_reduction_over_mixed_layouts_with_tails(compile):
    """A reduction over operands of opposite layouts is right when no size fills whole vectors."""

    def program(image):
        cube = F.pad(image.tanh(), (0, 0, 0, 0, 0, 30), value=0.25)
        return (cube * cube.permute(3, 2, 0, 1)).sum(3)

    f = compile(program, fullgraph=True)
    return [f(torch.randn(1, 35, 35, 5).permute(0, 3, 1, 2)) for _ in CALLS]


def case_normalising_over_axes_that_include_size_one(compile):
    """Weights normalised over several axes are right when one of those axes has size one."""

    def program(energy, beta):
        weight = (energy * beta.view(-1, 1, 1, 1)).neg().exp()
        return weight * weight.sum((1, 2, 3), keepdim=True).reciprocal() * 500

    f = compile(program, fullgraph=True)
    return [f(torch.rand(3, 1, 24, 37), torch.rand(3)) for _ in CALLS]


def case_cat_skips_flat_empty_tensor(compile):
    """A one-dimensional empty tensor may start a concatenation of any rank, even of empty parts."""
    f = compile(lambda history, step: torch.cat((history, step * 2), -2), fullgraph=True)
    seen = []
    for length in (3, 0):
        seen += [f(torch.empty(0), torch.randn(2, length, 5)) for _ in CALLS]
    return seen


def case_index_select_rejects_negative_index(compile):
    """Subscripts wrap a negative index, whereas index_select refuses it."""
    subscript = compile(lambda table, rows: table[rows] + 1, fullgraph=True)
    select = compile(lambda table, rows: table.index_select(0, rows) + 1, fullgraph=True)
    seen = []
    for last in (4, -2, 6):
        for _ in CALLS:
            table, rows = torch.randn(6, 3), torch.tensor([1, 0, last])
            seen.append((outcome(select, table, rows), outcome(subscript, table, rows)))
    return seen


# Views, aliasing and mutation


def case_neutral_arithmetic_returns_a_copy(compile):
    """Multiplying by one or adding zero gives a new tensor that the caller may overwrite."""
    f = compile(lambda weights, offsets: (weights * 1.0, offsets + 0), fullgraph=True)
    seen = []
    for _ in CALLS:
        inputs = torch.randn(10), torch.randn(10)
        outputs = f(*inputs)
        for output in outputs:
            output.fill_(7)
        seen.append(([share_memory(a, b) for a, b in zip(inputs, outputs)], inputs))
    return seen


def case_snapshot_taken_before_source_changes(compile):
    """A copy into one input holds the values that the other had before its update."""

    def program(previous, current):
        previous[:] = current[:]
        current.mul_(0.5)

    f = compile(program, fullgraph=True)
    seen = []
    for _ in CALLS:
        previous, current = torch.zeros(5, 6), torch.randn(5, 6)
        f(previous, current)
        seen.append((previous, current))
    return seen


def case_shift_in_place_after_indexed_write(compile):
    """An in-place update that reads other positions sees none of its own writes."""

    def program(ring, slots, fresh):
        ring[slots] = fresh
        ring.sub_(ring.flip(0))

    f = compile(program, fullgraph=True)
    seen = []
    for _ in CALLS:
        ring = torch.randn(9, 20)
        f(ring, torch.randperm(9)[:2], torch.randn(2, 20))
        seen.append(ring)
    return seen


def case_inputs_begin_to_overlap(compile):
    """Inputs that were separate on early calls and overlap later see each other's updates."""

    def program(target, other):
        target.add_(10)
        return other * target

    f = compile(program, fullgraph=True)
    seen = [f(torch.randn(6), torch.randn(6)) for _ in CALLS]
    for shift in (3, 1, 6):
        for _ in CALLS:
            pool = torch.randn(12)
            seen.append((f(pool[:6], pool[shift : shift + 6]), pool))
    return seen


def case_results_keep_layout_of_first_operand(compile):
    """Elementwise results have eager's strides when the first operand is transposed."""

    def program(a, b):
        return a + b, a.copysign(b), a.div(b.abs() + 1, rounding_mode="floor")

    f = compile(program, fullgraph=True)
    seen = []
    for _ in CALLS:
        results = f(torch.randn(7, 4).T, torch.randn(4, 7))
        seen.append((results, [result.stride() for result in results]))
    return seen


def case_update_of_clone_spares_the_original(compile):
    """In-place work on a clone, or on a view of it, leaves the input as it was."""

    def program(x):
        scratch = x.clone()
        scratch.relu_()
        scratch[1].neg_()
        return scratch - x, scratch

    f = compile(program, fullgraph=True)
    seen = []
    for _ in CALLS:
        x = torch.randn(3, 8)
        difference, scratch = f(x)
        seen.append((x, difference, scratch, share_memory(x, scratch)))
    return seen


# Guards


def case_callbacks_differ_only_in_defaults(compile):
    """Functions with one body and different default arguments are told apart."""

    def make_window(start, stop):
        def window(position, start=start, *, stop=stop):
            return (position >= start) & (position < stop)

        return window

    f = compile(lambda x, window: x * window(torch.arange(12)), fullgraph=True)
    windows = [make_window(0, 5), make_window(3, 5), make_window(3, 9)]
    return [f(torch.randn(12), window) for window in windows for _ in CALLS]


def case_forward_hook_added_and_removed_later(compile):
    """A hook put on a submodule after compilation runs until it is removed."""
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2)).requires_grad_(False)
    f = compile(model, fullgraph=True)
    seen = [f(torch.randn(3, 5)) for _ in CALLS]
    handle = model[1].register_forward_hook(lambda module, args, output: output * 4)
    seen += [f(torch.randn(3, 5)) for _ in CALLS]
    handle.remove()
    return seen + [f(torch.randn(3, 5)) for _ in CALLS]


def case_float_argument_changes_sign_of_zero(compile):
    """The arguments 0.0 and -0.0 compare equal but give different results."""
    f = compile(lambda x, direction: x.copysign(direction), fullgraph=True)
    return [f(torch.randn(6), direction) for direction in (0.0, -0.0, 0.0) for _ in CALLS]


def case_dtype_argument_changes(compile):
    """A dtype passed as an argument is honoured on every call."""
    f = compile(lambda x, dtype: (x * 8).to(dtype) + 1, fullgraph=True)
    dtypes = (torch.float64, torch.int32, torch.float32)
    return [f(torch.randn(11), dtype) for dtype in dtypes for _ in CALLS]


# Side effects


def case_ordered_dict_reordering_persists(compile):
    """Moving a key of an OrderedDict inside the program changes its order for the caller."""

    def program(recent, x):
        recent.move_to_end("red")
        return x * recent["red"]

    f = compile(program, fullgraph=True)
    seen = []
    for _ in CALLS:
        recent = OrderedDict(red=2, green=3, blue=5)
        seen.append((f(recent, torch.randn(4)), list(recent)))
    return seen


def case_autocast_ends_when_an_operation_raises(compile):
    """An error inside an autocast block leaves autocast off, and earlier effects in place."""

    def program(x, rows, log):
        log.append("entered")
        with torch.autocast("cpu", dtype=torch.bfloat16):
            picked = x[rows]
        log.append("left")
        return picked

    f = compile(program, fullgraph=True)
    seen = []
    for row in (2, 50):
        for _ in CALLS:
            log = []
            failed = isinstance(outcome(f, torch.randn(4, 3), torch.tensor([row]), log), str)
            seen.append((failed, torch.is_autocast_enabled("cpu"), log))
    return seen


def case_buffer_rebound_in_forward(compile):
    """Assigning a new tensor to a buffer updates the module and spares the old tensor."""

    class Smoother(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.zeros(5))

        def forward(self, x):
            self.level = 0.75 * self.level + 0.25 * x.mean(0)
            return x - self.level

    model = Smoother()
    f = compile(model, fullgraph=True)
    seen = [(model.level, f(torch.randn(4, 5))) for _ in range(5)]
    return seen, dict(model.state_dict())


def case_handler_catches_error_from_tensor_operation(compile):
    """An IndexError from a tensor operation reaches the program's own handler."""

    def program(x):
        try:
            alpha = x[3]
        except IndexError:
            alpha = torch.ones_like(x[0])
        return x[:3] * alpha

    f = compile(program, fullgraph=True)
    return [f(torch.rand(channels, 5)) for channels in (4, 3, 4) for _ in CALLS]


# Gradients


def case_custom_function_given_one_tensor_twice(compile):
    """Gradients for two arguments of a custom function add up when they are one tensor."""

    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, gate):
            ctx.save_for_backward(value, gate)
            return value * gate.sigmoid()

        @staticmethod
        def backward(ctx, grad):
            value, gate = ctx.saved_tensors
            return grad * gate.sigmoid(), grad * value * 0.25

    f = compile(lambda x: Gate.apply(x, x), fullgraph=True)
    seen = []
    for _ in CALLS:
        x = leaf(9)
        f(x).backward(torch.randn(9))
        seen.append(x.grad)
    return seen


def case_hook_on_intermediate_sees_whole_gradient(compile):
    """A hook on an intermediate gets the sum over all its uses, earlier ones too."""

    def program(x):
        hidden = x.exp()
        early = hidden * 3
        hidden.register_hook(lambda grad: grad.clamp(-1, 1))
        return early + hidden.sin()

    f = compile(program, fullgraph=True)
    seen = []
    for _ in CALLS:
        x = leaf(14)
        f(x).backward(torch.randn(14))
        seen.append(x.grad)
    return seen


def case_checkpoint_replays_its_dropout_mask(compile):
    """A recomputed dropout drops in the backward pass just what it dropped going forward."""

    def block(x):
        return F.dropout(x.exp(), 0.4)

    f = compile(lambda x: checkpoint(block, x, use_reentrant=False), fullgraph=True)
    seen = []
    for _ in CALLS:
        x = leaf(200)
        y = f(x)
        y.sum().backward()
        seen.append((x.grad - y.detach(), bool((y == 0).any())))
    return seen


def case_gradient_penalty_differentiates_twice(compile):
    """A gradient taken through the program can itself be differentiated."""
    critic = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1, bias=False))
    f = compile(critic, fullgraph=True)
    seen = []
    for _ in CALLS:
        x = leaf(5, 4)
        (slope,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
        seen.append(torch.autograd.grad(slope.square().sum(), list(critic.parameters())))
    return seen


def case_extreme_of_computed_values_gets_gradient(compile):
    """The backward pass finds the element that was the extreme of a computed tensor."""

    def program(north, east):
        return north.atan2(east).amax(1) + (north.sin() * east).amin(1)

    f = compile(program, fullgraph=True)
    seen = []
    for _ in CALLS:
        north, east = leaf(13, 5), leaf(13, 5)
        f(north, east).sum().backward()
        seen.append((north.grad, east.grad))
    return seen


def case_unused_output_contributes_no_gradient(compile):
    """An output left out of the loss gives its inputs no gradient, not zeros and not NaN."""
    f = compile(lambda x, scale: (x * 2, x.abs().sqrt() * scale), fullgraph=True)
    seen = []
    for _ in CALLS:
        x, scale = torch.randn(8).relu().requires_grad_(), leaf(8)
        f(x, scale)[0].sum().backward()
        seen.append((x.grad, scale.grad is None))
    return seen


# Dynamic shapes


def case_size_rounded_to_tens(compile):
    """Python's rounding of a size, with negative digits and ties to even, holds for each size."""

    def program(x):
        length = x.shape[0]
        return x + round(length, -1), x + round(length / 2)

    f = compile(program, fullgraph=True, dynamic=True)
    return [f(torch.randn(length)) for length in (13, 17, 35, 45, 47) for _ in CALLS]


def case_resampled_length_from_fractional_factor(compile):
    """An output length computed from a float factor is rounded as in eager, for each size."""
    f = compile(lambda wave: F.interpolate(wave, scale_factor=1 / 49), fullgraph=True, dynamic=True)
    return [f(torch.randn(2, 3, 49 * frames)) for frames in (5, 4, 7, 8, 13) for _ in CALLS]


def case_padding_to_a_multiple(compile):
    """A padding taken modulo a negated size is right for each size, including no padding."""

    def program(x):
        spare = -x.shape[0] % 8
        blocks = F.pad(x, (0, spare), value=1.0).view(-1, 8)
        return blocks.sum(1) if spare else blocks.amax(1)

    f = compile(program, fullgraph=True, dynamic=True)
    return [f(torch.randn(length)) for length in (19, 21, 24, 33, 40) for _ in CALLS]


# Random numbers


def case_discarded_draw_advances_the_generator(compile):
    """Draws come from eager's stream in program order, whether or not they are used."""

    def program(x):
        labels = torch.randint(0, 1000, (5,))
        torch.rand(3)
        noise = torch.randn(5)
        return x + noise, labels

    f = compile(program, fullgraph=True)
    return [(f(torch.randn(5)), torch.rand(2)) for _ in CALLS]


def case_python_shuffle_is_drawn_on_each_call(compile):
    """The random module gives a new order on each call and advances as it does in eager."""

    def program(x):
        order = [0, 1, 2, 3, 4]
        random.shuffle(order)
        return x[order] * 2

    f = compile(program)
    return [f(torch.randn(5)) for _ in range(5)], random.random()


# Errors that must be raised


def case_binary_cross_entropy_checks_its_targets(compile):
    """A target outside the unit interval is an error, not a finite loss."""
    f = compile(lambda x, target: F.binary_cross_entropy(x.sigmoid(), target), fullgraph=True)
    return [outcome(f, torch.randn(10), torch.rand(10) + shift) for shift in (0, 2) for _ in CALLS]


def case_input_overwritten_before_backward(compile):
    """Backward raises if an input that it needs was overwritten after the forward pass."""
    layer = nn.Linear(4, 3)
    f = compile(layer, fullgraph=True)
    seen = []
    for overwrite in (False, True):
        for _ in CALLS:
            batch = torch.randn(2, 5, 4)
            loss = f(batch).sum()
            if overwrite:
                batch.normal_()
            seen.append(outcome(torch.autograd.grad, loss, layer.weight))
    return seen


# Caches: programs that look alike but must not share compiled code


def case_float_bound_follows_a_schedule(compile):
    """A float used both in arithmetic and as a bound takes each new value, in gradients too."""

    def program(x, ceiling):
        return (x * ceiling).clamp(-ceiling, ceiling)

    f = compile(program, fullgraph=True)
    seen = []
    for ceiling in (0.5, 1.25, 2.0, 3.5):
        for _ in CALLS:
            x = leaf(18)
            y = f(x, ceiling)
            seen.append((y, torch.autograd.grad(y.sum(), x)))
    return seen


def case_default_dtype_changes(compile):
    """Factories and true division follow the default dtype in force at each call."""
    f = compile(lambda n: (torch.full((3,), 0.1), n / 3, torch.linspace(0, 1, 4)), fullgraph=True)
    seen = []
    try:
        for dtype in (torch.float32, torch.float64, torch.float32):
            torch.set_default_dtype(dtype)
            seen += [f(torch.randint(0, 50, (6,))) for _ in CALLS]
    finally:
        torch.set_default_dtype(torch.float32)
    return seen


def case_operator_redefined_with_another_backward(compile):
    """Redefining the gradient of a custom operator takes effect in newly compiled programs."""

    def gradients(gain):
        @torch.library.custom_op("reported::snap", mutates_args=())
        def snap(x: torch.Tensor) -> torch.Tensor:
            return x.round()

        snap.register_fake(torch.empty_like)
        snap.register_autograd(lambda ctx, grad: grad * gain)
        f = compile(lambda x: snap(x * 4), fullgraph=True)
        return [torch.autograd.grad(f(x).sum(), x) for x in (leaf(6) for _ in CALLS)]

    return gradients(1.0), gradients(-0.5)


# Subclasses and modes


def case_bare_tensor_subclass_is_one_graph(compile):
    """A subclass of tensor that adds nothing goes through a layer in one graph, and keeps its class."""

    class Features(torch.Tensor):
        pass

    layer = nn.Linear(5, 3).requires_grad_(False)
    f = compile(lambda x: layer(x).relu(), fullgraph=True)
    results = [f(torch.randn(4, 5).as_subclass(Features)) for _ in CALLS]
    return [(type(each).__name__, each.as_subclass(torch.Tensor)) for each in results]


def case_function_mode_inside_one_graph(compile):
    """A `TorchFunctionMode` that swaps one operator for another is captured with the code under it."""

    class Smooth(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return F.softplus(*args) if func is torch.relu else func(*args, **(kwargs or {}))

    def program(x):
        with Smooth():
            return torch.relu(x * 2) + 1

    f = compile(program, fullgraph=True)
    return [f(torch.randn(9)) for _ in CALLS]


def case_scan_over_time_is_one_graph(compile):
    """A recurrence that is written with torch's `scan` is captured whole."""
    from torch._higher_order_ops.scan import scan

    w = torch.randn(4, 4) / 2

    def cell(state, x):
        new = (state @ w + x).tanh()
        return new, new.clone()

    f = compile(lambda first, xs: scan(cell, first, xs), fullgraph=True)
    return [f(torch.randn(2, 4), torch.randn(6, 2, 4)) for _ in CALLS]
