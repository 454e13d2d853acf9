"""Runs a case plainly and compiled, and tells where the two differ.

A case is a function `case_*(compile)` that builds a small program, wraps it with `compile(fn, **options)`, calls it
several times and returns all that it observed. The plain run passes a `compile` that returns its argument, so eager
PyTorch is the oracle.
"""

import math
import random
from collections.abc import Mapping

import numpy as np
import torch

import firesteel

TOLERANCE = {torch.float64: 1e-8, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}


def plain(fn=None, **_):
    return fn if fn is not None else plain


def differences(want, got, where="result"):
    if type(want) is not type(got) and type(want).__qualname__ != type(got).__qualname__:
        yield f"{where}: type {type(want).__name__} became {type(got).__name__}"
    elif isinstance(want, np.ndarray):
        yield from differences(torch.tensor(want.copy()), torch.tensor(got.copy()), where)
    elif isinstance(want, torch.Tensor):
        tolerance = TOLERANCE.get(want.dtype, 2e-4 if want.is_complex() else 0)
        if want.requires_grad != got.requires_grad:
            yield f"{where}: requires_grad {want.requires_grad} became {got.requires_grad}"
        try:
            torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
        except AssertionError as error:
            yield f"{where}: {' '.join(str(error).split())[:160]}"
    elif isinstance(want, Mapping):
        yield from differences(list(want.items()), list(got.items()), where)
    elif isinstance(want, (list, tuple)):
        if len(want) != len(got):
            yield f"{where}: length {len(want)} became {len(got)}"
        for index, (a, b) in enumerate(zip(want, got)):
            yield from differences(a, b, f"{where}[{index}]")
    elif isinstance(want, float):
        both_nan = math.isnan(want) and math.isnan(got)
        if not (both_nan or math.isclose(want, got, rel_tol=2e-4, abs_tol=2e-4)):
            yield f"{where}: {want!r} became {got!r}"
    elif want != got:
        yield f"{where}: {want!r} became {got!r}"[:200]


def observe(case, compile):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return case(compile)


def check(case):
    """Give the counts of the compiled run, which must equal the plain one."""
    firesteel.reset()
    want = observe(case, plain)
    found = list(differences(want, observe(case, firesteel.compile)))
    assert not found, "\n".join(found[:5])
    return firesteel.stats()
