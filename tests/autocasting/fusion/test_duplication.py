"""Under XLA, each reader of an operand computes it anew."""

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import cases, tools
from tests.helpers.cases import Custom, chain, dense

X = models.normal(8, cases.WIDTH)


def traced(model, x):
    function = tf.function(lambda x: cases.answers(model, x), jit_compile=True)
    return function.get_concrete_function(x).graph.get_operations()


def test_the_norm_and_the_product_each_read_a_copy():
    model, x = chain(X, dense("first", "gelu"))
    copies = [op for op in traced(tf_mixed.autocast(model), x) if op.type == "Erfc"]
    assert len(copies) >= 3 and len({op.inputs[0].name for op in copies}) == len(copies)


@pytest.mark.slow
def test_the_copies_along_a_residual_stream_grow_linearly():
    def size(depth):
        def block(n):
            return Custom(lambda self, x: x + self.part(x), part=dense(f"part{n}", "tanh"))

        model, x = chain(X, *map(block, range(depth)))
        return len(traced(tf_mixed.autocast(model), x))

    assert size(24) < 2.1 * size(12)


@pytest.mark.slow
def test_batch_norm_and_pooling_at_any_batch_size():
    parts = [layers.Conv2D(8, 3, use_bias=False), layers.BatchNormalization()]
    parts += [layers.Activation("silu"), layers.MaxPooling2D(), layers.Conv2D(8, 3)]
    model, x = chain(models.normal(2, 8, 8, 4), *parts)

    def gradients(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - 1) ** 2)
        return tape.gradient(loss, model.trainable_weights)

    exact = gradients(x)
    tf_mixed.autocast(model)
    found = tf.function(gradients, [tf.TensorSpec([None, 8, 8, 4])], jit_compile=True)(x)
    assert 1e-6 < tools.worst_error(found, exact) < 0.01


def test_zeros_over_a_small_divisor():
    """XLA would multiply the divisor by the unit of the zeros, and flush that."""
    layer = Custom(lambda self, x: self.part(x / (x * x + 1e-9)), part=dense("part"))
    found = tools.in_mode("xla", tf_mixed.autocast(layer))(0 * X)
    assert not np.any(found)
