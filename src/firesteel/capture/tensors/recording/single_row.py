"""Lets a graph that is traced for several rows serve one row too, where that is exact.

torch takes a symbolic size to be at least 2, and at 1 it may broadcast, squeeze, raise, or give a view for a copy. So
each operator also gets a *shadow run*, on fakes that have one row. The batch size may be 1 if the two runs agree.
A call that has one row is traced as if it had two, and starts again with a static size if they do not.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from firesteel.capture.interpreter.exits import Restart, RetraceState
from firesteel.capture.tensors.recording.call_cache import AliasSet, CallCache
from firesteel.capture.tensors.recording.recorded_ops import RecordedOp, scalars_in
from firesteel.report.logs import log
from firesteel.support.interrupts import synchronous
from firesteel.support.tested import Shortcut, is_tested
from firesteel.support.trees import leaves, map_leaves
from firesteel.torch_api.autograd import with_history
from firesteel.torch_api.fakes.inference import InputFakes
from firesteel.torch_api.fakes.one_or_more import OneOrMore
from firesteel.torch_api.symbolic import SYMBOLIC, depends_on_data, expression, statically_known_true
from firesteel.torch_api.tracing import storage_key

# Apart from views, only these may give a result whose layout differs for one row. A random draw, say, would follow it.
_INDIFFERENT = re.compile(r"_*[ri]?(add|sub|mul|div|truediv|neg)_*|to|float|type_as")
_INDEXING = re.compile(r"_*([gs]etitem|select)_*")
Strides = tuple[Any, ...]


class _Difference(NamedTuple):
    """How a result differs for one row, in ways that nothing need notice."""

    strides: Strides | None = None
    is_loose: bool = False  # its elements lie elsewhere; otherwise only the strides of its axes of size 1 differ
    views: int | None = None  # the position of the operand that it is a view of, in one run and not in the other


class _Shadow(NamedTuple):
    operands: list[Tensor]
    result: Any


class _DisagreesError(Exception):
    """The program could tell the two runs apart."""


class SingleRow:
    def __init__(self, fakes: InputFakes, cache: CallCache, retrace: RetraceState) -> None:
        self._fakes, self._cache, self._retrace = fakes, cache, retrace
        self._size: int | None = None  # the rows of the first input. Those with as many are taken for one batch
        self._sizes: OneOrMore | None = None  # None before the first of them, and once one row is ruled out
        self._differing: dict[int, tuple[Tensor, _Difference]] = {}  # by id; the fake is held so that it stays unique
        self._copies: set[AliasSet] = set()  # memory that is another tensor's in only one of the runs
        self._originals: set[AliasSet] = set()  # and that of those others
        self._verdicts: dict[Hashable, list[_Difference]] = {}

    @property
    def is_possible(self) -> bool:
        return self._sizes is not None

    @property
    def is_present(self) -> bool:
        """Whether the call that is being traced has one row, although its symbols say two."""
        return self._size == 1 and self.is_possible

    def size_symbol(self, rows: int) -> Any:
        """Make the symbol for an input's leading size, or return None if that is not the batch's."""
        options = self._retrace.options
        if callable(options.backend) or options.passes:  # the user's code may take each symbol to be at least 2
            return None
        if not is_tested(Shortcut.ONE_ROW):
            return None
        if self._size is None and not self._retrace.needs_static_row:
            self._size, self._sizes = rows, OneOrMore(self._fakes.env)
        if self._sizes is None or rows != self._size:
            return None
        return self._sizes.add(self._fakes.size(max(rows, 2)))

    def rule_out(self, reason: str) -> None:
        if self._sizes is None:
            return
        log("recompiles_verbose", lambda: f"One row needs other code than several do, since {reason}.")
        if self.is_present:
            self._retrace.needs_static_row = True
            self._retrace.restart()
        self._sizes.withdraw()
        self._sizes = None

    def present_value(self, scalar: Any) -> Any:
        """Return the scalar, with 1 for the batch size if that is what the traced call has."""
        return self._sizes.at_one(scalar) if self._sizes and self.is_present else scalar

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Let torch assume several rows without a guard, where a shadow run answers for the outcome."""
        if self._sizes is None:
            yield
        else:
            with self._sizes.unwatched():
                yield

    def assumptions(self) -> list[Any]:
        """List the relations that must be guarded, beyond torch's own, because the batch size may be 1."""
        return self._sizes.relations() if self._sizes else []

    # Shadow runs

    @contextmanager
    def shadowing(
        self, name: str, run: Callable[..., Any], call: tuple[Any, Any], operands: Sequence[Tensor], *context: Hashable
    ) -> Iterator[list[Any]]:
        """Enclose an operator's run on fakes, whose result is to be appended to the list."""
        results: list[Any] = []
        if not self._concerns(call):
            yield results
            return
        if name == "scaled_dot_product_attention" and self._has_one_query(operands[0]):
            self.rule_out("attention has a faster kernel for one query")
            yield results
            return
        if _INDEXING.fullmatch(name) and self._counts_rows(call):  # its shadow run would confine that number to 0
            self.rule_out("a number that changes picks a row")
            yield results
            return
        noted = list(map(self._difference_of, operands))
        key = self._cache.key(*call, operands, *context, *(str(each.strides) for each in noted))
        shadow = None if key in self._verdicts else self._run(name, run, call, operands)  # first: `t_` changes a fake
        try:
            with self.unwatched():
                yield results
        except Restart:
            raise
        except synchronous(Exception):
            if self.is_present:  # it may only be that two rows do not fit
                self.rule_out(f"`{name}` takes no more than one")
            raise
        if self._sizes is None:
            return
        made = list(leaves(results))
        try:
            if name.startswith("as_strided") and any(each.is_loose for each in noted):
                raise _DisagreesError
            verdict = self._verdicts[key] if shadow is None else self._compare(name, made, operands, shadow)
        except _DisagreesError:
            return self.rule_out(f"`{name}` treats a size of 1 apart")
        if key is not None:
            self._verdicts[key] = verdict
        for fake, difference in zip(made, verdict):
            self._note(fake, difference, operands)

    def _concerns(self, call: object) -> bool:
        if self._sizes is None:
            return False
        given = list(leaves(call))
        scalars = (scalar for each in given for scalar in scalars_in(each))
        return any(map(self._sizes.occurs_in, scalars)) or any(id(each) in self._differing for each in given)

    def _counts_rows(self, call: object) -> bool:
        assert self._sizes is not None
        return any(map(self._sizes.bounds, leaves(call, torch.SymInt)))

    def _has_one_query(self, query: Tensor) -> bool:
        assert self._sizes is not None
        return any(type(size) is not int and _equal(self._sizes.at_one(size), 1) for size in query.shape[-2:-1])

    def _run(self, name: str, run: Callable[..., Any], call: Any, operands: Sequence[Tensor]) -> _Shadow | None:
        assert self._sizes is not None
        at_one, twins = self._sizes.at_one, dict[int, Tensor]()

        def twin(given: Any) -> Any:
            if not isinstance(given, Tensor):
                return at_one(given)
            if id(given) not in twins:
                twins[id(given)] = self._twin(given)
            return twins[id(given)]

        try:
            with self.unwatched():
                args, kwargs = map_leaves(twin, call, (Tensor, *SYMBOLIC))
                return _Shadow(list(map(twin, operands)), run(args, kwargs))
        except synchronous(Exception):
            pass
        self.rule_out(f"`{name}` would raise or warn")
        return None

    def _twin(self, fake: Any) -> Tensor:
        assert self._sizes is not None
        if fake.constant is not None:
            return fake  # type: ignore[no-any-return]
        own = self._difference_of(fake).strides
        sizes, strides = (list(map(self._sizes.at_one, each)) for each in (fake.shape, own or fake.stride()))
        with torch.inference_mode(False):
            twin = self._fakes.tensor(sizes, strides, fake.dtype, fake.device)
            return with_history(twin.requires_grad_()) if fake.requires_grad else twin

    def _compare(self, name: str, made: list[Any], operands: Sequence[Tensor], shadow: _Shadow) -> list[_Difference]:
        twins = list(leaves([shadow.result]))
        if len(made) != len(twins):
            raise _DisagreesError
        return [self._difference(name, *pair, operands, shadow) for pair in zip(made, twins)]

    def _difference(self, name: str, fake: Any, twin: Any, operands: Sequence[Tensor], shadow: _Shadow) -> _Difference:
        assert self._sizes is not None
        at_one = self._sizes.at_one
        if not (isinstance(fake, Tensor) and isinstance(twin, Tensor)):
            if isinstance(fake, SYMBOLIC) and depends_on_data(fake) and type(twin) is type(fake):
                return _Difference()
            if isinstance(fake, Tensor) or isinstance(twin, Tensor) or not _equal(at_one(fake), twin):
                raise _DisagreesError
            return _Difference()
        sizes, strides = list(map(at_one, fake.shape)), list(map(at_one, fake.stride()))
        is_emptied = any(_equal(size, 0) and not _equal(several, 0) for size, several in zip(sizes, fake.shape))
        if fake.dtype != twin.dtype or fake.ndim != twin.ndim or not all(map(_equal, sizes, twin.shape)) or is_emptied:
            raise _DisagreesError
        if [fake is each for each in operands] != [twin is each for each in shadow.operands]:
            raise _DisagreesError
        aliases = self._cache.aliases
        is_view = [storage_key(twin) == storage_key(each) for each in shadow.operands]
        own = next((at for at, each in enumerate(operands) if aliases(each) is aliases(fake)), None)
        views = None if (own is not None) == any(is_view) else is_view.index(True) if own is None else own
        if own is not None and is_view[own] and not self._starts_alike(fake, twin, operands[own]):
            raise _DisagreesError
        same = list(map(_equal, strides, twin.stride()))
        is_loose = not all(is_same or _equal(size, 1) for is_same, size in zip(same, sizes))
        if is_loose and not any(is_view) and not _INDIFFERENT.fullmatch(name):
            raise _DisagreesError
        return _Difference(None if all(same) else twin.stride(), is_loose, views)

    def _starts_alike(self, view: Tensor, twin: Tensor, base: Tensor) -> bool:
        """Compare the offsets of the two runs' views. An index such as `len(x) - 2` wraps around only for one row."""
        assert self._sizes is not None
        if view is base or view.itemsize != base.itemsize or self._difference_of(base).is_loose:
            return True
        offset = view.storage_offset() - base.storage_offset()
        if isinstance(offset, SYMBOLIC) and depends_on_data(offset):
            return True
        return _equal(self._sizes.at_one(offset), twin.storage_offset())

    def _difference_of(self, fake: Tensor) -> _Difference:
        return self._differing[id(fake)][1] if id(fake) in self._differing else _Difference()

    def _note(self, fake: Any, difference: _Difference, operands: Sequence[Tensor]) -> None:
        self._differing.pop(id(fake), None)
        if difference.strides is not None:
            self._differing[id(fake)] = fake, difference
        if difference.views is not None:
            self._copies.add(self._cache.aliases(fake))
            self._originals.add(self._cache.aliases(operands[difference.views]))

    # What the program may see

    def require_same_layout(self, fake: Any, reader: str) -> None:
        if id(fake) in self._differing or (isinstance(fake, Tensor) and self._cache.aliases(fake) in self._copies):
            self.rule_out(f"{reader} would be laid out otherwise")

    def settle(self, ops: Sequence[RecordedOp], results: Sequence[RecordedOp]) -> None:
        """Rule one row out unless the differences stay inside the finished graph."""
        if self._sizes is None:
            return
        for op in results:
            self.require_same_layout(op.example, "a result")
        if any(each.writes for each in self._copies | self._originals):
            self.rule_out("a tensor that is written would be a view, and not a copy")
        if self._copies or any(difference.is_loose for _, difference in self._differing.values()):
            # A shadow run does not follow a tensor into a body, or into the user's backward.
            if any(isinstance(each, (fx.GraphModule, type)) for op in ops for each in op.args):
                self.rule_out("a loop, a branch or a custom function might see another layout")
        if self._sizes and not self._sizes.can_be_one():
            self.rule_out("the batch size is tied to another size, or is known to be larger")

    def require_guards_to_hold(self, values: dict[Any, Any]) -> None:
        """Start again if the traced call would fail a guard that two rows pass. `values` has each input's symbol."""
        if self.is_present:
            relations = [*self._fakes.assumptions(), *self.assumptions()]
            if not all(each.xreplace(values) for each in relations if each.free_symbols <= values.keys()):
                self.rule_out("it is broadcast, or a branch depends on it")


def _equal(a: Any, b: Any) -> bool:
    if not (isinstance(a, SYMBOLIC) or isinstance(b, SYMBOLIC)):
        return bool(a == b)
    forms = [expression(each) if isinstance(each, SYMBOLIC) else each for each in (a, b)]
    return bool(forms[0] == forms[1]) or statically_known_true(a == b)
