"""Index expressions simplify as they are built, so each simplification is checked against Python's integers."""

import itertools
import math
import operator

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from firesteel.loops.ir.axes import axes_of, dense, inverse, reshaped, rewrite
from firesteel.loops.ir.index import Symbol, at_most, dot, maximum, minimum, specialize, stride_along

n, m, s = Symbol("n", low=1), Symbol("m", low=2), Symbol("s", low=None)
i, j, k = Symbol("i", n), Symbol("j", m), Symbol("k", 6)
POINTS = [
    {"n": size, "m": other, "s": shift, "i": a, "j": b, "k": c}
    for size, other, shift in [(1, 2, 0), (3, 4, -5), (4, 3, 7)]
    for a, b, c in itertools.product(range(size), range(other), range(6))
]
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
OPERATIONS |= {"min": minimum, "max": maximum}

divisors = st.sampled_from([1, 2, 3, 4, 6, 12, n, m, n * m, 2 * m])
trees = st.recursive(
    st.sampled_from([n, m, s, i, j, k, i, j, k]) | st.integers(-7, 13),
    lambda tree: (
        st.tuples(st.sampled_from(["+", "+", "-", "min", "max"]), tree, tree)
        | st.tuples(st.sampled_from(["*", "//", "%"]), tree, divisors)
    ),
    max_leaves=7,
)


def built(tree, leaf=lambda index: index):
    return OPERATIONS[tree[0]](built(tree[1], leaf), built(tree[2], leaf)) if isinstance(tree, tuple) else leaf(tree)


def values(tree):
    return [built(tree, lambda leaf: specialize(leaf, point)) for point in POINTS]


@settings(max_examples=300)
@given(trees)
def test_a_simplified_expression_prints_as_python_with_the_same_value(tree):
    code = compile(str(built(tree)), "index", "eval")
    assert [eval(code, dict(point)) for point in POINTS] == values(tree)


@settings(max_examples=200)
@given(trees, trees)
def test_an_order_that_is_claimed_holds(a, b):
    if at_most(built(a), built(b)):
        assert all(x <= y for x, y in zip(values(a), values(b)))


def test_digits_come_apart_and_together_again():
    flat = i * m + j
    assert (flat // m, flat % m) == (i, j)
    assert dot([k // 2, k % 2], [2 * n, n]) == k * n
    assert at_most(flat + 1, n * m) and not at_most(flat + 2, n * m) and not at_most(0, s)
    assert (stride_along(flat, i), stride_along(k // 2, k)) == (m, None)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_a_reshape_keeps_the_order_of_the_elements(sizes, data):
    order, cut = data.draw(st.permutations(sizes)), data.draw(st.integers(0, len(sizes)))
    sizes, other = tuple(sizes), (math.prod(order[:cut]), *order[cut:])
    coordinates = reshaped(axes_of(sizes), sizes, other)
    source = torch.arange(math.prod(sizes)).view(other)
    for number, point in enumerate(itertools.product(*map(range, sizes))):
        names = {f"a{axis}": at for axis, at in enumerate(point)}
        assert source[tuple(specialize(each, names) for each in coordinates)] == number


def test_only_a_map_onto_each_element_once_has_an_inverse():
    sizes, coordinates = (6, n * m), (k, i * m + j)
    assert dot(rewrite(coordinates, inverse(coordinates, sizes)), dense(sizes)) == dot(axes_of(sizes), dense(sizes))
    assert inverse((k, i), sizes) is None and inverse((k, k), (6, 6)) is None and inverse((2 * k,), (12,)) is None


@given(st.integers(1, 9), st.integers(1, 9), st.integers(-30, 30), st.integers(-30, 30), st.integers(2, 24))
def test_rows_that_are_read_askew_keep_their_values(rows, columns, pitch, offset, width):
    row, column = axes_of((rows, columns))
    flat = pitch * row + column + offset
    results = flat // width, flat % width, (flat // 3 + 1) // width, (flat // 3 + 1) % width
    for y, x in itertools.product(range(rows), range(columns)):
        at = pitch * y + x + offset
        wanted = [*divmod(at, width), *divmod(at // 3 + 1, width)]
        assert [specialize(each, {"a0": y, "a1": x}) for each in results] == wanted


def test_the_shift_of_relative_positions_needs_no_division():
    row, column = axes_of((250, 250))
    flat = 499 * row + column + 250
    assert (flat // 500, flat % 500) == (row, column - row + 250)
