"""The literal printer, the tree walks and the stride helpers that every stage shares."""

import collections
import struct

import torch
from hypothesis import example, given
from hypothesis import strategies as st

from firesteel.support.source import block, function, literal
from firesteel.support.strides import copy_with_strides, flat_view, span, with_strides
from firesteel.support.trees import leaves, map_leaves


@given(st.binary(min_size=8, max_size=8))
@example(struct.pack("Q", 0xFFF8_0000_0000_0123))
@example(struct.pack("d", float("-inf")))
@example(struct.pack("d", -0.0))
def test_a_float_literal_keeps_every_bit(bits):
    assert struct.pack("d", eval(literal(struct.unpack("d", bits)[0]))) == bits


@given(
    st.recursive(
        st.text("a'\"\\\n{é") | st.binary() | st.integers() | st.none(), lambda items: st.lists(items).map(tuple)
    )
)
@example((torch.bfloat16, torch.device("cpu"), range(1, 9, 2), -2.5j, ("'\n",)))
def test_a_literal_evaluates_to_its_value(value):
    assert literal(value).isascii() and eval(literal(value)) == value


def test_blocks_nest_and_may_be_empty():
    exec(function("sign", ["x"], [*block("if x < 0", ["return -1"]), *block("else", [])]), names := {})
    assert (names["sign"](-3), names["sign"](3)) == (-1, None)


def test_mapping_keeps_the_structure_and_visits_what_leaves_yields():
    Point = collections.namedtuple("Point", "x y")
    tree = ("a", [2, Point("b", None)], {"key": slice("c", 3)}, torch.Size([4]))
    mapped = map_leaves(str.upper, tree, str)
    assert mapped == ("A", [2, Point("B", None)], {"key": slice("C", 3)}, torch.Size([4]))
    assert type(mapped[1][1]) is Point and list(leaves(tree, str)) == ["a", "b", "c"]
    assert list(leaves(tree)) == ["a", 2, "b", None, "c", 3, None, 4]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), max_size=3))
def test_a_span_is_the_storage_that_torch_allocates(axes):
    sizes, strides = [size for size, _ in axes], [stride for _, stride in axes]
    tensor = torch.empty_strided(sizes, strides, dtype=torch.uint8)
    assert span(sizes, strides) == tensor.untyped_storage().nbytes() == len(flat_view(tensor))


def test_restriding_copies_only_when_it_must():
    row = torch.arange(3.0).view(1, 3)
    assert with_strides(row, (7, 1)).data_ptr() == row.data_ptr() and with_strides(row, (7, 1)).stride() == (7, 1)
    copy = copy_with_strides(row.repeat(2, 1), (0, 2))
    assert copy.stride() == (0, 2) and torch.equal(copy, row.expand(2, 3))
