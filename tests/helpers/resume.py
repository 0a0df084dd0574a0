"""Training that is interrupted and resumed. Run as a program, it is the new process."""

import os
import pickle
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import tools

FORMATS = ["keras", "weights", "pickle", "checkpoint"]
OUTER = {
    "initial_scale": 100.0,
    "dynamic_growth_steps": 2,
    "growth_factor": 3.0,
    "backoff_factor": 0.3,
    "hysteresis": 2,
    "min_scale": 50.0,
    "max_scale": 2000.0,
    "name": "wrapper",
}
PAPER = {"underflow_threshold": 1e-6, "max_layer_factor": 4.0, "max_accumulated_factor": 64.0}
KINDS = {
    "adaptive": lambda inner: tools.Adaptive(inner, refresh_interval=3, **OUTER),
    "paper": lambda inner: tools.Adaptive(inner, rule="approx_range", **PAPER, **OUTER),
    "dynamic": lambda inner: tools.Dynamic(inner, **OUTER),
    "fixed": lambda inner: tf_mixed.FixedLossScaleOptimizer(inner, 100.0, name="wrapper"),
}
STEPS, SAVED_AT = 10, 4


def compiled(kind):
    model, _, _, settings = tools.build(lambda: models.deep_sigmoid(1))
    inner = keras.optimizers.Adam(0.01, 0.8, 0.9, gradient_accumulation_steps=2, name="adam")
    model.compile(KINDS[kind](inner), **settings, jit_compile=False)
    return model


def batch(step):
    # The save falls inside a run of skips, a window of accumulation and a refresh interval.
    x = models.normal(8, 8) + np.float32(step / 4)
    return x * np.float32(np.nan if step in (3, 4) else 1), models.labels(8)


def train(model, steps):
    for step in steps:
        model.train_on_batch(*batch(step))
    return tools.values(model.weights + model.optimizer.variables)


def save(model, folder):
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    (folder / "model.pickle").write_bytes(pickle.dumps(model))
    tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(str(folder / "checkpoint"))


def load(kind, form, folder):
    if form == "keras":
        return keras.saving.load_model(folder / "model.keras")
    if form == "pickle":
        return pickle.loads((folder / "model.pickle").read_bytes())
    model = compiled(kind)
    if form == "weights":
        model.load_weights(folder / "model.weights.h5")
    else:
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(str(folder / "checkpoint"))
    return model


class Batches(keras.utils.PyDataset):
    """One batch per epoch."""

    epoch = 0

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return batch(self.epoch)


def fit_with_backup(kind, folder, interruption=lambda: None):
    model, data = compiled(kind), Batches()

    def begin(epoch, logs):
        data.epoch = epoch
        if epoch == SAVED_AT:
            interruption()

    backup = keras.callbacks.BackupAndRestore(folder / "backup")
    callbacks = [backup, keras.callbacks.LambdaCallback(on_epoch_begin=begin)]
    history = model.fit(data, epochs=STEPS, verbose=0, shuffle=False, callbacks=callbacks)
    return history.epoch, tools.values(model.weights + model.optimizer.variables)


def main(kind, folder):
    for form in FORMATS:
        np.savez(folder / f"{form}.npz", *train(load(kind, form, folder), range(SAVED_AT, STEPS)))
    fit_with_backup(kind, folder, lambda: os.kill(os.getpid(), signal.SIGKILL))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
