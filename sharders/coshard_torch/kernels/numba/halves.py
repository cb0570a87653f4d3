"""Emits the conversions between vectors of fp32 and of fp16's bits.

An x86 processor without F16C has no instruction for them. LLVM would call a library that Numba does not link,
which aborts the process, so there they are spelt out in integers.
"""

import platform
from typing import Any

from llvmlite import binding, ir
from numba import config

_INT = ir.IntType(32)
# fp32 has 13 more bits of fraction than fp16, and an exponent that is biased by 112 more.
_DROPPED_BITS = 13
_REBIAS = 112 << 23
_INFINITY = 0x7F800000
_HALF_INFINITY = 0x7C00
_HALF_NAN = 0x7E00
# As the bits of an fp32: 2 ** -14, below which an fp16 is subnormal, and 2 ** 16, which it cannot hold.
_SMALLEST_NORMAL = 113 << 23
_TOO_LARGE = 143 << 23
# Between 0.5 and 1, fp32's last bit is worth as much as a subnormal fp16's.
_BITS_OF_ONE_HALF = 126 << 23


def _has_instructions() -> bool:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return True
    settings: Any = config
    features = settings.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten() if settings.ENABLE_AVX else ""
    return "+f16c" in features


_HAS_INSTRUCTIONS = _has_instructions()


def widen(builder: Any, halves: Any) -> Any:
    ints, floats = _types_like(halves)
    if _HAS_INSTRUCTIONS:
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), floats.count)), floats)
    bits = builder.zext(halves, ints)
    size = builder.and_(bits, ints(0x7FFF))
    shifted = builder.shl(size, ints(_DROPPED_BITS))
    normal = builder.add(shifted, ints(_REBIAS))
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(size, floats), floats(2.0**-24)), ints)
    found = builder.select(builder.icmp_signed("<", normal, ints(_SMALLEST_NORMAL)), subnormal, normal)
    is_finite = builder.icmp_signed("<", size, ints(_HALF_INFINITY))
    found = builder.select(is_finite, found, builder.or_(shifted, ints(_INFINITY)))
    sign = builder.shl(builder.xor(bits, size), ints(16))
    return builder.bitcast(builder.or_(found, sign), floats)


def narrow(builder: Any, values: Any) -> Any:
    """To the nearest, and from a tie to the even one."""
    ints, floats = _types_like(values)
    halves = ir.VectorType(ir.IntType(16), floats.count)
    if _HAS_INSTRUCTIONS:
        return builder.bitcast(builder.fptrunc(values, ir.VectorType(ir.HalfType(), floats.count)), halves)
    bits = builder.bitcast(values, ints)
    size = builder.and_(bits, ints(0x7FFFFFFF))
    is_odd = builder.and_(builder.lshr(size, ints(_DROPPED_BITS)), ints(1))
    rounded = builder.add(builder.add(size, is_odd), ints(2 ** (_DROPPED_BITS - 1) - 1 - _REBIAS))
    normal = builder.lshr(rounded, ints(_DROPPED_BITS))
    above_one_half = builder.fadd(builder.bitcast(size, floats), floats(0.5))
    subnormal = builder.sub(builder.bitcast(above_one_half, ints), ints(_BITS_OF_ONE_HALF))
    found = builder.select(builder.icmp_signed("<", size, ints(_SMALLEST_NORMAL)), subnormal, normal)
    found = builder.select(builder.icmp_signed("<", size, ints(_TOO_LARGE)), found, ints(_HALF_INFINITY))
    found = builder.select(builder.icmp_signed(">", size, ints(_INFINITY)), ints(_HALF_NAN), found)
    sign = builder.lshr(builder.xor(bits, size), ints(16))
    return builder.trunc(builder.or_(found, sign), halves)


def _types_like(vector: Any) -> tuple[Any, Any]:
    return ir.VectorType(_INT, vector.type.count), ir.VectorType(ir.FloatType(), vector.type.count)
