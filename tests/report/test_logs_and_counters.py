import csv
import logging
import os
import re
import subprocess
import sys
import threading

import pytest
import torch

import firesteel
from firesteel.errors import OptionError
from firesteel.report import counters, events, logs
from firesteel.report.journal import CompileContext, compile_context
from firesteel.report.logs import log, set_logs


@pytest.fixture(autouse=True)
def silence():
    set_logs()
    yield
    set_logs()


def run(script, **environment):
    command = [sys.executable, "-c", f"from firesteel.report import counters, logs\n{script}"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_artifacts_are_off_and_free_until_named(caplog):
    caplog.set_level(logging.DEBUG)
    set_logs("+all")
    for name in logs._artifacts:
        log(name, lambda: pytest.fail("the text was made"))
    assert not logs.needs_compiling()


def test_every_line_has_the_prefix(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    set_logs(guards=True, graph=False)
    with events.within(CompileContext("model", 2, 1)):
        log("guards", lambda: "x is None\n100%s sure")
        log("graph", lambda: "unwanted")
    assert capsys.readouterr().err == "[rank3] [2/1] INFO guards: x is None\n[rank3] [2/1] INFO guards: 100%s sure\n"
    assert logs.needs_compiling()


@pytest.mark.parametrize(
    "settings, shown",
    [
        ("+capture", ["DEBUG", "INFO", "WARNING"]),
        ("dynamo", ["INFO", "WARNING"]),
        ("+all, -firesteel.capture.bytecode.resume", []),
        ("firesteel.capture.resume", ["INFO", "WARNING"]),
        ("+inductor", ["WARNING"]),
    ],
)
def test_component_levels(settings, shown, capsys):
    set_logs(settings)
    for level in (logging.DEBUG, logging.INFO, logging.WARNING):
        logging.getLogger("firesteel.capture.bytecode.resume").log(level, "text")
    assert [line.split()[0] for line in capsys.readouterr().err.splitlines()] == shown


@pytest.mark.parametrize(
    "component, phases",
    [("capture", {"capture"}), ("aot", {"graph.trace", "graph.passes"}), ("loops", {"lower"}), ("verify", {"verify"})],
)
def test_a_component_reports_its_own_phases(component, phases, capsys):
    set_logs(component)
    firesteel.compile(lambda x: x + 1)(torch.ones(2))
    assert set(re.findall(r"(\S+) took", capsys.readouterr().err)) == phases


def test_each_thread_has_its_own_compile_context():
    def backend(module, inputs):
        (thread := threading.Thread(target=lambda: seen.append(compile_context.get()))).start()
        thread.join()
        seen.append((compile_context.get().function, compile_context.get().phase))
        return module

    seen = []
    firesteel.compile(lambda x: x + 1, backend=backend, name="model")(torch.ones(2))
    assert seen == [None, ("model", "capture")] and compile_context.get() is None


def test_a_users_text_cannot_steer_the_terminal(capsys):
    set_logs(guards=True)
    log("guards", lambda: "name == '\x1b[2J\rfaked'")
    assert capsys.readouterr().err == "INFO guards: name == '\\x1b[2J\\rfaked'\n"


def test_a_later_choice_replaces_an_earlier_one():
    set_logs("default,-perf_hints")
    assert [name for name in logs._artifacts if logs.enabled(name)] == ["graph_breaks", "recompiles"]
    set_logs(fusion=True)
    assert [name for name in logs._artifacts if logs.enabled(name)] == ["fusion"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        (dict(graph_brakes=True), "Did you mean 'graph_breaks'"),
        (dict(modules={"firesteel.nowhere": logging.INFO}), "no log named 'firesteel.nowhere'"),
        (dict(guards=logging.DEBUG), "True or False"),
        (dict(capture=True), "a level such as"),
    ],
)
def test_a_wrong_choice_is_refused_and_changes_nothing(arguments, message):
    set_logs("fusion")
    with pytest.raises(OptionError, match=message):
        set_logs(**arguments)
    assert logs.enabled("fusion")


def test_help_lists_every_name(capsys):
    set_logs("help")
    assert {*logs._artifacts, "dynamo", "default"} <= set(capsys.readouterr().err.split())


def test_capturing_collects_without_printing(capsys):
    set_logs("fusion")
    with logs.captured("guards") as outer, logs.captured("guards") as inner:
        log("guards", lambda: "text")
    assert outer == inner == ["text"]
    assert not logs.enabled("guards") and not capsys.readouterr().err


def test_an_unwritable_file_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_LOGS_OUT", str(tmp_path / "missing" / "log"))
    with pytest.raises(OptionError, match="FIRESTEEL_LOGS_OUT.*missing"):
        set_logs("guards")


def test_the_environment_reaches_a_users_artifact_the_file_and_the_exit(tmp_path):
    script = """
mine = logs.register_artifact("mine", "what my pass did", format="<%(message)s>")
logs.check_environment()
with counters.timed("my phase"):
    mine(lambda: "one\\ntwo")
"""
    errors = run(script, FIRESTEEL_LOGS="mine,compile_times", FIRESTEEL_LOGS_OUT=str(tmp_path / "log")).stderr
    assert errors.startswith("<one>\n<two>\n") and "INFO compile_times: my phase" in errors
    assert (tmp_path / "log").read_text() == errors


def test_a_wrong_name_in_the_environment_is_an_error():
    assert "Did you mean 'recompiles'" in run("logs.check_environment()", FIRESTEEL_LOGS="recompile").stderr


def test_counts_and_times():
    before = counters.stats()
    counters.count("test event", 2)
    for _ in range(2):
        with counters.timed("a, phase"):
            pass

    def runs(**options):
        rows = csv.DictReader(counters.compile_times("csv", **options).splitlines())
        return [row["runs"] for row in rows if row["phase"] == "a, phase"]

    assert counters.stats() - before == {"test event": 2}
    assert (runs(), runs(aggregate=False)) == (["2"], ["1", "1"])
    assert "a, phase" in counters.compile_times()
    with pytest.raises(OptionError, match="'text' or 'csv'"):
        counters.compile_times("json")
