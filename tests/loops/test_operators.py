"""Each family of rules against eager, with gradients and special values. `make test-operators` goes wider."""

import math
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from loop_harness import compiled

import firesteel

ROOT = Path(__file__).parents[2]
NAMES = {"torch": torch, "F": F, "special": torch.special, "__name__": __name__}


def function_of(parameters, text):
    """Gives the value of each expression in `text`."""
    expressions = [each.strip() for line in text.strip().splitlines() for each in line.split(" | ")]
    return eval(f"lambda {parameters}: [{', '.join(expressions)}]", dict(NAMES))


# x and y are [2, 4, 6, 9], w is [4], and i is [2, 4, 6, 9] with values below 4.
DIFFERENTIABLE = {
    "activations": """
        F.gelu(x) | F.gelu(x, approximate="tanh") | F.silu(x) | F.mish(x) | F.elu(x) | F.selu(x) | F.celu(x, 2.0)
        F.softplus(x, 2) | F.hardswish(x) | F.hardsigmoid(x) | F.relu6(x) | F.leaky_relu(x) | F.prelu(x, w)
        F.logsigmoid(x) | F.glu(x, 1) | F.softshrink(x) | F.hardshrink(x) | x.sigmoid().logit(0.2) | x.lerp(y, 0.7)
    """,
    "norms": """
        F.layer_norm(x, [6, 9], y[0, 0], y[0, 1]) | F.rms_norm(x, [9], y[0, 0, 0]) | F.group_norm(x, 2, w, w * 2)
        F.batch_norm(x, None, None, w, w * 2, True) | F.instance_norm(x) | F.normalize(x, dim=1) | x.softmax(1)
        x.log_softmax(2) | torch._weight_norm(x, y[:, :1, :1, :1].contiguous(), 0) | F.local_response_norm(x, 2)
    """,
    "reductions and scans": """
        x.sum((0, 2)) | x.mean(1) | x.amax(3) | x.min(2).values | x.var(1) | x.std() | x.logsumexp(-1) | x.norm(3, 1)
        x.cumsum(2) | x.cummax(3).values | x.nansum(0) | w.dot(w) | x[0, 0].trace() | x.dist(y)
        torch.linalg.cross(x[..., :3], y[..., 3:6]) | x.logcumsumexp(1)
    """,
    "pooling": """
        F.max_pool2d(x, 3, 2, 1) | F.max_pool2d(x, 2, dilation=2, ceil_mode=True) | F.adaptive_max_pool2d(x, (4, 2))
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False) | F.avg_pool2d(x, (4, 5), 3, 1, ceil_mode=True)
        F.avg_pool2d(x, 1280, ceil_mode=True) | F.avg_pool2d(x, 11, 2, 5) | F.max_pool2d(x, (9, 3), 2, (4, 1))
        F.adaptive_avg_pool2d(x, (4, 11)) | F.avg_pool3d(x, 2) | F.max_pool1d(x[0], 2)
        F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=(6, 9))
    """,
    "resampling": """
        F.interpolate(x, scale_factor=2.0) | F.interpolate(x, (5, 13)) | F.interpolate(x, (7, 4), mode="nearest-exact")
        F.interpolate(x, (11, 5), mode="bilinear") | F.interpolate(x, (4, 12), mode="bicubic", align_corners=True)
        F.interpolate(x, (4, 3), mode="bilinear", antialias=True)
        F.interpolate(x, (8, 5), mode="bicubic", antialias=True)
        F.pixel_shuffle(x, 2) | F.pixel_unshuffle(x, 3) | F.channel_shuffle(x, 2)
        F.grid_sample(x.detach(), y.detach()[..., :2], align_corners=False)
        F.grid_sample(x.detach(), y.detach()[..., :2], padding_mode="border", align_corners=True)
    """,
    "padding and views": """
        F.pad(x, (1, -2, 0, 3), value=2) | F.pad(x, (2, 1, 3, 0), "reflect") | F.pad(x, (2, 1, 0, 4), "replicate")
        F.pad(x, (1, 2, 1, 0), "circular") | F.unfold(x, (2, 3), 2, 1, 2) | x.triu(1)
        x.unfold(3, 3, 2) | x.diagonal(1, 2, 3) | w.diag_embed(-1) | x.roll(2, 3) | x.rot90(1, (2, 3)) | x[..., 1::3]
        torch.block_diag(x[0, 0], w) | x.repeat(2, 1, 1, 2)
    """,
    "indexing": """
        x.gather(1, i) | x.scatter_add(1, i, y) | x[:, i[0, 0]] | x.index_select(2, i[0, 0, 0]) | x.take(i)
        x.index_add(1, i[0, 0, 0, :4], y) | x.index_fill(1, i[0, 0, 0, :2], 3.0) | F.embedding(i, x[0, 0], 1)
        x.index_put((i[0, 0] % 2,), y[0], accumulate=True) | x.masked_scatter(i > 1, y)
        x.detach().scatter_reduce(1, i, y.detach(), "mean") | torch.isin(i, i[0, 0, 0, :2])
        torch.bucketize(x.detach(), w.detach().abs().cumsum(0) - 1, right=True)
    """,
    "losses": """
        F.cross_entropy(x, i[:, 0], w.detach().abs(), ignore_index=2)
        F.cross_entropy(x[0, 0], i[0, 0, :, 0], label_smoothing=0.1)
        F.mse_loss(x, y) | F.l1_loss(x, y) | F.huber_loss(x, y, "sum", 0.5) | F.smooth_l1_loss(x, y, reduction="none")
        F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid()) | F.soft_margin_loss(x, y.detach().sign())
        F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=y.detach().abs())
        F.kl_div(x, y.sigmoid(), reduction="sum")
    """,
}


@pytest.mark.parametrize("evaluated", [pytest.param(False, marks=pytest.mark.slow, id="native"), True])
@pytest.mark.parametrize("family", DIFFERENTIABLE)
def test_values_and_gradients(family, evaluated):
    torch.manual_seed(0)
    x, y, w = torch.randn(2, 4, 6, 9), torch.randn(2, 6, 9, 4).permute(0, 3, 1, 2), torch.randn(4)
    function = function_of("x, y, w, i", DIFFERENTIABLE[family] + "x.sum() + y.sum() + w.sum()")
    arguments = *(each.requires_grad_() for each in (x, y, w)), torch.randint(4, x.shape)
    compiled(function, arguments, evaluated=evaluated, atol=2e-4, rtol=1e-4)


FOR_ALL = """
    a + b | a * b | a == b | a < b | a.maximum(b) | a.logical_xor(b) | a.sign() | a.bool() | a.float() | a.isinf()
    a.amax(0) | a.any(0) | torch.where(a > b, a, b) | a.count_nonzero() | a.cummin(0)
"""
FOR_NUMBERS = "a - b | -a | a.abs() | a**3 | a.clamp(1, 5) | a.relu() | a.argmax() | a.fmin(b) | a.heaviside(b)\n"
FOR_NUMBERS += "F.hardtanh(a, 0, 6) | F.threshold(a, 1, 9)"
FOR_INTEGERS = """
    a // b.bitwise_or(1) | a % b.bitwise_or(1) | a.fmod(3) | a.div(b.bitwise_or(2), rounding_mode="floor")
    a << b | a >> b | ~a | a.sum() | a.cumsum(0) | a / b | a.to(torch.int8) | a.sqrt()
"""
FOR_FLOATS = """
    a / b | a.exp() | a.log() | a.log1p() | a.expm1() | a.rsqrt() | a.sigmoid() | a.tanh() | a.erf() | a.round()
    a.frac() | a.copysign(b) | a.signbit() | a.nan_to_num() | a.xlogy(b) | a.logaddexp(b) | a.pow(b) | a.atan2(b)
    F.softplus(a) | F.elu(a) | F.hardtanh(a) | F.softshrink(a) | special.entr(a) | a.logit() | a.half() | a.bfloat16()
"""
FLOATS = [0.0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-4, -60.25, 6e4, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("name", "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split())
def test_every_pair_of_special_values(name):
    dtype = getattr(torch, name)
    if dtype.is_floating_point:
        values, text = torch.tensor(FLOATS, dtype=dtype), FOR_ALL + FOR_NUMBERS + FOR_FLOATS
    elif dtype == torch.bool:
        values, text = torch.tensor([False, True]), FOR_ALL
    else:
        limits, text = torch.iinfo(dtype), FOR_ALL + FOR_NUMBERS + FOR_INTEGERS
        # The least value is left out: eager traps when it divides that by -1.
        values = torch.tensor([0, 1, 2, 7, 64, -1, -3, limits.max, limits.min + 1]).to(dtype)
    compiled(function_of("a, b", text), (values[:, None], values[None]), evaluated=name not in ("int8", "float32"))


def test_nan_and_infinity_spread_as_far_as_in_eager():
    nan, inf = math.nan, math.inf
    x = torch.tensor([[[[nan, 1, -inf, 3], [0, -0.0, 2, 2], [-inf, -inf, -inf, -inf], [inf, 1, nan, nan]]]])
    text = """
        x.softmax(3) | x.log_softmax(3) | x.logsumexp(3) | x.cummax(3) | x.argmin(3) | x.max(2) | x.var(3) | x.triu()
        F.max_pool2d(x, 2, 1, return_indices=True) | F.avg_pool2d(x, 2) | F.interpolate(x, 7, mode="bilinear")
        F.interpolate(x, 2, mode="bilinear", antialias=True) | torch.searchsorted(x[0, 0, 1], x) | x.diag_embed()
        x.logcumsumexp(3) | x.logcumsumexp(2)
    """
    compiled(function_of("x", text), (x,), evaluated=True)


@pytest.mark.parametrize("size", [(5, 6), (5, 11), (3, 3)], ids=str)
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resampling_makes_nan_of_an_infinity_where_eager_does(mode, antialias, size):
    def resized(x, slope):
        return F.interpolate(x, size, mode=mode, antialias=antialias) * slope

    x, slope = torch.randn(1, 2, 5, 6), torch.ones(1, 2, *size)
    x[0, 0, 1, 2] = slope[0, 1, 1, 1] = math.inf
    compiled(resized, (x.requires_grad_(), slope), evaluated=True)


def test_symbolic_sizes_that_turn_out_equal_spread_no_infinity():
    x = torch.tensor([1, 2, math.inf, 4, 5]).expand(2, 3, 5)
    calls = [(x, torch.ones(size)) for size in (8, 5)]
    assert len(compiled(lambda x, like: F.interpolate(x, len(like), mode="linear"), *calls, dynamic=True)) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
def test_symbolic_sizes_are_resized_by_eagers_own_operators(dtype):
    text = """
        F.interpolate(x, scale_factor=2) | F.interpolate(x, scale_factor=(0.7, 3.5), mode="nearest-exact")
        F.interpolate(x, scale_factor=0.7, mode="bilinear", recompute_scale_factor=True) | F.upsample_bilinear(x, 5)
        F.interpolate(x, (x.shape[3], 4), mode="bicubic")
    """
    calls = [(torch.randint(256, size).to(dtype),) for size in ((2, 3, 6, 9), (4, 3, 7, 10))]
    calls = [(x.requires_grad_(x.is_floating_point()),) for (x,) in calls]
    declined = ["_upsample_nearest_exact2d", "upsample_bilinear2d"]  # for sizes that a float decides
    others = ["upsample_nearest2d", "upsample_bicubic2d"]
    declined += [f"{name}_backward" for name in declined] if dtype.is_floating_point else others
    left = [f"aten.{name}.default" for name in declined]
    made = compiled(function_of("x", text), *calls, dynamic=True, evaluated=True, left=left, atol=2e-3, rtol=0)
    assert len(made) == 1 + 5 * dtype.is_floating_point  # one forward graph, and a backward one for each result


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_eagers_strides(dynamic):
    text = """
        F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2) | gappy.slice_scatter(gappy, 1, 0, 99)
        F.grid_sample(x, x[..., :2], "bicubic", align_corners=True) | F.pad(x, [1] * 6, "reflect") | x.roll(1, 2)
        F.channel_shuffle(x, 3) | F.logsigmoid(x) | F.max_pool1d(x[0].transpose(0, 1), 2)
        F.batch_norm(x.mT, None, None, training=True) | F.cross_entropy(x.mT, x[:, 0].long().mT * 0, reduction="none")
    """
    x, gappy = torch.randn(2, 4, 6, 3).permute(0, 3, 1, 2), torch.randn(4, 5, 2)[..., 0]
    function = function_of("x, gappy", text)
    fast = firesteel.compile(function, fullgraph=True, dynamic=dynamic, verify="never")
    assert [each.stride() for each in fast(x, gappy)] == [each.stride() for each in function(x, gappy)]


def test_a_gradient_that_eager_refuses_for_its_layout_is_refused():
    x, labels = torch.randn(2, 4, 5, 3, requires_grad=True).permute(0, 3, 1, 2), torch.randint(3, (2, 4, 5))
    function = function_of("x, labels", "F.nll_loss(x, labels)")
    for each in (function, firesteel.compile(function, fullgraph=True, verify="never")):
        with pytest.raises(RuntimeError, match="must be contiguous"):
            each(x, labels)[0].backward()


def test_backward_graphs_share_a_size_that_two_inputs_turn_out_to_have():
    def bags(i, table, w):
        return [F.embedding_bag(i, table, mode="sum", per_sample_weights=w, padding_idx=n) for n in (None, 2)]

    i, table, w = torch.randint(7, (5, 3)), torch.randn(7, 4, requires_grad=True), torch.randn(5, 3, requires_grad=True)
    compiled(bags, (i, table, w), dynamic=True, evaluated=True)


@pytest.mark.parametrize("size", [3, 64])
def test_the_gradient_of_elu_treats_a_nan_as_eagers_loop_of_that_size_does(size):
    function = function_of("x, y, z", "F.elu(x) | F.celu(y, 2.0) | F.selu(z * 1, inplace=True)")
    compiled(function, [torch.full([size], math.nan, requires_grad=True) for _ in range(3)])


def test_the_page_of_operators_is_current():
    page = runpy.run_path(str(ROOT / "tools/list_operators.py"))["page"]()
    assert (ROOT / "docs/operators.md").read_text() == page, "run `python tools/list_operators.py`"
