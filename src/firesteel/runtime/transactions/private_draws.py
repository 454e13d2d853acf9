"""A dispatch mode under which random operators draw from private generators."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Generator, Tensor

from firesteel.runtime.transactions.random_streams import shared_generator
from firesteel.torch_api import operators
from firesteel.torch_api.dispatch_modes import Observer
from firesteel.torch_api.operators import Operator
from firesteel.torch_api.unsafe import address_of


class PrivateDraws(Observer):
    def __init__(self, generators: Mapping[Generator, Generator]) -> None:
        super().__init__()
        # By the addresses of the shared ones that they stand for, since torch hands a mode new wrappers of those.
        self._generators = {address_of(shared): private for shared, private in generators.items()}

    def observe(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operators.is_composite(op):
            with self:
                return operators.expand_composite(op, args, kwargs, symbolic=False)
        if torch.Tag.nondeterministic_seeded not in op.tags or op.namespace != "aten":
            return op(*args, **kwargs)
        device = _device_of(args, kwargs)
        if device.type == "meta":
            return op(*args, **kwargs)
        names = [parameter.name for parameter in operators.parameters(op)]
        if "generator" in names:
            named = dict(zip(names, args)) | kwargs
            given = named.get("generator") or shared_generator(device)
            named["generator"] = self._generators.get(address_of(given), given)
            return op(*[named.pop(name) for name in names[: len(args)]], **named)
        if device.type == "cpu":  # the kernel calls an operator that does take one
            with self:
                return operators.call_cpu_kernel(op, args, kwargs)
        return self._borrowing(shared_generator(device), op, args, kwargs)

    def _borrowing(self, shared: Generator, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a kernel that knows only the shared generator. No other thread exists: see `can_be_replayed`."""
        private = self._generators.get(address_of(shared))
        if private is None:
            return op(*args, **kwargs)
        present = shared.get_state()
        try:
            shared.set_state(private.get_state())
            return op(*args, **kwargs)
        finally:
            private.set_state(shared.get_state())
            shared.set_state(present)


def _device_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device:
    of_operands = (each.device for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
    return kwargs.get("device") or next(of_operands, torch.device("cpu"))
