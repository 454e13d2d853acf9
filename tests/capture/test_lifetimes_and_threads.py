import gc
import inspect
import itertools
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from capture_harness import Graphs, counting, same

import firesteel
from firesteel.capture.interpreter.eval_loop import Interpreter
from firesteel.runtime.proxy import parts_of

X = torch.linspace(-1, 1, 4)


class Settings:
    scale = 2


@pytest.mark.parametrize("backend", [None, "eager"])
def test_guards_keep_nothing_of_the_users_alive(backend):
    def program(x, layer, settings, act, table):
        firesteel.graph_break()
        return act(layer(x) * settings.scale) + table[settings]

    fast = firesteel.compile(program, backend=backend)
    settings, offset = Settings(), torch.ones(4)
    arguments = [X.clone(), torch.nn.Linear(4, 4), settings, lambda y, offset=offset: y + offset]
    watched = [weakref.ref(each) for each in (*arguments, arguments[1].weight, offset)]
    with torch.no_grad():
        for _ in range(2):
            watched.append(weakref.ref(fast(*arguments, {settings: 1})))
    del arguments, settings, offset
    gc.collect()
    assert [each() for each in watched] == [None] * len(watched)


@pytest.mark.parametrize("resumed", [False, True])
def test_a_frame_that_cpython_finishes_frees_the_locals_that_it_drops(resumed):
    def program(x):
        settings = Settings()
        if resumed:
            firesteel.graph_break()
        y = x + 1

        class Local:  # CPython takes the frame over here
            size = len("a")

        watched = weakref.ref(settings)
        del settings
        return y, watched()

    graphs = Graphs()
    fast = graphs.compile(program)
    assert [fast(X)[1] for _ in range(2)] == [None, None]
    assert graphs.calls == 2


def test_a_generator_that_cpython_resumes_frees_what_it_drops_and_what_it_yields():
    def items():
        settings = Settings()
        yield
        watched = weakref.ref(settings)
        del settings
        yield watched() is None
        yield Settings()

    def program(x):
        next(generator := items())
        return x + 1, generator

    graphs = Graphs()
    for run in (program, *[graphs.compile(program)] * 2):
        _, generator = run(X)
        assert next(generator)
        watched = weakref.ref(next(generator))
        assert watched() is None
    assert graphs.calls == 2


def test_a_generator_that_a_later_segment_resumes_frees_what_it_drops():
    def items():
        settings = Settings()
        yield
        watched = weakref.ref(settings)
        del settings
        firesteel.graph_break()
        yield watched() is None

    def program(x):
        next(generator := items())
        firesteel.graph_break()
        return x + 1, next(generator)

    graphs = Graphs()
    assert [run(X)[1] for run in (program, *[graphs.compile(program)] * 2)] == [True] * 3
    assert graphs.calls == 2


def test_tensors_are_freed_without_the_cycle_collector():
    fast = firesteel.compile(lambda x: (x + 1, firesteel.graph_break(), x * 2)[2])
    fast(X)
    gc.collect()
    gc.disable()
    try:
        x = X.clone()
        watched = [weakref.ref(x), weakref.ref(fast(x))]
        del x
        assert [each() for each in watched] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("make", [lambda: lambda x: x.sin(), lambda: torch.nn.Linear(4, 2).requires_grad_(False)])
def test_compiled_code_is_freed_with_its_function(make):
    fast = firesteel.compile(model := make())
    fast(X)
    segment = parts_of(fast)[1].entry.segments[0]
    watched = [weakref.ref(each) for each in (model, segment, segment.graph)]
    del fast, model, segment
    gc.collect()
    gc.collect()
    assert [each() for each in watched] == [None] * 3


def test_variants_for_dead_classes_do_not_use_the_limit_up():
    graphs = Graphs()
    fast = graphs.compile(lambda x, settings: x * settings.scale, recompile_limit=2, fullgraph=True)
    for _ in range(5):
        same(fast(X, type("Fresh", (), {"__slots__": (), "scale": 2})()), X * 2)
        gc.collect()
    assert graphs.calls == 5


def test_many_threads_compile_and_call_one_function():
    def program(x, log):
        with torch.no_grad():
            y = x.sin() * 2
            firesteel.graph_break()
            log.append(threading.get_ident())
        return y + x

    fast, start = firesteel.compile(program), threading.Barrier(6)

    def work(number):
        start.wait()
        x, log = torch.full((4,), float(number), dtype=[torch.float32, torch.float64][number % 2]), []
        for _ in range(40):
            same(fast(x, log), x.sin() * 2 + x)
            assert torch.is_grad_enabled()
        assert log == [threading.get_ident()] * 40

    with counting() as events, ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert events["graphs"] + events["cache_hits"] == 4


def test_compiling_does_not_show_on_other_threads():
    seen = []

    def backend(module, inputs):
        with ThreadPoolExecutor(1) as pool:
            look = lambda: (torch.compiler.is_compiling(), type(torch.ones(1)), torch.is_grad_enabled())
            seen.append(pool.submit(look).result())
        return module

    with torch.no_grad():
        firesteel.compile(lambda x: x + 1, backend=backend)(X)
    assert seen == [(False, torch.Tensor, True)]


@pytest.mark.parametrize(
    "stage", ["capture/interpreter/calls", "capture/tensors", "graph", "loops", "targets", "runtime/cache"]
)
def test_ctrl_c_in_any_stage_of_a_compile_leaves_everything_usable(stage):
    def program(x, scale):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for _ in range(8):
                x = (x * scale).softmax(0)
        return x

    def interrupt(frame, event, argument):
        """As a signal's handler would, at the tenth call of a plain function there."""
        code = frame.f_code
        is_plain = not code.co_flags & inspect.CO_GENERATOR and not code.co_name.startswith("__")
        if event == "call" and is_plain and f"firesteel/{stage}" in code.co_filename and next(calls) == 10:
            raise KeyboardInterrupt

    firesteel.compile(lambda x: x.softmax(0))(X)  # an import that is interrupted may stay half done, in any program
    firesteel.reset()
    fast, calls = firesteel.compile(program), itertools.count()
    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(interrupt)
        try:
            fast(X, 2)
        finally:
            sys.setprofile(None)
    assert torch.is_grad_enabled() and gc.isenabled()
    assert type(torch.ones(1)) is torch.Tensor
    same(fast(X, 2), program(X, 2))
    assert parts_of(fast)[1].entry.segments[0].graph is not None


def test_ctrl_c_while_tracing_has_no_effects_and_runs_clean_up_that_is_due(monkeypatch):
    def program(x, log):
        try:
            log.append("before")
            firesteel.graph_break()
            log.append("after")
            return x.cos()
        finally:
            log.append("finally")

    def advance(tracer, floor=0):
        if tracer.graph.size:
            raise KeyboardInterrupt
        return plain(tracer, floor)

    plain, log, fast = Interpreter.advance, [], Graphs().compile(program)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Interpreter, "advance", advance)
        fast(X, log)
    assert log == ["before", "finally"]
    same(fast(X, log), X.cos())
