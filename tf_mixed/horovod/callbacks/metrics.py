"""Callbacks that act on an epoch's metrics."""

from __future__ import annotations

from typing import Any

import horovod.tensorflow as raw
import keras

from tf_mixed import devices
from tf_mixed.fit import hooks
from tf_mixed.fit.runner import Client
from tf_mixed.horovod import scores, vote
from tf_mixed.horovod.team import Team

_NO_EPOCH = object()


class MetricAverageCallback(hooks.HookedCallback):
    """Replaces the logs of each epoch, or of `evaluate`, by the scores of all ranks' data.

    It adds up the states of the metrics, so shards may differ in size and in kind. Any other log is
    averaged over the ranks that have it. Give it to every rank, before the callbacks that read the
    logs, such as `ReduceLROnPlateau`.

    Args:
        device: The device for the exchange.
        process_set: The ranks to score over.
    """

    def __init__(self, device: str = "", process_set: Any = raw.global_process_set) -> None:
        super().__init__()
        self.device, self._team = device, Team(process_set)
        self._snapshots: dict[str, scores.MetricsSnapshot] = {}  # by the prefix of their logs
        self._params_of_epoch: Any = _NO_EPOCH  # each `fit` and each `evaluate` sets new `params`

    def on_train_begin(self, logs: Any = None) -> None:
        if self._team.is_distributed and self.model.compiled:
            hooks.attach(self.model, Client(logs=self._note_training))

    def on_train_end(self, logs: Any = None) -> None:
        hooks.detach_all(self.model)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._snapshots, self._params_of_epoch = {}, self.params

    def _note_training(self, is_epoch_end: bool) -> dict[str, float]:
        """Validation is about to reset the metrics."""
        if is_epoch_end:
            self._snapshots[""] = scores.MetricsSnapshot.of(self.model)
        return {}

    def on_test_begin(self, logs: Any = None) -> None:
        if self.params is not self._params_of_epoch and self._team.is_distributed:
            hooks.edit_logs_of_evaluate(self.model, self._of_evaluate)

    def _of_evaluate(self, logs: dict[str, Any]) -> dict[str, Any]:
        return {**logs, **self._combined(logs, {"": scores.MetricsSnapshot.of(self.model)})}

    def on_test_end(self, logs: Any = None) -> None:
        # No collective yet: some ranks may have no validation data.
        if self.params is self._params_of_epoch:
            self._snapshots["val_"] = scores.MetricsSnapshot.of(self.model)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._params_of_epoch = _NO_EPOCH
        if vote.end_epoch_on_all_ranks(self.model):
            logs = {} if logs is None else logs
            logs.update(self._combined(logs, self._snapshots))

    def _combined(self, logs: dict[str, Any], snapshots: dict[str, scores.MetricsSnapshot]) -> Any:
        with devices.on(self.device):
            return scores.combined(self.model, logs, snapshots, self._team)


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """`ModelCheckpoint(save_best_only=True)` that writes on the first rank of `process_set` only.

    Pass `filepath`, or set the attribute afterwards, as with Horovod.
    """

    filepath: Any

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        filepath: Any = None,
        process_set: Any = raw.global_process_set,
    ) -> None:
        checked = filepath or ("best.weights.h5" if save_weights_only else "best.keras")
        super().__init__(checked, monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath, self._team = filepath and self.filepath, Team(process_set)

    def on_train_begin(self, logs: Any = None) -> None:
        if not self.filepath:
            raise ValueError("BestModelCheckpoint needs a `filepath`, such as 'best.keras'.")
        self.filepath = str(self.filepath)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._writes():
            super().on_train_batch_end(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._writes():
            super().on_epoch_end(epoch, logs)

    def _writes(self) -> bool:
        return bool(raw.rank() == (0 if self._team.is_global else self._team.process_set.ranks[0]))
