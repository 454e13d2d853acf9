"""A NaN, an infinity, a huge value or an exact one stays where eager keeps it."""

import math

import torch
import torch.nn.functional as F
from torch import nn

CALLS = range(3)


def outcome(fn, *args):
    """The result of a call, or the name of the built-in exception class that would catch it."""
    try:
        return fn(*args)
    except Exception as error:
        return next(cls.__name__ for cls in type(error).__mro__ if cls.__module__ == "builtins")


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def case_bad_key_stays_inside_its_document(compile):
    """Where documents are packed into one row, a key that is not finite spoils only the queries that may see it."""

    def program(q, k, v, document):
        apart = document[:, None] != document[None, :]
        return (q @ k.mT * 0.25).masked_fill(apart, -math.inf).softmax(-1) @ v

    f, document, seen = compile(program, fullgraph=True), torch.arange(12) // 4, []
    for broken in (None, 1, 6, 11):
        q, k, v = torch.randn(3, 1, 2, 12, 16)
        if broken is not None:
            k[0, 0, broken, 3] = math.nan
        seen.append(f(q, k, v, document))
    return seen


def case_gradients_of_attention_with_empty_rows_zeroed(compile):
    """Rows with no visible key give NaN, which is then zeroed, and the gradients are those of the steps as written."""

    def program(q, k, v, hidden):
        return ((q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1) @ v).nan_to_num()

    f, seen = compile(program, fullgraph=True), []
    for empty in (False, True, True, True):
        hidden = torch.rand(2, 1, 6, 6) < 0.3
        hidden[..., 0] = False
        hidden[1, 0, 2] = empty
        q, k, v = (leaf(2, 2, 6, 8) for _ in range(3))
        out = f(q, k, v, hidden)
        out.sum().backward()
        seen.append((out, q.grad, k.grad, v.grad))
    return seen


def case_encoder_ignores_nan_in_padding(compile):
    """In inference, a transformer encoder drops the padded positions, so NaN as the padding value does no harm."""
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    f, seen = compile(model), []
    for filler in (0.0, math.nan, math.nan, math.nan):
        padded = torch.arange(7) >= torch.tensor([7, 4, 2])[:, None]
        series = torch.randn(3, 7, 16).masked_fill(padded[..., None], filler)
        with torch.no_grad():
            seen.append(f(series, src_key_padding_mask=padded))
    return seen


def case_encoder_layer_with_causal_hint_and_window(compile):
    """In inference, an encoder layer applies the sliding causal mask that it is given beside the causal hint."""
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    f, at = compile(layer), torch.arange(9)
    hidden = (at[None, :] > at[:, None]) | (at[None, :] < at[:, None] - 2)
    with torch.no_grad():
        return [f(torch.randn(2, 9, 16), src_mask=hidden, is_causal=True) for _ in CALLS]


def case_encoder_given_only_padding(compile):
    """A transformer encoder in inference refuses a batch that is all padding, and takes one empty row."""
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    f, seen = compile(lambda x, padded: model(x, src_key_padding_mask=padded)), []
    for lengths in ([5, 3], [5, 0], [0, 0], [0, 0], [0, 0]):
        with torch.no_grad():
            seen.append(outcome(f, torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor(lengths)[:, None]))
    return seen


def case_nearest_resize_picks_the_same_pixels(compile):
    """Both nearest modes pick the same source pixel for every pair of lengths."""

    def program(x, length):
        return [F.interpolate(x, size=length, mode=mode) for mode in ("nearest", "nearest-exact")]

    f = compile(program, fullgraph=True)
    pairs = [(n, m) for n in range(2, 45) for m in range(2, 45)]
    return [f(torch.arange(2.0 * n).view(1, 2, n), m) for n, m in pairs]


def case_spread_of_tiny_and_huge_values(compile):
    """The standard deviation of float32 values is right over their whole range, and so is its gradient."""
    f, seen = compile(lambda x: x.std(-1), fullgraph=True), []
    for scale in (1.0, 1e-25, 1e22, 1e-30):
        x = (torch.randn(3, 50) * scale).requires_grad_()
        spread = f(x)
        spread.sum().backward()
        seen.append((spread.detach() / scale, x.grad))
    return seen


def case_equal_rewards_have_no_spread(compile):
    """A group of equal values has a standard deviation of exactly zero, so a test for that finds it."""

    def program(rewards):
        spread, mean = torch.std_mean(rewards, -1, keepdim=True)
        return torch.where(spread > 0, (rewards - mean) / spread, 0.0)

    f = compile(program, fullgraph=True)
    return [f(torch.rand(20, 7))] + [f(torch.rand(20, 1).repeat(1, 7)) for _ in CALLS]


def case_sampling_a_volume_at_infinite_coordinates(compile):
    """Points that a projection sends to infinity or to NaN sample images and volumes as in eager."""

    def program(volume, grid):
        modes = [{"padding_mode": mode, "align_corners": False} for mode in ("zeros", "border")]
        flat = [F.grid_sample(volume[:, :, 0], grid[:, 0, :, :, :2], **mode) for mode in modes]
        return flat, [F.grid_sample(volume, grid, **mode) for mode in modes]

    f, seen = compile(program, fullgraph=True), []
    for far in (0.5, math.inf, -math.inf, 3e38):
        grid = torch.rand(1, 2, 3, 4, 3) * 2 - 1
        grid[0, 0, 1, 2, 0] = far
        seen.append(f(torch.randn(1, 2, 4, 5, 6), grid))
    return seen
