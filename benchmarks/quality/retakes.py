"""How often `fit` retakes a step under `autocast`, and whether the gradients stay float32's."""

from __future__ import annotations

import functools
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tf_mixed
from benchmarks.common import measuring, timing
from benchmarks.quality import training
from benchmarks.zoo import architectures, models, tasks
from tf_mixed.autocasting.delayed.scale_history import ScaleHistory
from tf_mixed.cli.demo import images
from tf_mixed.optimizers.base import wrappers_of

_LONG = 5000  # steps


def _history(model: keras.Model) -> ScaleHistory:
    return ScaleHistory.of(wrappers_of(model)[0])


def _measured(model: keras.Model) -> str:
    return str(np.count_nonzero(_history(model).divisors.numpy()[-1]))


def _plain(data: images.Images, name: str, *hidden: Callable[[], keras.Layer]) -> tasks.Task:
    """Without normalization, its easy examples soon have gradients far below the others'."""

    def build() -> keras.Model:
        parts = [layers.Reshape((28, 28, 1)), *(make() for make in hidden), layers.Dense(10)]
        return keras.Sequential([keras.Input((28, 28)), *parts])

    loss, score = models.CLASSIFY["loss"], tasks.accuracy_on(data)
    return tasks.Task(name, build, loss, data.x_train, data.y_train, score, 32)


def _trained(task: tasks.Task, steps: int) -> list[str]:
    model = tf_mixed.autocast(measuring.build(task.build, "float32"))
    model.compile(keras.optimizers.Adam(task.learning_rate), task.loss, jit_compile=True)
    rows = np.random.default_rng(0).integers(len(task.x), size=steps * task.batch_size)
    x, y = keras.tree.map_structure(lambda array: array[rows], (task.x, task.y))
    model.fit(x, y, task.batch_size, shuffle=False, verbose=0)
    retaken = _history(model).read_retakes().retaken_steps
    return [task.name, str(steps), f"{task.score(model):.1%}", str(retaken), _measured(model)]


def _gradient_errors(name: str) -> list[str]:
    """A custom loop measures, and `fit` has delayed scales."""
    found = []
    for convert, is_fitted in (
        (lambda m: m, True),
        (tf_mixed.autocast, False),
        (tf_mixed.autocast, True),
    ):
        model, x, y, settings = measuring.build(architectures.REAL[name], "float32")
        convert(model).compile(recorder := measuring.Recorder(), **settings, jit_compile=True)
        if is_fitted:
            model.train_on_batch(x, y)
        else:
            tf.function(model.train_step, jit_compile=True)((x, y))
        found.append(np.concatenate([gradient.ravel() for gradient in recorder.gradients()]))
    errors = [f"{measuring.worst_error([gradient], found[:1]):.2%}" for gradient in found[1:]]
    return [name, *errors, _measured(model)]


def retakes() -> None:
    data = images.fashion_mnist(training.FOLDER)
    rows = [
        _trained(make(data), training.STEPS) for make in (training.small_convnext, training.lora)
    ]
    dense = [functools.partial(layers.Dense, units, "relu") for units in (256, 128)]
    convolutions = [functools.partial(layers.Conv2D, n, 3, 2, activation="relu") for n in (16, 32)]
    rows.append(_trained(_plain(data, "dense ReLU", layers.Flatten, *dense), _LONG))
    rows.append(_trained(_plain(data, "ReLU convnet", *convolutions, layers.Flatten), _LONG))
    timing.table(["model", "steps", "accuracy", "retaken", "measured for good"], rows)
    header = ["error of the whole gradient", "measured", "delayed", "measured for good"]
    timing.table(header, list(map(_gradient_errors, architectures.REAL)))
