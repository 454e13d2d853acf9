"""A graph that has failed holds nothing while its stretch runs again, or afterwards."""

import signal
import weakref

import pytest
import torch

import firesteel
from firesteel.process.collector import collector_paused


@pytest.mark.parametrize("breaks", [False, True])
def test_its_inputs_go_with_no_collection(breaks):
    opaque = firesteel.disable(lambda x: x)
    fast = firesteel.compile(lambda x, index: (opaque(x) if breaks else x)[index] * 2)
    for _ in range(3):
        fast(torch.ones(4, 4), torch.tensor([1]))
    reruns = firesteel.stats()["reruns"]
    with collector_paused():
        given = weakref.ref(x := torch.ones(4, 4))
        try:
            fast(x, torch.tensor([99]))
        except IndexError:
            del x
        assert given() is None
    assert firesteel.stats()["reruns"] == reruns + 1


class Deadline(Exception):
    pass


def expire(number, frame):
    raise Deadline


@pytest.mark.parametrize("breaks", [False, True])
def test_so_do_those_of_an_interrupted_one(breaks):
    def backend(module, examples):
        return lambda *inputs: signal.raise_signal(signal.SIGTERM)

    opaque, before = firesteel.disable(lambda x: x), signal.signal(signal.SIGTERM, expire)
    fast = firesteel.compile(lambda x: (opaque(x) if breaks else x) * 2, backend=backend)
    try:
        with pytest.raises(Deadline):
            fast(torch.ones(4))
        with collector_paused():
            given = weakref.ref(x := torch.ones(4))
            try:
                fast(x)
            except Deadline:
                del x
            assert given() is None
    finally:
        signal.signal(signal.SIGTERM, before)
