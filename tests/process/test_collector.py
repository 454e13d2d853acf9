"""The cycle collector stays off for as long as any thread needs that, and is then as the program had it."""

import gc
import threading

from firesteel.process.collector import collector_paused
from firesteel.runtime import compile_lock


def test_a_pause_outlasts_an_earlier_one_of_another_thread():
    paused, end = threading.Event(), threading.Event()

    def pause():
        with collector_paused():
            paused.set()
            end.wait()

    (thread := threading.Thread(target=pause)).start()
    paused.wait()
    with collector_paused():
        end.set()
        thread.join()
        assert not gc.isenabled()
    assert gc.isenabled()


def test_a_collector_that_the_program_switched_off_stays_off():
    gc.disable()
    try:
        with collector_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_no_collection_runs_while_other_threads_frames_are_read(monkeypatch):
    enabled = []
    monkeypatch.setattr(compile_lock, "is_users", lambda frame: enabled.append(gc.isenabled()))
    compile_lock._stacks([threading.get_ident()])
    assert enabled and not any(enabled)
