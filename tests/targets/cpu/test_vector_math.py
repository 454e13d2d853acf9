"""The errors of the vector math, in units in the last place. The slow tests print the worst that they find.

They take every 127th float32, or with ULP_STRIDE=1 all of them.
"""

import functools
import math
import os

import mpmath
import numpy
import pytest
import torch
from cpu_harness import load, pointwise_program, runnable_machines

# For float32 and float64, a little above the errors that docs/numerics.md gives.
BOUNDS = {
    "exp": (1.0, 1.0),
    "exp2": (1.0, 1.0),
    "expm1": (1.7, 2.0),
    "log": (1.0, 1.0),
    "log2": (1.8, 2.0),
    "log10": (0.6, 2.0),
    "log1p": (1.5, 1.5),
    "erf": (5.5, 5.5),
    "erfc": (5.5, 5.5),
    "sin": (2.2, 2.5),
    "cos": (2.5, 2.5),
    "tan": (3.2, 3.2),
    "asin": (2.5, 2.5),
    "acos": (2.5, 2.5),
    "atan": (2.0, 2.0),
    "asinh": (2.5, 2.5),
    "acosh": (2.5, 2.5),
    "atanh": (3.0, 3.0),
    "sinh": (2.5, 2.5),
    "cosh": (2.0, 2.0),
    "tanh": (2.5, 2.5),
    "lgamma": (6.0, 6.0),
}
FLOATS = [torch.float32, torch.float64]
EDGES = [0.0, 1.0, 2.0, 3.0, 0.5, math.inf, math.nan, 1e-45, 1e-40, 1e-20, 1e20, 3e38, 88.7, 89.0, 103.9, 104.0, 150.0]
DOUBLE_EDGES = [5e-324, 1e-310, 1e300, 709.7, 709.9, 745.0, 746.0, 1023.9, 1074.0, 1e12, 2e12]


@functools.cache
def compiled(dtype, machine=None):
    run = load(pointwise_program(list(BOUNDS), dtype), machine)
    return lambda x: dict(zip(BOUNDS, run(len(x), x)))


def arguments(dtype, count):
    generator = torch.Generator().manual_seed(0)
    normal = [torch.randn(count, dtype=dtype, generator=generator) * scale for scale in (1e-3, 1, 4, 60, 1e4)]
    bits = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator).view(dtype)
    near_zeros = (torch.arange(count, dtype=torch.float64) * 37 * math.pi / 2).to(dtype)
    edges = torch.tensor(EDGES + DOUBLE_EDGES, dtype=dtype)
    quarters = torch.arange(-40, 40, dtype=dtype) / 4  # where the pieces of `lgamma` meet
    return torch.cat([*normal, bits, near_zeros, edges, -edges, quarters])


def float32_error(name, x, result):
    exact = getattr(torch, name)(x.double())
    rounded = exact.float()
    ordinary = rounded.isfinite() & (exact != 0)
    torch.testing.assert_close(result[~ordinary], rounded[~ordinary], rtol=0, atol=0, equal_nan=True)
    assert ((result.signbit() == rounded.signbit()) | rounded.isnan()).all()
    unit = torch.ldexp(torch.ones_like(exact), (exact.frexp().exponent - 24).clamp(min=-149))
    return ((result - exact).abs() / unit).where(ordinary, 0).max().item()


def float64_error(name, x, result):
    special = {"exp2": lambda x: mpmath.power(2, x), "log2": lambda x: mpmath.log(x, 2)}
    special["lgamma"] = lambda x: mpmath.loggamma(x).real
    function, worst = special.get(name) or getattr(mpmath, name), 0.0
    with mpmath.workprec(120):
        for argument, got, eager in zip(x.tolist(), result.tolist(), getattr(torch, name)(x).tolist()):
            if math.isfinite(argument) and math.isfinite(got) and got != 0:
                exact = function(mpmath.mpf(argument))
                worst = max(worst, float(abs(got - exact) / math.ulp(float(exact))))
            else:
                assert repr(got) == repr(eager), (name, argument)
    return worst


@pytest.mark.parametrize("name", BOUNDS)
def test_float32_error(name):
    x = arguments(torch.float32, 5000)
    assert float32_error(name, x, compiled(torch.float32)(x)[name]) <= BOUNDS[name][0]


@pytest.mark.parametrize("name", BOUNDS)
@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.slow)])
def test_float64_error(name, count):
    x = arguments(torch.float64, count)
    error = float64_error(name, x, compiled(torch.float64)(x)[name])
    print(f"{name}: {error:.2f} ULP")
    assert error <= BOUNDS[name][1]


@pytest.mark.slow
@pytest.mark.parametrize("name", BOUNDS)
def test_float32_sweep(name):
    run, worst, step = load(pointwise_program([name], torch.float32)), 0.0, 2**15
    stride = int(os.environ.get("ULP_STRIDE", 127))
    for start in range(-(2**31), 2**31, step * stride):
        x = (torch.arange(step) * stride + start).int().view(torch.float32)
        worst = max(worst, float32_error(name, x, *run(step, x)))
    print(f"{name}: {worst:.2f} ULP")
    assert worst <= BOUNDS[name][0]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_result_depends_on_neither_its_neighbours_nor_the_instruction_set(dtype):
    x = arguments(dtype, 1000)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    expected = {name: result[order] for name, result in compiled(dtype)(x).items()}
    for machine in runnable_machines():
        torch.testing.assert_close(compiled(dtype, machine)(x[order]), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_functions_of_two_arguments(dtype):
    edges = torch.tensor(EDGES, dtype=dtype)
    values = torch.cat([edges, -edges, torch.linspace(-9, 9, 50, dtype=dtype)])
    x, y = (each.contiguous() for each in torch.cartesian_prod(values, values).T)
    names = ["pow", "atan2", "hypot"]
    for name, result in zip(names, load(pointwise_program(names, dtype, arity=2))(len(x), x, y)):
        expected, info = getattr(torch, name)(x.double(), y.double()).to(dtype), torch.finfo(dtype)
        torch.testing.assert_close(result, expected, rtol=2 * info.eps, atol=info.tiny * info.eps, equal_nan=True)
        assert ((result.signbit() == expected.signbit()) | expected.isnan()).all()


def test_float64_powers_are_accurate_up_to_overflow_and_exact_where_they_can_be():
    run = load(pointwise_program(["pow"], torch.float64, arity=2))
    x = arguments(torch.float64, 150).abs()
    y = (
        torch.linspace(-744, 709, len(x), dtype=x.dtype)[torch.randperm(len(x), generator=torch.manual_seed(0))]
        / x.log()
    )
    with mpmath.workprec(120):
        for base, exponent, got in zip(x.tolist(), y.tolist(), *(each.tolist() for each in run(len(x), x, y))):
            if 0 < base < math.inf and base != 1:
                exact = mpmath.power(base, exponent)
                assert abs(got - exact) <= math.ulp(float(exact)), (base, exponent)
    whole = [(base, n, base**n) for base in range(-300, 300) for n in range(54) if abs(base**n) <= 2**53]
    whole += [(base * base, 1.5, base**3) for base in range(2000)] + [(2, n, 2.0**n) for n in range(-1074, 1024)]
    x, y, expected = torch.tensor(whole, dtype=torch.float64).T.contiguous()
    assert torch.equal(*run(len(x), x, y), expected)


@pytest.mark.parametrize(("dtype", "reach"), [(torch.float32, 37), (torch.float64, 307)], ids=str)
def test_log10_is_exact_at_each_power_of_ten(dtype, reach):
    x = torch.tensor([float(f"1e{n}") for n in range(-reach, reach + 2)], dtype=dtype)
    assert compiled(dtype)(x)["log10"].tolist() == list(range(-reach, reach + 2))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nextafter_is_exact_and_hypot_neither_overflows_nor_vanishes(dtype):
    edges = torch.tensor(EDGES + DOUBLE_EDGES + [torch.finfo(dtype).max, 1e-160, 1e160], dtype=dtype)
    x, y = torch.cartesian_prod(torch.cat([edges, -edges]), torch.cat([edges, -edges])).T.contiguous()
    following, length = load(pointwise_program(["nextafter", "hypot"], dtype, arity=2))(len(x), x, y)
    assert list(map(repr, following.tolist())) == list(map(repr, x.nextafter(y).tolist()))
    expected = torch.tensor(list(map(math.hypot, x.tolist(), y.tolist())), dtype=dtype)
    torch.testing.assert_close(length, expected, rtol=torch.finfo(dtype).eps, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_remainders_are_exact(dtype):
    edges = torch.tensor(EDGES + DOUBLE_EDGES, dtype=dtype)
    x, y = torch.cartesian_prod(torch.cat([edges, -edges]), torch.cat([edges, -edges])).T
    divisors = arguments(dtype, 2000).flip(0)
    multiples = divisors * torch.arange(len(divisors)) ** 2  # whose quotients round to a whole number or just miss
    x = torch.cat([x, arguments(dtype, 2000), multiples, multiples.nextafter(multiples * 0)])
    y = torch.cat([y, divisors, divisors, divisors])
    (result,) = load(pointwise_program(["rem"], dtype, arity=2))(len(x), x, y)
    with numpy.errstate(invalid="ignore"):
        assert list(map(repr, result.tolist())) == list(map(repr, numpy.fmod(x.numpy(), y.numpy()).tolist()))
