"""Casts between the wide and the narrow form, written so that compilers treat them well.

Scales are applied in float32. Grappler and XLA fold a float16 factor into its neighbours, where it
overflows. XLA also drops a cast to float16 that a cast back follows, and then stores the float32
tensor, at twice the bytes. A negation between the two casts prevents that, and costs nothing.
"""

from __future__ import annotations

import math

import tensorflow as tf

from tf_mixed import finite, floats
from tf_mixed.compat import tf_xla

_MINUS_ZERO = 0x8000
_BELOW_RANGE = 2.0**-60


def narrowed(wide: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    if not tf_xla.will_be_compiled():
        return tf.cast(wide * scale, tf.float16)
    return -tf.cast(wide * -scale, tf.float16)


def narrowed_and_measured(wide: tf.Tensor, scale: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """`narrowed(wide, scale)`, and `floats.peak(wide)` as far as float16 can tell it.

    XLA would store `wide` to measure it, so on a GPU the result is measured. It keeps what matters:
    an entry that was not finite is NaN, one that overflowed is infinite, and one that was flushed
    is minus zero. The last two count as 2**16 and as float16's smallest number.
    """
    if not tf_xla.will_be_compiled() or _stores_wide():
        wide = tf_xla.optimization_barrier(wide)
        return narrowed(wide, scale), floats.peak(wide)
    negative = wide * -scale
    zero = tf.where(tf.equal(wide, 0), -_BELOW_RANGE, _BELOW_RANGE)
    negative = tf.where(tf.abs(negative) <= floats.FLOAT16_SMALLEST / 2, zero, negative)
    narrow = -tf.cast(tf.where(tf.math.is_finite(wide), negative, math.nan), tf.float16)

    bits = tf.bitcast(narrow, tf.uint16)
    magnitudes = tf.where(tf.equal(bits, _MINUS_ZERO), tf.ones([], tf.uint16), bits & 0x7FFF)
    peak = tf.cast(tf.bitcast(tf.reduce_max(magnitudes), tf.float16), tf.float32)
    peak = tf.where(tf.math.is_nan(peak), math.inf, tf.minimum(peak, 2.0**16))
    # Divide on purpose: XLA stores a quotient, but would recompute a product in each consumer.
    return narrow, peak / scale


def _stores_wide() -> bool:
    """On a CPU, XLA would compute a gradient anew for each reader, which costs more than bytes."""
    return finite.on_cpu()


def widened(narrow: tf.Tensor, inverse_scale: tf.Tensor | None) -> tf.Tensor:
    """A gradient without its scale, in float32 if it was in float16."""
    wide = tf.cast(narrow, tf.float32) if narrow.dtype == tf.float16 else narrow
    return wide if inverse_scale is None else wide * inverse_scale


def widened_activation(tensor: tf.Tensor) -> tf.Tensor:
    if not tf_xla.will_be_compiled():
        return tf.cast(tensor, tf.float32)
    return -tf.cast(-tensor, tf.float32)


def zero_list(like: tf.Tensor, dtype: tf.DType | None) -> tf.Tensor:
    """A tensor list of zeros, with the length and the shapes of `like`."""
    if like.op.type == "TensorListReserve":  # XLA may not know its shapes yet
        shape, length = like.op.inputs
    else:
        shape = tf.raw_ops.TensorListElementShape(input_handle=like, shape_type=tf.int32)
        length = tf.raw_ops.TensorListLength(input_handle=like)
    return tf.raw_ops.TensorListReserve(
        element_shape=shape, num_elements=length, element_dtype=dtype
    )
