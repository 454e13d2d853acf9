"""A setting of torch that changes after compiling takes effect, and an operator warns on every call."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from tensor_harness import agree
from torch.nn.attention import SDPBackend, sdpa_kernel

import firesteel


def outcome(function, *args):
    """The result and its strides, or the error; and the warnings with their places."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        try:
            result = function(*args)
            result = result, result.stride()
        except RuntimeError as error:
            result = str(error)[:60]
    return result, [(each.category.__name__, str(each.message), each.filename, each.lineno) for each in seen]


@contextlib.contextmanager
def deterministic(warn_only=False, fill=True):
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    torch.utils.deterministic.fill_uninitialized_memory = fill
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.utils.deterministic.fill_uninitialized_memory = True


@contextlib.contextmanager
def flushing():
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor keeps denormals")
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def unpool(x):
    return F.max_unpool2d(*F.max_pool2d(x.sin(), 2, return_indices=True), 2)


def denormals(x):
    tiny = torch.full_like(x, 1e-30)
    made = (x.abs() + 1) * 1e-30 * 1e-10, x * 0 + 1e-40, tiny * 1e-10, (tiny.double() * 1e-10).float()
    return torch.stack([each * 1e30 * 1e10 for each in made] + [(each != 0).float() for each in made])


def attend(x):
    q = x.transpose(1, 2)
    return F.scaled_dot_product_attention(q, q, q)


def convolve(x):
    return torch.conv3d(x[None].repeat(3, 1, 2, 1, 1), WEIGHT)


WEIGHT = torch.ones(4, 2, 2, 2, 2).to(memory_format=torch.channels_last_3d)
CHANGES = {
    "deterministic": (deterministic, unpool),
    "warn only": (lambda: deterministic(warn_only=True), unpool),
    "flush": (flushing, denormals),
    "attention": (lambda: sdpa_kernel(SDPBackend.MATH), attend),
    "mkldnn": (lambda: torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), convolve),
}


@pytest.mark.parametrize(("setting", "program"), CHANGES.values(), ids=CHANGES)
def test_a_setting_changed_later(setting, program):
    def scenario(compile):
        fast, x, seen = compile(program), torch.randn(2, 2, 4, 4), []
        for block in (contextlib.nullcontext, setting, contextlib.nullcontext):
            with block():
                seen.append([outcome(fast, x) for _ in range(2)])
        assert str(seen[0]) != str(seen[1])
        return seen

    assert agree(scenario, fullgraph=True)["graphs_verified"]


def test_deterministic_mode_fills_new_memory():
    fast = firesteel.compile(lambda x: (torch.empty_like(x) + x, x.new_empty(2, dtype=torch.int8)), fullgraph=True)
    fast(torch.ones(3))
    with deterministic():
        for _ in range(2):
            floats, whole = fast(torch.ones(3))
            assert floats.isnan().all() and whole.tolist() == [127, 127]


def test_a_graph_is_not_guarded_on_settings_that_cannot_affect_it():
    firesteel.reset()
    fast = firesteel.compile(lambda x: x.sin(), backend="eager")
    fast(torch.ones(3))
    with deterministic(), sdpa_kernel(SDPBackend.MATH), torch.autograd.set_detect_anomaly(True):
        fast(torch.ones(3))
    assert firesteel.stats()["segments"] == 1


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("check_nan", [False, True])
def test_anomaly_mode_finds_a_nan_that_a_later_gradient_hides(fullgraph, check_nan):
    def scenario(compile):
        fast, x = compile(lambda x: (x.relu().sqrt() * 0).sum()), -torch.ones(3, requires_grad=True)
        gradient = lambda: torch.autograd.grad(fast(x), x)[0]
        seen = [outcome(gradient)[0] for _ in range(2)]
        with torch.autograd.set_detect_anomaly(True, check_nan):
            return seen + [outcome(gradient)[0] for _ in range(2)]

    assert agree(scenario, fullgraph=fullgraph)["graphs_verified"]


WARNS = {
    "python": lambda x: F.softmax(x * 2),
    "inside torch": lambda x: F.upsample(x[None], scale_factor=2),
    "about sizes": lambda x: F.mse_loss(x, x[:, :1]),
    "kernel": lambda x: x[:1].var(0) + x[:1].var(0),
    "binding": lambda x: torch.tensor(x) + torch.range(0, 3),
}


@pytest.mark.parametrize("options", [{}, {"dynamic": True, "backend": "eager"}], ids=str)
@pytest.mark.parametrize("program", WARNS.values(), ids=WARNS)
def test_an_operator_warns_on_every_call_and_can_be_made_to_raise(program, options):
    def scenario(compile):
        fast, x = compile(program), torch.randn(3, 4)
        seen = [outcome(fast, x) for _ in range(3)]
        assert seen[-1][1]
        with warnings.catch_warnings(action="error"), pytest.raises(UserWarning) as caught:
            fast(x)
        return seen, str(caught.value)

    assert not agree(scenario, fullgraph=True, **options)["graph_breaks"]


def test_a_warning_leaves_the_graph_whole():
    with warnings.catch_warnings(action="ignore"):
        warnings.resetwarnings()
        warnings.simplefilter("ignore")
        firesteel.reset()
        firesteel.compile(lambda x: F.softmax(x.sin()).cos(), backend="eager")(torch.ones(2, 2))
    assert firesteel.stats()["segments"] == 1
