"""Random programs over arrays of random dtypes and layouts do what real NumPy does, errors and warnings included."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy_harness import agree

# With small integers and halves for data, these round alike everywhere, so comparisons and casts may follow them.
EXPRESSIONS = """{a} + {b}; {a} - {n}; {n} * {a}; {a} * {b}; {a} / 4; {a} // {n}; {a} % {b}; -{a}; abs({a}); {a} ** 2;
    {a} < {b}; {a} == {n}; {a} & {b}; np.maximum({a}, {n}); np.where({a}, {b}, {n}); np.clip({a}, {n}, 5); np.sign({a});
    np.floor({a}); {a}.astype({dtype}); {a}.sum({axis}); {a}.max({axis}, keepdims=True); {a}.argmin({axis});
    np.cumsum({a}, {axis}); np.any({a}, {axis}); {a}.T; {a}.reshape(-1); {a}.ravel(); {a}.copy(); {a}[{key}];
    {a}[{key}, {key}]; np.flip({a}, {axis}); np.asarray({a}); np.ascontiguousarray({a}); {a} @ {b}.T;
    np.concatenate([{a}, {b}], {axis}); np.stack([{a}, {b}]); np.zeros_like({a});
    np.roll({a}, 1, {axis}); np.sort({a}, {axis})"""
WRITES = (
    "{a} += {b}; {a} *= {n}; {a}[{key}] = {n}; {a}[{key}] = {b}[{key}]; np.negative({b}, out={a}); {a}[{a} > 1] = 0"
)
DTYPES = ["bool", "uint8", "int16", "int32", "int64", "float32", "float64"]
CHOICES = {
    "n": ["2", "-3", "0", "0.5", "True", "np.float32(2)", "np.int64(3)"],
    "dtype": [repr(name) for name in DTYPES],
    "axis": ["0", "-1", "None"],
    "key": ["0", "-1", ":", "1:", "::2", "::-1", "None", "...", "[1, 0]", "2:0:-1"],
}
LAYOUTS = [np.asarray, np.asfortranarray, lambda a: a[::-1], lambda a: np.repeat(a, 2, 1)[:, ::2], lambda a: a[0]]


@st.composite
def programs(draw):
    names, lines = ["x", "y"], []
    for _ in range(draw(st.integers(2, 6))):
        writes = draw(st.integers(0, 3)) == 3
        first, *rest = draw(st.sampled_from((WRITES if writes else EXPRESSIONS).split(";"))).strip().split("{")
        fields = [part.split("}") for part in rest]
        line = first + "".join(draw(st.sampled_from(CHOICES.get(field, names))) + text for field, text in fields)
        names += [] if writes else [f"v{len(names)}"]
        lines.append(line if writes else f"{names[-1]} = {line}")
    return "\n    ".join(["def program(x, y):", *lines, f"return {', '.join(names)}"])


arrays = st.tuples(st.sampled_from(DTYPES), st.sampled_from(LAYOUTS))


def check(source, kinds):
    def make(rng):
        return [lay_out((rng.integers(0, 9, (4, 4)) / 2).astype(dtype)) for dtype, lay_out in kinds]

    exec(source, scope := {"np": np})
    agree(scope["program"], make)


@settings(max_examples=15)
@given(programs(), st.tuples(arrays, arrays))
def test_some_programs(source, kinds):
    check(source, kinds)


@pytest.mark.slow
@settings(max_examples=700)
@given(programs(), st.tuples(arrays, arrays))
def test_many_programs(source, kinds):
    check(source, kinds)
