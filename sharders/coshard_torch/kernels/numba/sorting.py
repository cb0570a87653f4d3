"""A radix sort of int64 words that hold a key in their high bits, and a position in the rest."""

from coshard_torch.kernels.numba.kernels import Array, helper

_MOST_DIGIT_BITS = 11
COUNTERS = 2**_MOST_DIGIT_BITS


@helper
def bits_of(limit: int) -> int:
    """How many bits the numbers below `limit` take."""
    bits = 0
    while (1 << bits) < limit:
        bits += 1
    return bits


@helper
def sort_words(words: Array, spare: Array, counters: Array, count: int, shift: int, key_bits: int) -> bool:
    """Sorts the first `count` words by `word >> shift`, stably. Says whether they end up in `spare`."""
    if count < 2 or not key_bits:
        return False
    # Each pass also walks through all counters, so few words are sorted by small digits.
    passes = -(-key_bits // min(_MOST_DIGIT_BITS, max(3, bits_of(count))))
    digit_bits = -(-key_bits // passes)
    mask = (1 << digit_bits) - 1
    for low in range(shift, shift + passes * digit_bits, digit_bits):
        for digit in range(mask + 1):
            counters[digit] = 0
        for index in range(count):
            counters[words[index] >> low & mask] += 1
        start = 0
        for digit in range(mask + 1):
            start, counters[digit] = start + counters[digit], start
        for index in range(count):
            digit = words[index] >> low & mask
            spare[counters[digit]] = words[index]
            counters[digit] += 1
        words, spare = spare, words
    return passes % 2 == 1
