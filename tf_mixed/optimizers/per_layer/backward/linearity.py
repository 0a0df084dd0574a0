"""Which ops pass a scale on: those for which op(s * gradient) = s * op(gradient).

An op that is missing here costs range, never correctness. An op that is listed wrongly gives a
wrong gradient, so every entry has a numerical test.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_mixed.compat import tf_graphs
from tf_mixed.graph import op_types, walk
from tf_mixed.graph.op_types import with_value


class Kind(enum.IntEnum):
    PLAIN = enum.auto()  # does not change with the scale
    ZERO = enum.auto()  # the same at every scale
    GRADIENT = enum.auto()


# The inputs in which an op is linear when all of them are scaled together.
LINEAR = {
    **with_value(
        (0,),
        """AvgPool BatchToSpaceND BiasAddGrad BroadcastTo Cast Cumsum DepthToSpace DivNoNan
        DynamicPartition EluGrad EnsureShape ExpandDims FusedBatchNormGradV3 GatherNd GatherV2
        Identity LeakyReluGrad MatrixBandPart Mean MirrorPad MirrorPadGrad Neg Pad RealDiv
        Relu6Grad ReluGrad Reshape ResizeBicubicGrad ResizeBilinearGrad ResizeNearestNeighborGrad
        ReverseSequence ReverseV2 Roll SeluGrad Slice SoftplusGrad SoftsignGrad SpaceToBatchND
        SpaceToDepth SplitV Squeeze StopGradient StridedSlice Sum TensorListFromTensor
        TensorListGather TensorListGetItem TensorListStack Tile Transpose Unpack
        UnsortedSegmentSum""",
    ),
    **with_value(
        (1,),
        """AvgPool3DGrad AvgPoolGrad Fill ReciprocalGrad RsqrtGrad ScatterNd SigmoidGrad Split
        SqrtGrad TanhGrad""",
    ),
    **with_value((2,), "MaxPool3DGrad MaxPoolGrad MaxPoolGradV2"),
    **with_value((4,), "StridedSliceGrad"),
    **with_value((0, 1), "Add AddV2 BiasAdd Sub XlaDynamicUpdateSlice"),
    **with_value((0, 2), "TensorListSetItem TensorScatterAdd TensorScatterUpdate"),
    **with_value((1, 2), "Select SelectV2"),
}
BILINEAR = {**op_types.PRODUCTS, **with_value((0, 1), "Mul MulNoNan")}
VARIADIC = frozenset({"AddN", "ConcatV2", "DynamicStitch", "Pack"})
# Gradients reach these in float32, where all ranks have the same scale.
_COLLECTIVES = with_value((0,), "HorovodAllreduce")

_ZEROS = frozenset({"ZerosLike", "TensorListReserve"})
SHAPE_READERS = (
    _ZEROS | op_types.SHAPE_OPS | {"OnesLike", "TensorListElementShape", "TensorListLength"}
)


class Reading(NamedTuple):
    """How one op treats the gradients among its inputs."""

    outputs: list[Kind]
    # The inputs that must share a scale, which the outputs then carry. None if the op is not
    # known to be linear.
    positions: tuple[int, ...] | None


def read(op: tf.Operation, inputs: Sequence[Kind]) -> Reading:
    if op.type in _ZEROS or (op.type == "Const" and _is_zero(op)):
        return Reading(_outputs(op, Kind.ZERO), ())
    if op.type in SHAPE_READERS:
        return Reading(_outputs(op, Kind.PLAIN), ())
    gradients = {i for i, kind in enumerate(inputs) if kind is Kind.GRADIENT}
    positions = _linear_positions(op, inputs)
    if not gradients:
        zero = positions and all(inputs[i] is Kind.ZERO for i in positions)
        return Reading(_outputs(op, Kind.ZERO if zero else Kind.PLAIN), ())
    if gradients <= set(positions) and _keeps_digits(op, positions):
        return Reading(
            _outputs(op, Kind.GRADIENT), tuple(i for i in positions if inputs[i] is not Kind.ZERO)
        )
    return Reading(_outputs(op, Kind.GRADIENT), None)


def can_be_copied(op: tf.Operation) -> bool:
    """False for side effects, and for variable reads, which would see a later value."""
    return not any(
        tf_graphs.is_stateful(o) and o.type not in op_types.BLOCKS and o.type != "VariableShape"
        for o in walk.nested_ops([op])
    )


def _linear_positions(op: tf.Operation, inputs: Sequence[Kind]) -> tuple[int, ...]:
    if op.type in VARIADIC:
        return tuple(i for i, tensor in enumerate(op.inputs) if _can_hold_gradient(tensor))
    if op.type in BILINEAR and len(inputs) > 1:
        return (max(BILINEAR[op.type], key=lambda position: inputs[position]),)
    return LINEAR.get(op.type) or _COLLECTIVES.get(op.type, ())


def _is_zero(constant: tf.Operation) -> bool:
    tensor = constant.outputs[0]
    return bool(tensor.dtype.is_floating and not tf.get_static_value(tensor).any())


def _can_hold_gradient(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex or tensor.dtype == tf.variant)


def _keeps_digits(op: tf.Operation, positions: Sequence[int]) -> bool:
    """False for integers, complex numbers, and float8, which is scaled in its own way."""
    formats = (tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.variant)
    return all(
        tensor.dtype in formats for tensor in [*op.outputs, *(op.inputs[i] for i in positions)]
    )


def _outputs(op: tf.Operation, kind: Kind) -> list[Kind]:
    return [kind if _can_hold_gradient(t) else Kind.PLAIN for t in op.outputs]
