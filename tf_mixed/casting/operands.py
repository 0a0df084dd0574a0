"""Narrows an operand to float16, at powers of two that it is measured for.

An entry of a product is the dot product of two vectors, such as a row and a column. It cannot
exceed the largest magnitude in one vector times the sum of the magnitudes in the other. So each
vector is scaled until that largest magnitude is at most 2**a, or that sum at most 2**b, with
a + b = `LOG2_MAX_PRODUCT`. Then nothing can overflow, whatever the data, and no vector affects a
result that it has no part in. Nothing is remembered from step to step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_mixed import floats, internals
from tf_mixed.casting import recompute
from tf_mixed.casting.axes import Axes, Labels
from tf_mixed.casting.recompute import Reader

LOG2_MAX_PRODUCT = 15  # float16 ends just below 2**16, and the operands are rounded
# The first operand is usually the data. It gets the smaller share, because the weight gradient
# sums over all examples and so needs the larger.
_LOG2_BOUNDS = (5, LOG2_MAX_PRODUCT - 5)
_ROUNDING = 1.5  # the nearest power of two may lie so many times lower
# An inverse scale times this is about as large as the entries of its vector, and still finite.
_TO_MAGNITUDE = 16.0


class Operand(NamedTuple):
    """The float32 tensor is `narrow * inverse_scale`."""

    narrow: tf.Tensor
    inverse_scale: tf.Tensor  # powers of two, with a length of 1 on all axes but `scale_axes`
    scale_axes: Sequence[int]
    log2_bound: int  # of the finite entries of `narrow`


def narrowed(wide: tf.Tensor, axes: Axes, index: int) -> Operand:
    """The first operand of a product is measured by its maxima, and the second by its sums."""
    measured = recompute.copy_for(Reader.FORWARD_NORM, wide)
    kept, summed = axes.kept(index), axes.summed(index) if index else []
    inverse_scale = _inverse_scale(measured, kept, summed, _LOG2_BOUNDS[index])
    narrow = _to_float16(recompute.copy_for(Reader.FORWARD_PRODUCT, wide), inverse_scale)
    return Operand(narrow, inverse_scale, kept, _LOG2_BOUNDS[index])


def can_absorb(axes: Axes, index: int, other: Operand) -> bool:
    """Whether the operand at `index` has every axis along which the other's scales differ."""
    labels = [axes[1 - index][axis] for axis in other.scale_axes]
    return all(label is not None and label in axes[index] for label in labels)


def narrowed_against(wide: tf.Tensor, axes: Axes, index: int, other: Operand) -> Operand:
    """For a product whose other operand is narrow already, as in the backward pass.

    The product sums over vectors whose scales differ, and those cannot be taken out of the sum.
    So `wide` absorbs them, and its inverse scale then stands for both operands.
    """
    factor = aligned(other, axes[1 - index], axes[index]) * _TO_MAGNITUDE
    readers = recompute.GRADIENT_READERS[other.log2_bound == _LOG2_BOUNDS[0]]
    measured, multiplied = (recompute.copy_for(reader, wide) * factor for reader in readers)
    kept, bound = axes.kept(index), LOG2_MAX_PRODUCT - other.log2_bound
    smallest = floats.SMALLEST_SCALE * _TO_MAGNITUDE
    inverse_scale = _inverse_scale(measured, kept, axes.summed(index), bound, smallest)
    narrow = _to_float16(multiplied, inverse_scale)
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
    if not internals.will_be_compiled():
        return tf.cast(wide / inverse_scale, tf.float16)
    # The negations serve as in `backward/casts.py`. They also keep XLA from turning a / b / c into
    # a / (b * c), whose divisor may be flushed to zero.
    return -tf.cast(-wide / inverse_scale, tf.float16)


def _inverse_scale(
    wide: tf.Tensor,
    kept: Sequence[int],
    summed: Sequence[int],
    log2_bound: int,
    smallest: float = floats.SMALLEST_SCALE,
) -> tf.Tensor:
    """The powers of two that bring a norm of `wide` just below 2**log2_bound.

    That norm is the sum along `summed` of the maxima along all axes but those and `kept`. It passes
    over entries that are not finite. Those stay as they are, and reach what they reach in float32.
    """

    def to_inverse_scale(norm: tf.Tensor) -> tf.Tensor:
        return tf.maximum(norm * (_ROUNDING / 2**log2_bound), smallest)

    shared = [axis for axis in range(wide.shape.rank) if axis not in (*kept, *summed)]
    is_compiled, sizes = internals.will_be_compiled(), tf.abs(wide)
    sizes = tf.where(sizes < math.inf, sizes, 0.0)
    # XLA fuses only unary ops after a reduction, so there the arithmetic comes before it.
    sizes = to_inverse_scale(sizes) if is_compiled else sizes
    sizes = tf.reduce_max(sizes, shared, keepdims=True) if shared else sizes
    sizes = tf.reduce_sum(sizes, summed, keepdims=True) if summed else sizes
    if not is_compiled:
        sizes = to_inverse_scale(sizes)
    elif not all(wide.shape[axis] for axis in (*shared, *summed)):  # the vectors may be empty
        sizes = tf.maximum(sizes, smallest)
    return floats.nearest_power_of_two(sizes)
