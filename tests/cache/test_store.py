"""The disk store, and each of its faults. The other side of every test is a process of its own, where it can fork."""

import math
import multiprocessing
import os
import shutil
import signal
import struct
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import firesteel
from firesteel import cache
from firesteel.cache import codec, folder, store
from firesteel.errors import OptionError
from firesteel.platform import Image, current_platform
from firesteel.report import logs
from firesteel.runtime.artifact import Artifact
from firesteel.runtime.segment import Action
from firesteel.support.lines import UserLine

NOBODY = 65534
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, compile_cache):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def start(function, *args):
    process = multiprocessing.get_context("fork").Process(target=function, args=args)
    process.start()
    return process


def finish(process, exit_code=0):
    process.join(60)
    assert process.exitcode == exit_code


def elsewhere(function, *args, exit_code=0):
    finish(start(function, *args), exit_code)


def store_elsewhere(value, key="key", variant=""):
    def write():
        assert cache.put("test", key, value, variant)

    elsewhere(write) if hasattr(os, "fork") else write()


def the_entry():
    (file,) = folder.all_files()
    return file.path


def miss_log():
    with logs.captured("cache") as texts:
        assert cache.get("test", "key") is None
        assert list(cache.variants("test", "key")) == []
    return "\n".join(texts)


# Values

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
values = st.recursive(
    scalars | st.complex_numbers(allow_nan=False) | st.sampled_from([torch.bfloat16, torch.bool, Action.CALL]),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(scalars | st.tuples(scalars), inner),
    max_leaves=12,
)


@given(values)
def test_values_come_back_with_their_types(value):
    assert repr(codec.decode(*codec.encode(value))) == repr(value)


def test_odd_values_come_back():
    nan = struct.unpack("d", bytes.fromhex("010000000000f8ff"))[0]
    value = [-0.0, -math.inf, {"tuple": [1]}, "\udcff\n", frozenset({1}), {2}, UserLine("a.py", 1, "f")]
    *back, back_nan = codec.decode(*codec.encode([*value, nan]))
    assert repr(back) == repr(value) and struct.pack("d", back_nan) == struct.pack("d", nan)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(3),
        torch.empty(0, 3),
        torch.arange(12.0).view(3, 4).t()[1:, ::2],
        torch.tensor([True, False]).expand(5, 2),
        torch.tensor([1.5, math.nan], dtype=torch.bfloat16),
    ],
)
def test_tensors_keep_their_layout_and_take_on_no_mode(tensor):
    encoded = codec.encode(tensor)
    with torch.inference_mode(), torch.device("meta"):
        back = codec.decode(*encoded)
    torch.testing.assert_close(back, tensor, rtol=0, atol=0, equal_nan=True, check_stride=True)
    assert not back.is_inference()


def test_an_artifact_runs_in_another_process():
    inner = Artifact("def run(x):\n    return x * scale\n", constants={"scale": torch.tensor([2.0, 3.0])})
    image = Image(b"\x00\xff" * 5000, {"exp": 8}, {"kernel": 0})
    store_elsewhere([Artifact("def run(x):\n    return (inner(x) + 1,)\n", parts={"inner": inner}), image, image])
    artifact, *images = cache.get("test", "key")
    assert artifact.load()(torch.ones(2))[0].tolist() == [3.0, 4.0] and images == [image, image]
    assert the_entry().stat().st_size < 15000  # equal blobs are stored once


@pytest.mark.parametrize(
    "value, reason",
    [
        (Artifact("", live={"hook": 1}), "objects of this process: hook"),
        (Artifact("", parts={"part": Artifact("", constants={"w": torch.zeros(200, 200)})}), "weights are never"),
        (torch.nn.Parameter(torch.ones(1)), "Parameter"),
        (torch.ones(1, device="meta"), "not plain data"),
        ([print], "builtin_function"),
        (os.stat("."), "stat_result"),
        ([10**5000], "digits"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_not_plain_is_not_stored(value, reason):
    with logs.captured("cache") as texts:
        assert not cache.put("test", "key", value, label="f")
    assert texts[0].startswith("not stored: test f") and reason in texts[0] and not folder.all_files()


@pytest.mark.parametrize("module, name", [("pathlib", "Path"), ("firesteel.cache.store", "Path")])
def test_an_entry_can_name_only_the_runtimes_records(module, name):
    with pytest.raises(ValueError, match="not one of the runtime's records"):
        codec.decode(f'{{"record":["{module}","{name}",{{"dict":[]}}]}}'.encode(), [])


# Keys and environments


def test_variants_are_listed_by_last_use_and_replaced_by_name():
    for variant, value in [("a", 1), ("b", 2), ("../c\n", 3), ("a", 4)]:
        store_elsewhere(value, variant=variant)
        time.sleep(0.02)
    store_elsewhere(5, key="other")
    assert next(cache.variants("test", "key")) == ("a", 4)
    time.sleep(0.02)
    assert cache.get("test", "key", "b") == 2
    assert next(cache.variants("test", "key")) == ("b", 2)
    cache.discard("test", "key", "a")
    assert dict(cache.variants("test", "key")) == {"b": 2, "../c\n": 3}


def test_a_key_keeps_a_bounded_number_of_variants(monkeypatch):
    monkeypatch.setattr(folder, "MOST_VARIANTS", 3)
    for number in range(6):
        cache.put("test", "key", number, str(number))
    assert len(list(cache.variants("test", "key"))) == 3


@pytest.mark.posix
@pytest.mark.parametrize("part", ["firesteel", "torch", "Python", "Triton", "CPU", "CPU features"])
def test_another_environment_is_a_miss_that_names_the_part(part):
    def write():
        store._fixed_parts()[part] += " other"
        assert cache.put("test", "key", "theirs")

    elsewhere(write)
    assert f"since {part} {'differ in other' if part == 'CPU features' else 'was'}" in miss_log()
    assert cache.put("test", "key", "ours") and cache.get("test", "key") == "ours" and len(folder.all_files()) == 2


def test_a_narrower_instruction_set_is_a_miss(monkeypatch):
    monkeypatch.delenv("FIRESTEEL_CPU", raising=False)
    store_elsewhere(1)
    monkeypatch.setenv("FIRESTEEL_CPU", "avx2")
    assert "FIRESTEEL_CPU was unset and is avx2" in miss_log()


def test_the_source_digest_follows_content_and_not_place(tmp_path, monkeypatch):
    copy = shutil.copytree(Path(store.PACKAGE, "runtime"), tmp_path / "one", copy_function=shutil.copy)
    monkeypatch.setattr(store, "PACKAGE", str(copy))
    before = store._source_digest()
    monkeypatch.setattr(store, "PACKAGE", shutil.move(copy, tmp_path / "two"))
    assert store._source_digest() == before
    with open(tmp_path / "two" / "cache" / "store.py", "a") as file:
        file.write("#")
    assert store._source_digest() != before


def test_a_copy_of_the_folder_works(home, tmp_path, monkeypatch):
    store_elsewhere("value")
    shutil.copytree(home, tmp_path / "image", copy_function=shutil.copy)
    shutil.rmtree(home)
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / "image"))
    assert cache.get("test", "key") == "value"


def test_it_can_be_turned_off(home, monkeypatch):
    store_elsewhere(1)
    monkeypatch.setenv("FIRESTEEL_NO_CACHE", "1")
    assert not cache.put("test", "other", 2) and cache.get("test", "key") is None and len(folder.all_files()) == 1


# Faults


def test_damage_anywhere_is_a_miss_and_the_next_write_mends_it():
    store_elsewhere({"code": b"machine code"})
    path, whole = the_entry(), the_entry().read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 7)]
    for content in [*flipped, whole[:-1], whole[:20], b"", whole + b"\0"]:
        path.write_bytes(content)
        assert "its file is damaged" in miss_log()
    store_elsewhere("mended")
    assert cache.get("test", "key") == "mended"


def test_an_entry_in_the_place_of_another_is_a_miss():
    store_elsewhere("right")
    path = the_entry()
    store_elsewhere("wrong", key="other")
    shutil.copy(next(file.path for file in folder.all_files() if file.path != path), path)
    assert "damaged" in miss_log()


@pytest.mark.posix
def test_a_kill_in_mid_write_leaves_the_old_value(home):
    def die_before_the_rename():
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        cache.put("test", "key", "new")

    store_elsewhere("old")
    elsewhere(die_before_the_rename, exit_code=-signal.SIGKILL)
    assert list(cache.variants("test", "key")) == [("", "old")]
    (partial,) = folder.all_files(folder.PARTIAL)
    os.utime(partial.path, (0, 0))
    (home / "entries" / "tally").write_text("torn")
    store_elsewhere("new")
    assert not partial.path.exists() and cache.get("test", "key") == "new"


@pytest.mark.posix
def test_a_full_disk_leaves_the_old_value_and_no_litter():
    import resource

    def write_with_no_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
        assert not cache.put("test", "key", os.urandom(100_000))

    store_elsewhere("old")
    elsewhere(write_with_no_room)
    assert cache.get("test", "key") == "old" and not folder.all_files(folder.PARTIAL)


@pytest.mark.posix
def test_a_read_only_folder_is_still_read(home):
    def use():
        os.chdir(home)
        folder.location = Path  # the folders above it are closed to other users
        if os.geteuid() == 0:  # whom no mode stops
            os.seteuid(NOBODY)
        assert cache.get("test", "key") == "old" and not cache.put("test", "key", "new")

    store_elsewhere("old")
    paths = [home, *home.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    elsewhere(use)
    for path in paths:
        path.chmod(0o700)


def test_a_file_where_the_folder_should_be_costs_only_misses(home):
    home.write_text("mine")
    assert not cache.put("test", "key", 1) and cache.get("test", "key") is None and home.read_text() == "mine"


@pytest.mark.posix
def test_what_is_written_is_private_whatever_the_umask(home):
    elsewhere(lambda: (os.umask(0), cache.put("test", "key", 1), cache.put("test", "other", 1)))
    assert {path.stat().st_mode & 0o777 for path in [home, *home.rglob("*")]} == {0o700, 0o600}


@pytest.mark.posix
@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_to_is_refused_with_one_warning(home, mode):
    store_elsewhere(1)
    home.chmod(mode)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert cache.get("test", "key") is None and not cache.put("test", "other", 2) and not cache.enabled()
    (warning,) = caught
    assert warning.category is firesteel.FiresteelWarning and str(home) in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.posix
def test_an_entry_that_others_can_write_to_is_a_miss():
    store_elsewhere(1)
    the_entry().chmod(0o666)
    assert "another user can write" in miss_log()


@pytest.mark.posix
def test_only_we_and_root_may_own_it():
    def is_private(owner):
        with mock.patch.object(os, "stat", return_value=os.stat_result((0o700, 0, 0, 1, owner, 0, 0, 0, 0, 0))):
            return current_platform().is_private(0)

    assert is_private(os.geteuid()) and is_private(0) and not is_private(os.geteuid() + 1)


@pytest.mark.posix
def test_many_processes_write_read_evict_and_clear_at_once(monkeypatch):
    def work(worker):
        hits = 0
        for turn in range(150):
            key = str(turn % 7)
            cache.put("test", key, (key, bytes([worker]) * 3000), str(turn % 2))
            for _, (its_key, data) in cache.variants("test", key):
                assert its_key == key and data == data[:1] * 3000
                hits += 1
            if turn % 50 == worker:
                folder.clear()
        assert hits > 50 and not firesteel.stats()["cache_unreadable"]

    firesteel.reset()
    monkeypatch.setenv("FIRESTEEL_CACHE_SIZE", "40K")
    for process in [start(work, worker) for worker in range(4)]:
        finish(process)


# Size


def test_the_entries_used_longest_ago_are_evicted(monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_SIZE", "50K")
    for number in range(12):
        store_elsewhere(os.urandom(10_000), key=str(number))
        assert sum(file.size for file in folder.all_files()) <= 50 * 1024
        time.sleep(0.01)
        assert cache.get("test", "0")
    assert cache.get("test", "11") and cache.get("test", "1") is None
    assert not cache.put("test", "huge", os.urandom(60_000)) and cache.get("test", "11")


@pytest.mark.parametrize("text, size", [("1000", 1000), ("1.5k", 1536), ("500 MB", 500 << 20), ("2GiB", 2 << 30)])
def test_sizes(text, size, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_SIZE", text)
    assert folder.size_cap() == size


def test_a_wrong_size_is_refused_before_anything_is_compiled(monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_SIZE", "plenty")
    with pytest.raises(OptionError, match="FIRESTEEL_CACHE_SIZE.*'plenty'"):
        firesteel.compile(abs)


def test_clearing_removes_only_entries(home):
    store_elsewhere(1)
    mine = [home / "notes.entry", the_entry().with_name("notes.txt")]
    for path in mine:
        path.write_text("mine")
    folder.clear()
    assert not folder.all_files() and all(path.exists() for path in mine)
