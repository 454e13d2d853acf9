"""Seeded random programs equal eager. `make fuzz` runs the same programs for long."""

import loop_evaluator
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_programs import FAMILIES, Program

import firesteel

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

seeds = st.integers(0, 2**32)


def check(program, evaluated):
    firesteel.reset()
    try:
        program.check(evaluated)
    except Exception as error:
        error.add_note(str(program))
        raise


@settings(max_examples=40)
@given(seeds, st.booleans())
def test_pointwise_operations_views_and_reductions(seed, evaluated):
    check(Program(seed, ["pointwise", "views", "reductions"]), evaluated)


@settings(max_examples=40)
@given(seeds, st.booleans())
def test_mutation_aliasing_and_indexing(seed, evaluated):
    check(Program(seed, ["pointwise", "views", "indexing", "writes", "writes"]), evaluated)


@settings(max_examples=12)
@given(seeds, st.booleans())
def test_gradients(seed, evaluated):
    check(Program(seed, FAMILIES, gradients=True, longest=8), evaluated)


@settings(max_examples=4)
@given(seeds)
def test_second_derivatives(seed):
    check(Program(seed, FAMILIES, gradients=2, longest=5, special_calls=1), evaluated=False)


@settings(max_examples=10)
@given(seeds, st.booleans())
def test_symbolic_sizes(seed, evaluated):
    check(Program(seed, FAMILIES, symbolic=True, longest=7), evaluated)


@settings(max_examples=4)
@given(seeds, st.booleans())
def test_loops(seed, gradients):
    check(Program(seed, ["loops", "pointwise"], gradients=gradients, longest=2, special_calls=1), evaluated=False)


def test_a_wrong_kernel_does_not_pass(monkeypatch):
    """So the programs do run through the kernels, and the comparison can fail."""
    monkeypatch.setitem(loop_evaluator._FUNCTIONS, "add", lambda a, b: a)
    with pytest.raises(AssertionError):
        for seed in range(10):
            check(Program(seed, ["pointwise"]), evaluated=True)
