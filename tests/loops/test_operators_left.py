"""How much of real architectures is left to ATen. Run with `-s` for the table."""

import collections
import runpy
from pathlib import Path

import pytest
import torch

import firesteel

FREE = """empty empty_like empty_strided new_empty new_empty_strided resize_ as_strided view _unsafe_view reshape
_reshape_alias expand expand_as permute transpose t select slice narrow squeeze unsqueeze alias detach split chunk
split_with_sizes unbind flatten unflatten view_as to contiguous dropout lift_fresh detach_ type_as numpy_T mT""".split()


def computing_calls(model, inputs):
    """The outermost ATen calls, but for views, allocations and those that may well do nothing."""
    with torch.profiler.profile() as profile:
        model(**inputs)
    is_aten = lambda event: event is not None and event.name.startswith("aten::")
    outermost = [event.name[6:] for event in profile.events() if is_aten(event) and not is_aten(event.cpu_parent)]
    return collections.Counter(name for name in outermost if name not in FREE)


@pytest.mark.slow
@torch.no_grad()
def test_at_most_one_call_in_twenty_is_left():
    architectures = runpy.run_path(str(Path(__file__).parents[1] / "cases/architectures.py"))
    before = after = 0
    for kind in architectures["KINDS"]:
        model = architectures["small_model"](kind)
        inputs, fast = architectures["fresh_inputs"](model), firesteel.compile(model, verify="never")
        fast(**inputs)
        eager, left = computing_calls(model, inputs), computing_calls(fast, inputs)
        before, after = before + eager.total(), after + left.total()
        print(f"{kind}: {left.total()} of {eager.total()} {dict(left)}")
    print(f"in all: {after} of {before}")
    assert after <= 0.05 * before
