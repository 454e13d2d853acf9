"""Makes the fake tensors and symbols for a captured graph's inputs. The first symbol imports sympy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch._guards import Source

from firesteel.torch_api.fakes.mode import FakeMode, activated, wrap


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
        self._made = 0

    @property
    def env(self) -> Any:
        return self.mode.shape_env

    def size(self, hint: int) -> Any:
        """Make a symbol for a size of at least 2."""
        symbol = self.env.create_symbol(hint, self._name(), _dynamic())
        return self.env.create_symintnode(symbol, hint=hint)

    def number(self, hint: float) -> Any:
        """Make a symbol for any int, or any float."""
        symbol = self.env.create_unspecified_symbol(hint, self._name(), _dynamic())
        node = self.env.create_symintnode if type(hint) is int else self.env.create_symfloatnode
        return node(symbol, hint=hint)

    def tensor(self, sizes: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if all(type(number) is int for number in (*sizes, *strides)):
            meta = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
            return wrap(self.mode, meta, device)
        with activated(self.mode, symbolic=True):
            return torch.empty_strided(sizes, strides, dtype=dtype, device=device)

    def assumptions(self) -> list[Any]:
        """List the relations between symbols that operations have relied on, in order."""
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
