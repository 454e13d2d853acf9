"""An unproven platform is tried in a child process, once. Where native code cannot run, one warning says so."""

import signal
import subprocess
import sys
import warnings

import pytest
import torch
from llvmlite import binding as llvm

import firesteel
from firesteel import cli, compiler, self_test
from firesteel.cache import store
from firesteel.errors import CompilerError
from firesteel.llvm import machine
from firesteel.platform import Library, current_platform
from firesteel.platform.interface import Platform


def as_in_a_new_process():
    self_test._failure.cache_clear()
    machine.host.cache_clear()
    compiler._has_reported_platform = False
    firesteel.reset()


@pytest.fixture(autouse=True)
def children(monkeypatch):
    """Lists the processes that are started."""

    class Listed(subprocess.Popen):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            started.append(self)

    started = []
    monkeypatch.setattr(subprocess, "Popen", Listed)
    monkeypatch.setattr(type(current_platform()), "has_run_on_hardware", False)
    monkeypatch.delenv("FIRESTEEL_SELF_TEST")
    monkeypatch.setenv("FIRESTEEL_STRICT", "0")
    as_in_a_new_process()
    yield started
    as_in_a_new_process()


@pytest.fixture
def child_runs(monkeypatch):
    return lambda source: monkeypatch.setattr(self_test, "COMMAND", ("-c", source))


@pytest.fixture
def no_native_code(monkeypatch):
    monkeypatch.setattr(Library, "__init__", lambda *_, **__: pytest.fail("native code was loaded"))


def warnings_of_two_functions(**options):
    x = torch.arange(3.0)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(3):
            assert torch.equal(firesteel.compile(lambda x: x * 2, **options)(x), x * 2)
            assert torch.equal(firesteel.compile(lambda x: x + 1, fullgraph=True, **options)(x), x + 1)
    assert all(each.category is firesteel.FiresteelWarning and each.filename == __file__ for each in said)
    return [str(each.message) for each in said]


def test_the_real_one_passes_and_is_run_once_for_an_installation(children, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_LOGS", "+all")  # which is for the program, and not for its self-test
    self_test.require_native_code()
    monkeypatch.delenv("FIRESTEEL_LOGS")
    as_in_a_new_process()
    assert not warnings_of_two_functions() and firesteel.stats()["kernels"]
    assert [child.returncode for child in children] == [0]


def test_another_installation_is_tested_anew(children, child_runs, monkeypatch):
    child_runs("")
    for torch_version in ("one", "other", "one"):
        monkeypatch.setitem(store._fixed_parts(), "torch", torch_version)
        as_in_a_new_process()
        self_test.require_native_code()
    assert len(children) == 2


@pytest.mark.parametrize(
    "source, reason",
    [
        ("import os; os.abort()", "status 0x" if sys.platform == "win32" else "ended by SIGABRT"),
        ("print('ok  this'); print('FAILED  that: it differs'); print('by 1'); exit(1)", "here: that: it differs. "),
        ("raise ImportError('no caf\\xe9')", "ImportError: no caf\xe9"),
        ("import time; time.sleep(600)", "did not end"),
    ],
    ids=["crash", "mismatch", "error", "hang"],
)
def test_a_failure_costs_one_warning_and_is_remembered(source, reason, children, child_runs, no_native_code):
    child_runs(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(self_test, "LONGEST_SECONDS", 0.2 if "sleep" in source else 60)
        for _ in range(2):
            as_in_a_new_process()
            (text,) = warnings_of_two_functions()
            assert reason in text and "runs eagerly" in text and "reproducer" not in text
    assert len(children) == 1 and children[0].returncode


def test_under_strict_a_failure_raises_each_time(child_runs, monkeypatch):
    child_runs("exit(3)")
    monkeypatch.setenv("FIRESTEEL_STRICT", "1")
    for function in (lambda x: x.sin(), lambda x: x.cos()):
        with pytest.raises(CompilerError, match="self-test has failed here: .* status 0x3"):
            firesteel.compile(function)(torch.ones(1))


def test_doctor_replaces_the_verdict(child_runs, capsys, monkeypatch):
    child_runs("exit(3)")
    assert warnings_of_two_functions()
    child_runs("")
    monkeypatch.setattr(cli, "SELF_CHECKS", {})
    assert cli.main(["doctor"]) == 0 and "passed, in a process of its own" in capsys.readouterr().out
    child_runs("exit(3)")
    as_in_a_new_process()
    self_test.require_native_code()


@pytest.mark.posix
def test_a_child_that_was_killed_from_outside_says_nothing_of_the_installation(child_runs):
    child_runs("import signal; signal.raise_signal(signal.SIGKILL)")
    assert warnings_of_two_functions()
    child_runs("")
    as_in_a_new_process()
    self_test.require_native_code()


def test_ctrl_c_ends_the_child_and_leaves_no_verdict(children, child_runs, monkeypatch):
    def interrupted(child, timeout):
        signal.raise_signal(signal.SIGINT)
        raise subprocess.TimeoutExpired("", timeout)

    child_runs("import time; time.sleep(600)")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(subprocess.Popen, "communicate", interrupted)
        firesteel.compile(lambda x: x * 2)(torch.ones(1))
    assert children[0].wait(60)
    child_runs("")
    self_test.require_native_code()


def test_a_frozen_program_is_not_started_again(children, monkeypatch):
    monkeypatch.setattr("multiprocessing.spawn.get_executable", lambda: "game.exe")
    (text,) = warnings_of_two_functions()
    assert "no Python to run it with" in text and "FIRESTEEL_SELF_TEST=0" in text and not children


@pytest.mark.parametrize("has_run, switch, runs", [(True, "", 0), (True, "1", 1), (False, "0", 0), (False, "", 1)])
def test_when_it_runs(has_run, switch, runs, children, child_runs, monkeypatch):
    child_runs("")
    monkeypatch.setattr(type(current_platform()), "has_run_on_hardware", has_run)
    monkeypatch.setenv("FIRESTEEL_SELF_TEST", switch)
    self_test.require_native_code()
    assert len(children) == runs


@pytest.fixture(params=["system", "processor", "self-test"])
def obstacle(request, monkeypatch, child_runs, no_native_code):
    child_runs("exit(3)" if request.param == "self-test" else "")
    if request.param == "system":
        monkeypatch.setattr("firesteel.platform._current", Platform())
    if request.param == "processor":
        monkeypatch.setattr(llvm, "get_process_triple", lambda: "x86_64-unknown-none")
        monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: {"sse2": True, "avx2": False})
    return request.param


def test_any_obstacle_costs_one_plain_warning(obstacle):
    (text,) = warnings_of_two_functions()
    assert obstacle in text and text.endswith("Everything runs eagerly instead.") and not firesteel.stats()["faults"]


def test_other_back_ends_work_past_any_obstacle(obstacle):
    def backend(module, inputs):
        return lambda *inputs: calls.append(module) or module(*inputs)

    calls = []
    assert not warnings_of_two_functions(backend=backend) and len(calls) >= 6
    assert not warnings_of_two_functions(backend="eager")
