"""The state of torch's random generators, and ways to repeat draws that no other thread can notice.

A generator is shared by all threads. Setting it back would have another thread draw the same numbers twice, so code
that runs again draws from private generators that start where the shared ones stood.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Generator, Tensor

from firesteel.process.shield import is_only_thread
from firesteel.support.interrupts import suppress
from firesteel.torch_api import operators
from firesteel.torch_api.dispatch_modes import CPU, Observer
from firesteel.torch_api.operators import Operator
from firesteel.torch_api.unsafe import address_of

# A device stands for its default generator, and an int for a graph's input at that position.
Stream: TypeAlias = torch.device | Generator | int


class _Private(threading.local):
    generators: dict[Generator, Generator] | None = None  # by the shared ones that they stand for


_private = _Private()


def default_streams() -> list[Stream]:
    """Return the CPU's stream, and those of the GPUs once they are in use."""
    return [torch.default_generator, *torch.cuda.default_generators]


def generators_among(inputs: Iterable[object]) -> list[Stream]:
    return [at for at, each in enumerate(inputs) if isinstance(each, Generator)]


def shared_generator(stream: torch.device | Generator) -> Generator:
    if not isinstance(stream, torch.device):  # a failing test for `Generator` would call its metaclass
        return stream
    if stream.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(stream)
    module.init()
    return module.default_generators[module.current_device() if stream.index is None else stream.index]


def generator_in_use(stream: torch.device | Generator) -> Generator:
    """Return the generator that this thread now draws from."""
    shared = shared_generator(stream)
    return _private.generators.get(shared, shared) if _private.generators else shared


class RandomState:
    """A snapshot of some random streams, as this thread sees them."""

    __slots__ = ("_states",)

    def __init__(self, streams: Iterable[Stream], inputs: Sequence[Any] = ()) -> None:
        shared = [inputs[each] if isinstance(each, int) else shared_generator(each) for each in streams]
        self._states: dict[Generator, Tensor] = {each: generator_in_use(each).get_state() for each in shared}

    @staticmethod
    def of(states: Mapping[torch.device, Tensor]) -> RandomState:
        """Return the snapshot in which the devices' generators have these states."""
        snapshot = RandomState(())
        snapshot._states = {shared_generator(device): state for device, state in states.items()}
        return snapshot

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RandomState) and all(map(torch.equal, self._states.values(), other._states.values()))

    def now(self) -> RandomState:
        return RandomState(self._states)

    def moved(self) -> RandomState:
        """Return the current state of just those streams that have been drawn from since."""
        present = self.now()._states
        return RandomState(each for each, state in self._states.items() if not torch.equal(state, present[each]))

    @property
    def can_be_replayed(self) -> bool:
        """Whether `replayed` is safe. Some of a GPU's kernels take no generator, so there it borrows the shared one."""
        return is_only_thread() or all(each.device.type == "cpu" for each in self._states)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        """Have this thread draw the numbers that followed this state, and leave the shared generators alone."""
        if not self._states:
            yield
            return
        outer = _private.generators
        own = {each: Generator(each.device).set_state(state) for each, state in self._states.items()}
        try:
            _private.generators = (outer or {}) | own
            with _PrivateDraws(own):
                yield
        finally:
            _private.generators = outer

    def skip_to(self) -> None:
        """Bring this thread's private generators to this state. The shared ones have passed it already."""
        for shared, state in self._states.items():
            if (generator := generator_in_use(shared)) is not shared:
                generator.set_state(state)

    def take_back(self, fail_again: Callable[[], object]) -> None:
        """Undo the draws of a call that started here and failed, if they are the only ones that have been made since.

        With other threads about, that is found out by repeating the call's draws. If another thread has drawn too, the
        order of draws is a matter of chance, and no program can count on it.
        """
        if _private.generators or self == self.now() or not self.can_be_replayed:
            return
        if not is_only_thread():
            with self.replayed():
                with suppress(Exception):
                    fail_again()
                ours_alone = self.now()
            if ours_alone != self.now():
                return
        for generator, state in self._states.items():
            generator.set_state(state)


class _PrivateDraws(Observer):
    """A dispatch mode under which random operators draw from private generators."""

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
        of_operands = (each.device for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        device = kwargs.get("device") or next(of_operands, CPU)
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
        # This kernel knows only the shared generator. No other thread exists: see `can_be_replayed`.
        shared = shared_generator(device)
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
