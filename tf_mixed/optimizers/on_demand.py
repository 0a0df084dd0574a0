"""What `tf_mixed.horovod.DistributedOptimizer` puts around a bare optimizer.

It lives here so that saved models open without Horovod.
"""

from __future__ import annotations

import gc
from typing import Any

import keras
import tensorflow as tf

from tf_mixed import internals
from tf_mixed.backward import linearity
from tf_mixed.optimizers import misuse
from tf_mixed.optimizers.dynamic import MovingScaleOptimizer
from tf_mixed.rules.outer import OuterRule


@keras.saving.register_keras_serializable(package="tf_mixed")
class OnDemandLossScaleOptimizer(MovingScaleOptimizer):
    """Scales the loss dynamically if the step computes in float16, and otherwise not at all."""

    _sees_float16: bool | None = None

    @tf.autograph.experimental.do_not_convert
    def scale_loss(self, loss: Any) -> tf.Tensor:
        if self._sees_float16 is None or not tf.executing_eagerly():
            self._sees_float16 = bool(self._sees_float16) or _step_computes_in_float16()
        return super().scale_loss(loss)

    def _current_scale(self) -> tf.Tensor:
        return super()._current_scale() if self._sees_float16 else tf.constant(1.0)

    def _outer_rule(self) -> OuterRule:
        if self._sees_float16 is False:
            return OuterRule(min_scale=self.initial_scale, max_scale=self.initial_scale)
        return super()._outer_rule()

    def _on_missing_scale_loss(self) -> None:
        if self._sees_float16 is None:
            self._sees_float16 = False
            if _step_computes_in_float16():
                misuse.warn_once(
                    self._warned,
                    "This step computes in float16 but never calls `scale_loss`, so small "
                    "gradients will underflow. Differentiate `optimizer.scale_loss(loss)`.",
                )


def _step_computes_in_float16() -> bool:
    graph = internals.current_graph()
    if graph is not None:
        return linearity.computes_in_float16(graph.get_operations())
    # An eager step leaves no graph to read. Scaling for another model's layer does no harm.
    layers = (item for item in gc.get_objects() if issubclass(type(item), keras.Layer))
    return any(getattr(layer, "compute_dtype", None) == "float16" for layer in layers)
