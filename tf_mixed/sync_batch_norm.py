"""Batch normalization over all Horovod ranks. It imports, and so loads, without Horovod."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_mixed import internals


@keras.saving.register_keras_serializable(package="tf_mixed")
class SyncBatchNormalization(internals.BatchNormalizationWithMoments):
    """`keras.layers.BatchNormalization`, with the statistics of all ranks' batches joined.

    Batches may differ in size. Without `hvd.init()` it is the ordinary layer.
    """

    def __init__(self, fused: bool = False, **kwargs: Any) -> None:
        if fused is not False:
            raise ValueError("SyncBatchNormalization does not support `fused`. Leave it out.")
        super().__init__(**kwargs)
        self._summing: Callable[[tf.Tensor], tf.Tensor] | None = None

    def moments(self, inputs: tf.Tensor, mask: Any, axes: list[int]) -> Any:
        horovod = sys.modules.get("tf_mixed.horovod")
        # A stateless scope means shape inference or a diagnosis, which a rank may run alone.
        if horovod is None or not horovod.is_initialized() or internals.in_stateless_scope():
            return None
        if not (team := horovod.team.Team()).is_distributed:
            return None
        if self._summing is None:
            self._summing = team.differentiable_sum()
        weights = tf.ones_like(inputs)
        if mask is not None:
            weights *= tf.cast(mask, inputs.dtype)[..., None]
            inputs = tf.where(weights > 0, inputs, tf.zeros_like(inputs))
        # Reduce twice: the mean of squares minus the squared mean would lose digits.
        sums = [tf.reduce_sum(t, axes, keepdims=True) for t in (inputs, weights)]
        total, count = tf.unstack(self._summing(tf.stack(sums)))
        mean = tf.math.divide_no_nan(total, count)
        squares = weights * tf.math.squared_difference(inputs, tf.stop_gradient(mean))
        variance = self._summing(tf.reduce_sum(squares, axes, keepdims=True))
        return tf.squeeze(mean, axes), tf.squeeze(tf.math.divide_no_nan(variance, count), axes)
