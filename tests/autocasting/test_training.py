"""A float32 training script stays as it is under `autocast`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_mixed
from benchmarks.zoo import models
from tests.helpers import cases, marks, tools
from tests.helpers.cases import Custom, chain, dense

X, Y = models.normal(8, cases.WIDTH), models.normal(8, 4)


def bare(optimizer):
    return optimizer


def cast(builder):
    def build():
        model, *rest = builder()
        return tf_mixed.autocast(model), *rest

    return build


@pytest.mark.parametrize(
    ("builder", "wrap", "xla"),
    [
        (lambda: models.deep_sigmoid(2), bare, False),
        *marks.full([(lambda: models.deep_sigmoid(20), bare, False)]),
        (models.two_losses, tools.Adaptive, True),
        (models.two_losses, tools.Stock, False),
        (lambda: models.classifier(models.normal(4, 9, 8), layers.GRU(8)), tools.Adaptive, False),
    ],
)
def test_fit_gives_float32_s_gradients_under_any_optimizer(builder, wrap, xla):
    exact = tools.fitted_gradients(builder, steps=1)
    found = tools.fitted_gradients(cast(builder), wrap, 1, "float32", jit_compile=xla)
    assert 1e-6 < tools.worst_error(found, exact) < 0.01


def test_it_reaches_a_model_that_has_run_and_one_that_holds_it():
    inner = chain(X, dense("inner"))[0]
    outer = keras.Sequential([keras.Input((16,)), inner])
    outer.compile("sgd", "mse")
    exact = outer.evaluate(X, Y, verbose=0)
    assert 0 < abs(tf_mixed.autocast(outer).evaluate(X, Y, verbose=0) / exact - 1) < 0.002
    tf_mixed.autocast(inner, dtype="float32")
    assert outer.evaluate(X, Y, verbose=0) == exact


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrap", "eager"), [(bare, False), (tools.Adaptive, False), (tools.Dynamic, True)]
)
def test_a_gan_that_never_scales_its_loss(wrap, eager):
    def gradients(model, wrap):
        model.compile(wrap(tools.Recorder()), wrap(tools.Recorder()), run_eagerly=eager)
        model.fit(X, verbose=0, shuffle=False)
        return [*model.for_critic.gradients()[:-1], *model.for_generator.gradients()]

    model = cases.Gan()
    exact = gradients(model, bare)
    assert 1e-6 < tools.worst_error(gradients(tf_mixed.autocast(model, X), wrap), exact) < 0.01


@pytest.mark.slow
def test_mirrored_strategy(mirrored):
    exact = tools.fitted_gradients(models.mlp, steps=1)
    with mirrored.scope():
        found = tools.fitted_gradients(cast(models.mlp), tools.Adaptive, 1, "float32")
    assert 1e-6 < tools.worst_error(found, exact) < 0.01


def test_a_sample_in_the_strategy_s_scope(mirrored):
    with mirrored.scope():
        model = keras.Sequential([dense("first"), layers.BatchNormalization(), dense("second")])
        with pytest.warns(UserWarning, match="rounding in .sequential/first"):
            tf_mixed.autocast(model, X + 2000)
    assert isinstance(model.weights[0].value, tf.distribute.DistributedValues)
    assert "its rounding does harm" in tf_mixed.autocast_summary(model).splitlines()[1]


@pytest.mark.filterwarnings("ignore:A whole epoch had no update")
def test_beside_a_mixed_layer_per_layer_scales_still_serve():
    def builder(policy):
        def body(x):
            x = models.stack(x, 14, "sigmoid", dtype=policy)
            last = layers.Dense(16, "tanh", name="last")
            return (last if policy == "float32" else tf_mixed.autocast(last))(x)

        return lambda: models.classifier(X, body)

    exact = tools.fitted_gradients(builder("float32"), steps=1)
    found = tools.fitted_gradients(builder("mixed_float16"), tools.Adaptive, 2, "float32")
    assert tools.worst_error(found, exact) < 0.01


@pytest.mark.slow
def test_spectral_normalization_moves_its_kernel_as_in_float32():
    def movement(convert):
        keras.utils.set_random_seed(0)
        model = convert(chain(X, layers.SpectralNormalization(dense("inner"), 20))[0])
        model.compile(keras.optimizers.Adam(2e-5), "mse")
        model.fit(X, Y, epochs=5, verbose=0)
        start = model.layers[1].kernel.numpy()
        model.fit(X, Y, epochs=20, verbose=0)
        return model.layers[1].kernel.numpy() - start

    exact = movement(bare)
    for convert in (tf_mixed.autocast, tf_mixed.to_mixed):
        assert tools.worst_error([movement(convert)], [exact]) < 0.02


def clipped():
    clip = tf.custom_gradient(lambda x: (x + 0, lambda g: tf.clip_by_value(g, -0.01, 0.01)))
    return *chain(X, dense("first"), Custom(lambda _, x: clip(x))), Y, {"loss": "mse"}


@pytest.mark.parametrize("wrap", [tools.Adaptive, *marks.full([tools.Fixed, tools.Stock])])
def test_a_clip_in_a_gradient_sees_no_loss_scale(wrap):
    found = tools.fitted_gradients(cast(clipped), wrap, 1, "float32")
    assert tools.worst_error(found, tools.fitted_gradients(clipped, steps=1)) < 0.01


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_nor_does_it_in_a_loop_of_one_s_own(mode):
    def gradients(builder):
        model, optimizer = tools.build(builder, "float32")[0], tools.Adaptive(tools.Recorder())

        def step():
            with tf.GradientTape() as tape:
                loss = optimizer.scale_loss(tf.reduce_mean((model(X) - Y) ** 2))
            by_hand = [g / optimizer.dynamic_scale for g in tape.gradient(loss, model.weights)]
            optimizer.apply_unscaled(by_hand, model.weights)

        for _ in range(2):
            tools.in_mode(mode, step)()
        return optimizer.gradients()

    exact = tools.fitted_gradients(clipped, steps=1)
    assert tools.worst_error(gradients(cast(clipped)), exact) < 0.01
    with tools.ignoring("the step runs eagerly"):
        assert tools.worst_error(gradients(clipped), exact) > 0.5


def test_an_eager_loop_gets_its_scale_back_once_it_has_met_a_mixed_layer():
    first, mixed = tf_mixed.autocast(dense("first")), layers.Dense(4, dtype="mixed_float16")
    optimizer, scales = tools.Dynamic(keras.optimizers.SGD(), 64), []
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = tf.cast(tf.reduce_mean(mixed(first(X))), tf.float32)
            scaled = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(scaled, first.weights), first.weights)
        scales.append(float(scaled / loss))
    assert scales == [1, 64] and optimizer.skipped_steps.numpy() == 1


@pytest.mark.parametrize("wrap", [bare, *marks.full([tools.Adaptive])])
def test_the_guard_skips_and_explains(wrap):
    model = tf_mixed.autocast(chain(X, dense("first"), Custom(lambda _, x: tf.exp(x), "up"))[0])
    model.compile(wrap(keras.optimizers.SGD()), "mse")
    before = model.get_weights()
    with pytest.warns(UserWarning, match="layer 'up'.*float32 would too"):
        model.fit(X * np.float32(1e6), Y, 4, verbose=0, callbacks=[tf_mixed.OverflowGuard(2)])
    tools.assert_same(model.get_weights(), before)
