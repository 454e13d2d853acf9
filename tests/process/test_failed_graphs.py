"""A graph that has failed holds nothing while its stretch runs again, or afterwards."""

import weakref

import pytest
import torch

import firesteel
from firesteel.runtime.collector import collector_paused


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
