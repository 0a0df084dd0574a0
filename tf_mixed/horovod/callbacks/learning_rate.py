"""Callbacks that change the learning rate as the epochs pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import horovod.tensorflow as raw
import keras
import tensorflow as tf

from tf_mixed import settings
from tf_mixed.compat import keras_optimizers
from tf_mixed.fit import hooks
from tf_mixed.fit.runner import Client
from tf_mixed.horovod.team import Team


@tf.function(autograph=False)
def _multiply(variables: list[tf.Variable], factor: tf.Tensor) -> None:
    for variable in variables:
        variable.assign(variable * tf.cast(factor, variable.dtype))


class LearningRateScheduleCallback(hooks.HookedCallback):
    """Sets the rate to `initial_lr * multiplier(epoch)` from `start_epoch` until `end_epoch`.

    Args:
        initial_lr: The rate that is multiplied.
        multiplier: A function of the epoch. A number m stands for `m ** (epoch - start_epoch)`,
            as in Horovod 0.28.
        start_epoch: The first epoch that is adjusted.
        end_epoch: The first epoch that is not, or `None`.
        staircase: Whether to adjust once per epoch, or at every batch with a fractional epoch.
        momentum_correction: Whether momentum gathered so far follows the change of rate.
        steps_per_epoch: Needed without `staircase` if Keras cannot tell the length of the data.
        process_set: The ranks that train together.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        process_set: Any = raw.global_process_set,
    ) -> None:
        super().__init__()
        self._team = Team(process_set)
        self.initial_lr = settings.real("initial_lr", initial_lr, above=0)
        self.multiplier = multiplier
        self.start_epoch, self.end_epoch = start_epoch, end_epoch
        self.staircase, self.momentum_correction = staircase, momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self._epoch, self._steps = 0, 1
        self._rate_before: float | None = None  # set until a step has run at the new rate

    def on_train_begin(self, logs: Any = None) -> None:
        self._rate_before = None
        hooks.attach(self.model, Client(before_steps=self._correct_momentum))
        if self.staircase:
            return
        # Ranks with shards of different lengths must still set the same rates.
        own = self.steps_per_epoch or self.params.get("steps")
        lengths = self._team.gather(own, "epoch_length").values()
        if not all(lengths):
            raise ValueError(
                f"{type(self).__name__} cannot tell the length of an epoch. Pass it "
                "`steps_per_epoch`."
            )
        self._steps = min(lengths)

    def on_train_end(self, logs: Any = None) -> None:
        hooks.detach_all(self.model)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        ended = self.end_epoch is not None and self._epoch >= self.end_epoch
        if self._epoch >= self.start_epoch and not ended and (batch == 0 or not self.staircase):
            self._adjust(self._epoch + (0 if self.staircase else batch / self._steps))

    def _adjust(self, epoch: float) -> None:
        optimizer, by = self.model.optimizer, self.multiplier
        self._rate_before = float(optimizer.learning_rate)
        factor = by(epoch) if callable(by) else by ** (epoch - self.start_epoch)
        optimizer.learning_rate = float(self.initial_lr * factor)

    def _correct_momentum(self) -> None:
        # Horovod changes `momentum` for one step. In Keras 3 that is a constant of the graph, so
        # the buffers that it multiplies are changed instead.
        optimizer = self.model.optimizer
        velocities = velocities_of(keras_optimizers.innermost(optimizer))
        if self.momentum_correction and velocities and self._rate_before:
            ratio = float(optimizer.learning_rate) / self._rate_before
            _multiply([velocity.value for velocity in velocities], tf.constant(ratio))
        self._rate_before = None

    def _restore_rate(self) -> None:
        """Undoes a change for a step that never ran, as on a rank with a longer shard."""
        if self._rate_before is not None:
            self.model.optimizer.learning_rate, self._rate_before = self._rate_before, None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._restore_rate()
        if logs is not None:
            logs["lr"] = float(self.model.optimizer.learning_rate)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate in a line from `initial_lr / size()` to `initial_lr` over `warmup_epochs`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
        process_set: Any = raw.global_process_set,
    ) -> None:
        def multiplier(epoch: float) -> float:
            progress = min((epoch + 1 / self._steps) / warmup_epochs, 1)
            size = len(self._team.ranks)
            return float((1 + progress * (size - 1)) / size)

        super().__init__(
            *(initial_lr, multiplier, 0, warmup_epochs, False),
            *(momentum_correction, steps_per_epoch, process_set),
        )
        self.warmup_epochs, self.verbose = warmup_epochs, verbose

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._restore_rate()
        if epoch < self.warmup_epochs <= epoch + 1:
            self._adjust(self.warmup_epochs)  # `steps_per_execution` may pass over the last batch
            self._correct_momentum()
            if self.verbose and self._team.is_first:
                print(
                    f"\nEpoch {epoch + 1}: the learning rate is warmed up to {self.initial_lr:g}."
                )
        super().on_epoch_end(epoch, logs)


def velocities_of(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The momentum buffers of SGD and RMSprop, which have the learning rate folded in."""
    if not getattr(optimizer, "momentum", 0):
        return []
    buffers = getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", [])
    return [buffer for buffer in buffers if buffer is not None]
