"""Triton kernels against eager. At the end, each of their launches is compiled for sm_80 and sm_90."""

import pytest
import torch
from random_programs import Program
from torch import nn
from torch.nn import functional as F
from triton_harness import DEVICE, ON_GPU, assert_compile_ahead, indices, sample, triton_target

import firesteel
from firesteel.runtime.cuda import launch

slow = pytest.mark.slow
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture(scope="module")
def all_launches(pytestconfig):
    """Compiled when the module's tests end, however few of them ran."""
    launches = []
    yield launches
    if not ON_GPU:
        count = assert_compile_ahead(launches)
        with pytestconfig.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
            print(f"\nCompiled for sm_80 and sm_90: {count} kernels")


@pytest.fixture
def launches(all_launches):
    with triton_target() as own:
        yield own
    all_launches += own


def check(launches, function, *inputs, tolerance=1e-4, **options):
    fast, before = firesteel.compile(function, fullgraph=True, verify="never", **options), len(launches)
    ours, eager = ([each.clone() if torch.is_tensor(each) else each for each in inputs] for _ in range(2))
    results = (fast(*ours), ours), (function(*eager), eager)
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert len(launches) > before
    return [each.name.partition("_")[2] for each in launches[before:]]


def normalise_in_place(x):
    return x.copy_((x.sin() * 3).softmax(1))


QUICK = {
    "pointwise": (lambda x, y: F.gelu(x) * y.sigmoid() + x.T.T, sample(5, 370), sample(370)),
    "layer norm": (lambda x, w: F.layer_norm(x + 1, (70,), w, w), sample(19, 70), sample(70)),
    "long softmax": (lambda x: x.tanh().softmax(1), sample(2, 9001)),
    "columns": (lambda x: (x.sum(0), x.amax(0), (x > 2).any(0)), sample(300, 70)),
    "embedding": (lambda w, i: F.embedding(i, w) * 2, sample(10, 37), indices(10, 3, 4)),
    "scatter add": (lambda x, i, v: x.scatter_add(1, i, v), sample(3, 5), indices(5, 3, 37), sample(3, 37)),
}
OTHERS = {
    "scalars": (lambda x, y: x * y + 1, sample(), sample()),
    "strided": (lambda x: (x[:, 1::3] * 2, x.flip(1), x.roll(5, 1), x.T.contiguous()), sample(4, 100)),
    "padded": (lambda x: (F.pad(x, (3, 20, 1, 2), value=2.0), F.pad(x, (3, 2), mode="reflect")), sample(4, 21)),
    "joined": (lambda x, y: (torch.cat([x, y], 1).exp(), torch.cat([x, x], 0) + 1), sample(3, 21), sample(3, 30)),
    "rows": (lambda x: (x.sum(1), x.amin(1), (x > -2).all(1), x[:, :5].prod(1)), sample(7, 300)),
    "argmax": (lambda x: (x.argmax(0), x.argmin(1)), sample(90, 50)),
    "scans": (lambda x: (x.cumsum(0), x.cumsum(1), (x[:9] / 4 + 1).cumprod(0)), sample(150, 40)),
    "long scan": (lambda x: x.cumsum(0), sample(9000, dtype=torch.int64)),
    "rows kept in memory": (normalise_in_place, sample(2, 9001)),
    "gather": (lambda x, i: x.gather(1, i), sample(3, 20), indices(20, 3, 37)),
    "index add": (lambda x, i, v: x.index_add(0, i, v), sample(4, 37), indices(4, 9), sample(9, 37)),
    "no atomic": (lambda x, i, v: x.scatter_reduce(1, i, v, "amax"), sample(3, 5), indices(5, 3, 9), sample(3, 9)),
    "pooling": (lambda x: (F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2)), sample(1, 3, 9, 41)),
    "division": (lambda a, b: (a // (b + 1), a % (b + 1), a >> b), sample(37, dtype=torch.int64), indices(9, 37)),
    "library": (lambda x: (x.atan2(x + 1), x.erfc(), x.lgamma(), x.fmod(0.3), x.round(), x.abs() ** x), sample(99)),
    "doubles": (lambda x: (x.softmax(1), x.abs().sqrt() / 3, x.amin(1)), sample(3, 40, dtype=torch.float64)),
}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=slow) for name in OTHERS)])
def test_kernels_equal_eager(name, launches):
    check(launches, *{**QUICK, **OTHERS}[name])


@slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_converts_exactly(dtype, launches):
    x = sample(19, 21, dtype=dtype)
    x = x.abs() * 20 if dtype.is_floating_point else x
    check(launches, lambda x: [x.to(other) for other in DTYPES if other != dtype] + [x.amax(1)], x, tolerance=0)


def test_nan_wins_and_zero_keeps_its_sign(launches):
    x = sample(6, 6).fill_diagonal_(torch.nan)
    x[5, 5], x[0, 1] = 0, -torch.inf
    function = lambda x: (x.amax(1), x.amin(1), x.maximum(x.T), 1 / -x, 1 / torch.where(x > 0, x, -0.0))
    check(launches, function, x, tolerance=0)


@pytest.mark.parametrize(
    "dtype", [torch.int8, *(pytest.param(each, marks=slow) for each in (torch.uint8, torch.int64))]
)
def test_integer_division_at_its_edges(dtype, launches):
    def divisions(a, b):
        run = torch.arange(256, device=a.device) - 64  # on a GPU, this shows a fault of Triton's that `divide` avoids
        pairs = (a, b), (run, 16)
        return [(x.div(y, rounding_mode="trunc"), x // y, x % y, x.fmod(y)) for x, y in pairs], a[run % 4]

    least, greatest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    a, b = (torch.tensor([least or 1, least + 1, -7, -2, 1, 3, greatest]).to(DEVICE, dtype) for _ in range(2))
    check(launches, divisions, a[:, None], b, tolerance=0)


def test_few_long_reductions_are_split_between_programs(launches):
    assert check(launches, lambda x: x.sum(), sample(70_001), tolerance=1e-3) == ["stage0", "last"]
    assert check(launches, lambda x: x.sin().softmax(1), sample(2, 20_001)) == ["stage0", "stage1", "stage2"]
    assert all(each.programs > 2 for each in launches if "stage" in each.name)


def test_symbolic_sizes_and_scalars_share_one_graph(launches):
    function = lambda x, scale: (x * scale).log_softmax(1)[1:] + x.shape[0]
    fast, before = firesteel.compile(function, dynamic=True, verify="never"), firesteel.stats()
    for sizes, scale in (((3, 20), 0.1), ((17, 300), -2.5), ((4, 2100), 1e-3)):
        x = sample(*sizes, dtype=torch.float64)
        torch.testing.assert_close(fast(x, scale), function(x, scale), rtol=1e-12, atol=1e-12)
    assert len(launches) >= 3 and (firesteel.stats() - before)["graphs"] <= 2  # a float turns symbolic as it changes


def test_integers_of_any_sign_and_alignment(launches):
    function = lambda x, n: (torch.arange(x.shape[0], device=x.device) - 3) // n + x.roll(n)
    fast = firesteel.compile(function, dynamic=True, verify="never")
    for size, n in ((5, 2), (7, 3), (32, 16), (5, 1), (6, -2)):
        torch.testing.assert_close(fast(sample(size), n), function(sample(size), n))


def test_no_kernel_is_specialized_on_the_bits_of_a_float(launches):
    function = lambda x, a, b: x * a + b
    fast, x = firesteel.compile(function, dynamic=True, fullgraph=True), sample(32)
    for a, b in [(0.1, 0.3), (0.7, 0.9), (0.5, 0.3), (0.1, 0.25), (0.5, 0.25)]:
        torch.testing.assert_close(fast(x, a, b), function(x, a, b))
    assert len({each.kernel for each in launches[1:]}) == 1  # a float may turn symbolic only as it changes


@slow
def test_wide_indices(launches, monkeypatch):
    monkeypatch.setattr(launch, "INT32_BOUND", 0)
    for name in ("pointwise", "long softmax", "embedding", "scatter add"):
        check(launches, *QUICK[name])
    assert all(each.kernel.has_wide_indices for each in launches)


@slow
def test_indices_widen_before_they_overflow(launches):
    x = torch.empty(2**31 + 100, dtype=torch.uint8, device=DEVICE)
    picked = x[5 :: 2**29].copy_(torch.arange(5))
    assert firesteel.compile(lambda x: x + 1, verify="never")(picked).tolist() == [1, 2, 3, 4, 5]
    assert launches[-1].kernel.has_wide_indices


def test_deterministic_scatters_go_in_order(launches):
    torch.use_deterministic_algorithms(True)
    try:
        check(launches, *QUICK["scatter add"], tolerance=1e-6 * ON_GPU)
    finally:
        torch.use_deterministic_algorithms(False)
    assert launches[-1].kernel.config.r_block == 1


@pytest.mark.skipif(ON_GPU, reason="eager's own error is a device-side assertion, which ends the process's use of CUDA")
def test_a_bad_index_raises_eagers_error_after_eagers_effects(launches):
    def step(cache, total, slots, values, picks):
        cache.index_copy_(0, slots, values)
        result = (cache @ cache.T)[picks]
        total.add_(1)
        return result

    fast, good, bad = firesteel.compile(step, verify="never"), torch.tensor([1, 3]), torch.tensor([1, 9])
    for slots, picks in ((good, good.clone()), (good, bad), (bad, good)):
        outcomes = []
        for function in (step, fast):
            cache, total = sample(5, 4), torch.zeros(3)
            try:
                result = function(cache, total, slots, sample(2, 4), picks)
            except IndexError:
                result = None
            outcomes.append((result, cache, total))
        torch.testing.assert_close(*outcomes)
    assert any("if tl.load(flag)" in each.kernel.source for each in launches)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 32), nn.Linear(32, 50)
        self.norms = nn.ModuleList([nn.LayerNorm(32), nn.RMSNorm(32)])
        self.attend, self.mix = nn.Linear(32, 96), nn.Linear(32, 32)
        self.feed = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = self.attend(self.norms[0](x)).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        x = x + self.feed(self.norms[1](x))
        return F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=slow)])
def test_a_transformer_trains_as_in_eager_and_is_verified(dynamic, launches):
    torch.manual_seed(0)
    model, before = Transformer().to(DEVICE), firesteel.stats()
    fast = firesteel.compile(model, fullgraph=True, dynamic=dynamic)
    for sizes in [(2, 9), (3, 14)][: 1 + dynamic]:
        tokens = indices(50, *sizes)
        losses, launched = [fast(tokens), model(tokens)], len(launches)
        results = [(loss, torch.autograd.grad(loss, list(model.parameters()))) for loss in losses]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
        assert 0 < launched < len(launches)
    assert (firesteel.stats() - before)["graphs"] == 1


def test_the_disk_cache_holds_triton_code_and_its_literals(launches):
    function = lambda table, picks: table[picks] * torch.tensor([1.0, 2.0, 3.0], device=table.device)
    check(launches, function, sample(10, 3), indices(10, 4))
    firesteel.reset()
    before = firesteel.stats()
    check(launches, function, sample(10, 3), indices(10, 4))
    assert (firesteel.stats() - before)["cache_hits"] == 1 and not (firesteel.stats() - before)["kernels"]


class ProgramOnDevice(Program):
    def arguments(self, *call):
        tensors, memories = super().arguments(*call)
        if not ON_GPU:
            return tensors, memories
        self.tolerance = max(getattr(self, "tolerance", 0), 1e-5)  # eager's CUDA kernels fuse multiply-adds
        memories = [memory.to(DEVICE) for memory in memories]
        layouts = [(x.shape, x.stride(), x.storage_offset()) for x in tensors]
        return [memory.as_strided(*layout).detach() for memory, layout in zip(memories, layouts)], memories


@pytest.mark.parametrize("seeds", [range(4), *(pytest.param(range(n, n + 20), marks=slow) for n in range(4, 104, 20))])
def test_random_programs_equal_eager(seeds, launches):
    families = ["pointwise", "views", "reductions", "products"] + ["indexing", "writes"] * (not ON_GPU)
    for seed in seeds:
        program = ProgramOnDevice(seed, families, symbolic=seed % 5 == 1, gradients=seed % 5 == 2 and not ON_GPU)
        print(program)
        firesteel.reset()
        program.check()
    assert launches
