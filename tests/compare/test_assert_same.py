import collections
import dataclasses
import math

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from firesteel.compare import tolerance
from firesteel.compare.reruns import detached_copies
from firesteel.testing import assert_same

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    extras: dict


class Cache:
    def __init__(self, keys):
        self.keys, self.itself = keys, self


def nested(last=1.0):
    odd = torch.tensor([math.nan, math.inf, -0.0])
    others = ["text", None, 3, 0.5, numpy.ones(2), {1, 2}, torch.eye(2).to_sparse(), torch.tensor(1j)]
    return Result(odd, {"point": Point(others, Cache([torch.tensor([[0.0, last]])])), "top": odd[1:].max(0)})


def test_nested_results_are_the_same():
    assert_same(nested(), nested(1 + 1e-7))


def test_a_failure_names_the_path_and_the_size_of_the_error():
    with pytest.raises(AssertionError) as caught:
        assert_same(nested(1.25), nested())
    assert "output.extras['point'].y.keys[0]: 1 of 2 elements differ" in str(caught.value)
    assert "at [0, 1], is 1.25 where 1 is expected, an error of 0.25" in str(caught.value)


@pytest.mark.parametrize(
    "actual, expected, words",
    [
        ([1], (1,), "type is list, not tuple"),
        ({"a": 1}, {"b": 1}, r"lacks \['b'\] and it should not have \['a'\]"),
        ([1, 2], [1], r"should not have \[1\]"),
        (torch.ones(2).double(), torch.ones(2), "dtype is torch.float64"),
        (torch.ones(1), torch.ones(2), "shape"),
        (torch.tensor(2**60 + 1), torch.tensor(2**60), "is expected"),
        (torch.tensor(math.nan), torch.tensor(1.0), "nan where 1"),
        (torch.tensor(1.0), torch.tensor(math.nan), "1 where nan"),
        (torch.tensor(-math.inf), torch.tensor(math.inf), "-inf where inf"),
        (True, 1, "type is bool"),
        ("a", "b", "it is 'a', not 'b'"),
        (2**70, 2**70 + 1, "it is"),
    ],
)
def test_what_differs(actual, expected, words):
    with pytest.raises(AssertionError, match=words):
        assert_same(actual, expected)


def test_a_model_output():
    outputs = pytest.importorskip("transformers.modeling_outputs")
    make = lambda value: outputs.CausalLMOutput(logits=torch.full([2], value))
    assert_same(make(1.0), make(1.0))
    with pytest.raises(AssertionError, match="logits"):
        assert_same(make(1.0), make(2.0))


def test_an_error_like_eagers_own_passes():
    exact = torch.tensor([1.0, 2.0, -1e30], dtype=torch.float64)
    off_by = lambda error: exact.float() + error
    assert_same(off_by(-0.02), off_by(0.01), exact=exact)
    with pytest.raises(AssertionError, match="RMS error from the exact result"):
        assert_same(off_by(-0.04), off_by(0.01), exact=exact)


def test_cosine_similarity():
    x = torch.linspace(1, 2, 50)
    assert_same(x * 1.1, x, cosine=0.999)
    with pytest.raises(AssertionError, match="cosine similarity is -1"):
        assert_same(-x, x, cosine=0.999)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.data())
def test_one_wrong_element_is_found_in_any_piece(sizes, data):
    at = tuple(data.draw(st.integers(0, size - 1)) for size in sizes)
    expected = torch.ones(sizes[::-1]).permute(*reversed(range(len(sizes))))
    actual = expected.contiguous().clone()
    actual[at] = 2
    with pytest.MonkeyPatch.context() as patch, pytest.raises(AssertionError) as caught:
        patch.setattr(tolerance, "CHUNK", 4)
        assert_same(actual, expected)
    assert f"1 of {expected.numel()} elements" in str(caught.value) and f"at {list(at)}" in str(caught.value)


def test_copies_keep_strides_and_aliasing():
    base, other = torch.arange(24.0).view(4, 6), torch.ones(2)
    column, block, same, kept = detached_copies([base[:, 5], (part := base[1:3].t()), part, other], written=[0])
    column.neg_()
    assert (column.stride(), block.stride()) == ((6,), (1, 6)) and same is block
    assert block[5].tolist() == [-11, -17] and base.min() == 0 and kept.data_ptr() == other.data_ptr()
