"""Narrows an operand at a given scale, and finds the norms of its slices from the float16 copy."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

import tensorflow as tf

from tf_mixed import floats
from tf_mixed.graph import walk

_MINUS_ZERO, _INFINITY, _ALL_BUT_SIGN = 0x8000, 0x7C00, 0x7FFF  # in the bits of a float16
_BELOW_RANGE = 2.0**-60


def narrowed(wide: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    """`wide * scale` in float16, in a form that shows what was lost.

    An entry that overflows becomes the largest number, and one that is flushed minus zero. One that
    was not finite stays so. The negations serve as in `backward/casts.py`.
    """
    negative = wide * -scale
    zero = tf.where(tf.equal(wide, 0), -_BELOW_RANGE, _BELOW_RANGE)
    clipped = tf.maximum(tf.minimum(negative, floats.FLOAT16_MAX), -floats.FLOAT16_MAX)
    marked = tf.where(tf.abs(negative) <= floats.FLOAT16_SMALLEST / 2, zero, clipped)
    return -tf.cast(tf.where(tf.math.is_finite(wide), marked, negative), tf.float16)


def _squares(narrow: tf.Tensor) -> tf.Tensor:
    """A flushed entry counts as the smallest number, and one that is not finite as 0."""
    bits = tf.bitcast(narrow, tf.uint16)
    bits = tf.where(tf.equal(bits, _MINUS_ZERO), tf.constant(1, tf.uint16), bits & _ALL_BUT_SIGN)
    bits = tf.where(bits < _INFINITY, bits, tf.constant(0, tf.uint16))
    return tf.square(tf.cast(tf.bitcast(bits, tf.float16), tf.float32))


def of_slices(operands: Sequence[tuple[tf.Tensor, Sequence[int]]]) -> list[tf.Tensor]:
    """The first five fields of `rules.operand_scales.Operands`.

    Each operand comes from `narrowed`, with the axes along which it is cut into slices.
    """
    sums, slice_sizes, sizes = [], [], []
    for narrow, slice_axes in operands:
        within = [axis for axis in range(narrow.shape.rank) if axis not in slice_axes]
        # The rows of a single slice are added up below, in a kernel that all operands share.
        summed = within if slice_axes else within[-1:]
        sums.append(tf.reshape(tf.reduce_sum(_squares(narrow), summed), [-1]))
        slice_sizes.append(count(narrow, within))
        sizes.append(count(narrow, range(narrow.shape.rank)))
    largest, smallest, total = _summaries(sums)
    is_whole = [not slice_axes for _, slice_axes in operands]
    largest = tf.where(is_whole, total, largest)
    smallest = tf.where(is_whole & (total > 0), total, smallest)
    return [*map(tf.sqrt, (largest, smallest, total)), tf.stack(slice_sizes), tf.stack(sizes)]


def _summaries(vectors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Each vector's maximum, least positive entry and sum. Those of like length share a kernel."""
    groups = collections.defaultdict(list)
    for i, vector in enumerate(vectors):
        groups[walk.estimated_size(vector) > 2**14].append(i)
    parts = []
    for members in groups.values():
        table = _padded_stack([vectors[i] for i in members])
        positive = tf.where(table > 0, table, math.inf)
        parts.append([tf.reduce_max(table, 1), tf.reduce_min(positive, 1), tf.reduce_sum(table, 1)])
    order = [i for members in groups.values() for i in members]
    places = sorted(range(len(order)), key=order.__getitem__)
    return [tf.gather(tf.concat(field, 0), places) for field in zip(*parts, strict=True)]


def _padded_stack(vectors: Sequence[tf.Tensor]) -> tf.Tensor:
    lengths = [tf.size(v) if v.shape[0] is None else v.shape[0] for v in vectors]
    is_static = all(isinstance(length, int) for length in lengths)
    width = max(1, *lengths) if is_static else tf.reduce_max([1, *lengths])
    return tf.stack([tf.pad(v, [[0, width - n]]) for v, n in zip(vectors, lengths, strict=True)])


def count(tensor: tf.Tensor, axes: Sequence[int]) -> tf.Tensor | float:
    """The number of entries along some axes, and at least 1."""
    lengths = [tensor.shape[axis] for axis in axes]
    if None not in lengths:
        return float(max(math.prod(lengths), 1))
    known = tf.cast(tf.gather(tf.shape(tensor), list(axes)), tf.float32)
    return tf.maximum(tf.reduce_prod(known), 1.0)


def entry(vector: tf.Tensor, index: int) -> tf.Tensor:
    return tf.reshape(tf.slice(vector, [index], [1]), [])


def peaks(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """As the finite check finds them, so that XLA does it once. That of an empty tensor is 0."""
    return tf.unstack(tf.maximum(floats.peaks(tensors), 0.0)) if tensors else []
