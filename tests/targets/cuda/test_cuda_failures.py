"""Triton compiles at launch, so it can fail in any call. That costs one warning, and no effect happens twice."""

import contextlib
import threading
import warnings
from unittest import mock

import pytest
import torch
from triton_harness import name_of, sample, triton_target

import firesteel
from firesteel.runtime.cuda import binaries, launch
from firesteel.runtime.cuda.driver import LaunchError


@pytest.fixture
def triton(monkeypatch):
    """Its `fails` decides, from a kernel's name, whether Triton can compile it."""

    class Triton:
        fails = staticmethod(lambda name: False)

    def failing(kernel, device):
        if Triton.fails(name_of(kernel)):
            raise LaunchError("ptxas is missing")
        return load(kernel, device)

    monkeypatch.setenv("FIRESTEEL_STRICT", "0")
    monkeypatch.setattr(launch, "_reported", set())
    with triton_target() as Triton.launches:
        load = binaries.load
        with mock.patch.object(binaries, "load", failing):
            yield Triton


@contextlib.contextmanager
def one_warning():
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        yield
    (text,) = [str(each.message) for each in said if each.category is firesteel.FiresteelWarning]
    assert "ptxas is missing" in text and "operator by operator" in text


def gradient(function):
    x = sample(9).requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)


def wave(x):
    return x.sin() * x


def test_with_a_broken_triton_all_graphs_share_one_warning(triton):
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
        triton.fails = lambda name: name == kernel
        unaligned = [sample(1 + len(each))[1:].copy_(each) for each in (counts, totals)]
        return results, function(*unaligned, sample(32)), unaligned, torch.rand(1, device=counts.device)

    with one_warning():
        actual = observe(firesteel.compile(program, dynamic=True))
    assert triton.launches
    torch.testing.assert_close(actual, observe(program))


@pytest.mark.parametrize("culprit", ["compiler", "threads"])
def test_trouble_with_compiling_side_by_side_costs_nothing(triton, culprit, monkeypatch):
    """Python's parser is not thread-safe before 3.11.8, and no pool takes work once the main thread has ended."""
    monkeypatch.setenv("FIRESTEEL_STRICT", "1")
    if culprit == "compiler":
        triton.fails = lambda _: threading.current_thread() is not threading.main_thread()
    else:
        monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    torch.testing.assert_close(firesteel.compile(wave, verify="never")(sample(9)), wave(sample(9)))
    assert triton.launches


def test_strict_mode_raises(triton, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_STRICT", "1")
    triton.fails = lambda *_: True
    with pytest.raises(firesteel.CompilerError, match="ptxas"):
        firesteel.compile(wave, verify="never")(sample(9))
