"""What only Windows has: its loader, stack, C++ runtime, files and console. `make test-windows` runs these."""

import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import firesteel
from firesteel import cache, cli
from firesteel.cache import folder
from firesteel.exporting.folder import staged
from firesteel.llvm import machine
from firesteel.llvm.codegen import machine_code
from firesteel.llvm.function import Module
from firesteel.llvm.ir_builder import IRBuilder
from firesteel.platform import Image, Library, current_platform
from firesteel.process.shield import run_in_thread
from firesteel.runtime.cpu import binding
from firesteel.support import private_files
from firesteel.torch_api import unsafe

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="it needs Windows")
EVERYONE_MAY_WRITE = "D:P(A;OICI;FA;;;WD)"


def test_every_fast_path_finds_its_functions_and_layouts():
    platform = current_platform()
    names = {*binding.ALLOCATION, *binding.INSPECTION, *platform.openmp.value, *platform.mutex_functions}
    assert [name for name in names if not platform.find_function(name)] == []
    assert unsafe.can_watch_objects() and unsafe.can_read_lru_caches() and unsafe.data_words(torch.ones(1))
    assert platform.thread_pool() is not None and not platform.find_function("no_such_function")


def test_the_machine_is_described():
    platform = current_platform()
    assert "Family" in platform.processor().model and "avx2" in platform.processor().features
    assert 1 <= platform.cores() <= platform.processors() <= os.cpu_count()
    assert 64 << 10 <= platform.cache_sizes()[2] <= 64 << 20 and 1 << 28 < platform.physical_memory() < 1 << 46
    assert platform.cpu_time_of_others() > 0


@pytest.mark.parametrize("cap, cores", [((5, 10_000), os.cpu_count()), ((5, 1), 1), ((3, 1), os.cpu_count())])
def test_only_a_hard_cap_of_the_job_limits_the_cores(cap, cores, monkeypatch):
    def query(job, kind, control, size, written):
        control[:] = cap
        return 1

    monkeypatch.setattr("firesteel.platform.windows.QueryJob", query)
    assert current_platform().cores() == min(cores, current_platform().processors())


def test_code_is_not_writable_and_goes_with_its_library():
    def state_and_protection(address):
        information = (ctypes.c_uint32 * 12)()
        assert ctypes.WinDLL("kernel32").VirtualQuery(ctypes.c_void_p(address), information, 48)
        return tuple(information[8:10])

    def has_unwind_table(address):
        base = ctypes.byref(ctypes.c_uint64())
        return bool(ctypes.WinDLL("kernel32").RtlLookupFunctionEntry(ctypes.c_void_p(address), base, None))

    library = Library(Image(b"\xc3", {}, {}))
    start = library.start
    assert state_and_protection(start) == (0x1000, 0x20)
    assert has_unwind_table(start)
    del library
    gc.collect()
    assert not has_unwind_table(start)
    assert state_and_protection(start) != (0x1000, 0x20)


@pytest.mark.parametrize("is_static", [True, False])
def test_a_frame_of_many_pages_grows_a_new_threads_stack(is_static):
    b, words = IRBuilder(Module(machine.host())), 40_000
    count, *others = (b.parameter() for _ in range(6))  # four come in registers, which a probe must keep
    memory = b.stack(torch.int64, words if is_static else count)
    with b.loop(0, count) as at:  # from the far end
        b.store(memory + at, at)
    b.finish("sum", b.load(memory + others[0]) + sum(others[1:]), export=True)
    library = Library(machine_code(b.module))
    function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)(library.address("sum"))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(function, words, 1, 20, 300, 4000, 50000).result() == 54321


def test_the_stack_can_be_walked_through_generated_code():
    def walk(inner):
        frames, count = inner.parameter(), inner.parameter()
        inner.store(inner.stack(torch.int64, count), count)  # so that no fixed size describes this frame
        return inner.call_for(torch.int16, "RtlCaptureStackBackTrace", 0, count, frames, 0, declare=True)

    b = IRBuilder(Module(machine.host()))
    b.finish("outer", b.call_for(torch.int16, b.subroutine("walk", walk), b.parameter(), b.parameter()), export=True)
    library, frames, modules = Library(machine_code(b.module)), (ctypes.c_void_p * 16)(), []
    assert ctypes.CFUNCTYPE(ctypes.c_int16, ctypes.c_void_p, ctypes.c_int64)(library.address("outer"))(frames, 16) == 16
    for frame in frames:
        ctypes.WinDLL("kernel32").RtlPcToFileHeader(ctypes.c_void_p(frame), ctypes.byref(module := ctypes.c_void_p()))
        modules.append(module.value)
    assert modules[:2] == [None, None] and all(modules[2:]) and sys.dllhandle in modules


def test_the_lock_that_samplers_take_is_the_one_that_aten_waits_for():
    generator, platform = torch.Generator(), current_platform()
    lock, unlock = (
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(platform.find_function(f)) for f in platform.mutex_functions
    )
    assert unsafe.twister_offset()
    with ThreadPoolExecutor(1) as pool:
        lock(mutex := unsafe.address_of(generator) + unsafe.GENERATOR_MUTEX)
        drawn = pool.submit(torch.rand, 3, generator=generator)
        time.sleep(0.3)
        has_waited = not drawn.done()
        unlock(mutex)
    assert has_waited and drawn.result().shape == (3,)


def test_the_generators_layout_is_found_whatever_its_padding_holds(monkeypatch):
    ctypes.memset(unsafe.address_of(generator := torch.Generator()) + unsafe.GENERATOR_MUTEX + 4, 0xAA, 4)
    monkeypatch.setattr(torch, "Generator", lambda: generator)
    assert unsafe.twister_offset.__wrapped__()


def test_a_thread_that_has_run_or_ended_is_noticed():
    with ThreadPoolExecutor(1) as pool:
        thread = pool.submit(threading.get_native_id).result()
        before = current_platform().scheduling_record(thread)
        pool.submit(sum, range(1000)).result()
        assert current_platform().scheduling_record(thread) != before
    deadline = time.monotonic() + 30
    while current_platform().scheduling_record(thread) is not None:
        assert time.monotonic() < deadline


def test_ctrl_c_ends_the_wait_for_a_compiling_thread():
    def work(stop):
        signal.raise_signal(signal.SIGINT)  # on another thread than the main one, as the console does
        was_stopped.append(stop.wait(30))

    was_stopped = []
    with pytest.raises(KeyboardInterrupt):
        run_in_thread(work)
    assert was_stopped == [True]


def test_a_handler_that_a_library_has_put_over_pythons_outlives_a_compile():
    from firesteel.platform.windows import SIG_GET, c_signal

    theirs = ctypes.CFUNCTYPE(None, ctypes.c_int)(print)
    pythons = c_signal(signal.SIGINT, theirs)
    try:
        firesteel.compile(lambda x: x + 1)(torch.ones(1))
        assert c_signal(signal.SIGINT, SIG_GET) == ctypes.cast(theirs, ctypes.c_void_p).value
    finally:
        c_signal(signal.SIGINT, pythons)


# The cache


def open_to_everyone(path):
    descriptor, api = ctypes.c_void_p(), ctypes.WinDLL("advapi32")
    assert api.ConvertStringSecurityDescriptorToSecurityDescriptorW(EVERYONE_MAY_WRITE, 1, ctypes.byref(descriptor), 0)
    assert api.SetFileSecurityW(str(path), 4, descriptor)


def test_the_cache_is_among_the_users_local_data(monkeypatch):
    monkeypatch.delenv("FIRESTEEL_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert folder.location() == Path(os.environ["LOCALAPPDATA"], "firesteel")


def test_a_folder_that_others_can_write_to_is_refused():
    assert cache.put("test", "key", 1) and cache.get("test", "key") == 1
    open_to_everyone(folder.location())
    with pytest.warns(firesteel.FiresteelWarning, match="another user can write.*icacls"):
        assert cache.get("test", "key") is None and not cache.put("test", "other", 2)


def test_only_a_folder_outside_the_profile_gets_rights_of_its_own(tmp_path, monkeypatch):
    """Those are its owner's, and the owner of what an elevated process makes is not the user."""
    (home := tmp_path / "Profile").mkdir()
    monkeypatch.setenv("USERPROFILE", str(home).upper())
    modes, mkdir = {}, os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda path, mode: mkdir(path, mode) or modes.update({path.name: mode}))
    for path in (home / "cache" / "entries", tmp_path / "shared"):
        private_files.make_folder(path)
    assert modes == {"cache": 0o777, "entries": 0o777, "shared": 0o700}


def test_an_export_inherits_the_rights_of_the_folder_that_it_goes_into(tmp_path, monkeypatch):
    """A renamed folder keeps those of the one that it was made in."""
    modes, mkdir = set(), os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda path, mode: mkdir(path, mode) or modes.add(mode))
    with pytest.raises(ZeroDivisionError), staged(tmp_path / "model"):
        raise ZeroDivisionError
    assert modes == {0o777} and not list(tmp_path.glob(".firesteel*"))


def test_a_cache_on_a_drive_that_is_missing_only_stores_nothing(monkeypatch, capsys):
    drive = next(f"{letter}:\\" for letter in "QRSTUVW" if not os.path.exists(f"{letter}:\\"))
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", f"{drive}cache")
    assert not cache.put("kind", "key", 1) and cache.get("kind", "key") is None
    assert cli.main(["cache", "info"]) == 0 and "read-only" in capsys.readouterr().out


def test_an_entry_that_others_can_write_to_is_a_miss():
    assert cache.put("test", "key", 1)
    open_to_everyone(folder.all_files()[0].path)
    assert cache.enabled() and cache.get("test", "key") is None


@pytest.mark.parametrize("change", [lambda: cache.put("test", "key", "new"), lambda: cache.discard("test", "key")])
def test_an_open_entry_is_changed_once_it_is_closed(change, monkeypatch):
    cache.put("test", "key", "old")
    with open(folder.all_files()[0].path, "rb") as reader:
        monkeypatch.setattr(time, "sleep", lambda _: reader.close())
        change()
        assert reader.closed and cache.get("test", "key") != "old"


def test_an_entry_that_stays_open_keeps_its_value_and_no_litter():
    cache.put("test", "key", "old")
    with open(folder.all_files()[0].path, "rb"):
        assert not cache.put("test", "key", "new")
    assert cache.get("test", "key") == "old" and not folder.all_files(folder.PARTIAL)


def test_processes_write_read_evict_and_clear_at_once():
    source = """
import sys, firesteel
from firesteel import cache
print(flush=True), input()
hits = 0
for turn in range(150):
    key = str(turn % 7)
    cache.put("test", key, (key, sys.argv[1] * 3000), str(turn % 2))
    for _, (its_key, data) in cache.variants("test", key):
        assert its_key == key and data == data[:1] * 3000
        hits += 1
    if turn % 50 == int(sys.argv[1]):
        cache.folder.clear()
assert hits > 50
"""
    settings = dict(env={**os.environ, "FIRESTEEL_CACHE_SIZE": "40K"}, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    children = [subprocess.Popen([sys.executable, "-c", source, number], **settings) for number in "12"]
    for child in children:
        child.stdout.readline()
    for child in children:
        child.stdin.write(b"\n"), child.stdin.close()
    assert [child.wait(300) for child in children] == [0, 0]


def test_the_command_prints_a_path_that_the_code_page_lacks(tmp_path):
    environment = {**os.environ, "FIRESTEEL_CACHE_DIR": str(tmp_path / "\u706b"), "PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([sys.executable, "-m", "firesteel", "cache", "info"], env=environment, capture_output=True)
    assert done.returncode == 0 and rb"\u706b" in done.stdout, done.stderr
