"""Any product, at any magnitude, with both its gradients."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import tools
from tf_mixed.autocasting.products import multiplying, operands

CONVOLUTIONS = [
    (functools.partial(tf.nn.conv2d, strides=2, padding="SAME"), (3, 6, 6, 4), (3, 3, 4, 5)),
    (lambda x, k: tf.nn.depthwise_conv2d(x, k, [1] * 4, "VALID"), (3, 6, 6, 4), (3, 3, 4, 2)),
    (lambda x, k: tf.nn.conv2d_transpose(x, k, (3, 6, 6, 5), 2), (3, 3, 3, 4), (3, 3, 5, 4)),
    (functools.partial(tf.nn.conv2d, strides=1, padding="SAME"), (3, 4, 4, 8), (1, 1, 8, 5)),
    (lambda x, k: tf.nn.depthwise_conv2d(x, k, [1] * 4, "SAME"), (3, 4, 4, 4), (3, 3, 4, 1)),
    (lambda x, k: tf.nn.conv3d(x, k, [1] * 5, "VALID"), (2, 3, 3, 3, 4), (2, 2, 2, 4, 3)),
]
PRODUCTS = [
    (tf.matmul, (5, 64), (64, 3)),
    (functools.partial(tf.matmul, transpose_a=True), (64, 5), (64, 3)),
    (functools.partial(tf.matmul, transpose_b=True), (4, 5, 16), (4, 3, 16)),
    (tf.matmul, (1, 5, 16), (4, 16, 3)),
    (tf.matmul, (5, 16), (4, 16, 3)),
    (functools.partial(tf.matmul, transpose_b=True), (4, 5, 16), (3, 16)),
    (tf.matmul, (2, 3, 5, 16), (3, 16, 3)),
    (functools.partial(tf.einsum, "bqhd,bkhd->bhqk"), (3, 4, 2, 8), (3, 5, 2, 8)),
    (functools.partial(tf.einsum, "...d,de->e..."), (3, 4, 8), (8, 5)),
    (functools.partial(tf.einsum, "ij,ij->"), (6, 8), (6, 8)),
    (functools.partial(tf.einsum, "...ij,...jk->...ik"), (1, 4, 8), (3, 8, 5)),
    *CONVOLUTIONS,
    (functools.partial(tf.einsum, "tbd,bde->ebt"), (3, 4, 8), (4, 8, 5)),
]
# Sums of thousands of terms.
LONG = [
    (tf.matmul, (4096, 16), (16, 1)),
    (functools.partial(tf.einsum, "ab,ab->a"), (2, 4096), (2, 4096)),
    (lambda x, k: tf.nn.depthwise_conv2d(x, k, [1] * 4, "SAME"), (2, 64, 64, 2), (3, 3, 2, 1)),
]
# On a CPU, only XLA runs these: a convolution in groups, and some with the channels first.
BY_XLA = [
    (functools.partial(tf.nn.conv2d, strides=1, padding="SAME"), (3, 4, 4, 8), (2, 2, 4, 6)),
    (lambda x, k: tf.nn.conv2d(x, k, 1, "VALID", "NCHW"), (3, 4, 5, 5), (2, 2, 4, 6)),
    (lambda x, k: tf.nn.conv2d(x, k, 1, "VALID", "NCHW"), (3, 4, 5, 5), (1, 1, 4, 6)),
]
EXPONENT = st.integers(-30, 30)


KINDS = st.sampled_from(["normal", "equal", "heavy"])


def with_gradients(function, first, second, upstream):
    with tf.GradientTape() as tape:
        tape.watch([first, second])
        result = function(first, second)
    return [result, *tape.gradient(result, [first, second], upstream)]


def in_float16(function, *tensors):
    with multiplying.all_in(tf.float16):
        return with_gradients(function, *tensors)


COMPILED = tf.function(in_float16, jit_compile=True, autograph=False)
BY_XLA_IN_FLOAT32 = tf.function(with_gradients, jit_compile=True, autograph=False)


def error(run, product, exponents, kind, seed):
    """Equal entries make a product as large as its operands' norms allow."""
    (function, *shapes), random = product, np.random.default_rng(seed)

    def draw(shape, exponent):
        values = np.ones(shape) if kind == "equal" else random.normal(size=shape)
        values *= np.exp(2 * random.normal(size=shape)) if kind == "heavy" else random.uniform(1, 2)
        return tf.constant(values * 2.0**exponent, tf.float32)

    pair = list(map(draw, shapes, exponents))
    in_float32 = BY_XLA_IN_FLOAT32 if product in BY_XLA else with_gradients
    tensors = [*pair, draw(in_float32(function, *pair, None)[0].shape, exponents[2])]
    exact = in_float32(function, *tensors)
    sizes = in_float32(function, *map(tf.abs, tensors))
    # Against the sum of the terms' magnitudes, since a sum may cancel.
    shifted = [f - e + s for f, e, s in zip(run(function, *tensors), exact, sizes, strict=True)]
    return tools.worst_error(shifted, sizes)


@settings(max_examples=150)
@given(
    st.sampled_from(PRODUCTS + LONG),
    st.tuples(EXPONENT, EXPONENT, EXPONENT),
    KINDS,
    st.integers(0, 1000),
)
def test_a_product_is_within_float16_s_rounding(product, exponents, kind, seed):
    assert error(in_float16, product, exponents, kind, seed) < 3e-3


@pytest.mark.slow
@settings(max_examples=200)
@given(
    st.sampled_from(PRODUCTS + LONG + BY_XLA),
    st.tuples(EXPONENT, EXPONENT, EXPONENT),
    KINDS,
    st.integers(0, 1000),
)
def test_the_same_under_xla(product, exponents, kind, seed):
    assert error(COMPILED, product, exponents, kind, seed) < 3e-3


def with_weights(function, first, second, upstream):
    """A variable has coarser slices than data, which only a graph can tell apart."""
    variable = weights_of(second.shape)
    variable.assign(second)
    return _ON_WEIGHTS(function, first, variable, upstream)


weights_of = functools.cache(lambda shape: tf.Variable(tf.zeros(shape)))
_ON_WEIGHTS = tf.function(
    lambda function, first, variable, upstream: in_float16(
        function, first, variable.read_value(), upstream
    ),
    autograph=False,
)


@settings(max_examples=100)
@given(st.sampled_from(PRODUCTS), st.tuples(*[EXPONENT] * 3), KINDS, st.integers(0, 1000))
def test_the_same_on_weights(product, exponents, kind, seed):
    assert error(with_weights, product, exponents, kind, seed) < 3e-3


@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_a_scale_keeps_the_norm_between_its_bound_and_half_of_it(mode):
    sizes = np.float32(np.outer(2.0 ** np.arange(-100, 101, 20), np.linspace(1, 2, 97)).ravel())
    wide = tf.constant(np.outer(sizes, [0.6, -0.8]), tf.float32)
    function = tools.in_mode(mode, lambda x: operands.narrowed(x, [0], 7.9).inverse_scale[:, 0])
    shares = sizes / (inverse_scale := function(wide).numpy()) / 2**7.9
    assert set(np.frexp(inverse_scale)[0]) == {0.5} and 0.499 < min(shares) < max(shares) < 1.001
