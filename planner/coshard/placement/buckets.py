"""A dynamic table's rows come in buckets, and an id may take any row of its own. So no bucket is ever cut."""

BUCKET_ROWS = 64


class BucketedShape(tuple[int, int]):
    """A dynamic table's rows and columns. It equals the plain pair, but layouts deal it bucket by bucket."""

    __slots__ = ()


def row_multiple(shape: tuple[int, int]) -> int:
    """A table's rows are cut only at multiples of this."""
    return BUCKET_ROWS if isinstance(shape, BucketedShape) else 1


def in_whole_buckets(rows: int) -> int:
    """
    >>> in_whole_buckets(1000)
    1024
    """
    return -(-rows // BUCKET_ROWS) * BUCKET_ROWS
