"""Rewrites and kernels keep special values where eager does. Each program is compiled once, and called with many."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import firesteel
from firesteel.report import logs

NAN, INF, LOWEST = math.nan, math.inf, torch.finfo().min


def agree(function, calls, *, tolerance=2e-4, **options):
    """Gives the programs that ran."""
    firesteel.reset()
    fast = firesteel.compile(function, fullgraph=True, verify="never", **options)
    with logs.captured("schedule") as schedules:
        for label, arguments in calls:
            want, got = (observed(each, arguments) for each in (function, fast))
            message = lambda text: f"{label}: {text}"
            torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True, msg=message)
    assert schedules and not firesteel.stats()["reruns"]
    return "".join(schedules)


def observed(function, arguments):
    """With gradients, the last argument is that of the result."""
    inputs = [each for each in arguments if getattr(each, "requires_grad", False)]
    result = function(*arguments)
    return result, torch.autograd.grad(result, inputs, arguments[-1]) if inputs else None


def later(q, k):
    return torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)


def scores(q, k):
    return q @ k.mT * 0.25


ATTENTIONS = {  # and whether its gradients are fused
    "plain": (lambda q, k, v, m, _: scores(q, k).softmax(-1) @ v, True),
    "filled": (lambda q, k, v, m, _: scores(q, k).masked_fill(m, -INF).softmax(-1) @ v, True),
    "finite fill": (lambda q, k, v, m, _: scores(q, k).masked_fill(m, -1e9).softmax(-1) @ v, False),
    "added": (lambda q, k, v, m, _: (scores(q, k) + torch.where(m, -INF, 0)).softmax(-1) @ v, False),
    "filled, then added": (
        lambda q, k, v, m, _: (scores(q, k).masked_fill(m, -INF) + k[:, :, None, :, 0]).softmax(-1) @ v,
        False,
    ),
    "causal fill": (lambda q, k, v, m, _: scores(q, k).masked_fill(later(q, k), -INF).softmax(-1) @ v, True),
    "finite causal fill": (lambda q, k, v, m, _: scores(q, k).masked_fill(later(q, k), -1e9).softmax(-1) @ v, True),
    "causal and filled": (
        lambda q, k, v, m, _: scores(q, k).masked_fill(later(q, k), -INF).masked_fill(m, -INF).softmax(-1) @ v,
        True,
    ),
    "causal sum": (lambda q, k, v, m, _: (scores(q, k) + torch.where(~later(q, k), 0, LOWEST)).softmax(-1) @ v, True),
    "causal mask": (lambda q, k, v, m, _: F.scaled_dot_product_attention(q, k, v, ~later(q, k)), True),
    "is_causal": (lambda q, k, v, m, _: F.scaled_dot_product_attention(q, k, v, is_causal=True), True),
}


def spoilt_operands(queries, keys, trains):
    """Each call has one special element, in the second of two heads."""
    torch.manual_seed(0)
    numbers = (NAN,) if trains else (NAN, INF, -INF, 1e12, -1e12)
    for which, number, place in itertools.product(range(3 + trains), numbers, (0, -2)):
        q, k, v, slope = operands = [torch.randn(1, 2, length, 20) for length in (queries, keys, keys, queries)]
        operands[which][0, 1, place, 3] = number
        hidden = torch.rand(queries, keys) < 0.3
        hidden[:, 0], hidden[1] = False, place == 0
        yield (which, number, place), (*(each.requires_grad_(trains) for each in (q, k, v)), hidden, slope)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def forms(names, quick):
    return [name if name in quick else slow(name) for name in names]


@pytest.mark.parametrize("form", forms(ATTENTIONS, ["filled, then added", "finite causal fill", "causal mask"]))
@pytest.mark.parametrize("queries, keys", [(70, 70), slow(3, 40), slow(600, 600)])
def test_attention(form, queries, keys):
    assert "attention(" in agree(ATTENTIONS[form][0], spoilt_operands(queries, keys, False))


@pytest.mark.slow
def test_attention_of_any_length():
    def program(q, k, v, *rest):
        return ATTENTIONS["causal sum"][0](*[each.view(1, 2, -1, 20) for each in (q, k, v)], *rest)

    calls = itertools.chain(*(spoilt_operands(length, length, False) for length in (70, 3, 300)))
    assert "causal=True" in agree(program, calls, dynamic=True)


TRAINED = [form for form, (_, is_fused) in ATTENTIONS.items() if is_fused]


@pytest.mark.parametrize("form", forms(TRAINED, ["causal and filled", "is_causal"]))
@pytest.mark.parametrize("length", [70, slow(600)])
def test_gradients_of_attention(form, length):
    assert "gradients of attention(" in agree(ATTENTIONS[form][0], spoilt_operands(length, length, True))


@pytest.mark.parametrize("queries", [2, slow(30)])
def test_attention_averages_the_largest_values(queries):
    q, k = torch.zeros(1, 1, queries, 8), torch.zeros(1, 1, 30, 8)
    assert "attention(" in agree(ATTENTIONS["plain"][0], [("huge", (q, k, torch.full_like(k, 1e38), None, None))])


def masks():
    torch.manual_seed(0)
    for share in (0.0, 0.3, 0.9):
        hidden, padded = torch.rand(6, 6) < share, torch.rand(2, 6) < share
        yield share, (torch.randn(2, 6, 16), hidden, padded)


@torch.no_grad()
def test_the_fast_path_of_a_layer_takes_any_number_for_hiding():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation=nn.GELU("tanh"), batch_first=True, norm_first=True).eval()
    text = agree(lambda x, m, p: (layer(x, m * 0.5, p * -2.0), layer(-x, None, p)), masks(), tolerance=1e-5)
    assert text.count("attention(") == 2


@pytest.mark.parametrize("norm_first", [False, slow(True)])
@torch.no_grad()
def test_the_fast_path_of_a_layer_under_autocast(norm_first):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=norm_first).eval()
    with torch.autocast("cpu"):
        agree(lambda x, hidden, padded: layer(x, None, padded), masks(), tolerance=5e-2)


@torch.no_grad()
def test_the_fast_path_of_self_attention():
    attention = nn.MultiheadAttention(16, 2, batch_first=True).eval()

    def program(x, hidden, padded):
        options = {"need_weights": False, "attn_mask": hidden, "is_causal": True}
        return attention(x, x, x, padded, attn_mask=hidden), attention(x, x, x, **options)

    agree(program, masks())


@pytest.mark.parametrize("mask_check", [slow(True), False])
@torch.no_grad()
def test_an_encoder_whose_padding_has_gaps(mask_check):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, mask_check=mask_check).eval()
    paddings = [[0, 1, 0, 0, 1], [1, 0, 0, 0, 0]], [[0, 1, 0, 0, 1], [1] * 5], [[0, 0, 0, 1, 1], [1] * 5]
    calls = [(each, (torch.randn(2, 5, 16), torch.tensor(each).bool())) for each in paddings]
    agree(lambda x, padded: encoder(x, src_key_padding_mask=padded), calls)


@pytest.mark.parametrize("reason", ["a mask", slow("gradients")])
def test_an_encoder_that_has_a_reason_not_to_nest_is_one_graph(reason):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    program = lambda x, hidden, padded: encoder(x, hidden if reason == "a mask" else None, padded)
    with torch.set_grad_enabled(reason == "gradients"):
        agree(program, masks())


@torch.no_grad()
def test_a_hook_in_an_encoder_sees_nested_tensors():
    encoder, seen = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval(), []
    encoder.layers[0].register_forward_hook(lambda module, inputs, result: seen.append(result.is_nested))
    fast, x, padded = firesteel.compile(encoder), torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [2]])
    for _ in range(3):
        torch.testing.assert_close(fast(x, src_key_padding_mask=padded), encoder(x, src_key_padding_mask=padded))
    assert seen == [True] * 6


class TrustsTheHint(nn.TransformerEncoderLayer):
    def _sa_block(self, x, attn_mask, key_padding_mask, is_causal=False):
        return F.scaled_dot_product_attention(x, x, x, is_causal=is_causal)


def test_a_users_layer_is_told_of_a_causal_mask():
    encoder = nn.TransformerEncoder(TrustsTheHint(8, 2, 8, 0.0, batch_first=True), 1).requires_grad_(False)
    fast, x, causal = (
        firesteel.compile(encoder),
        torch.randn(2, 5, 8),
        nn.Transformer.generate_square_subsequent_mask(5),
    )
    firesteel.reset()
    for mask in (causal.T.contiguous(), causal) * 3:
        torch.testing.assert_close(fast(x, mask), encoder(x, mask))
    assert firesteel.stats()["kernels"] and not firesteel.stats()["reruns"]


def test_singular_values_and_eigenvalues_come_by_eagers_method():
    def program(x):
        return torch.linalg.matrix_rank(x, atol=1.0), torch.linalg.svdvals(x), torch.linalg.eigvalsh(x)

    torch.manual_seed(0)
    plain, huge = torch.randn(2, 5, 5)
    huge[3, 1] = torch.finfo().max
    agree(program, [("plain", [plain]), ("huge", [huge])], tolerance=0)


@pytest.mark.parametrize("dim", [1, -1])
def test_unique_slices_have_eagers_strides(dim):
    def program(x):
        return torch.unique_consecutive(x + 1, dim=dim), *torch.unique(x, dim=dim, return_counts=True)

    firesteel.reset()
    fast = firesteel.compile(program, fullgraph=True)
    for repeats in (1, 2, 3):
        x = (torch.arange(4) // repeats + torch.arange(4)[:, None] // repeats).repeat(2, 1, 1)
        torch.testing.assert_close(fast(x), program(x), check_stride=True)
    assert firesteel.stats()["kernels"] and not firesteel.stats()["reruns"]


@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.float64)])
def test_equal_values_have_no_spread(dtype):
    def program(x):
        norms = F.layer_norm(x, [200]), F.layer_norm(x.T, [3]), F.group_norm(x[None], 1)
        return *norms, torch.var_mean(x, 1), x.std(0)

    by_pixel = firesteel.compile(lambda x: F.group_norm(x.permute(0, 3, 1, 2), 2), fullgraph=True, verify="never")
    assert not by_pixel(torch.full((1, 6, 25, 4), 1000.1, dtype=dtype)).any()
    agree(program, [(n, (torch.full((3, 200), n, dtype=dtype),)) for n in (0.1, 1000.1, -3.3e9, 1e-30)], tolerance=0)


@pytest.mark.parametrize("dynamic", [False, slow(True)])
def test_a_spread_whose_first_element_stands_out(dynamic):
    def calls():
        for number, place in itertools.product((NAN, INF, -INF, 3e38, 1e6, 0.0), (0, 5)):
            x = 1000 + torch.randn(7, 300) / 100
            x[place, place] = number
            yield (number, place), (x,)

    torch.manual_seed(0)
    agree(
        lambda x: (x.var(1) * 1e4, x.std(0) * 100, x.std(), x.T.var(0) * 1e4), calls(), tolerance=1e-5, dynamic=dynamic
    )


def test_rows_too_large_to_normalise():
    program = lambda x: (F.layer_norm(x, [64]), F.layer_norm(x[:, :50], [50]), F.group_norm(x[None], 3), x.norm(dim=1))
    agree(program, [(scale, (torch.randn(3, 64) * scale,)) for scale in (1e-25, 1e17, 1e26, 1e30)])


@pytest.mark.parametrize("mode", [slow("nearest"), "nearest-exact", slow("bilinear")])
def test_resizing_reads_the_pixels_that_eager_reads(mode):
    def program(x):
        by_size = [F.interpolate(x[..., :n], (rows, m), mode=mode) for n, m, rows in ((2, 41, 100), (14, 46, 2))]
        return *by_size, *[F.interpolate(x, scale_factor=(1, factor), mode=mode) for factor in (0.7, 3, 4.1)]

    def holed(column):
        return torch.randn(1, 1, 2, 30).index_fill(3, torch.tensor([column]), NAN)

    agree(program, [(column, (holed(column),)) for column in range(30)])


@pytest.mark.parametrize("rank", [2, 3])
def test_sampling_reads_the_pixels_that_eager_reads(rank):
    def program(x, grid):
        return [F.grid_sample(x, grid, padding_mode=mode, align_corners=False) for mode in ("zeros", "border")]

    def calls():
        shape = (1, 1, *[3, 7, 23][-rank:])
        identity = F.affine_grid(torch.eye(rank, rank + 1)[None], shape, align_corners=False)
        for number in (NAN, INF, -INF, 3e38, 1e10):
            x, grid = torch.randn(shape), identity.clone()
            yield number, (x.masked_fill(x > 1.5, NAN), grid.masked_fill(torch.rand(grid.shape) < 0.05, number))

    assert "grid_sampler" not in agree(program, calls())


@pytest.mark.parametrize("count", [4, 64])
def test_activations_at_a_nan(count):
    program = lambda x, _: torch.stack([f(x) for f in (F.relu6, F.hardswish, F.softshrink, F.hardshrink)]).sum(0)
    agree(program, [("nan", (torch.tensor([NAN, 3, -3, 0.5] * (count // 4), requires_grad=True), torch.ones(count)))])


@pytest.mark.parametrize("axis", [(), (-1,), slow((0, True))])
def test_the_gradient_of_a_product(axis):
    rows = [2, INF, 3], [1e30, 1e30, 2], [0, 2, 3], [0, 0, NAN]
    calls = [(row, (torch.tensor([row, [1.0, 2, 3]], requires_grad=True), torch.tensor(1.0))) for row in rows]
    agree(lambda x, _: x.prod(*axis).sum(), calls)


def test_a_quantile_out_of_range_raises():
    is_traceable = torch.__version__ >= "2.13"  # earlier, ATen reads `q` even from a fake
    fast, x = firesteel.compile(lambda x, q: x.quantile(q), fullgraph=is_traceable), torch.randn(9)
    torch.testing.assert_close(fast(x, torch.tensor([0.3])), x.quantile(torch.tensor([0.3])))
    with pytest.raises(RuntimeError, match="must be in the range"):
        fast(x, torch.tensor([-0.1]))
