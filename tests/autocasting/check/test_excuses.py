"""Each excuse of the search spares the models that it is for, and no likeness fools it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tf_mixed
from benchmarks.zoo import models, workloads
from benchmarks.zoo.models import normal
from tests.helpers import checking, delicate, marks, tools
from tests.helpers.cases import Custom, chain, dense
from tests.helpers.checking import MOVED, TARGETS, YEARS, kept, warned
from tf_mixed.autocasting.check import search

X = delicate.X


def tower(inputs, name):
    return layers.Dense(1)(layers.BatchNormalization()(layers.Dense(16, name=name)(inputs)))


def harmless(count):
    return [dense(f"calm_{i}", "tanh") for i in range(count)]


def checked(model, x, y, loss="mse"):
    tf_mixed.autocast(model).compile("sgd", loss)
    tf_mixed.autocast_check(
        model, lambda x, y: model.compute_loss(x, y, model(x, training=True)), x, y
    )
    return model


@pytest.mark.parametrize(
    "builder", [models.mlp, *marks.full([*models.ORDINARY.values(), *models.WIDE_RANGE.values()])]
)
def test_ordinary_models_raise_no_alarm(builder):
    for seed in range(3):
        keras.utils.set_random_seed(seed)
        model, x, y, settings = builder()
        model.compile("sgd", **settings)
        assert not kept(tf_mixed.autocast(model, (x, y)))


@pytest.mark.full
def test_twelve_towers_all_move():
    def build():
        inputs = keras.Input((8,))
        towers = [tower(inputs, f"culprit_{i}") for i in range(12)]
        built.append(keras.Model(inputs, layers.Add()(towers)))
        return built[-1]

    built = []
    with pytest.warns(UserWarning, match="Those 12 products"):
        assert checking.update_error(build) < 0.02
    assert all(name.startswith("culprit") for name in kept(built[-1]))


def test_a_search_that_runs_long_blames_whole_groups(monkeypatch):
    monkeypatch.setattr(search, "_MOST_RUNS", 2)
    model, x = delicate.many_waves()
    exact = model(x)
    assert MOVED in warned(tf_mixed.autocast, model, x)
    assert tools.worst_error([model(x)], [exact]) < 0.01


def test_a_sensitive_model_stays_in_float16_and_one_that_magnifies_quickly_does_not():
    def waves(count, gain):
        parts = [
            layers.Dense(16, ops.sin, kernel_initializer=keras.initializers.Orthogonal(gain))
            for _ in range(count)
        ]
        return chain(normal(32, 16), *parts)

    model, x = waves(30, 1.7)
    exact = model(x)
    assert tools.worst_error([tf_mixed.autocast(model, x)(x)], [exact]) > 0.02 and not kept(model)
    model, x = chain(normal(32, 16), *harmless(8), waves(3, 6)[0])
    exact = model(x)
    assert MOVED in warned(tf_mixed.autocast, model, x)
    assert tools.worst_error([model(x)], [exact]) < 0.02


@pytest.mark.parametrize(
    ("depth", "miss"),
    [(1, 0.5), *marks.full([(10, 0.5)]), pytest.param(10, 5.0, marks=pytest.mark.slow)],
)
def test_a_loss_that_is_a_small_difference_of_large_outputs(depth, miss):
    """At the larger miss the loss is right, and all gradients are a few percent off."""

    def build():
        return chain(x, *harmless(depth), dense("wide", None, 300))[0]

    x = normal(64, 16)
    y = tools.build(build, "float32")(x).numpy() + miss * np.random.default_rng(1).normal(
        size=(64, 4)
    )
    assert checking.update_error(build, x, y, check=False) > 0.03
    with pytest.warns(UserWarning, match=MOVED):
        assert checking.update_error(build, x, y) < 0.02


def test_a_loss_that_passes_through_zero_raises_no_alarm():
    model, x = chain(X, *harmless(2))
    y = np.full((8, 4), np.mean(model(x)) - 1e-5, "float32")
    model = checked(model, x, y, lambda y, output: ops.mean(output - y))
    assert abs(np.mean(model(x) - y) / 1e-5 - 1) > 0.02 and not kept(model)


@pytest.mark.slow
def test_a_tower_counts_however_small_its_gradient_is():
    def build():
        inputs = keras.Input((8,))
        calm = keras.Sequential([layers.Rescaling(1, -2000), *harmless(4), layers.Dense(1)])
        return keras.Model(inputs, calm(inputs) + 1e-5 * tower(inputs, "culprit"))

    with pytest.warns(UserWarning, match="gradient.*culprit"):
        assert checking.update_error(build, YEARS, TARGETS) < 0.02


@pytest.mark.parametrize(("depth", "offset"), [(0, 300), (10, 8)])
def test_a_fault_in_the_backward_pass_alone(depth, offset):
    model, x = delicate.loud_gradient(offset, *harmless(depth))
    message = warned(checked, model, x, X[:, :4])
    assert "The gradient of 'before'" in message and kept(model) == ["culprit"]


def test_a_gradient_that_cancels_raises_no_alarm():
    """The targets are chosen so that the terms of the first layer's gradient nearly cancel."""
    gain = layers.EinsumDense("ab,b->ab", 16, kernel_initializer="ones")
    inputs, x = keras.Input((16,)), normal(32, 16)
    hidden = gain(inputs)
    model = keras.Model(inputs, layers.Add()([layers.Dense(4)(hidden) for _ in range(16)]))
    with tf.GradientTape(persistent=True) as tape:
        outputs = tf.reshape(model(x), [-1])
    slopes = tape.jacobian(outputs, gain.kernel.value).numpy()
    y = np.random.default_rng(0).normal(size=128).astype("float32")
    y -= 0.995 * slopes @ np.linalg.lstsq(slopes, y)[0]
    checked(model, x, y.reshape(32, 4), lambda y, output: output * y)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.reshape(model(x), [-1]) * y)
    assert 0.02 < tools.worst_error([tape.gradient(loss, gain.kernel.value)], [y @ slopes]) < 0.1
    assert not kept(model)


@pytest.mark.slow
@pytest.mark.parametrize("is_nested", [False, *marks.full([True])])
def test_the_kinks_of_relus_and_of_max_pooling_raise_no_alarm(is_nested):
    model, x, y = workloads.convnet(large=False)

    def loss(x, y):
        return ops.mean(models.CLASSIFY["loss"](y, model(x, training=True)))

    def gradients():
        with tf.GradientTape() as tape:
            value = loss(x, y)
        return tape.gradient(value, model.trainable_weights[:1])

    exact = gradients()
    tf_mixed.autocast_check(
        tf_mixed.autocast(model), tf.function(loss) if is_nested else loss, x, y
    )
    assert tools.worst_error(gradients(), exact) > 0.02 and not kept(model)


def test_a_relu_does_not_excuse_a_fault():
    model, x = delicate.loud_gradient(300, dense("kinked", "relu"), Custom(lambda _, x: ops.abs(x)))
    assert MOVED in warned(checked, model, x, X[:, :4]) and kept(model) == ["culprit"]
