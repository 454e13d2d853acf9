"""What users wrote and stored with a release keeps working.

`manual/` has the programs in the manual of commit 370147e, page by page and unchanged. `pickles/` has compiled modules
in each format version; that commit wrote version 1.
"""

import pickle
from pathlib import Path

import pytest
import torch
from write_pickles import OPTIONS

import firesteel
from firesteel.options import Options
from firesteel.runtime.proxy import parts_of

HERE = Path(__file__).parent


@pytest.mark.parametrize("page", sorted(HERE.glob("manual/*")), ids=lambda path: path.stem)
def test_the_programs_of_the_released_manual_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    firesteel.reset()
    try:
        exec(compile(page.read_text(encoding="utf-8"), str(page), "exec"), {"__name__": "sample"})
    finally:
        firesteel.set_logs()


@pytest.mark.parametrize("version", [1])
@pytest.mark.parametrize("name", OPTIONS)
def test_a_pickled_module_loads_compiled_and_with_its_options(version, name):
    fast = pickle.loads((HERE / f"pickles/v{version}-{name}.pickle").read_bytes())
    assert parts_of(fast)[1].options == Options(**OPTIONS[name])
    before = firesteel.stats()
    with torch.no_grad():
        for x in torch.randn(2, 5, 4):
            torch.testing.assert_close(fast(x), fast._orig_mod(x))
    assert (firesteel.stats() - before)["kernels"]
    torch.testing.assert_close(fast[2].weight, torch.ones(8))
