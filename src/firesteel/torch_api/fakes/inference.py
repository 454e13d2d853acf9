"""Each stage's interface to shape inference: `InputFakes` for capture, and `Fakes` for the graph stage."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch._guards import Source
from torch.utils._python_dispatch import _pop_mode_temporarily

from firesteel.torch_api.fakes.mode import (
    FakeMode,
    activated,
    loop_index,
    meta_of,
    replica,
    unbacked_symbol,
    with_lazy_flags,
    wrap,
)
from firesteel.torch_api.fakes.shape_cache import ShapeCache, UncacheableError
from firesteel.torch_api.symbolic import MAY_BE_ONE, SYMBOLIC, python_type
from firesteel.torch_api.tracing import has_symbolic_geometry, is_fake


class Fakes:
    """The graph stage's fake tensors and symbols. It calls ATen operators on fakes that never change.

    Results are cached. Equal results then share a fake storage, which therefore says nothing about aliasing.
    """

    def __init__(self, examples: list[Any]) -> None:
        scalars = [each for each in examples if isinstance(each, SYMBOLIC)]
        mode = next((each.fake_mode for each in examples if is_fake(each)), None)
        self.mode = mode or FakeMode(scalars[0].node.shape_env if scalars else None)
        self.symbolic = bool(scalars)
        self._cache = ShapeCache[Any]()
        self._blanks: dict[object, Any] = {}  # by their metadata, which most of a deep model's weights share
        self.assumed: list[Any] = []  # all that `new_checks` has returned
        self._checks_seen = {id(check) for check in self._checks()}
        self._check_count = self.symbols.num_deferred_runtime_asserts if self.symbols else 0

    @property
    def symbols(self) -> Any:
        """The `ShapeEnv`, or None until the first symbol is needed."""
        return vars(self.mode).get("shape_env")

    def active(self) -> AbstractContextManager[None]:
        return activated(self.mode, symbolic=self.symbolic)

    def unobserved(self) -> AbstractContextManager[Any]:
        """Return a context that hides calls from the innermost Observer."""
        return _pop_mode_temporarily()

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        """Make a fake with the tensor's sizes, strides and dtype, and no history."""
        geometry, options = (tensor.shape, tensor.stride()), {"dtype": tensor.dtype, "device": tensor.device}
        if has_symbolic_geometry(tensor):
            return self.alias(self.run(torch.ops.aten.empty_strided.default, geometry, options))
        if (key := (*geometry, *options.values(), torch.is_inference_mode_enabled())) not in self._blanks:
            self._blanks[key] = self.run(torch.ops.aten.empty_strided.default, geometry, options)
        fake: Any = self.alias(self._blanks[key])
        fake.firesteel_meta = self._blanks[key].firesteel_meta
        return cast(torch.Tensor, fake)

    def input_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """Do as `like`, and keep a lazy conjugation or negation."""
        fake = self.like(tensor)
        if tensor.is_conj() or tensor.is_neg():
            vars(fake).pop("firesteel_meta", None)  # which has neither
        return with_lazy_flags(fake, tensor)

    def alias(self, tensor: Any) -> torch.Tensor:
        """Make a fake with no history for the same elements as `tensor`, whose metadata must never change."""
        if (meta := getattr(tensor, "firesteel_meta", None)) is None:
            if tensor.layout != torch.strided:
                raise NotImplementedError("a tensor is not plain and dense")
            meta = tensor.firesteel_meta = meta_of(tensor)
        return replica(self.mode, meta, tensor.fake_device)

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Infer the result of a call. The caller must never change the fakes."""
        key = self._cache.key(args, kwargs, op, torch.is_inference_mode_enabled())
        if (result := self._cache.get(key)) is not None:
            return self._copy_of(result)
        result = op(*args, **kwargs)
        if key is not None and op.namespace == "aten":
            with suppress(UncacheableError):  # a size that depends on data is a new symbol each time
                for fake in result if isinstance(result, (tuple, list)) else [result]:
                    if fake is not None:
                        self._cache.pin(fake)
                self._cache.store(key, result)
        return result

    def _copy_of(self, result: Any) -> Any:
        """Each value needs a fake of its own, since torch notes on it the symbols for `item` and `nonzero`."""
        if not is_fake(result):
            return result and type(result)(map(self._copy_of, result))
        fake: Any = self.alias(result)
        fake.firesteel_meta = result.firesteel_meta
        self._cache.pin(fake, self._cache.pin(result))
        return fake

    def unknown(self, example: Any) -> Any:
        """Make an unbacked symbol of the same type as a symbolic scalar."""
        return unbacked_symbol(self.symbols, python_type(example))

    def unknown_size(self) -> Any:
        size = unbacked_symbol(self.mode.shape_env, int)
        torch._check(size >= 0)
        self.new_checks()  # a size cannot fail that one
        return size

    def loop_index(self, count: Any) -> Any:
        self.symbolic = True
        index = loop_index(self.mode.shape_env, count)
        self.new_checks()
        return index

    def new_checks(self) -> list[Any]:
        """Return the conditions assumed since the last call, which must be checked at run time."""
        if not self.symbols or self.symbols.num_deferred_runtime_asserts == self._check_count:
            return []
        self._check_count = self.symbols.num_deferred_runtime_asserts
        fresh = [check for check in self._checks() if id(check) not in self._checks_seen]
        self._checks_seen.update(map(id, fresh))
        self.assumed += (conditions := [check.expr for check in fresh])
        return conditions

    def scalar(self, expression: Any) -> Any:
        """Wrap a sympy expression as a symbolic scalar."""
        from torch.fx.experimental.sym_node import SymNode

        if expression.is_Relational or expression.is_Boolean and not expression.is_Symbol:
            return torch.SymBool(SymNode(expression, self.symbols, bool, None))
        wrapper, cls = (torch.SymInt, int) if expression.is_integer else (torch.SymFloat, float)
        return wrapper(SymNode(expression, self.symbols, cls, None))

    def _checks(self) -> Iterator[Any]:
        return itertools.chain(*self.symbols.deferred_runtime_asserts.values() if self.symbols else ())


@dataclass(frozen=True)
class _Name(Source):
    text: str

    @property
    def _name_template(self) -> str:
        return self.text


class InputFakes:
    """One capture's fake mode and size symbols."""

    def __init__(self) -> None:
        self.mode = FakeMode()
        self._names = (_Name(f"input{number}") for number in itertools.count(1))

    @property
    def env(self) -> Any:
        return self.mode.shape_env

    def size(self, hint: int) -> Any:
        """Make a symbol for a size of at least 2."""
        return self._scalar(self.env.create_symbol, hint)

    def number(self, hint: float) -> Any:
        """Make a symbol for any int, or any float."""
        return self._scalar(self.env.create_unspecified_symbol, hint)

    def index(self) -> Any:
        """Make a symbol for the index of a loop, in its first turn."""
        index = self.number(0)
        torch._check(index >= 0)
        return index

    def _scalar(self, create_symbol: Any, hint: float) -> Any:
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        node = self.env.create_symintnode if type(hint) is int else self.env.create_symfloatnode
        return node(create_symbol(hint, next(self._names), DimDynamic.DYNAMIC), hint=hint)

    def tensor(self, sizes: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if all(type(number) is int for number in (*sizes, *strides)):
            return wrap(self.mode, torch.empty_strided(sizes, strides, dtype=dtype, device="meta"), device)
        with activated(self.mode, symbolic=True):
            return torch.empty_strided(sizes, strides, dtype=dtype, device=device)

    def assumptions(self) -> list[Any]:
        """List the relations between symbols that operations have relied on, in order."""
        return [guard.expr for guard in self.env.guards] if self.mode.has_symbols else []

    def holds(self, relation: Any) -> bool:
        """Tell whether a relation is true of the traced call, and assume so from now on."""
        return bool(self.env.evaluate_expr(relation))

    def bounds(self, symbol: Any) -> tuple[int | None, int | None]:
        limits = self.env.var_to_range[symbol]
        lower, upper = (int(limit) if limit.is_Integer else None for limit in (limits.lower, limits.upper))
        return 1 if lower == 2 and symbol in getattr(self.env, MAY_BE_ONE, ()) else lower, upper
