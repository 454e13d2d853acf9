"""Says what a user can change when a guard keeps failing. The first rule that applies is taken."""

from __future__ import annotations

from collections.abc import Callable

from firesteel.guards.kinds import Equals, Guard, HasLength, LongerThan, Pin
from firesteel.guards.sources import LiteralSource, RootSource
from firesteel.options import Options

Rule = tuple[Callable[[Guard, Options], bool], str]


def _compares_with(guard: Guard, *kinds: type) -> bool:
    expected = guard.expectation().value
    return isinstance(expected, LiteralSource) and type(expected.value) in kinds


def _is_of_keywords(guard: Guard) -> bool:
    return isinstance(guard, Equals) and RootSource("kwargs") in guard.subject.operands


_RULES: tuple[Rule, ...] = (
    (
        lambda guard, options: options.dynamic is False and guard.subject.mentions("shape", "stride"),
        "Leave out dynamic=False, or mark that size with firesteel.mark_dynamic",
    ),
    (lambda guard, _: guard.subject.mentions("shape"), "Pad the inputs to a few sizes"),
    (lambda guard, _: guard.subject.mentions("stride"), "Call contiguous() on that input before you pass it"),
    (lambda guard, _: guard.subject.mentions("dtype", "device"), "Convert that input to one dtype and device first"),
    (lambda guard, _: _is_of_keywords(guard), "Pass the same keyword arguments, in the same order, in each call"),
    (lambda guard, _: isinstance(guard, (HasLength, LongerThan)), "Keep its length fixed, or stack it into a tensor"),
    (lambda guard, _: isinstance(guard, Pin), "Pass the same object each time, or compile each one by itself"),
    (
        lambda guard, options: options.dynamic is False and _compares_with(guard, int, float),
        "Leave out dynamic=False, or pass that number as a tensor",
    ),
    (lambda guard, _: _compares_with(guard, int, float), "Pass that number as a tensor, and do not branch on it"),
)
_OTHERWISE = "Work out what depends on it before the call, or in a function under firesteel.disable"


def advice_on(guard: Guard, options: Options) -> str:
    return next((text for applies, text in _RULES if applies(guard, options)), _OTHERWISE)
