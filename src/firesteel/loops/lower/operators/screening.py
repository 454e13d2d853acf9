"""The check for values that are left to eager, which fuses as a pointwise operator does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from firesteel.loops.lower.context import Context
from firesteel.loops.lower.rules import lowers
from firesteel.loops.lower.stages import Lazy
from firesteel.loops.lower.terms import Term, checked
from firesteel.runtime.ops.screening import is_clean, screened


@lowers(screened, any_sizes=True)
def screen(cx: Context, result: Lazy, operands: Sequence[Lazy], excused: Lazy | None, **checks: Any) -> Lazy:
    def element(value: Term, excuse: Term | None, *given: Term) -> Term:
        return checked(value.stored_as(result.dtype), is_clean(value, given, excuse, **checks))

    return cx.pointwise(element, result, excused, *operands)
