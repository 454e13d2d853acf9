"""Decides which sizes, strides and numbers become symbols, from what earlier variants of a segment saw."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from firesteel.capture.sources import Source
from firesteel.errors import SizeRangeError
from firesteel.marks import Range, marked_ranges
from firesteel.torch_api.tracing import static_marks

if TYPE_CHECKING:
    from firesteel.capture.plan import Plan

FAMILY = 4  # this many inputs of one shape, changing alike, are no accident: the layers of a cache, say
PARAMETER_SHAPES = 3  # a parameter stays static until modules of more shapes than this have shared the code
_NAMED_ATTRIBUTE = re.compile(r"\.[A-Za-z_]")


@dataclass
class SeenTensor:
    shapes: list[tuple[int, ...]] = field(default_factory=list)  # distinct, oldest first
    strides: set[tuple[int, int]] = field(default_factory=set)  # (dimension, stride) that no size explained
    marked: set[int] = field(default_factory=set)


class Dynamism:
    def __init__(self, plan: Plan) -> None:
        self.history, self.choice = plan.history, plan.options.dynamic
        self.pinned: set[str] = plan.notes.setdefault("static", set())  # sources that some operator needs static

    def dimensions(self, tensor: torch.Tensor, source: Source) -> dict[int, Range]:
        """The dimensions that get a symbol, with the bounds of each."""
        shape, seen, marks = tuple(tensor.shape), self._seen(tensor, source), marked_ranges(tensor)
        _check_ranges(shape, marks, source)
        if shape not in seen.shapes:
            seen.shapes.append(shape)
        seen.marked.update(marks)
        dynamic = set(seen.marked)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if self.choice and not is_parameter and "'_buffers'" not in source.text:
            dynamic.update(range(len(shape)))
        elif self.choice is not False and len(seen.shapes) > (PARAMETER_SHAPES if is_parameter else 1):
            dynamic.update(dim for dim, sizes in enumerate(zip(*seen.shapes)) if len(set(sizes)) > 1)
        if not dynamic or source.text in self.pinned:
            return {}
        # Sizes 0 and 1 stay static, since broadcasting and contiguity treat them apart.
        return {dim: marks.get(dim, (None, None)) for dim in sorted(dynamic - static_marks(tensor)) if shape[dim] > 1}

    def family(self, tensor: torch.Tensor, source: Source) -> Hashable | None:
        """A key that is equal for the inputs that are to share their symbols."""
        shapes = self._seen(tensor, source).shapes
        return tuple(shapes) if len(shapes) > 1 and self._first_shapes[shapes[0]] >= FAMILY else None

    def stride_varies(self, tensor: torch.Tensor, source: Source, dim: int, *, sizes_vary: bool) -> bool:
        """Whether a stride that is no product of sizes gets a symbol."""
        seen = self._seen(tensor, source)
        seen.strides.add((dim, tensor.stride(dim)))
        if source.text in self.pinned:
            return False
        changed = sum(each == dim for each, _ in seen.strides) > 1
        return (changed and (self.choice is not False or sizes_vary)) or (sizes_vary and len(seen.shapes) == 1)

    def number_varies(self, number: float, source: Source) -> bool:
        seen = self.history.setdefault(f"{type(number).__name__} {source.text}", set())
        seen.add(repr(number))
        if self.choice is False:
            return False
        # Attributes, globals and defaults are mostly settings, so even `dynamic=True` waits for them to change.
        return len(seen) > 1 or bool(self.choice and not _NAMED_ATTRIBUTE.search(source.text))

    def is_scheduled(self, source: Source) -> bool:
        """Whether this is the learning rate of a parameter group, which schedulers exist to change."""
        return self.choice is not False and source.text.endswith("['lr']") and "param_groups" in source.text

    def _seen(self, tensor: torch.Tensor, source: Source) -> SeenTensor:
        key = f"{tensor.dim()}-d {source.text}"
        seen: SeenTensor = self.history.get(key) or self.history.setdefault(key, SeenTensor())
        return seen

    @cached_property
    def _first_shapes(self) -> Counter[tuple[int, ...]]:
        return Counter(seen.shapes[0] for seen in self.history.values() if type(seen) is SeenTensor and seen.shapes)


def _check_ranges(shape: tuple[int, ...], marks: dict[int, Range], source: Source) -> None:
    for dim, (least, greatest) in marks.items():
        if least is not None and shape[dim] < least:
            broken = f"at least {least}"
        elif greatest is not None and shape[dim] > greatest:
            broken = f"at most {greatest}"
        else:
            continue
        raise SizeRangeError(
            f"dimension {dim} of the input of shape {shape} has size {shape[dim]}, but was marked as {broken}"
        )
