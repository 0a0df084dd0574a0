"""Has `ModelCheckpoint(save_best_only=True)` keep its best score when a backup is restored.

Keras forgets that score, so the first resumed epoch would overwrite the best model. Each such
callback gets a file in the backup's folder, which holds the score as JSON and goes with the backup.
"""

from __future__ import annotations

import json
import os
import zlib
from typing import Any, final

import keras
import tensorflow as tf
from keras.callbacks import BackupAndRestore, CallbackList, ModelCheckpoint

from tf_mixed.compat import keras_models
from tf_mixed.files import atomic
from tf_mixed.fit import hooks


@final
class _Keeper(hooks.OneRunCallback):
    def __init__(self, model: keras.Model, checkpoint: ModelCheckpoint, folder: str) -> None:
        super().__init__()
        self._trained, self._checkpoint, self._folder = model, checkpoint, folder
        name = zlib.crc32(f"{checkpoint.filepath} {checkpoint.monitor}".encode())
        self._path = os.path.join(folder, f"best-{name:08x}.json")
        self._best = checkpoint.best

    def on_train_begin(self, logs: Any = None) -> None:
        target = str(self._checkpoint.filepath)
        has_model = "{" in target or tf.io.gfile.exists(target)
        is_resumed = keras_models.restored_epoch(self._trained)
        if is_resumed and has_model and tf.io.gfile.exists(self._path):
            with tf.io.gfile.GFile(self._path) as file:
                self._best = self._checkpoint.best = json.load(file)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._checkpoint.best is self._best:  # always so on a rank that saves no model
            return
        self._best = self._checkpoint.best
        tf.io.gfile.makedirs(self._folder)
        with atomic.draft_of(self._path) as draft, tf.io.gfile.GFile(draft, "w") as file:
            json.dump(float(self._best), file)


def add_to_fit(model: keras.Model, callbacks: CallbackList) -> None:
    """They come last, after the backup is loaded and after a model is saved."""
    own = list(callbacks.callbacks)
    backup = next((x for x in own if isinstance(x, BackupAndRestore)), None)
    for callback in own:
        if backup and isinstance(callback, ModelCheckpoint) and callback.save_best_only:
            callbacks.callbacks.append(_Keeper(model, callback, str(backup.backup_dir)))
