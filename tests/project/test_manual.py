"""The manual's code runs, its links lead somewhere, and its lists are whole."""

import ast
import dataclasses
import re
from pathlib import Path

import pytest
import torch

import firesteel
from firesteel.capture.interpreter import limits
from firesteel.options import Options
from firesteel.report import logs

ROOT = Path(__file__).parents[2]
USER_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REPRODUCER_FILES = {"reproduce.py"}
PAGES = [*USER_PAGES, *sorted(ROOT.glob("docs/internals/*.md"))]


def samples(page):
    """Each at its own line of the page. A fragment that cannot run is fenced as `py`."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, each.start(1)) + each[1] for each in found]


def links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    return {(page.parent / target).resolve() for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)}


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", list(filter(samples, USER_PAGES)), ids=name_of)
def test_the_samples_run(page, tmp_path, monkeypatch):
    if page.name == "torchscript.md" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    monkeypatch.chdir(tmp_path)
    firesteel.reset()
    namespace = {"__name__": "sample"}
    try:
        for source in samples(page):
            exec(compile(source, str(page), "exec"), namespace)
    finally:
        firesteel.set_logs()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere_and_samples_parse(page):
    assert not [target for target in links(page) if not target.exists()]
    for source in samples(page):
        ast.parse(source)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_source_files_that_a_page_names_exist(page):
    folders = ("src", "tests", "benchmarks", "tools", "examples")
    files = [path.as_posix() for folder in folders for path in ROOT.glob(f"{folder}/**/*.py")]
    named = set(re.findall(r"`([\w/]+\.py)`", page.read_text(encoding="utf-8"))) - REPRODUCER_FILES
    assert not [name for name in named if not any(file.endswith(f"/{name}") for file in files)]


def test_the_readme_lists_every_page():
    assert not {page.resolve() for page in PAGES[1:]} - links(PAGES[0])


def test_the_api_page_names_all_that_is_public():
    source = "".join(path.read_text(encoding="utf-8") for path in Path(firesteel.__file__).parent.rglob("*.py"))
    names = {*firesteel.__all__, *(field.name for field in dataclasses.fields(Options))}
    names |= set(re.findall(r'"(FIRESTEEL_[A-Z_]+)"', source))  # the C ABI's constants are not quoted
    assert not names - set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text(encoding="utf-8")))


def test_the_logs_page_names_every_artifact():
    page, source = (ROOT / "docs/logs.md").read_text(encoding="utf-8"), Path(logs.__file__).read_text()
    assert not [name for name in logs._artifacts if f'"{name}"' in source and f"| `{name}` |" not in page]


def test_the_limits_page_has_the_limits_of_capture():
    page = (ROOT / "docs/limits.md").read_text(encoding="utf-8")
    stated = {name: value for name, value in vars(limits).items() if name.startswith(("MAX_", "LONG_"))}
    assert stated and not [name for name, value in stated.items() if f" {value:,}" not in page]
