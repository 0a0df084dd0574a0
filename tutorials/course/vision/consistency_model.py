"""A consistency model: a network that maps an image with any amount of noise to a clean one.

The method is Song and Dhariwal's consistency training. It needs no teacher, only that the outputs
for two neighbouring amounts of the same noise agree.
"""

from __future__ import annotations

import math

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

LEAST_NOISE, MOST_NOISE, DATA_SPREAD = 0.002, 80.0, 0.5
_WARP = 7  # noise levels are evenly spaced in their seventh root


def build(shape: tuple[int, ...], width: int) -> keras.Model:
    """Takes noisy images, whose clean pixels lie from -1 to 1, and each one's amount of noise."""
    noisy, noise = keras.Input(shape), keras.Input((1, 1, 1))
    # These sums stay in float32: float16 would round away the last steps towards a clean image.
    spread = ops.sqrt(noise * noise + DATA_SPREAD**2)
    level = layers.Dense(width, "silu")(ops.sin(ops.log(noise) * np.arange(1.0, 9, dtype="f") / 8))
    x = layers.Conv2D(width, 4, 4, name="patches")(noisy / spread)
    for _ in range(2):
        # The whole image's summary lets distant patches agree on what they show.
        summary = layers.Dense(width, "silu")(layers.Flatten()(x))
        grid = layers.Reshape((*x.shape[1:3], -1))(
            layers.Dense(8 * math.prod(x.shape[1:3]))(summary)
        )
        mixed = [layers.Conv2D(width, 3, padding="same")(x), layers.Dense(width)(grid), level]
        hidden = layers.Activation("silu")(layers.Add()(mixed))
        x = layers.Add()([x, layers.Dense(width)(hidden)])
    pixels = ops.cast(layers.Conv2DTranspose(shape[-1], 4, 4, name="pixels")(x), "float32")
    # With the least noise, the output is the input. That anchors all other amounts.
    excess = noise - LEAST_NOISE
    kept = DATA_SPREAD**2 / (excess * excess + DATA_SPREAD**2)
    return keras.Model([noisy, noise], kept * noisy + DATA_SPREAD * excess / spread * pixels)


def draw(image: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """A training example: an image from 0 to 1 moved to -1 to 1, noise, and an amount of it."""
    for_noise, for_amount = tf.unstack(tf.random.split(seed))
    amount = tf.exp(tf.random.stateless_normal((1, 1, 1), for_amount, mean=-0.5, stddev=2.0))
    noise = tf.random.stateless_normal(image.shape, for_noise)
    return 2 * image - 1, noise, tf.clip_by_value(amount, 2 * LEAST_NOISE, MOST_NOISE)


def levels(progress: float) -> float:
    """How many noise levels there are: 10 at the start of a run, doubled twice by its end."""
    return 10.0 * 2 ** min(int(3 * progress), 2)


def loss(model: keras.Model, batch: tuple[tf.Tensor, ...], levels: tf.Tensor) -> tf.Tensor:
    images, noise, amount = batch
    least, most = LEAST_NOISE ** (1 / _WARP), MOST_NOISE ** (1 / _WARP)
    less = tf.maximum(amount ** (1 / _WARP) - (most - least) / levels, least) ** _WARP
    target = tf.stop_gradient(model([images + less * noise, less]))
    squares = tf.reduce_sum((model([images + amount * noise, amount]) - target) ** 2, (1, 2, 3))
    softness = 0.00054 * math.sqrt(math.prod(images.shape[1:]))
    distance = tf.sqrt(squares + softness**2) - softness
    return tf.reduce_mean(distance / (amount - less)[:, 0, 0, 0])


def sample(model: keras.Model, count: int) -> np.ndarray:
    """Images from 0 to 1, in two steps: from pure noise, and again after adding a little."""
    random, images = np.random.default_rng(0), np.zeros((count, *model.output.shape[1:]), "f")
    for amount in (MOST_NOISE, 0.8):
        noisy = images + amount * random.standard_normal(images.shape, "float32")
        amounts = np.full((count, 1, 1, 1), amount, "float32")
        images = model.predict([noisy, amounts], batch_size=100, verbose=0).clip(-1, 1)
    return (images + 1) / 2


def distance(samples: np.ndarray, real: np.ndarray) -> float:
    """The squared Fréchet distance between Gaussians that are fitted to 7 x 7 thumbnails."""
    if not np.isfinite(samples).all():
        return math.inf
    a, b = (tf.image.resize(x, (7, 7), "area").numpy().reshape(len(x), -1) for x in (samples, real))
    first, second = np.cov(a.T), np.cov(b.T)
    shared = np.sqrt(np.linalg.eigvals(first @ second).real.clip(0)).sum()
    return float(np.sum((a.mean(0) - b.mean(0)) ** 2) + np.trace(first + second) - 2 * shared)
