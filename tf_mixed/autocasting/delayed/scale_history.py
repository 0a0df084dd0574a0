"""The history of the operands' scales, and how often they failed. The optimizer saves both."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, final

import numpy as np
import tensorflow as tf

from tf_mixed.autocasting.delayed import operand_scales, tracking
from tf_mixed.autocasting.delayed.operand_scales import StepObservation
from tf_mixed.optimizers import base, saving


class Retakes(NamedTuple):
    """The order is part of the saved format."""

    retaken_steps: int = 0
    debt: int = 0  # rises with each retaken step, and falls with each step
    latest_step: int = 0  # that was retaken


@final
class ScaleHistory:
    """An optimizer's `Judge`. All replicas hold the same values.

    Attributes:
        divisors: A row for each role, and one with the cure that each product has got for good.
        retakes: The fields of `Retakes`.
        report: The last attempt's observation, with its verdicts in the last row. It is not saved.
    """

    def __init__(self, optimizer: base.ScalingOptimizer) -> None:
        saved = base.scale_history_of(optimizer)
        self.divisors, self.retakes = saved[saving.DIVISORS], saved[saving.RETAKES]
        with base.variable_scope_of(optimizer):
            self.report = tf.Variable(tf.zeros(self.divisors.shape), trainable=False)
        self._measured: tracking.Measured | None = None

    @classmethod
    def of(cls, optimizer: base.ScalingOptimizer) -> ScaleHistory:
        if not isinstance(history := base.step_of(optimizer).judge, ScaleHistory):
            history = base.step_of(optimizer).judge = cls(optimizer)
        return history

    def measured(self) -> tracking.Measured:
        """The last row of `divisors`. No step changes it, so it is seldom read."""
        self._measured = self._measured or tracking.Measured.of(self.divisors.value.numpy()[-1])
        return self._measured

    def forget_measured(self) -> None:
        self._measured = None

    def write(self, divisors: np.ndarray, retakes: Retakes) -> None:
        self.divisors.assign(divisors)
        self.retakes.assign(retakes)
        self._measured = tracking.Measured.of(divisors[-1])

    def observe(
        self, gradients: Sequence[Any], variables: Sequence[Any], is_alone: bool
    ) -> tuple[Sequence[Any], StepObservation] | None:
        if (tracker := tracking.current()) is None:
            return None
        gradients, observation = tracker.close(gradients, variables)
        if observation is None and is_alone:
            return None
        return gradients, observation or StepObservation.blank()  # another replica may have one

    def update(self, observation: StepObservation) -> tf.Tensor:
        state = tf.convert_to_tensor(self.divisors)
        is_sound = tf.equal(tf.reduce_max(observation.is_unsound), 0.0)
        following = operand_scales.next_divisors(state[:-1], observation.divisors)
        self.divisors.assign(tf.concat([tf.where(is_sound, following, state[:-1]), state[-1:]], 0))
        self.report.assign(tf.concat([observation.divisors, observation.is_unsound[None]], 0))
        return is_sound

    def was_unsound(self) -> tf.Tensor:
        return tf.reduce_max(self.report.read_value()[-1]) > 0

    def read_retakes(self) -> Retakes:
        return Retakes(*map(int, np.asarray(self.retakes.value.numpy())))
