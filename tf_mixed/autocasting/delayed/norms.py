"""Narrows an operand at a given scale, and finds the norms of its slices from the float16 copy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_mixed import floats
from tf_mixed.autocasting.delayed import packing
from tf_mixed.autocasting.fusion import duplication
from tf_mixed.autocasting.products import slices

_SIGN = 2**31  # in the bits of a float32
_MANTISSA = 2**10 - 1  # in those of a float16
_SMALL_KERNEL, _ROW = 2**22, 2**10
SMALLEST_VECTOR = 2.0**-17  # its root mean square. It is then 0.2% off.
# By chance, a ReLU or a signal with one channel leaves a few vectors next to zero.
_STRAY_VECTORS = 2.0**-12
_OVERFLOWED = 2.0**20  # the magnitude that is assumed for an infinity


def narrowed(wide: tf.Tensor, scale: tf.Tensor, inverse_scale: tf.Tensor) -> tf.Tensor:
    """`wide * scale` in float16. What is not zero stays so, and so shows in the norm.

    Each op here has one large input: XLA stores a float32 tensor that a `where` reads twice. The
    negations serve as in `per_layer/backward/casts.py`.
    """
    if duplication.follows_row_sum(wide):  # XLA's kernels for those cannot hold a bitcast
        negative, half = wide * -scale, 0.51 * floats.FLOAT16_SMALLEST
        lift = tf.maximum(tf.minimum(negative * 2.0**100, half), -half)
        return -tf.cast(negative + lift, tf.float16)
    # Less 1, the bits of the smallest positive numbers are the smallest integers, and those of zero
    # wrap around to the largest. With the sign flipped, the same holds for the negative numbers.
    lowest = tf.bitcast(inverse_scale * floats.FLOAT16_SMALLEST, tf.uint32)
    bits = tf.maximum(tf.bitcast(wide, tf.uint32) - 1, lowest)
    bits = tf.maximum(bits + _SIGN, lowest) + (_SIGN + 1)
    if slices.is_weight(wide):  # nothing widens it again, and XLA might store both signs
        return tf.cast(tf.bitcast(bits, tf.float32) * scale, tf.float16)
    return -tf.cast(tf.bitcast(bits, tf.float32) * -scale, tf.float16)


def _squares(narrow: tf.Tensor) -> tf.Tensor:
    """In float32. A NaN does not count: it is none of the scale's doing."""
    # The magnitudes above infinity are NaNs. This sum makes them, and only them, negative.
    bits = tf.bitcast(tf.abs(narrow), tf.int16) + _MANTISSA
    sizes = tf.bitcast(tf.maximum(bits, _MANTISSA) - _MANTISSA, tf.float16)
    return tf.minimum(tf.square(tf.cast(sizes, tf.float32)), _OVERFLOWED**2)


class Sliced(NamedTuple):
    """If a slice holds several vectors, only those are summed, and the largest bounds the slice."""

    tensor: tf.Tensor
    slice_axes: Sequence[int]
    feature_axis: int | None = None
    taps: int | None = None  # the vectors of a slice that a convolution sums at a time


def of_slices(operands: Sequence[Sliced]) -> list[tf.Tensor]:
    """The first six fields of `operand_scales.Operands`, for copies from `narrowed`."""
    is_whole = [not x.slice_axes and x.feature_axis is None for x in operands]
    kernels = [i for i, x in enumerate(operands) if is_whole[i] and _is_small_kernel(x.tensor)]
    found = (
        x for chunk in packing.chunks(kernels) for x in _row_sums([operands[i][0] for i in chunk])
    )
    shared = dict(zip(kernels, found, strict=True))
    sums, lengths, vectors, sizes = [], [], [], []
    for i, (narrow, slice_axes, feature_axis, taps) in enumerate(operands):
        within = [axis for axis in range(narrow.shape.rank) if axis not in slice_axes]
        own = within if feature_axis is None else [feature_axis]
        # The rows of a single slice are added up below, in a kernel that all operands share.
        summed = own[-1:] if is_whole[i] else own
        sums.append(shared[i] if i in shared else tf.reduce_sum(_squares(narrow), summed))
        lengths.append(count(narrow, own))
        others = count(narrow, [axis for axis in within if axis not in own])
        vectors.append(float(taps) if taps and feature_axis is not None else others)
        sizes.append(count(narrow, range(narrow.shape.rank)))
    packed = packing.Packed(sums)
    largest, least, total = packed.largest, packed.least, packed.total
    lengths, vectors, sizes = map(tf.stack, (lengths, vectors, sizes))
    largest = tf.where(is_whole, total, largest) * vectors
    least = tf.where(is_whole & (total > 0), total, least)
    smallest = tf.where(
        [x.feature_axis is not None for x in operands] & (total > 0), largest, least
    )
    finest, enough = least / lengths, SMALLEST_VECTOR**2
    if any(has_taps := [bool(x.taps) and x.feature_axis is not None for x in operands]):
        are_stray = has_taps & (packed.share_below(enough * lengths) < _STRAY_VECTORS)
        finest = tf.where(are_stray, tf.maximum(finest, enough), finest)
    return [*map(tf.sqrt, (largest, smallest, total, finest)), lengths * vectors, sizes]


def _is_small_kernel(narrow: tf.Tensor) -> bool:
    """XLA transposes such a weight as it narrows it, and cannot also sum it in that kernel."""
    return bool(narrow.shape.rank > 2 and 0 < (narrow.shape.num_elements() or 0) <= _SMALL_KERNEL)


def _row_sums(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """For each, partial sums of its squares. They share one kernel."""
    # This order of the axes is that of cuDNN, in which XLA has stored them.
    flat = [tf.reshape(tf.transpose(x, np.roll(range(x.shape.rank), 1)), [-1]) for x in tensors]
    rows = [tf.reshape(tf.pad(x, [[0, -x.shape[0] % _ROW]]), [-1, _ROW]) for x in flat]
    sums = tf.reduce_sum(_squares(tf.concat(rows, 0)), 1)
    return list(tf.split(sums, [x.shape[0] for x in rows]))


def count(tensor: tf.Tensor, axes: Sequence[int]) -> tf.Tensor | float:
    """The number of entries along some axes, and at least 1."""
    lengths = [tensor.shape[axis] for axis in axes]
    if None not in lengths:
        return float(max(math.prod(lengths), 1))
    known = tf.cast(tf.gather(tf.shape(tensor), list(axes)), tf.float32)
    return tf.maximum(tf.reduce_prod(known), 1.0)
