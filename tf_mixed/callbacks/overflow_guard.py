"""`OverflowGuard`."""

from __future__ import annotations

import functools
import math
import os
import warnings
from typing import Any

import keras
import tensorflow as tf

from tf_mixed import settings
from tf_mixed.diagnosis import cause
from tf_mixed.fit import hooks
from tf_mixed.fit.runner import Client
from tf_mixed.optimizers import stalls
from tf_mixed.optimizers.adaptive import AdaptiveLossScaleOptimizer
from tf_mixed.optimizers.base import (
    ScalingOptimizer,
    applied_steps,
    scaling_optimizers_of,
    skips_of,
    step_of,
)
from tf_mixed.optimizers.outer_rule import DEFAULT_MIN_SCALE


class OverflowGuard(stalls.ExplainingCallback):
    """Keeps skipped steps out of the logged loss and metrics, and explains skips that go on.

    Args:
        warn_after: The skipped steps in a row after which it warns, naming the cause.
        stop_after: The skipped steps in a row after which `fit` ends, with the weights of the last
            applied step. `None` never stops. A `BackupAndRestore` callback then keeps its backup.

    Attributes:
        stopped: Whether it ended the last `fit`.
        message: Its latest explanation, or `None`.
    """

    def __init__(self, warn_after: int = 20, stop_after: int | None = 100) -> None:
        super().__init__()
        self.warn_after = settings.count("warn_after", warn_after)
        self.stop_after = None if stop_after is None else settings.count("stop_after", stop_after)
        self.stopped = False
        self.message: str | None = None
        self._optimizers: list[ScalingOptimizer] = []
        self._backups: list[keras.callbacks.BackupAndRestore] = []
        self._skips_in_a_row, self._readings = 0, list[float]()
        self._has_warned = False
        self._epoch_steps = 0
        self._applied_before_epoch: list[int] = []

    def on_train_begin(self, logs: Any = None) -> None:
        self._optimizers = scaling_optimizers_of(self.model, "OverflowGuard")
        others = hooks.all_callbacks()
        self._backups = [c for c in others if isinstance(c, keras.callbacks.BackupAndRestore)]
        self.stopped, self.message, self._skips_in_a_row, self._has_warned = False, None, 0, False
        client = Client(
            readings=self._readings,
            watched=[optimizer.consecutive_skips for optimizer in self._optimizers],
            optimizers=self._optimizers,
            skips_to_roll_back=skips_of(self._optimizers)._replace(restores_metrics=True),
            needs_batches=self._needs_batches,
            after_steps=self._check_skips,
            trained_nothing=self._trained_nothing,
        )
        hooks.attach(self.model, client)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch_steps = 0
        self._applied_before_epoch = list(map(applied_steps, self._optimizers))

    def on_train_end(self, logs: Any = None) -> None:
        hooks.detach_all(self.model)

    @property
    def _first_limit(self) -> int:
        return min(self.warn_after, self.stop_after or self.warn_after)

    def _needs_batches(self) -> bool:
        """Only while steps are being skipped do batches pass through Python, to be examined."""
        return self._skips_in_a_row > 0 or self._first_limit == 1

    def _trained_nothing(self) -> bool:
        """Whether some optimizer skipped every step of this epoch."""
        for optimizer, applied in zip(self._optimizers, self._applied_before_epoch, strict=False):
            skips = _consecutive_skips_of(optimizer)
            if skips and (applied_steps(optimizer) == applied or skips >= self._epoch_steps):
                return True
        return False

    def _check_skips(self, steps: int, batch: Any) -> None:
        stop_after, warn_after = self.stop_after or math.inf, self._first_limit
        self._epoch_steps += steps
        self._skips_in_a_row = int(max(self._readings))
        self._has_warned &= self._skips_in_a_row >= warn_after
        if batch is not None and self._skips_in_a_row >= stop_after:
            self.stopped = self.model.stop_training = True
            for backup in self._backups:
                self._protect_backup(backup)
            self._explain(batch, "Training stops, with the last good weights.")
        elif batch is not None and self._skips_in_a_row >= warn_after and not self._has_warned:
            self._has_warned = True
            self._explain(batch, "")

    def _protect_backup(self, backup: keras.callbacks.BackupAndRestore) -> None:
        """Keras takes the stopped run for complete, and would update the backup and delete it."""
        has_saved = tf.io.gfile.exists(os.fspath(backup.backup_dir))
        saving = ["on_train_batch_end", "on_epoch_end"] if has_saved else []  # else let it make one
        for event in ["on_train_end", *saving]:
            vars(backup)[event] = functools.partial(self._unless_stopped, backup, event)

    def _unless_stopped(self, backup: Any, event: str, *args: Any, **kwargs: Any) -> None:
        if not (self.stopped and backup.params is self.params):  # each `fit` has its own `params`
            getattr(type(backup), event)(backup, *args, **kwargs)

    def _explain(self, batch: Any, consequence: str) -> None:
        optimizer = max(self._optimizers, key=_consecutive_skips_of)
        batches = self.model.distribute_strategy.experimental_local_results(batch)
        explanation = cause.explain(self.model, batches, _scales_to_try(optimizer))
        skipped = f"The last {self._skips_in_a_row} steps were skipped."
        self.message = f"{skipped} {explanation} {consequence}".strip()
        warnings.warn(self.message, stacklevel=2)


def _consecutive_skips_of(optimizer: ScalingOptimizer) -> int:
    return int(optimizer.consecutive_skips.value.numpy())


def _scales_to_try(optimizer: ScalingOptimizer) -> list[float]:
    if isinstance(optimizer, AdaptiveLossScaleOptimizer):
        # The explanation runs under one scale, which must not overflow where the layers' own fit.
        return [max(min(1.0, *optimizer.layer_scales.values()), DEFAULT_MIN_SCALE), 1.0]
    # The scale has backed off since the steps failed, perhaps until the gradients vanish.
    scaler = step_of(optimizer).scaler
    return [float(scaler.outer_scale()), float(scaler.outer_state().last_good_scale)]
