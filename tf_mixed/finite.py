"""The exact check for infinities and NaNs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_mixed import devices, floats
from tf_mixed.compat import tf_xla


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
        values = item.values if sparse else floats.backend_value(item)
        values = item.flat_values if isinstance(item, tf.RaggedTensor) else values
        tensor = tf.convert_to_tensor(values)
        if not (tensor.dtype.is_floating or tensor.dtype.is_complex):
            continue
        if sparse or not tensor.shape.is_fully_defined():
            # XLA would compile again for every new length.
            verdicts.append(is_all_finite(tensor))
        else:
            by_device[tensor.device].append(tensor)
    as_it_is = tf_xla.in_xla() or not devices.may_use_xla()
    check = _each_finite if as_it_is else _each_finite_compiled
    for device, group in by_device.items():
        with devices.on(device):
            verdicts.append(check(group))
    return conjunction(verdicts)


def is_all_finite(tensor: tf.Tensor) -> tf.Tensor:
    """The check of one tensor, uncompiled."""
    if tensor.dtype.is_complex:
        return is_all_finite(tf.math.real(tensor)) & is_all_finite(tf.math.imag(tensor))
    return tf.reduce_all(tf.math.is_finite(tensor))


def sums_first(
    tensors: Sequence[tuple[tf.Tensor, tf.DType]],
    exact: Callable[[int], tf.Tensor],
    suffices: Any = True,
) -> tf.Tensor:
    """Whether `exact(i)` holds for each tensor, which comes with the format that it must fit.

    On a CPU, XLA sums twice as fast as it reduces booleans. A finite sum of the float32 tensors
    proves that every term is finite, and if that `suffices`, they need no second look. On a GPU
    that branch would stall the host.
    """
    summed = {i: t for i, (t, to) in enumerate(tensors) if t.dtype == to == tf.float32 and on_cpu()}
    verdicts = [exact(i) for i in range(len(tensors)) if i not in summed]
    if summed:
        total = tf.reduce_sum(tf.stack([tf.reduce_sum(tensor) for tensor in summed.values()]))
        is_proved = tf.math.is_finite(total) & suffices
        verdicts.append(
            tf.cond(
                is_proved, lambda: tf.constant(True), lambda: conjunction([*map(exact, summed)])
            )
        )
    return conjunction(verdicts)


def on_cpu() -> bool:
    """Whether there is no GPU. Under XLA, the fastest forms of check and update depend on it."""
    return not tf.config.get_visible_devices("GPU")


def conjunction(verdicts: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.reduce_all(tf.stack(verdicts)) if verdicts else tf.constant(True)


def _each_finite(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return sums_first([(t, t.dtype) for t in tensors], lambda i: is_all_finite(tensors[i]))


_compiled = tf.function(_each_finite, jit_compile=True, autograph=False)


def _each_finite_compiled(tensors: list[tf.Tensor]) -> tf.Tensor:
    # Call a concrete function. Otherwise TensorFlow warns of retracing after a few lists.
    return _compiled.get_concrete_function(tensors)(tensors)
