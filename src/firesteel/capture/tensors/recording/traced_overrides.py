"""The torch function modes that the traced program is in, and the blocks in which it has disabled overrides."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from firesteel.capture.interpreter.environment import PendingWrite
from firesteel.capture.interpreter.exits import RunInCPython
from firesteel.capture.interpreter.values import Const, Value, Virtual
from firesteel.capture.tensors.recording.traced_modes import TracedModes
from firesteel.torch_api import overrides


class TracedOverrides:
    def __init__(self, modes: TracedModes) -> None:
        self._modes = modes
        self._env = modes.env
        self._changes: list[tuple[bool, Value, PendingWrite]] = []  # pushes and pops that nothing has undone
        self.blocks: list[Virtual] = []  # the `DisableTorchFunction` and its kin that are entered

    @cached_property
    def stack(self) -> list[Value]:
        """The user's modes, outermost first."""
        env, read = self._env, overrides.modes_set_aside
        return [
            env.known(read()[at], env.refer_to(read).call().item(at)) for at in range(self._modes.function_mode_count)
        ]

    @property
    def subclasses_are_enabled(self) -> bool:
        return not self.blocks and bool(self._modes.initial(overrides.subclasses_are_enabled))

    @property
    def are_disabled(self) -> bool:
        is_in_block = any(block.cls is overrides.overrides_disabled for block in self.blocks)
        return is_in_block or bool(self._modes.initial(overrides.overrides_are_disabled))

    @property
    def has_mode(self) -> bool:
        return bool(self.stack) and not self.are_disabled

    @contextmanager
    def disabled(self) -> Iterator[None]:
        self.blocks.append(Virtual(overrides.overrides_disabled))
        try:
            yield
        finally:
            self.blocks.pop()

    def push(self, mode: Value) -> None:
        self.stack.append(mode)
        self._change(mode, is_push=True)

    def pop(self) -> Value:
        if not self.stack:
            raise RunInCPython
        mode = self.stack.pop()
        self._change(mode, is_push=False)
        return mode

    def _change(self, mode: Value, *, is_push: bool) -> None:
        """Have the segment change the real stack, unless this undoes the last change."""
        env = self._env
        if self._changes and self._changes[-1][:2] == (not is_push, mode):
            env.writes.remove(self._changes.pop()[2])
            return
        if is_push:
            push = overrides.enter_mode if self._modes.function_mode_count else overrides.push_mode
            env.write("{}({})", Const(push), mode)
        else:
            env.write("{}()", Const(overrides.leave_mode))
        self._changes.append((is_push, mode, env.writes[-1]))
