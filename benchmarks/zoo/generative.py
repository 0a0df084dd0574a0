"""Two small models with a `train_step` of their own, and no `call`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops

SHAPE, LATENT = (16, 16, 1), 4
NewOptimizer = Callable[[], keras.Optimizer]


def _encoder(outputs: int) -> keras.Model:
    convolutions = [layers.Conv2D(n, 3, 2, "same", activation="leaky_relu") for n in (8, 16)]
    head = [layers.Flatten(), layers.Dense(16, "relu"), layers.Dense(outputs, dtype="float32")]
    return keras.Sequential([keras.Input(SHAPE), *convolutions, *head])


def _decoder() -> keras.Model:
    start = [keras.Input((LATENT,)), layers.Dense(256), layers.Reshape((4, 4, 16))]
    larger = [layers.Conv2DTranspose(n, 3, 2, "same", activation="relu") for n in (16, 8)]
    last = layers.Conv2D(1, 3, padding="same", activation="sigmoid", dtype="float32")
    return keras.Sequential([*start, layers.BatchNormalization(), *larger, last])


def _minimize(optimizer: keras.Optimizer, weights: Any, loss_of: Callable[[], Any]) -> tf.Tensor:
    with tf.GradientTape() as tape:
        scaled = optimizer.scale_loss(loss := loss_of())
    optimizer.apply(tape.gradient(scaled, weights), weights)
    return loss


class VAE(keras.Model):
    def __init__(self, new_optimizer: NewOptimizer) -> None:
        super().__init__()
        self.encoder, self.decoder = _encoder(2 * LATENT), _decoder()
        self.mean_loss = keras.metrics.Mean("vae_loss")
        self.compile(new_optimizer(), jit_compile=False)

    def _loss_of(self, x: tf.Tensor) -> tf.Tensor:
        mean, log_variance = ops.split(self.encoder(x, training=True), 2, axis=-1)
        z = mean + ops.exp(log_variance / 2) * tf.random.normal(tf.shape(mean))
        missed = keras.losses.binary_crossentropy(x, self.decoder(z, training=True))
        divergence = (mean**2 + ops.exp(log_variance) - log_variance - 1) / 2
        return ops.mean(ops.sum(missed, (1, 2)) + ops.sum(divergence, 1))

    def train_step(self, x: tf.Tensor) -> dict[str, Any]:
        loss = _minimize(self.optimizer, self.trainable_weights, lambda: self._loss_of(x))
        return {"vae_loss": self.mean_loss(loss)}


class WGAN(keras.Model):
    """With a gradient penalty, and three steps of the critic to one of the generator."""

    def __init__(self, new_optimizer: NewOptimizer) -> None:
        super().__init__()
        self.critic, self.generator = _encoder(1), _decoder()
        self.compile(None, jit_compile=False)
        self.for_critic, self.for_generator = new_optimizer(), new_optimizer()

    def _like(self, x: tf.Tensor) -> tf.Tensor:
        return self.generator(tf.random.normal([tf.shape(x)[0], LATENT]), training=True)

    def _critic_loss(self, real: tf.Tensor) -> tf.Tensor:
        fake = tf.stop_gradient(self._like(real))
        between = real + tf.random.uniform([tf.shape(real)[0], 1, 1, 1]) * (fake - real)
        with tf.GradientTape() as tape:
            tape.watch(between)
            score = self.critic(between)
        slope = ops.sqrt(ops.sum(tape.gradient(score, between) ** 2, (1, 2, 3)) + 1e-12)
        return ops.mean(self.critic(fake) - self.critic(real)) + 10 * ops.mean((slope - 1) ** 2)

    def train_step(self, x: tf.Tensor) -> dict[str, Any]:
        for _ in range(3):
            weights = self.critic.trainable_weights
            critic = _minimize(self.for_critic, weights, lambda: self._critic_loss(x))
        weights = self.generator.trainable_weights
        generator = _minimize(
            self.for_generator, weights, lambda: -ops.mean(self.critic(self._like(x)))
        )
        return {"critic": critic, "generator": generator}


MODELS: dict[str, Callable[[NewOptimizer], keras.Model]] = {"VAE": VAE, "WGAN": WGAN}
