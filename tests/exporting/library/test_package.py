"""The `__init__.py` of an export, and the files beside it."""

import copy
import gc
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.machinery import SourceFileLoader
from pathlib import Path

import handmade
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from firesteel.exporting.library import abi, files, linking, weights
from firesteel.exporting.program import ALIGNMENT, Condition, Port, Size, State
from firesteel.loops.ir import index as ix

EMPTY = np.empty((0, 5), np.uint8)
GOOD = np.array([1, 3]), np.array([1, 2], np.float32), EMPTY
pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="there are no exports for macOS")


def imported(folder):
    spec = importlib.util.spec_from_file_location("exported", folder / "__init__.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def in_a_child(folder, program):
    start = f"import sys; sys.modules['torch'] = None; import numpy as np, {folder.name} as lookup\n"
    start += "good = [1, 3], [1, 2], np.empty((0, 5), np.uint8)\n"
    done = subprocess.run([sys.executable, "-c", start + program], cwd=folder.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return handmade.write(tmp_path_factory.mktemp("package") / "lookup")


@pytest.fixture
def lookup(folder):
    return imported(folder)


def test_inputs_come_in_order_or_by_name(lookup):
    ids, gains, _ = GOOD
    expected = handmade.TABLE.numpy()[ids] * gains[:, None]
    calls = [lookup.run(*GOOD), lookup.run(ids, empty=EMPTY, gains=gains), lookup.run([1, 3], [1, 2], EMPTY)]
    unaligned = np.frombuffer(b"." + ids.tobytes(), np.int64, offset=1)
    calls += [lookup.run(unaligned, np.repeat(gains, 2)[::2], EMPTY), lookup.run(ids.astype(">i8"), gains, EMPTY)]
    for count, (rows, _) in enumerate(calls, 10):
        np.testing.assert_array_equal(rows, expected + count, strict=True)
        assert rows.flags.writeable and rows.ctypes.data % ALIGNMENT == 0
    assert [port["name"] for port in lookup.manifest["outputs"]] == ["rows", "team"]


@pytest.mark.parametrize(
    "args, kwargs, error, text",
    [
        ((GOOD[0].astype(np.int32), *GOOD[1:]), {}, TypeError, "input 'ids' has dtype int32, and must have int64"),
        (([1.5, 2], *GOOD[1:]), {}, TypeError, "has dtype float64"),
        ((None, *GOOD[1:]), {}, TypeError, "has dtype object"),
        (([2**63, 2**63], *GOOD[1:]), {}, ValueError, "does not fit in int64"),
        ((np.ones((1,) * 20, np.int64), *GOOD[1:]), {}, ValueError, "has 20 dimensions"),
        (([0] * 65, [0] * 65, EMPTY), {}, ValueError, "range 1 to 64"),
        (([1, -1], *GOOD[1:]), {}, IndexError, "model.py:7"),
        ((*GOOD[:2], np.empty((0, 2**29), np.uint8)), {}, MemoryError, "workspace"),
        (GOOD[:1], {"empty": EMPTY}, TypeError, r"\['gains'\] are missing"),
        (GOOD, {"ids": 1}, TypeError, "'ids' is given twice"),
        (GOOD, {"self": 1}, TypeError, "no input is named 'self'"),
        ((*GOOD, 1), {}, TypeError, "is given 4"),
    ],
)
def test_a_bad_call_raises_and_changes_nothing(lookup, args, kwargs, error, text):
    with pytest.raises(error, match=text):
        lookup.run(*args, **kwargs)
    assert lookup.run(*GOOD)[0][0, 0] == 14


def test_states_are_independent_and_can_be_copied_by_hand(lookup):
    model = lookup.load(threads=2)
    second = model.new_state()
    model.run(*GOOD), model.run(*GOOD), lookup.run(*GOOD)
    assert second.tensors()["count"] == 10
    for name, tensor in model.state.tensors().items():
        second.assign(name, tensor)
    model.state.reset(), lookup.reset()
    assert [each.run(*GOOD)[0][0, 0] for each in (second, model, lookup)] == [16, 14, 14]
    assert second.tensors()["seen"].tolist() == [6, 0, 0]
    with pytest.raises(ValueError, match="has shape"):
        second.assign("seen", [1])
    with pytest.raises(KeyError, match="no state is named 'sen'"):
        second.assign("sen", [1])
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(second)


def test_each_variant_that_can_run_can_be_chosen(lookup):
    chosen = []
    for number, variant in enumerate(lookup.manifest["variants"]):
        try:
            model = lookup.load(instruction_set=variant["instruction_set"])
        except lookup.UnsupportedProcessorError:
            continue
        assert model.run(*GOOD)[1][1] == number
        chosen.append(model.instruction_set)
    assert chosen[0] == lookup.load().instruction_set and chosen[-1] in ("avx2", "neon")


def test_threads_share_the_default_model(lookup):
    with ThreadPoolExecutor(4) as pool:
        firsts = list(pool.map(lambda _: lookup.run(*GOOD)[0][0, 0], range(200)))
    assert sorted(firsts) == list(range(14, 214))


@pytest.mark.linux
def test_idle_workers_sleep_and_a_freed_model_leaves_nothing(lookup, folder):
    gc.collect()
    tasks = lambda: set(Path("/proc/self/task").iterdir())
    mappings = lambda: [line.split()[1] for line in open("/proc/self/maps") if f"{folder}/weights" in line]
    before, model = tasks(), lookup.load(threads=4)
    assert tasks() <= before and mappings() == ["r--s"]
    assert model.run(*GOOD)[1][0] == 4
    workers = tasks() - before
    is_asleep = lambda task: (task / "stat").read_text().rpartition(")")[2].split()[0] == "S"
    for condition in (lambda: all(map(is_asleep, workers)), lambda: not workers & tasks()):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.001)
        model = None
    assert len(workers) == 3 and not mappings()


@pytest.mark.linux
def test_it_needs_no_torch_and_survives_a_fork_and_a_lack_of_threads(folder):
    program = """
import os, resource
lookup.set_threads(3)
assert lookup.run(*good)[1][0] == 3
if not os.fork():
    os._exit(int(lookup.run(*good)[1][0]))
assert os.waitstatus_to_exitcode(os.wait()[1]) == 3
lookup.set_threads(64)
used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
resource.setrlimit(resource.RLIMIT_AS, (used + (30 << 20), resource.RLIM_INFINITY))
print(lookup.run(*good)[1][0])
"""
    assert 3 <= int(in_a_child(folder, program)) < 10


@pytest.mark.linux
def test_a_state_that_was_in_use_at_a_fork_must_be_reset(lookup):
    state = lookup.load().state
    lock = state._handle._as_parameter_.value + 8 * abi.State._fields.index("lock")
    lookup.ctypes.c_int64.from_address(lock).value = os.getpid() + 1
    with pytest.raises(ValueError, match="when the process forked: reset it"):
        state.run(*GOOD)
    state.reset()
    assert state.run(*GOOD)[0][0, 0] == 14


@pytest.mark.linux
def test_a_folder_that_is_exported_anew_is_imported_anew(tmp_path):
    modules = []
    for factor in (1, 2, 3):
        shutil.rmtree(tmp_path / "again", ignore_errors=True)
        modules.append(imported(handmade.write(tmp_path / "again", None, factor * handmade.TABLE)))
        assert modules[-1].run(*GOOD)[0][0, 0] == 10 + 4 * factor
    assert [module.run(*GOOD)[0][0, 0] for module in modules] == [15, 19, 23]


@pytest.mark.parametrize(
    "change, error, text",
    [
        (lambda text: text.replace('"format": 1', '"format": 2'), RuntimeError, "has format 2, which is newer"),
        (lambda text: text[:100], ValueError, "manifest.json is damaged"),
        (lambda text: "[]", ValueError, "manifest.json is damaged"),
        (lambda text: text.replace('"id": "', '"id": "0'), ValueError, "belongs to another export"),
    ],
)
def test_a_bad_manifest_is_refused(folder, tmp_path, change, error, text):
    manifest = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile) / "manifest.json"
    manifest.write_text(change(manifest.read_text()))
    with pytest.raises(error, match=text):
        imported(manifest.parent)


def test_a_manifest_may_be_reformatted_and_annotated(folder, tmp_path):
    manifest = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile) / "manifest.json"
    manifest.write_text(json.dumps({"licence": "MIT", **json.loads(manifest.read_text())}))
    assert imported(manifest.parent).run(*GOOD)[0][0, 0] == 14


@pytest.mark.parametrize(
    "changes, error, text",
    [({"target": "x"}, OSError, "was exported for x"), ({"id": "0" * 32}, ValueError, "belongs to another export")],
)
def test_a_package_refuses_another_target_and_another_library(folder, lookup, tmp_path, changes, error, text):
    copied = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    files.write_package(copied, lookup.manifest | changes)
    with pytest.raises(error, match=text):
        imported(copied)


@pytest.mark.parametrize("damage", ["none", "before the import", "after the import"])
def test_the_check_beside_numpys_import_spares_only_the_first_load_of_sound_weights(folder, tmp_path, damage):
    program = f"""
import sys
def damage_if(now):
    if now == {damage!r}:
        with open("lookup/weights.safetensors", "r+b") as file:
            file.seek(-1, 2), file.write(b"!")
damage_if("before the import")
import lookup
assert "json" not in sys.modules
damage_if("after the import")
load = lookup._load
lookup._load = lambda options: print(options.trust_weights) or load(options)
try:
    lookup.load(), lookup.load()
except ValueError as error:
    print(str(error).split(": ")[-1])
"""
    os.utime(
        shutil.copytree(folder, tmp_path / "lookup", copy_function=shutil.copyfile) / "weights.safetensors", (0, 0)
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert not done.stderr
    assert done.stdout.splitlines() == (["1", "0"] if damage == "none" else ["0", "its checksum is wrong"])


@pytest.mark.linux
def test_a_library_that_is_cut_short_is_refused(folder, tmp_path):
    cut = shutil.copytree(folder, tmp_path / "cut", copy_function=shutil.copyfile)
    library = cut / json.loads((cut / "manifest.json").read_text())["library"]
    library.write_bytes(library.read_bytes()[:10_000])
    with pytest.raises(ValueError, match="is damaged"):
        imported(cut)


def test_damage_anywhere_in_large_weights_is_found_unless_they_are_trusted(tmp_path):
    large = torch.randn(2_500_001, generator=torch.Generator().manual_seed(0))  # in five chunks
    lookup = imported(handmade.write(tmp_path / "large", weights={"large": large, "table": handmade.TABLE}))
    assert [lookup.load(threads).run(*GOOD)[0][0, 0] for threads in (1, 3)] == [14, 14]
    path = tmp_path / "large/weights.safetensors"
    whole = np.fromfile(path, np.uint32)
    signs, far = np.uint32(1 << 31), 4000 + (1 << 19)
    changes = {2_400_000: whole[2_400_000] ^ signs}, {at: whole[at] ^ signs for at in (5001, 5033)}
    for change in (*changes, {4000: whole[far], far: whole[4000]}):
        damaged = whole.copy()
        damaged[list(change)] = list(change.values())
        damaged.tofile(path)
        with pytest.raises(ValueError, match="checksum is wrong"):
            lookup.load(3)
        assert lookup.load(check_weights=False).run(*GOOD)[0][0, 0] == 14


dtypes = st.sampled_from([*weights.DTYPE_NAMES, torch.complex64])
tensors = st.builds(
    lambda dtype, shape: torch.randint(2, shape).to(dtype), dtypes, st.lists(st.integers(0, 9), max_size=3)
)


@given(st.lists(st.tuples(st.sampled_from(["a", "a.padding", "__metadata__", 'é"\\\0\ud800']), tensors), max_size=5))
def test_the_weights_are_valid_safetensors_and_aligned(tmp_path_factory, named):
    path = tmp_path_factory.mktemp("weights") / "weights.safetensors"
    file = weights.write(path, named)
    data, loaded = path.read_bytes(), load_file(path).values()
    assert len(data) == file.size
    for (_, tensor), offset in zip(named, file.offsets, strict=True):
        assert offset % ALIGNMENT == 0 and list(data[offset:][: tensor.nbytes]) == weights.bytes_of(tensor).tolist()
        assert tensor.is_complex() or any(each.dtype == tensor.dtype and each.equal(tensor) for each in loaded)


def test_sizes_may_be_expressions(tmp_path):
    n, m = ix.Symbol("n"), ix.Symbol("m")
    whole = handmade.program()
    inputs = whole.inputs[0], Port("gains", torch.float32, (2 * n + 1,)), whole.inputs[2]
    outputs = *whole.outputs, Port("more", torch.bool, (0, (m - 9) // 2 + 5, ix.minimum(n, m % 4), m * m * m))
    lookup = imported(handmade.write(tmp_path / "sized", inputs=inputs, outputs=outputs))
    assert lookup.run([1, 2], [0] * 5, np.empty((0, 6), np.uint8))[2].shape == (0, 3, 2, 216)
    with pytest.raises(
        ValueError, match=r"size 4 in dimension 0, which must be 5: that is 2\*n \+ 1, where n = 2, m = 5"
    ):
        lookup.run([1, 2], [0] * 4, EMPTY)
    with pytest.raises(ValueError, match="too large for any memory: n = 1, m = 4194304"):  # whose cube wraps round to 0
        lookup.run([1], [0] * 3, np.empty((0, 2**22), np.uint8))


def test_bfloat16_is_rounded_as_torch_does(tmp_path):
    values = torch.tensor([1.0, 1.00390625, 1.01171875, -3.4e38, float("nan"), float("inf"), 1e-40, -0.0])
    states = *handmade.program().states, State(Port("half", torch.bfloat16, (8,)), torch.ones(8, dtype=torch.bfloat16))
    state = imported(handmade.write(tmp_path / "halves", states=states)).load().state
    assert state.tensors()["half"].tolist() == [1] * 8
    state.assign("half", values.numpy())
    np.testing.assert_array_equal(state.tensors()["half"], values.bfloat16().float().numpy(), strict=True)


NASTY = '*/ int x = ??/\n/* {} %s %n {{ 7*7 }} """ \\ \U0001f525 é\0\ud800\x01'


def test_the_users_names_stay_text(tmp_path):
    whole = handmade.program()
    inputs = replace(whole.inputs[0], name=NASTY), replace(whole.inputs[1], name="self"), whole.inputs[2]
    conditions = (Condition(ix.Symbol("n") - 2, NASTY),)
    changes = dict(name=NASTY, inputs=inputs, checks=(NASTY,), conditions=conditions)
    folder = handmade.write(tmp_path / "1 é-x;", sizes=(Size("n", 1, 64), Size("m", 0, 9)), **changes)
    lookup = imported(folder)
    assert lookup.run(**{NASTY: [1, 1], "self": [1, 1], "empty": EMPTY})[0][0, 0] == 14
    for bad in (([1], [1]), ([1, 99], [1, 1]), ([[1]], [1])):
        with pytest.raises((ValueError, IndexError)) as raised:
            lookup.run(*bad, EMPTY)
        assert NASTY[:-3] + "\\0\\ud800\x01" in str(raised.value)
    assert lookup.manifest["prefix"] == "model_1_e_x" and lookup.manifest["model"] == NASTY
    for compiler, language in (("gcc", "-std=c89"), ("g++", "-xc++")):
        if shutil.which(compiler) and sys.platform == "linux":
            strict = "-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only"
            subprocess.run([compiler, language, *strict, folder / "model_1_e_x.h"], check=True)


@pytest.mark.parametrize("name", ["", "_a__b_", "9", "int x;", "é", "\ud800", "a" * 63 + " b"])
def test_any_name_gives_a_prefix(name):
    prefix = files.prefix_for(name)
    assert prefix.isascii() and prefix.isidentifier() and prefix[0] != "_" and "__" not in f"{prefix}_"
    assert files.prefix_for("模型") != files.prefix_for("模形")


def test_a_copy_starts_from_bytecode_until_its_source_is_edited(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "pycache_prefix", None)
    copied = shutil.copytree(folder, tmp_path / "copied", copy_function=shutil.copyfile)
    with monkeypatch.context() as patches:
        patches.setattr(SourceFileLoader, "source_to_code", None)
        assert imported(copied).run.__code__.co_filename == str(copied / "__init__.py")
    with open(copied / "__init__.py", "a") as source:
        source.write("is_edited = True\n")
    assert imported(copied).is_edited


def test_the_package_and_the_header_agree_with_the_library(lookup, folder):
    assert lookup._DTYPES == tuple(map(abi.dtype_name, abi.DTYPES)) and len(lookup._ERRORS) == max(abi.Status)
    assert (lookup._MAX_RANK, list(lookup._SIGNATURES)) == (abi.MAX_RANK, list(linking.API))
    assert all(f"lookup_{name}(" in (folder / "lookup.h").read_text() for name in linking.API)
    assert lookup.manifest == json.loads((folder / "manifest.json").read_text())


def test_an_export_names_its_own_files_and_is_reproducible(folder, tmp_path):
    again = handmade.write(tmp_path / "lookup")
    assert files.own_files(again) == {path.name for path in again.iterdir()}
    assert all(path.read_bytes() == (folder / path.name).read_bytes() for path in again.glob("[!_]*"))
    assert files.own_files(tmp_path) is None
    for text in ("", "[]", '{"files": ["mine.txt"], "format": 1}'):
        (tmp_path / "manifest.json").write_text(text)
        assert files.own_files(tmp_path) is None
