"""Under XLA, `autocast` has a gradient of its own for max pooling. It is exactly TensorFlow's."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_mixed
from tests.helpers import tools
from tests.helpers.cases import Custom

# Few values, so that most windows hold a tie.
IMAGES = np.random.default_rng(0).integers(-1, 2, (3, 8, 7, 2)).astype("float32")


def derivatives(layer, images):
    with tf.GradientTape() as outer:
        outer.watch(images)
        with tf.GradientTape() as inner:
            inner.watch(images)
            pooled = layer(images)
            places = tf.reshape(tf.range(tf.size(pooled), dtype=tf.float32), tf.shape(pooled))
            loss = tf.reduce_sum((pooled + places) ** 2)
        first = inner.gradient(loss, images)
        penalty = tf.reduce_sum(first**2)
    return [pooled, first, outer.gradient(penalty, images)]


def compiled(layer):
    signature = [tf.TensorSpec([None, *IMAGES.shape[1:]])]
    return tf.function(lambda x: derivatives(layer, x), signature, jit_compile=True)


def op_types(function):
    return {op.type for op in function.get_concrete_function().graph.get_operations()}


@pytest.mark.parametrize(
    ("window", "strides", "padding", "is_ours"),
    [
        (2, 2, "VALID", True),
        (3, 2, "VALID", True),
        (3, 1, "VALID", True),
        (2, 3, "VALID", True),
        ((2, 3), (1, 2), "VALID", True),
        ((2, 1), (2, 1), "SAME", True),
        (2, 2, "SAME", False),
        (4, 4, "VALID", False),
    ],
)
def test_both_derivatives_with_ties(window, strides, padding, is_ours):
    layer = Custom(lambda _, x: tf.nn.max_pool2d(x, window, strides, padding))
    # With padding, XLA's own gradient does not always choose the first maximum.
    exact = derivatives(layer, tf.constant(IMAGES)) if is_ours else compiled(layer)(IMAGES)
    function = compiled(tf_mixed.autocast(layer))
    assert ("MaxPoolGrad" not in op_types(function)) == is_ours
    tools.assert_same(function(IMAGES), exact)


def test_a_layer_that_is_kept_is_left_alone():
    layer = Custom(lambda _, x: tf.nn.max_pool2d(x, 2, 2, "VALID"), "pool")
    model = keras.Sequential([keras.Input(IMAGES.shape[1:]), layer])
    assert "MaxPoolGrad" in op_types(compiled(tf_mixed.autocast(model, keep_float32="pool")))


def test_a_nan_sends_the_gradient_where_it_goes_in_float32():
    def gradient(images):
        with tf.GradientTape() as tape:
            tape.watch(images)
            pooled = layer(images)
        return tape.gradient(pooled, images)

    layer = Custom(lambda _, x: tf.nn.max_pool2d(x, 2, 2, "VALID"))
    is_nan = np.random.default_rng(0).random(IMAGES.shape) < 0.3
    images = tf.constant(np.where(is_nan, np.nan, IMAGES))
    exact = tools.in_mode("xla", gradient)(images)
    tf_mixed.autocast(layer)
    tools.assert_same([tools.in_mode("xla", gradient)(images)], [exact])
