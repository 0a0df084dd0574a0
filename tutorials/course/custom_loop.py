"""A training step written by hand, with accumulation and a moving average of the weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

import tf_mixed


class Trainer(keras.Model):
    """All the state of a run. It is a Keras model only so that `save_weights` saves it whole.

    Args:
        build: Makes the network. It is called twice, the second time for the average.
        loss: Returns the mean loss from the network, a batch and the other arguments of `step`.
        micro_batches: The parts in which a batch goes through the network, to save memory.
        zero_nans: Whether to replace gradient entries that are not finite by zero. That hides
            them from the optimizer, which then applies a wrong gradient. It is here to compare.
    """

    def __init__(
        self,
        build: Callable[[], keras.Model],
        loss: Callable[..., tf.Tensor],
        optimizer: keras.Optimizer,
        micro_batches: int = 1,
        zero_nans: bool = False,
    ) -> None:
        super().__init__()
        self.network, self.average = build(), build()
        self.average.set_weights(self.network.get_weights())
        self.average.trainable = False
        self.bad_steps = self.add_weight((), "zeros", "int64", trainable=False)  # on this rank
        self._loss_of, self._micro_batches, self._zero_nans = loss, micro_batches, zero_nans
        self.compile(optimizer)
        optimizer.build(self.network.trainable_weights)
        self.built = True

    # The tape and `unscale_gradients` share a function, which per-layer scales need.
    @tf.function(jit_compile=True, autograph=False)
    def _gradients(self, batch: Any, *arguments: Any) -> tuple[tf.Tensor, list[tf.Tensor]]:
        weights = self.network.trainable_weights
        with tf.GradientTape() as tape:
            loss = self._loss_of(self.network, batch, *arguments) / self._micro_batches
            scaled = self.optimizer.scale_loss(loss)
        return loss, self.optimizer.unscale_gradients(tape.gradient(scaled, weights), weights)

    # Not compiled as a whole, because XLA cannot compile Horovod's allreduce.
    @tf.function(autograph=False)
    def step(self, batch: tuple[tf.Tensor, ...], *arguments: Any) -> tf.Tensor:
        parts = zip(*(tf.split(tensor, self._micro_batches) for tensor in batch), strict=True)
        losses, by_part = zip(*(self._gradients(part, *arguments) for part in parts), strict=True)
        gradients = [tf.add_n(list(each)) for each in zip(*by_part, strict=True)]
        self.bad_steps.assign_add(tf.cast(~tf_mixed.all_finite(gradients), tf.int64))
        if self._zero_nans:
            gradients = [tf.where(tf.math.is_finite(g), g, 0.0) for g in gradients]
        self.optimizer.apply_unscaled(gradients, self.network.trainable_weights)
        self._update_average()
        return tf.add_n(list(losses))

    def _update_average(self) -> None:
        # A short memory at first, so that the random start fades. A skipped step does not count.
        applied = tf.cast(self.optimizer.iterations, tf.float32)
        rate = tf.where(self.optimizer.last_step_skipped, 0.0, tf.maximum(9 / (10 + applied), 1e-3))
        for mean, weight in zip(self.average.weights, self.network.weights, strict=True):
            mean.assign_add(rate * (weight.value - mean.value))
