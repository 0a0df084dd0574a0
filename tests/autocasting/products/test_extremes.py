"""An entry that is huge or not finite reaches only the results that it reaches in float32."""

from itertools import permutations

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

import tf_mixed
from benchmarks.zoo import models
from tests.autocasting.products.test_products import (
    COMPILED,
    CONVOLUTIONS,
    PRODUCTS,
    in_float16,
    with_gradients,
    with_weights,
)
from tests.helpers import cases, tools
from tests.helpers.cases import Custom, chain, dense

X = models.normal(8, cases.WIDTH)
KERNEL = models.normal(16, 16)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["eager", "graph", "xla"])
def cast(request):
    """Runs a layer under `autocast`."""
    return lambda layer, x: tools.in_mode(request.param, tf_mixed.autocast(layer))(x).numpy()


@pytest.mark.parametrize("factor", [1e-30, 1e-3, 1e3, 1e25])
def test_inputs_unlike_the_sample_and_an_outlier_among_them(factor):
    parts = (layers.Dense(16, "relu", use_bias=False) for _ in range(2))
    model = keras.Sequential([keras.Input((16,)), *parts])
    x = X * np.float32([[factor]] * 7 + [[1]])
    exact = model(x)
    found = tf_mixed.autocast(model, sample=X).predict(x, verbose=0)
    assert tools.worst_error(list(found), list(exact)) < 0.005


def test_an_outlier_harms_no_other_example_wherever_the_examples_stand(cast):
    variable = tf.Variable(KERNEL)

    def products(_, x):
        columns, steps = ops.transpose(x), ops.reshape(x, (4, 2, 16))
        results = [
            ops.transpose(ops.matmul(KERNEL, columns)),
            ops.transpose(ops.matmul(variable, columns)),
            tf.matmul(columns, variable, transpose_a=True),
            ops.einsum("ed,bd->be", variable, x),
            ops.reshape(ops.einsum("tbd,de->tbe", steps, variable), (8, 16)),
            tf.einsum("ebd,edf->ebf", tf.stack([x, -x]), tf.stack([variable] * 2))[0],
        ]
        return ops.stack(results, axis=1)

    layer, x = Custom(products), X * np.float32([[1e12]] + [[1]] * 7)
    exact = np.reshape(layer(x), (-1, 16))
    assert tools.worst_error(list(cast(layer, x).reshape(-1, 16)), list(exact)) < 0.005


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_padding_that_is_not_finite_spares_the_steps_before_it(cast, bad):
    layer, x = layers.Conv1D(8, 3, padding="causal"), models.normal(2, 8, 4)
    x[:, -2:] = bad
    exact, found = layer(x), cast(layer, x)
    assert tools.worst_error([found[:, :-2]], [exact[:, :-2]]) < 0.005
    assert not np.isfinite(found[:, -2:]).any()


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.parametrize(
    "make", [lambda: layers.Conv1D(16, 1), lambda: layers.EinsumDense("abc,cde->abde", (8, 2, 4))]
)
def test_padding_of_minus_1e9_spares_the_real_steps_and_the_gradients(make, mode):
    def answers(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            real = layer(x)[:, :5]
            loss = tf.reduce_sum(real**2)
        return [real, *tape.gradient(loss, [x, *layer.weights])]

    layer, x = make(), models.normal(2, 8, 8)
    x[:, 5:] = -1e9
    exact = answers(tf.constant(x))
    tf_mixed.autocast(layer)
    assert 0 < tools.worst_error(tools.in_mode(mode, answers)(tf.constant(x)), exact) < 0.005


def test_padding_spares_the_products_of_the_real_steps_with_each_other(cast):
    layer, x = Custom(lambda _, x: tf.matmul(x, x, transpose_b=True)), models.normal(2, 8, 8)
    x[:, 5:] = -1e9
    exact = layer(x)
    assert tools.worst_error([cast(layer, x)[:, :5, :5]], [exact[:, :5, :5]]) < 0.005


@pytest.mark.parametrize(
    ("mode", "is_weight"), [("eager", False), ("graph", True), ("xla", False), ("xla", True)]
)
def test_the_ends_of_float32_s_range(mode, is_weight):
    def answers(x, kernel, upstream):
        kernel = variable.assign(kernel).read_value() if is_weight else kernel
        with tf.GradientTape() as tape:
            tape.watch([x, kernel])
            y = layer((x, kernel))
        return [y, *tape.gradient(y, [x, kernel], upstream)]

    layer = tf_mixed.autocast(layers.Lambda(lambda pair: pair[0] @ pair[1]))
    function, variable = tools.in_mode(mode, answers), tf.Variable(KERNEL)
    tiny, zero = (1e-35, 1, 1), (0, 1e12, 1e12)
    for sizes in {*permutations(tiny), *permutations(zero), (1e-35, 1e35, 1), (1e36, 1, 1e-30)}:
        x, kernel, upstream = (a * size for a, size in zip((X, KERNEL, X), sizes, strict=True))
        x64, kernel64, upstream64 = map(np.float64, (x, kernel, upstream))
        exact = [x64 @ kernel64, upstream64 @ kernel64.T, x64.T @ upstream64]
        found = function(*(tf.constant(a, tf.float32) for a in (x, kernel, upstream)))
        assert tools.worst_error(found, exact) < 0.005, sizes


@pytest.mark.parametrize("size", [0, 1e-30, 1e25])
def test_a_gradient_that_xla_knows_to_be_one_number(size):
    layer = layers.Dense(16)

    def gradient(factor):
        with tf.GradientTape() as tape:
            loss = factor * tf.reduce_sum(layer(X))
        return tape.gradient(loss, [layer.kernel])

    exact = gradient(factor := tf.constant(size, tf.float32))
    tf_mixed.autocast(layer)
    assert tools.worst_error(tools.in_mode("xla", gradient)(factor), exact) < 0.005


def spread(run, product, place, bad, seed):
    """Makes one entry of an operand or a gradient `bad`. Returns the error where it has no part.

    Where it has one is found with finite numbers: float32's own kernels differ in what a NaN does.
    """
    (function, *shapes), random = product, np.random.default_rng(seed)
    arrays = [np.float32(random.uniform(1, 2, shape)) for shape in shapes]
    arrays.append(np.array(random.uniform(1, 2, function(*arrays).shape), "float32"))
    entry = random.integers(arrays[place].size)

    def results(runner, value):
        arrays[place].flat[entry] = value
        return list(map(np.asarray, runner(function, *(tf.constant(a.copy()) for a in arrays))))

    exact, moved = results(with_gradients, 1.0), results(with_gradients, 1e4)
    found, reached = results(run, bad), [m - e > 1e3 for m, e in zip(moved, exact, strict=True)]
    assert any(map(np.any, reached))
    assert not any(np.isfinite(f[r]).any() for f, r in zip(found, reached, strict=True))
    if product in CONVOLUTIONS:
        reached = through_padding(reached, place)
    spared = ([a[~r] for a, r in zip(side, reached, strict=True)] for side in (found, exact))
    return tools.worst_error(*spared)


def through_padding(reached, place):
    """Some kernels multiply the zeros of the padding too, and zero times NaN is NaN."""
    output, of_input, of_filter = reached

    def along(mask, start, end):
        return np.broadcast_to(
            mask.any(tuple(range(mask.ndim))[start:end], keepdims=True), mask.shape
        )

    if place == 1:  # a bad tap may reach every position of its channel
        return [along(output, 1, -1), along(of_input, 1, -1), of_filter]
    return [output, of_input, along(of_filter, 0, -2)]


SPREAD = (st.integers(0, 2), st.sampled_from([np.nan, np.inf, -np.inf]), st.integers(0, 1000))


@settings(max_examples=120)
@given(st.sampled_from(PRODUCTS), *SPREAD)
def test_what_is_not_finite_spreads_as_in_float32(product, place, bad, seed):
    assert spread(in_float16, product, place, bad, seed) < 3e-3


@settings(max_examples=40)
@given(st.sampled_from(PRODUCTS), *SPREAD)
def test_the_same_on_weights(product, place, bad, seed):
    assert spread(with_weights, product, place, bad, seed) < 3e-3


@settings(max_examples=40)
@given(st.sampled_from([PRODUCTS[0], PRODUCTS[7]]), *SPREAD)
def test_the_same_under_xla(product, place, bad, seed):
    assert spread(COMPILED, product, place, bad, seed) < 3e-3


def test_zeros_and_an_empty_batch():
    model = tf_mixed.autocast(chain(X, dense("first", "tanh"), dense("second", "relu"))[0])
    assert model(X[:0]).shape == (0, 4)
    _, _, *gradients = cases.answers(model, 0 * X)
    assert not np.any(gradients[0]) and np.any(gradients[-1]) and tf_mixed.all_finite(gradients)
