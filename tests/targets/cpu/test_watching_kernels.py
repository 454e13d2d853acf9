"""What a user can see of native code: its times, its names in a profile, and its listing."""

import time

import pytest
import torch

import firesteel
from firesteel.report.logs import captured
from firesteel.runtime.cpu.timing import time_kernels


def project(x, weight):
    y = x @ weight
    return (y * 2).softmax(1)


PRODUCT_LINE, SOFTMAX_LINE = (project.__code__.co_firstlineno + offset for offset in (1, 2))


@pytest.fixture(autouse=True)
def fresh():
    firesteel.reset()


def test_each_step_has_its_time_lines_flops_and_bytes():
    fast, weight = firesteel.compile(project, dynamic=True), torch.randn(64, 96)
    fast(torch.randn(50, 64), weight)
    inputs, start = [torch.randn(rows, 64) for rows in (300, 500)], time.perf_counter()
    with time_kernels() as outer:
        with time_kernels() as times:
            results = [fast(x, weight) for x in inputs]
        fast(inputs[0], weight)
    elapsed = time.perf_counter() - start
    fast(inputs[0], weight)
    torch.testing.assert_close(results, [project(x, weight) for x in inputs], rtol=1e-3, atol=1e-4)

    product, softmax = times
    assert [(each.kind, each.calls) for each in times + outer] == [
        ("matmul", 2),
        ("loops", 2),
        ("matmul", 3),
        ("loops", 3),
    ]
    assert 0 < product.seconds and 0 < softmax.seconds and product.seconds + softmax.seconds < elapsed
    assert product.flops == 2 * 800 * 64 * 96 and product.bytes == 4 * (800 * 64 + 2 * 64 * 96 + 800 * 96)
    assert softmax.bytes == 4 * 2 * 800 * 96 and 5 <= softmax.flops / (800 * 96) <= 8 and "exp(" in softmax.code
    assert SOFTMAX_LINE in [stack[-1].number for stack in softmax.stacks]
    assert PRODUCT_LINE in [stack[-1].number for stack in product.stacks]


def test_a_call_has_a_name_in_the_profiler():
    fast, inputs = firesteel.compile(project), (torch.randn(5, 8), torch.randn(8, 8))
    fast(*inputs)
    with torch.profiler.profile() as profile:
        fast(*inputs), fast(*inputs)
    names = [event.name for event in profile.events() if event.name.startswith("firesteel graph")]
    assert len(names) == 2 and "test_watching_kernels.py" in names[0] and names[0].endswith("in project")


def test_the_listing_names_the_functions_of_the_llvm_module():
    with captured("output_code") as listings, captured("kernel_code") as modules:
        firesteel.compile(project)(torch.randn(5, 16), torch.randn(16, 8))
    steps = [line.split() for line in listings[0].partition("# kernels_0 runs:\n")[2].splitlines()]
    assert len(steps) == 2 and all(f"@{step[2]}(" in modules[0] and step[-1] == "project" for step in steps)
