"""Float32 models that magnify a product's rounding. Each builder gives a model and its inputs."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from benchmarks.zoo.models import normal
from tests.helpers.cases import WIDTH, Custom, chain, dense

X = normal(8, WIDTH)


def waves():
    wave = Custom(lambda self, x: ops.sin(self.part(x)), "wave", part=dense("culprit", None, 200))
    return chain(X, wave, dense("after"))


def years():
    norm = layers.BatchNormalization()
    return chain(normal(32, WIDTH) + 2000, dense("culprit"), norm, dense("after", "tanh"))


def ssim():
    window = np.full((11, 11, 1, 1), 1 / 121, "float32")

    def penalize(self, x):
        other = x + 0.01 * ops.tanh(self.part(x))
        mean_x, mean_y, xx, yy, xy = (
            tf.nn.conv2d(t, window, 1, "VALID") for t in (x, other, x * x, other**2, x * other)
        )
        spread = xx - mean_x**2 + yy - mean_y**2
        self.add_loss(1 - ops.mean((2 * (xy - mean_x * mean_y) + 9e-4) / (spread + 9e-4)))
        return other

    (part := layers.Conv2D(1, 3, padding="same", name="part")).build((None, 16, 16, 1))
    x = 0.8 + 0.01 * normal(4, 16, 16, 1)
    return chain(x, Custom(penalize, "culprit", part=part), layers.Flatten())


def ids():
    powers = np.float32([[1], [8], [64], [512], [2560]])
    to_ids = Custom(lambda _, x: ops.cast(ops.round(x @ powers), "int32"), "culprit")
    digits = np.random.default_rng(0).integers(0, 5, (32, 5)).astype("float32")
    return keras.Model(inputs := keras.Input((5,)), to_ids(inputs)), digits


class Distance(layers.Layer):
    """In inference only, the squared distances to centres that lie far from the origin."""

    def call(self, x, training=False):
        if training:
            return x
        x, centres = x + 100, normal(WIDTH, WIDTH) + 100
        return ops.sum(x**2, -1, keepdims=True) - 2 * x @ centres + np.sum(centres**2, 0)


def distance():
    return chain(X, dense("before"), Distance(name="culprit"))


def hard_examples_last():
    wave = Custom(lambda self, x: ops.sin(self.part(x)), "wave", part=dense("culprit"))
    return chain(np.concatenate([normal(40, WIDTH), 500 * X]), wave, dense("after"))


def attention():
    """It is delicate once `load_large_biases` has been called."""
    attend = layers.MultiHeadAttention(2, 8, name="attend")
    block = Custom(lambda self, x: x + self.attend(x, x), "block", attend=attend)
    return chain(normal(8, 6, WIDTH), dense("before"), block)


def load_large_biases(model):
    attend = model.get_layer("block").attend
    for part in (attend.query_dense, attend.key_dense):
        part.bias.assign(300 + part.bias)
        part.kernel.assign(part.kernel / 30)


def loud_gradient(offset, *after):
    """Its forward pass is harmless. A backward product gets a large offset, which then cancels."""

    @tf.custom_gradient
    def add_offset(x):
        return x, lambda g: g + offset

    @tf.custom_gradient
    def centre(x):
        return x, lambda g: g - tf.reduce_mean(g, 0)

    parts = [dense("before", "tanh"), Custom(lambda _, x: centre(x)), dense("culprit")]
    parts[-1].trainable = False
    return chain(X, *parts, Custom(lambda _, x: add_offset(x)), *after)


def many_waves():
    parts = {f"part_{i}": dense(f"part_{i}", None, 200) for i in range(12)}
    add = Custom(lambda self, x: sum(ops.sin(getattr(self, name)(x)) for name in parts), **parts)
    return chain(X, add)
