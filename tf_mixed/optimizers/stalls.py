"""Warns when a `fit` without `OverflowGuard` updates nothing."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, final

import keras
import numpy as np

from tf_mixed.fit import hooks
from tf_mixed.optimizers.demand import Demand

# A dynamic scale needs some skips to settle. So very short epochs count together, or at the end.
_FEWEST_SKIPS = 20
MASKED_NAN = (
    "A `where` around the result hides a NaN from the loss, but not from its gradient. Replace the "
    "NaN before the arithmetic, as in `where(isnan(target), 0, target)`, and mask the result after."
)

Counts = Callable[[], tuple[int, int]]  # an optimizer's applied steps, and its skipped ones


class ExplainingCallback(keras.callbacks.Callback):
    """Abstract: it explains skipped steps itself, so a `fit` that has one gets no warning here."""


def extension(counts: Counts, demand: Demand) -> hooks.Extension:
    def add_watcher(_: keras.Model, callbacks: keras.callbacks.CallbackList) -> None:
        if not hooks.holds(callbacks, ExplainingCallback):
            callbacks.callbacks.append(_StallWatcher(counts, demand))

    return hooks.Extension(before_callbacks=add_watcher)


@final
class _StallWatcher(hooks.OneRunCallback):
    def __init__(self, counts: Counts, demand: Demand) -> None:
        super().__init__()
        self._counts, self._demand = counts, demand
        self._has_warned, self._loss = False, None
        self._before = (0, 0)
        self._skips = 0  # of the latest epochs, as far as those had no update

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
        advice = f"The loss is finite. If the data holds NaN: {MASKED_NAN} " * bool(is_finite)
        if self._skips < _FEWEST_SKIPS and self._demand.is_needed:
            advice = f"A few skips are normal while the loss scale settles. {advice}"
        steps = "1 step was" if self._skips == 1 else f"{self._skips} steps were"
        warnings.warn(
            f"A whole epoch had no update: {steps} skipped for NaN or infinite gradients. "
            f"{advice}The callback `tf_mixed.OverflowGuard()` names the cause.",
            stacklevel=2,
        )
