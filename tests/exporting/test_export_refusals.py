"""What cannot be exported, the folder that an export goes to, its check against eager, and the command."""

import logging
import os
import types

import pytest
import torch
import torch.nn.utils.prune
from export_harness import Exported, only_the_last_variant, package_in
from torch import nn, randn

import firesteel
from firesteel import cli
from firesteel.exporting import variants


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    only_the_last_variant(monkeypatch)


def double(x):
    return x * 2


def refusal(model, folder, *args, **options):
    with pytest.raises(firesteel.ExportError) as caught:
        firesteel.export(model, folder / "model", args, **options)
    assert not os.listdir(folder)
    return str(caught.value)


class Troubled(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.seen, self.drop = 0, [], nn.Dropout()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.total += x.sum()
        x = torch.linalg.svdvals(x)
        if x.sum() > 0:
            x = self.drop(x)
        self.seen.append(x)
        print("shown")
        return x[x > 0]


def test_one_error_lists_every_cause_and_the_model_is_unchanged(tmp_path, capfd):
    model, stream = Troubled(), torch.get_rng_state()
    text = refusal(model, tmp_path, torch.eye(3))
    causes = {
        "self.calls += 1": "changes a Python object",
        "svdvals(x)": "has no native code",
        "if x.sum() > 0": "data",
        "self.drop(x)": "draws random numbers",
        "self.seen.append(x)": "changes a Python object",
        'print("shown")': "print",
        "x[x > 0]": "depends on data",
    }
    for line, reason in causes.items():
        assert any(line in each and reason in each.partition("\n")[0] for each in text.split("\n\n")), (line, text)
    assert (model.calls, model.seen, model.total) == (0, [], 0) and torch.equal(stream, torch.get_rng_state())
    assert not capfd.readouterr().out


SHARED = torch.zeros(4)
REFUSED = {
    "writes its argument 'x'": lambda x: x.relu_() + 1,
    "Python float": lambda x: (x, x.sum().item()),
    "returns no tensor": lambda x: None,
    "model itself raises RuntimeError": lambda x: x @ torch.ones(7),
    "draws random": lambda x: x + torch.randn(4),
    "shares its memory": lambda x, part=SHARED[1:]: SHARED.add_(x)[1:] + part,
    "depends on data": lambda x: x.new_ones(x.argmax().item()),
    "has a set": lambda x: (x, {x + 1}),
    "has a generator": lambda x: (x, (x + n for n in range(2))),
    "has a mappingproxy": lambda x: (x, types.MappingProxyType({"y": x + 1})),
    "more than 16 dimensions": lambda x: x.view(4, *[1] * 16),
    "remove_weight_norm": torch.nn.utils.prune.identity(nn.Linear(4, 2), "weight"),
    "complex": lambda x: torch.complex(x, x),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_refused(tmp_path, reason):
    text = refusal(REFUSED[reason], tmp_path, randn(4))
    assert reason in text and ("test_export_refusals.py" in text or not reason.startswith(("has", "Python")))


def test_a_flag_that_is_put_back_is_no_side_effect(tmp_path):
    flags = {"busy": False}

    def model(x):
        flags["busy"] = flags["inside"] = True
        y = x + flags["busy"]
        flags["busy"] = False
        del flags["inside"]
        return y

    Exported(model, tmp_path / "model", randn(3)).check(randn(3))


def test_bad_arguments(tmp_path):
    assert "NumPy array" in refusal(double, tmp_path, randn(3).numpy())
    assert "not dense" in refusal(double, tmp_path, torch.eye(3).to_sparse())
    bad = {"target": "wasm", "quantise": "int8", "dynamic": True, "threads": 0, "dtype": torch.int8, "args": {"x": 1}}
    for name, value in bad.items():
        with pytest.raises(firesteel.FiresteelError, match=name):
            firesteel.export(double, tmp_path / "model", **{"args": (randn(3),), name: value})


# The folder


def contents(folder):
    return {str(each.relative_to(folder)): each.read_bytes() for each in folder.rglob("*") if each.is_file()}


def test_a_folder_that_is_no_export_is_left_alone(tmp_path):
    (tmp_path / "manifest.json").write_text('{"files": ["manifest.json"]}')
    before = contents(tmp_path)
    for place in (tmp_path, tmp_path / "manifest.json"):
        with pytest.raises(firesteel.ExportError, match="Nothing was written"):
            firesteel.export(double, place, (randn(3),))
    assert contents(tmp_path) == before


def test_an_export_is_replaced_whole_or_not_at_all_and_keeps_the_users_files(tmp_path, monkeypatch):
    folder = tmp_path / "model"
    Exported(double, folder, randn(3))
    (folder / "notes").mkdir()
    (folder / "notes" / "a.txt").write_text("mine")
    before, calls = contents(tmp_path), iter(range(9))

    def wrong_once_traced(x):
        return x * (3 if torch.compiler.is_compiling() else 4)

    with pytest.raises(firesteel.MismatchError, match="differs from eager"):
        firesteel.export(wrong_once_traced, folder, (randn(3),))
    assert contents(tmp_path) == before and os.listdir(tmp_path) == ["model"]

    def failing_rename(source, target, rename=os.rename):
        if next(calls) == 1:
            raise PermissionError(1, "refused")
        rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(firesteel.ExportError, match="refused"):
        patch.setattr(os, "rename", failing_rename)
        firesteel.export(torch.neg, folder, (randn(3),), verify="never")
    assert contents(tmp_path) == before and os.listdir(tmp_path) == ["model"]

    (tmp_path / "link").symlink_to(folder)
    Exported(torch.neg, tmp_path / "link", randn(3)).check(randn(3))
    assert (folder / "notes" / "a.txt").read_text() == "mine" and not (folder / "model.h").exists()


def test_an_export_for_another_platform_says_that_it_was_not_run(tmp_path):
    target = next(each for each in variants.TARGETS if each != variants.host_target())
    with pytest.warns(firesteel.FiresteelWarning, match=f"was not run, since it is for {target}"):
        report = firesteel.export(double, tmp_path / "model", (randn(3),), target=target)
    assert report.verified == () and "was not run" in str(report)


def test_a_compiled_model_keeps_its_options_and_the_log_tells(tmp_path, caplog):
    model = firesteel.compile(nn.Linear(64, 64, bias=False), dtype=torch.bfloat16)
    logger = logging.getLogger("firesteel.artifacts.export")
    logger.addHandler(caplog.handler)
    firesteel.set_logs("export")
    try:
        firesteel.export(model, tmp_path / "model", randn(2, 64))
    finally:
        firesteel.set_logs("")
        logger.removeHandler(caplog.handler)
    assert "8,192 bytes of weights" in caplog.text and "Case 0" in caplog.text and "Tried the example" in caplog.text


def test_a_quantized_score_near_zero_is_a_warning_and_a_wrong_result_an_error(tmp_path):
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 64).requires_grad_(False), randn(1, 64)
    nearly = layer(x)[0, 0] + 1e-6
    with pytest.warns(firesteel.FiresteelWarning, match="away from the float model"):
        firesteel.export(lambda x: layer(x)[0, 0] - nearly, tmp_path / "model", (x,), quantize="int8")
    with pytest.raises(firesteel.MismatchError, match="relative distance"):
        flipped = lambda x: -layer(x) if torch.compiler.is_compiling() else layer(x)
        firesteel.export(flipped, tmp_path / "model", (x,), quantize="int8")


def test_the_command(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.path", [*os.sys.path])
    script = tmp_path / "exported_by_command.py"
    script.write_text(
        "import torch\n"
        "def good(): return (lambda x: x + 1), {'x': torch.ones(2)}\n"
        "def bad(): return torch.rand_like, (torch.ones(2),)\n"
    )
    assert cli.main(["export", f"{script}:good", str(tmp_path / "good"), "--dtype", "float64"]) == 0
    assert "agrees with eager" in capsys.readouterr().out
    assert package_in(tmp_path / "good").run(x=[1.0, 2.0])[0].tolist() == [2, 3]
    assert cli.main(["export", f"{script}:bad", str(tmp_path / "bad")]) == 1
    assert "draws random numbers" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        cli.main(["export", f"{script}:absent", str(tmp_path / "absent")])
