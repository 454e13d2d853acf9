"""An unproven platform is tried in a child process, once. Where native code cannot run, one warning says so."""

import os
import signal
import subprocess
import sys
import time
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

PASSES = f"print({self_test.PASSED!r})"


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
    child_runs(PASSES)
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
        ("import time; time.sleep(600)", "did not end"),
    ],
    ids=["crash", "mismatch", "hang"],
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
    child_runs(PASSES)
    monkeypatch.setattr(cli, "SELF_CHECKS", {})
    assert cli.main(["doctor"]) == 0 and "passed, in a process of its own" in capsys.readouterr().out
    child_runs("exit(3)")
    as_in_a_new_process()
    self_test.require_native_code()


def test_a_failure_is_believed_for_a_day_and_a_pass_for_good(children, child_runs, monkeypatch):
    child_runs("exit(3)")
    assert warnings_of_two_functions()
    child_runs(PASSES)
    now = time.time()
    for days in (2, 200):
        monkeypatch.setattr(time, "time", lambda days=days: now + days * 24 * 3600)
        as_in_a_new_process()
        self_test.require_native_code()
    assert len(children) == 2


def test_the_child_has_a_team_and_the_users_folder_whatever_the_program_has(child_runs, monkeypatch):
    for name, value in {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "PYTHONWARNINGS": "error"}.items():
        monkeypatch.setenv(name, value)
    names = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "FIRESTEEL_CACHE_DIR"
    child_runs(f"import os, warnings; warnings.warn('old'); exit(' '.join(map(os.environ.get, {names})))")
    assert self_test.run_again() == f"2 2 {os.environ['FIRESTEEL_CACHE_DIR']}"


@pytest.mark.posix
def test_a_crash_is_seen_by_a_program_that_ignores_its_children(child_runs, no_native_code):
    child_runs("import os; os.abort()")
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        (text,) = warnings_of_two_functions()
    finally:
        signal.signal(signal.SIGCHLD, before)
    assert "ended early" in text


@pytest.mark.parametrize(
    "source, reason",
    [
        pytest.param("import signal; signal.raise_signal(signal.SIGKILL)", "SIGKILL", marks=pytest.mark.posix),
        ("exit(1)", "ended early"),
        ("raise OSError('the caf\\xe9 is full')", "OSError: the caf\xe9 is full"),
    ],
    ids=["killed", "killed on Windows", "no start"],
)
def test_a_child_that_was_stopped_from_outside_says_nothing_of_the_installation(source, reason, child_runs):
    child_runs(source)
    (text,) = warnings_of_two_functions()
    assert reason in text
    child_runs(PASSES)
    as_in_a_new_process()
    self_test.require_native_code()


def test_ctrl_c_ends_the_child_and_leaves_no_verdict(children, child_runs, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupted(child, timeout):
        signal.raise_signal(signal.SIGINT)
        raise subprocess.TimeoutExpired("", timeout)

    child_runs("import time; time.sleep(600)")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(subprocess.Popen, "communicate", interrupted)
        firesteel.compile(lambda x: x * 2)(torch.ones(1))
    assert children[0].wait(60)
    child_runs(PASSES)
    self_test.require_native_code()


@pytest.mark.parametrize("program, is_frozen", [("game.exe", False), ("pythonProject.exe", True)])
def test_a_frozen_or_embedding_program_is_not_started_again(program, is_frozen, children, monkeypatch):
    monkeypatch.setattr("multiprocessing.spawn.get_executable", lambda: program)
    monkeypatch.setattr(sys, "executable", program)
    if is_frozen:
        monkeypatch.setattr(sys, "frozen", True, raising=False)
    (text,) = warnings_of_two_functions()
    assert "no Python to run it with" in text and "FIRESTEEL_SELF_TEST=0" in text and not children


@pytest.mark.parametrize("has_run, switch, runs", [(True, "", 0), (True, "1", 1), (False, "0", 0), (False, "", 1)])
def test_when_it_runs(has_run, switch, runs, children, child_runs, monkeypatch):
    child_runs(PASSES)
    monkeypatch.setattr(type(current_platform()), "has_run_on_hardware", has_run)
    monkeypatch.setenv("FIRESTEEL_SELF_TEST", switch)
    self_test.require_native_code()
    assert len(children) == runs


@pytest.fixture(params=["system", "processor", "self-test"])
def obstacle(request, monkeypatch, child_runs, no_native_code):
    child_runs("exit(3)" if request.param == "self-test" else PASSES)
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
