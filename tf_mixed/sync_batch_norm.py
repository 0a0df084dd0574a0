"""Batch normalization over all Horovod ranks. It imports, and so loads, without Horovod."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_mixed import floats, world
from tf_mixed.compare import modes
from tf_mixed.compat import tf_traces

_LAYERS: weakref.WeakSet[SyncBatchNormalization] = weakref.WeakSet()
_LATEST_NAMES: dict[str, str] = {}  # of collectives, by the name of their layer


@keras.saving.register_keras_serializable(package="tf_mixed")
class SyncBatchNormalization(keras.layers.BatchNormalization):
    """`keras.layers.BatchNormalization`, with the statistics of all ranks' batches joined.

    Batches may differ in size. Without `hvd.init()` it is the ordinary layer.
    """

    def __init__(self, fused: bool = False, **kwargs: Any) -> None:
        if fused is not False:
            raise ValueError("SyncBatchNormalization does not support `fused`. Leave it out.")
        super().__init__(**kwargs)
        if not hasattr(super(), "_moments"):
            raise RuntimeError(
                f"SyncBatchNormalization cannot work with Keras {keras.__version__}, whose batch "
                "normalization has changed. Upgrade tf-mixed."
            )
        self.collective_name = ""  # by which the ranks match their layers
        self._is_loaded = False
        _LAYERS.add(self)

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        self._is_loaded = True

    def name_collective(self, name: str) -> None:
        if self.collective_name:
            tf_traces.retrace_users_of(self.weights)
        self.collective_name = _LATEST_NAMES[self.name] = name

    def _moments(self, inputs: tf.Tensor, mask: Any) -> Any:
        team = None if modes.is_dry_run() else world.team()
        if team is None or not team.is_distributed:
            return super()._moments(inputs, mask)
        if not self.collective_name:
            # If this rank alone has loaded the layer again, the others still use its old name.
            inherited = _LATEST_NAMES.get(self.name) if self._is_loaded else None
            self.name_collective(inherited or team.new_prefix("sum"))
        summing = team.differentiable_sum(self.collective_name)
        weights, axes = tf.ones_like(inputs), self._reduction_axes
        if mask is not None:
            weights *= tf.cast(mask, inputs.dtype)[..., None]
            inputs = tf.where(weights > 0, inputs, tf.zeros_like(inputs))
        # Reduce twice: the mean of squares minus the squared mean would lose digits.
        sums = [tf.reduce_sum(t, axes, keepdims=True) for t in (inputs, weights)]
        total, count = tf.unstack(summing(tf.stack(sums)))
        mean = tf.math.divide_no_nan(total, count)
        squares = weights * tf.math.squared_difference(inputs, tf.stop_gradient(mean))
        variance = summing(tf.reduce_sum(squares, axes, keepdims=True))
        return tf.squeeze(mean, axes), tf.squeeze(tf.math.divide_no_nan(variance, count), axes)


def owners_of(variables: Sequence[Any]) -> list[SyncBatchNormalization]:
    """In the order of those variables."""
    owners = {id(weight.value): layer for layer in _LAYERS for weight in layer.weights}
    found = (owners.get(id(floats.backend_value(variable))) for variable in variables)
    return list(dict.fromkeys(filter(None, found)))
