"""All 64 integers of a bucket at once. A set of its rows is an int64, with a bit for each."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from coshard.placement.buckets import BUCKET_ROWS
from coshard.schedule.id_map import HALVING_STEPS, MOST_HALVINGS, STAMPS
from coshard_torch.kernels.numba.simd import INT, call, in_all_lanes, operation

_BITS = ir.IntType(BUCKET_ROWS)
_INTS = ir.VectorType(INT, BUCKET_ROWS)


def _bucket(builder: Any, data: Any, at: Any) -> Any:
    kind = ir.VectorType(data.type.pointee, BUCKET_ROWS)
    return builder.load(builder.bitcast(builder.gep(data, [at]), kind.as_pointer()), align=1)


def _comparison(operator: str) -> Callable[..., Any]:
    def compare(builder: Any, data: Any, at: Any, value: Any) -> Any:
        values = _bucket(builder, data, at)
        wanted = in_all_lanes(builder, builder.trunc(value, data.type.pointee), BUCKET_ROWS)
        return builder.bitcast(builder.icmp_signed(operator, values, wanted), _BITS)

    return operation(types.int64)(compare)


# `rows_equal_to(array, at, int64)`, for the bucket that starts at `at`.
rows_equal_to = _comparison("==")
rows_at_most = _comparison("<=")


def _is_least(builder: Any, values: Any) -> Any:
    least = call(builder, f"llvm.vector.reduce.smin.v{BUCKET_ROWS}i32", INT, values)
    return builder.icmp_signed("==", values, in_all_lanes(builder, least, BUCKET_ROWS))


@operation(types.int64)
def oldest_rows(builder: Any, stamps: Any, at: Any) -> Any:
    return builder.bitcast(_is_least(builder, _bucket(builder, stamps, at)), _BITS)


@operation(types.int64)
def least_used_rows(builder: Any, stamps: Any, counts: Any, at: Any, now: Any) -> Any:
    """The oldest of those with the lowest count, as it is `now`."""
    used = _bucket(builder, stamps, at)
    later = builder.udiv(in_all_lanes(builder, builder.trunc(now, INT), BUCKET_ROWS), _INTS(HALVING_STEPS))
    earlier = builder.udiv(used, _INTS(HALVING_STEPS))
    halvings = call(
        builder, f"llvm.smin.v{BUCKET_ROWS}i32", _INTS, builder.sub(later, earlier), _INTS(MOST_HALVINGS)
    )
    counts_now = builder.lshr(builder.sext(_bucket(builder, counts, at), _INTS), halvings)
    rarest_stamps = builder.select(_is_least(builder, counts_now), used, _INTS(STAMPS - 1))
    return builder.bitcast(_is_least(builder, rarest_stamps), _BITS)


@operation(types.int64)
def first_of(builder: Any, rows: Any) -> Any:
    """It is 64 if there is none."""
    return builder.cttz(rows, ir.IntType(1)(0))
