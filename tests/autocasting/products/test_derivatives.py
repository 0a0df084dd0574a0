"""Whatever TensorFlow does to a gradient, it is float32's or an error."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import cases, tools
from tests.helpers.cases import Custom, chain, dense
from tf_mixed.autocasting import gradients

X = models.normal(8, cases.WIDTH)
MODES = ["eager", "graph", "xla"]


def assert_like_float32(model, function, mode):
    exact = function()
    tf_mixed.autocast(model)
    assert 1e-6 < tools.worst_error(tools.in_mode(mode, function)(), exact) < 0.01


class RowByRow(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 4))

    def call(self, x):
        return ops.vectorized_map(lambda row: ops.matmul(row, self.kernel), x)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_a_layer_that_maps_over_its_rows_learns(mode):
    def last_loss(convert):
        keras.utils.set_random_seed(0)
        model = convert(keras.Sequential([keras.Input((16,)), RowByRow()]))
        how = {"run_eagerly": mode == "eager", "jit_compile": mode == "xla"}
        model.compile(keras.optimizers.SGD(0.5), "mse", **how)
        history = model.fit(X, X[:, :4], epochs=6, verbose=0, shuffle=False).history["loss"]
        assert history[-1] < history[0] / 10
        return history[-1]

    assert last_loss(tf_mixed.autocast) == pytest.approx(last_loss(lambda model: model), rel=0.01)


def penalized(model, x, derivative):
    """The weights' gradients of a penalty that is too small for float16."""
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(x := tf.constant(x))
            y = model(x)
        loss = 1e-12 * tf.reduce_mean(getattr(inner, derivative)(y, x) ** 2)
    return outer.gradient(loss, model.trainable_weights[:-1])


@pytest.mark.parametrize(
    ("derivative", "mode"), [*(("batch_jacobian", mode) for mode in MODES), ("jacobian", "graph")]
)
def test_a_penalty_on_a_jacobian(derivative, mode):
    model, x = chain(X, dense("first", "tanh"))
    assert_like_float32(model, lambda: penalized(model, x, derivative), mode)


def recurrent():
    return chain(models.normal(4, 3, 8), layers.SimpleRNN(8))


def grouped():
    return chain(models.normal(2, 4, 4, 4), layers.Conv2D(4, 3, groups=2, activation="tanh"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("builder", "mode"),
    [(recurrent, "eager"), (recurrent, "graph"), *((grouped, mode) for mode in MODES)],
)
def test_a_gradient_penalty_through_a_loop_or_a_function(builder, mode):
    model, x = builder()
    assert_like_float32(model, lambda: penalized(model, x, "gradient"), mode)


def test_a_jacobian_penalty_through_max_pooling_under_xla():
    parts = [layers.MaxPooling2D(), layers.Flatten(), dense("first", "tanh")]
    model, x = chain(models.normal(2, 4, 4, 2), *parts)
    assert_like_float32(model, lambda: penalized(model, x, "batch_jacobian"), "xla")


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_gradients_for_each_example(mode):
    model, x = chain(X, dense("first", "tanh"), dense("second", "tanh"))

    def mapped():
        return tf.vectorized_map(lambda row: cases.answers(model, row[None])[2:], tf.constant(x))

    assert_like_float32(model, mapped, mode)


@pytest.mark.parametrize("mode", ["eager", "graph", pytest.param("xla", marks=pytest.mark.slow)])
def test_forward_mode(mode):
    pooling = [layers.Reshape((4, 4)), layers.MaxPooling1D()]
    model, x = chain(X, dense("first", "tanh"), *pooling)

    def derivatives():
        inputs = tf.constant(x)
        with tf.autodiff.ForwardAccumulator(inputs, 1e-9 * tf.cos(inputs)) as accumulator:
            with tf.GradientTape() as tape:
                y = model(inputs)
                loss = tf.reduce_sum(y**2)
            gradient = tape.gradient(loss, model.weights[0].value)
        return [accumulator.jvp(y), accumulator.jvp(gradient)]

    assert_like_float32(model, derivatives, mode)


@pytest.fixture
def dropped(monkeypatch):
    """As if a transformation rebuilt the ops of `attach`, and knew nothing of their gradient."""

    def attach(rule, settings, result, inputs, saved=()):
        return tf.identity_n([result, *inputs])[0]

    monkeypatch.setattr(gradients, "attach", attach)


def slope(layer, x):
    return tf.gradients(layer(x) ** 2, x)


def test_a_product_that_loses_its_gradient_raises(dropped):
    with pytest.raises(LookupError, match="TensorFlow has dropped the gradient"):
        tf.function(slope, autograph=False)(tf_mixed.autocast(dense("only")), tf.constant(X))


def test_max_pooling_that_loses_its_gradient_has_tensorflow_s(dropped):
    layer, x = layers.MaxPooling2D(), tf.constant(models.normal(2, 4, 4, 2))
    exact = tf.function(slope)(layer, x)
    tools.assert_same(tools.in_mode("xla", slope)(tf_mixed.autocast(layer), x), exact)


_LOAD = """
import sys
sys.modules["tf_mixed"] = None
import numpy, tensorflow as tf
loaded, x = tf.saved_model.load(sys.argv[1]), tf.constant(numpy.load(sys.argv[1] + "/x.npy"))
with tf.GradientTape() as tape:
    loss = 1e-12 * tf.reduce_sum(loaded.serve(x) ** 2)
numpy.savez(sys.argv[1] + "/gradients", *tape.gradient(loss, loaded.trainable_variables))
"""


@pytest.mark.slow
def test_an_export_has_its_gradient_where_the_package_is_missing(tmp_path):
    model, x = chain(models.normal(2, 4, 4), layers.Conv1D(8, 2, activation="tanh"))
    with tf.GradientTape() as tape:
        loss = 1e-12 * tf.reduce_sum(model(x) ** 2)
    exact = tape.gradient(loss, model.trainable_weights)
    tf_mixed.autocast(model).export(tmp_path, verbose=False)
    np.save(tmp_path / "x.npy", x)
    result = tools.run([sys.executable, "-c", _LOAD, tmp_path])
    assert result.returncode == 0, result.stderr[-3000:]
    assert 1e-6 < tools.worst_error(np.load(tmp_path / "gradients.npz").values(), exact) < 0.01


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_layer_that_is_kept_stays_in_float32_under_its_model_s_own_tape(mode):
    def force(self, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = self.part(x)
        return tf.reduce_sum(tape.batch_jacobian(y, x), 1)

    layer, x = Custom(force, part=dense("part", "tanh")), tf.constant(X)
    exact = layer(x)
    tf_mixed.autocast(layer, keep_float32="part")
    assert tools.worst_error([tools.in_mode(mode, layer)(x)], [exact]) < 1e-6
