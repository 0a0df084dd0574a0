"""What a replica has seen since its last step.

It lives in variables because `scale_loss`, `unscale_gradients` and `apply` may run in different
functions, and any number of times per step. It is no part of the saved state.
"""

from __future__ import annotations

import tensorflow as tf


class Note:
    """A variable of which each replica has a copy of its own, zero at first."""

    def __init__(self, *shape: int, dtype: tf.DType = tf.float32) -> None:
        with tf.init_scope():
            self.variable = tf.Variable(
                tf.zeros(shape, dtype),
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.MEAN,
            )

    def read(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.variable)

    def write(self, value: tf.Tensor) -> None:
        self.variable.assign(value)

    def raise_to(self, value: tf.Tensor) -> None:
        self.write(tf.maximum(self.read(), value))

    def take(self) -> tf.Tensor:
        value = self.read()
        self.write(tf.zeros_like(value))
        return value
