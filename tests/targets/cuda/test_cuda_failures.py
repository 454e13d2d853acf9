"""Triton compiles at launch, so it can fail in any call. That costs one warning, and no effect happens twice."""

import contextlib
import warnings

import pytest
import torch
from triton_harness import sample, triton_target

import firesteel
from firesteel.runtime.cuda import launch


@pytest.fixture
def triton(monkeypatch):
    """Its `fails` decides, from a kernel's name and its arguments, whether Triton can compile it."""
    from triton.runtime import interpreter, jit

    class Triton:
        fails = staticmethod(lambda name, arguments: False)

    def failing(run):
        def wrapper(function, *arguments, **options):
            if Triton.fails(function.fn.__name__, arguments):
                raise RuntimeError("Failed to find C compiler")
            return run(function, *arguments, **options)

        return wrapper

    for cls in (interpreter.InterpretedFunction, jit.JITFunction):
        monkeypatch.setattr(cls, "run", failing(cls.run))
    monkeypatch.setenv("FIRESTEEL_STRICT", "0")
    monkeypatch.setattr(launch, "_reported", set())
    with triton_target() as Triton.launches:
        yield Triton


@contextlib.contextmanager
def one_warning():
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        yield
    (text,) = [str(each.message) for each in said if each.category is firesteel.FiresteelWarning]
    assert "Failed to find C compiler" in text and "operator by operator" in text


def gradient(function):
    x = sample(9).requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)


def wave(x):
    return x.sin() * x


def test_without_a_c_compiler_all_graphs_share_one_warning(triton):
    triton.fails, fast = lambda *_: True, firesteel.compile(wave)
    with one_warning():
        for _ in range(3):
            torch.testing.assert_close(gradient(fast), gradient(wave))


def test_the_first_backward_pass(triton):
    fast, x = firesteel.compile(wave, verify="never"), sample(9).requires_grad_()
    y = fast(x)
    assert triton.launches
    triton.fails = lambda *_: True
    with one_warning():
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x), gradient(wave))


def test_code_from_the_disk_cache(triton):
    firesteel.compile(wave)(sample(9))
    firesteel.reset()
    triton.fails, fast = lambda *_: True, firesteel.compile(wave)
    with one_warning():
        for _ in range(2):
            torch.testing.assert_close(fast(sample(9)), wave(sample(9)))
    assert firesteel.stats()["cache_hits"] == 1


def update(counts, totals, x):
    noise = torch.rand_like(x)
    counts.add_(1)
    totals.add_((x + noise).sum())
    return x * noise


def count_up(counts, totals, x):
    counts.add_(1)
    totals.add_(x.sum())


@pytest.mark.parametrize("program", [update, count_up])
@pytest.mark.parametrize("kernel", ["kernel0", "kernel1"])
def test_a_new_specialisation_repeats_no_write_and_no_draw(triton, program, kernel):
    def observe(function):
        torch.manual_seed(0)
        counts, totals = sample(5), sample(3)
        results = [function(counts, totals, sample(size)) for size in (9, 10)]
        triton.fails = lambda name, arguments: name == kernel
        unaligned = [sample(1 + len(each))[1:].copy_(each) for each in (counts, totals)]
        return results, function(*unaligned, sample(32)), unaligned, torch.rand(1, device=counts.device)

    with one_warning():
        actual = observe(firesteel.compile(program, dynamic=True))
    assert triton.launches
    torch.testing.assert_close(actual, observe(program))


def test_strict_mode_raises(triton, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_STRICT", "1")
    triton.fails = lambda *_: True
    with pytest.raises(firesteel.CompilerError, match="C compiler"):
        firesteel.compile(wave, verify="never")(sample(9))
