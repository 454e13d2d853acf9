from dataclasses import replace

import pytest
import torch
from gemm_harness import TARGETS, assert_matches, check, compiled, lowered, random
from torch.nn import functional as F

from firesteel.llvm import machine
from firesteel.loops import ir
from firesteel.options import Options
from firesteel.report.counters import counts
from firesteel.targets.cpu.gemm import autotune
from firesteel.targets.cpu.gemm.prepack import pack_constants


def constants_after_packing(function, image):
    return list(pack_constants(lowered(function, [image])[0], machine.host()).constants)


def check_frozen(function, image, weights, **settings):
    """The weights are a constant of the graph, of which only panels remain."""
    frozen = lambda image: function(image, weights)
    assert all("panels" in name for name in constants_after_packing(frozen, image))
    assert_matches(compiled(frozen, [image], **settings)(image), function, [image, weights])


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "columns", "depth"), [(8, 70, 33), (200, 150, 40), (20, 130, 2200)])
def test_constant_weights_are_prepacked(rows, columns, depth, dtype, target):
    check_frozen(F.linear, random(rows, depth, dtype=dtype), random(columns, depth, dtype=dtype), target=target)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize(("channels", "stride", "groups"), [(3, 2, 1), (280, 2, 2), (140, 1, 2)])
def test_constant_filters_are_prepacked(channels, stride, groups, target):
    convolve = lambda image, filters: F.conv2d(image, filters, stride=stride, padding=1, groups=groups)
    check_frozen(convolve, random(1, channels, 21, 22), random(140, channels // groups, 3, 3), target=target)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("columns", "depth"), [(80, 50), (330, 2200)])
def test_prepacked_weights_serve_any_number_of_rows(columns, depth, dtype, target):
    weights = random(depth, columns + 10, dtype=dtype)[:, 10:]
    run = compiled(lambda x: x @ weights, [random(5, depth, dtype=dtype)], symbolic=True, static=[depth], target=target)
    for rows in (2, 7, 40, 300):
        left = random(rows, depth, dtype=dtype)
        assert_matches(run(left), torch.mm, [left, weights])


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_a_batch_of_deep_weights_is_prepacked(target):
    check_frozen(torch.bmm, random(3, 40, 2200), random(3, 2200, 150), target=target)


def test_a_prepacked_operand_is_described_as_it_lies():
    weights = random(2200, 70)
    program = pack_constants(lowered(lambda x: x @ weights, [random(20, 2200)])[0], machine.host())
    (step,) = program.steps
    layout, view = step.contraction.layout, step.operands[1]
    packed = program.constants[view.buffer.name]
    assert (view.sizes, view.strides) == (packed.shape, packed.stride()) and layout.kc < 2200
    second_panel = packed[0, layout.kc * layout.nr :][: layout.kc * layout.nr].view(layout.kc, layout.nr)
    assert torch.equal(second_panel[:, :6], weights[: layout.kc, layout.nr : layout.nr + 6])


def test_weights_of_a_gemv_are_not_copied():
    weights = random(64, 32)
    assert not any("panels" in name for name in constants_after_packing(lambda x: F.linear(x, weights), random(1, 32)))


@pytest.mark.parametrize("winner", [1, -1])
def test_autotuning_keeps_the_fastest_choice_and_the_random_stream(winner, monkeypatch):
    race, raced = autotune._best_times, []

    def rigged(runs, *rest):
        seconds = race(runs, *rest)
        seconds[winner] = 0.0
        raced.append(len(runs))
        return seconds

    monkeypatch.setattr(autotune, "_best_times", rigged)
    monkeypatch.setattr(autotune, "SECONDS", 0)
    state, before = torch.get_rng_state(), counts["tuned_gemms"]
    twice = lambda x, first, second: (x @ first).relu() @ second
    size = 300 + winner
    check(twice, random(40, size), random(size, size), random(size, size).flip(0), options=Options(mode="max-autotune"))
    assert counts["tuned_gemms"] == before + 1 and raced[0] > 2
    assert torch.equal(torch.get_rng_state(), state)
    check(twice, random(40, size), random(size, size), random(size, size), options=Options(mode="max-autotune"))
    assert len(raced) == 1, "the choice is remembered"


def test_autotuning_times_constant_filters_as_they_are_packed(monkeypatch):
    monkeypatch.setattr(autotune, "SECONDS", 0)
    monkeypatch.setattr(autotune, "BLOCKS", [])
    before = counts["tuned_gemms"]
    check_frozen(F.conv2d, random(1, 32, 14, 14), random(32, 32, 3, 3), options=Options(mode="max-autotune"))
    assert counts["tuned_gemms"] == before + 1


@pytest.mark.parametrize(("aten_seconds", "depth"), [(0.5, 128), (0.9, 256)])
def test_large_products_go_to_a_matrix_unit_if_that_measures_faster(aten_seconds, depth, monkeypatch):
    race, races = autotune._best_times, []

    def rigged(runs, inputs, _):
        races.append(race(runs, inputs, 0))
        ours, theirs = (run(*inputs) for run in runs)
        torch.testing.assert_close(ours[0].bfloat16(), theirs)
        return [1.0, aten_seconds]

    monkeypatch.setattr(autotune, "_best_times", rigged)
    made_up = replace(machine.host(), features=machine.host().features | {"amx-bf16"})

    def is_left_to_aten(rows, dtype=torch.bfloat16, target=made_up):
        inputs = [random(*sizes, dtype=dtype) for sizes in ((rows, depth), (130, depth), (130,))]
        return any(isinstance(step, ir.Call) for step in lowered(F.linear, inputs, target=target)[0].steps)

    others = replace(made_up, features=made_up.features - {"amx-bf16"})
    assert not any([is_left_to_aten(4), is_left_to_aten(40, torch.float32), is_left_to_aten(40, target=others)])
    assert not races
    assert is_left_to_aten(40) == is_left_to_aten(50) == (aten_seconds < 0.8)
    assert len(races) == 1  # the second program found the choice in the cache
