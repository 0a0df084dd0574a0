"""Narrowing at a given scale loses nothing unseen, and the verdict on a product can be trusted."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from keras import layers

import tf_mixed
from tests.helpers import tools
from tf_mixed.autocasting.delayed import norms, operand_scales
from tf_mixed.autocasting.delayed.tracking import Measured, ScaleTracker
from tf_mixed.optimizers.saving import MAX_PRODUCTS


@functools.cache
def narrowing(after_row_sum):
    @tf.function(jit_compile=True, autograph=False)
    def narrowed(wide, scale):
        if after_row_sum:
            wide = wide * tf.reduce_mean(tf.ones_like(wide), -1, keepdims=True)
        narrow = norms.narrowed(wide, scale, 1 / scale)
        return narrow, *norms.of_slices([norms.Sliced(narrow, [0])])[:3]

    return narrowed


NORMAL = st.floats(width=32, allow_subnormal=False).filter(lambda x: not 0 < abs(x) < 2.0**-60)


@settings(max_examples=200)
@given(st.lists(NORMAL, min_size=8, max_size=8), st.integers(-60, 60), st.booleans())
def test_a_copy_is_the_nearest_float16_or_else_the_smallest(values, exponent, after_row_sum):
    wide, scale = np.float32(values).reshape(2, 4), np.float32(2.0**exponent)
    narrow, largest, _, _ = map(np.asarray, narrowing(after_row_sum)(wide, tf.constant(scale)))
    with np.errstate(over="ignore"):
        nearest = np.float16(np.float64(wide) * scale)
    finite = np.isfinite(nearest)
    np.testing.assert_array_equal(narrow[~finite], nearest[~finite])
    error = np.abs(np.float64(narrow[finite]) - nearest[finite])
    assert (
        error <= np.spacing(np.abs(nearest[finite]).clip(max=6e4)) * after_row_sum + 2**-24
    ).all()
    np.testing.assert_array_equal(np.sign(narrow[finite]), np.sign(wide[finite]))
    exact = np.linalg.norm(np.nan_to_num(np.float64(narrow), posinf=2**20, neginf=2**20), axis=1)
    tools.assert_close(largest, exact.max(), rtol=1e-5)


@functools.cache
def judged_product():
    layer = tf_mixed.autocast(layers.Dense(16, use_bias=False))
    layer.build((8, 16))
    inputs = tf.Variable(tf.zeros((8, 16)))

    @tf.function(jit_compile=True, autograph=False)
    def step(x, upstream, divisors):
        with (tracker := ScaleTracker(divisors, Measured())).applied():
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = layer(x)
            gradients = tape.gradient(y, [x, layer.kernel], upstream)
            return [y, *gradients], tracker.close(gradients, [inputs, layer.kernel])[1]

    return layer.kernel, step


EXPONENTS = st.lists(st.integers(-30, 30), min_size=3, max_size=3)


@settings(max_examples=300, phases=[Phase.generate])
@given(EXPONENTS, EXPONENTS, st.sampled_from([0, 4, 12, 40]), st.integers(0, 1000))
def test_a_sound_product_is_right_and_retakes_find_one(sizes, staleness, spread, seed):
    (variable, step), random = judged_product(), np.random.default_rng(seed)
    x, kernel, upstream = (
        random.normal(size=(rows, 16)) * 2.0**size
        for rows, size in zip((8, 16, 8), sizes, strict=True)
    )
    x *= 2.0 ** -random.integers(0, spread + 1, (8, 1))
    variable.assign(kernel)
    divisors = np.ones((4, MAX_PRODUCTS), "float32")
    divisors[:3, 0] = 2.0 ** (np.array(sizes) + np.array(staleness) // 2)
    for _ in range(8):
        (y, *found), seen = step(np.float32(x), np.float32(upstream), divisors)
        if not np.any(seen.is_unsound):
            break
        divisors[:3] = operand_scales.divisors_for_retake(divisors[:3], seen.divisors.numpy())
    else:
        assert spread >= 12
        return
    assert tools.worst_error(list(y), list(x @ kernel)) < 0.005
    assert tools.worst_error(found, [upstream @ kernel.T, x.T @ upstream]) < 0.005


@pytest.mark.parametrize(
    ("seen", "expected"), [(8, 8), (0.25, operand_scales.DECAY), (0, 1), (2.0**99, 2.0**60)]
)
def test_the_next_level(seen, expected):
    following = operand_scales.next_divisors(tf.ones([]), tf.constant(seen, tf.float32))
    tools.assert_close(following, expected, rtol=1e-6)
