"""Caches what torch-level calls gave on fakes, and tracks which fakes alias one another.

A cache hit gives a *replica*: a fake with the right sizes, strides, dtype and `requires_grad`, but torch does not know
which tensor it is a view of. That matters only when such memory is written, and the trace then restarts uncached.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from firesteel.capture.interpreter.exits import Restart, RetraceState
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api.fakes.mode import FakeMode, meta_of, replica
from firesteel.torch_api.fakes.shape_cache import ShapeCache, UncacheableError
from firesteel.torch_api.tracing import forget_data, function_modes_hidden, storage_key


@dataclass(eq=False, slots=True)
class AliasSet:
    """A fake and all its views."""

    root: Tensor
    has_replica: bool = False
    writes: int = 0


class _SameAs(NamedTuple):
    """A cached result that is one of the call's operands."""

    position: int


class _NewTensor(NamedTuple):
    meta: Tensor
    device: torch.device
    number: int  # of its metadata, in the ShapeCache
    requires_grad: bool
    is_leaf: bool
    view_of: int | None  # the position of an operand


class _GiveHistory(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, held: list[Tensor]) -> Tensor:
        return held[0]


class CallCache:
    def __init__(self, mode: FakeMode, retrace: RetraceState) -> None:
        self._mode = mode
        self._retrace = retrace
        # A user's back end sees the fakes, and may ask them about aliasing.
        self.is_enabled = not (retrace.needs_exact_fakes or callable(retrace.options.backend))
        self._results = ShapeCache[Any]()
        self._alias_sets: dict[int, tuple[Tensor, AliasSet]] = {}  # by id; the fake is held so that it stays unique
        self._writes_seen: dict[int, int] = {}

    def aliases(self, fake: Tensor) -> AliasSet:
        if id(fake) not in self._alias_sets:
            self._alias_sets[id(fake)] = fake, AliasSet(fake)
        return self._alias_sets[id(fake)][1]

    def write_counts(self) -> dict[AliasSet, int]:
        """Return how often each alias set has been written so far, if at all."""
        return {each: each.writes for _, each in self._alias_sets.values() if each.writes}

    def key(self, args: Any, kwargs: Any, operands: Sequence[Tensor], *context: Hashable) -> Hashable | None:
        """Return a key for a call on fakes, all of which are in `operands`, or None if it must run."""
        if not self.is_enabled:
            return None
        first_use: dict[int, int] = {}
        uses = [(first_use.setdefault(id(fake), len(first_use)), fake.requires_grad) for fake in operands]
        return self._results.key(args, kwargs, tuple(uses), *context)

    def metadata(self, examples: Sequence[Any]) -> Hashable | None:
        """Return a key that is equal for equal fakes and scalars, or None if one is more than its metadata."""
        return self._results.key(examples, {}, *[getattr(each, "requires_grad", None) for each in examples])

    def __contains__(self, key: Hashable | None) -> bool:
        return key in self._results

    def load(self, key: Hashable, operands: Sequence[Tensor]) -> Any:
        with function_modes_hidden():
            return map_leaves(lambda each: self.rebuild(each, operands), self._results[key], (_SameAs, _NewTensor))

    def pin(self, fake: Tensor, like: Tensor | None = None) -> None:
        """Read an input's metadata once, and not at each of its uses. It may be known to be `like` another's."""
        with suppress(UncacheableError):  # it is lazily conjugated
            self._results.pin(fake, None if like is None else self._results.pin(like))

    def input(self, make: Callable[[], Tensor], *metadata: Any) -> Tensor:
        """Return a new fake with no history. `make` is called only once for equal metadata."""
        if (key := self.key(metadata, {}, ())) is None:
            return make()
        if key not in self._results:
            self._results[key] = self.template(make(), ())
        return self.rebuild(self._results[key], ())

    # Calls that do run

    def before_call(self, operands: Sequence[Tensor]) -> None:
        """Invalidate what torch has memoized: a fake's version misses writes through `.data` or to a replica's base."""
        for fake in operands:
            if (writes := self.aliases(fake).writes) != self._writes_seen.get(id(fake), 0):
                self._writes_seen[id(fake)] = writes
                forget_data(fake)

    def after_call(
        self, key: Hashable | None, result: Any, operands: Sequence[Tensor], written: Sequence[Tensor]
    ) -> None:
        for fake in written:
            self._results.unpin(fake)  # it may have been reshaped
            aliases = self.aliases(fake)
            aliases.writes += 1
            if aliases.has_replica and (fake is not aliases.root or any(each.requires_grad for each in operands)):
                self._restart_uncached()
        for fake in leaves(result, Tensor):
            self._find_base(fake, operands)
        if key is not None and not written:
            with suppress(UncacheableError):
                self._results[key] = self.template(result, operands)

    def after_failure(self, operands: Sequence[Tensor]) -> None:
        """Replicas of one result share a storage, so the operator may wrongly have found them to overlap."""
        storages = {self.aliases(fake): storage_key(fake) for fake in operands}
        if self.is_enabled and len(set(storages.values())) < len(storages):
            self._restart_uncached()

    def _restart_uncached(self) -> NoReturn:
        self._retrace.needs_exact_fakes = True
        raise Restart

    def _find_base(self, result: Tensor, operands: Sequence[Tensor]) -> None:
        if result.layout is not torch.strided or any(result is fake for fake in operands):
            return
        storage = storage_key(result)
        owners = list({self.aliases(fake): None for fake in operands if storage_key(fake) == storage})
        if len(owners) > 1 and self.is_enabled:
            self._restart_uncached()
        if owners:
            self._alias_sets[id(result)] = result, owners[0]

    def template(self, result: Any, operands: Sequence[Tensor]) -> Any:
        """Describe a result, so that `rebuild` can make its replica for other operands."""
        if result is None:
            return None
        if isinstance(result, (tuple, list)):
            return getattr(result, "_make", type(result))([self.template(item, operands) for item in result])
        for position, fake in enumerate(operands):
            if result is fake:
                return _SameAs(position)
        number = self._results.pin(result)  # it raises for all but a fake, and for a size that depends on data
        aliases = self.aliases(result)
        view_of = next((position for position, fake in enumerate(operands) if self.aliases(fake) is aliases), None)
        return _NewTensor(meta_of(result), result.fake_device, number, result.requires_grad, result.is_leaf, view_of)

    def rebuild(self, template: _SameAs | _NewTensor, operands: Sequence[Tensor]) -> Tensor:
        if isinstance(template, _SameAs):
            return operands[template.position]
        with torch.inference_mode(False):
            fake = replica(self._mode, template.meta, template.device)
            if template.requires_grad:
                with torch.enable_grad():
                    anchor = torch.empty(0, requires_grad=True)
                    fake = fake.requires_grad_() if template.is_leaf else _GiveHistory.apply(anchor, [fake])
        if template.view_of is not None:
            aliases = self.aliases(operands[template.view_of])
            aliases.has_replica = True
            self._alias_sets[id(fake)] = fake, aliases
        self._results.pin(fake, template.number)
        return fake
