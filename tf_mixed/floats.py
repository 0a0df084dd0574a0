"""Float formats, and exact arithmetic on powers of two."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

FLOAT16_MAX = 65504.0
FLOAT16_SMALLEST = 2.0**-24
FLOAT16_SMALLEST_NORMAL = 2.0**-14
# A scale and its reciprocal must both be normal float32 numbers: processors flush the others.
SMALLEST_SCALE = 2.0**-126
LARGEST_SCALE = 2.0**126


def backend_value(value: Any) -> Any:
    """The `tf.Variable` behind a Keras variable; anything else as it is."""
    return value.value if isinstance(value, keras.Variable) else value


def widened(tensor: tf.Tensor) -> tf.Tensor:
    """`tensor` in float32 if its format is narrower than that."""
    narrow = tensor.dtype in (tf.float16, tf.bfloat16)
    return tf.cast(tensor, tf.float32) if narrow else tensor


def times(tensor: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """`tensor * factor`, computed and returned in float32 at least."""
    tensor = widened(tensor)
    return tensor * tf.cast(factor, tensor.dtype)


def floor_to_power_of_two(value: tf.Tensor) -> tf.Tensor:
    """The largest power of two at or below a positive float32, by clearing its mantissa."""
    # Unsigned, because TensorFlow keeps int32 tensors on the host.
    bits = tf.bitwise.bitwise_and(tf.bitcast(value, tf.uint32), tf.constant(0x7F800000, tf.uint32))
    return tf.bitcast(bits, tf.float32)


def largest_magnitude(tensor: tf.Tensor) -> tf.Tensor:
    """max |tensor| as a float32, and 0 if it is empty. XLA may pass over a NaN."""
    return tf.maximum(tf.cast(tf.reduce_max(tf.abs(tensor)), tf.float32), 0.0)
