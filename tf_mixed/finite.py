"""The exact check for infinities and NaNs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_mixed import floats, internals


@tf.autograph.experimental.do_not_convert
def all_finite(tensors: Any) -> tf.Tensor:
    """Whether every entry of every tensor is finite, as a scalar boolean tensor.

    The check is exact, and is compiled by XLA even where the caller is not.

    Args:
        tensors: A tensor or a nested structure of them. It may hold variables, arrays, sparse
            gradients and `None`.

    >>> bool(all_finite([tf.constant([6e4, 6e4], "float16"), None]))
    True
    >>> bool(all_finite({"w": tf.constant([1.0, float("nan")])}))
    False
    """
    by_device: dict[str, list[tf.Tensor]] = defaultdict(list)
    verdicts = []
    for item in tf.nest.flatten(tensors):
        if item is None:
            continue
        sparse = isinstance(item, tf.IndexedSlices | tf.SparseTensor | tf.RaggedTensor)
        values = getattr(item, "flat_values", item.values) if sparse else floats.backend_value(item)
        tensor = tf.convert_to_tensor(values)
        if not (tensor.dtype.is_floating or tensor.dtype.is_complex):
            continue
        if sparse or not tensor.shape.is_fully_defined():
            # XLA would compile again for every new length.
            verdicts.append(is_all_finite(tensor))
        else:
            by_device[tensor.device].append(tensor)
    check = _each_finite if internals.in_xla() else _each_finite_compiled
    for device, group in by_device.items():
        with tf.device(device or tf.DeviceSpec()):
            verdicts.append(check(group))
    return conjunction(verdicts)


def is_all_finite(tensor: tf.Tensor) -> tf.Tensor:
    """The check of one tensor, uncompiled."""
    if tensor.dtype.is_complex:
        return is_all_finite(tf.math.real(tensor)) & is_all_finite(tf.math.imag(tensor))
    return tf.reduce_all(tf.math.is_finite(tensor))


def sums_first(
    tensors: Sequence[tf.Tensor], exact: Callable[[], tf.Tensor], suffices: Any = True
) -> tf.Tensor:
    """`exact()`, which is true whenever the sum of the float32 `tensors` is finite and `suffices`.

    On a CPU, XLA sums twice as fast as it reduces booleans. A finite sum proves that every term is
    finite, so only one that is not needs a second look. On a GPU that branch would stall the host.
    """
    if not tensors or not on_cpu():
        return exact()
    total = tf.reduce_sum(tf.stack([tf.reduce_sum(tensor) for tensor in tensors]))
    return tf.cond(tf.math.is_finite(total) & suffices, lambda: tf.constant(True), exact)


def on_cpu() -> bool:
    """Whether there is no GPU. Under XLA, the fastest forms of check and update depend on it."""
    return not tf.config.get_visible_devices("GPU")


def conjunction(verdicts: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.reduce_all(tf.stack(verdicts)) if verdicts else tf.constant(True)


def _each_finite(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    wide = [tensor for tensor in tensors if tensor.dtype == tf.float32]
    others = [is_all_finite(tensor) for tensor in tensors if tensor.dtype != tf.float32]
    verdict = sums_first(wide, lambda: conjunction([is_all_finite(tensor) for tensor in wide]))
    return conjunction([verdict, *others])


_compiled = tf.function(_each_finite, jit_compile=True, autograph=False)


def _each_finite_compiled(tensors: list[tf.Tensor]) -> tf.Tensor:
    # Through a concrete function, or TensorFlow warns of retracing after a few different lists.
    return _compiled.get_concrete_function(tensors)(tensors)
