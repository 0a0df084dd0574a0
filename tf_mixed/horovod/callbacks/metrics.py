"""Callbacks that act on an epoch's metrics."""

from __future__ import annotations

from typing import Any

import horovod.tensorflow as raw
import keras
import numpy as np

from tf_mixed import devices
from tf_mixed.horovod import vote
from tf_mixed.horovod.team import Team


class MetricAverageCallback(keras.callbacks.Callback):
    """Replaces each epoch's logs by their averages over the ranks that have them.

    Put it before the callbacks that read the logs, such as `ReduceLROnPlateau`.

    Args:
        device: The device for the exchange.
        process_set: The ranks to average over.
    """

    def __init__(self, device: str = "", process_set: Any = raw.global_process_set) -> None:
        super().__init__()
        self.device, self._team = device, Team(process_set)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not vote.end_epoch_on_all_ranks(self.model):
            return
        logs = {} if logs is None else logs
        arrays = {name: np.asarray(value) for name, value in logs.items()}
        numbers = {name: value for name, value in arrays.items() if value.dtype.kind in "fiu"}
        with devices.on(self.device):
            ranks = self._team.gather(numbers, "logs").values()
        for name in {name: None for theirs in ranks for name in theirs}:
            mean = np.mean([theirs[name] for theirs in ranks if name in theirs], axis=0)
            logs[name] = mean if mean.ndim else float(mean)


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
