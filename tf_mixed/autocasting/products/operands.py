"""Narrows an operand to float16, at powers of two that it is measured for.

An operand is cut into slices, such as its rows, and each slice gets a scale. No entry of a product
exceeds the product of the Euclidean norms of the two slices that it comes from. So if those are
brought to 2**a and 2**b, with a + b = `LOG2_MAX_PRODUCT`, nothing can overflow, whatever the data.
No slice affects a result that it has no part in, and nothing is remembered from step to step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_mixed import floats
from tf_mixed.autocasting.fusion import clusters, duplication
from tf_mixed.autocasting.fusion.duplication import Reader
from tf_mixed.graph.axes import Axes, Labels

LOG2_MAX_PRODUCT = 15.75  # float16 ends just below 2**16, and the operands are rounded
_ROUNDING = 1.5  # a number is at most this many times its nearest power of two
# The data's slices have norms near 2**4, so an inverse scale times this is about the true norm.
_TO_MAGNITUDE = 16.0
_ONE_KERNEL = 2**14  # the most entries that XLA sums in one kernel
_SHORTEST_ROW = 128
_RESCALING, _SMALLEST_PLAIN = 2.0**84, 2.0**-40
_EXPONENT_ONE, _ALL_BUT_SIGN = 2**23, 2**31 - 1  # in the bits of a float32


class Operand(NamedTuple):
    """The float32 tensor is `narrow * inverse_scale`."""

    narrow: tf.Tensor
    inverse_scale: tf.Tensor  # powers of two, with a length of 1 on all axes but `scale_axes`
    scale_axes: Sequence[int]
    log2_bound: float  # of the norm of each slice of `narrow`
    feature_axis: int | None = None  # as in `slices.Slices`


def narrowed(
    wide: tf.Tensor,
    scale_axes: Sequence[int],
    log2_bound: float,
    is_gradient: bool = False,
    room: tf.Tensor | None = None,
) -> Operand:
    """`room` is a power of two, by which the norms stay further below the bound."""
    norm, product = duplication.OF_GRADIENT if is_gradient else duplication.OF_FORWARD
    inverse_scale = _inverse_scale(wide, norm, scale_axes, log2_bound)
    inverse_scale = inverse_scale if room is None else inverse_scale * room
    narrow = _to_float16(duplication.copy_for(product, wide), inverse_scale)
    return Operand(narrow, inverse_scale, scale_axes, log2_bound)


def can_fold(axes: Axes, index: int, other: Operand) -> bool:
    """Whether the operand at `index` has every axis along which the other's scales differ."""
    labels = [axes[1 - index][axis] for axis in other.scale_axes]
    return all(label is not None and label in axes[index] for label in labels)


def narrowed_with_scales_of(
    wide: tf.Tensor, slice_axes: Sequence[int], axes: Axes, index: int, other: Operand
) -> Operand:
    """Narrows a gradient for a product that sums over slices of `other` with different scales.

    Scales that differ cannot be taken out of a sum. So they are folded into `wide`, whose inverse
    scale then stands for both operands. That is chosen from the sum of the slices' norms, which
    bounds the norm of them all. `slice_axes` cut `wide` at least as finely as `other` is cut.
    """
    bound = LOG2_MAX_PRODUCT - other.log2_bound
    # The gradient's other product needs the same norms, and XLA finds them once.
    own_bound = min(bound, other.log2_bound)
    own = _inverse_scale(wide, Reader.GRADIENT_NORM, slice_axes, own_bound)
    factor = aligned(other, axes[1 - index], axes[index]) * _TO_MAGNITUDE
    # Apply `gain` after the sum. A compiler would fold it into `factor`, which could underflow.
    gain = 2.0 ** math.floor(bound - own_bound - math.log2(_ROUNDING))
    smallest = floats.SMALLEST_SCALE * _TO_MAGNITUDE * max(gain, 1)
    kept = [axis for axis in slice_axes if axis in axes.kept(index)]
    summed = [axis for axis in slice_axes if axis not in kept]
    total = tf.reduce_sum(own * factor + smallest, summed, keepdims=True)
    if not all(wide.shape[axis] for axis in summed):  # the sum may be empty
        total = tf.maximum(total, smallest)
    inverse_scale = floats.nearest_power_of_two(total) * (1 / gain)
    copy = duplication.copy_for(Reader.SUMMED_GRADIENT_PRODUCT, wide)
    narrow = _to_float16(copy * factor, inverse_scale)
    return Operand(narrow, inverse_scale * (1 / _TO_MAGNITUDE), kept, bound)


def aligned(operand: Operand, labels: Labels, target: Labels) -> tf.Tensor:
    """The inverse scale, shaped to broadcast against a tensor whose axes are `target`."""
    places = [target.index(labels[axis]) for axis in operand.scale_axes]
    if len(labels) == len(target) and places == list(operand.scale_axes):
        return operand.inverse_scale
    others = [axis for axis in range(len(labels)) if axis not in operand.scale_axes]
    values = tf.squeeze(operand.inverse_scale, others) if others else operand.inverse_scale
    if places != sorted(places):
        values = tf.transpose(values, [places.index(place) for place in sorted(places)])
    for axis in range(min(places, default=len(target)), len(target)):
        values = values if axis in places else tf.expand_dims(values, axis - min(places))
    return values


def _to_float16(wide: tf.Tensor, inverse_scale: tf.Tensor) -> tf.Tensor:
    if not clusters.will_be_fused():
        return tf.cast(wide / inverse_scale, tf.float16)
    # The negations serve as in `per_layer/backward/casts.py`. They also keep XLA from turning
    # a / b / c into a / (b * c), whose divisor may be flushed to zero.
    return -tf.cast(-wide / inverse_scale, tf.float16)


def _inverse_scale(
    wide: tf.Tensor, reader: Reader, scale_axes: Sequence[int], log2_bound: float
) -> tf.Tensor:
    """The powers of two that bring the norm of each slice just below 2**log2_bound.

    Entries that are not finite do not count. They stay so, and reach what they reach in float32.
    """
    factor = _ROUNDING / 2**log2_bound
    if not (others := [axis for axis in range(wide.shape.rank) if axis not in scale_axes]):
        sizes = _finite_magnitudes(duplication.copy_for(reader, wide))
        return floats.nearest_power_of_two(sizes * factor + floats.SMALLEST_SCALE)
    # The square of a value above 2**63 or below 2**-63 does not fit float32, and float64 is slow on
    # most cards. So this is Blue's algorithm: one of three sums, made in one pass, is in range.
    small, plain, large = _norms_at_three_scales(wide, reader, others)
    norm = tf.where(plain < _SMALLEST_PLAIN, small * (factor / _RESCALING), plain * factor)
    norm = tf.where(plain < math.inf, norm, large * (factor * _RESCALING))
    norm = tf.minimum(tf.maximum(norm, floats.SMALLEST_SCALE), floats.LARGEST_SCALE)
    return floats.nearest_power_of_two(norm)


def _norms_at_three_scales(wide: tf.Tensor, reader: Reader, axes: list[int]) -> list[tf.Tensor]:
    """XLA would store a tensor that three sums read. Each form here avoids that in its own way."""
    scales, is_fused = (_RESCALING, 1.0, 1 / _RESCALING), clusters.will_be_fused()
    first, rank = _inner_reduction_axes(wide.shape, axes) if is_fused else [], wide.shape.rank

    def norm(sizes: tf.Tensor, new_axis: int = rank) -> tf.Tensor:
        squares = tf.square(sizes)
        for summed in filter(None, (first, axes)):
            squares = tf.reduce_sum(squares, [a + (a >= new_axis) for a in summed], keepdims=True)
        return tf.sqrt(squares)

    # With a copy for each sum, XLA finds that they read the same inputs, and merges their kernels.
    if is_fused and axes == list(range(axes[0], rank)) and not duplication.follows_row_sum(wide):
        copies = [duplication.copy_for(reader, wide, number) for number in range(len(scales))]
        return [norm(_finite_magnitudes(x * s)) for x, s in zip(copies, scales, strict=True)]
    sizes = _finite_magnitudes(duplication.copy_for(reader, wide))
    if not is_fused:
        return [norm(sizes if scale == 1 else _times(sizes, scale)) for scale in scales]
    # It cannot merge those that transpose, or hold a softmax or a normalization. They get one sum.
    axis = (first or axes)[0]
    scaled = _times(tf.expand_dims(sizes, axis), tf.reshape(scales, [-1, *[1] * (rank - axis)]))
    return list(tf.unstack(norm(scaled, axis), axis=axis))


def _times(sizes: tf.Tensor, scale: float | tf.Tensor) -> tf.Tensor:
    """The minimum keeps XLA from squaring the scale by itself, which would leave the range."""
    return tf.minimum(sizes * scale, _RESCALING)


def _inner_reduction_axes(shape: tf.TensorShape, summed: list[int]) -> list[int]:
    """If the sum needs two kernels, the axes for the first. XLA fuses a row sum with a softmax."""
    if not summed[0] or (shape[summed[0] :].num_elements() or 0) <= _ONE_KERNEL:
        return []
    tails = (summed[i:] for i in range(len(summed) - 1, 0, -1))
    return next((a for a in tails if math.prod(shape[i] for i in a) >= _SHORTEST_ROW), [])


def _finite_magnitudes(tensor: tf.Tensor) -> tf.Tensor:
    """|tensor|, with zero or nearly zero in place of the entries that are not finite.

    XLA stores a tensor that a `where` reads twice, except in its kernels for a softmax or a
    normalization. Those in turn cannot hold a bitcast. Hence the two forms.
    """
    if not clusters.will_be_fused() or duplication.follows_row_sum(tensor):
        return tf.where((sizes := tf.abs(tensor)) < math.inf, sizes, 0.0)
    # Adding 1 to the exponent doubles a finite number, and wraps around to zero for any other.
    bits = tf.bitcast(tensor * 0.5, tf.uint32) + _EXPONENT_ONE
    return tf.bitcast(bits & _ALL_BUT_SIGN, tf.float32)
