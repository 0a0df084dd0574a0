"""Float formats, and exact arithmetic on powers of two."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

from tf_mixed.compat import tf_xla

FLOAT16_MAX = 65504.0
FLOAT16_SMALLEST = 2.0**-24
FLOAT16_SMALLEST_NORMAL = 2.0**-14
# A scale and its reciprocal must both be normal float32 numbers: processors flush the others.
SMALLEST_SCALE = 2.0**-126
LARGEST_SCALE = 2.0**126
_LONGEST_ROW = 2**12


def backend_value(value: Any) -> Any:
    """The `tf.Variable` behind a Keras variable; anything else as it is."""
    return value.value if isinstance(value, keras.Variable) else value


def name_of(variable: Any) -> str:
    """A Keras variable's path, or the name of one of TensorFlow's."""
    return str(variable.path if isinstance(variable, keras.Variable) else variable.name)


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
    # Use unsigned integers: TensorFlow keeps int32 tensors on the host.
    bits = tf.bitwise.bitwise_and(tf.bitcast(value, tf.uint32), tf.constant(0x7F800000, tf.uint32))
    return tf.bitcast(bits, tf.float32)


def nearest_power_of_two(value: tf.Tensor) -> tf.Tensor:
    """The power of two that lies between 2/3 and 4/3 of a positive float32."""
    if tf_xla.in_xla():  # XLA can fuse this one op into the kernel of a preceding sum
        return tf.stop_gradient(without_mantissa(value))
    return floor_to_power_of_two(value * (4 / 3))


def inverse_power_of_two(value: tf.Tensor) -> tf.Tensor:
    """1 / floor_to_power_of_two(value). XLA would give a division a kernel of its own."""
    exponent = tf.constant(0x7F800000, tf.uint32)
    bits = tf.bitwise.bitwise_and(tf.bitwise.invert(tf.bitcast(value, tf.uint32)), exponent)
    return tf.bitcast(bits, tf.float32) * 0.5


def power_of_two(exponent: tf.Tensor) -> tf.Tensor:
    """2 ** floor(exponent) exactly, for float32 exponents from -126 to 127."""
    return tf.bitcast(tf.cast((tf.floor(exponent) + 127) * 2.0**23, tf.uint32), tf.float32)


def largest_magnitude(tensor: tf.Tensor) -> tf.Tensor:
    """max |tensor| as a float32, and 0 if it is empty. XLA may pass over a NaN."""
    return tf.maximum(tf.cast(tf.reduce_max(tf.abs(tensor)), tf.float32), 0.0)


def peak(tensor: tf.Tensor, axis: list[int] | None = None) -> tf.Tensor:
    """max |tensor| as a float32: inf if any entry is not finite, and at most 0 if there is none."""
    size = tf.abs(tensor)
    if tf_xla.in_xla():
        # Magnitudes are ordered like their bits, with NaNs last. This form reads each entry once,
        # so XLA need not store the tensor.
        bits = tf.bitcast(size, tf.as_dtype(f"uint{8 * size.dtype.size}"))
        size, axis = tf.bitcast(tf.reduce_max(bits, axis), size.dtype), []
    # XLA's maximum can pass over a NaN, and any function may be compiled after it was traced.
    size = tf.where(size < math.inf, size, tf.constant(math.inf, size.dtype))
    return tf.cast(tf.reduce_max(size, axis), tf.float32)


def peaks(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """The `peak` of each tensor, as a vector.

    On a GPU, XLA reduces a small tensor in one kernel, and a large one in two. Here all tensors
    share the last.
    """
    axes = {
        i: a for i, tensor in enumerate(tensors) if (a := _first_axes(tensor.shape)) is not None
    }
    if not (axes and tf_xla.will_be_compiled()):
        return tf.stack([peak(tensor) for tensor in tensors])
    columns = [tf.reshape(peak(tensors[i], first), [-1]) for i, first in axes.items()]
    width = max(column.shape[0] for column in columns)
    # Avoid `pad` and `gather`: `xla.py` does not compile an update that holds either.
    rows = tf.stack([tf.concat([c, tf.zeros(width - c.shape[0])], 0) for c in columns])
    shared = dict(zip(axes, tf.unstack(tf.reduce_max(rows, axis=1)), strict=True))
    return tf.stack([shared[i] if i in shared else peak(t) for i, t in enumerate(tensors)])


def partial_peaks(tensor: tf.Tensor) -> tf.Tensor:
    """Values whose maximum is its `peak`, as far as one kernel gets."""
    return peak(tensor, _first_axes(tensor.shape))


def _first_axes(shape: tf.TensorShape) -> list[int] | None:
    """The axes to reduce before the shared kernel. None if the tensor does not suit it."""
    entries = shape.num_elements() or 0
    if 0 < entries <= _LONGEST_ROW:
        return []
    is_large = entries > 2**14 and shape.rank > 1 and shape[-1] <= _LONGEST_ROW
    return list(range(shape.rank - 1)) if is_large else None


def without_mantissa(tensor: tf.Tensor) -> tf.Tensor:
    """Each float32 rounded to the nearest power of two, by one op that only XLA has."""
    return gen_xla_ops.xla_reduce_precision(tensor, exponent_bits=8, mantissa_bits=0)
