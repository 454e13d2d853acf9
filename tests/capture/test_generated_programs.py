"""Whole programs equal plain Python, wherever a segment ends."""

import itertools
import random
import sys

import language_samples
import pytest
from capture_harness import EXITS, Graphs, counting, exit_forced
from hypothesis import given, settings
from hypothesis import strategies as st
from python_programs import observe, random_program

import firesteel

seeds = st.integers(0, 2**32)


def compiled(function):
    return Graphs().compile(function, recompile_limit=64)


def each_exit(run, stride=1, start=0):
    """The result of `run()` with an exit forced at each instruction in turn, the kinds of exit taking turns."""
    for serial, step in enumerate(itertools.count(start, stride)):
        with exit_forced(step, EXITS[(serial + start) % len(EXITS)]) as reached:
            result = run()
        if not reached:
            return
        yield step, result


def outcome(function):
    log = []
    try:
        result = function(log)
    except Exception as error:
        result = type(error), str(error), repr(error.__context__), repr(error.__cause__)
    return log, result, sys.exception()


by_sample = pytest.mark.parametrize("sample", language_samples.SAMPLES, ids=lambda sample: sample.__name__)


@by_sample
def test_every_opcode(sample):
    with counting() as events:
        assert outcome(compiled(sample)) == outcome(sample)
    assert events["segments"]


@by_sample
@pytest.mark.parametrize("stride", [41, pytest.param(1, marks=pytest.mark.slow)])
def test_every_opcode_with_forced_exits(sample, stride):
    expected = outcome(sample)
    results = dict(each_exit(lambda: outcome(compiled(sample)), stride))
    assert results
    assert [step for step, result in results.items() if result != expected] == []


@given(seeds)
def test_random_programs(seed):
    source = random_program(random.Random(seed))
    with counting() as events:
        assert observe(source, compiled, firesteel.disable) == observe(source), source
    assert events["segments"]


@settings(max_examples=settings().max_examples // 6)
@given(seeds, st.integers(0, 2))
def test_random_programs_with_an_exit_at_each_instruction(seed, start):
    source, calls = random_program(random.Random(seed), statements=3), ((1, 1), (-1, 0))
    expected = observe(source, calls=calls)
    results = dict(each_exit(lambda: observe(source, compiled, firesteel.disable, calls), start=start))
    assert results
    assert [step for step, result in results.items() if result != expected] == [], source
