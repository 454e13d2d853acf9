"""`exports/` has a small export for each target, in each format version. Stored data is never written again."""

import json
import platform
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from write_exports import TARGETS, Tally

import firesteel
from firesteel.exporting.library import abi, files
from firesteel.exporting.variants import host_target

VERSIONS = [1]
STORED = Path(__file__).with_name("exports")
pytestmark = pytest.mark.parametrize("version", VERSIONS)


@pytest.fixture
def folder(version, tmp_path):
    if host_target() not in TARGETS:
        pytest.skip(f"there are no exports for {sys.platform} on {platform.machine()}")
    stored = STORED / f"v{version}" / host_target() / "tally"
    return shutil.copytree(stored, tmp_path / "tally", copy_function=shutil.copyfile)


@pytest.mark.parametrize("target", TARGETS)
def test_it_is_described(version, target):
    folder = STORED / f"v{version}" / target / "tally"
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["format"], manifest["target"]) == (version, target) and abi.FORMAT == VERSIONS[-1]
    assert manifest["inputs"] == [{"name": "ids", "dtype": "int64", "shape": ["ids_dim0"]}]
    assert files.own_files(folder) == {path.name for path in folder.iterdir()} | {"__pycache__"}


@pytest.mark.parametrize("package", ["its own", "today's"])
def test_it_runs(folder, package):
    """Today's package can drive the stored library only while the C API's structs, numbers and names are the same."""
    if package == "today's":
        files.write_package(folder, json.loads((folder / "manifest.json").read_text()))
    tally, eager = runpy.run_path(str(folder / "__init__.py")), Tally()
    model = tally["load"]()
    assert [port["name"] for port in tally["manifest"]["outputs"]] == ["rows", "so_far"]
    with torch.no_grad():
        for ids in (torch.tensor([9, 0]), torch.arange(16) % 10):
            outputs = map(torch.from_numpy, model.run(ids=ids.numpy()))
            torch.testing.assert_close(list(outputs), list(eager(ids).values()))
    for bad, error in (([1, 10], IndexError), ([1] * 17, ValueError)):
        with pytest.raises(error):
            model.run(bad)
    torch.testing.assert_close(torch.from_numpy(model.state.tensors()["total"]), eager.total)


def test_a_new_export_replaces_it_and_keeps_its_interface(folder):
    def interface():
        header, manifest = (folder / "tally.h").read_text(), json.loads((folder / "manifest.json").read_text())
        return re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL).split(), manifest

    old_declarations, old_manifest = interface()
    firesteel.export(Tally(), folder, (torch.tensor([1, 2]),), verify="never")
    declarations, manifest = interface()
    assert manifest["id"] != old_manifest["id"] and manifest.keys() >= old_manifest.keys()
    assert declarations == old_declarations or manifest["format"] > old_manifest["format"]
