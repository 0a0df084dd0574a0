"""Tiny models. Each builder returns (model, x, y, compile arguments) under the global policy."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

CLASSIFY = {"loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True)}


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype("float32")


def labels(*shape):
    return np.random.default_rng(1).integers(0, 4, size=shape)


def classifier(x, body):
    inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
    outputs = layers.Dense(4, name="head")(body(inputs))
    return keras.Model(inputs, outputs), x, labels(len(x), *outputs.shape[1:-1]), CLASSIFY


def stack(x, depth, activation, prefix="dense", **kwargs):
    for i in range(depth):
        x = layers.Dense(16, activation, name=f"{prefix}_{i}", **kwargs)(x)
    return x


class Factor(layers.Layer):
    """A learned factor per channel, as at the end of ConvNeXt's blocks."""

    def __init__(self, start, **kwargs):
        super().__init__(**kwargs)
        self.start = start

    def build(self, shape):
        self.factor = self.add_weight(shape[-1:], keras.initializers.Constant(self.start))

    def call(self, x):
        return x * self.factor


def deep_sigmoid(depth=24):
    return classifier(normal(32, 8), lambda x: stack(x, depth, "sigmoid"))


def frozen_middle():
    def body(x):
        return stack(stack(x, 1, "tanh"), 30, "sigmoid", "frozen", trainable=False)

    return classifier(normal(32, 8), body)


def two_losses(weights=(1.0, 1e-9), target=1.0):
    inputs = keras.Input((8,))
    heads = [layers.Dense(1, name=n)(stack(inputs, 2, "tanh", n)) for n in ("large", "small")]
    y = [target * (2 + normal(32, 1)), 2 + normal(32, 1)]
    settings = {"loss": ["mse", "mse"], "loss_weights": list(weights)}
    return keras.Model(inputs, heads), normal(32, 8), y, settings


def mlp():
    return classifier(normal(32, 8), lambda x: stack(x, 3, "relu"))


def resnet():
    def body(x):
        x = layers.Conv2D(8, 3, padding="same")(x)
        for _ in range(2):
            y = layers.Conv2D(8, 3, padding="same", use_bias=False)(x)
            x = layers.ReLU()(x + layers.BatchNormalization()(y))
        return layers.GlobalAveragePooling2D()(x)

    return classifier(normal(8, 8, 8, 3), body)


def unet():
    def body(x):
        skip = layers.Conv2D(4, 3, padding="same", activation="relu")(x)
        low = layers.SeparableConv2D(8, 3, padding="same")(layers.MaxPooling2D()(skip))
        up = layers.Conv2DTranspose(4, 2, strides=2, activation="relu")(low)
        return layers.Concatenate()(
            [skip, up, layers.UpSampling2D(2, interpolation="bilinear")(low)]
        )

    return classifier(normal(4, 8, 8, 3), body)


def transformer():
    def body(tokens):
        x = layers.Embedding(4, 8)(tokens)
        for _ in range(2):
            y = layers.LayerNormalization()(x)
            x = x + layers.MultiHeadAttention(2, 4, use_bias=False)(y, y)
            x = x + layers.Dense(8)(layers.Dense(16, "gelu")(layers.LayerNormalization()(x)))
        return x

    return classifier(labels(8, 6), body)


def lstm():
    def body(x):
        return layers.GRU(8)(layers.LSTM(8, return_sequences=True)(layers.Dense(8)(x)))

    return classifier(normal(8, 5, 3), body)


class Custom(keras.Model):
    """A subclassed model whose forward pass is `function(self, x)`."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.first, self.second = layers.Dense(8, "tanh"), layers.Dense(8, "tanh")
        self.head = layers.Dense(4)

    def build(self, shape):
        for layer in (self.first, self.second, self.head):
            layer.build(shape)

    def call(self, x):
        return self.head(self.function(self, x))


def custom(function):
    def build():
        model = Custom(function)
        model.build((None, 8))
        return model, normal(32, 8), labels(32), CLASSIFY

    return build


def regularized():
    penalties = {"kernel_regularizer": "l2", "bias_regularizer": "l1"}
    return classifier(normal(32, 8), lambda x: stack(x, 2, "tanh", **penalties))


def _branch(model, x):
    h = model.first(x)
    return tf.cond(tf.reduce_sum(x) < 1e3, lambda: model.second(h), lambda: 2 * h)


def _tied(model, x):
    return tf.matmul(model.second(model.first(x)), model.first.kernel, transpose_b=True)


def _nested(model, x):
    return tf.function(lambda h: model.second(tf.function(model.first)(h)))(x)


STRUCTURES = {
    "raw residual": custom(lambda m, x: (h := m.first(x)) + m.second(h)),
    "shared": custom(lambda m, x: m.second(m.first(m.second(x)))),
    "tied": custom(_tied),
    "cond": custom(_branch),
    "remat": custom(lambda m, x: keras.remat(m.second)(m.first(x))),
    "nested function": custom(_nested),
    "regularized": regularized,
}
ORDINARY = {"mlp": mlp, "resnet": resnet, "unet": unet, "transformer": transformer, "lstm": lstm}
WIDE_RANGE = {"sigmoid": deep_sigmoid, "small loss": two_losses, "frozen middle": frozen_middle}
