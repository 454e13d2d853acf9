"""Programs whose effects must keep their turn: in cached and custom code, and under later settings."""

import functools
import threading
import warnings

import torch
import torch.nn.functional as F
from torch import nn


def attempt(f, *args):
    """The result of a call, or the name of the error that it raised."""
    try:
        return f(*args)
    except Exception as error:
        return type(error).__name__


def case_deterministic_mode_turned_on_later(compile):
    """Deterministic mode, turned on after compiling, refuses max-unpooling."""
    f = compile(lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2))
    x = torch.randn(1, 1, 4, 4)
    seen = [f(x) for _ in range(3)]
    torch.use_deterministic_algorithms(True)
    try:
        return seen + [attempt(f, x) for _ in range(3)]
    finally:
        torch.use_deterministic_algorithms(False)


def case_flush_denormal_changed_later(compile):
    """Denormals are flushed during the first calls only, and then the other way round."""
    x, seen = torch.full((8,), 1e-30), []
    for order in ((True, False), (False, True)):
        f = compile(lambda x: ((x * 1e-10) != 0, (x * 0 + 1e-40) != 0, torch.full((8,), 1e-30) * 1e-10 != 0))
        for flush in order:
            torch.set_flush_denormal(flush)
            seen += [f(x) for _ in range(3)]
    torch.set_flush_denormal(False)
    return seen


def case_cached_loader_uses_a_worker_thread(compile):
    """A function under `lru_cache` waits for a worker thread, which calls a compiled encoder."""
    compile(lambda x: x.cos() * 2)(torch.ones(4))  # so that the waits below are not for imports
    seen = []
    for size in (4, 5, 6):
        encode = compile(lambda x: x.sin() * 2)

        @functools.lru_cache
        def has_loaded():
            worker = threading.Thread(target=encode, args=(torch.ones(size),), daemon=True)
            worker.start()
            worker.join(timeout=4)  # with no timeout, this waits for ever
            return not worker.is_alive()

        seen.append(compile(lambda x: (x + 1, has_loaded()))(torch.ones(size)))
    return seen


def case_lru_cache_reads_state_through_a_helper(compile):
    """A cached table is built, through a helper, from a setting that the caller has just changed."""

    class Rotary:
        base = 10.0

        def frequencies(self, n):
            return self.base ** -torch.arange(float(n))

        @functools.lru_cache
        def table(self, n):
            return self.frequencies(n)

        def __call__(self, x):
            self.base = 10.0 * len(x)
            return x * self.table(len(x))

    f = compile(Rotary().__call__)
    return [f(torch.ones(n)) for n in (3, 3, 3, 4, 4, 4)]


def case_lru_cache_reads_a_tensor_just_written(compile):
    """A cached function reads a buffer that the caller has just updated in place."""
    scale = torch.ones(3)

    @functools.lru_cache
    def inverse(version):
        return 1 / scale

    def step(x, version):
        scale.mul_(2)
        return x * inverse(version)

    f = compile(step)
    return [f(torch.ones(3), version) for version in range(4)]


def case_custom_operator_reads_forward_context(compile):
    """The model notes the current layer in a context object, which its custom operator reads."""

    class Context:
        layer = 0

    context, gains = Context(), [1.0, 10.0, 100.0]

    @torch.library.custom_op("caveats::layer_gain", mutates_args=())
    def layer_gain(x: torch.Tensor) -> torch.Tensor:
        return x + gains[context.layer]

    layer_gain.register_fake(torch.empty_like)

    def model(x):
        for layer in range(3):
            context.layer = layer
            x = layer_gain(x).relu()
        return x

    f = compile(model)
    return [f(torch.zeros(2)) for _ in range(3)]


def case_custom_operator_runs_once_when_it_raises(compile):
    """A custom operator fails on its first try for a bad input, and the caller sees that error."""
    calls = []

    @torch.library.custom_op("caveats::fetch", mutates_args=())
    def fetch(x: torch.Tensor) -> torch.Tensor:
        calls.append(int(x[0]))
        if x[0] < 0:
            raise ValueError("no such record")
        return x.clone()

    fetch.register_fake(torch.empty_like)
    f = compile(lambda x: fetch(fetch(x) - 2) * 2)
    return [attempt(f, torch.tensor([value])) for value in (5.0, 6.0, 7.0, 1.0, 1.0, 1.0)], calls


def case_allow_in_graph_reads_under_a_lock(compile):
    """A function under `allow_in_graph` reads a setting under a lock, and the setting changes."""
    lock, settings = threading.Lock(), {"temperature": 1.0}

    @torch.compiler.allow_in_graph
    def soften(x):
        with lock:
            return x / settings["temperature"]

    f, seen = compile(lambda x: soften(x).softmax(-1)), []
    for settings["temperature"] in (1.0, 0.1):
        seen += [f(torch.arange(3.0)) for _ in range(3)]
    return seen


def case_class_counter_through_type_self(compile):
    """A method of a compiled module counts on `type(self)`, and asks for its exact type."""

    class Model(nn.Module):
        served = 0

        def forward(self, x):
            return x * 2

        def predict(self, x):
            type(self).served += 1
            return self(x)

    f = compile(Model())
    return [(f.predict(torch.ones(2)), Model.served) for _ in range(3)]


def case_operator_warning_made_an_error_later(compile):
    """An operator's warning is turned into an error after the first calls."""
    f = compile(lambda x: x.std(0))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        seen = [f(torch.ones(1, 3)) for _ in range(3)]
        warnings.simplefilter("error")
        return seen + [attempt(f, torch.ones(1, 3)) for _ in range(3)]
