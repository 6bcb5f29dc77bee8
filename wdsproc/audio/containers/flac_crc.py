"""The CRC-16 that closes each FLAC frame. A frame states no size, so the CRC is what shows where it ends.

Read as one polynomial over GF(2), a whole frame with its CRC is divisible by
x^16 + x^15 + x^2 + 1 = (x + 1)(x^15 + x + 1). It stays divisible if zeros follow it.
"""

from collections.abc import Iterator
from functools import cache

_POLYNOMIAL = 0x18005


def has_valid_crc(frame: bytes) -> bool:
    """Tell whether the bytes end with their own CRC.

    This tests the two factors on one big integer, because a loop over the bytes takes 30 times as long.
    """
    remainder = int.from_bytes(frame, "big")
    # x + 1 divides exactly the polynomials that have an even number of terms.
    if remainder.bit_count() % 2:
        return False
    # Modulo x^15 + x + 1, x^(15k) equals x^k + 1 whenever k is a power of two. So each round takes the
    # largest k that fits, and replaces high * x^(15k) by high * x^k + high.
    while remainder.bit_length() > 15:
        max_k = (remainder.bit_length() - 1) // 15
        k = 1 << (max_k.bit_length() - 1)
        high = remainder >> (15 * k)
        remainder ^= (high << (15 * k)) ^ (high << k) ^ high
    return remainder == 0


def find_crc_ends(data: bytes, start: int, end: int) -> Iterator[int]:
    """Yield each offset up to `end` at which a frame that begins at `start` could end, by its CRC."""
    table = _crc_table()
    crc = 0
    for position, byte in enumerate(data[start:end], start + 1):
        crc = ((crc & 0xFF) << 8) ^ table[(crc >> 8) ^ byte]
        if not crc:
            yield position


@cache
def _crc_table() -> list[int]:
    """Return the CRC of each single byte."""
    table = []
    for byte in range(256):
        crc = byte << 8
        for _ in range(8):
            crc <<= 1
            if crc >> 16:
                crc ^= _POLYNOMIAL
        table.append(crc)
    return table
