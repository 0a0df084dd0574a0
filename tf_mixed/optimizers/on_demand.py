"""What `tf_mixed.horovod.DistributedOptimizer` puts around a bare optimizer.

It lives here so that saved models open without Horovod.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, final

import keras
import tensorflow as tf

from tf_mixed.compat import tf_graphs, tf_tapes
from tf_mixed.graph import self_scaled
from tf_mixed.optimizers.base import ScalingOptimizer
from tf_mixed.optimizers.dynamic import DynamicSettings
from tf_mixed.optimizers.outer_rule import OuterRule
from tf_mixed.optimizers.scaler import LossObservation, NewVariable, Scaler
from tf_mixed.optimizers.update import UpdateOutcome


@final
class OnDemandScaler(Scaler):
    """A dynamic scale if the step computes in float16, and otherwise none.

    An eager step has no graph to read, so Keras's global policy stands for it. If that is not
    float16, the ops of the first backward pass decide for all later steps.
    """

    settings: DynamicSettings

    def __init__(self, settings: DynamicSettings, new_variable: NewVariable) -> None:
        super().__init__(settings, new_variable)
        self._is_needed: bool | None = None
        self._first_backward_pass = contextlib.ExitStack()
        self._ran_float16 = False

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        if not tf.executing_eagerly():
            self._first_backward_pass.close()
            self._is_needed = self._is_needed or _computes_in_float16()
        elif self._is_needed is None:
            self._is_needed = _computes_in_float16()
            if not self._is_needed:
                self._first_backward_pass.enter_context(tf_tapes.after_each_op(self._look_at))
        return super().scale_loss(loss)

    def _look_at(self, op_type: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        tensors = filter(tf.is_tensor, (*inputs, *outputs))
        self._ran_float16 |= any(tensor.dtype == tf.float16 for tensor in tensors)

    def update(self, observation: LossObservation, outcome: UpdateOutcome) -> None:
        self._first_backward_pass.close()
        if self._ran_float16:
            self._is_needed = True
        super().update(observation, outcome)

    def outer_rule(self) -> OuterRule:
        if self._is_needed is False:
            start = self.settings.initial_scale
            return OuterRule(min_scale=start, max_scale=start)
        return self.settings.outer_rule()

    def outer_scale(self) -> tf.Tensor:
        return super().outer_scale() if self._is_needed else tf.constant(1.0)

    def warn_of_missing_scale_loss(self) -> None:
        if self._is_needed is None:
            self._is_needed = False
            if _computes_in_float16():
                self.warn_once(
                    "This step computes in float16 but never calls `scale_loss`, so small "
                    "gradients will underflow. Differentiate `optimizer.scale_loss(loss)`."
                )


def _computes_in_float16() -> bool:
    if (graph := tf_graphs.current_graph()) is not None:
        return self_scaled.computes_in_float16(graph.get_operations())
    return bool(keras.mixed_precision.global_policy().compute_dtype == "float16")


@keras.saving.register_keras_serializable(package="tf_mixed")
class OnDemandLossScaleOptimizer(ScalingOptimizer):
    """Scales the loss dynamically if the step computes in float16, and otherwise not at all."""

    def __init__(
        self, inner_optimizer: keras.Optimizer, name: str | None = None, **settings: Any
    ) -> None:
        super().__init__(inner_optimizer, OnDemandScaler, DynamicSettings(**settings), name)
