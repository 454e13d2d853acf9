"""Decides which sizes, strides and numbers become symbols, from what earlier variants of a segment saw."""

import os
from collections import Counter
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import torch

from firesteel.capture.interpreter.exits import RetraceState, RunInCPython
from firesteel.errors import SizeRangeError
from firesteel.guards.helpers import sample_of
from firesteel.guards.sources import AttrSource, ItemSource, LiteralSource, MethodSource, RootSource, Source, is_setting
from firesteel.marks import Range, bounds_met, marked_bounds, marked_ranges
from firesteel.runtime.cache.references import digest
from firesteel.runtime.history import SeenTensor
from firesteel.support.strides import last_offset
from firesteel.torch_api.autograd import version
from firesteel.torch_api.tracing import static_marks

FAMILY_SIZE = 4  # this many inputs of one shape that change alike share their symbols: the layers of a cache, say
PARAMETER_SHAPES = 3  # a parameter stays static until modules of more shapes than this have shared the code
MAX_SPECIALIZATIONS = 3  # past this many values, an operator that takes no symbol runs between two graphs
FROZEN_STATES = 3  # a weight that has been in more states than this is no longer frozen
_SALT = os.urandom(16)  # never stored, so no other process can confirm a guess at a private number


class KeepsChanging(RunInCPython):
    """An operator takes no symbol for an argument that keeps changing, so it runs between two graphs."""


class Dynamism:
    def __init__(self, retrace: RetraceState) -> None:
        self.history = retrace.history
        self.choice = retrace.options.dynamic
        self.pinned: set[str] = retrace.static_sources  # sources that some operator needs static

    def dimensions(self, tensor: torch.Tensor, source: Source) -> dict[int, Range]:
        """Return the dimensions that get a symbol, with the bounds of each."""
        shape = list(tensor.shape)
        seen = self._seen(tensor, source)
        marks = marked_ranges(tensor)
        if marks:  # a range holds for the later tensors in the same place too, unless they bring their own marks
            seen["bounds"] = [list(each) for each in marked_bounds(tensor)]
        marks |= {dim: (least, most) for dim, least, most in seen["bounds"] if (dim, least, most) in bounds_met}
        _check_ranges(tuple(shape), marks, source)
        static_shapes = PARAMETER_SHAPES if isinstance(tensor, torch.nn.Parameter) else 1
        is_data = not is_weight(tensor, source)
        if not seen["shapes"] and is_data and self.choice is None and _is_in_a_record(source):
            # A cache that an earlier call filled is new to the code, but is as long as that call's input was.
            seen["dynamic"] = [dim for dim, size in enumerate(shape) if size in self.history.changing_sizes]
        _include(seen["shapes"], shape)
        _include(seen["dynamic"], *marks)
        dynamic = set(seen["dynamic"])
        if self.choice and is_data:
            dynamic.update(range(len(shape)))
        elif self.choice is not False and len(seen["shapes"]) > static_shapes:
            for dim, sizes in enumerate(zip(*seen["shapes"], strict=True)):
                if len(set(sizes)) > 1:
                    dynamic.add(dim)
                    _include(self.history.changing_sizes, *(size for size in sizes if size > 1))
        if not dynamic or source.text in self.pinned:
            return {}
        # Sizes 0 and 1 stay static, since broadcasting and contiguity treat them apart. But see `single_row.py`.
        chosen = sorted(dynamic - static_marks(tensor))
        is_open = lambda dim: shape[dim] > 1 or (dim == 0 and may_be_a_batch(tensor, source))
        return {dim: marks.get(dim, (None, None)) for dim in chosen if is_open(dim)}

    def is_stable(self, weight: torch.Tensor, source: Source) -> bool:
        """Return False once a weight has been replaced or written so often that freezing it is a waste."""
        states = self.history.weight_states.setdefault(source.text, [])
        _include(states, [id(weight), weight.data_ptr(), version(weight), hash(sample_of(weight))])
        return len(states) <= FROZEN_STATES

    def family(self, tensor: torch.Tensor, source: Source) -> Hashable | None:
        """Return a key that is equal for inputs that share their symbols, until they are seen to differ."""
        shapes = tuple(map(tuple, self._seen(tensor, source)["shapes"]))
        many = len(shapes) > 1 and self._first_shapes[shapes[0]] >= FAMILY_SIZE
        return shapes if many or _is_in_a_record(source) else None

    def stride_varies(self, tensor: torch.Tensor, source: Source, dim: int, *, sizes_vary: bool) -> bool:
        """Tell whether a stride that is no product of sizes gets a symbol."""
        seen = self._seen(tensor, source)
        _include(seen["strides"], [dim, tensor.stride(dim)])
        if source.text in self.pinned or source.method("stride").item(dim).text in self.pinned:
            return False
        changed = sum(each == dim for each, _ in seen["strides"]) > 1
        return (changed and (self.choice is not False or sizes_vary)) or (sizes_vary and len(seen["shapes"]) == 1)

    def number_varies(self, number: float, source: Source) -> bool:
        seen = self.history.numbers.setdefault(_key(type(number).__name__, source), [])
        if len(seen) <= MAX_SPECIALIZATIONS:
            _include(seen, repr(number) if is_setting(source) else digest(_SALT, number).encode())
        if self.choice is False:
            return False
        # Attributes, globals and defaults are mostly settings, so even `dynamic=True` waits for them to change.
        is_attribute = (isinstance(part, (AttrSource, MethodSource)) for part in source.walk())
        return len(seen) > 1 or bool(self.choice and not any(is_attribute))

    def has_seen(self, number: float, source: Source) -> bool:
        return _key(type(number).__name__, source) in self.history.numbers

    def keeps_changing(self, origin: Any, source: Source) -> bool:
        """Tell whether a tensor has been compiled for many shapes, or a number for many values."""
        if isinstance(origin, torch.Tensor):
            return len(self._seen(origin, source)["shapes"]) > MAX_SPECIALIZATIONS
        values = self.history.numbers.get(_key(type(origin).__name__, source), ())
        return len(values) > (1 if self.is_scheduled(source) else MAX_SPECIALIZATIONS)

    def is_scheduled(self, source: Source) -> bool:
        """Tell whether this is the learning rate of a parameter group, which schedulers exist to change."""
        match source:
            case ItemSource(group, LiteralSource("lr")):
                return self.choice is not False and group.mentions("param_groups")
        return False

    def _seen(self, tensor: torch.Tensor, source: Source) -> SeenTensor:
        key = _key(f"{tensor.dim()}-d", source)
        return self.history.tensors.setdefault(key, SeenTensor(shapes=[], strides=[], dynamic=[], bounds=[]))

    @cached_property
    def _first_shapes(self) -> Counter[tuple[int, ...]]:
        return Counter(tuple(seen["shapes"][0]) for seen in self.history.tensors.values() if seen["shapes"])


def _key(kind: str, source: Source) -> str:
    return f"{kind} {digest(source.text)}"


def is_weight(tensor: object, source: Source) -> bool:
    """Tell whether a tensor is a parameter or a buffer, or lies inside a wrapper subclass that is one."""
    match source:
        case ItemSource(AttrSource(wrapper, "__dict__")) if wrapper.mentions("_parameters"):
            return True
    return isinstance(tensor, torch.nn.Parameter) or source.mentions("_buffers", "_packed_params")


def may_be_a_batch(tensor: torch.Tensor, source: Source) -> bool:
    """Tell whether a symbol for the leading dimension may stand for 1 too."""
    if not tensor.numel() or is_weight(tensor, source):
        return False
    sizes, strides = tensor.shape, tensor.stride()  # a single row is traced as two, which must not overlap
    return sizes[0] > 1 or strides[0] >= max((last_offset(sizes, strides) + 1, *strides))


def _is_in_a_record(source: Source) -> bool:
    """Tell whether the path goes on from an element of a sequence, as in `layers[3].keys` or `past[3][0]`."""
    steps = (part for part in source.walk() if isinstance(part, (AttrSource, ItemSource, MethodSource)))
    return any(_is_element(step.base) for step in steps)


def _is_element(source: Source) -> bool:
    match source:
        case ItemSource(_, LiteralSource(str())) | ItemSource(AttrSource(_, "__closure__")):
            return False
        case ItemSource(RootSource("args" | "frames") | ItemSource(RootSource("frames"))):  # a variable
            return False
    return isinstance(source, ItemSource)


def _include(items: list[Any], *new: Any) -> None:
    for item in new:
        if item not in items:
            items.append(item)


def _check_ranges(shape: tuple[int, ...], marks: dict[int, Range], source: Source) -> None:
    for dim, (least, greatest) in marks.items():
        too_small = least is not None and shape[dim] < least
        if too_small or (greatest is not None and shape[dim] > greatest):
            found = f"dimension {dim} of the input `{source}`, of shape {shape}, has size {shape[dim]}"
            limit = f"at least {least}" if too_small else f"at most {greatest}"
            raise SizeRangeError(f"{found} but was marked as {limit}")
