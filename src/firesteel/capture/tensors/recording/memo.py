"""Remembers what operators gave on fakes, so that a repeated layer costs a lookup.

A remembered result is a *stand-in*: it has the right sizes, strides, dtype and `requires_grad`, but
torch does not know which tensor it is a view of. That matters only when such memory is written, and
the trace then starts again with nothing remembered.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from firesteel.capture.interpreter.exits import Restart
from firesteel.capture.tensors.recording.recorded_ops import Step, scalars_in
from firesteel.torch_api.symbolic import SYMBOLIC_TYPES, expression
from firesteel.torch_api.tracing import forget_data, function_modes_hidden, storage_of

if TYPE_CHECKING:
    from firesteel.capture.tensors.recording.graph_inputs import Inputs


@dataclass(eq=False, slots=True)
class Memory:
    """Shared by a fake and all its views."""

    root: Tensor
    loose: bool = False  # one of the views is a stand-in
    writes: int = 0


class _Operand(NamedTuple):
    position: int


class _Blank(NamedTuple):
    meta: Tensor
    device: torch.device
    requires_grad: bool
    is_leaf: bool
    view_of: int | None  # the position of an operand


class _Several(NamedTuple):
    cls: type
    items: list[Any]


class _UnlikeAnyOther(Exception):
    """The call must run each time."""


class _GiveHistory(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, held: list[Tensor]) -> Tensor:
        return held[0]


class Memo:
    def __init__(self, inputs: Inputs) -> None:
        retrace = inputs.tracer.retrace
        self.inputs: Inputs = weakref.proxy(inputs)  # a cycle would keep the user's tensors until a collection
        self.shapes, self._retrace = inputs.shapes, retrace
        self.exact = retrace.needs_exact_fakes or callable(retrace.options.backend)  # a user's back end sees the fakes
        self._results: dict[Hashable, Any] = {}
        self._memories: dict[int, tuple[Tensor, Memory]] = {}
        self._kinds: dict[int, tuple[Tensor, int]] = {}  # for each fake, a number that equal ones share
        self._writes_seen: dict[int, int] = {}
        self._numbering: dict[Hashable, int] = {}

    def memory(self, fake: Tensor) -> Memory:
        if id(fake) not in self._memories:
            self._memories[id(fake)] = (fake, Memory(fake))
        return self._memories[id(fake)][1]

    def key(self, call: tuple[Any, ...], operands: Sequence[Tensor]) -> Hashable | None:
        """Equal for calls that are sure to give alike. The steps in `call` hold `operands`."""
        if self.exact:
            return None
        first: dict[int, int] = {}
        try:
            return self._describe(call), *[first.setdefault(id(fake), len(first)) for fake in operands]
        except _UnlikeAnyOther:
            return None

    def knows(self, key: Hashable | None) -> bool:
        return key in self._results

    def recall(self, key: Hashable, operands: Sequence[Tensor]) -> Any:
        with function_modes_hidden():
            return self._rebuild(self._results[key], operands)

    def refresh(self, operands: Sequence[Tensor]) -> None:
        """Before a call runs. A fake's version misses the writes through `.data` and to the base of a stand-in."""
        for fake in operands:
            if (writes := self.memory(fake).writes) != self._writes_seen.get(id(fake), 0):
                self._writes_seen[id(fake)] = writes
                forget_data(fake)

    def note(self, key: Hashable | None, result: Any, operands: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        """Learn from a call that did run."""
        for fake in written:
            self._kinds.pop(id(fake), None)  # it may have been reshaped
            memory = self.memory(fake)
            memory.writes += 1
            if memory.loose and (fake is not memory.root or any(each.requires_grad for each in operands)):
                self._start_again()
        self._find_views(result, operands)
        if key is not None and not written:
            try:
                self._results[key] = self._template(result, operands)
            except _UnlikeAnyOther:
                return

    def note_failure(self, operands: Sequence[Tensor]) -> None:
        """Stand-ins of one kind share a storage, so an operator may wrongly have found them to overlap."""
        memories = {self.memory(fake): storage_of(fake) for fake in operands}
        if not self.exact and len(set(memories.values())) < len(memories):
            self._start_again()

    def input(self, make: Callable[[], Tensor], *metadata: Any) -> Tensor:
        """A new fake with no history, for which `make` is called once."""
        if self.exact:
            return make()
        if (key := self._describe(metadata)) not in self._results:
            self._results[key] = self._template(make(), ())
        fake: Tensor = self._rebuild(self._results[key], ())
        return fake

    def _start_again(self) -> NoReturn:
        self._retrace.needs_exact_fakes = True
        raise Restart

    def _find_views(self, result: Any, operands: Sequence[Tensor]) -> None:
        if isinstance(result, (tuple, list)):
            for item in result:
                self._find_views(item, operands)
        elif isinstance(result, Tensor) and result.layout is torch.strided and id(result) not in map(id, operands):
            storage = storage_of(result)
            owners = list({self.memory(fake): None for fake in operands if storage_of(fake) == storage})
            if len(owners) > 1 and not self.exact:
                self._start_again()
            if owners:
                self._memories[id(result)] = (result, owners[0])

    def _describe(self, value: Any) -> Any:
        cls = type(value)
        if cls is Step:
            return self._describe(value.example)
        if cls is int or value is None:
            return value
        if isinstance(value, Tensor):
            if value.constant is not None:  # type: ignore[attr-defined]
                raise _UnlikeAnyOther
            return Tensor, self._kind(value), value.requires_grad
        if cls in (tuple, list, torch.Size):
            return cls, *map(self._describe, value)
        if cls is dict:
            return cls, *map(self._describe, value.items())
        if cls is slice:
            return cls, self._describe((value.start, value.stop, value.step))
        if cls in SYMBOLIC_TYPES:
            return cls, expression(value)
        return cls, repr(value) if cls.__hash__ is None or isinstance(value, (float, complex)) else value

    def _kind(self, fake: Tensor) -> int:
        if id(fake) not in self._kinds:
            geometry = self._describe((*fake.shape, *fake.stride(), fake.storage_offset()))
            metadata = (fake.dtype, self.shapes.device_of(fake), fake.is_conj(), fake.is_neg(), geometry)
            self._kinds[id(fake)] = (fake, self._numbering.setdefault(metadata, len(self._numbering)))
        return self._kinds[id(fake)][1]

    def _template(self, result: Any, operands: Sequence[Tensor]) -> Any:
        if result is None:
            return None
        if isinstance(result, (tuple, list)):
            return _Several(type(result), [self._template(item, operands) for item in result])
        if not isinstance(result, Tensor) or result.layout is not torch.strided or result.is_conj() or result.is_neg():
            raise _UnlikeAnyOther
        if id(result) in (given := list(map(id, operands))):
            return _Operand(given.index(id(result)))
        # A size that depends on data is a new symbol each time.
        if result.constant is not None or not all(map(self.inputs.is_backed, scalars_in(result))):  # type: ignore[attr-defined]
            raise _UnlikeAnyOther
        memory = self.memory(result)
        view_of = next((at for at, fake in enumerate(operands) if self.memory(fake) is memory), None)
        meta, device = self.shapes.blank(result), self.shapes.device_of(result)
        return _Blank(meta, device, result.requires_grad, result.is_leaf, view_of)

    def _rebuild(self, template: Any, operands: Sequence[Tensor]) -> Any:
        if type(template) is _Operand:
            return operands[template.position]
        if type(template) is _Several:
            items = [self._rebuild(item, operands) for item in template.items]
            return template.cls(*items) if hasattr(template.cls, "_make") else template.cls(items)
        if template is None:
            return None
        with torch.inference_mode(False):
            fake = self.shapes.from_blank(template.meta, template.device)
            if template.requires_grad:
                with torch.enable_grad():
                    anchor = torch.empty(0, requires_grad=True)
                    fake = fake.requires_grad_() if template.is_leaf else _GiveHistory.apply(anchor, [fake])
        if template.view_of is not None:
            memory = self.memory(operands[template.view_of])
            self._memories[id(fake)], memory.loose = (fake, memory), True
        if (kind := self._kinds.get(id(template))) is None:
            kind = self._kinds[id(template)] = (template.meta, self._kind(fake))
        self._kinds[id(fake)] = (fake, kind[1])
        return fake
