"""Encrypts a plain value under a secret, so that it tells no more than a digest of that secret would.

The standard library has no cipher. SHAKE-128 of the secret and a random nonce serves as the key stream, and its first
bytes show whether a secret is the right one. Damage is found by the entry's checksum, before anything is unsealed.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import zlib
from typing import Any

from firesteel.cache import codec

NONCE_BYTES = PROOF_BYTES = 16


class WrongSecretError(Exception):
    """The value was sealed under another secret."""


def seal(value: object, secret: bytes) -> bytes:
    text, blobs = codec.encode(value)
    lengths = json.dumps([len(part) for part in (text, *blobs)]).encode()
    nonce = os.urandom(NONCE_BYTES)
    packed = zlib.compress(b"".join([lengths, b"\n", text, *blobs]), level=1)  # unpacking is quicker than unmasking
    return nonce + _masked(bytes(PROOF_BYTES) + packed, nonce + secret)


def unseal(sealed: bytes, secret: bytes) -> Any:
    key, content = sealed[:NONCE_BYTES] + secret, sealed[NONCE_BYTES:]
    if any(_masked(content[:PROOF_BYTES], key)):
        raise WrongSecretError
    stream = io.BytesIO(zlib.decompress(_masked(content, key)[PROOF_BYTES:]))
    text, *blobs = [stream.read(length) for length in json.loads(stream.readline())]
    return codec.decode(text, blobs)


def _masked(data: bytes, key: bytes) -> bytes:
    mask = hashlib.shake_128(key).digest(len(data))
    return (int.from_bytes(data, "little") ^ int.from_bytes(mask, "little")).to_bytes(len(data), "little")
