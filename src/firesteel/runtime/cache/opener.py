"""Finds the secret that a stored segment is sealed under: the private values that it was specialised on.

A trace depends on its environment only through its guards. So all that it made of a string or a list, be that a
key, a message, a tensor or a literal in a kernel, is safe under a secret that is made of what those guards compared
with. An opener is the slice of the guards that reaches these values. Where a guard compares, the opener *learns*.
"""

from __future__ import annotations

import hashlib
import marshal
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from firesteel import cache
from firesteel.runtime.segment import Segment


class Opener(NamedTuple):
    segment: Segment  # it has guards, and no body
    literals: dict[int, bytes]  # see `Learner`
    secret: bytes


class Learner:
    """Digests private values into a secret, one by one.

    The path to a later value may hold a key that was made of earlier ones. So the opener names its literals, and
    `literals` has the code that defines them, by the count of the values that it is sealed under.
    """

    def __init__(self, literals: Mapping[int, bytes], namespace: dict[str, Any]) -> None:
        self._literals = literals
        self._namespace = namespace
        self._digest = hashlib.blake2b()
        self.learned: list[object] = []
        self.confirmed = 0  # how many are known to be those that the segment was compiled for
        namespace.update(learns=self.learns, learned=self.learned)

    @property
    def secret(self) -> bytes:
        return self._digest.digest()

    def learns(self, value: object) -> bool:
        self.learned.append(value)
        self._digest.update(content_of(value))
        if (sealed := self._literals.get(len(self.learned))) is not None:
            try:
                exec(marshal.loads(cache.unseal(sealed, self.secret)), self._namespace)
            except cache.WrongSecretError:
                return False
            self.confirmed = len(self.learned)
        return True


def content_of(value: Any) -> bytes:
    """Return the text and the numbers in a value, which may be none. None of the user's code runs."""
    cls = type(value)
    if cls in (str, bytes, int, float, complex):
        return marshal.dumps(value, 2)  # later formats tell of interning and of reference counts
    if cls is tuple:
        return b"".join(map(content_of, value))
    if cls is re.Pattern:
        return content_of(value.pattern)
    return content_of(value.item()) if cls.__module__ == "numpy" and getattr(value, "ndim", None) == 0 else b""
