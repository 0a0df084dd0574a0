"""Ordinary models on which a scale per layer can easily lose to a single one."""

import keras
import numpy as np
import tensorflow as tf
from keras import initializers, layers, ops

from benchmarks.zoo.models import CLASSIFY, Factor, classifier, labels, normal, stack

MSE = {"loss": keras.losses.MeanSquaredError()}


def with_gradient(backward):
    """A layer that passes its input on, and its gradient through `backward`."""
    function = tf.custom_gradient(lambda x: (tf.identity(x), backward))
    return layers.Lambda(function, output_shape=lambda shape: shape)


def drop_non_finite(gradient):
    return tf.where(tf.math.is_finite(gradient), gradient, tf.zeros_like(gradient))


def regressor(x, y, body, **head):
    inputs = keras.Input(x.shape[1:])
    model = keras.Model(inputs, layers.Dense(1, **head)(body(inputs)))
    return model, x, y.astype("float32"), MSE


def lora():
    def body(x):
        h = layers.Dense(16, "tanh")(x)
        low = layers.Dense(4, use_bias=False)(h)
        return h + layers.Dense(16, use_bias=False, kernel_initializer="zeros")(low * 2.0)

    return classifier(normal(32, 8), body)


def zero_head():
    def body(x):
        x = layers.Dense(16)(x) * 4.0
        for _ in range(8):
            x = ops.tanh(x)
        return layers.Dense(16, kernel_initializer="zeros")(x)

    return classifier(normal(32, 8), body)


def wide_softmax():
    inputs = keras.Input((8,))
    kernel = initializers.RandomNormal(stddev=0.4)
    outputs = layers.Dense(2000, "softmax", kernel_initializer=kernel)(stack(inputs, 1, "tanh"))
    y = np.random.default_rng(0).integers(0, 2000, 256)
    # Through the probabilities. Keras's own loss would go back to the logits.
    return keras.Model(inputs, outputs), normal(256, 8), y, {"loss": _from_probabilities}


def _from_probabilities(y, probabilities):
    return keras.losses.sparse_categorical_crossentropy(y, tf.cast(probabilities, tf.float32) + 0)


def layer_scale(shape=(32, 8), factor=1e-6):
    def body(x):
        x = layers.Dense(16)(x)
        for _ in range(2):
            branch = layers.Dense(64, "gelu")(layers.LayerNormalization(epsilon=1e-6)(x))
            x = x + Factor(factor)(layers.Dense(16)(branch))
        return layers.GlobalAveragePooling1D()(x) if len(shape) == 3 else x

    return classifier(normal(*shape), body)


def first_state(cell=layers.GRU, steps=40):
    def body(x):
        recurrent = cell(8)
        states = [layers.Dense(8, "tanh")(x[:, 0]) for _ in range(1 + (cell is layers.LSTM))]
        return recurrent(x, initial_state=states)

    return classifier(normal(32, steps, 4), body)


def outlier(target=1e4, others=1e-3):
    x, y = others * normal(32, 8), others * normal(32, 1)
    x[0], y[0] = 100 * np.eye(8)[0], target
    kernel = initializers.RandomUniform(0.2, 0.5)
    return regressor(x, y, layers.Dense(16, "tanh", kernel_initializer=kernel))


def guarded(guard=drop_non_finite):
    def body(x):
        return with_gradient(guard)(layers.Dense(16)(x))

    return regressor(normal(32, 8), 1000 + normal(32, 1), body)


def capped_relu():
    inputs = keras.Input((8,))
    model = keras.Model(inputs, layers.ReLU(max_value=1.0)(layers.Dense(2)(inputs)))
    return model, normal(32, 8), normal(32, 2), MSE


def tiny_rows():
    def body(x):
        small = layers.Dense(4, use_bias=False)(x)
        return layers.Lambda(lambda h: tf.math.l2_normalize(h, -1), output_shape=(4,))(small)

    x = np.sign(normal(32, 8)) * 4e-4
    return classifier(x.astype("float32"), body)


def frozen_gain(gain):
    """Nothing but the next site sees the output of this layer's product."""

    def body(x):
        kernel = initializers.Constant(gain)
        x = stack(x, 2, "tanh") * (1 / gain)
        return layers.Dense(16, kernel_initializer=kernel, trainable=False, name="steep")(x)

    return classifier(normal(32, 8), body)


def two_factors():
    def body(x):
        return x + Factor(1e-4)(Factor(1e-4)(stack(x, 2, "tanh")) * 1.0)[:, :8]

    model, x, _, _ = classifier(normal(4, 8), body)
    return model, x, labels(4), CLASSIFY


HARD = {
    "lora": lora,
    "zero head": zero_head,
    "wide softmax": wide_softmax,
    "layer scale": layer_scale,
    "layer scale on long sequences": lambda: layer_scale((8, 256, 8)),
    "first state": first_state,
    "outlier": outlier,
    "farther outlier": lambda: outlier(1e7, 1e-3),
    "float16 loss": lambda: (*outlier(6e4)[:3], {"loss": "mse"}),
    "guard": guarded,
    "clip": lambda: guarded(lambda gradient: tf.clip_by_value(gradient, -6e4, 6e4)),
    "low clip": lambda: guarded(lambda gradient: tf.clip_by_value(gradient, -2e3, 2e3)),
    "capped relu": capped_relu,
    "tiny rows": tiny_rows,
    "steep frozen layer": lambda: frozen_gain(2e3),
    "two factors": two_factors,
}
