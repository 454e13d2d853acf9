"""Sizes that are padded and divided stage after stage stay symbolic, and simple."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from tensor_harness import agree_on

from firesteel.support.tested import Shortcut, is_tested
from firesteel.torch_api.divisions import quotient, remainder
from firesteel.torch_api.fakes.inference import InputFakes
from firesteel.torch_api.symbolic import divisions_in, expression

pytestmark = pytest.mark.skipif(not is_tested(Shortcut.DIVIDED_SIZES), reason=Shortcut.DIVIDED_SIZES.value)
STEPS = st.tuples(
    st.integers(-4, 4).filter(bool), st.integers(-2, 2), st.integers(-9, 9), st.integers(1, 8), st.booleans()
)


@given(st.lists(STEPS, min_size=1, max_size=4))
def test_the_normal_form_is_pythons_arithmetic(steps):
    def run(x, y, divide, take_remainder):
        for factor, other, constant, divisor, is_quotient in steps:
            x = factor * x + other * y + constant
            x = (
                divmod(x, divisor)[not is_quotient]
                if type(x) is int
                else (take_remainder, divide)[is_quotient](x, divisor)
            )
        return x

    fakes = InputFakes()
    sizes = fakes.size(5), fakes.size(7)
    result = run(*sizes, quotient, remainder)
    for values in zip(range(2, 26), range(40, 2, -1)):
        found = result if type(result) is int else expression(result).subs(zip(map(expression, sizes), values))
        assert found == run(*values, None, None)


def test_a_size_has_one_division_after_any_number_of_stages():
    size = InputFakes().size(200)
    for _ in range(6):
        padded = size + remainder(7 - remainder(size, 7), 7)
        size = quotient(size + remainder(size, 2), 2)
        assert [len(divisions_in(expression(each))) for each in (padded, quotient(padded, 7), size)] == [1, 1, 1]


def test_large_divisors_stay_apart():
    calls = [(torch.randn(length),) for length in (4, 12)]
    agree_on(lambda x: x + (len(x) - 9) // 2**40 // 2**40, *calls, dynamic=True, fullgraph=True)


def test_an_operators_sizes_take_the_same_form_as_the_programs():
    def program(x):
        height, width = x.shape
        for _ in range(4):
            x, height, width = x[::2, ::2] * 2, (height + 1) // 2, (width + 1) // 2
            x = x.flatten().view(height, -1)
        return x + width

    calls = [(torch.randn(50 + step, 70 + 3 * step),) for step in range(4)]
    assert agree_on(program, *calls, dynamic=True, fullgraph=True, backend="eager")["graphs"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("padding", [lambda n: -n % 4, lambda n: (4 - n % 4) % 4, lambda n: (n + 3) // 4 * 4 - n])
def test_one_graph_serves_every_remainder(padding):
    def program(x):
        for _ in range(3):
            length = x.shape[1]
            windows = F.pad(x, (0, padding(length))).view(len(x), -1, 4)
            x = F.pad(windows.softmax(-1).flatten(1)[:, :length], (0, length % 2))
            x = x[:, ::2] + x[:, 1::2]
        return x

    calls = [(torch.randn(2, length),) for length in range(33, 50)]
    assert agree_on(program, *calls, dynamic=True, fullgraph=True)["graphs"] == 1
