"""A SIMD vector of LANE_COUNT floats that Numba keeps in registers. It would not vectorize plain loops."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.extending import models, register_model

from .tiles import CHANNEL_MULTIPLE

# Untyped, because the decorator removes a function's first parameter, the typing context.
intrinsic: Any = numba.extending.intrinsic
# Numba keys its cache by the same CPU features.
HAS_AVX512 = CHANNEL_MULTIPLE == 32 and "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
# A vector occupies two registers, and a loop's accumulators occupy half of all registers.
LANE_COUNT = 32 if HAS_AVX512 else 16
ACCUMULATOR_COUNT = 8 if HAS_AVX512 else 4
LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)


class VectorType(types.Type):
    """The Numba type of a vector."""


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    """Represents `VectorType` as an LLVM vector."""

    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, LLVM_VECTOR)


vector_type = VectorType("lanes")


def emit_address(
    context: Any, builder: Any, signature: Any, arguments: Any, pointee_type: Any = LLVM_VECTOR
) -> Any:
    """Emits a pointer to `arguments[0][arguments[1]]`."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), pointee_type.as_pointer())


@intrinsic
def create_zeros(_: Any) -> Any:
    """Returns a vector of zeros."""
    return vector_type(), lambda *_: LLVM_VECTOR(None)


@intrinsic
def load_vector(_: Any, array: Any, start: Any) -> Any:
    """Returns `array[start : start + LANE_COUNT]`, without a bounds check."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(emit_address(context, builder, signature, arguments), align=4)

    return vector_type(array, types.intp), emit_code


@intrinsic
def store_vector(_: Any, array: Any, start: Any, vector: Any) -> Any:
    """Writes `vector` to `array[start : start + LANE_COUNT]`, without a bounds check."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], emit_address(context, builder, signature, arguments), align=4)

    return types.void(array, types.intp, vector_type), emit_code


@intrinsic
def prefetch_line(_: Any, array: Any, index: Any) -> Any:
    """Starts loading the cache line of `array[index]`. An `index` out of bounds has no effect."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = emit_address(context, builder, signature, arguments, ir.IntType(8))
        # For reading, into every cache level, as data.
        operands = [address, *map(ir.IntType(32), (0, 3, 1))]
        function_type = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type), operands)

    return types.void(array, types.intp), emit_code


@intrinsic
def add_scaled(_: Any, array: Any, index: Any, vector: Any, accumulator: Any) -> Any:
    """Returns `array[index] * vector + accumulator`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        scalar = builder.load(emit_address(context, builder, signature, arguments, ir.FloatType()))
        first_lane = builder.insert_element(LLVM_VECTOR(None), scalar, ir.IntType(32)(0))
        zero_indices = ir.VectorType(ir.IntType(32), LANE_COUNT)(None)
        broadcast = builder.shuffle_vector(first_lane, first_lane, zero_indices)
        product = builder.fmul(broadcast, arguments[2], flags=["contract"])
        return builder.fadd(product, arguments[3], flags=["contract"])

    return vector_type(array, types.intp, vector_type, vector_type), emit_code


def define_elementwise(emit_instruction: Callable[[Any, Any, Any], Any]) -> Any:
    """Returns a binary intrinsic on vectors, whose code is `emit_instruction(builder, left, right)`."""

    def apply_operation(_: Any, left: Any, right: Any) -> Any:
        signature = vector_type(vector_type, vector_type)
        return signature, lambda _, builder, __, arguments: emit_instruction(builder, *arguments)

    return intrinsic(apply_operation)


add_vectors = define_elementwise(ir.IRBuilder.fadd)
subtract_vectors = define_elementwise(ir.IRBuilder.fsub)
divide_vectors = define_elementwise(ir.IRBuilder.fdiv)
select_maximum = define_elementwise(
    lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
)
