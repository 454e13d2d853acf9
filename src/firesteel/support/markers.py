"""The sentinels that frames, guards and generated code share."""

import enum


class Marker(enum.Enum):
    NULL = enum.auto()  # an unbound local, an empty cell or field, or the empty callee slot of a call
    MISSING = enum.auto()  # no argument or no result; unlike NULL, a local may hold it
    EXHAUSTED = enum.auto()
