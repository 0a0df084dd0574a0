"""What an optimizer remembers for `autocast`: the operands' levels, and how often they failed."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, final

import keras
import numpy as np
import tensorflow as tf

from tf_mixed.autocasting.delayed import operand_scales
from tf_mixed.autocasting.delayed.operand_scales import MAX_PRODUCTS, ROLES, Observation
from tf_mixed.compat import tf_traces

NAMES = LEVELS, HISTORY = ("operand_levels", "retake_history")  # part of the saved format


class History(NamedTuple):
    """The order is part of the saved format."""

    retaken_steps: int = 0
    debt: int = 0  # rises with each retaken step, and falls with each step
    latest_step: int = 0  # that was retaken


@final
class Memory:
    """All replicas hold the same values.

    Attributes:
        levels: A row for each role, and one that is 1 for each product that is measured for good.
        history: The fields of `History`.
        report: The last attempt's `Observation`, its verdicts in the last row. It is not saved.
    """

    def __init__(self, new_variable: Callable[[str, tf.Tensor], keras.Variable]) -> None:
        with tf.init_scope(), tf_traces.without_retracing():
            blank = tf.zeros([len(ROLES) + 1, MAX_PRODUCTS])
            first = tf.concat([blank[:-1] + 1, blank[-1:]], 0)
            values = (first, tf.constant(History(), tf.int64))
            self.variables = dict(zip(NAMES, map(new_variable, NAMES, values), strict=True))
            self.levels, self.history = self.variables.values()
            self.report = tf.Variable(blank, trainable=False)

    def update(self, observation: Observation) -> tf.Tensor:
        """Returns whether the step was sound."""
        state = tf.convert_to_tensor(self.levels)
        following = operand_scales.next_levels(state[:-1], observation)
        self.levels.assign(tf.concat([following, state[-1:]], 0))
        self.report.assign(tf.concat([observation.levels, observation.is_unsound[None]], 0))
        return tf.equal(tf.reduce_max(observation.is_unsound), 0.0)

    def was_unsound(self) -> tf.Tensor:
        return tf.reduce_max(self.report.read_value()[-1]) > 0

    def read_history(self) -> History:
        return History(*map(int, np.asarray(self.history.value.numpy())))
