"""The disk cache: plain values under a key, shared between processes. Every fault of it costs only a miss.

Start at `store`. Segments, object code and tuning results are all kept through it.
"""

from firesteel.cache.codec import UnportableError, WrongSecretError, seal, unseal
from firesteel.cache.store import discard, enabled, get, put, variants

__all__ = ["UnportableError", "WrongSecretError", "discard", "enabled", "get", "put", "seal", "unseal", "variants"]
