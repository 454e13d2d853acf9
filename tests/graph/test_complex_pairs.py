"""Complex numbers run as pairs of reals, with eager's values, strides, flags and gradients."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from loop_harness import calls_in, kernels_in, programs
from torch.utils._pytree import tree_leaves

import firesteel


def numbers(*sizes, dtype=torch.complex64):
    return torch.randn(sizes, dtype=dtype, generator=torch.Generator().manual_seed(sum(sizes)))


def observed(function, make, trains):
    arguments = [each.requires_grad_() if trains and each.dtype != torch.int64 else each for each in make()]
    torch.manual_seed(0)
    results = tree_leaves(function(*arguments))
    layouts = [(each.is_conj(), each.is_neg(), each._is_view() and not each.is_conj()) for each in results]
    layouts += [[stride for size, stride in zip(each.shape, each.stride()) if size > 1] for each in results]
    outputs, inputs = ([x for x in each if x.requires_grad] for each in (results, arguments))
    slopes = [numbers(*each.shape, dtype=each.dtype) for each in outputs]
    return results, layouts, arguments, torch.autograd.grad(outputs, inputs, slopes) if trains else []


def check(function, make, left=(), trains=False, **options):
    """Two calls agree with eager, and ATen runs only the operators that `left` names."""
    firesteel.reset()
    fast = firesteel.compile(function, fullgraph=True, **options)
    with programs() as made:
        for _ in range(2):
            got, want = (observed(each, make, trains) for each in (fast, function))
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert made and not firesteel.stats()["graphs_run_as_captured"]
    assert {name.split(".")[1] for each in made for name in calls_in(each)} == set(left)
    return made


# Special values


def grid(dtype, arity):
    limits = torch.finfo(dtype)
    edge = math.log(limits.max) + 0.5
    reals = [0.0, -0.0, 1.0, -1.5, math.inf, -math.inf, math.nan]
    reals += [0.3, 2.0, edge, -edge, 2 * edge, limits.max, -limits.tiny, 1e-4] if arity == 1 else [4 * limits.max**0.5]
    values = list(itertools.starmap(complex, itertools.product(reals, reals)))
    return torch.tensor(list(itertools.product(values, repeat=arity)), dtype=dtype).t().contiguous().unbind()


def misses(got, want):
    """Finite parts are compared relative to the whole number, and the others by kind and sign."""
    got, want = (torch.view_as_real(x).double() if x.is_complex() else x.double()[:, None] for x in (got, want))
    size = want.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
    is_close = (got == want) | ((got - want).abs() <= 2e-6 * size + 1e-44) | (got.isnan() & want.isnan())
    return ~(is_close & ((want != 0) | (got != 0) | (got.signbit() == want.signbit()))).all(-1)


def unary(z):
    powers = [z**each for each in (0, 1, 2, 3, -1, -2, 0.5, -0.5)]
    names = "abs angle exp log sqrt rsqrt reciprocal sgn sigmoid neg conj_physical isnan bool".split()
    return *(getattr(z, name)() for name in names), *powers, z * 2, z / 2, 1 - z, z * 1j, torch.polar(z.real, z.imag)


def binary(a, b):
    return a + b, a - b, a * b, a / b, a == b, a != b, a * b.real, a.imag + b, torch.add(a, b, alpha=2j)


@pytest.mark.parametrize("dtype", [torch.complex64, pytest.param(torch.complex128, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("function", "arity"), [(unary, 1), (binary, 2)])
def test_special_values(function, arity, dtype):
    """Eager's vectors and its scalar loop differ in places. Either answer will do."""
    operands = grid(dtype, arity)
    with programs() as made:
        actual = firesteel.compile(function, fullgraph=True, verify="never")(*operands)
    assert dtype == torch.complex128 or calls_in(made[0]) == []
    strided = [each.repeat_interleave(2)[::2] for each in operands]
    wrong = {}
    for at, (got, *wanted) in enumerate(zip(actual, function(*operands), function(*strided))):
        for where in (misses(got, wanted[0]) & misses(got, wanted[1])).nonzero()[:4, 0]:
            wrong.setdefault(at, []).append([each[where].item() for each in (*operands, got, *wanted)])
    assert not wrong


# Graphs


def test_a_pointwise_chain_is_one_kernel_for_any_length():
    step = lambda wave, potential: wave * torch.exp(-0.1j * (potential + (wave * wave.conj()).real))
    with programs() as made:
        fast = firesteel.compile(step, fullgraph=True, dynamic=True)

        @given(st.integers(2, 150))
        def agrees(length):
            arguments = numbers(length), numbers(length, dtype=torch.float32)
            torch.testing.assert_close(fast(*arguments), step(*arguments))

        agrees()
    assert [len(kernels_in(each)) for each in made] == [1]


def rotary(q, turns):
    pairs = torch.view_as_complex(q.float().reshape(2, 5, 3, -1, 2))
    return torch.view_as_real(pairs * turns[None, :, None]).flatten(3).type_as(q)


def spectral(x, weights):
    spectrum = torch.fft.rfft2(x)
    mixed = torch.zeros_like(spectrum)
    mixed[..., :3, :3] = torch.einsum("bixy,ioxy->boxy", spectrum[..., :3, :3], weights)
    return torch.fft.irfft2(mixed)


def views(a, b):
    return a.conj(), a.conj().imag, a.real, (a * b).mH, a.t()[1:].conj() * 2, a.conj().imag * b.real, a.conj().clone()


def moves(a, b, at):
    edged = a.clone()
    edged[:, 1:3] *= 2j
    joined = torch.cat([a, b.real.expand(6, 7)]), torch.where(a.real > 0, a.conj(), 2j), a.flip(0).roll(2, 1)
    joined += (
        torch.cat([a, a.conj(), a * 2, a], -1),
        a.index_add(-2, at, a[:3]),
        edged,
    )
    return *joined, a[at], a.index_put((at[:2],), b), torch.nn.functional.pad(a, (1, 2)), a.tril(), a.to(torch.cdouble)


def reductions(a, b):
    return a.sum(0), a.conj().mean(), a.cumsum(1), torch.linalg.vector_norm(a, dim=1), torch.vdot(b, a[0]), a @ b


def products(a, b):
    return (
        a[:4] @ a[:4].mH,
        torch.addmm(b, a[:2].t().conj(), a[:2]),
        a.view(2, 3, 7) @ a.view(2, 7, 3),
        a[:2, :3] @ a[3:],
    )


def in_aten(a, b):
    return (a * b).conj().tan()[1:] + 1, torch.linalg.solve(a[:, :6].mH, a * 2), torch.fft.ifft(torch.fft.fft(a))


def steps(a, b):
    for _ in range(40):
        a = a * 0.5j + b.conj()[None] * a.conj().imag.tanh() / 4
    return a


def two():
    return numbers(6, 7), numbers(7)


CASES = [
    (rotary, lambda: (numbers(2, 5, 3, 40, dtype=torch.float32), numbers(5, 20)), "", True),
    (spectral, lambda: (numbers(2, 4, 8, 8, dtype=torch.float32), numbers(4, 4, 3, 3)), "_fft_r2c _fft_c2r", False),
    (views, two, "", True),
    (views, lambda: [each.conj() for each in two()], "", False),
    (moves, lambda: (*two(), torch.tensor([4, 0, 4])), "", False),
    (reductions, two, "", False),
    (products, two, "", False),
    (lambda a, b: (torch.fft.fft(a * b).mH, (c := a.tan()).conj(), c.clone()), two, "_fft_c2c tan", False),
    (steps, two, "", False),
    (lambda a, b: torch.randn_like(a) + torch.rand(70, 1, 1, dtype=b.dtype), two, "", False),
]


@pytest.mark.parametrize(
    ("function", "make", "left", "trains"),
    [pytest.param(*each, marks=[pytest.mark.slow] * (each[0] in (moves, steps, products))) for each in CASES],
)
def test_against_eager(function, make, left, trains):
    check(function, make, left.split(), trains)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"dynamic": True}])
@pytest.mark.parametrize(("function", "make"), [*(case[:2] for case in CASES[:-1]), (in_aten, two)])
def test_gradients(function, make, options):
    fast = firesteel.compile(function, fullgraph=True, **options)
    firesteel.reset()
    for _ in range(2):
        torch.testing.assert_close(observed(fast, make, True), observed(function, make, True), rtol=1e-4, atol=1e-4)
    assert not firesteel.stats()["graphs_run_as_captured"]


def test_second_derivatives():
    function, z = lambda z: (z * z.conj() * z.exp()).abs(), numbers(3, dtype=torch.complex128).requires_grad_()

    firesteel.reset()

    def curvature(each):
        (slope,) = torch.autograd.grad(each(z).sum(), z, create_graph=True)
        return torch.autograd.grad((slope * slope.conj()).real.sum(), z)

    torch.testing.assert_close(curvature(firesteel.compile(function, fullgraph=True)), curvature(function))
    assert not firesteel.stats()["graphs_run_as_captured"]


def whole_writes(a, b):
    a.conj().mul_(b)
    torch.view_as_real(b).add_(1)
    return a * b


def box_writes(a, b):
    a[2, 1:] = b[1:].conj()
    a[:, -1] *= 2j
    return a + 1


def other_writes(a, b):
    old = a * b
    a.imag[1].zero_()
    a[torch.tensor([0, 3])] = b
    return old, a + 1


@pytest.mark.parametrize(("function", "left"), [(whole_writes, ""), (box_writes, ""), (other_writes, None)])
def test_writes_to_inputs(function, left):
    if left is not None:
        check(function, two, left.split())
    else:
        fast = firesteel.compile(function, fullgraph=True)
        for _ in range(2):
            torch.testing.assert_close(observed(fast, two, False), observed(function, two, False))


def read_after_a_write(a, b):
    changed = a * b
    first, old = torch.fft.fft(changed), changed.clone()
    changed[1] = b
    return first, changed, old.tan(), old.as_strided((3,), (2,)) * 2


def read_in_a_loop(a, b):
    spectra = []
    for _ in range(40):
        old, a = a, a * 0.9j + b
        spectra.append(torch.fft.fft(old) + a)
    return torch.stack(spectra)


@pytest.mark.parametrize(
    ("function", "left"), [(read_after_a_write, "_fft_c2c tan as_strided clone"), (read_in_a_loop, "_fft_c2c")]
)
def test_aten_reads_values_that_kernels_later_overwrite(function, left):
    check(function, two, left.split())


def test_a_result_shares_no_memory_with_an_input():
    function = lambda z, x: (
        z.clone(),
        torch.complex(x[1:-1:2], x[2::2]),
        torch.fft.fft(torch.complex(x[1:-1:2], x[2::2])),
    )
    z, x = numbers(9), numbers(9, dtype=torch.float32)
    results, expected = firesteel.compile(function, fullgraph=True, verify="never")(z, x), function(z, x)
    z.zero_(), x.zero_()
    torch.testing.assert_close(results, expected)


def test_a_conjugated_input_is_guarded():
    fast, z = firesteel.compile(lambda z: z * 2j, fullgraph=True), numbers(9)
    for given_ in (z, z.conj(), z, z.conj(), z.conj().imag, z.imag):
        torch.testing.assert_close(fast(given_), given_ * 2j)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, pytest.param(torch.optim.SGD, marks=pytest.mark.slow)])
def test_an_optimizer_updates_complex_parameters_in_kernels(kind):
    def trained(compile):
        weight = torch.nn.Parameter(numbers(5, 9))
        step = compile(kind([weight], lr=0.1, weight_decay=0.1).step)
        for turn in range(3):
            weight.grad = numbers(5, 9) + turn
            step()
        return weight

    with programs() as made:
        torch.testing.assert_close(trained(firesteel.compile), trained(lambda each: each))
    assert made[-1].written and calls_in(made[-1]) == []


def test_a_conjugate_that_aten_makes_keeps_its_flag():
    firesteel.reset()
    assert firesteel.compile(lambda z: z.conj().imag + 1, fullgraph=True)(numbers(0, 6)).shape == (0, 6)
    assert not firesteel.stats()["reruns"]


@pytest.mark.slow
def test_an_angle_is_contiguous_at_any_size():
    check(lambda z: z.angle(), lambda: [numbers(6, 7).t()], dynamic=True)


@pytest.mark.parametrize(
    ("function", "left"), [(lambda a, b: a * a, "mul"), (lambda a, b: a * b, ""), (lambda a, b: a / a, "")]
)
def test_a_lone_cheap_pass_is_left_to_aten_unless_it_broadcasts(function, left):
    check(function, two, left.split())


@pytest.mark.parametrize(
    ("function", "sizes", "dtypes"),
    [
        (torch.complex, (3, 3), (torch.float32, torch.float64)),
        (torch.polar, (3, 3), (torch.float64, torch.float32)),
        (torch.mv, (3,), (torch.complex64, torch.complex128)),
        (torch.mm, (3, 3), (torch.float32, torch.complex64)),
    ],
)
def test_mixed_dtypes_raise_as_in_eager(function, sizes, dtypes):
    a, b = numbers(3, 3, dtype=dtypes[0]), numbers(*sizes, dtype=dtypes[1])
    with pytest.raises(RuntimeError) as expected:
        function(a, b)
    with pytest.raises(RuntimeError) as found:
        firesteel.compile(lambda a, b: function(a, b) * 2 + 1, verify="never")(a, b)
    assert str(found.value) == str(expected.value)
