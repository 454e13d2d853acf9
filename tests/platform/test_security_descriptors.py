"""Which of Windows' access control lists leave a cache to its owner."""

import struct

import pytest

from firesteel.platform.security_descriptors import ALLOWED, DENIED, is_private, sid

ME, OTHER = sid(5, 21, 7, 8, 9, 1001), sid(5, 21, 7, 8, 9, 1002)
SYSTEM, ADMINISTRATORS, OWNER_RIGHTS = sid(5, 18), sid(5, 32, 544), sid(3, 4)
EVERYONE, USERS, SIGNED_IN = sid(1, 0), sid(5, 32, 545), sid(5, 11)
FULL, MODIFY, READ = 0x1F01FF, 0x1301BF, 0x1200A9
ALLOWED_BY_CALLBACK = 9


def descriptor(owner, entries):
    body = b"".join(struct.pack("<BxHI", kind, 8 + len(who), rights) + who for kind, who, rights in entries or [])
    access_list = b"" if entries is None else struct.pack("<BxHH2x", 2, 8 + len(body), len(entries)) + body
    return struct.pack("<BxHIIII", 1, 0x8004, 20, 0, 0, access_list and 20 + len(owner) or 0) + owner + access_list


@pytest.mark.parametrize(
    "owner, entries",
    [
        (ME, [(ALLOWED, SYSTEM, FULL), (ALLOWED, ADMINISTRATORS, FULL), (ALLOWED, ME, FULL)]),  # a user's profile
        (ADMINISTRATORS, [(ALLOWED, SYSTEM, FULL), (ALLOWED, OWNER_RIGHTS, FULL)]),  # mkdir(0o700), elevated
        (ME, [(DENIED, OTHER, FULL), (ALLOWED, USERS, READ), (ALLOWED, ME, MODIFY)]),
        (ME, []),
    ],
)
def test_private(owner, entries):
    assert is_private(descriptor(owner, entries), ME)


@pytest.mark.parametrize(
    "owner, entries",
    [
        (ME, [(ALLOWED, ME, FULL), (ALLOWED, SIGNED_IN, MODIFY)]),  # a folder at the root of a drive
        (OTHER, [(ALLOWED, ME, FULL)]),  # an owner can change the list
        (ME, None),  # a FAT drive
        (ME, [(ALLOWED_BY_CALLBACK, EVERYONE, FULL)]),
        *[(ME, [(ALLOWED, OTHER, 1 << bit)]) for bit in (1, 2, 6, 16, 18, 19, 28, 30)],
    ],
)
def test_open_to_others(owner, entries):
    assert not is_private(descriptor(owner, entries), ME)


def test_an_identifier_has_the_documented_bytes():
    assert ADMINISTRATORS.hex() == "01020000000000052000000020020000"
