"""Keeps ranks from waiting for one that has run out of data or stopped training.

Each rank answers before each step, once when its epoch ends, and once when its `fit` ends. The
first answer other than "step" ends the epoch or the run for everyone.
"""

from __future__ import annotations

import warnings
import weakref

import keras
import tensorflow as tf

from tf_mixed.horovod import collectives
from tf_mixed.horovod.consistency import assert_in_sync

_STEP, _EPOCH_OVER, _STOPPING, _LEAVING = range(4)


@tf.function(autograph=False)
def _gather(answers: tf.Tensor) -> tf.Tensor:
    with tf.device("CPU:0"):
        return collectives.maximum(answers, "roll_call")


class RollCall:
    def __init__(self, model: keras.Model, check_every: int | None) -> None:
        self._model: keras.Model = weakref.proxy(model)
        self._check_every = check_every
        self._answers = tf.unstack(tf.eye(4))
        self._steps = self._epoch_start = 0
        self._in_epoch = False
        self.someone_left = False

    def begin_epoch(self) -> None:
        self._in_epoch, self._epoch_start = True, self._steps

    def is_epoch_empty(self) -> bool:
        return self._steps == self._epoch_start

    def before_step(self) -> bool:
        """Whether every rank is about to take this step."""
        return self._in_epoch and self._call(_STEP)

    def after_step(self) -> None:
        self._steps += 1
        if self._check_every and (self._steps == 1 or self._steps % self._check_every == 0):
            assert_in_sync(self._model.trainable_variables)

    def end_epoch(self) -> None:
        if self._in_epoch:
            self._call(_STOPPING if self._model.stop_training else _EPOCH_OVER)

    def leave(self) -> None:
        if not self.someone_left:
            self._call(_LEAVING)

    def _call(self, answer: int) -> bool:
        heard = _gather(self._answers[answer]).numpy()
        self.someone_left = bool(heard[_LEAVING])
        self._in_epoch = not heard[_EPOCH_OVER:].any()
        if heard[_STOPPING] or heard[_LEAVING]:
            self._model.stop_training = True
        elif heard[_EPOCH_OVER]:
            if answer == _STEP:
                warnings.warn(
                    "Another rank ran out of data, so this epoch ends early here and the rest of "
                    "this rank's shard is unused. Give all ranks the same number of batches.",
                    stacklevel=2,
                )
            if self._check_every and self._steps:
                assert_in_sync(self._model.trainable_variables)
        return self._in_epoch


# The roll call of each model that is in a `fit`, shared by its callbacks.
ACTIVE: weakref.WeakKeyDictionary[keras.Model, RollCall] = weakref.WeakKeyDictionary()
