"""What a trial trains, and the task that needs more than one scale."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers

from tf_mixed.cli.demo.images import Images


@dataclass(frozen=True)
class Task:
    name: str
    build: Callable[[], keras.Model]  # under the global policy
    loss: Any
    x: np.ndarray
    y: Any
    score: Callable[[keras.Model], Any]
    batch_size: int = 256
    learning_rate: Any = 1e-3  # Adam's


def _tower(inputs: keras.KerasTensor, name: str, units: int) -> keras.KerasTensor:
    hidden = inputs
    for index in range(2):
        hidden = layers.Dense(64, "relu", name=f"{name}_{index}")(hidden)
    return layers.Dense(units, dtype="float32", name=name)(hidden)


def accuracy_on(images: Images) -> Callable[[keras.Model], float]:
    def score(model: keras.Model) -> float:
        logits = keras.tree.flatten(model.predict(images.x_test, 500, verbose=0))[0]
        return float(np.mean((logits.argmax(-1) == images.y_test) & np.isfinite(logits).all(-1)))

    return score


def ink(pixels: np.ndarray) -> np.ndarray:
    """For Fashion-MNIST's 784 pixels, 25500 times their sum."""
    return 25500 * 784 * pixels.mean(axis=(1, 2))[:, None]


def two_heads(images: Images) -> Task:
    """A classifier beside a regression tower whose targets lie near 5e6."""

    def build() -> keras.Model:
        inputs = keras.Input(images.x_train.shape[1:])
        flat = layers.Flatten()(inputs)
        return keras.Model(inputs, [_tower(flat, "class", 10), _tower(flat, "ink", 1)])

    loss = [keras.losses.SparseCategoricalCrossentropy(from_logits=True), "mse"]
    targets = (images.y_train, ink(images.x_train))
    return Task("wide-range", build, loss, images.x_train, targets, accuracy_on(images))
