"""The CRC-32 of two runs of bytes end to end, from the CRC-32 of each."""

# Polynomials over bits, with x to the power 0 in the highest.
_MODULUS = 0xEDB88320
_ONE_BYTE = 1 << 23


def crc_of_both(first: int, second: int, second_bytes: int) -> int:
    """Each byte that follows multiplies the first checksum by x to the power 8.

    >>> from zlib import crc32
    >>> crc_of_both(crc32(b"co"), crc32(b"shard"), 5) == crc32(b"coshard")
    True
    """
    factor = _ONE_BYTE
    while second_bytes:
        if second_bytes & 1:
            first = _product(first, factor)
        factor = _product(factor, factor)
        second_bytes >>= 1
    return first ^ second


def _product(first: int, second: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        if first >> bit & 1:
            product ^= second
        second = second >> 1 ^ (_MODULUS if second & 1 else 0)
    return product
