"""The demo's three models, written as people write them for float32, with their data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from tf_mixed import floats
from tf_mixed.cli.demo.images import Images

_PRICE_TOLERANCE = 0.1


@dataclass(frozen=True)
class Example:
    name: str
    about: str
    build: Callable[[], keras.Model]  # under the global policy
    loss: keras.Loss
    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    is_right: Callable[[np.ndarray], np.ndarray]  # for each row of the outputs for `x_test`
    trap: str = ""  # what float16 cannot hold


def _classifier(
    name: str, about: str, body: Callable[[Any], Any], images: Images, trap: str = ""
) -> Example:
    def build() -> keras.Model:
        inputs = keras.Input(images.x_train.shape[1:])
        return keras.Model(inputs, layers.Dense(10, dtype="float32")(body(inputs)))

    def is_right(logits: np.ndarray) -> np.ndarray:
        return (logits.argmax(-1) == images.y_test) & np.isfinite(logits).all(-1)

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    data = (images.x_train, images.y_train, images.x_test, images.y_test)
    about = f"{about}, on {images.name}"
    return Example(name, about, build, loss, *data, is_right, trap)


def _two_dense_layers(x: Any) -> Any:
    return layers.Dense(64, "relu")(layers.Dense(64, "relu")(x))


def dense(images: Images) -> Example:
    def body(pixels: Any) -> Any:
        return _two_dense_layers(layers.Flatten()(pixels))

    return _classifier("dense", "a plain network", body, images)


class CausalAttention(layers.Layer):
    """Each row of a picture attends to itself and to the rows above it."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.project = layers.Dense(3 * shape[-1])

    def call(self, x: Any) -> Any:
        query, key, value = ops.split(self.project(x), 3, axis=-1)
        scores = query @ ops.swapaxes(key, 1, 2) / x.shape[-1] ** 0.5
        future = 1 - ops.tri(x.shape[1], dtype=scores.dtype)
        return ops.softmax(scores + future * -1e9) @ value


def attention(images: Images) -> Example:
    def body(rows: Any) -> Any:
        x = layers.Dense(32, "relu")(rows)
        return layers.Flatten()(layers.LayerNormalization()(x + CausalAttention()(x)))

    trap = (
        "It masks with `scores + mask * -1e9`. In float16 that constant is infinite, "
        "and zero times infinity is NaN."
    )
    return _classifier("attention", "a hand-written attention block", body, images, trap)


def houses() -> Example:
    random = np.random.default_rng(0)
    area, rooms, age = random.uniform((600, 1, 0), (3500, 6, 80), (3000, 3)).T
    price = (0.15 * area + 10 * rooms) * (1 - age / 250) * random.normal(1, 0.03, len(area)) / 100
    x, y = np.stack([area, rooms, age], 1).astype("float32"), price[:, None].astype("float32")
    x, x_test, y, y_test = x[:2500], x[2500:], y[:2500], y[2500:]

    def build() -> keras.Model:
        (normalize := layers.Normalization()).adapt(x)
        inputs = keras.Input((3,))
        hidden = _two_dense_layers(normalize(inputs))
        return keras.Model(inputs, layers.Dense(1, dtype="float32")(hidden))

    def is_right(prices: np.ndarray) -> np.ndarray:
        return (np.abs(prices / y_test - 1) < _PRICE_TOLERANCE)[:, 0]

    about = (
        "Normalization and Dense layers, which price made-up houses by their area, rooms and age. "
        f"A price within {_PRICE_TOLERANCE:.0%} counts as right"
    )
    trap = (
        f"The area's variance is {x[:, 0].var():,.0f}, and float16 ends at "
        f"{floats.FLOAT16_MAX:,.0f}. Normalization divides by infinity, so the area becomes zero."
    )
    return Example(
        "houses",
        about,
        build,
        keras.losses.MeanSquaredError(),
        x,
        y,
        x_test,
        y_test,
        is_right,
        trap,
    )
