"""Warns when a `fit` without `OverflowGuard` updates nothing. Importing it registers its hook."""

from __future__ import annotations

import warnings
from typing import Any, final

import keras
import numpy as np

from tf_mixed.callbacks.overflow_guard import OverflowGuard
from tf_mixed.compat import keras_models
from tf_mixed.diagnosis import cause
from tf_mixed.fit import hooks
from tf_mixed.optimizers.base import ScalingOptimizer, applied_steps

# A dynamic scale needs some skips to settle. So very short epochs count together, or at the end.
_FEWEST_SKIPS = 20


@final
class _StallWatcher(hooks.OneRunCallback):
    def __init__(self, optimizer: ScalingOptimizer) -> None:
        super().__init__()
        self._optimizer, self._has_warned, self._loss = optimizer, False, None
        self._before = (0, 0)
        self._skips = 0  # of the latest epochs, as far as those had no update

    def _counts(self) -> tuple[int, int]:
        return applied_steps(self._optimizer), int(self._optimizer.skipped_steps.value.numpy())

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._before = self._counts()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        applied, skipped = np.subtract(self._counts(), self._before)
        self._skips, self._loss = 0 if applied else self._skips + skipped, (logs or {}).get("loss")
        self._has_warned &= not applied
        if self._skips >= _FEWEST_SKIPS:
            self._warn()

    def on_train_end(self, logs: Any = None) -> None:
        if self._skips:
            self._warn()

    def _warn(self) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        is_finite = self._loss is not None and np.isfinite(self._loss).all()
        advice = f"The loss is finite. If the data holds NaN: {cause.MASKED_NAN} " * bool(is_finite)
        if self._skips < _FEWEST_SKIPS:
            advice = f"So few may only be a loss scale that is still settling. {advice}"
        steps = "1 step was" if self._skips == 1 else f"{self._skips} steps were"
        warnings.warn(
            f"A whole epoch had no update: {steps} skipped, for gradients that were not finite. "
            f"{advice}The callback `tf_mixed.OverflowGuard()` names the cause.",
            stacklevel=2,
        )


def _add_to_fit(model: keras.Model, callbacks: keras.callbacks.CallbackList) -> None:
    if not hooks.holds(callbacks, OverflowGuard):
        ours = [o for o in keras_models.optimizers_of(model) if isinstance(o, ScalingOptimizer)]
        callbacks.callbacks += map(_StallWatcher, ours)


hooks.BEFORE_CALLBACKS.append(_add_to_fit)
