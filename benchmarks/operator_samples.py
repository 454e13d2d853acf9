"""The uses of operators that `operators.py` times: families of expressions, each over some shapes, dtypes and layouts.

An expression names its operands, and `OPERANDS` makes each of them for a `Form`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, bfloat16, float16, float32, float64, int32, int64, uint8


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype = float32
    layout: str = "dense"  # or "transposed", "channels_last", "sliced"; "mixed" transposes `y` alone
    trains: bool = False  # its backward pass is timed too

    def __str__(self) -> str:
        layout = "" if self.layout == "dense" else f" {self.layout}"
        return f"{'x'.join(map(str, self.shape))} {str(self.dtype).removeprefix('torch.')}{layout}"

    def values(self, *shape: int, layout: str | None = None) -> Tensor:
        shape = shape or self.shape
        x = torch.randn(shape) if self.dtype.is_floating_point else torch.randint(1, 7, shape)
        return LAYOUTS[layout or self.layout](x.to(self.dtype))


LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "dense": lambda x: x,
    "mixed": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "channels_last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "sliced": lambda x: torch.stack([x, x, x], -1)[..., 0],
}


def _grid(form: Form) -> Tensor:
    """A small random warp of the identity."""
    batch, _, *sides = form.shape
    identity = torch.eye(len(sides), len(sides) + 1).expand(batch, -1, -1)
    grid = torch.nn.functional.affine_grid(identity, list(form.shape), align_corners=False)
    return (grid + 0.05 * torch.randn_like(grid)).to(form.dtype)


def _positive_definite(form: Form) -> Tensor:
    x = form.values()
    return x @ x.mT + torch.eye(form.shape[-1])


OPERANDS: dict[str, Callable[[Form], Tensor]] = {
    "x": Form.values,
    "y": lambda form: form.values(layout="transposed" if form.layout == "mixed" else None),
    "z": Form.values,
    "p": lambda form: form.values().sigmoid(),
    "q": lambda form: form.values().sigmoid(),
    "mask": lambda form: form._replace(dtype=float32).values() > 0,
    "channel": lambda form: form.values(form.shape[1], layout="dense").abs(),
    "statistic": lambda form: form.values(form.shape[1], layout="dense").abs(),
    "row": lambda form: form.values(form.shape[-1], layout="dense"),
    "column": lambda form: form.values(form.shape[0], layout="dense"),
    "bounds": lambda form: form.values(100, layout="dense").sort().values,
    # Indices: one for each element, for each row, for each column, and a class for each position.
    "index": lambda form: torch.randint(min(form.shape), form.shape),
    "rows": lambda form: torch.randperm(form.shape[0]),
    "columns": lambda form: torch.randperm(form.shape[-1]),
    "labels": lambda form: torch.randint(form.shape[1], (form.shape[0], *form.shape[2:])),
    "grid": _grid,
    # For a shape of (*batch, M, K, N).
    "left": lambda form: form.values(*form.shape[:-1], layout="dense"),
    "right": lambda form: form.values(*form.shape[:-3], *form.shape[-2:]),
    "dense3": lambda form: form.values(form.shape[1], form.shape[1], 3, 3),
    "dense1": lambda form: form.values(form.shape[1], form.shape[1], 1, 1),
    "depthwise3": lambda form: form.values(form.shape[1], 1, 3, 3),
    "depthwise7": lambda form: form.values(form.shape[1], 1, 7, 7),
    "definite": _positive_definite,
}
CONSTANTS = frozenset({"statistic", "bounds", "q"})  # which get no gradient


class Family(NamedTuple):
    name: str
    forms: Sequence[Form]
    text: str  # expressions, apart by lines or by " | "

    def expressions(self) -> Iterator[str]:
        return (each.strip() for line in self.text.strip().splitlines() for each in line.split(" | "))


MATRIX, NARROW, WIDE = (500, 1000), (100_000, 5), (6, 80_000)
FEATURES, PHOTO, SMALL_MAPS, VOLUME = (4, 64, 48, 48), (2, 3, 240, 320), (16, 192, 14, 14), (2, 16, 16, 32, 32)
SIGNAL = 8, 64, 1000

PLAIN, TRAINED = Form(MATRIX), Form(MATRIX, trains=True)
DOUBLE, BRAIN, HALF = (Form(MATRIX, dtype) for dtype in (float64, bfloat16, float16))
MATRICES = TRAINED, Form(NARROW, trains=True), Form(WIDE), BRAIN


def both_layouts(*shapes: tuple[int, ...], trains: bool = True) -> list[Form]:
    return [Form(shape, layout=layout, trains=trains) for shape in shapes for layout in ("dense", "channels_last")]


FAMILIES = [
    Family(
        "arithmetic",
        [PLAIN],
        """
        x - y | 1 - x | -x | x.abs() | x.addcmul(y, z) | x.addcdiv(y, z) | x.lerp(y, 0.3) | x.clamp_min(0)
        x.clamp_max(1) | x.minimum(y) | x.fmax(y) | x.fmin(y) | x.sign() | x.sgn() | x.heaviside(y) | x.signbit()
        x == y | x != y | x <= y | x > 0 | x >= 0 | x.isnan() | aten.isinf(x) | x.isposinf() | x.isneginf()
        x.frac() | x.floor() | x.ceil() | x.trunc() | x.round() | x.round(decimals=2) | x.copysign(y) | x.nan_to_num()
        x.deg2rad() | x.rad2deg() | x.angle() | x.reciprocal() | x.logical_xor(y) | x.logical_not()
        mask.logical_and(x) | mask.logical_or(x) | ~mask | mask & mask.flip(0) | torch._assert_async(x.amax() > 0)
        """,
    ),
    Family(
        "layouts",
        [
            *MATRICES,
            *(Form(MATRIX, layout=layout) for layout in ("mixed", "sliced")),
            *(Form(MATRIX, dtype) for dtype in (float16, float64, int64)),
            Form((2000, 2000), uint8),
        ],
        """
        x + y | x * row | x / column[:, None] | x < y | x.maximum(y) | x.clamp(1, 2) | torch.where(mask, x, y)
        x.masked_fill(mask, 2)
        """,
    ),
    Family(
        "integers",
        [Form(MATRIX, int64), Form(MATRIX, int32), Form((2000, 2000), uint8)],
        """
        x * y | x // y | x // 3 | x % y | x.fmod(3) | x & y | x.bitwise_or(y) | x ^ y | ~x | x << y | x >> 2 | x**2
        x.bitwise_left_shift(2) | x.bitwise_right_shift(y) | x.float() | x.sum(1) | x.amax(0) | x.argmax(1)
        """,
    ),
    Family(
        "math",
        [PLAIN, DOUBLE],
        """
        x.exp() | x.exp2() | x.expm1() | p.log() | p.log2() | p.log10() | p.log1p() | p.sqrt() | p.rsqrt() | x.sigmoid()
        x.sin() | x.cos() | x.tan() | p.asin() | p.acos() | x.atan() | x.atan2(y) | x.sinh() | x.cosh() | x.tanh()
        x.asinh() | (p + 1).acosh() | p.atanh() | x.erf() | x.erfc() | p.lgamma() | (x * 30).lgamma() | x.sinc()
        p**2.2 | p**y | 2.5**x | x**3 | x.hypot(y) | x.nextafter(y) | x.logaddexp(y) | x.logaddexp2(y) | x.xlogy(p)
        torch.special.xlog1py(x, p) | torch.special.entr(p) | x % y | x.fmod(y) | x // y | (x * 1e6).sin()
        """,
    ),
    Family(
        "activations",
        [TRAINED, BRAIN],
        """
        x.relu() | F.gelu(x) | F.gelu(x, approximate="tanh") | F.silu(x) | F.mish(x) | F.elu(x) | F.celu(x) | x.tanh()
        F.softplus(x) | F.hardswish(x) | F.hardsigmoid(x) | F.hardtanh(x) | F.leaky_relu(x) | F.prelu(x, channel)
        F.logsigmoid(x) | F.glu(x) | F.softshrink(x) | F.hardshrink(x) | F.threshold(x, 1, 2) | x.sigmoid() | p.logit()
        aten.native_dropout_backward(q, mask, 2.0) * x
        """,
    ),
    Family(
        "copies",
        [Form(MATRIX, trains=True), Form(NARROW), Form((1000, 2000), uint8)],
        """
        x.clone() | x.t().contiguous() | x.double() | x.bfloat16() | x.flip(1) | x.rot90() | x.repeat(2, 2)
        x[:, ::2].contiguous() | x[:, 1:].contiguous() | x.roll(2, 1) | x.tril() | x.triu(2) | torch.cat([x, y], 1)
        torch.cat([x, y, z, x]) | torch.stack([x, y, z], -1) | F.pad(x, (1, 2)) | x.unfold(1, 3, 2).contiguous()
        """,
    ),
    Family(
        "views",
        [TRAINED],
        """
        x.diagonal() * 2 | x[3] * 2 | row.diag_embed() | torch.block_diag(x, y) | x.slice_scatter(y[:9], 0, 0, 9)
        x.select_scatter(column, 1, 3) | x.diagonal_scatter(column) | x.as_strided((400, 900), (1000, 1)) * 2
        """,
    ),
    Family(
        "factories",
        [PLAIN],
        """
        torch.zeros_like(x) | torch.ones_like(x) | torch.full_like(x, 2) | x.new_zeros(x.shape) | x.new_ones(x.shape)
        x.new_full(x.shape, 2) | torch.zeros(x.shape) | torch.ones(x.shape) | torch.full(x.shape, 2.0) | aten.zero(x)
        torch.arange(x.numel()) | torch.linspace(0, 1, x.numel()) | torch.eye(len(row)) | aten.fill(x, 2)
        torch.empty_like(x).copy_(y) | aten.copy(x, y) | torch.empty(x.shape).fill_(1) | x.new_empty(x.shape).fill_(1)
        torch.empty_strided(x.shape, x.stride()).fill_(1) | x.new_empty_strided(x.shape, x.stride()).fill_(1)
        torch.empty_permuted(x.shape, (1, 0)).fill_(1) | x * torch.scalar_tensor(2) | x * torch.tensor([2.0])
        x.as_strided_scatter(row, (1000,), (3,)) | torch.ops.prims.convert_element_type(x, torch.float64)
        aten.alias_copy(x) | aten.detach_copy(x) | aten.lift_fresh_copy(x) | aten.view_copy(x, [-1]) | aten.t_copy(x)
        aten._reshape_copy(x, [-1]) | aten.expand_copy(row, x.shape) | aten.permute_copy(x, [1, 0])
        aten.transpose_copy(x, 0, 1) | aten.unsqueeze_copy(x, 0) | aten.squeeze_copy(x) | aten.slice_copy(x, 1, 5)
        x.narrow_copy(1, 5, 900) | aten.select_copy(x, 1, 2) | aten.unbind_copy(x.view(4, -1)) | aten.diagonal_copy(x)
        aten.split_copy(x, 500, 1) | aten.split_with_sizes_copy(x, [300, 700], 1) | aten.unfold_copy(x, 1, 4, 4)
        aten.as_strided_copy(x, [400, 900], [1000, 1]) | aten.alias(x).detach().squeeze().permute(1, 0) * 2
        torch.add(*x.split(500, 1)) | torch.add(*x.split([500, 500], 1)) | torch.add(*x.view(2, -1).unbind())
        torch.add(*x.unsafe_split(500, 1)) | torch.add(*x.unsafe_split_with_sizes([500, 500], 1))
        aten._neg_view(x) * 2 | aten._unsafe_view(x, [-1]) * 2
        row.expand_as(x) * 2 | x.transpose(0, 1).unsqueeze(0) * 2
        """,
    ),
    Family(
        "reductions",
        [*MATRICES, DOUBLE],
        """
        x.sum() | x.sum(0) | x.sum(1) | x.amax(0) | x.amax(1) | x.max(1) | x.argmax(0) | x.argmin() | x.var(0)
        x.std(1) | x.norm(dim=1) | x.logsumexp(1) | x.cumsum(0) | x.cumsum(1) | x.softmax(0) | x.softmax(1)
        x.log_softmax(1) | F.layer_norm(x, row.shape, row, row) | mask.any(1) | mask.sum(0)
        """,
    ),
    Family(
        "statistics",
        [TRAINED],
        """
        x.mean(1) | x.amin(1) | x.min(0) | x.max() | x.aminmax(dim=1) | mask.all() | x.count_nonzero(1) | x.nansum(1)
        x.detach().prod(1) | torch.var_mean(x, 1) | torch.std_mean(x) | x.dist(y) | x.norm(1, 0) | x.norm(3, 1)
        aten.norm(x, 2) | x.renorm(2, 0, 1) | x.view(-1).dot(y.view(-1)) | x.view(-1).vdot(y.view(-1)) | x.trace()
        x.addr(column, row) | x.detach().cumprod(1) | x.cummax(1) | x.cummin(0) | x.logcumsumexp(1)
        aten._is_all_true(mask) | aten._is_any_true(mask)
        aten._safe_softmax(x, 1) | F.rms_norm(x, row.shape, row) | torch._weight_norm(x, column[:, None], 0)
        """,
    ),
    Family(
        "points",
        [Form((150_000, 3), trains=True)],
        "torch.linalg.cross(x, y) | F.normalize(x) | x[:, 0] * y[:, 1] | torch.stack(x.unbind(1)[::-1], 1)",
    ),
    Family(
        "norms",
        both_layouts(FEATURES, SMALL_MAPS),
        """
        F.batch_norm(x, statistic, statistic, channel, channel) | F.batch_norm(x, None, None, channel, channel, True)
        F.group_norm(x, 32, channel, channel) | F.instance_norm(x) | x.softmax(1) | x.mean((2, 3)) | x.sum((0, 2, 3))
        """,
    ),
    Family(
        "batch norms",
        [Form(FEATURES)],
        """
        aten._native_batch_norm_legit(x, channel, channel, True, 0.1, 1e-5)
        aten._native_batch_norm_legit_no_training(x, channel, channel, statistic, statistic, 0.1, 1e-5)[0]
        aten._native_batch_norm_legit_functional(x, channel, channel, statistic, statistic, True, 0.1, 1e-5)
        """,
    ),
    Family(
        "indexing",
        [TRAINED, Form(NARROW, trains=True), BRAIN],
        """
        F.embedding(rows, x) | x[rows] | x[:, columns] | x.index_select(1, columns) | x.gather(0, index)
        x.gather(1, index) | x.scatter(1, index, y) | x.scatter_add(0, index, y) | x.index_add(0, rows, y)
        x.index_add(1, columns, y) | x.index_put((rows,), y) | x.masked_scatter(mask, y)
        """,
    ),
    Family(
        "lookups",
        [PLAIN],
        """
        x.take(index) | x.put(index, y) | x.index_copy(0, rows, y) | x.index_fill(1, columns, 2)
        x.scatter_reduce(1, index, y, "amax") | x.index_reduce(0, rows, y, "mean") | aten._unsafe_index(x, [rows])
        aten._unsafe_index_put(x, [rows], y, True) | torch.isin(index, rows[:20]) | torch.bucketize(x, bounds)
        torch.searchsorted(bounds, x)
        """,
    ),
    Family(
        "sorting",
        [PLAIN, Form(NARROW), Form(WIDE), Form(MATRIX, int64)],
        "x.sort() | x.sort(dim=0, stable=True) | x.topk(3) | x.float().histc(100, -3, 3)",
    ),
    Family(
        "bags",
        [Form((5000, 100), trains=True)],
        """
        F.embedding_bag(index[:, :8], x) | F.embedding_bag(index[:, :8], x, mode="max")
        F.embedding_bag(index[:, :8], x, mode="sum", per_sample_weights=y[:, :8])
        aten._embedding_bag(x, index[:, :8].flatten(), torch.arange(0, 8 * len(x), 8))[0]
        """,
    ),
    Family(
        "random numbers",
        [PLAIN],
        """
        torch.rand(x.shape) | torch.rand_like(x) | torch.randn(x.shape) | torch.randn_like(x) | torch.bernoulli(p)
        torch.randint(9, x.shape) | torch.randint_like(x, 9) | aten.random(x, 9) | aten.uniform(x) | aten.exponential(x)
        torch.normal(x, 2.0) | aten.normal_functional(x) | F.dropout(x) | torch.multinomial(p, 1)
        """,
    ),
    Family(
        "losses",
        [TRAINED],
        """
        F.cross_entropy(x, labels) | F.cross_entropy(x.view(5, 100, 25, 40), index.view(-1, 25, 40)[:5] % 100)
        F.mse_loss(x, y) | F.huber_loss(x, y) | F.smooth_l1_loss(x, y) | F.soft_margin_loss(x, q)
        F.binary_cross_entropy(p, q) | F.binary_cross_entropy_with_logits(x, q)
        """,
    ),
    Family(
        "pooling",
        both_layouts(FEATURES, SMALL_MAPS),
        """
        F.max_pool2d(x, 2) | F.max_pool2d(x, 3, 2, 1) | F.max_pool2d(x, 5, 1, 2) | F.max_pool2d(x, 13, 1, 6)
        F.max_pool2d(x, 7) | F.avg_pool2d(x, 2) | F.avg_pool2d(x, 3, 1, 1) | F.avg_pool2d(x, 7)
        F.adaptive_avg_pool2d(x, 5) | F.adaptive_max_pool2d(x, 5) | F.adaptive_max_pool2d(x, 1)
        F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)
        """,
    ),
    Family(
        "images",
        both_layouts(FEATURES, PHOTO),
        """
        F.pad(x, (1, 1, 1, 1)) | F.pad(x, (3, 3, 3, 3), "reflect") | F.pad(x, (1, 1, 1, 1), "replicate")
        F.unfold(x, 3, padding=1) | F.unfold(x, 8, stride=8) | F.pixel_unshuffle(x, 2)
        x.permute(0, 2, 3, 1).contiguous() | x.contiguous() * channel[:, None, None]
        """,
    ),
    Family("shuffles", both_layouts(FEATURES), "F.pixel_shuffle(x, 2) | F.channel_shuffle(x, 4)"),
    Family(
        "resampling",
        both_layouts(FEATURES, PHOTO),
        """
        F.interpolate(x, scale_factor=2) | F.interpolate(x, scale_factor=0.7)
        F.interpolate(x, scale_factor=0.7, mode="nearest-exact") | F.interpolate(x, scale_factor=2, mode="bilinear")
        F.interpolate(x, scale_factor=0.7, mode="bilinear") | F.interpolate(x, scale_factor=0.2, mode="bilinear")
        F.interpolate(x, (100, 350), mode="bilinear", align_corners=True)
        F.interpolate(x, scale_factor=2, mode="bicubic") | F.interpolate(x, scale_factor=0.7, mode="bicubic")
        F.interpolate(x, scale_factor=0.4, mode="bilinear", antialias=True)
        F.interpolate(x, scale_factor=0.4, mode="bicubic", antialias=True) | F.grid_sample(x, grid, align_corners=False)
        F.grid_sample(x, grid, padding_mode="border", align_corners=True)
        """,
    ),
    Family(
        "signals",
        [Form(SIGNAL, trains=True)],
        """
        F.interpolate(x, scale_factor=2) | F.interpolate(x, scale_factor=4, mode="nearest-exact")
        F.interpolate(x, 1700, mode="linear") | F.pad(x, (4, 4), "reflect") | F.pad(x, (4, 4), "replicate")
        F.max_pool1d(x, 2) | F.avg_pool1d(x, 4, 2)
        """,
    ),
    Family(
        "volumes",
        both_layouts(VOLUME),
        """
        F.max_pool3d(x, 2) | F.max_pool3d(x, 3, 2, 1) | F.avg_pool3d(x, 2) | F.adaptive_avg_pool3d(x, 5)
        F.adaptive_max_pool3d(x, 4) | F.max_unpool3d(*F.max_pool3d(x, 2, return_indices=True), 2)
        F.interpolate(x, (16, 64, 64)) | F.interpolate(x, (16, 64, 64), mode="nearest-exact")
        F.interpolate(x, (20, 40, 40), mode="trilinear") | F.pad(x, [1] * 6, "reflect") | F.pad(x, [1] * 6, "replicate")
        F.grid_sample(x, grid, align_corners=False)
        """,
    ),
    Family(
        "products",
        [
            *(Form(shape, trains=True) for shape in [(256, 256, 256), (2000, 1, 2000), (1000, 4, 1000)]),
            *(Form(shape, trains=True) for shape in [(100_000, 3, 3), (20_000, 64, 1), (20_000, 64, 4)]),
            *(Form(shape, trains=True) for shape in [(3, 3, 100_000), (1, 1000, 1000), (20_000, 2, 64)]),
            *(Form(shape, trains=True) for shape in [(4, 50_000, 4), (1000, 8, 1000), (1000, 16, 1000)]),
            *(Form(shape, trains=True) for shape in [(20_000, 3, 3, 3), (4000, 8, 8, 8), (96, 64, 64, 64)]),
            *(Form(shape, trains=True) for shape in [(512, 1, 64, 32), (512, 32, 64, 1), (256, 64, 1, 64)]),
            *(Form(shape, layout="transposed") for shape in [(1, 1000, 1000), (20_000, 64, 4), (1000, 4, 1000)]),
            *(Form((256, 256, 256), dtype) for dtype in (float64, bfloat16)),
        ],
        "left @ right",
    ),
    Family(
        "linalg",
        [Form((10_000, 3, 3), trains=True), Form((2000, 8, 8), trains=True), Form((5000, 4, 4), float64)],
        """
        torch.linalg.solve(definite, y) | torch.linalg.solve(definite, y[..., 0]) | torch.linalg.inv(definite)
        torch.linalg.det(x) | torch.linalg.slogdet(definite) | torch.linalg.cholesky(definite)
        torch.linalg.solve_triangular(definite, y, upper=True) | torch.cholesky_solve(y, definite)
        """,
    ),
    Family(
        "linear",
        [PLAIN],
        """
        x.mv(row) | x.t().mv(column) | column.addmv(x, row) | F.linear(x[:64], y, column)
        x[:, :100].view(5, 100, 100).baddbmm(y.view(5, 100, -1), z.view(5, -1, 100))
        torch._grouped_mm(x.view(5, 100, -1), y.view(5, 100, -1).mT)
        torch._int_mm(index[:64].char(), index.char().t())
        aten._weight_int8pack_mm(x[:4, :992].contiguous(), index[:, :992].char(), column)
        """,
    ),
    Family(
        "convolutions",
        both_layouts((2, 64, 28, 28)),
        """
        F.conv2d(x, dense3, padding=1) | F.conv2d(x, dense1) | F.conv2d(x, depthwise3, padding=1, groups=64)
        F.conv2d(x, depthwise7, padding=3, groups=64) | F.conv_transpose2d(x, dense3, stride=2)
        """,
    ),
    Family(
        "attention",
        [Form((2, 8, 128, 64), trains=True)],
        "F.scaled_dot_product_attention(x, y, z) | F.scaled_dot_product_attention(x, y, z, is_causal=True)",
    ),
]
