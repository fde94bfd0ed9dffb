"""The checksums that frame a TFRecord."""

from __future__ import annotations

import struct

import google_crc32c


def checksum_of(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def starts_a_record(head: bytes) -> bool:
    return head[8:12] == checksum_of(head[:8])
