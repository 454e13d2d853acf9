"""The arguments of `compile`, the stances, and what becomes of errors and faults."""

import inspect
import traceback
import warnings

import pytest
import torch

import firesteel
from firesteel import api, pipeline
from firesteel.errors import OptionError
from firesteel.options import MODES

X = torch.arange(4.0)


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setenv("FIRESTEEL_NO_CACHE", "1")
    monkeypatch.setattr(api, "_noticed", set())
    firesteel.reset()
    yield
    firesteel.set_stance("default")


def where_am_i(x):
    return x + torch.compiler.is_compiling()


def is_compiled(function, x=X):
    return bool((function(x) - x).sum())


def test_every_argument_of_torch_compile_is_accepted():
    parameters = list(inspect.signature(torch.compile).parameters.values())[1:]
    assert is_compiled(firesteel.compile(where_am_i, **{each.name: each.default for each in parameters}))


@pytest.mark.parametrize(
    "settings",
    [
        *({"mode": mode} for mode in MODES),
        *({"backend": name} for name in ("inductor", "firesteel", "eager", "aot_eager", "cudagraphs")),
        {"options": {"verify": "always", "recompile-limit": 2}},
        {"freeze": True, "dtype": torch.float32, "passes": [lambda module: module], "verify": "never", "rtol": 0.1},
    ],
    ids=lambda settings: ",".join(settings),
)
def test_modes_back_ends_and_options(settings):
    assert is_compiled(firesteel.compile(**settings)(where_am_i))


def test_inductors_options_are_ignored_with_one_notice():
    options = {"triton.cudagraphs": True, "max-autotune": True, "guard_filter_fn": print}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert is_compiled(firesteel.compile(where_am_i, options=options))
    (notice,) = caught
    assert "triton.cudagraphs, max_autotune, guard_filter_fn" in str(notice.message) and notice.filename == __file__
    assert len(options) == 3


def test_a_back_end_of_the_users_gets_its_mode_and_options():
    def own(module, inputs, **settings):
        seen.append(settings)
        return module

    seen = []
    assert is_compiled(firesteel.compile(where_am_i, backend=own, mode="lite", options={"level": 3}))
    assert seen == [{"mode": "lite", "options": {"level": 3}}]


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"fulgraph": True}, "Did you mean 'fullgraph'.*valid ones are fullgraph, dynamic, backend"),
        ({"options": {"max_autotun": True}}, "Unknown option 'max_autotun'.*valid ones are fullgraph"),
        ({"max_autotune": True}, "Unknown option 'max_autotune'"),
        ({"options": ["freeze"]}, "must be a dict"),
        ({"backend": "fast"}, "valid ones are None, 'firesteel', 'eager'"),
        ({"mode": "fastest"}, "valid ones are 'default', 'lite'"),
        ({"recompile_limit": 0}, "positive int"),
        ({"model": 3}, "takes a function or a module, not 'int'"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(settings, message):
    with pytest.raises(OptionError, match=message):
        firesteel.compile(**settings)


def test_it_can_be_turned_off(monkeypatch):
    assert firesteel.compile(where_am_i, disable=True) is where_am_i
    monkeypatch.setenv("FIRESTEEL_DISABLE", "1")
    assert firesteel.compile(where_am_i) is where_am_i


def test_an_unknown_python_runs_eagerly_with_one_warning(monkeypatch, request):
    monkeypatch.setattr(api, "PYTHONS", ())
    api._is_supported.cache_clear()
    request.addfinalizer(api._is_supported.cache_clear)
    with pytest.warns(firesteel.FiresteelWarning, match="does not know the bytecode") as caught:
        assert firesteel.compile(where_am_i) is firesteel.compile(where_am_i) is where_am_i
    assert len(caught) == 1


def test_a_shape_error_is_eagers_own_from_the_users_line():
    def product(x):
        return x.sin() @ torch.ones(3, 2)

    with pytest.raises(RuntimeError) as eager:
        product(X)
    with pytest.raises(RuntimeError) as compiled:
        firesteel.compile(product)(X)
    assert type(compiled.value) is type(eager.value) and str(compiled.value) == str(eager.value)
    assert traceback.extract_tb(compiled.tb)[-1].line == "return x.sin() @ torch.ones(3, 2)"


def test_a_fault_of_the_compiler_warns_once_or_raises(monkeypatch):
    monkeypatch.setattr(pipeline, "compile_graph", lambda *_: 1 / 0)
    with pytest.raises(firesteel.CompilerError, match="ZeroDivisionError"):
        firesteel.compile(where_am_i)(X)
    monkeypatch.delenv("FIRESTEEL_STRICT")
    fast = firesteel.compile(where_am_i)
    with pytest.warns(firesteel.FiresteelWarning, match="runs eagerly") as caught:
        assert not is_compiled(fast) and not is_compiled(fast)
    assert [warning.filename for warning in caught] == [__file__]


def test_force_eager_as_a_call_a_context_and_a_decorator():
    fast = firesteel.compile(where_am_i, backend="eager")
    assert is_compiled(fast)
    with firesteel.set_stance("force_eager"):
        assert not is_compiled(fast)
    decorated = firesteel.set_stance("force_eager")(lambda: is_compiled(fast))
    assert is_compiled(fast) and not decorated() and not decorated() and is_compiled(fast)
    firesteel.set_stance("force_eager")
    assert not is_compiled(fast)
    with pytest.raises(OptionError, match="'eager_on_recompile'"):
        firesteel.set_stance("lazy")


def test_stances_on_a_recompile():
    fast = firesteel.compile(where_am_i, backend="eager")
    fast(X)
    with firesteel.set_stance("eager_on_recompile"):
        assert is_compiled(fast) and not is_compiled(fast, X.double())
    with firesteel.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="x.dtype is torch.float32"):
        assert is_compiled(fast)
        fast(X.double())
    assert is_compiled(fast, X.double())


def test_eager_then_compile():
    fast = firesteel.compile(lambda x: where_am_i(x), backend="eager")
    with firesteel.set_stance("eager_then_compile"):
        assert [is_compiled(fast) for _ in range(3)] == [False, True, True]
