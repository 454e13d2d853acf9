import os
import re
import runpy
import stat
from pathlib import Path

import pytest
import torch
from torch import nn

import firesteel
from firesteel import CompilerError, MismatchError
from firesteel.cli import replay
from firesteel.loops.lowering import RULES
from firesteel.verify import bisection

aten = torch.ops.aten
SECRET = 1234.5


def sin_to_cos(module):
    for node in module.graph.find_nodes(op="call_function", target=aten.sin.default):
        node.target = aten.cos.default
    return module


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return (x + SECRET).sin().softmax(0)


def script_of(error, function, *args, **options):
    firesteel.reset()
    with pytest.raises(error) as caught, torch.no_grad():
        firesteel.compile(function, **options)(*args)
    return Path(re.search(r"A reproducer is in (.*)\. Run", str(caught.value))[1]) / "reproduce.py"


def run(script, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_NO_CACHE", "0")  # so that what the script sets is taken back
    with torch.enable_grad():
        runpy.run_path(str(script))


def test_a_mismatch_leaves_a_small_standalone_script(tmp_path, monkeypatch):
    script = script_of(MismatchError, Deep(), torch.randn(2, 4), passes=[sin_to_cos], debug_dir=tmp_path / "debug")
    graph = script.read_text().partition("def graph(")[2].partition("return")[0]
    assert re.findall(r"aten\.(\w+)", graph) == ["sin"] and "test_reproducers.py:" in graph
    assert [*script.parent.iterdir()] == [script] and "1234" not in script.read_text()
    assert stat.S_IMODE(script.parents[1].stat().st_mode) == 0o700 or os.name == "nt"  # which has no modes
    assert script.parents[2] == tmp_path / "debug"
    with pytest.raises(MismatchError, match="sin_to_cos"):
        run(script, monkeypatch)


def test_values_are_saved_on_request(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as planted:
        planted.setitem(RULES, aten.relu.default, RULES[aten.abs.default])
        x = torch.tensor([[1.0, 0, -SECRET]]).bfloat16()[:, ::2]
        script = script_of(MismatchError, lambda x: x.relu(), x, save_tensors=True, debug_dir=tmp_path)
        with pytest.raises(MismatchError, match="1232 where 0 is expected"):
            run(script, monkeypatch)
    run(script, monkeypatch)
    assert "does not show" in capsys.readouterr().out and (script.parent / "0.bin").stat().st_size == 6


def test_a_crash_of_the_compiler_is_cut_down(tmp_path, monkeypatch):
    monkeypatch.setitem(RULES, aten.sin.default, lambda *args: {}["planted"])
    script = script_of(CompilerError, Deep(), torch.randn(2, 4), debug_dir=tmp_path, dynamic=True)
    assert re.findall(r"ops\.aten\.(\w+)", script.read_text()) == ["sin"]
    with pytest.raises(CompilerError, match="planted"):
        run(script, monkeypatch)


def test_a_failed_capture_is_recorded(tmp_path, monkeypatch, capsys):
    model, shift = Deep(), 2
    with monkeypatch.context() as planted:
        planted.setattr("firesteel.pipeline.capture", lambda *args: {}["planted\nimport os"])
        script = script_of(CompilerError, lambda x: model(x["x"]) + shift, {"x": torch.randn(2, 4)}, debug_dir=tmp_path)
        with pytest.raises(CompilerError, match="planted"):
            run(script, monkeypatch)
    run(script, monkeypatch)
    assert "does not show" in capsys.readouterr().out and "class Deep(nn.Module)" in script.read_text()


def test_a_folder_that_cannot_be_made_costs_only_the_script(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(MismatchError, match="No reproducer could be written"):
        firesteel.compile(lambda x: x.sin(), passes=[sin_to_cos], debug_dir=tmp_path / "file")(torch.ones(2))


def test_replay_gives_an_exit_code(tmp_path):
    assert replay(tmp_path) == 2
    for name, code in (("good", 0), ("bad", 1)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "reproduce.py").write_text(f"raise SystemExit({code})")
        assert replay(tmp_path / name) == code


@pytest.mark.slow
def test_replay_shows_the_fault_in_a_new_process(tmp_path, capfd):
    script = script_of(MismatchError, Deep(), torch.randn(2, 4), passes=[sin_to_cos], debug_dir=tmp_path, freeze=True)
    assert replay(script.parent) == 1 and "the pass sin_to_cos" in capfd.readouterr().err


def test_a_fault_that_the_search_misses_leaves_the_whole_graph(tmp_path, monkeypatch):
    monkeypatch.setitem(RULES, aten.sin.default, RULES[aten.cos.default])
    monkeypatch.setattr(bisection, "find_mismatch", lambda *args: None)
    script = script_of(MismatchError, Deep(), torch.randn(2, 4), debug_dir=tmp_path)
    assert "The search found no pass or kernel" in script.read_text()
    with pytest.raises(MismatchError):
        run(script, monkeypatch)
