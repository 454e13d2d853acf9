"""Sorting and selection, as a `Contract` step with no epilogue."""

from __future__ import annotations

import enum

from firesteel.loops.ir import Contraction
from firesteel.support.records import record


class Ties(enum.Enum):
    """The order of equal keys. But for the first, it is what falls out of an algorithm of GNU's C++ library."""

    STABLE = "stable"
    SORT = "as std::sort"
    TOPK = "as std::partial_sort or std::nth_element"  # the first for `PARTIAL_SORT_RATIO` keys or more to a result
    UNSORTED_TOPK = "as topk, unsorted"  # what `std::nth_element` selects stays as it lies


PARTIAL_SORT_RATIO = 64


@record
class Sort(Contraction):
    """For each row of int32 or int64 keys, the places of the least ones in ascending order, as an int64 extra.

    Both are matrices with contiguous rows. A row has under 2**31 keys, and only a `TOPK` asks for fewer than all.
    """

    kind = "sort"
    ties: Ties
    descending: bool  # the keys count as inverted
    stable_from: int | None = None  # the length from which a row's ties are stable after all

    def __str__(self) -> str:
        return f"sort({self.ties.value}, descending={self.descending})"
