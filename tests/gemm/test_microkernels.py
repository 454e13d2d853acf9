"""The table of microkernels: its rows on processors that need not be at hand, and rows that a test adds."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from gemm_harness import TARGETS, assembly, assert_matches, check, compiled, inner_loop, random, with_mmla
from native_harness import fenced
from torch.nn import functional as F

from firesteel.llvm import machine
from firesteel.targets.cpu.gemm import microkernel
from firesteel.targets.cpu.gemm.microkernel import Microkernel

each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
WITH_DOTS = replace(machine.GENERIC["avx512"], features=machine.AVX512_FEATURES | {"avx512bf16"})
NEON = machine.GENERIC["neon"]


@pytest.fixture
def add_row(monkeypatch):
    """Put a row first in the table, with its dot product made of plain FMAs. Gives a list of the steps it emits."""

    def add(row):
        steps = []

        def dot(b, left, right, sums):
            steps.append(sums)
            for term in range(row.kr):
                x, y = (b.shuffle(each, each, range(term, each.lanes, row.kr)) for each in (left, right))
                sums = b.fma(x.to(sums.dtype), y.to(sums.dtype), sums)
            return sums

        monkeypatch.setattr(microkernel, "MICROKERNELS", [replace(row, emit=dot), *microkernel.MICROKERNELS])
        return steps

    return add


@pytest.fixture
def emulated_dots(add_row):
    return add_row(next(each for each in microkernel.MICROKERNELS if each.name == "vdpbf16ps"))


# Rows, and the layouts of both operands, that reach GEMV and the transposed, blocked and prepacked GEMMs.
each_algorithm = pytest.mark.parametrize(
    ("rows", "left", "right"),
    [
        *[(rows, "rows", "columns") for rows in (1, 30, 150)],
        (150, "rows", "rows"),
        (150, "columns", "rows"),
        (150, "rows", "constant"),
    ],
)


def check_mm(x, weights, is_constant, target):
    if is_constant:
        assert_matches(compiled(lambda x: x @ weights, [x], target=target)(x), torch.mm, [x, weights])
    else:
        check(torch.mm, x, weights, target=target)


@each_algorithm
def test_a_new_row_for_float16_serves_every_algorithm(rows, left, right, add_row):
    half = torch.float16
    steps = add_row(Microkernel("halves", (), half, half, torch.float32, 2, lambda machine: 3, None))
    x, weights = random(rows, 600, dtype=half, layout=left), random(600, 134, dtype=half, layout=right)
    check_mm(x, weights, right == "constant", TARGETS[0])
    assert steps


@each_target
@each_algorithm
def test_bfloat16_uses_the_dot_product(rows, left, right, target, emulated_dots):
    x = random(rows, 2200, dtype=torch.bfloat16, layout=left)
    weights = random(2200, 134, dtype=torch.bfloat16, layout=right)
    check_mm(x, weights, right == "constant", replace(target, features=target.features | {"avx512bf16"}))
    assert emulated_dots


@each_target
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    ("convolve", "image", "filters"),
    [
        (partial(F.conv2d, padding=1), (2, 300, 11, 9), (70, 300, 3, 2)),
        (partial(F.conv2d, stride=2), (1, 24, 9, 9), (20, 24, 1, 1)),
        (partial(F.conv1d, dilation=2, groups=3), (2, 30, 90), (21, 10, 17)),
        (partial(F.conv_transpose2d, stride=2), (1, 16, 15, 12), (16, 9, 3, 4)),
    ],
    ids=["3x2", "strided", "more taps than channels", "transposed"],
)
def test_bfloat16_convolutions_use_the_dot_product(convolve, image, filters, frozen, target, emulated_dots):
    target = replace(target, features=target.features | {"avx512bf16"})
    image, filters = (random(*each, dtype=torch.bfloat16) for each in (image, filters))
    function, inputs = (lambda image: convolve(image, filters), [image]) if frozen else (convolve, [image, filters])
    assert_matches(compiled(function, inputs, target=target)(*inputs), convolve, [image, filters])
    assert emulated_dots


@pytest.fixture
def rows_used(monkeypatch):
    names, step = set(), Microkernel.step
    monkeypatch.setattr(Microkernel, "step", lambda row, *operands: names.add(row.name) or step(row, *operands))
    return names


@pytest.mark.parametrize(
    ("rows", "depth", "left", "right", "name"),
    [
        (1, 600, "rows", "columns", "bfdot"),
        (13, 600, "rows", "columns", "bfmmla"),
        (151, 1100, "rows", "constant", "bfmmla"),
        pytest.param(151, 1100, "rows", "columns", "bfmmla", marks=pytest.mark.slow),
        pytest.param(151, 300, "columns", "rows", "bfmmla", marks=pytest.mark.slow),
        pytest.param(151, 302, "rows", "columns", "bfdot", marks=pytest.mark.slow),
    ],
)
def test_arms_bfloat16_instructions(rows, depth, left, right, name, rows_used, monkeypatch):
    x = fenced(random(rows, depth, dtype=torch.bfloat16, layout=left))
    weights = fenced(random(depth, 69, dtype=torch.bfloat16, layout=right))
    check_mm(x, weights, right == "constant", with_mmla(monkeypatch))
    assert rows_used == {name}


@pytest.mark.slow
@pytest.mark.parametrize(("channels", "name"), [(24, "bfmmla"), (10, "bfdot")])
def test_arms_bfloat16_instructions_in_convolutions(channels, name, rows_used, monkeypatch):
    image, filters = (random(*each, dtype=torch.bfloat16) for each in ((2, channels, 11, 9), (21, channels, 3, 3)))
    check(partial(F.conv2d, padding=1), image, filters, target=with_mmla(monkeypatch))
    assert rows_used == {name}


@pytest.mark.slow
def test_an_infinity_stays_in_its_row_of_a_square(rows_used, monkeypatch):
    x, weights = random(25, 64, dtype=torch.bfloat16), random(64, 22, dtype=torch.bfloat16)
    x[3, 5], x[24, 0], weights[7, 8] = torch.inf, torch.nan, -torch.inf
    check(torch.mm, x, weights, target=with_mmla(monkeypatch))
    assert rows_used == {"bfmmla"}


@pytest.mark.parametrize("columns, uses_dots", [(16, False), (18, True)])
def test_small_gemms_keep_subnormals_as_eager_does(columns, uses_dots, emulated_dots):
    target = replace(TARGETS[0], features=TARGETS[0].features | {"avx512bf16"})
    check(torch.mm, random(16, 16, dtype=torch.bfloat16), random(16, columns, dtype=torch.bfloat16), target=target)
    assert bool(emulated_dots) == uses_dots


def test_pairs_of_channels_may_start_at_odd_places(emulated_dots):
    target = replace(TARGETS[0], features=TARGETS[0].features | {"avx512bf16"})
    image = fenced(random(1, 13, 13, 10, dtype=torch.bfloat16, layout="padded").movedim(-1, 1))
    check(F.conv2d, image, random(12, 10, 2, 2, dtype=torch.bfloat16), target=target)
    assert emulated_dots


@pytest.mark.parametrize(
    ("target", "dtype", "instruction", "count"),
    [
        (machine.GENERIC["avx2"], torch.float32, r"vfmadd231ps.*ymm", 6 * 2 * 4),
        (machine.GENERIC["avx512"], torch.float32, r"vfmadd231ps.*zmm", 6 * 4 * 2),
        (WITH_DOTS, torch.bfloat16, r"vdpbf16ps.*zmm", 6 * 4 * 2),
        (NEON, torch.float32, r"fmla", 6 * 4 * 2),
        (replace(NEON, features=NEON.features | {"bf16"}), torch.bfloat16, r"bfmmla", 6 * 4 * 2),
    ],
    ids=["avx2", "avx512", "avx512bf16", "neon", "neon-bf16"],
)
def test_the_microkernel_keeps_its_sums_in_registers(target, dtype, instruction, count):
    text = assembly(F.linear, (random(240, 256, dtype=dtype), random(256, 256, dtype=dtype)), target)
    loop = inner_loop(text, instruction)
    assert len(re.findall(instruction, loop)) == count
    assert not re.search(r"rsp|\[sp", loop), loop
    assert len(loop.splitlines()) < 2 * count
