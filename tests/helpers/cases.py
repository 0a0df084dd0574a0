"""Float32 models as people write them, which go wrong under `mixed_float16`.

Each builder returns a model and a batch of its inputs.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import initializers, layers, ops

from benchmarks.zoo.models import normal

WIDTH = 16


class Custom(layers.Layer):
    """A layer from a function of itself and its input, with the given sublayers."""

    def __init__(self, function, name=None, **parts):
        super().__init__(name=name)
        self.function, self.names = function, list(parts)
        for key, part in parts.items():
            setattr(self, key, part)

    def build(self, shape):
        pass

    def call(self, x):
        return self.function(self, x)

    def get_config(self):
        parts = {key: getattr(self, key) for key in self.names}
        return {"function": self.function, "name": self.name, **parts}


def chain(x, *parts):
    inputs = hidden = keras.Input(x.shape[1:])
    for part in (*parts, layers.Dense(4, name="head")):
        hidden = part(hidden)
    return keras.Model(inputs, hidden), x.astype("float32")


def dense(name, activation=None, deviation=0.25):
    kernel = initializers.RandomNormal(stddev=deviation)
    return layers.Dense(WIDTH, activation, kernel_initializer=kernel, name=name)


def attention(mask, lengths):
    def attend(self, x):
        keep = ops.cast(ops.any(x != 0, axis=-1), x.dtype)[:, None, :]
        scores = ops.einsum("bqd,bkd->bqk", self.q(x), self.k(x)) / 4
        return ops.matmul(ops.softmax(mask(scores, keep)), self.v(x) + 1)

    x = normal(len(lengths), 6, WIDTH) * (np.arange(6) < np.c_[lengths])[..., None]
    parts = {name: layers.Dense(WIDTH, use_bias=False, name=name) for name in "qkv"}
    return chain(x, Custom(attend, "culprit", **parts), dense("after", "tanh"))


def added_mask():
    return attention(lambda scores, keep: scores + (1 - keep) * -1e9, [6, 4, 2, 5])


def fully_masked_row():
    return attention(lambda scores, keep: ops.where(keep > 0, scores, -1e9), [6, 4, 2, 0])


def loud_residual():
    block = Custom(
        lambda self, x: x + self.down(self.up(x)),
        "culprit",
        up=dense("up", "gelu", 30.0),
        down=dense("down", None, 1000.0),
    )
    return chain(normal(8, WIDTH), dense("before"), block, layers.LayerNormalization(name="norm"))


def root_mean_square():
    norm = Custom(lambda _, x: x * ops.rsqrt(ops.mean(x**2, -1, keepdims=True) + 1e-6), "culprit")
    return chain(normal(8, WIDTH) * 400, dense("before"), norm, dense("after", "tanh"))


def rotary(outer=lambda positions, rates: positions[:, None] * rates):
    def rotate(_, x):
        positions = ops.cast(ops.arange(0, 4096, 65), x.dtype)
        angles = outer(positions, ops.cast(1e4 ** -np.linspace(0, 1, WIDTH // 2), x.dtype))
        first, second = ops.split(x, 2, axis=-1)
        sin, cos = ops.sin(angles), ops.cos(angles)
        return ops.concatenate([first * cos - second * sin, first * sin + second * cos], -1)

    x = normal(2, 64, WIDTH)
    return chain(x, dense("before"), Custom(rotate, "culprit"), dense("after", "tanh"))


def rotary_by_einsum():
    return rotary(lambda positions, rates: ops.einsum("i,j->ij", positions, rates))


def float_ids():
    ids = np.random.default_rng(0).integers(0, 20000, (8, 5))
    shift = Custom(lambda _, x: ops.flip(x, 1), "culprit")
    return chain(ids, shift, layers.Embedding(20000, WIDTH, name="table"), dense("after", "tanh"))


def instance_norm():
    def normalize(_, x):
        centred = x - ops.sum(x, (1, 2), keepdims=True) / 256**2
        return centred * ops.rsqrt(ops.sum(centred**2, (1, 2), keepdims=True) / 256**2 + 1e-5)

    convolution = layers.Conv2D(4, 3, padding="same", use_bias=False, name="before")
    return chain(normal(1, 256, 256, 1) * 4 + 1, convolution, Custom(normalize, "culprit"))


def activity_regularizer():
    regularized = layers.Dense(WIDTH, "tanh", activity_regularizer="l2", name="culprit")
    return chain(normal(8, WIDTH), dense("before"), regularized)


def added_loss():
    def penalize(self, x):
        self.add_loss(ops.mean(x**2))
        return x

    return chain(normal(8, WIDTH), dense("before"), Custom(penalize, "culprit"))


def raw_noise():
    def blur(_, x):
        return x + tf.random.stateless_normal(tf.shape(x), [1, 2], alg="philox")

    return chain(normal(8, WIDTH), dense("before"), Custom(blur, "culprit"), dense("after"))


def rematerialized():
    (part := dense("part", "tanh")).build((None, WIDTH))
    with keras.RematScope(mode="full"):
        middle = Custom(lambda self, x: self.part(x), "middle", part=part)
    return chain(normal(8, WIDTH), dense("before"), middle)


def small_activations():
    quiet = Custom(lambda _, x: x * 1e-4 * 1e-4, "culprit")
    norm = layers.LayerNormalization(epsilon=1e-30, name="norm")
    return chain(normal(8, WIDTH), dense("before"), quiet, dense("after"), norm)


# With the op that goes wrong under `mixed_float16`, and how, in the layer named "culprit".
FAULTS = {
    added_mask: ("Mul", "overflow"),
    fully_masked_row: ("SelectV2", "overflow"),
    loud_residual: ("MatMul", "overflow"),
    root_mean_square: ("Pow", "overflow"),
    rotary: ("Sin", "rounding"),
    rotary_by_einsum: ("Sin", "rounding"),
    float_ids: ("Cast", "rounding"),
    instance_norm: ("Sum", "overflow"),
    activity_regularizer: ("Pack", "type error"),
    added_loss: ("Pack", "type error"),
    raw_noise: ("AddV2", "type error"),
    small_activations: ("Mul", "underflow"),
}


def recurrent():
    both_ways = layers.Bidirectional(layers.LSTM(8, return_sequences=True))
    return chain(normal(4, 12, WIDTH), both_ways, layers.GRU(8))


def convolutions():
    return chain(
        normal(4, 8, 8, 4),
        layers.Conv2D(8, 3, 2, "same", activation="tanh"),
        layers.Conv2DTranspose(8, 3, 2, "same", activation="tanh"),
        layers.SeparableConv2D(8, 3, activation="tanh"),
        layers.Conv2D(8, 3, groups=2, dilation_rate=2, padding="same", activation="tanh"),
        layers.Reshape((6, 3, 2, 8)),
        layers.Conv3D(4, 2, activation="tanh"),
        layers.Conv3DTranspose(4, 2),
        layers.Reshape((36, 4)),
        layers.Conv1D(8, 3, padding="causal"),
    )


def keras_attention():
    attend = layers.MultiHeadAttention(2, 8, use_bias=False)
    block = Custom(lambda self, x: x + self.attend(x, x, use_causal_mask=True), attend=attend)
    return chain(normal(4, 6, WIDTH), block, layers.EinsumDense("...d,de->...e", 8, "gelu"))


def nested_functions():
    kernel = normal(WIDTH, WIDTH) / 4
    inner = tf.function(lambda x: tf.tanh(x @ kernel))

    def run(self, x):
        x = tf.cond(tf.reduce_max(x) > 0, lambda: self.part(inner(x)), lambda: x)
        loop = tf.while_loop(lambda _: True, lambda h: [inner(h)], [x], maximum_iterations=3)
        return tf.raw_ops.MatMul(a=loop[0], b=kernel, transpose_b=True)

    (part := dense("part")).build((None, WIDTH))
    return chain(normal(8, WIDTH), dense("before"), Custom(run, part=part))


ORDINARY = [rematerialized, recurrent, convolutions, keras_attention, nested_functions]


def answers(model, x):
    """The output, the loss and the gradients."""
    with tf.GradientTape() as tape:
        y = model(x, training=True)
        loss = tf.add_n([tf.reduce_mean((y - normal(*y.shape)) ** 2), *model.losses])
    return [y, loss, *map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights))]


class Gan(keras.Model):
    """It has no `call`, two optimizers, a gradient penalty, and no word of a loss scale."""

    def __init__(self, middle=lambda _, x: x, **kwargs):
        super().__init__(**kwargs)
        self.middle = middle
        parts = [dense("a", "tanh"), Custom(middle, "culprit"), dense("b")]
        self.generator = keras.Sequential([keras.Input((WIDTH,)), *parts], name="generator")
        parts = [dense("c", "tanh"), layers.Dense(1, name="d")]
        self.critic = keras.Sequential([keras.Input((WIDTH,)), *parts], name="critic")

    def compile(self, for_critic, for_generator, **kwargs):
        super().compile(**kwargs)
        self.for_critic, self.for_generator = for_critic, for_generator

    def train_step(self, real):
        with tf.GradientTape(persistent=True) as tape:
            fake = self.generator(real[::-1] * 2)
            with tf.GradientTape() as inner:
                inner.watch(fake)
                score = self.critic(fake)
            penalty = (ops.norm(inner.gradient(score, fake), axis=1) - 1) ** 2
            generator_loss = -ops.mean(score)
            critic_loss = ops.mean(score - self.critic(real)) + ops.mean(penalty)
        for optimizer, loss, weights in (
            (self.for_critic, critic_loss, self.critic.trainable_weights),
            (self.for_generator, generator_loss, self.generator.trainable_weights),
        ):
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"loss": critic_loss}

    def get_config(self):
        return {"middle": self.middle}
