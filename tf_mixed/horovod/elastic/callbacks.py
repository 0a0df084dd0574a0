"""Callbacks that keep an elastic state up to date during `fit`. Their order does not matter."""

from __future__ import annotations

from typing import Any

import keras

from tf_mixed import settings
from tf_mixed.fit import hooks
from tf_mixed.fit.runner import Client
from tf_mixed.horovod import vote


class UpdateBatchStateCallback(hooks.HookedCallback):
    """Counts this epoch's finished batches in `state.batch`.

    A `fit` that follows a change of ranks passes over that many batches of its first epoch.
    """

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state, self._next = state, 0

    def on_train_begin(self, logs: Any = None) -> None:
        client = Client(batches_to_drop=lambda: max(0, self.state.batch - self._next))
        hooks.attach(self.model, client)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._next = batch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.state.batch = max(self.state.batch, batch + 1)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.batch = 0

    def on_train_end(self, logs: Any = None) -> None:
        hooks.detach_all(self.model)


class UpdateEpochStateCallback(keras.callbacks.Callback):
    """Counts finished epochs in `state.epoch`.

    Pass `fit` either `initial_epoch=state.epoch` or `epochs=total - state.epoch`.
    """

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state, self._before = state, state.epoch

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._before = self.state.epoch

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.epoch = self._before + 1


class CommitStateCallback(hooks.HookedCallback):
    """Commits `state` after every `batches_per_commit` batches, and after every epoch."""

    def __init__(self, state: Any, batches_per_commit: int = 1) -> None:
        super().__init__()
        self.state = state
        self.batches_per_commit = settings.count("batches_per_commit", batches_per_commit)
        self._uncommitted = 0
        self._counters: list[keras.callbacks.Callback] = []

    def on_train_begin(self, logs: Any = None) -> None:
        kinds = UpdateBatchStateCallback | UpdateEpochStateCallback
        self._counters = [c for c in hooks.all_callbacks() if isinstance(c, kinds)]
        self._uncommitted = 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._uncommitted += self.model.steps_per_execution
        if self._uncommitted >= self.batches_per_commit:
            self._uncommitted = 0
            for counter in self._counters:  # they may stand after this callback in the list
                counter.on_train_batch_end(batch, logs)
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if vote.end_epoch_on_all_ranks(self.model):
            self._uncommitted = 0
            for counter in self._counters:
                counter.on_epoch_end(epoch, logs)
            self.state.commit()
