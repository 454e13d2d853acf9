"""`explain`, the report that it makes, and the other ways to watch the compiler."""

import html.parser
import io
import linecache
import os
import pstats
import re
import shutil
import subprocess
import sys
import threading
import time
import traceback

import pytest
import torch

import firesteel
from firesteel import api
from firesteel.report import events
from firesteel.report.journal import AtenFallback
from firesteel.support.lines import UserLine

HOSTILE = "</pre></td><script>document.title = 'ran'</script><img src=x onerror=\"document.title='ran'\">"
SOURCE = f"""
import torch

def layer(x, weight, label):
    hidden = (x @ weight).tanh()  # {HOSTILE}
    for turn in range(3):
        print(end="")
    if label != "plain":
        hidden = -hidden
    scale = 2
    return torch.mode(hidden).values * scale
"""


@pytest.fixture(scope="module")
def explained(tmp_path_factory):
    path = tmp_path_factory.mktemp("program") / "<b>model.py"  # which no file on Windows may be called
    linecache.cache[str(path)] = len(SOURCE), None, SOURCE.splitlines(keepends=True), str(path)
    namespace = {}
    exec(compile(SOURCE, str(path), "exec"), namespace)
    explainer = firesteel.explain(namespace["layer"], fullgraph=True, recompile_limit=1)
    for dtype, label in [(torch.float32, "plain"), (torch.float64, "plain"), (torch.float64, HOSTILE)]:
        explanation = explainer(torch.ones(64, 32, dtype=dtype), torch.ones(32, 48, dtype=dtype), label)
    return explanation


def test_it_is_data(explained):
    ((found, times),) = explained.breaks.items()
    assert "print" in found.reason and found.hint and found.stack[-1].number == 7 and times == 9
    changes = [(each.failed.subject, each.failed.old, each.failed.new) for each in explained.recompiles]
    assert ("x.dtype", "torch.float32", "torch.float64") in changes
    assert any(subject == "label" and new == repr(HOSTILE) for subject, _, new in changes)
    assert [(graph.operations, graph.lines[0].number) for graph in explained.graphs][0] == (2, 5)
    assert {(each.operator.split(".")[1], each.stack[-1].number) for each in explained.fallbacks} == {("mode", 11)}
    products = [kernel for kernel in explained.kernels if kernel.kind == "matmul"]
    assert sum(kernel.flops for kernel in products) >= 3 * 2 * 64 * 32 * 48 and all(each.seconds for each in products)
    torch.testing.assert_close(explained.result, torch.full((64,), -2.0, dtype=torch.float64))


def test_it_prints(explained):
    text = str(explained)
    assert re.match(r"layer: \d graphs, 1 graph break, \d recompiles; compiled in ", text)
    for part in [
        'print(end="")',
        "9 times",
        "was torch.float32 and is now torch.float64",
        f"recompile_limit={explained.recompile_limit} would suffice",
        "aten.mode",
    ]:
        assert part in text


def test_an_operator_is_listed_once_for_each_of_the_users_lines():
    line, explanation = UserLine("model.py", 3, "forward"), api.Explanation()
    for number in (1, 2):
        explanation.fallbacks[AtenFallback("aten.sort", "why", (line, UserLine(torch.__file__, number, "inner")))] += 1
    assert str(explanation).endswith("Left to ATen\n  (2 times) aten.sort: why  # model.py:3 in forward")


def test_it_runs_the_program_once_and_leaves_compiled_code_alone():
    calls = []
    model = torch.nn.Linear(3, 3).requires_grad_(False)
    model.register_forward_hook(lambda *_: calls.append(1))
    fast = firesteel.compile(model, backend="eager")
    fast(torch.ones(3))
    explanation = firesteel.explain(fast)(torch.ones(3))
    assert len(explanation.graphs) == 1 and not explanation.kernels and len(calls) == 2
    before = firesteel.stats()
    fast(torch.ones(3))
    assert firesteel.stats() == before


def test_it_takes_every_argument_of_compile():
    settings = {"name": "encoder", "disable": True, "isolate_recompiles": True, "options": {"backend": "eager"}}
    explanation = firesteel.explain(lambda x: -x, **settings)(torch.ones(1))
    assert explanation.name == explanation.graphs[0].function == "encoder" and not explanation.kernels
    assert firesteel.explain(firesteel.compile(abs, name="size"))(-1).name == "size"


def test_the_limit_that_it_names_is_the_least_that_suffices():
    def call_thrice(function):
        return [function(torch.ones(1, dtype=dtype)) for dtype in (torch.int8, torch.int16, torch.int32)][-1]

    limit = call_thrice(firesteel.explain(lambda x: -x, backend="eager")).recompile_limit
    call_thrice(firesteel.compile(lambda x: -x, backend="eager", fullgraph=True, recompile_limit=limit))
    with pytest.raises(firesteel.RecompileLimitError):
        call_thrice(firesteel.compile(lambda x: -x, backend="eager", fullgraph=True, recompile_limit=limit - 1))


def test_each_kind_of_guard_gives_its_old_and_new_value():
    def program(x, how, extra=None, items=(1,)):
        return (x.relu() if how == "relu" else x) + (extra is None) + len(items)

    explainer, x = firesteel.explain(program, backend="eager"), torch.ones(2, 3)
    explainer(x, "relu", None, (1,))
    for arguments, change in [
        ((x, "tanh", None, (1,)), "how was 'relu' and is now 'tanh'"),
        ((x, "relu", None, (1, 2)), "len(items) was 1 and is now 2"),
        ((x.t().contiguous().t(), "relu", None, (1,)), "x.stride() was (3, 1) and is now (1, 2)"),
        ((x.clone().requires_grad_(), "relu", None, (1,)), "x.requires_grad was False and is now True"),
    ]:
        assert explainer(*arguments).recompiles[-1].failed.change == change


def test_it_tells_of_a_fault(monkeypatch):
    monkeypatch.delenv("FIRESTEEL_STRICT")
    with pytest.warns(firesteel.FiresteelWarning):
        explanation = firesteel.explain(lambda x: x + 1, backend=lambda *_: 1 / 0)(torch.ones(1))
    assert "ZeroDivisionError" in str(explanation) and explanation.result == 2


def test_showing_a_value_runs_none_of_the_users_code():
    class Touchy:
        def __repr__(self):
            pytest.fail("repr was called")

    explainer = firesteel.explain(lambda x, option: x + (option is None), backend="eager")
    explainer(torch.ones(1), None)
    (recompile,) = explainer(torch.ones(1), Touchy()).recompiles
    assert recompile.failed.new.endswith("Touchy")


class Parsed(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def report(explained, tmp_path_factory):
    explained.save(path := tmp_path_factory.mktemp("report") / "report.html")
    return path


def check_page(page):
    parsed = Parsed(page)
    assert not {tag for tag, _ in parsed.tags} & {"script", "img", "link", "iframe"}
    assert all(attributes["href"].startswith("#") for _, attributes in parsed.tags if "href" in attributes)
    assert f"tanh()  # {HOSTILE}" in parsed.text and "<b>model.py" in parsed.text
    assert f"is now {HOSTILE!r}" in parsed.text
    rows = {each["id"]: each["class"] for tag, each in parsed.tags if tag == "tr"}
    assert [rows[f"f0-{line}"] for line in (4, 5, 7, 9, 10)] == ["", "recompile", "break", "graph", "traced"]
    return parsed


def test_the_report_marks_the_source_and_keeps_text_as_text(report):
    parsed = check_page(report.read_text(encoding="utf-8"))
    assert any(each.get("title", "").startswith("capture: ") for _, each in parsed.tags)
    assert re.search(r"limits, just measured: \d+ GFLOP/s", parsed.text)
    assert re.search(r"matmul.*\d+%.*(GFLOP|GB)/s\d+%<b>model\.py:5 in layer", parsed.text)


def test_a_notebook_gets_the_page_in_a_frame(explained, monkeypatch):
    monkeypatch.setattr(api, "machine_limits", lambda: pytest.fail("showing a cell must be quick"))
    ((tag, attributes),) = Parsed(explained._repr_html_()).tags
    assert tag == "iframe" and "sandbox" in attributes
    check_page(attributes["srcdoc"])


@pytest.mark.posix
def test_the_report_in_a_browser(report, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs Chromium on PATH")
    # Without its own policy, so that it is the escaping that is put to the test.
    page = re.sub(r'<meta http-equiv="Content-Security-Policy".*', "", report.read_text(encoding="utf-8"))
    (tmp_path / "page.html").write_text(page, encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "page.html").as_uri()]
    document = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>firesteel: layer</title>" in document
    check_page(document)


@pytest.mark.parametrize("verbose", [False, True])
def test_an_error_shows_the_users_lines_and_ours_only_on_request(verbose, monkeypatch):
    def inner(x):
        return x if x.sum() > 0 else -x

    monkeypatch.setenv("FIRESTEEL_VERBOSE", str(int(verbose)))
    with pytest.raises(firesteel.GraphBreakError) as caught:
        firesteel.compile(lambda x: inner(x + 1), fullgraph=True)(torch.ones(2))
    text = "".join(traceback.format_exception(caught.value))
    assert re.search(r"in <lambda>\n.*\n.*in inner\n +return x if x\.sum\(\) > 0 else -x", text)
    assert (os.path.dirname(firesteel.__file__) in text) == verbose


def test_compiled_calls_have_their_name_in_torchs_profiler():
    fast = firesteel.compile(lambda x: x.sin() + 1, name="encoder")
    fast(torch.ones(3))
    with torch.profiler.profile() as profile:
        fast(torch.ones(3))
    assert "firesteel: encoder" in {event.name for event in profile.events()}


def test_the_compiler_can_be_profiled(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_PROFILE", str(tmp_path / "compile.prof"))
    firesteel.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert any(file.endswith("tracer.py") for file, _, _ in pstats.Stats(str(tmp_path / "compile.prof")).stats)


@pytest.mark.parametrize("is_terminal, is_long", [(True, True), (True, False), (False, True)])
def test_a_long_compile_shows_progress_on_a_terminal(is_terminal, is_long, monkeypatch):
    def backend(module, inputs):
        deadline = time.monotonic() + (30 if is_terminal and is_long else 0.05)
        while "capture" not in stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
        return module

    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(events, "QUIET_SECONDS", 0 if is_long else 600)
    firesteel.compile(lambda x: x + 1, backend=backend, name="model")(torch.ones(1))
    if is_terminal and is_long:
        assert "firesteel is compiling model: capture (" in stream.getvalue()
        *_, drawn, erased, rest = stream.getvalue().split("\r")
        assert erased == " " * len(drawn) and not rest
    else:
        assert stream.getvalue() == ""


def test_the_progress_line_is_started_out_of_reach_of_interrupts_and_may_lack_a_thread(monkeypatch):
    start, starters = threading.Thread.start, []

    def refuse(thread):
        if "progress" not in thread.name:
            return start(thread)
        starters.append(threading.current_thread())
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(events, "_is_ours_to_draw_on", lambda stream: True)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert firesteel.compile(lambda x: x + 1, backend="eager")(torch.ones(1)) == 2
    assert starters and threading.current_thread() not in starters
