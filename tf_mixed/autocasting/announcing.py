"""Has a verbose `fit` say how many products run in float16."""

from __future__ import annotations

from typing import Any, final

import keras

from tf_mixed.autocasting import marking, occasions, summary
from tf_mixed.fit import guards, hooks


@final
class _Announcer(hooks.OneRunCallback):
    def __init__(self, model: keras.Model, is_verbose: bool) -> None:
        super().__init__()
        self._trained, self._is_due = model, is_verbose

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._is_due:
            self._is_due, model = False, self._trained
            print(f"autocast: {summary.in_one_line(model, marking.marks_in(model))}", flush=True)

    def on_train_end(self, logs: Any = None) -> None:
        if isinstance(guard := hooks.guard_of(self._trained, guards.TRAIN), occasions.Occasions):
            guard.make_latest()


def add_to(model: keras.Model, callbacks: keras.callbacks.CallbackList) -> None:
    """It comes first, since a progress bar leaves its line open."""
    if marking.is_on(model):
        callbacks.callbacks.insert(0, _Announcer(model, bool(callbacks.params.get("verbose"))))
