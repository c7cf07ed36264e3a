"""Portable SIMD vectors of 32 floats for numba, which cannot keep an array in registers.

Each operation is one or two generic LLVM instructions, lowered for the host processor. Offsets
count elements from the start of a contiguous array of any 4-byte type, and are not checked.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.extending import intrinsic, models, register_model

WIDTH = 32  # so that one 32-bit word has a bit for each lane

Context: TypeAlias = Any  # numba's classes for these two are private.
Signature: TypeAlias = Any
Vector: TypeAlias = Any
"""`WIDTH` float32 lanes, which exist only inside compiled code."""
Intrinsic: TypeAlias = tuple[Signature, Callable]
"""The return value of a numba intrinsic: a signature and a code generator."""

_INT = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_INTS = ir.VectorType(_INT, WIDTH)
_BITS = ir.VectorType(ir.IntType(1), WIDTH)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{WIDTH}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, _FLOATS)


_vector = _VectorType()


def _emit(signature: Signature, build: Callable) -> Intrinsic:
    """Pair a signature with `build(builder, *args)`, in which arrays arrive as pointers."""

    def generate(context: Context, builder: IRBuilder, signature: Signature, args: tuple) -> Value:
        operands = [
            context.make_array(value_type)(context, builder, arg).data
            if isinstance(value_type, types.Array)
            else arg
            for value_type, arg in zip(signature.args, args, strict=True)
        ]
        result = build(builder, *operands)
        return context.get_dummy_value() if signature.return_type == types.void else result

    return signature, generate


def _call(builder: IRBuilder, name: str, result: ir.Type, *args: Value, **flags: tuple) -> Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, args, **flags)


def _get_address(builder: IRBuilder, data: Value, offset: Value) -> Value:
    return builder.bitcast(builder.gep(data, [offset]), _FLOATS.as_pointer())


def _splat(builder: IRBuilder, value: Value) -> Value:
    first = builder.insert_element(ir.VectorType(value.type, WIDTH)(ir.Undefined), value, _INT(0))
    return builder.shuffle_vector(first, first, _INTS(None))


@intrinsic
def load(_: Context, array: types.Array, offset: types.Integer) -> Intrinsic:
    signature = _vector(array, types.intp)
    return _emit(signature, lambda b, *index: b.load(_get_address(b, *index), align=4))


@intrinsic
def store(_: Context, array: types.Array, offset: types.Integer, vector: Vector) -> Intrinsic:
    signature = types.void(array, types.intp, vector)
    return _emit(signature, lambda b, data, i, v: b.store(v, _get_address(b, data, i), align=4))


@intrinsic
def compress_store(
    _: Context, array: types.Array, offset: types.Integer, vector: Vector, bits: types.Integer
) -> Intrinsic:
    """Store the lanes selected by `bits` contiguously, and return their count."""

    def build(builder: IRBuilder, data: Value, offset: Value, vector: Value, bits: Value) -> Value:
        mask = builder.bitcast(bits, _BITS)
        name = f"llvm.masked.compressstore.v{WIDTH}f32"
        _call(builder, name, ir.VoidType(), vector, builder.gep(data, [offset]), mask)
        return builder.ctpop(bits)

    return _emit(types.int32(array, types.intp, vector, types.uint32), build)


@intrinsic
def add_masked(
    _: Context, total: Vector, array: types.Array, offset: types.Integer, bits: types.Integer
) -> Intrinsic:
    """Add `array[offset + i]` to lane i for each set bit i, reading nothing else."""

    def build(builder: IRBuilder, total: Value, data: Value, offset: Value, bits: Value) -> Value:
        args = _get_address(builder, data, offset), _INT(4), builder.bitcast(bits, _BITS)
        terms = _call(builder, f"llvm.masked.load.v{WIDTH}f32.p0", _FLOATS, *args, _FLOATS(None))
        return builder.fadd(total, terms)

    return _emit(_vector(total, array, types.intp, types.uint32), build)


@intrinsic
def splat(_: Context, value: types.Number) -> Intrinsic:
    return _emit(_vector(types.float32), _splat)


@intrinsic
def add_squared_difference(_: Context, total: Vector, left: Vector, right: Vector) -> Intrinsic:
    def build(builder: IRBuilder, total: Value, left: Value, right: Value) -> Value:
        difference = builder.fsub(left, right)
        return _call(builder, f"llvm.fmuladd.v{WIDTH}f32", _FLOATS, difference, difference, total)

    return _emit(_vector(total, left, right), build)


@intrinsic
def add_square(_: Context, total: types.Float, difference: types.Float) -> Intrinsic:
    """The scalar form of `add_squared_difference`, with the same rounding."""
    name, result = "llvm.fmuladd.f32", ir.FloatType()
    return _emit(types.float32(total, difference), lambda b, t, d: _call(b, name, result, d, d, t))


@intrinsic
def add(_: Context, left: Vector, right: Vector) -> Intrinsic:
    return _emit(_vector(left, right), IRBuilder.fadd)


@intrinsic
def multiply(_: Context, left: Vector, right: Vector) -> Intrinsic:
    return _emit(_vector(left, right), IRBuilder.fmul)


@intrinsic
def add_product(_: Context, total: Vector, left: Vector, right: Vector) -> Intrinsic:
    name, signature = f"llvm.fmuladd.v{WIDTH}f32", _vector(total, left, right)
    return _emit(signature, lambda b, total, *factors: _call(b, name, _FLOATS, *factors, total))


@intrinsic
def reduce_add(_: Context, vector: Vector) -> Intrinsic:
    """The sum of the lanes, in any order."""
    name, zero = f"llvm.vector.reduce.fadd.v{WIDTH}f32", ir.FloatType()(-0.0)
    signature = types.float32(vector)
    return _emit(signature, lambda b, v: _call(b, name, zero.type, zero, v, fastmath=("reassoc",)))


@intrinsic
def clamp(_: Context, vector: Vector, low: Vector, high: Vector) -> Intrinsic:
    def build(builder: IRBuilder, vector: Value, low: Value, high: Value) -> Value:
        floored = builder.select(builder.fcmp_ordered(">", vector, low), vector, low)
        return builder.select(builder.fcmp_ordered("<", floored, high), floored, high)

    return _emit(_vector(vector, low, high), build)


@intrinsic
def insert(
    _: Context, before: Vector, vector: Vector, index: types.Integer, value: Vector
) -> Intrinsic:
    """Insert `value` at `index`, shifting later lanes up. `before` is the preceding vector."""

    def build(
        builder: IRBuilder, before: Value, vector: Value, index: Value, value: Value
    ) -> Value:
        lanes, indices = _INTS(list(range(WIDTH))), _splat(builder, index)
        moved = builder.shuffle_vector(before, vector, _INTS(list(range(WIDTH - 1, 2 * WIDTH - 1))))
        # The opposite order compiles to a masked store, which is slow on many AMD processors.
        inserted = builder.select(builder.icmp_signed("==", lanes, indices), value, vector)
        return builder.select(builder.icmp_signed(">", lanes, indices), moved, inserted)

    return _emit(_vector(before, vector, types.int32, value), build)


@intrinsic
def reduce_min(_: Context, vector: Vector) -> Intrinsic:
    """The minimum of the lanes, none of which may be NaN."""
    name, signature = f"llvm.vector.reduce.fmin.v{WIDTH}f32", types.float32(vector)
    return _emit(signature, lambda b, v: _call(b, name, ir.FloatType(), v, fastmath=("nnan",)))


@intrinsic
def compare_le(_: Context, left: Vector, right: Vector) -> Intrinsic:
    """A bit for each lane, set where `left <= right`."""
    signature = types.uint32(left, right)
    return _emit(signature, lambda b, *pair: b.bitcast(b.fcmp_ordered("<=", *pair), _INT))


@intrinsic
def compare_keys_le(_: Context, keys: Vector, limit: types.Integer) -> Intrinsic:
    """Like `compare_le`, with each lane read as an unsigned integer."""

    def build(builder: IRBuilder, keys: Value, limit: Value) -> Value:
        mask = builder.icmp_unsigned("<=", builder.bitcast(keys, _INTS), _splat(builder, limit))
        return builder.bitcast(mask, _INT)

    return _emit(types.uint32(keys, types.uint32), build)


@intrinsic
def find_lowest_bit(_: Context, bits: types.Integer) -> Intrinsic:
    return _emit(types.uint32(types.uint32), lambda b, bits: b.cttz(bits, ir.IntType(1)(1)))


@intrinsic
def count_bits(_: Context, bits: types.Integer) -> Intrinsic:
    return _emit(types.uint32(types.uint32), lambda b, bits: b.ctpop(bits))


@intrinsic
def prefetch(_: Context, array: types.Array, offset: types.Integer) -> Intrinsic:
    def build(builder: IRBuilder, data: Value, offset: Value) -> None:
        address = builder.bitcast(builder.gep(data, [offset]), ir.IntType(8).as_pointer())
        read, level_two, data_cache = _INT(0), _INT(2), _INT(1)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, level_two, data_cache)

    return _emit(types.void(array, types.intp), build)


def _emit_integer_op(signature: Signature, build: Callable) -> Intrinsic:
    """Like `_emit`, with each vector read and returned as 32 integers."""

    def build_with_casts(builder: IRBuilder, *args: Value) -> Value:
        integers = [builder.bitcast(arg, _INTS) if arg.type == _FLOATS else arg for arg in args]
        return builder.bitcast(build(builder, *integers), _FLOATS)

    return _emit(signature, build_with_casts)


@intrinsic
def add_pair_products(_: Context, total: Vector, pairs: Vector, pair: types.Integer) -> Intrinsic:
    """To each int32 lane of `total`, add the inner product of two pairs of int16."""

    def build(builder: IRBuilder, total: Value, pairs: Value, pair: Value) -> Value:
        halves, widened = (ir.VectorType(ir.IntType(bits), 2 * WIDTH) for bits in (16, 32))
        left, right = (
            builder.sext(builder.bitcast(words, halves), widened)
            for words in (pairs, _splat(builder, pair))
        )
        products = builder.mul(left, right)
        even, odd = (
            builder.shuffle_vector(products, products, _INTS(list(range(first, 2 * WIDTH, 2))))
            for first in (0, 1)
        )
        return builder.add(total, builder.add(even, odd))

    return _emit_integer_op(_vector(total, pairs, types.int32), build)


@intrinsic
def to_floats(_: Context, ints: Vector) -> Intrinsic:
    return _emit(_vector(ints), lambda b, ints: b.sitofp(b.bitcast(ints, _INTS), _FLOATS))


@intrinsic
def xor(_: Context, left: Vector, right: Vector) -> Intrinsic:
    return _emit_integer_op(_vector(left, right), IRBuilder.xor)


@intrinsic
def and_or(_: Context, left: Vector, right: Vector, other: Vector) -> Intrinsic:
    """The bits of `left & right | other`."""
    signature = _vector(left, right, other)
    return _emit_integer_op(signature, lambda b, x, y, z: b.or_(b.and_(x, y), z))


@intrinsic
def shift_right(_: Context, vector: Vector, bit_count: types.Integer) -> Intrinsic:
    signature = _vector(vector, types.int32)
    return _emit_integer_op(signature, lambda b, bits, shift: b.lshr(bits, _splat(b, shift)))


@intrinsic
def shift_left_once(_: Context, vector: Vector) -> Intrinsic:
    return _emit_integer_op(_vector(vector), lambda b, bits: b.add(bits, bits))
