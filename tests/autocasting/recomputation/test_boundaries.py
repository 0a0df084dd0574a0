"""What enters and leaves a block besides plain floats, and what eager code cannot repeat."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import tools

X = models.normal(4, 6, 8)


class Block(layers.Layer):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts, self.supports_masking = function, list(parts), True

    def call(self, x):
        return self.function(x)


def dense(activation=None):
    (layer := layers.Dense(8, activation)).build(X.shape)
    return layer


def logits(activation="softmax", loss=keras.losses.categorical_crossentropy):
    targets = tf.one_hot(np.zeros((4, 6), "int32"), 8)
    block = Block(head := dense(activation), head)
    return block, lambda x: loss(targets, block(100 * x))


def sigmoid_logits():
    return logits("sigmoid", keras.losses.binary_crossentropy)


def masks():
    (attention := layers.MultiHeadAttention(2, 4, use_bias=False)).build(X.shape, X.shape)
    block = Block(lambda x: x + 0.01 * attention(x, x), attention)
    return block, lambda x: block(layers.Masking()(x * np.float32([1, 1, 1, 0, 0, 0])[:, None]))


def complex_numbers():
    inner = dense()
    block = Block(lambda x: tf.signal.rfft(inner(tf.signal.irfft(x))), inner)
    return block, lambda x: x[..., :5] + tf.math.real(block(tf.signal.rfft(x)))


def unused_output():
    used, unused = dense(), dense()
    block = Block(lambda x: (unused(x), used(x)), used, unused)
    return block, lambda x: block(x)[1]


def a_float_that_decides_a_shape():
    inner = dense()
    block = Block(lambda x: (inner(x), tf.constant(2.0) + 1.0), inner)
    return block, lambda x: (y := block(x))[0][0, 0, 0] * tf.ones([tf.cast(y[1], tf.int32)])


def inner_tape():
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            energy = inner(x)
        return x + tape.gradient(energy, x)

    return (block := Block(slope, inner := dense("tanh"))), block


def statistics_in_a_function():
    (norm := layers.BatchNormalization(momentum=0.5)).build(X.shape)
    return (block := Block(tf.function(lambda x: tf.sin(norm(x, training=True))), norm)), block


def outcome(case, mode, recompute):
    keras.utils.set_random_seed(0)
    first, (block, call) = dense(), case()
    model = Block(lambda x: call(first(x)), first, block)
    tf_mixed.autocast(model, recompute=[block.name] if recompute else False)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) ** 2)
        return [loss, *tape.gradient(loss, model.trainable_weights)]

    model.built = True
    return [*tools.in_mode(mode, step)(tf.constant(X)), *model.non_trainable_weights]


def assert_alike(case, mode):
    found, expected = (outcome(case, mode, recompute) for recompute in (True, False))
    assert [x is None for x in found] == [x is None for x in expected]
    found, expected = ([x for x in side if x is not None] for side in (found, expected))
    assert tools.worst_error(found, expected) < 1e-3


@pytest.mark.parametrize(
    ("case", "mode"),
    [
        *((case, "eager") for case in (logits, masks, complex_numbers, unused_output)),
        (logits, "graph"),
        (sigmoid_logits, "graph"),
        (a_float_that_decides_a_shape, "xla"),
    ],
)
def test_the_results_are_those_without_it(case, mode):
    assert_alike(case, mode)


@pytest.mark.parametrize(
    ("case", "cause"),
    [(inner_tape, "takes a derivative itself"), (statistics_in_a_function, "that has state")],
)
def test_eager_code_keeps_the_activations(case, cause):
    with pytest.warns(UserWarning, match=cause):
        assert_alike(case, "eager")


def test_an_iterator_is_not_read_twice():
    numbers = iter(tf.data.Dataset.range(9, output_type=tf.float32))
    with pytest.raises(ValueError, match="IteratorGetNext must not run twice"):
        outcome(lambda: (block := Block(lambda x: x * next(numbers)), block), "eager", True)
    assert next(numbers) == 1
