"""Reads who may change a file on Windows from its security descriptor, in the self-relative form of [MS-DTYP] 2.4.6."""

from __future__ import annotations

import struct

ALLOWED, DENIED = 0, 1  # the types of entries. The others are rare, and any of them may allow
# To write or append data or add a file, delete a child, delete, change the list or the owner, and the generic two.
RIGHTS_TO_CHANGE = 0x2 | 0x4 | 0x40 | 0x10000 | 0x40000 | 0x80000 | 0x10000000 | 0x40000000


def sid(authority: int, *parts: int) -> bytes:
    """Give the security identifier `S-1-authority-parts`."""
    return bytes([1, len(parts)]) + authority.to_bytes(6) + struct.pack(f"<{len(parts)}I", *parts)


ADMINISTRATORS = {sid(5, 18), sid(5, 32, 544)}  # the system itself, and the group
THE_OWNER = {sid(3, 0), sid(3, 4)}  # whoever creates a file, and whoever owns it


def sid_at(data: bytes, start: int) -> bytes:
    return data[start : start + 8 + 4 * data[start + 1]]


def is_private(descriptor: bytes, user: bytes) -> bool:
    """Whether only `user` and administrators own a file and may change it, or what is later made inside it."""
    owner, access_list = struct.unpack_from("<4xI8xI", descriptor)
    trusted = {user, *ADMINISTRATORS}
    if not owner or not access_list or sid_at(descriptor, owner) not in trusted:  # with no list, anyone may do anything
        return False
    (entries,), at = struct.unpack_from("<4xH", descriptor, access_list), access_list + 8
    for _ in range(entries):
        kind, size, rights = struct.unpack_from("<BxHI", descriptor, at)
        is_for_the_trusted = kind == ALLOWED and sid_at(descriptor, at + 8) in trusted | THE_OWNER
        if kind != DENIED and rights & RIGHTS_TO_CHANGE and not is_for_the_trusted:
            return False
        at += size
    return True
