"""Makes the fake tensors and symbols that stand for a graph's inputs. The first symbol imports sympy."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import Source
from torch._subclasses import fake_tensor

from firesteel.torch_api.fakes.mode import FakeMode, meta_of, wrap

_NO_FAKE_KERNEL = (fake_tensor.UnsupportedOperatorException, fake_tensor.UnsupportedFakeTensorException)
# Kernels in C++ raise a plain RuntimeError for these.
_WANTS_MEMORY = ("data is not allocated", "data pointer")
_SYMBOL_WORDS = ("symbolic", "SymInt", "SymFloat", "SymBool", "SymNode")


def needs_data() -> tuple[type[Exception], ...]:
    """The errors that fakes raise for want of data. Call it in the `except` clause."""
    errors = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
    symbols = sys.modules.get("torch.fx.experimental.symbolic_shapes")
    return errors if symbols is None else (*errors, symbols.GuardOnDataDependentSymNode)


def lacks_fake_kernel(error: Exception) -> bool:
    return isinstance(error, _NO_FAKE_KERNEL) or any(words in str(error) for words in _WANTS_MEMORY)


def refuses_symbols(error: Exception) -> bool:
    return any(word in str(error) for word in _SYMBOL_WORDS)


def is_limit_of_fakes(error: Exception) -> bool:
    """Whether an operator failed only because its operands are fake or symbolic."""
    return isinstance(error, needs_data()) or lacks_fake_kernel(error) or refuses_symbols(error)


@dataclass(frozen=True)
class _Name(Source):
    text: str

    @property
    def _name_template(self) -> str:
        return self.text


class Shapes:
    """One capture's fake mode and size symbols."""

    def __init__(self) -> None:
        self.mode = FakeMode()
        self._made = 0

    @property
    def env(self) -> Any:
        return self.mode.shape_env

    def size(self, hint: int) -> Any:
        """A new symbol for a size of at least 2."""
        symbol = self.env.create_symbol(hint, self._name(), _dynamic())
        return self.env.create_symintnode(symbol, hint=hint)

    def number(self, hint: float) -> Any:
        """A new symbol for any int, or any float."""
        symbol = self.env.create_unspecified_symbol(hint, self._name(), _dynamic())
        node = self.env.create_symintnode if type(hint) is int else self.env.create_symfloatnode
        return node(symbol, hint=hint)

    def unknown(self, cls: type) -> Any:
        """A new symbol for an int, float or bool that depends on data."""
        with self.env.ignore_fresh_unbacked_symbols():
            return getattr(self.env, f"create_unbacked_sym{cls.__name__}")()

    def tensor(self, sizes: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if all(type(number) is int for number in (*sizes, *strides)):
            meta = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
            return wrap(self.mode, meta, device)
        with self.active(symbolic=True):
            return torch.empty_strided(sizes, strides, dtype=dtype, device=device)

    def blank(self, fake: torch.Tensor) -> torch.Tensor:
        """A meta tensor with the fake's geometry, which later changes to the fake leave alone."""
        return meta_of(fake)

    def from_blank(self, meta: torch.Tensor, device: torch.device) -> torch.Tensor:
        # Below this key, the new tensor gets a version counter of its own.
        with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
            return wrap(self.mode, meta, device)

    def device_of(self, fake: Any) -> torch.device:
        """As `fake.device`, without a trip through the dispatcher."""
        device: torch.device = fake.fake_device
        return device

    @contextmanager
    def active(self, *, symbolic: bool) -> Iterator[None]:
        with self.mode:
            if symbolic:
                with enable_python_dispatcher():
                    yield
            else:
                yield

    def assumptions(self) -> list[Any]:
        """Every relation between symbols that some operation has relied on, in order."""
        return [guard.expr for guard in self.env.guards] if self.mode.has_symbols else []

    def bounds(self, symbol: Any) -> tuple[int | None, int | None]:
        limits = self.env.var_to_range[symbol]
        lower, upper = (int(limit) if limit.is_Integer else None for limit in (limits.lower, limits.upper))
        return lower, upper

    def _name(self) -> Source:
        self._made += 1
        return _Name(f"input{self._made}")


def _dynamic() -> Any:
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    return DimDynamic.DYNAMIC
