"""Eight floats at a time, as a Numba type, and the other machine operations that Numba lacks.

Left to itself, the compiler vectorises a loop of unknown length only from about 32 values on, and many
tables are narrower than that. Here `left` is how many values remain in a row: up to 8 of them are used.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from coshard.upstream import WITHOUT_RUNTIME, cgutils
from coshard_torch.kernels.numba.halves import narrow, widen
from coshard_torch.primitives.data import (
    EXPONENT_BITS,
    HALF_PRECISION,
    NOISE_LEVELS,
    NOISE_STRIDE,
    SMALLEST_HALF,
)

LANES = 8
INT = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)
INTS = ir.VectorType(INT, LANES)

SIMD = type("Simd", (types.Type,), {"__reduce__": lambda _: "SIMD", "__module__": __name__})("Simd")
register_model(type(SIMD))(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def operation(result: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turns a function that emits LLVM code into one that kernels can call.

    It gets the builder, and then its arguments, with each array as a pointer to its first value.
    """

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = []
            for number, kind in enumerate(signature.args[0]):
                value = builder.extract_value(packed[0], number)
                if isinstance(kind, types.Array):
                    value = context.make_array(kind)(context, builder, value).data
                values.append(value)
            emitted = emit(builder, *values)
            return context.get_dummy_value() if result is types.void else emitted

        def typed(_: Any, *arguments: Any) -> Any:
            return result(types.StarArgTuple.from_types(arguments)), generate

        return intrinsic(typed)

    return define


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def in_all_lanes(builder: Any, value: Any, lanes: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT, lanes)(None))


def _in_row(builder: Any, data: Any, at: Any, left: Any) -> tuple[Any, Any, Any]:
    """A pointer to eight values of an array of fp32, or of fp16 as uint16, their type, and which are used."""
    kind = _HALVES if data.type.pointee == ir.IntType(16) else FLOATS
    used = builder.icmp_signed("<", INTS(list(range(LANES))), in_all_lanes(builder, builder.trunc(left, INT)))
    return builder.bitcast(builder.gep(data, [at]), kind.as_pointer()), kind, used


def _masked(operation: str, kind: Any) -> str:
    return f"llvm.masked.{operation}.v{LANES}{'i16' if kind == _HALVES else 'f32'}.p0"


@operation(SIMD)
def load(builder: Any, data: Any, at: Any, left: Any) -> Any:
    """`load(array, at, left)`, with zeros past the row's end."""
    pointer, kind, used = _in_row(builder, data, at, left)
    with builder.if_else(builder.icmp_signed(">=", left, left.type(LANES)), likely=True) as (whole, partial):
        with whole:
            all_eight = builder.load(pointer, align=1), builder.block
        with partial:
            some = (
                call(builder, _masked("load", kind), kind, pointer, INT(1), used, kind(None)),
                builder.block,
            )
    values = builder.phi(kind)
    values.add_incoming(*all_eight)
    values.add_incoming(*some)
    return widen(builder, values) if kind == _HALVES else values


@operation(types.void)
def store(builder: Any, data: Any, at: Any, left: Any, values: Any) -> None:
    """`store(array, at, left, values)`.

    Masked stores are slow on some processors, so whole ones avoid them.
    """
    pointer, kind, used = _in_row(builder, data, at, left)
    values = narrow(builder, values) if kind == _HALVES else values
    with builder.if_else(builder.icmp_signed(">=", left, left.type(LANES)), likely=True) as (whole, partial):
        with whole:
            builder.store(values, pointer, align=1)
        with partial:
            call(builder, _masked("store", kind), ir.VoidType(), values, pointer, INT(1), used)


@operation(types.void)
def stream(builder: Any, data: Any, at: Any, values: Any) -> None:
    """`stream(array, at, values)` writes past the caches, to an address that is a multiple of 32."""
    written = builder.store(values, builder.bitcast(builder.gep(data, [at]), FLOATS.as_pointer()), align=32)
    written.set_metadata("nontemporal", builder.module.add_metadata([INT(1)]))


@operation(types.void)
def finish_streaming(builder: Any) -> None:
    """Other threads are sure to see what was streamed only after this."""
    builder.fence("seq_cst")


@operation(types.int64)
def address(builder: Any, data: Any, at: Any) -> Any:
    return builder.ptrtoint(builder.gep(data, [at]), ir.IntType(64))


@operation(SIMD)
def spread(builder: Any, value: Any) -> Any:
    """`spread(number)`, in all eight places."""
    return in_all_lanes(builder, builder.fptrunc(value, ir.FloatType()))


@operation(SIMD)
def square_root(builder: Any, values: Any) -> Any:
    return call(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, values)


@operation(types.float32)
def total(builder: Any, values: Any) -> Any:
    for distance in (4, 2, 1):
        partners = INTS([lane ^ distance for lane in range(LANES)])
        values = builder.fadd(values, builder.shuffle_vector(values, values, partners))
    return builder.extract_element(values, INT(0))


@operation(SIMD)
def round_at_random(builder: Any, values: Any, position: Any, salt: Any) -> Any:
    """`round_at_random(values, first position, salt)`, to values that fp16 holds, as `Rule` describes."""
    first = builder.trunc(builder.add(salt, builder.mul(position, position.type(NOISE_STRIDE))), INT)
    draws = builder.add(in_all_lanes(builder, first), INTS([lane * NOISE_STRIDE for lane in range(LANES)]))
    draws = builder.sitofp(builder.and_(draws, INTS(NOISE_LEVELS - 1)), FLOATS)
    power_of_two = builder.bitcast(builder.and_(builder.bitcast(values, INTS), INTS(EXPONENT_BITS)), FLOATS)
    gap = builder.fmul(power_of_two, FLOATS(HALF_PRECISION))
    gap = call(builder, f"llvm.maxnum.v{LANES}f32", FLOATS, gap, FLOATS(SMALLEST_HALF))
    steps = builder.fadd(builder.fdiv(values, gap), builder.fmul(draws, FLOATS(1 / NOISE_LEVELS)))
    return builder.fmul(call(builder, f"llvm.floor.v{LANES}f32", FLOATS, steps), gap)


@operation(types.void)
def prefetch(builder: Any, data: Any, at: Any) -> None:
    """`prefetch(array, at)` starts loading a cache line. It never faults, wherever it points."""
    pointer = builder.bitcast(builder.gep(data, [at]), ir.IntType(8).as_pointer())
    for_reading = INT(0)
    into_level_2 = INT(2)
    is_data = INT(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, into_level_2, is_data)


@operation(types.void)
def write_bytes(builder: Any, message: Any, at: Any, value: Any) -> None:
    """`write_bytes(message, at, number)`, in the number's own type. Messages have no padding to align it."""
    builder.store(value, builder.bitcast(builder.gep(message, [at]), value.type.as_pointer()), align=1)


def _reader(kind: Any, machine_type: Any) -> Callable[..., Any]:
    def read(builder: Any, message: Any, at: Any) -> Any:
        return builder.load(builder.bitcast(builder.gep(message, [at]), machine_type.as_pointer()), align=1)

    return operation(kind)(read)


read_int16 = _reader(types.int16, ir.IntType(16))
read_int32 = _reader(types.int32, INT)
read_int64 = _reader(types.int64, ir.IntType(64))
read_float = _reader(types.float32, ir.FloatType())


def _define_arithmetic(function: Callable[..., Any], instruction: str) -> None:
    # "contract" lets a product and a sum become one instruction.
    emitted = operation(SIMD)(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    overload(function, jit_options=WITHOUT_RUNTIME | {"forceinline": True})(
        lambda a, b: (lambda a, b: emitted(a, b)) if a == b == SIMD else None
    )


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")
