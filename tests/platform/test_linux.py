"""What is read from /proc and from control groups."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

if sys.platform != "linux":
    pytest.skip("it needs Linux", allow_module_level=True)

from firesteel.platform import linux


def test_only_our_processors_count_and_not_what_is_niced(tmp_path):
    rows = ["cpu  9 9 9 9 9 9 9 9", "cpu0 1 50 2 70 80 4 8 90", "cpu1 999 0 0 0 0 0 0 0", "cpu10 16 0 0 0 0 0 0 0"]
    (tmp_path / "stat").write_text("\n".join([*rows, "intr 5 5"]))
    assert linux._busy_seconds(tmp_path / "stat", {0, 10}) == 31 / os.sysconf("SC_CLK_TCK")


def test_odd_control_groups_are_skipped(tmp_path):
    (tmp_path / "cgroup").write_bytes(b"\nnone\n0::/caf\xe9\n")
    (tmp_path / "cpu.max").write_text("300000 100000")
    assert linux._quotas(tmp_path / "cgroup", tmp_path) == [3]


def test_a_pinned_thread_surveys_the_processors_of_the_process(monkeypatch):
    monkeypatch.setattr(linux, "_busy_seconds", lambda _, processors: seen.append(processors) or 0.0)
    seen, ours = [], os.sched_getaffinity(0)
    with ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, [min(ours)])) as pool:
        pool.submit(linux.Linux().cpu_time_of_others).result()
    assert seen == [ours]
